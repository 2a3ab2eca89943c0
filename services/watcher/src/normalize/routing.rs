//! Ingresses, Routes. No key is ever parsed.

pub use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use k8s_openapi::{
    api::networking::v1::IngressBackend,
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use kuryr_proto::{
    self as proto, Routing,
    object::Body,
    routing::{Admission, Backend, Rule, Tls},
};
pub use kuryr_records::KuryrRouter;
use kuryr_records::router;
use kuryr_runtime::k8s::version;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{Object, Watched, annotation, text};

const DEFAULT_WEIGHT: u32 = 100;

/// Checked before anything is copied for each path or backend.
const MOST_PATHS: usize = 1000;
const MOST_BACKENDS: usize = 16;
const LONGEST_NAME: usize = 253;
/// The ends of the annotations by which other controllers limit who may call.
const RESTRICTIONS: [&str; 14] = [
    "whitelist-source-range",
    "allowlist-source-range",
    "denylist-source-range",
    "ip_whitelist",
    "ip_allowlist",
    "/whitelist",
    "/allow-list",
    "/deny-list",
    "inbound-cidrs",
    "auth-type",
    "auth-url",
    "auth-secret",
    "auth-tls-secret",
    "octavia.ingress.kubernetes.io/internal",
];

fn restriction(metadata: &ObjectMeta) -> Option<String> {
    let mut annotations = metadata.annotations.iter().flatten();
    let (key, _) = annotations.find(|(key, value)| {
        let admits_all =
            ["", "false"].contains(&value.trim()) || (value.trim() == "0.0.0.0/0" && !key.contains("deny"));
        !admits_all && RESTRICTIONS.iter().any(|end| key.ends_with(end))
    })?;
    Some(format!("Kuryr cannot enforce {key}"))
}

fn identity(metadata: ObjectMeta) -> Routing {
    Routing {
        problem: restriction(&metadata).unwrap_or_default(),
        resource_version: version(&metadata),
        created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
        deleting: metadata.deletion_timestamp.is_some(),
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        uid: metadata.uid.unwrap_or_default(),
        ..Routing::default()
    }
}

fn backend(backend: IngressBackend) -> Backend {
    let service = backend.service.unwrap_or_default();
    let port = service.port.unwrap_or_default();
    Backend {
        service: service.name,
        weight: DEFAULT_WEIGHT,
        port_name: port.name.unwrap_or_default(),
        service_port: port.number.unwrap_or_default().unsigned_abs(),
        target_port: 0,
    }
}

impl Watched for Ingress {
    fn normalize(self) -> Body {
        let (spec, mut rules) = (self.spec.unwrap_or_default(), Vec::new());
        let class = spec
            .ingress_class_name
            .unwrap_or_else(|| annotation(&self.metadata, "kubernetes.io/ingress.class"));
        let status = self.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let bare = Routing {
            class,
            addresses: status.into_iter().filter_map(|entry| entry.ip).collect(),
            ..identity(self.metadata)
        };
        let paths =
            spec.rules.iter().flatten().map(|rule| rule.http.as_ref().map_or(1, |http| http.paths.len()));
        let has_long_host =
            spec.rules.iter().flatten().flat_map(|it| &it.host).any(|it| it.len() > LONGEST_NAME);
        let of_tls = spec.tls.iter().flatten().map(|tls| tls.hosts.as_ref().map_or(1, Vec::len));
        if paths.sum::<usize>().max(of_tls.sum()) > MOST_PATHS || has_long_host {
            let problem = format!(
                "it has over {MOST_PATHS} paths or TLS hosts, or a host of over {LONGEST_NAME} bytes"
            );
            return Body::Ingress(Routing { problem, ..bare });
        }
        for rule in spec.rules.into_iter().flatten() {
            let host = rule.host.unwrap_or_default();
            let Some(http) = rule.http else {
                rules.push(Rule { host, ..Rule::default() });
                continue;
            };
            rules.extend(http.paths.into_iter().map(|path| Rule {
                host: host.clone(),
                path: path.path.unwrap_or_default(),
                exact: path.path_type == "Exact",
                backends: vec![backend(path.backend)],
            }));
        }
        let tls = spec.tls.into_iter().flatten().map(|tls| Tls {
            hosts: tls.hosts.unwrap_or_default(),
            secret: tls.secret_name.unwrap_or_default(),
            inline: false,
        });
        Body::Ingress(Routing {
            rules,
            default_backend: spec.default_backend.map(backend),
            tls: tls.collect(),
            ..bare
        })
    }
}

impl Watched for IngressClass {
    fn normalize(self) -> Body {
        Body::IngressClass(proto::IngressClass {
            is_default: annotation(&self.metadata, "ingressclass.kubernetes.io/is-default-class") == "true",
            name: self.metadata.name.unwrap_or_default(),
        })
    }
}

pub type OpenshiftRoute = Object<RouteSpec, Value>;

/// Any content fits: kube logs an object that it cannot read, and a Route may hold a key.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteSpec {
    host: Value,
    path: Value,
    to: Value,
    alternate_backends: Value,
    port: Value,
    wildcard_policy: Value,
    tls: Option<RouteTls>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RouteTls {
    termination: Value,
    insecure_edge_termination_policy: Value,
    external_certificate: Value,
    certificate: Option<IgnoredAny>,
}

impl Watched for OpenshiftRoute {
    fn normalize(self) -> Body {
        let Self { metadata, spec, status } = self;

        let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let (port_name, target_port) = match IntOrString::deserialize(&spec.port["targetPort"]) {
            Ok(IntOrString::String(name)) => (name, 0),
            Ok(IntOrString::Int(number)) => (String::new(), number.unsigned_abs()),
            Err(_) => Default::default(),
        };
        let is_too_large = port_name.len() > LONGEST_NAME
            || spec.alternate_backends.as_array().is_some_and(|all| all.len() >= MOST_BACKENDS);
        let mut bare = identity(metadata);
        if is_too_large {
            bare.problem =
                format!("it has over {MOST_BACKENDS} backends, or a targetPort of over {LONGEST_NAME} bytes");
        }
        let is_service = |to: &Value| ["", "Service"].contains(&&*text(&to["kind"]));
        let backend = |to: Value| Backend {
            service: if is_service(&to) { text(&to["name"]) } else { String::new() },
            weight: to["weight"].as_i64().map_or(DEFAULT_WEIGHT, |weight| weight.clamp(0, 256) as u32),
            port_name: port_name.clone(),
            service_port: 0,
            target_port,
        };
        let all = || [spec.to].into_iter().chain(items(&spec.alternate_backends)).map(backend).collect();
        let backends = if is_too_large { Vec::new() } else { all() };
        let own = items(&status["ingress"]).into_iter().find(|entry| entry["routerName"] == router::NAME);
        let admission = own.map(|entry| {
            let condition = &entry["conditions"][0];
            Admission {
                host: text(&entry["host"]),
                admitted: condition["status"] == "True",
                reason: text(&condition["reason"]),
                message: text(&condition["message"]),
            }
        });
        let tls = spec.tls.as_ref().map(|tls| Tls {
            hosts: Vec::new(),
            secret: text(&tls.external_certificate["name"]),
            inline: tls.certificate.is_some(),
        });
        let settings = spec.tls.unwrap_or_default();
        Body::OpenshiftRoute(Routing {
            rules: vec![Rule { host: text(&spec.host), path: text(&spec.path), exact: false, backends }],
            tls: tls.into_iter().collect(),
            termination: text(&settings.termination),
            insecure: text(&settings.insecure_edge_termination_policy),
            wildcard_policy: text(&spec.wildcard_policy),
            admission,
            ..bare
        })
    }
}

impl Watched for KuryrRouter {
    fn normalize(self) -> Body {
        Body::KuryrRouter(self.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_route_does_not_pass_its_key_on() {
        let metadata = json!({"name": "a", "annotations": {"last-applied": "PRIVATE"}});
        let spec = json!({
            "host": "a.test", "to": {"name": "a"}, "alternateBackends": [{"name": "b", "weight": 0}],
            "port": {"targetPort": 8080}, "tls": {"termination": "edge", "key": "PRIVATE", "certificate": "PRIVATE"},
        });
        let object = json!({"metadata": metadata, "spec": spec});
        let route = OpenshiftRoute::deserialize(&object).unwrap().normalize();
        assert!(!format!("{route:?}").contains("PRIVATE"));
        let Body::OpenshiftRoute(route) = route else { panic!("not a Route") };
        let backends = Vec::from_iter(route.rules[0].backends.iter().map(|it| (it.weight, it.target_port)));
        assert!(route.tls[0].inline && backends == [(100, 8080), (0, 8080)]);
    }

    fn routing<T: Watched>(object: Value) -> Routing {
        let (Body::Ingress(routing) | Body::OpenshiftRoute(routing)) =
            T::deserialize(object).unwrap().normalize()
        else {
            unreachable!()
        };
        routing
    }

    #[test]
    fn an_object_past_a_limit_is_refused_before_it_is_expanded() {
        let path = serde_json::json!({"pathType": "Prefix", "backend": {}});
        let ingress = |paths| {
            routing::<Ingress>(
                serde_json::json!({"spec": {"rules": [{"host": "h".repeat(253), "http": {"paths": vec![&path; paths]}}]}}),
            )
        };
        assert_eq!((ingress(1000).rules.len(), &*ingress(1000).problem), (1000, ""));
        let spec = serde_json::json!({"port": {"targetPort": "p".repeat(500_000)}, "alternateBackends": vec![Value::Null; 100_000]});
        for refused in
            [ingress(17_000), routing::<OpenshiftRoute>(serde_json::json!({"metadata": {}, "spec": spec}))]
        {
            assert!(
                refused.problem.contains("over") && prost::Message::encoded_len(&refused) < 200,
                "{refused:?}"
            );
        }
    }

    #[test]
    fn a_restriction_that_another_controller_would_enforce_is_a_problem() {
        let problem = |key: &str, value: &str| {
            let object = serde_json::json!({"metadata": {"annotations": {key: value}}});
            assert_eq!(
                routing::<Ingress>(object.clone()).problem,
                routing::<OpenshiftRoute>(object.clone()).problem
            );
            routing::<Ingress>(object).problem
        };
        for key in
            ["haproxy.router.openshift.io/ip_whitelist", "nginx.ingress.kubernetes.io/whitelist-source-range"]
        {
            assert_eq!(problem(key, "10.0.0.0/8"), format!("Kuryr cannot enforce {key}"));
            assert_eq!(problem(key, " 0.0.0.0/0"), "");
        }
        assert_eq!(problem("nginx.ingress.kubernetes.io/proxy-body-size", "1m"), "");
    }

    #[test]
    fn each_limit_holds_by_itself() {
        let ingress = |host: usize, tls: usize| {
            let spec = json!({"rules": [{"host": "h".repeat(host)}], "tls": [{"hosts": vec!["h"; tls]}]});
            routing::<Ingress>(json!({"spec": spec})).problem.is_empty()
        };
        let route = |port: usize, more: usize| {
            let spec =
                json!({"port": {"targetPort": "p".repeat(port)}, "alternateBackends": vec![json!({}); more]});
            routing::<OpenshiftRoute>(json!({"metadata": {}, "spec": spec})).problem.is_empty()
        };
        assert!(ingress(253, 1000) && !ingress(254, 1) && !ingress(1, 1001));
        assert!(route(253, 15) && !route(254, 0) && !route(1, 16));
    }
}
