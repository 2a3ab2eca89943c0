//! Nodes of different kinds, and on different subnets, in one cluster.

use kuryr_integration::{
    Json, Lab,
    command::kubectl,
    env, kube,
    node::{NODE1, NODE3},
    pod::Pod,
    pool,
    vm::{self, Parent},
    wait::{such_that, within},
    workload,
};
use serde_json::{Value, json};

use crate::SLOW;

/// Binding a port to a host needs the admin role.
const ADMIN: &str = "neutron.auth_type=password neutron.username=kuryr neutron.password=lab
    neutron.user_domain_name=Default neutron.project_name=kuryr neutron.project_domain_name=Default
    neutron.application_credential_id= neutron.application_credential_secret=";
const MACHINES: &str = "/apis/machine.openshift.io/v1beta1/namespaces/openshift-machine-api/machines";

#[track_caller]
fn hangs_on(pod: &Pod, parent: &Parent) {
    within(SLOW, &format!("{} has a subport of {parent:?}", pod.name), || {
        let held = pool::ids(&pod.held_ports());
        such_that(parent.subports(), |all| held.iter().any(|id| all.contains_key(id)))
    });
}

fn install_machines() {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "machines.machine.openshift.io"},
        "spec": {
            "group": "machine.openshift.io",
            "scope": "Namespaced",
            "names": {"kind": "Machine", "plural": "machines"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    });
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "openshift-machine-api"}});
    kubectl("apply -f -").input(format!("{definition}\n{namespace}")).run();
    kubectl("wait crd machines.machine.openshift.io --for condition=established").run();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_label_chooses_the_driver_a_mapping_its_pool_and_parents_come_from_the_listed_subnets() {
        let lab = Lab::before_deploying();
        // The same prefix twice, of which one is listed.
        let [unlisted, second] = ["10.203.0"; 2].map(|prefix| lab.operator().subnet(prefix));
        let [decoy, parent] =
            [&unlisted, &second].map(|subnet| Parent::provide(&lab, subnet, Some("10.203.0.5")));
        let subnets =
            format!("pod_vif_nested.worker_nodes_subnets={},{}", env("LAB_NODE_SUBNET"), second["id"].text());
        let mut settings = vec![&subnets, "vif_pool.vif_pool_mapping=neutron-vif:noop,nested-vlan:nested"];
        settings.extend(ADMIN.split_whitespace());
        lab.deploy(&settings);
        NODE1.use_driver(&lab, "neutron-vif");
        vm::register(&lab, "far", "10.203.0.5", "nested-vlan");

        let (bare, nested) = (lab.start("bare", NODE1), lab.start("nested", NODE3));
        let far = lab.pod("far").on_unattended("far").create();
        bare.reaches(&nested);
        nested.reaches(&bare);
        assert_eq!([bare.port().binding.kind, nested.port().binding.kind], ["", "Vlan"]);
        assert!(!NODE1.switch_interface(&bare.port().id).is_empty());
        hangs_on(&far, &parent);
        assert!(decoy.subports().is_empty(), "{:?}", decoy.subports());

        pool::await_pool_on(NODE3, &lab.home().first_network().await_routed());
        assert_eq!(pool::ids(&pool::idle(NODE1)), [""; 0]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_openshift_driver_learns_the_subnets_of_nodes_from_machines() {
        let lab = Lab::before_deploying();
        install_machines();
        lab.defer_past_namespaces(|| kube::delete(MACHINES));
        lab.deploy(&["kubernetes.nodes_subnets_driver=openshift"]);
        let forms: [fn(&Value) -> Value; 4] = [
            |subnet| json!({"primarySubnet": subnet["id"], "networks": [{"subnets": [{"uuid": env("LAB_POD_SUBNET")}]}]}),
            |subnet| json!({"networks": [{"subnets": [{"uuid": subnet["id"]}]}]}),
            |subnet| json!({"networks": [{"subnets": [{"filter": {"name": subnet["name"]}}]}]}),
            |subnet| json!({"trunk": true, "ports": [{"fixedIPs": [{"subnetID": subnet["id"]}]}]}),
        ];
        let machines = [0, 1, 2, 3].map(|n| {
            let (name, ip) = (format!("machine-{n}"), format!("10.204.{n}.5"));
            let mut subnet = lab.operator().subnet(&format!("10.204.{n}"));
            subnet["name"] = json!(format!("{}-{name}", lab.namespace));
            kuryr_integration::neutron::update(
                "subnet",
                subnet["id"].text(),
                json!({"name": subnet["name"]}),
            );
            let parent = Parent::provide(&lab, &subnet, Some(&ip));
            vm::register(&lab, &name, &ip, "nested-vlan");
            (lab.pod(&name).on_unattended(&name).create(), ip, parent, forms[n](&subnet))
        });
        for (pod, ip, ..) in &machines {
            pod.is_held_back(&["PortCreateFailed"], ip);
        }

        for (pod, .., value) in &machines {
            let machine = json!({
                "apiVersion": "machine.openshift.io/v1beta1",
                "kind": "Machine",
                "metadata": {"name": pod.name},
                "spec": {"providerSpec": {"value": value}},
            });
            kube::create(MACHINES, &machine);
        }
        for (pod, _, parent, _) in &machines {
            hangs_on(pod, parent);
        }
        // The listed subnets still count.
        lab.start("listed", NODE3).serves();
        workload::sweep().unwrap();
    }
}
