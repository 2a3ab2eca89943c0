//! Ingresses, Routes, their backends and certificates, and requests through the router.

use std::fs;

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::{cmd, kubectl},
    kube::{self, KURYR},
    namespace::Namespace,
    neutron,
    node::Node,
    octavia,
    pod::Pod,
    service,
    wait::{Seen, check, such_that, within},
};
use serde_json::{Value, json};
use tempfile::TempDir;

const CLASSES: &str = "/apis/networking.k8s.io/v1/ingressclasses";
/// Octavia takes each rule in a call of its own.
pub const PATIENCE: u64 = 240;

/// The KuryrRouter's spec now, or null.
pub fn record() -> Value {
    kube::get(&format!("{KURYR}/kuryrrouters/kuryr"))["spec"].take()
}

pub fn own_routers() -> Vec<Value> {
    octavia::balancers("name=kuryr-l7-router")
}

pub fn barbican_secrets() -> Vec<Value> {
    cmd("/lab/api key-manager /v1/secrets").json()["secrets"].items().to_vec()
}

/// When the test ends, takes away all that asks for a router, and checks that nothing of it is left.
pub fn defer_removal(lab: &Lab) {
    lab.defer(|| {
        kubectl("delete ingresses,routes --all --all-namespaces").run();
        let class = kube::get(&format!("{CLASSES}/kuryr"));
        kube::delete(&format!("{CLASSES}/kuryr"));
        within(PATIENCE, "nothing is left of the router", || {
            such_that(record(), |record| {
                record["certificates"].items().is_empty()
                    && record["backends"].as_object().is_none_or(|all| all.is_empty())
            })?;
            such_that(own_routers(), Vec::is_empty)?;
            such_that(neutron::floating_ips(), |ips| {
                ips.iter().all(|ip| !ip["description"].text().ends_with(" router"))
            })?;
            such_that(barbican_secrets(), Vec::is_empty)
        });
        kube::create(CLASSES, &json!({"metadata": {"name": "kuryr"}, "spec": class["spec"]}));
    });
}

/// A pod that answers any path on the port 7001 with its name, and a Service of that name, with `http` on 80.
/// The Service is headless, which spares the lab its load balancer.
pub fn backend(lab: &Lab, namespace: &Namespace, name: &str, node: Node) -> Pod {
    let ports = json!([{"name": "http", "port": 80, "targetPort": 7001}]);
    let service =
        lab.service(name).within(namespace).with("selector", json!({"app": name})).with("ports", ports);
    service.with("clusterIP", json!("None")).create();
    let serve = "echo E404:/www/index.html >/www/any.conf; httpd -p 7001 -h /www -c /www/any.conf";
    namespace.pod(name).on(node).labelled("app", name).beginning_with(serve).create()
}

pub fn to(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

/// Each path is `TYPE PATH SERVICE`.
pub fn rule(host: &str, paths: &[&str]) -> Value {
    let path = |text: &&str| {
        let [kind, path, service] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
        json!({"pathType": kind, "path": path, "backend": to(service)})
    };
    json!({"host": host, "http": {"paths": Value::from_iter(paths.iter().map(path))}})
}

/// An Ingress or a Route.
pub struct Routing {
    path: String,
    uid: String,
}

impl Routing {
    fn create(all: String, object: Value) -> Self {
        let created = kube::create(&all, &object);
        Self { path: format!("{all}/{}", kube::name(&created)), uid: kube::uid(&created).to_owned() }
    }

    /// Of our class, unless the spec names another.
    pub fn ingress(namespace: &Namespace, name: &str, mut spec: Value) -> Self {
        spec["ingressClassName"] = json!(spec["ingressClassName"].as_str().unwrap_or("kuryr"));
        let all = format!("/apis/networking.k8s.io/v1/namespaces/{}/ingresses", namespace.name);
        Self::create(all, json!({"metadata": {"name": name}, "spec": spec}))
    }

    pub fn route(namespace: &Namespace, name: &str, spec: Value) -> Self {
        let all = format!("/apis/route.openshift.io/v1/namespaces/{}/routes", namespace.name);
        Self::create(
            all,
            json!({"apiVersion": "route.openshift.io/v1", "kind": "Route", "metadata": {"name": name}, "spec": spec}),
        )
    }

    pub fn object(&self) -> Value {
        kube::get(&self.path)
    }

    /// A merge patch of the spec.
    pub fn change(&self, spec: Value) {
        kube::patch(&self.path, &json!({"spec": spec}));
    }

    pub fn delete(&self) {
        kube::delete(&self.path);
    }

    pub fn address(&self) -> Option<String> {
        self.object()["status"]["loadBalancer"]["ingress"][0]["ip"].as_str().map(String::from)
    }

    /// Gives a visitor from outside the cloud.
    #[track_caller]
    pub fn await_address(&self) -> Visitor {
        let address = within(PATIENCE, "the Ingress has an address", || self.address().ok_or("none".into()));
        Visitor { client: Client::outside(), address }
    }

    /// Waits for `True`, or for the reason of a refusal.
    #[track_caller]
    pub fn await_admission(&self, verdict: &str) {
        within(PATIENCE, &format!("the admission of {} is {verdict}", self.path), || {
            such_that(self.object()["status"].take(), |status| {
                let own = status["ingress"].items().iter().find(|entry| entry["routerName"] == "kuryr");
                own.is_some_and(|own| {
                    ["status", "reason"].iter().any(|field| own["conditions"][0][field] == verdict)
                })
            })
        });
    }

    #[track_caller]
    pub fn warns(&self, reason: &str, text: &str) {
        kube::await_event(
            &self.path,
            &format!("involvedObject.uid={},type=Warning", self.uid),
            &[reason],
            text,
        );
    }
}

/// A self-signed certificate and its key.
pub struct Certificate(TempDir);

impl Certificate {
    /// With a key in PKCS #8.
    pub fn ecdsa(host: &str) -> Self {
        Self::issue(host, "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256")
    }

    /// `keygen` is the `openssl` command that makes its key.
    pub fn issue(host: &str, keygen: &str) -> Self {
        let certificate = Self(TempDir::new().unwrap());
        fs::write(certificate.file("key"), cmd("openssl").words(keygen).run() + "\n").unwrap();
        let files = format!("-key {} -out {}", certificate.file("key"), certificate.file("crt"));
        cmd(&format!("openssl req -x509 -subj /CN=e2e -addext subjectAltName=DNS:{host} {files}")).run();
        certificate
    }

    fn file(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn pem(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap()
    }

    pub fn store(&self, namespace: &Namespace, name: &str) {
        set_secret(namespace, name, &self.pem("crt"), &self.pem("key"));
    }
}

pub fn set_secret(namespace: &Namespace, name: &str, certificate: &str, key: &str) {
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": name},
        "stringData": {"tls.crt": certificate, "tls.key": key},
    });
    kubectl("apply -f - -n").arg(&namespace.name).input(secret).run();
}

pub struct Visitor {
    pub client: Client,
    pub address: String,
}

impl Visitor {
    /// The backend's name, or else the status and any redirect. `target` is a host and a path. With a
    /// certificate it speaks HTTPS, and trusts no other.
    pub fn ask(&self, target: &str, trusted: Option<&Certificate>) -> Seen<String> {
        let (host, path) = target.split_at(target.find('/').unwrap());
        let curl =
            self.client.cmd("curl -sS --globoff --max-time 3 -w").arg("\n%{http_code} %{redirect_url}");
        let page = match trusted {
            None => curl.arg("-H").arg(format!("Host: {host}")).arg(format!("http://{}{path}", self.address)),
            Some(certificate) => curl
                .words(&format!("--cacert {} --connect-to ::{}:", certificate.file("crt"), self.address))
                .arg(format!("https://{target}")),
        };
        let page = page.attempt()?;
        let (body, status) = page.rsplit_once('\n').unwrap_or(("", &page));
        Ok(if ["200", "404"].contains(&status) { body.trim() } else { status }.to_owned())
    }

    /// Succeeds if each target gives its answer.
    pub fn gets(&self, answers: &[(&str, &str)], trusted: Option<&Certificate>) -> Seen {
        answers.iter().try_for_each(|(target, answer)| {
            let found = self.ask(target, trusted).map_err(|failure| format!("{target}: {failure}"))?;
            check(found == *answer, format_args!("{target} gives {found:?}, not {answer:?}"))
        })
    }

    #[track_caller]
    pub fn awaits(&self, answers: &[(&str, &str)], trusted: Option<&Certificate>) {
        within(PATIENCE, &format!("the router answers {answers:?}"), || self.gets(answers, trusted));
    }
}

/// Waits until lb is at rest, and checks that comparing all with the cloud then changes nothing anywhere.
#[track_caller]
pub fn assert_second_reconcile_writes_nothing(lab: &Lab) {
    let router = record()["loadBalancerId"].text().to_owned();
    within(PATIENCE, "the router is at rest", || {
        let state =
            || such_that(octavia::get("loadbalancer", &router), |it| it["provisioning_status"] == "ACTIVE");
        let before = state()?;
        service::sweep()?;
        such_that(state()?, |after| *after == before)
    });
    let versions = || {
        let objects = kubectl("get ingresses,routes,kuryrrouters --all-namespaces -o json").json();
        Vec::from_iter(objects["items"].items().iter().map(|it| it["metadata"]["resourceVersion"].clone()))
    };
    let (before, calls) = ((versions(), barbican_secrets()), lab.octavia().record());
    service::sweep().unwrap();
    assert!(calls().iter().any(|call| call.path.contains("/rules")), "the sweep has not read the rules");
    assert!(!calls().iter().any(|call| call.is_write()), "{:?}", calls());
    assert_eq!((versions(), barbican_secrets()), before);
}
