//! How an operator's command reaches the cluster, the installation's settings and the cloud.

use std::{collections::BTreeMap, fmt::Debug, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use kuryr_cloud::Cloud;
use kuryr_config::{Config, Source, Sources};
use kuryr_runtime::{
    k8s::{Cluster, failed, finalizers::Object, from_kubeconfig, status},
    process::grpc::socket_path,
    sharding::lease::{RENEWAL, ROLE_LABEL},
};
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

/// Of the workloads, their ConfigMap and their Secret.
pub const NAMESPACE: &str = "kube-system";
/// Where the manifests mount the Secret.
pub const CREDENTIALS: &str = "/etc/kuryr-credentials";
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

/// As the operator. With no kubeconfig, as the services of the given configuration.
pub async fn connect(kubeconfig: Option<&Path>, sources: &Sources) -> Result<Client> {
    match kube_config(kubeconfig).await {
        Err(_) if kubeconfig.is_none() && !sources.paths.is_empty() => {
            Ok(Cluster::new(&sources.load()?.kubernetes).await?.client)
        }
        config => kuryr_runtime::k8s::operator_client(config?),
    }
}

pub struct Installation {
    pub config: Config,
    /// The files that the configuration names, if it is the cluster's.
    _copies: Option<TempDir>,
}

impl Installation {
    pub fn of(config: Config) -> Self {
        Self { config, _copies: None }
    }

    /// From the given files, or else from the cluster.
    pub async fn read(client: &Client, sources: &Sources) -> Result<Self> {
        if !sources.paths.is_empty() {
            return Ok(Self::of(sources.load()?));
        }
        let (files, dir) = (deployed_files(client).await?, tempfile::tempdir()?);
        for (name, content) in &files {
            let text = String::from_utf8_lossy(content).replace(CREDENTIALS, &dir.path().to_string_lossy());
            std::fs::write(dir.path().join(name), text)?;
        }
        let names = ["kuryr.conf", "credentials.conf"].into_iter().filter(|name| files.contains_key(*name));
        let paths = names.map(|name| Source::File(dir.path().join(name))).collect();
        let config =
            Sources { paths, ..sources.clone() }.load().context("the installation's configuration")?;
        Ok(Self { config, _copies: Some(dir) })
    }

    /// Makes no call.
    pub fn cloud(&self) -> Result<Cloud> {
        let section = self.config.neutron.clone();
        Ok(Cloud::new(Arc::new(move || Ok(section.clone())), &mut Default::default())?)
    }
}

/// Those of our ConfigMap and Secret, or of the original's ConfigMap.
async fn deployed_files(client: &Client) -> Result<BTreeMap<String, Vec<u8>>> {
    let ours = Api::<Deployment>::namespaced(client.clone(), NAMESPACE).get_opt("kuryr-ipam-port").await;
    let volumes =
        ours.map_err(failed("find the installation"))?.and_then(|it| it.spec?.template.spec?.volumes);
    let volumes = volumes.unwrap_or_default();
    let name =
        volumes.iter().find_map(|volume| Some(&*volume.config_map.as_ref()?.name)).unwrap_or("kuryr-config");
    let map = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).get_opt(name).await;
    let map = map.map_err(failed("read the configuration"))?.and_then(|map| map.data);
    let map = map.context("the cluster has no configuration of Kuryr's; pass --config-file")?;
    let mut files = BTreeMap::from_iter(map.into_iter().map(|(name, text)| (name, text.into_bytes())));
    for name in volumes.iter().filter_map(|volume| volume.secret.as_ref()?.secret_name.as_ref()) {
        let secret = Api::<Secret>::namespaced(client.clone(), NAMESPACE).get(name).await;
        let data = secret.map_err(failed("read the credentials"))?.data.unwrap_or_default();
        files.extend(data.into_iter().map(|(name, bytes)| (name, bytes.0)));
    }
    Ok(files)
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
