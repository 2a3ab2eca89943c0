//! Reconciles one owner's groups: reserve its addresses, add, remove, publish, and only then clear up.

mod claims;
mod neutron;
mod questions;
mod record;
mod reports;
mod shares;
mod site;
pub mod sweep;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, anyhow};
use kuryr_cloud::{
    Ownership,
    neutron::Neutron,
    octavia::Octavia,
    shares::{Scarce, Shares},
};
use kuryr_config::Config;
use kuryr_proto::KuryrGroupSet;
use kuryr_records::group_set::{Owner, Spec};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::events::{Events, WAITING},
    stream::store::RecordStore,
};
use tokio::time::Instant;

use self::{
    neutron::Groups,
    questions::{Knowledge, POLL},
    record::Record,
    shares::Holdings,
};
use crate::{
    desired::{
        Claim, Desired, ROUTER_LABEL,
        exposed::{self, Site},
        resolve,
    },
    diff::{Observed, diff, named, pending, published},
    index::Shared,
    model::rule::Rule,
    takeover,
};

const RETRY: Duration = Duration::from_secs(5);
/// After so long, pods get a group that still lacks rules, rather than none.
const FILLING: Duration = Duration::from_secs(10);

pub struct GroupController {
    pub config: Arc<Config>,
    pub index: Shared,
    pub client: kube::Client,
    pub records: Arc<RecordStore<KuryrGroupSet>>,
    pub ownership: Ownership,
    pub neutron: Neutron,
    pub octavia: Octavia,
    pub events: Events,
    pub started: Instant,
    pub shares: Shares,
    pub holdings: Holdings,
}

#[derive(Default, PartialEq)]
pub struct State {
    /// `None` after any failure, since a call may have applied in part.
    observed: Option<Observed>,
    /// IDs that the sweep has found, and the record may lack.
    strays: Vec<String>,
    mirrored: Option<record::Shown>,
    /// That of the record, as last seen.
    version: u64,
    /// Whether the cloud has borne each claim out.
    verdicts: BTreeMap<Claim, bool>,
    /// For `Owner::Defaults`: the rules of `pod_security_groups`, once the sweep has read them.
    defaults: Option<BTreeSet<Rule>>,
    /// For `Owner::Exposed`. It is read again after each sweep.
    site: Option<Site>,
    knowledge: Knowledge,
}

/// Each resource's ID, with what it holds.
pub type Contents = BTreeMap<String, BTreeSet<String>>;

/// What the sweep has found.
pub enum Message {
    Listed(Contents),
    Defaults(BTreeSet<Rule>),
}

impl Controller for GroupController {
    const NAME: &str = "groups";
    /// Long enough for a policy with thousands of rules.
    const DEADLINE: Duration = Duration::from_secs(900);
    type Key = Owner;
    type State = State;
    type Message = Message;

    fn keys(&self) -> Vec<Owner> {
        Vec::from_iter(self.index.lock().owners())
    }

    fn abandon(&self, owner: &Owner) {
        self.index.lock().follow(owner, Default::default());
        self.holdings.lock().values_mut().for_each(|all| {
            all.remove(owner);
        });
    }

    fn receive(state: &mut State, message: Message) {
        state.site = None;
        state.knowledge.doubt();
        match message {
            Message::Listed(found)
                if state.observed.as_ref().map(sweep::contents).as_ref() == Some(&found) => {}
            Message::Listed(found) => (state.observed, state.strays) = (None, found.into_keys().collect()),
            Message::Defaults(rules) => state.defaults = Some(rules),
        }
    }

    async fn reconcile(&self, state: &mut State, Context { key: owner, .. }: &Context<Self>) -> Outcome {
        let shown = self.to_report(owner);
        let outcome = match self.hold_identity(owner).await {
            Ok(false) => self.keep_groups(state, owner).await,
            held => held.map(|_| Some(POLL)),
        };
        if outcome.is_err() {
            state.knowledge.doubt();
        }
        if let (Err(error), Some(subject)) = (&outcome, self.index.lock().subject(owner)) {
            self.events.warning(subject, "KuryrPolicyError", format!("{error:#}"));
        }
        let reported = self.report(owner, shown, &outcome).await;
        outcome.and_then(|wake| reported.map(|()| wake))
    }
}

impl GroupController {
    async fn keep_groups(&self, state: &mut State, owner: &Owner) -> Outcome {
        let is_exposed = *owner == Owner::Exposed && exposed::is_needed(&self.index.lock(), &self.config);
        if is_exposed && state.site.is_none() {
            state.site = Some(
                site::read(&self.neutron, &self.config)
                    .await
                    .context("cannot read the cluster's ranges and groups")?,
            );
        }
        let begun = Instant::now();
        let (desired, stored, subject) = loop {
            let open = {
                let (mut index, none) = (self.index.lock(), BTreeSet::new());
                let is_early = self.started.elapsed() < takeover::PATIENCE;
                if is_early && takeover::is_awaited(&index, &self.config, owner) {
                    return Ok(Some(RETRY));
                }
                let defaults = state.defaults.as_ref().or((*owner != Owner::Defaults).then_some(&none));
                let Some(defaults) = defaults else { return Ok(None) };
                let answers = &state.knowledge.answers;
                let desired = match state.site.as_ref().filter(|_| is_exposed) {
                    Some(site) => exposed::resolve(&index, &self.config, answers, site).map(Some),
                    None => resolve(&index, &self.config, defaults, answers, owner),
                };
                let planned = desired.as_ref().ok().and_then(Option::as_ref);
                index.follow(owner, planned.map(|it| it.follows).unwrap_or_default());
                match planned.map(|it| state.knowledge.open_questions(it, begun)).unwrap_or_default() {
                    open if open.is_empty() => {
                        break (desired, index.records.get(owner).cloned(), index.subject(owner));
                    }
                    open => open,
                }
            };
            self.answer(open, &mut state.knowledge).await?;
        };
        let poll = desired.iter().flatten().any(questions::needs_polling).then_some(POLL);
        state.knowledge.keep_only(&desired.iter().flatten().flat_map(|it| &it.asked).collect());
        let version = stored.as_ref().map_or(0, |stored| stored.resource_version);
        // A restore of etcd takes the mirror back too.
        if std::mem::replace(&mut state.version, version) > version {
            state.mirrored = None;
        }
        let warn = |reason, message: String| {
            subject.iter().for_each(|it| self.events.warning(it.clone(), reason, message.clone()))
        };
        let mut record = Record { client: &self.client, store: &self.records, owner, stored };
        let is_bare = record.stored.is_none() && state.strays.is_empty();
        let outcome = match desired {
            Ok(desired) if is_bare && desired.as_ref().is_none_or(Desired::is_empty) => {
                desired.iter().flat_map(|it| &it.notes).for_each(|(reason, note)| warn(reason, note.clone()));
                *state = State { knowledge: std::mem::take(&mut state.knowledge), ..State::default() };
                Ok(None)
            }
            Ok(None) if !record.has_outlived_its_owner().await? => Ok(Some(RETRY)),
            Ok(desired) => {
                let desired = desired.unwrap_or_else(|| Desired::nothing(owner, record.spec().subject));
                desired.notes.iter().for_each(|(reason, note)| warn(reason, note.clone()));
                if !desired.address_groups.is_empty()
                    && let Ok(extensions) = self.neutron.extensions().await
                    && let Some(doubt) = extensions.doubt_about_address_groups()
                {
                    warn("KuryrPolicyMayBeOpen", format!("{doubt}; remove [policy] peers"));
                }
                for (pod, port) in &desired.shut_out {
                    let message = format!(
                        "an Ingress or a Route leads to its port {port}, where no NetworkPolicy admits the router; \
                         admit the namespaces with the label {ROUTER_LABEL}"
                    );
                    self.events.warning(pod.clone(), "KuryrRouterNotAdmitted", message);
                }
                let outcome = self
                    .events
                    .awaiting(
                        subject.clone(),
                        "its security groups",
                        self.converge(desired, &mut record, state),
                    )
                    .await;
                if matches!(outcome, Ok(Some(Duration::ZERO))) && *owner != Owner::Cluster {
                    warn(
                        WAITING,
                        "Neutron is still making its rules; until then it allows less than it says".into(),
                    );
                }
                outcome
            }
            Err(why) => Err(anyhow!(why)),
        };
        outcome.map(|wake| wake.into_iter().chain(poll).min())
    }

    /// Asks to run again at once if rules are still to be added.
    async fn converge(&self, mut desired: Desired, record: &mut Record<'_>, state: &mut State) -> Outcome {
        let (owner, before) = (record.owner, record.spec());
        let taken_over = self.index.lock().policy(owner).filter(|policy| policy.has_finalizer).cloned();
        let mut groups =
            Groups { neutron: &self.neutron, ownership: &self.ownership, observed: Observed::default() };
        match state.observed.take() {
            Some(observed) => groups.observed = observed,
            None => groups.read(&desired, record.stored.as_deref(), &state.strays).await?,
        }
        let mut addresses = BTreeSet::from_iter(before.addresses.clone());
        addresses.extend(desired.addresses.iter().map(IpAddr::to_string));
        let mut added = Ok(());
        if addresses.len() > before.addresses.len() {
            let known = BTreeSet::from_iter(&before.addresses);
            let new = addresses.iter().filter(|it| !known.contains(it));
            let pending = BTreeSet::from_iter(new.chain(&before.pending).cloned()).into_iter().collect();
            let (subject, addresses) = (desired.subject.clone(), addresses.into_iter().collect());
            added = record.write(Spec { subject, addresses, pending, ..before.clone() }).await;
        }
        if let Some(policy) = taken_over.as_ref().filter(|_| added.is_ok()) {
            added = match record.original_group(policy).await {
                Ok(Some(id)) => groups.adopt(&id, policy, &desired.project).await.map_err(Into::into),
                none => none.map(drop),
            };
        }
        let is_settled = self.weigh_claims(&mut desired, &groups.observed, &mut state.verdicts).await;
        let changes = |groups: &Groups| diff(&desired, &groups.observed, &before.groups);

        let mut due = changes(&groups);
        if added.is_ok() && !(due.new_groups.is_empty() && due.new_address_groups.is_empty()) {
            let create = async {
                let granted = self
                    .admit(owner, Scarce::Groups, &desired, &groups.observed, due.new_groups.len())
                    .await?;
                due.new_groups.truncate(granted);
                groups.create(&desired, &due).await
            };
            added = create.await.context("cannot make a group");
            due = changes(&groups);
        }
        if added.is_ok() && !due.new_groups.is_empty() {
            added = Err(anyhow!("cannot make a group: the namespace has had its share"));
        }
        if added.is_ok() && !(due.missing_rules.is_empty() && due.missing_addresses.is_empty()) {
            // The original's group serves meanwhile.
            let until = (matches!(owner, Owner::Policy(_) | Owner::Cluster) && taken_over.is_none())
                .then(|| Instant::now() + FILLING);
            let add = async {
                let wanted = due.missing_rules.iter().map(|(_, rules)| rules.len()).sum();
                let granted = self.admit(owner, Scarce::Rules, &desired, &groups.observed, wanted).await?;
                groups.add(&desired, &due, granted, until).await
            };
            added = add.await.context("cannot add a rule");
            due = changes(&groups);
        }
        // What is no longer allowed goes even if the new cannot be recorded or added.
        if !(due.surplus_rules.is_empty() && due.surplus_addresses.is_empty()) {
            added = groups.remove(&due).await.context("cannot remove a rule").and(added);
            due = changes(&groups);
        }
        self.tally(owner, &desired, &groups.observed);
        if let Err(error) = added {
            // The failure may last, and a port is not reused while its address is listed.
            let (mut spec, needed) = (record.spec(), &named(&groups.observed) | &desired.addresses);
            spec.addresses.retain(|text| text.parse().is_ok_and(|address| needed.contains(&address)));
            spec.pending = pending(&desired, &due);
            // The first cause stays: each write makes it try again at once.
            if spec.problem.is_empty() && (!spec.pending.is_empty() || *owner == Owner::Cluster) {
                spec.problem = format!("{error:#}").chars().take(500).collect();
            }
            return record.write(spec).await.and(Err(error));
        }
        // Running pods would swap their groups for the cluster's incomplete ones.
        if *owner != Owner::Cluster || due.missing_rules.is_empty() {
            record.write(published(&desired, &groups.observed, &due)).await?;
        }
        if !due.missing_rules.is_empty()
            && matches!(owner, Owner::Policy(_) | Owner::Cluster)
            && taken_over.is_none()
        {
            state.observed = Some(groups.observed);
            return Ok(Some(Duration::ZERO));
        }
        if let Some(policy) = &taken_over {
            record.release(policy).await?;
        }

        let mut unused = due.retired_groups.clone();
        unused.retain(|id| !self.index.lock().is_carried(id));
        let is_ours = |id: &String| self.index.lock().is_recorded(id);
        let kept = groups.delete(&unused, is_ours).await.context("cannot delete a group")?;
        kept.named
            .iter()
            .for_each(|(id, naming)| self.tell_of_foreign_rules(owner, &desired.subject, id, naming));
        if !(due.retired_groups.is_empty() && due.retired_address_groups.is_empty()) {
            let deleted = groups.delete_address_groups(&changes(&groups)).await;
            deleted.context("cannot delete an address group")?;
            record.write(published(&desired, &groups.observed, &changes(&groups))).await?;
        }
        self.tally(owner, &desired, &groups.observed);
        groups.tag().await?;
        // Neutron has deleted the rules that named a group, with the group.
        let is_gone = |id: &String| unused.contains(id) && !groups.observed.groups.contains_key(id);
        let is_true = !groups
            .observed
            .groups
            .values()
            .flat_map(|it| &it.rules)
            .flat_map(|it| &it.remote_group_id)
            .any(is_gone);
        (state.observed, state.strays) =
            (Some(groups.observed).filter(|it| is_true && *it != Observed::default()), Vec::new());
        let shown = self.index.lock().mirrored_policy(owner).cloned();
        if let Some(policy) = shown {
            record.mirror(&policy, &mut state.mirrored).await?;
        }
        Ok((kept.is_in_use || !is_settled).then_some(RETRY).or((!kept.named.is_empty()).then_some(POLL)))
    }
}
