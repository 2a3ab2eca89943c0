//! Files and bind mounts outside the agent's state. Each function can run twice.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

pub fn write(path: &Path, text: &str) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written
        .with_context(|| format!("cannot write {}; the agent needs that folder of the host", path.display()))
}

/// Makes `source` appear at `target` too, in place of whatever is there.
pub fn bind(source: &Path, target: &Path) -> Result<()> {
    remove(target)?;
    let made = target.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::File::create_new(target));
    let bound =
        made.and_then(|_| Ok(mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?));
    bound.with_context(|| format!("cannot mount {} at {}", source.display(), target.display()))
}

/// With whatever is mounted on it.
pub fn remove(path: &Path) -> Result<()> {
    while umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_ok() {}
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

pub fn are_same(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}
