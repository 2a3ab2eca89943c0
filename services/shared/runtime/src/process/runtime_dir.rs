//! A service's directory on its host, and the lock that passes from one process to the next.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};

const SUCCESSOR: &str = "successor";
/// Time enough for kubelet to find the successor ready. A spare replica that waits for good must not count for good.
const SUCCESSION: Duration = Duration::from_secs(30);

pub fn socket_path(runtime_dir: &Path, service: &str) -> PathBuf {
    runtime_dir.join(service).join("grpc.sock")
}

/// A service's private directory. No second process can have it while this one lives.
pub struct RuntimeDir {
    pub path: PathBuf,
    pub(crate) socket: PathBuf,
    _lock: File,
}

impl RuntimeDir {
    pub fn claim(runtime_dir: &Path, service: &str) -> Result<Self> {
        let path = runtime_dir.join(service);
        let lock = fs::create_dir_all(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o700)))
            .and_then(|()| File::create(path.join("lock")))
            .with_context(|| {
                format!("cannot use {}; run as root, or set [DEFAULT] runtime_dir", path.display())
            })?;
        lock.try_lock().map_err(|_| {
            anyhow!("another {service} uses {}; stop it, or set [DEFAULT] runtime_dir", path.display())
        })?;
        let _ = fs::remove_file(path.join(SUCCESSOR));
        Ok(Self { socket: socket_path(runtime_dir, service), path, _lock: lock })
    }
}

/// Whether a process has claimed the directory at `path`.
pub fn is_claimed(path: &Path) -> bool {
    File::open(path.join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Tells the process that has the directory that another is fit to take over.
pub fn announce_successor(path: &Path) -> Result<()> {
    fs::write(path.join(SUCCESSOR), "waiting").with_context(|| format!("cannot write in {}", path.display()))
}

pub(crate) fn has_successor(path: &Path) -> bool {
    let since = fs::metadata(path.join(SUCCESSOR)).and_then(|file| file.modified());
    since.is_ok_and(|since| since.elapsed().unwrap_or_default() < SUCCESSION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_directory_is_private_and_has_one_user_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let first = RuntimeDir::claim(root.path(), "agent").unwrap();
        assert_eq!(fs::metadata(&first.path).unwrap().permissions().mode() & 0o777, 0o700);
        let refusal = RuntimeDir::claim(root.path(), "agent").err().unwrap().to_string();
        assert!(refusal.starts_with("another agent uses"), "{refusal}");
        announce_successor(&first.path).unwrap();
        let path = first.path.clone();
        assert!(is_claimed(&path) && has_successor(&path));
        drop(first);
        assert!(!is_claimed(&path));
        RuntimeDir::claim(root.path(), "agent").unwrap();
        assert!(!has_successor(&path));
    }
}
