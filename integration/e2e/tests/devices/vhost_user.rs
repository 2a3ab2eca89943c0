//! vhost-user ports, on Open vSwitch with DPDK.

use kuryr_integration::{
    Json, Lab,
    cni::Sandbox,
    node::{NODE1, NODE2},
    parse, pool,
    proxy::Faults,
    wait::eventually,
};
use serde_json::json;

use crate::testpmd;

const FOLDER: &str = "/var/cni/vhostuser";

#[test]
#[ignore = "needs the lab"]
fn both_modes_carry_packets_to_testpmd_and_leave_nothing() {
    let lab = Lab::exclusive();
    pool::drain(&lab, &[NODE2]);
    lab.defer_past_namespaces(|| drop(NODE2.cmd("/lab/dpdk off").run()));
    NODE2.cmd("/lab/dpdk on").run();

    for (mode, kind, listens) in [("server", "dpdkvhostuserclient", 1), ("client", "dpdkvhostuser", 0)] {
        lab.neutron().inject(Faults { vhost_client: mode == "client", ..Faults::default() });
        let pod = lab.pod(mode).on(NODE2).without_sandbox().create();
        let (port, sandbox) = (pod.port(), Sandbox::new(&pod));
        assert_eq!(port.binding.kind, "VhostUser");
        let result = sandbox.add_and_check_twice();

        let name = format!("vhu{}", &port.id[..11]);
        assert_eq!(NODE2.switch_interface(&port.id), name);
        assert_eq!(NODE2.cmd(&format!("ovs-vsctl get interface {name} type")).run(), kind);
        let file = parse(&NODE2.cmd(&format!("cat {FOLDER}/{}-eth0", sandbox.id)).run());
        assert_eq!(file, json!({"vhostname": name, "vhostmac": port.mac, "mode": mode}));
        let device = format!(
            "net_virtio_user0,path={FOLDER}/{},server={listens},mac={}",
            file["vhostname"].text(),
            port.mac
        );
        let program = testpmd::start(NODE2, &format!("--no-huge -m 256 --no-pci --vdev {device}"));
        testpmd::answers(NODE1.cmd(""), port.ip());
        drop(program);

        sandbox.delete_twice(&result);
        pod.remove();
        eventually("the switch has let go of the port", || NODE2.has_no_trace_of(&port.id));
        assert_eq!(NODE2.cmd("ls -A").arg(FOLDER).run(), "");
    }

    // A real runtime accepts the result, though the sandbox has no link.
    let pod = lab.start("real", NODE2);
    assert_eq!(pod.ip(), pod.port().ip());
}
