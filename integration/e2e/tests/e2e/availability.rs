//! The component `ha`.

use kuryr_integration::{
    Lab,
    command::kubectl,
    kube,
    node::{NODE1, NODES, Pings},
    pod::Pod,
    pool,
    wait::{eventually, such_that},
    workload::{self, IPAM_PORT, LB, POLICY, WATCHER, Workload},
};
use serde_json::json;

const BUDGETS: &str = "/apis/policy/v1/namespaces/kube-system/poddisruptionbudgets";

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn two_replicas_outlast_a_frozen_holder_a_drain_and_a_rollout_of_everything() {
        let lab = Lab::with_settings(&["+ha", "kubernetes.controller_ha=true"]);
        lab.defer(|| {
            kube::delete(BUDGETS);
            // The scheduler takes five minutes to retry a pod that only others' anti-affinity has kept off.
            kubectl("scale deployments -n kube-system -l app.kubernetes.io/name=kuryr --replicas 1").run();
            workload::await_all();
        });
        for workload in [WATCHER, IPAM_PORT, LB, POLICY] {
            let pods = workload.pods();
            assert!(pods.len() == 2 && pods[0].node() != pods[1].node(), "{pods:?}");
        }
        let pings = Pings::start(NODE1, &lab.start("steady", NODE1).serves());

        // Whichever replica holds the nodes, each is frozen once.
        for (round, frozen) in IPAM_PORT.pods().iter().enumerate() {
            Workload::signal(frozen, "SIGSTOP");
            let pods = NODES.map(|node| lab.start(&format!("{}-{round}", node.name), node));
            let addresses = pods.each_ref().map(Pod::serves);
            Workload::signal(frozen, "SIGCONT");
            workload::await_all();
            pool::sweep_until("every port is accounted for", pool::accounted_for);
            assert_eq!(pods.map(|pod| pod.port().ip().to_owned()), addresses);
        }

        eventually("the budget allows one eviction", || {
            such_that(kube::get(&format!("{BUDGETS}/kuryr-watcher")), |it| {
                it["status"]["disruptionsAllowed"] == 1
            })
        });
        let evict = |pod: &Pod| {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
            kubectl("create -f - --raw").arg(format!("{}/eviction", pod.path())).input(eviction).attempt()
        };
        // Its successor can start nowhere, so the budget stays used up.
        let watchers = WATCHER.pods();
        let node = watchers[0].node().name;
        lab.defer(move || drop(kubectl("uncordon").arg(node).run()));
        kubectl("cordon").arg(node).run();
        evict(&watchers[0]).unwrap();
        assert!(evict(&watchers[1]).unwrap_err().contains("disruption budget"));
        kubectl("uncordon").arg(node).run();

        kubectl("rollout restart deployments,daemonsets -n kube-system -l app.kubernetes.io/name=kuryr")
            .run();
        lab.start("meanwhile", NODE1).serves();
        kubectl(
        "rollout status deployments,daemonsets -n kube-system -l app.kubernetes.io/name=kuryr --timeout 2m",
    )
    .run();
        pings.assert_none_lost();
    }
}
