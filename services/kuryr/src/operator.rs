//! How an operator's command reaches the cluster.

use std::{collections::BTreeMap, fmt::Debug, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Service};
use kube::{Api, Client, ResourceExt, api::ListParams};
use kuryr_config::Sources;
use kuryr_proto::ObjectName;
use kuryr_runtime::{
    k8s::{Cluster, failed, finalizers::Object, from_kubeconfig, status},
    process::runtime_dir::socket_path,
    sharding::lease::{RENEWAL, ROLE_LABEL},
};
use serde::de::DeserializeOwned;

use tonic::transport::{Channel, Endpoint};

/// Neutron's, each with its flag of `openstack quota set`.
pub const QUOTAS: [(&str, &str); 6] = [
    ("port", "--ports"),
    ("network", "--networks"),
    ("subnet", "--subnets"),
    ("security_group", "--secgroups"),
    ("security_group_rule", "--secgroup-rules"),
    ("floatingip", "--floating-ips"),
];

pub async fn kube_config(kubeconfig: Option<&Path>) -> Result<kube::Config> {
    let mut config = match kubeconfig {
        Some(path) => from_kubeconfig(path).await?,
        None => kube::Config::infer().await.context("no kubeconfig; set KUBECONFIG, or pass --kubeconfig")?,
    };
    (config.connect_timeout, config.read_timeout) =
        (Some(Duration::from_secs(10)), Some(Duration::from_secs(30)));
    Ok(config)
}

/// As the operator. In one of our pods, or with no kubeconfig, as the services of the given configuration.
pub async fn connect(kubeconfig: Option<&Path>, sources: &Sources) -> Result<Client> {
    if let Some(own) = crate::installation::mounted().filter(|_| kubeconfig.is_none()) {
        return Ok(Cluster::new(&own.load()?.kubernetes).await?.client);
    }
    match kube_config(kubeconfig).await {
        Err(_) if kubeconfig.is_none() && !sources.paths.is_empty() => {
            Ok(Cluster::new(&sources.load()?.kubernetes).await?.client)
        }
        config => kuryr_runtime::k8s::operator_client(config?),
    }
}

/// All of a kind, in every namespace.
pub async fn list_all<K: Object>(client: &Client) -> Result<Vec<K>> {
    list(&Api::all(client.clone()), ListParams::default()).await
}

pub trait Namespaced: Object<Scope = NamespaceResourceScope> {}
impl<K: Object<Scope = NamespaceResourceScope>> Namespaced for K {}

/// The API of the object's namespace.
pub fn api_of<K: Namespaced>(client: &Client, object: &K) -> Api<K> {
    Api::namespaced(client.clone(), &object.namespace().unwrap_or_default())
}

/// All pages. None of a kind that the cluster does not have.
pub async fn list<K>(api: &Api<K>, params: ListParams) -> Result<Vec<K>>
where
    K: kube::Resource + Clone + DeserializeOwned + Debug,
{
    let (mut all, mut params) = (Vec::new(), params.limit(500));
    loop {
        let page = match api.list(&params).await {
            Err(error) if status(&error) == Some(404) => return Ok(all),
            page => page.map_err(failed(&format!("list {}", api.resource_url())))?,
        };
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// The status and the body of a page on a node. Through the API server, which is all that the operator's machine
/// need reach.
pub async fn ask_node(client: &Client, node: &str, port: u16, page: &str) -> Result<(u16, String)> {
    let request = http::Request::get(format!("/api/v1/nodes/{node}:{port}/proxy/{page}"));
    let (head, body) = client.send(request.body(Vec::new().into())?).await?.into_parts();
    Ok((head.status.as_u16(), String::from_utf8_lossy(&body.collect_bytes().await?).into_owned()))
}

/// The socket of a service on this host.
pub async fn dial(runtime_dir: &Path, service: &str, called: &str, advice: &str) -> Result<Channel> {
    let socket = socket_path(runtime_dir, service);
    let channel = Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await;
    channel.map_err(|_| anyhow!("no {called} answers at {}; {advice}", socket.display()))
}

/// The watcher's form of a Service lacks most selectors.
pub async fn selector_of(client: &Client, service: &ObjectName) -> Result<BTreeMap<String, String>> {
    let found = Api::<Service>::namespaced(client.clone(), &service.namespace).get(&service.name).await;
    Ok(found.map_err(failed("read the Service"))?.spec.and_then(|spec| spec.selector).unwrap_or_default())
}

pub async fn leases(client: &Client) -> Result<Vec<Lease>> {
    list(&Api::all(client.clone()), ListParams::default().labels(ROLE_LABEL)).await
}

/// A service that runs would put back what is removed. Renewals show it, whatever its clock says.
pub async fn require_stopped(client: &Client) -> Result<()> {
    let before = leases(client).await?;
    if !before.is_empty() {
        tokio::time::sleep(3 * RENEWAL).await;
    }
    let renewed = leases(client).await?.into_iter().filter(|lease| !before.contains(lease));
    let renewed = Vec::from_iter(renewed.map(|lease| lease.name_any()));
    let names = renewed.join(", ");
    ensure!(
        renewed.is_empty(),
        "Kuryr still runs ({names}); stop it first, with `kubectl delete` or systemctl"
    );
    Ok(())
}
