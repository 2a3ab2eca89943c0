//! DPDK's own test program, in the place of a pod's.

use kuryr_integration::{
    command::{Cmd, Process},
    node::Node,
    wait::within,
};

/// Runs it on the device that the options name. It answers every ARP request and ping that it gets.
pub fn start(node: Node, device_options: &str) -> Process {
    node.cmd(&format!(
        "nice dpdk-testpmd --lcores (0,1)@0 --no-shconf --no-telemetry {device_options}
         -- --forward-mode icmpecho --total-num-mbufs 2048 --no-mlockall --stats-period 5"
    ))
    .spawn()
}

#[track_caller]
pub fn answers(from: Cmd, ip: &str) {
    let ping = from.words("ping -c 3 -i 0.3 -W 2").arg(ip);
    within(120, &format!("testpmd answers at {ip}"), || ping.attempt());
}
