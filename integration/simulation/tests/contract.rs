//! Holds the fakes to the lab: the same calls must get the same statuses, faults and fields from both.

use kuryr_integration::{
    Json,
    command::cmd,
    kube,
    wait::{such_that, within},
};
use kuryr_simulation::{
    cloud::Cloud,
    http::{Request, Response},
    kubernetes::ApiServer,
};
use serde_json::{Value, json};

/// Takes the method, the path, a header or none, and the body. The method `FAIL` puts a part of Octavia into ERROR.
type Server = Box<dyn FnMut(&str, &str, &str, Value) -> Response>;

fn fakes() -> Server {
    let (mut cloud, mut api) = (Cloud::new(fastrand::Rng::new()), ApiServer::new(fastrand::Rng::new()));
    Box::new(move |method, path, header, body| {
        if method == "FAIL" {
            cloud.octavia.put(path.rsplit('/').next().unwrap(), &json!({"provisioning_status": "ERROR"}));
            return Response::new(200, &Value::Null);
        }
        let mut request = Request::new(method, path, body);
        request.if_match = header.strip_prefix("If-Match: ").map(String::from);
        request.content_type = header.into();
        if path.starts_with("/api") { api.handle(&request) } else { cloud.handle(&request) }
    })
}

fn lab() -> Server {
    let identity = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&identity, kube::admin_identity().join("\n")).unwrap();
    Box::new(move |method, path, header, body| {
        if method == "FAIL" {
            let table = if path.contains("/pools/") { "pool" } else { "load_balancer" };
            kuryr_integration::octavia::fail(table, path.rsplit('/').next().unwrap());
            return Response::new(200, &Value::Null);
        }
        let mut curl = match path.split('/').nth(1) {
            Some("v2.0") => cmd("/lab/api network").arg(path),
            Some("v2") => cmd("/lab/api load-balancer").arg(path),
            _ => {
                let kind = if header.is_empty() { "Content-Type: application/json" } else { header };
                let curl =
                    cmd(&format!("curl -s --cacert {} --cert", kube::CA_FILE)).arg(identity.path().display());
                curl.arg("-H").arg(kind).arg(format!("{}{path}", kube::root()))
            }
        };
        if header.starts_with("If-Match") {
            curl = curl.arg("-H").arg(header);
        }
        if !body.is_null() {
            curl = curl.arg("-d").arg(body);
        }
        let output = curl.words("-X").arg(method).arg("-w").arg("\n%{http_code}").outcome().stdout;
        let (body, status) = output.rsplit_once('\n').unwrap_or(("", &output));
        Response { status: status.parse().expect(&output), body: body.into() }
    })
}

struct Story {
    server: Server,
    lines: Vec<String>,
}

impl Story {
    fn send(&mut self, what: &str, method: &str, path: &str, header: &str, body: Value) -> Value {
        let response = (self.server)(method, path, header, body);
        let answer = response.json();
        let fault = answer["NeutronError"]["type"].as_str().or(answer["reason"].as_str()).unwrap_or_default();
        self.lines.push(format!("{what}: {} {fault}", response.status));
        answer
    }

    fn call(&mut self, what: &str, method: &str, path: &str, body: Value) -> Value {
        self.send(what, method, path, "", body)
    }

    fn note(&mut self, what: &str, value: impl std::fmt::Display) {
        self.lines.push(format!("{what}: {value}"));
    }

    fn make(&mut self, what: &str, kind: &str, fields: Value) -> String {
        let path = format!("/v2.0/{}s", kind.replace('_', "-"));
        self.call(what, "POST", &path, json!({kind: fields}))[kind]["id"].text().into()
    }

    fn delete(&mut self, what: &str, many: &str, id: &str) {
        self.call(what, "DELETE", &format!("/v2.0/{many}/{id}"), Value::Null);
    }

    fn kubernetes(&mut self) {
        const MERGE: &str = "Content-Type: application/merge-patch+json";
        let (all, one) =
            ("/api/v1/namespaces/contract/configmaps", "/api/v1/namespaces/contract/configmaps/a");
        let object = json!({"metadata": {"name": "a", "finalizers": ["a.test/a"]}});
        self.call("create in no namespace", "POST", all, object.clone());
        self.call(
            "namespace",
            "POST",
            "/api/v1/namespaces",
            json!({"metadata": {"name": "contract", "finalizers": ["kubernetes"]}}),
        );
        let first = self.call("create", "POST", all, object.clone());
        self.call("create again", "POST", all, object);
        let same = self.send("empty patch", "PATCH", one, MERGE, json!({}));
        self.note(
            "keeps its version",
            same["metadata"]["resourceVersion"] == first["metadata"]["resourceVersion"],
        );
        self.send("patch", "PATCH", one, MERGE, json!({"data": {"a": "b"}}));
        self.call("stale replace", "PUT", one, first.clone());
        let stale = json!({"resourceVersion": first["metadata"]["resourceVersion"]});
        self.send("stale patch", "PATCH", one, MERGE, json!({"metadata": stale}));
        self.send("patch of a namesake", "PATCH", one, MERGE, json!({"metadata": {"uid": "other"}}));
        self.call("stale delete", "DELETE", one, json!({"preconditions": stale}));
        self.call("delete", "DELETE", one, Value::Null);
        let strategic = "Content-Type: application/strategic-merge-patch+json";
        self.send(
            "late finalizer",
            "PATCH",
            one,
            strategic,
            json!({"metadata": {"finalizers": ["a.test/b"]}}),
        );
        self.call("read while it is held", "GET", one, Value::Null);
        self.send(
            "release",
            "PATCH",
            one,
            strategic,
            json!({"metadata": {"$deleteFromPrimitiveList/finalizers": ["a.test/a"]}}),
        );
        self.call("read after that", "GET", one, Value::Null);
        let (all, one) = (all.replace("configmaps", "services"), one.replace("configmaps", "services"));
        let spec = json!({"type": "LoadBalancer", "loadBalancerClass": "a.test/a", "ports": [{"port": 80}]});
        self.call("Service", "POST", &all, json!({"metadata": {"name": "a"}, "spec": spec}));
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
        self.send("publish", "PATCH", &format!("{one}/status"), MERGE, status.clone());
        let private =
            self.send("change its type", "PATCH", &one, MERGE, json!({"spec": {"type": "ClusterIP"}}));
        self.note("its status", &private["status"]["loadBalancer"]);
        self.send("publish again", "PATCH", &format!("{one}/status"), MERGE, status);
        self.call("delete the namespace", "DELETE", "/api/v1/namespaces/contract", Value::Null);
        self.send(
            "release it",
            "PATCH",
            "/api/v1/namespaces/contract",
            MERGE,
            json!({"metadata": {"finalizers": null}}),
        );
    }

    fn cloud(&mut self) {
        let network = self.make("network", "network", json!({}));
        let subnet =
            json!({"network_id": network, "cidr": "10.77.0.0/29", "ip_version": 4, "enable_dhcp": false});
        let subnet = self.make("subnet", "subnet", subnet);
        let group = self.make("group", "security_group", json!({"name": "contract"}));
        let port = |ip: Option<&str>| {
            let ip =
                ip.map_or(json!({"subnet_id": subnet}), |ip| json!({"subnet_id": subnet, "ip_address": ip}));
            json!({"network_id": network, "fixed_ips": [ip], "security_groups": [group]})
        };
        let [a, b, c] =
            ["10.77.0.2", "10.77.0.3", "10.77.0.4"].map(|ip| self.make("port", "port", port(Some(ip))));
        let mut tagged = port(Some("10.77.0.5"));
        tagged["tags"] = json!(["a"]);
        let made = self.call("port with tags", "POST", "/v2.0/ports", json!({"port": tagged}))["port"].take();
        self.note("its tags", &made["tags"]);
        self.call("tags", "PUT", &format!("/v2.0/ports/{}/tags", made["id"].text()), json!({"tags": ["a"]}));
        self.call("device", "PUT", &format!("/v2.0/ports/{a}"), json!({"port": {"device_id": "a"}}));
        let loose = self.call(
            "list",
            "GET",
            &format!("/v2.0/ports?network_id={network}&fixed_ips=subnet_id={subnet}&device_id="),
            Value::Null,
        );
        self.note("ports with no device", loose["ports"].items().len());
        self.delete("delete it", "ports", made["id"].text());
        self.make("taken address", "port", port(Some("10.77.0.2")));
        self.call("too many ports", "POST", "/v2.0/ports", json!({"ports": vec![port(None); 3]}));
        let query = format!("/v2.0/ports?network_id={network}&fixed_ips=subnet_id={subnet}");
        let listed = self.call("list", "GET", &query, Value::Null);
        self.note("ports after that", listed["ports"].items().len());
        self.call(
            "page after a deleted port",
            "GET",
            &format!("{query}&limit=1&marker={group}"),
            Value::Null,
        );
        let change = json!({"port": {"security_groups": [network]}});
        self.call("missing group", "PUT", &format!("/v2.0/ports/{a}"), change);
        self.send(
            "stale",
            "PUT",
            &format!("/v2.0/ports/{a}"),
            "If-Match: revision_number=99",
            json!({"port": {"name": "a"}}),
        );
        let (path, rename) =
            (format!("/v2.0/networks/{network}"), |name: &str| json!({"network": {"name": name}}));
        let read = self.call("network", "GET", &path, Value::Null);
        let revision = format!("If-Match: revision_number={}", read["network"]["revision_number"]);
        self.send("first to rename", "PUT", &path, &revision, rename("first"));
        self.send("second to rename", "PUT", &path, &revision, rename("second"));
        self.delete("group in use", "security-groups", &group);
        self.delete("subnet in use", "subnets", &subnet);
        self.delete("network in use", "networks", &network);

        self.trunk([&a, &b, &c]);
        self.rules(&group);
        self.router(&subnet);
        self.balancer(&subnet);
        [&a, &b, &c, &a].into_iter().for_each(|id| self.delete("delete a port", "ports", id));
        self.delete("delete the group", "security-groups", &group);
        self.delete("delete the network", "networks", &network);
        self.delete("its subnet", "subnets", &subnet);
    }

    fn trunk(&mut self, [parent, a, b]: [&str; 3]) {
        let trunk = self.make("trunk", "trunk", json!({"port_id": parent}));
        let change = |story: &mut Self, what, action: &str, port: &str, vlan: u16| {
            let subport = json!({"port_id": port, "segmentation_type": "vlan", "segmentation_id": vlan});
            story.call(
                what,
                "PUT",
                &format!("/v2.0/trunks/{trunk}/{action}_subports"),
                json!({"sub_ports": [subport]}),
            );
        };
        change(self, "subport", "add", a, 5);
        change(self, "taken VLAN", "add", b, 5);
        change(self, "subport twice", "add", a, 6);
        self.delete("delete a subport", "ports", a);
        change(self, "remove a stranger", "remove", b, 5);
        change(self, "remove", "remove", a, 5);
        self.delete("delete the trunk", "trunks", &trunk);
    }

    fn rules(&mut self, group: &str) {
        let set = self.make("address group", "address_group", json!({"addresses": ["10.0.0.1/32"]}));
        for (action, address) in [("add", 1), ("remove", 2), ("add", 2), ("remove", 1)] {
            let path = format!("/v2.0/address-groups/{set}/{action}_addresses");
            self.call(action, "PUT", &path, json!({"addresses": [format!("10.0.0.{address}/32")]}));
        }
        let mut rule = json!({"security_group_id": group, "direction": "egress", "ethertype": "IPv4"});
        self.make("a rule that a new group has", "security_group_rule", rule.clone());
        rule["remote_address_group_id"] = json!(set);
        let rule = self.make("rule", "security_group_rule", rule);
        self.delete("address group in use", "address-groups", &set);
        [(); 2].iter().for_each(|()| self.delete("delete the rule", "security-group-rules", &rule));
        self.delete("delete the address group", "address-groups", &set);
    }

    fn router(&mut self, subnet: &str) {
        let router = self.make("router", "router", json!({}));
        let path = |action| format!("/v2.0/routers/{router}/{action}_router_interface");
        [(); 2]
            .iter()
            .for_each(|()| drop(self.call("join", "PUT", &path("add"), json!({"subnet_id": subnet}))));
        let port =
            self.call("interfaces", "GET", &format!("/v2.0/ports?device_id={router}"), Value::Null)["ports"]
                [0]
            .take();
        self.note("its address", &port["fixed_ips"][0]["ip_address"]);
        self.delete("delete an interface", "ports", port["id"].text());
        [(); 2]
            .iter()
            .for_each(|()| drop(self.call("leave", "PUT", &path("remove"), json!({"port_id": port["id"]}))));
        self.delete("delete the router", "routers", &router);
    }

    fn balancer(&mut self, subnet: &str) {
        const ALL: &str = "/v2/lbaas/loadbalancers";
        let member = json!({"address": "10.77.0.2", "protocol_port": 80, "subnet_id": subnet});
        let pool =
            json!({"name": "a", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": [member]});
        let body = json!({"loadbalancer": {
            "provider": "ovn", "vip_subnet_id": subnet, "vip_address": "10.77.0.5",
            "listeners": [{"protocol": "TCP", "protocol_port": 80, "default_pool": pool}],
        }});
        let made = self.call("load balancer", "POST", ALL, body.clone())["loadbalancer"].take();
        self.note("its state", &made["provisioning_status"]);
        let own = format!("{ALL}/{}", made["id"].text());
        let await_status = |story: &mut Self, status, state: &str| {
            within(90, "Octavia is done", || {
                let response = (story.server)("GET", &own, "", Value::Null);
                such_that(response, |it| {
                    it.status == status && it.json()["loadbalancer"]["provisioning_status"].text() == state
                })
            })
        };
        await_status(self, 200, "ACTIVE");
        let twin = self.call("a second on its address", "POST", ALL, body);
        self.note("says so", twin["faultstring"].text().contains("already allocated in subnet"));
        let pools = self.call(
            "pools",
            "GET",
            &format!("/v2/lbaas/pools?load_balancer_id={}", made["id"].text()),
            Value::Null,
        );
        let members = format!("/v2/lbaas/pools/{}/members", pools["pools"][0]["id"].text());
        self.call("a member twice", "POST", &members, json!({"member": member}));
        let pool = format!("/v2/lbaas/pools/{}", pools["pools"][0]["id"].text());
        (self.server)("FAIL", &pool, "", Value::Null);
        self.call("members of a failed pool", "PUT", &members, json!({"members": []}));
        self.call("update it", "PUT", &pool, json!({"pool": {"admin_state_up": true}}));
        await_status(self, 200, "ACTIVE");
        let mended = self.call("read it", "GET", &pool, Value::Null);
        self.note("its state", &mended["pool"]["provisioning_status"]);
        self.call("no members", "PUT", &members, json!({"members": []}));
        await_status(self, 200, "ACTIVE");
        (self.server)("FAIL", &own, "", Value::Null);
        let failed = self.call("read a failed one", "GET", &own, Value::Null);
        self.note("it serves", &failed["loadbalancer"]["operating_status"]);
        self.call("change it", "PUT", &members, json!({"members": []}));
        self.call("fail it over", "PUT", &format!("{own}/failover"), Value::Null);
        self.call("delete it", "DELETE", &format!("{own}?cascade=true"), Value::Null);
        await_status(self, 404, "");
        self.call("its port", "GET", &format!("/v2.0/ports/{}", made["vip_port_id"].text()), Value::Null);
    }
}

#[test]
#[ignore = "needs the lab"]
fn the_fakes_answer_as_the_lab_does() {
    let [fake, real] = [fakes(), lab()].map(|server| {
        let mut story = Story { server, lines: Vec::new() };
        story.kubernetes();
        story.cloud();
        story.lines
    });
    let differences = Vec::from_iter(fake.iter().zip(&real).filter(|(fake, real)| fake != real));
    assert!(differences.is_empty(), "the fake's answer, then the lab's: {differences:#?}");
}
