//! Whatever one namespace writes, another's pods start and that namespace can be deleted.

use kuryr_integration::{
    Json, Lab,
    annotation::SECURITY_GROUPS,
    client::Client,
    env, kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2},
    wait::{eventually, such_that, within},
    workload::{AGENT, WATCHER},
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
    fn a_pod_that_subscribes_with_a_bad_token_in_a_loop_costs_few_reviews_and_an_agent_still_subscribes() {
        const TRIES: u64 = 150;
        let lab = Lab::exclusive();
        let reviews = || {
            let page = kube::metrics();
            let lines = page
                .lines()
                .filter(|it| it.starts_with("apiserver_request_total") && it.contains("\"tokenreviews\""));
            lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum::<u64>()
        };
        let (pod, watcher) = (Client::inside(&lab.start("flood", NODE2)), WATCHER.pods()[0].node());
        let flood = pod.cmd("xargs -P 8 -I N grpcurl -insecure -connect-timeout 1 -import-path proto -proto kuryr/v1/watcher.proto -H");
        let flood = flood
            .arg("authorization: Bearer bad")
            .words(&format!("-d {{}} {}:9650 kuryr.v1.Watcher/Subscribe", watcher.address));
        let flood = flood.input("try\n".repeat(TRIES as usize));
        let before = reviews();
        assert!(flood.outcome().stderr.contains("Unauthenticated"));
        let spent = reviews() - before;
        assert!(spent < TRIES, "{spent} reviews for {TRIES} tries");
        AGENT.restart();
        comes_and_goes(&lab.add_namespace(&[]));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_large_policy_never_shuts_its_allowed_pod_out() {
        let lab = Lab::exclusive();
        let (server, friend) =
            (lab.backend("a", NODE1), lab.pod("friend").labelled("role", "friend").on(NODE1).create());
        let (friend, stranger, ip) =
            (Client::inside(&friend), Client::inside(&lab.start("stranger", NODE1)), server.ip());
        let blocks = (0..200).map(|n| json!({"ipBlock": {"cidr": format!("198.18.{n}.0/25")}}));
        let from =
            Value::from_iter(blocks.chain([json!({"podSelector": {"matchLabels": {"role": "friend"}}})]));
        let policy = lab.home().set_policy(
            "large",
            json!({"podSelector": {"matchLabels": {"selected": "true"}}, "ingress": [{"from": from}]}),
        );
        within(600, "the policy is whole, and in force", || {
            assert!((0..3).any(|_| friend.fetch(&ip, 7001).is_ok()), "the allowed pod is shut out");
            stranger.is_shut_out(&ip, 7001)?;
            such_that(policy.rules().len(), |rules| *rules > 200)
        });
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
        let _restore = neutron::use_up_rules(&lab);
        lab.start("stuck", NODE2).is_held_back(&["KuryrNotAdmitted"], "OverQuota");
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
