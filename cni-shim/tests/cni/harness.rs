//! An agent that records its calls, and a runtime that runs the real plugin.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Mutex},
};

use kuryr_proto::{
    add_response::{InterfaceAddress, Link},
    agent_server::{Agent, AgentServer},
    *,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, net::UnixListener, process::Command};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};

pub const PLUGIN: &str = env!("CARGO_BIN_EXE_kuryr-cni");
pub const NETNS: &str = "/run/netns/cni-1";

#[derive(Clone, Debug, PartialEq)]
pub enum Received {
    Add(AddRequest),
    Del(DelRequest),
    Check(CheckRequest),
    Gc(GcRequest),
    Status,
}

#[derive(Clone, Default)]
struct Recorder {
    received: Arc<Mutex<Vec<Received>>>,
    failure: Option<Status>,
}

type Reply<T> = Result<Response<T>, Status>;

impl Recorder {
    fn reply<T>(&self, call: Received, response: T) -> Reply<T> {
        self.received.lock().unwrap().push(call);
        self.failure.clone().map_or(Ok(Response::new(response)), Err)
    }
}

#[tonic::async_trait]
impl Agent for Recorder {
    async fn add(&self, request: Request<AddRequest>) -> Reply<AddResponse> {
        let link = |name: &str, mac: &str| Some(Link { name: name.into(), mac: mac.into(), mtu: 1442 });
        let address =
            |ip: &str, gateway: &str| InterfaceAddress { address: ip.into(), gateway: gateway.into() };
        let route = |to: &str, gateway: &str| Route { destination: to.into(), gateway: gateway.into() };
        let response = AddResponse {
            extra: Vec::new(),
            host: link("tap0", "02:00:00:00:00:01"),
            pod: link("eth0", "fa:16:3e:00:00:01"),
            addresses: vec![address("10.0.0.5/24", "10.0.0.1"), address("fd00::5/64", "")],
            routes: vec![route("0.0.0.0/0", "10.0.0.1"), route("10.9.0.0/16", "")],
            nameservers: vec!["10.0.0.2".into()],
        };
        self.reply(Received::Add(request.into_inner()), response)
    }

    async fn del(&self, request: Request<DelRequest>) -> Reply<DelResponse> {
        self.reply(Received::Del(request.into_inner()), DelResponse {})
    }

    async fn check(&self, request: Request<CheckRequest>) -> Reply<CheckResponse> {
        self.reply(Received::Check(request.into_inner()), CheckResponse {})
    }

    async fn gc(&self, request: Request<GcRequest>) -> Reply<GcResponse> {
        self.reply(Received::Gc(request.into_inner()), GcResponse {})
    }

    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        self.reply(Received::Status, StatusResponse {})
    }

    async fn list_ports(&self, _: Request<ListPortsRequest>) -> Reply<ListPortsResponse> {
        Err(Status::unimplemented("the plugin lists no ports"))
    }

    type ListFlowsStream = tokio_stream::Empty<Result<kuryr_proto::FailedFlow, Status>>;

    async fn list_flows(&self, _: Request<kuryr_proto::ListFlowsRequest>) -> Reply<Self::ListFlowsStream> {
        Err(Status::unimplemented("the plugin lists no flows"))
    }

    type ListTableStream = tokio_stream::Empty<Result<TableEntry, Status>>;

    async fn list_table(&self, _: Request<ListTableRequest>) -> Reply<Self::ListTableStream> {
        Err(Status::unimplemented("the plugin lists no Services"))
    }
}

pub struct Node {
    folder: TempDir,
    agent: Recorder,
}

impl Node {
    pub fn without_agent() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), agent: Recorder::default() }
    }

    pub fn new() -> Self {
        let node = Self::without_agent();
        node.start_agent();
        node
    }

    pub fn failing(status: Status) -> Self {
        let mut node = Self::without_agent();
        node.agent.failure = Some(status);
        node.start_agent();
        node
    }

    pub fn start_agent(&self) {
        let connections = UnixListenerStream::new(UnixListener::bind(self.socket()).unwrap());
        tokio::spawn(
            Server::builder().serve_with_incoming(AgentServer::new(self.agent.clone()), connections),
        );
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("grpc.sock")
    }

    pub fn received(&self) -> Vec<Received> {
        self.agent.received.lock().unwrap().clone()
    }

    /// A complete and valid call, as containerd makes it.
    pub fn call(&self, command: &str) -> Invocation {
        self.call_as(Path::new(PLUGIN), command)
    }

    pub fn call_as(&self, program: &Path, command: &str) -> Invocation {
        let mut plugin = Command::new(program);
        plugin.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).envs([
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", "c1"),
            ("CNI_IFNAME", "eth0"),
            ("CNI_NETNS", NETNS),
            ("CNI_ARGS", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web-0;K8S_POD_UID=u1"),
        ]);
        let config = json!({ "cniVersion": "1.1.0", "name": "kuryr", "kuryr_socket": self.socket() });
        Invocation { plugin, config }
    }
}

pub struct Invocation {
    plugin: Command,
    config: Value,
}

impl Invocation {
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.plugin.env(name, value);
        self
    }

    pub fn key(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    /// The output, by exit status; `null` stands for none.
    pub async fn run(self) -> Result<Value, Value> {
        let input = self.config.to_string();
        self.run_on(&input).await
    }

    pub async fn run_on(mut self, input: &str) -> Result<Value, Value> {
        let mut child = self.plugin.spawn().unwrap();
        // A plugin that refuses the command exits without reading.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
        let output = child.wait_with_output().await.unwrap();
        let json = if output.stdout.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(&output.stdout).unwrap()
        };
        if output.status.success() { Ok(json) } else { Err(json) }
    }
}

#[track_caller]
pub fn assert_fails(outcome: Result<Value, Value>, code: u32, words: &str) {
    let error = outcome.expect_err(words);
    assert_eq!(error["code"], code, "{error}");
    assert!(error["cniVersion"].is_string(), "{error}");
    let text =
        format!("{}; {}", error["msg"].as_str().unwrap(), error["details"].as_str().unwrap_or_default());
    assert!(text.contains(words), "{words:?} is not in {error}");
}
