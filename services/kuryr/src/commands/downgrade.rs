//! `kuryr downgrade`. Every step can run twice, and none takes a port from a pod.

mod policies;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use kuryr_cloud::{Ownership, neutron::PortChange};
use kuryr_config::Config;
use kuryr_proto::{ObjectName, Pod, pod::Life};
use kuryr_records::{
    KuryrGroupSet, KuryrLoadBalancer, KuryrNetwork, KuryrNode, KuryrPort, Ledger, POD_FINALIZER, kuryr_port,
    ledger::Port, load_balancer, network, vif,
};
use kuryr_runtime::{
    host_name,
    k8s::{
        cluster_id, failed,
        finalizers::{self, Object},
        or_gone,
    },
};
use serde_json::json;

use crate::{
    cli::{Downgrade, DowngradeArgs},
    installation::Installation,
    inventory::{Inventory, Resource},
    operator::{connect, list_all, require_stopped},
    snapshot::Snapshot,
    terminal::{Consent, print},
};

pub async fn run(args: DowngradeArgs) -> Result<()> {
    let (sources, consent) = (&args.settings.config.sources, Consent(args.yes));
    if let Downgrade::Node = args.step {
        let node =
            kuryr_agent::Leftovers::find(Arc::new(Installation::on_host(&args.settings)?), &host_name()?)
                .await?;
        if consent.to_remove("idle ports' links, the node ports, and the agent's hold on running pods")? {
            node.hand_back().await?;
        }
    } else {
        let client = &connect(args.kubeconfig.as_deref(), sources).await?;
        let installation = Installation::read(client, &args.settings).await?;
        let config = &installation.config;
        let (cloud, id) = (installation.cloud()?, cluster_id(client, &config.kubernetes).await?);
        let inventory = &Inventory::new(config, &cloud, &id).await?;
        if args.yes {
            require_stopped(client).await?;
        }
        let handover =
            Handover { client, config, inventory, cluster: &Snapshot::read(client, None).await?, consent };
        if let Downgrade::Prepare = args.step { handover.prepare().await? } else { handover.finish().await? }
    }
    print(if args.yes { "done\n" } else { "nothing has changed; add --yes\n" })
}

struct Handover<'a> {
    client: &'a Client,
    config: &'a Config,
    inventory: &'a Inventory,
    cluster: &'a Snapshot,
    consent: Consent,
}

impl Handover<'_> {
    async fn prepare(&self) -> Result<()> {
        self.hand_over_policies().await?;
        for (node, ledger) in &self.cluster.ledgers {
            let ledger = ledger.as_ref().map_err(|why| anyhow!("the KuryrNode {node} cannot be read: {why}"));
            self.hand_over_ports(node, ledger?).await?;
        }
        self.inventory.remove_if(self.consent, &self.inventory.forwarding().await?).await?;
        self.remove_spares().await?;
        self.hand_over_networks().await?;
        self.inventory.disown(self.consent).await?;
        // The original leaves this load balancer to the installer.
        if let Some(record) = self.cluster.balancers.get(&ObjectName::new("default", "kubernetes"))
            && self.consent.to_remove("the record of default/kubernetes; its load balancer stays")?
        {
            let api = Api::<KuryrLoadBalancer>::namespaced(self.client.clone(), "default");
            finalizers::remove_record(&api, &record.name, &record.uid, load_balancer::FINALIZER).await?;
        }
        for name in self.cluster.group_sets.keys() {
            self.delete(Api::<KuryrGroupSet>::all(self.client.clone()), name).await?;
        }
        super::uninstall::remove_gates(self.client, self.consent).await?;
        // Without them, our next start looks for the original again.
        super::uninstall::remove_leases(self.client, self.consent).await
    }

    async fn delete<K: Object>(&self, api: Api<K>, name: &str) -> Result<()> {
        if self.consent.to_remove(format!("the {} {name}", K::kind(&())))? {
            or_gone(api.delete(name, &DeleteParams::default()).await).map_err(failed("delete a record"))?;
        }
        Ok(())
    }

    /// The ledger goes last, since it is all that leads to the idle ports.
    async fn hand_over_ports(&self, node: &str, ledger: &Ledger) -> Result<()> {
        for port in &ledger.ports {
            let pod = port.holder.as_ref().and_then(|holder| {
                let pod = self.cluster.pods.get(&holder.pod()).filter(|pod| pod.runtime_uid() == holder.uid);
                pod.filter(|pod| pod.life() != Life::Finished)
            });
            match pod {
                Some(pod) if port.interface().is_empty() => self.hand_over_pod(pod, ledger, port).await?,
                Some(_) => {}
                // A static pod can run without its mirror.
                None if port.holder.as_ref().is_some_and(|holder| holder.is_static) => {}
                None => {
                    let what = format!("the port {}, which no pod on {node} has", port.id);
                    if self.consent.to_remove(what)? {
                        let own = Ownership::recorded_port(port);
                        self.inventory.neutron.delete_port_or_subport(&own).await?;
                    }
                }
            }
        }
        self.delete(Api::<KuryrNode>::all(self.client.clone()), node).await
    }

    async fn hand_over_pod(&self, pod: &Pod, ledger: &Ledger, main: &Port) -> Result<()> {
        let key = pod.object_name();
        // The original takes a port with a pool's name for idle, whoever has it.
        if main.name == "kuryr-pool-port"
            && self.consent.to_write(format!("the name of the port {}", main.id))?
        {
            let change =
                PortChange { name: Some(key.to_string().chars().take(255).collect()), ..Default::default() };
            self.inventory.neutron.update_port(&main.id, &change, None).await?;
        }
        let record = self.cluster.ports.get(&key);
        let is_mirrored =
            record.is_some_and(|it| it.pod_uid == pod.uid && it.port_id == main.id && !it.deleting);
        if is_mirrored || !self.consent.to_write(format!("the KuryrPort {key}"))? {
            return Ok(());
        }
        let api = Api::<KuryrPort>::namespaced(self.client.clone(), &key.namespace);
        if let Some(stale) = record {
            finalizers::remove_record(&api, &key.name, &stale.uid, kuryr_port::FINALIZER).await?;
        }
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), &key.namespace);
        if pod.life() == Life::Live && !pod.is_static() {
            finalizers::set(&pods, &key.name, &pod.uid, POD_FINALIZER, true).await?;
        }
        let places = vif::Places {
            bridge: self.config.neutron_defaults.bridge(),
            vhost_sockets: &self.config.vhostuser.mount_point,
        };
        let vifs = vif::vifs(ledger, &self.cluster.held_by(pod), !pod.addresses.is_empty(), places);
        let created = api.create(&PostParams::default(), &KuryrPort::of(pod, vifs)).await;
        created.map(drop).map_err(failed(&format!("create the KuryrPort {key}")))
    }

    async fn remove_spares(&self) -> Result<()> {
        let mut resources = self.inventory.list().await?;
        resources.retain(|it| matches!(it, Resource::Network(it) if it.name.starts_with(network::SPARE_UID)));
        self.inventory.remove_if(self.consent, &resources).await?;
        let api = Api::<KuryrNetwork>::namespaced(self.client.clone(), network::SPARE_NAMESPACE);
        for (key, record) in self.cluster.networks.iter().filter(|(_, record)| network::is_spare(record)) {
            if self.consent.to_remove(format!("the KuryrNetwork {key}"))? {
                finalizers::remove_record(&api, &key.name, &record.uid, network::FINALIZER).await?;
            }
        }
        Ok(())
    }

    async fn hand_over_networks(&self) -> Result<()> {
        for record in list_all::<KuryrNetwork>(self.client).await? {
            let key = ObjectName::new(&record.namespace().unwrap_or_default(), &record.name_any());
            let api = Api::<KuryrNetwork>::namespaced(self.client.clone(), &key.namespace);
            // The original would delete the user's own network with the namespace.
            if record.spec.existing_subnets.is_some() {
                if self.consent.to_remove(format!("the KuryrNetwork {key}; its subnets stay"))? {
                    let uid = record.uid().unwrap_or_default();
                    finalizers::remove_record(&api, &key.name, &uid, network::FINALIZER).await?;
                }
            } else if record.spec.project_id.is_none()
                && self.consent.to_write(format!("the KuryrNetwork {key}"))?
            {
                let namespace = self.cluster.namespaces.get(&key.namespace).cloned().unwrap_or_default();
                let driver = self.config.kubernetes.namespace_project_driver;
                let project = self.config.neutron_defaults.project_of(driver, namespace.project.as_deref());
                let spec =
                    json!({"nsName": key.namespace, "nsLabels": namespace.labels, "projectId": project.ok()});
                let patch = Patch::Merge(json!({"spec": spec}));
                let patched = api.patch(&key.name, &PatchParams::default(), &patch).await;
                or_gone(patched).map_err(failed("write a KuryrNetwork"))?;
            }
        }
        Ok(())
    }

    /// Neutron refuses to delete a group that a port still has.
    async fn finish(&self) -> Result<()> {
        let mut resources = self.inventory.list().await?;
        resources.retain(|resource| matches!(resource, Resource::Group(_) | Resource::AddressGroup(_)));
        self.inventory.remove_if(self.consent, &resources).await
    }
}
