//! Keystone, Neutron and Octavia.

mod groups;
mod networks;
pub mod neutron;
pub mod octavia;
mod ports;
mod table;

use serde_json::json;

use self::{neutron::Neutron, octavia::Octavia};
use crate::http::{Request, Response};

pub struct Cloud {
    pub neutron: Neutron,
    pub octavia: Octavia,
    /// The only one that is valid. Raising it revokes the last.
    pub token: u32,
}

impl Cloud {
    pub fn new(mut dice: fastrand::Rng) -> Self {
        Self { neutron: Neutron::new(dice.fork()), octavia: Octavia::new(dice), token: 0 }
    }

    /// The version in the path says which service is meant.
    pub fn handle(&mut self, request: &Request) -> Response {
        let entry =
            |kind| json!({"type": kind, "endpoints": [{"interface": "public", "url": "http://cloud.test"}]});
        let answer = match request.segments().first() {
            Some(&"v3") => {
                let catalog = ["network", "load-balancer"].map(entry);
                Ok(Response::new(
                    201,
                    &json!({"token": {"expires_at": "2100-01-01T00:00:00Z", "catalog": catalog}}),
                ))
            }
            Some(&"v2.0") => self.neutron.answer(request),
            _ => self.octavia.answer(request, &mut self.neutron),
        };
        answer.unwrap_or_else(|refusal| refusal)
    }
}
