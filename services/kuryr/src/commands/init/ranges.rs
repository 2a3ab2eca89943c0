//! The address ranges of a new installation.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail};
use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kuryr_cloud::neutron::AllocationPool;
use kuryr_runtime::kubernetes::{cluster_ip_ranges, failed};
use serde_json::Value;

use crate::cli::InitArgs;

pub struct Ranges {
    pub pods: Ipv4Net,
    cluster_ips: Ipv4Net,
    /// Twice the range of cluster IPs, since Neutron and Octavia need addresses of their own there.
    pub services: Ipv4Net,
}

impl Ranges {
    pub async fn choose(args: &InitArgs, client: &Client) -> Result<Self> {
        let kubeadm =
            Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get_opt("kubeadm-config").await;
        let kubeadm = kubeadm
            .map_err(failed("read kubeadm-config"))?
            .and_then(|it| it.data?.remove("ClusterConfiguration"));
        let kubeadm: Value = kubeadm.and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
        let of_kubeadm =
            |key: &str| kubeadm["networking"][key].as_str()?.split(',').find_map(|it| it.trim().parse().ok());
        let told = cluster_ip_ranges(client).await.into_iter().find_map(|range| match range {
            IpNet::V4(range) => Some(range),
            IpNet::V6(_) => None,
        });
        let cluster_ips = args.service_range.or(told).or_else(|| of_kubeadm("serviceSubnet"));
        let usual = Ipv4Net::new_assert(Ipv4Addr::new(10, 128, 0, 0), 14);
        Self::new(
            args.pod_range.or_else(|| of_kubeadm("podSubnet")).unwrap_or(usual),
            cluster_ips
                .context("the cluster does not tell an IPv4 range of cluster IPs; pass --service-range")?,
        )
    }

    fn new(pods: Ipv4Net, cluster_ips: Ipv4Net) -> Result<Self> {
        let services = cluster_ips.supernet().filter(|_| cluster_ips.prefix_len() <= 28);
        let services =
            services.with_context(|| format!("{cluster_ips} cannot be the range of cluster IPs"))?;
        Ok(Self { pods: pods.trunc(), cluster_ips: cluster_ips.trunc(), services })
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
    pub fn check(&self, others: impl Iterator<Item = (String, IpNet)>) -> Result<()> {
        let (pods, services) = (IpNet::V4(self.pods), IpNet::V4(self.services));
        let overlap = |a: &IpNet, b: &IpNet| a.contains(b) || b.contains(a);
        for (name, range) in others.chain([("the service subnet".to_owned(), services)]) {
            if overlap(&pods, &range) {
                bail!("the pods' range {pods} overlaps {name}, {range}; pass another --pod-range");
            }
            if range != services && overlap(&services, &range) {
                bail!(
                    "the service subnet, which must be twice the cluster IP range, would be {services} and overlap \
                     {name}, {range}; make the networks by hand, or move one of them"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(pods: &str, cluster_ips: &str) -> Ranges {
        Ranges::new(pods.parse().unwrap(), cluster_ips.parse().unwrap()).unwrap()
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
            ranges(pods, "10.43.0.0/16").check(others).map_err(|error| error.to_string())
        };
        assert_eq!(check("10.128.0.0/14", "192.0.2.1/32"), Ok(()));
        assert!(
            check("10.42.0.0/16", "192.0.2.1/32").unwrap_err().contains("the service subnet, 10.42.0.0/15")
        );
        assert!(check("10.128.0.0/14", "10.42.0.9/32").unwrap_err().contains("overlap node1"));
    }
}
