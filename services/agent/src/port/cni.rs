//! ADD, DEL and CHECK.

use std::{collections::HashMap, sync::Arc};

use anyhow::Context;
use futures::future::join_all;
use kuryr_proto::{AddRequest, AttachmentId};
use kuryr_records::{binding::Kind, ledger::Port};
use kuryr_runtime::{
    Stop,
    k8s::events::{Events, Subject},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tracing::{Instrument, info_span};

use super::multus;
use crate::{
    binding::{self, Attached},
    index::{
        Caller, Index,
        wiring::{Tag, Wiring},
    },
    proxy::Proxy,
    system::{
        Locked, System,
        attachments::Attachment,
        neighbours,
        netns::Netns,
        runtime::{self, Plugin},
    },
};

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    /// The pod or the attachment does not exist.
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    TryLater(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

/// The newest ADD of each pod. kubelet has given up on any sandbox before it.
#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<String, std::sync::Weak<Stop>>>);

impl Arrivals {
    fn register(&self, caller: &Caller, call: &Arc<Stop>) {
        let mut calls = self.0.lock();
        calls.retain(|_, call| call.strong_count() > 0);
        let pod = format!("{}/{}/{}", caller.namespace, caller.name, caller.uid);
        if let Some(older) = calls.insert(pod, Arc::downgrade(call)).and_then(|older| older.upgrade()) {
            older.cancel();
        }
    }
}

fn gave_way() -> Error {
    Error::TryLater("a newer ADD for this pod has come, or the agent is stopping".into())
}

fn ended(caller: &Caller) -> Error {
    Error::Gone(format!("the pod {}/{} has been deleted or has finished", caller.namespace, caller.name))
}

pub struct Cni {
    pub index: watch::Receiver<Index>,
    pub system: Arc<System>,
    pub proxy: Arc<Proxy>,
    pub events: Events,
    pub arrivals: Arrivals,
}

impl Cni {
    /// `abandoned` ends the waits, but never a change that has begun.
    pub async fn add(&self, id: AttachmentId, request: AddRequest, abandoned: Stop) -> Result<Vec<Attached>> {
        let caller =
            Caller { namespace: request.pod_namespace, name: request.pod_name, uid: request.pod_uid };
        if caller.namespace.is_empty() || caller.name.is_empty() {
            return Err(Error::Invalid("CNI_ARGS must have K8S_POD_NAMESPACE and K8S_POD_NAME".into()));
        }
        let sandbox = self.sandbox(&request.netns).await?;
        let abandoned = Arc::new(abandoned);
        self.arrivals.register(&caller, &abandoned);
        let assigned =
            self.await_ports(&caller, &id, &request.network).instrument(info_span!("wait for port"));
        let attachments = abandoned.run_until_cancelled(assigned).await.ok_or_else(gave_way)??;
        let table = self.proxy.await_table().instrument(info_span!("wait for Services"));
        if !abandoned.run_until_cancelled(table).await.ok_or_else(gave_way)? {
            let message = "the node has no table of Services yet; see the agent's /ready".into();
            return Err(self.timed_out(&self.index.borrow(), &caller, "KuryrServicesNotTranslated", message));
        }

        let added = self.add_ports(&attachments, &caller, &sandbox, &abandoned).await;
        if let Err(Error::Failed(error)) = &added {
            self.warn(&self.index.borrow(), &caller, "KuryrBindingFailed", format!("{error:#}"));
        }
        added
    }

    /// All of them, or none.
    async fn add_ports(
        &self,
        attachments: &[Attachment],
        caller: &Caller,
        sandbox: &Netns,
        abandoned: &Stop,
    ) -> Result<Vec<Attached>> {
        // Every ADD takes a pod's locks in the same order.
        let mut ports = Vec::new();
        for attachment in attachments {
            let locked = abandoned.run_until_cancelled(self.system.lock(attachment.wiring.tag()));
            ports.push(locked.await.ok_or_else(gave_way)?);
        }
        let prepare = |(port, attachment)| self.prepare(port, attachment, caller, sandbox, abandoned);
        let prepared = join_all(ports.iter().zip(attachments).map(prepare)).await;
        let prepared = prepared.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut links = Vec::new();
        for ((port, attachment), earlier) in ports.iter().zip(attachments).zip(prepared) {
            let attach = async {
                let link = match earlier {
                    Some(earlier) => earlier,
                    None => {
                        let moved = port.attach(attachment.clone(), sandbox);
                        let link = moved.instrument(info_span!("move link")).await?;
                        let routed = self.await_gateways(caller, attachment, sandbox);
                        let routed = routed.instrument(info_span!("wait for gateway"));
                        abandoned.run_until_cancelled(routed).await.ok_or_else(gave_way)??;
                        link
                    }
                };
                if attachment.extra.is_none() {
                    let translated = self.proxy.add_link(sandbox, &attachment.wiring);
                    translated.instrument(info_span!("attach program")).await?;
                }
                Ok::<_, Error>(link)
            };
            match attach.await {
                Ok(link) => links.push(link),
                Err(error) => {
                    for port in ports.iter().take(links.len() + 1) {
                        port.detach().await.with_context(|| format!("{error:#}; and then"))?;
                    }
                    return Err(error);
                }
            }
        }
        Ok(links)
    }

    /// Leaves the port plugged and passing traffic, unless this very ADD has put it into the sandbox before.
    async fn prepare(
        &self,
        port: &Locked<'_>,
        attachment: &Attachment,
        caller: &Caller,
        sandbox: &Netns,
        abandoned: &Stop,
    ) -> Result<Option<Attached>> {
        let wiring = &attachment.wiring;
        // The port may have passed on while we waited for its lock, and be another pod's by now.
        if !self.still_holds(&self.index.borrow(), caller, wiring) {
            return Err(ended(caller));
        }
        match self.system.attachments.of_port(&wiring.tag()) {
            Some(old) if old.container_id == attachment.container_id && old.ifname != attachment.ifname => {
                let message = format!("the sandbox has the pod's one port already, as {}", old.ifname);
                return Err(Error::Invalid(message));
            }
            Some(old) => {
                let repeated = old.id() == attachment.id()
                    && old.pod_uid == attachment.pod_uid
                    && self.verify(port, &old, sandbox).await.is_ok();
                if repeated {
                    return Ok(Some((old, port.host_link().await?)));
                }
                port.detach().await?;
            }
            None => {}
        }
        binding::of(wiring).plug(port, wiring).instrument(info_span!("plug")).await?;
        let programmed = self.await_traffic(caller, wiring).instrument(info_span!("wait for switch"));
        abandoned.run_until_cancelled(programmed).await.ok_or_else(gave_way)?.map(|()| None)
    }

    /// An attachment that we do not have is done with: it never was, or a newer sandbox has the port.
    pub async fn del(&self, id: &AttachmentId) -> Result<()> {
        for attachment in self.system.attachments.find(id) {
            let tag = attachment.wiring.tag();
            let port = self.system.lock(tag.clone()).await;
            if self.system.attachments.of_port(&tag).is_some_and(|present| present.id() == *id) {
                port.detach().await?;
                tracing::info!("pod {}: unplugged {}", attachment.pod, attachment.link_name());
            }
        }
        Ok(())
    }

    pub async fn check(&self, id: &AttachmentId, netns: &str) -> Result<()> {
        let attachments = self.system.attachments.find(id);
        if attachments.is_empty() && !self.has_original_s_link(netns, &id.ifname).await {
            let message = format!("the sandbox {:?} has no port as {:?}", id.container_id, id.ifname);
            return Err(Error::Gone(message));
        }
        let sandbox = self.sandbox(netns).await?;
        for attachment in &attachments {
            self.verify(&self.system.lock(attachment.wiring.tag()).await, attachment, &sandbox).await?;
        }
        Ok(())
    }

    /// Whether the link is that of a held port which the original has plugged. A runtime would replace a sandbox
    /// that fails its CHECK.
    async fn has_original_s_link(&self, netns: &str, name: &str) -> bool {
        let Ok(sandbox) = self.sandbox(netns).await else { return false };
        let Ok(Some(link)) = sandbox.link(name.to_owned()).await else { return false };
        self.index.borrow().ledger().into_iter().flat_map(|ledger| &ledger.ports).any(|port| {
            let is_unknown = || self.system.attachments.of_port(&Tag::of(&port.id)).is_none();
            port.mac == link.mac && port.holder.is_some() && is_unknown()
        })
    }

    async fn verify(&self, port: &Locked<'_>, attached: &Attachment, sandbox: &Netns) -> anyhow::Result<()> {
        let wiring = &attached.wiring;
        if let Some(cause) = self.system.switch.state.borrow().hindrance(wiring, true) {
            anyhow::bail!("the switch does not serve {}: {cause}", wiring.link_on_switch());
        }
        binding::of(wiring).check(port, attached, sandbox).await
    }

    async fn sandbox(&self, path: &str) -> Result<Netns> {
        let settings = &self.system.config.cni_daemon;
        let host_proc = settings.netns_proc_dir.as_ref().filter(|_| settings.docker_mode);
        let mapped = host_proc.zip(path.strip_prefix("/proc/")).map(|(dir, rest)| dir.join(rest));
        let sandbox = Netns::open(&mapped.unwrap_or_else(|| path.into())).context("CNI_NETNS");
        let sandbox = sandbox.map_err(|error| Error::Invalid(format!("{error:#}")))?;
        if sandbox == self.system.host || sandbox == *self.system.parking().await? {
            let message = format!("CNI_NETNS {path:?} is the host's or the agent's own network namespace");
            return Err(Error::Invalid(message));
        }
        Ok(sandbox)
    }

    fn still_holds(&self, index: &Index, caller: &Caller, wiring: &Wiring) -> bool {
        !index.has_ended(caller) && index.ports_of(caller).iter().any(|port| port.id == wiring.port_id)
    }

    async fn await_ports(
        &self,
        caller: &Caller,
        id: &AttachmentId,
        network: &str,
    ) -> Result<Vec<Attachment>> {
        let (limit, mut indexes) = (self.system.config.cni_daemon.vif_annotation_timeout, self.index.clone());
        let are_ready = |ports: &[&Port]| {
            !ports.is_empty() && ports.iter().all(|port| !port.recovered && !port.unadmitted)
        };
        let is_decided = |index: &Index| index.has_ended(caller) || are_ready(&index.ports_of(caller));
        let _ = timeout(limit, indexes.wait_for(is_decided)).await;
        let index = indexes.borrow();
        if index.has_ended(caller) {
            return Err(ended(caller));
        }
        let ports = index.ports_of(caller);
        let Some(ledger) = index.ledger().filter(|_| are_ready(&ports)) else {
            let advice = match ports.iter().any(|port| port.unadmitted) {
                true => "the rules of its peers do not name it yet; see the pod's Events",
                false => "see the pod's Events, and that ipam-port is running",
            };
            let message =
                format!("no port after {limit:?}: {}", index.problem().as_deref().unwrap_or(advice));
            return Err(self.timed_out(&index, caller, "CNITimeoutKuryrPortRegistry", message));
        };
        let (ports, is_delegated) = self.share_of_call(ports, id, network)?;
        let attachment = |port: &Port| {
            let wiring = Wiring::new(ledger, port, &self.system.defaults);
            Attachment {
                extra: Some(if is_delegated { &id.ifname } else { port.interface() }.to_owned())
                    .filter(|name| !name.is_empty()),
                network: network.to_owned(),
                pod_uid: port.holder.as_ref().map(|holder| holder.uid.clone()).unwrap_or_default(),
                pod: format!("{}/{}", caller.namespace, caller.name),
                ..Attachment::new(id.container_id.clone(), id.ifname.clone(), wiring, index.ledger_version)
            }
        };
        Ok(ports.into_iter().map(attachment).collect())
    }

    /// Those of the pod's ports that this call is for, and whether it is one of Multus's for an extra interface.
    fn share_of_call<'a>(
        &self,
        mut ports: Vec<&'a Port>,
        id: &AttachmentId,
        network: &str,
    ) -> Result<(Vec<&'a Port>, bool)> {
        let config = &self.system.config;
        if ports.len() == 1 || runtime::plugin(&config.cni_daemon.cni_conf_dir) != Plugin::Multus {
            return Ok((ports, false));
        }
        let is_taken = |port: &Port| {
            let present = self.system.attachments.of_port(&Tag::of(&port.id));
            present.is_some_and(|it| it.container_id == id.container_id && it.ifname != id.ifname)
        };
        let mut extra = ports.split_off(1);
        if !is_taken(ports[0]) {
            return Ok((ports, false));
        }
        extra.retain(|port| !is_taken(port));
        let port = multus::port_for(&extra, network, &id.ifname, &config.kubernetes.additional_ifname_prefix);
        let lack = || {
            format!(
                "the pod has no port for {network:?}; the definition needs kuryr-config, and no other name in its config"
            )
        };
        Ok((vec![port.ok_or_else(|| Error::Invalid(lack()))?], true))
    }

    async fn await_traffic(&self, caller: &Caller, wiring: &Wiring) -> Result<()> {
        let (mut indexes, mut switch) = (self.index.clone(), self.system.switch.state.clone());
        let mut cause = String::new();
        let wait = async {
            loop {
                let active = {
                    let index = indexes.borrow_and_update();
                    if !self.still_holds(&index, caller, wiring) {
                        return Err(ended(caller));
                    }
                    index.port(&wiring.tag()).is_some_and(|port| port.active)
                };
                let Some(hindrance) = switch.borrow_and_update().hindrance(wiring, active) else {
                    return Ok(());
                };
                cause = hindrance;
                let changed = tokio::select! {
                    changed = indexes.changed() => changed,
                    changed = switch.changed() => changed,
                };
                changed.map_err(|_| Error::TryLater("the agent is stopping".into()))?;
            }
        };
        let limit = self.system.config.cni_daemon.vif_annotation_timeout;
        timeout(limit, wait).await.unwrap_or_else(|_| {
            let message = format!("the port {} passes no traffic after {limit:?}: {cause}", wiring.port_id);
            Err(self.timed_out(&self.index.borrow(), caller, "CNITimedOutWaitingForActiveVIFs", message))
        })
    }

    /// Neutron can report a router's interface as done while OVN has it cut off, and nothing in its API shows that.
    async fn await_gateways(&self, caller: &Caller, attachment: &Attachment, sandbox: &Netns) -> Result<()> {
        let wiring = &attachment.wiring;
        if !matches!(wiring.kind, Kind::Veth | Kind::Vlan) {
            return Ok(());
        }
        let limit = self.system.config.cni_daemon.vif_annotation_timeout;
        let (gateways, deadline) = (self.index.borrow().own_gateways(&wiring.tag()), Instant::now() + limit);
        for gateway in gateways {
            let ask = || {
                let ifname = attachment.link_name().to_owned();
                sandbox.run(async move |handle| neighbours::answers(handle, &ifname, gateway).await)
            };
            while !ask().await? {
                let index = self.index.borrow();
                if !self.still_holds(&index, caller, wiring) {
                    return Err(ended(caller));
                }
                if Instant::now() >= deadline {
                    let message =
                        format!("the gateway {gateway} has not answered in {limit:?}; see its router");
                    return Err(self.timed_out(&index, caller, "KuryrGatewaySilent", message));
                }
            }
        }
        Ok(())
    }

    fn timed_out(&self, index: &Index, caller: &Caller, reason: &'static str, message: String) -> Error {
        self.warn(index, caller, reason, message.clone());
        Error::TryLater(message)
    }

    fn warn(&self, index: &Index, caller: &Caller, reason: &'static str, message: String) {
        if let Some(pod) = index.pod(caller) {
            self.events.warning(Subject::pod(pod), reason, message);
        }
    }
}
