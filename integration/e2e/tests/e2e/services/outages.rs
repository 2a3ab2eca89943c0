//! Octavia fails or is slow, or lb is down.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kubectl,
    node::{NODE1, NODE2},
    octavia,
    pool::{self, State},
    proxy::{Call, OctaviaFaults},
    service,
    wait::{check, eventually, such_that, throughout},
    web,
    workload::{self, LB, WORKLOADS, Workload},
};

/// The default of `[octavia_defaults] max_concurrent_requests`.
const MOST_IN_FLIGHT: usize = 4;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_has_one_load_balancer_after_a_lost_reply_or_a_crash_in_the_create() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        lab.backend("a", NODE1);
        let writes = lab.octavia().record_writes();
        let created = || writes().iter().filter(|call| call.creates_balancer() && call.succeeded()).count();

        lab.octavia().inject(OctaviaFaults { replies_to_lose: 1, ..OctaviaFaults::default() });
        let lost = lab.service("lost").create();
        lost.converges(&["TCP:80 a:7001"]);

        lab.octavia().inject(OctaviaFaults { withhold_replies: true, ..OctaviaFaults::default() });
        let crashed = lab.service("crashed").create();
        eventually("lb has asked for the second", || {
            check(
                writes().iter().any(|call| call.creates_balancer() && call.mentions(&crashed.uid)),
                writes(),
            )
        });
        LB.pods().iter().for_each(Workload::kill);
        lab.octavia().heal();
        workload::await_all();
        crashed.converges(&["TCP:80 a:7001"]);

        service::sweep().unwrap();
        let vm = Client::vm(&lab);
        for service in [lost, crashed] {
            vm.reaches(&service.ip, 80, &["a:7001"]);
            assert_eq!(octavia::balancers(&format!("name={}", service.key())).len(), 1);
        }
        assert_eq!(created(), 2, "{:?}", writes());
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_stuck_load_balancer_gets_an_event_holds_up_no_other_and_catches_up() {
        let lab = Lab::exclusive();
        let a = lab.backend("a", NODE1);
        let stuck = lab.service("stuck").create();
        let tree = stuck.converges(&["TCP:80 a:7001"]);
        lab.octavia().inject(OctaviaFaults { stuck: tree.ids(), ..OctaviaFaults::default() });
        let client = Client::vm(&lab);

        lab.backend("b", NODE2);
        let other = lab.service("other").create();
        client.reaches(&other.ip, 80, &["a:7001", "b:7001"]);
        a.select(false);
        client.reaches(&other.ip, 80, &["b:7001"]);
        other.remove();
        stuck.warns("KuryrLoadBalancerStuck", &[tree.id(), "PENDING_UPDATE"]);
        client.reaches(&stuck.ip, 80, &["a:7001"]);

        lab.octavia().heal();
        assert_eq!(stuck.converges(&["TCP:80 b:7001"]).id(), tree.id());
        client.reaches(&stuck.ip, 80, &["b:7001"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn with_octavia_down_pods_start_and_lb_lives_and_its_backlog_floods_nothing() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        pool::settle_with_pools(&lab);
        let (processes, lb) = (WORKLOADS.map(Workload::containers), LB.pods().remove(0));
        let (calls, to_neutron) = (lab.octavia().record(), lab.neutron().record());
        for _ in 0..10 {
            web::healthy(lb.node().address, LB.health_port).unwrap();
        }
        assert!(
            calls().is_empty() && to_neutron().is_empty(),
            "probes call {:?} {:?}",
            calls(),
            to_neutron()
        );

        lab.octavia().take_down();
        let backlog: Vec<_> =
            (0..MOST_IN_FLIGHT + 2).map(|n| lab.service(&format!("web-{n}")).create()).collect();
        lab.backend("a", NODE1);
        backlog[0].warns("KuryrEnsureLBError", &["Octavia", "503"]);
        let log = kubectl("logs --tail 200 -n kube-system").arg(&lb.name).run();
        assert!(
            log.lines().any(|line| line.to_lowercase().contains("octavia") && line.contains("503")),
            "{log}"
        );
        assert_eq!(web::get(lb.node().address, LB.health_port, "/alive").unwrap().0, 200);

        lab.octavia().heal();
        service::sweep().unwrap();
        let vm = Client::vm(&lab);
        for service in &backlog {
            vm.reaches(&service.ip, 80, &["a:7001"]);
        }
        let calls = calls();
        let in_flight = |call: &Call| calls.iter().filter(|other| other.overlaps_start_of(call)).count();
        let most = calls.iter().map(in_flight).max().unwrap();
        assert!((2..=MOST_IN_FLIGHT).contains(&most), "{most} calls at once");
        assert_eq!(WORKLOADS.map(Workload::containers), processes, "nothing restarts");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pods_start_with_octavia_or_lb_down_but_not_on_the_address_of_a_member() {
        let lab = Lab::exclusive();
        let old = lab.backend("old", NODE1);
        let (port, web) = (old.port(), lab.service("web").create());
        web.converges(&["TCP:80 old:7001"]);
        let still_cooling = |heir: &str| {
            assert_ne!(lab.start(heir, NODE1).serves(), port.ip());
            throughout(4, "the member's port is cooling", || {
                such_that(pool::state_of(&port.id), |state| *state == Some(State::Cooling)).map(drop)
            });
            assert_eq!(web.member_addresses(), [port.ip()]);
        };

        lab.octavia().take_down();
        old.remove();
        still_cooling("without-octavia");

        let lb = LB.stop(&lab);
        lab.octavia().heal();
        still_cooling("without-lb");
        Client::vm(&lab).fetch(&web.ip, 80).expect_err("a new pod has the old one's traffic");

        lb.start();
        eventually("the port is free", || {
            such_that(pool::state_of(&port.id), |state| *state != Some(State::Cooling))
        });
        let members: Vec<_> = web.tree().unwrap().members().map(|m| m["address"].text().to_owned()).collect();
        assert!(members.is_empty(), "the port is free before its member has gone: {members:?}");
    }
}
