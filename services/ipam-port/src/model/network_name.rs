//! How a namespace's networks are named in Neutron.

use kuryr_config::Config;
use kuryr_proto::{KuryrNetwork, ObjectName};
use kuryr_records::{
    group_set::digest,
    network::{SPARE_PREFIX, SPARE_UID, is_spare},
};
use serde_json::json;

/// The name of a network and its subnets in Neutron. That of a namespace's first is the original's.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkName {
    pub namespace_uid: String,
    pub record: ObjectName,
}

impl NetworkName {
    /// With a UID and a namespace, this fits Neutron's 255 characters.
    pub const LONGEST_RECORD_NAME: usize = 150;

    pub fn of(record: &KuryrNetwork, namespace_uid: &str) -> Self {
        let namespace_uid = if is_spare(record) { SPARE_UID } else { namespace_uid }.to_owned();
        Self { namespace_uid, record: ObjectName::new(&record.namespace, &record.name) }
    }

    pub fn is_spare(&self) -> bool {
        self.namespace_uid == SPARE_UID
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (uid, rest) = name.split_once('/').filter(|(uid, _)| uid.len() == 36)?;
        let (namespace, record) = rest.split_once('/').unwrap_or((rest, rest));
        Some(Self { namespace_uid: uid.to_owned(), record: ObjectName::new(namespace, record) })
    }
}

impl std::fmt::Display for NetworkName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.record.name == self.record.namespace {
            true => write!(f, "{}/{}", self.namespace_uid, self.record.name),
            false => write!(f, "{}/{}", self.namespace_uid, self.record),
        }
    }
}

/// The names of the spares' records. They change with the settings that shape a network, so no outdated one is taken.
pub fn spare_names(config: &Config) -> Vec<String> {
    let (own, defaults) = (&config.namespace_subnet, &config.neutron_defaults);
    let routes = own
        .router_per_project
        .then(|| (defaults.service_subnets(), &config.pod_vif_nested.worker_nodes_subnets));
    let shape = json!([own.pools, own.pod_router, routes, defaults.project, defaults.network_device_mtu]);
    let (shape, count) =
        (digest(&shape), if config.kubernetes.namespace_subnets { own.spare_networks } else { 0 });
    (1..=count).map(|number| format!("{SPARE_PREFIX}{}-{number}", &shape[..6])).collect()
}
