//! A pod's port and records, from its creation to its end.

use kuryr_integration::{
    Json, Lab, env, kube, neutron,
    node::{NODE1, Pings, tap},
    pod::{Pod, vif},
    pool::{self, State},
    wait::{check, eventually, such_that, throughout, within},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab"]
fn a_pod_has_a_marked_port_a_record_and_finalizers_until_it_is_deleted() {
    let lab = Lab::shared();
    let pod = lab.start("web", NODE1);
    let (ip, port, record) = (pod.serves(), pod.port(), pod.active_record());

    eventually("the pod has its finalizer", || check(pod.has_finalizer(), pod.object()["metadata"].clone()));
    let metadata = &record["metadata"];
    assert_eq!(metadata["finalizers"], json!(["kuryr.openstack.org/kuryrport-finalizer"]));
    assert_eq!(metadata["labels"]["kuryr.openstack.org/nodeName"], NODE1.name);
    assert_eq!(metadata["ownerReferences"][0]["uid"], pod.uid);
    assert_eq!(record["spec"]["podNodeName"], NODE1.name);
    assert_eq!(record["status"]["vifs"]["eth0"]["vif"]["versioned_object.name"], "VIFOpenVSwitch");
    for (field, value) in [("id", &port.id), ("address", &port.mac), ("vif_name", &tap(&port.id))] {
        assert_eq!(vif(&record)[field], *value, "{field}");
    }
    assert_eq!(pod.event("KuryrPortUpdatedWithVIFs")["type"], "Normal");

    let in_neutron = eventually("the port is ACTIVE, tagged and named after its pod", || {
        such_that(neutron::get("port", &port.id), |now| {
            now["status"] == "ACTIVE"
                && now["tags"] != json!([])
                && now["name"] == format!("{}/web", lab.namespace)
        })
    });
    assert_eq!(in_neutron["fixed_ips"], json!([{"subnet_id": env("LAB_POD_SUBNET"), "ip_address": ip}]));
    for (field, value) in neutron::marked_port(&kube::cluster_id(), NODE1.name).as_object().unwrap() {
        assert_eq!(in_neutron[field], *value, "{field}");
    }

    pod.remove();
}

#[test]
#[ignore = "needs the lab"]
fn a_finished_pod_gives_up_its_port_and_a_terminating_one_keeps_it() {
    let lab = Lab::shared();
    // Under ML2/OVS the router is on this worker, so the pings cross no tunnel.
    let [job, slow] = ["job", "slow"].map(|name| lab.pod(name).on(NODE1).until_finished().create());
    job.serves();
    let (ip, port) = (slow.serves(), slow.port());
    let pings = Pings::start(NODE1, &ip);

    slow.delete();
    job.finish();
    job.await_released();
    eventually("the job has no finalizer", || check(!job.has_finalizer(), job.object()["metadata"].clone()));
    assert_eq!(job.object()["status"]["phase"], "Succeeded");

    throughout(2, "the terminating pod holds its port", || {
        such_that(pool::ids(&slow.held_ports()), |held| *held == [port.id.as_str()]).map(drop)
    });
    pings.assert_none_lost();
    assert!(slow.has_finalizer());
    slow.finish();
    slow.await_gone();
}

#[test]
#[ignore = "needs the lab"]
fn a_pod_that_returns_under_its_old_name_gets_a_port_of_its_own() {
    let lab = Lab::exclusive();
    let old = lab.start("web-0", NODE1);
    old.serves();
    old.active_record();
    let old_port = old.port();

    // Kuryr hears nothing of the deletion; when its watches resume, the name has a new UID.
    lab.api_server().black_hole();
    old.force_delete();
    let new = lab.start("web-0", NODE1);

    let ip = new.serves();
    let pings = Pings::start(NODE1, &ip);
    let port = new.port();
    assert_eq!(port.ip(), ip);
    old.await_released();
    assert_eq!(vif(&new.active_record())["id"], port.id);
    if port.id != old_port.id {
        eventually("the old port is free again", || {
            such_that(pool::state_of(&old_port.id), |state| matches!(state, None | Some(State::Idle)))
        });
    }
    pings.assert_none_lost();
    assert!(new.has_finalizer());
}

#[test]
#[ignore = "needs the lab"]
fn host_network_and_unschedulable_pods_get_no_port_and_hold_up_nobody() {
    let lab = Lab::shared();
    let host = lab.pod("host").on(NODE1).host_network().create();
    let nowhere = lab.pod("nowhere").with("nodeSelector", json!({"lab.test/absent": "true"})).create();
    let without_ip = lab.pod("without-ip").on(NODE1).without_sandbox().create();
    let ordinary = lab.start("ordinary", NODE1);

    // Kuryr has seen the others once it has dealt with the pod that came last.
    ordinary.active_record();
    assert_eq!(host.ip(), NODE1.address);
    host.pings(&ordinary.ip());
    without_ip.port();
    for pod in [&host, &nowhere] {
        assert_eq!(pool::ids(&pod.held_ports()), [""; 0], "{}", pod.name);
        assert_eq!(pod.record(), Value::Null);
        assert!(!pod.has_finalizer(), "{}", pod.name);
    }
    let warnings =
        kube::list(&format!("/api/v1/namespaces/{}/events?fieldSelector=type=Warning", lab.namespace));
    let ours = |event: &&Value| {
        [&event["source"]["component"], &event["reportingComponent"]]
            .iter()
            .any(|by| by.text().contains("kuryr"))
    };
    assert_eq!(warnings.iter().find(ours), None);

    without_ip.remove();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_static_pod_gets_a_port_and_keeps_it_without_its_mirror() {
        let lab = Lab::shared();
        let manifest = format!("/run/manifests/{}.json", lab.namespace);
        let remove = NODE1.cmd("rm -f").arg(&manifest);
        lab.defer(move || drop(remove.run()));
        // Kubelet skips hidden files, and so never reads half of this one.
        let draft = format!("/run/manifests/.{}", lab.namespace);
        NODE1.write(
            &draft,
            lab.pod("static").until_finished().with("terminationGracePeriodSeconds", json!(1)).0,
        );
        NODE1.cmd("mv").arg(draft).arg(manifest).run();
        let path = format!("/api/v1/namespaces/{}/pods/static-{}", lab.namespace, NODE1.name);
        let mirror_other_than = |uid: &str| {
            let found = within(120, "kubelet makes a mirror pod", || {
                such_that(kube::get(&path), |pod| pod.is_object() && kube::uid(pod) != uid)
            });
            Pod::from(&found)
        };

        let mirror = mirror_other_than("");
        let ip = mirror.serves();
        let uid = mirror.object()["metadata"]["annotations"]["kubernetes.io/config.hash"].text().to_owned();
        let held =
            || pool::ports(NODE1).into_iter().filter(|port| port.holder.uid == uid).collect::<Vec<_>>();
        let ports = held();
        assert!(matches!(&ports[..], [port] if port.holder.r#static && port.ip() == ip), "{ports:?}");
        assert_ne!(uid, mirror.uid);
        assert!(!mirror.has_finalizer());

        let pings = Pings::start(NODE1, &ip);
        kube::delete(&format!("{path}?gracePeriodSeconds=0"));
        let mirror = mirror_other_than(&mirror.uid);
        assert_eq!(mirror.ip(), ip);
        pings.assert_none_lost();
        assert_eq!(pool::ids(&held()), pool::ids(&ports));

        mirror.finish();
        eventually("the finished pod's port is released", || such_that(held(), Vec::is_empty));
    }
}
