//! A worker that is a whole machine: systemd, cgroup v2, and Open vSwitch on the kernel's datapath. It is emulated, so
//! `integration/matrix` boots the lab that it needs.

use std::fs;

use kuryr_integration::{
    Json,
    client::Client,
    command::{cmd, kubectl},
    env, kube,
    namespace::Namespace,
    newcomer::{Application, SLOW, await_ready},
    node::{MACHINE, NODE2},
    wait::{check, such_that, within},
};
use serde_json::json;

/// Waits until each container runs anew.
fn reboot(application: &Application) {
    let containers = || {
        let near = application.pods.iter().filter(|pod| pod.node().name == MACHINE.name);
        Vec::from_iter(near.map(|pod| pod.object()["status"]["containerStatuses"][0].take()))
    };
    let before = containers();
    cmd("/lab/machine off").run();
    cmd("/lab/machine on").run();
    within(SLOW, "its pods run again", || {
        let now = containers();
        check(
            now.iter()
                .zip(&before)
                .all(|(now, old)| now["ready"] == true && now["containerID"] != old["containerID"]),
            now.clone(),
        )
    });
}

mod under_systemd {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn pods_services_and_policy_work_on_the_kernel_s_datapath_also_after_a_reboot() {
        // Apart, since one command would not be given the time for both.
        cmd("/lab/machine on").run();
        cmd("/lab/deploy machine").run();
        assert_eq!(MACHINE.cmd("cat /proc/1/comm").run(), "systemd");
        assert_eq!(MACHINE.cmd("ls /opt/cni/bin").run(), "kuryr-cni\nloopback");
        let application = Application::start(MACHINE, NODE2);
        application.works();
        let datapath = MACHINE.cmd("ovs-dpctl show").run();
        assert!(datapath.starts_with("system@") && datapath.contains("(geneve"), "{datapath}");
        let groups = MACHINE.cmd("systemctl list-units --type scope --plain cri-containerd-*").run();
        assert!(groups.contains("cri-containerd-"), "{groups}");
        Client::inside(&application.pods[0]).reaches("127.0.0.1", 7001, &["a:7001"]);
        let public = application.namespace.service("public").public().create().await_published();
        Client::outside().reaches(&public, 80, &["a:7001"]);
        application.isolate();
        application.is_isolated();

        let address = application.pods[0].ip();
        reboot(&application);
        assert_eq!(application.pods[0].ip(), address);
        application.is_isolated();
        Application::start(MACHINE, NODE2).works();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_shipped_units_serve_pods_by_hand_also_after_a_reboot() {
        cmd("/lab/leave-cloud").run();
        cmd("/lab/machine on").run();
        let [project, pods, group, services, nodes] =
            ["PROJECT", "POD_SUBNET", "POD_SECURITY_GROUP", "SERVICE_SUBNET", "NODE_SUBNET"]
                .map(|name| env(&format!("LAB_{name}")));
        let settings = format!(
            "[kubernetes]\nkubeconfig = {}\nendpoints_driver_octavia_provider = ovn\n[neutron]\ncloud = kuryr\n[host_port]\nsubnets = {nodes}\n\
             [neutron_defaults]\nproject = {project}\npod_subnet = {pods}\npod_security_groups = {group}\nservice_subnet = {services}\n",
            env("KUBECONFIG")
        );
        kubectl("create namespace kuryr-system").run();
        cmd("sh -c").arg("/data/bin/kuryr crds | kubectl apply -f -").run();
        let steps = "cp -dp --remove-destination /data/bin/* /usr/local/bin/
            cp etc/systemd/* /etc/systemd/system/
            install -D -m 600 /dev/stdin /etc/kuryr/kuryr.conf
            systemctl enable --now kuryr-k8s-controller
            systemctl enable --now kuryr-daemon && /usr/local/bin/kuryr install-cni";
        MACHINE.script(steps).input(settings).run();
        let application = Application::start(MACHINE, MACHINE);
        application.works();
        application.isolate();
        application.is_isolated();

        // Idle ports are parked in a namespace that outlives the agent only if its unit shares the host's mounts.
        let parked = || MACHINE.cmd("ovs-vsctl --bare --columns name,ifindex list interface").run();
        within(SLOW, "the pool is full", || {
            such_that(kube::get("/apis/openstack.org/v1/kuryrnodes/node4"), |it| {
                it["status"]["idle"].as_u64() > Some(0)
            })
        });
        let before = parked();
        MACHINE.cmd("systemctl restart kuryr-daemon").run();
        await_ready(&application.namespace.start("later", MACHINE));
        let after = parked();
        assert!(before.split("\n\n").all(|link| after.contains(link)), "{before}\nand then\n{after}");

        reboot(&application);
        application.is_isolated();
        assert_eq!(
            MACHINE.cmd("systemctl show --value -p NRestarts kuryr-daemon kuryr-k8s-controller").run(),
            "0\n\n0"
        );
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_lab_s_own_kind_of_worker_runs_limited_pods_under_cgroup_v2() {
        cmd("/lab/leave-cloud").run();
        cmd("/lab/machine on").run();
        // It is only the host.
        MACHINE.cmd("systemctl stop kubelet containerd").run();
        kube::delete(&MACHINE.path());
        fs::create_dir("/data/node6").unwrap();
        MACHINE
            .script(
                "mount --bind /mnt /data/node6; /lab/cgroup kuryr-lab /lab/node 6 >/log/node6-start.log 2>&1",
            )
            .run();
        within(SLOW, "it has registered", || {
            kubectl("taint node node6 --overwrite lab.test/guest:NoSchedule").attempt()
        });
        fs::write("/data/node6/host", MACHINE.name).unwrap();
        cmd("/lab/deploy flat").run();

        let namespace = Namespace::lasting();
        let pod = namespace
            .pod("limited")
            .with("nodeName", json!("node6"))
            .with_container("resources", json!({"limits": {"memory": "64Mi"}}))
            .create();
        await_ready(&pod);
        NODE2.reaches(pod.object()["status"]["podIP"].text(), "limited");
        assert_eq!(pod.exec("cat /sys/fs/cgroup/memory.max").run(), (64 << 20).to_string());
    }
}
