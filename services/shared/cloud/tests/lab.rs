//! The client against the lab's Keystone, Neutron and Octavia. Run inside the lab: `lab exec BINARY --ignored`.
//!
//! Each test works as a user and in a project of its own, and removes both even if it fails.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use kuryr_cloud::neutron::{FloatingIp, Neutron, NewFloatingIp, NewPort, Port, PortChange};
use kuryr_cloud::octavia::{Collection, Managed};
use kuryr_cloud::{Cloud, ErrorKind, Mark, Marked, Owned, Ownership, Priority};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use reqwest::Method;
use serde_json::{Value, json};

const ABSENT: &str = "00000000-0000-4000-8000-000000000000";

/// These tests delete only what they have made.
fn ours<T: Marked + serde::de::DeserializeOwned>(id: &str) -> Owned<T> {
    let ownership = Ownership::new("test", Vec::new(), false);
    let found = serde_json::from_value(json!({ "id": id, "description": ownership.description })).unwrap();
    ownership.claim(found, Mark::Cluster).unwrap()
}

fn var(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run this test with `lab exec`"))
}

fn keystone() -> String {
    format!("http://{}:5000", var("CONTROL"))
}

/// Keystone's API, reached without the client under test.
struct Caller {
    token: String,
}

impl Caller {
    async fn log_in(name: &str, password: &str) -> Caller {
        let domain = json!({ "id": "default" });
        let user = json!({ "name": name, "domain": domain, "password": password });
        let body = json!({ "auth": {
            "identity": { "methods": ["password"], "password": { "user": user } },
            "scope": { "project": { "name": name, "domain": domain } },
        } });
        let reply = reqwest::Client::new().post(format!("{}/v3/auth/tokens", keystone())).json(&body).send();
        let reply = reply.await.unwrap().error_for_status().unwrap();
        Caller { token: reply.headers()["x-subject-token"].to_str().unwrap().to_owned() }
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let mut request = reqwest::Client::new().request(method, format!("{}/v3/{path}", keystone()));
        if !body.is_null() {
            request = request.json(&body);
        }
        let request = request.header("x-auth-token", &self.token);
        let reply = request.send().await.unwrap();
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        assert!(status.is_success(), "{path}: {status}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    async fn create(&self, path: &str, kind: &str, fields: Value) -> String {
        let reply = self.call(Method::POST, path, json!({ kind: fields })).await;
        reply[kind]["id"].as_str().unwrap().to_owned()
    }
}

/// A user, with the password `first`, who is an admin in the project of the same name.
struct Account {
    name: String,
    user: String,
    project: String,
    admin: Caller,
}

impl Account {
    /// This revokes the user's tokens, and those issued later in the same second, which it waits out.
    async fn set_password(&self, password: &str) {
        let change = json!({ "user": { "password": password } });
        self.admin.call(Method::PATCH, &format!("users/{}", self.user), change).await;
        let revoked = jiff::Timestamp::now().as_second();
        until(async || jiff::Timestamp::now().as_second() > revoked).await;
    }

    fn by_password(&self, password: &str) -> String {
        format!(
            "auth_url = {}/v3\nusername = {1}\npassword = {password}\nproject_name = {1}",
            keystone(),
            self.name
        )
    }
}

async fn with_account(test: impl AsyncFnOnce(&Account)) {
    let admin = Caller::log_in("admin", "lab").await;
    let name = format!("cloud-test-{:08x}", fastrand::u32(..));
    let project = admin.create("projects", "project", json!({ "name": name, "domain_id": "default" })).await;
    let user = admin
        .create("users", "user", json!({ "name": name, "domain_id": "default", "password": "first" }))
        .await;
    let roles = admin.call(Method::GET, "roles?name=admin", Value::Null).await;
    let role = roles["roles"][0]["id"].as_str().unwrap();
    admin.call(Method::PUT, &format!("projects/{project}/users/{user}/roles/{role}"), Value::Null).await;

    let account = Account { name, user, project, admin };
    let outcome = AssertUnwindSafe(test(&account)).catch_unwind().await;

    let neutron = Client::new("cloud = admin").neutron;
    for port in neutron.ports(&[("description", &account.name)]).await.unwrap() {
        neutron.delete(&ours::<Port>(&port.id)).await.unwrap();
    }
    for path in [format!("users/{}", account.user), format!("projects/{}", account.project)] {
        account.admin.call(Method::DELETE, &path, Value::Null).await;
    }
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

struct Client {
    cloud: Cloud,
    neutron: Neutron,
    conf: Arc<Mutex<String>>,
    registry: Registry,
}

impl Client {
    fn new(conf: &str) -> Client {
        let conf = Arc::new(Mutex::new(conf.to_owned()));
        let text = conf.clone();
        let settings = Arc::new(move || {
            let config = kuryr_config::Config::from_text(&format!("[neutron]\n{}", text.lock()));
            config.map(|config| config.neutron).map_err(|errors| errors.to_string())
        });
        let mut registry = Registry::default();
        let cloud = Cloud::new(settings, &mut registry).unwrap();
        Client { neutron: cloud.neutron(Priority::Urgent), cloud, conf, registry }
    }

    async fn read(&self) -> Result<(), kuryr_cloud::Error> {
        let subnet = self.neutron.subnet(&var("LAB_POD_SUBNET")).await?;
        assert_eq!(subnet.network_id, var("LAB_POD_NET"));
        Ok(())
    }

    /// The number of requests whose labels contain `labels`.
    fn sent(&self, labels: &str) -> u32 {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).unwrap();
        let lines = text
            .lines()
            .filter(|line| line.starts_with("kuryr_cloud_requests_total") && line.contains(labels));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn every_kind_of_login_reaches_neutron() {
    with_account(async |account| {
        let Account { name, user, project, .. } = account;
        let caller = Caller::log_in(name, "first").await;
        let token = &caller.token;
        let fields = json!({ "name": "app", "secret": "hush" });
        let app = caller
            .create(&format!("users/{user}/application_credentials"), "application_credential", fields)
            .await;
        let fields = json!({
            "trustor_user_id": user, "trustee_user_id": user, "project_id": project,
            "impersonation": false, "roles": [{ "name": "admin" }],
        });
        let trust = caller.create("OS-TRUST/trusts", "trust", fields).await;

        let by_app = "auth_type = v3applicationcredential\napplication_credential_secret = hush";
        for (version, login) in [
            (
                "/v3",
                format!("auth_type = v3password\nuser_id = {user}\npassword = first\nproject_id = {project}"),
            ),
            (
                "",
                format!(
                    "auth_type = password\nusername = {name}\nuser_domain_name = Default\npassword = first\n\
                     project_name = {name}\nproject_domain_id = default\nregion_name = RegionOne"
                ),
            ),
            ("/", format!("auth_type = token\ntoken = {token}\nproject_id = {project}")),
            ("/v3/", format!("auth_type = v3token\ntoken = {token}")),
            ("/v3", format!("user_id = {user}\npassword = first\ntrust_id = {trust}")),
            ("/v3", format!("{by_app}\napplication_credential_id = {app}")),
            ("/v3", format!("{by_app}\napplication_credential_name = app\nusername = {name}")),
        ] {
            let result = Client::new(&format!("auth_url = {}{version}\n{login}", keystone())).read().await;
            result.unwrap_or_else(|error| panic!("{login}: {error}"));
        }
        Client::new("cloud = kuryr").read().await.unwrap();
        let error = Client::new(&account.by_password("wrong")).read().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthorized);
    })
    .await;
}

/// Neutron caches what Keystone said of a token, so these two revoke one that Neutron has not yet seen.
#[tokio::test]
#[ignore = "needs the lab"]
async fn a_revoked_token_costs_one_login_for_all_callers() {
    with_account(async |account| {
        let client = Client::new(&account.by_password("first"));
        client.cloud.authenticate().await.unwrap();
        account.set_password("first").await;
        try_join_all((0..6).map(|_| client.read())).await.unwrap();
        assert!(client.sent(r#"status="401",service="neutron""#) > 0);
        assert_eq!(client.sent("keystone"), 2);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn replaced_credentials_are_used_without_a_restart() {
    with_account(async |account| {
        let client = Client::new(&account.by_password("first"));
        client.cloud.authenticate().await.unwrap();
        account.set_password("second").await;
        assert_eq!(client.read().await.unwrap_err().kind(), ErrorKind::Unauthorized);
        *client.conf.lock() = account.by_password("second");
        until(async || client.read().await.is_ok()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn ports_are_made_listed_in_pages_changed_and_deleted() {
    with_account(async |account| {
        let client = Client::new(&account.by_password("first"));
        let neutron = &client.neutron;
        let new = NewPort {
            project_id: var("LAB_PROJECT"),
            network_id: var("LAB_POD_NET"),
            addresses: vec![kuryr_cloud::neutron::WantedIp {
                subnet_id: var("LAB_POD_SUBNET"),
                ip_address: None,
            }],
            name: "ns/a b&c".into(),
            description: account.name.clone(),
            device_owner: "compute:kuryr".into(),
            device_id: account.name.clone(),
            host: "node1".into(),
            security_groups: Vec::new(),
            tags: vec!["a=b".into()],
            ..NewPort::default()
        };
        let subnet = neutron.subnet(&new.addresses[0].subnet_id).await.unwrap();
        assert!(neutron.network(&new.network_id).await.unwrap().mtu.is_some());

        let mut made = neutron.create_ports(&new, 1).await.unwrap();
        made.extend(neutron.create_ports(&new, 2).await.unwrap());
        assert_eq!(made.len(), 3);
        for port in &made {
            // A default Neutron drops the tags of a create.
            assert_eq!(
                (&port.tags, &port.security_groups, &port.host),
                (&Vec::new(), &Vec::new(), &new.host)
            );
            assert_eq!((port.vif_type.as_str(), port.vif_details.bound_drivers.len()), ("ovs", 1));
            assert!(subnet.cidr.contains(&port.fixed_ips[0].ip_address));
        }

        let filters = [("description", account.name.as_str()), ("name", &new.name), ("limit", "2")];
        let listed = neutron.ports(&filters).await.unwrap();
        assert_eq!((listed.len(), client.sent(r#"method="GET",resource="port""#)), (3, 2));
        let port = neutron.port(&made[0].id).await.unwrap().unwrap();
        assert!(listed.contains(&port), "a listing lacks a field: {port:?} {listed:?}");
        assert!(neutron.quotas(&new.project_id).await.unwrap()["port"].used >= 3);
        let addresses =
            neutron.address_use(&new.network_id, &new.addresses[0].subnet_id).await.unwrap().unwrap();
        assert!((3..addresses.total).contains(&addresses.used));

        let groups =
            |id: &str| PortChange { security_groups: Some(vec![id.into()]), ..PortChange::default() };
        let (id, change) = (&port.id, groups(&var("LAB_POD_SECURITY_GROUP")));
        let changed = neutron.update_port(id, &change, Some(port.revision_number)).await.unwrap();
        assert_eq!((Some(changed.security_groups), changed.name), (change.security_groups.clone(), new.name));
        let rename = PortChange { name: Some("late".into()), ..PortChange::default() };
        let stale = neutron.update_port(id, &rename, Some(port.revision_number)).await.unwrap_err();
        assert_eq!(stale.kind(), ErrorKind::Stale);
        assert_eq!(
            neutron.update_port(id, &groups(ABSENT), None).await.unwrap_err().kind(),
            ErrorKind::Invalid
        );
        neutron.set_port_tags(id, &["c".into()]).await.unwrap();
        assert_eq!(neutron.port(id).await.unwrap().unwrap().tags, ["c"]);

        neutron.delete(&ours::<Port>(id)).await.unwrap();
        neutron.delete(&ours::<Port>(id)).await.unwrap();
        assert_eq!(neutron.port(id).await.unwrap(), None);
        assert_eq!(neutron.update_port(id, &change, None).await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(neutron.set_port_tags(id, &[]).await.unwrap_err().kind(), ErrorKind::NotFound);
    })
    .await;
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("the condition never held");
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_load_balancer_and_its_floating_ip_are_made_changed_and_deleted() {
    with_account(async |account| {
        let Client { cloud, neutron, .. } = Client::new(&account.by_password("first"));
        let octavia = cloud.octavia(&kuryr_config::Config::from_text("").unwrap().octavia_defaults);
        assert!(octavia.version().await.unwrap() >= (2, 13));
        assert!(octavia.offer().await.unwrap().providers.contains(&"ovn".to_owned()));

        let member =
            |port: u16| json!({ "address": "192.0.2.9", "protocol_port": port, "subnet_id": var("LAB_POD_SUBNET") });
        let listener = |port: u16| {
            let pool = json!({
                "name": port.to_string(), "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT",
                "members": [member(1)],
            });
            json!({ "protocol": "TCP", "protocol_port": port, "default_pool": pool })
        };
        let body = json!({
            "provider": "ovn", "vip_subnet_id": var("LAB_SERVICE_SUBNET"), "tags": [account.name],
            "listeners": [listener(80), listener(81)],
        });
        let id = octavia.create_balancer(body).await.unwrap();
        let status = async || octavia.load_balancer(&id).await.unwrap().map(|found| found.provisioning_status);
        let settled = async || {
            for pool in octavia.pools(&id).await.unwrap() {
                let members = octavia.members(&pool.id).await.unwrap();
                if members.iter().any(|member| member.provisioning_status.starts_with("PENDING")) {
                    return false;
                }
            }
            status().await.is_some_and(|status| !status.starts_with("PENDING"))
        };

        let steps = async {
            until(&settled).await;
            let found = octavia.load_balancers(&[("tags", &account.name), ("limit", "1")]).await.unwrap();
            let [balancer] = &found[..] else { panic!("{found:?}") };
            let listeners = octavia.listeners(&id).await.unwrap();
            assert_eq!(listeners.len(), 2);
            let ranges = json!({ "allowed_cidrs": ["192.0.2.0/24"] });
            let refusal = octavia.update(Collection::Listeners, &listeners[0].id, ranges).await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unsupported, "{refusal}");

            let pool = listeners[0].default_pool_id.as_deref().unwrap();
            octavia.set_members(&Managed::Owned(ours(&id)), pool, vec![member(2)]).await.unwrap();
            until(&settled).await;
            octavia.add_member(pool, member(3)).await.unwrap();
            until(&settled).await;
            let mut members = octavia.members(pool).await.unwrap();
            members.sort_by_key(|member| member.protocol_port);
            assert_eq!(members.iter().map(|member| member.protocol_port).collect::<Vec<_>>(), [2, 3]);
            octavia.remove_member(&Managed::Owned(ours(&id)), pool, &members[0].id).await.unwrap();
            until(&settled).await;
            octavia.remove_member(&Managed::Owned(ours(&id)), pool, &members[0].id).await.unwrap();

            let new = NewFloatingIp {
                network_id: var("LAB_PUBLIC_NET"),
                description: account.name.clone(),
                port_id: balancer.vip_port_id.clone(),
                ..NewFloatingIp::default()
            };
            let ip = neutron.create_floating_ip(&new).await.unwrap();
            assert_eq!(ip.port_id, Some(new.port_id));
            let tagged = Ownership::new("test", vec![account.name.clone()], false);
neutron.complete_tags(&tagged, &mut ours::<FloatingIp>(&ip.id)).await.unwrap();
            assert_eq!(neutron.floating_ips(&[("tags", &account.name)]).await.unwrap().len(), 1);
            assert_eq!(neutron.attach_floating_ip(&ip.id, None, None).await.unwrap().port_id, None);
            let stale = neutron.attach_floating_ip(&ip.id, None, Some(ip.revision_number)).await.unwrap_err();
            assert_eq!(stale.kind(), ErrorKind::Stale, "{stale}");
        };
        let outcome = AssertUnwindSafe(steps).catch_unwind().await;

        for ip in neutron.floating_ips(&[("description", &account.name)]).await.unwrap() {
            neutron.delete(&ours::<FloatingIp>(&ip.id)).await.unwrap();
            neutron.delete(&ours::<FloatingIp>(&ip.id)).await.unwrap();
        }
        until(async || octavia.delete_balancer(&ours(&id)).await.is_ok()).await;
        until(async || status().await.is_none()).await;
        octavia.delete_balancer(&ours(&id)).await.unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn clouds_yaml_gives_the_project_and_the_region_that_the_openstack_sdk_gives() {
    with_account(async |account| {
        let Account { name, user, project, admin } = account;
        let role = admin.call(Method::GET, "roles?name=member", Value::Null).await["roles"][0]["id"].take();
        let other = var("LAB_TENANT_B");
        admin.call(Method::PUT, &format!("projects/{other}/users/{user}/roles/{}", role.as_str().unwrap()), Value::Null).await;
        admin.call(Method::PATCH, &format!("users/{user}"), json!({"user": {"default_project_id": other}})).await;
        // The second region has no Neutron, so a call shows which was chosen.
        let region = admin.create("regions", "region", json!({"id": name})).await;
        let login = format!("auth_url: '{}/v3', username: {name}, password: first, user-domain-id: default", keystone());
        let entries = [
            format!("auth: {{{login}}}"),
            format!("auth: {{{login}, tenant_name: {name}, project-domain-name: Default}}, regions: [{region}, RegionOne]"),
            format!("auth: {{{login}, project_id: '{other}'}}, project-id: '{project}', region-name: RegionOne"),
            format!("auth: {{{login}}}, regions: [{{name: RegionOne, values: {{auth: {{project_id: '{project}'}}}}}}]"),
            format!("auth: {{{login}}}, profile: p"),
        ];
        let folder = tempfile::tempdir().unwrap();
        let clouds = entries.iter().enumerate().map(|(at, entry)| format!("  c{at}: {{{entry}}}\r\n"));
        std::fs::write(folder.path().join("clouds.yaml"), format!("\u{feff}clouds:\r\n{}", String::from_iter(clouds))).unwrap();
        let profile = format!("public-clouds: {{p: {{regions: [{region}], auth: {{tenant-id: '{project}'}}}}}}");
        std::fs::write(folder.path().join("clouds-public.yaml"), profile).unwrap();

        let script = "import openstack\nfor n in range(5):\n c = openstack.connect(cloud=f'c{n}')\n \
                      print(c.current_project_id, c.config.region_name in ('', 'RegionOne'))";
        let sdk = std::process::Command::new("python3").args(["-c", script]).current_dir(&folder).output().unwrap();
        let mut ours = String::new();
        for at in 0..entries.len() {
            let client = Client::new(&format!("cloud = c{at}\nclouds_file = {}/clouds.yaml", folder.path().display()));
            let project = client.cloud.authenticate().await.unwrap().project;
            ours += &format!("{project} {}\n", if client.neutron.extensions().await.is_ok() { "True" } else { "False" });
        }
        admin.call(Method::DELETE, &format!("regions/{region}"), Value::Null).await;
        assert_eq!(ours, String::from_utf8_lossy(&sdk.stdout), "{}", String::from_utf8_lossy(&sdk.stderr));
    })
    .await;
}
