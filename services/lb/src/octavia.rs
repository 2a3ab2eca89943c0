//! The calls to the cloud that Services and the HTTP router share.

pub mod discovery;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kuryr_cloud::{
    Error, ErrorKind, Ownership,
    neutron::Neutron,
    octavia::{LoadBalancer, Managed, Octavia},
    shares::Shares,
};
use kuryr_config::Config;
use kuryr_runtime::k8s::events::{LONG_WAIT, WAITING};
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::Mutex, time::Instant};

use self::discovery::Discovery;
use crate::model::{capabilities::Capabilities, pacing::Pacing, tree::Tree, write::Write};

/// An update takes seconds with any provider.
const SLOW_UPDATE: Duration = Duration::from_secs(30);

pub struct Clients {
    pub config: Arc<Config>,
    pub kube: kube::Client,
    pub neutron: Neutron,
    pub octavia: Octavia,
    pub ownership: Ownership,
    pub shares: Shares,
    /// Load balancers that have stayed pending too long.
    pub timeouts: Counter,
    pub capabilities: Mutex<Option<Arc<Capabilities>>>,
}

impl Clients {
    pub async fn capabilities(&self) -> Result<Arc<Capabilities>> {
        let mut known = self.capabilities.lock().await;
        match &*known {
            Some(capabilities) => Ok(capabilities.clone()),
            None => Ok(known.insert(self.discover().await?).clone()),
        }
    }

    /// Reads them again, unless somebody has since `outdated` were got.
    pub async fn capabilities_after(&self, outdated: &Arc<Capabilities>) -> Result<Arc<Capabilities>> {
        self.capabilities.lock().await.take_if(|known| Arc::ptr_eq(known, outdated));
        self.capabilities().await
    }

    pub async fn discover(&self) -> Result<Arc<Capabilities>> {
        let Self { config, neutron, octavia, kube: client, .. } = self;
        Discovery { config, neutron, octavia, client }.read().await.map(Arc::new)
    }

    /// Unless `whole`, it stops at a part that is pending.
    pub async fn read(&self, balancer: LoadBalancer, whole: bool) -> Result<Tree, Error> {
        let mut tree = Tree { balancer, ..Tree::default() };
        if tree.pending().is_none() {
            let id = &tree.balancer.id;
            let (listeners, pools) = tokio::try_join!(self.octavia.listeners(id), self.octavia.pools(id))?;
            (tree.listeners, tree.pools) =
                (listeners, pools.into_iter().map(|pool| (pool, Vec::new())).collect());
        }
        // Nothing can be done with one that has a pending part, and there is a call for each pool.
        for at in 0..tree.pools.len() {
            if !whole && tree.pending().is_some() {
                break;
            }
            tree.pools[at].1 = self.octavia.members(&tree.pools[at].0.id).await?;
        }
        Ok(tree)
    }

    pub async fn write(&self, balancer: &Managed, write: Write) -> Result<()> {
        let (octavia, owned) =
            (&self.octavia, || balancer.owned().context("the load balancer is not Kuryr's"));
        Ok(match write {
            Write::DeleteBalancer(_) => octavia.delete_balancer(owned()?).await,
            Write::FailOver => octavia.fail_over(owned()?).await,
            Write::UpdateBalancer(body) => octavia.update_balancer(owned()?, body).await,
            Write::Create(kind, body) => octavia.create(kind, body).await.map(drop),
            Write::Update(kind, id, body) => octavia.update(kind, &id, body).await,
            Write::Delete(kind, id) => octavia.delete(balancer, kind, &id).await,
            Write::AddMember { pool, member } => octavia.add_member(&pool, member).await,
            Write::RemoveMember { pool, id } => octavia.remove_member(balancer, &pool, &id).await,
            Write::SetMembers { pool, members } => octavia.set_members(balancer, &pool, members).await,
            Write::AddRule { policy, condition } => octavia.add_l7_rule(&policy, &condition).await,
        }?)
    }

    /// Makes a write and remembers what came of it. Returns when to look again.
    pub async fn attempt(&self, balancer: &Managed, write: &Write, pacing: &mut Pacing) -> Result<Duration> {
        let (error, now) = (self.write(balancer, write.clone()).await.err(), Instant::now());
        let kind = error.as_ref().and_then(|error| error.downcast_ref().map(Error::kind));
        match (error, kind) {
            // With these two, someone else is changing it, or has.
            (None, _) | (_, Some(ErrorKind::Conflict | ErrorKind::NotFound)) => {
                pacing.wrote(write.clone(), now)
            }
            (Some(error), Some(ErrorKind::Unsupported | ErrorKind::Invalid | ErrorKind::OverQuota)) => {
                pacing.refused.push((write.clone(), error.to_string()));
                pacing.over_quota = (kind == Some(ErrorKind::OverQuota)).then_some(now).or(pacing.over_quota);
            }
            (Some(error), Some(ErrorKind::Forbidden)) if *write == Write::FailOver => {
                pacing.refused.push((Write::FailOver, error.to_string()))
            }
            (Some(error), _) => return Err(error),
        }
        Ok(pacing.next_poll(now))
    }

    /// When to look again at one that is pending, and an Event's reason and message if it has been so for long.
    pub fn outwait(
        &self,
        id: &str,
        state: &str,
        pacing: &mut Pacing,
    ) -> (Duration, Option<(&'static str, String)>) {
        let limit = self.config.neutron_defaults.lbaas_activation_timeout;
        let limit = if state == "PENDING_UPDATE" { limit.min(SLOW_UPDATE) } else { limit };
        let now = Instant::now();
        let (pause, (waited, stalled)) = (pacing.next_poll(now), pacing.waited(now));
        if stalled < limit && stalled + pause >= limit {
            self.timeouts.inc();
        }
        pacing.is_overdue = stalled >= limit;
        let outlook = "changes wait until Octavia ends that";
        let (reason, over) =
            if pacing.is_overdue { ("KuryrLoadBalancerStuck", limit) } else { (WAITING, LONG_WAIT) };
        (
            pause,
            (waited >= over).then(|| {
                (reason, format!("the load balancer {id} has been {state} for over {over:?}; {outlook}"))
            }),
        )
    }
}
