//! Whatever one namespace writes, another's pods start and that namespace can be deleted.

use kuryr_integration::{
    Json, Lab,
    annotation::SECURITY_GROUPS,
    env, kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2},
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

fn comes_and_goes(namespace: &Namespace) {
    namespace.start("bystander", NODE1).serves();
    namespace.delete();
    namespace.await_removed_whole();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_slice_pins_no_port() {
        let lab = Lab::shared();
        let other = lab.add_namespace(&[]);
        let (victim, web) =
            (other.start("victim", NODE2), lab.service("web").with("selector", Value::Null).create());
        web.set_endpoints(&[victim.ip()], 8080);
        eventually("the pod is a member", || such_that(web.member_addresses(), |all| !all.is_empty()));
        comes_and_goes(&other);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pods_that_name_missing_groups_starve_nobody() {
        let lab = Lab::shared();
        for number in 0..60 {
            let groups = Vec::from_iter((0..16).map(|at| format!("missing-{number}-{at}"))).join(",");
            lab.pod(&format!("picky{number}")).gated().annotated(SECURITY_GROUPS, &groups).create();
        }
        comes_and_goes(&lab.add_namespace(&[]));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn huge_annotations_freeze_no_node() {
        let lab = Lab::shared();
        let huge = (0..8).map(|number: u8| {
            let mut pod = lab.pod(&format!("huge{number}")).on(NODE1);
            pod.0["metadata"]["finalizers"] = json!(["lab.test/hold"]);
            let pod =
                pod.annotated("kubernetes.io/config.mirror", &number.to_string().repeat(250_000)).create();
            let path = pod.path();
            lab.defer(move || kube::patch(&path, &json!({"metadata": {"finalizers": null}})));
            pod
        });
        Vec::from_iter(huge)[7].await_event(&["KuryrInvalidAnnotation"], "128 bytes");
        comes_and_goes(&lab.add_namespace(&[]));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_full_rule_quota_pins_no_port() {
        let lab = Lab::exclusive();
        let policy = lab
            .home()
            .enforce("wide", json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {}}]}]}));
        let quota =
            neutron::get("quota", &format!("{}/details", env("LAB_PROJECT")))["security_group_rule"].take();
        let set = |limit: Value| {
            neutron::update(
                "quota",
                &env("LAB_PROJECT"),
                json!({"security_group_rule": limit, "force": true}),
            )
        };
        set(json!(0));
        lab.defer(move || set(quota["limit"].clone()));
        lab.start("steady", NODE2).ip();
        comes_and_goes(&lab.add_namespace(&[]));
        assert!(policy.event("KuryrPolicyError")["message"].text().contains("OverQuota"));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn with_features_turned_off_a_policy_is_told_so_and_all_that_they_made_still_goes() {
        let lab = Lab::exclusive();
        let old = lab.add_namespace(&[]);
        let (pod, web) = (old.pod("a").on(NODE1).backend().create(), old.service("web").public().create());
        let (policy, address) = (old.enforce("deny", json!({"podSelector": {}})), web.await_published());
        pod.ip();
        lab.deploy(&[
            "kubernetes.enabled_handlers=vif",
            "kubernetes.pod_security_groups_driver=default",
            "kubernetes.pod_subnets_driver=default",
            "namespace_subnet.pod_router=",
            &format!("neutron_defaults.pod_subnet={}", env("LAB_POD_SUBNET")),
        ]);
        policy.event("KuryrPolicyNotEnforced");
        old.delete();
        old.await_removed_whole();
        assert_eq!(
            (web.balancers(), neutron::list("floatingip", &format!("floating_ip_address={address}"))),
            (vec![], vec![])
        );
        eventually("its group has gone", || such_that(policy.groups(), Vec::is_empty));
    }
}
