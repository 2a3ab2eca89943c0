//! Ingresses, Routes, and what tells that a certificate has changed. No key is ever parsed.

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

fn identity(metadata: ObjectMeta) -> Routing {
    Routing {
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
        let status = self.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let older_class = || annotation(&self.metadata, "kubernetes.io/ingress.class");
        Body::Ingress(Routing {
            class: spec.ingress_class_name.unwrap_or_else(older_class),
            rules,
            default_backend: spec.default_backend.map(backend),
            tls: tls.collect(),
            addresses: status.into_iter().filter_map(|entry| entry.ip).collect(),
            ..identity(self.metadata)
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
        let is_service = |to: &Value| ["", "Service"].contains(&&*text(&to["kind"]));
        let backend = |to: Value| Backend {
            service: if is_service(&to) { text(&to["name"]) } else { String::new() },
            weight: to["weight"].as_i64().map_or(DEFAULT_WEIGHT, |weight| weight.clamp(0, 256) as u32),
            port_name: port_name.clone(),
            service_port: 0,
            target_port,
        };
        let backends = [spec.to].into_iter().chain(items(&spec.alternate_backends)).map(backend).collect();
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
            ..identity(metadata)
        })
    }
}

#[derive(Clone, Deserialize)]
pub struct Secret {
    #[serde(deserialize_with = "super::pruning::names_only")]
    pub(super) metadata: ObjectMeta,
}

impl Watched for Secret {
    const METADATA_ONLY: bool = true;

    fn normalize(self) -> Body {
        Body::Secret(proto::SecretVersion {
            resource_version: version(&self.metadata),
            namespace: self.metadata.namespace.unwrap_or_default(),
            name: self.metadata.name.unwrap_or_default(),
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
    fn neither_a_route_nor_a_secret_passes_its_key_on() {
        let metadata = json!({"name": "a", "annotations": {"last-applied": "PRIVATE"}});
        let spec = json!({
            "host": "a.test", "to": {"name": "a"}, "alternateBackends": [{"name": "b", "weight": 0}],
            "port": {"targetPort": 8080}, "tls": {"termination": "edge", "key": "PRIVATE", "certificate": "PRIVATE"},
        });
        let object = json!({"metadata": metadata, "spec": spec, "data": {"tls.key": "PRIVATE"}});
        let route = OpenshiftRoute::deserialize(&object).unwrap().normalize();
        let secret = Secret::deserialize(&object).unwrap();
        assert!(!format!("{route:?} {:?}", secret.metadata).contains("PRIVATE"));
        let Body::OpenshiftRoute(route) = route else { panic!("not a Route") };
        let backends = Vec::from_iter(route.rules[0].backends.iter().map(|it| (it.weight, it.target_port)));
        assert!(route.tls[0].inline && backends == [(100, 8080), (0, 8080)]);
    }
}
