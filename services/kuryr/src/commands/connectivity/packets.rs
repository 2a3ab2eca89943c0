//! The server and the client that run in the test's pods. The image has no other program.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kuryr_runtime::{process::service::listen, stop_on_signal};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket, lookup_host},
    time::timeout,
};

use crate::cli::CallKind;

pub const PORT: u16 = 8080;
/// The error of a call whose packets vanish.
pub const SILENCE: &str = "no answer";
const GREETING: &[u8; 6] = b"kuryr\n";
const DEADLINE: Duration = Duration::from_secs(2);

pub async fn echo() -> Result<()> {
    let (tcp, stop) = (listen(PORT).await?, stop_on_signal()?);
    let udp = UdpSocket::bind(SocketAddr::new(tcp.local_addr()?.ip(), PORT)).await?;
    let mut datagram = vec![0; u16::MAX.into()];
    loop {
        // A caller's failure is for the caller to report.
        tokio::select! {
            Ok((mut stream, _)) = tcp.accept() => drop(stream.write_all(GREETING).await),
            Ok((size, from)) = udp.recv_from(&mut datagram) => drop(udp.send_to(&datagram[..size], from).await),
            () = stop.cancelled() => return Ok(()),
        }
    }
}

pub async fn call(kind: CallKind, target: &str) -> Result<()> {
    match kind {
        CallKind::Tcp => greeting(target.parse()?).await,
        CallKind::FullSize => full_size(target.parse()?).await,
        CallKind::Dns => resolve(target).await,
    }
}

pub async fn greeting(at: SocketAddr) -> Result<()> {
    let mut answer = [0; GREETING.len()];
    timeout(DEADLINE, async { TcpStream::connect(at).await?.read_exact(&mut answer).await })
        .await
        .map_err(|_| anyhow!(SILENCE))??;
    ensure!(answer == *GREETING, "something else answers");
    Ok(())
}

async fn full_size(at: SocketAddr) -> Result<()> {
    let mtu: usize = fs::read_to_string("/sys/class/net/eth0/mtu")?.trim().parse()?;
    let (any, headers) =
        if at.is_ipv4() { (Ipv4Addr::UNSPECIFIED.into(), 28) } else { (Ipv6Addr::UNSPECIFIED.into(), 48) };
    let (socket, mut datagram) = (UdpSocket::bind(SocketAddr::new(any, 0)).await?, vec![0; mtu - headers]);
    socket.connect(at).await?;
    socket.send(&datagram).await?;
    let size = timeout(DEADLINE, socket.recv(&mut datagram))
        .await
        .map_err(|_| anyhow!("{SILENCE} to {mtu} bytes"))??;
    ensure!(size == datagram.len(), "only {size} bytes came back");
    Ok(())
}

/// The error ends in the server's address.
async fn resolve(name: &str) -> Result<()> {
    let settings = fs::read_to_string("/etc/resolv.conf")?;
    let server = settings
        .lines()
        .find_map(|line| line.strip_prefix("nameserver"))
        .context("the pod has no nameserver")?;
    let found = timeout(DEADLINE, lookup_host((name, 0))).await;
    ensure!(
        found.is_ok_and(|found| found.is_ok()),
        "no address for the Service's name from {}",
        server.trim()
    );
    Ok(())
}
