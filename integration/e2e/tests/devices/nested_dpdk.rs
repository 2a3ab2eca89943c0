//! A virtio NIC that is plugged into the node for a pod.

use kuryr_integration::{
    Lab,
    cni::Sandbox,
    neutron,
    node::{NODE2, NODE5},
    proxy::FakeNova,
    wait::{eventually, such_that, within},
};

use crate::{guest, testpmd};

#[test]
#[ignore = "needs the lab"]
fn a_hot_plugged_nic_goes_to_the_dpdk_driver_carries_packets_and_leaves_with_its_pod() {
    let lab = Lab::before_deploying();
    let nova = FakeNova::start(&lab);
    // The hot-plugged NIC bypasses the guest's IOMMU, so the default driver serves. A change also brings a new token.
    lab.deploy(&["nested_dpdk.pci_mount_point=/run/pci"]);
    let _agent = guest::join(&lab, "nested-dpdk");
    nova.adopt_guest();

    let pod = lab.pod("fast").on_unattended(NODE5.name).create();
    let (port, sandbox) = (pod.port(), Sandbox::new(&pod));
    assert_eq!(port.binding.kind, "Dpdk");
    let result = sandbox.add_and_check_twice();
    assert_eq!(nova.plugged().as_ref(), Some(&port.id));

    let device = NODE5.cmd(&format!("cat /run/pci/{}-eth0", sandbox.id)).run();
    assert_eq!(guest::driver_of(&device), "uio_pci_generic");
    let program = testpmd::start(NODE5, &format!("--in-memory --iova-mode pa -a {device}"));
    testpmd::answers(NODE2.cmd(""), port.ip());
    drop(program);

    sandbox.delete_twice(&result);
    assert_eq!(NODE5.cmd("ls -A /run/pci").run(), "");
    assert_eq!(guest::driver_of(&device), "virtio-pci");
    // A new sandbox of the same pod finds the NIC again.
    let second = Sandbox::new(&pod);
    second.call("ADD").unwrap();
    assert_eq!(guest::driver_of(&device), "uio_pci_generic");
    second.call("DEL").unwrap();

    pod.delete_without_kubelet();
    within(120, "Nova has taken the NIC out", || such_that(nova.plugged(), Option::is_none));
    eventually("the port is gone", || {
        such_that(neutron::port_ids(&format!("id={}", port.id)), Vec::is_empty)
    });
}
