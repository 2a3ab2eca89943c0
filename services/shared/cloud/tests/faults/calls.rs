use axum::http::Method;

use kuryr_cloud::neutron::{AddressUse, Interface, NewPort, Port, PortChange};
use kuryr_cloud::{ErrorKind, Priority};
use serde_json::json;

use crate::fake::{Answer, Fake, fault, ok, ours, port, until};

fn page(id: &str, next: Option<&str>) -> Answer {
    let next =
        next.map(|marker| json!({ "rel": "next", "href": format!("http://127.0.0.1:1/x?marker={marker}") }));
    ok(json!({ "ports": [{ "id": id }], "ports_links": Vec::from_iter(next) }))
}

#[tokio::test]
async fn a_listing_follows_links_on_its_own_endpoint_and_starts_over_if_its_marker_is_deleted() {
    let fake = Fake::start(|_, before| match before {
        0 => page("gone", Some("gone")),
        1 => fault(404, "PortNotFound"),
        2 => page("a", Some("a")),
        _ => page("b", None),
    })
    .await;
    let ports = fake.client("").neutron.ports(&[("description", "a&b=c")]).await.unwrap();
    assert_eq!(ports.iter().map(|port| &port.id).collect::<Vec<_>>(), ["a", "b"]);
    assert!(fake.uris()[0].starts_with("/v2.0/ports?description=a%26b%3Dc&fields=id&"));
    assert_eq!(fake.uris()[3], "/v2.0/ports?marker=a");
}

#[tokio::test]
async fn a_listing_that_loops_or_lacks_its_collection_is_an_error() {
    for answer in [|| page("a", Some("a")), || ok(json!({}))] {
        let fake = Fake::start(move |_, _| answer()).await;
        assert_eq!(fake.client("").neutron.ports(&[]).await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
}

#[tokio::test]
async fn a_router_interface_that_neutron_has_taken_off_again_is_an_error_despite_its_200() {
    let fake = Fake::start(|_, before| match before {
        0 | 2 => ok(json!({"id": "r", "port_id": "p"})),
        1 => fault(404, "PortNotFound"),
        _ => ok(json!({"port": {"id": "p", "device_id": "r"}})),
    })
    .await;
    let neutron = fake.client("").neutron;
    let error = neutron.add_interface("r", Interface::Subnet("s")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("taken it off again"));
    neutron.add_interface("r", Interface::Subnet("s")).await.unwrap();
}

#[tokio::test]
async fn a_read_is_tried_three_times_and_each_try_is_counted() {
    let fake =
        Fake::start(|_, before| if before < 5 { Answer::Text(503, "busy".into()) } else { port() }).await;
    let client = fake.client("");
    assert_eq!(client.neutron.port("p").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(fake.requests.lock().len(), 3);
    assert!(client.neutron.port("p").await.unwrap().is_some());

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &client.registry).unwrap();
    let labels = r#"service="neutron",method="GET",resource="port""#;
    assert!(text.contains(&format!("kuryr_cloud_requests_total{{status=\"503\",{labels}}} 5\n")), "{text}");
    assert!(text.contains(&format!("kuryr_cloud_request_duration_seconds_count{{{labels}}} 6\n")), "{text}");
}

#[tokio::test]
async fn a_create_of_unknown_outcome_is_not_repeated() {
    for answer in
        [|| fault(500, "Oops"), || Answer::Text(504, String::new()), || ok(json!("?")), || Answer::Never]
    {
        let fake = Fake::start(move |_, _| answer()).await;
        let error =
            fake.client("timeout = 2").neutron.create_ports(&NewPort::default(), 1).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Unavailable, true), "{error}");
        assert_eq!(fake.requests.lock().len(), 1);
    }
}

#[tokio::test]
async fn a_create_that_was_turned_away_is_repeated() {
    let fake =
        Fake::start(|_, before| if before == 0 { Answer::Text(429, String::new()) } else { port() }).await;
    assert_eq!(fake.client("").neutron.create_ports(&NewPort::default(), 1).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_create_that_found_no_server_has_not_applied() {
    let fake = Fake::start(|_, _| port()).await;
    // Bound but not listening, so the port is ours and refuses connections.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let client = fake.client(&format!("endpoint_override = http://{}", closed.local_addr().unwrap()));
    let error = client.neutron.create_ports(&NewPort::default(), 1).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Unavailable, false));
    assert!(error.to_string().contains("Connection refused"), "{error}");
}

#[tokio::test]
async fn an_update_is_repeated_unless_conditional_and_stays_in_doubt() {
    for (revision, tries) in [(None, 2), (Some(4), 1)] {
        let fake = Fake::start(|_, before| fault(if before == 0 { 502 } else { 409 }, "Oops")).await;
        let error =
            fake.client("").neutron.update_port("p", &PortChange::default(), revision).await.unwrap_err();
        assert!(error.may_have_applied());
        assert_eq!(fake.requests.lock().len(), tries);
    }
}

#[tokio::test]
async fn only_neutron_itself_can_say_that_a_port_is_gone() {
    let neutron = Fake::start(|_, _| fault(404, "PortNotFound")).await.client("").neutron;
    assert_eq!(neutron.port("p").await.unwrap(), None);
    neutron.delete(&ours::<Port>("p")).await.unwrap();

    for answer in [|| Answer::Text(404, "<h1>Not Found</h1>".into()), || fault(404, "HTTPNotFound")] {
        let neutron = Fake::start(move |_, _| answer()).await.client("").neutron;
        assert_eq!(neutron.port("p").await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(neutron.delete(&ours::<Port>("p")).await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(neutron.address_use("n", "s").await.unwrap(), None);
    }
}

#[tokio::test]
async fn faults_are_told_apart_and_described() {
    for (status, name, kind) in [
        (409, "OverQuota", ErrorKind::OverQuota),
        (409, "IpAddressGenerationFailure", ErrorKind::NoAddressLeft),
        (409, "IpAddressGenerationFailureAllSubnets", ErrorKind::NoAddressLeft),
        (409, "MacAddressInUse", ErrorKind::AddressTaken),
        (409, "NetworkInUse", ErrorKind::Conflict),
        (403, "PolicyNotAuthorized", ErrorKind::Forbidden),
        (404, "NetworkNotFound", ErrorKind::NotFound),
        (400, "HTTPBadRequest", ErrorKind::Invalid),
    ] {
        let neutron = Fake::start(move |_, _| fault(status, name)).await.client("").neutron;
        let error = neutron.create_ports(&NewPort::default(), 2).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_applied()), (kind, false));
        let status = axum::http::StatusCode::from_u16(status).unwrap();
        assert_eq!(
            error.to_string(),
            format!("neutron POST /ports: {status}: {name}: Sorry. (request req-1)")
        );
    }
}

#[tokio::test]
async fn an_id_cannot_reach_another_path() {
    let fake = Fake::start(|_, _| port()).await;
    let neutron = fake.client("").neutron;
    for id in ["", ".", ".."] {
        assert_eq!(neutron.delete(&ours::<Port>(id)).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    neutron.delete(&ours::<Port>("../networks/n?a")).await.unwrap();
    assert_eq!(fake.uris(), ["/v2.0/ports/..%2Fnetworks%2Fn%3Fa"]);
}

#[tokio::test]
async fn tags_go_into_a_create_only_where_neutron_takes_them() {
    for (alias, single, tagged) in [
        ("tag-creation", "/port", false),
        ("tag-ports-during-bulk-creation", "/ports/0", true),
        ("qos", "/port", false),
    ] {
        let reply = json!({ "extensions": [{ "alias": alias }], "port": { "id": "p" }, "ports": [] });
        let fake = Fake::start(move |_, _| ok(reply.clone())).await;
        let (neutron, new) =
            (fake.client("").neutron, NewPort { tags: vec!["t".into()], ..NewPort::default() });
        neutron.create_ports(&new, 1).await.unwrap();
        neutron.create_ports(&new, 2).await.unwrap();
        let requests = fake.requests.lock();
        assert_eq!(requests.len(), 3);
        let port = requests[1].body.pointer(single).unwrap();
        assert_eq!(port["security_groups"], json!([]));
        assert_eq!(port.get("tags").is_some(), tagged);
        assert_eq!(requests[2].body["ports"][1].get("tags").is_some(), tagged);
    }
}

#[tokio::test]
async fn nulls_read_as_empty_and_huge_counts_saturate() {
    let reply = r#"{
        "port": {"id": "p", "name": null, "binding:host_id": null, "binding:vif_details": null, "tags": null},
        "network_ip_availability": {"subnet_ip_availability": [
            {"subnet_id": "s", "used_ips": 3, "total_ips": 1208925819614629174706175}]}}"#;
    let neutron = Fake::start(|_, _| Answer::Text(200, reply.into())).await.client("").neutron;
    assert_eq!(neutron.port("p").await.unwrap(), Some(Port { id: "p".into(), ..Port::default() }));
    assert_eq!(neutron.address_use("n", "s").await.unwrap(), Some(AddressUse { total: u64::MAX, used: 3 }));
}

#[tokio::test]
async fn an_urgent_call_passes_background_calls_that_hang() {
    let fake =
        Fake::start(|request, _| if request.method == Method::DELETE { Answer::Never } else { port() }).await;
    let client = fake.client("max_concurrent_requests = 3");
    for _ in 0..10 {
        let background = client.cloud.neutron(Priority::Background);
        tokio::spawn(async move { background.delete(&ours::<Port>("p")).await });
    }
    until(async || fake.requests.lock().len() == 2).await;
    client.neutron.port("p").await.unwrap();
    assert_eq!(fake.requests.lock().len(), 3);
}
