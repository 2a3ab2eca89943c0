//! Pods and VMs that admit each other by security group.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kuryr,
    env,
    kube::{self, KURYR},
    neutron,
    node::{NODE1, NODE2},
    pod::{HTTP_PORT, Pod},
    wait::{eventually, such_that},
    web,
};
use serde_json::{Value, json};

use super::{first_packet::first_answer, specs::pods};

/// It has the default groups, until it is given others.
struct Vm {
    client: Client,
    address: String,
    port: String,
}

impl Vm {
    fn start(lab: &Lab) -> Self {
        let client = Client::vm(lab);
        let address = client.address();
        Self {
            port: neutron::port_ids(&format!("fixed_ips=ip_address={address}")).remove(0),
            client,
            address,
        }
    }

    fn carry(&self, groups: &[&str]) {
        neutron::update("port", &self.port, json!({"security_groups": groups}));
    }

    fn serve(&self) -> kuryr_integration::command::Process {
        self.client.cmd("busybox httpd -f -p 5432 -h /etc").spawn()
    }
}

fn new_group(lab: &Lab, name: &str) -> String {
    let fields = json!({"name": name, "project_id": env("LAB_PROJECT")});
    neutron::provide(lab, "security_group", fields)["id"].text().to_owned()
}

fn admit(group: &str, remote: &str) -> String {
    let rule = json!({"security_group_id": group, "direction": "ingress", "remote_group_id": remote, "project_id": env("LAB_PROJECT")});
    neutron::create("security_group_rule", rule)["id"].text().to_owned()
}

#[track_caller]
fn sees(pod: &Pod, vm: &Vm, is_open: bool) {
    let client = Client::inside(pod);
    match is_open {
        true => drop(eventually(&format!("{} reaches the VM", pod.name), || {
            client.cmd("curl -fsS --max-time 1").arg(url(vm)).attempt()
        })),
        false => client.await_shut_out(&vm.address, 5432),
    }
}

fn url(vm: &Vm) -> String {
    format!("{}hostname", web::url(&vm.address, 5432))
}

#[test]
#[ignore = "needs the lab"]
fn a_vm_admits_an_identity_through_edits_and_policies_and_its_deletion_waits_for_that_rule() {
    let lab = Lab::shared();
    let db = new_group(&lab, "database");
    let (vm, home) = (Vm::start(&lab), lab.home());
    let _server = vm.serve();
    let [a, b] = ["a", "b"].map(|name| lab.pod(name).on(NODE1).labelled("pod", name).create());
    let all = format!("{KURYR}/namespaces/{}/kuryridentities", lab.namespace);
    let (metadata, spec) = (json!({"name": "shop"}), json!({"podSelector": pods("a")}));
    let made = kube::create(
        &all,
        &json!({"apiVersion": "openstack.org/v1", "kind": "KuryrIdentity", "metadata": metadata, "spec": spec}),
    );
    let path = format!("{all}/shop");
    let id = || kube::get(&path)["status"]["securityGroupId"].text().to_owned();
    let group = eventually("the identity has a group", || such_that(id(), |it| !it.is_empty()));
    assert_eq!(neutron::get("security_group", &group)["security_group_rules"], json!([]));
    let rule = admit(&db, &group);
    vm.carry(&[&db]);
    sees(&a, &vm, true);
    sees(&b, &vm, false);

    kube::patch(&path, &json!({"spec": {"podSelector": pods("b")}}));
    let policy = home.enforce("closed", json!({"podSelector": {}}));
    sees(&b, &vm, true);
    sees(&a, &vm, false);
    Client::inside(&a).await_shut_out(&b.ip(), HTTP_PORT);
    let request =
        format!("(timeout 0.9 wget -qO /dev/null {} && echo made || echo lost) >/www/first", url(&vm));
    let new = lab.pod("new").on(NODE2).labelled("pod", "b").beginning_with(&request).create();
    assert_eq!((first_answer(&new), id()), ("made".to_owned(), group.clone()));

    // A rule that names a policy's group outlives an edit too, though it admits nobody then.
    let (old, other) = (policy.group_id(), admit(&db, &policy.group_id()));
    home.set_policy("closed", json!({"podSelector": pods("b")}));
    assert!(policy.event("KuryrGroupInUse")["message"].text().contains(&db));
    assert_eq!(neutron::get("security_group_rule", &other)["remote_group_id"], old);
    neutron::delete("security_group_rule", &other);

    kube::delete(&path);
    kube::await_event(
        "the identity",
        &format!("involvedObject.uid={}", kube::uid(&made)),
        &["KuryrGroupInUse"],
        &db,
    );
    sees(&b, &vm, true);
    neutron::delete("security_group_rule", &rule);
    eventually("the identity and both groups have gone", || {
        such_that(kube::get(&path), Value::is_null)?;
        such_that(neutron::list("security_group", &format!("id={group}&id={old}")), Vec::is_empty)
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_policy_admits_the_vms_of_a_granted_group_in_both_directions_as_they_join_it() {
    let lab = Lab::shared();
    let (name, open) = (format!("vms-{}", lab.namespace), env("LAB_POD_SECURITY_GROUP"));
    let group = new_group(&lab, &name);
    let vms = [Vm::start(&lab), Vm::start(&lab)];
    let _servers = vms.each_ref().map(Vm::serve);
    vms[0].carry(&[&open, &group]);
    // A pod with the label is no member.
    let label = "openstack.org/security-group";
    let (pod, impostor) = (
        lab.pod("a").on(NODE1).labelled("pod", "a").create(),
        lab.pod("b").on(NODE1).labelled(label, &name).create(),
    );
    let (ip, peers) = (pod.serves(), json!([{"podSelector": {"matchLabels": {label: name}}}]));
    let policy = lab.home().enforce(
        "vms",
        json!({"podSelector": pods("a"), "ingress": [{"from": peers}], "egress": [{"to": peers}]}),
    );
    let grant = format!("kuryr-peer-of={}", lab.namespace);
    assert!(policy.event("KuryrNotAllowed")["message"].text().contains(&grant));
    let shows = |vm: &Vm, is_open: bool| {
        sees(&pod, vm, is_open);
        if is_open {
            vm.client.reaches(&ip, HTTP_PORT, &["a"])
        } else {
            vm.client.await_shut_out(&ip, HTTP_PORT)
        }
    };
    shows(&vms[0], false);

    kuryr_integration::command::cmd("openstack security group set --tag").arg(&grant).arg(&group).run();
    shows(&vms[0], true);
    shows(&vms[1], false);
    Client::inside(&impostor).await_shut_out(&ip, HTTP_PORT);
    vms[1].carry(&[&open, &group]);
    vms[0].carry(&[&open]);
    shows(&vms[1], true);
    shows(&vms[0], false);
    let explained = kuryr(&format!("explain {} {}/a {HTTP_PORT}", vms[1].address, lab.namespace)).run();
    assert!(explained.contains("allowed by rule 1 of the policy"), "{explained}");
}
