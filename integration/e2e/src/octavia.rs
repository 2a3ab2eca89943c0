//! Octavia, as the cluster's account.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::{Cmd, cmd},
    env, parse,
    wait::{Seen, check, eventually, such_that},
};

fn api(method: &str, path: &str) -> Cmd {
    cmd(&format!("/lab/api load-balancer /v2/lbaas/{path} -X {method}"))
}

#[track_caller]
pub fn get(kind: &str, id: &str) -> Value {
    api("GET", &format!("{kind}s/{id}")).json()[kind].take()
}

#[track_caller]
pub fn balancers(query: &str) -> Vec<Value> {
    api("GET", &format!("loadbalancers?{query}")).json()["loadbalancers"].items().to_vec()
}

#[track_caller]
pub fn listeners(balancer: &str) -> Vec<Value> {
    api("GET", &format!("listeners?load_balancer_id={balancer}")).json()["listeners"].items().to_vec()
}

/// With the fields that a pool's status tree leaves out.
#[track_caller]
pub fn members(pool: &str) -> Vec<Value> {
    api("GET", &format!("pools/{pool}/members")).json()["members"].items().to_vec()
}

/// A load balancer's status tree.
#[derive(Debug)]
pub struct Tree(pub Value);

impl Tree {
    /// Succeeds if the load balancer and all its parts are ACTIVE.
    pub fn active(id: &str) -> Seen<Self> {
        let reply = api("GET", &format!("loadbalancers/{id}/status")).attempt()?;
        such_that(Self(parse(&reply)["statuses"]["loadbalancer"].take()), |tree| {
            tree.parts().all(|part| part["provisioning_status"] == "ACTIVE")
        })
    }

    pub fn id(&self) -> &str {
        self.0["id"].text()
    }

    pub fn listeners(&self) -> impl Iterator<Item = &Value> {
        self.0["listeners"].items().iter()
    }

    pub fn pools(&self) -> impl Iterator<Item = &Value> {
        self.listeners().flat_map(|listener| listener["pools"].items())
    }

    pub fn members(&self) -> impl Iterator<Item = &Value> {
        self.pools().flat_map(|pool| pool["members"].items())
    }

    fn parts(&self) -> impl Iterator<Item = &Value> {
        [&self.0].into_iter().chain(self.listeners()).chain(self.pools()).chain(self.members())
    }

    /// Of the load balancer, then its listeners, pools and members.
    pub fn ids(&self) -> Vec<String> {
        self.parts().map(|part| part["id"].text().to_owned()).collect()
    }
}

/// Asks for an OVN load balancer on the service subnet.
pub fn request(mut fields: Value) -> Cmd {
    fields["vip_subnet_id"] = json!(env("LAB_SERVICE_SUBNET"));
    fields["provider"] = json!("ovn");
    api("POST", "loadbalancers").arg("-d").arg(json!({"loadbalancer": fields}))
}

/// Creates a load balancer that lasts at most until the test ends, and gives its ID once it is ACTIVE.
#[track_caller]
pub fn create(lab: &Lab, fields: Value) -> String {
    let id = request(fields).json()["loadbalancer"]["id"].text().to_owned();
    let created = id.clone();
    lab.defer(move || delete_balancer(&created));
    eventually("the test's load balancer is ACTIVE", || Tree::active(&id));
    id
}

/// Succeeds if there is no such load balancer.
pub fn gone(id: &str) -> Seen {
    let found = balancers(&format!("id={id}"));
    check(found.is_empty(), found)
}

/// Outwaits a busy load balancer, but not the deletion. What has gone is no error.
#[track_caller]
pub fn delete(path: &str) {
    eventually(&format!("Octavia agrees to delete {path}"), || {
        such_that(api("DELETE", path).outcome(), |reply| reply.success || reply.stderr.contains("error: 404"))
    });
}

#[track_caller]
pub fn delete_balancer(id: &str) {
    delete(&format!("loadbalancers/{id}?cascade=true"));
    eventually("the load balancer is gone", || gone(id));
}

/// Puts a row of Octavia's database into ERROR, as a provider's failure does.
#[track_caller]
pub fn fail(table: &str, id: &str) {
    set(table, id, "provisioning_status = 'ERROR'");
}

/// As `fail`, for one that serves no more.
#[track_caller]
pub fn ruin(table: &str, id: &str) {
    set(table, id, "provisioning_status = 'ERROR', operating_status = 'OFFLINE'");
}

#[track_caller]
pub fn set(table: &str, id: &str, columns: &str) {
    let update = format!("update {table} set {columns} where id = '{id}'");
    let changed = cmd("mariadb --skip-column-names octavia -e").arg(update + "; select row_count()").run();
    assert_eq!(changed, "1", "rows of {table} with the ID {id}");
}

/// The fields of a load balancer as Kuryr creates it, given a mark in the form `cluster=ID service=UID`.
pub fn marked(name: &str, mark: &str) -> Value {
    let cluster = mark.split(' ').next().unwrap_or_default();
    json!({"name": name, "description": format!("kuryr {mark}"), "tags": [format!("kuryr-{cluster}")]})
}
