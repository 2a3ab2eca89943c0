//! Failing closed: during an edit, and while the policy service is down.

use kuryr_integration::{
    Lab,
    pool::{self, State},
    wait::{check, eventually, such_that, throughout},
    workload::POLICY,
};
use serde_json::json;

use super::{
    specs::{all, host, ingress, pods},
    world::{OUTSIDE, TCP_1, UDP_1, World},
};

fn edits_lose_no_connection(world: &World) {
    let by_label = json!([{"from": [{"podSelector": pods("c")}], "ports": [{"port": 7001}]}]);
    let policy = world.case("the first version", ingress(pods("a"), by_label.clone()), |from, to, port| {
        to != "xa" || from == "xc" && port == TCP_1
    });
    let connections = world.client("xc").keep_connecting(world.ip("xa"), 7001);

    let range = json!([{"from": [host(world.ip("xc"))], "ports": [{"port": 7001, "endPort": 7002}]}]);
    world.case("the second version", ingress(pods("a"), range), |from, to, port| {
        to != "xa" || from == "xc" && port != UDP_1
    });
    connections.assert_none_lost("a change of rules");

    let old = policy.group_id();
    world.namespace("x").set_policy("case", ingress(all(), by_label));
    eventually("a new group has replaced the old", || {
        // Neither version admits this.
        world.client("xb").is_shut_out(world.ip("xa"), 7001).unwrap();
        such_that(policy.groups(), |groups| {
            !groups.is_empty() && groups.iter().all(|group| group["id"] != old)
        })
    });
    world.shows("the third version", |from, to, port| to == OUTSIDE || from == "xc" && port == TCP_1);
    connections.assert_none_lost("a change of group");
}

fn an_outage_opens_nothing(lab: &Lab, world: &mut World) {
    let spec = ingress(all(), json!([{"from": [{"podSelector": pods("c")}]}]));
    let policy = world.case("that one peer is admitted", spec, |from, to, _| to == OUTSIDE || from == "xc");
    let stopped = POLICY.stop(lab);

    let peer = world.leave("xc");
    let freed = peer.port();
    peer.remove();
    // A port cools for three seconds in any case.
    throughout(4, "the freed port stays unused", || {
        such_that(pool::state_of(&freed.id), |state| *state == Some(State::Cooling)).map(drop)
    });
    world.start("xd");
    assert_ne!(world.ip("xd"), freed.ip());
    world.client("xd").reaches(world.ip("xd"), 7001, &["xd:7001"]);
    world.client("xb").is_shut_out(world.ip("xd"), 7001).unwrap();
    world.client("xd").is_shut_out(world.ip("xa"), 7001).unwrap();

    stopped.start();
    eventually("the freed port is let go", || {
        let state = pool::state_of(&freed.id);
        check(state != Some(State::Cooling), state)
    });
    such_that(policy.rules_naming(freed.ip()), Vec::is_empty).expect("no rule names the freed address");
    world.start("xc");
    world.shows("that the pods have caught up", |from, to, _| to == OUTSIDE || from == "xc");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn an_edit_loses_no_connection_and_an_outage_opens_nothing() {
        let lab = Lab::exclusive();
        let mut world = World::of(&lab, &["xa", "xb", "xc"]);
        edits_lose_no_connection(&world);
        an_outage_opens_nothing(&lab, &mut world);
    }
}
