//! Reconciles the router. Each run makes at most one write to Octavia, and waits by asking to run again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::{Api, ResourceExt, api::ListParams};
use kuryr_cloud::{ErrorKind, octavia::LoadBalancer};
use kuryr_config::GroupsDriver;
use kuryr_records::router::{Certificate, NAME, Spec};
use kuryr_runtime::{controller::queue::Outcome, k8s::failed, sharding::shards::Tenure};

use super::{
    ERROR, KEY,
    bodies::{Bodies, OWN_NAME},
    layout::Layout,
    objects::{Objects, is_ours},
    pattern::Host,
    plan::{Plan, plan},
    record::Record,
    sites::{Clear, Sites},
    status::{Said, routes},
    table::Table,
    vault::Vault,
};
use crate::{
    Lb,
    memory::{Memory, Turn},
    plan::{self, Write},
    survey::Survey,
};

const SOON: Duration = Duration::from_secs(1);

/// What a replica remembers of the router. Any of it can be lost, and read again.
#[derive(Default)]
pub struct State {
    tenure: Option<Tenure>,
    record_removals: u64,
    record: Record,
    memory: Memory,
    vault: Vault,
    said: Said,
    /// As last read, with nothing pending.
    layout: Layout,
    /// `None` if the load balancer has to be read again.
    sight: Option<Sight>,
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
enum Sight {
    Absent,
    /// Pending, or in ERROR.
    Unsettled(Box<LoadBalancer>),
    /// `layout` has it.
    Settled,
}

impl State {
    /// Has everything compared with the cloud again. Unless `thorough`, the load balancer's time stamp answers for its parts.
    pub fn doubt(&mut self, thorough: bool) {
        (self.sight, self.is_located) = (None, false);
        self.verified = if thorough { LoadBalancer::default() } else { self.verified.clone() };
        self.memory.doubt();
        self.memory.refused.clear();
        self.record.doubt();
        self.vault.doubt();
    }
}

/// What the cluster asks for.
struct Wish<'a> {
    objects: &'a Objects,
    sites: Sites<'a>,
    table: Table,
    certificates: Vec<Certificate>,
}

impl Wish<'_> {
    fn backends(&self) -> impl Iterator<Item = (&str, &std::net::SocketAddr)> {
        let pools =
            self.table.pools.iter().filter_map(|(key, pool)| Some((super::pools::namespace_of(key)?, pool)));
        pools.flat_map(|(namespace, pool)| pool.members.keys().map(move |socket| (namespace, socket)))
    }

    /// Before an address becomes a member, the record lists it, so that ipam-port does not reuse it.
    fn reserve(&self, record: &mut Spec) {
        for (namespace, socket) in self.backends() {
            record.backends.entry(namespace.to_owned()).or_default().insert(*socket);
        }
    }
}

impl Lb {
    pub(crate) async fn reconcile_router(self: Arc<Self>) -> Outcome {
        let mut state = self.router.state.lock().await;
        let tenure = self.shards.tenure(KEY);
        if state.tenure != tenure {
            *state = State { tenure, ..State::default() };
        }
        if tenure.is_none() {
            return Ok(None);
        }
        let objects = self.router.objects.lock().clone();
        if std::mem::replace(&mut state.record_removals, objects.record_removals) != objects.record_removals {
            state.record.doubt();
        }
        let outcome = self.route(&objects, &mut state).await;
        if let Err(error) = &outcome {
            self.warn_unsettled(&objects, &state, ERROR, &format!("{error:#}"));
        }
        outcome.map(|wait| wait.into_iter().chain(state.vault.retry()).min())
    }

    fn warn_unsettled(&self, objects: &Objects, state: &State, reason: &'static str, message: &str) {
        let served = objects.served();
        let sites = Sites::new(&served, &state.record.spec.hosts);
        let is_unsettled = |host| state.unsettled.as_ref().is_none_or(|hosts| hosts.contains(host));
        for object in &served {
            if sites.reports[object.spec.uid.as_str()].hosts.iter().any(is_unsettled) {
                self.events.warning(object.subject(), reason, message.to_owned());
            }
        }
    }

    async fn route(&self, objects: &Objects, state: &mut State) -> Outcome {
        state.record.read(&self.client).await?;
        let unsettled = state.unsettled.take();
        let (survey, sight) = (self.survey().await?, self.look(state).await?);
        state.unsettled = unsettled
            .filter(|_| matches!(&sight, Sight::Unsettled(it) if it.provisioning_status == "PENDING_UPDATE"));
        let wish = self.wish(objects, &sight, &survey, state).await;
        let is_needed = objects.class.is_some() || !wish.sites.reports.is_empty();
        let address = state.record.spec.address.clone();
        // Refusals need no router, and an address must leave a status before the record forgets it.
        let told = self.write_statuses(objects, &wish.sites, &address, |_| false, &mut state.said).await;
        let name =
            if sight == Sight::Settled { state.layout.balancer.name.clone() } else { OWN_NAME.to_owned() };
        let bodies = Bodies {
            name: &name,
            version: survey.version,
            marks: &self.marks,
            defaults: &self.config.octavia_defaults,
        };
        let wait = match sight {
            Sight::Absent => self.establish(&wish, is_needed, &bodies, &survey, state).await,
            Sight::Unsettled(balancer) => self.outwait(&balancer, objects, state).await,
            Sight::Settled if !is_needed && self.owns_router(&state.layout.balancer) => {
                match self.is_abandoned().await? {
                    true => {
                        self.delete_router(&state.layout.balancer.id.clone(), "nothing uses it", state).await
                    }
                    false => Ok(Some(SOON)),
                }
            }
            Sight::Settled => self.converge(&wish, &bodies, state).await,
        }?;
        Ok(wait.into_iter().chain((!told).then_some(SOON)).min())
    }

    async fn look(&self, state: &mut State) -> Result<Sight> {
        if let Some(sight) = &state.sight {
            return Ok(sight.clone());
        }
        let known = match &state.memory.balancer_id {
            Some(id) => self.octavia.load_balancer(id).await?,
            None => None,
        };
        let balancer = match known {
            Some(balancer) => Some(balancer),
            None => {
                let found = self.find_router(&state.record.spec.load_balancer_id).await?;
                if found.as_ref() != Some(&state.verified) {
                    (state.layout, state.is_located) = (Layout::default(), false);
                }
                found
            }
        };
        state.memory.balancer_id = balancer.as_ref().map(|balancer| balancer.id.clone());
        let sight = match balancer {
            None => Sight::Absent,
            Some(balancer) if balancer.provisioning_status != "ACTIVE" => {
                return Ok(Sight::Unsettled(balancer.into()));
            }
            Some(balancer) => {
                let is_whole = state.layout == Layout::default();
                state.layout = self.read_router(balancer, &state.layout, state.last.as_ref()).await?;
                if is_whole {
                    state.verified = state.layout.balancer.clone();
                }
                (state.last, state.memory.pending_since) = (None, None);
                Sight::Settled
            }
        };
        Ok(state.sight.insert(sight).clone())
    }

    async fn wish<'a>(
        &self,
        objects: &'a Objects,
        sight: &Sight,
        survey: &Survey,
        state: &mut State,
    ) -> Wish<'a> {
        let State { record: Record { spec: record, .. }, memory, vault, layout, said, .. } = state;
        let served = objects.served();
        let mut sites = Sites::new(&served, &record.hosts);
        record.hosts =
            sites.holders.iter().map(|(host, holder)| (host.to_string(), (*holder).to_owned())).collect();

        if *sight == Sight::Settled {
            vault.judge(&mut record.certificates, layout, |reference| {
                let mut refused = memory.refused.iter();
                refused.find(|(write, _)| write.names_certificate(reference)).map(|(_, why)| why.clone())
            });
        }
        let one_at_a_time = match sight {
            Sight::Absent => memory.build_in_steps,
            Sight::Unsettled(balancer) => balancer.provisioning_status != "PENDING_CREATE",
            Sight::Settled => true,
        };
        let choice = self.certify(&sites.uses, objects, &mut record.certificates, one_at_a_time, vault).await;
        choice
            .notes
            .into_iter()
            .for_each(|(object, note)| sites.note(object, "KuryrCertificateProblem", note));

        let ipv4 = match sight {
            Sight::Absent => survey.router_subnet().is_none_or(|(_, cidr)| cidr.addr().is_ipv4()),
            Sight::Unsettled(balancer) => !balancer.vip_address.contains(':'),
            Sight::Settled => !layout.balancer.vip_address.contains(':'),
        };
        let (mut pools, mut problems, mut unserved) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (host, entry) in
            sites.entries.iter().flat_map(|(host, site)| site.values().map(move |entry| (host, entry)))
        {
            if entry.target.is_some() && entry.clear != Clear::Plain && !choice.hosts.contains(host) {
                unserved.push((entry.owner, host.clone()));
            }
            if let Some(target) = &entry.target {
                let make = || target.pool(ipv4, |name| self.view.lock().get(name));
                let (_, own) = pools.entry(target.key.clone()).or_insert_with(make);
                problems.extend(own.iter().map(|problem| (entry.owner, problem.clone())));
            }
        }
        problems.into_iter().for_each(|(object, problem)| sites.note(object, "KuryrBackendProblem", problem));
        unserved.into_iter().for_each(|(object, host)| _ = sites.report(object).hosts.remove(&host));
        self.send_routing_notes(&served, &sites, said);

        let pools = pools.into_iter().map(|(key, (pool, _))| (key, pool)).collect();
        let references = choice.certificates.iter().map(|it| it.reference.clone()).collect();
        let table = Table::new(&sites, &choice.hosts, pools, references);
        Wish { objects, sites, table, certificates: choice.certificates }
    }

    /// With no load balancer: makes one if there is something to serve, and else clears up after the last.
    async fn establish(
        &self,
        wish: &Wish<'_>,
        is_needed: bool,
        bodies: &Bodies<'_>,
        survey: &Survey,
        state: &mut State,
    ) -> Outcome {
        let record = &mut state.record.spec;
        (record.load_balancer_id, record.sources, record.backends) = Default::default();
        wish.reserve(record);
        if !is_needed && !state.is_located && self.is_abandoned().await? {
            self.release_router_ips(|_, _| false).await?;
            (record.address, state.is_located) = (String::new(), true);
        }
        let nothing = Layout::default();
        let retired = self
            .retire_certificates(&wish.certificates, &nothing, &mut record.certificates, &mut state.vault)
            .await;
        state.record.save(&self.client).await?;
        if wish.table.pools.is_empty() {
            return retired.map(|()| None);
        }
        let table = if state.memory.build_in_steps { &Table::default() } else { &wish.table };
        (state.sight, state.is_located, state.memory.pending_since) = (None, false, None);
        let created = self.create_router(table, bodies, survey).await;
        // One part that Octavia refuses must not cost all hosts their router.
        let is_refused = |kind| matches!(kind, ErrorKind::Invalid | ErrorKind::OverQuota);
        state.memory.build_in_steps |= created.as_ref().is_err_and(|error| is_refused(error.kind()));
        let id = created.context("cannot create the router")?;
        tracing::info!("creating the router {id}");
        (state.memory.balancer_id, state.layout) = (Some(id), nothing);
        Ok(Some(state.memory.next_poll()))
    }

    async fn outwait(&self, balancer: &LoadBalancer, objects: &Objects, state: &mut State) -> Outcome {
        let (id, status) = (&balancer.id, &balancer.provisioning_status);
        state.record.save(&self.client).await?;
        if plan::failed(status) {
            if !self.owns_router(balancer) {
                bail!("the router {id} is in ERROR; repair it, as by `openstack loadbalancer failover {id}`");
            }
            self.warn_unsettled(
                objects,
                state,
                "KuryrRebuildLB",
                &format!("the router {id} is in ERROR, and is made anew"),
            );
            // If it has never served, one of its parts may be the cause.
            state.memory.build_in_steps |= state.record.spec.load_balancer_id != *id;
            return self.delete_router(id, "it is in ERROR", state).await;
        }
        let (pause, stall) = self.await_balancer(id, status, &mut state.memory);
        stall.inspect(|message| self.warn_unsettled(objects, state, "KuryrLoadBalancerStuck", message));
        Ok(Some(pause))
    }

    async fn delete_router(&self, id: &str, why: &str, state: &mut State) -> Outcome {
        let write = Write::Rebuild(why.to_owned());
        if let Some(wait) = state.memory.hold(&write) {
            return Ok(Some(wait));
        }
        tracing::info!("deleting the router {id}, because {why}");
        state.sight = None;
        self.write(id, write.clone()).await?;
        state.memory.wrote(write);
        Ok(Some(state.memory.next_poll()))
    }

    /// Whether the API server agrees that no class, Ingress or Route asks for a router.
    async fn is_abandoned(&self) -> Result<bool> {
        if self.config.ingress.ingresses {
            let class = Api::<IngressClass>::all(self.client.clone()).get_opt(NAME).await;
            let ingresses = Api::<Ingress>::all(self.client.clone()).list(&ListParams::default()).await;
            let is_served = |ingress: &Ingress| {
                let class = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
                class
                    .or(ingress.annotations().get("kubernetes.io/ingress.class"))
                    .is_some_and(|it| is_ours(it, None))
            };
            if class.map_err(failed("read the IngressClass"))?.is_some()
                || ingresses.map_err(failed("list the Ingresses"))?.iter().any(is_served)
            {
                return Ok(false);
            }
        }
        if self.config.ingress.routes {
            let found = routes(&self.client, None).list_metadata(&ListParams::default().limit(1)).await;
            return Ok(found.map_err(failed("list the Routes"))?.items.is_empty());
        }
        Ok(true)
    }

    async fn converge(&self, wish: &Wish<'_>, bodies: &Bodies<'_>, state: &mut State) -> Outcome {
        let State { record, memory, vault, layout, said, .. } = state;
        let (balancer, spec) = (&layout.balancer, &mut record.spec);
        let (is_former, nothing) = (self.is_former_router(balancer), Table::default());
        let known = spec.certificates.iter().map(|it| it.reference.as_str()).collect();
        let Plan { writes, unfinished, changing, obstacles } =
            plan(if is_former { &nothing } else { &wish.table }, layout, &known, bodies);
        if is_former && writes.is_empty() {
            tracing::info!("nothing of ours is left on the former router {}", balancer.id);
            spec.load_balancer_id.clear();
            record.save(&self.client).await?;
            state.doubt(true);
            return Ok(Some(Duration::ZERO));
        }
        state.unsettled = Some(&unfinished | &changing).filter(|_| !is_former);
        (spec.load_balancer_id, spec.backends) = (balancer.id.clone(), layout.backends(&self.marks));
        wish.reserve(spec);
        // Neither Neutron nor Barbican may hold up a change of members.
        let mut aside =
            self.retire_certificates(&wish.certificates, layout, &mut spec.certificates, vault).await;
        if !state.is_located && !is_former {
            let located = self.locate(balancer, spec).await;
            state.is_located = located.is_ok();
            state.unsettled.take_if(|_| located.is_err());
            aside = aside.and(located);
        }
        record.save(&self.client).await?;

        let is_served = |host: &Host| state.is_located && !is_former && !unfinished.contains(host);
        let told =
            self.write_statuses(wish.objects, &wish.sites, &record.spec.address, is_served, said).await;
        let wait = match memory.choose(&writes) {
            Turn::Make(write) => {
                (state.sight, state.last) = (None, Some(write.clone()));
                Some(self.attempt(&balancer.id, write, memory).await?)
            }
            Turn::Wait(wait, why) => {
                self.warn_unsettled(wish.objects, state, ERROR, &why);
                Some(wait)
            }
            Turn::Refused(why) => bail!(why),
            Turn::Done if !obstacles.is_empty() => bail!(obstacles.join("; ")),
            Turn::Done => {
                memory.build_in_steps = false;
                aside?;
                None
            }
        };
        Ok(wait.into_iter().chain((!told).then_some(SOON)).min())
    }

    async fn locate(&self, balancer: &LoadBalancer, record: &mut Spec) -> Result<()> {
        if self.config.kubernetes.groups_driver != GroupsDriver::Default {
            record.sources = Vec::from_iter(self.amphora_addresses(balancer).await?);
        }
        record.address =
            self.router_address(balancer).await.context("cannot give the router its floating IP")?;
        Ok(())
    }
}
