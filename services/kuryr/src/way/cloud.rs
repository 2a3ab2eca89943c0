//! What Neutron and Octavia really have on a connection's way.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use kuryr_cloud::{
    neutron::{Neutron, Port, SecurityGroup, Subnet},
    octavia::Octavia,
};
use kuryr_policy::{Direction, Packet, Remote, Rule};

use super::{
    ends::{End, Name},
    policies::stage,
    steps::{Filtered, Step},
};
use crate::snapshot::Snapshot;

const ROUTING: &str = "routing";

pub struct Inspector {
    neutron: Neutron,
    octavia: Octavia,
    /// By the filter's value.
    ports: HashMap<String, Option<Port>>,
    groups: HashMap<String, Option<SecurityGroup>>,
}

impl Inspector {
    pub fn new(neutron: Neutron, octavia: Octavia) -> Self {
        Self { neutron, octavia, ports: HashMap::new(), groups: HashMap::new() }
    }

    /// For a name that is no pod, Service or node.
    pub async fn find(&mut self, cluster: &Snapshot, name: &Name) -> Result<Vec<End>> {
        let (port, address, is_floating) = match name {
            Name::Port(text) => {
                let mut found = self.neutron.ports(&[("id", text)]).await?;
                found.extend(self.neutron.ports(&[("name", text)]).await?);
                ensure!(found.len() < 2, "several ports are named {text:?}; give the ID");
                (found.pop().with_context(|| format!("Neutron has no port {text:?}"))?, None, false)
            }
            Name::Address(address) => {
                let floating =
                    self.neutron.floating_ips(&[("floating_ip_address", &address.to_string())]).await?.pop();
                let end = End { port: floating.and_then(|it| it.port_id), ..End::new("", *address) };
                let Some(port) = self.port(&end).await? else { return Ok(vec![End::new("", *address)]) };
                (port, Some(*address).filter(|_| end.port.is_none()), end.port.is_some())
            }
            _ => bail!("that node has no address"),
        };
        let label = format!("the port {}", if port.name.is_empty() { &port.id } else { &port.name });
        let addresses =
            port.fixed_ips.iter().map(|it| it.ip_address).filter(|it| address.is_none_or(|own| own == *it));
        let end = |address| match End::at(cluster, address) {
            known if known.port.as_ref() == Some(&port.id) || known.node.is_some() => {
                End { is_floating, ..known }
            }
            _ => End { port: Some(port.id.clone()), is_floating, ..End::new(&label, address) },
        };
        Ok(addresses.map(end).collect())
    }

    async fn port(&mut self, end: &End) -> Result<Option<Port>> {
        let (key, value) =
            end.port.clone().map_or(("fixed_ips", format!("ip_address={}", end.address)), |id| ("id", id));
        if !self.ports.contains_key(&value) {
            let mut found = self.neutron.ports(&[(key, &value)]).await?;
            found.retain(|port| port.device_owner != "network:floatingip");
            let ids = Vec::from_iter(found.iter().map(|port| &*port.id)).join(", ");
            ensure!(found.len() < 2, "several networks have {}; name one of its ports: {ids}", end.address);
            self.ports.insert(value.clone(), found.pop());
        }
        Ok(self.ports[&value].clone())
    }

    async fn group(&mut self, id: &str) -> Result<Option<SecurityGroup>> {
        if !self.groups.contains_key(id) {
            self.groups.insert(id.into(), self.neutron.security_groups(&[("id", id)]).await?.pop());
        }
        Ok(self.groups[id].clone())
    }

    pub async fn groups_of(&mut self, end: &End) -> Result<Vec<SecurityGroup>> {
        let mut groups = Vec::new();
        for id in self.port(end).await?.into_iter().flat_map(|port| port.security_groups) {
            groups.extend(self.group(&id).await?);
        }
        Ok(groups)
    }

    /// What the groups on one side do. `None` if that side has no port.
    pub async fn filter(
        &mut self,
        from: &End,
        to: &End,
        direction: Direction,
        protocol: &str,
        port: u32,
    ) -> Result<Option<Filtered>> {
        let (own, other) = if direction == Direction::Egress { (from, to) } else { (to, from) };
        let answer = |allows, details: String, fix| {
            Ok(Some(Filtered { stage: stage(direction), allows, details, fix }))
        };
        let Some(own) = self.port(own).await? else {
            return if own.pod.is_some() {
                answer(false, "the pod's port is gone".into(), String::new())
            } else {
                Ok(None)
            };
        };
        if !own.admin_state_up {
            return answer(
                false,
                format!("the port {} is disabled", own.id),
                format!("openstack port set --enable {}", own.id),
            );
        } else if own.is_unfiltered() {
            return answer(true, format!("the port {}, which has no port security", own.id), String::new());
        }
        let packet = Packet { direction, remote: other.address, protocol, port };
        let others = self.port(other).await?.map(|it| it.security_groups).unwrap_or_default();
        let mut holding = BTreeSet::from_iter(others.into_iter().map(Remote::Group));
        for id in &own.security_groups {
            let rules = self.group(id).await?.map(|group| group.rules).unwrap_or_default();
            for id in
                BTreeSet::from_iter(rules.iter().filter_map(|rule| rule.remote_address_group_id.as_ref()))
            {
                let found = self.neutron.address_groups(&[("id", id)]).await?;
                if found.iter().flat_map(|it| &it.addresses).any(|it| it.contains(&packet.remote)) {
                    holding.insert(Remote::AddressGroup(id.clone()));
                }
            }
            if let Some(rule) =
                rules.iter().find(|rule| Rule::from(*rule).admits(packet, |it| holding.contains(it)))
            {
                return answer(true, format!("the rule {} of the group {id}", rule.id), String::new());
            }
        }
        // A pod's address passes to other pods, and its subnet is the least that lasts.
        let subnet = if other.pod.is_some() { self.subnet(other).await?.map(|it| it.1.cidr) } else { None };
        let fix = format!(
            "openstack security group rule create --{} --ethertype {} --protocol {} --dst-port {port} --remote-ip {} {}",
            stage(direction),
            if other.address.is_ipv4() { "IPv4" } else { "IPv6" },
            protocol.to_lowercase(),
            subnet.unwrap_or(IpNet::from(other.address)),
            own.security_groups.first().map_or("GROUP", String::as_str),
        );
        answer(false, format!("no rule of the groups of the port {} allows it", own.id), fix)
    }

    async fn subnet(&mut self, end: &End) -> Result<Option<(Port, Subnet)>> {
        let Some(port) = self.port(end).await? else { return Ok(None) };
        let own = port.fixed_ips.iter().find(|it| it.ip_address == end.address).or(port.fixed_ips.first());
        let Some(id) = own.map(|it| it.subnet_id.clone()) else { return Ok(None) };
        Ok(self.neutron.subnets(&[("id", &id)]).await?.pop().map(|subnet| (port, subnet)))
    }

    pub async fn route(&mut self, from: &End, to: &End) -> Result<Step> {
        let (source, destination) = (self.subnet(from).await?, self.subnet(to).await?);
        // The ports of load balancers and of MACVLAN pods are never bound, and so always DOWN.
        let is_down = |(end, port): &(&End, &Port)| {
            let is_vms = end.pod.is_none() && port.device_owner.starts_with("compute:");
            port.status != "ACTIVE"
                && (is_vms || port.device_owner == "trunk:subport" || !port.host.is_empty())
        };
        let ends = [(from, &source), (to, &destination)];
        if let Some((_, port)) =
            ends.into_iter().filter_map(|(end, it)| Some((end, &it.as_ref()?.0))).find(is_down)
        {
            let details = format!("the port {} is {}", port.id, port.status);
            return Ok(Step::stops(
                ROUTING,
                details,
                "start its VM, or see `kuryr doctor` for its node's switch",
            ));
        }
        Ok(match (source.map(|it| it.1), destination.map(|it| it.1).filter(|_| !to.is_floating)) {
            (Some(a), Some(b)) if a.id == b.id => {
                Step::passes(ROUTING, format!("both are on the subnet {}", a.cidr))
            }
            (Some(a), Some(b)) => {
                let (own, others) = (self.neutron.gateways_of(&a).await?, self.neutron.routers_of(&b).await?);
                match own.iter().find(|id| others.contains(id)) {
                    Some(id) => {
                        Step::passes(ROUTING, format!("the router {id} joins {} and {}", a.cidr, b.cidr))
                    }
                    None if self.neutron.network(&b.network_id).await?.external => self.way_out(&a).await?,
                    None => {
                        let (router, subnet) = own.first().map_or((others.first(), &a), |id| (Some(id), &b));
                        let fix = format!(
                            "openstack router add subnet {} {}",
                            router.map_or("ROUTER", String::as_str),
                            subnet.id
                        );
                        Step::stops(ROUTING, format!("no router joins {} and {}", a.cidr, b.cidr), fix)
                    }
                }
            }
            (Some(subnet), None) => self.way_out(&subnet).await?,
            (None, _) if to.is_floating => Step::passes(ROUTING, "a floating IP leads there"),
            (None, Some(subnet))
                if from.node.is_none()
                    && from.address.is_ipv4()
                    && !self.neutron.network(&subnet.network_id).await?.external =>
            {
                let details =
                    format!("{} is outside the cloud, and {} is a private subnet", from.address, subnet.cidr);
                Step::stops(
                    ROUTING,
                    details,
                    "call a floating IP, a LoadBalancer Service or a node port, unless your network routes that subnet",
                )
            }
            (None, _) => Step::unknown(ROUTING, "it comes by routes outside Neutron"),
        })
    }

    async fn way_out(&self, subnet: &Subnet) -> Result<Step> {
        let Some(id) = self.neutron.gateways_of(subnet).await?.pop() else {
            return Ok(Step::unknown(ROUTING, format!("{} is on no router of Neutron's", subnet.cidr)));
        };
        Ok(match self.neutron.router(&id).await?.external_gateway_info {
            Some(_) => Step::passes(ROUTING, format!("it leaves by the gateway of the router {id}")),
            None => Step::stops(
                ROUTING,
                format!("the router {id} has no gateway"),
                format!("openstack router set --external-gateway NETWORK {id}"),
            ),
        })
    }

    /// Gives its provider too.
    pub async fn balancer(
        &self,
        id: &str,
        source: &End,
        protocol: &str,
        port: u32,
        backends: &[(End, u32)],
    ) -> Result<(Step, String)> {
        let stops = |details: String| Step::stops("load balancer", details, "see `kuryr describe service`");
        let Some(balancer) = self.octavia.load_balancer(id).await? else {
            return Ok((stops(format!("Octavia has no load balancer {id}")), String::new()));
        };
        let listeners = self.octavia.listeners(id).await?;
        let Some(listener) =
            listeners.iter().find(|it| u32::from(it.protocol_port) == port && it.protocol == protocol)
        else {
            return Ok((stops(format!("it has no listener for {port}/{protocol}")), balancer.provider));
        };
        let members = match &listener.default_pool_id {
            Some(pool) => self.octavia.members(pool).await?,
            None => Vec::new(),
        };
        let is_member =
            |(end, _): &&(End, u32)| members.iter().any(|it| it.address.parse() == Ok(end.address));
        let ranges = &listener.allowed_cidrs;
        let admits = ranges.is_empty()
            || ranges.iter().any(|it| it.parse::<IpNet>().is_ok_and(|it| it.contains(&source.address)));
        let step = match backends.iter().filter(is_member).count() {
            _ if !admits => Step::stops(
                "load balancer",
                format!("its listener admits only {}", ranges.join(", ")),
                "add the caller to loadBalancerSourceRanges, or to the backends' ingress rules",
            ),
            0 => stops("none of the backends is a member".into()),
            count => Step::passes(
                "load balancer",
                format!("{}, and {count} of the backends are members", balancer.provisioning_status),
            ),
        };
        Ok((step, balancer.provider))
    }
}
