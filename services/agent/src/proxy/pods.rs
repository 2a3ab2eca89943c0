//! Puts the program on pods' links: as each is made, and on those that ran before this agent did.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use rtnetlink::Handle;

use super::{
    ebpf::{self, filters, links::Links},
    routes,
};
use crate::system::{
    System, links,
    netns::{Netns, SANDBOXES},
};

/// Does nothing if the sandbox has no link with that MAC, as with a device that the pod drives itself.
pub async fn attach(all: &Links, sandbox: &Netns, mac: &str) -> Result<()> {
    let (all, mac) = (all.clone(), mac.to_owned());
    let attach = async move |handle: &Handle| {
        // A sidecar or a VM's bridge may have a copy of the MAC, but is younger.
        let alike = links::all(handle).await?.into_iter().filter(|link| link.mac == mac);
        let Some(link) = alike.min_by_key(|link| (link.parent.is_none(), link.index)) else { return Ok(()) };
        all.attach(handle, &link, 0, &routes::of_link(&routes::all(handle).await?, link.index)).await
    };
    sandbox.run(attach).await
}

/// Every network namespace but the host's that a runtime or the agent has mounted, or that a process is in.
fn sandboxes(System { config, dir, host, .. }: &System) -> Vec<(PathBuf, Netns)> {
    let list = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let proc = config.cni_daemon.netns_proc_dir.clone().unwrap_or_else(|| "/proc".into());
    let processes = list(&proc).map(|process| process.join("ns/net"));
    let mut seen = HashSet::from([host.identity()]);
    let paths = list(Path::new(SANDBOXES)).chain(list(dir)).chain(processes);
    let opened = paths.filter_map(|path| Netns::open(&path).ok().map(|netns| (path, netns)));
    opened.filter(|(_, netns)| seen.insert(netns.identity())).collect()
}

/// The links that were there when the agent started, by MAC. No record says where a pod's namespace is, and the
/// original's pods have no record on the node at all.
#[derive(Default)]
pub struct OlderLinks {
    sandboxes: HashMap<String, PathBuf>,
    attached: HashSet<String>,
}

impl OlderLinks {
    pub async fn find(system: &System) -> Self {
        let mut found = Self::default();
        for (path, netns) in sandboxes(system) {
            // It may be going as we look.
            let links = netns.links().await.unwrap_or_default();
            for link in links.into_iter().filter(|link| link.name != "lo" && link.up) {
                found.sandboxes.entry(link.mac).or_insert_with(|| path.clone());
            }
        }
        found
    }

    pub fn has(&self, mac: &str) -> bool {
        self.sandboxes.contains_key(mac)
    }

    /// `held` has the MACs of the node's pods' main ports.
    pub async fn attach(&mut self, all: &Links, held: &BTreeSet<String>) -> Result<()> {
        self.sandboxes.retain(|_, path| path.exists());
        let mut outcome = Ok(());
        for (mac, path) in self.sandboxes.iter().filter(|(mac, _)| held.contains(*mac)) {
            if let (false, Ok(sandbox)) = (self.attached.contains(mac), Netns::open(path)) {
                match attach(all, &sandbox, mac).await {
                    Ok(()) => drop(self.attached.insert(mac.clone())),
                    Err(error) => outcome = Err(error.context(format!("the pod with the MAC {mac}"))),
                }
            }
        }
        outcome
    }
}

/// Only from links that this node's maps know: nodes that are containers can see each other's namespaces.
pub async fn detach_all(system: &System) -> Result<()> {
    let ours = Arc::new(ebpf::pinned_macs(&system.dir)?);
    for (_, sandbox) in sandboxes(system) {
        let ours = ours.clone();
        let detach = async move |handle: &Handle| {
            for link in links::all(handle).await?.iter().filter(|link| ours.contains(&link.mac)) {
                filters::detach(handle, link.index).await?;
            }
            Ok(())
        };
        sandbox.run(detach).await?;
    }
    Ok(())
}
