//! `kuryr status` under the faults of docs/failures.md.

use std::{collections::BTreeSet, fs};

use kuryr_integration::{
    Lab,
    command::{cmd, kubectl, kuryr},
    kube::{self, KURYR},
    neutron,
    node::NODE1,
    pool,
    proxy::Faults,
    wait::{eventually, such_that},
    workload::{self, IPAM_PORT, LB, POLICY, Workload},
};
use serde_json::json;

use super::{await_well, status_says};

type Cause = fn(&Lab);

/// Each by the start of its row.
const FAULTS: [(&str, Cause); 11] = [
    ("A replica is stopped", replica_stopped),
    ("A replica is frozen", replica_frozen),
    ("A reply is lost", reply_lost),
    ("Neutron, Octavia or Keystone is down", cloud_down),
    ("Somebody changes one of our resources", port_deleted),
    ("A namespace vanishes", namespace_vanished),
    ("The API server lists nothing", nothing_listed),
    ("etcd is wiped", many_orphans),
    ("A task that calls Neutron", call_hangs),
    ("The API server is down", api_server_down),
    ("etcd is restored", etcd_restored),
];

fn replica_stopped(lab: &Lab) {
    let stopped = LB.stop(lab);
    status_says(&["lb: it is set to run no pod"]);
    stopped.start();
    await_well();
    Workload::signal(&POLICY.pods()[0], "SIGKILL");
    status_says(&["policy: "]);
}

fn replica_frozen(_: &Lab) {
    let pod = POLICY.pods().remove(0);
    Workload::signal(&pod, "SIGSTOP");
    status_says(&["policy: 0 of 1 pods are ready"]);
    Workload::signal(&pod, "SIGCONT");
}

/// The pod waits until the port has been found, and no longer.
fn reply_lost(lab: &Lab) {
    lab.neutron().inject(Faults { replies_to_lose: 1, ..Faults::default() });
    lab.start("unanswered", NODE1).serves();
}

fn cloud_down(lab: &Lab) {
    lab.neutron().inject(Faults { down: true, ..Faults::default() });
    let pod = lab.start("outage", NODE1);
    status_says(&["ipam-port: the last call to neutron failed", "503", "/outage waits for a port"]);
    lab.neutron().heal();
    pod.serves();
}

fn call_hangs(lab: &Lab) {
    lab.neutron().inject(Faults { withhold_replies: true, ..Faults::default() });
    let pod = lab.start("hanging", NODE1);
    status_says(&["/hanging waits for a port"]);
    lab.neutron().heal();
    IPAM_PORT.restart();
    pod.serves();
}

fn port_deleted(lab: &Lab) {
    let pod = lab.start("robbed", NODE1);
    pod.active_record();
    neutron::delete("port", &pod.port().id);
    kuryr("sweep").run();
    status_says(&["/robbed waits for its deletion: its port is gone"]);
    pod.remove();
}

fn namespace_vanished(lab: &Lab) {
    let namespace = lab.add_namespace(&[]);
    namespace.start("a", NODE1).serves();
    let (name, stopped) = (&namespace.name, IPAM_PORT.stop(lab));
    namespace.delete();
    let emptied = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "spec": {"finalizers": []}});
    kubectl(&format!("replace -f - --raw /api/v1/namespaces/{name}/finalize")).input(emptied).run();
    namespace.await_gone();
    status_says(&[&format!("namespace {name} waits for a namespace of this name")]);
    kubectl("create namespace").arg(name).run();
    stopped.start();
    namespace.delete();
    eventually("its records go", || {
        such_that(kube::list(&format!("{KURYR}/namespaces/{name}/kuryrnetworks")), Vec::is_empty)
    });
}

fn nothing_listed(_: &Lab) {
    let script = "import http.server as h, json\n\
        class Empty(h.BaseHTTPRequestHandler):\n def do_GET(self):\n  self.send_response(200); self.end_headers()\n  \
        self.wfile.write(json.dumps({'metadata': {'resourceVersion': '1'}, 'items': []}).encode())\n\
        h.HTTPServer(('127.0.0.1', 18443), Empty).serve_forever()";
    let (_server, file) = (cmd("python3 -c").arg(script).spawn(), tempfile::NamedTempFile::new().unwrap());
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:18443"}}],
    });
    fs::write(&file, config.to_string()).unwrap();
    eventually("status refuses the lists", || {
        such_that(kuryr("status --kubeconfig").arg(file.path().display()).outcome(), |it| {
            !it.success && it.stderr.contains("lists no namespace")
        })
    });
}

/// What a wiped etcd leaves in the cloud.
fn many_orphans(_: &Lab) {
    (0..3).for_each(|_| drop(neutron::create("port", neutron::marked_port(&kube::cluster_id(), "vanished"))));
    eventually("the sweep asks", || {
        such_that(kuryr("sweep").outcome(), |it| it.stderr.contains("held back"))
    });
    status_says(&["ipam-port: ", "orphans are not deleted"]);
    kuryr("sweep --max-orphans 50").attempt().ok();
    eventually("the orphans are gone", || kuryr("sweep").attempt());
}

fn api_server_down(_: &Lab) {
    std::thread::scope(|scope| {
        scope.spawn(|| cmd("/lab/upset kill kube-apiserver 3").run());
        status_says(&["cannot list"]);
    });
}

fn etcd_restored(lab: &Lab) {
    cmd("/lab/etcd save").run();
    cmd("/lab/etcd restore").run();
    NODE1.restart_kubelet();
    await_well();
    lab.start("afterwards", NODE1).serves();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_documented_fault_shows_while_it_lasts_and_no_longer() {
        let page = fs::read_to_string("docs/failures.md").unwrap();
        let rows = page
            .lines()
            .skip_while(|line| !line.starts_with("|---"))
            .skip(1)
            .take_while(|line| line.starts_with('|'));
        let known =
            rows.map(|row| FAULTS.iter().position(|(start, _)| row[2..].starts_with(start)).expect(row));
        assert_eq!(BTreeSet::from_iter(known).len(), FAULTS.len());

        let lab = Lab::with_settings(&["kubernetes.max_orphans=2"]);
        pool::drain(&lab, &[NODE1]);
        await_well();
        for (fault, cause) in FAULTS {
            println!("--- {fault}");
            cause(&lab);
            await_well();
        }
        workload::await_all();
    }
}
