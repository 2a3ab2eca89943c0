//! Network namespaces, and running netlink calls inside one.

use std::{
    fs::File,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use nix::{
    fcntl::OFlag,
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::statfs::{NSFS_MAGIC, fstatfs},
};
use rtnetlink::Handle;
use tokio::sync::oneshot;

use super::files;

/// Where runtimes mount their sandboxes' namespaces.
pub const SANDBOXES: &str = "/run/netns";
const OWN: &str = "/proc/thread-self/ns/net";

#[derive(Clone)]
pub struct Netns {
    file: Arc<File>,
    identity: (u64, u64),
}

impl PartialEq for Netns {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl Netns {
    pub fn own() -> Result<Self> {
        Self::open(Path::new(OWN))
    }

    pub fn open(path: &Path) -> Result<Self> {
        // The path is the caller's, and opening a FIFO would never return.
        let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
        let file = file.with_context(|| format!("cannot open the network namespace {path:?}"))?;
        ensure!(fstatfs(&file)?.filesystem_type() == NSFS_MAGIC, "{path:?} is not a network namespace");
        let metadata = file.metadata()?;
        Ok(Self { file: Arc::new(file), identity: (metadata.dev(), metadata.ino()) })
    }

    /// Makes a namespace that outlives this process, for as long as it is mounted at `path`.
    pub async fn create(path: &Path) -> Result<Self> {
        let target = path.to_owned();
        let made = on_own_thread(move || {
            File::create(&target)?;
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(mount(Some(OWN), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        });
        made.await.with_context(|| format!("cannot make a network namespace at {path:?}"))?;
        Self::open(path)
    }

    /// One that lasts only as long as this value.
    pub async fn scratch() -> Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Self::own()
        })
        .await
    }

    pub fn identity(&self) -> (u64, u64) {
        self.identity
    }

    /// Keeps it alive, and within reach at `path`, until that is removed.
    pub fn pin(&self, path: &Path) -> Result<()> {
        files::bind(Path::new(&format!("/proc/self/fd/{}", self.fd())), path)
    }

    pub fn fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Runs `work` inside the namespace, where /proc/sys/net is the namespace's too. It runs to its end even
    /// if the future is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&Handle) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.file.clone();
        on_own_thread(move || {
            setns(&file, CloneFlags::CLONE_NEWNET).context("cannot enter a network namespace")?;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let (connection, handle, _) = rtnetlink::new_connection()?;
                tokio::spawn(connection);
                work(&handle).await
            })
        })
        .await
    }
}

/// A pooled thread would carry the namespace into other work. And the kernel does a netlink request within
/// the send, which for a link's move or removal blocks for tens of milliseconds.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().name("netns".into()).spawn(|| drop(sender.send(work())))?;
    receiver.await.context("the thread panicked")?
}
