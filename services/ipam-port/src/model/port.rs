//! What a call to Neutron says about a port.

use kuryr_cloud::{Error, ErrorKind};
use kuryr_config::VifDriver;
use kuryr_records::{binding::Binding, ledger::Address};

/// A port as Neutron has it.
#[derive(Clone, Debug, PartialEq)]
pub struct ObservedPort {
    pub id: String,
    pub mac: String,
    pub addresses: Vec<Address>,
    pub project: String,
    pub groups: Vec<String>,
    pub qos_policy: String,
    pub name: String,
    pub driver: VifDriver,
    /// Or why it does not reach this node.
    pub binding: Result<Binding, String>,
    /// `None` where that depends on how the node has plugged it.
    pub active: Option<bool>,
    /// Its administrative state is what its driver needs.
    pub enabled: bool,
    /// It was made with a chosen address or MAC, or somebody has added to it. No pool may have it.
    pub bespoke: bool,
    /// It is as the original made it.
    pub unmarked: bool,
    /// It is enabled, and has our marks and any tags that we rely on.
    pub intact: bool,
    /// It has those that are only for people and their tools too.
    pub tagged: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
    pub may_have_applied: bool,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { cause: Cause::Other, message, may_have_applied: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Quota,
    SubnetFull,
    AddressTaken,
    Unbound,
    Other,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::OverQuota => Cause::Quota,
            ErrorKind::NoAddressLeft => Cause::SubnetFull,
            ErrorKind::AddressTaken => Cause::AddressTaken,
            _ => Cause::Other,
        };
        Self { cause, message: error.to_string(), may_have_applied: error.may_have_applied() }
    }
}
