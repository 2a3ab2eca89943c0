//! What the Ingresses and Routes mean together: who has each host, and where each of its paths leads. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_proto::routing::{Backend, Rule};

use super::{
    certificates::{Origin, Use},
    pattern::{Host, Path},
    pools::Target,
};
use crate::index::routing::Object;

/// Of one namespace.
const MOST_PATHS: usize = 2000;
/// Of one namespace, and of all. The record lists each host with its namespace, and must fit into etcd.
const MOST_HOST_BYTES: [usize; 2] = [128 << 10, 512 << 10];

pub const INVALID: &str = "KuryrInvalidRule";
pub const UNSUPPORTED: &str = "KuryrUnsupported";
/// OpenShift's own word for it.
pub const CLAIMED: &str = "HostAlreadyClaimed";

/// What becomes of a request that arrives in the clear.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clear {
    /// The object asks for no TLS.
    Plain,
    Allowed,
    Redirected,
    Refused,
}

#[derive(Debug)]
pub struct Entry<'a> {
    pub owner: &'a Object,
    /// `None` leads nowhere.
    pub target: Option<Target>,
    pub clear: Clear,
}

/// What there is to tell the author of one object.
#[derive(Debug, Default)]
pub struct Report {
    /// Those on which something of it is served.
    pub hosts: BTreeSet<Host>,
    /// Event reasons, each with its causes.
    pub notes: BTreeMap<&'static str, BTreeSet<String>>,
}

#[derive(Debug, Default)]
pub struct Hosts<'a> {
    /// Each host has an entry for the root, so that none of its requests passes on to another host's rules.
    pub entries: BTreeMap<Host, BTreeMap<Path, Entry<'a>>>,
    /// The namespace that has each host.
    pub holders: BTreeMap<Host, &'a str>,
    /// Oldest first.
    pub uses: Vec<Use<'a>>,
    /// By UID.
    pub reports: BTreeMap<&'a str, Report>,
}

/// One object's rules, by the hosts that it asks for.
type Claims<'a> = BTreeMap<Host, Vec<&'a Rule>>;

impl<'a> Hosts<'a> {
    /// `objects` are oldest first. A namespace keeps a host that it `held`, for as long as it asks for it, or else
    /// an edit to an old object could take any host.
    pub fn new(objects: &[&'a Object], held: &BTreeMap<String, String>) -> Self {
        let mut hosts = Self::default();
        let (mut claims, mut sizes) = (Vec::new(), BTreeMap::<_, (usize, usize)>::new());
        let mut all_bytes = 0;
        for object in objects {
            let (spec, (size, bytes)) = (&object.spec, sizes.entry(&object.spec.namespace).or_default());
            // A host that only `tls` names repeats the rules that match it.
            let named = BTreeSet::from_iter(spec.rules.iter().map(|rule| &rule.host));
            let more_hosts =
                spec.tls.iter().flat_map(|tls| &tls.hosts).filter(|host| !named.contains(host)).count();
            let own = spec.rules.len().max(1) * (1 + more_hosts);
            let names = &named | &spec.tls.iter().flat_map(|tls| &tls.hosts).collect();
            let own_bytes: usize = names.iter().map(|host| host.len() + spec.namespace.len()).sum();
            if *bytes + own_bytes > MOST_HOST_BYTES[0] || all_bytes + own_bytes > MOST_HOST_BYTES[1] {
                hosts.note(object, UNSUPPORTED, "the router has no room for the names of its hosts".into());
            } else if *size + own > MOST_PATHS {
                hosts.note(
                    object,
                    UNSUPPORTED,
                    format!("with it, its namespace would have over {MOST_PATHS} paths"),
                );
            } else {
                (*size, *bytes, all_bytes) = (*size + own, *bytes + own_bytes, all_bytes + own_bytes);
                claims.push((*object, hosts.claims_of(object)));
            }
        }
        for (object, claims) in &claims {
            let kept =
                claims.keys().filter(|host| held.get(&host.to_string()) == Some(&object.spec.namespace));
            hosts.holders.extend(kept.map(|host| (host.clone(), object.spec.namespace.as_str())));
        }
        let mut tenants = BTreeMap::<_, Vec<_>>::new();
        for (object, claims) in claims {
            let names_hosts = claims.keys().any(|host| *host != Host::Any);
            for (host, rules) in claims {
                if !hosts.grant(&host, &object.spec.namespace) {
                    // Beside hosts of its own, a default backend has its use without this.
                    if !(host == Host::Any && rules.is_empty() && names_hosts) {
                        let cause = format!("another namespace has an older claim to {host}");
                        hosts.note(object, CLAIMED, cause);
                    }
                } else if let Some(clear) = hosts.secure(object, &host) {
                    hosts.add(object, &host, &rules, clear);
                    tenants.entry(host).or_default().push((object, clear));
                }
            }
        }
        hosts.close(objects, &tenants);
        hosts
    }

    pub fn report(&mut self, object: &'a Object) -> &mut Report {
        self.reports.entry(&object.spec.uid).or_default()
    }

    pub fn note(&mut self, object: &'a Object, reason: &'static str, cause: String) {
        self.report(object).notes.entry(reason).or_default().insert(cause);
    }

    fn claims_of(&mut self, object: &'a Object) -> Claims<'a> {
        let (spec, mut claims) = (&object.spec, Claims::new());
        self.report(object);
        if !spec.problem.is_empty() {
            self.note(object, UNSUPPORTED, format!("it leads nowhere, because {}", spec.problem));
        }
        for rule in &spec.rules {
            match host_of(object, rule) {
                Ok(host) => {
                    claims.entry(host).or_default().extend((!rule.backends.is_empty()).then_some(rule))
                }
                Err(why) => self.note(object, INVALID, why),
            }
        }
        if spec.default_backend.is_some() {
            claims.entry(Host::Any).or_default();
        }
        // A host that only `tls` names takes the rules that match it. A wildcard there claims nothing
        // beyond the object's own hosts under it.
        for text in spec.tls.iter().flat_map(|tls| &tls.hosts) {
            match Host::parse(text) {
                Ok(host) if claims.keys().any(|own| host.covers(own)) => {}
                Ok(host) => match host.broader().find_map(|broader| claims.get(&broader).cloned()) {
                    Some(rules) => drop(claims.insert(host, rules)),
                    None => self.note(object, INVALID, format!("no rule serves the host {host} of spec.tls")),
                },
                Err(why) => self.note(object, INVALID, why),
            }
        }
        claims
    }

    /// A wildcard keeps later claims out of its domain, and takes nothing from earlier ones.
    fn grant(&mut self, host: &Host, namespace: &'a str) -> bool {
        let holder = self.holders.get(host).or_else(|| self.holders.get(&host.wildcard()?));
        let granted = holder.is_none_or(|holder| *holder == namespace);
        self.holders.extend(granted.then(|| (host.clone(), namespace)));
        granted
    }

    /// Notes the certificate that the object gives for the host. `None` if its TLS cannot be served.
    fn secure(&mut self, object: &'a Object, host: &Host) -> Option<Clear> {
        let spec = &object.spec;
        let naming = |name: &Host| {
            spec.tls.iter().find(|tls| tls.hosts.iter().any(|text| Host::parse(text).as_ref() == Ok(name)))
        };
        let tls = naming(host).or_else(|| naming(&host.wildcard()?));
        let Some(tls) = tls.or_else(|| spec.tls.iter().find(|tls| tls.hosts.is_empty())) else {
            return Some(Clear::Plain);
        };
        let clear = match (spec.termination.as_str(), spec.insecure.as_str()) {
            _ if !object.is_route => Clear::Redirected,
            ("edge", "Allow") => Clear::Allowed,
            ("edge", "Redirect") => Clear::Redirected,
            ("edge", _) => Clear::Refused,
            (other, _) => {
                self.note(object, UNSUPPORTED, format!("tls.termination is {other:?}; only edge is served"));
                return None;
            }
        };
        let name = if tls.inline { &spec.name } else { &tls.secret };
        let origin = Origin { namespace: spec.namespace.clone(), name: name.clone(), inline: tls.inline };
        let origin = (!name.is_empty()).then_some(origin);
        self.uses.push(Use { owner: object, host: host.clone(), origin });
        Some(clear)
    }

    fn add(&mut self, object: &'a Object, host: &Host, rules: &[&Rule], clear: Clear) {
        for rule in rules {
            let path = match Path::parse(&rule.path, rule.exact) {
                Ok(path) => path,
                Err(why) => {
                    self.note(object, INVALID, why);
                    continue;
                }
            };
            match self.entries.get(host).and_then(|paths| paths.get(&path)).map(|entry| entry.owner) {
                Some(older) => {
                    let (kind, name) = (older.kind(), &older.spec.name);
                    self.note(object, CLAIMED, format!("the {kind} {name} already serves {path} on {host}"));
                }
                None => self.enter(host, path, object, &rule.backends, clear),
            }
        }
    }

    fn enter(&mut self, host: &Host, path: Path, owner: &'a Object, backends: &[Backend], clear: Clear) {
        if backends.iter().any(|backend| backend.service.is_empty()) {
            self.note(owner, UNSUPPORTED, format!("a backend of {path} on {host} is not a Service"));
        }
        // Its paths are still taken, or their requests would fall to a rule that restricts nothing.
        let is_open = owner.spec.problem.is_empty();
        self.report(owner).hosts.extend(is_open.then(|| host.clone()));
        let entry = Entry { owner, target: Target::new(owner, backends).filter(|_| is_open), clear };
        self.entries.entry(host.clone()).or_default().insert(path, entry);
    }

    /// What no path matches goes to the default backend of the oldest object on that host that has one, or else
    /// to that for all hosts, but never to another namespace's.
    fn close(&mut self, objects: &[&'a Object], tenants: &BTreeMap<Host, Vec<(&'a Object, Clear)>>) {
        let on = |host: &Host| tenants.get(host).into_iter().flatten();
        for (host, namespace) in self.holders.clone() {
            if self.entries.get(&host).is_some_and(|paths| paths.contains_key(&Path::ROOT)) {
                continue;
            }
            let has_tls = on(&host).any(|(_, clear)| *clear != Clear::Plain);
            let clear = if has_tls { Clear::Redirected } else { Clear::Plain };
            let tenants = on(&host).chain(on(&Host::Any)).map(|(object, _)| *object);
            let mut tenants = tenants.filter(|it| it.spec.namespace == namespace);
            match tenants.find_map(|object| Some((object, object.spec.default_backend.clone()?))) {
                Some((owner, backend)) => self.enter(&host, Path::ROOT, owner, &[backend], clear),
                None => {
                    let first = on(&host).next().map(|(object, _)| *object);
                    let owner =
                        first.or_else(|| objects.iter().copied().find(|it| it.spec.namespace == namespace));
                    let root = owner.map(|owner| (Path::ROOT, Entry { owner, target: None, clear }));
                    self.entries.entry(host.clone()).or_default().extend(root);
                }
            }
        }
    }
}

fn host_of(object: &Object, rule: &Rule) -> Result<Host, String> {
    let host = Host::parse(&rule.host)?;
    match (host, object.spec.wildcard_policy.as_str()) {
        (host, _) if !object.is_route => Ok(host),
        (host @ Host::Exact(_), "Subdomain") => {
            let wildcard = host.wildcard().ok_or_else(|| format!("the host {host} is in no domain"))?;
            Host::parse(&wildcard.to_string())
        }
        (host @ Host::Exact(_), _) => Ok(host),
        _ => Err(format!("spec.host is {:?}; expected a DNS name", rule.host)),
    }
}
