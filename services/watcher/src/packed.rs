//! An object as the watcher keeps it: encoded, which takes a fifth of the memory.

use kuryr_proto::{Node, Object, Pod, object::Body, pod::Life};
use prost::Message;

/// Maps are encoded in the order of their keys, so equal objects have equal bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    node: Box<str>,
    bytes: Box<[u8]>,
    for_proxy: Share,
    is_vetted: bool,
}

/// What every node's Service proxy gets of an object.
#[derive(Clone, Debug, PartialEq)]
enum Share {
    Nothing,
    All,
    Part(Box<[u8]>),
}

impl Packed {
    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn for_proxy(&self) -> Option<&[u8]> {
        match &self.for_proxy {
            Share::Nothing => None,
            Share::All => Some(&self.bytes),
            Share::Part(bytes) => Some(bytes),
        }
    }

    /// Whether it bears on whose an address is, or is judged by that.
    pub fn is_vetted(&self) -> bool {
        self.is_vetted
    }

    pub fn unpack(&self) -> Object {
        Object::decode(&*self.bytes).expect("this process encoded it")
    }
}

/// As an `Object`.
fn encode(body: &Body) -> Box<[u8]> {
    let mut bytes = Vec::with_capacity(body.encoded_len());
    body.encode(&mut bytes);
    bytes.into()
}

fn share(body: &Body) -> Share {
    match body {
        Body::Service(service) if !service.cluster_ips.is_empty() => Share::All,
        Body::EndpointSlice(slice) if !slice.headless => {
            // The pods' names would be half of all that a proxy gets.
            let mut part = slice.clone();
            part.endpoints.iter_mut().for_each(|endpoint| endpoint.pod.clear());
            Share::Part(encode(&Body::EndpointSlice(part)))
        }
        Body::Node(node) => {
            let Node { name, ready, addresses, zone, .. } = node.clone();
            Share::Part(encode(&Body::Node(Node { name, ready, addresses, zone, ..Node::default() })))
        }
        Body::Pod(pod)
            if !pod.host_ports.is_empty() && !pod.addresses.is_empty() && pod.life() != Life::Finished =>
        {
            let Pod { namespace, name, uid, node, addresses, created, host_ports, .. } = pod.clone();
            let part = Pod { namespace, name, uid, node, addresses, created, host_ports, ..Pod::default() };
            Share::Part(encode(&Body::Pod(part)))
        }
        _ => Share::Nothing,
    }
}

impl From<&Body> for Packed {
    fn from(body: &Body) -> Self {
        let is_vetted = match body {
            Body::Pod(pod) => pod.host_network,
            Body::Node(_) | Body::KuryrNode(_) | Body::Service(_) | Body::EndpointSlice(_) => true,
            _ => false,
        };
        Self { node: body.node().into(), for_proxy: share(body), bytes: encode(body), is_vetted }
    }
}
