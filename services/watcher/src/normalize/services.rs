//! Services, their endpoints and their records.

pub use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kuryr_proto::{self as proto, ServicePort, endpoint_slice::Endpoint, object::Body};
use kuryr_records::{
    SERVICE_FINALIZER,
    annotations::is_of_services,
    load_balancer::{other_writer, summarize},
};
use serde_json::{Value, json};

use super::{Watched, annotation, protocol};

const DEFAULT_AFFINITY_SECONDS: i32 = 10_800;
/// Every node gets a Service's annotations, and no valid value comes near this.
const LONGEST_VALUE: usize = 128;
const HEADLESS: &str = "service.kubernetes.io/headless";
const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

impl Watched for Service {
    fn normalize(self) -> Body {
        let status_writer = other_writer(&self).unwrap_or_default().to_owned();
        let (metadata, spec) = (self.metadata, self.spec.unwrap_or_default());
        let node_ports = Vec::from_iter(spec.ports.iter().flatten().filter_map(|port| {
            Some(proto::service::NodePort {
                protocol: protocol(port.protocol.clone()),
                port: port.port.unsigned_abs(),
                node_port: port.node_port.filter(|number| *number > 0)?.unsigned_abs(),
            })
        }));
        let ports = spec.ports.into_iter().flatten().map(|port| ServicePort {
            name: port.name.unwrap_or_default(),
            protocol: protocol(port.protocol),
            port: port.port.unsigned_abs(),
            target: match port.target_port.unwrap_or(IntOrString::Int(port.port)) {
                IntOrString::Int(number) => number.to_string(),
                IntOrString::String(name) => name,
            },
        });
        let selector = spec.selector.filter(|_| spec.type_.as_deref() == Some("LoadBalancer"));
        let ranges = spec.load_balancer_source_ranges.filter(|all| !all.is_empty());
        let older_ranges = annotation(&metadata, "service.beta.kubernetes.io/load-balancer-source-ranges");
        let older_ranges = || older_ranges.trim().split_terminator(',').map(str::to_owned).collect();
        let seconds = spec.session_affinity_config.and_then(|config| config.client_ip?.timeout_seconds);
        let seconds = seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let sticky = spec.session_affinity.as_deref() == Some("ClientIP");
        let ingress = self.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let proxied = ingress.iter().filter(|ingress| ingress.ip_mode.as_deref() == Some("Proxy"));
        let annotations = metadata.annotations.into_iter().flatten().filter(|(key, _)| is_of_services(key));
        Body::Service(proto::Service {
            proxied_ingress: proxied.filter_map(|ingress| ingress.ip.clone()).collect(),
            other_proxy: metadata.labels.is_some_and(|labels| labels.contains_key(PROXY_NAME)),
            health_check_node_port: spec.health_check_node_port.unwrap_or_default().unsigned_abs(),
            selector: selector.unwrap_or_default(),
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            deleting: metadata.deletion_timestamp.is_some(),
            has_finalizer: metadata.finalizers.iter().flatten().any(|name| name == SERVICE_FINALIZER),
            annotations: annotations
                .map(|(key, value)| (key, value.chars().take(LONGEST_VALUE).collect()))
                .collect(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            r#type: spec.type_.unwrap_or_default(),
            cluster_ips: spec.cluster_ips.into_iter().flatten().filter(|ip| ip != "None").collect(),
            ports: ports.collect(),
            node_ports,
            status_writer,
            load_balancer_ip: spec.load_balancer_ip.unwrap_or_default(),
            load_balancer_class: spec.load_balancer_class.unwrap_or_default(),
            source_ranges: ranges.unwrap_or_else(older_ranges),
            affinity_seconds: if sticky { seconds.unsigned_abs() } else { 0 },
            external_ips: spec.external_ips.unwrap_or_default(),
            internal_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            external_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            publish_not_ready: spec.publish_not_ready_addresses.unwrap_or_default(),
            ingress: ingress.into_iter().filter_map(|ingress| ingress.ip).collect(),
        })
    }
}

impl Watched for EndpointSlice {
    fn normalize(self) -> Body {
        let metadata = self.metadata;
        let ports = self.ports.into_iter().flatten().map(|port| ServicePort {
            name: port.name.unwrap_or_default(),
            protocol: protocol(port.protocol),
            port: port.port.unwrap_or_default().unsigned_abs(),
            target: String::new(),
        });
        // The API gives an absent condition its meaning, and says to use an endpoint's first address.
        let endpoints =
            self.endpoints.into_iter().filter(|_| self.address_type != "FQDN").filter_map(|endpoint| {
                let conditions = endpoint.conditions.unwrap_or_default();
                let pod = endpoint.target_ref.filter(|target| target.kind.as_deref() == Some("Pod"));
                let pod = pod.and_then(|pod| Some(format!("{}/{}", pod.namespace?, pod.name?)));
                let hints = endpoint.hints.unwrap_or_default();
                Some(Endpoint {
                    node: endpoint.node_name.unwrap_or_default(),
                    for_zones: hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect(),
                    for_nodes: hints.for_nodes.into_iter().flatten().map(|node| node.name).collect(),
                    address: endpoint.addresses.into_iter().next()?,
                    ready: conditions.ready.unwrap_or(true),
                    serving: conditions.serving.unwrap_or(true),
                    terminating: conditions.terminating.unwrap_or(false),
                    pod: pod.unwrap_or_default(),
                    foreign: false,
                })
            });
        let owner = metadata.owner_references.into_iter().flatten().find(|owner| owner.kind == "Service");
        let mut labels = metadata.labels.unwrap_or_default();
        let writes = metadata.managed_fields.into_iter().flatten().map(|it| it.time);
        let written = writes.chain([metadata.creation_timestamp]).max().flatten().filter(|_| owner.is_none());
        Body::EndpointSlice(proto::EndpointSlice {
            written: written.map_or(0, |time| time.0.as_second()),
            headless: labels.contains_key(HEADLESS),
            service: labels.remove("kubernetes.io/service-name").unwrap_or_default(),
            service_uid: owner.map(|owner| owner.uid).unwrap_or_default(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            ports: ports.collect(),
            endpoints: endpoints.collect(),
        })
    }
}

pub type KuryrLoadBalancer = super::Object<Value, Value>;

impl Watched for KuryrLoadBalancer {
    fn normalize(self) -> Body {
        let Self { metadata, spec, status } = self;
        Body::KuryrLoadBalancer(summarize(&Value::from_iter([
            ("metadata", json!(metadata)),
            ("spec", spec),
            ("status", status),
        ])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_another_controller_wrote_makes_it_the_status_s_writer() {
        let writer = |manager: &str, ingress: Value| {
            let fields = json!([
                {"manager": "kubectl", "fieldsV1": {"f:spec": {}}},
                {"manager": manager, "fieldsV1": {"f:status": {"f:loadBalancer": {"f:ingress": {}}}}},
            ]);
            let service = json!({"metadata": {"managedFields": fields}, "status": {"loadBalancer": {"ingress": ingress}}});
            let Body::Service(it) = serde_json::from_value::<Service>(service).unwrap().normalize() else {
                unreachable!()
            };
            it.status_writer
        };
        assert_eq!(writer("k3s", json!([{"hostname": "a.test"}])), "k3s");
        assert_eq!(writer("k3s", json!([])), "");
        for ours in ["kuryr-lb", "unknown", "python-requests"] {
            assert_eq!(writer(ours, json!([{"ip": "192.0.2.1"}])), "");
        }
    }

    #[test]
    fn a_slice_with_no_endpoints_and_an_endpoint_with_no_conditions_are_read_as_the_api_means_them() {
        let endpoints = |endpoints: Value| {
            let slice = json!({"metadata": {}, "addressType": "IPv4", "endpoints": endpoints, "ports": null});
            let Body::EndpointSlice(slice) =
                serde_json::from_value::<EndpointSlice>(slice).unwrap().normalize()
            else {
                panic!("not a slice")
            };
            slice.endpoints
        };
        assert_eq!(endpoints(Value::Null), []);
        let ready = Endpoint { address: "10.0.0.1".into(), ready: true, serving: true, ..Default::default() };
        assert_eq!(endpoints(json!([{"addresses": ["10.0.0.1", "10.0.0.2"]}])), [ready]);
    }
}
