//! Which certificates the HTTPS listener gets, and so which hosts can be served on it. No I/O.

use std::{collections::BTreeSet, fmt};

use kuryr_records::router::Certificate;

use super::pattern::Host;
use crate::index::routing::Object;

/// A Secret, or a Route that holds its own certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    pub namespace: String,
    pub name: String,
    pub inline: bool,
}

impl Origin {
    /// As the record has it.
    fn key(&self) -> String {
        format!("{}/{}/{}", self.namespace, if self.inline { "route" } else { "secret" }, self.name)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {} {}/{}", if self.inline { "Route" } else { "Secret" }, self.namespace, self.name)
    }
}

/// An object's wish for TLS on a host.
#[derive(Debug)]
pub struct Use<'a> {
    pub owner: &'a Object,
    pub host: Host,
    pub origin: Option<Origin>,
}

/// What an origin holds now.
pub enum Offer {
    Sound(Certificate),
    /// The certificate that it had before serves on.
    Faulty(String),
    Absent,
}

#[derive(Debug, Default)]
pub struct Choice<'a> {
    /// Each with its origins. The first is for clients that name no host.
    pub certificates: Vec<Certificate>,
    pub hosts: BTreeSet<Host>,
    pub notes: Vec<(&'a Object, String)>,
}

/// One origin's certificate, and the hosts that count on it.
struct Grant<'a> {
    origin: &'a Origin,
    certificate: Certificate,
    hosts: BTreeSet<&'a Host>,
}

/// How well a certificate fits a host. An amphora shows the best fit, and any of several equal ones.
fn fit(certificate: &Certificate, host: &Host) -> u8 {
    let names = |host: &Host| certificate.names.contains(&host.to_string());
    if names(host) { 2 } else { u8::from(host.wildcard().as_ref().is_some_and(names)) }
}

impl Grant<'_> {
    /// The host of another namespace whose clients could be shown this certificate.
    fn intrusion<'b>(&self, other: &Grant<'b>) -> Option<&'b Host> {
        if self.certificate.id == other.certificate.id || self.origin.namespace == other.origin.namespace {
            return None;
        }
        let names_one_under = |host: &Host| {
            let mut names = self.certificate.names.iter().filter_map(|name| Host::parse(name).ok());
            names.any(|name| name.wildcard().as_ref() == Some(host) && !self.hosts.contains(&name))
        };
        let fits_as_well = |host| fit(&self.certificate, host) >= fit(&other.certificate, host).max(1);
        other.hosts.iter().copied().find(|host| fits_as_well(host) || names_one_under(host))
    }
}

pub struct Chooser<'a> {
    /// For hosts that have no certificate of their own.
    pub default: Option<&'a Origin>,
    pub stored: &'a [Certificate],
    /// New certificates join a running listener singly, so that it is plain which one Octavia fails on.
    pub one_at_a_time: bool,
}

impl Chooser<'_> {
    fn is_proven(&self, certificate: &Certificate) -> bool {
        self.stored.iter().any(|stored| stored.proven && stored.id == certificate.id)
    }

    fn previous(&self, origin: &Origin) -> Option<Certificate> {
        self.stored.iter().rfind(|stored| stored.proven && stored.origins.contains(&origin.key())).cloned()
    }

    pub fn choose<'a>(&self, uses: &[Use<'a>], offer: impl Fn(&Origin) -> Offer) -> Choice<'a> {
        let own = BTreeSet::from_iter(uses.iter().filter(|it| it.origin.is_some()).map(|it| &it.host));
        let mut wishes = Vec::<(&Origin, Vec<&Use<'a>>)>::new();
        for each in uses {
            let default = self.default.filter(|_| !own.contains(&each.host));
            let Some(origin) = each.origin.as_ref().or(default) else { continue };
            match wishes.iter_mut().find(|(known, _)| *known == origin) {
                Some((_, users)) => users.push(each),
                None => wishes.push((origin, vec![each])),
            }
        }
        let mut choice = Choice::default();
        let mut offered = Vec::new();
        for (origin, users) in &wishes {
            let certificate = match offer(origin) {
                Offer::Sound(certificate) => Some(certificate),
                Offer::Faulty(why) => {
                    choice.tell(users, format!("the certificate of {origin} cannot be used: {why}"));
                    self.previous(origin)
                }
                Offer::Absent => {
                    let note = format!("{origin} does not exist, or is not of the type kubernetes.io/tls");
                    choice.tell(users, note);
                    None
                }
            };
            let hosts = users.iter().map(|it| &it.host).collect();
            offered.extend(certificate.map(|certificate| (Grant { origin, certificate, hosts }, users)));
        }

        // One that serves is never put out by another, and a new one may take no host from it.
        let is_settled =
            |grant: &Grant| Some(grant.origin) == self.default || self.is_proven(&grant.certificate);
        offered.sort_by_key(|(grant, _)| !is_settled(grant));
        let (mut granted, mut outdone) = (Vec::<Grant>::new(), Vec::new());
        for (mut grant, users) in offered {
            // A renewal for the same names takes nothing, except from those who share the old certificate.
            let renewed = self.previous(grant.origin).filter(|old| old.names == grant.certificate.names);
            let could_lose =
                |other: &&Grant| renewed.as_ref().is_none_or(|old| old.id == other.certificate.id);
            let intrusion = granted.iter().filter(could_lose).find_map(|other| grant.intrusion(other));
            if let Some(host) = intrusion.filter(|_| !is_settled(&grant)) {
                let origin = grant.origin;
                choice.tell(users, format!("the certificate of {origin} is not used: it also names {host}, which another namespace serves"));
                let Some(previous) = self.previous(origin) else {
                    outdone.extend(grant.hosts);
                    continue;
                };
                grant.certificate = previous;
            }
            granted.push(grant);
        }
        outdone.retain(|host| granted.iter().any(|grant| fit(&grant.certificate, host) > 0));
        choice.hosts =
            granted.iter().flat_map(|grant| &grant.hosts).copied().chain(outdone).cloned().collect();

        for grant in &granted {
            let users =
                wishes.iter().filter(|(origin, _)| *origin == grant.origin).flat_map(|(_, users)| users);
            let shadowed = BTreeSet::from_iter(granted.iter().filter_map(|other| other.intrusion(grant)));
            for Use { owner, host, .. } in users.copied() {
                if shadowed.contains(host) {
                    choice.notes.push((owner, format!("clients of {host} may be shown another namespace's certificate, which names it too")));
                } else if *host != Host::Any && fit(&grant.certificate, host) == 0 {
                    let note = format!("the certificate of {} is not valid for {host}", grant.origin);
                    choice.notes.push((owner, note));
                }
            }
        }
        for Use { owner, host, .. } in uses.iter().filter(|it| !choice.hosts.contains(&it.host)) {
            let note = format!("{host} has no certificate, and is not served in the clear either");
            choice.notes.push((owner, note));
        }
        granted.sort_by_key(|grant| (Some(grant.origin) != self.default, !grant.hosts.contains(&Host::Any)));
        choice.certificates = self.line_up(granted);
        choice
    }

    fn line_up(&self, granted: Vec<Grant>) -> Vec<Certificate> {
        let on_trial =
            granted.iter().find(|it| !self.is_proven(&it.certificate)).map(|it| it.certificate.id.clone());
        let is_due = |it: &Certificate| self.is_proven(it) || on_trial.as_ref() == Some(&it.id);
        let mut line = Vec::<Certificate>::new();
        for Grant { origin, certificate, .. } in granted {
            let waits = self.one_at_a_time && !is_due(&certificate);
            let chosen = if waits { self.previous(origin) } else { Some(certificate) };
            let Some(certificate) = chosen else { continue };
            match line.iter_mut().find(|other| other.id == certificate.id) {
                Some(other) => drop(other.origins.insert(origin.key())),
                None => line.push(Certificate { origins: [origin.key()].into(), ..certificate }),
            }
        }
        line
    }
}

impl<'a> Choice<'a> {
    fn tell(&mut self, users: &[&Use<'a>], note: String) {
        self.notes.extend(users.iter().map(|each| (each.owner, note.clone())));
    }
}
