//! What the cloud offers to Services: Octavia's version and provider, and the network around the cluster IPs.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use kuryr_cloud::abilities::{AMPHORA, OVN, Offer};

#[derive(Clone, Debug, PartialEq)]
pub struct Vip {
    /// The cluster IP.
    pub address: IpAddr,
    pub subnet: String,
    /// The subnet does not hold the cluster IP, so Neutron chooses another address for the floating IP to lead to.
    pub stands_in: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Capabilities {
    pub offer: Offer,
    /// For new load balancers.
    pub provider: String,
    /// One for each IP family.
    pub service_subnets: Vec<(String, IpNet)>,
    /// Those of pods and nodes, and any others on the service subnet's router.
    pub subnets: Vec<(String, IpNet)>,
    /// The ranges from which namespaces get theirs.
    pub pools: Vec<IpNet>,
    /// What will break some or all Services, each with its fix.
    pub problems: Vec<String>,
}

impl Capabilities {
    pub fn subnet_of(&self, address: IpAddr) -> Option<&str> {
        self.subnets.iter().find(|(_, cidr)| cidr.contains(&address)).map(|(id, _)| id.as_str())
    }

    /// For a router of our own: the IPv4 one if there is one, since a floating IP can lead only to that.
    pub fn router_subnet(&self) -> Option<&(String, IpNet)> {
        self.service_subnets.iter().min_by_key(|(_, cidr)| cidr.addr().is_ipv6())
    }

    /// OVN has no L7 policies.
    pub fn router_provider(&self) -> &str {
        if self.provider == OVN { self.offer.enabled_name(AMPHORA) } else { &self.provider }
    }

    /// `None` for a cluster IP that no service subnet holds.
    pub fn vip(&self, address: IpAddr) -> Option<Vip> {
        let (subnet, _) = self.service_subnets.iter().find(|(_, cidr)| cidr.contains(&address))?;
        Some(Vip { address, subnet: subnet.clone(), stands_in: false })
    }

    /// For a cluster IP that no service subnet holds.
    pub fn stand_in(&self, address: IpAddr) -> Option<Vip> {
        let (subnet, _) =
            self.router_subnet().filter(|(_, cidr)| cidr.addr().is_ipv4() && address.is_ipv4())?;
        Some(Vip { address, subnet: subnet.clone(), stands_in: true })
    }

    pub fn outside(&self, address: IpAddr) -> String {
        let ranges = Vec::from_iter(self.service_subnets.iter().map(|(_, cidr)| cidr.to_string()));
        let ranges = ranges.join(" and ");
        format!("the cluster IP {address} is outside [neutron_defaults] service_subnet, {ranges}")
    }
}

/// The error in a cluster that does without load balancers, with what it lacks for them.
#[derive(Debug)]
pub struct NoBalancers(pub &'static str);

impl fmt::Display for NoBalancers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for NoBalancers {}
