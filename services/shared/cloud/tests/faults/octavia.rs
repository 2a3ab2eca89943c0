use std::time::Duration;

use futures::future::try_join_all;
use kuryr_cloud::ErrorKind;
use kuryr_cloud::octavia::{Collection, Listener, Managed, Octavia, Persistence};
use serde_json::json;

use crate::fake::{Answer, Client, Fake, ok, ours, port, skip, until};

fn octavia(client: &Client, section: &str) -> Octavia {
    let config = kuryr_config::Config::from_text(&format!("[octavia_defaults]\n{section}")).unwrap();
    client.cloud.octavia(&config.octavia_defaults)
}

fn fault(status: u16, message: &str) -> Answer {
    Answer::Text(status, json!({ "faultcode": "Client", "faultstring": message }).to_string())
}

#[tokio::test]
async fn a_listing_keeps_the_filters_that_its_links_drop_and_leaves_out_the_deleted() {
    let fake = Fake::start(|_, before| {
        let (id, status) = [("a", "ACTIVE"), ("b", "DELETED"), ("c", "ERROR")][before];
        let next = json!({ "rel": "next", "href": format!("http://127.0.0.1:1/x?limit=None&marker={id}") });
        ok(json!({
            "loadbalancers": [{ "id": id, "provisioning_status": status, "updated_at": null }],
            "loadbalancers_links": Vec::from_iter((before < 2).then_some(next)),
        }))
    })
    .await;
    let found = octavia(&fake.client(""), "").load_balancers(&[("name", "a&b")]).await.unwrap();
    assert_eq!(found.iter().map(|balancer| &balancer.id).collect::<Vec<_>>(), ["a", "c"]);
    assert_eq!(fake.uris()[2], "/lb/v2/lbaas/loadbalancers?name=a%26b&marker=b");
}

#[tokio::test]
async fn children_of_other_load_balancers_are_left_out_if_octavia_ignores_the_filter() {
    let fake = Fake::start(|_, _| {
        let children = json!([
            { "id": "theirs", "loadbalancers": [{ "id": "other" }] },
            { "id": "ours", "loadbalancers": [{ "id": "lb" }], "protocol_port": 80, "allowed_cidrs": null,
              "session_persistence": { "type": "SOURCE_IP", "persistence_timeout": null } },
        ]);
        ok(json!({ "listeners": children, "pools": children }))
    })
    .await;
    let octavia = octavia(&fake.client(""), "");
    let ours = Listener { id: "ours".into(), protocol_port: 80, ..Listener::default() };
    assert_eq!(octavia.listeners("lb").await.unwrap(), [ours]);
    let kept: Vec<_> =
        octavia.pools("lb").await.unwrap().into_iter().map(|p| p.session_persistence).collect();
    assert_eq!(kept, [Some(Persistence { kind: "SOURCE_IP".into(), persistence_timeout: None })]);
    assert_eq!(fake.uris()[1], "/lb/v2/lbaas/pools?load_balancer_id=lb");
}

#[tokio::test]
async fn each_refusal_has_its_kind_and_is_not_repeated() {
    for (status, message, kind) in [
        (409, "Load Balancer lb is immutable and cannot be updated.", ErrorKind::Conflict),
        (403, "Quota has been met for resources: Member", ErrorKind::OverQuota),
        (403, "Policy does not allow this request to be performed.", ErrorKind::Forbidden),
        (501, "Provider 'ovn' does not support a requested option: no", ErrorKind::Unsupported),
        (400, "Provider 'ovn' is not enabled.", ErrorKind::Unsupported),
        (400, "Validation failure: no", ErrorKind::Invalid),
        (404, "Pool p not found.", ErrorKind::NotFound),
        (404, "Subnet s not found.", ErrorKind::Invalid),
        (404, "Not Found", ErrorKind::Unavailable),
    ] {
        let fake = Fake::start(move |_, _| fault(status, message)).await;
        let error = octavia(&fake.client(""), "")
            .set_members(&Managed::Owned(ours("lb")), "p", Vec::new())
            .await
            .unwrap_err();
        assert_eq!((error.kind(), error.may_have_applied(), fake.uris().len()), (kind, false, 1), "{error}");
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[tokio::test]
async fn only_octavia_can_say_that_something_is_gone() {
    let fake = Fake::start(|_, before| match before {
        0 => ok(json!({ "loadbalancer": { "id": "lb", "provisioning_status": "DELETED" } })),
        1..4 => fault(404, "Load Balancer lb not found."),
        _ => Answer::Text(404, "<h1>Page not found.".into()),
    })
    .await;
    let octavia = octavia(&fake.client(""), "");
    assert_eq!(octavia.load_balancer("lb").await.unwrap(), None);
    assert_eq!(octavia.load_balancer("lb").await.unwrap(), None);
    octavia.delete_balancer(&ours("lb")).await.unwrap();
    let own = Managed::Owned(ours("lb"));
    octavia.remove_member(&own, "p", "m").await.unwrap();
    assert_eq!(fake.uris()[2], "/lb/v2/lbaas/loadbalancers/lb?cascade=true");

    assert_eq!(octavia.load_balancer("lb").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(
        octavia.delete(&own, Collection::Pools, "p").await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn a_create_that_fails_inside_octavia_is_not_repeated() {
    for (message, kind) in [
        (
            "Provider 'ovn' reports error: IP address 10.0.0.1 already allocated in subnet s",
            ErrorKind::Conflict,
        ),
        ("Provider 'ovn' reports error: oops", ErrorKind::Unavailable),
    ] {
        let fake = Fake::start(move |_, _| fault(500, message)).await;
        let octavia = octavia(&fake.client(""), "");
        let error = octavia.create_balancer(json!({ "name": "n" })).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_applied(), fake.uris().len()), (kind, true, 1));
        assert_eq!(fake.requests.lock()[0].body, json!({ "loadbalancer": { "name": "n" } }));
    }
}

#[tokio::test]
async fn the_deadline_of_a_create_grows_with_its_members() {
    let fake = Fake::start(|_, _| Answer::Never).await;
    let octavia = octavia(&fake.client(""), "");
    let [small, large] = [1, 1000].map(|count| {
        let octavia = octavia.clone();
        let body = json!({ "listeners": [{ "default_pool": { "members": vec![json!({}); count] } }] });
        tokio::spawn(async move { octavia.create_balancer(body).await })
    });
    until(async || fake.uris().len() == 2).await;
    skip(300).await;
    assert!(small.await.unwrap().unwrap_err().may_have_applied());
    assert!(!large.is_finished());
    skip(400).await;
    assert!(large.await.unwrap().unwrap_err().may_have_applied());
    assert_eq!(fake.uris().len(), 2);
}

#[tokio::test]
async fn clones_share_a_limit_that_leaves_neutron_its_slots() {
    let fake =
        Fake::start(|request, _| if request.uri.starts_with("/lb/") { Answer::Never } else { port() }).await;
    let client = fake.client("max_concurrent_requests = 2");
    let octavia = octavia(&client, "max_concurrent_requests = 3");
    let calls: Vec<_> = std::iter::repeat_n(octavia, 20)
        .map(|octavia| tokio::spawn(async move { octavia.create(Collection::Pools, json!({})).await }))
        .collect();
    let arrived = || fake.uris().iter().filter(|uri| uri.starts_with("/lb/")).count();
    until(async || arrived() >= 3).await;
    let reads = try_join_all((0..4).map(|_| client.neutron.port("p")));
    tokio::time::timeout(Duration::from_secs(30), reads).await.unwrap().unwrap();
    assert_eq!(arrived(), 3);

    calls.iter().for_each(tokio::task::JoinHandle::abort);
}

#[tokio::test]
async fn the_version_is_the_highest_at_the_root_and_an_override_stands_in_for_the_catalog() {
    let versions = ["v1", "v2.9", "v2.27", "v2.3"].map(|id| json!({ "id": id }));
    let fake = Fake::start(move |_, _| ok(json!({ "versions": versions }))).await;
    let client = fake.client("region_name = two");
    let error = octavia(&client, "").version().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.is_not_in_catalog() && error.to_string().contains("no load-balancer endpoint"), "{error}");

    for path in ["", "/other/v2.0"] {
        let octavia = octavia(&client, &format!("endpoint_override = {}{path}", fake.url));
        assert_eq!(octavia.version().await.unwrap(), (2, 27));
    }
    assert_eq!(fake.uris(), ["/", "/other/"]);
}
