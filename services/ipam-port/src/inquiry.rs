//! Gets from Neutron the answers that pods and KuryrNetworks wait for.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures::future::join_all;
use kuryr_cloud::{ErrorKind, Marks, Priority, neutron::QosPolicy};
use kuryr_runtime::controller::queue::Outcome;

use crate::{
    Ipam,
    class::Class,
    facts::{Answer, Bandwidth, Question, Resource},
    sweep::PATIENCE,
    view::{Asker, View},
    wants::Reason,
};

/// While somebody is refused, since its cause may be put right at any time.
const ASK_AGAIN: Duration = Duration::from_secs(5);

pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

fn is_refused(view: &View, asker: &Asker) -> bool {
    match asker {
        Asker::Pod(key) => {
            let wants = view.pod(key).and_then(|pod| view.node(&pod.node).wants_of(pod));
            wants.is_some_and(|wants| wants.notes.iter().any(|(reason, _)| *reason != Reason::Skipped))
        }
        Asker::Network(_) => false,
    }
}

impl Ipam {
    pub(crate) async fn inquire(self: Arc<Self>, question: Question) -> Outcome {
        let for_us = |view: &View| {
            let shard_key = |asker: &Asker| match asker {
                Asker::Pod(key) => view.pod(key).map(|pod| pod.node.clone()),
                Asker::Network(key) => Some(key.namespace.clone()),
            };
            // Every replica needs the pods' classes for the allotment, but only one should write.
            let writes = matches!(question, Question::QosPolicy { .. });
            view.askers(&question)
                .filter_map(shard_key)
                .any(|key| !writes || self.shards.tenure(&key).is_some())
        };
        if !for_us(&self.view.lock()) {
            return Ok(None);
        }
        let answer = self.ask(&question).await;
        let learnt = answer.as_ref().map_or_else(|error| Answer::Failed(format!("{error:#}")), Clone::clone);
        self.change_view(|view, touched| view.learn(&question, learnt, touched));
        let changeable =
            matches!(answer?, Answer::Missing | Answer::Resource(Resource { port: Some(_), .. }));
        let view = self.view.lock();
        Ok((changeable && view.askers(&question).any(|asker| is_refused(&view, asker))).then_some(ASK_AGAIN))
    }

    /// Neutron has refused the class, perhaps because one of its groups or its QoS policy is gone.
    pub(crate) fn ask_again_about(&self, class: &Class) {
        let view = self.view.lock();
        let concerned = view.questions().filter(|question| match view.answer(question) {
            Some(Answer::Resource(Resource { id, .. })) => {
                class.groups.contains(id) || class.qos_policy == *id
            }
            _ => false,
        });
        concerned.for_each(|question| self.questions.push(question.clone()));
    }

    async fn ask(&self, question: &Question) -> Result<Answer> {
        let neutron = self.ports.cloud.neutron(Priority::Urgent);
        let resource = match question {
            // It becomes part of a URL.
            Question::Subnet(id) if !is_uuid(id) => None,
            Question::Subnet(id) => {
                return match self.ports.subnet(id, Priority::Urgent).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(Answer::Missing),
                    subnet => Ok(Answer::Subnet(subnet?)),
                };
            }
            Question::Group { project, name } => {
                let by_id = is_uuid(name);
                let filters = if by_id {
                    vec![("id", &**name)]
                } else {
                    vec![("name", &**name), ("project_id", project)]
                };
                let mut groups = neutron.security_groups(&filters).await?;
                groups.retain(|group| match by_id {
                    true => group.id.eq_ignore_ascii_case(name),
                    false => group.name == *name && group.project_id == *project,
                });
                if groups.len() > 1 {
                    bail!("the project has several of that name; give the ID of one");
                }
                groups.pop().map(|group| Resource {
                    managed: Marks::is_managed(&group.description),
                    id: group.id,
                    project: group.project_id,
                    port: None,
                })
            }
            Question::FloatingIp(address) => self.find_floating_ip(*address).await?.map(|ip| Resource {
                managed: Marks::is_managed(&ip.description),
                id: ip.id,
                project: ip.project_id,
                port: ip.port_id,
            }),
            Question::QosPolicy { project, limits } => {
                let id = self.ensure_qos_policy(project, *limits).await?;
                Some(Resource { id, project: project.clone(), managed: true, port: None })
            }
        };
        Ok(resource.map_or(Answer::Missing, Answer::Resource))
    }

    async fn qos_policies(
        &self,
        filters: &[(&str, &str)],
        priority: Priority,
    ) -> Result<Vec<QosPolicy>, kuryr_cloud::Error> {
        let filters = [filters, &[("description", &self.ports.marks.description)]].concat();
        let mut policies = self.ports.cloud.neutron(priority).qos_policies(&filters).await?;
        policies.retain(|policy| policy.description == self.ports.marks.description);
        Ok(policies)
    }

    async fn ensure_qos_policy(&self, project: &str, limits: Bandwidth) -> Result<String> {
        let neutron = self.ports.cloud.neutron(Priority::Urgent);
        let directions = [("ingress", limits.ingress), ("egress", limits.egress)];
        let directions = directions.into_iter().filter_map(|(direction, kbps)| Some((direction, kbps?)));
        let name =
            directions.clone().fold("kuryr".to_owned(), |name, (way, kbps)| format!("{name}/{way}={kbps}k"));
        let found = self.qos_policies(&[("name", &name), ("project_id", project)], Priority::Urgent).await?;
        let found = found.into_iter().filter(|policy| policy.name == name && policy.project_id == project);
        // Two replicas may each have made one. All then agree on the same, and the other falls out of use.
        let policy = match found.min_by_key(|policy| (policy.created_at.clone(), policy.id.clone())) {
            Some(policy) => policy,
            None => neutron.create_qos_policy(self.ports.marks.label(project, &name)).await?,
        };
        for (direction, kbps) in directions {
            let rule =
                policy.rules.iter().find(|rule| rule.direction == direction && rule.max_kbps.is_some());
            if rule.is_none_or(|rule| rule.max_kbps != Some(kbps)) {
                neutron
                    .limit_bandwidth(&policy.id, rule.map(|rule| rule.id.as_str()), direction, kbps)
                    .await?;
            }
        }
        Ok(policy.id)
    }

    /// Asks everything again, and deletes the QoS policies that nothing uses.
    pub(crate) async fn sweep_answers(&self) -> Result<()> {
        let policies = match self.qos_policies(&[], Priority::Background).await {
            // A cloud without QoS does not know the path, and that fails only the pods that ask for it.
            Err(error) if error.is_unknown_or_forbidden() => Vec::new(),
            policies => policies?,
        };
        let questions: Vec<_> = self.view.lock().questions().cloned().collect();
        let asked = join_all(questions.into_iter().map(|question| self.questions.push_and_wait(question)));
        let _ = tokio::time::timeout(PATIENCE, asked).await;
        for policy in policies.iter().filter(|policy| self.shards.tenure(&policy.id).is_some()) {
            let in_use = {
                let view = self.view.lock();
                let answers = |question| match (question, view.answer(question)) {
                    (_, Some(Answer::Resource(resource))) => resource.id == policy.id,
                    // Another replica may be making it just now.
                    (Question::QosPolicy { project, .. }, _) => *project == policy.project_id,
                    _ => false,
                };
                view.questions().any(answers)
                    || view
                        .nodes()
                        .flat_map(|(_, node)| node.ports())
                        .any(|port| port.qos_policy == policy.id)
            };
            if !in_use {
                match self.ports.cloud.neutron(Priority::Background).delete_qos_policy(&policy.id).await {
                    Ok(()) => tracing::info!("deleted the unused QoS policy {}", policy.id),
                    Err(error) => {
                        tracing::warn!("cannot delete the unused QoS policy {}: {error}", policy.id)
                    }
                }
            }
        }
        Ok(())
    }
}
