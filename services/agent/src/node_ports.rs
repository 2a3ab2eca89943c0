//! Node ports without kube-proxy: the kernel forwards each to its Service's cluster IP.
//!
//! ```text
//! watcher ─> Services ─┬─> plan ─> rules ─> nftables
//! view ─> host's port ─┘
//! ```
//!
//! The table outlives the agent, so a restart drops no packet.

mod nftables;
mod plan;
mod rules;

use std::{collections::BTreeMap, fs, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use kuryr_config::GroupsDriver;
use kuryr_proto::{Key, Kind, Node, Service, SubscribeRequest, object::Body};
use kuryr_runtime::{
    events::Subject,
    subscription::{Change, Source, Subscription},
};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use self::plan::{Family, Plan};
use crate::{Agent, attachments::Attachment, view::View};

/// How soon a failed write is repeated, and a flushed table is noticed.
const CHECK: Duration = Duration::from_secs(5);
/// Gathers a burst of changes into one write.
const PAUSE: Duration = Duration::from_millis(200);

/// `None` before the first snapshot.
type Services = Option<BTreeMap<Key, Service>>;

pub fn start(service: &mut kuryr_runtime::Service, agent: Arc<Agent>, source: Source, node: &str) {
    if !agent.config.serves_node_ports() {
        service.spawn(async {
            if let Err(error) = remove().await {
                tracing::warn!("{error:#}");
            }
            Ok(())
        });
        return;
    }
    // A stream of its own, since Services belong to no node, and pods must not wait for them.
    let request =
        SubscribeRequest { kinds: vec![Kind::Service.into()], with_node_ports: true, ..Default::default() };
    let subscription = Subscription::named("services", service, source, request);
    let (sender, services) = watch::channel(None);
    service.spawn(follow(subscription, sender));
    service.spawn(keep_table(agent, services, node.to_owned()));
}

/// Ends all forwarding.
pub async fn remove() -> Result<()> {
    // A kernel without nftables has no table either.
    spawn_blocking(|| match nftables::exists(rules::TABLE) {
        Ok(true) => nftables::Batch::deleting(rules::TABLE).commit(),
        _ => Ok(()),
    })
    .await?
}

async fn follow(mut subscription: Subscription, services: watch::Sender<Services>) -> Result<()> {
    loop {
        let changes = subscription.next().await;
        services.send_modify(|services| {
            let services = services.get_or_insert_default();
            for change in changes {
                match change {
                    Change::Upsert(body) => match (body.key(), body) {
                        (key, Body::Service(it)) if !it.node_ports.is_empty() => services.insert(key, it),
                        (key, _) => services.remove(&key),
                    },
                    Change::Remove(key) => services.remove(&key),
                };
            }
        });
    }
}

/// `None` while the ledger is unknown, or has lost a port that the host still has.
fn forwarding_addresses(agent: &Agent, view: &View) -> Option<Vec<IpAddr>> {
    match &view.ledger()?.host {
        Some(host) => Some(host.forwarding.clone()),
        None => (!agent.plumbing.attachments.all().iter().any(Attachment::is_hosts)).then(Vec::new),
    }
}

async fn keep_table(agent: Arc<Agent>, mut services: watch::Receiver<Services>, node: String) -> Result<()> {
    // kubelet too names its node in place of a UID.
    let subject = Subject::node(&Node { uid: node.clone(), name: node, ..Node::default() });
    let policed = agent.config.kubernetes.groups_driver != GroupsDriver::Default;
    let (mut view, mut written, mut logged) = (agent.view.subscribe(), None, Vec::new());
    loop {
        let sources = forwarding_addresses(&agent, &view.borrow());
        let plan = services
            .borrow_and_update()
            .as_ref()
            .zip(sources.as_ref())
            .map(|(services, sources)| Plan::new(services.values(), sources, policed));
        if let Some(plan) = plan {
            let mut problems = problems(&plan);
            let (wanted, unchanged) = (plan.clone(), written.as_ref() == Some(&plan));
            let write = move || match unchanged && nftables::exists(rules::TABLE)? {
                true => Ok(()),
                false => rules::of(&wanted).commit(),
            };
            match spawn_blocking(write).await? {
                Ok(()) => written = Some(plan),
                Err(error) => problems.push(format!("node ports are out of date: {error:#}")),
            }
            for problem in &problems {
                if !logged.contains(problem) {
                    tracing::warn!("{problem}");
                }
                agent.events.warning(subject.clone(), "KuryrNodePortsNotServed", problem.clone());
            }
            logged = problems;
        }
        sleep(PAUSE).await;
        tokio::select! {
            changed = services.changed() => changed?,
            () = async { drop(view.wait_for(|view| forwarding_addresses(&agent, view) != sources).await) } => {}
            () = sleep(CHECK) => {}
        }
    }
}

fn problems(plan: &Plan) -> Vec<String> {
    let refused = plan.refused.iter().map(|family| {
        format!(
            "{family} node ports are closed: their clients would pass for the node, which policy always admits. The \
             node needs a forwarding address, from a port that Kuryr makes on [host_port] subnets"
        )
    });
    let in_use = plan.families.iter().filter(|(_, served)| !served.ports.is_empty());
    // Not ours to turn on: it makes the node a router, and stops it from hearing router advertisements.
    let unforwarded = in_use.filter_map(|(family, _)| {
        let key = match family {
            Family::V4 => "net.ipv4.ip_forward",
            Family::V6 => "net.ipv6.conf.all.forwarding",
        };
        let value = fs::read_to_string(format!("/proc/sys/{}", key.replace('.', "/"))).ok()?;
        (value.trim() == "0")
            .then(|| format!("only the node itself reaches {family} node ports; set {key} = 1"))
    });
    refused.chain(unforwarded).collect()
}
