//! The node as the bindings see it: its namespaces, its switch, its attachments, and a lock for each port.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use kuryr_config::Config;
use kuryr_runtime::{
    Service,
    locks::{Guard, Locks},
};
use tokio::{sync::OnceCell, time::timeout};

use crate::{
    attachments::{Attachment, Attachments},
    binding,
    links::{self, Link},
    netns::Netns,
    switch::Switch,
    wiring::Tag,
};

/// How long a removal waits for the switch. Its row is cleared later if need be.
const UNPLUG_DEADLINE: Duration = Duration::from_secs(2);
const PARKING: &str = "parking";

pub struct Plumbing {
    pub config: Arc<Config>,
    pub switch: Switch,
    pub host: Netns,
    pub attachments: Attachments,
    parking: OnceCell<Netns>,
    /// The agent's runtime directory. What is mounted there outlives the agent.
    pub dir: PathBuf,
    locks: Locks<Tag>,
}

/// The right to change one port.
pub struct Locked<'a> {
    pub plumbing: &'a Plumbing,
    pub tag: Tag,
    _guard: Guard,
}

impl Plumbing {
    pub fn new(service: &mut Service, config: Arc<Config>, node: &str, dir: &Path) -> Result<Self> {
        Ok(Self {
            switch: Switch::start(service, &config.os_vif_ovs, node),
            host: Netns::own()?,
            attachments: Attachments::open(config.default.state_dir.join("attachments"))?,
            parking: OnceCell::new(),
            dir: dir.to_owned(),
            locks: Locks::default(),
            config,
        })
    }

    /// Where the pods' ends of idle ports wait. It is mounted, so they stay plugged while the agent restarts.
    pub async fn parking(&self) -> Result<&Netns> {
        let path = self.dir.join(PARKING);
        let open = async || match Netns::open(&path) {
            Ok(parking) => Ok(parking),
            Err(_) => Netns::create(&path).await,
        };
        self.parking.get_or_try_init(open).await
    }

    /// The ports of which this agent has left a trace in the parking namespace or on the switch.
    pub async fn traces(&self) -> Result<Vec<Tag>> {
        let parked = match Netns::open(&self.dir.join(PARKING)) {
            Ok(parking) => parking.run(async |handle| links::all(handle).await).await?,
            Err(_) => Vec::new(),
        };
        let state = self.switch.state.borrow();
        let plugged = state
            .interfaces()
            .filter(|interface| interface.ours)
            .map(|interface| Tag::of(&interface.port_id));
        Ok(parked.iter().filter_map(|link| Tag::of_parked_link(&link.name)).chain(plugged).collect())
    }

    pub async fn lock(&self, tag: Tag) -> Locked<'_> {
        Locked { plumbing: self, _guard: self.locks.lock(&tag).await, tag }
    }

    pub fn try_lock(&self, tag: Tag) -> Option<Locked<'_>> {
        Some(Locked { plumbing: self, _guard: self.locks.try_lock(&tag)?, tag })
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

    /// Where the port's sandbox is mounted, if its binding must get back in.
    pub fn pin(&self) -> PathBuf {
        self.plumbing.dir.join(format!("sandbox-{}", self.tag))
    }

    /// Whether the switch has an interface that this agent made for the port.
    pub fn is_plugged(&self) -> bool {
        self.has_interface(true)
    }

    pub fn is_plugged_by_another(&self) -> bool {
        self.has_interface(false)
    }

    fn has_interface(&self, ours: bool) -> bool {
        let state = self.plumbing.switch.state.borrow();
        state.interfaces().any(|interface| interface.ours == ours && Tag::of(&interface.port_id) == self.tag)
    }

    /// Gives a plugged port to a sandbox, and returns the host's end. What a failure leaves is for `detach`.
    pub async fn attach(
        &self,
        mut attachment: Attachment,
        sandbox: &Netns,
    ) -> Result<(Attachment, Option<Link>)> {
        let (binding, attachments) = (binding::of(&attachment.wiring), &self.plumbing.attachments);
        attachment.device = binding.choose_device(self, &attachment).await?;
        // Neutron or kubelet has passed on what it has, so its pod has ended, although no DEL has come.
        while let Some(rival) = attachments.all().into_iter().find(|other| other.contends_with(&attachment)) {
            let port = self.plumbing.try_lock(rival.wiring.tag());
            port.with_context(|| format!("the pod {} is still being unplugged", rival.pod))?.detach().await?;
            attachment.device = binding.choose_device(self, &attachment).await?;
        }
        // Recorded first, so that a crash halfway leaves something for DEL to find.
        attachments.save(attachment.clone())?;
        let host_end = binding.add(self, &attachment, sandbox).await?;
        Ok((attachment, host_end))
    }

    /// Takes the port out of whichever sandbox has it.
    pub async fn detach(&self) -> Result<()> {
        let Some(attachment) = self.plumbing.attachments.of_port(&self.tag) else { return Ok(()) };
        binding::of(&attachment.wiring).del(self, &attachment).await?;
        self.plumbing.attachments.remove(&self.tag)
    }

    /// Takes the port off the switch, and cuts its links even if the switch is down. Only links on the host
    /// are named, so whatever else a sandbox holds is safe.
    pub async fn cut_off(&self) -> Result<()> {
        if !matches!(timeout(UNPLUG_DEADLINE, self.plumbing.switch.unplug(&self.tag)).await, Ok(Ok(()))) {
            tracing::debug!("port {}: its interface stays until the switch is back", self.tag);
        }
        let tag = self.tag.clone();
        self.plumbing.host.run(async move |handle| binding::destroy_veth(handle, &tag).await).await
    }
}
