//! What proves that a load balancer or floating IP belongs to a Service of this cluster.
//! It is in the description, which every version of both APIs takes in the create call.

#[derive(Clone, Debug)]
pub struct Marks {
    cluster: String,
    pub tags: Vec<String>,
}

impl Marks {
    pub fn new(cluster_id: &str, tags: Vec<String>) -> Self {
        Self { cluster: format!("cluster={cluster_id} service="), tags }
    }

    pub fn of_balancer(&self, service_uid: &str) -> String {
        format!("kuryr {}{service_uid}", self.cluster)
    }

    /// It starts with the original's description.
    pub fn of_floating_ip(&self, service_uid: &str) -> String {
        format!("kuryr_lb {}{service_uid}", self.cluster)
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
        assert!(is_marked(&theirs.of_floating_ip("u")) && !is_marked("kuryr_lb"));
    }
}
