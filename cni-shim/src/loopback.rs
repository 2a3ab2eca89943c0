//! The plugin `loopback`, which containerd calls for every sandbox and some distributions leave to the pod network.

use std::{fs::File, io, os::fd::AsRawFd};

use nix::{
    libc,
    sched::{CloneFlags, setns},
    sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket},
};
use serde_json::{Value, json};

use crate::{
    call::{Environment, Verb},
    error::{Code, Error},
    version::Version,
};

pub const TYPE: &str = "loopback";
/// In every namespace.
const INDEX: u32 = 1;

/// `lo` goes with its namespace, so only ADD has work to do.
pub fn run(verb: Verb, environment: &Environment, version: Version) -> Result<Option<Value>, Error> {
    if verb != Verb::Add {
        return Ok(None);
    }
    let netns = environment.required("CNI_NETNS")?;
    bring_up(netns)
        .map_err(|error| Error::new(Code::Io, format!("cannot bring lo up in {netns}: {error}")))?;
    Ok(Some(json!({"cniVersion": version.name(), "interfaces": [{"name": "lo", "sandbox": netns}]})))
}

fn bring_up(netns: &str) -> io::Result<()> {
    setns(File::open(netns)?, CloneFlags::CLONE_NEWNET)?;
    let link =
        socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let header =
        [&32_u32.to_ne_bytes()[..], &libc::RTM_SETLINK.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    // An ifinfomsg: no family or type, the index, the flags, and which of them to change.
    let change = [0, INDEX, libc::IFF_UP as u32, libc::IFF_UP as u32].map(u32::to_ne_bytes).concat();
    send(link.as_raw_fd(), &[header, change].concat(), MsgFlags::empty())?;
    // A header, and then the negated error number.
    let mut answer = [0; 20];
    recv(link.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
