//! Readiness gates, which keep a rollout from outrunning Octavia.

use std::{
    collections::BTreeSet,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use kuryr_integration::{
    Json, Lab,
    command::{cmd, kubectl},
    kube,
    node::{NODE1, NODE2},
    pod::{HTTP_PORT, Pod},
    proxy::OctaviaFaults,
    service::Service,
    wait::{Seen, check, eventually, such_that, throughout, within},
    web,
    workload::LB,
};
use serde_json::{Value, json};

const GATE: &str = "openstack.org/kuryr-load-balancer-member";
const TIMEOUT: &str = "KuryrReadinessGateTimeout";

fn has_gate(pod: &Value) -> bool {
    pod["spec"]["readinessGates"] == json!([{"conditionType": GATE}])
}

fn condition(pod: &Value, name: &str) -> Value {
    pod["status"]["conditions"].items().iter().find(|it| it["type"] == name).cloned().unwrap_or_default()
}

/// Whether a new pod with this label would get the gate.
fn would_gate(lab: &Lab, key: &str, value: &str) -> bool {
    let pod = lab.pod("trial").labelled(key, value).0;
    has_gate(&kubectl("create --dry-run=server -o json -f -").input(pod).json())
}

#[track_caller]
fn await_gating(lab: &Lab, key: &str, value: &str, wanted: bool) {
    eventually("the API server knows whom to gate", || check(would_gate(lab, key, value) == wanted, !wanted));
}

/// Starts a backend, and waits until only the gate keeps it unready.
#[track_caller]
fn held_backend(lab: &Lab, name: &str) -> Pod {
    let pod = lab.pod(name).on(NODE2).backend().labelled("name", name).create();
    eventually("its containers are ready", || {
        such_that(pod.object(), |now| condition(now, "ContainersReady")["status"] == "True")
    });
    throughout(3, "the gate keeps it unready", || {
        such_that(pod.object(), |now| !kube::is_ready(now)).map(drop)
    });
    pod
}

/// Waits until the pod is ready, and gives the reason for which its gate opened.
#[track_caller]
fn await_open(pod: &Pod) -> String {
    let ready = eventually("the pod is ready", || such_that(pod.object(), kube::is_ready));
    condition(&ready, GATE)["reason"].text().to_owned()
}

fn public(lab: &Lab, name: &str, key: &str, value: &str) -> Service {
    let service = lab.service(name).public().with("selector", json!({key: value})).create();
    service.await_published();
    await_gating(lab, key, value, true);
    service
}

/// Twenty requests a second while `work` runs, each on a new connection. Gives the answers.
fn under_load(address: &str, work: impl FnOnce()) -> Vec<Seen<String>> {
    let (running, ended) = mpsc::channel::<()>();
    let start = Instant::now();
    let fetch = move || {
        let sent = start.elapsed();
        match web::get(address, 80, "/") {
            // TCP repeats a lost SYN after a second, and that may find another backend.
            Ok((200, name)) if start.elapsed() - sent < Duration::from_secs(2) => Ok(name.trim().to_owned()),
            other => Err(format!("from {sent:.1?} to {:.1?}: {other:?}", start.elapsed())),
        }
    };
    thread::scope(|scope| {
        let client = scope.spawn(move || {
            let mut requests = Vec::new();
            while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                requests.push(scope.spawn(fetch));
            }
            requests.into_iter().map(|request| request.join().unwrap()).collect()
        });
        // Dropped also if `work` panics.
        let running = running;
        work();
        drop(running);
        client.join().unwrap()
    })
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn ten_replicas_roll_behind_a_floating_ip_with_a_five_second_pre_stop_and_no_request_fails() {
        let lab = Lab::exclusive();
        let mut template = lab
            .pod("web")
            .with("terminationGracePeriodSeconds", json!(30))
            .with_container("lifecycle", json!({"preStop": {"sleep": {"seconds": 5}}}))
            .with_container("readinessProbe", json!({"tcpSocket": {"port": HTTP_PORT}, "periodSeconds": 1}))
            .0;
        template["metadata"] = json!({"labels": {"app": "web", "version": "old"}});
        let template = json!({"metadata": template["metadata"], "spec": template["spec"]});
        let spec = json!({"replicas": 10, "selector": {"matchLabels": {"app": "web"}}, "template": template});
        let all = format!("/apis/apps/v1/namespaces/{}/deployments", lab.namespace);
        kube::create(&all, &json!({"metadata": {"name": "web"}, "spec": spec}));
        let deployment = format!("{all}/web");
        lab.defer(move || kube::delete(&all));
        let rolled_out = |version: &str| {
            within(300, &format!("ten pods are ready, all {version}"), || {
                let pods = kube::list(&format!("/api/v1/namespaces/{}/pods", lab.namespace));
                let is_done =
                    |pod: &&Value| pod["metadata"]["labels"]["version"] == version && kube::is_ready(pod);
                let counts = (pods.len(), pods.iter().filter(is_done).count());
                check(counts == (10, 10), counts).map(|()| pods)
            })
        };
        rolled_out("old");
        let web = lab.service("web").public().with("selector", json!({"app": "web"}));
        let address =
            web.with("ports", json!([{"port": 80, "targetPort": HTTP_PORT}])).create().await_published();
        await_gating(&lab, "app", "web", true);

        let (start, mut pods) = (Instant::now(), Vec::new());
        let answers = under_load(&address, || {
            kube::patch(
                &deployment,
                &json!({"spec": {"template": {"metadata": {"labels": {"version": "new"}}}}}),
            );
            pods = rolled_out("new");
        });

        let failed = Vec::from_iter(answers.iter().filter_map(|answer| answer.as_ref().err()));
        println!("{} of {} requests failed in {:.1?}", failed.len(), answers.len(), start.elapsed());
        assert!(failed.is_empty(), "{failed:#?}");
        let answered = BTreeSet::from_iter(answers.iter().flatten().map(String::as_str));
        for pod in &pods {
            assert_eq!(condition(pod, GATE)["reason"], "Member", "{pod}");
            assert!(answered.contains(kube::name(pod)), "{} is not among {answered:?}", kube::name(pod));
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn only_the_backends_of_a_floating_ip_get_the_gate_and_it_opens_once_every_load_balancer_has_them() {
        let lab = Lab::exclusive();
        LB.scale(&lab, 2);
        lab.service("inner").with("selector", json!({"name": "inner"})).create();
        let (first, second) =
            (public(&lab, "first", "selected", "true"), public(&lab, "second", "name", "a"));
        assert!(!would_gate(&lab, "name", "inner") && !would_gate(&lab, "selected", "false"));
        let stuck = second.converges(&["TCP:80"]).ids();
        lab.octavia().inject(OctaviaFaults { stuck, ..Default::default() });

        let pod = held_backend(&lab, "a");
        eventually("the first has vouched for it", || {
            such_that(condition(&pod.object(), GATE), |gate| {
                gate["message"] == "first" && gate["status"] == "False"
            })
        });
        lab.octavia().heal();

        assert_eq!(await_open(&pod), "Member");
        for service in [&first, &second] {
            service.has(&["TCP:80 a:7001"]).unwrap();
            service.change(json!({"type": "ClusterIP"}));
        }
        eventually("the API server calls no webhook", || {
            let path =
                "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/kuryr-readiness-gate";
            such_that(kube::get(path), |stored| stored.is_object() && stored["webhooks"].is_null())
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn with_octavia_or_lb_down_a_gate_opens_at_its_deadline_or_as_soon_as_its_service_goes() {
        let lab = Lab::with_settings(&["lb.readiness_gate_timeout=20"]);
        let web = public(&lab, "web", "selected", "true");
        lab.octavia().take_down();

        let pod = held_backend(&lab, "octavia-down");
        assert_eq!(await_open(&pod), "Timeout");
        pod.event(TIMEOUT);

        let pod = held_backend(&lab, "lb-down");
        let lb = LB.stop(&lab);
        assert_eq!(await_open(&pod), "Timeout");
        pod.event(TIMEOUT);
        assert!(!has_gate(&lab.backend("ungated", NODE1).object()));

        lab.octavia().heal();
        lb.start();
        await_gating(&lab, "selected", "true", true);
        lab.octavia().take_down();
        let pod = held_backend(&lab, "orphan");
        web.delete();
        assert_eq!(await_open(&pod), "NoLoadBalancer");
    }
}

#[test]
#[ignore = "needs the lab"]
fn the_webhook_takes_3_mib_and_hangs_up_on_more_and_on_a_caller_that_stays_silent() {
    let lab = Lab::shared();
    // The webhook has no certificate until some Service needs it.
    public(&lab, "web", "selected", "true");
    let address = format!("{}:9651", LB.pods()[0].node().address);
    let call = |bytes: usize| {
        let review = json!({"request": {"uid": "u", "object": {"spec": {}}}}).to_string();
        let padded = review.clone() + &" ".repeat(bytes - review.len());
        cmd(&format!("curl -fsSk -H Expect: --data-binary @- https://{address}/")).input(padded).attempt()
    };
    assert!(eventually("it answers", || call(3 << 20)).contains("JSONPatch"));
    call((3 << 20) + 1).unwrap_err();
    // It ends well only if the other end closes.
    cmd(&format!("timeout 30 socat -u TCP:{address} -")).run();
}
