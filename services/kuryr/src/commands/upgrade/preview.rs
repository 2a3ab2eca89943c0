//! What a takeover would do to the original's ports, networks, load balancers and groups.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use kuryr_cloud::abilities::OVN;
use kuryr_cloud::abilities::provider_name;
use kuryr_cloud::{
    Priority,
    neutron::{Neutron, Port, VALUES_PER_FILTER},
    octavia::Octavia,
};
use kuryr_config::{Config, GroupsDriver, VifDriver};
use kuryr_ipam_port::{BindTarget, Evidence, choose_parent, is_inherited};
use kuryr_proto::{ObjectName, object::Body, pod::Life};
use kuryr_records::annotations::NODE_ADDRESSES;

use crate::{
    installation::Installation,
    snapshot::Snapshot,
    terminal::{Finding, progress},
};

struct Preview<'a> {
    config: &'a Config,
    cluster: &'a Snapshot,
    neutron: Neutron,
    octavia: Octavia,
    findings: Vec<Finding>,
}

pub async fn read(installation: &Installation, cluster: &Snapshot) -> Result<Vec<Finding>> {
    let (cloud, config) = (installation.cloud()?, &installation.config);
    let (neutron, octavia) = (cloud.neutron(Priority::Urgent), cloud.octavia(&config.octavia_defaults));
    let mut preview = Preview { config, cluster, neutron, octavia, findings: Vec::new() };
    let busy = progress("Reading the cloud", 0);
    let ports = preview.neutron.ports(&[]).await?;
    let of_pods = preview.ports(&ports);
    let networks = cluster.networks.iter().map(|(name, record)| format!("{name}: {}", record.network_id));
    preview.note("Networks", Finding::success("these are adopted and marked"), networks.collect());
    if config.kubernetes.services {
        preview.balancers().await?;
    }
    drop(busy);
    if config.kubernetes.groups_driver == GroupsDriver::Policy {
        preview.policies(&of_pods, &ports).await?;
    }
    Ok(preview.findings)
}

impl Preview<'_> {
    /// Only if there is something to list.
    fn note(&mut self, check: &'static str, finding: Finding, items: Vec<String>) {
        self.findings.extend((!items.is_empty()).then(|| Finding { check, ..finding.about(items) }));
    }

    /// By ipam-port's own rules. Gives each running pod's main port.
    fn ports<'p>(&mut self, all: &'p [Port]) -> HashMap<ObjectName, &'p Port> {
        let (config, cluster) = (self.config, self.cluster);
        let own_subnets = cluster.networks.values().flat_map(|network| network.subnets().to_vec());
        let subnets = &own_subnets.chain(config.neutron_defaults.pod_subnets()).collect();
        let node_subnets = config.pod_vif_nested.worker_nodes_subnets.iter().cloned().collect();
        let by_id: HashMap<_, _> = all.iter().map(|port| (&port.id, port)).collect();
        let (mut by_host, mut by_node) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        all.iter().for_each(|port| by_host.entry(&port.host).or_default().push(port));
        let running =
            cluster.pods.values().filter(|pod| pod.life() != Life::Finished && !pod.addresses.is_empty());
        running.for_each(|pod| by_node.entry(&pod.node).or_default().push(pod));
        let (mut of_pods, mut adopted, mut pooled, mut unknown) =
            (HashMap::new(), Vec::new(), Vec::new(), Vec::new());
        for (name, node) in &cluster.nodes {
            let driver = VifDriver::parse(&node.vif_driver).unwrap_or(config.kubernetes.pod_vif_driver);
            let parent = match driver.is_nested() {
                true => choose_parent(node, all, &node_subnets, config.neutron_defaults.project.as_deref())
                    .cloned(),
                false => Err(String::new()),
            };
            let target = BindTarget::new(name, driver, parent);
            let subports =
                target.parent.iter().flat_map(|parent| &parent.trunk).flat_map(|trunk| &trunk.sub_ports);
            let mut ports =
                Vec::from_iter(subports.filter_map(|subport| by_id.get(&subport.port_id).copied()));
            if !driver.is_nested() {
                ports = by_host.remove(name).unwrap_or_default();
            }
            ports.retain(|port| is_inherited(port, &target));
            let pods = by_node.remove(name).unwrap_or_default();
            for pod in pods.into_iter().filter(|pod| cluster.held_by(pod).is_empty()) {
                let (key, addresses) = (pod.object_name(), pod.addresses.iter().cloned().collect());
                let extras =
                    cluster.ports.get(&key).into_iter().flat_map(|record| record.extra_ports.values());
                let extras = HashSet::from_iter(extras.cloned());
                let is_own = |port: &Port| port.is_among(&addresses) || port.is_among(&extras);
                let own = Vec::from_iter(ports.extract_if(.., |port| is_own(port)));
                adopted.extend(own.iter().map(|port| format!("{key}: {}", port.id)));
                match own.into_iter().find(|port| port.is_among(&addresses)) {
                    Some(main) => drop(of_pods.insert(key, main)),
                    None => unknown.push(key.to_string()),
                }
            }
            let resource_tags = &config.neutron_defaults.resource_tags;
            let evidence = Evidence { signs: &HashSet::new(), subnets, resource_tags };
            ports.retain(|port| evidence.includes(port, driver.is_nested()));
            pooled.extend(ports.iter().map(|port| format!("{name}: {}", port.id)));
        }
        self.note("Ports", Finding::success("these pods keep their ports, which are marked"), adopted);
        let joining = Finding::success("these join the pools; what those cannot use is deleted");
        self.note("Pools", joining, pooled);
        let lacking =
            Finding::warning("no port of these pods is on their node", "replace them after the takeover");
        self.note("Ports", lacking, unknown);
        of_pods
    }

    async fn balancers(&mut self) -> Result<()> {
        let all = self.octavia.load_balancers(&[]).await?;
        let by_id: HashMap<_, _> = all.iter().map(|balancer| (&balancer.id, balancer)).collect();
        let (mut adopted, mut new, mut rebuilt, mut blocked) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let subnets = self.config.neutron_defaults.service_subnets();
        let with_ips = self.cluster.services.iter().filter(|(_, service)| !service.cluster_ips.is_empty());
        for (name, service) in with_ips {
            let recorded =
                self.cluster.balancers.get(name).and_then(|record| by_id.get(&record.load_balancer_id));
            let Some(balancer) = recorded else {
                match all.iter().find(|it| {
                    it.vip_address == service.cluster_ips[0] && subnets.contains(&it.vip_subnet_id)
                }) {
                    Some(it) if name.to_string() == "default/kubernetes" => {
                        adopted.push(format!("{name}: {}, borrowed", it.id))
                    }
                    Some(it) => blocked.push(format!("{name}: {}", it.id)),
                    None => new.push(name.to_string()),
                }
                continue;
            };
            let (provider, wanted) =
                (provider_name(&balancer.provider), &self.config.kubernetes.octavia_provider);
            let causes = [
                (
                    balancer.provisioning_status == "ERROR",
                    "it is in ERROR; one that serves stays until it must change",
                ),
                (
                    wanted.as_ref().is_some_and(|wanted| provider_name(wanted) != provider),
                    "the configured provider differs",
                ),
                (service.cluster_ips.len() > 1, "it gets its second address"),
                (provider == OVN && service.affinity_seconds > 0, "it gets its sessionAffinity"),
            ];
            match causes.into_iter().find(|(applies, _)| *applies) {
                Some((_, cause)) => rebuilt.push(format!("{name}: {cause}")),
                None => adopted.push(format!("{name}: {}", balancer.id)),
            }
        }
        let limited = self.cluster.services.iter().filter(|(_, service)| !service.source_ranges.is_empty());
        let limited = limited.map(|(name, _)| name.to_string()).collect();
        let check = "Load balancers";
        self.note(check, Finding::success("these are adopted and marked, with their floating IPs"), adopted);
        self.note(check, Finding::success("the original made none for these, and they get one"), new);
        let details = "these are deleted and made anew, which interrupts their traffic";
        let fix = "remove the cause first, or plan for the outage";
        self.note(check, Finding::warning(details, fix), rebuilt);
        let details = "the original ignored these Services' loadBalancerSourceRanges; under OVN they lose their floating IP";
        self.note(check, Finding::warning(details, "remove the ranges, if all may connect"), limited);
        let details = "a load balancer that no record names has the cluster IP";
        let fix = "run `kuryr upgrade convert`, or delete that load balancer";
        self.note(check, Finding::failure(details, fix), blocked);
        Ok(())
    }

    async fn policies(&mut self, of_pods: &HashMap<ObjectName, &Port>, all: &[Port]) -> Result<()> {
        let cluster = self.cluster;
        let taken_over = cluster.policies.iter().filter(|(_, policy)| policy.has_finalizer);
        let details = "each of these swaps its group for corrected ones, in one update of each port";
        let names = taken_over.map(|(name, _)| name.to_string()).collect();
        self.note("Security groups", Finding::success(details), names);
        self.probes(all);
        let ids =
            Vec::from_iter(BTreeSet::from_iter(of_pods.values().flat_map(|port| &port.security_groups)));
        let mut groups = HashMap::new();
        for ids in ids.chunks(VALUES_PER_FILTER) {
            let filters = Vec::from_iter(ids.iter().map(|id| ("id", id.as_str())));
            let found = self.neutron.security_groups(&filters).await?;
            groups.extend(found.into_iter().map(|group| (group.id.clone(), group)));
        }
        let carried = |port: &Port| port.security_groups.iter().filter_map(|id| groups.get(id)).collect();
        let carried = of_pods.iter().map(|(pod, port)| (pod.clone(), carried(port))).collect();
        let objects = cluster.namespaces.values().cloned().map(Body::Namespace);
        let objects = objects.chain(cluster.pods.values().cloned().map(Body::Pod));
        let objects = objects.chain(cluster.policies.values().cloned().map(Body::NetworkPolicy)).collect();
        let bar = progress("Comparing rules with policies", 1);
        let closures = kuryr_policy::preview::closures(objects, &carried, |done, of| {
            bar.set_length(of as u64);
            bar.set_position(done as u64);
        });
        let lines =
            closures.iter().map(|it| format!("{} -> {}: {}", it.source, it.destination, it.ports.join(", ")));
        let details = "the original lets these through, and the policies do not, so they will close";
        let fix = "allow in a NetworkPolicy those that you need";
        self.note("Connections", Finding::warning(details, fix), lines.collect());
        Ok(())
    }

    /// The original admitted the nodes' whole subnets. We admit the addresses that are known to be the node's.
    fn probes(&mut self, all: &[Port]) {
        let subnets = &self.config.pod_vif_nested.worker_nodes_subnets;
        let mut unknown = Vec::new();
        for port in all.iter().filter(|_| self.config.host_port.subnets.is_empty()) {
            let node =
                self.cluster.nodes.get(&port.host).filter(|_| !port.device_owner.starts_with("network:"));
            let Some(node) = node else { continue };
            let own = port.fixed_ips.iter().filter(|ip| subnets.contains(&ip.subnet_id));
            let own = own.map(|ip| ip.ip_address.to_string());
            let is_known = |ip: &String| {
                node.addresses.contains(ip) || node.more_addresses.split(',').any(|it| it.trim() == ip)
            };
            unknown.extend(own.filter(|ip| !is_known(ip)).map(|ip| format!("{}: {ip}", node.name)));
        }
        let details = "if these are the nodes' own addresses, their probes of isolated pods will fail";
        let fix = format!("kubectl annotate node NODE {NODE_ADDRESSES}=ADDRESS");
        self.note("Probes", Finding::warning(details, fix), unknown);
    }
}
