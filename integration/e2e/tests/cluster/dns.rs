//! CoreDNS as a cluster runs it: in pods, behind a cluster IP, reading the API server by its own.

use kuryr_integration::{
    Lab,
    client::Client,
    command::{Cmd, kubectl},
    kube,
    node::NODE1,
    pod::HTTP_PORT,
    service::Service,
    wait::{check, eventually, such_that},
};
use serde_json::json;

const COREFILE: &str = ".:53 {\n errors\n ready\n kubernetes cluster.local\n}\n";

fn install_coredns(lab: &Lab) -> Service {
    let name = &lab.namespace;
    kubectl(&format!(
        "create clusterrole {name} --verb list,watch --resource services,namespaces,endpoints,endpointslices"
    ))
    .run();
    kubectl(&format!(
        "create clusterrolebinding {name} --clusterrole {name} --serviceaccount {name}:default"
    ))
    .run();
    let remove = kubectl(&format!("delete clusterrole,clusterrolebinding {name}"));
    lab.defer(move || drop(remove.run()));
    kubectl(&format!("create configmap coredns -n {name} --from-file Corefile=/dev/stdin"))
        .input(COREFILE)
        .run();
    let pod = json!({
        // With its client, for the reason given at `Pings`.
        "nodeName": NODE1.name,
        "terminationGracePeriodSeconds": 10,
        "containers": [{
            "name": "coredns",
            "image": "lab.test/busybox:1",
            "command": ["/coredns", "-conf", "/etc/coredns/Corefile"],
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1},
            "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
            "volumeMounts": [{"name": "program", "mountPath": "/coredns"}, {"name": "config", "mountPath": "/etc/coredns"}],
        }],
        "volumes": [
            {"name": "program", "hostPath": {"path": "/opt/k8s/bin/coredns", "type": "File"}},
            {"name": "config", "configMap": {"name": "coredns"}},
        ],
    });
    let labels = json!({"k8s-app": "kube-dns"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    kube::create(
        &format!("/apis/apps/v1/namespaces/{name}/deployments"),
        &json!({"metadata": {"name": "coredns"}, "spec": spec}),
    );
    let ports = json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53}]);
    lab.service("kube-dns").with("selector", labels).with("ports", ports).create()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn names_resolve_over_udp_and_tcp_during_a_rollout_and_under_default_deny() {
        let lab = Lab::shared();
        let dns = install_coredns(&lab);
        let (backend, apps) = (lab.backend("a", NODE1), lab.add_namespace(&[]));
        lab.service("headless").with("clusterIP", json!("None")).create();
        let client = Client::inside(&apps.start("client", NODE1));
        let resolve = |mode: &str, service: &str| -> Cmd {
            let name = format!("{service}.{}.svc.cluster.local", lab.namespace);
            client.cmd(&format!("python3 integration/e2e/tests/cluster/resolve.py {mode} {} {name}", dns.ip))
        };
        let both_resolve = || {
            for (service, ip) in [("kube-dns", dns.ip.clone()), ("headless", backend.ip())] {
                eventually(&format!("{service} resolves"), || {
                    such_that(resolve("once", service).attempt()?, |answers| {
                        *answers == format!("udp {ip}\ntcp {ip}")
                    })
                });
            }
        };
        let await_rollout =
            kubectl("rollout status deployment/coredns --timeout 120s -n").arg(&lab.namespace);
        await_rollout.run();
        both_resolve();

        // As Kubernetes' conformance tests ask: by a pod's own resolver, with short names and an alias.
        let domain = format!("{}.svc.cluster.local", lab.namespace);
        let own = json!({"nameservers": [dns.ip], "searches": [domain], "options": [{"name": "ndots", "value": "5"}]});
        let member =
            lab.pod("member").on(NODE1).labelled("selected", "member").with("subdomain", json!("set"));
        let member = member
            .with("hostname", json!("first"))
            .with("dnsPolicy", json!("None"))
            .with("dnsConfig", own)
            .create();
        lab.service("set")
            .with("clusterIP", json!("None"))
            .with("selector", json!({"selected": "member"}))
            .create();
        let alias = lab.service("alias").with("type", json!("ExternalName"));
        alias.with("externalName", json!(format!("kube-dns.{domain}"))).create();
        let api = Service::api_server().ip;
        let names =
            [("kube-dns", &dns.ip), ("alias", &dns.ip), ("kubernetes.default.svc.cluster.local", &api)];
        for (name, ip) in names.into_iter().chain([(format!("first.set.{domain}").as_str(), &member.ip())]) {
            eventually(&format!("{name} resolves in a pod"), || {
                let answer = member.exec("nslookup -type=a").arg(name).outcome().stdout;
                such_that(answer, |answer| answer.lines().any(|line| line == format!("Address: {ip}")))
            });
        }

        let to_dns = json!({
            "to": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}}}],
            "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53}],
        });
        client.reaches(&backend.ip(), HTTP_PORT, &["a"]);
        apps.enforce(
            "deny",
            json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [to_dns]}),
        );
        client.await_shut_out(&backend.ip(), HTTP_PORT);
        both_resolve();

        // Under the policy, whose rules must follow the new pod too.
        let queries = resolve("forever", "kube-dns").spawn();
        queries.await_log("tcp");
        let pods = format!("/api/v1/namespaces/{}/pods?labelSelector=k8s-app", lab.namespace);
        let old = kube::list(&pods).remove(0);
        kubectl("rollout restart deployment/coredns -n").arg(&lab.namespace).run();
        await_rollout.run();
        eventually("the old pod has gone", || {
            check(kube::list(&pods).iter().all(|pod| kube::uid(pod) != kube::uid(&old)), kube::name(&old))
        });
        both_resolve();
        let log = queries.log();
        let failed = Vec::from_iter(log.lines().filter(|line| !line.ends_with(&dns.ip)));
        assert!(failed.is_empty(), "of {} queries, these failed: {failed:?}", log.lines().count());
    }
}
