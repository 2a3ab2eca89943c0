//! What the agent needs of its node, checked on a timer. Each probe recovers when its cause does.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use kuryr_config::{Config, OsVifOvs};
use kuryr_runtime::{
    Service, Stop,
    k8s::events::{Events, Subject},
    process::health::{Health, Probe},
};
use tokio::{sync::watch, time::sleep};

use crate::{
    index::{Index, wiring::Defaults},
    system::{
        System,
        runtime::{self, Plugin},
        switch::{State, Switch},
    },
};

const PERIOD: Duration = Duration::from_secs(1);
const CAP_NET_ADMIN: u32 = 12;

pub struct Probes {
    pub index: watch::Receiver<Index>,
    pub system: Arc<System>,
    pub health: Health,
    pub events: Events,
    pub node: String,
}

impl Probes {
    pub async fn run(self) -> Result<()> {
        let [privileges, namespaces, switch, memory] = ["privileges", "namespaces", "switch", "memory"]
            .map(|name| self.health.condition(name, Probe::Alive));
        let plugin = self.health.condition("plugin", Probe::Advice);
        // The first connection to the switch is under way.
        let _ = tokio::time::timeout(PERIOD, self.system.switch.state.clone().changed()).await;
        loop {
            let status = fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
            privileges.set(&has_net_admin(&status));
            memory.set(&within_memory(&status, self.system.config.cni_health_server.max_memory_usage));
            switch.set(&self.has_switch());
            namespaces.set(&self.reaches_namespaces().await);

            plugin.set(&self.is_called());
            sleep(PERIOD).await;
        }
    }

    fn is_called(&self) -> Result<(), String> {
        let dir = &self.system.config.cni_daemon.cni_conf_dir;
        match runtime::plugin(dir) {
            Plugin::Kuryr | Plugin::Multus => Ok(()),
            Plugin::None => {
                Err(format!("{} has no CNI configuration; run `kuryr install-cni`", dir.display()))
            }
            Plugin::Other(file) => {
                let message = format!(
                    "{} sorts first, so pods get that plugin's network and not Kuryr's; remove that pod network, and its file",
                    file.display()
                );
                // As kubelet's own Events do, it has the name for a UID.
                self.events.warning(
                    Subject::new("Node", "", &self.node, &self.node),
                    "KuryrNotCalled",
                    message.clone(),
                );
                Err(message)
            }
        }
    }

    fn has_switch(&self) -> Result<()> {
        if !self.system.needs_switch(&self.index.borrow()) {
            return Ok(());
        }
        has_bridge(&self.system.switch.state.borrow(), &self.system.defaults.bridge)
    }

    async fn reaches_namespaces(&self) -> Result<()> {
        let settings = &self.system.config.cni_daemon;
        if let Some(dir) = settings.netns_proc_dir.as_ref().filter(|_| settings.docker_mode) {
            let path = dir.join("1/ns/net");
            fs::metadata(&path).with_context(|| {
                format!("cannot see the host's namespaces at {path:?}; mount its /proc there")
            })?;
        }
        let privileged = "the agent needs SYS_ADMIN; run it as root, or privileged";
        self.system.parking().await.context(privileged)?;
        let bridge = &self.system.defaults.bridge;
        let expected = self.system.switch.state.borrow().has_bridge(bridge);
        let link = self.system.host.link(bridge.clone()).await.context(privileged)?;
        let advice = "run the agent in the host's network namespace, and start ovs-vswitchd";
        ensure!(link.is_some() || !expected, "the switch's link {bridge} is not here; {advice}");
        Ok(())
    }
}

/// For an agent that is to replace another: these settings must lead to the switch that has the node's ports.
pub async fn check_switch(config: &Config, node: &str) -> Result<()> {
    let mut service = Service::new("check", Stop::new());
    let usual = OsVifOvs { ovsdb_connection: None, ..config.os_vif_ovs.clone() };
    let mut switches = [&config.os_vif_ovs, &usual].map(|it| Switch::start(&mut service, it, node).state);
    for state in &mut switches {
        let _ = tokio::time::timeout(5 * PERIOD, state.changed()).await;
    }
    if switches.iter().any(|state| state.borrow().interfaces().any(|it| it.ours)) {
        has_bridge(&switches[0].borrow(), &Defaults::new(config).bridge)?;
    }
    Ok(())
}

fn has_bridge(state: &State, bridge: &str) -> Result<()> {
    state.connected().context("start Open vSwitch, or set [os_vif_ovs] ovsdb_connection")?;
    let advice = "start Neutron's agent, or set [neutron_defaults] ovs_bridge";
    ensure!(state.has_bridge(bridge), "no bridge {bridge}; {advice}");
    Ok(())
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()).unwrap_or_default()
}

fn has_net_admin(status: &str) -> Result<()> {
    let effective = u64::from_str_radix(field(status, "CapEff:"), 16).unwrap_or_default();
    let has_it = effective & (1 << CAP_NET_ADMIN) != 0;
    ensure!(has_it, "NET_ADMIN is missing; run the agent as root, or privileged");
    Ok(())
}

fn within_memory(status: &str, limit_mib: Option<u64>) -> Result<()> {
    let Some(limit) = limit_mib else { return Ok(()) };
    let resident_kib: u64 = field(status, "VmRSS:").parse()?;
    let is_within = resident_kib <= limit.saturating_mul(1024);
    ensure!(is_within, "the agent uses more than max_memory_usage, {limit} MiB");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_probe_follows_the_resident_size_both_ways() {
        let passes =
            |kib: u32| within_memory(&format!("VmHWM:\t 99999 kB\nVmRSS:\t {kib} kB\n"), Some(10)).is_ok();
        assert_eq!([10_240, 10_241, 9_000].map(passes), [true, false, true]);
    }
}
