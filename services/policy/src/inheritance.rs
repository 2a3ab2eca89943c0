//! Policies that the original has served. Its one group for each is retired like any of ours: ports swap it for
//! ours in one update, and it goes when none has it. Edited in place, it would lose its rules for the uncovered
//! direction before the ports had the group that replaces them.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::networking::v1 as networking;
use kube::{Api, ResourceExt};
use kuryr_cloud::neutron::SecurityGroup;
use kuryr_proto::{NetworkPolicy, Pod};
use kuryr_records::{KuryrNetworkPolicy, group_set::Owner, network_policy::FINALIZER};
use kuryr_runtime::k8s::{failed, finalizers};

use crate::{
    Policy,
    cluster::{Cluster, within},
    peers::Peers,
};

/// After this, one node that cannot be audited holds up no policy any longer.
const PATIENCE: Duration = Duration::from_secs(300);

/// Addresses come from the ledgers, and rules that were written before those are whole would shut peers out.
fn lacks_peers(cluster: &Cluster, policy: &NetworkPolicy) -> bool {
    let is_unlisted = |pod: &Pod| !pod.addresses.is_empty() && cluster.holding(pod).is_none();
    cluster.pods_in(&policy.namespace).any(is_unlisted)
        || policy.rules().any(|rule| Peers::new(cluster, policy, rule).pods().into_iter().any(is_unlisted))
}

/// The original admitted all amphorae. We admit those whose addresses lb has recorded.
fn lacks_amphorae(cluster: &Cluster, policy: &NetworkPolicy) -> bool {
    within(&cluster.services, &policy.namespace).any(|service| {
        let record = cluster.balancers.get(&kuryr_proto::ObjectName::new(&service.namespace, &service.name));
        let mut backends = service.ports.iter().flat_map(|port| cluster.backends(service, port));
        record.is_some_and(|record| record.provider != "ovn" && record.guarded_addresses.is_empty())
            && backends.any(|backend| backend.pod.is_some_and(|pod| policy.selects(pod)))
    })
}

/// A KuryrNetworkPolicy is its namespace's to write, so the group that it names must prove to be the policy's.
fn is_made_for(group: &SecurityGroup, policy: &NetworkPolicy, project: &str) -> bool {
    let is_named = ["sg/", "sg-"].iter().any(|start| {
        format!("{start}{}-{}", policy.namespace, policy.name).chars().take(255).eq(group.name.chars())
    });
    is_named && group.description.starts_with("Kuryr-Kubernetes ") && group.project_id == project
}

impl Policy {
    /// Whether an owner's first groups or sources must wait for the other services' takeover.
    pub(crate) fn awaits_takeover(&self, owner: &Owner) -> bool {
        let cluster = self.cluster.lock();
        let Some(name) = cluster.names.get(owner).filter(|_| self.started.elapsed() < PATIENCE) else {
            return false;
        };
        let mut inherited = within(&cluster.policies, &name.namespace).filter(|policy| policy.has_finalizer);
        match owner {
            Owner::Service(_) => inherited.any(|policy| lacks_peers(&cluster, policy)),
            Owner::Policy(uid) => inherited.find(|policy| policy.uid == *uid).is_some_and(|policy| {
                let guards = policy.ingress.is_some() && self.config.octavia_defaults.enforce_sg_rules;
                lacks_peers(&cluster, policy) || (guards && lacks_amphorae(&cluster, policy))
            }),
            _ => false,
        }
    }

    pub(crate) fn inherited(&self, owner: &Owner) -> Option<NetworkPolicy> {
        let cluster = self.cluster.lock();
        let name = cluster.names.get(owner).filter(|_| matches!(owner, Owner::Policy(_)))?;
        cluster.policies.get(name).filter(|policy| policy.has_finalizer).cloned()
    }

    fn mirrors(&self, policy: &NetworkPolicy) -> Api<KuryrNetworkPolicy> {
        Api::namespaced(self.client.clone(), &policy.namespace)
    }

    pub(crate) async fn original_group(
        &self,
        policy: &NetworkPolicy,
        project: &str,
    ) -> Result<Option<String>> {
        let record = self.mirrors(policy).get_opt(&policy.name).await;
        let status = record.map_err(failed("read its KuryrNetworkPolicy"))?.and_then(|record| record.status);
        let Some(id) = status.map(|status| status.security_group_id).filter(|id| !id.is_empty()) else {
            return Ok(None);
        };
        let found = self.neutron.security_groups(&[("id", &id)]).await?;
        Ok(found.iter().any(|group| group.id == id && is_made_for(group, policy, project)).then_some(id))
    }

    /// Only once the KuryrGroupSet lists the original's group: the policy's finalizer is what makes us look for it.
    pub(crate) async fn release(&self, policy: &NetworkPolicy) -> Result<()> {
        let mirrors = self.mirrors(policy);
        let record =
            mirrors.get_metadata_opt(&policy.name).await.map_err(failed("read its KuryrNetworkPolicy"))?;
        if let Some(uid) = record.and_then(|record| record.uid()) {
            finalizers::take_off_record(&mirrors, &policy.name, &uid, FINALIZER).await?;
        }
        let policies = Api::<networking::NetworkPolicy>::namespaced(self.client.clone(), &policy.namespace);
        finalizers::set(&policies, &policy.name, &policy.uid, FINALIZER, false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_leads_only_to_a_group_that_the_original_made_for_that_policy() {
        let policy = NetworkPolicy { namespace: "shop".into(), name: "db".into(), ..Default::default() };
        let is_its_own = |name: &str, description: &str, project: &str| {
            let (name, description, project_id) = (name.into(), description.into(), project.into());
            is_made_for(&SecurityGroup { name, description, project_id, ..Default::default() }, &policy, "p")
        };
        let made = "Kuryr-Kubernetes Network Policy shop/db SG";
        assert!(is_its_own("sg/shop-db", made, "p") && is_its_own("sg-shop-db", made, "p"));
        assert!(!is_its_own("sg/shop-db", "", "p") && !is_its_own("sg/shop-db", made, "other"));
        assert!(!is_its_own("sg/bank-db", made, "p"));
    }
}
