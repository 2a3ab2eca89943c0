use std::{fs, time::Duration};

use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, join, net::UnixListener, time::timeout};
use tonic::{Code, Status};

use crate::harness::{Node, assert_fails};

#[tokio::test]
async fn the_agents_errors_get_their_cni_codes_in_the_configured_version() {
    let codes = [
        (Code::InvalidArgument, 4),
        (Code::NotFound, 3),
        (Code::Unavailable, 11),
        (Code::DeadlineExceeded, 11),
        (Code::FailedPrecondition, 999),
        (Code::Unknown, 999),
    ];
    for (status, code) in codes {
        let node = Node::failing(Status::new(status, "pod \"é\"\nis gone"));
        let expected = json!({ "cniVersion": "0.3.1", "code": code, "msg": "pod \"é\"\nis gone" });
        assert_eq!(node.call("ADD").key("cniVersion", "0.3.1").run().await, Err(expected));
    }
}

#[tokio::test]
async fn status_fails_with_50_and_the_agents_reason() {
    let node = Node::failing(Status::unavailable("br-int is missing"));
    assert_fails(node.call("STATUS").run().await, 50, "br-int is missing");
}

#[tokio::test]
async fn a_missing_agent_is_reported_with_its_fix_and_del_is_left_to_a_retry() {
    let (never_ran, died) = (Node::without_agent(), Node::without_agent());
    drop(UnixListener::bind(died.socket()).unwrap());
    let (add, del, status) =
        join!(never_ran.call("ADD").run(), died.call("DEL").run(), died.call("STATUS").run());
    assert_fails(add, 11, "systemctl start kuryr-daemon");
    assert_fails(del, 11, died.socket().to_str().unwrap());
    assert_fails(status, 50, "kuryr-cni-ds");
}

#[tokio::test]
async fn a_call_waits_for_an_agent_that_restarts() {
    let node = Node::without_agent();
    let mut call = Box::pin(node.call("DEL").run());
    assert!(timeout(Duration::from_millis(200), &mut call).await.is_err(), "the plugin gave up at once");
    node.start_agent();
    assert_eq!(call.await, Ok(Value::Null));
}

#[tokio::test]
async fn an_agent_that_dies_during_the_call_means_try_again() {
    let node = Node::without_agent();
    let listener = UnixListener::bind(node.socket()).unwrap();
    let die = async {
        let (mut connection, _) = listener.accept().await.unwrap();
        let mut seen = Vec::new();
        while !seen.windows(5).any(|bytes| bytes == b"web-0") {
            assert_ne!(connection.read_buf(&mut seen).await.unwrap(), 0);
        }
    };
    let (outcome, ()) = join!(node.call("ADD").run(), die);
    assert_fails(outcome, 11, "the connection to the Kuryr agent broke");
}

#[tokio::test]
async fn a_socket_path_that_can_never_work_is_an_io_error() {
    let node = Node::without_agent();
    fs::write(node.socket(), "").unwrap();
    let call = node.call("ADD").key("kuryr_socket", json!(node.socket().join("grpc.sock")));
    assert_fails(call.run().await, 5, "kuryr_socket");
}

#[tokio::test]
async fn a_bad_variable_is_named_and_never_reaches_the_agent() {
    let node = Node::new();
    let cases = [
        ("CNI_COMMAND", ""),
        ("CNI_COMMAND", "add"),
        ("CNI_CONTAINERID", ""),
        ("CNI_CONTAINERID", "../c1"),
        ("CNI_CONTAINERID", "c/1"),
        ("CNI_IFNAME", ""),
        ("CNI_IFNAME", ".."),
        ("CNI_IFNAME", "eth 0"),
        ("CNI_IFNAME", "sixteen-letters0"),
        ("CNI_NETNS", ""),
        ("CNI_ARGS", "K8S_POD_NAMESPACE=shop"),
        ("CNI_ARGS", "K8S_POD_NAMESPACE=;K8S_POD_NAME=web-0"),
    ];
    for (name, value) in cases {
        assert_fails(node.call("ADD").env(name, value).run().await, 4, name);
    }
    assert_eq!(node.received(), []);
}

#[tokio::test]
async fn a_bad_key_is_named_and_never_reaches_the_agent() {
    let node = Node::new();
    let cases = [
        ("ADD", "cniVersion", json!("0.2.0"), 1),
        ("ADD", "cniVersion", Value::Null, 1),
        ("CHECK", "cniVersion", json!("0.3.1"), 1),
        ("GC", "cniVersion", json!("1.0.0"), 1),
        ("STATUS", "cniVersion", json!("1.0.0"), 1),
        ("ADD", "prevResult", json!({ "ips": 7 }), 6),
        ("ADD", "name", json!(""), 7),
        ("ADD", "kuryr_socket", json!(7), 7),
        ("ADD", "kuryr_socket", json!("grpc.sock"), 7),
        ("GC", "cni.dev/valid-attachments", json!([{ "ifname": "eth0" }]), 7),
    ];
    for (command, key, value, code) in cases {
        assert_fails(node.call(command).key(key, value).run().await, code, key);
    }
    assert_fails(node.call("ADD").run_on("{\n\"name\"").await, 6, "line 2");
    assert_eq!(node.received(), []);
}

#[tokio::test]
async fn gc_without_a_list_of_attachments_removes_nothing() {
    let node = Node::new();
    assert_fails(node.call("GC").run().await, 7, "cni.dev/valid-attachments");
    assert_eq!(node.received(), []);
}
