//! Checks in the cloud the addresses that a KuryrLoadBalancer names, since its namespace can write that record.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, stream};
use kuryr_cloud::{Error, Mark};
use tokio::time::sleep;

use super::GroupController;
use crate::{
    desired::{Claim, Desired},
    diff::Observed,
    model::rule::Rule,
};

/// The removal of other rules waits no longer for Octavia.
const PATIENCE: Duration = Duration::from_secs(5);
const PARALLEL: usize = 4;

impl GroupController {
    /// Adds the claimed rules that hold. While the cloud does not tell, a rule stays as it is. False if any is left.
    pub(super) async fn weigh_claims(
        &self,
        desired: &mut Desired,
        observed: &Observed,
        verdicts: &mut BTreeMap<Claim, bool>,
    ) -> bool {
        let claims = BTreeSet::from_iter(desired.claimed.iter().map(|(.., claim)| claim.clone()));
        verdicts.retain(|claim, _| claims.contains(claim));
        let open = Vec::from_iter(claims.iter().filter(|claim| verdicts.get(claim) != Some(&true)).cloned());
        let checks =
            stream::iter(open).map(async |claim| Some((claim.clone(), self.holds(&claim).await.ok()?)));
        let checked = checks.buffer_unordered(PARALLEL).take_until(sleep(PATIENCE)).collect::<Vec<_>>().await;
        verdicts.extend(checked.into_iter().flatten());
        let is_present =
            |rule: &Rule| observed.groups.values().flat_map(|it| &it.rules).any(|it| Rule::from(it) == *rule);
        desired.grant(|rule, claim| verdicts.get(claim).copied().unwrap_or_else(|| is_present(rule)));
        claims.iter().all(|claim| verdicts.get(claim) == Some(&true))
    }

    async fn holds(&self, claim: &Claim) -> Result<bool, Error> {
        let subnets = self.config.neutron_defaults.service_subnets();
        let balancer = self.octavia.load_balancer(&claim.balancer_id).await?.filter(|it| {
            self.ownership.mark(&it.description) == Some(Mark::Service(&claim.service_uid))
                || (claim.cluster_ips.contains(&it.vip_address) && subnets.contains(&it.vip_subnet_id))
        });
        let Some(port) = balancer.map(|it| it.vip_port_id) else { return Ok(false) };
        let ips = self.neutron.floating_ips(&[("port_id", &port)]).await?;
        let mut attached = ips.iter().filter(|ip| ip.port_id.as_ref() == Some(&port));
        Ok(attached.any(|ip| ip.floating_ip_address.parse() == Ok(claim.address))
            || self.neutron.amphora_addresses(&port).await?.contains(&claim.address))
    }
}
