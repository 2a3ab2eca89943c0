//! One write to Octavia.

use kuryr_cloud::octavia::{Collection, Condition};
use serde_json::Value;

/// `DeleteBalancer` carries the reason for the deletion.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    DeleteBalancer(String),
    FailOver,
    UpdateBalancer(Value),
    Create(Collection, Value),
    Update(Collection, String, Value),
    Delete(Collection, String),
    AddMember { pool: String, member: Value },
    RemoveMember { pool: String, id: String },
    SetMembers { pool: String, members: Vec<Value> },
    AddRule { policy: String, condition: Condition },
}

impl Write {
    /// The pool whose members this changes, if that is all it does.
    pub fn pool(&self) -> Option<&str> {
        match self {
            Self::AddMember { pool, .. }
            | Self::RemoveMember { pool, .. }
            | Self::SetMembers { pool, .. } => Some(pool),
            _ => None,
        }
    }

    /// The pool or listener that this changes. Either may never stand still, so they take turns, and all L7
    /// policies together have one more.
    pub fn taker(&self) -> Option<&str> {
        match self {
            Self::Update(Collection::Listeners, listener, _) => Some(listener),
            Self::AddRule { .. }
            | Self::Create(Collection::L7Policies, _)
            | Self::Update(Collection::L7Policies, ..)
            | Self::Delete(Collection::L7Policies, _) => Some("policies"),
            _ => self.pool(),
        }
    }

    /// Whether a load balancer serves as it should without this.
    pub fn can_wait(&self) -> bool {
        match self {
            Self::Update(_, _, change) => *change == serde_json::json!({"admin_state_up": true}),
            Self::UpdateBalancer(change) => change["admin_state_up"].is_null(),
            _ => false,
        }
    }

    pub fn names_certificate(&self, reference: &str) -> bool {
        let (Self::Create(_, body) | Self::Update(_, _, body)) = self else { return false };
        let others = body["sni_container_refs"].as_array().into_iter().flatten();
        others.chain([&body["default_tls_container_ref"]]).any(|named| named == reference)
    }

    pub fn limits_sources(&self) -> bool {
        matches!(self, Self::Update(Collection::Listeners, _, change) if !change["allowed_cidrs"].is_null())
    }
}
