//! `kuryr install-cni`.

use std::{
    env,
    fs::{self, File, Permissions},
    io::Write,
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{cli::InstallArgs, terminal::print};

const PLUGIN: &str = "kuryr-cni";
/// The same program serves as this plugin.
const LOOPBACK: &str = "loopback";
const CONF_NAME: &str = "10-kuryr.conflist";
const BUILT_IN: &[u8] = include_bytes!("../../../../etc/cni/10-kuryr.conflist");

pub fn run(args: &InstallArgs) -> Result<()> {
    let conf = match &args.conf {
        Some(path) => plugin_list(path).with_context(|| path.display().to_string())?,
        None => BUILT_IN.to_vec(),
    };
    let source = env::current_exe()?.with_file_name(PLUGIN);
    let plugin = fs::read(&source)
        .with_context(|| format!("cannot read {}; install {PLUGIN} beside kuryr", source.display()))?;
    // The original's daemon needs its own plugin for as long as it serves the node.
    if let Some(daemon) = args.after.filter(|daemon| TcpStream::connect(daemon).is_ok()) {
        print(&format!("the original's daemon listens on {daemon}; waiting until it has been stopped\n"))?;
        while TcpStream::connect(daemon).is_ok() {
            sleep(Duration::from_secs(1));
        }
    }
    // The plugin first: the runtime calls it as soon as it sees the configuration.
    install(&args.bin_dir, PLUGIN, &plugin, 0o755)?;
    // One that is there stays, and so does this one at an uninstall: the next pod network needs it too.
    if !args.bin_dir.join(LOOPBACK).exists() {
        install(&args.bin_dir, LOOPBACK, &plugin, 0o755)?;
    }
    install(&args.conf_dir, CONF_NAME, &conf, 0o644)
}

/// What an uninstall removes, the configuration first.
pub fn files(bin_dir: &Path, conf_dir: &Path) -> [PathBuf; 2] {
    [conf_dir.join(CONF_NAME), bin_dir.join(PLUGIN)]
}

fn plugin_list(path: &Path) -> Result<Vec<u8>> {
    let text = fs::read(path)?;
    let list: serde_json::Value = serde_json::from_slice(&text)?;
    let ours = list["plugins"].as_array().into_iter().flatten().any(|plugin| plugin["type"] == PLUGIN);
    ensure!(ours, "expected a list of \"plugins\" with one of type \"{PLUGIN}\"");
    Ok(text)
}

/// By rename, since the runtime may read or run the file at any moment.
fn install(dir: &Path, name: &str, content: &[u8], mode: u32) -> Result<()> {
    let (path, part) = (dir.join(name), dir.join(format!(".{name}.part")));
    let write = || {
        fs::create_dir_all(dir)?;
        let mut file = File::create(&part)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        drop(file);
        fs::rename(&part, &path)
    };
    if fs::read(&path).is_ok_and(|present| present == content) {
        return print(&format!("{} is up to date\n", path.display()));
    }
    write().with_context(|| format!("cannot write {}", path.display()))?;
    print(&format!("installed {}\n", path.display()))
}
