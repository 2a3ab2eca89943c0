//! This cluster's ports in Neutron: how they are marked, made, found and put right.

use kuryr_cloud::{
    Error, ErrorKind, Mark, Ownership, Priority,
    neutron::{NewPort, Port, PortChange, WantedIp},
};
use kuryr_config::VifDriver;
use kuryr_records::{
    binding::{Binding, Kind},
    ledger::Address,
};

use super::{Client, target::BindTarget};
use crate::model::{
    class::{Class, PortRequest, sorted},
    port::ObservedPort,
};

pub const DEVICE_OWNER: &str = "compute:kuryr";
pub const SUBPORT_OWNER: &str = "trunk:subport";
/// Keeps a chosen address or MAC out of the pools, even if its pod is gone by the time that the port is found.
/// It is the port's name too until it has its tags, which most Neutrons do not take in a create.
const BESPOKE_TAG: &str = "kuryr-bespoke";
/// Never a UUID, which would make Neutron tell Nova of every change.
const DEVICE_PREFIX: &str = "node:";

/// A subport can have no `device_id`, so a nested port's description names its node, and this tag lets one
/// listing find them all.
const NESTED_TAG: &str = "kuryr-nested";
const DIRECT: &str = "direct";

/// What a repair is to make of a port.
pub struct Repair<'a> {
    pub id: &'a String,
    pub name: &'a str,
    pub class: &'a Class,
    pub driver: VifDriver,
}

impl Client {
    /// What `keep` makes of the marked ports of one node, or of all.
    pub async fn list<Kept>(
        &self,
        node: Option<&str>,
        priority: Priority,
        keep: impl Fn(Port) -> Option<Kept>,
    ) -> Result<Vec<Kept>, Error> {
        let drivers = VifDriver::ALL.into_iter().filter(|driver| driver.is_nested());
        let filters: Vec<_> = match node {
            Some(node) => drivers.map(|driver| ("description", self.description(driver, node))).collect(),
            None => vec![("tags", [self.ownership.tags.last().map_or("", |tag| tag), NESTED_TAG].join(","))],
        };
        let filters: Vec<_> = filters.iter().map(|(key, value)| (*key, value.as_str())).collect();
        let is_marked =
            |port: &Port| self.nested_mark(port).is_some_and(|(_, of)| node.is_none_or(|node| node == of));
        let neutron = self.cloud.neutron(priority);
        let mut nested = Vec::new();
        if node.is_none() {
            // A port gets its tags before it is attached, so one that lacks them still has our owner.
            let untagged = |port: &Port| is_marked(port) && !port.tags.iter().any(|tag| tag == NESTED_TAG);
            let filters = [("device_owner", DEVICE_OWNER), ("device_id", "")];
            nested = neutron.sift_ports(&filters, |port| Some(port).filter(untagged).and_then(&keep)).await?;
        }
        nested
            .extend(neutron.sift_ports(&filters, |port| Some(port).filter(is_marked).and_then(&keep)).await?);
        let mut ports = self.list_marked(DEVICE_OWNER, node, priority, keep).await?;
        ports.append(&mut nested);
        Ok(ports)
    }

    /// Those with this owner whose `device_id` names the node, or any node.
    pub async fn list_marked<Kept>(
        &self,
        owner: &str,
        node: Option<&str>,
        priority: Priority,
        keep: impl Fn(Port) -> Option<Kept>,
    ) -> Result<Vec<Kept>, Error> {
        let device = node.map(device_id);
        let mut filters = vec![("device_owner", owner), ("description", self.ownership.description.as_str())];
        filters.extend(device.as_deref().map(|device| ("device_id", device)));
        // The database compares without case, and a Neutron may ignore a filter.
        let is_marked =
            |port: &Port| self.marked_for(port, owner).is_some_and(|of| node.is_none_or(|node| node == of));
        let neutron = self.cloud.neutron(priority);
        neutron.sift_ports(&filters, |port| Some(port).filter(is_marked).and_then(&keep)).await
    }

    /// The node whose pods' port this provably is.
    pub fn node_of<'a>(&self, port: &'a Port) -> Option<&'a str> {
        self.marked_for(port, DEVICE_OWNER).or_else(|| Some(self.nested_mark(port)?.1))
    }

    fn marked_for<'a>(&self, port: &'a Port, owner: &str) -> Option<&'a str> {
        node_named(port)
            .filter(|_| port.device_owner == owner && port.description == self.ownership.description)
    }

    /// A trunk changes its subports' owner, and clears it when they leave; Nova does so for its NICs.
    fn nested_mark<'a>(&self, port: &'a Port) -> Option<(VifDriver, &'a str)> {
        let Mark::Nested(driver, node) = self.ownership.mark(&port.description)? else { return None };
        let by_nova = driver == VifDriver::NestedDpdk && port.device_owner.starts_with("compute:");
        (by_nova || [DEVICE_OWNER, SUBPORT_OWNER, ""].contains(&&*port.device_owner))
            .then_some((driver, node))
    }

    fn description(&self, driver: VifDriver, node: &str) -> String {
        self.ownership.describe(if driver.is_nested() { Mark::Nested(driver, node) } else { Mark::Cluster })
    }

    /// One without marks is the original's, which made it for the node's driver.
    pub fn driver_of(&self, port: &Port, target: &BindTarget) -> VifDriver {
        match self.nested_mark(port) {
            Some((driver, _)) => driver,
            None if port.vnic_type == DIRECT => VifDriver::Sriov,
            None if target.driver.is_nested() && self.node_of(port).is_none() => target.driver,
            None => VifDriver::NeutronVif,
        }
    }

    /// Whether a port that a ledger names can be ours, marked or not. It cannot once another
    /// cluster has marked it, or someone has attached it elsewhere.
    pub fn may_claim(&self, port: &Port) -> bool {
        let is_another_s =
            Ownership::is_marked(&port.description) && self.ownership.mark(&port.description).is_none();
        (port.device_owner == DEVICE_OWNER && !is_another_s)
            || (port.device_owner == SUBPORT_OWNER && port.description.is_empty())
            || self.nested_mark(port).is_some()
            || self.has_only_another_owner(port)
    }

    /// Neutron filters nothing for some owners, so the port must not drop out of our care with that change alone.
    fn has_only_another_owner(&self, port: &Port) -> bool {
        port.description == self.ownership.description
            && node_named(port).is_some()
            && !port.device_owner.starts_with(DEVICE_OWNER)
    }

    /// `None` if the port has all that it should.
    fn completed_tags(&self, present: &[String], name: &str, driver: VifDriver) -> Option<Vec<String>> {
        let mut tags = self.ownership.completed_tags(present);
        for (tag, is_due) in [(NESTED_TAG, driver.is_nested()), (BESPOKE_TAG, name == BESPOKE_TAG)] {
            if is_due && !present.iter().any(|it| it == tag) {
                tags.get_or_insert_with(|| present.to_vec()).push(tag.to_owned());
            }
        }
        tags
    }

    /// True if the port lacked any.
    pub async fn tag(&self, port: &mut Port, driver: VifDriver, priority: Priority) -> Result<bool, Error> {
        let Some(tags) = self.completed_tags(&port.tags, &port.name, driver) else { return Ok(false) };
        self.cloud.neutron(priority).set_port_tags(&port.id, &tags).await?;
        port.tags = tags;
        Ok(true)
    }

    pub async fn network_of(&self, class: &Class, priority: Priority) -> Result<String, Error> {
        let mut network = String::new();
        for id in &class.subnets {
            network = self.subnet(id, priority).await?.network_id;
        }
        Ok(network)
    }

    pub async fn create(
        &self,
        (node, driver): (&str, VifDriver),
        request: &PortRequest,
        count: u32,
        name: &str,
        priority: Priority,
    ) -> Result<Vec<Port>, Error> {
        let PortRequest { class, addresses, mac, .. } = request;
        let wanted = |id: &String| WantedIp {
            subnet_id: id.clone(),
            ip_address: addresses.iter().find(|address| address.subnet == *id).map(|address| address.ip),
        };
        let name = if request.is_particular() { BESPOKE_TAG } else { name };
        let mut port = NewPort {
            project_id: class.project.clone(),
            network_id: self.network_of(class, priority).await?,
            addresses: class.subnets.iter().map(wanted).collect(),
            mac_address: mac.clone().unwrap_or_default(),
            qos_policy_id: class.qos_policy.clone(),
            name: name.to_owned(),
            description: self.description(driver, node),
            device_owner: DEVICE_OWNER.to_owned(),
            vnic_type: if driver == VifDriver::Sriov { DIRECT.to_owned() } else { String::new() },
            disabled: !is_enabled(driver),
            security_groups: class.groups.clone(),
            tags: self.completed_tags(&[], name, driver).unwrap_or_default(),
            ..NewPort::default()
        };
        if !driver.is_nested() {
            (port.device_id, port.host) = (device_id(node), node.to_owned());
        }
        self.cloud.neutron(priority).create_ports(&port, count as usize).await
    }

    /// Writes only what differs. `None` if the port is gone, or no longer ours.
    pub async fn repair(
        &self,
        node: &str,
        to: &Repair<'_>,
        priority: Priority,
    ) -> Result<Option<Port>, Error> {
        match self.try_repair(node, to, priority).await {
            // Neutron raises the revision when a port goes up or down.
            Err(error) if error.kind() == ErrorKind::Stale => self.try_repair(node, to, priority).await,
            result => result,
        }
    }

    async fn try_repair(
        &self,
        node: &str,
        to: &Repair<'_>,
        priority: Priority,
    ) -> Result<Option<Port>, Error> {
        let Repair { id, name, class, driver } = *to;
        let neutron = self.cloud.neutron(priority);
        let Some(mut port) = neutron.port(id).await?.filter(|it| self.may_claim(it)) else { return Ok(None) };
        // Before it is renamed. Tags raise its revision.
        if port.name == BESPOKE_TAG && self.tag(&mut port, driver, priority).await? {
            let Some(tagged) = neutron.port(id).await? else { return Ok(None) };
            port = tagged;
        }
        let unless_is = |present: &str, wanted: &str| (present != wanted).then(|| wanted.to_owned());
        let mut change = PortChange {
            name: unless_is(&port.name, name),
            description: unless_is(&port.description, &self.description(driver, node)),
            security_groups: (sorted(port.security_groups.clone()) != class.groups)
                .then(|| class.groups.clone()),
            qos_policy_id: unless_is(&port.qos_policy_id, &class.qos_policy)
                .map(|id| Some(id).filter(|id| !id.is_empty())),
            port_security_enabled: (port.is_unfiltered() && !class.groups.is_empty()).then_some(true),
            admin_state_up: Some(is_enabled(driver)).filter(|up| *up != port.admin_state_up),
            ..PortChange::default()
        };
        if !driver.is_nested() {
            change.device_owner = unless_is(&port.device_owner, DEVICE_OWNER);
            change.device_id = unless_is(&port.device_id, &device_id(node));
            // Naming the host again makes Neutron try a failed binding again.
            change.host = self.host_binding(&port, node).is_err().then(|| node.to_owned());
        } else if node_named(&port).is_some() {
            // It comes from a node that is no VM.
            (change.device_id, change.host) = (Some(String::new()), Some(String::new()));
        }
        if change != PortChange::default() {
            let updated = neutron.update_port(id, &change, Some(port.revision_number)).await?;
            // The reply to an update leaves out which driver has bound the port.
            let updated = match change.host {
                None => Some(Port { vif_details: port.vif_details, ..updated }),
                Some(_) => neutron.port(id).await?,
            };
            let Some(updated) = updated else { return Ok(None) };
            port = updated;
        }
        self.tag(&mut port, driver, priority).await?;
        Ok(Some(port))
    }

    /// False if the port is gone.
    pub async fn rename(&self, id: &str, name: &str) -> Result<bool, Error> {
        let neutron = self.background();
        let change = PortChange { name: Some(name.to_owned()), ..PortChange::default() };
        match neutron.update_port(id, &change, None).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// As `observe`, for a port that goes into a ledger, which must be able to describe each of its subnets.
    pub async fn examine(
        &self,
        port: &Port,
        target: &BindTarget,
        priority: Priority,
    ) -> Result<ObservedPort, Error> {
        for address in &port.fixed_ips {
            self.subnet(&address.subnet_id, priority).await?;
        }
        Ok(self.observe(port, target))
    }

    pub fn observe(&self, port: &Port, target: &BindTarget) -> ObservedPort {
        let addresses =
            port.fixed_ips.iter().map(|ip| Address { subnet: ip.subnet_id.clone(), ip: ip.ip_address });
        let mut addresses: Vec<_> = addresses.collect();
        addresses.sort_by_key(|address| address.ip);
        let driver = self.driver_of(port, target);
        let (binding, active) = match driver.is_nested().then(|| target.nested_binding(driver, port)) {
            Some(Ok((binding, active))) => (Ok(binding), Some(active)),
            Some(Err(why)) => (Err(why), None),
            // Nothing tells Neutron that a virtual function is ready.
            None => (self.host_binding(port, &target.node), (driver == VifDriver::Sriov).then_some(true)),
        };
        let enabled = port.admin_state_up == is_enabled(driver);
        let tagged = self.completed_tags(&port.tags, &port.name, driver).is_none();
        ObservedPort {
            id: port.id.clone(),
            mac: port.mac_address.clone(),
            addresses,
            project: port.project_id.clone(),
            groups: sorted(port.security_groups.clone()),
            qos_policy: port.qos_policy_id.clone(),
            name: port.name.clone(),
            driver,
            binding,
            active,
            enabled,
            bespoke: port.has_additions() || port.tags.iter().chain([&port.name]).any(|it| it == BESPOKE_TAG),
            unmarked: port.description.is_empty(),
            intact: enabled
                && self.node_of(port) == Some(&target.node)
                && (tagged || !(driver.is_nested() || port.name == BESPOKE_TAG)),
            tagged,
        }
    }

    fn host_binding(&self, port: &Port, node: &str) -> Result<Binding, String> {
        if port.vnic_type != DIRECT || port.host != node {
            return switch_binding(port, node);
        }
        // The agent sets the function up itself, so it does not matter whether Neutron has bound the port.
        let segment = self.segments.lock().get(&port.network_id).cloned();
        let segment = segment.and_then(|segment| Some((segment.id.try_into().ok()?, segment.physnet)));
        let (vlan, physnet) = segment.ok_or_else(|| {
            let network = &port.network_id;
            format!("SR-IOV needs a flat or VLAN network, and the admin role to see that {network} is one")
        })?;
        Ok(Binding { kind: Kind::Sriov, vlan, physnet, ..Binding::default() })
    }
}

/// A MACVLAN port only reserves an address. If it were enabled, OVN would send it the pod's traffic.
pub fn is_enabled(driver: VifDriver) -> bool {
    driver != VifDriver::NestedMacvlan
}

pub fn device_id(node: &str) -> String {
    format!("{DEVICE_PREFIX}{node}")
}

/// By its `device_id` alone, which is no proof.
pub fn node_named(port: &Port) -> Option<&str> {
    port.device_id.strip_prefix(DEVICE_PREFIX).filter(|node| !node.is_empty())
}

pub fn switch_binding(port: &Port, node: &str) -> Result<Binding, String> {
    let kind = match port.vif_type.as_str() {
        "ovs" if port.host == node => Kind::Veth,
        "vhostuser" if port.host == node => Kind::VhostUser,
        other => {
            return Err(format!(
                "Neutron did not bind the port {} to Open vSwitch on {node} (binding:vif_type is {other:?}); check that \
                 `openstack network agent list` shows a live agent whose host is exactly {node:?}",
                port.id
            ));
        }
    };
    let details = &port.vif_details;
    Ok(Binding {
        kind,
        bridge: details.bridge_name.clone().unwrap_or_default(),
        hybrid: details.ovs_hybrid_plug && kind == Kind::Veth,
        ovn: details.bound_drivers.values().any(|driver| driver == "ovn"),
        port_filter: details.port_filter,
        vhost_client: kind == Kind::VhostUser && details.vhostuser_mode.as_deref() == Some("client"),
        ..Binding::default()
    })
}
