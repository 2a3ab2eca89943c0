//! The program's two tc filters on a link. Each function works in the namespace of the handle that it is given.
//!
//! They sit on a `clsact` qdisc on every kernel: unlike tcx, it has a class that tells the program its link, needs
//! no pin, and is attached without waiting for a grace period.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use kuryr_bpf::{EGRESS, INGRESS};
use nix::errno::Errno;
use rtnetlink::{
    Handle,
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage,
        tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption as Bpf, TcHandle, TcMessage, TcOption},
    },
};

use crate::system::links::errno;

/// Early, but not the 1 that others take without asking.
const PRIORITY: u32 = 75;
const ALL_PROTOCOLS: u16 = 3;

pub struct Programs {
    pub egress: OwnedFd,
    pub ingress: OwnedFd,
    pub egress_id: u32,
}

async fn send(handle: &Handle, message: RouteNetlinkMessage, flags: u16) -> Result<(), rtnetlink::Error> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut replies = handle.clone().request(request)?;
    while let Some(reply) = replies.next().await {
        if let NetlinkPayload::Error(error) = reply.payload
            && error.code.is_some()
        {
            return Err(rtnetlink::Error::NetlinkError(error));
        }
    }
    Ok(())
}

fn filter(index: u32, hook: u16) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    message.header.parent = TcHandle { major: u16::MAX, minor: hook };
    message.header.handle = 1.into();
    message.header.info = PRIORITY << 16 | u32::from(ALL_PROTOCOLS.to_be());
    message.attributes.push(TcAttribute::Kind("bpf".into()));
    message
}

/// Gives the link its qdisc, and says what of ours it has already.
pub async fn prepare(handle: &Handle, index: u32) -> Result<Option<Attached>> {
    let mut qdisc = TcMessage::with_index(index.cast_signed());
    (qdisc.header.parent, qdisc.header.handle) = (TcHandle::CLSACT, TcHandle { major: u16::MAX, minor: 0 });
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    let qdisc = RouteNetlinkMessage::NewQueueDiscipline(qdisc);
    match send(handle, qdisc.clone(), NLM_F_CREATE | NLM_F_EXCL).await {
        Err(error) if errno(&error) == Some(Errno::EEXIST) => {
            // This changes nothing, but fails for an `ingress` qdisc, which would take both filters as inbound.
            let same = send(handle, qdisc, 0).await;
            same.context("the link has an ingress qdisc, which leaves no room for clsact")?;
            find(handle, index).await
        }
        added => added.map(|()| None).context("cannot add a clsact qdisc"),
    }
}

/// Our outbound filter, which is attached last and so stands for both.
#[derive(Clone, Copy, Default)]
pub struct Attached {
    pub class: u32,
    pub program: u32,
}

pub async fn find(handle: &Handle, index: u32) -> Result<Option<Attached>> {
    let filters: Vec<_> =
        handle.traffic_filter(index.cast_signed()).get().egress().execute().try_collect().await?;
    let mut options =
        filters.iter().flat_map(|filter| &filter.attributes).filter_map(|attribute| match attribute {
            TcAttribute::Options(options) => Some(options),
            _ => None,
        });
    let ours = options.find(|options| options.contains(&TcOption::Bpf(Bpf::ProgName(EGRESS.into()))));
    let read = |found, option: &TcOption| match option {
        TcOption::Bpf(Bpf::ClassId(class)) => Attached { class: class.minor.into(), ..found },
        TcOption::Bpf(Bpf::ProgId(program)) => Attached { program: *program, ..found },
        _ => found,
    };
    Ok(ours.map(|options| options.iter().fold(Attached::default(), read)))
}

/// Replaces an earlier program in one step, so that no packet passes untranslated.
pub async fn attach(handle: &Handle, index: u32, programs: &Programs, class: u32) -> Result<()> {
    // Replies must be restored from the first translated packet on.
    let inbound = (TcHandle::MIN_INGRESS, INGRESS, &programs.ingress);
    for (hook, name, program) in [inbound, (TcHandle::MIN_EGRESS, EGRESS, &programs.egress)] {
        let options = [
            Bpf::ProgFd(program.as_raw_fd().cast_unsigned()),
            Bpf::ProgName(name.into()),
            Bpf::Flags(TcBpfFlags::DirectAction),
            Bpf::ClassId(class.into()),
        ];
        let mut message = filter(index, hook);
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let sent = send(handle, RouteNetlinkMessage::NewTrafficFilter(message), NLM_F_CREATE).await;
        sent.with_context(|| format!("cannot attach {name}"))?;
    }
    Ok(())
}

/// The qdisc stays, since others may have filters on it.
pub async fn detach(handle: &Handle, index: u32) -> Result<()> {
    if find(handle, index).await?.is_none() {
        return Ok(());
    }
    for hook in [TcHandle::MIN_INGRESS, TcHandle::MIN_EGRESS] {
        match send(handle, RouteNetlinkMessage::DelTrafficFilter(filter(index, hook)), 0).await {
            Err(error) if matches!(errno(&error), Some(Errno::ENOENT | Errno::EINVAL)) => {}
            deleted => deleted.context("cannot detach the program")?,
        }
    }
    Ok(())
}
