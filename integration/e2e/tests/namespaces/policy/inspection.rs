//! Those who look at isolated pods: kubelet, `kuryr explain` and the sweep.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    kube, neutron,
    packets::Port,
    pod::HTTP_PORT,
    policy::{self, Policy},
    wait::{eventually, such_that},
};
use serde_json::json;

use super::{
    specs::{all, ingress},
    world::{OUTSIDE, TCP_1, TCP_2, World, pod_spec},
};

fn only_web(_from: &str, to: &str, port: Port) -> bool {
    to == OUTSIDE || port == if to == "xb" { TCP_2 } else { TCP_1 }
}

fn only_the_own_node_passes(world: &World) {
    let probe = json!({"httpGet": {"port": HTTP_PORT}, "periodSeconds": 1});
    let probed = pod_spec(world.namespace("x"), "xc").with_container("readinessProbe", probe).create();
    for name in ["xa", "xb"] {
        let (node, ip) = (world.pod(name).node(), world.ip(name));
        node.reaches(ip, name);
        Client::on(node.other()).is_shut_out(ip, HTTP_PORT).unwrap();
    }
    eventually("kubelet's probe passes", || such_that(probed.object(), kube::is_ready));
}

/// Checks that Neutron agrees with the verdict on `xb` to `xa`, and gives the whole answer.
#[track_caller]
fn explains(world: &World, port: &str, verdict: &str) -> String {
    let outcome = policy::explain(world.pod("xb"), world.pod("xa"), port);
    let says_so = outcome.stdout.lines().next().is_some_and(|line| line.ends_with(verdict));
    assert!(outcome.success && says_so && outcome.stdout.contains("Neutron agrees"), "{outcome:?}");
    outcome.stdout
}

fn drift_is_named_and_repaired(world: &World, policy: &Policy) {
    for rule in policy.rules().iter().filter(|rule| rule["port_range_min"] == 7001) {
        neutron::delete("security_group_rule", rule["id"].text());
    }
    let rule = json!({"security_group_id": policy.group_id(), "direction": "ingress", "protocol": "udp"});
    neutron::create("security_group_rule", rule);
    for port in ["7001", "7001/UDP"] {
        let outcome = policy::explain(world.pod("xb"), world.pod("xa"), port);
        assert!(!outcome.success && outcome.stdout.contains("Neutron disagrees"), "{port}: {outcome:?}");
    }

    eventually("the sweep has undone both changes", || {
        policy::sweep()?;
        such_that(policy.rules(), |rules| {
            rules.iter().all(|rule| rule["protocol"] != "udp")
                && rules.iter().any(|rule| rule["port_range_min"] == 7001)
        })
    });
    world.shows("the policy as it was", only_web);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_named_port_and_the_own_node_are_open_and_drift_is_explained_and_repaired() {
        let lab = Lab::exclusive();
        let world = World::of(&lab, &["xa", "xb"]);
        let spec = ingress(all(), json!([{"ports": [{"port": "web"}]}]));
        let policy = world.case("each pod's own number for the name", spec, only_web);
        only_the_own_node_passes(&world);

        let answer = explains(&world, "7001", ": allowed");
        assert!(answer.contains(&format!("rule 1 of the policy {}/case", lab.namespace)), "{answer}");
        explains(&world, "7002", ": denied");
        drift_is_named_and_repaired(&world, &policy);
    }
}
