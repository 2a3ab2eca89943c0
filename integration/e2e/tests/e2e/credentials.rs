//! Keystone's tokens and the credentials in the Secret change under a running Kuryr.

use kuryr_integration::{
    Json, Lab,
    command::{Cmd, cmd},
    env,
    node::NODE1,
    pool,
    proxy::Faults,
    wait::{check, eventually},
    workload::{self, IPAM_PORT},
};
use serde_json::json;

struct Keystone {
    token: String,
}

impl Keystone {
    fn curl(method: &str, path: &str) -> Cmd {
        let url = format!("http://{}:5000/v3/{path}", env("CONTROL"));
        cmd(&format!("curl -sS --fail-with-body -H Content-Type:application/json -X {method} {url}"))
    }

    fn log_in() -> Self {
        let named = json!({"name": "admin", "domain": {"id": "default"}});
        let user = json!({"name": "admin", "domain": {"id": "default"}, "password": "lab"});
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        let request = json!({"auth": {"identity": identity, "scope": {"project": named}}});
        let login = Self::curl("POST", "auth/tokens").words("-o /dev/null -w %header{x-subject-token} -d");
        Self { token: login.arg(request).run() }
    }

    fn call(&self, method: &str, path: &str) -> Cmd {
        Self::curl(method, path).words(&format!("-H X-Auth-Token:{}", self.token))
    }

    fn about_token(&self, method: &str, token: &str) -> Cmd {
        self.call(method, "auth/tokens?nocatalog").words(&format!("-H X-Subject-Token:{token}"))
    }

    fn owner_of(&self, token: &str) -> String {
        self.about_token("GET", token).json()["token"]["user"]["name"].text().to_owned()
    }

    /// Gives the ID of a new administrator of the cluster's project.
    fn create_user(&self, name: &str, password: &str) -> String {
        let request = json!({"user": {"name": name, "password": password, "domain_id": "default"}});
        let user = self.call("POST", "users").arg("-d").arg(request).json()["user"]["id"].text().to_owned();
        let roles = self.call("GET", "roles?name=admin").json();
        let role = roles["roles"][0]["id"].text();
        self.call("PUT", &format!("projects/{}/users/{user}/roles/{role}", env("LAB_PROJECT"))).run();
        user
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn work_goes_on_when_the_token_is_revoked_and_the_credential_replaced() {
        let lab = Lab::exclusive();
        pool::drain(&lab, &[NODE1]);
        let (keystone, process) = (Keystone::log_in(), IPAM_PORT.containers());
        let user = &lab.namespace;
        let delete_user = keystone.call("DELETE", &format!("users/{}", keystone.create_user(user, "first")));
        let if_still_there = delete_user.clone();
        lab.defer(move || drop(if_still_there.outcome()));
        lab.defer_standard_deployment();

        let calls = lab.neutron().record();
        let last_token = || calls().pop().expect("a call to Neutron").token;
        // Neutron trusts a token for five minutes after it has checked it, so the proxy refuses in its place.
        let refuse_used_tokens = || {
            let expired_tokens = calls().into_iter().map(|call| call.token).collect();
            lab.neutron().inject(Faults { expired_tokens, ..Faults::default() });
        };

        lab.deploy(&[&format!("neutron.username={user}"), "neutron.password=first"]);
        eventually("Kuryr works as the new user", || {
            refuse_used_tokens();
            workload::sweep()?;
            let owner = keystone.owner_of(&last_token());
            check(owner == *user, owner)
        });

        let revoked = last_token();
        keystone.about_token("DELETE", &revoked).run();
        refuse_used_tokens();
        lab.start("after-revocation", NODE1).serves();
        assert!(last_token() != revoked, "the revoked token is still in use");

        let tokens_of_old_user = calls().into_iter().map(|call| call.token).collect();
        lab.deploy(&[]);
        delete_user.run();
        lab.neutron().inject(Faults { expired_tokens: tokens_of_old_user, ..Faults::default() });
        lab.start("after-replacement", NODE1).serves();
        assert_eq!(keystone.owner_of(&last_token()), "kuryr");
        assert_eq!(IPAM_PORT.containers(), process, "ipam-port does not restart");
    }
}
