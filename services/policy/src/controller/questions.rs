//! Answers a plan's questions from Neutron, which tells nobody of its changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use kuryr_cloud::{
    Mark,
    neutron::{Port, VALUES_PER_FILTER},
};
use tokio::time::Instant;

use super::{GroupController, site};
use crate::desired::{
    Desired,
    questions::{Answer, Answers, Question},
};

/// How long a VM, or an operator's grant, can go unnoticed. Other answers last until the next sweep.
pub const POLL: Duration = Duration::from_secs(15);

#[derive(Default, PartialEq)]
pub struct Knowledge {
    pub answers: Answers,
    asked: BTreeMap<Question, Instant>,
}

fn is_polled(question: &Question, desired: &Desired) -> bool {
    match question {
        Question::Members(_) | Question::Neighbours => true,
        Question::Group { .. } => desired.notes.iter().any(|(reason, _)| *reason == "KuryrNotAllowed"),
        Question::Defaults | Question::Ranges => false,
    }
}

pub fn needs_polling(desired: &Desired) -> bool {
    desired.asked.iter().any(|question| is_polled(question, desired))
}

impl Knowledge {
    pub fn doubt(&mut self) {
        self.asked.clear();
    }

    pub fn open_questions(&self, desired: &Desired, now: Instant) -> Vec<Question> {
        let is_open =
            |it: &&Question| self.asked.get(it).is_none_or(|at| is_polled(it, desired) && *at + POLL <= now);
        desired.asked.iter().filter(is_open).cloned().collect()
    }

    pub fn keep_only(&mut self, questions: &BTreeSet<&Question>) {
        self.answers.retain(|question, _| questions.contains(question));
        self.asked.retain(|question, _| questions.contains(question));
    }
}

impl GroupController {
    /// While Neutron fails, an earlier answer stands, so that rules can still be removed.
    pub(super) async fn answer(&self, questions: Vec<Question>, knowledge: &mut Knowledge) -> Result<()> {
        for question in questions {
            let begun = Instant::now();
            match self.read(&question).await {
                Ok(answer) => drop(knowledge.answers.insert(question.clone(), answer)),
                Err(error) if knowledge.answers.contains_key(&question) => tracing::warn!("{error:#}"),
                Err(error) => return Err(error),
            }
            knowledge.asked.insert(question, begun);
        }
        Ok(())
    }

    async fn read(&self, question: &Question) -> Result<Answer> {
        let read = async {
            anyhow::Ok(match question {
                Question::Defaults => Answer::Rules(
                    site::defaults(&self.neutron, &self.config).await?.into_values().flatten().collect(),
                ),
                Question::Group { project, name } => {
                    Answer::Groups(self.neutron.find_groups(project, name).await?)
                }
                Question::Members(id) => {
                    let is_member = |port: &Port| port.security_groups.contains(id);
                    Answer::Addresses(self.others_addresses(vec![("security_groups", id)], is_member).await?)
                }
                Question::Ranges => self.ranges().await?,
                Question::Neighbours => Answer::Addresses(self.neighbours().await?),
            })
        };
        read.await.with_context(|| match question {
            Question::Defaults => "cannot read [neutron_defaults] pod_security_groups".to_owned(),
            Question::Group { name, .. } | Question::Members(name) => {
                format!("cannot read the security group {name:?}")
            }
            Question::Ranges | Question::Neighbours => "cannot read the pods' networks".to_owned(),
        })
    }

    fn pools(&self) -> impl Iterator<Item = &String> {
        self.config.namespace_subnet.pools.iter().filter(|_| self.config.kubernetes.namespace_subnets)
    }

    async fn ranges(&self) -> Result<Answer> {
        let (settings, mut all) = (&self.config.neutron_defaults, <[Vec<IpNet>; 2]>::default());
        for (ranges, ids) in all.iter_mut().zip([settings.pod_subnets(), settings.service_subnets()]) {
            for id in ids {
                ranges.push(self.neutron.subnet(&id).await?.cidr);
            }
        }
        let [mut pods, services] = all;
        for id in Vec::from_iter(self.pools()) {
            pods.extend(self.neutron.subnet_pool(id).await?.prefixes);
        }
        Ok(Answer::Ranges { pods, services })
    }

    async fn neighbours(&self) -> Result<BTreeSet<IpAddr>> {
        let mut networks = self.index.lock().networks();
        for id in self.config.neutron_defaults.pod_subnets() {
            networks.insert(self.neutron.subnet(&id).await?.network_id);
        }
        for id in Vec::from_iter(self.pools()) {
            networks.extend(
                self.neutron.subnets(&[("subnetpool_id", id)]).await?.into_iter().map(|it| it.network_id),
            );
        }
        let (networks, mut all) = (Vec::from_iter(networks), BTreeSet::new());
        for some in networks.chunks(VALUES_PER_FILTER) {
            let filters = some.iter().map(|id| ("network_id", id.as_str())).collect();
            // Nothing ends at a router, and each namespace's would cost a rule in every other's groups.
            let is_neighbour = |port: &Port| some.contains(&port.network_id) && !port.is_router_interface();
            all.extend(self.others_addresses(filters, is_neighbour).await?);
        }
        Ok(all)
    }

    /// Those of the ports that are not this cluster's.
    async fn others_addresses(
        &self,
        filters: Vec<(&str, &str)>,
        is_meant: impl Fn(&Port) -> bool,
    ) -> Result<BTreeSet<IpAddr>> {
        let tags = self.ownership.completed_tags(&[]).unwrap_or_default().join(",");
        let filters =
            Vec::from_iter(filters.into_iter().chain((!tags.is_empty()).then_some(("not-tags", &*tags))));
        let addresses = |port: Port| {
            let is_ours =
                matches!(self.ownership.mark(&port.description), Some(Mark::Cluster | Mark::Nested(..)));
            (!is_ours && is_meant(&port)).then_some(port.fixed_ips)
        };
        Ok(self
            .neutron
            .sift_ports(&filters, addresses)
            .await?
            .into_iter()
            .flatten()
            .map(|it| it.ip_address)
            .collect())
    }
}
