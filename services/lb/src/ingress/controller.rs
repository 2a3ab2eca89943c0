//! Reconciles the router. Each run makes at most one write to Octavia, and waits by asking to run again.

mod balancer;
mod record;
mod status;
mod vault;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::{Api, ResourceExt, api::ListParams};
use kuryr_cloud::{ErrorKind, barbican::Barbican, octavia::LoadBalancer};
use kuryr_config::GroupsDriver;
use kuryr_records::{
    StoredRouter,
    router::{Certificate, NAME, Spec},
};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::{events::Events, failed},
    stream::store::RecordStore,
};
use tokio::time::Instant;

use self::{
    record::Record,
    status::{Said, routes},
    vault::Vault,
};
use super::{
    bodies::{Bodies, OWN_NAME},
    hosts::{Clear, Hosts},
    layout::Layout,
    pattern::Host,
    plan::{Plan, plan},
    pools::namespace_of,
    table::Table,
};
use crate::{
    index::{
        Shared,
        routing::{Objects, is_ours},
    },
    model::{
        capabilities::Capabilities,
        pacing::{Pacing, Turn},
        tree,
        write::Write,
    },
    octavia::Clients,
};

/// All Ingresses and Routes are one key, since they share one load balancer.
pub const KEY: &str = "router";
/// The reason of Events about a call that failed.
const ERROR: &str = "KuryrRouterError";
const SOON: Duration = Duration::from_secs(1);
/// With routing off, nothing watches for the last Ingress to go.
const WHILE_OFF: Duration = Duration::from_secs(15);

pub struct IngressController {
    pub index: Shared,
    pub cloud: Arc<Clients>,
    pub barbican: Barbican,
    pub records: Arc<RecordStore<StoredRouter>>,
    pub events: Events,
}

/// What a replica remembers of the router. Any of it can be lost, and read again.
#[derive(Default, PartialEq)]
pub struct State {
    balancer_id: Option<String>,
    record: Record,
    pacing: Pacing,
    vault: Vault,
    said: Said,
    /// As last read, with nothing pending.
    layout: Layout,
    /// `None` if the load balancer has to be read again.
    observed: Option<Observed>,
    /// The write since `layout` was read.
    last: Option<Write>,
    /// The load balancer as it was when all its parts were last read.
    verified: LoadBalancer,
    /// Whether its address and its amphorae have been looked up since the last sweep.
    is_located: bool,
    /// The hosts that a failure of the router concerns; `None` for all.
    unsettled: Option<BTreeSet<Host>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Observed {
    Absent,
    /// Pending, or in ERROR and out of service.
    Unsettled(Box<LoadBalancer>),
    /// `layout` has it.
    Settled,
}

impl State {
    /// Has everything compared with the cloud again. Unless `thorough`, the load balancer's time stamp answers for its parts.
    fn doubt(&mut self, thorough: bool) {
        (self.observed, self.is_located) = (None, false);
        self.verified = if thorough { LoadBalancer::default() } else { self.verified.clone() };
        self.balancer_id = None;
        self.pacing.refused.clear();
        self.vault.doubt();
    }
}

fn in_error(id: &str) -> String {
    format!("the router {id} is in ERROR; repair it, as by `openstack loadbalancer failover {id}`")
}

/// What the cluster asks for.
struct Desired<'a> {
    objects: &'a Objects,
    hosts: Hosts<'a>,
    table: Table,
    certificates: Vec<Certificate>,
}

impl Desired<'_> {
    /// Before an address becomes a member, the record lists it, so that ipam-port does not reuse it.
    fn reserve(&self, record: &mut Spec) {
        for (key, pool) in self.table.pools.iter().filter(|(_, pool)| !pool.members.is_empty()) {
            if let Some(namespace) = namespace_of(key) {
                record.backends.entry(namespace.to_owned()).or_default().extend(pool.members.keys());
            }
        }
    }
}

impl Controller for IngressController {
    const NAME: &str = KEY;
    const DEADLINE: Duration = Duration::from_secs(900);
    type Key = &'static str;
    type State = State;
    /// From the sweep: whether to read every part again.
    type Message = bool;

    fn keys(&self) -> Vec<&'static str> {
        Vec::from_iter(
            (self.cloud.config.ingress.is_on() || self.index.lock().routing.record.is_some()).then_some(KEY),
        )
    }

    fn receive(state: &mut State, thorough: bool) {
        state.doubt(thorough);
    }

    async fn reconcile(&self, state: &mut State, _: &Context<Self>) -> Outcome {
        if self.keys().is_empty() {
            return Ok(None);
        }
        let objects = self.index.lock().routing.clone();
        let outcome = self.route(&objects, state).await;
        if let Err(error) = &outcome {
            self.warn_unsettled(&objects, state, ERROR, &format!("{error:#}"));
        }
        outcome.map(|wait| wait.into_iter().chain(state.vault.retry()).min())
    }
}

impl IngressController {
    fn warn_unsettled(&self, objects: &Objects, state: &State, reason: &'static str, message: &str) {
        let served = objects.served();
        let hosts = Hosts::new(&served, &state.record.spec.hosts);
        let is_unsettled = |host| state.unsettled.as_ref().is_none_or(|hosts| hosts.contains(host));
        for object in &served {
            if hosts.reports[object.spec.uid.as_str()].hosts.iter().any(is_unsettled) {
                self.events.warning(object.subject(), reason, message.to_owned());
            }
        }
    }

    async fn route(&self, objects: &Objects, state: &mut State) -> Outcome {
        state.record.read(&self.records, objects.record.as_deref()).await?;
        let unsettled = state.unsettled.take();
        let (capabilities, observed) = (self.cloud.capabilities().await?, self.look(state).await?);
        let is_updating =
            matches!(&observed, Observed::Unsettled(it) if it.provisioning_status == "PENDING_UPDATE");
        state.unsettled = unsettled.filter(|_| is_updating);
        let desired = self.desired(objects, &observed, &capabilities, state).await;
        let is_needed = objects.class.is_some() || !desired.hosts.reports.is_empty();
        let address = state.record.spec.address.clone();
        // Refusals need no router, and an address must leave a status before the record forgets it.
        let told = self.write_statuses(objects, &desired.hosts, &address, |_| false, &mut state.said).await;
        let name =
            if observed == Observed::Settled { &state.layout.balancer.name } else { OWN_NAME }.to_owned();
        let bodies = Bodies {
            name: &name,
            version: capabilities.offer.version,
            ownership: &self.cloud.ownership,
            defaults: &self.cloud.config.octavia_defaults,
        };
        let wait = match observed {
            Observed::Absent => self.establish(&desired, is_needed, &bodies, &capabilities, state).await,
            Observed::Unsettled(balancer) => self.outwait(&balancer, objects, state).await,
            Observed::Settled if is_needed || self.own_router(&state.layout.balancer).is_none() => {
                self.converge(&desired, &bodies, state).await
            }
            Observed::Settled if self.is_abandoned().await? => {
                self.delete_router(&state.layout.balancer.clone(), "nothing uses it", state).await
            }
            Observed::Settled => Ok(Some(if self.cloud.config.ingress.is_on() { SOON } else { WHILE_OFF })),
        }?;
        Ok(wait.into_iter().chain((!told).then_some(SOON)).min())
    }

    async fn look(&self, state: &mut State) -> Result<Observed> {
        if let Some(observed) = &state.observed {
            return Ok(observed.clone());
        }
        let mut balancer = match &state.balancer_id {
            Some(id) => self.cloud.octavia.load_balancer(id).await?,
            None => None,
        };
        if balancer.is_none() {
            balancer = self.find_router(&state.record.spec.load_balancer_id).await?;
            if balancer.as_ref() != Some(&state.verified) {
                (state.layout, state.is_located) = (Layout::default(), false);
            }
        }
        state.balancer_id = balancer.as_ref().map(|balancer| balancer.id.clone());
        let observed = match balancer {
            None => Observed::Absent,
            Some(balancer)
                if balancer.provisioning_status != "ACTIVE" && !tree::serves_despite_failure(&balancer) =>
            {
                return Ok(Observed::Unsettled(balancer.into()));
            }
            Some(balancer) => {
                let is_whole = state.layout == Layout::default();
                state.layout = self.read_router(balancer, &state.layout, state.last.as_ref()).await?;
                if is_whole {
                    state.verified = state.layout.balancer.clone();
                }
                (state.last, state.pacing.pending_since) = (None, None);
                Observed::Settled
            }
        };
        Ok(state.observed.insert(observed).clone())
    }

    async fn desired<'a>(
        &self,
        objects: &'a Objects,
        observed: &Observed,
        capabilities: &Capabilities,
        state: &mut State,
    ) -> Desired<'a> {
        let State { record: Record { spec: record, .. }, pacing, vault, layout, said, .. } = state;
        let served = objects.served();
        let mut hosts = Hosts::new(&served, &record.hosts);
        record.hosts =
            hosts.holders.iter().map(|(host, holder)| (host.to_string(), (*holder).to_owned())).collect();

        if *observed == Observed::Settled {
            vault.judge(&mut record.certificates, layout, |reference| {
                let mut refused = pacing.refused.iter();
                refused.find(|(write, _)| write.names_certificate(reference)).map(|(_, why)| why.clone())
            });
        }
        let one_at_a_time = match observed {
            Observed::Absent => pacing.build_in_steps,
            Observed::Unsettled(balancer) => balancer.provisioning_status != "PENDING_CREATE",
            Observed::Settled => true,
        };
        let choice = self.certify(&hosts.uses, &mut record.certificates, one_at_a_time, vault).await;
        for (object, note) in choice.notes {
            hosts.note(object, "KuryrCertificateProblem", note);
        }

        let ipv4 = match observed {
            Observed::Absent => capabilities.router_subnet().is_none_or(|(_, cidr)| cidr.addr().is_ipv4()),
            Observed::Unsettled(balancer) => !balancer.vip_address.contains(':'),
            Observed::Settled => !layout.balancer.vip_address.contains(':'),
        };
        let (mut pools, mut problems, mut unserved) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut sizes = BTreeMap::new();
        let entries = hosts.entries.iter().flat_map(|(host, paths)| paths.values().map(move |it| (host, it)));
        for (host, entry) in entries {
            let Some(target) = &entry.target else { continue };
            if entry.clear != Clear::Plain && !choice.hosts.contains(host) {
                unserved.push((entry.owner, host.clone()));
            }
            let make = || {
                let size: &mut usize = sizes.entry(&entry.owner.spec.namespace).or_default();
                let look_up = |name: &_| self.index.lock().vetted(name, |_| true);
                target.pool_within(size, ipv4, look_up)
            };
            let (_, own) = pools.entry(target.key.clone()).or_insert_with(make);
            problems.extend(own.iter().map(|problem| (entry.owner, problem.clone())));
        }
        problems.into_iter().for_each(|(object, problem)| hosts.note(object, "KuryrBackendProblem", problem));
        unserved.into_iter().for_each(|(object, host)| _ = hosts.report(object).hosts.remove(&host));
        self.send_routing_notes(&served, &hosts, said);

        let pools = pools.into_iter().map(|(key, (pool, _))| (key, pool)).collect();
        let references = choice.certificates.iter().map(|it| it.reference.clone()).collect();
        let table = Table::new(&hosts, &choice.hosts, pools, references);
        Desired { objects, hosts, table, certificates: choice.certificates }
    }

    /// With no load balancer: makes one if there is something to serve, and else clears up after the last.
    async fn establish(
        &self,
        desired: &Desired<'_>,
        is_needed: bool,
        bodies: &Bodies<'_>,
        capabilities: &Capabilities,
        state: &mut State,
    ) -> Outcome {
        let record = &mut state.record.spec;
        (record.load_balancer_id, record.sources, record.backends) = Default::default();
        desired.reserve(record);
        if !is_needed && !state.is_located && self.is_abandoned().await? {
            self.release_router_ips(|_, _| false).await?;
            (record.address, state.is_located) = (String::new(), true);
        }
        let (nothing, stored) = (Layout::default(), &mut record.certificates);
        let retired =
            self.retire_certificates(&desired.certificates, &nothing, stored, &mut state.vault).await;
        state.record.save(&self.records).await?;
        if desired.table.pools.is_empty() {
            return retired.map(|()| None);
        }
        let table = if state.pacing.build_in_steps { &Table::default() } else { &desired.table };
        (state.observed, state.is_located, state.pacing.pending_since) = (None, false, None);
        let created = self.create_router(bodies.balancer(table), capabilities).await;
        // One part that Octavia refuses must not cost all hosts their router.
        let is_refused = |kind| matches!(kind, ErrorKind::Invalid | ErrorKind::OverQuota);
        state.pacing.build_in_steps |= created.as_ref().is_err_and(|error| is_refused(error.kind()));
        let id = created.context("cannot create the router")?;
        tracing::info!("creating the router {id}");
        (state.balancer_id, state.layout) = (Some(id), nothing);
        Ok(Some(state.pacing.next_poll(Instant::now())))
    }

    async fn outwait(&self, balancer: &LoadBalancer, objects: &Objects, state: &mut State) -> Outcome {
        let (id, status) = (&balancer.id, &balancer.provisioning_status);
        state.record.save(&self.records).await?;
        if tree::failed(status) {
            if self.own_router(balancer).is_none() {
                bail!(in_error(id));
            }
            let message = format!("the router {id} is in ERROR, and is made anew");
            self.warn_unsettled(objects, state, "KuryrRebuildLB", &message);
            // If it has never served, one of its parts may be the cause.
            state.pacing.build_in_steps |= state.record.spec.load_balancer_id != *id;
            return self.delete_router(balancer, "it is in ERROR", state).await;
        }
        let (pause, stall) = self.cloud.outwait(id, status, &mut state.pacing);
        stall.inspect(|(reason, message)| self.warn_unsettled(objects, state, reason, message));
        Ok(Some(pause))
    }

    async fn delete_router(&self, balancer: &LoadBalancer, why: &str, state: &mut State) -> Outcome {
        let write = Write::DeleteBalancer(why.to_owned());
        if let Some(wait) = state.pacing.hold(&write, Instant::now()) {
            return Ok(Some(wait));
        }
        tracing::info!("deleting the router {}, because {why}", balancer.id);
        state.observed = None;
        self.cloud.write(&self.managed(balancer, &state.record.spec)?, write.clone()).await?;
        state.pacing.wrote(write, Instant::now());
        Ok(Some(state.pacing.next_poll(Instant::now())))
    }

    /// Whether the API server agrees that no class, Ingress or Route asks for a router.
    /// With routing off, the router stays for the objects that are left.
    async fn is_abandoned(&self) -> Result<bool> {
        let (settings, kube) = (&self.cloud.config.ingress, &self.cloud.kube);
        let is_off = !settings.is_on();
        // The right to read them, or their kind, may have gone with the feature.
        let any = |found: kube::Result<bool>, what| match found {
            Err(error) if is_off && matches!(kuryr_runtime::k8s::status(&error), Some(403 | 404)) => {
                Ok(false)
            }
            found => found.map_err(failed(what)),
        };
        if settings.ingresses
            && Api::<IngressClass>::all(kube.clone())
                .get_opt(NAME)
                .await
                .map_err(failed("read the IngressClass"))?
                .is_some()
        {
            return Ok(false);
        }
        if settings.ingresses || is_off {
            let is_served = |ingress: &Ingress| {
                let class = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
                let class = class.or(ingress.annotations().get("kubernetes.io/ingress.class"));
                class.is_some_and(|it| is_ours(it, None))
            };
            let all = Api::<Ingress>::all(kube.clone()).list(&ListParams::default()).await;
            if any(all.map(|all| all.iter().any(is_served)), "list the Ingresses")? {
                return Ok(false);
            }
        }
        if settings.routes || is_off {
            let first = routes(kube, None).list_metadata(&ListParams::default().limit(1)).await;
            return Ok(!any(first.map(|it| !it.items.is_empty()), "list the Routes")?);
        }
        Ok(true)
    }

    async fn converge(&self, desired: &Desired<'_>, bodies: &Bodies<'_>, state: &mut State) -> Outcome {
        let State { record, pacing, vault, layout, said, .. } = state;
        let (balancer, spec) = (&layout.balancer, &mut record.spec);
        let (is_former, nothing) = (self.is_former_router(balancer), Table::default());
        let known = spec.certificates.iter().map(|it| it.reference.as_str()).collect();
        let Plan { writes, unfinished, changing, obstacles } =
            plan(if is_former { &nothing } else { &desired.table }, layout, &known, bodies);
        if is_former && writes.is_empty() {
            tracing::info!("nothing of ours is left on the former router {}", balancer.id);
            spec.load_balancer_id.clear();
            record.save(&self.records).await?;
            state.doubt(true);
            return Ok(Some(Duration::ZERO));
        }
        state.unsettled = Some(&unfinished | &changing).filter(|_| !is_former);
        (spec.load_balancer_id, spec.backends) =
            (balancer.id.clone(), layout.backends(&self.cloud.ownership));
        desired.reserve(spec);
        // Neither Neutron nor Barbican may hold up a change of members.
        let mut aside =
            self.retire_certificates(&desired.certificates, layout, &mut spec.certificates, vault).await;
        if !state.is_located && !is_former {
            let located = self.locate(balancer, spec).await;
            state.is_located = located.is_ok();
            state.unsettled.take_if(|_| located.is_err());
            aside = aside.and(located);
        }
        record.save(&self.records).await?;

        let is_served = |host: &Host| state.is_located && !is_former && !unfinished.contains(host);
        let told =
            self.write_statuses(desired.objects, &desired.hosts, &record.spec.address, is_served, said).await;
        let writes = match tree::failed(&balancer.provisioning_status) {
            false => writes,
            true if writes.iter().all(Write::can_wait) => Vec::new(),
            true if self.own_router(balancer).is_some() => pacing.remedies(true, false),
            true => bail!(in_error(&balancer.id)),
        };
        let wait = match pacing.choose(&writes, Instant::now()) {
            Turn::Make(write) => {
                (state.observed, state.last) = (None, Some(write.clone()));
                // A failover changes the amphorae's addresses.
                state.is_located &= *write != Write::FailOver;
                Some(self.cloud.attempt(&self.managed(balancer, &record.spec)?, write, pacing).await?)
            }
            Turn::Wait(wait, why) => {
                // Its operator may repair it meanwhile.
                state.observed.take_if(|_| tree::failed(&balancer.provisioning_status));
                self.warn_unsettled(desired.objects, state, ERROR, &why);
                Some(wait)
            }
            Turn::Refused(why) => bail!(why),
            Turn::Done if !obstacles.is_empty() => bail!(obstacles.join("; ")),
            Turn::Done => {
                pacing.build_in_steps = false;
                aside?;
                None
            }
        };
        Ok(wait.into_iter().chain((!told).then_some(SOON)).min())
    }

    async fn locate(&self, balancer: &LoadBalancer, record: &mut Spec) -> Result<()> {
        if self.cloud.config.kubernetes.groups_driver != GroupsDriver::Default {
            record.sources =
                Vec::from_iter(self.cloud.neutron.amphora_addresses(&balancer.vip_port_id).await?);
        }
        record.address =
            self.router_address(balancer).await.context("cannot give the router its floating IP")?;
        Ok(())
    }
}
