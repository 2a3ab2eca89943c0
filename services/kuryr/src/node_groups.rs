//! What the security groups of nodes that are VMs must admit, and whether they do.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client};
use kuryr_cloud::neutron::{Neutron, Port, Rule, VALUES_PER_FILTER};
use kuryr_config::Config;
use kuryr_records::prefixes;
use kuryr_runtime::k8s::failed;

use crate::terminal::{Finding, Verdict};

/// Of the group that `init` makes for them.
pub const NAME: &str = "kuryr-nodes";
const WATCHER: &str = "kuryr-watcher";
const KUBELET_PORT: u16 = 10250;

/// A TCP port of the nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub name: &'static str,
    port: u16,
    /// A range of pods, or else the nodes themselves.
    from: Option<IpNet>,
    /// The addresses of the nodes that listen there. Empty for all.
    on: Vec<String>,
}

pub async fn needs(client: &Client, config: &Config, pods: &[IpNet]) -> Result<Vec<Need>> {
    let api = Api::<EndpointSlice>::namespaced(client.clone(), "default").get_opt("kubernetes").await;
    let api = api.map_err(failed("read the API server's addresses"))?.and_then(|slice| {
        let port = slice.ports?.first()?.port?.try_into().ok()?;
        Some((port, Vec::from_iter(slice.endpoints.into_iter().flat_map(|it| it.addresses))))
    });
    let need = |name, port, from| Need { name, port, from, on: Vec::new() };
    let mut all =
        vec![need(WATCHER, config.watcher.port, None), need("kuryr-webhook", config.lb.webhook_port, None)];
    for range in pods.iter().filter(|range| range.addr().is_ipv4()) {
        all.push(need("pods-to-kubelet", KUBELET_PORT, Some(*range)));
        all.extend(
            api.clone().map(|(port, on)| Need { on, ..need("pods-to-api-server", port, Some(*range)) }),
        );
    }
    Ok(all)
}

/// Those that some VM's port does not admit.
pub async fn unmet(neutron: &Neutron, parents: &[Port], needs: &[Need]) -> Result<Vec<Need>> {
    let ids = Vec::from_iter(BTreeSet::from_iter(parents.iter().flat_map(|port| &port.security_groups)));
    let mut rules = BTreeMap::new();
    for ids in ids.chunks(VALUES_PER_FILTER) {
        let groups =
            neutron.security_groups(&Vec::from_iter(ids.iter().map(|id| ("id", id.as_str())))).await?;
        rules.extend(groups.into_iter().map(|group| (group.id, group.rules)));
    }
    Ok(needs.iter().filter(|need| !need.is_met(parents, &rules)).cloned().collect())
}

impl Need {
    fn is_met(&self, parents: &[Port], rules: &BTreeMap<String, Vec<Rule>>) -> bool {
        let listens = |port: &&Port| {
            self.on.is_empty() || port.fixed_ips.iter().any(|ip| self.on.contains(&ip.ip_address.to_string()))
        };
        let filtered = parents.iter().filter(listens).filter(|port| !port.is_unfiltered());
        let of_node = |port: &Port| {
            Some(IpNet::from(port.fixed_ips.iter().find(|ip| ip.ip_address.is_ipv4())?.ip_address))
        };
        let sources: Vec<(IpNet, &[String])> = match self.from {
            Some(range) => vec![(range, &[])],
            None => {
                parents.iter().filter_map(|port| Some((of_node(port)?, &port.security_groups[..]))).collect()
            }
        };
        BTreeSet::from_iter(filtered.map(|port| &port.security_groups)).into_iter().all(|groups| {
            let rules = groups.iter().flat_map(|id| rules.get(id)).flatten();
            sources.iter().all(|source| rules.clone().any(|rule| self.is_admitted(rule, source)))
        })
    }

    fn is_admitted(&self, rule: &Rule, (range, groups): &(IpNet, &[String])) -> bool {
        let holds = |text: &String| prefixes::parse(text).is_some_and(|prefix| prefix.contains(range));
        (rule.direction == "ingress" && rule.ethertype == "IPv4" && rule.remote_address_group_id.is_none())
            && rule.protocol.as_deref().is_none_or(|name| ["tcp", "6"].contains(&name))
            && (rule.port_range_min.unwrap_or(0)..=rule.port_range_max.unwrap_or(u16::MAX))
                .contains(&self.port)
            && rule.remote_ip_prefix.as_ref().is_none_or(holds)
            && rule.remote_group_id.as_ref().is_none_or(|id| groups.contains(id))
    }

    /// For a group that all nodes have.
    pub fn rule(&self, group: &str) -> Rule {
        Rule {
            direction: "ingress".into(),
            ethertype: "IPv4".into(),
            protocol: Some("tcp".into()),
            port_range_min: Some(self.port),
            port_range_max: Some(self.port),
            remote_ip_prefix: self.from.map(|range| range.to_string()),
            remote_group_id: self.from.is_none().then(|| group.to_owned()),
            ..Rule::default()
        }
    }

    /// As an OpenStackCluster takes it.
    fn entry(&self) -> String {
        let Self { name, port, from, .. } = self;
        let remote = from.map_or("remoteManagedGroups: [controlplane, worker]".into(), |range| {
            format!("remoteIPPrefix: {range}")
        });
        format!(
            "{{name: {name}, direction: ingress, etherType: IPv4, protocol: tcp, portRangeMin: {port}, portRangeMax: {port}, {remote}}}"
        )
    }
}

pub fn finding(unmet: &[Need], nodes: usize) -> Option<Finding> {
    let stops_pods = nodes > 1 && unmet.iter().any(|need| need.name == WATCHER);
    let fix = "add them to the VMs' groups. Cluster API deletes rules that are added by hand, so there put these entries \
               under the OpenStackCluster's managedSecurityGroups.clusterNodesSecurityGroupRules, which before v1beta2 is \
               allNodesSecurityGroupRules";
    let verdict = if stops_pods { Verdict::Failure } else { Verdict::Warning };
    let finding = Finding::new(verdict, "the VMs' security groups lack these rules", fix);
    (!unmet.is_empty()).then(|| finding.about(unmet.iter().map(Need::entry).collect()))
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::FixedIp;

    use super::*;

    #[test]
    fn a_need_is_met_only_if_every_listener_admits_every_source() {
        let parents = [("control", 5), ("worker", 6)].map(|(group, last)| Port {
            security_groups: vec![group.into()],
            fixed_ips: vec![FixedIp { subnet_id: String::new(), ip_address: [10, 6, 0, last].into() }],
            ..Port::default()
        });
        let is_met = |need: &Need, control: &[Rule], worker: &[Rule]| {
            need.is_met(
                &parents,
                &[("control".into(), control.to_vec()), ("worker".into(), worker.to_vec())].into(),
            )
        };
        let watcher = Need { name: WATCHER, port: 9650, from: None, on: Vec::new() };
        let both = [watcher.rule("control"), watcher.rule("worker")];
        let subnet = |text: &str| [Need { from: text.parse().ok(), ..watcher.clone() }.rule("")];
        assert!(is_met(&watcher, &both, &subnet("10.6.0.0/24")));
        assert!(!is_met(&watcher, &both, &both[1..]) && !is_met(&watcher, &both, &subnet("10.6.0.6/32")));
        assert!(!is_met(&Need { port: 9651, ..watcher.clone() }, &both, &both));

        let api = Need { from: "10.128.0.0/14".parse().ok(), on: vec!["10.6.0.5".into()], ..watcher.clone() };
        assert!(is_met(&api, &subnet("0.0.0.0/0"), &[]));
        assert!(!is_met(&api, &both, &[]) && !is_met(&api, &subnet("10.128.0.0/24"), &[]));
    }
}
