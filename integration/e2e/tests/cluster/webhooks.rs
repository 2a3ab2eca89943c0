//! Admission webhooks that run in pods.

use kuryr_integration::{
    Lab,
    client::Client,
    command::{cmd, kubectl},
    env, kube,
    node::NODE1,
    wait::{eventually, such_that},
};
use serde_json::json;
use tempfile::TempDir;

use crate::machine::{forward, host_port};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// The lab's API server is on no node. This lends it node1's port, as if it ran there.
fn put_api_server_on_node1(lab: &Lab) {
    forward(NODE1);
    let route = format!("10.96.0.0/17 via {}", NODE1.address);
    let rule = format!("ip saddr {} oifname kuryr0 snat to {}", env("CONTROL"), host_port(NODE1).address);
    let table =
        format!("table ip lab {{ chain out {{ type nat hook postrouting priority srcnat; {rule}; }}; }}");
    NODE1.cmd("nft").arg(table).run();
    cmd("ip route add").words(&route).run();
    lab.defer(move || {
        cmd("ip route delete").words(&route).run();
        NODE1.cmd("nft delete table ip lab").run();
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_webhook_on_updates_that_must_not_fail_is_installed_called_and_replaced_under_its_name() {
        let lab = Lab::shared();
        put_api_server_on_node1(&lab);
        let (files, namespace) = (TempDir::new().unwrap(), &lab.namespace);
        let [certificate, key] = ["crt", "key"].map(|name| files.path().join(name).display().to_string());
        cmd(&format!(
            "openssl req -x509 -newkey ed25519 -noenc -subj /CN=hook -out {certificate} -keyout {key}"
        ))
        .words(&format!("-addext subjectAltName=DNS:hook.{namespace}.svc"))
        .run();
        let webhook = json!({
            "name": "hook.lab.test",
            "failurePolicy": "Fail",
            "timeoutSeconds": 3,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods", "services"]}],
            "clientConfig": {
                "service": {"namespace": namespace, "name": "hook"},
                "caBundle": cmd("base64 -w0").arg(&certificate).run(),
            },
        });
        kube::create(CONFIGURATIONS, &json!({"metadata": {"name": namespace}, "webhooks": [webhook]}));
        let path = format!("{CONFIGURATIONS}/{namespace}");
        lab.defer(move || kube::delete(&path));
        lab.service("hook").with("ports", json!([{"port": 443, "targetPort": 8443}])).create();

        // The second has the first's name, as in a StatefulSet, so it cannot come before that has gone.
        for round in ["first", "second"] {
            let pod = lab.pod("hook").on(NODE1).backend().create();
            pod.serves();
            eventually("the pod has its finalizer", || such_that(pod.has_finalizer(), |has| *has));
            let update = kubectl(&format!("label pod hook -n {namespace} round={round}"));
            assert!(update.attempt().unwrap_err().contains("failed calling webhook"));
            let server = Client::inside(&pod)
                .cmd(&format!("python3 integration/e2e/tests/cluster/webhook.py {certificate} {key}"));
            let server = server.spawn();
            eventually("the webhook admits the update", || update.attempt());
            server.await_log(&format!("{} asks about hook", host_port(NODE1).address));
            drop(server);
            pod.remove();
        }
    }
}
