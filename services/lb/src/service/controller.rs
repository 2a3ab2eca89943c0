//! Reconciles one Service: observe, decide, then carry the steps out. It waits by asking to run again.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use kuryr_cloud::{
    Mark,
    abilities::{OVN, provider_name},
    octavia::Managed,
    shares::Scarce,
};
use kuryr_config::GroupsDriver;
use kuryr_proto::{KuryrLoadBalancer, ObjectName, Service};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::events::{Events, Subject},
    stream::store::RecordStore,
};
use tokio::time::Instant;

use super::{
    balancer::{Address, Rival, Search},
    decide::{self, FIRST_SLICE, Observed, Step},
    desired::{Desired, Exposure, desire},
    floating::FloatingIps,
    need::Need,
    plan::bodies::Bodies,
    record::{self, Record},
    state::{Found, Listing, State},
};
use crate::{
    gates,
    index::{ServiceEntry, Shared},
    metrics::Metrics,
    model::{
        Notes,
        capabilities::{Capabilities, NoBalancers, Vip},
        is_api_service, is_exposed, parse_ip,
        tree::{Tree, serves_despite_failure},
        write::Write,
    },
    octavia::Clients,
};

const MOST_REBUILDS: usize = 2;

pub struct ServiceController {
    pub index: Shared,
    pub cloud: Arc<Clients>,
    pub records: Arc<RecordStore<KuryrLoadBalancer>>,
    pub events: Events,
    pub metrics: Metrics,
    /// The Services that have given up a load balancer that served, until they have a sound one.
    pub rebuilding: parking_lot::Mutex<BTreeSet<ObjectName>>,
}

impl Controller for ServiceController {
    const NAME: &str = "service";
    /// Long enough for Octavia to take a pool of thousands in one call.
    const DEADLINE: Duration = Duration::from_secs(900);
    type Key = ObjectName;
    type State = State;
    /// From the sweep, with the UID of the Service.
    type Message = (String, Arc<Listing>);

    fn keys(&self) -> Vec<ObjectName> {
        self.index.lock().names()
    }

    fn receive(state: &mut State, (uid, listing): Self::Message) {
        state.enter(&uid);
        state.compare(&listing);
    }

    fn abandon(&self, name: &ObjectName) {
        self.rebuilding.lock().remove(name);
        self.metrics.forget(name);
    }

    async fn reconcile(&self, state: &mut State, Context { key: name, .. }: &Context<Self>) -> Outcome {
        let config = &self.cloud.config;
        let entry = self.index.lock().vetted(name, |it| is_exposed(it, config));
        // With Services off, those that have load balancers keep them.
        let served = entry.service.as_ref().filter(|_| config.kubernetes.services || entry.record.is_some());
        let mut need = served.map(|it| Need::of(it, config)).unwrap_or_default();
        if need.balancer.is_some() && !entry.refusals.is_empty() {
            need.notes.insert("KuryrEndpointRefused", entry.refusals.clone());
        }
        // These concern every load balancer, and this is the Service that every cluster has.
        if is_api_service(name)
            && let Some(known) =
                self.cloud.capabilities.lock().await.as_ref().filter(|it| !it.problems.is_empty())
        {
            need.notes.insert("KuryrServiceNetworkProblem", known.problems.clone());
        }
        // A record that is another Service's is dealt with first.
        let stale = entry.record.as_ref().map(|record| record.service_uid.as_str()).filter(|uid| {
            let is_own =
                |service: &Service| *uid == service.uid || (uid.is_empty() && need.balancer.is_some());
            !entry.service.as_ref().is_some_and(is_own)
        });
        let held = entry.service.as_ref().filter(|service| {
            service.has_finalizer
                || entry.record.is_some()
                || need != Need::default()
                || state.uid == service.uid
        });
        let Some(uid) = stale.or(held.map(|service| service.uid.as_str())) else {
            *state = State::default();
            self.abandon(name);
            return Ok(None);
        };
        state.enter(uid);
        let service = entry.service.as_ref().filter(|service| service.uid == uid);
        let record = Record {
            client: &self.cloud.kube,
            store: &self.records,
            name,
            service_uid: uid,
            stored: entry.record.clone(),
            published: service.map(|service| service.ingress.clone()).unwrap_or_default(),
            is_contested: service.is_some_and(|service| !service.status_writer.is_empty()),
        };
        let mut run = Run { controller: self, cloud: &self.cloud, service, record, state };
        let work = async {
            match service {
                Some(service) => run.serve(service, &mut need, &entry).await,
                None => run.release().await,
            }
        };
        let outcome = self.events.awaiting(service.map(Subject::service), "its load balancer", work).await;
        if let Err(error) = &outcome {
            let reason = if need.balancer.is_some() { "KuryrEnsureLBError" } else { "KuryrReleaseLBError" };
            run.warn(reason, format!("{error:#}"));
        }
        state.problem = outcome.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
        if state.goes_without && state.noted.is_empty() {
            *state = State::default();
        }
        outcome
    }
}

/// One reconcile.
struct Run<'a> {
    controller: &'a ServiceController,
    cloud: &'a Clients,
    /// `None` if only its record is left.
    service: Option<&'a Service>,
    record: Record<'a>,
    state: &'a mut State,
}

/// What the steps of `decide::serve` refer to.
struct Goal<'a> {
    service: &'a Service,
    desired: &'a Desired,
    bodies: &'a Bodies<'a>,
    tree: Option<&'a Tree>,
}

impl<'a> Run<'a> {
    fn warn(&self, reason: &'static str, message: String) {
        if let Some(service) = self.service {
            self.controller.events.warning(Subject::service(service), reason, message);
        }
    }

    /// Gives the Service a load balancer, or takes away the one that it is not to have.
    async fn serve(&mut self, service: &Service, need: &mut Need, entry: &ServiceEntry) -> Outcome {
        self.state.goes_without = false;
        if let Some((_, cluster_ip)) = need.balancer {
            match self.cloud.capabilities().await {
                Ok(capabilities) => {
                    self.check_subnet(cluster_ip, &capabilities).await?;
                    if let Some(vip) = need.place(&capabilities) {
                        let wait = self.ensure(service, vip, &need.notes, entry, capabilities).await?;
                        return Ok(wait.into_iter().chain(self.state.pace.next_look(Instant::now())).min());
                    }
                }
                // A load balancer that it has stays, until the settings or the catalog are mended.
                Err(error) if error.is::<NoBalancers>() && self.record.stored.is_none() => {
                    need.refuse(&error.to_string())
                }
                Err(error) => return Err(error),
            }
        }
        let has_strays = self.state.has_stray_balancer || self.state.has_stray_floating_ip;
        if (self.record.stored.is_some() || service.has_finalizer || has_strays)
            && let Some(wait) = self.release().await?
        {
            return Ok(Some(wait));
        }
        self.controller.abandon(self.record.name);
        self.state.goes_without = true;
        let warnings = decide::warnings(need.notes.clone(), self.state);
        self.carry_out(warnings, None, None).await
    }

    /// A load balancer on a cluster IP outside the service subnet shows that the setting is wrong, and that must
    /// not cost every Service its load balancer.
    async fn check_subnet(&self, cluster_ip: IpAddr, capabilities: &Capabilities) -> Result<()> {
        let recorded = self.record.balancer_id();
        if capabilities.vip(cluster_ip).is_none() && !recorded.is_empty() && self.state.found.is_none() {
            let balancer = self.cloud.octavia.load_balancer(recorded).await?;
            if balancer.is_some_and(|it| parse_ip(&it.vip_address) == Some(cluster_ip)) {
                bail!("{}, though its load balancer {recorded} has it", capabilities.outside(cluster_ip));
            }
        }
        Ok(())
    }

    fn project(&self) -> Option<Result<String, String>> {
        self.controller.index.lock().project_of(&self.record.name.namespace)
    }

    async fn find(&mut self, vip: Option<&Vip>, project: &str) -> Result<Option<Managed>> {
        let is_present = self.service.is_some();
        let search = Search { cloud: self.cloud, record: &self.record, is_present, vip, project };
        let (own, complaint) = search.find(&mut self.state.balancer_id).await?;
        complaint.into_iter().for_each(|message| self.warn("KuryrForeignResource", message));
        Ok(own)
    }

    async fn ensure(
        &mut self,
        service: &Service,
        vip: Vip,
        notes: &Notes,
        entry: &ServiceEntry,
        mut capabilities: Arc<Capabilities>,
    ) -> Outcome {
        let (cloud, name) = (self.cloud, self.record.name);
        // The namespace's arrival queues the Service again.
        let Some(project) = self.project().transpose().map_err(|why| anyhow!(why))? else { return Ok(None) };
        // A deleted record is made anew, unless it may be all that leads back to an unmarked floating IP.
        // A namespace that is being deleted admits no new one, and without it the load balancer would be an orphan.
        let is_ending =
            self.controller.index.lock().namespaces.get(&service.namespace).is_some_and(|it| it.deleting);
        if !is_ending
            && entry.record.as_ref().is_some_and(|stored| stored.deleting && stored.floating_ip.is_none())
        {
            return self.record.remove().await.map(|()| None);
        }
        // A new record for a Service that vanished with the old one would lead past the limit on deletions.
        if entry.record.is_none() && !self.record.service_exists().await? {
            return Ok(Some(FIRST_SLICE));
        }
        // Clients expect any other Service to be gone when its deletion returns. Its record outlasts it.
        if !service.has_finalizer && service.r#type == "LoadBalancer" {
            self.record.set_finalizer(true).await?;
        }
        let found = self.observe(&vip, &project).await?;
        let (balancer, tree) = found.as_ref().map(|it| (&it.balancer, &it.tree)).unzip();
        self.controller.metrics.show(name, tree);
        // An existing load balancer changes its provider only on the operator's word.
        let kept =
            balancer.filter(|it| it.owned().is_none() || cloud.config.kubernetes.octavia_provider.is_none());
        let provider = &capabilities
            .offer
            .enabled_name(kept.map_or(&capabilities.provider, |it| &it.provider))
            .to_owned();
        let gated = self.controller.index.lock().roster.backends(name);
        let slices = self.state.pace.admit(&gated, &entry.slices, Instant::now());
        let desire = |it: &Capabilities| {
            desire(service, vip.clone(), slices.values(), &cloud.config, it, provider_name(provider))
        };
        let mut desired = desire(&capabilities);
        // A namespace's subnet can be newer than the capabilities. An address that no subnet has costs one look.
        if !desired.unplaced.is_subset(&self.state.unplaced) {
            capabilities = cloud.capabilities_after(&capabilities).await?;
            desired = desire(&capabilities);
        }
        self.state.unplaced.clone_from(&desired.unplaced);
        for (reason, causes) in notes {
            desired.notes.entry(reason).or_default().splice(..0, causes.clone());
        }
        let (description, tags) =
            (cloud.ownership.describe(Mark::Service(&service.uid)), &cloud.ownership.tags);
        let bodies =
            Bodies { provider, version: capabilities.offer.version, project: &project, description, tags };
        let under_policy = cloud.config.kubernetes.groups_driver == GroupsDriver::Policy;
        let steps = {
            // Only one that has failed takes a turn, so no other's plan waits for this lock.
            let mut turns =
                balancer.filter(|it| serves_despite_failure(it)).map(|_| self.controller.rebuilding.lock());
            let may_rebuild = turns.as_ref().is_none_or(|it| it.len() < MOST_REBUILDS || it.contains(name));
            let observed =
                Observed { service, entry, found: found.as_ref(), gated: &gated, under_policy, may_rebuild };
            let steps = decide::serve(&mut desired, &observed, &bodies, self.state, Instant::now());
            if steps.iter().any(|step| matches!(step, Step::Write(Write::DeleteBalancer(_)))) {
                turns.iter_mut().for_each(|it| _ = it.insert(name.clone()));
            }
            steps
        };
        if balancer.is_some_and(|it| it.provisioning_status == "ACTIVE") {
            self.controller.rebuilding.lock().remove(name);
        }
        self.carry_out(steps, balancer, Some(&Goal { service, desired: &desired, bodies: &bodies, tree }))
            .await
    }

    async fn observe(&mut self, vip: &Vip, project: &str) -> Result<Option<Found>> {
        if self.state.found.is_some() {
            return Ok(self.state.found.clone());
        }
        let Some(balancer) = self.find(Some(vip), project).await? else { return Ok(None) };
        let mut is_overdue = std::mem::take(&mut self.state.pacing.is_overdue);
        if std::mem::replace(&mut self.state.stamp, balancer.updated_at.clone()) != balancer.updated_at
            && balancer.provisioning_status == "ACTIVE"
        {
            (is_overdue, self.state.pacing.progressed_at) = (false, Some(Instant::now()));
        }
        let mut tree =
            self.cloud.read((*balancer).clone(), is_overdue || !self.state.stuck.is_empty()).await?;
        tree.give_up_on(&mut self.state.stuck, is_overdue);
        if balancer.provider == OVN {
            tree.doubt_members(&mut self.state.mended_pools);
        }
        let found = Found { tree, balancer };
        if found.tree.pending().is_none() {
            (self.state.found, self.state.pacing.pending_since) = (Some(found.clone()), None);
        }
        Ok(Some(found))
    }

    /// Works from any partial state, and without the Service.
    async fn release(&mut self) -> Outcome {
        let is_present = self.service.is_some();
        // If the record is gone too, the cluster has lost its state, and the sweep decides.
        if !is_present && (self.record.service_exists().await? || !self.record.exists().await?) {
            return Ok(Some(FIRST_SLICE));
        }
        let project = self.project().and_then(Result::ok).unwrap_or_default();
        self.state.found = None;
        let (vips, balancer) = match self.remains(&project).await {
            // Closing does not wait for Octavia.
            Err(error) if is_present => {
                return self.floating_ips(None).release_marked().await.and(Err(error));
            }
            remains => remains?,
        };
        let steps = decide::release(is_present, balancer.as_ref(), self.state, Instant::now());
        if let Some(wait) = self.carry_out(steps, balancer.as_ref(), None).await? {
            return Ok(Some(wait));
        }
        // The last create may have failed halfway.
        if self.cloud.clear_addresses(&vips, &project, &mut self.state.leftover).await? == Address::Leftover {
            return Ok(Some(FIRST_SLICE));
        }
        self.record.remove().await?;
        if self.service.is_some_and(|service| service.has_finalizer) {
            self.record.set_finalizer(false).await?;
        }
        *self.state =
            State { uid: self.record.service_uid.to_owned(), goes_without: true, ..State::default() };
        Ok(None)
    }

    /// Where a load balancer can be, and the one that there is.
    async fn remains(&mut self, project: &str) -> Result<(Vec<Vip>, Option<Managed>)> {
        let capabilities = match self.cloud.capabilities().await {
            Err(error) if error.is::<NoBalancers>() => None,
            capabilities => Some(capabilities?),
        };
        let recorded = self.record.stored.iter().map(|stored| &stored.ip);
        let addresses = recorded.chain(self.service.iter().flat_map(|it| &it.cluster_ips));
        let place =
            |address| capabilities.as_ref().and_then(|it| it.vip(address).or_else(|| it.stand_in(address)));
        let addresses = BTreeSet::from_iter(addresses.filter_map(|it| parse_ip(it)));
        let vips = Vec::from_iter(addresses.into_iter().filter_map(place));
        let balancer = match self.find(vips.first(), project).await {
            Err(error) if error.is::<Rival>() => None,
            found => found?,
        };
        Ok((vips, balancer))
    }

    fn floating_ips<'b>(&'b mut self, balancer: Option<&'b Managed>) -> FloatingIps<'a, 'b> {
        let (events, subject) = (&self.controller.events, self.service.map(Subject::service));
        FloatingIps {
            cloud: self.cloud,
            index: &self.controller.index,
            record: &mut self.record,
            balancer,
            events,
            subject,
        }
    }

    async fn carry_out(
        &mut self,
        steps: Vec<Step>,
        balancer: Option<&Managed>,
        goal: Option<&Goal<'_>>,
    ) -> Outcome {
        let (cloud, name, mut outcome) = (self.cloud, self.record.name, Ok(None));
        let (goal, own) = (|| goal.context("it has no goal"), || balancer.context("it has no load balancer"));
        let groups = &cloud.config.neutron_defaults.pod_security_groups;
        let spec = |it: &Goal| record::spec(it.service, it.desired, it.bodies, groups);
        for step in steps {
            match step {
                Step::Warn(reason, message) => {
                    tracing::warn!("Service {name}: {message}");
                    self.warn(reason, message);
                }
                Step::Distrust => self.record.set_trusted(&BTreeSet::new()).await?,
                Step::Trust => {
                    let addresses = cloud.neutron.amphora_addresses(&own()?.vip_port_id).await?;
                    self.record.set_trusted(&addresses).await?;
                    self.state.trusted = Some(own()?.updated_at.clone());
                }
                Step::OpenGates(pods) => {
                    for pod in &pods {
                        if let Err(error) = gates::vouch(&cloud.kube, name, pod).await {
                            tracing::warn!("Service {name}: {error:#}");
                            self.state.pace.try_again(Instant::now());
                            break;
                        }
                        self.state.pace.vouched(pod);
                    }
                }
                Step::Reserve => {
                    // While something fails, `Describe` never comes to free the addresses.
                    let (goal, none, is_failing) = (goal()?, Tree::default(), !self.state.problem.is_empty());
                    let actual =
                        goal.tree.or(Some(&none)).filter(|tree| is_failing && tree.pending().is_none());
                    self.record.reserve(spec(goal), goal.desired, actual).await?
                }
                Step::ShowVip(true) => self.record.publish(&own()?.vip_address).await?,
                Step::ShowVip(false) => self.record.unpublish(&own()?.vip_address).await?,
                Step::Describe => {
                    let tree = goal()?.tree.context("it has no load balancer")?;
                    self.record.describe(spec(goal()?), goal()?.desired, tree).await?
                }
                Step::Withdraw => {
                    self.floating_ips(balancer).withdraw(Exposure::None, None).await?;
                    (self.state.floating, self.state.has_stray_floating_ip) =
                        (Some((Exposure::None, String::new(), None)), false);
                }
                Step::MarkFloatingIp => drop(self.floating_ips(balancer).find().await?),
                Step::Expose(exposure) => {
                    outcome = self.expose(exposure, goal()?.bodies.project, own()?).await.map(|()| None);
                    self.state.published = Some(Instant::now());
                    if let Err(error) = &outcome {
                        self.warn("KuryrFloatingIPError", format!("{error:#}"));
                    }
                }
                Step::Announce => {
                    let message = format!("the load balancer {} serves {}", own()?.id, own()?.vip_address);
                    let subject = Subject::service(goal()?.service);
                    self.controller.events.normal(subject, "KuryrEnsuredLB", message);
                }
                Step::Create => {
                    // A rebuild takes nothing more.
                    if self.record.balancer_id().is_empty() {
                        let held = self.controller.index.lock().rank(
                            name,
                            |_| true,
                            |it| !it.load_balancer_id.is_empty(),
                        );
                        cloud.shares.take(Scarce::LoadBalancers, goal()?.bodies.project, held, 1).await?;
                    }
                    let id = cloud.create(goal()?.desired, goal()?.bodies, self.state).await?;
                    tracing::info!("Service {name}: creating the load balancer {id}");
                    (self.state.balancer_id, self.state.pacing.pending_since) = (Some(id), None);
                    outcome = Ok(Some(self.state.pacing.next_poll(Instant::now())));
                }
                Step::Write(write) => {
                    self.state.found = None;
                    if let Write::SetMembers { pool, .. } = &write {
                        self.state.mended_pools.remove(pool);
                    }
                    outcome = Ok(Some(cloud.attempt(own()?, &write, &mut self.state.pacing).await?));
                }
                Step::Outwait(status) => {
                    let (pause, complaint) = cloud.outwait(&own()?.id, &status, &mut self.state.pacing);
                    complaint.into_iter().for_each(|(reason, message)| self.warn(reason, message));
                    outcome = Ok(Some(pause));
                }
                Step::Wait(wait) => outcome = Ok(Some(wait)),
                Step::Fail(why) => bail!(why),
            }
        }
        outcome
    }

    async fn expose(&mut self, exposure: Exposure, project: &str, balancer: &Managed) -> Result<()> {
        let settled = (exposure, balancer.vip_port_id.clone(), self.record.floating_ip());
        let is_concerned = exposure != Exposure::None || settled.2.is_some();
        if is_concerned && self.state.floating.as_ref() != Some(&settled) {
            let ip = self.floating_ips(Some(balancer)).expose(exposure, project, &settled.1).await?;
            (self.state.floating, self.state.has_stray_floating_ip) =
                (Some((exposure, settled.1, ip)), false);
        }
        match self.record.floating_ip() {
            Some(ip) => self.record.publish(&ip.ip_addr).await,
            None => Ok(()),
        }
    }
}
