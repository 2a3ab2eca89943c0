//! IPv6, with IPv4 and alone.

use std::net::Ipv6Addr;

use kuryr_integration::{
    Lab,
    annotation::FIXED_IP,
    client::Client,
    env,
    node::{NODE1, NODE2},
    wait::eventually,
};

/// How the addresses of the IPv6 pool begin.
const POOL: &str = "fd00:128:";

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn dual_stack_reaches_old_and_new_namespaces_and_services_of_either_family() {
        let lab = Lab::exclusive();
        let old = lab.home();
        let veteran = old.start("veteran", NODE1);
        let veterans_ip = veteran.serves();

        lab.deploy(&[
            &format!("namespace_subnet.pod_subnet_pool_v6={}", env("LAB_SUBNET_POOL_V6")),
            &format!("neutron_defaults.service_subnet_v6={}", env("LAB_SERVICE_SUBNET_V6")),
        ]);
        let new = lab.add_namespace(&[]);
        let both = lab.service("both").within(&new).families(&["IPv4", "IPv6"]).create();
        let only_v6 = lab.service("only-v6").within(&new).families(&["IPv6"]).create();
        let server = new.pod("a").on(NODE1).backend().create();
        old.first_network().status("secondSubnetId");
        eventually("the old network has a routed subnet of each family", || old.has_pieces([1, 2, 2]));
        let client = old.start("client", NODE2);

        for pod in [&server, &client] {
            let ips = pod.ips();
            assert!(ips.len() == 2 && ips[0].starts_with("10.") && ips[1].starts_with(POOL), "{ips:?}");
            pod.node().other().reaches(&ips[1], &pod.name);
        }
        new.has_pieces([1, 2, 2]).unwrap();
        client.reaches(&server);
        assert_eq!(veteran.ips(), [veterans_ip]);
        client.reaches(&veteran);
        for ip in [both.ips(), only_v6.ips()].concat() {
            Client::inside(&client).reaches(&ip, 80, &["a:7001"]);
        }
        assert_eq!(both.balancers().len(), 1, "{:?}", both.balancers());

        let chosen =
            Ipv6Addr::from_bits(server.ips()[1].parse::<Ipv6Addr>().unwrap().to_bits() ^ 1 << 40).to_string();
        let fixed = new.pod("fixed").on(NODE2).annotated(FIXED_IP, &chosen).create();
        let ips = fixed.ips();
        assert!(ips.len() == 2 && ips[1] == chosen, "{ips:?} lacks {chosen}");
        client.reaches(&fixed);

        new.delete();
        new.await_removed_whole();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pods_from_an_ipv6_pool_have_no_other_address() {
        let lab =
            Lab::with_settings(&[&format!("namespace_subnet.pod_subnet_pool={}", env("LAB_SUBNET_POOL_V6"))]);
        let (a, b) = (lab.start("a", NODE1), lab.add_namespace(&[]).start("b", NODE2));

        for pod in [&a, &b] {
            let ips = pod.ips();
            assert!(ips.len() == 1 && ips[0].starts_with(POOL), "{ips:?}");
            assert_eq!(Client::inside(pod).cmd("ip -4 -o address show dev eth0").run(), "");
            pod.serves();
        }
        a.reaches(&b);
    }
}
