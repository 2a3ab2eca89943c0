//! Namespaces isolated without policies.

use kuryr_integration::{
    Json, Lab, env, neutron,
    node::{NODE1, NODE2},
    pool,
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

use crate::policy::{
    specs::{all, ingress},
    world::{OUTSIDE, World, pod_spec},
};

/// A group that admits nothing, until the test ends.
fn group(lab: &Lab, name: &str) -> String {
    let fields = json!({"name": format!("{}-{name}", lab.namespace)});
    neutron::provide(lab, "security_group", fields)["id"].text().to_owned()
}

fn admit(group: &str, field: &str, remote: &Value) {
    neutron::create(
        "security_group_rule",
        json!({"security_group_id": group, "direction": "ingress", field: remote}),
    );
}

/// Neutron deletes no group that a port in the pool still carries.
fn defer_release_of(lab: &Lab, group: &str) {
    let carriers = format!("security_groups={group}");
    lab.defer_past_namespaces(|| drop(pool::command("reset").run()));
    lab.defer_past_namespaces(move || {
        pool::command("drain").arg(NODE1.name).arg(NODE2.name).run();
        eventually("no port carries the test's groups", || {
            such_that(neutron::port_ids(&carriers), Vec::is_empty)
        });
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn default_talks_with_all_namespaces_and_the_others_not_with_each_other() {
        let lab = Lab::before_deploying();
        let [of_all, of_default, of_others] = ["all", "default", "others"].map(|name| group(&lab, name));
        admit(&of_all, "remote_ip_prefix", &neutron::get("subnet", &env("LAB_NODE_SUBNET"))["cidr"]);
        admit(&of_default, "remote_group_id", &json!(of_others));
        admit(&of_others, "remote_group_id", &json!(of_default));
        defer_release_of(&lab, &of_all);
        lab.defer_standard_deployment();
        lab.deploy(&[
            "kubernetes.pod_security_groups_driver=namespace",
            &format!("neutron_defaults.pod_security_groups={of_all}"),
            &format!("namespace_sg.sg_allow_from_namespaces={of_default}"),
            &format!("namespace_sg.sg_allow_from_default={of_others}"),
            // A network made for `default` would outlast the test.
            "kubernetes.pod_subnets_driver=default",
            &format!("neutron_defaults.pod_subnet={}", env("LAB_POD_SUBNET")),
        ]);

        let ignored = lab.home().set_policy("ignored", ingress(all(), json!([])));
        let mut spec = pod_spec(&lab.home(), "da");
        spec.0["metadata"]["namespace"] = json!("default");
        let in_default = spec.create();
        let created = in_default.clone();
        lab.defer(move || created.remove());
        let mut world = World::of(&lab, &["xa", "xb", "ya", "yb"]);
        world.join(in_default);

        world.shows("isolated namespaces", |from, to, _| {
            from[..1] == to[..1] || from == "da" || to == "da" || to == OUTSIDE
        });
        world.pod("xa").serves();
        assert!(ignored.groups().is_empty(), "{:?}", ignored.groups());
    }
}
