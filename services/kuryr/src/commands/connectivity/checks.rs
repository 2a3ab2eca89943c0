//! The checks, and the likely cause when one fails.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{Client, ResourceExt};
use kuryr_config::GroupsDriver;
use kuryr_proto::ObjectName;
use serde::Serialize;

use super::{
    packets::{self, PORT, SILENCE},
    persist,
    stage::{SERVER, Stage},
};
use crate::{
    installation::Installation,
    operator::ask_node,
    pods::{self, node_of},
    snapshot::Snapshot,
    way::{self, Name},
};

pub const COUNT: usize = 9;
/// Pods and load balancers may take so many times as long as a packet.
const SLOWER: u32 = 6;
const CALL_DEADLINE: Duration = Duration::from_secs(15);
const PUBLIC: &str = "public";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub check: &'static str,
    /// passed, failed or skipped.
    pub result: &'static str,
    pub details: String,
    pub likely_cause: String,
}

pub struct Checks<'a> {
    pub client: &'a Client,
    pub installation: &'a Installation,
    pub stage: &'a Stage,
    /// Of the server's node, and of another if there is one.
    pub agents: &'a [Pod],
    pub patience: Duration,
    pub wants_floating_ip: bool,
    pub bar: &'a ProgressBar,
}

impl Checks<'_> {
    pub async fn run(&self) -> Result<Vec<Outcome>> {
        let config = &self.installation.config;
        let no_floating_ip = match () {
            () if !self.wants_floating_ip => Some("as asked"),
            () if config.neutron_defaults.external_svc_net.is_none()
                || config.neutron_defaults.service_subnets().is_empty() =>
            {
                Some("the installation has no external network or no service subnet")
            }
            () => None,
        };
        let places =
            [(SERVER, self.agents.first()), ("near", self.agents.first()), ("far", self.agents.get(1))];
        let names = Vec::from_iter(places.into_iter().filter_map(|(name, agent)| Some((name, agent?))));
        for (name, agent) in &names {
            self.stage.add_pod(name, agent).await?;
        }
        let service = self.stage.add_service(SERVER, None).await?.spec.context("a Service has no spec")?;
        if no_floating_ip.is_none() {
            self.stage.add_service(PUBLIC, Some(&config.lb.load_balancer_class)).await?;
        }
        let started = persist(SLOWER * self.patience, async || {
            futures::future::try_join_all(names.iter().map(|it| self.running(it.0))).await
        })
        .await;
        let mut all = vec![
            self.judge(
                "pods start",
                started.as_ref().map(drop).map_err(|it| format!("{it:#}")),
                async |_| self.wait_of_pods().await,
            )
            .await,
        ];
        let Ok(pods) = started else { return Ok(all) };

        let ((_, address), (near, _), far) = (&pods[0], &pods[1], pods.get(2).map(|it| &it.0));
        let (server, furthest) = (SocketAddr::new(*address, PORT), far.unwrap_or(near));
        let cluster_ip = SocketAddr::new(service.cluster_ip.context("no cluster IP")?.parse()?, PORT);
        let node_port =
            service.ports.into_iter().flatten().find_map(|it| it.node_port).context("no node port")?;
        let on_node = self.agents[0]
            .status
            .as_ref()
            .and_then(|it| it.host_ip.as_ref())
            .context("the node has no address")?;
        let on_node = SocketAddr::new(on_node.parse()?, node_port.try_into()?);

        let switch = "the node's Open vSwitch does not forward; see `kuryr doctor`";
        let beside = self.connection("pod to pod, on one node", near, server, switch).await;
        let works_beside = beside.result == "passed";
        let tunnels = "the tunnels between the nodes carry nothing; open UDP 6081 (Geneve) or 4789 (VXLAN) between their hosts";
        let across = match far {
            Some(far) => {
                self.connection(
                    "pod to pod, across nodes",
                    far,
                    server,
                    if works_beside { tunnels } else { switch },
                )
                .await
            }
            None => self.skip("pod to pod, across nodes", "only one node takes pods"),
        };
        // Each of the others is to show its own fault.
        let caller = if across.result == "passed" { furthest } else { near };
        let (full_size, by_cluster_ip, dns, by_node_port, by_floating_ip) = tokio::join!(
            self.full_size(caller, server, works_beside),
            self.connection(
                "cluster IP",
                caller,
                cluster_ip,
                "the node does not translate Services; see `kuryr describe service`"
            ),
            self.dns(near),
            self.node_port(on_node),
            async {
                if let Some(why) = no_floating_ip {
                    self.skip("floating IP", why)
                } else {
                    self.floating_ip().await
                }
            },
        );
        all.extend([beside, across, full_size, by_cluster_ip, dns, by_node_port, by_floating_ip]);
        all.push(match () {
            () if config.kubernetes.groups_driver != GroupsDriver::Policy => {
                self.skip("policy closes", "pod_security_groups_driver is not policy")
            }
            () if !works_beside => self.skip("policy closes", "there is no open connection to close"),
            () => self.policy(caller, server).await?,
        });
        Ok(all)
    }

    async fn judge(
        &self,
        check: &'static str,
        result: Result<(), String>,
        cause: impl AsyncFnOnce(&str) -> String,
    ) -> Outcome {
        let outcome = match result {
            Ok(()) => {
                Outcome { check, result: "passed", details: String::new(), likely_cause: String::new() }
            }
            Err(details) => Outcome { check, result: "failed", likely_cause: cause(&details).await, details },
        };
        self.bar.set_message(format!("{check}: {}", outcome.result));
        self.bar.inc(1);
        outcome
    }

    fn skip(&self, check: &'static str, why: &str) -> Outcome {
        self.bar.inc(1);
        Outcome { check, result: "skipped", details: why.into(), likely_cause: String::new() }
    }

    async fn running(&self, name: &str) -> Result<(Pod, IpAddr)> {
        let pod = self.stage.api::<Pod>().get(name).await?;
        let address = pod
            .status
            .as_ref()
            .filter(|it| it.phase.as_deref() == Some("Running"))
            .and_then(|it| it.pod_ip.as_ref());
        let address =
            address.with_context(|| format!("{name} does not run on {}", node_of(&pod)))?.parse()?;
        Ok((pod, address))
    }

    async fn snapshot(&self) -> Snapshot {
        Snapshot::read_quietly(self.client, Some(&self.stage.name)).await.unwrap_or_default()
    }

    async fn wait_of_pods(&self) -> String {
        let cluster = self.snapshot().await;
        let wait = cluster.pods.values().find_map(|pod| cluster.wait_of_pod(pod));
        wait.map_or("kubelet does not start its container".into(), |it| format!("it waits for {it}"))
    }

    async fn call_once(&self, from: &Pod, kind: &str, target: &str) -> Result<()> {
        pods::run(self.client, from, &["local", "call", kind, target], CALL_DEADLINE).await.map(drop)
    }

    async fn call(&self, from: &Pod, kind: &str, target: impl ToString) -> Result<(), String> {
        let target = target.to_string();
        persist(self.patience, async || self.call_once(from, kind, &target).await)
            .await
            .map_err(|error| format!("{error:#}"))
    }

    /// What `kuryr explain` finds in the way, else `otherwise`.
    async fn obstacle(&self, from: Name, to: IpAddr, port: &str, otherwise: &str) -> String {
        let way = way::trace(self.client, Ok(self.installation), &from, &Name::Address(to), port).await;
        way.ok().and_then(|way| way.stopped_by).map_or(otherwise.into(), |step| step.cause())
    }

    fn name(&self, pod: &Pod) -> Name {
        Name::Object(ObjectName::new(&self.stage.name, &pod.name_any()))
    }

    async fn connection(&self, check: &'static str, from: &Pod, to: SocketAddr, otherwise: &str) -> Outcome {
        let cause =
            async |_: &str| self.obstacle(self.name(from), to.ip(), &to.port().to_string(), otherwise).await;
        self.judge(check, self.call(from, "tcp", to).await, cause).await
    }

    async fn full_size(&self, from: &Pod, to: SocketAddr, do_small_ones_pass: bool) -> Outcome {
        const CHECK: &str = "full-size packets";
        if !do_small_ones_pass {
            return self.skip(CHECK, "small ones do not pass either");
        }
        let mtu = "the pods' MTU is larger than the way between them carries; lower the network's, or [neutron_defaults] network_device_mtu";
        let cause =
            async |_: &str| self.obstacle(self.name(from), to.ip(), &format!("{PORT}/UDP"), mtu).await;
        self.judge(CHECK, self.call(from, "full-size", to).await, cause).await
    }

    async fn dns(&self, from: &Pod) -> Outcome {
        let cause = async |error: &str| {
            let Some(server) = error.rsplit(' ').next().and_then(|it| it.parse::<IpAddr>().ok()) else {
                return "kubelet has no clusterDNS".into();
            };
            let cluster = Snapshot::for_traffic(self.client, &[]).await.unwrap_or_default();
            if !cluster.services.values().any(|it| it.cluster_ips.contains(&server.to_string())) {
                return format!(
                    "no Service has the address {server}; install CoreDNS, or correct kubelet's clusterDNS"
                );
            }
            self.obstacle(
                self.name(from),
                server,
                "53/UDP",
                "the DNS pods are reached, but do not know the Service; see their logs",
            )
            .await
        };
        self.judge("DNS", self.call(from, "dns", SERVER).await, cause).await
    }

    /// From another host's own network. A pod's call would never leave its link untranslated.
    async fn node_port(&self, at: SocketAddr) -> Outcome {
        let (config, node) = (&self.installation.config, node_of(&self.agents[0]));
        if !config.serves_node_ports() {
            return self.skip("node port", "[cni_daemon] node_ports is false");
        }
        let from = self.agents.last().unwrap_or(&self.agents[0]);
        let cause = async |_: &str| match ask_node(self.client, node, config.cni_health_server.port, "advice")
            .await
        {
            Ok((500, advice)) => format!("{node}: {}", advice.replace('\n', "; ")),
            _ => {
                let firewall = format!("a firewall between the nodes closes the port {}", at.port());
                self.obstacle(Name::Node(node_of(from).into()), at.ip(), &at.port().to_string(), &firewall)
                    .await
            }
        };
        self.judge("node port", self.call(from, "tcp", at).await, cause).await
    }

    /// From this machine. A node would translate it.
    async fn floating_ip(&self) -> Outcome {
        let published = persist(SLOWER * self.patience, async || {
            let status = self.stage.api::<Service>().get(PUBLIC).await?.status;
            let ip = status
                .and_then(|it| it.load_balancer?.ingress?.pop()?.ip)
                .context("the Service gets no address")?;
            Ok(SocketAddr::new(ip.parse()?, PORT))
        });
        let (result, address) = match published.await {
            Ok(at) => (persist(self.patience, async || packets::greeting(at).await).await, Some(at.ip())),
            Err(error) => (Err(error), None),
        };
        let cause = async |_: &str| {
            let Some(address) = address else {
                let cluster = self.snapshot().await;
                let wait = cluster.services.values().find_map(|service| cluster.wait_of_service(service));
                return format!("it waits for {}", wait.unwrap_or_else(|| "lb; see `kuryr status`".into()));
            };
            let route = "this machine does not reach the external network; if it is not meant to, pass --no-floating-ip";
            self.obstacle(Name::Address([192, 0, 2, 1].into()), address, &PORT.to_string(), route).await
        };
        self.judge("floating IP", result.map_err(|error| format!("{error:#}")), cause).await
    }

    async fn policy(&self, from: &Pod, to: SocketAddr) -> Result<Outcome> {
        self.stage.close_server().await?;
        let is_closed = async || match self.call_once(from, "tcp", &to.to_string()).await {
            Ok(()) => bail!("the server still answers under a policy that denies all"),
            Err(error) if error.to_string() == SILENCE => Ok(()),
            Err(error) => Err(error),
        };
        let cause = async |_: &str| {
            let cluster = self.snapshot().await;
            let wait = cluster
                .policies
                .values()
                .find_map(|it| cluster.wait_of_policy(it).or(cluster.warnings.get(&it.uid).cloned()));
            let down = (!cluster.is_running("ipam-port")).then(|| "ipam-port is not running".to_owned());
            wait.or(down)
                .unwrap_or_else(|| "no security group filters the pod's port; see `kuryr doctor`".into())
        };
        // A pod whose groups do not come is isolated without them after 30 seconds.
        let closed = persist(self.patience.max(Duration::from_secs(45)), is_closed).await;
        Ok(self.judge("policy closes", closed.map_err(|error| format!("{error:#}")), cause).await)
    }
}
