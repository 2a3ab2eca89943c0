//! What every release must go on reading. The `original-*` fixtures were written by Kuryr-Kubernetes 10.0.0.

use kuryr_proto::{NetworkPolicy, Selector, selector::Term};
use kuryr_records::{
    KuryrGroupSet, KuryrLoadBalancer, KuryrNetwork, KuryrNetworkPolicy, KuryrNode, KuryrPort, Ledger, Record,
    StoredLedger, group_set, load_balancer::summarize, vif,
};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

fn fixture(name: &str) -> Value {
    let path = format!("{}/tests/fixtures/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_ledger_of_each_format_opens_and_crosses_the_watcher_with_nothing_lost() {
    for spec in ["ledger-1", "ledger-1-choices", "ledger-2"].map(fixture) {
        let ledger = Ledger::read(&spec).unwrap();
        assert_eq!(json!(Ledger::from_wire(ledger.to_wire("node1".into(), 1)).unwrap()), spec);
    }
}

#[test]
fn a_written_ledger_is_what_the_api_server_has_stored_also_under_an_outdated_crd() {
    for spec in ["ledger-1", "ledger-1-choices", "ledger-2"].map(fixture) {
        let object = KuryrNode::new("node1", Ledger::read(&spec).unwrap());
        let (request, mut reply) = (serde_json::to_string(&object).unwrap(), json!(object));
        reply["metadata"]["resourceVersion"] = json!("7");
        reply.sort_all_objects();
        let whole = StoredLedger::as_written(object.clone(), &request, &reply.to_string()).unwrap();
        assert_eq!(whole, StoredLedger { resource_version: 7, ledger: Ok(object.spec.clone()) });
        assert!(std::ptr::eq(&*whole.ledger.unwrap().ports[0], &*object.spec.ports[0]));

        reply["spec"]["ports"][0].as_object_mut().unwrap().remove("groups");
        let pruned = StoredLedger::as_written(object, &request, &reply.to_string()).unwrap();
        assert!(pruned.ledger.unwrap().ports[0].groups.is_empty());
    }
}

#[test]
fn a_load_balancer_s_digest_does_not_depend_on_the_order_of_keys() {
    let of = |text: &str| summarize(&serde_json::from_str(text).unwrap()).digest;
    assert_eq!(of(r#"{"spec": {"a": 1, "b": 2}}"#), of(r#"{"spec": {"b": 2, "a": 1}}"#));
    assert_ne!(of(r#"{"spec": {"a": 1, "b": 2}}"#), of(r#"{"spec": {"a": 2, "b": 1}}"#));
}

#[test]
fn a_group_set_crosses_the_watcher_whole_and_its_policy_still_has_the_same_key() {
    let record = KuryrGroupSet::new("policy.1", serde_json::from_value(fixture("group-set")).unwrap());
    let spec = group_set::Spec::from(kuryr_proto::KuryrGroupSet::from(record));
    assert_eq!(json!(spec), fixture("group-set"));
    let terms = vec![Term { key: "app".into(), values: vec!["db".into()], negated: false }];
    let policy = NetworkPolicy {
        pods: Some(Selector { terms }),
        ingress: Some(Default::default()),
        ..Default::default()
    };
    assert!(spec.groups.contains_key(&group_set::policy_key(&policy)));
}

#[test]
fn a_ledger_that_is_newer_or_contradicts_itself_is_refused_with_the_cause() {
    let first_id = fixture("ledger-1")["ports"][0]["id"].clone();
    for (place, value, cause) in [
        ("/format", json!(3), "format 3"),
        ("/ports/2/id", first_id, "listed twice"),
        ("/ports/2/id", json!("../../../etc"), "no UUID"),
        ("/ports/0/state", json!("Idle"), "holder"),
        ("/subnets", json!([]), "not listed"),
    ] {
        let mut spec = fixture("ledger-1");
        *spec.pointer_mut(place).unwrap() = value;
        let problem = Ledger::read(&spec).unwrap_err().0;
        assert!(problem.contains(cause), "{problem}");
    }
}

/// An object without the original's note of which fields it had changed.
fn plain(value: &Value) -> Value {
    match value {
        Value::Object(map) => {
            let kept = map.iter().filter(|(key, _)| *key != "versioned_object.changes");
            kept.map(|(key, value)| (key.clone(), plain(value))).collect()
        }
        Value::Array(items) => items.iter().map(plain).collect(),
        other => other.clone(),
    }
}

#[test]
fn a_kuryr_port_of_the_original_opens_and_ours_for_the_same_port_is_equal() {
    let record: KuryrPort = serde_json::from_value(fixture("original-kuryrport")).unwrap();
    let vifs = record.status.unwrap().vifs;
    let main = vif::main_interface(&vifs).unwrap().unwrap();
    assert!(main.active);

    let data = "versioned_object.data";
    let (vif, network) = (&vifs["eth0"]["vif"][data], &vifs["eth0"]["vif"][data]["network"][data]);
    let subnet = &network["subnets"][data]["objects"][0][data];
    let ledger = Ledger::read(&json!({
        "format": 1,
        "subnets": [{
            "id": "s", "networkId": network["id"], "networkName": network["label"], "mtu": network["mtu"],
            "cidr": subnet["cidr"], "gateway": subnet["gateway"],
        }],
        "ports": [{
            "id": main.port_id, "mac": vif["address"], "project": "p", "binding": {"portFilter": true},
            "addresses": [{"subnet": "s", "ip": subnet["ips"][data]["objects"][0][data]["address"]}],
            "state": "Idle", "since": "2026-01-01T00:00:00Z",
        }],
    }));
    let ledger = ledger.unwrap();
    let places = vif::Places { bridge: "br-int", vhost_sockets: "/".as_ref() };
    assert_eq!(vif::vifs(&ledger, &[&ledger.ports[0]], true, places), plain(&vifs));
}

#[test]
fn each_kind_that_the_original_has_opens_whole_whoever_wrote_it() {
    fn opens<K: serde::Serialize + serde::de::DeserializeOwned>(kind: &str) {
        for stored in [fixture(kind), fixture(&format!("original-{kind}"))] {
            let mut opened = json!(serde_json::from_value::<K>(stored.clone()).unwrap());
            // A merge patch clears a field with null, which the API server does not store.
            if let Some(status) = opened.get_mut("status").and_then(Value::as_object_mut) {
                status.retain(|_, value| !value.is_null());
            }
            assert_eq!(opened, stored);
        }
    }
    opens::<KuryrPort>("kuryrport");
    opens::<KuryrNetwork>("kuryrnetwork");
    opens::<KuryrLoadBalancer>("kuryrloadbalancer");
    opens::<KuryrNetworkPolicy>("kuryrnetworkpolicy");
}

#[test]
fn a_kuryr_load_balancer_of_the_original_crosses_the_watcher() {
    let original = fixture("original-kuryrloadbalancer");
    let summary = summarize(&original);
    assert_eq!(summary.load_balancer_id, original["status"]["loadbalancer"]["id"]);
    assert_eq!(summary.service_uid, original["metadata"]["ownerReferences"][0]["uid"]);
    assert_eq!(summary.member_addresses, [original["status"]["members"][0]["ip"].as_str().unwrap()]);
    assert!(summary.floating_ip.unwrap().allocated);
}

#[test]
fn a_router_s_record_opens_and_its_backends_cross_the_watcher() {
    let record = kuryr_records::KuryrRouter::new("kuryr", serde_json::from_value(fixture("router")).unwrap());
    assert_eq!(json!(record.spec), fixture("router"));
    let [backend] = &kuryr_proto::KuryrRouter::from(record).backends[..] else { panic!("not one backend") };
    assert_eq!((&*backend.namespace, &*backend.address, backend.port), ("shop", "10.128.0.5", 8080));
}

fn places(value: &Value, path: String) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, it)| (key.replace('/', "~1"), it));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(at, it)| (at.to_string(), it));
    let inner = Vec::from_iter(fields.chain(items).flat_map(|(key, it)| places(it, format!("{path}/{key}"))));
    [inner, vec![path]].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_record_stops_no_reader_and_a_ledger_that_opens_crosses_the_watcher(at: [Index; 4]) {
        let names = ["ledger-1", "ledger-1-choices", "ledger-2", "original-kuryrport", "original-kuryrloadbalancer"];
        let mut record = fixture(names[at[0].index(names.len())]);
        let all = places(&record, String::new());
        let other = record.pointer(at[1].get::<String>(&all)).unwrap().clone();
        let junk = [other, Value::Null, json!(""), json!("\u{e9}".repeat(40)), json!(-1), json!(u64::MAX), json!([])];
        *record.pointer_mut(at[2].get::<String>(&all)).unwrap() = at[3].get(&junk).clone();
        let _ = (summarize(&record), vif::main_interface(&record["status"]["vifs"]), vif::extra_ports(&record["status"]["vifs"]));
        if let Ok(ledger) = Ledger::read(&record) {
            prop_assert_eq!(Ledger::from_wire(ledger.to_wire("node1".into(), 1)).unwrap(), ledger);
        }
    }
}
