//! Mistakes in the overlay, applied to one replica of each service.

use std::fs;

use kuryr_integration::{
    Lab,
    command::{cmd, kubectl},
    kube,
    node::NODES,
    pod::Pod,
    pool,
    workload::WORKLOADS,
};

use super::{await_well, status_says};

const GOOD: &str = "/data/kustomize/overlays/lab";
const BAD: &str = "/data/kustomize/overlays/mistaken";
const OURS: &str = "-n kube-system -l app.kubernetes.io/name=kuryr";

fn apply_with(file: &str, edit: impl Fn(String) -> String) {
    cmd(&format!("cp -rT {GOOD} {BAD}")).run();
    let path = format!("{BAD}/{file}");
    fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    kubectl("apply -k").arg(BAD).run();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_bad_setting_image_or_credential_stalls_the_rollout_and_pods_start_on_every_node() {
        let lab = Lab::exclusive();
        lab.defer(|| drop(kubectl("apply -k").arg(GOOD).run()));
        // So that each pod needs Neutron, and with that the credential.
        pool::drain(&lab, &NODES);
        let (old, mut rounds) = (WORKLOADS.map(|it| it.containers()), 0..);
        let mut stalls = |words: &[&str], kept: &[usize]| {
            status_says(words);
            let round = rounds.next().unwrap();
            NODES
                .map(|node| lab.start(&format!("{}-{round}", node.name), node))
                .iter()
                .map(Pod::serves)
                .for_each(drop);
            for at in kept {
                let now = WORKLOADS[*at].containers();
                assert!(old[*at].iter().all(|id| now.contains(id)), "{:?} was replaced", WORKLOADS[*at]);
            }
        };
        let (setting, all) =
            (|lines: &'static str| apply_with("kuryr.conf", |text| text + lines), [0, 1, 2, 3, 4]);

        setting("[vif_pool]\nports_pool_min = five\n");
        stalls(&["watcher exits with 1", "agent exits with 1", "ports_pool_min", "found \"five\""], &all);
        apply_with("kustomization.yaml", |text| text.replace("newTag: \"", "newTag: \"missing"));
        stalls(&["watcher: on node", "agent: on node", ":missing"], &all);
        setting("[kubernetes]\napi_root = https://127.0.0.1:1\n");
        stalls(&["does not take over: cannot reach the API server"], &all);
        // The watcher has no use for these two, and is replaced.
        setting(
            "[neutron_defaults]\novs_bridge = br-tin\npod_security_groups = 00000000-0000-4000-8000-000000000000\n",
        );
        stalls(&["no bridge br-tin", "there is no security group 00000000"], &all[1..]);
        kubectl("apply -k").arg(GOOD).run();
        await_well();

        apply_with("credentials.conf", |text| text + "[neutron]\npassword = mistyped\n");
        // kubelet refreshes a mounted Secret as soon as its pod changes.
        let refresh = |value: &str| {
            kubectl(&format!("annotate pods {OURS} --overwrite lab.test/credentials={value}")).run()
        };
        refresh("mistyped");
        stalls(&["ipam-port keeps its old login", "401"], &all[1..]);
        kube::await_event(
            "the namespace",
            "involvedObject.name=kube-system",
            &["KuryrCredentialsRefused"],
            "old login",
        );
        kubectl(&format!("rollout restart deployments {OURS}")).run();
        stalls(&["does not take over", "401"], &all[1..]);
        kubectl("apply -k").arg(GOOD).run();
        refresh("corrected");
        await_well();
    }
}
