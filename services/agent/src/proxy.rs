//! Services on the node: each pod's link translates them, so a change needs no call to the cloud.
//!
//! ```text
//! watcher ─> cluster ─> plan ─┬─> table ─> ebpf: maps, read by the program on every link
//!            (services)       └─> node ─┬─> uplink: the program and routes on the node's own link
//!                                       ├─> nftables: node ports and hostPorts, for callers from outside
//!                                       └─> health_checks
//! ADD ─> pods: the program on a pod's link
//! ebpf ─> flows ─> failures: connections that got no answer
//! ```
//!
//! All of it outlives the agent, so a restart drops no packet.

mod cluster;
mod ebpf;
mod failures;
mod flows;
mod health_checks;
mod metrics;
mod nftables;
mod node;
mod plan;
mod pods;
mod routes;
mod services;
mod shares;
mod table;
mod uplink;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use kuryr_bpf::id_of;
use kuryr_proto::{Kind, ListTableRequest, Node, SubscribeRequest, TableEntry};
use kuryr_records::binding;
use kuryr_runtime::{
    Service,
    k8s::events::{Events, Subject},
    process::{
        clock,
        health::{Condition, Probe},
    },
    stream::subscription::{Source, Subscription},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use self::{
    ebpf::{Datapath, links::Links},
    flows::Flows,
    metrics::Metrics,
    node::Needs,
    plan::Place,
    services::{Effects, Services},
};
use crate::{
    index::{Index, wiring::Wiring},
    system::{System, netns::Netns},
};

const NOT_TRANSLATED: &str = "KuryrServicesNotTranslated";
/// How often what has not fitted into the maps is tried again.
const RETRY: Duration = Duration::from_secs(10);
/// How long a pod waits for the first table, where load balancers serve until it comes.
const FIRST_TABLE: Duration = Duration::from_secs(5);
/// Events last an hour.
const REMIND: Duration = Duration::from_secs(1800);

pub struct Proxy {
    index: watch::Receiver<Index>,
    system: Arc<System>,
    events: Events,
    node: u64,
    subject: Subject,
    /// `None` if the node does not translate.
    links: Option<Links>,
    /// Why not, if it was meant to.
    refusal: Option<String>,
    services: Mutex<Services>,
    /// `None` until the table has been whole once.
    needs: watch::Sender<Option<Needs>>,
    host_changed: Notify,
    metrics: Metrics,
    /// `None` if the node notes no failed connections.
    pub flows: Option<Arc<Flows>>,
    /// What keeps the node from serving Services.
    advice: Condition,
}

impl Proxy {
    /// Takes over what an earlier agent has left, or removes what this one will not keep up.
    pub async fn open(
        service: &mut Service,
        system: &Arc<System>,
        index: watch::Receiver<Index>,
        events: Events,
        node: &str,
    ) -> Result<Arc<Self>> {
        let config = &system.config;
        let is_wanted = config.kubernetes.services && config.cni_daemon.translate_services;
        let loaded = if is_wanted {
            Datapath::load(&system.dir, config.cni_daemon.record_flows).await.map(Some)
        } else {
            Ok(None)
        };
        let refusal = loaded.as_ref().err().map(|error| format!("{error:#}"));
        let datapath = loaded.unwrap_or_default();
        // An agent that lacks privileges must live to say so in its probes.
        let warn = |error| tracing::warn!("cannot remove what an earlier agent has left: {error:#}");
        if datapath.is_none() {
            stop_translating(system).await.unwrap_or_else(warn);
        }
        if !config.serves_node_ports() {
            stop_forwarding(system).await.unwrap_or_else(warn);
        }
        let (mut flows, advice) = (None, service.health.condition("proxy", Probe::Advice));
        advice.pass();
        let (links, counters, maps) = match datapath {
            Some(Datapath { links, counters, maps, attempts }) => {
                if config.cni_daemon.record_flows {
                    let flows = flows.insert(Flows::new(&mut service.registry)).clone();
                    service.spawn(flows.collect(attempts, links.clone(), index.clone()));
                }
                (Some(links), Some(counters), Some(maps))
            }
            None => (None, None, None),
        };
        let place = Place {
            node: id_of(node),
            zone: None,
            translates: links.is_some(),
            node_ports: config.serves_node_ports(),
            external_ip_ranges: config.cni_daemon.external_ip_ranges.clone(),
        };
        Ok(Arc::new(Self {
            index,
            system: system.clone(),
            events,
            node: place.node,
            // kubelet too names its node in place of a UID.
            subject: Subject::node(&Node { uid: node.into(), name: node.into(), ..Node::default() }),
            links,
            refusal,
            services: Mutex::new(Services::new(node, place, maps)?),
            needs: watch::Sender::default(),
            host_changed: Notify::new(),
            flows,
            advice,
            metrics: Metrics::new(&mut service.registry, counters),
        }))
    }

    pub fn start(self: &Arc<Self>, service: &mut Service, source: Source) {
        if !self.system.config.kubernetes.services {
            return;
        }
        // A stream of its own, since Services belong to no node, and a port must not wait behind them.
        let kinds = [Kind::Service, Kind::EndpointSlice, Kind::Node, Kind::Pod].map(i32::from).into();
        let request = SubscribeRequest { kinds, for_proxy: true, ..Default::default() };
        let subscription = Subscription::named("services", service, source, request);
        service.spawn(self.clone().follow(subscription));
        service.spawn(self.clone().retry_regularly());
        service.spawn(self.clone().keep_node());
        if let Some(refusal) = self.refusal.clone() {
            service.spawn(remind(self.events.clone(), self.subject.clone(), refusal));
        }
    }

    /// Waits for the first table. False if a pod that started now would miss Services.
    pub async fn await_table(&self) -> bool {
        let config = &self.system.config;
        let has_fallback = config.lb.balances_all;
        let limit = if has_fallback { FIRST_TABLE } else { config.cni_daemon.vif_annotation_timeout };
        let mut needs = self.needs.subscribe();
        self.links.is_none() || timeout(limit, needs.wait_for(Option::is_some)).await.is_ok() || has_fallback
    }

    /// For a pod's main link, once its binding has added it.
    pub async fn add_link(&self, sandbox: &Netns, wiring: &Wiring) -> Result<()> {
        let Some(links) = &self.links else { return Ok(()) };
        // The node has just got a route to the pod.
        if wiring.kind == binding::Kind::Macvlan {
            self.note_host_changed();
        }
        pods::attach(links, sandbox, &wiring.mac).await
    }

    /// The node's own link or routes are not what they were.
    pub fn note_host_changed(&self) {
        self.host_changed.notify_one();
    }

    pub async fn list(self: &Arc<Self>, request: ListTableRequest) -> Result<Vec<TableEntry>> {
        self.with_services(move |_, services| services.list(&request)).await
    }

    /// Off the runtime's threads, since a large table takes a second to write.
    async fn with_services<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Services) -> T + Send + 'static,
    ) -> Result<T> {
        let proxy = self.clone();
        Ok(spawn_blocking(move || work(&proxy, &mut proxy.services.lock())).await?)
    }

    async fn set_local_addresses(self: &Arc<Self>, addresses: BTreeSet<IpAddr>) -> Result<()> {
        self.with_services(|_, services| services.set_local_addresses(addresses)).await
    }

    async fn follow(self: Arc<Self>, mut subscription: Subscription) -> Result<()> {
        loop {
            let changes = subscription.next_in_parts().await;
            self.with_services(|proxy, services| proxy.update(services, |it| Some(it.apply(changes))))
                .await?;
            if let Some(changed) = subscription.changed_at {
                self.metrics.lag.observe(clock::now().duration_since(changed).as_secs_f64().max(0.0));
            }
        }
    }

    async fn retry_regularly(self: Arc<Self>) -> Result<()> {
        loop {
            sleep(RETRY).await;
            self.with_services(|proxy, services| proxy.update(services, Services::retry)).await?;
        }
    }

    fn update(&self, services: &mut Services, change: impl FnOnce(&mut Services) -> Option<Effects>) {
        let Some(effects) = change(services) else { return };
        self.needs.send_if_modified(|needs| {
            let is_first = needs.is_none();
            let needs = needs.get_or_insert_default();
            let news = effects.on_node.into_iter();
            news.fold(is_first, |changed, (owner, new)| needs.set(owner, new) | changed)
        });
        for (subject, problem) in effects.warnings {
            self.events.warning(subject, "KuryrServiceNotServed", problem);
        }
        let (frontends, backends) = services.size();
        self.metrics.frontends.set(frontends as i64);
        self.metrics.backends.set(backends as i64);
    }
}

async fn remind(events: Events, node: Subject, refusal: String) -> Result<()> {
    let message = format!(
        "this node reaches only Services that have a load balancer ([lb] load_balancers = all), since its kernel \
         refuses the eBPF program, which needs Linux 5.14: {refusal}"
    );
    tracing::warn!("{message}");
    loop {
        events.warning(node.clone(), NOT_TRANSLATED, message.clone());
        sleep(REMIND).await;
    }
}

/// A table that nobody keeps up would lead to addresses that have passed to other pods.
async fn stop_translating(system: &System) -> Result<()> {
    if ebpf::is_pinned(&system.dir) {
        pods::detach_all(system).await?;
        system.host.run(async |handle| uplink::release(handle, None).await).await?;
        ebpf::unpin(&system.dir)?;
    }
    Ok(())
}

async fn stop_forwarding(system: &System) -> Result<()> {
    spawn_blocking(nftables::remove).await??;
    let dir = system.dir.clone();
    system.host.run(async move |handle| uplink::set_forwarding(handle, None, &[], &dir).await).await
}

/// Leaves no program, map, rule, route or address.
pub async fn remove(system: &System) -> Result<()> {
    stop_forwarding(system).await?;
    stop_translating(system).await
}
