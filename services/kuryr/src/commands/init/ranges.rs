//! The address ranges of a new installation.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail};
use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::{core::v1::ConfigMap, networking::v1::ServiceCIDR};
use kube::{Api, Client, ResourceExt};
use kuryr_cloud::neutron::AllocationPool;
use kuryr_runtime::k8s::failed;
use serde_json::Value;

use crate::{cli::InitArgs, operator::list_all};

const SERVICE_SUBNET: &str = "the service subnet";

pub struct Ranges {
    pub pods: Ipv4Net,
    cluster_ips: Ipv4Net,
    /// The other ranges of cluster IPs, which only the nodes serve.
    further: Vec<Ipv4Net>,
    /// Twice the range of cluster IPs, since Neutron and Octavia need addresses of their own there.
    pub services: Ipv4Net,
}

impl Ranges {
    pub async fn choose(args: &InitArgs, client: &Client) -> Result<Self> {
        let kubeadm =
            Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get_opt("kubeadm-config").await;
        let kubeadm = kubeadm.map_err(failed("read kubeadm-config"))?;
        let kubeadm = kubeadm.and_then(|it| it.data?.remove("ClusterConfiguration"));
        let kubeadm: Value = kubeadm.and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
        let of_kubeadm =
            |key: &str| kubeadm["networking"][key].as_str()?.split(',').find_map(|it| it.trim().parse().ok());
        // A cluster before 1.33 has none.
        let all = list_all::<ServiceCIDR>(client).await?;
        let told = all.iter().filter(|it| it.name_any() == "kubernetes").flat_map(ipv4_ranges).next();
        let cluster_ips = args.service_range.or(told).or_else(|| of_kubeadm("serviceSubnet"));
        let usual = Ipv4Net::new_assert(Ipv4Addr::new(10, 128, 0, 0), 14);
        Self::new(
            args.pod_range.or_else(|| of_kubeadm("podSubnet")).unwrap_or(usual),
            cluster_ips
                .context("the cluster does not tell an IPv4 range of cluster IPs; pass --service-range")?,
            all.iter().flat_map(ipv4_ranges).collect(),
        )
    }

    fn new(pods: Ipv4Net, cluster_ips: Ipv4Net, mut further: Vec<Ipv4Net>) -> Result<Self> {
        let services = cluster_ips.supernet().filter(|_| cluster_ips.prefix_len() <= 28);
        let services =
            services.with_context(|| format!("{cluster_ips} cannot be the range of cluster IPs"))?;
        further.retain(|range| !cluster_ips.contains(range));
        Ok(Self { pods: pods.trunc(), cluster_ips: cluster_ips.trunc(), further, services })
    }

    /// The ranges of cluster IPs to which no route for the service subnet leads.
    pub fn beyond_service_subnet(&self, has_one: bool) -> Vec<IpNet> {
        let ranges = (!has_one).then_some(&self.cluster_ips).into_iter().chain(&self.further);
        ranges.map(|range| IpNet::V4(*range)).collect()
    }

    /// A /24 for each namespace, or less where the range has few of those.
    pub fn namespace_length(&self) -> u8 {
        (self.pods.prefix_len() + 4).clamp(24, 28).max(self.pods.prefix_len())
    }

    /// The service subnet's gateway and allocation pool: the half that Kubernetes does not use.
    pub fn neutron_s_half(&self) -> (IpAddr, AllocationPool) {
        let size = 1 << (32 - self.cluster_ips.prefix_len());
        let first = self.cluster_ips.network().to_bits() ^ size;
        let address = |offset: u32| IpAddr::from(Ipv4Addr::from_bits(first + offset));
        (address(size - 2), AllocationPool { start: address(1), end: address(size - 3) })
    }

    /// `others` are the nodes' addresses and subnets, each with its name.
    pub fn check(&self, others: impl Iterator<Item = (String, IpNet)>, has_subnet: bool) -> Result<()> {
        let (pods, services) = (IpNet::V4(self.pods), Some(IpNet::V4(self.services)).filter(|_| has_subnet));
        let overlap = |a: &IpNet, b: &IpNet| a.contains(b) || b.contains(a);
        let cluster_ips = self.beyond_service_subnet(has_subnet);
        let others = Vec::from_iter(others);
        for (name, range) in &others {
            if let Some(of_services) = cluster_ips.iter().find(|it| overlap(it, range)) {
                bail!("the cluster IP range {of_services} overlaps {name}, {range}; move one of them");
            }
        }
        let cluster_ips = cluster_ips.into_iter().map(|range| ("a cluster IP range".to_owned(), range));
        let subnet = services.map(|range| (SERVICE_SUBNET.to_owned(), range));
        for (name, range) in others.into_iter().chain(cluster_ips).chain(subnet) {
            if overlap(&pods, &range) {
                bail!("the pods' range {pods} overlaps {name}, {range}; pass another --pod-range");
            }
            if let Some(services) = services.filter(|it| name != SERVICE_SUBNET && overlap(it, &range)) {
                bail!(
                    "the service subnet, which must be twice the cluster IP range, would be {services} and overlap \
                     {name}, {range}; make the networks by hand, or move one of them"
                );
            }
        }
        Ok(())
    }
}

fn ipv4_ranges(object: &ServiceCIDR) -> impl Iterator<Item = Ipv4Net> {
    object.spec.iter().flat_map(|spec| spec.cidrs.iter().flatten()).filter_map(|text| text.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(pods: &str, cluster_ips: &str) -> Ranges {
        Ranges::new(pods.parse().unwrap(), cluster_ips.parse().unwrap(), Vec::new()).unwrap()
    }

    #[test]
    fn neutron_gets_whichever_half_of_the_service_subnet_kubernetes_leaves() {
        let shown = |cluster_ips| {
            let ranges = ranges("10.128.0.0/14", cluster_ips);
            let (gateway, pool) = ranges.neutron_s_half();
            format!("{} {gateway} {}-{}", ranges.services, pool.start, pool.end)
        };
        assert_eq!(shown("10.96.0.0/12"), "10.96.0.0/11 10.127.255.254 10.112.0.1-10.127.255.253");
        assert_eq!(shown("10.43.0.0/16"), "10.42.0.0/15 10.42.255.254 10.42.0.1-10.42.255.253");
    }

    #[test]
    fn an_overlap_names_both_ranges() {
        let check = |pods, node: &str| {
            let others = [("node1".to_owned(), node.parse().unwrap())].into_iter();
            ranges(pods, "10.43.0.0/16").check(others, true).map_err(|error| error.to_string())
        };
        assert_eq!(check("10.128.0.0/14", "192.0.2.1/32"), Ok(()));
        assert!(
            check("10.42.0.0/16", "192.0.2.1/32").unwrap_err().contains("the service subnet, 10.42.0.0/15")
        );
        assert!(check("10.128.0.0/14", "10.42.0.9/32").unwrap_err().contains("overlap node1"));
    }

    #[test]
    fn without_octavia_only_the_cluster_ips_themselves_must_be_free() {
        let check = |pods| ranges(pods, "10.43.0.0/16").check(std::iter::empty(), false);
        assert!(check("10.42.0.0/16").is_ok());
        assert!(check("10.40.0.0/14").unwrap_err().to_string().contains("a cluster IP range, 10.43.0.0/16"));
    }

    #[test]
    fn further_ranges_get_routes_and_must_not_be_where_neutron_assigns() {
        let net = |text: &str| text.parse::<Ipv4Net>().unwrap();
        let main = net("10.96.0.0/17");
        let with = |extra| Ranges::new(net("10.128.0.0/14"), main, vec![net(extra), main]).unwrap();
        let routes = |has_one| format!("{:?}", with("10.64.0.0/24").beyond_service_subnet(has_one));
        assert_eq!([routes(true), routes(false)], ["[10.64.0.0/24]", "[10.96.0.0/17, 10.64.0.0/24]"]);
        let is_fine = |extra, has_one| with(extra).check(std::iter::empty(), has_one).is_ok();
        assert!(is_fine("10.64.0.0/24", true) && is_fine("10.96.128.0/24", false));
        assert!(!is_fine("10.96.128.0/24", true) && !is_fine("10.96.0.0/16", true));
    }
}
