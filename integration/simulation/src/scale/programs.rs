//! One process for each control service.

use std::{fs, net::TcpListener, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use kuryr_config::Config;
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep},
};

use super::PATIENCE;
use crate::process::ROLES;

/// The kernel's unit of processor time in /proc.
const TICK: Duration = Duration::from_millis(10);

pub struct Programs {
    program: String,
    dir: TempDir,
    health_ports: [u16; 4],
    /// In the order of `ROLES`.
    children: Vec<Child>,
}

impl Programs {
    pub fn new(program: &str, settings: &str) -> Result<Self> {
        let listeners = [(); 5].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
        let [grpc, watcher, ipam, lb, policy] = listeners.map(|it| it.local_addr().expect("a port").port());
        let dir = tempfile::Builder::new().prefix("kuryr-scale-").disable_cleanup(true).tempdir()?;
        let path = dir.path().display();
        let own = format!(
            "[DEFAULT]\nruntime_dir = {path}\n\
             [watcher]\ntoken_file = {path}/token\nport = {grpc}\nhealth_port = {watcher}\nmetrics_port = 0\n\
             [health_server]\nport = {ipam}\n[prometheus_exporter]\ncontroller_exporter_port = 0\n\
             [lb]\nhealth_port = {lb}\nmetrics_port = 0\n[policy]\nhealth_port = {policy}\nmetrics_port = 0\n"
        );
        fs::write(dir.path().join("token"), "any")?;
        fs::write(dir.path().join("kuryr.conf"), own + settings)?;
        eprintln!("the logs are in {path}");
        Ok(Self {
            program: program.into(),
            dir,
            health_ports: [watcher, ipam, lb, policy],
            children: Vec::new(),
        })
    }

    /// Those of a trial that fails are kept.
    pub fn discard_logs(&mut self) {
        self.dir.disable_cleanup(false);
    }

    pub fn config(&self) -> Result<Config> {
        Ok(Config::from_text(&fs::read_to_string(self.dir.path().join("kuryr.conf"))?)?)
    }

    /// With the limit on open files that containerd gives.
    pub fn start(&mut self) -> Result<()> {
        for role in ROLES {
            let mut command = Command::new("prlimit");
            command
                .args(["--nofile=1024:", &self.program, role, "--config-file=kuryr.conf"])
                .current_dir(&self.dir);
            let log = fs::File::create(self.dir.path().join(format!("{role}.log")))?;
            self.children.push(command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true).spawn()?);
        }
        Ok(())
    }

    /// By SIGKILL, so their Leases stay.
    pub async fn stop(&mut self) -> Result<()> {
        for mut child in self.children.drain(..) {
            child.kill().await?;
        }
        Ok(())
    }

    pub fn check(&mut self) -> Result<()> {
        for (role, child) in ROLES.iter().zip(&mut self.children) {
            if let Some(status) = child.try_wait()? {
                let log = fs::read_to_string(self.dir.path().join(format!("{role}.log")))?;
                bail!("{role} has ended with {status}: {}", log.lines().last().unwrap_or_default());
            }
        }
        Ok(())
    }

    pub async fn until_ready(&mut self) -> Result<()> {
        let (start, client) = (Instant::now(), reqwest::Client::builder().no_proxy().build()?);
        for port in self.health_ports {
            let ask = || client.get(format!("http://127.0.0.1:{port}/ready")).send();
            while !ask().await.is_ok_and(|it| it.status().is_success()) {
                self.check()?;
                ensure!(start.elapsed() < PATIENCE, "not ready: {}", ask().await?.text().await?);
                sleep(10 * TICK).await;
            }
        }
        Ok(())
    }

    fn read(&self, file: &str, parse: impl Fn(&str) -> Option<u64>) -> Result<Vec<u64>> {
        let read = |child: &Child| parse(&fs::read_to_string(format!("/proc/{}/{file}", child.id()?)).ok()?);
        self.children.iter().map(read).collect::<Option<_>>().context("a service has ended")
    }

    /// In bytes.
    pub fn peak_memory(&self) -> Result<Vec<u64>> {
        self.read("status", |it| {
            Some(it.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        })
    }

    /// That of each, and then our own.
    pub fn processor_times(&self) -> Result<Vec<Duration>> {
        let user_and_system =
            |it: &str| it.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().ok()).sum();
        let mut ticks = self.read("stat", user_and_system)?;
        ticks.extend(user_and_system(&fs::read_to_string("/proc/self/stat")?));
        Ok(ticks.into_iter().map(|ticks| TICK * ticks as u32).collect())
    }

    /// That of all together.
    pub fn processor_time(&self) -> Result<Duration> {
        Ok(self.processor_times()?[..ROLES.len()].iter().sum())
    }
}
