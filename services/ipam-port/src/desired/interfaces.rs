//! The networks and addresses of a pod's interfaces.

use std::{collections::BTreeSet, net::IpAddr};

use kuryr_config::VifDriver;
use kuryr_proto::KuryrNetwork;
use kuryr_records::{
    annotations::{ATTACHMENT_CONFIG, ATTACHMENTS, FIXED_IP, NETWORK},
    ledger::Address,
};

use super::{
    Interface, Reason, Resolved, Resolver, Stall,
    annotations::{self, Attachment, AttachmentConfig},
    parse, refuse,
};

impl Resolver<'_> {
    pub(super) fn interfaces(&mut self) -> Resolved<Vec<Interface>> {
        let mut all = vec![self.main_interface().map(Some)];
        let settings = &self.tenant.config.kubernetes;
        // Without the driver, the annotation is some other plugin's.
        if settings.extra_interfaces {
            let (namespace, prefix) = (&self.pod.namespace, &settings.additional_ifname_prefix);
            let listed =
                self.annotation(ATTACHMENTS, |text| annotations::attachments(text, namespace, prefix))?;
            all.extend(listed.into_iter().flatten().map(|attachment| self.extra_interface(attachment)));
        }
        // A refusal says more than a wait.
        if let Some(Err(refusal)) = all.iter().find(|each| matches!(each, Err(Stall::Refused(..)))) {
            return Err(refusal.clone());
        }
        let all = all.into_iter().filter_map(Result::transpose).collect::<Resolved<Vec<_>>>()?;
        let clash = |a: &Interface, b: &Interface| {
            (a.mac.is_some() && a.mac == b.mac) || a.addresses.iter().any(|it| b.addresses.contains(it))
        };
        match all.iter().enumerate().any(|(at, one)| all[..at].iter().any(|other| clash(one, other))) {
            true => refuse(Reason::Address, "two of its interfaces ask for the same address or MAC".into()),
            false => Ok(all),
        }
    }

    fn main_interface(&mut self) -> Resolved<Interface> {
        self.check_driver(self.node_driver()?, true)?;
        let ordinal = self.ordinal();
        let ips =
            self.annotation(FIXED_IP, |text| annotations::fixed_ips(text, ordinal))?.unwrap_or_default();
        let mut interface = Interface::default();
        if self.tenant.config.kubernetes.namespace_subnets {
            self.choose_networks(&mut interface)?;
        } else if self.pod.annotations.contains_key(NETWORK) {
            let why = format!("{NETWORK} needs [kubernetes] pod_subnets_driver = namespace");
            return refuse(Reason::Invalid, why);
        } else {
            let subnets = self.tenant.config.neutron_defaults.pod_subnets().into_iter().collect();
            interface.networks.push(subnets);
        }
        self.place(interface, &ips)
    }

    fn choose_networks(&mut self, interface: &mut Interface) -> Resolved<()> {
        let namespace = self.tenant.namespace.ok_or(Stall::Pending)?;
        let of_namespace = self.tenant.entry(&namespace.name);
        let chosen = of_namespace.choice(self.pod).map(|text| parse(NETWORK, text, annotations::names));
        let names = chosen.transpose()?;
        let records: Vec<_> = match &names {
            Some(names) => {
                names.iter().map(|name| (name, of_namespace.networks.get(name).map(AsRef::as_ref))).collect()
            }
            None => {
                interface.may_grow = of_namespace.may_grow(self.tenant.config);
                let others = of_namespace.in_order().into_iter().filter(|each| each.name != namespace.name);
                let own = (&namespace.name, of_namespace.networks.get(&namespace.name).map(AsRef::as_ref));
                [own].into_iter().chain(others.map(|each| (&each.name, Some(each)))).collect()
            }
        };
        let mut stall = None;
        for (name, record) in records {
            let network = match record {
                Some(record) => self.network(record),
                None if *name == namespace.name => Err(Stall::Pending),
                None => refuse(Reason::Unavailable, format!("the namespace has no KuryrNetwork {name:?}")),
            };
            match network {
                Ok(network) => interface.networks.push(network),
                // The order holds: no pod passes over a network that is about to be there.
                Err(Stall::Pending) if interface.networks.is_empty() => return Err(Stall::Pending),
                Err(Stall::Pending) => {
                    interface.network_to_come = true;
                    break;
                }
                Err(refusal) => drop(stall.get_or_insert(refusal)),
            }
        }
        match stall {
            Some(stall) if interface.networks.is_empty() => return Err(stall),
            // It may be a typing error.
            Some(Stall::Refused(reason, why)) if names.is_some() => self.notes.push((reason, why)),
            _ => {}
        }
        Ok(())
    }

    fn network(&mut self, record: &KuryrNetwork) -> Resolved<BTreeSet<String>> {
        let unavailable =
            |why: &str| refuse(Reason::Unavailable, format!("the KuryrNetwork {} {why}", record.name));
        let existing = !record.existing_subnets.is_empty();
        let (ids, routed) = (record.subnets(), existing || !record.router_id.is_empty());
        if record.deleting {
            unavailable("is being deleted")
        } else if !routed && !record.problem.is_empty() {
            unavailable(&format!("has a problem: {}", record.problem))
        } else if ids.is_empty() || !routed {
            // A port that is plugged before its router is there can count as ready, and not reach the gateway.
            Err(Stall::Pending)
        } else {
            self.tenant.subnets(ids)?;
            Ok(ids.iter().cloned().collect())
        }
    }

    /// `None` for an attachment that is another plugin's.
    fn extra_interface(&mut self, attachment: Attachment) -> Resolved<Option<Interface>> {
        let Attachment { namespace, name, interface, ips, mac } = attachment;
        let definition = self.tenant.entry(&namespace).attachments.get(&name);
        let path = format!("{namespace}/{name}");
        let Some(config) = definition else {
            return refuse(Reason::Unavailable, format!("there is no NetworkAttachmentDefinition {path:?}"));
        };
        let Some(config) = config else {
            self.notes
                .push((Reason::Skipped, format!("{path} has no {ATTACHMENT_CONFIG}, so it is not Kuryr's")));
            return Ok(None);
        };
        let key = format!("{ATTACHMENT_CONFIG} of {path}");
        let (settings, own) = (self.tenant.config, self.node_driver()?);
        let (driver, subnets) = parse(&key, config, |text| {
            let config: AttachmentConfig =
                serde_json::from_str(text).map_err(|error| format!("a JSON object ({error})"))?;
            let driver = config.driver_type.as_deref().map_or(Ok(own), VifDriver::parse);
            let driver = driver.map_err(|expected| format!("a driverType that is {expected}"))?;
            let mapped = |name: &str| settings.neutron_defaults.subnet_mapping.get(name).cloned();
            let by_driver =
                || config.driver_type.as_deref().and_then(mapped).or_else(|| mapped(driver.name()));
            let named = config.subnet_id.or_else(by_driver);
            let subnets =
                named.map_or_else(|| settings.neutron_defaults.pod_subnets(), |id| vec![id.to_lowercase()]);
            if subnets.is_empty() { Err("a subnetId".into()) } else { Ok((driver, subnets)) }
        })?;
        self.check_driver(driver, false)?;
        self.tenant.subnets(&subnets)?;
        let (networks, driver) = (vec![subnets.into_iter().collect()], Some(driver).filter(|it| *it != own));
        let interface =
            Interface { name: interface, attachment: path, networks, mac, driver, ..Interface::default() };
        self.place(interface, &ips).map(Some)
    }

    /// Narrows the interface to the network that has the addresses.
    fn place(&mut self, interface: Interface, ips: &[IpAddr]) -> Resolved<Interface> {
        if ips.is_empty() {
            return Ok(interface);
        }
        let mut ranges = Vec::new();
        for network in &interface.networks {
            let mut addresses = Vec::new();
            for id in network {
                let Some(subnet) = self.tenant.find_subnet(id)? else { continue };
                let cidr = subnet.cidr;
                ranges.push(cidr.to_string());
                let Some(&ip) = ips.iter().find(|ip| cidr.contains(*ip)) else { continue };
                let is_edge = ip == cidr.network() || (ip.is_ipv4() && ip == cidr.broadcast());
                if subnet.gateway == Some(ip) || is_edge {
                    let why =
                        format!("{ip} is reserved, as the gateway, network or broadcast address of {cidr}");
                    return refuse(Reason::Address, why);
                }
                addresses.push(Address { subnet: id.clone(), ip });
            }
            if addresses.len() == ips.len() {
                // A pod that cannot run must not take addresses from those that can.
                if self.node.is_some() {
                    let claims = Vec::from_iter(
                        addresses.iter().map(|it| self.tenant.claim(it, self.main_port.is_some())),
                    );
                    claims.into_iter().collect::<Resolved<()>>()?;
                }
                let networks = vec![network.clone()];
                return Ok(Interface { networks, addresses, may_grow: false, ..interface });
            }
        }
        let ips: Vec<_> = ips.iter().map(IpAddr::to_string).collect();
        let (ips, ranges) = (ips.join(" with "), ranges.join(", "));
        refuse(Reason::Address, format!("{ips} is outside the subnets that the interface can use: {ranges}"))
    }
}
