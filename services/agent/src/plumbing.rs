//! What can be done to a port on this node. Every step can run twice, and needs the port's lock.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, OwnedMutexGuard},
    time::{Instant, sleep, timeout},
};

use crate::{
    links::{self, Link},
    netns::Netns,
    switch::Switch,
    wiring::{Tag, Wiring},
};

/// How long OVN gets to forget the connections of a port's last holder.
const FORGET_DEADLINE: Duration = Duration::from_secs(30);
/// How long a removal waits for the switch. Its row is cleared later if need be.
const UNPLUG_DEADLINE: Duration = Duration::from_secs(2);

pub struct Plumbing {
    pub switch: Switch,
    pub host: Netns,
    parking: OnceCell<Netns>,
    parking_path: PathBuf,
    locks: Mutex<HashMap<Tag, Weak<tokio::sync::Mutex<()>>>>,
}

/// The right to change one port.
pub struct Locked<'a> {
    plumbing: &'a Plumbing,
    tag: Tag,
    _guard: OwnedMutexGuard<()>,
}

impl Plumbing {
    pub fn new(switch: Switch, parking_path: PathBuf) -> Result<Self> {
        Ok(Self {
            switch,
            host: Netns::own()?,
            parking: OnceCell::new(),
            parking_path,
            locks: Mutex::default(),
        })
    }

    /// Where the pods' ends of idle ports wait. It is mounted, so they stay plugged while the agent restarts.
    pub async fn parking(&self) -> Result<&Netns> {
        let open = async || match Netns::open(&self.parking_path) {
            Ok(parking) => Ok(parking),
            Err(_) => Netns::create(&self.parking_path).await,
        };
        self.parking.get_or_try_init(open).await
    }

    /// The ports of which this agent has left a trace in the parking namespace or on the switch.
    pub async fn traces(&self) -> Result<Vec<Tag>> {
        let parked = self.parking().await?.run(async |handle| links::all(handle).await).await?;
        let state = self.switch.state.borrow();
        let plugged = state
            .interfaces()
            .filter(|interface| interface.ours)
            .map(|interface| Tag::of(&interface.port_id));
        Ok(parked.iter().filter_map(|link| Tag::of_parked_link(&link.name)).chain(plugged).collect())
    }

    fn mutex(&self, tag: &Tag) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(tag).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(tag.clone(), Arc::downgrade(&lock));
        lock
    }

    pub async fn lock(&self, tag: Tag) -> Locked<'_> {
        Locked { plumbing: self, _guard: self.mutex(&tag).lock_owned().await, tag }
    }

    pub fn try_lock(&self, tag: Tag) -> Option<Locked<'_>> {
        Some(Locked { plumbing: self, _guard: self.mutex(&tag).try_lock_owned().ok()?, tag })
    }
}

impl Locked<'_> {
    async fn link(&self, netns: &Netns, name: String) -> Result<Option<Link>> {
        netns.run(async move |handle| links::find(handle, &name).await).await
    }

    pub async fn host_link(&self) -> Result<Option<Link>> {
        self.link(&self.plumbing.host, self.tag.tap()).await
    }

    pub async fn parked_link(&self) -> Result<Option<Link>> {
        self.link(self.plumbing.parking().await?, self.tag.parked()).await
    }

    /// Whether the switch has an interface that this agent made for the port.
    pub fn is_plugged(&self) -> bool {
        let state = self.plumbing.switch.state.borrow();
        state.interfaces().any(|interface| interface.ours && Tag::of(&interface.port_id) == self.tag)
    }

    /// Leaves the port on the switch with a link that no pod has ever had.
    pub async fn park(&self, wiring: &Wiring) -> Result<()> {
        let Plumbing { switch, host, .. } = self.plumbing;
        // The interface is made last, so it vouches for all the links.
        let plugged = {
            let state = switch.state.borrow();
            state.connected()?;
            state.interface(wiring).is_some_and(|interface| interface.ours)
        };
        if plugged
            && self.parked_link().await?.is_some_and(|link| link.mac == wiring.mac && link.mtu == wiring.mtu)
        {
            return Ok(());
        }
        switch.unplug(&self.tag).await?;
        let (parking, wanted) = (self.plumbing.parking().await?.clone(), wiring.clone());
        host.run(async move |handle| {
            links::destroy(handle, &wanted.tag()).await?;
            links::create(handle, &wanted, &parking).await
        })
        .await?;
        // Plugged again before OVN has seen it go, the port would keep its last holder's connections.
        let deadline = Instant::now() + FORGET_DEADLINE;
        while wiring.ovn && switch.tracks(wiring).await? {
            ensure!(
                Instant::now() < deadline,
                "OVN still tracks the port's old connections; is ovn-controller running?"
            );
            sleep(Duration::from_millis(20)).await;
        }
        switch.plug(wiring).await
    }

    /// Moves a parked port into a sandbox. Returns the host's end.
    pub async fn attach(&self, wiring: &Wiring, sandbox: &Netns, ifname: &str) -> Result<Link> {
        let (tag, target, name) = (self.tag.clone(), sandbox.clone(), ifname.to_owned());
        self.plumbing
            .parking()
            .await?
            .run(async move |handle| links::hand_over(handle, &tag, &target, &name).await)
            .await?;
        let (wanted, name) = (wiring.clone(), ifname.to_owned());
        sandbox.run(async move |handle| links::configure(handle, &name, &wanted).await).await?;
        let tap = self.tag.tap();
        self.plumbing.host.run(async move |handle| links::await_carrier(handle, &tap).await).await
    }

    /// Cuts the port off, even if the switch is down. Only links on the host are named, so whatever else
    /// a sandbox holds is safe.
    pub async fn remove(&self) -> Result<()> {
        if !matches!(timeout(UNPLUG_DEADLINE, self.plumbing.switch.unplug(&self.tag)).await, Ok(Ok(()))) {
            tracing::debug!("port {}: its interface stays until the switch is back", self.tag);
        }
        let tag = self.tag.clone();
        self.plumbing.host.run(async move |handle| links::destroy(handle, &tag).await).await
    }
}
