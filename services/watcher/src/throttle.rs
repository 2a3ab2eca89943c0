//! Keeps callers that prove nothing from passing a flood on to the API server.
//!
//! Each address has a budget of connections and of failed checks. *Strangers*, whose addresses are no node's and have
//! never been proven, also share one, so however many they are, they cannot use up an agent's.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Shutdown, SocketAddr},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use kuryr_runtime::{
    locks::Locks,
    process::budget::{Budget, Rate},
};
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{Instant, sleep},
};
use tonic::{Code, Status};

/// For one address, and for all strangers together.
const CONNECTIONS: [Rate; 2] = [
    Rate { burst: 32, spacing: Duration::from_millis(500) },
    Rate { burst: 256, spacing: Duration::from_millis(30) },
];
const FAILURES: [Rate; 2] = [
    Rate { burst: 10, spacing: Duration::from_secs(1) },
    Rate { burst: 50, spacing: Duration::from_millis(200) },
];
const STRANGERS_AT_ONCE: usize = 4;
/// A connection that has proven nothing by then is closed.
const PROBATION: Duration = Duration::from_secs(15);
const NODES_FRESH: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
struct Caller {
    /// Whether its last check passed, if any ever has.
    passed: Option<bool>,
    connections: Budget,
    failures: Budget,
}

#[derive(Default)]
struct Callers {
    all: HashMap<IpAddr, Caller>,
    strangers: Caller,
    nodes: HashSet<IpAddr>,
    nodes_read: Option<Instant>,
    on_probation: HashSet<SocketAddr>,
}

pub struct Throttle {
    callers: Mutex<Callers>,
    nodes: Box<dyn Fn() -> HashSet<IpAddr> + Send + Sync>,
    turns: Locks<IpAddr>,
    strangers: Semaphore,
}

impl Throttle {
    /// `nodes` gives the addresses of the cluster's nodes.
    pub fn new(nodes: impl Fn() -> HashSet<IpAddr> + Send + Sync + 'static) -> Arc<Self> {
        let (callers, turns) = Default::default();
        Arc::new(Self {
            callers,
            nodes: Box::new(nodes),
            turns,
            strangers: Semaphore::new(STRANGERS_AT_ONCE),
        })
    }

    /// `with` gets the address's own account, and then the shared one if it is a stranger's.
    fn account<T>(&self, address: IpAddr, with: impl FnOnce(&mut [&mut Caller], Instant) -> T) -> T {
        let (callers, now) = (&mut *self.callers.lock(), Instant::now());
        if callers.all.len() == callers.all.capacity() {
            callers.all.retain(|_, it| {
                it.passed.is_some() || !it.connections.is_whole(now) || !it.failures.is_whole(now)
            });
        }
        let own = callers.all.entry(address).or_default();
        if own.passed.is_none() && callers.nodes_read.is_none_or(|at| now - at > NODES_FRESH) {
            (callers.nodes, callers.nodes_read) = ((self.nodes)(), Some(now));
        }
        let is_stranger = own.passed.is_none() && !callers.nodes.contains(&address);
        with(&mut [own, &mut callers.strangers][..1 + usize::from(is_stranger)], now)
    }

    fn may_connect(&self, address: IpAddr) -> bool {
        self.account(address, |accounts, now| {
            let is_trusted = accounts[0].passed == Some(true);
            let fits =
                accounts.iter().zip(CONNECTIONS).all(|(it, rate)| it.connections.wait(rate, now).is_zero());
            if fits && !is_trusted {
                accounts.iter_mut().zip(CONNECTIONS).for_each(|(it, rate)| it.connections.spend(rate, now));
            }
            fits || is_trusted
        })
    }

    pub fn accept(self: &Arc<Self>, stream: &TcpStream) -> bool {
        let Some(peer) = stream.peer_addr().ok().filter(|it| self.may_connect(it.ip().to_canonical())) else {
            return false;
        };
        let Ok(socket) = stream.as_fd().try_clone_to_owned() else { return false };
        self.callers.lock().on_probation.insert(peer);
        let throttle = self.clone();
        tokio::spawn(async move {
            sleep(PROBATION).await;
            if throttle.callers.lock().on_probation.remove(&peer) {
                let _ = std::net::TcpStream::from(socket).shutdown(Shutdown::Both);
            }
        });
        true
    }

    /// Runs `check` if the caller's budget allows.
    pub async fn check(
        &self,
        peer: SocketAddr,
        check: impl Future<Output = Result<(), Status>>,
    ) -> Result<(), Status> {
        let address = peer.ip().to_canonical();
        // One at a time, or any number could begin before the first has failed.
        let (is_trusted, is_stranger) =
            self.account(address, |all, _| (all[0].passed == Some(true), all.len() > 1));
        let _turn = if is_trusted { None } else { Some(self.turns.lock(&address).await) };
        let _place = if is_stranger { self.strangers.acquire().await.ok() } else { None };
        let has_budget = |all: &mut [&mut Caller], now| {
            all.iter().zip(FAILURES).all(|(it, rate)| it.failures.wait(rate, now).is_zero())
        };
        if !self.account(address, has_budget) {
            return Err(Status::resource_exhausted(
                "too many calls from this address have been refused; try again later",
            ));
        }
        // Paid in advance, since a caller can hang up before the answer.
        if !is_trusted {
            self.account(address, |all, now| {
                all.iter_mut().zip(FAILURES).for_each(|(it, rate)| it.failures.spend(rate, now))
            });
        }
        let verdict = check.await;
        self.account(address, |all, _| match &verdict {
            Ok(()) => (all[0].passed, all[0].failures) = (Some(true), Budget::default()),
            Err(status) if status.code() == Code::Unavailable => {}
            Err(_) => all[0].passed = all[0].passed.and(Some(false)),
        });
        if verdict.is_ok() {
            self.callers.lock().on_probation.remove(&peer);
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    const NODE: [u8; 4] = [192, 0, 2, 1];

    fn throttle() -> Arc<Throttle> {
        Throttle::new(|| [NODE.into()].into())
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_bad_tokens_costs_few_checks_and_an_agent_still_subscribes() {
        for (addresses, most) in [(1, 10), (250, 50)] {
            let (throttle, checks) = (throttle(), Cell::new(0));
            let refuse = async || {
                checks.set(checks.get() + 1);
                tokio::task::yield_now().await;
                Err(Status::unauthenticated(""))
            };
            let pods = (0..2000).map(|n| SocketAddr::from(([10, 0, 0, (n % addresses) as u8], 1)));
            join_all(pods.clone().map(|pod| throttle.check(pod, refuse()))).await;
            assert_eq!(checks.get(), most);
            assert!(pods.filter(|pod| throttle.may_connect(pod.ip())).count() <= 256);
            assert!(throttle.may_connect(NODE.into()));
            throttle.check((NODE, 1).into(), async { Ok(()) }).await.unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn four_strangers_are_checked_at_once_and_a_node_does_not_wait_for_them() {
        let (throttle, begun) = (throttle(), Cell::new(0));
        let hang = async || {
            begun.set(begun.get() + 1);
            std::future::pending().await
        };
        let strangers = join_all((0..20).map(|n| throttle.check(([10, 0, 0, n], 1).into(), hang())));
        let node = async {
            sleep(PROBATION).await;
            throttle.check((NODE, 1).into(), async { Ok(()) }).await
        };
        tokio::select! {
            _ = strangers => unreachable!(),
            verdict = node => verdict.unwrap(),
        }
        assert_eq!(begun.get(), 4);
    }

    #[tokio::test]
    async fn a_connection_that_proves_nothing_is_closed_and_a_proven_one_stays() {
        let (throttle, listener) = (throttle(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let mut ends = Vec::new();
        for _ in 0..2 {
            let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (server, _) = listener.accept().await.unwrap();
            assert!(throttle.accept(&server));
            ends.push((client, server));
        }
        throttle.check(ends[0].0.local_addr().unwrap(), async { Ok(()) }).await.unwrap();
        tokio::time::pause();
        assert_eq!(ends[1].0.read(&mut [0]).await.unwrap(), 0);
        assert!(tokio::time::timeout(PROBATION, ends[0].0.read(&mut [0])).await.is_err());
    }
}
