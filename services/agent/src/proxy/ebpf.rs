//! The program and its maps in the kernel. Pinned under the runtime directory, the maps outlive the agent, and
//! the filters on the links keep the program.

pub mod filters;
pub mod links;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader, Pod,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray},
    programs::SchedClassifier,
};
use kuryr_bpf::{self as bpf, Address, Endpoint, FlowKey, Frontend, Member, PoolId};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};

use self::{filters::Programs, links::Links};
use super::table::{Maps, Write};
use crate::system::netns::Netns;

/// In the agent's runtime directory. Each node has a file system of its own there, so it needs none on /sys.
const MOUNT: &str = "bpf";
const MOST_ATTEMPTS: usize = 1 << 13;
const REFILL_MILLISECONDS: u32 = 50;

pub struct Datapath {
    pub links: Links,
    pub counters: Counters,
    pub maps: ServiceMaps,
    pub attempts: Attempts,
}

pub struct Attempts {
    attempts: HashMap<MapData, FlowKey, u32>,
    flows: HashMap<MapData, FlowKey, bpf::Flow>,
}

pub struct ServiceMaps {
    frontends: HashMap<MapData, Frontend, PoolId>,
    pools: HashMap<MapData, PoolId, bpf::Pool>,
    backends: HashMap<MapData, PoolId, Endpoint>,
    members: HashMap<MapData, Member, u8>,
    nodes: HashMap<MapData, Address, bpf::Node>,
}

pub struct Counters {
    usage: Arc<Array<MapData, i64>>,
    refusals: PerCpuArray<MapData, u64>,
}

impl Datapath {
    /// Fails unless the kernel takes both the program and its filters.
    pub async fn load(dir: &Path, records_attempts: bool) -> Result<Self> {
        let root = dir.join(MOUNT);
        let datapath =
            tokio::task::spawn_blocking(move || Self::open(&root, records_attempts.into())).await??;
        let programs = datapath.links.programs.clone();
        let trial = async move |handle: &rtnetlink::Handle| {
            let loopback = crate::system::links::get(handle, "lo").await?.index;
            filters::prepare(handle, loopback).await?;
            filters::attach(handle, loopback, &programs, 0).await
        };
        Netns::scratch().await?.run(trial).await?;
        Ok(datapath)
    }

    fn open(root: &Path, records_attempts: u32) -> Result<Self> {
        fs::create_dir_all(root)?;
        if statfs(root)?.filesystem_type() != BPF_FS_MAGIC {
            mount(Some("bpf"), root, Some("bpf"), MsFlags::empty(), Some("mode=700"))
                .with_context(|| format!("cannot mount a BPF file system at {}", root.display()))?;
        }
        let pins = pins(root);
        fs::create_dir_all(&pins)?;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global(bpf::RECORDS_ATTEMPTS, &records_attempts, true)
            .default_map_pin_directory(pins)
            .load(bpf::PROGRAM)?;
        let (egress, egress_id) = program(&mut ebpf, bpf::EGRESS)?;
        let programs = Programs { egress, egress_id, ingress: program(&mut ebpf, bpf::INGRESS)?.0 };
        let usage = Arc::new(map(&mut ebpf, "usage")?);
        let (links, routes) = (map(&mut ebpf, "links")?, map(&mut ebpf, "routes")?);
        Ok(Self {
            links: Links::new(programs, links, routes, Arc::clone(&usage))?,
            counters: Counters { usage, refusals: map(&mut ebpf, "refusals")? },
            attempts: Attempts { attempts: map(&mut ebpf, "attempts")?, flows: map(&mut ebpf, "flows")? },
            maps: ServiceMaps {
                frontends: map(&mut ebpf, "frontends")?,
                pools: map(&mut ebpf, "pools")?,
                backends: map(&mut ebpf, "backends")?,
                members: map(&mut ebpf, "members")?,
                nodes: map(&mut ebpf, "nodes")?,
            },
        })
    }
}

/// Whether an agent has left maps, and so perhaps filters.
pub fn is_pinned(dir: &Path) -> bool {
    dir.join(MOUNT).exists()
}

/// Of the links that an agent has put the program on.
pub fn pinned_macs(dir: &Path) -> Result<BTreeSet<String>> {
    let pin = pins(&dir.join(MOUNT)).join("links");
    if !pin.exists() {
        return Ok(BTreeSet::new());
    }
    let links: HashMap<_, u32, bpf::Link> = Map::from_map_data(MapData::from_pin(pin)?)?.try_into()?;
    links.iter().map(|entry| Ok(crate::system::links::mac_text(&entry?.1.mac))).collect()
}

fn pins(root: &Path) -> PathBuf {
    root.join(format!("v{}", bpf::FORMAT))
}

/// The maps go once no filter has the program either.
pub fn unpin(dir: &Path) -> Result<()> {
    let root = dir.join(MOUNT);
    // A container may keep a copy of the mount.
    for format in fs::read_dir(&root)?.flatten().filter(|entry| entry.path().is_dir()) {
        fs::remove_dir_all(format.path())?;
    }
    while umount2(&root, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_ok() {}
    fs::remove_dir(&root).with_context(|| format!("cannot remove {}", root.display()))
}

/// Loads it, and gives its ID too.
fn program(ebpf: &mut Ebpf, name: &str) -> Result<(OwnedFd, u32)> {
    let program: &mut SchedClassifier = ebpf.program_mut(name).context("no such program")?.try_into()?;
    program.load().with_context(|| format!("cannot load {name}"))?;
    Ok((program.fd()?.as_fd().try_clone_to_owned()?, program.info()?.id()))
}

fn map<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
    let map = ebpf.take_map(name).context("no such map")?;
    map.try_into().with_context(|| format!("cannot use the map {name}"))
}

fn errno(error: &MapError) -> Option<Errno> {
    match error {
        MapError::SyscallError(call) => call.io_error.raw_os_error().map(Errno::from_raw),
        _ => None,
    }
}

/// The kernel takes new entries from a small cache, and a burst of writes can outrun its refill.
fn patiently(mut write: impl FnMut() -> Result<(), MapError>) -> Result<(), MapError> {
    for _ in 0..REFILL_MILLISECONDS {
        match write() {
            Err(error) if errno(&error) == Some(Errno::ENOMEM) => thread::sleep(Duration::from_millis(1)),
            outcome => return outcome,
        }
    }
    write()
}

/// `None` deletes.
fn put<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: K, value: Option<V>) -> Result<()> {
    let written = patiently(|| match value {
        Some(value) => map.insert(key, value, 0),
        None => map.remove(&key),
    });
    written.or_else(|error| match errno(&error) {
        Some(Errno::ENOENT) => Ok(()),
        Some(Errno::E2BIG) => Err(io::Error::other("the node's table is full").into()),
        _ => Err(error.into()),
    })
}

impl Maps for ServiceMaps {
    fn write(&mut self, write: Write) -> Result<()> {
        match write {
            Write::Frontend(frontend, pool) => put(&mut self.frontends, frontend, pool),
            Write::Pool(id, pool) => put(&mut self.pools, id, pool),
            Write::Backend(id, backend) => put(&mut self.backends, id, backend),
            Write::Member(member, present) => put(&mut self.members, member, present.then_some(0)),
        }
    }
}

impl ServiceMaps {
    /// As the writes that would make it.
    pub fn contents(&self) -> Result<Vec<Write>> {
        let frontends = self.frontends.iter().map(|it| it.map(|(at, id)| Write::Frontend(at, Some(id))));
        let pools = self.pools.iter().map(|it| it.map(|(key, pool)| Write::Pool(key, Some(pool))));
        let backends = self.backends.iter().map(|it| it.map(|(id, at)| Write::Backend(id, Some(at))));
        let members = self.members.keys().map(|it| it.map(|key| Write::Member(key, true)));
        Ok(frontends.chain(pools).chain(backends).chain(members).collect::<Result<_, _>>()?)
    }

    pub fn nodes(&self) -> Result<std::collections::HashMap<Address, bpf::Node>> {
        Ok(self.nodes.iter().collect::<Result<_, _>>()?)
    }

    pub fn set_node(&mut self, address: Address, node: Option<bpf::Node>) -> Result<()> {
        put(&mut self.nodes, address, node)
    }
}

impl Attempts {
    /// Each with its fate. A key that goes meanwhile makes the kernel begin again, so the walk has a limit.
    pub fn all(&self) -> BTreeMap<FlowKey, u32> {
        self.attempts.iter().take(MOST_ATTEMPTS).flatten().collect()
    }

    /// Gives the backend too, if the connection was translated.
    pub fn take(&mut self, key: &FlowKey) -> Option<SocketAddr> {
        let _ = self.attempts.remove(key);
        let backend = self.flows.get(key, 0).ok()?.to.destination();
        (backend.port() > 0 && backend != key.tuple.destination()).then_some(backend)
    }
}

impl Counters {
    pub fn flows(&self) -> i64 {
        self.usage.get(&bpf::TOTAL, 0).unwrap_or_default()
    }

    pub fn refusals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let sum = |at| self.refusals.get(&at, 0).map(|each| each.iter().sum()).unwrap_or_default();
        bpf::REFUSALS.into_iter().zip((0..).map(sum))
    }
}
