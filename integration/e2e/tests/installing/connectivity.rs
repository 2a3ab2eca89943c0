//! `kuryr connectivity`, in a cluster that kubeadm has made, whole and broken.

use kuryr_integration::{
    Json,
    command::{cmd, kubectl},
    newcomer::kuryr,
    node::NODE1,
    wait::{eventually, such_that},
};
use serde_json::Value;

/// Gives the exit code, and each check that has not passed with its likely cause.
fn connectivity(flags: &str) -> (i32, Vec<String>) {
    let (code, all) = kuryr("connectivity").words(flags).findings();
    println!("{all:#?}");
    assert_eq!(all.len(), 9);
    let line = |it: &Value| format!("{}: {}", it["check"].text(), it["likelyCause"].text());
    (code, all.iter().filter(|it| it["result"] != "passed").map(line).collect())
}

fn namespaces() -> String {
    kubectl("get namespaces -o name -l kuryr.openstack.org/connectivity").run()
}

fn on_tunnels(actions: &str) {
    NODE1
        .cmd("ovs-ofctl add-flow br-phy")
        .arg(format!("priority=1000,udp,tp_dst=6081,actions={actions}"))
        .run();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_whole_cluster_passes_five_faults_are_each_named_and_nothing_is_left_even_after_ctrl_c() {
        cmd("/lab/deploy kubeadm --skip-phases=addon/kube-proxy").run();
        kubectl("rollout status deployment/coredns -n kube-system --timeout 2m").run();
        assert_eq!(connectivity(""), (0, vec![]));
        assert_eq!(namespaces(), "");

        let script = "set -m; /data/bin/kuryr connectivity & until kubectl get pods -A | grep -q ' far '; do sleep 1; done; kill -INT $!; wait $!";
        assert_eq!(cmd("bash -c").arg(script).outcome().code, Some(130));
        assert_eq!(namespaces(), "");

        kubectl("scale -n kube-system deployment/coredns deployment/kuryr-lb --replicas 0").run();
        NODE1.script("echo 0 >/proc/sys/net/ipv4/ip_forward").run();
        for flow in ["table=1,reg0=1,actions=drop", "table=1,priority=0,actions=NORMAL"] {
            NODE1.cmd("ovs-ofctl add-flow br-phy").arg(flow).run();
        }
        on_tunnels("check_pkt_larger(1200)->NXM_NX_REG0[0],resubmit(,1)");
        let names = |failures: &[String], check: &str, cause: &str| {
            assert!(
                failures.iter().any(|it| it.starts_with(check) && it.contains(cause)),
                "{check}: {failures:#?}"
            );
        };
        let (code, failures) = connectivity("--timeout 8s");
        assert_eq!((code, failures.len()), (1, 4), "{failures:#?}");
        names(&failures, "full-size packets", "MTU");
        names(&failures, "DNS", "no pod matches its selector k8s-app=kube-dns");
        names(&failures, "node port", "net.ipv4.ip_forward");
        names(&failures, "floating IP", "lb is not running");

        kubectl("create service nodeport open --tcp 80").run();
        kubectl("run open --image lab.test/busybox:1 -l app=open --command -- sleep inf").run();
        eventually("doctor names the forwarding too", || {
            such_that(kuryr("doctor").outcome().stdout, |it| it.contains("ip_forward"))
        });

        on_tunnels("drop");
        names(&connectivity("--timeout 8s --no-floating-ip").1, "pod to pod, across nodes", "tunnels");
        assert_eq!(namespaces(), "");
    }
}
