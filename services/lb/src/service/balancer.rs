//! A Service's load balancer in Octavia: finding it, and making it.

use std::{fmt, time::Duration};

use anyhow::{Result, anyhow, bail};
use kuryr_cloud::{
    ErrorKind, Mark, Ownership,
    octavia::{LoadBalancer, Managed},
};
use tokio::time::Instant;

use super::{desired::Desired, plan::bodies::Bodies, record::Record, state::State};
use crate::{
    model::{capabilities::Vip, parse_ip},
    octavia::Clients,
};

/// Octavia makes the VIP's port before it shows the load balancer, so a port with none may still get one.
const LEFTOVER_AGE: Duration = Duration::from_secs(10);

/// The error of a search that finds somebody else's load balancer on the cluster IP.
#[derive(Debug)]
pub struct Rival(Box<LoadBalancer>);

impl fmt::Display for Rival {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let LoadBalancer { id, name, vip_address: ip, .. } = &*self.0;
        write!(f, "the load balancer {id} ({name:?}) has the cluster IP {ip}, and is not this Service's")
    }
}

impl std::error::Error for Rival {}

pub struct Search<'a> {
    pub cloud: &'a Clients,
    /// It only says where to look.
    pub record: &'a Record<'a>,
    /// Whether the Service exists. If not, its UID is only the record's word.
    pub is_present: bool,
    pub vip: Option<&'a Vip>,
    pub project: &'a str,
}

impl Search<'_> {
    fn prove(&self, found: &LoadBalancer) -> Option<Managed> {
        let (Clients { ownership, config, .. }, name) = (self.cloud, self.record.name);
        let lent = self.vip.and_then(|vip| Ownership::borrow_balancer(found.clone(), name, vip.address));
        let marked = ownership.claim(found.clone(), Mark::Service(self.record.service_uid));
        let marked = marked.filter(|own| self.is_present || own.name == name.to_string());
        let subnets = config.neutron_defaults.service_subnets();
        let adopted = || ownership.adopt_balancer(found.clone(), name, self.project, &subnets);
        lent.or_else(|| marked.or_else(adopted).map(Managed::Owned))
    }

    /// Also gives a complaint if the record names another's. A lost reply or a crash can leave two on one address;
    /// all but the best are deleted here. `known` is the ID of the only one.
    pub async fn find(&self, known: &mut Option<String>) -> Result<(Option<Managed>, Option<String>)> {
        let (octavia, recorded) = (&self.cloud.octavia, self.record.balancer_id());
        if let Some(id) = known
            && let Some(own) = octavia.load_balancer(id).await?.and_then(|found| self.prove(&found))
        {
            return Ok((Some(own), None));
        }
        let mut there = Vec::new();
        if let Some(vip) = self.vip {
            let address = vip.address.to_string();
            let mark = self.cloud.ownership.describe(Mark::Service(self.record.service_uid));
            let filter =
                if vip.stands_in { ("description", mark.as_str()) } else { ("vip_address", &*address) };
            there = octavia.load_balancers(&[filter, ("vip_subnet_id", &vip.subnet)]).await?;
            there.retain(|it| match vip.stands_in {
                true => it.description == mark,
                false => parse_ip(&it.vip_address) == Some(vip.address) && it.vip_subnet_id == vip.subnet,
            });
        }
        let (mut own, mut complaint) = (Vec::from_iter(there.iter().filter_map(|it| self.prove(it))), None);
        if !recorded.is_empty()
            && there.iter().all(|each| each.id != recorded)
            && let Some(named) = octavia.load_balancer(recorded).await?
        {
            let proven = self.prove(&named);
            complaint = proven.is_none().then(|| {
                format!("its KuryrLoadBalancer names the load balancer {recorded}, which is not its own")
            });
            own.extend(proven);
        }
        own.sort_by_key(|it| (it.provisioning_status != "ACTIVE", it.id != recorded, it.created_at.clone()));
        let twins = own.iter().skip(1).filter_map(Managed::owned);
        for twin in twins.filter(|it| !it.provisioning_status.starts_with("PENDING")) {
            tracing::info!("deleting {}, a second load balancer of {:?}", twin.id, twin.name);
            octavia.delete_balancer(twin).await?;
        }
        *known = own.first().filter(|_| own.len() == 1).map(|each| each.id.clone());
        match (own.into_iter().next(), there.pop()) {
            (None, Some(rival)) => Err(Rival(rival.into()).into()),
            (own, _) => Ok((own, complaint)),
        }
    }
}

/// Whether a port stands in the way of a create.
#[derive(PartialEq)]
pub enum Address {
    Clear,
    /// Of a failed create, though it is too early to be sure.
    Leftover,
    /// Somebody else's, as the text says.
    Taken(String),
}

impl Clients {
    pub(super) async fn create(
        &self,
        desired: &Desired,
        bodies: &Bodies<'_>,
        state: &mut State,
    ) -> Result<String> {
        let (vips, State { leftover, pacing, .. }) = (Vec::from_iter(desired.vips().cloned()), state);
        if leftover.is_some()
            && self.clear_addresses(&vips, bodies.project, leftover).await? == Address::Leftover
        {
            let address = desired.vip.address;
            bail!(
                "a port that a failed create seems to have left has the address {address}; it is deleted shortly"
            );
        }
        let body = bodies.new_balancer(desired, !pacing.build_in_steps);
        let error = match self.octavia.create_balancer(body).await {
            Ok(id) => return Ok(id),
            Err(error) => error,
        };
        // One part that the provider refuses must not cost the Service its other ports.
        pacing.build_in_steps |= error.kind() == ErrorKind::Unsupported;
        match self.clear_addresses(&vips, bodies.project, leftover).await {
            Ok(Address::Taken(cause)) => Err(anyhow!("{cause} ({error})")),
            _ => Err(error.into()),
        }
    }

    /// Deletes the VIP ports that a failed create has left. `suspect` is such a port, and since when it has been one.
    pub(super) async fn clear_addresses(
        &self,
        vips: &[Vip],
        project: &str,
        suspect: &mut Option<(String, Instant)>,
    ) -> Result<Address> {
        let earlier = suspect.take();
        for Vip { address: vip, subnet, .. } in vips.iter().filter(|vip| !vip.stands_in) {
            let filters = [format!("ip_address={vip}"), format!("subnet_id={subnet}")];
            let ports = self.neutron.ports(&[("fixed_ips", &filters[0]), ("fixed_ips", &filters[1])]).await?;
            let Some(port) = ports.into_iter().find(|port| port.address_on(subnet) == Some(*vip)) else {
                continue;
            };
            if port.vip_of(project).is_none() {
                return Ok(Address::Taken(format!(
                    "the cluster IP {vip} is taken by the port {} ({:?}); keep the service subnet's gateway and allocation \
                     pools outside the cluster IP range, and move that port or give the Service another address",
                    port.id, port.device_owner
                )));
            }
            let Some(port) = self.octavia.leftover(port, project).await? else { continue };
            let since =
                earlier.as_ref().filter(|(id, _)| *id == port.id).map_or_else(Instant::now, |it| it.1);
            if since.elapsed() < LEFTOVER_AGE {
                *suspect = Some((port.id.clone(), since));
                return Ok(Address::Leftover);
            }
            tracing::info!("deleting the port {}, which a failed create left on {vip}", port.id);
            self.neutron.delete(&port).await?;
        }
        Ok(Address::Clear)
    }
}
