//! The records that a service both follows and writes, in the form in which it holds them.

use kube::{
    Resource,
    api::{DynamicObject, ObjectMeta},
};
use kuryr_proto::{self as proto, Kind, object::Body};
use serde::{Deserialize, Serialize};
use serde_json::{Result, from_str, value::RawValue};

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

    /// The record after a write of the whole object, given the request and the reply.
    fn as_written(_: Self::Object, _: &str, reply: &str) -> Result<Self> {
        Self::from_json(reply)
    }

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
    ($kind:ident as $held:ty, $from_stream:expr, $from_json:expr $(, $more:item)?) => {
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

            $($more)?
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
    StoredLedger::read,
    /// Read from the reply, it would share no port with the last version.
    fn as_written(object: KuryrNode, request: &str, reply: &str) -> Result<Self> {
        let [sent, stored]: [Outline; 2] = [from_str(request)?, from_str(reply)?];
        // The API server reorders the fields, and drops those that an outdated CRD lacks.
        match sent.spec.map(|it| it.get().len()) == stored.spec.map(|it| it.get().len()) {
            true => Ok(Self::new(version(&stored.metadata), object.spec.checked())),
            false => Self::read(reply),
        }
    }
);

#[derive(Deserialize)]
struct Outline<'a> {
    metadata: ObjectMeta,
    #[serde(borrow)]
    spec: Option<&'a RawValue>,
}

impl StoredLedger {
    fn new(resource_version: u64, ledger: std::result::Result<Ledger, Unreadable>) -> Self {
        Self { resource_version, ledger: ledger.map(Ledger::compacted) }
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
