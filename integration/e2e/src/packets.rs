//! Which packets get through, by way of `packets.py`.

use crate::{
    client::Client,
    command::{Cmd, Process},
    wait::{Seen, check, eventually, such_that},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Tcp(u16),
    Udp(u16),
    /// An INIT and its answer, over IPv4.
    Sctp(u16),
}

fn target(ip: &str, port: Port) -> String {
    match port {
        Port::Tcp(number) => format!("tcp,{ip},{number}"),
        Port::Udp(number) => format!("udp,{ip},{number}"),
        Port::Sctp(number) => format!("sctp,{ip},{number}"),
    }
}

impl Client {
    fn packets(&self, command: &str) -> Cmd {
        self.cmd("python3 -IS integration/e2e/src/packets.py").arg(command)
    }

    /// Tries all at once, and tells for each whether it answers within half a second. A refusal is an error.
    pub fn probe<'a>(&self, targets: impl IntoIterator<Item = (&'a str, Port)>) -> Seen<Vec<bool>> {
        let line =
            targets.into_iter().fold(self.packets("probe"), |line, (ip, port)| line.arg(target(ip, port)));
        Ok(line.attempt()?.split_whitespace().map(|verdict| verdict == "open").collect())
    }

    /// Succeeds if three connections to the port all go unanswered.
    pub fn is_shut_out(&self, ip: &str, port: u16) -> Seen {
        let answered = self.probe([(ip, Port::Tcp(port)); 3])?;
        check(answered == [false; 3], format_args!("{ip}:{port} answers: {answered:?}"))
    }

    #[track_caller]
    pub fn await_shut_out(&self, ip: &str, port: u16) {
        eventually(&format!("{ip}:{port} is closed to the client"), || self.is_shut_out(ip, port));
    }

    /// Answers UDP on the port, in both families.
    pub fn echo(&self, port: u16) -> Process {
        self.packets("echo").arg(port).spawn()
    }

    /// Answers an SCTP INIT on any port.
    pub fn answer_sctp(&self) -> Process {
        self.packets("sctp").spawn()
    }

    /// Keep both ends on one worker, for the reason given at [`crate::node::Pings`].
    #[track_caller]
    pub fn keep_connecting(&self, ip: &str, port: u16) -> Connections {
        let process = self.packets("stream").arg(target(ip, Port::Tcp(port))).spawn();
        process.await_log("made");
        Connections(process)
    }

    /// Tries a port that is closed to the client, ten times a second.
    #[track_caller]
    pub fn keep_knocking(&self, ip: &str, port: u16) -> Connections {
        let process = self.packets("knock").arg(target(ip, Port::Tcp(port))).spawn();
        process.await_log("lost");
        Connections(process)
    }

    /// Keeps one connection to an echo server in use. If it breaks, [`Connections::lost`] panics.
    #[track_caller]
    pub fn keep_talking(&self, ip: &str, port: u16) -> Connections {
        let process = self.packets("talk").arg(ip).arg(port).spawn();
        process.await_log("made");
        Connections(process)
    }
}

/// About thirty new TCP connections a second, or the exchanges in one.
pub struct Connections(Process);

impl Connections {
    #[track_caller]
    pub fn assert_none_lost(&self, during: &str) {
        let lost = self.lost();
        assert!(
            lost == 0,
            "{lost} of {} connections were lost during {during}",
            self.0.log().lines().count()
        );
    }

    #[track_caller]
    pub fn lost(&self) -> usize {
        self.count("lost")
    }

    /// Where each lost one led and when it began, to compare with the services' logs.
    #[track_caller]
    pub fn losses(&self) -> Vec<String> {
        let so_far = self.lost();
        self.0.log().lines().filter(|line| line.starts_with("lost")).take(so_far).map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn made(&self) -> usize {
        self.count("made")
    }

    #[track_caller]
    fn count(&self, verdict: &str) -> usize {
        let count = || self.0.log().lines().count();
        let so_far = count();
        eventually("connections are still tried", || such_that(count(), |now| *now >= so_far + 3));
        self.0.log().matches(verdict).count()
    }
}

/// While Linux gives a link its first `clsact` qdisc, it drops and counts what is sent there. So an agent's first visit
/// to a link in use can cost these packets, and no others.
pub struct Drops(Vec<(Client, &'static str, [u64; 2])>);

impl Drops {
    pub fn watch<'a>(links: impl IntoIterator<Item = (&'a Client, &'static str)>) -> Self {
        Self(links.into_iter().map(|(place, link)| (place.clone(), link, Self::read(place, link))).collect())
    }

    fn read(place: &Client, link: &str) -> [u64; 2] {
        let sent = &place.cmd("ip -j -s -s link show dev").arg(link).json()[0]["stats64"]["tx"];
        ["dropped", "carrier_changes"].map(|name| sent[name].as_u64().expect("a count"))
    }

    /// Panics unless they explain what was lost. The server's `overflows` explain connections, and no ping.
    #[track_caller]
    pub fn explain(&self, connections: usize, pings: usize, overflows: usize, during: &str) {
        let drops = self.count();
        assert!(
            pings + connections.saturating_sub(overflows) <= drops,
            "lost {connections} connections and {pings} pings, {overflows} by the server and {drops} by links, during {during}"
        );
    }

    #[track_caller]
    fn count(&self) -> usize {
        let since = |(place, link, before): &(Client, &str, [u64; 2])| {
            let [dropped, carrier_changes] = Self::read(place, link);
            // The same counter has what a link drops while it is cut off, which would be our fault.
            assert_eq!(carrier_changes, before[1], "{link} has lost its carrier");
            dropped - before[0]
        };
        self.0.iter().map(since).sum::<u64>() as usize
    }
}
