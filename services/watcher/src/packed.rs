//! An object as the watcher keeps it: encoded, which takes a fifth of the memory.

use kuryr_proto::{Object, object::Body};
use prost::Message;

/// The `node` of the Services that have node ports, which every agent may ask for. No real node has this name.
pub const EVERY_NODE: &str = "*";

/// Maps are encoded in the order of their keys, so equal objects have equal bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    node: Box<str>,
    bytes: Box<[u8]>,
}

impl Packed {
    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn unpack(&self) -> Object {
        Object::decode(&*self.bytes).expect("this process encoded it")
    }
}

impl From<Body> for Packed {
    fn from(body: Body) -> Self {
        let node = match &body {
            Body::Service(service) if !service.node_ports.is_empty() => EVERY_NODE,
            _ => body.node(),
        };
        Self { node: node.into(), bytes: Object { body: Some(body) }.encode_to_vec().into() }
    }
}
