use std::fs;

use futures::future::{join_all, try_join_all};
use kuryr_cloud::ErrorKind;
use kuryr_cloud::neutron::NewPort;
use serde_json::json;

use crate::fake::{Answer, Client, Fake, port, skip, until};

#[tokio::test]
async fn all_callers_share_one_login_and_one_more_after_a_revocation() {
    let fake = Fake::start(|_, _| port()).await;
    let client = fake.client("max_requests_per_second = 0");
    assert_eq!(fake.logins.lock().len(), 0);
    let new = NewPort::default();
    for logins in [1, 2] {
        try_join_all((0..20).map(|_| client.neutron.create_ports(&new, 1))).await.unwrap();
        client.cloud.authenticate().await.unwrap();
        assert_eq!((fake.logins.lock().len(), fake.requests.lock().len()), (logins, logins * 20));
        fake.tokens.lock().clear();
    }
}

#[tokio::test]
async fn a_service_that_rejects_every_token_is_asked_twice() {
    let fake = Fake::start(|_, _| Answer::Text(401, String::new())).await;
    assert_eq!(fake.client("").neutron.port("p").await.unwrap_err().kind(), ErrorKind::Unauthorized);
    assert_eq!(fake.requests.lock().len(), 2);
}

#[tokio::test]
async fn a_wrong_password_is_tried_once_and_never_shown() {
    let fake = Fake::start(|_, _| port()).await;
    let client = Client::new(&fake.conf("hunter2", "")).unwrap();
    for result in join_all((0..10).map(|_| client.neutron.port("p"))).await {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthorized);
        assert_eq!(error.to_string(), "keystone POST /auth/tokens: 401 Unauthorized: Who are you?");
        assert!(!format!("{error:?}").contains("hunter2"));
    }
    assert_eq!(fake.logins.lock().len(), 1);
}

#[tokio::test]
async fn a_rejected_token_makes_the_client_read_the_new_password_at_once() {
    let fake = Fake::start(|_, _| port()).await;
    let client = fake.client("");
    client.cloud.authenticate().await.unwrap();
    *fake.password.lock() = "second";
    fake.tokens.lock().clear();
    *client.conf.lock() = fake.conf("second", "");
    client.neutron.port("p").await.unwrap();
    assert_eq!(fake.logins.lock().len(), 2);
}

#[tokio::test]
async fn broken_settings_are_passed_over_until_they_are_mended() {
    let fake = Fake::start(|_, _| port()).await;
    let client = fake.client("");
    for conf in
        [fake.conf("first", ""), "insecure = perhaps".into(), "username = u".into(), fake.conf("first", "")]
    {
        *client.conf.lock() = conf;
        skip(2).await;
        client.neutron.port("p").await.unwrap();
    }
    assert_eq!(fake.logins.lock().len(), 1);
    *client.conf.lock() = fake.conf("first", "region_name = two");
    skip(2).await;
    client.neutron.port("p").await.unwrap();
    assert_eq!(fake.uris().last().unwrap(), "/two/v2.0/ports/p");
}

#[tokio::test]
async fn a_token_is_renewed_ahead_of_time_and_used_while_keystone_is_down() {
    let fake = Fake::start(|_, _| port()).await;
    let client = fake.client("");
    client.cloud.authenticate().await.unwrap();
    *fake.keystone_is_down.lock() = true;
    skip(3400).await;
    client.neutron.port("p").await.unwrap();
    until(async || fake.logins.lock().len() == 2).await;
    *fake.keystone_is_down.lock() = false;
    until(async || {
        skip(1).await;
        client.cloud.authenticate().await.unwrap();
        fake.tokens.lock().len() == 2
    })
    .await;
}

#[tokio::test]
async fn a_create_that_found_keystone_down_has_not_applied() {
    let fake = Fake::start(|_, _| port()).await;
    *fake.keystone_is_down.lock() = true;
    let error = fake.client("").neutron.create_ports(&NewPort::default(), 1).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Unavailable, false));
}

#[tokio::test]
async fn the_endpoint_follows_region_type_and_override() {
    let fake = Fake::start(|_, _| port()).await;
    let overridden = format!("endpoint_override = {}/own/v2.0/", fake.url);
    for more in ["", "region_name = two", "endpoint_type = internal", &overridden] {
        fake.client(more).neutron.port("p").await.unwrap();
    }
    assert_eq!(fake.uris(), ["", "/two", "/inner", "/own"].map(|root| format!("{root}/v2.0/ports/p")));

    let error = fake.client("region_name = three").neutron.port("p").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("public in two"), "{error}");
}

#[tokio::test]
async fn the_section_wins_over_secure_yaml_which_wins_over_clouds_yaml() {
    let fake = Fake::start(|_, _| port()).await;
    let folder = tempfile::tempdir().unwrap();
    let (clouds, secure) = (folder.path().join("clouds.yaml"), folder.path().join("secure.yaml"));
    let auth =
        format!("auth_url: '{}/identity/v3/', username: 1234, password: old, project_id: other", fake.url);
    fs::write(
        &clouds,
        format!("clouds:\n  mine:\n    region_name: two\n    unknown: [1]\n    auth: {{{auth}}}\n"),
    )
    .unwrap();
    fs::write(&secure, "clouds: {mine: {auth: {password: first}}}").unwrap();
    let conf = format!("cloud = mine\nclouds_file = {}\nproject_name = p", clouds.display());
    let client = Client::new(&conf).unwrap();
    client.neutron.port("p").await.unwrap();
    assert_eq!(fake.uris(), ["/two/v2.0/ports/p"]);
    let login = fake.logins.lock()[0]["auth"].clone();
    assert_eq!(login["identity"]["password"]["user"]["name"], "1234");
    assert_eq!(login["scope"], json!({ "project": { "name": "p", "domain": { "id": "default" } } }));

    *fake.password.lock() = "second";
    fs::write(&secure, "clouds: {mine: {auth: {password: second}}}").unwrap();
    skip(2).await;
    client.cloud.authenticate().await.unwrap();
    assert_eq!(fake.tokens.lock().len(), 2);
}

#[test]
fn bad_settings_are_named_without_their_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let login = "auth_url = http://127.0.0.1:1\nusername = u\npassword = hunter2\n";
    let yaml = |name, text| format!("cloud = a\nclouds_file = {}", file(name, text));
    for (conf, expected) in [
        (String::new(), "without auth_url"),
        ("auth_url = http://127.0.0.1:1\nusername = u".into(), "without password"),
        (format!("{login}cafile = {}", file("ca.pem", "hunter2")), "ca.pem: expected PEM certificates"),
        (format!("{login}certfile = {}/absent", folder.path().display()), "cannot read certfile"),
        (yaml("other.yaml", "clouds: {b: {}}"), r#"has no cloud "a"; it has ["b"]"#),
        (yaml("broken.yaml", "clouds:\n  a:\n    auth: hunter2\n"), "broken.yaml:3:"),
        (
            yaml("oidc.yaml", "clouds: {a: {auth_type: oidc, auth: {auth_url: 'http://127.0.0.1:1'}}}"),
            "\"oidc\" is not",
        ),
    ] {
        let error = Client::new(&conf).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(expected) && !error.to_string().contains("hunter2"), "{error}");
    }
}
