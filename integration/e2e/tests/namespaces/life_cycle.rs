//! A namespace's network comes with its first pod, and goes with the namespace.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    env, kube, neutron,
    node::{NODE1, NODE2, NODES},
    pool,
    wait::{eventually, such_that},
    workload,
};

#[test]
#[ignore = "needs the lab"]
fn the_first_pods_make_one_routed_network_that_carries_a_service_and_goes_whole() {
    let lab = Lab::shared();
    let (shop, bank) = (lab.add_namespace(&[]), lab.add_namespace(&[]));
    // The Service is there before any network is.
    let web = lab.service("web").within(&shop).create();
    let (server, twin) = (shop.pod("a").on(NODE1).backend().create(), shop.start("twin", NODE2));
    let client = bank.start("client", NODE2);

    for (namespace, pod) in [(&shop, &server), (&shop, &twin), (&bank, &client)] {
        pod.serves();
        namespace.first_network().hosts(pod);
    }
    for namespace in [&shop, &bank] {
        namespace.has_pieces([1, 1, 1]).unwrap();
        assert_eq!(namespace.first_network().status("routerId"), env("LAB_ROUTER"));
        let subnet = namespace.made("subnet").remove(0);
        assert!(subnet["subnetpool_id"] == env("LAB_SUBNET_POOL"), "{subnet}");
        lab.operator().owns(&subnet);
    }
    twin.reaches(&server);
    twin.reaches(&client);
    client.reaches(&server);
    Client::inside(&client).reaches(&web.ip, 80, &["a:7001"]);
    Client::inside(&client).reaches_api_server();

    let subnets = [&shop, &bank].map(|namespace| namespace.first_network().await_routed());
    let foreign = neutron::port(&lab, &bank.first_network().status("netId"));
    let foreign = foreign["id"].text();
    shop.delete();
    bank.delete();

    // A namespace that is being deleted admits no Event, so this one may be anywhere.
    kube::await_event("the cluster", "reason=KuryrNetworkInUse", &["KuryrNetworkInUse"], foreign);
    assert_eq!(neutron::port_ids(&format!("id={foreign}")), [foreign]);
    neutron::delete("port", foreign);
    shop.await_removed_whole();
    bank.await_removed_whole();
    assert!(web.balancers().is_empty(), "{:?}", web.balancers());
    eventually("no ledger lists their ports", || {
        such_that(pool::all_ports(), |ports| {
            !ports.iter().any(|port| subnets.iter().any(|id| port.is_on(id)))
        })
    });
}

mod slow {
    use kuryr_integration::{command::cmd, wait::throughout};

    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_waits_until_its_gateway_answers() {
        let lab = Lab::shared();
        let namespace = lab.add_namespace(&[]);
        namespace.start("first", NODE1).serves();
        let network = namespace.first_network();
        let (switch, gateway) = (format!("neutron-{}", network.status("netId")), network.address(1));
        // Neutron would mend a link to the router that was cut here, so an ACL hides the gateway instead.
        let acl =
            |verb| cmd(&format!("ovn-nbctl --wait=hv {verb} {switch} from-lport 32767 arp.tpa=={gateway}"));
        acl("acl-add").arg("drop").run();

        let pod = namespace.pod("second").on(NODE1).create();
        // The Event comes when the first ADD gives up, after a minute.
        throughout(50, "it waits", || {
            such_that(pod.object()["status"].take(), |it| it["phase"] == "Pending").map(drop)
        });
        pod.is_held_back(&["KuryrGatewaySilent"], &gateway);

        acl("acl-del").run();
        pod.serves();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn namespaces_without_an_ordinary_pod_take_nothing_from_the_pool() {
        let lab = Lab::shared();
        let namespaces: Vec<_> = (0..24).map(|_| lab.add_namespace(&[])).collect();
        let on_hosts: Vec<_> = NODES
            .into_iter()
            .zip(&namespaces)
            .map(|(node, namespace)| namespace.pod("host").on(node).host_network().create())
            .collect();
        for pod in &on_hosts {
            assert_eq!(pod.ip(), pod.node().address);
        }

        // Kuryr has seen all the above by the time that this one runs.
        namespaces[0].start("ordinary", NODE1).serves();
        workload::sweep().unwrap();

        namespaces[0].has_pieces([1, 1, 1]).unwrap();
        let networks = neutron::list("network", "fields=name");
        for namespace in &namespaces[1..] {
            assert!(
                !networks.iter().any(|network| network["name"].text().ends_with(&namespace.name)),
                "{networks:?}"
            );
            assert_eq!(namespace.network_names(), [""; 0], "the KuryrNetworks of {}", namespace.name);
        }
    }
}
