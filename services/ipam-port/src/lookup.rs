//! Gets from Neutron the answers that pods and KuryrNetworks wait for.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail};
use futures::future::join_all;
use kuryr_cloud::{ErrorKind, Mark, Ownership, Priority, neutron::QosPolicy};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome, queue::Queue},
    process::budget::{Budget, Rate},
    sharding::shards::Shards,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    claims::AddressClaims,
    desired::Reason,
    index::{Index, Requester, Shared},
    live::{CLOUD_DEADLINE, PATIENCE},
    model::{
        class::Class,
        is_uuid,
        lookup::{Answer, Bandwidth, Lookup, Resource},
    },
    neutron::Client,
};

/// While somebody is refused, since its cause may be put right at any time.
/// The pause doubles each time.
const ASK_AGAIN: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Of one namespace's lookups, so that none can use up the calls that all share.
const RATE: Rate = Rate { burst: 64, spacing: Duration::from_millis(250) };

const MOST_QOS_POLICIES: usize = 100;

#[derive(Default, PartialEq)]
pub struct State {
    pause: Duration,
    /// It has had to wait, and has been paid for.
    turn: Option<Instant>,
}

fn is_refused(index: &Index, requester: &Requester) -> bool {
    match requester {
        Requester::Pod(key) => {
            let desired = index.pod(key).and_then(|pod| index.node(&pod.node).desired_of(pod));
            desired.is_some_and(|desired| desired.notes.iter().any(|(reason, _)| *reason != Reason::Skipped))
        }
        Requester::Network(_) => false,
    }
}

fn is_in_use(index: &Index, policy: &QosPolicy) -> bool {
    let answers = |lookup| match (lookup, index.answer(lookup)) {
        (_, Some(Answer::Resource(resource))) => resource.id == policy.id,
        // Another replica may be making it just now.
        (Lookup::QosPolicy { project, .. }, _) => *project == policy.project_id,
        _ => false,
    };
    index.lookups().any(answers) || index.ports().any(|port| port.qos_policy == policy.id)
}

fn namespaces_of<'a>(index: &'a Index, lookup: &Lookup) -> BTreeSet<&'a String> {
    index.requesters(lookup).map(|(Requester::Pod(key) | Requester::Network(key))| &key.namespace).collect()
}

/// How long a lookup must still wait. Of the namespaces that ask, the one that can soonest pays.
fn take_turn(
    budgets: &mut HashMap<String, Budget>,
    namespaces: BTreeSet<&String>,
    turn: &mut Option<Instant>,
    now: Instant,
) -> Option<Duration> {
    budgets.retain(|_, budget| !budget.is_whole(now));
    let wait = |name: &String| budgets.get(name).map_or(Duration::ZERO, |it| it.wait(RATE, now));
    let (soonest, payer) = namespaces.into_iter().map(|name| (now + wait(name), name)).min()?;
    if turn.is_none_or(|turn| soonest < turn) {
        budgets.entry(payer.clone()).or_default().spend(RATE, now);
        *turn = Some(soonest);
    }
    turn.take_if(|turn| *turn <= now);
    turn.map(|turn| turn - now)
}

/// Whether any of the namespaces that ask for this QoS policy may have one more.
fn has_room_for_policy(index: &Index, wanted: &Lookup) -> bool {
    let namespaces = |lookup| namespaces_of(index, lookup);
    let counts = |it: &&Lookup| {
        matches!(it, Lookup::QosPolicy { .. })
            && *it != wanted
            && matches!(index.answer(it), Some(Answer::Resource(_)))
    };
    let others = Vec::from_iter(index.lookups().filter(counts).map(namespaces));
    namespaces(wanted)
        .iter()
        .any(|name| others.iter().filter(|users| users.contains(name)).count() < MOST_QOS_POLICIES)
}

pub struct LookupController {
    pub index: Shared,
    pub neutron: Arc<Client>,
    pub shards: Shards,
    pub queue: Arc<Queue<Lookup>>,
    /// By namespace.
    pub budgets: Mutex<HashMap<String, Budget>>,
    pub claims: AddressClaims,
}

impl Controller for LookupController {
    const NAME: &str = "question";
    const DEADLINE: Duration = CLOUD_DEADLINE;
    type Key = Lookup;
    type State = State;
    type Message = ();

    fn shard_key(&self, _: &Lookup) -> Option<String> {
        None
    }

    fn keys(&self) -> Vec<Lookup> {
        let index = self.index.lock();
        index.lookups().filter(|lookup| index.answer(lookup).is_none()).cloned().collect()
    }

    async fn reconcile(&self, state: &mut State, Context { key: lookup, .. }: &Context<Self>) -> Outcome {
        let for_us = |index: &Index| {
            let shard_key = |requester: &Requester| match requester {
                Requester::Pod(key) => index.pod(key).map(|pod| pod.node.clone()),
                Requester::Network(key) => Some(key.namespace.clone()),
            };
            // Every replica needs the pods' classes for the pool budget, but only one should write.
            let writes = matches!(lookup, Lookup::QosPolicy { .. });
            index.requesters(lookup).filter_map(shard_key).any(|key| !writes || self.shards.holds(&key))
        };
        if !for_us(&self.index.lock()) {
            *state = State::default();
            return Ok(None);
        }
        if let Some(wait) = self.take_turn(lookup, &mut state.turn) {
            return Ok(Some(wait));
        }
        let is_repeat = self.index.lock().answer(lookup).is_some();
        let answer = self.ask(lookup, if is_repeat { Priority::Background } else { Priority::Urgent }).await;
        let learnt = answer.as_ref().map_or_else(|error| Answer::Failed(format!("{error:#}")), Clone::clone);
        self.index.change(|it| it.change(|index, touched| index.learn(lookup, learnt, touched)));
        let answer = answer?;
        let changeable = answer.is_spare()
            || matches!(answer, Answer::Missing | Answer::Resource(_) | Answer::Claim(Err(_)));
        let index = self.index.lock();
        let repeats = changeable
            && !matches!(lookup, Lookup::QosPolicy { .. })
            && index.requesters(lookup).any(|it| is_refused(&index, it));
        state.pause =
            if repeats { (state.pause * 2).clamp(ASK_AGAIN, LONGEST_PAUSE) } else { Duration::ZERO };
        Ok(repeats.then_some(state.pause))
    }
}

impl LookupController {
    /// Neutron has refused the class, perhaps because one of its groups or its QoS policy is gone.
    pub fn ask_again_about(&self, class: &Class) {
        let index = self.index.lock();
        let concerned = index.lookups().filter(|lookup| match index.answer(lookup) {
            Some(Answer::Resource(it)) => class.groups.contains(&it.id) || class.qos_policy == it.id,
            _ => false,
        });
        concerned.for_each(|lookup| self.queue.push(lookup.clone()));
    }

    fn take_turn(&self, lookup: &Lookup, turn: &mut Option<Instant>) -> Option<Duration> {
        let index = self.index.lock();
        take_turn(&mut self.budgets.lock(), namespaces_of(&index, lookup), turn, Instant::now())
    }

    async fn ask(&self, lookup: &Lookup, priority: Priority) -> Result<Answer> {
        let neutron = self.neutron.cloud.neutron(priority);
        let resource = match lookup {
            // It becomes part of a URL.
            Lookup::Subnet(id) if !is_uuid(id) => None,
            Lookup::Subnet(id) => {
                return match self.neutron.subnet_and_its_owner(id, priority).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(Answer::Missing),
                    subnet => Ok(Answer::Subnet(subnet?)),
                };
            }
            Lookup::Claim { address, namespace, uid } => {
                let is_in_use = self.index.lock().user_of(address).is_some_and(|user| user != namespace);
                return self.claims.claim(address, namespace, uid, is_in_use).await.map(Answer::Claim);
            }
            Lookup::Group { project, name } => {
                let mut groups = neutron.find_groups(project, name).await?;
                if groups.len() > 1 {
                    bail!("the project has several of that name; give the ID of one");
                }
                let Some(group) = groups.pop() else { return Ok(Answer::Missing) };
                Some(Resource {
                    managed: Ownership::is_managed(&group.description),
                    is_trusted: !neutron.groups_naming(&group.id).await?.is_empty(),
                    id: group.id,
                    project: group.project_id,
                    port: None,
                    tags: group.tags,
                })
            }
            Lookup::FloatingIp(address) => {
                self.neutron.find_floating_ip(*address, priority).await?.map(|ip| Resource {
                    managed: Ownership::is_managed(&ip.description),
                    id: ip.id,
                    project: ip.project_id,
                    port: ip.port_id,
                    tags: ip.tags,
                    is_trusted: false,
                })
            }
            Lookup::QosPolicy { project, limits } => {
                let id = self.ensure_qos_policy(project, *limits).await?;
                Some(Resource { id, project: project.clone(), managed: true, ..Resource::default() })
            }
        };
        Ok(resource.map_or(Answer::Missing, Answer::Resource))
    }

    async fn ensure_qos_policy(&self, project: &str, limits: Bandwidth) -> Result<String> {
        let neutron = self.neutron.urgent();
        let directions = [("ingress", limits.ingress), ("egress", limits.egress)];
        let directions = directions.into_iter().filter_map(|(direction, kbps)| Some((direction, kbps?)));
        let name =
            directions.clone().fold("kuryr".to_owned(), |name, (way, kbps)| format!("{name}/{way}={kbps}k"));
        let filters = [("name", name.as_str()), ("project_id", project)];
        let found = neutron.marked::<QosPolicy>(&self.neutron.ownership, Mark::Cluster, &filters).await?;
        let found = found.into_iter().filter(|policy| policy.name == name && policy.project_id == project);
        // Two replicas may each have made one. All then agree on the same, and the other falls out of use.
        let policy = match found.min_by_key(|policy| (policy.created_at.clone(), policy.id.clone())) {
            Some(policy) => policy.into_inner(),
            None if !has_room_for_policy(
                &self.index.lock(),
                &Lookup::QosPolicy { project: project.to_owned(), limits },
            ) =>
            {
                bail!("a namespace's pods may have {MOST_QOS_POLICIES} different pairs of limits")
            }
            None => neutron.create_qos_policy(self.neutron.ownership.label(project, &name)).await?,
        };
        for (direction, kbps) in directions {
            let rule =
                policy.rules.iter().find(|rule| rule.direction == direction && rule.max_kbps.is_some());
            if rule.is_none_or(|rule| rule.max_kbps != Some(kbps)) {
                let id = rule.map(|rule| rule.id.as_str());
                neutron.limit_bandwidth(&policy.id, id, direction, kbps).await?;
            }
        }
        Ok(policy.id)
    }

    /// Asks everything again, and deletes the QoS policies that nothing uses.
    pub async fn sweep(&self) -> Result<()> {
        let neutron = self.neutron.background();
        let policies = match neutron.marked::<QosPolicy>(&self.neutron.ownership, Mark::Cluster, &[]).await {
            // A cloud without QoS does not know the path, and that fails only the pods that ask for it.
            Err(error) if error.is_unknown_or_forbidden() => Vec::new(),
            policies => policies?,
        };
        let lookups: Vec<_> = self.index.lock().lookups().cloned().collect();
        let asked = join_all(lookups.into_iter().map(|lookup| self.queue.push_and_wait(lookup)));
        let _ = tokio::time::timeout(PATIENCE, asked).await;
        for policy in policies.iter().filter(|policy| self.shards.holds(&policy.id)) {
            if !is_in_use(&self.index.lock(), policy) {
                let id = &policy.id;
                match neutron.delete(policy).await {
                    Ok(()) => tracing::info!("deleted the unused QoS policy {id}"),
                    Err(error) => tracing::warn!("cannot delete the unused QoS policy {id}: {error}"),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_looks_up_64_at_once_and_then_four_a_second_and_holds_up_no_other() {
        let (mut budgets, now, [greedy, other]) =
            (HashMap::new(), Instant::now(), ["a", "b"].map(String::from));
        let mut wait = |names: &[&String]| {
            take_turn(&mut budgets, names.iter().copied().collect(), &mut None, now)
                .unwrap_or_default()
                .as_millis()
        };
        let waits = Vec::from_iter((0..68).map(|_| wait(&[&greedy])));
        assert_eq!(waits, [&[0; 64][..], &[250, 500, 750, 1000]].concat());
        assert_eq!([wait(&[&other]), wait(&[&greedy, &other])], [0, 0]);
    }
}
