//! One namespace: what its pods can choose from, and what applies to them.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_config::Config;
use kuryr_proto::{KuryrIdentity, KuryrNetwork, Namespace, NetworkPolicy, Pod, StatefulSet};
use kuryr_records::{annotations::NETWORK, network::is_spare};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamespaceEntry {
    pub object: Option<Namespace>,
    pub networks: BTreeMap<String, Arc<KuryrNetwork>>,
    /// Each definition's `openstack.org/kuryr-config`.
    pub attachments: BTreeMap<String, Option<String>>,
    pub stateful_sets: BTreeMap<String, StatefulSet>,
    pub policies: BTreeMap<String, NetworkPolicy>,
    pub identities: BTreeMap<String, KuryrIdentity>,
}

impl NamespaceEntry {
    pub fn of<'a>(all: &'a BTreeMap<String, Self>, name: &str) -> &'a Self {
        static NOTHING: std::sync::LazyLock<NamespaceEntry> =
            std::sync::LazyLock::new(NamespaceEntry::default);
        all.get(name).unwrap_or(&NOTHING)
    }

    /// The networks that the pod has chosen, or else its namespace, as written.
    pub fn choice<'a>(&'a self, pod: &'a Pod) -> Option<&'a str> {
        pod.annotations.get(NETWORK).or(self.object.as_ref()?.networks.as_ref()).map(String::as_str)
    }

    /// The namespace's own network, then the others from the oldest.
    pub fn in_order(&self) -> Vec<&KuryrNetwork> {
        let mut networks: Vec<_> =
            self.networks.values().map(Arc::as_ref).filter(|it| !is_spare(it)).collect();
        networks.sort_by_key(|network| (network.name != network.namespace, network.created));
        networks
    }

    pub fn pooled(&self) -> Vec<&KuryrNetwork> {
        let mut networks = self.in_order();
        networks.retain(|network| network.existing_subnets.is_empty());
        networks
    }

    /// After one network has failed, the next would too.
    pub fn may_grow(&self, config: &Config) -> bool {
        let pooled = self.pooled();
        let failed = |network: &&KuryrNetwork| network.router_id.is_empty() && !network.problem.is_empty();
        pooled.len() < config.namespace_subnet.max_networks && !pooled.iter().any(failed)
    }
}
