//! One gRPC call over the agent's Unix socket.

use std::{
    error::Error as StdError,
    io::{self, ErrorKind},
    iter,
    path::Path,
    time::Duration,
};

use http::Uri;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kuryr_proto::{AddResponse, agent_client::AgentClient};
use tokio::{
    net::UnixStream,
    time::{Instant, sleep, timeout},
};
use tonic::Status;

use crate::{
    call::{Call, Verb},
    error::{Code, Error},
};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);
const START_THE_AGENT: &str = "check this node's pod of the DaemonSet kuryr-cni-ds in kube-system or, on a \
                               manual install, run `systemctl start kuryr-daemon`";

pub struct Patience {
    /// For an agent that restarts. A failed call costs the pod kubelet's much longer backoff.
    connection: Duration,
    answer: Duration,
}

impl Patience {
    pub fn of(verb: Verb) -> Self {
        let (connection, answer) = match verb {
            // The agent gives up sooner, and says why. kubelet does after four minutes, and cannot.
            Verb::Add => (5, 220),
            Verb::Del | Verb::Check | Verb::Gc => (5, 60),
            Verb::Status => (2, 5),
        };
        Self { connection: Duration::from_secs(connection), answer: Duration::from_secs(answer) }
    }
}

/// Only ADD has a result.
pub async fn forward(socket: &Path, call: Call, patience: Patience) -> Result<Option<AddResponse>, Error> {
    let stream = connect(socket, patience.connection).await?;
    timeout(patience.answer, exchange(stream, call)).await.unwrap_or_else(|_| {
        let message = format!("the Kuryr agent did not answer within {:?}", patience.answer);
        Err(Error::new(Code::TryAgainLater, message).with_details("see the agent's log on this node"))
    })
}

async fn connect(socket: &Path, patience: Duration) -> Result<UnixStream, Error> {
    let deadline = Instant::now() + patience;
    loop {
        let error = match UnixStream::connect(socket).await {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        if !may_pass(&error) {
            let message = format!("cannot open the Kuryr agent's socket {}: {error}", socket.display());
            return Err(Error::new(Code::Io, message).with_details("check kuryr_socket, and run as root"));
        }
        if Instant::now() >= deadline {
            let message = format!("the Kuryr agent is not listening at {}: {error}", socket.display());
            return Err(Error::new(Code::TryAgainLater, message).with_details(START_THE_AGENT));
        }
        sleep(RECONNECT_INTERVAL).await;
    }
}

/// No socket yet, one that a dead agent has left, or a full backlog.
fn may_pass(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock)
}

/// Drives hyper directly, since tonic's transport links TLS whenever another crate of the build asks for it.
async fn exchange(stream: UnixStream, call: Call) -> Result<Option<AddResponse>, Error> {
    let (mut sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.map_err(|error| lost(&error))?;
    tokio::spawn(connection);
    let service = tower::service_fn(move |request| sender.send_request(request));
    let mut agent = AgentClient::with_origin(service, Uri::from_static("http://localhost"));
    match call {
        Call::Add(request) => agent.add(request).await.map(|response| Some(response.into_inner())),
        Call::Del(request) => agent.del(request).await.map(|_| None),
        Call::Check(request) => agent.check(request).await.map(|_| None),
        Call::Gc(request) => agent.gc(request).await.map(|_| None),
        Call::Status(request) => agent.status(request).await.map(|_| None),
    }
    .map_err(|status| failed(&status))
}

fn failed(status: &Status) -> Error {
    // A status has a source only if it stands for an error on this side; the agent's own have none.
    if let Some(cause) = status.source() {
        return lost(cause);
    }
    let code = match status.code() {
        tonic::Code::InvalidArgument => Code::InvalidEnvironment,
        tonic::Code::NotFound => Code::UnknownContainer,
        tonic::Code::Unavailable | tonic::Code::DeadlineExceeded => Code::TryAgainLater,
        _ => Code::Internal,
    };
    Error::new(code, if status.message().is_empty() { status.code().description() } else { status.message() })
}

fn lost(cause: &(dyn StdError + 'static)) -> Error {
    let cause = iter::successors(Some(cause), |&cause| cause.source()).last().unwrap_or(cause);
    Error::new(Code::TryAgainLater, format!("the connection to the Kuryr agent broke: {cause}"))
        .with_details(START_THE_AGENT)
}

#[cfg(test)]
mod tests {
    use kuryr_proto::StatusRequest;
    use tokio::net::UnixListener;

    use super::*;
    use crate::version::Version;

    #[tokio::test]
    async fn a_call_to_a_frozen_agent_ends_at_its_deadline() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("grpc.sock");
        let _frozen = UnixListener::bind(&socket).unwrap();
        let patience = Patience { connection: Duration::ZERO, answer: Duration::from_millis(20) };

        let error = forward(&socket, Call::Status(StatusRequest {}), patience).await.unwrap_err();

        let error = error.to_json(Version::LATEST);
        assert_eq!(error["code"], 11);
        assert_eq!(error["msg"], "the Kuryr agent did not answer within 20ms");
    }
}
