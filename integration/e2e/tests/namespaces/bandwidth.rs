//! The bandwidth annotations, as Neutron QoS.

use kuryr_integration::{
    Json, Lab,
    annotation::{EGRESS_BANDWIDTH, FIXED_IP, INGRESS_BANDWIDTH},
    client::Client,
    neutron,
    node::NODE1,
    pod::{HTTP_PORT, Pod},
    pool,
    wait::{eventually, such_that},
    web,
};

const LIMITS: [(&str, &str); 2] = [(INGRESS_BANDWIDTH, "4M"), (EGRESS_BANDWIDTH, "2M")];

/// The ID of the QoS policy on the pod's port; empty if there is none.
fn policy_of(pod: &Pod) -> String {
    neutron::get("port", &pod.port().id)["qos_policy_id"].text().to_owned()
}

/// Sends what takes four seconds at the rate. A burst may save one of them; an unlimited transfer takes a few
/// milliseconds. A busy machine only makes it slower, so there is no upper bound.
#[track_caller]
fn is_limited(from: &Pod, to: &Pod, kbps: u32) {
    from.exec(&format!("dd if=/dev/zero of=/www/large bs=1000 count={}", 4 * kbps / 8)).run();
    let url = web::url(&from.ip(), HTTP_PORT) + "large";
    let download = Client::inside(to).cmd("curl -fsS -o /dev/null -w %{time_total}").arg(url);
    eventually(&format!("a transfer from {} to {} takes two seconds or more", from.name, to.name), || {
        such_that(download.attempt()?, |seconds| seconds.parse::<f64>().is_ok_and(|seconds| seconds >= 2.0))
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn limits_slow_both_directions_follow_a_live_change_and_end_with_the_pod() {
        let lab = Lab::shared();
        let limited = LIMITS.iter().fold(lab.pod("limited"), |pod, (key, rate)| pod.annotated(key, rate));
        let (limited, peer) = (limited.on(NODE1).create(), lab.start("peer", NODE1));
        let ip = limited.serves();
        peer.serves();

        let id = eventually("the port has a policy", || such_that(policy_of(&limited), |id| !id.is_empty()));
        let policy = neutron::qos_policy(&id).expect("the port's policy");
        for (direction, kbps) in [("ingress", 4000), ("egress", 2000)] {
            let mut rules = policy["rules"].items().iter();
            assert!(rules.any(|rule| rule["direction"] == direction && rule["max_kbps"] == kbps), "{policy}");
        }
        assert_eq!(policy_of(&peer), "");
        is_limited(&peer, &limited, 4000);
        is_limited(&limited, &peer, 2000);

        for (key, rate) in LIMITS {
            peer.annotate(key, Some(rate));
        }
        eventually("pods with equal limits share a policy", || such_that(policy_of(&peer), |now| *now == id));
        for (key, _) in LIMITS {
            peer.annotate(key, None);
        }
        eventually("the live pod has no policy", || such_that(policy_of(&peer), String::is_empty));

        // By its address, the next pod gets the same port if that is reused at all.
        limited.remove();
        let heir = lab.pod("heir").on(NODE1).annotated(FIXED_IP, &ip).create();
        assert_eq!(heir.serves(), ip);
        assert_eq!(policy_of(&heir), "");
        pool::sweep_until("the unused policy is gone", || {
            such_that(neutron::qos_policy(&id), Option::is_none)
        });
    }
}
