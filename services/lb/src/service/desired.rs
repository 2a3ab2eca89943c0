//! What a Service means, in Octavia's terms, and what of it the provider cannot do. No I/O.

#[cfg(test)]
pub mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_cloud::abilities::OVN;
use kuryr_config::{Config, MemberMode};
use kuryr_proto::{EndpointSlice, Service, ServicePort};
use kuryr_records::annotations::{FLOATING_CHOICES, FLOATING_NETWORK, FLOATING_SUBNET, INTERNAL};

use crate::model::{
    Notes,
    capabilities::{Capabilities, Vip},
    endpoints, is_exposed, parse_ip,
};
use kuryr_cloud::abilities::Feature;

const ALGORITHMS: [&str; 4] = ["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"];
/// Octavia's limit: a year, cut to what its column holds.
const LONGEST_TIMEOUT_MS: u32 = 2_073_600_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    pub name: String,
    pub vip: Vip,
    /// Of the other IP family.
    pub second_vip: Option<Vip>,
    /// Members on a namespace's subnet that the capabilities lack, and that needs to be named.
    pub unplaced: BTreeSet<IpAddr>,
    pub listeners: Vec<Listener>,
    /// The addresses of the pods that policy has its listeners admit.
    pub admitted_pods: Vec<String>,
    pub exposure: Exposure,
    /// Its status shows the VIP, for want of a floating IP.
    pub is_internal: bool,
    pub notes: Notes,
}

impl Desired {
    pub fn vips(&self) -> impl Iterator<Item = &Vip> {
        [&self.vip].into_iter().chain(&self.second_vip)
    }
}

/// One port of the Service: a listener and its pool, which share a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub name: String,
    pub protocol: String,
    pub port: u16,
    /// Empty admits everyone.
    pub allowed: BTreeSet<IpNet>,
    /// For the client's data and the member's, in milliseconds; `None` is Octavia's default.
    pub timeouts: [Option<u32>; 2],
    pub algorithm: String,
    /// In seconds.
    pub affinity: Option<u32>,
    pub monitored: bool,
    pub members: Members,
}

type Members = BTreeMap<(IpAddr, u16), Member>;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub subnet: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    None,
    /// Any floating IP of the external network.
    Allocated,
    /// The user's.
    At(IpAddr),
}

fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    Some(IpNet::new(parse_ip(address)?, length.parse().ok()?).ok()?.trunc())
}

/// `provider` is that of the Service's load balancer, or the one that it would get.
pub fn desire<'a>(
    service: &Service,
    vip: Vip,
    slices: impl Iterator<Item = &'a EndpointSlice>,
    config: &Config,
    capabilities: &Capabilities,
    provider: &str,
) -> Desired {
    let slices: Vec<_> = slices.collect();
    let (ovn, (second_vip, unplaced, notes)) = (provider == OVN, Default::default());
    let mut builder =
        Builder { service, vip, second_vip, unplaced, config, capabilities, provider, ovn, notes };
    builder.second_vip = builder.second_vip();
    let exposure = builder.exposure();
    let is_internal = matches!(exposure, Ok((Exposure::None, _))) && is_exposed(service, config);
    let (exposure, allowed) = exposure.unwrap_or_else(|cause| {
        builder.note("KuryrFloatingIPWithheld", format!("no floating IP, because {cause}"));
        (Exposure::None, BTreeSet::new())
    });
    let (algorithm, timeouts, monitored) = (builder.algorithm(), builder.timeouts(), builder.monitored());
    let affinity = builder.affinity();
    let name = format!("{}/{}", service.namespace, service.name);
    let mut listeners = Vec::<Listener>::new();
    for port in &service.ports {
        let (protocol, number) = (&port.protocol, port.port as u16);
        if protocol == "SCTP" && builder.vip.stands_in {
            let outside = capabilities.outside(builder.vip.address);
            builder.lacks(format!("the port {number}/SCTP answers only on the floating IP: {outside}"));
        }
        let needs = match protocol.as_str() {
            "SCTP" => Some(Feature::Sctp),
            _ => listeners.iter().any(|other| other.port == number).then_some(Feature::TcpAndUdpOnOnePort),
        };
        if let Some(Err(cause)) = needs.map(|feature| builder.check(feature)) {
            builder.lacks(format!("the port {number}/{protocol} {cause}"));
            continue;
        }
        let mut members = builder.members(port, &slices);
        let monitored = builder.place(port, &mut members, monitored);
        listeners.push(Listener {
            name: format!("{name}:{protocol}:{number}"),
            protocol: protocol.clone(),
            port: number,
            allowed: allowed.clone(),
            timeouts: if protocol == "TCP" { timeouts } else { [None; 2] },
            algorithm: algorithm.clone(),
            affinity,
            monitored,
            members,
        });
    }
    // No node stands between client and backend, so all that Local adds is the client's address.
    if exposure != Exposure::None && service.external_local && !builder.ovn {
        builder.lacks("externalTrafficPolicy Local: this provider hides the client's address".into());
    }
    let Builder { vip, second_vip, unplaced, notes, .. } = builder;
    Desired {
        name,
        vip,
        second_vip,
        unplaced,
        listeners,
        admitted_pods: Vec::new(),
        exposure,
        is_internal,
        notes,
    }
}

struct Builder<'a> {
    service: &'a Service,
    vip: Vip,
    second_vip: Option<Vip>,
    unplaced: BTreeSet<IpAddr>,
    config: &'a Config,
    capabilities: &'a Capabilities,
    provider: &'a str,
    ovn: bool,
    notes: Notes,
}

impl Builder<'_> {
    fn note(&mut self, reason: &'static str, cause: String) {
        self.notes.entry(reason).or_default().push(cause);
    }

    fn lacks(&mut self, cause: String) {
        self.note("KuryrUnsupported", cause);
    }

    fn check(&self, feature: Feature) -> Result<(), String> {
        feature.check(self.provider, self.capabilities.offer.version)
    }

    fn affinity(&mut self) -> Option<u32> {
        let seconds = Some(self.service.affinity_seconds).filter(|seconds| *seconds > 0)?;
        let lack = |cause| format!("the load balancer ignores sessionAffinity, which {cause}");
        self.check(Feature::Affinity).map_err(|cause| self.lacks(lack(cause))).ok().map(|()| seconds)
    }

    /// A bad value counts as none.
    fn annotation<T>(&mut self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let key = format!("openstack.org/kuryr-{name}");
        let text = self.service.annotations.get(&key)?;
        let value = parse(text.trim());
        if value.is_none() {
            self.note("KuryrInvalidAnnotation", format!("{key} is {text:?}; expected {expected}"));
        }
        value
    }

    fn algorithm(&mut self) -> String {
        let known = |text: &str| ALGORITHMS.contains(&text).then(|| text.to_owned());
        let asked = self.annotation("lb-algorithm", &ALGORITHMS.join(", "), known);
        let (provider, usual) = (self.provider, if self.ovn { "SOURCE_IP_PORT" } else { "ROUND_ROBIN" });
        match asked.or_else(|| self.config.octavia_defaults.lb_algorithm.clone()) {
            // OVN has this one algorithm, which is the one that amphorae lack. Other providers speak for themselves.
            Some(asked) if (self.ovn || provider == "amphora") && (asked == "SOURCE_IP_PORT") != self.ovn => {
                self.lacks(format!(
                    "the provider {provider} has no lb-algorithm {asked}, so {usual} is used"
                ));
                usual.to_owned()
            }
            asked => asked.unwrap_or_else(|| usual.to_owned()),
        }
    }

    fn timeouts(&mut self) -> [Option<u32>; 2] {
        let defaults = &self.config.octavia_defaults;
        let kinds = [
            ("timeout-client-data", defaults.timeout_client_data),
            ("timeout-member-data", defaults.timeout_member_data),
        ];
        kinds.map(|(suffix, default)| {
            let expected = format!("milliseconds, up to {LONGEST_TIMEOUT_MS}");
            let parse = |text: &str| text.parse().ok().filter(|ms| *ms <= LONGEST_TIMEOUT_MS);
            let asked = self.annotation(suffix, &expected, parse);
            let timeout = asked.or(default).filter(|ms| *ms > 0);
            if timeout.is_some() && self.ovn {
                self.lacks(format!("the provider ovn has no {suffix}: it never ends idle connections"));
            }
            timeout.filter(|_| !self.ovn)
        })
    }

    fn monitored(&mut self) -> bool {
        let asked = self.annotation("health-monitor", "true or false", |text| text.parse().ok());
        asked.unwrap_or(self.config.octavia_defaults.health_monitors)
    }

    fn second_vip(&mut self) -> Option<Vip> {
        let mut addresses = self.service.cluster_ips.iter().filter_map(|text| parse_ip(text));
        let address = addresses.find(|ip| *ip != self.vip.address)?;
        let cause = match (self.capabilities.vip(address), self.check(Feature::SecondVip)) {
            (Some(vip), Ok(())) => return Some(vip),
            (Some(_), Err(cause)) => cause,
            (None, _) => "is outside [neutron_defaults] service_subnet_v6".into(),
        };
        self.lacks(format!("the load balancer has only the first of the clusterIPs: {address} {cause}"));
        None
    }

    fn serves(&self, address: IpAddr) -> bool {
        self.second_vip.is_some() || address.is_ipv4() == self.vip.address.is_ipv4()
    }

    /// Names the members' own subnets where the provider needs them, and says whether the pool is monitored.
    /// OVN needs them only for a monitor, and without one is better off not knowing: see `plan::last_of_subnet`.
    fn place(&mut self, port: &ServicePort, members: &mut Members, monitored: bool) -> bool {
        let is_l2 = self.config.octavia_defaults.member_mode == Some(MemberMode::L2);
        let on_own = if self.ovn { monitored } else { is_l2 };
        let is_in_pool = |address: &IpAddr| self.capabilities.pools.iter().any(|pool| pool.contains(address));
        for ((address, _), member) in members.iter_mut().filter(|_| on_own) {
            match self.capabilities.subnet_of(*address) {
                Some(own) => own.clone_into(&mut member.subnet),
                None => self.unplaced.extend(Some(*address).filter(is_in_pool)),
            }
        }
        monitored && self.can_monitor(port, members)
    }

    fn can_monitor(&mut self, port: &ServicePort, members: &Members) -> bool {
        let off_cloud = members.keys().any(|(address, _)| self.capabilities.subnet_of(*address).is_none());
        let possible = !self.ovn || (port.protocol != "SCTP" && !off_cloud);
        if !possible {
            let (number, protocol) = (port.port, &port.protocol);
            self.lacks(format!(
                "no health-monitor for {number}/{protocol}: ovn checks only TCP and UDP, on Neutron ports"
            ));
        }
        possible
    }

    fn members(&self, port: &ServicePort, slices: &[&EndpointSlice]) -> Members {
        let member = |((address, target), name): ((IpAddr, u16), String)| {
            let subnet =
                self.second_vip.as_ref().filter(|_| address.is_ipv6()).unwrap_or(&self.vip).subnet.clone();
            ((address, target), Member { name, subnet })
        };
        let found = endpoints(self.service, port, slices.iter().copied(), |address| self.serves(address));
        found.into_iter().map(member).collect()
    }

    fn floating_ip(&self) -> Result<Exposure, String> {
        let (service, defaults) = (self.service, &self.config.neutron_defaults);
        let annotation = |key: &str| service.annotations.get(key).map(|text| text.trim().to_lowercase());
        match annotation(INTERNAL).as_deref() {
            None | Some("false") => {}
            Some("true") => return Ok(Exposure::None),
            Some(text) => return Err(format!("{INTERNAL} is {text:?}; expected true or false")),
        }
        if defaults.external_svc_net.is_none() {
            return Err("[neutron_defaults] external_svc_net is not set".into());
        }
        let ours = [
            (FLOATING_NETWORK, &defaults.external_svc_net),
            (FLOATING_SUBNET, &defaults.external_svc_subnet),
        ];
        for (key, own) in ours.into_iter().chain(FLOATING_CHOICES.map(|key| (key, &None))) {
            if annotation(key).is_some_and(|asked| !asked.is_empty() && own.as_ref() != Some(&asked)) {
                return Err(format!(
                    "{key} chooses where it comes from, and Kuryr has only the external network of its settings"
                ));
            }
        }
        if self.vip.address.is_ipv6() {
            return Err("the Service has no IPv4 cluster IP".into());
        }
        match service.load_balancer_ip.as_str() {
            "" => Ok(Exposure::Allocated),
            text => {
                parse_ip(text).map(Exposure::At).ok_or(format!("loadBalancerIP {text:?} is not an address"))
            }
        }
    }

    /// With the sources that listeners admit. Nothing is exposed that would be more open than the Service says.
    fn exposure(&self) -> Result<(Exposure, BTreeSet<IpNet>), String> {
        let Self { service, capabilities, provider, .. } = self;
        if !is_exposed(service, self.config) {
            return Ok((Exposure::None, BTreeSet::new()));
        }
        let exposure = self.floating_ip()?;
        let texts = &service.source_ranges;
        let ranges: Option<Vec<_>> = texts.iter().map(|text| parse_range(text)).collect();
        let ranges = ranges.ok_or_else(|| format!("loadBalancerSourceRanges {texts:?} are not all CIDRs"))?;
        if ranges.is_empty() || ranges.iter().any(|range| range.addr().is_ipv4() && range.prefix_len() == 0) {
            return Ok((exposure, BTreeSet::new()));
        }
        if self.check(Feature::SourceRanges).is_err() {
            return Err(format!("the provider {provider} cannot enforce loadBalancerSourceRanges here"));
        }
        // The ranges limit the floating IP. The listener serves the cluster IP too, which must stay open inside.
        let inside = capabilities.subnets.iter().chain(&capabilities.service_subnets).map(|(_, cidr)| *cidr);
        let pools = &capabilities.pools;
        let inside = inside.filter(|cidr| !pools.iter().any(|pool| pool.contains(cidr))).chain(pools.clone());
        Ok((exposure, ranges.into_iter().chain(inside).filter(|range| self.serves(range.addr())).collect()))
    }
}
