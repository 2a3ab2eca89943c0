//! Proof that a resource is this cluster's. Every delete takes an [`Owned`], and only this crate can make one.
//!
//! The usual proof is a *mark* in the description, which every version of Neutron and Octavia takes in the create
//! call. A namespaced record is never proof, since a tenant can write it: it only says where to look.
//!
//! ```compile_fail,E0308
//! async fn unproven(neutron: kuryr_cloud::neutron::Neutron, port: kuryr_cloud::neutron::Port) {
//!     neutron.delete(&port).await;
//! }
//! ```
//! ```compile_fail,E0423
//! let forged = kuryr_cloud::Owned(kuryr_cloud::neutron::Port::default());
//! ```

use std::ops::Deref;

use kuryr_config::VifDriver;
use serde::Serialize;

/// A resource that Kuryr may delete.
#[derive(Clone, Debug, PartialEq)]
pub struct Owned<T>(pub(crate) T);

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Owned<T> {
    pub fn into_inner(self) -> T {
        self.0
    }
}

/// A resource with a place for a mark.
pub trait Marked {
    fn id(&self) -> &str;
    fn description(&self) -> &str;
}

/// Whose a resource is, within the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark<'a> {
    Cluster,
    /// A port that hangs on this node's VM.
    Nested(VifDriver, &'a str),
    /// A port that reserves addresses for the port with this ID.
    Forwarding(&'a str),
    /// By the Service's UID: its load balancer, and its floating IP.
    Service(&'a str),
    ServiceIp(&'a str),
    /// The HTTP router with its listeners, its floating IP, and by key a pool, L7 policy or certificate of its own.
    Router,
    RouterIp,
    RouterPart(&'a str),
    /// Made by `kuryr init`. No service takes it for its own.
    Init,
}

/// What every Neutron resource is given when it is made.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Label<'a> {
    pub project_id: &'a str,
    pub name: &'a str,
    pub description: &'a str,
}

/// That of a floating IP for a load balancer begins as the original's did.
const STARTS: [&str; 3] = ["kuryr cluster=", "kuryr_lb cluster=", "kuryr init cluster="];

#[derive(Clone, Debug)]
pub struct Ownership {
    cluster_id: String,
    /// That of [`Mark::Cluster`].
    pub description: String,
    pub tags: Vec<String>,
    /// Whether the cluster has been taken over from the original, which marks nothing.
    pub follows_original: bool,
}

impl Ownership {
    pub fn new(cluster_id: &str, tags: Vec<String>, follows_original: bool) -> Self {
        let description = format!("{}{cluster_id}", STARTS[0]);
        Self { cluster_id: cluster_id.to_owned(), description, tags, follows_original }
    }

    pub fn describe(&self, mark: Mark) -> String {
        let (start, detail) = match mark {
            Mark::Cluster => (0, String::new()),
            Mark::Nested(driver, node) => (0, format!(" {}={node}", driver.name())),
            Mark::Forwarding(port) => (0, format!(" forwarding={port}")),
            Mark::Service(uid) => (0, format!(" service={uid}")),
            Mark::ServiceIp(uid) => (1, format!(" service={uid}")),
            Mark::Router => (0, " router".into()),
            Mark::RouterIp => (1, " router".into()),
            Mark::RouterPart(key) => (0, format!(" router {key}")),
            Mark::Init => (2, String::new()),
        };
        format!("{}{}{detail}", STARTS[start], self.cluster_id)
    }

    pub fn label<'a>(&'a self, project_id: &'a str, name: &'a str) -> Label<'a> {
        Label { project_id, name, description: &self.description }
    }

    /// `None` unless the description is one of this cluster's marks.
    pub fn mark<'a>(&self, description: &'a str) -> Option<Mark<'a>> {
        let (start, rest) =
            (0..).zip(STARTS).find_map(|(at, it)| Some((at, description.strip_prefix(it)?)))?;
        let detail = rest.strip_prefix(&self.cluster_id)?;
        let pair = detail.strip_prefix(' ').and_then(|it| it.split_once('=')).filter(|it| !it.1.is_empty());
        Some(match (start, detail, pair) {
            (0, "", _) => Mark::Cluster,
            (2, "", _) => Mark::Init,
            (0, " router", _) => Mark::Router,
            (1, " router", _) => Mark::RouterIp,
            (0, ..) if detail.starts_with(" router ") => Mark::RouterPart(&detail[" router ".len()..]),
            (0, _, Some(("service", uid))) => Mark::Service(uid),
            (1, _, Some(("service", uid))) => Mark::ServiceIp(uid),
            (0, _, Some(("forwarding", port))) => Mark::Forwarding(port),
            (0, _, Some((driver, node))) => {
                Mark::Nested(VifDriver::parse(driver).ok().filter(|it| it.is_nested())?, node)
            }
            _ => return None,
        })
    }

    /// The key of a pool, L7 policy or certificate of the HTTP router's.
    pub fn router_part<'a>(&self, description: &'a str) -> Option<&'a str> {
        if let Mark::RouterPart(key) = self.mark(description)? { Some(key) } else { None }
    }

    pub fn claim<T: Marked>(&self, found: T, mark: Mark) -> Option<Owned<T>> {
        self.claim_if(found, |own| own == mark)
    }

    pub fn claim_if<T: Marked>(&self, found: T, is_meant: impl FnOnce(Mark) -> bool) -> Option<Owned<T>> {
        self.mark(found.description()).is_some_and(is_meant).then_some(Owned(found))
    }

    /// `None` if the resource has all our tags; else those, and its own.
    pub fn completed_tags(&self, present: &[String]) -> Option<Vec<String>> {
        let lacking: Vec<_> = self.tags.iter().filter(|tag| !present.contains(tag)).cloned().collect();
        (!lacking.is_empty()).then(|| [present, &lacking].concat())
    }

    /// The cluster, this one or another, whose mark a description is.
    pub fn cluster_of(description: &str) -> Option<&str> {
        STARTS.iter().find_map(|start| description.strip_prefix(start))?.split(' ').next()
    }

    pub fn is_marked(description: &str) -> bool {
        Self::cluster_of(description).is_some()
    }

    /// Whether the services of some Kuryr, or the original, made a resource for a purpose of their own.
    pub fn is_managed(description: &str) -> bool {
        [STARTS[0], "kuryr_lb", "Kuryr-Kubernetes "].iter().any(|start| description.starts_with(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_keep_their_stored_form_and_no_cluster_with_a_longer_id_shares_them() {
        let [own, other] = ["a", "ab"].map(|id| Ownership::new(id, Vec::new(), false));
        for (mark, text) in [
            (Mark::Cluster, "kuryr cluster=a"),
            (Mark::Nested(VifDriver::NestedVlan, "n1"), "kuryr cluster=a nested-vlan=n1"),
            (Mark::Forwarding("p"), "kuryr cluster=a forwarding=p"),
            (Mark::Service("u"), "kuryr cluster=a service=u"),
            (Mark::ServiceIp("u"), "kuryr_lb cluster=a service=u"),
            (Mark::Router, "kuryr cluster=a router"),
            (Mark::RouterIp, "kuryr_lb cluster=a router"),
            (Mark::RouterPart("ns/k=v"), "kuryr cluster=a router ns/k=v"),
            (Mark::Init, "kuryr init cluster=a"),
        ] {
            assert_eq!((own.describe(mark).as_str(), own.mark(text)), (text, Some(mark)));
            assert_eq!((other.mark(text), own.mark(&other.describe(mark))), (None, None));
            assert_eq!(Ownership::cluster_of(text), Some("a"));
        }
        for text in
            ["", "kuryr_lb", "kuryr cluster=a service=", "my kuryr cluster=a", "kuryr cluster=a routers"]
        {
            assert_eq!(own.mark(text), None);
        }
    }
}
