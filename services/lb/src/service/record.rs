//! What lb writes to Kubernetes for one Service: its KuryrLoadBalancer, finalizer and status.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use kuryr_proto::{self as proto, ObjectName, Service};
use kuryr_records::{
    KuryrLoadBalancer, SERVICE_FINALIZER,
    load_balancer::{self as klb, Allocation, FloatingIp},
    prefixes,
};
use kuryr_runtime::{
    k8s::{failed, finalizers, or_gone},
    stream::store::{Edit, RecordStore},
};
use serde_json::{Value, json};

use super::{desired::Desired, plan::bodies::Bodies};
use crate::model::tree::Tree;

/// Above this, the record leaves its members out. They would make it large, and be rewritten on every change.
const LISTED_MEMBERS: usize = 50;

/// The record and the Service as this reconcile has left them.
pub struct Record<'a> {
    pub client: &'a Client,
    pub store: &'a RecordStore<proto::KuryrLoadBalancer>,
    pub name: &'a ObjectName,
    pub service_uid: &'a str,
    pub stored: Option<Arc<proto::KuryrLoadBalancer>>,
    /// The addresses in the Service's status.
    pub published: Vec<String>,
    /// Another controller has written them.
    pub is_contested: bool,
}

impl Record<'_> {
    fn services(&self) -> Api<core::Service> {
        Api::namespaced(self.client.clone(), &self.name.namespace)
    }

    pub fn balancer_id(&self) -> &str {
        self.stored.as_ref().map_or("", |stored| &stored.load_balancer_id)
    }

    pub fn floating_ip(&self) -> Option<FloatingIp> {
        let ip = self.stored.as_ref()?.floating_ip.clone()?;
        let alloc_method = if ip.allocated { Allocation::Pool } else { Allocation::User };
        Some(FloatingIp { ip_id: ip.id, ip_addr: ip.address, alloc_method })
    }

    pub async fn service_exists(&self) -> Result<bool> {
        Ok(finalizers::live_uid(self.services(), &self.name.name).await?.as_deref() == Some(self.service_uid))
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.store.read(self.name).await?.is_some())
    }

    pub async fn set_finalizer(&self, present: bool) -> Result<()> {
        finalizers::set(&self.services(), &self.name.name, self.service_uid, SERVICE_FINALIZER, present).await
    }

    /// Before any address becomes a member, the record lists it, so that ipam-port does not reuse it.
    /// With `actual`, which is all that Octavia has, the others are dropped.
    pub async fn reserve(&mut self, spec: klb::Spec, desired: &Desired, actual: Option<&Tree>) -> Result<()> {
        let listed = self.stored.iter().flat_map(|stored| stored.member_addresses.clone());
        let addresses =
            actual.map_or_else(|| listed.chain(addresses(desired)).collect(), |tree| in_use(desired, tree));
        let Some(stored) = &self.stored else {
            let mut record = KuryrLoadBalancer::new(&self.name.name, spec);
            record.status = Some(klb::Status::default());
            record.metadata.finalizers = Some(vec![klb::FINALIZER.to_owned()]);
            record.metadata.owner_references =
                Some(vec![kuryr_records::owner("Service", &self.name.name, self.service_uid)]);
            record.annotations_mut().insert(klb::MEMBER_ADDRESSES.to_owned(), join(&addresses));
            self.stored = self.store.write(self.name, None, Edit::Put(record)).await?;
            return Ok(());
        };
        if !addresses.iter().eq(&stored.member_addresses) {
            self.patch(json!({"metadata": {"annotations": {klb::MEMBER_ADDRESSES: join(&addresses)}}}))
                .await?;
        }
        Ok(())
    }

    /// Records the load balancer as it is, with nothing pending. Addresses that left it are free from now on.
    pub async fn describe(&mut self, spec: klb::Spec, desired: &Desired, tree: &Tree) -> Result<()> {
        let addresses = in_use(desired, tree);
        let status = klb::Status { service_pub_ip_info: self.floating_ip(), ..status(desired, tree) };
        let (spec, status) = (json!(spec), json!(status));
        let same = |stored: &proto::KuryrLoadBalancer| {
            stored.digest == klb::digest(&spec, &status) && stored.member_addresses.iter().eq(&addresses)
        };
        if self.stored.as_deref().is_some_and(same) {
            return Ok(());
        }
        let annotations = json!({klb::MEMBER_ADDRESSES: join(&addresses)});
        let (spec, status) =
            (replacing(spec, &klb::Spec::OPTIONAL), replacing(status, &klb::Status::OPTIONAL));
        self.patch(json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status})).await
    }

    pub async fn set_trusted(&mut self, addresses: &BTreeSet<std::net::IpAddr>) -> Result<()> {
        let addresses: BTreeSet<_> = addresses.iter().map(ToString::to_string).collect();
        if self.stored.as_ref().is_some_and(|stored| !stored.guarded_addresses.iter().eq(&addresses)) {
            self.patch(json!({"metadata": {"annotations": {klb::GUARDED_ADDRESSES: join(&addresses)}}}))
                .await?;
        }
        Ok(())
    }

    pub async fn set_floating_ip(&mut self, ip: Option<FloatingIp>) -> Result<()> {
        if self.floating_ip() != ip {
            self.patch(json!({"status": {"service_pub_ip_info": ip}})).await?;
        }
        Ok(())
    }

    /// Only the version that was read, so that a stale index cannot drop a reserved address.
    async fn patch(&mut self, patch: Value) -> Result<()> {
        if let Some(stored) = &self.stored {
            self.stored = self.store.write(self.name, Some(stored), Edit::Patch(patch)).await?;
        }
        Ok(())
    }

    pub async fn remove(&mut self) -> Result<()> {
        // Another finalizer may hold it, and it must not keep ports from being freed.
        if self.stored.as_ref().is_some_and(|it| it.deleting && !it.member_addresses.is_empty()) {
            self.patch(json!({"metadata": {"annotations": {klb::MEMBER_ADDRESSES: ""}}})).await?;
        }
        let Some(stored) = self.stored.take() else { return Ok(()) };
        let records = Api::<KuryrLoadBalancer>::namespaced(self.client.clone(), &self.name.namespace);
        finalizers::remove_record(&records, &self.name.name, &stored.uid, klb::FINALIZER).await
    }

    pub fn is_published(&self, address: &str) -> bool {
        self.published == [address]
    }

    pub async fn publish(&mut self, address: &str) -> Result<()> {
        self.set_ingress(vec![address.to_owned()]).await
    }

    pub async fn unpublish(&mut self, address: &str) -> Result<()> {
        self.set_ingress(self.published.iter().filter(|other| *other != address).cloned().collect()).await
    }

    async fn set_ingress(&mut self, addresses: Vec<String>) -> Result<()> {
        if addresses == self.published || self.is_contested {
            return Ok(());
        }
        // Another controller may have been quicker than the watcher shows.
        let api = self.services();
        let live = api.get_opt(&self.name.name).await.map_err(failed("read the Service"))?;
        let Some(live) = live
            .filter(|it| it.uid().as_deref() == Some(self.service_uid) && klb::other_writer(it).is_none())
        else {
            return Ok(());
        };
        let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
        let patch = json!({"metadata": {"resourceVersion": live.resource_version()}, "status": {"loadBalancer": {"ingress": ingress}}});
        let params = PatchParams { field_manager: Some(klb::FIELD_MANAGER.into()), ..PatchParams::default() };
        let patched = api.patch_status(&self.name.name, &params, &Patch::Merge(patch)).await;
        or_gone(patched).map_err(failed("write the Service's status"))?;
        self.published = addresses;
        Ok(())
    }
}

/// A merge patch keeps what it does not name.
fn replacing(mut value: Value, optional: &[&str]) -> Value {
    for key in optional {
        value[*key] = value[*key].take();
    }
    value
}

fn join(addresses: &BTreeSet<String>) -> String {
    addresses.iter().map(String::as_str).collect::<Vec<_>>().join(",")
}

fn addresses(desired: &Desired) -> impl Iterator<Item = String> {
    let members = desired.listeners.iter().flat_map(|listener| listener.members.keys());
    members.map(|(address, _)| address.to_string()).chain(desired.admitted_pods.iter().cloned())
}

/// Those that the load balancer names, or is about to.
fn in_use(desired: &Desired, tree: &Tree) -> BTreeSet<String> {
    let members = tree.pools.iter().flat_map(|(_, members)| members).map(|member| member.address.clone());
    let admitted =
        tree.listeners.iter().flat_map(|it| &it.allowed_cidrs).filter_map(|text| prefixes::parse(text));
    let is_leaving = |prefix: &_| desired.listeners.iter().all(|listener| !listener.allowed.contains(prefix));
    let leaving =
        admitted.filter(prefixes::is_host).filter(is_leaving).map(|prefix| prefix.addr().to_string());
    members.chain(leaving).chain(addresses(desired)).collect()
}

fn is_small(desired: &Desired) -> bool {
    desired.listeners.iter().map(|listener| listener.members.len()).sum::<usize>() <= LISTED_MEMBERS
}

pub fn spec(service: &Service, desired: &Desired, bodies: &Bodies, groups: &[String]) -> klb::Spec {
    let port = |port: &proto::ServicePort| klb::ServicePort {
        name: Some(port.name.clone()).filter(|name| !name.is_empty()),
        port: port.port,
        protocol: port.protocol.clone(),
        target_port: port.target.clone(),
    };
    // One slice for each target port of each listener, which is how the original pairs them up again.
    let mut slices = Vec::<klb::Slice>::new();
    for listener in desired.listeners.iter().filter(|_| is_small(desired)) {
        let mut ports = service.ports.iter();
        let source = ports.find(|it| it.port == u32::from(listener.port) && it.protocol == listener.protocol);
        for ((address, target), member) in &listener.members {
            let name = source.and_then(|source| port(source).name);
            let ports =
                vec![klb::SlicePort { name, port: (*target).into(), protocol: listener.protocol.clone() }];
            let at = slices.iter().position(|slice| slice.ports == ports).unwrap_or(slices.len());
            if at == slices.len() {
                slices.push(klb::Slice { ports, endpoints: Vec::new() });
            }
            let owner =
                member.name.rsplit_once(':').map(|(owner, _)| owner).filter(|owner| *owner != desired.name);
            let pod = owner.and_then(|pod| pod.split_once('/'));
            slices[at].endpoints.push(klb::Endpoint::ready(address.to_string(), pod));
        }
    }
    let timeout =
        |at: usize| desired.listeners.iter().find_map(|listener| listener.timeouts[at]).unwrap_or_default();
    klb::Spec {
        ip: desired.vip.address.to_string(),
        lb_ip: Some(service.load_balancer_ip.clone()).filter(|ip| !ip.is_empty()),
        r#type: service.r#type.clone(),
        project_id: bodies.project.to_owned(),
        subnet_id: desired.vip.subnet.clone(),
        security_groups_ids: groups.to_vec(),
        provider: bodies.provider.to_owned(),
        timeout_client_data: timeout(0),
        timeout_member_data: timeout(1),
        ports: service.ports.iter().map(port).collect(),
        endpoint_slices: slices,
    }
}

fn status(desired: &Desired, tree: &Tree) -> klb::Status {
    let balancer = &tree.balancer;
    let part = |id: &str, name: &str| klb::Part {
        id: id.to_owned(),
        name: name.to_owned(),
        project_id: balancer.project_id.clone(),
    };
    let mut status = klb::Status {
        loadbalancer: Some(klb::Balancer {
            part: part(&balancer.id, &balancer.name),
            ip: balancer.vip_address.clone(),
            subnet_id: balancer.vip_subnet_id.clone(),
            port_id: balancer.vip_port_id.clone(),
            provider: balancer.provider.clone(),
            security_groups: Vec::new(),
        }),
        ..Default::default()
    };
    for listener in &tree.listeners {
        let (loadbalancer_id, protocol) = (balancer.id.clone(), listener.protocol.clone());
        let mut wanted = desired.listeners.iter();
        let wanted = wanted.find(|it| it.port == listener.protocol_port && it.protocol == protocol);
        let [timeout_client_data, timeout_member_data] =
            wanted.map(|wanted| wanted.timeouts).unwrap_or_default();
        status.listeners.push(klb::Listener {
            part: part(&listener.id, &listener.name),
            port: listener.protocol_port.into(),
            loadbalancer_id,
            protocol,
            timeout_client_data,
            timeout_member_data,
        });
        let Some((pool, members)) = tree.pool_of(listener) else { continue };
        status.pools.push(klb::Pool {
            part: part(&pool.id, &pool.name),
            loadbalancer_id: balancer.id.clone(),
            listener_id: listener.id.clone(),
            protocol: pool.protocol.clone(),
        });
        status.members.extend(members.iter().filter(|_| is_small(desired)).map(|member| klb::Member {
            part: part(&member.id, &member.name),
            pool_id: pool.id.clone(),
            subnet_id: member.subnet_id.clone(),
            ip: member.address.clone(),
            port: member.protocol_port.into(),
        }));
    }
    // Octavia's order is not stable, and the record must be.
    status.listeners.sort_by(|a, b| a.part.id.cmp(&b.part.id));
    status.pools.sort_by(|a, b| a.part.id.cmp(&b.part.id));
    status.members.sort_by(|a, b| a.part.id.cmp(&b.part.id));
    status
}
