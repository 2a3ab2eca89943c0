//! Reconciles one owner: reserve its addresses, add, remove, publish, and only then clear up.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use kuryr_records::group_set::{Owner, Spec};
use kuryr_runtime::{controller::queue::Outcome, k8s::events::Subject, sharding::shards::Tenure};

use crate::{
    Policy,
    groups::{Chosen, Observed},
    record::Record,
    rule::Rule,
    translate::{Plan, ROUTER_LABEL, Translator},
};

const RETRY: Duration = Duration::from_secs(5);

/// What a replica remembers of one owner. It can be lost at any moment.
#[derive(Default)]
pub struct Memory {
    pub tenure: Option<Tenure>,
    /// `None` after any failure, since a call may have applied in part.
    pub observed: Option<Observed>,
    /// IDs that the sweep has found, and the record may lack.
    pub strays: BTreeSet<String>,
    /// The generation and the group that the KuryrNetworkPolicy shows.
    pub mirrored: Option<(i64, String)>,
}

impl Policy {
    pub(crate) fn memory(&self, owner: &Owner) -> Arc<tokio::sync::Mutex<Memory>> {
        self.memories.lock().entry(owner.clone()).or_default().clone()
    }

    pub(crate) async fn reconcile(self: Arc<Self>, owner: Owner) -> Outcome {
        let Some(tenure) = self.shards.tenure(&owner.to_string()) else {
            self.memories.lock().remove(&owner);
            return Ok(None);
        };
        let memory = self.memory(&owner);
        let mut memory = memory.lock().await;
        if memory.tenure.replace(tenure).is_some_and(|earlier| earlier != tenure) {
            (memory.observed, memory.mirrored) = (None, None);
        }
        if self.awaits_takeover(&owner) {
            return Ok(Some(RETRY));
        }
        let defaults = self.defaults.lock().clone();
        // The sweep reads them, and queues this again.
        let Some(defaults) = defaults.or_else(|| (owner != Owner::Defaults).then(Arc::default)) else {
            return Ok(None);
        };
        let (plan, stored, subject) = {
            let cluster = self.cluster.lock();
            let plan =
                Translator { cluster: &cluster, config: &self.config, defaults: &defaults }.plan(&owner);
            let subject = cluster.names.get(&owner).and_then(|name| match owner {
                Owner::Policy(_) => cluster.policies.get(name).map(Subject::policy),
                Owner::Node(_) => cluster.nodes.get(&name.name).map(Subject::node),
                Owner::Service(_) => cluster.services.get(name).map(Subject::service),
                Owner::Namespace(ref uid) => Some(Subject::namespace(&name.name, uid)),
                Owner::Defaults | Owner::Router => None,
            });
            // These groups belong to no object, and every isolated pod waits for them.
            let system = cluster.namespaces.get("kube-system").filter(|_| owner == Owner::Defaults);
            let subject = subject.or(system.map(|it| Subject::namespace(&it.name, &it.uid)));
            (plan, cluster.records.get(&owner).cloned(), subject)
        };
        let warn = |reason, message: String| {
            subject.iter().for_each(|it| self.events.warning(it.clone(), reason, message.clone()))
        };
        let mut record = Record { policy: &self, owner: &owner, stored };
        let outcome = match plan {
            Ok(plan)
                if plan.as_ref().is_none_or(Plan::is_empty)
                    && record.stored.is_none()
                    && memory.strays.is_empty() =>
            {
                self.memories.lock().remove(&owner);
                return Ok(None);
            }
            Ok(None) if !record.has_outlived_its_owner().await? => Ok(Some(RETRY)),
            Ok(plan) => {
                let plan = plan.unwrap_or_else(|| Plan { subject: record.spec().subject, ..Plan::default() });
                plan.notes.iter().for_each(|(reason, note)| warn(reason, note.clone()));
                for (pod, port) in &plan.shut_out {
                    let message = format!(
                        "an Ingress or a Route leads to its port {port}, where no NetworkPolicy admits the router; \
                         admit the namespaces with the label {ROUTER_LABEL}"
                    );
                    self.events.warning(pod.clone(), "KuryrRouterNotAdmitted", message);
                }
                self.converge(&plan, &mut record, &mut memory).await
            }
            Err(why) => Err(anyhow!(why)),
        };
        outcome.inspect_err(|error| warn("KuryrPolicyError", format!("{error:#}")))
    }

    async fn converge(&self, plan: &Plan, record: &mut Record<'_>, memory: &mut Memory) -> Outcome {
        let (owner, before) = (record.owner, record.spec());
        let mut addresses = BTreeSet::from_iter(before.addresses.clone());
        addresses.extend(plan.addresses.iter().map(IpAddr::to_string));
        if addresses.len() > before.addresses.len() {
            let addresses = addresses.into_iter().collect();
            record.write(Spec { subject: plan.subject.clone(), addresses, ..before.clone() }).await?;
        }
        let inherited = self.inherited(owner);
        if let Some(policy) = &inherited {
            memory.strays.extend(self.original_group(policy, &plan.project).await?);
            memory.observed = None;
        }
        let mut observed = match memory.observed.take() {
            Some(observed) => observed,
            None => {
                let ids: Vec<_> =
                    before.groups.values().chain(&before.others).chain(&memory.strays).cloned().collect();
                self.observe(owner, plan, &ids).await?
            }
        };
        let mut chosen = Chosen::default();
        let made = self.choose(owner, plan, &before.groups, &mut observed, &mut chosen).await;
        // In this order, no connection breaks that both the old rules and the new allow. What is no longer
        // allowed goes even if the new cannot be added.
        let added = match made.context("cannot make a group") {
            Ok(()) => {
                self.add_what_is_missing(plan, &chosen, &mut observed).await.context("cannot add a rule")
            }
            failed => failed,
        };
        self.remove_what_is_surplus(plan, &chosen, &mut observed).await.context("cannot remove a rule")?;
        added?;
        record.write(published(plan, &chosen, &observed)).await?;
        if let Some(policy) = &inherited {
            self.release(policy).await?;
        }

        let unhindered =
            self.delete_retired(&chosen, &mut observed).await.context("cannot delete a group")?;
        record.write(published(plan, &chosen, &observed)).await?;
        self.tag(&mut observed).await?;
        (memory.observed, memory.strays) = (Some(observed), BTreeSet::new());
        record.mirror(&mut memory.mirrored).await?;
        Ok((!unhindered).then_some(RETRY))
    }
}

/// A retired group's rules still hold for the ports that have it, so their addresses stay reserved.
fn published(plan: &Plan, chosen: &Chosen, observed: &Observed) -> Spec {
    let retired: Vec<_> =
        observed.groups.values().filter(|it| chosen.groups.values().all(|id| *id != it.id)).collect();
    let in_rules = retired.iter().flat_map(|group| &group.rules).filter_map(|rule| Rule::from(rule).host());
    let in_groups =
        observed.address_groups.values().flat_map(|group| &group.addresses).map(|prefix| prefix.addr());
    let addresses =
        plan.addresses.iter().copied().chain(in_rules).chain(in_groups).map(|address| address.to_string());
    let texts = |prefixes: &BTreeSet<_>| prefixes.iter().map(ToString::to_string).collect();
    Spec {
        subject: plan.subject.clone(),
        generation: plan.generation,
        groups: chosen.groups.clone(),
        others: retired
            .iter()
            .map(|group| &group.id)
            .chain(observed.address_groups.keys())
            .cloned()
            .collect(),
        addresses: BTreeSet::from_iter(addresses).into_iter().collect(),
        carriers: plan.carriers.clone(),
        sources: plan.sources.iter().map(|(port, prefixes)| (port.clone(), texts(prefixes))).collect(),
    }
}
