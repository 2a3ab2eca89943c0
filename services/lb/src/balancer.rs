//! A Service's load balancer in Octavia: finding it, reading it, making it and writing to it.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use kuryr_cloud::{
    Error, ErrorKind,
    octavia::{Collection, LoadBalancer},
};
use tokio::time::Instant;

use crate::{
    Lb,
    desired::{Desired, Vip, parse_ip},
    marks::is_marked,
    memory::Memory,
    plan::{Tree, Write, bodies::Bodies},
};

/// Octavia makes the VIP's port before it shows the load balancer, so a port with none may still get one.
const LEFTOVER_AGE: Duration = Duration::from_secs(10);
/// An update takes seconds with any provider.
const SLOW_UPDATE: Duration = Duration::from_secs(30);
const VIP_PORT_PREFIXES: [&str; 3] = ["ovn-lb-vip-additional-1-", "ovn-lb-vip-", "octavia-lb-"];

/// Whose load balancer to look for.
pub struct Claim<'a> {
    pub service_uid: &'a str,
    pub vip: Option<&'a Vip>,
    /// The ID in the Service's record, which also proves ownership of one that the original made.
    pub recorded: &'a str,
    /// An unmarked one on the address is an installer's, to be used and never deleted.
    pub borrows: bool,
}

impl Claim<'_> {
    pub fn is_borrowed(&self, balancer: &LoadBalancer) -> bool {
        self.borrows && !is_marked(&balancer.description)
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

#[derive(Default)]
pub struct Found {
    pub own: Option<LoadBalancer>,
    /// One that has the address and is not this Service's.
    pub rival: Option<LoadBalancer>,
}

impl Lb {
    fn owns(&self, claim: &Claim, balancer: &LoadBalancer) -> bool {
        match is_marked(&balancer.description) {
            true => self.marks.owner(&balancer.description) == Some(claim.service_uid),
            false => balancer.id == claim.recorded || claim.borrows,
        }
    }

    /// A lost reply or a crash can leave two on one address; all but the best are deleted here.
    pub(crate) async fn find(&self, claim: &Claim<'_>, memory: &mut Memory) -> Result<Found> {
        if let Some(id) = &memory.balancer_id
            && let Some(own) = self.octavia.load_balancer(id).await?
        {
            return Ok(Found { own: Some(own), rival: None });
        }
        let mut candidates = Vec::new();
        if let Some(vip) = claim.vip.filter(|vip| vip.stands_in) {
            let description = self.marks.of_balancer(claim.service_uid);
            let filters = [("description", description.as_str()), ("vip_subnet_id", &vip.subnet)];
            candidates = self.octavia.load_balancers(&filters).await?;
            candidates.retain(|each| each.description == description);
        } else if let Some(vip) = claim.vip {
            let address = vip.address.to_string();
            candidates = self
                .octavia
                .load_balancers(&[("vip_address", &address), ("vip_subnet_id", &vip.subnet)])
                .await?;
            candidates.retain(|each| {
                parse_ip(&each.vip_address) == Some(vip.address) && each.vip_subnet_id == vip.subnet
            });
        }
        if !claim.recorded.is_empty() && candidates.iter().all(|each| each.id != claim.recorded) {
            candidates.extend(
                self.octavia.load_balancer(claim.recorded).await?.filter(|each| self.owns(claim, each)),
            );
        }
        let (mut own, rivals): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|each| self.owns(claim, each));
        own.sort_by_key(|each| {
            (each.provisioning_status != "ACTIVE", each.id != claim.recorded, each.created_at.clone())
        });
        for twin in own
            .iter()
            .skip(1)
            .filter(|twin| !claim.is_borrowed(twin) && !twin.provisioning_status.starts_with("PENDING"))
        {
            tracing::info!("deleting {}, a second load balancer of {:?}", twin.id, twin.name);
            self.octavia.delete(Collection::LoadBalancers, &twin.id).await?;
        }
        memory.balancer_id = own.first().filter(|_| own.len() == 1).map(|each| each.id.clone());
        Ok(Found { own: own.into_iter().next(), rival: rivals.into_iter().next() })
    }

    pub(crate) async fn read(&self, balancer: LoadBalancer) -> Result<Tree, Error> {
        let mut tree = Tree { balancer, ..Tree::default() };
        if tree.pending().is_none() {
            (tree.listeners, tree.pools) =
                tokio::try_join!(self.octavia.listeners(&tree.balancer.id), async {
                    let mut pools = Vec::new();
                    for pool in self.octavia.pools(&tree.balancer.id).await? {
                        let members = self.octavia.members(&pool.id).await?;
                        pools.push((pool, members));
                    }
                    Ok(pools)
                })?;
        }
        Ok(tree)
    }

    pub(crate) async fn create(
        &self,
        desired: &Desired,
        bodies: &Bodies<'_>,
        memory: &mut Memory,
    ) -> Result<String> {
        let vips: Vec<_> = desired.vips().cloned().collect();
        if memory.leftover.is_some()
            && self.clear_addresses(&vips, bodies.project, memory).await? == Address::Leftover
        {
            bail!(
                "a port that a failed create seems to have left has the address {}; it is deleted shortly",
                desired.vip.address
            );
        }
        let body = bodies.new_balancer(desired, !memory.build_in_steps);
        let error = match self.octavia.create(Collection::LoadBalancers, body).await {
            Ok(id) => return Ok(memory.balancer_id.insert(id).clone()),
            Err(error) => error,
        };
        // One part that the provider refuses must not cost the Service its other ports.
        memory.build_in_steps |= error.kind() == ErrorKind::Unsupported;
        match self.clear_addresses(&vips, bodies.project, memory).await {
            Ok(Address::Taken(cause)) => Err(anyhow!("{cause} ({error})")),
            _ => Err(error.into()),
        }
    }

    /// Deletes the VIP ports that a failed create has left.
    pub(crate) async fn clear_addresses(
        &self,
        vips: &[Vip],
        project: &str,
        memory: &mut Memory,
    ) -> Result<Address> {
        let earlier = memory.leftover.take();
        for vip in vips.iter().filter(|vip| !vip.stands_in) {
            let address = self.clear_address(vip, project, earlier.clone(), memory).await?;
            if address != Address::Clear {
                return Ok(address);
            }
        }
        Ok(Address::Clear)
    }

    async fn clear_address(
        &self,
        Vip { address: vip, subnet, .. }: &Vip,
        project: &str,
        earlier: Option<(String, Instant)>,
        memory: &mut Memory,
    ) -> Result<Address> {
        let filters = [format!("ip_address={vip}"), format!("subnet_id={subnet}")];
        let ports = self.neutron.ports(&[("fixed_ips", &filters[0]), ("fixed_ips", &filters[1])]).await?;
        let Some(port) = ports.into_iter().find(|port| port.address_on(subnet) == Some(*vip)) else {
            return Ok(Address::Clear);
        };
        let balancer = VIP_PORT_PREFIXES.iter().find_map(|prefix| port.name.strip_prefix(prefix));
        let Some(balancer) = balancer.filter(|id| id.len() == 36 && port.project_id == project) else {
            return Ok(Address::Taken(format!(
                "the cluster IP {vip} is taken by the port {} ({:?}); keep the service subnet's gateway and allocation \
                 pools outside the cluster IP range, and move that port or give the Service another address",
                port.id, port.device_owner
            )));
        };
        if self.octavia.load_balancer(balancer).await?.is_some() {
            return Ok(Address::Clear);
        }
        let since = earlier.filter(|(id, _)| *id == port.id).map_or_else(Instant::now, |(_, since)| since);
        if since.elapsed() < LEFTOVER_AGE {
            memory.leftover = Some((port.id, since));
            return Ok(Address::Leftover);
        }
        tracing::info!("deleting the port {}, which a failed create left on {vip}", port.id);
        self.neutron.delete_port(&port.id).await?;
        Ok(Address::Clear)
    }

    pub(crate) async fn write(&self, balancer: &str, write: Write) -> Result<(), Error> {
        let octavia = &self.octavia;
        match write {
            Write::Rebuild(_) => octavia.delete(Collection::LoadBalancers, balancer).await,
            Write::Create(kind, body) => octavia.create(kind, body).await.map(drop),
            Write::Update(kind, id, body) => octavia.update(kind, &id, body).await,
            Write::Delete(kind, id) => octavia.delete(kind, &id).await,
            Write::AddMember { pool, member } => octavia.add_member(&pool, member).await,
            Write::RemoveMember { pool, id } => octavia.remove_member(&pool, &id).await,
            Write::SetMembers { pool, members } => octavia.set_members(&pool, members).await,
            Write::AddRule { policy, condition } => octavia.add_l7_rule(&policy, &condition).await,
        }
    }

    /// Makes a write and remembers what came of it. Returns when to look again.
    pub(crate) async fn attempt(
        &self,
        balancer: &str,
        write: &Write,
        memory: &mut Memory,
    ) -> Result<Duration> {
        memory.tree = None;
        match self.write(balancer, write.clone()).await {
            Ok(()) => memory.wrote(write.clone()),
            // Someone else is changing it, or has.
            Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                tracing::debug!("{error}");
                memory.wrote(write.clone());
            }
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Unsupported | ErrorKind::Invalid | ErrorKind::OverQuota
                ) =>
            {
                memory.refused.push((write.clone(), error.to_string()));
                if error.kind() == ErrorKind::OverQuota {
                    memory.over_quota = Some(Instant::now());
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(memory.next_poll())
    }

    /// When to look again at one that is pending, and a complaint if it has been so for too long.
    pub(crate) fn await_balancer(
        &self,
        id: &str,
        state: &str,
        memory: &mut Memory,
    ) -> (Duration, Option<String>) {
        let limit = self.config.neutron_defaults.lbaas_activation_timeout;
        let limit = if state == "PENDING_UPDATE" { limit.min(SLOW_UPDATE) } else { limit };
        let (pause, waited) =
            (memory.next_poll(), memory.pending_since.map_or(Duration::ZERO, |since| since.elapsed()));
        if waited < limit && waited + pause >= limit {
            self.metrics.timeouts.inc();
        }
        let complaint = || {
            format!(
                "the load balancer {id} has been {state} for over {limit:?}; changes wait until Octavia ends that"
            )
        };
        (pause, (waited >= limit).then(complaint))
    }
}
