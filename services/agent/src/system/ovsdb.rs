//! The part of RFC 7047 that the agent needs: calls, notifications and echoes over one connection.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kuryr_config::Ovsdb;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};

/// After this much silence we send an echo, and after as much again we hang up.
const SILENCE: Duration = Duration::from_secs(5);

pub struct Call {
    pub method: &'static str,
    pub params: Value,
    pub reply: oneshot::Sender<Result<Value>>,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub async fn connect(address: &Ovsdb) -> Result<Box<dyn Stream>> {
    match address {
        Ovsdb::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        Ovsdb::Tcp(address) => {
            let stream = timeout(SILENCE, TcpStream::connect(address)).await??;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream))
        }
    }
}

/// Monitors `tables` and serves `calls` until the connection fails. `on_update` gets the initial rows first,
/// and any change that a call makes before that call's reply.
pub async fn converse(
    mut stream: impl Stream,
    tables: Value,
    mut calls: mpsc::UnboundedReceiver<Call>,
    mut on_update: impl FnMut(&Value),
) -> Result<()> {
    let monitor = json!({"id": "monitor", "method": "monitor", "params": ["Open_vSwitch", null, tables]});
    send(&mut stream, monitor).await?;
    let mut pending = HashMap::<u64, oneshot::Sender<_>>::new();
    let (mut input, mut last_id) = (Framer::default(), 0);
    let (mut heard, mut asked) = (Instant::now(), false);
    loop {
        input.bytes.reserve(16 * 1024);
        tokio::select! {
            read = stream.read_buf(&mut input.bytes) => {
                ensure!(read? > 0, "the server closed the connection");
                (heard, asked) = (Instant::now(), false);
            }
            Some(Call { method, params, reply }) = calls.recv() => {
                last_id += 1;
                pending.insert(last_id, reply);
                send(&mut stream, json!({"id": last_id, "method": method, "params": params})).await?;
            }
            () = sleep_until(heard + SILENCE) => {
                ensure!(!asked, "the server does not answer");
                (heard, asked) = (Instant::now(), true);
                send(&mut stream, json!({"id": "echo", "method": "echo", "params": []})).await?;
            }
        }
        while let Some(mut message) = input.next()? {
            let result = match message["error"].is_null() {
                true => Ok(message["result"].take()),
                false => Err(anyhow!("OVSDB answered {}", message["error"])),
            };
            if message["method"] == "echo" {
                send(&mut stream, json!({"id": message["id"], "result": message["params"], "error": null}))
                    .await?;
            } else if message["method"] == "update" {
                on_update(&message["params"][1]);
            } else if message["id"] == "monitor" {
                on_update(&result?);
            } else if let Some(reply) = message["id"].as_u64().and_then(|id| pending.remove(&id)) {
                let _ = reply.send(result);
            }
        }
    }
}

async fn send(stream: &mut impl Stream, message: Value) -> Result<()> {
    let written = timeout(SILENCE, stream.write_all(message.to_string().as_bytes())).await;
    Ok(written.context("the server does not read")??)
}

/// Splits the stream into messages, which follow each other with nothing between them.
#[derive(Default)]
struct Framer {
    bytes: Vec<u8>,
}

impl Framer {
    fn next(&mut self) -> Result<Option<Value>> {
        let mut messages = serde_json::Deserializer::from_slice(&self.bytes).into_iter::<Value>();
        match messages.next() {
            Some(Ok(message)) if message.is_object() => {
                let end = messages.byte_offset();
                self.bytes.drain(..end);
                Ok(Some(message))
            }
            Some(Err(error)) if error.is_eof() => Ok(None),
            None => Ok(None),
            Some(_) => bail!("the server does not speak OVSDB"),
        }
    }
}

/// The results of a transaction's operations, or the first error.
pub fn results(reply: Value) -> Result<Vec<Value>> {
    let Value::Array(results) = reply else { bail!("OVSDB answered {reply}") };
    match results.iter().find(|result| !result["error"].is_null()) {
        Some(failed) => bail!("OVSDB refused the change: {} {}", failed["error"], failed["details"]),
        None => Ok(results),
    }
}

/// The pairs of a column of type map.
pub fn pairs(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    map[1].as_array().into_iter().flatten().filter_map(|pair| pair[0].as_str().zip(pair[1].as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_wherever_the_stream_is_cut() {
        let text = r#"{"id":1,"result":["}{\"é"]} {"id":22,"error":null}"#.as_bytes();
        for cut in 0..text.len() {
            let (mut framer, mut ids) = (Framer::default(), Vec::new());
            for part in [&text[..cut], &text[cut..]] {
                framer.bytes.extend(part);
                ids.extend(
                    std::iter::from_fn(|| framer.next().unwrap()).map(|message| message["id"].clone()),
                );
            }
            assert_eq!(ids, [1, 22], "cut at {cut}");
        }
        assert!(Framer { bytes: b"HTTP/1.1 400".to_vec() }.next().is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn echoes_are_answered_and_a_silent_server_is_given_up() {
        let (ours, mut theirs) = tokio::io::duplex(4096);
        theirs.write_all(br#"{"id":"x","method":"echo","params":[7]}"#).await.unwrap();
        let error = converse(ours, json!({}), mpsc::unbounded_channel().1, |_| {}).await.unwrap_err();
        assert_eq!(error.to_string(), "the server does not answer");
        let mut sent = Framer::default();
        theirs.read_to_end(&mut sent.bytes).await.unwrap();
        let sent: Vec<_> = std::iter::from_fn(|| sent.next().unwrap()).collect();
        assert_eq!(sent[1], json!({"id": "x", "result": [7], "error": null}));
        assert_eq!(sent[2]["method"], "echo");
    }
}
