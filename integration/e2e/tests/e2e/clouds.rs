//! Clouds that are set up otherwise than the lab's, or limit their tenants.

use std::time::Duration;

use kuryr_integration::{
    Json, Lab,
    annotation::FIXED_IP,
    command::cmd,
    doctor, env, kube, neutron,
    node::NODE1,
    octavia, pool,
    proxy::{Faults, OctaviaFaults},
    service,
    wait::{check, eventually, such_that},
    workload::{IPAM_PORT, LB},
};
use serde_json::{Value, json};

/// The settings for a user who has only these roles in the cluster's project.
fn account(name: &str, roles: &[&str]) -> String {
    cmd(&format!("openstack user create --or-show --password lab {name}")).run();
    for role in roles {
        cmd(&format!("openstack role add --user {name} --project kuryr {role}")).run();
    }
    format!("[neutron]\nusername = {name}\n")
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_chosen_address_whose_create_lost_its_reply_joins_no_pool_and_every_port_gets_its_tags() {
        let lab = Lab::exclusive();
        pool::settle(&lab);
        lab.neutron().inject(Faults { withhold_replies: true, ..Faults::default() });
        let at = || neutron::ports("fixed_ips=ip_address=10.244.200.7");
        let pod = lab.pod("fixed").on(NODE1).annotated(FIXED_IP, "10.244.200.7").create();
        let made = eventually("Neutron has the port", || such_that(at(), |ports| ports.len() == 1));
        assert_eq!(made[0]["tags"], json!([]), "this Neutron takes tags in a create");
        let stopped = IPAM_PORT.stop(&lab);
        pod.force_delete();
        lab.neutron().heal();
        stopped.start();
        pool::sweep_until("the port is deleted", || such_that(at(), Vec::is_empty));

        lab.start("plain", NODE1).serves();
        let tag = json!(format!("kuryr-cluster={}", kube::cluster_id()));
        eventually("all have the cluster's tag", || {
            such_that(neutron::ports("device_owner=compute:kuryr"), |all| {
                all.iter().all(|it| it["tags"].items().contains(&tag))
            })
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn without_quota_details_ipam_port_is_ready_and_fills_its_pools() {
        let lab = Lab::exclusive();
        lab.retune("neutron", &["[quotas]", "quota_driver = neutron.db.quota.driver_null.DbQuotaDriverNull"]);
        let details = cmd(&format!("/lab/api network /v2.0/quotas/{}/details", env("LAB_PROJECT")));
        assert!(details.attempt().unwrap_err().contains("404"));
        pool::drain(&lab, &[NODE1]);
        pool::command("reset").run();
        IPAM_PORT.restart();
        lab.start("first", NODE1).serves();
        pool::sweep_until("the pool is filled", || {
            such_that(pool::idle(NODE1), |idle| idle.len() >= pool::MIN)
        });
        doctor::with("").find("quota", "Success", "").unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn after_a_429_no_call_is_made_until_the_time_is_up() {
        let lab = Lab::exclusive();
        pool::settle(&lab);
        let calls = lab.neutron().record();
        lab.neutron().inject(Faults { retry_after: Some(8), ..Faults::default() });
        let pods = [7, 8, 9].map(|host| {
            lab.pod(&format!("p{host}")).on(NODE1).annotated(FIXED_IP, &format!("10.244.201.{host}")).create()
        });
        let first = eventually("a call is refused", || calls().first().cloned().ok_or_else(String::new));
        lab.neutron().heal();
        pods.iter().for_each(|pod| drop(pod.serves()));
        // Some may have been under way, and the other services have limits of their own.
        let held = Duration::from_secs(1)..Duration::from_secs(8);
        let early = calls()
            .into_iter()
            .filter(|it| it.token == first.token && held.contains(&(it.started - first.started)));
        such_that(Vec::from_iter(early), Vec::is_empty).unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn an_older_ovn_provider_is_not_asked_for_affinity_and_the_service_is_told() {
        let lab = Lab::exclusive();
        lab.defer(|| LB.restart());
        lab.octavia().inject(OctaviaFaults { version: Some("v2.26"), ..OctaviaFaults::default() });
        LB.restart();
        lab.backend("a", NODE1);
        let web = lab.service("web").with("sessionAffinity", json!("ClientIP")).create();
        web.warns("KuryrUnsupported", &["sessionAffinity", "2.27"]);
        let tree = web.converges(&["TCP:80 a:7001"]);
        assert_eq!(
            octavia::get("pool", tree.pools().next().unwrap()["id"].text())["session_persistence"],
            Value::Null
        );
        web.remove();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn doctor_names_what_an_account_or_a_network_cannot_do() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        let binder = account("binder", &["member", "service"]);
        let findings = doctor::with(&binder);
        findings.find("switches", "Success", "only the role admin sees").unwrap();
        check(findings.0.iter().all(|it| it["result"] != "Failure"), &findings.0).unwrap();

        let group = neutron::provide(&lab, "security_group", json!({"name": "stateless", "stateful": false}));
        let network = neutron::provide(
            &lab,
            "network",
            json!({"provider:network_type": "vlan", "provider:physical_network": "public", "provider:segmentation_id": 77}),
        );
        let subnet = neutron::create(
            "subnet",
            json!({"network_id": network["id"], "cidr": "10.97.0.0/24", "ip_version": 4}),
        );
        let findings = doctor::with(&format!(
            "[kubernetes]\npod_security_groups_driver = policy\n[neutron_defaults]\npod_security_groups = {}\nservice_subnet = {}",
            group["id"].text(),
            subnet["id"].text()
        ));
        findings.find("groups", "Failure", group["id"].text()).unwrap();
        findings.find("network types", "Warning", "is vlan").unwrap();

        let quota = || cmd(&format!("/lab/api load-balancer /v2/lbaas/quotas/{}", env("LAB_PROJECT")));
        lab.defer(move || drop(quota().words("-X DELETE").run()));
        quota().words("-X PUT -d").arg(json!({"quota": {"load_balancer": 0}})).run();
        lab.service("waiting").create();
        doctor::with("").find("quota", "Failure", "Services need 1 more").unwrap();

        // As up to Octavia 15, and under its advanced policy since.
        let rule = r#""os_load-balancer_api:provider:get_all": "role:admin or role:load-balancer_member""#;
        std::fs::write("/etc/octavia/roles.yaml", rule).unwrap();
        lab.retune("octavia", &["[oslo_policy]", "policy_file = /etc/octavia/roles.yaml"]);
        doctor::with(&binder).find("provider", "Failure", "load-balancer_member").unwrap();
    }
}
