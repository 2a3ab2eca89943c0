//! Test pods. Each serves its own name over HTTP.

use serde_json::{Value, json};

use crate::{
    Json,
    client::Client,
    command::{Cmd, kubectl},
    kube::{self, KURYR},
    node::Node,
    pool::{self, Port, State},
    wait::{check, eventually, such_that},
};

pub const HTTP_PORT: u16 = 8080;
pub const FINALIZER: &str = "kuryr.openstack.org/pod-finalizer";

/// A pod's manifest.
#[must_use]
pub struct PodSpec(pub Value);

impl PodSpec {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{"name": "main", "image": "lab.test/busybox:1", "imagePullPolicy": "Never"}],
            },
        }))
        .serving("TERM")
    }

    /// The container ends well on `signal`. As the first process, it ignores the others.
    fn serving(self, signal: &str) -> Self {
        self.script(&format!(
            "trap 'exit 0' {signal}; hostname >/www/index.html; httpd -p {HTTP_PORT} -h /www; sleep inf & wait"
        ))
    }

    fn script(mut self, script: &str) -> Self {
        self.0["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
        self
    }

    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = json!(value);
        self
    }

    pub fn labelled(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = json!(value);
        self
    }

    /// Its container starts this shell command before anything else, and does not wait for it.
    pub fn beginning_with(self, command: &str) -> Self {
        let script = format!("( {command} ) & {}", self.0["spec"]["containers"][0]["command"][2].text());
        self.script(&script)
    }

    /// Its TCP `containerPorts`.
    pub fn declaring(self, ports: &[u16]) -> Self {
        self.with_container("ports", ports.iter().map(|port| json!({"containerPort": port})).collect())
    }

    pub fn on(self, node: Node) -> Self {
        self.with("nodeName", json!(node.name))
    }

    pub fn host_network(self) -> Self {
        self.with("hostNetwork", json!(true)).script("trap 'exit 0' TERM; sleep inf & wait")
    }

    /// Runs once, and outlasts its deletion, until [`Pod::finish`].
    pub fn until_finished(self) -> Self {
        self.serving("USR1")
            .with("restartPolicy", json!("Never"))
            .with("terminationGracePeriodSeconds", json!(120))
    }

    /// For a node that has no kubelet to keep it ready.
    pub fn on_unattended(self, node: &str) -> Self {
        self.with("nodeName", json!(node)).with("tolerations", json!([{"operator": "Exists"}]))
    }

    /// Kubelet waits for a volume and makes no sandbox, so that a test can play the runtime.
    pub fn without_sandbox(mut self) -> Self {
        self.0["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "absent", "mountPath": "/absent"}]);
        self.with("volumes", json!([{"name": "absent", "configMap": {"name": "absent"}}]))
    }

    /// The scheduler leaves it alone.
    pub fn gated(self) -> Self {
        self.with("schedulingGates", json!([{"name": "lab.test/gate"}]))
    }

    pub fn create(self) -> Pod {
        let path = format!("/api/v1/namespaces/{}/pods", self.0["metadata"]["namespace"].text());
        Pod::from(&kube::create(&path, &self.0))
    }
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    node: String,
}

impl From<&Value> for Pod {
    fn from(object: &Value) -> Self {
        Self {
            namespace: object["metadata"]["namespace"].text().to_owned(),
            name: kube::name(object).to_owned(),
            uid: kube::uid(object).to_owned(),
            node: object["spec"]["nodeName"].text().to_owned(),
        }
    }
}

impl Pod {
    pub fn node(&self) -> Node {
        Node::named(&self.node)
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    /// The pod of this name now, or null.
    pub fn object(&self) -> Value {
        kube::get(&self.path())
    }

    pub fn has_finalizer(&self) -> bool {
        self.object()["metadata"]["finalizers"].items().contains(&json!(FINALIZER))
    }

    pub fn record_path(&self) -> String {
        format!("{KURYR}/namespaces/{}/kuryrports/{}", self.namespace, self.name)
    }

    /// The KuryrPort of this name now, or null.
    pub fn record(&self) -> Value {
        kube::get(&self.record_path())
    }

    /// Waits until the pod's KuryrPort shows an active interface.
    #[track_caller]
    pub fn active_record(&self) -> Value {
        eventually(&format!("{} has an active KuryrPort", self.name), || {
            such_that(self.record(), |record| {
                record["spec"]["podUid"] == self.uid && vif(record)["active"] == true
            })
        })
    }

    /// Waits until the pod runs.
    #[track_caller]
    pub fn ip(&self) -> String {
        let status = eventually(&format!("{} runs", self.name), || {
            such_that(self.object()["status"].clone(), |now| {
                now["phase"] == "Running" && now["podIP"].is_string()
            })
        });
        status["podIP"].text().to_owned()
    }

    /// Waits until the pod runs, and gives its address of each family.
    #[track_caller]
    pub fn ips(&self) -> Vec<String> {
        self.ip();
        let object = self.object();
        object["status"]["podIPs"].items().iter().map(|entry| entry["ip"].text().to_owned()).collect()
    }

    /// Waits until both run, and this pod gets the other's page from each of its addresses.
    #[track_caller]
    pub fn reaches(&self, other: &Self) {
        let client = Client::inside(self);
        for ip in other.ips() {
            client.reaches(&ip, HTTP_PORT, &[&other.name]);
        }
    }

    /// Waits until the pod runs and answers the other worker, and gives its address.
    #[track_caller]
    pub fn serves(&self) -> String {
        let ip = self.ip();
        self.node().other().reaches(&ip, &self.name);
        ip
    }

    /// The ports that the ledgers give to this pod now.
    pub fn held_ports(&self) -> Vec<Port> {
        pool::all_ports()
            .into_iter()
            .filter(|port| port.state == State::Held && port.holder.uid == self.uid)
            .collect()
    }

    /// Waits until the pod holds one port for its main interface.
    #[track_caller]
    pub fn port(&self) -> Port {
        let what = format!("{} holds one port", self.name);
        let main = || self.held_ports().into_iter().filter(|port| port.holder.interface.is_empty());
        eventually(&what, || such_that(main().collect::<Vec<_>>(), |ports| ports.len() == 1)).remove(0)
    }

    pub fn exec(&self, line: &str) -> Cmd {
        kubectl(&format!("exec -n {} {} -- {line}", self.namespace, self.name))
    }

    #[track_caller]
    pub fn pings(&self, ip: &str) {
        eventually(&format!("{} pings {ip}", self.name), || self.exec("ping -c 1 -W 2").arg(ip).attempt());
    }

    /// Attempts that reached the pod and found its queue full. busybox queues nine, and starves on a busy host.
    pub fn overflows(&self) -> usize {
        let table = self.exec("grep TcpExt /proc/net/netstat").run();
        let (names, values) = table.split_once('\n').expect("two lines");
        let mut counters = names.split(' ').zip(values.split(' '));
        counters
            .find(|(name, _)| *name == "ListenOverflows")
            .and_then(|(_, n)| n.parse().ok())
            .expect("a count")
    }

    /// Waits for an Event about the pod.
    #[track_caller]
    pub fn event(&self, reason: &str) -> Value {
        self.await_event(&[reason], "")
    }

    #[track_caller]
    pub fn await_event(&self, reasons: &[&str], text: &str) -> Value {
        kube::await_event(&self.name, &format!("involvedObject.uid={}", self.uid), reasons, text)
    }

    /// Waits for a Warning that has one of the reasons and names the cause, and checks that the pod waits.
    #[track_caller]
    pub fn is_held_back(&self, reasons: &[&str], cause: &str) {
        let event = self.await_event(reasons, cause);
        let status = &self.object()["status"];
        let waits = status["phase"] == "Pending" && status["podIP"].is_null();
        assert!(waits && event["type"] == "Warning", "{} has {status} after {event}", self.name);
    }

    /// Sets or removes an annotation.
    pub fn annotate(&self, key: &str, value: Option<&str>) {
        kube::patch(&self.path(), &json!({"metadata": {"annotations": {key: value}}}));
    }

    /// Sets or removes a label.
    pub fn label(&self, key: &str, value: Option<&str>) {
        kube::patch(&self.path(), &json!({"metadata": {"labels": {key: value}}}));
    }

    /// Waits until the pod has the annotation.
    #[track_caller]
    pub fn annotation(&self, key: &str) -> String {
        let all = eventually(&format!("{} has the annotation {key}", self.name), || {
            such_that(self.object()["metadata"]["annotations"].clone(), |all| all[key].is_string())
        });
        all[key].text().to_owned()
    }

    /// Ends the container of a pod made with [`PodSpec::until_finished`].
    pub fn finish(&self) {
        // The container's end may take `kill` with it, so its status says nothing.
        self.exec("kill -USR1 1").outcome();
    }

    /// Does not wait.
    pub fn delete(&self) {
        kube::delete(&self.path());
    }

    /// Deletes it, and plays the kubelet that confirms its end.
    pub fn delete_without_kubelet(&self) {
        kube::delete(&format!("{}?gracePeriodSeconds=0", self.path()));
    }

    /// Takes the pod out of the API at once, as an impatient user does.
    pub fn force_delete(&self) {
        kube::delete(&format!("{}?gracePeriodSeconds=0", self.path()));
        kube::patch(&self.path(), &json!({"metadata": {"finalizers": null}}));
        eventually("the pod is out of the API", || such_that(self.object(), Value::is_null));
    }

    /// Waits until the pod has neither a port nor a KuryrPort.
    #[track_caller]
    pub fn await_released(&self) {
        eventually(&format!("the port of {} is released", self.name), || {
            such_that(self.held_ports(), Vec::is_empty)?;
            such_that(self.record(), |record| record["spec"]["podUid"] != self.uid)
        });
    }

    /// Waits until nothing is left of the pod in the API.
    #[track_caller]
    pub fn await_gone(&self) {
        eventually(&format!("{} is gone", self.name), || {
            let object = self.object();
            check(kube::uid(&object) != self.uid, &object["metadata"])
        });
        self.await_released();
    }

    #[track_caller]
    pub fn remove(&self) {
        self.delete();
        self.await_gone();
    }
}

/// The fields of the main interface in a KuryrPort.
pub fn vif(record: &Value) -> &Value {
    &record["status"]["vifs"]["eth0"]["vif"]["versioned_object.data"]
}
