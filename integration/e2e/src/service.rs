//! Test Services, their backends, and the lb service that serves them.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::kubectl,
    kube::{self, KURYR},
    namespace::Namespace,
    node::Node,
    octavia::{self, Tree},
    pod::{Pod, PodSpec},
    wait::{Seen, check, eventually, such_that, within},
    workload::{LB, grpc},
};

impl PodSpec {
    /// Services select it, and it answers `NAME:PORT` over HTTP on the ports 7001 to 7003.
    pub fn backend(mut self) -> Self {
        let name = kube::name(&self.0).to_owned();
        self.0["metadata"]["labels"] = json!({"selected": "true"});
        let script = &mut self.0["spec"]["containers"][0]["command"][2];
        *script = json!(format!(
            "for port in 7001 7002 7003; do
               mkdir /www/$port; echo {name}:$port >/www/$port/index.html; httpd -p $port -h /www/$port
             done; {}",
            script.text()
        ));
        self
    }

    pub fn with_container(mut self, field: &str, value: Value) -> Self {
        self.0["spec"]["containers"][0][field] = value;
        self
    }
}

impl Pod {
    /// Whether Services select this backend.
    pub fn select(&self, selected: bool) {
        kube::patch(&self.path(), &json!({"metadata": {"labels": {"selected": selected.to_string()}}}));
    }
}

impl Lab {
    /// Starts a backend, and waits until it is ready and answers.
    #[track_caller]
    pub fn backend(&self, name: &str, node: Node) -> Pod {
        let pod = self.pod(name).on(node).backend().create();
        pod.serves();
        eventually("the backend is ready", || such_that(pod.object(), kube::is_ready));
        pod
    }

    /// One that goes when the test ends.
    pub fn service(&self, name: &str) -> ServiceSpec<'_> {
        ServiceSpec { lab: Some(self), ..self.home().service(name) }
    }
}

impl Namespace {
    /// A ClusterIP Service that leads from TCP port 80 to port 7001 of the backends.
    pub fn service(&self, name: &str) -> ServiceSpec<'static> {
        let spec = json!({"selector": {"selected": "true"}, "ports": [{"port": 80, "targetPort": 7001}]});
        ServiceSpec {
            lab: None,
            object: json!({"metadata": {"namespace": self.name, "name": name}, "spec": spec}),
        }
    }
}

#[must_use]
pub struct ServiceSpec<'a> {
    lab: Option<&'a Lab>,
    object: Value,
}

impl ServiceSpec<'_> {
    pub fn with(mut self, field: &str, value: Value) -> Self {
        self.object["spec"][field] = value;
        self
    }

    pub fn within(mut self, namespace: &Namespace) -> Self {
        self.object["metadata"]["namespace"] = json!(namespace.name);
        self
    }

    /// `IPv4`, `IPv6` or both.
    pub fn families(self, families: &[&str]) -> Self {
        let policy = if families.len() > 1 { "RequireDualStack" } else { "SingleStack" };
        self.with("ipFamilyPolicy", json!(policy)).with("ipFamilies", json!(families))
    }

    pub fn public(self) -> Self {
        self.with("type", json!("LoadBalancer"))
    }

    /// Sets `openstack.org/kuryr-NAME`.
    pub fn annotated(mut self, name: &str, value: &str) -> Self {
        self.object["metadata"]["annotations"][format!("openstack.org/kuryr-{name}")] = json!(value);
        self
    }

    /// Does not wait. The test ends only when the Service has gone, so that the next one finds lb at rest.
    pub fn create(self) -> Service {
        let all = format!("/api/v1/namespaces/{}/services", self.object["metadata"]["namespace"].text());
        let service = Service::from(&kube::create(&all, &self.object));
        let created = service.clone();
        if let Some(lab) = self.lab {
            lab.defer(move || {
                // All at once, so that their load balancers go side by side.
                kube::delete(&all);
                created.await_gone();
            });
        }
        service
    }
}

#[derive(Clone, Debug)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The cluster IP.
    pub ip: String,
}

impl From<&Value> for Service {
    fn from(object: &Value) -> Self {
        Self {
            namespace: object["metadata"]["namespace"].text().to_owned(),
            name: kube::name(object).to_owned(),
            uid: kube::uid(object).to_owned(),
            ip: object["spec"]["clusterIP"].text().to_owned(),
        }
    }
}

impl Service {
    /// `default/kubernetes`.
    pub fn api_server() -> Self {
        Self::from(&kube::get("/api/v1/namespaces/default/services/kubernetes"))
    }

    /// Also the name of its load balancer.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// How descriptions in the cloud name it as their owner.
    pub fn mark(&self) -> String {
        format!("cluster={} service={}", kube::cluster_id(), self.uid)
    }

    fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/services/{}", self.namespace, self.name)
    }

    /// The Service now, or null.
    pub fn object(&self) -> Value {
        kube::get(&self.path())
    }

    /// Its cluster IP of each family.
    pub fn ips(&self) -> Vec<String> {
        let object = self.object();
        object["spec"]["clusterIPs"].items().iter().map(|ip| ip.text().to_owned()).collect()
    }

    /// Of its port with that index.
    #[track_caller]
    pub fn node_port(&self, index: usize) -> u16 {
        self.object()["spec"]["ports"][index]["nodePort"].as_u64().expect("a node port") as u16
    }

    /// The KuryrLoadBalancer now, or null.
    pub fn record(&self) -> Value {
        kube::get(&format!("{KURYR}/namespaces/{}/kuryrloadbalancers/{}", self.namespace, self.name))
    }

    /// The addresses that the record keeps from reuse, sorted.
    pub fn member_addresses(&self) -> Vec<String> {
        let record = self.record();
        let list = record["metadata"]["annotations"]["openstack.org/kuryr-member-addresses"].text();
        let mut addresses: Vec<_> =
            list.split([',', ' ']).filter(|address| !address.is_empty()).map(String::from).collect();
        addresses.sort();
        addresses
    }

    /// A merge patch of the spec.
    pub fn change(&self, spec: Value) {
        kube::patch(&self.path(), &json!({"spec": spec}));
    }

    /// A merge patch of the metadata.
    pub fn change_metadata(&self, metadata: Value) {
        kube::patch(&self.path(), &json!({"metadata": metadata}));
    }

    /// Writes the EndpointSlice of a Service that has no selector.
    pub fn set_endpoints(&self, addresses: &[String], port: u16) {
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": self.name, "labels": {"kubernetes.io/service-name": self.name}},
            "addressType": "IPv4",
            "ports": [{"name": "", "port": port}],
            // No conditions, which means ready.
            "endpoints": addresses.iter().map(|address| json!({"addresses": [address]})).collect::<Vec<_>>(),
        });
        kubectl("apply -f - -n").arg(&self.namespace).input(slice).run();
    }

    /// The load balancers that carry its mark.
    pub fn balancers(&self) -> Vec<Value> {
        let description = format!("kuryr {}", self.mark());
        let mut named = octavia::balancers(&format!("name={}", self.key()));
        named.retain(|balancer| balancer["description"] == description);
        named
    }

    /// Succeeds if it has one load balancer, wholly ACTIVE.
    pub fn tree(&self) -> Seen<Tree> {
        Tree::active(such_that(self.balancers(), |found| found.len() == 1)?[0]["id"].text())
    }

    /// Succeeds if its load balancer has just these listeners, each given with its members in the form
    /// `TCP:80 a:7001 b:7001`, in sorted order. This checks the name of every part.
    pub fn has(&self, listeners: &[&str]) -> Seen<Tree> {
        let tree = self.tree()?;
        let short = |part: &Value, prefix: &str| {
            part["name"].text().strip_prefix(prefix).map(String::from).ok_or(format!("misnamed: {part}"))
        };
        let mut found = Vec::new();
        for listener in tree.listeners() {
            let pool = &listener["pools"][0];
            check(pool["name"] == listener["name"], listener)?;
            let members = pool["members"].items().iter();
            let mut words: Vec<_> =
                members.map(|member| short(member, &format!("{}/", self.namespace))).collect::<Seen<_>>()?;
            words.sort();
            words.insert(0, short(listener, &format!("{}:", self.key()))?);
            found.push(words.join(" "));
        }
        found.sort();
        check(found == listeners, found).map(|()| tree)
    }

    /// Waits for [`Self::has`], and until the record names the load balancer.
    #[track_caller]
    pub fn converges(&self, listeners: &[&str]) -> Tree {
        within(120, &format!("{} has {listeners:?}", self.name), || {
            let tree = self.has(listeners)?;
            such_that(self.record(), |record| record["status"]["loadbalancer"]["id"] == tree.id())?;
            Ok(tree)
        })
    }

    /// Waits until it has no record and no finalizer, and checks that it has no load balancer either.
    #[track_caller]
    pub fn await_no_balancer(&self) {
        within(120, &format!("{} has no record and no finalizer", self.name), || {
            such_that([self.record(), self.object()["metadata"]["finalizers"].take()], |both| {
                both.iter().all(Value::is_null)
            })
        });
        assert_eq!(self.balancers(), [Value::Null; 0]);
    }

    /// The address in its status now.
    pub fn published(&self) -> Option<String> {
        self.object()["status"]["loadBalancer"]["ingress"][0]["ip"].as_str().map(String::from)
    }

    /// Watches for the address in its status, so that the caller is the first to use it.
    #[track_caller]
    pub fn await_published(&self) -> String {
        kubectl("wait service --timeout 120s --for jsonpath={.status.loadBalancer.ingress}")
            .words(&format!("-n {} {}", self.namespace, self.name))
            .run();
        self.published().expect("an IP address in the status")
    }

    /// Waits until its Warning Events of one reason have, between them, each of the words, in any case.
    #[track_caller]
    pub fn warns(&self, reason: &str, words: &[&str]) {
        let path = format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={},type=Warning",
            self.namespace, self.uid
        );
        within(90, &format!("{} has the Event {reason} with {words:?}", self.name), || {
            let events = kube::list(&path);
            let seen: Vec<_> =
                events.iter().map(|event| (event["reason"].text(), event["message"].text())).collect();
            let said: Vec<_> =
                seen.iter().filter(|event| event.0 == reason).map(|event| event.1.to_lowercase()).collect();
            let has = |word: &&str| said.iter().any(|message| message.contains(&word.to_lowercase()));
            check(!said.is_empty() && words.iter().all(has), seen)
        });
    }

    /// Its entry in `ListServices`.
    pub fn summary(&self) -> Seen<Value> {
        let replies = ask_each_replica("kuryr.v1.Lb/ListServices")?;
        let mut summaries = replies.iter().flat_map(|reply| reply["services"].items());
        summaries.find(|summary| summary["name"] == self.key()).cloned().ok_or(format!("{replies:?}"))
    }

    /// Does not wait.
    pub fn delete(&self) {
        kube::delete(&self.path());
    }

    /// Waits until the Service and its record have gone.
    #[track_caller]
    pub fn await_gone(&self) {
        within(120, &format!("{} is gone", self.name), || {
            such_that(self.object(), Value::is_null)?;
            such_that(self.record(), Value::is_null)
        });
    }

    /// Deletes it, and checks that its load balancer has gone first.
    #[track_caller]
    pub fn remove(&self) {
        self.delete();
        self.await_gone();
        let left = self.balancers();
        assert!(left.is_empty(), "{} has gone before {left:?}", self.name);
    }
}

fn ask_each_replica(method: &str) -> Seen<Vec<Value>> {
    LB.pods().iter().map(|pod| grpc(pod.node(), LB.component, method)).collect()
}

/// Has lb compare every Service with the cloud, and reconcile it.
pub fn sweep() -> Seen {
    ask_each_replica("kuryr.v1.Lb/Sweep").map(drop)
}

/// Sweeps until the probe succeeds, which also cuts short a backoff after a fault.
#[track_caller]
pub fn sweep_until<T>(what: &str, mut probe: impl FnMut() -> Seen<T>) -> T {
    within(120, what, || probe().or_else(|_| sweep().and_then(|()| probe())))
}

/// Waits until lb is at work, and `default/kubernetes` has a load balancer of this provider.
#[track_caller]
pub fn await_lb(provider: &str) -> Tree {
    let api = Service::api_server();
    sweep_until(&format!("the API server has a load balancer of {provider}"), || {
        let tree = such_that(api.tree()?, |tree| tree.members().count() == 1)?;
        such_that(octavia::get("loadbalancer", tree.id()), |balancer| balancer["provider"] == provider)?;
        such_that(api.summary()?, |summary| summary["loadBalancerId"] == tree.id())?;
        Ok(tree)
    })
}
