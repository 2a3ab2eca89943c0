//! Each node: what Neutron knows of its switch or its trunk, and what its agent says.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use ipnet::IpNet;
use kuryr_cloud::{
    abilities::OVN,
    neutron::{Port, VALUES_PER_FILTER},
};
use kuryr_config::{GroupsDriver, VifDriver};
use kuryr_ipam_port::{choose_parent, ports_of_nodes};
use kuryr_proto::Node;
use kuryr_runtime::k8s::describe;
use tokio::time::timeout;

use super::Doctor;
use crate::{
    node_groups,
    operator::ask_node,
    terminal::{Finding, progress},
};

const PARALLEL: usize = 32;
const DEADLINE: Duration = Duration::from_secs(5);

impl Doctor<'_> {
    pub(super) async fn switches(&self) -> Result<Vec<Finding>> {
        let (mut plain, mut found) = (self.nodes_with(VifDriver::NeutronVif), Vec::new());
        let mut agents = if plain.is_empty() { Vec::new() } else { self.neutron.agents().await? };
        if agents.is_empty() && !plain.is_empty() && !self.has_role("admin") {
            found.push(Finding::success("not checked: only the role admin sees Neutron's agents"));
            plain.clear();
        }
        agents.retain(|it| {
            it.agent_type.starts_with("OVN Controller") || it.agent_type == "Open vSwitch agent"
        });
        for Node { name, .. } in plain {
            let hostname = format!("`ovs-vsctl set open . external_ids:hostname={name}`");
            let (details, fix) = match agents.iter().filter(|it| it.host == *name).map(|it| it.alive).max() {
                Some(true) => continue,
                Some(false) => ("is down", "start ovn-controller or neutron-openvswitch-agent there".into()),
                None => ("is unknown to Neutron", format!("start its controller, and run {hostname} there")),
            };
            found.push(Finding::failure(format!("the switch of {name} {details}"), fix));
        }
        let mut unseen = Vec::new();
        for nodes in self.nodes_with(VifDriver::NestedVlan).chunks(VALUES_PER_FILTER) {
            let ports = ports_of_nodes(&self.neutron, nodes).await?;
            found.extend(nodes.iter().filter_map(|node| self.trunk(node, &ports, &mut unseen)));
        }
        if !unseen.is_empty()
            && self.config.kubernetes.groups_driver != GroupsDriver::Default
            && !self.is_on_ovn().await
        {
            let details = "this account cannot see the firewall of these nodes' hosts; under iptables_hybrid, no \
                           NetworkPolicy is enforced";
            let fix = "ask the cloud's operator, or apply a policy that denies all and try to reach its pod";
            found.push(Finding::warning(details, fix).about(unseen));
        }
        Ok(found)
    }

    /// As far as a member can tell. Only OVN has such ports, for metadata.
    async fn is_on_ovn(&self) -> bool {
        let ports = self.neutron.ports(&[("device_owner", "network:distributed")]).await;
        ports.is_ok_and(|all| !all.is_empty())
            || self.octavia.offer().await.is_ok_and(|it| it.providers.iter().any(|name| name == OVN))
    }

    fn parent<'a>(&self, node: &Node, ports: &'a [Port]) -> Result<&'a Port, String> {
        let subnets = self.config.pod_vif_nested.worker_nodes_subnets.iter().cloned().collect();
        choose_parent(node, ports, &subnets, self.config.neutron_defaults.project.as_deref())
    }

    /// `pods` are their ranges.
    pub(super) async fn node_groups(&self, pods: &[IpNet]) -> Result<Vec<Finding>> {
        let mut parents = Vec::new();
        for nodes in self.nodes_with(VifDriver::NestedVlan).chunks(VALUES_PER_FILTER) {
            let ports = ports_of_nodes(&self.neutron, nodes).await?;
            parents.extend(nodes.iter().filter_map(|node| self.parent(node, &ports).ok().cloned()));
        }
        let needs = node_groups::needs(self.client, self.config, pods).await?;
        let unmet = node_groups::unmet(&self.neutron, &parents, &needs).await?;
        Ok(Vec::from_iter(node_groups::finding(&unmet, parents.len())))
    }

    /// Adds the node to `unseen` if its port's binding is hidden.
    fn trunk(&self, node: &Node, ports: &[Port], unseen: &mut Vec<String>) -> Option<Finding> {
        match self.parent(node, ports) {
            Ok(parent) if parent.trunk.is_none() => {
                let fix = format!(
                    "under OVN, run `openstack network trunk create --parent-port {} {}`. Under ML2/OVS the trunk must \
                     come before the VM: boot the node on a port that has one, or set [kubernetes] pod_vif_driver = \
                     nested-macvlan",
                    parent.id, node.name
                );
                Some(Finding::failure(format!("the port of {} has no trunk", node.name), fix))
            }
            Ok(parent) if parent.vif_details.ovs_hybrid_plug => {
                let details = format!(
                    "the host of {} has the iptables_hybrid firewall, so no security group and no \
                                       NetworkPolicy filters its pods",
                    node.name
                );
                Some(Finding::failure(
                    details,
                    "have the cloud's operator set firewall_driver = openvswitch there",
                ))
            }
            Ok(parent) => {
                unseen.extend(parent.vif_type.is_empty().then(|| node.name.clone()));
                None
            }
            Err(problem) => Some(Finding::of_problem(problem)),
        }
    }

    pub(super) async fn agents(&self) -> Vec<Finding> {
        let is_installed = self.config.kubernetes.pods && !self.cluster.workers.is_empty();
        let nodes = Vec::from_iter(self.cluster.nodes.keys().filter(|_| is_installed));
        let bar = progress("Asking the agents", nodes.len());
        let readiness = async |node| {
            let ask = |page| ask_node(self.client, node, self.config.cni_health_server.port, page);
            match ask("advice").await? {
                // Doctor is run before an upgrade too.
                (404, _) => ask("ready").await,
                answer => anyhow::Ok(answer),
            }
        };
        let answers = stream::iter(nodes).map(async |node| (node, timeout(DEADLINE, readiness(node)).await));
        let answers: Vec<_> = answers.buffered(PARALLEL).inspect(|_| bar.inc(1)).collect().await;
        let (mut found, mut silent) = (Vec::new(), Vec::new());
        for (node, answer) in answers {
            match answer {
                Ok(Ok((200, _))) => {}
                Ok(Ok((500, reasons))) => {
                    let fix = "do as that says; the agent recovers by itself";
                    found.extend(reasons.lines().map(|why| Finding::failure(format!("{node}: {why}"), fix)));
                }
                Ok(Ok((status, _))) => silent.push(format!("{node}: the API server answered {status}")),
                Ok(Err(error)) => silent.push(format!("{node}: {}", describe(error.as_ref()))),
                Err(_) => silent.push(format!("{node}: no answer in {DEADLINE:?}")),
            }
        }
        let fix = format!(
            "see `kubectl -n kube-system get pods -l app.kubernetes.io/component=agent -o wide`; this check needs \
             `get` on nodes/proxy, and port {} open to the API server",
            self.config.cni_health_server.port
        );
        let finding = Finding::warning("these agents cannot be asked", fix);
        found.extend((!silent.is_empty()).then(|| finding.about(silent)));
        found
    }
}
