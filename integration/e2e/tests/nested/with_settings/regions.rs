//! A member's account on a cloud with several regions.

use std::net::TcpListener;

use kuryr_integration::{
    Lab, NEUTRON_PORT, OCTAVIA_PORT,
    client::Client,
    env, keystone,
    node::{NODE2, NODE3},
    service, workload,
};
use serde_json::json;

const REGION: &str = "RegionTwo";

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_member_uses_the_public_endpoints_of_its_region_and_makes_no_admin_call() {
        let lab = Lab::before_deploying();
        let silent = TcpListener::bind((env("CONTROL").as_str(), 0)).unwrap();
        silent.set_nonblocking(true).unwrap();
        let nowhere = silent.local_addr().unwrap().port();
        // Only this region leads to the proxies.
        keystone::provide(&lab, "region", json!({"id": REGION}));
        for (service, proxy) in [("network", NEUTRON_PORT), ("load-balancer", OCTAVIA_PORT)] {
            for (interface, port) in [("internal", nowhere), ("public", proxy), ("admin", nowhere)] {
                keystone::add_endpoint(&lab, service, REGION, interface, port);
            }
        }
        lab.defer_standard_deployment();
        let region = format!("neutron.region_name={REGION}");
        lab.deploy(&[&region, "neutron.endpoint_override=", "octavia_defaults.endpoint_override="]);
        let (to_neutron, to_octavia) = (lab.neutron().record(), lab.octavia().record());
        for workload in [workload::IPAM_PORT, workload::LB, workload::POLICY] {
            workload.restart();
        }

        let web = lab.service("web").public().create();
        lab.backend("a", NODE3);
        Client::on(NODE2).reaches(&web.ip, 80, &["a:7001"]);
        Client::outside().reaches(&web.await_published(), 80, &["a:7001"]);
        workload::sweep().unwrap();
        service::sweep().unwrap();

        let (to_neutron, to_octavia) = (to_neutron(), to_octavia());
        assert!(to_neutron.iter().any(|call| !call.new_ports().is_empty()), "{to_neutron:?}");
        let create = to_octavia.iter().find(|call| call.creates_balancer()).expect("a create in this region");
        let mut roles = keystone::roles_of(&create.token);
        roles.retain(|role| role != "reader"); // member implies it
        assert_eq!(roles, ["load-balancer_member", "member"]);
        let forbidden: Vec<_> =
            to_neutron.iter().chain(&to_octavia).filter(|call| call.was_forbidden()).collect();
        assert!(forbidden.is_empty(), "{forbidden:?}");
        silent.accept().expect_err("nothing calls an internal or admin endpoint");
    }
}
