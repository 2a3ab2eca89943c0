//! Pods as subports of their node's trunk.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_integration::{
    Json, Lab,
    annotation::{EGRESS_BANDWIDTH, NETWORK},
    client::Client,
    cni::Sandbox,
    env, kube, neutron,
    node::{NODE2, NODE3},
    pod::{HTTP_PORT, vif},
    pool::{self, Port},
    proxy::Faults,
    vm::Parent,
    wait::{check, eventually, such_that, within},
};
use serde_json::{Value, json};

use crate::SLOW;

#[test]
#[ignore = "needs the lab"]
fn a_pod_starts_from_the_pool_with_neutron_down_and_obeys_services_and_policies() {
    let lab = Lab::exclusive();
    let web = lab.service("web").create();
    let server = lab.backend("a", NODE3);
    let subnet = lab.home().first_network().await_routed();
    let pool = eventually("the guest has an active idle port", || {
        let mut idle = pool::idle(NODE3);
        idle.retain(|port| port.is_on(&subnet));
        such_that(idle, |idle| !idle.is_empty() && idle.iter().all(|port| port.active))
    });

    lab.neutron().inject(Faults { down: true, ..Faults::default() });
    let client = lab.start("client", NODE3);
    client.serves();
    lab.neutron().heal();

    let (port, inside) = (client.port(), Client::inside(&client));
    assert!(pool::ids(&pool).contains(&port.id), "{port:?} is not from {pool:?}");
    assert_eq!(port.binding.kind, "Vlan");
    assert_eq!(Parent::of(NODE3).subports()[&port.id], port.binding.vlan);
    let link = inside.cmd("ip -d -j link show eth0").json()[0].take();
    assert!(
        link["linkinfo"]["info_data"]["id"] == port.binding.vlan && link["address"] == port.mac,
        "{link}"
    );
    let record = client.active_record();
    assert_eq!(record["status"]["vifs"]["eth0"]["vif"]["versioned_object.name"], "VIFVlanNested");
    assert_eq!(vif(&record)["vlan_id"], port.binding.vlan);
    let (in_neutron, cluster) = (neutron::get("port", &port.id), kube::cluster_id());
    assert_eq!(in_neutron["description"], format!("kuryr cluster={cluster} nested-vlan={}", NODE3.name));
    assert_eq!(in_neutron["device_id"], "");

    let ip = server.ip();
    inside.reaches(&ip, HTTP_PORT, &["a"]);
    inside.reaches(&web.ip, 80, &["a:7001"]);

    let spec = json!({"podSelector": {"matchLabels": {"selected": "true"}}, "ingress": [{"ports": [{"port": 7001}]}]});
    lab.home().enforce("web-only", spec);
    inside.await_shut_out(&ip, HTTP_PORT);
    Client::on(NODE2).await_shut_out(&ip, HTTP_PORT);
    inside.reaches(&web.ip, 80, &["a:7001"]);
    // Probes come from the pod's own node.
    NODE3.reaches(&ip, "a");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_verb_can_run_twice_and_a_sandbox_that_outlives_its_pod_loses_its_vlan() {
        let lab = Lab::shared();
        let pod = lab.pod("played").on(NODE3).without_sandbox().create();
        let (sandbox, port) = (Sandbox::new(&pod), pod.port());
        // As the original can leave one.
        let (name, vlan) = (&lab.namespace, port.binding.vlan);
        NODE3
            .script(&format!(
                "ip netns add {name}; ip link add link eth0 name old netns {name} type vlan id {vlan}"
            ))
            .run();
        let remove = NODE3.cmd("ip netns delete").arg(name);
        lab.defer(move || drop(remove.run()));
        let result = sandbox.add_and_check_twice();
        NODE2.reaches(port.ip(), &sandbox.id);
        sandbox.delete_twice(&result);
        assert_eq!(sandbox.eth0(), Value::Null);

        // No DEL comes for this one.
        sandbox.call("ADD").unwrap();
        let successor = Sandbox::new(&pod);
        successor.call("ADD").unwrap();
        NODE2.reaches(port.ip(), &successor.id);
        assert_eq!(sandbox.eth0(), Value::Null);
        pod.remove();
        eventually("the link has left the last sandbox", || such_that(successor.eth0(), Value::is_null));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_missing_right_fails_only_its_feature() {
        let lab = Lab::shared();
        let limited = lab.pod("limited").on(NODE3).annotated(EGRESS_BANDWIDTH, "2M").create();
        let plain = lab.start("plain", NODE3);

        limited.is_held_back(&["KuryrNetworkUnavailable"], "create_policy");
        plain.serves();
        plain.annotate(EGRESS_BANDWIDTH, Some("2M"));
        plain.await_event(&["KuryrNetworkUnavailable"], "create_policy");
        plain.serves();

        limited.annotate(EGRESS_BANDWIDTH, None);
        limited.serves();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_smaller_mtu_reaches_the_pod_and_a_larger_one_is_named_with_the_parents() {
        let lab = Lab::exclusive();
        let pod_on = |name: &str, prefix: &str, network: Value| {
            let network = neutron::provide(&lab, "network", network);
            let subnet = json!({"network_id": network["id"], "ip_version": 4, "cidr": format!("{prefix}.0/24"), "enable_dhcp": false});
            let subnet = neutron::create("subnet", subnet);
            lab.home().add_network(name, json!({"existingSubnets": [subnet["id"]]}));
            lab.pod(name).on(NODE3).annotated(NETWORK, name).create()
        };
        let parents = NODE3.link("eth0")["mtu"].to_string();
        let set_mtu = |mtu: &str| NODE3.cmd("ip link set eth0 mtu").arg(mtu);
        let restore = set_mtu(&parents);
        lab.defer(move || drop(restore.run()));

        let small = pod_on("small", "10.202.1", json!({"mtu": 1300}));
        assert_eq!(Client::inside(&small).link("eth0")["mtu"], 1300);

        // Larger than the VM's network, so Neutron refuses the subport.
        let flat = json!({"mtu": 1500, "provider:network_type": "flat", "provider:physical_network": "wide"});
        let wide = pod_on("wide", "10.202.2", flat);
        for value in ["1500", &parents] {
            wide.is_held_back(&["PortCreateFailed"], value);
        }

        // Larger than the VM's link only.
        set_mtu("1350").run();
        let large = pod_on("large", "10.202.3", json!({"mtu": 1400}));
        for value in ["1400", "1350"] {
            large.is_held_back(&["KuryrBindingFailed"], value);
        }
        set_mtu(&parents).run();
        assert_eq!(Client::inside(&large).link("eth0")["mtu"], 1400);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn sixty_ports_at_once_share_no_vlan_id_and_leave_no_subport() {
        let lab = Lab::exclusive();
        let parent = Parent::of(NODE3);
        let (trunk, foreign) =
            (parent.trunk_id(), neutron::port(&lab, &env("LAB_POD_NET"))["id"].text().to_owned());
        let taken: BTreeSet<_> = parent.subports().into_values().collect();
        let foreign_vlan = (1..).find(|vlan| !taken.contains(vlan)).unwrap();
        neutron::add_subport(&trunk, &foreign, foreign_vlan);
        let id = foreign.clone();
        lab.defer(move || neutron::remove_subport(&trunk, &id));
        let (crowd, calls) = (lab.add_namespace(&[]), lab.neutron().record());

        for n in 0..60 {
            crowd.pod(&format!("p{n}")).on(NODE3).without_sandbox().create();
        }
        let held = within(2 * SLOW, "sixty pods hold active ports", || {
            let mut held = pool::ports(NODE3);
            held.retain(|port| port.holder.namespace == crowd.name && port.active);
            check(held.len() == 60, held.len()).map(|()| held)
        });

        let vlans: BTreeMap<_, _> = held.iter().map(|port: &Port| (port.binding.vlan, &port.id)).collect();
        assert!(vlans.len() == 60 && !vlans.contains_key(&foreign_vlan), "{held:?}");
        let subports = parent.subports();
        assert!(vlans.iter().all(|(vlan, id)| subports.get(*id) == Some(vlan)), "{vlans:?} and {subports:?}");
        let count = |action| calls().iter().filter(|call| call.writes_to(action)).count();
        assert!(count("add_subports") <= 30, "{} calls added the subports", count("add_subports"));

        let made: BTreeSet<_> = calls().iter().flat_map(|call| call.subports("add_subports")).collect();
        crowd.delete();
        within(2 * SLOW, "their network is gone", || crowd.has_pieces([0, 0, 0]));
        let left = parent.subports();
        assert!(!left.keys().any(|id| made.contains(id)), "{left:?}");
        assert_eq!(left.get(&foreign), Some(&foreign_vlan));
        assert!(count("remove_subports") <= 30, "{} calls removed them", count("remove_subports"));
        eventually("every port is accounted for", pool::accounted_for);
    }
}
