//! What a plan needs to know from Neutron. It notes what it has asked, and is made again with the answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_cloud::neutron::SecurityGroup;

use super::Translator;
use crate::model::rule::Rule;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    /// The rules of `pod_security_groups`.
    Defaults,
    /// By ID, or by name in the project.
    Group {
        project: String,
        name: String,
    },
    /// The addresses of a group's ports, but for pods'.
    Members(String),
    Ranges,
    /// The addresses of other ports than pods' on the pods' networks.
    Neighbours,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Rules(BTreeSet<Rule>),
    Groups(Vec<SecurityGroup>),
    Addresses(BTreeSet<IpAddr>),
    Ranges { pods: Vec<IpNet>, services: Vec<IpNet> },
}

pub type Answers = BTreeMap<Question, Answer>;

impl<'a> Translator<'a> {
    pub(super) fn ask(&mut self, question: Question) -> Option<&'a Answer> {
        let answer = self.answers.get(&question);
        self.desired.asked.insert(question);
        answer
    }

    /// Without those that a ledger has taken since.
    pub(super) fn ask_addresses(&mut self, question: Question) -> Vec<IpAddr> {
        let Some(Answer::Addresses(all)) = self.ask(question) else { return Vec::new() };
        all.iter().copied().filter(|address| !self.index.is_in_a_ledger(*address)).collect()
    }
}
