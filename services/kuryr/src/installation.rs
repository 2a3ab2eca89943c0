//! The settings of an installation, wherever they are: in the cluster, in an overlay's folder, or in given files.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret},
};
use kube::{Api, Client};
use kuryr_cloud::Cloud;
use kuryr_config::{Config, Source, Sources};
use kuryr_runtime::k8s::failed;
use tempfile::TempDir;

use crate::cli::SettingsArgs;

/// Of the workloads, their ConfigMap and their Secret.
pub const NAMESPACE: &str = "kube-system";
/// Where the manifests mount the Secret.
pub const CREDENTIALS: &str = "/etc/kuryr-credentials";
const CONF_FILES: [&str; 2] = ["kuryr.conf", "credentials.conf"];

type Files = BTreeMap<String, Vec<u8>>;

pub struct Installation {
    pub config: Config,
    /// The files that the configuration names by their paths in a pod.
    _copies: Option<TempDir>,
}

/// The configuration of the control service in whose pod this runs.
pub fn mounted() -> Option<Sources> {
    let paths = [Path::new("/etc/kuryr").join(CONF_FILES[0]), Path::new(CREDENTIALS).join(CONF_FILES[1])];
    paths
        .iter()
        .all(|path| path.exists())
        .then(|| Sources { paths: paths.map(Source::File).into(), ..Sources::default() })
}

impl Installation {
    pub fn of(config: Config) -> Self {
        Self { config, _copies: None }
    }

    /// From what the command line gives, or else from the cluster.
    pub async fn read(client: &Client, args: &SettingsArgs) -> Result<Self> {
        if let Some(given) = Self::given(args)? {
            return Ok(given);
        }
        let installation = match deployed_files(client, args.cloud.is_none()).await? {
            Some(files) => Self::from_files(&files).context("the installation's configuration")?,
            None => {
                let advice = "pass the overlay's folder with -k, or --cloud, or --config-file";
                ensure!(args.cloud.is_some(), "the cluster has no configuration of Kuryr's; {advice}");
                Self::of(Config::from_text("")?)
            }
        };
        installation.logging_in(args)
    }

    /// `None` if the command line names no file.
    pub fn given(args: &SettingsArgs) -> Result<Option<Self>> {
        let sources = &args.config.sources;
        let installation = match (&args.overlay, mounted()) {
            (Some(dir), _) => {
                Self::from_files(&overlay_files(dir)?).with_context(|| dir.display().to_string())?
            }
            _ if !sources.paths.is_empty() => Self::of(beside_their_file(sources.load()?, sources)?),
            (None, Some(own)) => Self::of(own.load()?),
            (None, None) => return Ok(None),
        };
        installation.logging_in(args).map(Some)
    }

    /// For a node: from the usual places, if the command line names no file.
    pub fn on_host(args: &SettingsArgs) -> Result<Config> {
        Self::given(args)?.map_or_else(|| Ok(args.config.sources.load()?), |it| Ok(it.config))
    }

    pub fn logging_in(mut self, args: &SettingsArgs) -> Result<Self> {
        if args.cloud.is_some() {
            self.config.neutron = Config::from_text("")?.neutron;
            self.config.neutron.cloud = args.cloud.clone();
        }
        Ok(self)
    }

    fn from_files(files: &Files) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        for (name, content) in files {
            let text =
                str::from_utf8(content).map(|text| text.replace(CREDENTIALS, &dir.path().to_string_lossy()));
            fs::write(dir.path().join(name), text.as_ref().map_or(content.as_slice(), String::as_bytes))?;
        }
        let names = CONF_FILES.into_iter().filter(|name| files.contains_key(*name));
        let paths = names.map(|name| Source::File(dir.path().join(name))).collect();
        // The copies' folder would mean nothing to the reader.
        let shorten = |error: kuryr_config::Errors| {
            anyhow::anyhow!(error.to_string().replace(&format!("{}/", dir.path().display()), ""))
        };
        let config = Sources { paths, ..Sources::default() }.load().map_err(shorten)?;
        Ok(Self { config, _copies: Some(dir) })
    }

    /// Makes no call.
    pub fn cloud(&self) -> Result<Cloud> {
        let section = self.config.neutron.clone();
        Ok(Cloud::new(Arc::new(move || Ok(section.clone())), &mut Default::default())?)
    }
}

/// `kuryr init`'s credentials.conf names clouds.yaml by its path in a pod. Here it lies beside that file.
fn beside_their_file(mut config: Config, sources: &Sources) -> Result<Config> {
    let Some(path) = config.neutron.clouds_file.as_mut().filter(|path| !path.exists()) else {
        return Ok(config);
    };
    if let Ok(name) = path.strip_prefix(CREDENTIALS) {
        let mut beside = sources.paths.iter().map(|source| match source {
            Source::File(file) => file.with_file_name(name),
            Source::Dir(dir) => dir.join(name),
        });
        let advice =
            || format!("{} is a path in Kuryr's pods; pass the overlay's folder with -k", path.display());
        *path = beside.find(|it| it.exists()).with_context(advice)?;
    }
    Ok(config)
}

/// As `kuryr init` lays them out, or as the overlays of the repository do.
fn overlay_files(dir: &Path) -> Result<Files> {
    ensure!(dir.join(CONF_FILES[0]).exists(), "{} has no {}", dir.display(), CONF_FILES[0]);
    let mut files = Files::new();
    for folder in [dir.to_owned(), dir.join("secret")].into_iter().filter(|it| it.is_dir()) {
        for entry in fs::read_dir(folder)? {
            let (path, name) = entry.map(|it| (it.path(), it.file_name().to_string_lossy().into_owned()))?;
            if path.is_file() {
                files.insert(
                    name,
                    fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?,
                );
            }
        }
    }
    Ok(files)
}

/// Those of our ConfigMap and Secret, or of the original's ConfigMap.
async fn deployed_files(client: &Client, with_secret: bool) -> Result<Option<Files>> {
    let ours = Api::<Deployment>::namespaced(client.clone(), NAMESPACE).get_opt("kuryr-ipam-port").await;
    let volumes =
        ours.map_err(failed("find the installation"))?.and_then(|it| it.spec?.template.spec?.volumes);
    let volumes = volumes.unwrap_or_default();
    let name =
        volumes.iter().find_map(|volume| Some(&*volume.config_map.as_ref()?.name)).unwrap_or("kuryr-config");
    let map = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).get_opt(name).await;
    let Some(map) = map.map_err(failed("read the configuration"))?.and_then(|map| map.data) else {
        return Ok(None);
    };
    let mut files = Files::from_iter(map.into_iter().map(|(name, text)| (name, text.into_bytes())));
    for name in
        volumes.iter().filter_map(|it| it.secret.as_ref()?.secret_name.as_ref()).filter(|_| with_secret)
    {
        let secret = Api::<Secret>::namespaced(client.clone(), NAMESPACE).get(name).await;
        let data = secret.map_err(failed("read the credentials"))?.data.unwrap_or_default();
        files.extend(data.into_iter().map(|(name, bytes)| (name, bytes.0)));
    }
    Ok(Some(files))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{Command, parse};

    #[test]
    fn init_s_overlay_gives_its_login_by_its_folder_and_by_its_files() {
        let dir = tempfile::tempdir().unwrap();
        let login = format!("[neutron]\ncloud = c\nclouds_file = {CREDENTIALS}/clouds.yaml");
        fs::create_dir(dir.path().join("secret")).unwrap();
        for (name, text) in
            [("kuryr.conf", ""), ("secret/credentials.conf", &login), ("secret/clouds.yaml", "mine")]
        {
            fs::write(dir.path().join(name), text).unwrap();
        }
        for flags in ["-k DIR", "--config-file DIR/kuryr.conf --config-file DIR/secret/credentials.conf"] {
            let line = format!("kuryr doctor {flags}").replace("DIR", dir.path().to_str().unwrap());
            let Command::Doctor(args) = parse(line.split(' ').map(Into::into)) else { panic!() };
            let given = Installation::given(&args.settings).unwrap().unwrap();
            assert_eq!(
                fs::read_to_string(given.config.neutron.clouds_file.as_ref().unwrap()).unwrap(),
                "mine"
            );
        }
    }
}
