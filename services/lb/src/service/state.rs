//! What a replica remembers of one Service between reconciles. Any of it can be lost, and read again. No I/O.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use kuryr_cloud::octavia::{LoadBalancer, Managed};
use kuryr_records::load_balancer::FloatingIp;
use tokio::time::Instant;

use super::{desired::Exposure, pace::Pace};
use crate::model::{Notes, pacing::Pacing, tree::Tree};

/// A Service's load balancer, with the proof that it is the Service's.
#[derive(Clone, PartialEq)]
pub struct Found {
    pub balancer: Managed,
    pub tree: Tree,
}

#[derive(Default, PartialEq)]
pub struct State {
    /// That of the Service for which all of this holds.
    pub uid: String,
    pub first_seen: Option<Instant>,
    pub balancer_id: Option<String>,
    /// As read after our last write, with nothing pending.
    pub found: Option<Found>,
    pub pacing: Pacing,
    /// The parts that Octavia has left pending.
    pub stuck: BTreeSet<String>,
    /// The load balancer's time stamp at the last read. It moves while Octavia works through a batch.
    pub stamp: String,
    /// Pools that have failed under OVN, until their members have been sent again. Older providers blame the pool for
    /// a member that they could not make.
    pub mended_pools: BTreeSet<String>,
    pub pace: Pace,
    /// The load balancer's time stamp when its amphorae were last looked up. A failover changes it.
    pub trusted: Option<String>,
    /// Members for which a new look at the cloud has found no subnet.
    pub unplaced: BTreeSet<IpAddr>,
    /// A port that seems left over from a failed create, and since when.
    pub leftover: Option<(String, Instant)>,
    /// The floating IP that answers this exposure, on this VIP port.
    pub floating: Option<(Exposure, String, Option<FloatingIp>)>,
    /// The sweep saw a floating IP of this Service that the record may not have.
    pub has_stray_floating_ip: bool,
    /// The sweep saw a load balancer of this Service, which may have no record.
    pub has_stray_balancer: bool,
    /// The Service has no load balancer, and is to have none.
    pub goes_without: bool,
    /// The notes that have been sent as Events.
    pub noted: Notes,
    pub problem: String,
    /// When the record and the floating IP were last brought up to date.
    pub published: Option<Instant>,
}

/// What a sweep has found.
#[derive(Default)]
pub struct Listing {
    /// Have every load balancer read again.
    pub thorough: bool,
    pub balancers: HashMap<String, LoadBalancer>,
    /// The port of each floating IP.
    pub ports: HashMap<String, Option<String>>,
    /// By the UID in their marks: the IDs of the load balancers, and of the floating IPs.
    pub marked: HashMap<String, [Vec<String>; 2]>,
}

impl State {
    pub fn enter(&mut self, uid: &str) {
        if self.uid != uid {
            *self = Self { uid: uid.to_owned(), ..Self::default() };
        }
    }

    /// Octavia stamps a load balancer whenever one of its parts changes, so one with the same stamp is not read again.
    pub fn compare(&mut self, listing: &Listing) {
        let [balancers, ips] = listing.marked.get(&self.uid).cloned().unwrap_or_default();
        let is_unchanged = |it: &Found| listing.balancers.get(&it.balancer.id) == Some(&it.balancer);
        if listing.thorough || !self.found.as_ref().is_some_and(is_unchanged) || balancers.len() > 1 {
            (self.found, self.balancer_id) = (None, None);
        }
        let attached = self.floating.as_ref().and_then(|(_, port, ip)| Some((&ip.as_ref()?.ip_id, port)));
        self.has_stray_balancer = !balancers.is_empty();
        self.has_stray_floating_ip = ips.iter().any(|ip| attached.is_none_or(|(id, _)| id != ip));
        if self.has_stray_floating_ip
            || attached.is_some_and(|(id, port)| listing.ports.get(id) != Some(&Some(port.clone())))
        {
            self.floating = None;
        }
        (self.pacing.refused, self.pacing.build_in_steps) = Default::default();
    }
}
