//! The port that a node has for itself, through which kubelet and the host's clients reach pods and Services.

use std::net::IpAddr;

use ipnet::IpNet;
use kuryr_cloud::{
    Error, Mark, Owned, Ownership, Priority,
    neutron::{NewPort, Port, PortChange, VALUES_PER_FILTER, WantedIp},
};
use kuryr_records::{
    binding::{Binding, Host, Kind, LinkAddress},
    ledger::Subnet,
};

use super::{
    Client,
    ports::{device_id, node_named, switch_binding},
    target::BindTarget,
};
use crate::model::{
    class::sorted,
    port::{Cause, Failure},
};

const DEVICE_OWNER: &str = "compute:kuryr:host";

/// Set before a port gets a second address, so that a rebuilt ledger does not swap the two.
fn own_tag(address: IpAddr) -> String {
    format!("kuryr-own={address}")
}

/// The port, and the failure of a call that has succeeded only in part.
type Tended = (Option<Host>, Option<Failure>);

/// What is the same for every node's port.
#[derive(Clone)]
struct Layout {
    subnets: Vec<Subnet>,
    routes: Vec<IpNet>,
    /// `None` while they are being made. A port then keeps those that it has, and a new one is closed.
    groups: Option<Vec<String>>,
    /// Two if one is for forwarding.
    per_subnet: usize,
    /// A subnet is full, so a port gets no second address that it lacks.
    is_cramped: bool,
}

impl Layout {
    fn fits(&self, port: &Port) -> bool {
        self.subnets.first().is_some_and(|subnet| port.address_on(&subnet.id).is_some())
    }

    /// The node's own address comes first, and stays what it has been.
    fn addresses_on(subnet: &Subnet, port: &Port, known: Option<&Host>) -> Vec<IpAddr> {
        let on_subnet = port.fixed_ips.iter().filter(|ip| ip.subnet_id == subnet.id);
        let mut ips: Vec<_> = on_subnet.map(|ip| ip.ip_address).collect();
        let is_known = |ip| known.is_some_and(|it| it.addresses.iter().any(|own| own.address.addr() == ip));
        ips.sort_by_key(|ip| (!is_known(*ip), !port.tags.contains(&own_tag(*ip)), *ip));
        ips
    }

    fn count(&self, present: usize) -> usize {
        if self.is_cramped { present.clamp(1, self.per_subnet) } else { self.per_subnet }
    }

    fn wanted_ips(&self, port: &Port, known: Option<&Host>) -> Vec<WantedIp> {
        let on = |subnet: &Subnet| {
            let present = Self::addresses_on(subnet, port, known).into_iter().map(Some);
            let (count, subnet_id) = (self.count(present.len()), subnet.id.clone());
            let ips = present.chain(std::iter::repeat(None)).take(count);
            ips.map(move |ip_address| WantedIp { subnet_id: subnet_id.clone(), ip_address })
        };
        self.subnets.iter().flat_map(on).collect()
    }

    fn change(&self, port: &Port, node: &str, known: Option<&Host>) -> PortChange {
        let is_complete = |subnet| {
            let present = Self::addresses_on(subnet, port, known).len();
            present == self.count(present)
        };
        PortChange {
            host: switch_binding(port, node).is_err().then(|| node.to_owned()),
            security_groups: self.groups.clone().filter(|it| sorted(port.security_groups.clone()) != *it),
            admin_state_up: (!port.admin_state_up).then_some(true),
            fixed_ips: (!self.subnets.iter().all(is_complete)).then(|| self.wanted_ips(port, known)),
            ..PortChange::default()
        }
    }

    fn entry(&self, port: &Port, node: &str, known: Option<&Host>) -> Result<Host, String> {
        let mut host = Host {
            port_id: port.id.clone(),
            mac: port.mac_address.clone(),
            // The host's stack takes a veth, also from a switch that gives VMs sockets.
            binding: Binding { kind: Kind::Veth, vhost_client: false, ..switch_binding(port, node)? },
            adopted: port.device_owner != DEVICE_OWNER,
            ..Host::default()
        };
        for subnet in &self.subnets {
            let mut ips = Self::addresses_on(subnet, port, known).into_iter();
            let own = ips.next().and_then(|ip| IpNet::new(ip, subnet.cidr.prefix_len()).ok());
            let Some(address) = own else { continue };
            host.mtu = subnet.mtu;
            host.addresses.push(LinkAddress { address, gateway: subnet.gateway });
            host.forwarding.extend(ips.filter(|_| !host.adopted));
            let beyond = |route: &&IpNet| {
                route.addr().is_ipv4() == address.addr().is_ipv4() && !subnet.cidr.contains(*route)
            };
            host.routes.extend(self.routes.iter().filter(beyond).filter(|_| subnet.gateway.is_some()));
        }
        Ok(host)
    }
}

impl Client {
    /// Leaves the node with one port, or with none of ours.
    pub async fn tend_host(
        &self,
        target: &BindTarget,
        wanted: bool,
        groups: Option<Vec<String>>,
    ) -> Result<Tended, Failure> {
        let layout = if wanted { Some(self.host_layout(groups, Priority::Urgent).await?) } else { None };
        match (self.lay_out(target, layout.as_ref()).await, layout) {
            // Only node ports need the second address. Probes need the port.
            (Err(failure), Some(layout)) if failure.cause == Cause::SubnetFull && layout.per_subnet > 1 => {
                let message = format!("the host's port can get no forwarding address: {}", failure.message);
                let host = self.lay_out(target, Some(&Layout { is_cramped: true, ..layout })).await?;
                Ok((host, Some(Failure { message, ..failure })))
            }
            (host, _) => Ok((host?, None)),
        }
    }

    async fn lay_out(&self, target: &BindTarget, layout: Option<&Layout>) -> Result<Option<Host>, Failure> {
        let (neutron, node) = (self.urgent(), &target.node);
        let known = target.entry.ledger().and_then(|ledger| ledger.host.clone());
        let mut ours = self.host_ports(Some(node), Priority::Urgent).await?;
        ours.sort_by_key(|port| known.as_ref().is_none_or(|known| known.port_id != port.id));
        let usable = ours.iter().position(|port| layout.is_some_and(|layout| layout.fits(port)));
        let usable = usable.map(|at| ours.remove(at).into_inner());
        for port in ours {
            neutron.delete(&port).await?;
            tracing::info!("node {node}: deleted the host's port {}", port.id);
        }
        let Some(layout) = layout else { return Ok(None) };
        let port = match usable {
            None => self.adopt_or_create(node, layout).await?,
            Some(port) => match layout.change(&port, node, known.as_ref()) {
                change if change == PortChange::default() => port,
                change => self.change_host_port(port, &change).await?,
            },
        };
        Ok(Some(layout.entry(&port, node, known.as_ref())?))
    }

    async fn change_host_port(&self, mut port: Port, change: &PortChange) -> Result<Port, Error> {
        let neutron = self.urgent();
        let mut kept = change.fixed_ips.clone().unwrap_or_default();
        kept.dedup_by(|a, b| a.subnet_id == b.subnet_id);
        let own = kept.iter().filter_map(|ip| ip.ip_address).map(own_tag);
        let untagged = Vec::from_iter(own.filter(|tag| !port.tags.contains(tag)));
        if !untagged.is_empty() {
            neutron.set_port_tags(&port.id, &[port.tags.clone(), untagged].concat()).await?;
            port = neutron.port(&port.id).await?.unwrap_or(port);
        }
        neutron.update_port(&port.id, change, Some(port.revision_number)).await?;
        // The reply leaves out which driver has bound it.
        Ok(neutron.port(&port.id).await?.unwrap_or(port))
    }

    async fn adopt_or_create(&self, node: &str, layout: &Layout) -> Result<Port, Failure> {
        let (neutron, ownership) = (self.urgent(), &self.ownership);
        // The first is what the original's installers call it.
        let names = [format!("kubelet-{node}"), node.to_owned()];
        let named = neutron.ports(&[("name", &names[0]), ("name", &names[1])]).await?;
        let is_its = |port: &Port| {
            names.contains(&port.name)
                && port.host == node
                && layout.fits(port)
                && !Ownership::is_managed(&port.description)
        };
        if let Some(port) = named.into_iter().find(is_its) {
            tracing::info!("node {node}: using the port {} as the host's", port.id);
            if switch_binding(&port, node).is_ok() {
                return Ok(port);
            }
            // It was made before its host was up. Naming the host again makes Neutron try again.
            let again = PortChange { host: Some(node.to_owned()), ..PortChange::default() };
            return Ok(self.change_host_port(port, &again).await?);
        }
        let new = NewPort {
            project_id: self.config.neutron_defaults.project.clone().unwrap_or_default(),
            network_id: layout.subnets.first().map(|subnet| subnet.network_id.clone()).unwrap_or_default(),
            addresses: layout.wanted_ips(&Port::default(), None),
            name: names[0].chars().take(255).collect(),
            description: ownership.description.clone(),
            device_owner: DEVICE_OWNER.to_owned(),
            device_id: device_id(node),
            host: node.to_owned(),
            security_groups: layout.groups.clone().unwrap_or_default(),
            tags: ownership.tags.clone(),
            ..NewPort::default()
        };
        let port = neutron.create_tagged_port(&new).await?;
        tracing::info!("node {node}: created the host's port");
        Ok(port.ok_or_else(|| "Neutron has answered a create with no port".to_owned())?)
    }

    /// The nodes whose ports are not what their ledgers and the settings say.
    pub async fn sweep_hosts(
        &self,
        known: &[(String, Host)],
        groups: Option<Vec<String>>,
    ) -> Result<Vec<String>, Error> {
        if self.config.host_port.subnets.is_empty() {
            return Ok(Vec::new());
        }
        let (priority, layout) =
            (Priority::Background, self.host_layout(groups, Priority::Background).await?);
        let mut ports =
            Vec::from_iter(self.host_ports(None, priority).await?.into_iter().map(Owned::into_inner));
        let adopted = known.iter().filter(|(_, host)| host.adopted).map(|(_, host)| ("id", &*host.port_id));
        for ids in Vec::from_iter(adopted).chunks(VALUES_PER_FILTER) {
            ports.extend(self.cloud.neutron(priority).ports(ids).await?);
        }
        let mut ports: std::collections::HashMap<_, _> = ports.iter().map(|port| (&port.id, port)).collect();
        let mut differing = Vec::new();
        for (node, host) in known {
            let in_order = ports.remove(&host.port_id).is_some_and(|port| {
                (host.adopted || layout.change(port, node, Some(host)) == PortChange::default())
                    && layout.entry(port, node, Some(host)).as_ref() == Ok(host)
            });
            differing.extend((!in_order).then(|| node.clone()));
        }
        differing.extend(ports.into_values().filter_map(node_named).map(str::to_owned));
        Ok(differing)
    }

    async fn host_ports(&self, node: Option<&str>, priority: Priority) -> Result<Vec<Owned<Port>>, Error> {
        self.list_marked(DEVICE_OWNER, node, priority, |port| self.ownership.claim(port, Mark::Cluster)).await
    }

    async fn host_layout(&self, groups: Option<Vec<String>>, priority: Priority) -> Result<Layout, Error> {
        let (config, mut subnets) = (&self.config, Vec::new());
        for id in &config.host_port.subnets {
            subnets.push(self.subnet(id, priority).await?);
        }
        let mut routes: Vec<_> = config.host_port.routes.iter().map(IpNet::trunc).collect();
        let services =
            config.neutron_defaults.service_subnets().into_iter().filter(|_| config.kubernetes.services);
        for id in Vec::from_iter(config.neutron_defaults.pod_subnets().into_iter().chain(services)) {
            routes.push(self.subnet(&id, priority).await?.cidr);
        }
        if config.kubernetes.namespace_subnets {
            for id in &config.namespace_subnet.pools {
                routes.extend(self.cloud.neutron(priority).subnet_pool(id).await?.prefixes);
            }
        }
        routes.sort();
        routes.dedup();

        let per_subnet = 1 + usize::from(config.cni_daemon.node_ports);
        Ok(Layout { subnets, routes, groups, per_subnet, is_cramped: false })
    }
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::FixedIp;

    use super::*;

    #[test]
    fn a_node_keeps_its_address_when_a_lower_one_is_added_for_forwarding() {
        let net = |text: &str| text.parse::<IpNet>().unwrap();
        let subnet = Subnet {
            id: "s".into(),
            cidr: net("10.0.0.0/24"),
            gateway: Some([10, 0, 0, 1].into()),
            ..Subnet::default()
        };
        let routes = ["10.0.0.0/24", "10.96.0.0/16", "fd00::/64"].map(net).into();
        let layout = Layout {
            subnets: vec![subnet],
            routes,
            groups: Some(Vec::new()),
            per_subnet: 2,
            is_cramped: false,
        };
        let ip = |last| FixedIp { subnet_id: "s".into(), ip_address: [10, 0, 0, last].into() };
        let (host, vif_type, device_owner) = ("n".into(), "ovs".into(), DEVICE_OWNER.into());
        let mut port = Port {
            host,
            vif_type,
            device_owner,
            admin_state_up: true,
            fixed_ips: vec![ip(9)],
            ..Port::default()
        };
        let before = layout.entry(&port, "n", None).unwrap();
        let wanted = layout.change(&port, "n", Some(&before)).fixed_ips.unwrap();
        assert_eq!(Vec::from_iter(wanted.iter().map(|it| it.ip_address)), [Some(ip(9).ip_address), None]);

        let cramped = Layout { is_cramped: true, ..layout.clone() };
        assert_eq!(cramped.change(&port, "n", Some(&before)), PortChange::default());

        port.fixed_ips.insert(0, ip(5));
        assert_eq!(cramped.change(&port, "n", Some(&before)), PortChange::default());
        let after = layout.entry(&port, "n", Some(&before)).unwrap();
        assert_eq!(after, Host { forwarding: vec![ip(5).ip_address], ..before });
        assert_eq!(after.routes, [net("10.96.0.0/16")]);
        assert_eq!(layout.change(&port, "n", Some(&after)), PortChange::default());
        port.tags.push("kuryr-own=10.0.0.9".into());
        assert_eq!(layout.entry(&port, "n", None).unwrap(), after);
    }
}
