//! node5, the guest with PCI devices. It runs the real agent and plugin, and the test plays its kubelet.

use std::fs;

use kuryr_integration::{Lab, command::Process, env, node::NODE5, vm, wait::within, web, workload::AGENT};

/// Makes it a nested Node until the test ends, and gives its agent, which has the deployment's settings.
pub fn join(lab: &Lab, driver: &str) -> Process {
    NODE5.boot("qemu");
    vm::register(lab, NODE5.name, NODE5.address, driver);
    let deployed = fs::read_to_string("/data/kustomize/overlays/lab/kuryr.conf").unwrap();
    let access = format!(
        "[kubernetes]\nkubeconfig = {}\nwatch_read_timeout = 60\n[tracing]\notlp_endpoint =",
        env("KUBECONFIG")
    );
    NODE5.write("/run/kuryr.conf", format!("{deployed}\n{access}\n"));
    NODE5.cmd("ln -sf /data/bin/kuryr-cni /opt/cni/bin/").run();
    let agent = NODE5.cmd("/data/bin/kuryr agent --config-file /run/kuryr.conf").spawn();
    within(120, "the guest's agent is ready", || web::healthy(NODE5.address, AGENT.health_port));
    agent
}

/// The name of the driver that has a PCI device; empty if none does.
pub fn driver_of(device: &str) -> String {
    let link = NODE5.cmd(&format!("readlink /sys/bus/pci/devices/{device}/driver")).outcome().stdout;
    link.rsplit('/').next().unwrap_or_default().to_owned()
}
