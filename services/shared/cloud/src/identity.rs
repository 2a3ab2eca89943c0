//! Application credentials, which let a cluster do without its operator's password.

use reqwest::Method;

use serde_json::json;

use crate::{
    Account, Marked, Owned, Priority,
    call::{Call, resources},
    client::Client,
    error::Result,
    keystone::KEYSTONE,
    options::Delegation,
};

resources! { pub struct ApplicationCredential {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
    }
}

impl Marked for ApplicationCredential {
    fn id(&self) -> &str {
        &self.id
    }

    fn description(&self) -> &str {
        &self.description
    }
}

pub struct Identity {
    pub(crate) client: Client,
    pub(crate) auth_url: String,
    pub account: Account,
}

impl Identity {
    fn call(&self, method: Method, id: Option<&str>) -> Call {
        let path =
            Vec::from_iter(["users", &self.account.user, "application_credentials"].into_iter().chain(id));
        Call {
            endpoint: Some(self.auth_url.clone()),
            ..Call::new(KEYSTONE, Priority::Urgent, method, "application_credential", &path)
        }
    }

    /// Those of the user who is logged in.
    pub async fn credentials(&self) -> Result<Vec<ApplicationCredential>> {
        self.client.fetch(&self.call(Method::GET, None), "application_credentials").await
    }

    /// For the token's project. It cannot make or delete other credentials.
    pub async fn delegate(&self, name: &str, description: &str, roles: &[&str]) -> Result<Delegation> {
        let roles = Vec::from_iter(roles.iter().map(|name| json!({"name": name})));
        let body =
            json!({"application_credential": {"name": name, "description": description, "roles": roles}});
        self.client
            .fetch(&Call { body: Some(body), ..self.call(Method::POST, None) }, "application_credential")
            .await
    }

    pub async fn revoke(&self, own: &Owned<ApplicationCredential>) -> Result<()> {
        self.client.send(&self.call(Method::DELETE, Some(&own.id))).await.map(drop)
    }
}
