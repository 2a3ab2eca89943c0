use std::{os::unix::fs::symlink, time::SystemTime};

use kuryr_proto::{AttachmentId, CheckRequest, DelRequest, GcRequest};
use serde_json::{Value, json};

use crate::harness::{NETNS, Node, PLUGIN, Received};

fn attachment() -> AttachmentId {
    AttachmentId { container_id: "c1".into(), ifname: "eth0".into() }
}

#[tokio::test]
async fn add_names_the_pod_its_sandbox_and_when_the_plugin_started() {
    let now = || u64::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()).unwrap();
    let (node, before) = (Node::new(), now());
    node.call("ADD").run().await.unwrap();

    let [Received::Add(add)] = &node.received()[..] else { panic!("{:?}", node.received()) };
    assert_eq!(add.attachment, Some(attachment()));
    assert_eq!([&add.network, &add.netns], ["kuryr", NETNS]);
    assert_eq!([&add.pod_namespace, &add.pod_name, &add.pod_uid], ["shop", "web-0", "u1"]);
    assert!((before..now()).contains(&add.shim_started_ns));
}

#[tokio::test]
async fn add_works_for_a_runtime_that_sends_no_uid() {
    let node = Node::new();
    node.call("ADD").env("CNI_ARGS", "K8S_POD_NAMESPACE=a;;K8S_POD_NAME=b;").run().await.unwrap();
    assert!(
        matches!(&node.received()[..], [Received::Add(add)] if add.pod_name == "b" && add.pod_uid.is_empty())
    );
}

#[tokio::test]
async fn the_result_has_the_shape_of_the_configured_version() {
    let node = Node::new();
    for version in ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"] {
        let mut expected = json!({
            "cniVersion": version,
            "interfaces": [
                { "name": "tap0", "mac": "02:00:00:00:00:01" },
                { "name": "eth0", "mac": "fa:16:3e:00:00:01", "sandbox": NETNS },
            ],
            "ips": [
                { "address": "10.0.0.5/24", "gateway": "10.0.0.1", "interface": 1 },
                { "address": "fd00::5/64", "interface": 1 },
            ],
            "routes": [{ "dst": "0.0.0.0/0", "gw": "10.0.0.1" }, { "dst": "10.9.0.0/16" }],
            "dns": { "nameservers": ["10.0.0.2"] },
        });
        if version.starts_with("0.") {
            expected["ips"][0]["version"] = json!("4");
            expected["ips"][1]["version"] = json!("6");
        } else if version == "1.1.0" {
            expected["interfaces"][0]["mtu"] = json!(1442);
            expected["interfaces"][1]["mtu"] = json!(1442);
            expected["routes"][1]["scope"] = json!(253);
        }
        assert_eq!(node.call("ADD").key("cniVersion", version).run().await, Ok(expected));
    }
}

#[tokio::test]
async fn a_chained_add_keeps_and_extends_the_previous_result() {
    let previous = json!({
        "cniVersion": "1.1.0",
        "interfaces": [{ "name": "net1", "sandbox": NETNS, "pciID": "0000:01:10.0" }],
        "ips": [{ "address": "192.0.2.7/24", "interface": 0 }],
        "routes": [{ "dst": "198.51.100.0/24", "table": 7 }],
        "dns": { "nameservers": ["10.0.0.2", "192.0.2.1"], "search": ["example.org"] },
        "vendor": true,
    });
    let result = Node::new().call("ADD").key("prevResult", previous.clone()).run().await.unwrap();

    for list in ["interfaces", "ips", "routes"] {
        assert_eq!(result[list][0], previous[list][0]);
        assert_eq!(result[list].as_array().unwrap().len(), 3);
    }
    assert_eq!(result["ips"][1]["interface"], 2);
    assert_eq!(result["interfaces"][2]["name"], "eth0");
    assert_eq!(result["dns"], previous["dns"]);
    assert_eq!(result["vendor"], true);
}

#[tokio::test]
async fn the_name_and_configuration_of_the_original_work() {
    let node = Node::new();
    let program = node.socket().with_file_name("kuryr_cni");
    symlink(PLUGIN, &program).unwrap();
    let call = node.call_as(&program, "ADD").key("cniVersion", "0.3.1").key("type", "kuryr_cni");
    let result = call.key("kuryr_conf", "/etc/kuryr/kuryr.conf").key("debug", true).run().await.unwrap();
    assert_eq!(result["ips"][0]["address"], "10.0.0.5/24");
}

#[tokio::test]
async fn del_needs_no_namespace_pod_or_readable_previous_result() {
    let node = Node::new();
    let call = node.call("DEL").env("CNI_NETNS", "").env("CNI_ARGS", "").key("prevResult", 7);
    assert_eq!(call.run().await, Ok(Value::Null));
    assert_eq!(node.received(), [Received::Del(DelRequest { attachment: Some(attachment()) })]);
}

#[tokio::test]
async fn check_and_status_ask_the_agent_and_print_nothing() {
    let node = Node::new();
    assert_eq!(node.call("CHECK").key("cniVersion", "0.4.0").run().await, Ok(Value::Null));
    assert_eq!(node.call("STATUS").env("CNI_CONTAINERID", "").run().await, Ok(Value::Null));
    let check = CheckRequest { attachment: Some(attachment()), netns: NETNS.into() };
    assert_eq!(node.received(), [Received::Check(check), Received::Status]);
}

#[tokio::test]
async fn gc_forwards_the_valid_attachments_and_reads_null_as_none() {
    let one = json!([{ "containerID": "c1", "ifname": "eth0" }]);
    for (list, valid) in [(one, vec![attachment()]), (Value::Null, vec![])] {
        let node = Node::new();
        let call = node.call("GC").env("CNI_CONTAINERID", "").key("cni.dev/valid-attachments", list);
        assert_eq!(call.run().await, Ok(Value::Null));
        assert_eq!(node.received(), [Received::Gc(GcRequest { network: "kuryr".into(), valid })]);
    }
}

#[tokio::test]
async fn version_needs_neither_an_agent_nor_a_known_version() {
    let supported = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    for (input, version) in [(r#"{"cniVersion": "2.0.0"}"#, "2.0.0"), ("", "1.1.0")] {
        let output = Node::without_agent().call("VERSION").run_on(input).await;
        assert_eq!(output, Ok(json!({ "cniVersion": version, "supportedVersions": supported })));
    }
}
