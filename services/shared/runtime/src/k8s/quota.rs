//! A namespace's ResourceQuotas.

use anyhow::{Result, ensure};
use k8s_openapi::{api::core::v1::ResourceQuota, apimachinery::pkg::api::resource::Quantity};
use kube::{Api, Client, api::ListParams};

use super::failed;

const LOAD_BALANCERS: &str = "services.loadbalancers";

/// Kubernetes counts only Services against `services.loadbalancers`, and pods' floating IPs count too. `count` gives
/// the floating IPs that there would be, from the number of those Services.
pub async fn admit_floating_ip(
    client: &Client,
    namespace: &str,
    count: impl Fn(usize) -> usize,
) -> Result<()> {
    let quotas =
        Api::<ResourceQuota>::namespaced(client.clone(), namespace).list(&ListParams::default()).await;
    for quota in quotas.map_err(failed("list the ResourceQuotas"))? {
        let [hard, used] = [quota.spec.and_then(|it| it.hard), quota.status.and_then(|it| it.used)]
            // One with a suffix, such as 1k, is above the limit on a namespace's floating IPs.
            .map(|all| all?.remove(LOAD_BALANCERS).and_then(|Quantity(text)| text.parse().ok()));
        ensure!(
            hard.is_none_or(|hard| count(used.unwrap_or(0)) <= hard),
            "the ResourceQuota {} has no {LOAD_BALANCERS} left, against which pods' floating IPs count too",
            quota.metadata.name.unwrap_or_default()
        );
    }
    Ok(())
}
