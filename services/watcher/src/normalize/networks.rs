//! Namespaces, their networks and attachment definitions, and StatefulSets.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kuryr_proto::{self as proto, object::Body};
pub use kuryr_records::KuryrNetwork;
use kuryr_records::annotations::{ATTACHMENT_CONFIG, NETWORK, PROJECT};
use serde::Deserialize;

use super::{Object, Unused, Watched};

pub type StatefulSet = Object<StatefulSetSpec, Unused>;

#[derive(Clone, Deserialize)]
pub struct Namespace {
    pub(super) metadata: ObjectMeta,
}

#[derive(Clone, Deserialize)]
pub struct AttachmentDefinition {
    pub(super) metadata: ObjectMeta,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct StatefulSetSpec {
    replicas: u32,
    ordinals: Ordinals,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

impl Watched for Namespace {
    fn normalize(self) -> Body {
        let metadata = self.metadata;
        let mut annotations = metadata.annotations.unwrap_or_default();
        Body::Namespace(proto::Namespace {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            project: annotations.remove(PROJECT),
            networks: annotations.remove(NETWORK),
            deleting: metadata.deletion_timestamp.is_some(),
        })
    }
}

impl Watched for KuryrNetwork {
    fn normalize(self) -> Body {
        Body::KuryrNetwork(self.into())
    }
}

impl Watched for AttachmentDefinition {
    fn normalize(self) -> Body {
        let metadata = self.metadata;
        Body::AttachmentDefinition(proto::AttachmentDefinition {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            config: metadata.annotations.and_then(|mut all| all.remove(ATTACHMENT_CONFIG)),
        })
    }
}

impl Watched for StatefulSet {
    fn normalize(self) -> Body {
        Body::StatefulSet(proto::StatefulSet {
            namespace: self.metadata.namespace.unwrap_or_default(),
            name: self.metadata.name.unwrap_or_default(),
            first_ordinal: self.spec.ordinals.start,
            replicas: self.spec.replicas,
        })
    }
}
