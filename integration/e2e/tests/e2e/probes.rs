//! The agent's probes and warnings. The agents here run beside the real one, for a node that does not exist.

use std::{fs, os::unix::fs::symlink};

use kuryr_integration::{
    Lab,
    command::Process,
    env,
    node::NODE1,
    wait::{eventually, such_that},
    web,
};
use tempfile::TempDir;

struct Agent {
    process: Process,
    port: u16,
    _files: TempDir,
}

impl Agent {
    /// It listens on `port` and the next. `launcher` is a command that runs the words after it.
    fn start(port: u16, launcher: &str, settings: &str) -> Self {
        let files = TempDir::new().unwrap();
        let (folder, kubeconfig, metrics_port) = (files.path().display(), env("KUBECONFIG"), port + 1);
        // It leaves Services to the node's real agent, whose link it would take over.
        let config = format!(
            "[DEFAULT]\nruntime_dir = {folder}/run\nstate_dir = {folder}/state\n\
             [kubernetes]\nkubeconfig = {kubeconfig}\nenabled_handlers = vif\n\
             [neutron_defaults]\novs_bridge = br-int\n\
             [cni_health_server]\nport = {port}\n\
             [prometheus_exporter]\ncni_exporter_port = {metrics_port}\n\
             {settings}\n"
        );
        fs::write(files.path().join("kuryr.conf"), config).unwrap();
        // Its mounts end with it.
        let line = format!(
            "unshare --mount --propagation slave {launcher} env KUBERNETES_NODE_NAME=no-such-node \
             /data/bin/kuryr-daemon --config-file {folder}/kuryr.conf"
        );
        Self { process: NODE1.cmd(&line).spawn(), port, _files: files }
    }

    #[track_caller]
    fn fails_with(&mut self, reason: &str) {
        for path in ["/alive", "/ready"] {
            eventually(&format!("{path} fails with {reason:?}"), || {
                such_that(web::get(NODE1.address, self.port, path)?, |(status, body)| {
                    *status == 500 && body.contains(reason)
                })
            });
        }
        assert!(self.process.is_running());
    }

    #[track_caller]
    fn is_healthy(&self) {
        eventually("both probes pass", || web::healthy(NODE1.address, self.port));
    }
}

#[test]
#[ignore = "needs the lab"]
fn the_probes_name_a_missing_capability_a_missing_bridge_and_the_memory_limit() {
    let _lab = Lab::shared();
    let without = |capability| format!("setpriv --bounding-set -{capability} --inh-caps -{capability}");

    Agent::start(18100, &without("net_admin"), "").fails_with("NET_ADMIN");
    Agent::start(18102, &without("sys_admin"), "").fails_with("namespace");
    Agent::start(18104, "", "[neutron_defaults]\novs_bridge = br-absent").fails_with("switch");
    Agent::start(18106, "", "[cni_health_server]\nmax_memory_usage = 1").fails_with("max_memory_usage");
}

#[test]
#[ignore = "needs the lab"]
fn the_probes_recover_when_the_switch_and_the_hosts_namespaces_return() {
    let _lab = Lab::shared();
    let files = TempDir::new().unwrap();
    let host_proc = files.path().join("proc");
    let relay = || {
        NODE1
            .cmd("socat TCP-LISTEN:16640,bind=127.0.0.1,reuseaddr,fork UNIX:/run/openvswitch/db.sock")
            .spawn()
    };
    let settings = format!(
        "[os_vif_ovs]\novsdb_connection = tcp:127.0.0.1:16640\n[cni_daemon]\ndocker_mode = true\nnetns_proc_dir = {}",
        host_proc.display()
    );
    let first_relay = relay();
    let mut agent = Agent::start(18110, "", &settings);

    agent.fails_with("namespace");
    symlink("/proc", &host_proc).unwrap();
    agent.is_healthy();

    drop(first_relay);
    agent.fails_with("switch");
    let _second_relay = relay();
    agent.is_healthy();
}

#[test]
#[ignore = "needs the lab"]
fn the_agent_names_another_plugins_config_that_sorts_first() {
    let _lab = Lab::shared();
    let files = TempDir::new().unwrap();
    fs::copy("etc/cni/10-kuryr.conflist", files.path().join("10-kuryr.conflist")).unwrap();
    fs::write(
        files.path().join("05-other.conf"),
        r#"{"cniVersion": "1.0.0", "name": "other", "type": "ptp"}"#,
    )
    .unwrap();

    let agent = Agent::start(18120, "", &format!("[cni_daemon]\ncni_conf_dir = {}", files.path().display()));

    agent.process.await_log("05-other.conf");
    agent.is_healthy();
}
