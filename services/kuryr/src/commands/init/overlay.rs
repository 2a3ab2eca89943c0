//! Writes the overlay, with the manifests of this very release inside it.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use kuryr_cloud::Delegation;
use kuryr_cloud::abilities::OVN;
use serde_json::{Value, json};

use super::{Step, cloud::Built};
use crate::{cli::InitArgs, installation::CREDENTIALS};

static MANIFESTS: [(&str, Dir); 2] = [
    ("base", include_dir!("$CARGO_MANIFEST_DIR/../../deploy/kustomize/base")),
    ("components", include_dir!("$CARGO_MANIFEST_DIR/../../deploy/kustomize/components")),
];

/// An entry of kustomize's `images`.
pub struct Image(Value);

impl Image {
    pub fn parse(reference: &str) -> Result<Self> {
        let tagged = reference.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let by_digest =
            reference.split_once('@').map(|(name, digest)| json!({"newName": name, "digest": digest}));
        let entry = by_digest.or(tagged.map(|(name, tag)| json!({"newName": name, "newTag": tag})));
        let mut entry = entry.with_context(|| format!("--image {reference:?} has no tag"))?;
        entry["name"] = json!("kuryr");
        Ok(Self(entry))
    }
}

pub fn configuration(api_root: &str, built: &Built) -> String {
    let (is_nested, has_pool) = (!built.node_subnets.is_empty(), built.pod_subnet.is_empty());
    let only_if = |condition: bool, value| if condition { value } else { "" };
    let node_subnets = built.node_subnets.join(",");
    let routes = Vec::from_iter(built.host_routes.iter().map(ToString::to_string)).join(",");
    // Only the OVN provider's cost next to nothing. They let VMs call any cluster IP.
    let balancers = if built.provider == OVN { "all" } else { "needed" };
    let kubernetes = [
        ("api_root", api_root),
        ("ssl_verify_server_crt", "true"),
        ("endpoints_driver_octavia_provider", &built.provider),
        ("pod_vif_driver", only_if(is_nested, "nested-vlan")),
        ("pod_subnets_driver", only_if(has_pool, "namespace")),
        ("pod_security_groups_driver", "policy"),
    ];
    let defaults = [
        ("project", &*built.project),
        ("pod_subnet", &built.pod_subnet),
        ("pod_security_groups", &built.group),
        ("service_subnet", &built.service_subnet),
        ("external_svc_net", &built.external_network),
    ];
    let router = only_if(has_pool, &built.router);
    let sections: [(&str, &[(&str, &str)]); 6] = [
        ("kubernetes", &kubernetes),
        ("neutron_defaults", &defaults),
        ("namespace_subnet", &[("pod_subnet_pool", &built.pool), ("pod_router", router)]),
        (
            "pod_vif_nested",
            &[("worker_nodes_subnets", &node_subnets), ("node_security_groups", &built.node_group)],
        ),
        ("host_port", &[("subnets", &built.host_subnet), ("routes", &routes)]),
        ("lb", &[("load_balancers", balancers), ("serves", only_if(built.shares_load_balancers, "class"))]),
    ];
    let mut text =
        "# Begun by `kuryr init`, and yours to edit. `kuryr check-config` lists every option.\n".to_owned();
    for (section, options) in sections {
        let given = options.iter().filter(|(_, value)| !value.is_empty());
        let lines = String::from_iter(given.map(|(name, value)| format!("{name} = {value}\n")));
        text.extend((!lines.is_empty()).then(|| format!("\n[{section}]\n{lines}")));
    }
    text
}

fn kustomization(image: &Image, components: &[&str], secrets: &[String]) -> String {
    format!(
        "apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
# components/ha gives two replicas, and components/monitoring is for Prometheus.
components: [{}]
images:
  - {}
configMapGenerator:
  - {{name: kuryr-config, namespace: kube-system, files: [kuryr.conf]}}
secretGenerator:
  - name: kuryr-credentials
    namespace: kube-system
    files: [{}]
    options: {{disableNameSuffixHash: true}}
",
        Vec::from_iter(components.iter().map(|name| format!("components/{name}"))).join(", "),
        image.0,
        secrets.join(", ")
    )
}

/// An operator's kustomization.yaml with this image, and all else as it was. `None` if it has that already.
fn with_image(present: &str, Image(wanted): &Image) -> Result<Option<String>> {
    let is_ours = |entry: &Value| entry["name"] == "kuryr";
    let parsed: Value =
        serde_saphyr::from_str(present).context("cannot read the overlay's kustomization.yaml")?;
    if parsed["images"].as_array().into_iter().flatten().find(|it| is_ours(it)) == Some(wanted) {
        return Ok(None);
    }
    let mut entries = present.lines().filter_map(|line| line.trim().strip_prefix("- "));
    let entry = entries
        .find(|text| text.starts_with('{') && serde_saphyr::from_str(text).is_ok_and(|it| is_ours(&it)));
    let advice =
        || format!("the overlay's kustomization.yaml has another image; under `images`, write: - {wanted}");
    Ok(Some(present.replacen(entry.with_context(advice)?, &wanted.to_string(), 1)))
}

/// The files of the Secret.
pub fn credentials(cloud: &str, login: Option<Delegation>) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut files = kuryr_cloud::export(cloud, None, Path::new(CREDENTIALS), login)?;
    let cloud = cloud.replace('$', "$$");
    files.push((
        "credentials.conf",
        format!("[neutron]\ncloud = {cloud}\nclouds_file = {CREDENTIALS}/clouds.yaml\n").into(),
    ));
    Ok(files)
}

pub fn write(
    args: &InitArgs,
    image: &Image,
    components: &[&str],
    configuration: &str,
    secrets: Vec<(&str, Vec<u8>)>,
    steps: &mut Vec<Step>,
) -> Result<()> {
    let secrets =
        Vec::from_iter(secrets.into_iter().map(|(name, content)| (format!("secret/{name}"), content)));
    let names = Vec::from_iter(secrets.iter().map(|(name, _)| name.clone()));
    let own = [
        ("kustomization.yaml", kustomization(image, components, &names)),
        ("kuryr.conf", configuration.to_owned()),
        (".gitignore", "secret/\n".to_owned()),
    ];
    let mut note = |path: &Path, outcome| {
        steps.push(Step { kind: "file", name: path.display().to_string(), id: String::new(), outcome });
    };
    let path = args.dir.join(own[0].0);
    if let Ok(present) = fs::read_to_string(&path)
        && let Some(text) = with_image(&present, image)?
    {
        if !args.dry_run {
            write_private(&path, text.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        note(&path, if args.dry_run { "would get the new image" } else { "has the new image" });
    }
    let own = own.map(|(name, text)| (name.to_owned(), text.into_bytes()));
    for (name, content) in own.into_iter().chain(secrets) {
        let path = args.dir.join(&name);
        // The operator may have edited it.
        let (path, outcome) = match fs::read(&path) {
            Ok(present) if present == content => (path, "found"),
            _ if args.dry_run => (path, "would be written"),
            Ok(_) => (args.dir.join(name + ".new"), "written beside yours, which differs"),
            Err(_) => (path, "written"),
        };
        if outcome.starts_with("written") {
            write_private(&path, &content).with_context(|| format!("cannot write {}", path.display()))?;
        }
        note(&path, outcome);
    }
    for (name, dir) in &MANIFESTS {
        let path = args.dir.join(name);
        if !args.dry_run {
            let extracted = fs::create_dir_all(&path).and_then(|()| dir.extract(&path));
            extracted.with_context(|| format!("cannot write {}", path.display()))?;
        }
        note(&path, if args.dry_run { "would be written" } else { "written" });
    }
    Ok(())
}

fn write_private(path: &Path, content: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(content)
}

#[cfg(test)]
mod tests {
    use kuryr_config::{Config, VifDriver};

    use super::*;

    #[test]
    fn a_new_image_enters_an_edited_overlay_or_the_command_fails() {
        let [old, new] = ["k:1", "k:2"].map(|it| Image::parse(it).unwrap());
        let edited = |image| kustomization(image, &["monitoring"], &[]) + "# mine\n";
        assert_eq!(with_image(&edited(&old), &new).unwrap(), Some(edited(&new)));
        let in_lines = "images:\n- name: kuryr\n  newName: k\n  newTag: \"1\"\n";
        assert_eq!(with_image(in_lines, &old).unwrap(), None);
        assert!(with_image(in_lines, &new).unwrap_err().to_string().contains("another image"));
    }

    #[test]
    fn a_registry_s_port_is_no_tag() {
        let entry = |reference| Image::parse(reference).ok().map(|image| image.0);
        assert_eq!(
            entry("r:5000/k:1.0"),
            Some(json!({"name": "kuryr", "newName": "r:5000/k", "newTag": "1.0"}))
        );
        assert_eq!(
            entry("k@sha256:ab"),
            Some(json!({"name": "kuryr", "newName": "k", "digest": "sha256:ab"}))
        );
        assert_eq!(entry("r:5000/k"), None);
    }

    #[test]
    fn the_configuration_for_vms_in_a_cloud_without_octavia_is_complete() {
        let id = || "00000000-0000-4000-8000-000000000000".to_owned();
        let built = Built {
            project: id(),
            router: id(),
            pool: id(),
            group: id(),
            node_subnets: vec![id()],
            ..Built::default()
        };
        let config =
            Config::from_text(&(configuration("https://api:6443", &built) + "[neutron]\ncloud = c")).unwrap();
        config.require_controller().unwrap();
        assert_eq!(config.warnings, [""; 0]);
        assert!(config.kubernetes.services && config.cni_daemon.node_ports && !config.lb.balances_all);
        assert_eq!(config.kubernetes.pod_vif_driver, VifDriver::NestedVlan);
    }

    #[test]
    fn every_service_gets_a_load_balancer_only_from_the_ovn_provider() {
        let balances_all = |provider: &str| {
            let built = Built { provider: provider.into(), ..Built::default() };
            Config::from_text(&configuration("https://api:6443", &built)).unwrap().lb.balances_all
        };
        assert_eq!(["ovn", "amphora", ""].map(balances_all), [true, false, false]);
    }
}
