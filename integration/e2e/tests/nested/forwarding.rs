//! The address under which a VM forwards for outsiders.

use std::collections::BTreeMap;

use kuryr_integration::{
    Json, Lab,
    command::kuryr,
    env,
    kube::{self, KURYR},
    neutron,
    node::{NODE2, NODE3, await_forwarding},
    pod::HTTP_PORT,
    pool,
    vm::{self, MOST_PAIRS, Parent},
    wait::{check, eventually, such_that},
    web,
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn policy_does_not_take_a_vm_s_forwarding_address_for_the_node() {
        let lab = Lab::shared();
        let (address, ip) = (await_forwarding(NODE3.name, 1).remove(0), lab.start("server", NODE3).ip());
        eventually("the agent has put it on the link", || {
            such_that(NODE3.link("eth0"), |link| {
                link["addr_info"].items().iter().any(|it| it["local"] == address)
            })
        });
        let fetch =
            || NODE3.cmd("curl -fsS --max-time 3 --interface").arg(&address).arg(web::url(&ip, HTTP_PORT));
        eventually("the cloud carries packets from it", || fetch().attempt());

        lab.home().enforce("closed", json!({"podSelector": {}}));
        eventually("the pod is closed to it", || such_that(fetch().outcome().code, |code| *code == Some(28)));
        NODE3.reaches(&ip, "server");
        assert!(NODE2.cmd("curl -fsS --max-time 1").arg(web::url(&ip, HTTP_PORT)).attempt().is_err());
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_forwarding_address_waits_for_room_outlasts_its_ledger_and_goes_with_its_node() {
        let lab = Lab::exclusive();
        let parent =
            Parent::provide(&lab, &neutron::get("subnet", &env("LAB_NODE_SUBNET")), Some("10.250.0.204"));
        let mac = parent.port()["mac_address"].text().to_owned();
        let mut foreign = BTreeMap::from_iter((0..MOST_PAIRS).map(|n| (format!("192.0.2.{n}"), mac.clone())));
        parent.set_pairs(&foreign);
        vm::register(&lab, "crowded", "10.250.0.204", "nested-vlan");
        kube::await_event("the node", "involvedObject.name=crowded", &["ForwardingAddressFailed"], "pair");
        lab.pod("resident").on_unattended("crowded").create().port();

        foreign.pop_first();
        parent.set_pairs(&foreign);
        let address = await_forwarding("crowded", 1).remove(0);
        let mut all = foreign.clone();
        all.insert(address.clone(), mac);
        assert_eq!(parent.pairs(), all);
        let reservations =
            || neutron::port_ids("device_owner=compute:kuryr:forwarding&device_id=node:crowded");
        let reserved = such_that(reservations(), |ids| ids.len() == 1).unwrap();
        assert_eq!(neutron::get("port", &reserved[0])["fixed_ips"][0]["ip_address"], address);
        let (_, differences) = kuryr("audit").findings();
        assert!(differences.iter().all(|it| it["id"] != reserved[0]), "{differences:?}");

        parent.set_pairs(&foreign);
        pool::sweep_until("the pair is back", || such_that(parent.pairs(), |pairs| *pairs == all));
        kube::delete(&format!("{KURYR}/kuryrnodes/crowded"));
        assert_eq!(
            (await_forwarding("crowded", 1).remove(0), reservations()),
            (address.clone(), reserved.clone())
        );

        neutron::delete("port", &reserved[0]);
        pool::sweep_until("the VM may use only an address that is reserved for it", || {
            let new = neutron::get("port", &such_that(reservations(), |ids| ids.len() == 1)?[0]);
            let mut wanted = foreign.clone();
            wanted.insert(new["fixed_ips"][0]["ip_address"].text().to_owned(), all[&address].clone());
            such_that(parent.pairs(), |pairs| *pairs == wanted)
        });

        vm::unregister("crowded");
        eventually("the address is given up", || check(reservations().is_empty(), reservations()));
        assert_eq!(parent.pairs(), foreign);
    }
}
