//! The state that the original kept in annotations and in other CRDs before Victoria, and the records that it
//! comes to. The old state stays, and is ignored once its record exists.

mod formats;

use std::fmt;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
};
use kuryr_config::Config;
use kuryr_proto::ObjectName;
use kuryr_records::{
    KuryrLoadBalancer, KuryrNetwork, KuryrNetworkPolicy, KuryrPort, POD_FINALIZER, SERVICE_FINALIZER,
    network_policy,
};
use kuryr_runtime::k8s::{failed, finalizers, status};
use serde::Serialize;

use crate::{
    operator::{Namespaced, list},
    snapshot::Snapshot,
    terminal::Finding,
};

pub struct Record {
    name: ObjectName,
    /// That of the pod, Service, namespace or policy.
    uid: String,
    content: Content,
}

enum Content {
    Port(Box<KuryrPort>),
    Balancer(Box<KuryrLoadBalancer>),
    Network(Box<KuryrNetwork>),
    Policy(Box<KuryrNetworkPolicy>),
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.content {
            Content::Port(_) => "KuryrPort",
            Content::Balancer(_) => "KuryrLoadBalancer",
            Content::Network(_) => "KuryrNetwork",
            Content::Policy(..) => "KuryrNetworkPolicy",
        };
        write!(f, "{kind} {}", self.name)
    }
}

impl Record {
    pub async fn create(&self, client: &Client) -> Result<()> {
        // The finalizer comes first, since only the record shows that this has been done. It also tells the services
        // that they follow the original.
        match &self.content {
            Content::Port(_) => self.hold::<Pod>(client, POD_FINALIZER).await?,
            Content::Balancer(_) => self.hold::<Service>(client, SERVICE_FINALIZER).await?,
            Content::Policy(_) => self.hold::<NetworkPolicy>(client, network_policy::FINALIZER).await?,
            Content::Network(_) => {}
        }
        match &self.content {
            Content::Port(record) => self.post(client, &**record).await,
            Content::Balancer(record) => self.post(client, &**record).await,
            Content::Network(record) => self.post(client, &**record).await,
            Content::Policy(record) => self.post(client, &**record).await,
        }
    }

    async fn hold<K: Namespaced>(&self, client: &Client, finalizer: &str) -> Result<()> {
        let api = Api::<K>::namespaced(client.clone(), &self.name.namespace);
        finalizers::set(&api, &self.name.name, &self.uid, finalizer, true).await
    }

    async fn post<K: Namespaced + Serialize>(&self, client: &Client, record: &K) -> Result<()> {
        let api = Api::namespaced(client.clone(), &self.name.namespace);
        let created = api.create(&PostParams::default(), record).await;
        let lacks_crd = created.as_ref().is_err_and(|error| status(error) == Some(404));
        anyhow::ensure!(!lacks_crd, "cannot create the {self}; first run `kuryr crds | kubectl apply -f -`");
        created.map(drop).map_err(failed(&format!("create the {self}")))
    }
}

#[derive(Default)]
pub struct Legacy {
    pub records: Vec<Record>,
    pub malformed: Vec<String>,
    /// Pods whose annotation is of Queens or before.
    bare: Vec<String>,
    /// What no record can hold.
    chores: Vec<String>,
}

/// By name. Only the objects that have the annotation, each with its text.
async fn annotated(client: &Client, kind: [&str; 3], key: &str) -> Result<Vec<(ObjectName, String)>> {
    let text =
        |object: &DynamicObject| object.annotations().get(&format!("openstack.org/kuryr-{key}")).cloned();
    Ok(objects(client, kind).await?.iter().filter_map(|it| Some((name_of(it), text(it)?))).collect())
}

async fn objects(client: &Client, [group, kind, plural]: [&str; 3]) -> Result<Vec<DynamicObject>> {
    let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural);
    list(&Api::all_with(client.clone(), &resource), ListParams::default()).await
}

fn name_of(object: &DynamicObject) -> ObjectName {
    ObjectName::new(&object.namespace().unwrap_or_default(), &object.name_any())
}

impl Legacy {
    pub async fn read(client: &Client, cluster: &Snapshot, config: &Config) -> Result<Self> {
        const PODS: [&str; 3] = ["", "Pod", "pods"];
        let mut legacy = Self::default();
        for (name, text) in annotated(client, PODS, "vif").await? {
            let pod = cluster.pods.get(&name).filter(|_| !cluster.ports.contains_key(&name));
            let Some(pod) = pod else { continue };
            let read = formats::vifs(&text);
            legacy.bare.extend(read.as_ref().is_ok_and(|(_, is_bare)| *is_bare).then(|| name.to_string()));
            let record = read.map(|(vifs, _)| Content::Port(KuryrPort::of(pod, vifs).into()));
            legacy.add("pod", name, &pod.uid, record);
        }
        for (name, text) in annotated(client, ["", "Endpoints", "endpoints"], "lbaas-state").await? {
            let service = cluster.services.get(&name).filter(|_| !cluster.balancers.contains_key(&name));
            let Some(service) = service else { continue };
            let Some(read) = formats::balancer(service, &text).transpose() else { continue };
            legacy.add("Endpoints", name, &service.uid, read.map(|it| Content::Balancer(it.into())));
        }
        let nets = objects(client, ["openstack.org", "KuryrNet", "kuryrnets"]).await?;
        let namespaces = annotated(client, ["", "Namespace", "namespaces"], "net-crd").await?;
        for (ObjectName { name, .. }, net) in namespaces {
            let key = ObjectName::new(&name, &name);
            let namespace = cluster.namespaces.get(&name).filter(|_| !cluster.networks.contains_key(&key));
            let Some(namespace) = namespace else { continue };
            let found =
                nets.iter().find(|it| it.name_any() == net).with_context(|| format!("no KuryrNet {net:?}"));
            let group = found.as_ref().ok().and_then(|net| net.data["spec"]["sgId"].as_str());
            let chore = group.map(|id| format!("the namespace {name}: delete the security group {id}"));
            legacy.chores.extend(chore);
            let read = found.and_then(|net| formats::network(namespace, &net.data["spec"], config));
            legacy.add("namespace", key, &namespace.uid, read.map(|record| Content::Network(record.into())));
        }
        let converted =
            objects(client, ["openstack.org", "KuryrNetworkPolicy", "kuryrnetworkpolicies"]).await?;
        for old in objects(client, ["openstack.org", "KuryrNetPolicy", "kuryrnetpolicies"]).await? {
            let mut name = name_of(&old);
            name.name = name.name.strip_prefix("np-").unwrap_or(&name.name).to_owned();
            if let Some(policy) =
                cluster.policies.get(&name).filter(|_| converted.iter().all(|it| name_of(it) != name))
            {
                let read = formats::policy(policy, &old.data["spec"]);
                legacy.add("policy", name, &policy.uid, read.map(|record| Content::Policy(record.into())));
            }
        }
        let routes = annotated(client, ["route.openshift.io", "Route", "routes"], "route-state").await?;
        for (name, text) in routes {
            legacy.chores.push(format!("the Route {name}: delete {}", formats::route_parts(&text)));
        }
        for (name, _) in annotated(client, PODS, "pci-devices").await? {
            let chore = "replace it while the original runs, which restores its devices";
            legacy.chores.push(format!("the pod {name}: {chore}"));
        }
        Ok(legacy)
    }

    fn add(&mut self, kind: &str, name: ObjectName, uid: &str, content: Result<Content>) {
        match content {
            Ok(content) => self.records.push(Record { name, uid: uid.to_owned(), content }),
            Err(error) => self.malformed.push(format!("{kind} {name}: {error:#}")),
        }
    }

    pub fn findings(self) -> Vec<Finding> {
        let convert = "stop the original's controller, and run `kuryr upgrade convert`";
        let (of_pods, of_others) =
            self.malformed.into_iter().partition::<Vec<_>, _>(|it| it.starts_with("pod "));
        // This one has the original's name and results.
        let annotations = match (self.bare.is_empty(), of_pods.is_empty()) {
            (false, _) => {
                Finding::failure("these have the format of Queens or before", convert).about(self.bare)
            }
            (_, false) => Finding::warning("these are malformed", "replace these pods").about(of_pods),
            _ => Finding::success("none is malformed, or of Queens or before"),
        };
        let records = Vec::from_iter(self.records.iter().map(Record::to_string));
        let by_hand = "do each by hand; delete only after the takeover";
        let state = [
            Finding::failure("these records are still to be made from annotations", convert).about(records),
            Finding::failure("these cannot be read", "correct or remove the annotation").about(of_others),
            Finding::warning("no record can take these over", by_hand).about(self.chores),
        ];
        let mut state = Vec::from_iter(state.into_iter().filter(|finding| !finding.items.is_empty()));
        state.extend(state.is_empty().then(|| Finding::success("there is none")));
        let state = state.into_iter().map(|finding| Finding { check: "Legacy state", ..finding });
        [Finding { check: "Pod annotations", ..annotations }].into_iter().chain(state).collect()
    }
}
