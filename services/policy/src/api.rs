//! The Policy gRPC service.

use std::{collections::BTreeSet, sync::Arc};

use kuryr_cloud::{Error, neutron::Port};
use kuryr_proto::{
    ExplainRequest, ExplainResponse, ObjectName, SweepGroupsRequest, SweepGroupsResponse,
    explain_response::Side, policy_server::PolicyServer,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    controller::sweep::Sweep,
    explain::{Connection, End},
    index::Index,
    model::rule::{Direction, Packet, Remote, Rule},
};

pub fn routes(sweep: Arc<Sweep>) -> Routes {
    Routes::new(PolicyServer::from_arc(sweep))
}

/// The verdict of the policies, and the IDs of the two ports.
fn judge(index: &Index, request: &ExplainRequest) -> Result<(ExplainResponse, [String; 2]), Status> {
    let find = |text: &str| {
        let (namespace, name) = text.split_once('/').unwrap_or(("default", text));
        let pod = index.pod(&ObjectName::new(namespace, name));
        let held = pod.and_then(|pod| Some((pod, index.holding(pod)?)));
        held.ok_or_else(|| Status::not_found(format!("{namespace}/{name} is not a pod that has a port")))
    };
    let ((source, from), (destination, to)) = (find(&request.source)?, find(&request.destination)?);
    let mut pairs = from.addresses.iter().flat_map(|a| to.addresses.iter().map(move |b| (*a, *b)));
    let pair = pairs.find(|(a, b)| a.is_ipv4() == b.is_ipv4());
    let (a, b) = pair.ok_or_else(|| Status::not_found("the pods share no IP family"))?;
    let connection = Connection {
        source: End { address: a, pod: Some(source) },
        destination: End { address: b, pod: Some(destination) },
        protocol: &request.protocol,
        port: request.port,
    };
    let side = |direction| {
        let verdict = connection.judge(index, direction);
        let name = |policy: &kuryr_proto::NetworkPolicy| format!("{}/{}", policy.namespace, policy.name);
        let (policy, policy_rule) =
            verdict.allowed_by.map(|(policy, at)| (name(policy), at as u32 + 1)).unwrap_or_default();
        let isolated_by = verdict.isolated_by.iter().map(|policy| name(policy)).collect();
        Some(Side { allowed: verdict.is_allowed(), isolated_by, policy, policy_rule, ..Side::default() })
    };
    let (egress, ingress) = (side(Direction::Egress), side(Direction::Ingress));
    let (source_address, destination_address) = (a.to_string(), b.to_string());
    let response = ExplainResponse { source_address, destination_address, egress, ingress };
    Ok((response, [from.port_id.clone(), to.port_id.clone()]))
}

impl Sweep {
    /// The IDs of the first group and rule of `own` that let the packet through.
    async fn admitting(
        &self,
        own: &Port,
        other: &Port,
        packet: Packet<'_>,
    ) -> Result<Option<(String, String)>, Error> {
        for id in &own.security_groups {
            for group in self.neutron.security_groups(&[("id", id)]).await?.iter().filter(|it| it.id == *id) {
                let mut holding =
                    BTreeSet::from_iter(other.security_groups.iter().cloned().map(Remote::Group));
                let named = group.rules.iter().filter_map(|rule| rule.remote_address_group_id.as_ref());
                for id in BTreeSet::from_iter(named) {
                    let found = self.neutron.address_groups(&[("id", id)]).await?;
                    let mut addresses = found.iter().filter(|it| it.id == *id).flat_map(|it| &it.addresses);
                    if addresses.any(|it| it.contains(&packet.remote)) {
                        holding.insert(Remote::AddressGroup(id.clone()));
                    }
                }
                let holds = |remote: &Remote| holding.contains(remote);
                if let Some(rule) = group.rules.iter().find(|rule| Rule::from(*rule).admits(packet, holds)) {
                    return Ok(Some((group.id.clone(), rule.id.clone())));
                }
            }
        }
        Ok(None)
    }
}

#[tonic::async_trait]
impl kuryr_proto::policy_server::Policy for Sweep {
    async fn explain(&self, request: Request<ExplainRequest>) -> Result<Response<ExplainResponse>, Status> {
        let request = request.into_inner();
        if !["TCP", "UDP", "SCTP"].contains(&request.protocol.as_str())
            || !(1..=65_535).contains(&request.port)
        {
            return Err(Status::invalid_argument("expected a port from 1 to 65535, and TCP, UDP or SCTP"));
        }
        let (mut response, [from, to]) = judge(&self.index.lock(), &request)?;
        let unavailable = |error: Error| Status::unavailable(error.to_string());
        let (from, to) =
            tokio::try_join!(self.neutron.port(&from), self.neutron.port(&to)).map_err(unavailable)?;
        let (from, to) =
            from.zip(to).ok_or_else(|| Status::not_found("one of the pods' ports is gone from Neutron"))?;
        let sides = [
            (Direction::Egress, &mut response.egress, &from, &to, &response.destination_address),
            (Direction::Ingress, &mut response.ingress, &to, &from, &response.source_address),
        ];
        for (direction, side, own, other, remote) in sides {
            let (Some(side), Ok(remote)) = (side, remote.parse()) else { continue };
            let packet = Packet { direction, remote, protocol: &request.protocol, port: request.port };
            (side.group_id, side.rule_id) =
                self.admitting(own, other, packet).await.map_err(unavailable)?.unwrap_or_default();
        }
        Ok(Response::new(response))
    }

    async fn sweep(
        &self,
        request: Request<SweepGroupsRequest>,
    ) -> Result<Response<SweepGroupsResponse>, Status> {
        let swept = self.run(request.get_ref().max_orphans).await;
        swept.map(Response::new).map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
