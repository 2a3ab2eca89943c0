//! The floating IPs of LoadBalancer Services.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    env, neutron,
    node::NODE1,
    proxy::Faults,
    service::{self, Service},
    wait::{check, eventually, such_that},
    workload::{self, LB, Workload},
};
use serde_json::{Value, json};

/// Those that Kuryr has allocated for the Service.
fn allocated(service: &Service) -> Vec<Value> {
    let description = format!("kuryr_lb {}", service.mark());
    neutron::floating_ips().into_iter().filter(|ip| ip["description"] == description).collect()
}

/// Those that lead to the Service, whoever made them.
fn attached(service: &Service) -> Vec<Value> {
    neutron::floating_ips().into_iter().filter(|ip| ip["fixed_ip_address"] == service.ip).collect()
}

#[test]
#[ignore = "needs the lab"]
fn a_floating_ip_works_once_published_and_is_withheld_while_source_ranges_cannot_hold() {
    let lab = Lab::shared();
    lab.backend("a", NODE1);
    let ranges = json!(["203.0.113.0/24"]);
    let web = lab.service("web").public().with("loadBalancerSourceRanges", ranges.clone()).create();

    web.warns("KuryrFloatingIPWithheld", &[]);
    Client::vm(&lab).reaches(&web.ip, 80, &["a:7001"]);
    assert_eq!((web.published(), attached(&web)), (None, vec![]));

    web.change(json!({"loadBalancerSourceRanges": null}));
    let address = web.await_published();
    assert_eq!(Client::outside().fetch(&address, 80).unwrap(), "a:7001");
    assert_eq!(allocated(&web)[0]["floating_network_id"], env("LAB_PUBLIC_NET"));

    web.change(json!({"loadBalancerSourceRanges": ranges}));
    eventually("the Service is closed again", || {
        such_that((web.published(), attached(&web)), |now| *now == (None, vec![]))?;
        let reply = Client::outside().fetch(&address, 80);
        check(reply.is_err(), reply)
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_service_has_one_address_after_a_crash_and_only_the_allocated_one_is_released() {
        let lab = Lab::exclusive();
        lab.backend("a", NODE1);
        let users = neutron::floating_ip(&lab, "the user's");
        let calls = lab.neutron().record();
        lab.neutron().inject(Faults { withhold_floating_ip_replies: true, ..Faults::default() });
        let any = lab.service("any").public().create();
        let chosen =
            lab.service("chosen").public().with("loadBalancerIP", users["floating_ip_address"].clone());
        let chosen = chosen.create();
        eventually(
            "Neutron has allocated one address and attached the other, and lb knows of neither",
            || {
                let done = |method| {
                    calls()
                        .iter()
                        .any(|call| call.method == method && call.mentions("floatingips") && call.succeeded())
                };
                check(done("POST") && done("PUT"), calls())
            },
        );
        assert_eq!([any.published(), chosen.published()], [None, None]);

        lab.neutron().heal();
        LB.pods().iter().for_each(Workload::kill);

        for service in [&any, &chosen] {
            let address = service.await_published();
            assert_eq!(Client::outside().fetch(&address, 80).unwrap(), "a:7001");
            let attached = attached(service);
            assert!(attached.len() == 1 && attached[0]["floating_ip_address"] == address, "{attached:?}");
        }
        workload::await_all();
        assert_eq!(chosen.published().unwrap(), users["floating_ip_address"]);
        assert_eq!([allocated(&any).len(), allocated(&chosen).len()], [1, 0]);
        for (service, method) in [(&any, "pool"), (&chosen, "user")] {
            eventually("the record says whose the address is", || {
                such_that(service.record(), |now| {
                    now["status"]["service_pub_ip_info"]["alloc_method"] == method
                })
            });
        }

        for service in [&any, &chosen] {
            service.change(json!({"type": "ClusterIP", "loadBalancerIP": null}));
        }
        eventually("the allocated address is released, and the user's detached", || {
            such_that([allocated(&any), attached(&chosen)], |left| left.iter().all(Vec::is_empty))
        });
        Client::vm(&lab).reaches(&any.ip, 80, &["a:7001"]);

        any.change(json!({"type": "LoadBalancer"}));
        chosen.change(json!({"type": "LoadBalancer", "loadBalancerIP": users["floating_ip_address"]}));
        any.await_published();
        chosen.await_published();
        chosen.delete();
        any.remove();
        chosen.remove();
        assert_eq!(allocated(&any), [Value::Null; 0]);
        let kept = neutron::get("floatingip", users["id"].text());
        assert!(kept["port_id"].is_null() && kept["description"] == users["description"], "{kept}");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn another_class_or_an_address_in_use_leaves_a_service_with_its_cluster_ip_only() {
        let lab = Lab::shared();
        lab.backend("a", NODE1);
        let of_class =
            |name, class| lab.service(name).public().with("loadBalancerClass", json!(class)).create();
        let (theirs, ours) =
            (of_class("theirs", "example.test/other"), of_class("ours", "openstack.org/kuryr"));
        let address = ours.await_published();
        assert_eq!(Client::outside().fetch(&address, 80).unwrap(), "a:7001");

        let second = lab.service("second").public().with("loadBalancerIP", json!(address)).create();

        second.warns("KuryrFloatingIPError", &[&address]);
        service::sweep().unwrap();
        let vm = Client::vm(&lab);
        for service in [&theirs, &second] {
            vm.reaches(&service.ip, 80, &["a:7001"]);
            assert_eq!((service.published(), attached(service), allocated(service)), (None, vec![], vec![]));
        }
        second.remove();
        assert_eq!(attached(&ours)[0]["floating_ip_address"], address);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn external_svc_subnet_decides_where_a_floating_ip_comes_from() {
        const CIDR: &str = "192.168.78.0/24";
        let lab = Lab::exclusive();
        let second = json!({
            "network_id": env("LAB_PUBLIC_NET"),
            "ip_version": 4,
            "cidr": CIDR,
            "gateway_ip": null,
            "enable_dhcp": false,
        });
        let second = neutron::provide(&lab, "subnet", second);
        cmd(&format!("ip route add {CIDR} dev mgmt")).run();
        lab.defer(|| drop(cmd("ip route delete").arg(CIDR).run()));
        lab.deploy(&[&format!("neutron_defaults.external_svc_subnet={}", second["id"].text())]);
        let calls = lab.neutron().record();

        let web = lab.service("web").public().create();
        lab.backend("a", NODE1);

        let address = web.await_published();
        assert!(address.starts_with("192.168.78."), "{address} is not in {CIDR}");
        // Left to itself, Neutron might have chosen the same subnet.
        let asks =
            calls().iter().any(|call| call.writes_to("/floatingips") && call.mentions(second["id"].text()));
        assert!(asks, "{:?}", calls());
        Client::outside().reaches(&address, 80, &["a:7001"]);
    }
}
