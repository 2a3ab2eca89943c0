//! A Keystone that checks one password, and a Neutron and an Octavia that answer as each test says.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use kuryr_cloud::neutron::Neutron;
use kuryr_cloud::{Cloud, Error, Priority};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub uri: String,
    pub body: Value,
}

pub enum Answer {
    Text(u16, String),
    Never,
}

pub fn ok(body: Value) -> Answer {
    Answer::Text(200, body.to_string())
}

pub fn port() -> Answer {
    ok(json!({ "port": { "id": "p" } }))
}

pub fn fault(status: u16, name: &str) -> Answer {
    Answer::Text(status, json!({ "NeutronError": { "type": name, "message": "Sorry." } }).to_string())
}

/// It is given the request and the number of those before it.
type Script = Box<dyn Fn(&Request, usize) -> Answer + Send + Sync>;

pub struct Fake {
    pub url: String,
    pub password: Mutex<&'static str>,
    pub keystone_is_down: Mutex<bool>,
    pub logins: Mutex<Vec<Value>>,
    pub tokens: Mutex<Vec<String>>,
    /// Those that came with a valid token.
    pub requests: Mutex<Vec<Request>>,
    script: Script,
}

impl Fake {
    pub async fn start(script: impl Fn(&Request, usize) -> Answer + Send + Sync + 'static) -> Arc<Fake> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let fake = Arc::new(Fake {
            url: format!("http://{}", listener.local_addr().unwrap()),
            password: Mutex::new("first"),
            keystone_is_down: Mutex::default(),
            logins: Mutex::default(),
            tokens: Mutex::default(),
            requests: Mutex::default(),
            script: Box::new(script),
        });
        tokio::spawn(
            axum::serve(listener, axum::Router::new().fallback(answer).with_state(fake.clone()))
                .into_future(),
        );
        fake
    }

    pub fn conf(&self, password: &str, more: &str) -> String {
        format!(
            "auth_url = {}/identity\nusername = u\npassword = {password}\nproject_name = p\n{more}",
            self.url
        )
    }

    pub fn client(&self, more: &str) -> Client {
        Client::new(&self.conf("first", more)).unwrap()
    }

    pub fn uris(&self) -> Vec<String> {
        self.requests.lock().iter().map(|request| request.uri.clone()).collect()
    }

    fn log_in(&self, body: Value) -> Response {
        let mut logins = self.logins.lock();
        logins.push(body.clone());
        if *self.keystone_is_down.lock() {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        if body["auth"]["identity"]["password"]["user"]["password"] != *self.password.lock() {
            return (StatusCode::UNAUTHORIZED, r#"{"error": {"message": "Who are you?"}}"#).into_response();
        }
        let token = format!("token-{}", logins.len());
        self.tokens.lock().push(token.clone());
        let endpoints = [
            ("admin", None, "/nowhere"),
            ("public", Some("one"), ""),
            ("public", Some("two"), "/two/"),
            ("internal", Some("two"), "/inner/v2.0"),
        ]
        .map(|(interface, region, path)| {
            json!({ "interface": interface, "region": region, "url": format!("{}{path}", self.url) })
        });
        let octavia = json!({ "interface": "public", "region": "one", "url": format!("{}/lb", self.url) });
        let body = json!({ "token": {
            "expires_at": jiff::Timestamp::now() + Duration::from_secs(3600),
            "catalog": [
                { "type": "network", "endpoints": endpoints },
                { "type": "load-balancer", "endpoints": [octavia] },
            ],
        } });
        (StatusCode::CREATED, [("x-subject-token", token)], body.to_string()).into_response()
    }
}

async fn answer(
    State(fake): State<Arc<Fake>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let body = serde_json::from_str(&body).unwrap_or_default();
    if uri == "/identity/v3/auth/tokens" {
        return fake.log_in(body);
    }
    if !fake.tokens.lock().iter().any(|token| headers["x-auth-token"] == token) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let request = Request { method, uri: uri.to_string(), body };
    let answer = {
        let mut requests = fake.requests.lock();
        requests.push(request.clone());
        (fake.script)(&request, requests.len() - 1)
    };
    match answer {
        Answer::Text(status, text) => {
            (StatusCode::from_u16(status).unwrap(), [("x-openstack-request-id", "req-1")], text)
                .into_response()
        }
        Answer::Never => std::future::pending().await,
    }
}

pub struct Client {
    pub cloud: Cloud,
    pub neutron: Neutron,
    /// The body of `[neutron]`.
    pub conf: Arc<Mutex<String>>,
    pub registry: Registry,
}

impl Client {
    pub fn new(conf: &str) -> Result<Client, Error> {
        let conf = Arc::new(Mutex::new(conf.to_owned()));
        let text = conf.clone();
        let settings = Arc::new(move || {
            let config = kuryr_config::Config::from_text(&format!("[neutron]\n{}", text.lock()));
            config.map(|config| config.neutron).map_err(|errors| errors.to_string())
        });
        let mut registry = Registry::default();
        let cloud = Cloud::new(settings, &mut registry)?;
        Ok(Client { neutron: cloud.neutron(Priority::Urgent), cloud, conf, registry })
    }
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait).await.expect("the condition never held");
}

/// Moves the clock. It runs again afterwards, as a paused one would fire deadlines during real I/O.
pub async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

/// A resource of this cluster's, with this ID.
pub fn ours<T: kuryr_cloud::Marked + serde::de::DeserializeOwned>(id: &str) -> kuryr_cloud::Owned<T> {
    let ownership = kuryr_cloud::Ownership::new("test", Vec::new(), false);
    let found = serde_json::from_value(json!({ "id": id, "description": ownership.description })).unwrap();
    ownership.claim(found, kuryr_cloud::Mark::Cluster).unwrap()
}
