//! The records that a service both follows and writes, in the form in which it holds them.

use kube::{Resource, api::DynamicObject};
use kuryr_proto::{self as proto, Kind, object::Body};
use serde::Serialize;
use serde_json::{Result, from_str};

use crate::{
    KuryrGroupSet, KuryrLoadBalancer, KuryrNetwork, KuryrNode, KuryrRouter, Ledger, Unreadable,
    load_balancer, router, version,
};

pub trait Record: Send + Sync + Sized + 'static {
    const KIND: Kind;
    /// As it is written.
    type Object: Resource<DynamicType = ()> + Serialize + Send;

    fn version(&self) -> u64;
    fn from_stream(body: Body) -> Option<Self>;
    fn from_json(text: &str) -> Result<Self>;

    /// Without the cost of reading the record.
    fn version_of(body: &Body) -> u64 {
        match body {
            Body::KuryrNode(record) => record.resource_version,
            Body::KuryrNetwork(record) => record.resource_version,
            Body::KuryrGroupSet(record) => record.resource_version,
            Body::KuryrLoadBalancer(record) => record.resource_version,
            Body::KuryrRouter(record) => record.resource_version,
            _ => 0,
        }
    }
}

/// A KuryrNode.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredLedger {
    pub resource_version: u64,
    pub ledger: std::result::Result<Ledger, Unreadable>,
}

/// The KuryrRouter.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredRouter {
    pub resource_version: u64,
    /// The stream does not carry it.
    pub spec: Option<router::Spec>,
}

macro_rules! record {
    ($kind:ident as $held:ty, $from_stream:expr, $from_json:expr) => {
        impl Record for $held {
            const KIND: Kind = Kind::$kind;
            type Object = $kind;

            fn version(&self) -> u64 {
                self.resource_version
            }

            fn from_stream(body: Body) -> Option<Self> {
                if let Body::$kind(record) = body { Some(record).map($from_stream) } else { None }
            }

            fn from_json(text: &str) -> Result<Self> {
                Ok(text).and_then($from_json)
            }
        }
    };
}

record!(KuryrGroupSet as proto::KuryrGroupSet, Self::from, |text| from_str::<KuryrGroupSet>(text)
    .map(Self::from));
record!(KuryrNetwork as proto::KuryrNetwork, Self::from, |text| from_str::<KuryrNetwork>(text)
    .map(Self::from));
record!(KuryrLoadBalancer as proto::KuryrLoadBalancer, Self::from, |text| {
    from_str(text).map(|record| load_balancer::summarize(&record))
});
record!(
    KuryrRouter as StoredRouter,
    |it| Self { resource_version: it.resource_version, spec: None },
    |text| {
        from_str(text)
            .map(|it: KuryrRouter| Self { resource_version: version(&it.metadata), spec: Some(it.spec) })
    }
);
record!(
    KuryrNode as StoredLedger,
    |it| Self::new(it.resource_version, Ledger::from_wire(it)),
    StoredLedger::read
);

impl StoredLedger {
    fn new(resource_version: u64, ledger: std::result::Result<Ledger, Unreadable>) -> Self {
        Self { resource_version, ledger: ledger.map(|it| it.compacted()) }
    }

    fn read(text: &str) -> Result<Self> {
        // Each pod's start passes here, so only what cannot be read at once goes by way of a `Value`.
        if let Ok(KuryrNode { metadata, spec, .. }) = from_str(text) {
            return Ok(Self::new(version(&metadata), spec.checked()));
        }
        from_str(text)
            .map(|it: DynamicObject| Self::new(version(&it.metadata), Ledger::read(&it.data["spec"])))
    }
}
