//! What the manifests need for nodes and runtimes that the lab does not have.

use kuryr_integration::{
    Json,
    command::{cmd, kubectl},
    parse,
};
use serde_json::Value;

/// With every component that adds a container's mount or a term of affinity.
fn pod_specs() -> Vec<Value> {
    let overlay = tempfile::tempdir_in("/data/kustomize").unwrap();
    let text =
        "resources: [../base]\ncomponents: [../components/ha, ../components/okd, ../components/portmap]";
    std::fs::write(overlay.path().join("kustomization.yaml"), text).unwrap();
    let rendered = kubectl("kustomize").arg(overlay.path().display()).run();
    let script = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.stdin))))";
    let objects = cmd("python3 -c").arg(script).input(rendered).json();
    let specs = objects.items().iter().map(|it| it["spec"]["template"].clone()).filter(Value::is_object);
    let specs = Vec::from_iter(specs);
    assert_eq!(specs.len(), 5);
    specs
}

#[test]
#[ignore = "needs the lab"]
fn selinux_confines_no_container_that_mounts_a_folder_of_the_host() {
    for pod in pod_specs() {
        for container in ["containers", "initContainers"].iter().flat_map(|key| pod["spec"][key].items()) {
            let context = &container["securityContext"];
            assert!(
                context["privileged"] == true || context["seLinuxOptions"]["type"] == "spc_t",
                "{container}"
            );
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_replica_avoids_only_its_own_service_with_no_field_that_kubernetes_1_30_drops() {
    for pod in
        pod_specs().iter().filter(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] != "agent")
    {
        let (affinity, spread) = (&pod["spec"]["affinity"], &pod["spec"]["topologySpreadConstraints"][0]);
        let term = &affinity["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0]["podAffinityTerm"];
        let required = &affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0];
        for selector in [&term["labelSelector"], &required["labelSelector"], &spread["labelSelector"]] {
            assert_eq!(selector["matchLabels"], pod["metadata"]["labels"]);
        }
        assert!(!affinity.to_string().contains("matchLabelKeys"));
    }
}

/// CRI-O checks every sandbox when it starts, through the library that `cnitool` uses too.
#[test]
#[ignore = "needs the lab"]
fn a_runtime_that_checks_its_sandboxes_while_the_agent_is_down_finds_no_fault() {
    for file in ["etc/cni/10-kuryr.conflist", "deploy/kustomize/components/portmap/10-kuryr.conflist"] {
        let check = |list: &Value| {
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join("10-kuryr.conflist"), list.to_string()).unwrap();
            // The control host has no agent.
            cmd(&format!(
                "env NETCONFPATH={} CNI_PATH=/data/bin cnitool check kuryr /proc/self/ns/net",
                dir.path().display()
            ))
            .attempt()
        };
        let mut list = parse(&std::fs::read_to_string(file).unwrap());
        check(&list).unwrap();
        list["disableCheck"] = false.into();
        assert!(check(&list).unwrap_err().contains("agent"));
    }
}
