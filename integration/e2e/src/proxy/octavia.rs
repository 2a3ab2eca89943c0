use std::{
    io,
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Call,
    http::{Request, Response},
};

/// What goes wrong. The harness clears it when a test ends.
#[derive(Clone, Default)]
pub struct OctaviaFaults {
    /// Every call gets 503.
    pub down: bool,
    /// So many load balancer creates succeed, and then their connection closes with no reply.
    pub replies_to_lose: u32,
    /// Load balancer creates succeed, and their client waits for a reply until it hangs up.
    pub withhold_replies: bool,
    /// The ID of a load balancer that shows PENDING_UPDATE, then those of its parts. A write that names
    /// any of them gets 409.
    pub stuck: Vec<String>,
    /// The newest API version that is listed.
    pub version: Option<&'static str>,
}

impl Call {
    pub fn creates_balancer(&self) -> bool {
        self.method == "POST" && self.path.ends_with("/loadbalancers")
    }

    /// Whether the text is in its path or its body.
    pub fn mentions(&self, text: &str) -> bool {
        self.path.contains(text) || self.body.to_string().contains(text)
    }
}

#[derive(Default)]
struct State {
    faults: OctaviaFaults,
    calls: Vec<Call>,
}

/// An HTTP proxy before Octavia, which records every call.
#[derive(Clone, Default)]
pub struct OctaviaProxy(Arc<Mutex<State>>);

impl OctaviaProxy {
    pub(crate) fn start(listener: TcpListener) -> Self {
        let proxy = Self::default();
        let handler = proxy.clone();
        super::serve(listener, move |client| handler.handle(&client));
        proxy
    }

    pub fn inject(&self, faults: OctaviaFaults) {
        self.0.lock().faults = faults;
    }

    /// Until [`Self::heal`]. The test still reaches Octavia, so it can prepare what Kuryr will find.
    pub fn take_down(&self) {
        self.inject(OctaviaFaults { down: true, ..OctaviaFaults::default() });
    }

    pub fn heal(&self) {
        self.inject(OctaviaFaults::default());
    }

    /// Gives a function that lists the calls made since now.
    pub fn record(&self) -> impl Fn() -> Vec<Call> + use<> {
        let (state, start) = (self.0.clone(), self.0.lock().calls.len());
        move || state.lock().calls[start..].to_vec()
    }

    /// Like [`Self::record`], for writes only.
    pub fn record_writes(&self) -> impl Fn() -> Vec<Call> + use<> {
        let calls = self.record();
        move || calls().into_iter().filter(Call::is_write).collect()
    }

    fn handle(&self, mut client: &TcpStream) -> io::Result<()> {
        let request = Request::read(client)?;
        let call = Call {
            method: request.method.clone(),
            path: request.path.clone(),
            token: request.header("x-auth-token").to_owned(),
            body: serde_json::from_str(&request.body).unwrap_or_default(),
            started: Instant::now(),
            ended: None,
        };
        let (index, faults) = {
            let mut state = self.0.lock();
            state.calls.push(call.clone());
            (state.calls.len() - 1, state.faults.clone())
        };
        let mut response = if faults.down {
            Response::error(503)
        } else if call.is_write() && faults.stuck.iter().any(|id| call.mentions(id)) {
            immutable(&faults.stuck[0])
        } else {
            request.forward(9876).unwrap_or_else(|_| Response::error(502))
        };
        if let (Some(id), Ok(mut body)) = (faults.stuck.first(), serde_json::from_str(&response.body)) {
            show_as_pending(&mut body, id);
            response.body = body.to_string();
        }
        if let Some(id) = faults.version.filter(|_| !call.path.contains("/lbaas")) {
            response.body = json!({"versions": [{"id": id}]}).to_string();
        }
        let created = call.creates_balancer() && response.status == 201;

        let mut state = self.0.lock();
        state.calls[index].ended = Some((Instant::now(), response.status));
        if created && state.faults.replies_to_lose > 0 {
            state.faults.replies_to_lose -= 1;
            return Ok(());
        }
        drop(state);
        if created && faults.withhold_replies {
            return io::copy(&mut client, &mut io::sink()).map(drop);
        }
        response.send(client)
    }
}

fn immutable(id: &str) -> Response {
    let reason = format!("Load Balancer {id} is immutable and cannot be updated.");
    let mut response = Response::error(409);
    response.replace("text/plain", "application/json");
    response.body = json!({"faultcode": "Client", "faultstring": reason, "debuginfo": null}).to_string();
    response
}

/// Wherever it appears: alone, in a list or in a status tree.
fn show_as_pending(value: &mut Value, id: &str) {
    if value["id"] == id && value["provisioning_status"].is_string() {
        value["provisioning_status"] = json!("PENDING_UPDATE");
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| show_as_pending(item, id)),
        Value::Object(fields) => fields.values_mut().for_each(|field| show_as_pending(field, id)),
        _ => {}
    }
}
