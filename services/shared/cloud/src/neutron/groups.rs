//! Security groups.

use serde::Deserialize;

use super::{Neutron, Resource};
use crate::Error;
use crate::call::or_empty;

const GROUP: Resource = Resource {
    one: "security_group",
    many: "security-groups",
    tags: "security_group_tags",
    not_found: "SecurityGroupNotFound",
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct SecurityGroup {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
}

impl Neutron {
    pub async fn security_groups(&self, filters: &[(&str, &str)]) -> Result<Vec<SecurityGroup>, Error> {
        self.list(GROUP, filters.to_vec()).await
    }
}
