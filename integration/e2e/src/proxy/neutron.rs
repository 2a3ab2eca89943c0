use std::{
    collections::HashSet,
    io,
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::http::{Request, Response};
use crate::Json;

/// What goes wrong. The harness clears it when a test ends.
#[derive(Clone, Default)]
pub struct Faults {
    /// The list of extensions lacks this one.
    pub hidden_extension: Option<&'static str>,
    /// Every call gets 503.
    pub down: bool,
    /// Every call gets 429, and is told to wait so many seconds.
    pub retry_after: Option<u64>,
    /// The parents of trunks show a hybrid plug.
    pub hybrid_parents: bool,
    /// Calls with these tokens get 401.
    pub expired_tokens: Vec<String>,
    /// Before a port create reaches Neutron.
    pub create_delay: Duration,
    /// The same for a create of security group rules.
    pub rule_delay: Duration,
    /// So many port creates succeed, and then their connection closes with no reply.
    pub replies_to_lose: u32,
    /// Port creates succeed, and their client waits for a reply until it hangs up.
    pub withhold_replies: bool,
    /// The same for writes to floating IPs.
    pub withhold_floating_ip_replies: bool,
    /// The same for writes whose path has this ending.
    pub withhold_replies_to: Option<&'static str>,
    /// Writes whose path has this ending get 503.
    pub refuse_writes_to: Option<&'static str>,
    /// New ports ask for a hybrid plug, then and whenever they are read.
    pub hybrid_plug: bool,
    /// Ports that are added to a trunk show as DOWN, until they are taken off it.
    pub subports_stay_down: bool,
    /// vhost-user ports show the mode `client`, which OVN never chooses.
    pub vhost_client: bool,
}

#[derive(Clone)]
pub struct Call {
    pub method: String,
    pub path: String,
    pub token: String,
    pub body: Value,
    pub started: Instant,
    /// When the reply was ready, and its status.
    pub(super) ended: Option<(Instant, u16)>,
}

impl Call {
    pub fn is_write(&self) -> bool {
        self.method != "GET"
    }

    pub fn writes_to(&self, ending: &str) -> bool {
        self.is_write() && self.path.split('?').next().is_some_and(|path| path.ends_with(ending))
    }

    /// The ports that it asks Neutron to create.
    pub fn new_ports(&self) -> &[Value] {
        if self.method == "POST" { ports_in(&self.body) } else { &[] }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self.ended, Some((_, 200..300)))
    }

    pub fn was_forbidden(&self) -> bool {
        matches!(self.ended, Some((_, 403)))
    }

    /// The IDs of the ports that it asks to add to a trunk, or to remove from one.
    pub fn subports(&self, action: &str) -> Vec<String> {
        let entries = if self.writes_to(action) { self.body["sub_ports"].items() } else { &[] };
        entries.iter().map(|entry| entry["port_id"].text().to_owned()).collect()
    }

    /// Whether this call was under way when the other began.
    pub fn overlaps_start_of(&self, other: &Self) -> bool {
        self.started <= other.started && self.ended.is_none_or(|(end, _)| end > other.started)
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {} -> {:?}", self.method, self.path, self.body, self.ended.map(|(_, status)| status))
    }
}

fn ports_in(body: &Value) -> &[Value] {
    body.get("port").map_or(body["ports"].items(), std::slice::from_ref)
}

#[derive(Default)]
struct State {
    faults: Faults,
    calls: Vec<Call>,
    hybrid_ports: HashSet<String>,
    down_ports: HashSet<String>,
}

/// An HTTP proxy before Neutron, which records every call.
#[derive(Clone, Default)]
pub struct NeutronProxy(Arc<Mutex<State>>);

impl NeutronProxy {
    pub(crate) fn start(listener: TcpListener) -> Self {
        let proxy = Self::default();
        let handler = proxy.clone();
        super::serve(listener, move |client| handler.handle(&client));
        proxy
    }

    pub fn inject(&self, faults: Faults) {
        self.0.lock().faults = faults;
    }

    pub fn heal(&self) {
        self.inject(Faults::default());
    }

    /// Gives a function that lists the calls made since now.
    pub fn record(&self) -> impl Fn() -> Vec<Call> + use<> {
        let (state, start) = (self.0.clone(), self.0.lock().calls.len());
        move || state.lock().calls[start..].to_vec()
    }

    pub(crate) fn time_without_calls(&self) -> Duration {
        let since_end = |call: &Call| call.ended.map_or(Duration::ZERO, |(end, _)| end.elapsed());
        self.0.lock().calls.iter().map(since_end).min().unwrap_or(Duration::MAX)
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
        let creates = !call.new_ports().is_empty();
        let is_named = |ending: Option<&str>| ending.is_some_and(|ending| call.writes_to(ending));
        let mut response = if faults.down || is_named(faults.refuse_writes_to) {
            Response::error(503)
        } else if let Some(seconds) = faults.retry_after {
            Response::too_many_requests(seconds)
        } else if faults.expired_tokens.contains(&call.token) {
            Response::error(401)
        } else {
            if creates {
                thread::sleep(faults.create_delay);
            } else if call.writes_to("security-group-rules") {
                thread::sleep(faults.rule_delay);
            }
            request.forward(9696).unwrap_or_else(|_| Response::error(502))
        };
        if let Some(alias) = faults.hidden_extension.filter(|_| call.path.contains("/extensions")) {
            response.replace(&format!("{alias:?}"), "\"hidden\"");
        }
        let created = creates && response.status == 201;

        let mut state = self.0.lock();
        state.calls[index].ended = Some((Instant::now(), response.status));
        if faults.subports_stay_down {
            state.down_ports.extend(call.subports("add_subports"));
        }
        state.down_ports.retain(|id| !call.subports("remove_subports").contains(id));
        state.alter_ports(&mut response, created && faults.hybrid_plug);
        if created && state.faults.replies_to_lose > 0 {
            state.faults.replies_to_lose -= 1;
            return Ok(());
        }
        drop(state);
        let floats = call.is_write() && call.path.contains("/floatingips");
        if created && faults.withhold_replies
            || floats && faults.withhold_floating_ip_replies
            || is_named(faults.withhold_replies_to)
        {
            return io::copy(&mut client, &mut io::sink()).map(drop);
        }
        response.send(client)
    }
}

impl State {
    fn alter_ports(&mut self, response: &mut Response, all_hybrid: bool) {
        let Ok(mut body) = serde_json::from_str::<Value>(&response.body) else { return };
        if all_hybrid {
            self.hybrid_ports.extend(ports_in(&body).iter().map(|port| port["id"].text().to_owned()));
        }
        let ports = match body.as_object_mut().and_then(|body| body.iter_mut().find(|(key, _)| is_ports(key)))
        {
            Some((_, Value::Array(ports))) => ports.as_mut_slice(),
            Some((_, port)) => std::slice::from_mut(port),
            None => return,
        };
        for port in ports {
            let id = port["id"].text().to_owned();
            if self.down_ports.contains(&id) && port["status"].is_string() {
                port["status"] = json!("DOWN");
            }
            if self.faults.hybrid_parents && port["trunk_details"].is_object() {
                port["binding:vif_details"] = json!({"ovs_hybrid_plug": true});
            }
            let Some(details) = port.get_mut("binding:vif_details") else { continue };
            if self.hybrid_ports.contains(&id) {
                details["ovs_hybrid_plug"] = json!(true);
            }
            if self.faults.vhost_client && details["vhostuser_mode"].is_string() {
                details["vhostuser_mode"] = json!("client");
            }
        }
        response.body = body.to_string();
    }
}

fn is_ports(key: &str) -> bool {
    key == "port" || key == "ports"
}
