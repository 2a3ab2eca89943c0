//! The steps of docs/migration.md.

use kuryr_integration::{
    Json,
    command::{cmd, kubectl, kuryr},
    kube::{self, KURYR},
    neutron,
    node::{NODE1, NODE2, Node},
    octavia,
    pod::Pod,
    wait::{check, such_that, within},
    web,
    workload::{AGENT, IPAM_PORT, LB, POLICY, WATCHER},
};
use serde_json::Value;

use crate::SLOW;

const OVERLAY: &str = "/data/kustomize/overlays/mine";
const PODS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector";

fn system(line: &str) -> String {
    kubectl("-n kube-system").words(line).run()
}

/// The items of `upgrade check`'s findings of one check and result.
pub fn listed(findings: &[Value], check: &str, result: &str) -> Vec<String> {
    let found = findings.iter().filter(|finding| finding["check"] == check && finding["result"] == result);
    found.flat_map(|finding| finding["items"].items()).map(|item| item.text().to_owned()).collect()
}

pub fn write_overlay() {
    let script = "cp -r ${0%/*}/takeover $0; cd $0
        kustomize edit set image kuryr=$(/lab/import)
        kubectl -n kube-system get configmap kuryr-config -o 'jsonpath={.data.kuryr\\.conf}' >kuryr.conf
        cmp kuryr.conf /data/kuryr.conf";
    cmd("sh -ec").arg(script).arg(OVERLAY).run();
    system("delete daemonset kuryr-cni-ds --cascade=orphan");
}

/// As if the original's controller ran somewhere that the manifests do not reach.
pub fn apply_and_see_it_refuse() {
    kubectl("apply -l app.kubernetes.io/component!=original -k").arg(OVERLAY).run();
    for service in [IPAM_PORT, LB, POLICY] {
        within(SLOW, &format!("{} waits for the original's end", service.component), || {
            let pods = such_that(service.pods(), |pods| pods.len() == 1)?;
            let host = such_that(pods[0].object()["status"]["hostIP"].clone(), Value::is_string)?;
            let (status, reasons) = web::get(host.text(), service.health_port, "/ready")?;
            check(status == 500 && reasons.contains("the original's controller is running"), reasons)
        });
    }
    let ours = ["kuryrnodes", "kuryrgroupsets"].map(|kind| kube::list(&format!("{KURYR}/{kind}")));
    assert!(ours.iter().all(Vec::is_empty), "{ours:?}");
}

pub fn apply() {
    kubectl("apply -k").arg(OVERLAY).run();
    kubectl("auth can-i patch networkpolicies --as system:serviceaccount:kube-system:kuryr-policy").run();
    for service in [WATCHER, IPAM_PORT, LB, POLICY] {
        service.await_ready();
    }
}

pub fn stop_the_original_s_controller() {
    system("scale deployment kuryr-controller --replicas 0");
    within(SLOW, "it has gone", || {
        such_that(kube::list(&format!("{PODS}=name=kuryr-controller")), Vec::is_empty)
    });
}

pub fn replace_daemon(node: Node) {
    let agent = AGENT.pod_on(node);
    assert!(!kube::is_ready(&agent.object()), "the agent runs beside the original's daemon");
    system(&format!("delete pod -l app=kuryr-cni --field-selector spec.nodeName={}", node.name));
    within(SLOW, "the agent is ready", || such_that(agent.object(), kube::is_ready));
}

/// Leaves them with the lab's logs.
pub fn keep_records(name: &str) {
    let kinds = "kuryrports,kuryrnetworks,kuryrloadbalancers,kuryrnetworkpolicies";
    let records = kubectl("get --all-namespaces -o json").arg(kinds).run();
    std::fs::write(format!("/log/records-{name}.json"), records).unwrap();
}

pub fn prepare_to_roll_back(nodes: &[Node]) {
    let refusal = kuryr("downgrade prepare --yes").attempt().unwrap_err();
    assert!(refusal.contains("still runs"), "{refusal}");
    system("scale deployments -l app.kubernetes.io/name=kuryr --replicas 0");
    system("delete daemonset kuryr-cni-ds");
    within(SLOW, "our pods have gone", || {
        let pods = kube::list(&format!("{PODS}=app.kubernetes.io/name=kuryr"));
        such_that(Vec::from_iter(pods.iter().map(Pod::from)), Vec::is_empty)
    });
    assert!(kuryr("downgrade prepare").run().ends_with("nothing has changed; add --yes"));
    // Each twice, as after a failure.
    for _ in 0..2 {
        kuryr("downgrade prepare --yes").run();
        // The DaemonSet has run on the hosts of a nested node too.
        for node in nodes.iter().chain([NODE1, NODE2].iter().filter(|it| !nodes.contains(it))) {
            node.cmd("/data/bin/kuryr downgrade node --yes --config-file /data/kuryr.conf").run();
        }
    }
    let handed_over = neutron::ports("status=ACTIVE").into_iter().chain(octavia::balancers(""));
    let is_marked = |it: &Value| {
        it["description"].text().starts_with("kuryr cluster=")
            && !it["device_owner"].text().starts_with("compute:kuryr:")
    };
    assert_eq!(
        Vec::from_iter(handed_over.filter(is_marked)),
        [Value::Null; 0],
        "purge would take these from the original"
    );
}

pub fn start_the_original_again() {
    kubectl("apply -f /data/original.yaml").run();
    kubectl("rollout status --timeout 4m -f /data/original.yaml").run();
}

/// It succeeds once the original has given every pod its own groups.
pub fn finish_rolling_back() {
    within(SLOW, "our groups can go", || kuryr("downgrade finish --yes").attempt());
}
