//! Virtual functions of the guest's igb card, as extra interfaces.

use kuryr_integration::{
    Json, Lab,
    annotation::ATTACHMENTS,
    cni::Sandbox,
    neutron,
    node::{HYPERVISOR, NODE2, NODE5},
    pod::Pod,
    pool::Port,
    wait::{eventually, such_that},
};
use kuryr_proto::kubelet::{ContainerDevices, ContainerResources, PodResources};
use serde_json::{Value, json};

use crate::{guest, kubelet, testpmd};

const CARD: &str = "eth1";
const VLAN: u16 = 100;

/// What the card knows of each function.
fn functions() -> Vec<Value> {
    NODE5.cmd("ip -j link show").arg(CARD).json()[0]["vfinfo_list"].items().to_vec()
}

fn address_of(function: usize) -> String {
    let link = NODE5.cmd(&format!("readlink /sys/class/net/{CARD}/device/virtfn{function}")).run();
    link.trim_start_matches("../").to_owned()
}

fn allotment(pod: &Pod, resource: &str, device: &str) -> PodResources {
    let devices =
        ContainerDevices { resource_name: format!("lab.test/{resource}"), device_ids: vec![device.into()] };
    let main = ContainerResources { name: "main".into(), devices: vec![devices] };
    PodResources { name: pod.name.clone(), namespace: pod.namespace.clone(), containers: vec![main] }
}

#[track_caller]
fn extra_port(pod: &Pod) -> Port {
    pod.port();
    pod.held_ports().into_iter().find(|port| port.binding.kind == "Sriov").expect("a port for the function")
}

/// Runs `test` while a pod has the function, and checks that the function is as before afterwards.
fn with_function(resource: &str, driver: &str, function: usize, test: impl FnOnce(&Sandbox, &Port, &str)) {
    let lab = Lab::before_deploying();
    let provider = json!({"provider:network_type": "vlan", "provider:physical_network": "public", "provider:segmentation_id": VLAN});
    let network = neutron::provide(&lab, "network", provider)["id"].take();
    let subnet =
        json!({"network_id": network, "ip_version": 4, "cidr": "10.205.0.0/24", "enable_dhcp": false});
    let subnet = neutron::create("subnet", subnet)["id"].take();
    HYPERVISOR.plug_vm(&lab, "e2e-vlan", network.text(), "10.205.0.9");
    lab.deploy(&[
        &format!("sriov.default_physnet_subnets=public:{}", subnet.text()),
        &format!("sriov.physnet_resource_mappings=public:{resource}"),
        &format!("sriov.resource_driver_mappings={resource}:{driver}"),
        "sriov.device_plugin_resource_prefix=lab.test",
    ]);
    let _agent = guest::join(&lab, "nested-vlan");
    NODE5.script(&format!("ip link set {CARD} up; echo 2 >/sys/class/net/{CARD}/device/sriov_numvfs")).run();
    let device = address_of(function);
    let link_name = || NODE5.cmd(&format!("ls /sys/bus/pci/devices/{device}/net")).attempt();
    let (name_before, before) = (eventually("the function has a link", link_name), functions());

    lab.home().define_attachment_with("fast", Some(json!({"subnetId": subnet, "driverType": "sriov"})));
    let pod = lab.pod("fast").on_unattended(NODE5.name).annotated(ATTACHMENTS, "fast").create();
    let namesake = PodResources {
        namespace: "elsewhere".into(),
        ..allotment(&pod, resource, &address_of(1 - function))
    };
    let _kubelet = kubelet::serve(vec![namesake, allotment(&pod, resource, &device)]);
    let (port, sandbox) = (extra_port(&pod), Sandbox::new(&pod));
    assert_eq!(neutron::get("port", &port.id)["binding:vnic_type"], "direct");
    let result = sandbox.add_and_check_twice();

    let during = functions();
    let ours = &during[function];
    assert!(ours["address"] == port.mac && ours["vlan_list"][0]["vlan"] == VLAN, "{ours}");
    assert_eq!(during[1 - function], before[1 - function]);
    assert_eq!(guest::driver_of(&device), driver);
    NODE2.reaches(pod.port().ip(), &sandbox.id);
    test(&sandbox, &port, &device);

    sandbox.delete_twice(&result);
    assert_eq!(functions(), before);
    assert_eq!(guest::driver_of(&device), "igbvf");
    assert_eq!(eventually("the function's link is back", link_name), name_before);
    assert_ne!(NODE5.link(&name_before)["address"], port.mac);
    pod.delete_without_kubelet();
    eventually("the port is gone", || {
        such_that(neutron::port_ids(&format!("id={}", port.id)), Vec::is_empty)
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_function_moves_into_the_pod_reaches_a_vm_on_its_vlan_and_is_restored() {
    // The original skipped the VLAN of function 0.
    with_function("kernel", "igbvf", 0, |sandbox, port, _| {
        let link = sandbox.cmd("ip -j address show eth1").json()[0].take();
        assert!(link["address"] == port.mac && link["addr_info"][0]["local"] == port.ip(), "{link}");
        let fetch = HYPERVISOR
            .cmd(&format!("ip netns exec e2e-vlan curl -fsS --max-time 5 http://{}:8080/", port.ip()));
        eventually("the VM gets the pod's page", || such_that(fetch.attempt()?, |page| *page == sandbox.id));
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_function_goes_to_vfio_carries_packets_to_testpmd_and_is_restored() {
    with_function("userspace", "vfio-pci", 1, |_, port, device| {
        let _program = testpmd::start(NODE5, &format!("--in-memory -a {device}"));
        testpmd::answers(HYPERVISOR.cmd("ip netns exec e2e-vlan"), port.ip());
    });
}
