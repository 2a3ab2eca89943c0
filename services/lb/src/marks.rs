//! What proves that a load balancer or floating IP belongs to a Service of this cluster, or to its router.
//! It is in the description, which every version of both APIs takes in the create call.

#[derive(Clone, Debug)]
pub struct Marks {
    cluster: String,
    router: String,
    pub tags: Vec<String>,
}

impl Marks {
    pub fn new(cluster_id: &str, tags: Vec<String>) -> Self {
        Self {
            cluster: format!("cluster={cluster_id} service="),
            router: format!("cluster={cluster_id} router"),
            tags,
        }
    }

    pub fn of_balancer(&self, service_uid: &str) -> String {
        format!("kuryr {}{service_uid}", self.cluster)
    }

    /// It starts with the original's description.
    pub fn of_floating_ip(&self, service_uid: &str) -> String {
        format!("kuryr_lb {}{service_uid}", self.cluster)
    }

    /// Also of its listeners.
    pub fn of_router(&self) -> String {
        format!("kuryr {}", self.router)
    }

    pub fn of_router_floating_ip(&self) -> String {
        format!("kuryr_lb {}", self.router)
    }

    /// Of a pool, an L7 policy or a certificate.
    pub fn of_router_part(&self, key: &str) -> String {
        format!("kuryr {} {key}", self.router)
    }

    pub fn router_part<'a>(&self, description: &'a str) -> Option<&'a str> {
        mark(description)?.strip_prefix(&self.router)?.strip_prefix(' ')
    }

    /// The UID of the Service that a description marks as this cluster's.
    pub fn owner<'a>(&self, description: &'a str) -> Option<&'a str> {
        mark(description)?.strip_prefix(&self.cluster).filter(|uid| !uid.is_empty())
    }
}

/// Whether any cluster, this one or another, has marked the resource.
pub fn is_marked(description: &str) -> bool {
    mark(description).is_some_and(|mark| mark.starts_with("cluster="))
}

fn mark(description: &str) -> Option<&str> {
    description.strip_prefix("kuryr ").or_else(|| description.strip_prefix("kuryr_lb "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_owns_only_what_bears_its_whole_id() {
        let (ours, theirs) = (Marks::new("a", vec![]), Marks::new("ab", vec![]));
        assert_eq!(ours.of_balancer("u"), "kuryr cluster=a service=u");
        assert_eq!(ours.owner("kuryr_lb cluster=a service=u"), Some("u"));
        assert_eq!(ours.owner(&theirs.of_balancer("u")), None);
        assert_eq!(ours.router_part("kuryr cluster=a router ns/k"), Some("ns/k"));
        assert_eq!(ours.router_part(&theirs.of_router_part("k")).or(ours.owner(&ours.of_router())), None);
        assert!(is_marked(&theirs.of_floating_ip("u")) && !is_marked("kuryr_lb"));
    }
}
