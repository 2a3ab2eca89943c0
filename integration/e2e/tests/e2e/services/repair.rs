//! Load balancers that fail, vanish, or cannot be made.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    env, neutron,
    node::{NODE1, NODE2},
    octavia::{self, Tree},
    service::{self, Service},
    wait::{check, eventually, such_that, within},
};
use serde_json::{Value, json};

const WHOLE: [&str; 1] = ["TCP:80 a:7001"];

/// Sweeps until the Service serves again, and neither Octavia nor the record has any of these IDs.
#[track_caller]
fn rebuilt_without(vm: &Client, web: &Service, former: &[String]) -> Tree {
    let tree = service::sweep_until(&format!("the Service is whole without {former:?}"), || {
        let (tree, record) = (web.has(&WHOLE)?, web.record().to_string());
        let ids = tree.ids();
        check(former.iter().all(|id| !ids.contains(id) && !record.contains(id)), (&ids, &record))?;
        check(ids.iter().all(|id| record.contains(id)), (&ids, &record)).map(|()| tree)
    });
    vm.reaches(&web.ip, 80, &["a:7001"]);
    tree
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn whatever_goes_to_error_and_serves_no_more_is_rebuilt_on_the_same_address() {
        let lab = Lab::exclusive();
        lab.backend("a", NODE1);
        let vm = Client::vm(&lab);
        // What a create leaves that fails before lb has recorded it.
        lab.octavia().take_down();
        let web = lab.service("web").create();
        let mut fields = octavia::marked(&web.key(), &web.mark());
        fields["vip_address"] = json!(web.ip);
        let failed = octavia::create(&lab, fields);
        octavia::ruin("load_balancer", &failed);
        lab.octavia().heal();
        let mut tree = rebuilt_without(&vm, &web, &[failed]);

        // In the order of `Tree::ids`, in which each part holds those after it.
        for (depth, table) in ["load_balancer", "listener", "pool"].into_iter().enumerate() {
            let ids = tree.ids();
            octavia::ruin(table, &ids[depth]);
            // A pool can outlive its listener.
            let former = if table == "listener" { &ids[depth..=depth] } else { &ids[depth..] };
            tree = rebuilt_without(&vm, &web, former);
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn what_is_in_error_or_stuck_but_serves_loses_no_connection_and_is_rebuilt_only_for_a_change() {
        let lab = Lab::exclusive();
        // Beside the VM: in the lab, a new link can cost a packet that is in the tunnel.
        lab.backend("a", NODE2);
        let (vm, web) = (Client::vm(&lab), lab.service("web").create());
        let ids = web.converges(&WHOLE).ids();
        vm.reaches(&web.ip, 80, &["a:7001"]);
        let stream = vm.keep_connecting(&web.ip, 80);
        for (table, id) in ["listener", "pool", "member"].into_iter().zip(&ids[1..]) {
            octavia::fail(table, id);
            assert_eq!(service::sweep_until("it is ACTIVE again", || web.has(&WHOLE)).ids(), ids, "{table}");
        }
        octavia::set("listener", &ids[1], "provisioning_status = 'PENDING_UPDATE'");
        service::sweep().unwrap();
        let b = lab.backend("b", NODE2);
        assert_eq!(within(90, "the members follow", || web.has(&["TCP:80 a:7001 b:7001"])).id(), ids[0]);

        octavia::fail("load_balancer", &ids[0]);
        let writes = lab.octavia().record_writes();
        service::sweep().unwrap();
        web.warns("KuryrLoadBalancerFailed", &[&ids[0]]);
        service::sweep().unwrap();
        assert!(writes().is_empty(), "{:?}", writes());
        stream.assert_none_lost("the failures");
        b.select(false);
        rebuilt_without(&vm, &web, &ids);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn what_is_deleted_in_octavia_comes_back_and_does_not_hold_up_a_deletion() {
        let lab = Lab::exclusive();
        lab.backend("a", NODE1);
        let vm = Client::vm(&lab);
        let web = lab.service("web").create();
        let [balancer, listener, pool, member] = web.converges(&WHOLE).ids().try_into().unwrap();

        octavia::delete(&format!("pools/{pool}/members/{member}"));
        rebuilt_without(&vm, &web, &[member]);

        octavia::delete(&format!("listeners/{listener}"));
        rebuilt_without(&vm, &web, &[listener]);
        let pools = octavia::get("loadbalancer", &balancer)["pools"].take();
        assert_eq!(pools.items().len(), 1, "{pools}");

        octavia::delete_balancer(&balancer);
        let tree = rebuilt_without(&vm, &web, &[balancer]);

        octavia::delete_balancer(tree.id());
        web.remove();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_vip_port_of_a_failed_create_is_cleared_away_and_a_strangers_port_is_not() {
        let lab = Lab::exclusive();
        lab.backend("a", NODE1);
        let vm = Client::vm(&lab);
        lab.octavia().take_down();
        let (web, blocked) = (lab.service("web").create(), lab.service("blocked").create());
        let network = neutron::get("subnet", &env("LAB_SERVICE_SUBNET"))["network_id"].take();
        let fields =
            json!({"name": "stranger", "network_id": network, "fixed_ips": [{"ip_address": blocked.ip}]});
        let stranger = neutron::create("port", fields)["id"].text().to_owned();
        let created = stranger.clone();
        lab.defer(move || neutron::delete("port", &created));
        // Octavia refuses a pool with no name only after it has made the VIP port.
        let pool = json!({"protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"});
        let listener = json!({"protocol": "TCP", "protocol_port": 80, "default_pool": pool});
        octavia::request(json!({"vip_address": web.ip, "listeners": [listener]})).attempt().unwrap_err();
        let on = |service: &Service| neutron::port_ids(&format!("fixed_ips=ip_address={}", service.ip));
        let leftover = on(&web);
        assert_eq!(leftover.len(), 1, "the failed create has left no port");

        lab.octavia().heal();

        rebuilt_without(&vm, &web, &leftover);
        assert_ne!(on(&web), leftover);
        blocked.warns("KuryrEnsureLBError", &[&blocked.ip]);
        eventually("ListServices names the problem", || {
            such_that(blocked.summary()?, |summary| !summary["problem"].text().is_empty())
        });
        assert_eq!(on(&blocked), [stranger]);
        assert_eq!(blocked.balancers(), [Value::Null; 0]);
    }
}
