//! A virtual function, which kubelet has allotted to the pod.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::TryStreamExt;
use kuryr_config::Sriov as Settings;
use kuryr_proto::kubelet::{ListPodResourcesRequest, pod_resources_lister_client::PodResourcesListerClient};
use rtnetlink::{
    Handle, LinkUnspec,
    packet_route::{
        AddressFamily,
        link::{LinkAttribute, LinkExtentMask, LinkVfInfo, VfInfo, VfInfoMac, VfInfoSpoofCheck, VfInfoVlan},
    },
};
use tonic::transport::Endpoint;

use super::{
    Binding, check_link, configure_link,
    pci::{Pci, is_userspace},
};
use crate::system::{
    Locked,
    attachments::{Attachment, Device, Function},
    links::{self, Link},
    netns::Netns,
};

const KUBELET_DEADLINE: Duration = Duration::from_secs(10);
/// DPDK drives these cards through their kernel drivers.
const BIFURCATED: [&str; 2] = ["mlx4_core", "mlx5_core"];

pub struct Sriov;

#[async_trait]
impl Binding for Sriov {
    async fn choose_device(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<Option<Device>> {
        let settings = &port.system.config.sriov;
        let resource =
            format!("{}/{}", settings.device_plugin_resource_prefix, resource(settings, attachment)?);
        let allotted = allotted(settings, &attachment.pod, &resource).await;
        let allotted = allotted.context("cannot ask kubelet for the pod's devices")?;
        let in_use = port.system.attachments.find(&attachment.id());
        let taken = || in_use.iter().flat_map(|other| &other.device);
        let free = allotted.iter().find(|address| taken().all(|it| it.address != **address));
        let address = free.with_context(|| {
            let count = allotted.len();
            format!("the pod has {count} of {resource}; it must request one for each such interface")
        })?;
        let pci = Pci::new(address)?;
        let (driver, function) = (pci.driver(), read(port, &pci).await?);
        Ok(Some(Device { address: address.clone(), driver, function: Some(function) }))
    }

    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<Option<Link>> {
        let (pci, driver) = (Pci::new(&attachment.device()?.address)?, driver(port, attachment)?);
        write(port, &pci, wanted(attachment)).await?;
        pci.rebind(&driver).await?;
        if is_userspace(&driver) {
            return Ok(None);
        }
        let (target, ifname, mtu) =
            (sandbox.clone(), attachment.link_name().to_owned(), attachment.wiring.mtu);
        let hand_over = async move |handle: &Handle| {
            let missing = || format!("the driver {driver} has made no link for {}", pci.address());
            let name = pci.link().with_context(missing)?;
            let link = LinkUnspec::new_with_index(links::get(handle, &name).await?.index).mtu(mtu);
            let set = handle.link().set(link.build()).execute().await;
            set.with_context(|| format!("cannot give {name} the MTU {mtu}"))?;
            links::hand_over(handle, &name, &target, &ifname).await
        };
        port.system.host.run(hand_over).await?;
        configure_link(attachment, sandbox).await.map(|()| None)
    }

    async fn check(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<()> {
        let (pci, driver) = (Pci::new(&attachment.device()?.address)?, driver(port, attachment)?);
        ensure!(pci.driver() == driver, "the function {} has left the driver {driver}", pci.address());
        let (found, wanted) = (read(port, &pci).await?, wanted(attachment));
        let is_kept = found.mac == wanted.mac && found.vlan == wanted.vlan;
        ensure!(is_kept, "the card has {found:?}, not {wanted:?}");
        if is_userspace(&driver) { Ok(()) } else { check_link(attachment, sandbox).await }
    }

    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()> {
        let device = attachment.device()?;
        let pci = Pci::new(&device.address)?;
        // After a reboot the card may have no functions yet.
        let Some(former) = device.function.clone().filter(|_| pci.exists()) else { return Ok(()) };
        write(port, &pci, former).await?;
        pci.rebind(&device.driver).await
    }
}

fn resource<'a>(settings: &'a Settings, attachment: &Attachment) -> Result<&'a String> {
    let physnet = &attachment.wiring.physnet;
    let resource = settings.physnet_resource_mappings.get(physnet);
    resource.with_context(|| format!("[sriov] physnet_resource_mappings names no resource for {physnet:?}"))
}

/// The one that the function has while it is the pod's.
fn driver(port: &Locked<'_>, attachment: &Attachment) -> Result<String> {
    let (settings, own) = (&port.system.config.sriov, &attachment.device()?.driver);
    let mapped = settings.resource_driver_mappings.get(resource(settings, attachment)?);
    Ok(mapped.filter(|_| !BIFURCATED.contains(&own.as_str())).unwrap_or(own).clone())
}

/// No security group sees the function's traffic, so the card must keep it to its own MAC.
fn wanted(attachment: &Attachment) -> Function {
    let wiring = &attachment.wiring;
    Function { mac: wiring.mac.clone(), vlan: wiring.vlan.into(), spoof_check: Some(true) }
}

/// The pod's devices of one resource, in the order of its containers.
async fn allotted(settings: &Settings, pod: &str, resource: &str) -> Result<Vec<String>> {
    let socket = settings.kubelet_root_dir.join("pod-resources/kubelet.sock");
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(KUBELET_DEADLINE);
    let channel = endpoint.connect().await.with_context(|| socket.display().to_string())?;
    let reply = PodResourcesListerClient::new(channel).list(ListPodResourcesRequest {}).await?;
    let pods = reply.into_inner().pod_resources;
    let own = pods.into_iter().filter(|each| pod.split_once('/') == Some((&each.namespace, &each.name)));
    let devices = own.flat_map(|pod| pod.containers).flat_map(|container| container.devices);
    Ok(devices.filter(|it| it.resource_name == resource).flat_map(|it| it.device_ids).collect())
}

async fn read(port: &Locked<'_>, pci: &Pci) -> Result<Function> {
    let (card, number) = pci.place_on_card()?;
    let read = async move |handle: &Handle| {
        let request = handle.link().get().match_name(&card);
        let request = request.set_filter_mask(AddressFamily::Unspec, vec![LinkExtentMask::Vf]);
        let link = std::pin::pin!(request.execute()).try_next().await?;
        let lists =
            link.into_iter().flat_map(|link| link.attributes).filter_map(|attribute| match attribute {
                LinkAttribute::VfInfoList(list) => Some(list),
                _ => None,
            });
        let mut function = Function::default();
        for info in lists.flatten().flat_map(|function| function.0) {
            match info {
                VfInfo::Mac(it) if it.vf_id == number => function.mac = links::mac_text(&it.mac[..6]),
                VfInfo::Vlan(it) if it.vf_id == number => function.vlan = it.vlan_id,
                VfInfo::SpoofCheck(it) if it.vf_id == number => function.spoof_check = Some(it.enabled),
                _ => {}
            }
        }
        ensure!(!function.mac.is_empty(), "the card {card} does not list its function {number}");
        Ok(function)
    };
    port.system.host.run(read).await
}

async fn write(port: &Locked<'_>, pci: &Pci, function: Function) -> Result<()> {
    let (card, number) = pci.place_on_card()?;
    let mut infos = vec![
        VfInfo::Mac(VfInfoMac::new(number, &links::mac_bytes(&function.mac)?)),
        VfInfo::Vlan(VfInfoVlan::new(number, function.vlan, 0)),
    ];
    infos.extend(function.spoof_check.map(|on| VfInfo::SpoofCheck(VfInfoSpoofCheck::new(number, on))));
    let write = async move |handle: &Handle| {
        let link = LinkUnspec::new_with_index(links::get(handle, &card).await?.index);
        let link = link.append_extra_attribute(LinkAttribute::VfInfoList(vec![LinkVfInfo(infos)]));
        let set = handle.link().set(link.build()).execute().await;
        set.with_context(|| format!("cannot set {function:?} on the function {number} of {card}"))
    };
    port.system.host.run(write).await
}
