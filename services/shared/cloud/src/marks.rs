//! What shows that a Neutron resource is this cluster's.

use crate::neutron::Label;

const PREFIX: &str = "kuryr cluster=";

#[derive(Clone, Debug)]
pub struct Marks {
    /// The proof of ownership. Unlike a tag, every Neutron takes it in the create call.
    pub description: String,
    pub tags: Vec<String>,
}

impl Marks {
    pub fn new(cluster_id: &str, tags: Vec<String>) -> Self {
        Self { description: format!("{PREFIX}{cluster_id}"), tags }
    }

    pub fn label<'a>(&'a self, project_id: &'a str, name: &'a str) -> Label<'a> {
        Label { project_id, name, description: &self.description }
    }

    /// `None` if the resource has all our tags; else those, and its own.
    pub fn completed_tags(&self, present: &[String]) -> Option<Vec<String>> {
        let lacking: Vec<_> = self.tags.iter().filter(|tag| !present.contains(tag)).cloned().collect();
        (!lacking.is_empty()).then(|| [present, &lacking].concat())
    }

    /// Whether it is the cluster's description, with or without more.
    pub fn is_ours(&self, description: &str) -> bool {
        description
            .strip_prefix(&self.description)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    }

    pub fn is_another_cluster_s(&self, description: &str) -> bool {
        description.starts_with(PREFIX) && !self.is_ours(description)
    }

    /// A description that also says whose, within the cluster, a resource is.
    pub fn detailed(&self, key: &str, value: &str) -> String {
        format!("{} {key}={value}", self.description)
    }

    /// The key and the value that [`Self::detailed`] was given.
    pub fn detail<'a>(&self, description: &'a str) -> Option<(&'a str, &'a str)> {
        description.strip_prefix(&self.description)?.strip_prefix(' ')?.split_once('=')
    }

    /// Whether some Kuryr, of this cluster or another, or the original, made a resource.
    pub fn is_managed(description: &str) -> bool {
        [PREFIX, "kuryr_lb", "Kuryr-Kubernetes "].iter().any(|start| description.starts_with(start))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_mark_of_the_cluster_is_its_own_and_no_longer_id_is() {
        let marks = super::Marks::new("a", Vec::new());
        for rest in ["", " service=u", " router", " router ns/key"] {
            assert!(marks.is_ours(&format!("kuryr cluster=a{rest}")));
            assert!(marks.is_another_cluster_s(&format!("kuryr cluster=ab{rest}")));
        }
    }
}
