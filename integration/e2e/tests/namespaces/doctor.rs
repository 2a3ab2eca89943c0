//! `kuryr doctor` names what is broken, and a fix.

use kuryr_integration::{
    Json, Lab,
    command::{cmd, kuryr},
    doctor, env,
    neutron::{self, PortQuota},
    node::NODE2,
    proxy::Faults,
    wait::{Seen, check, eventually, such_that, within},
};
use serde_json::json;

/// Succeeds if, with these settings on top of the installation's, each check fails with its words.
fn names(settings: &str, expected: &[(&str, &str)]) -> Seen {
    let findings = doctor::with(settings);
    expected.iter().try_for_each(|(name, words)| {
        findings.find(name, "Failure", words).and_then(|it| check(!it["fix"].text().is_empty(), it))
    })
}

fn await_healthy() {
    within(120, "the doctor finds nothing", || such_that(kuryr("doctor").findings(), |(code, _)| *code == 0));
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_breakage_is_named() {
        let lab = Lab::exclusive();
        await_healthy();
        println!("{}", kuryr("doctor").run());

        names("[neutron]\npassword = wrong", &[("credentials", "401")]).unwrap();
        names(&cmd("/lab/member").run(), &[("credentials", "binding ports to nodes needs the role admin")])
            .unwrap();
        let octavia = "[kubernetes]\nendpoints_driver_octavia_provider = amphora";
        names(octavia, &[("provider", "amphora")]).unwrap();
        let nowhere = "00000000-0000-4000-8000-000000000000";
        names(&format!("[namespace_subnet]\npod_subnet_pool = {nowhere}"), &[("resources", nowhere)])
            .unwrap();
        let pods = format!("[neutron_defaults]\nservice_subnet = {}", env("LAB_POD_SUBNET"));
        names(&pods, &[("service subnet", "10.96.0.0/17")]).unwrap();
        names("[kubernetes]\npod_vif_driver = nested-vlan", &[("switches", "node1")]).unwrap();

        // Inside the pods' pool, on no router, and too narrow for their packets.
        lab.start("wide", NODE2).ip();
        let subnet = lab.operator().subnet("10.131.255");
        neutron::update("network", subnet["network_id"].text(), json!({"mtu": 1300}));
        let faults =
            [("ranges", "10.131.255.0/24 overlaps"), ("routes", "not on the pods' router"), ("MTU", "1300")];
        names(&format!("[host_port]\nsubnets = {}", subnet["id"].text()), &faults).unwrap();

        lab.neutron().inject(Faults { hidden_extension: Some("subnet_allocation"), ..Faults::default() });
        let quota = PortQuota::borrow(&lab);
        quota.set(1);
        names("", &[("extensions", "subnet_allocation"), ("quota", "1 ports")]).unwrap();
        quota.set(-1);
        lab.neutron().heal();

        let signal = |signal: &'static str, daemon: &'static str| {
            move || drop(cmd("sh -c").arg(format!("kill -s {signal} $(cat /log/node2-{daemon}.pid)")).run())
        };
        for daemon in ["ovn-controller", "ovsdb"] {
            lab.defer(signal("CONT", daemon));
            signal("STOP", daemon)();
        }
        // Neutron's agent_down_time is 75 seconds.
        within(180, "both see the node's switch fail", || {
            names("", &[("switches", "node2 is down"), ("agents", "node2")])
        });
        ["ovn-controller", "ovsdb"].into_iter().for_each(|daemon| signal("CONT", daemon)());
        await_healthy();
        eventually("the node serves again", || NODE2.wired_ports());
    }
}
