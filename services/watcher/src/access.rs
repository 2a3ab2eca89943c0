//! Who may subscribe to what. The API server makes every decision.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use kuryr_proto::Kind;
use kuryr_runtime::k8s::describe;
use tonic::{Status, metadata::MetadataMap};

use crate::{hub::Filter, normalize::resource, throttle::Throttle};

/// A token for this audience is of no use at the API server, should a false watcher get hold of it.
const AUDIENCE: &str = "kuryr-watcher";
const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";

#[derive(Clone)]
pub struct Gate {
    pub client: Client,
    pub throttle: Arc<Throttle>,
}

impl Gate {
    pub async fn admit(&self, caller: &MetadataMap, filter: &Filter) -> Result<(), Status> {
        self.authorize(&self.identify(caller).await?, filter).await
    }

    async fn identify(&self, metadata: &MetadataMap) -> Result<UserInfo, Status> {
        let token =
            metadata.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let token = token.filter(|token| !token.is_empty());
        let token = token.ok_or_else(|| Status::unauthenticated("send `authorization: Bearer TOKEN`"))?;
        // No audience means the API server's own, which long-lived tokens have.
        for audiences in [Some(vec![AUDIENCE.to_owned()]), None] {
            let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences };
            let review = TokenReview { spec, ..Default::default() };
            let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
            let status = review.map_err(unavailable)?.status.unwrap_or_default();
            if let Some(user) = status.user.filter(|_| status.authenticated == Some(true)) {
                return Ok(user);
            }
        }
        Err(Status::unauthenticated("the API server does not accept this token"))
    }

    /// A caller gets what it could watch at the API server. An agent, which can watch nothing there,
    /// gets the objects of the node that its token is bound to.
    async fn authorize(&self, user: &UserInfo, filter: &Filter) -> Result<(), Status> {
        let bound_to = user.extra.as_ref().and_then(|extra| extra.get(NODE_CLAIM)?.first());
        if bound_to.is_some_and(|node| !node.is_empty() && *node == filter.node) {
            let stream = ResourceAttributes {
                subresource: Some("stream".into()),
                name: Some(filter.node.clone()),
                ..attributes("get", "openstack.org", "kuryrnodes")
            };
            if self.may(user, stream).await? {
                return Ok(());
            }
        }
        // A proxy learns of pods and nodes only names, addresses and ports, as EndpointSlices show them.
        let needed = |kind| match kind {
            Kind::Pod | Kind::Node if filter.is_for_proxy() => Kind::EndpointSlice,
            kind => kind,
        };
        let resources = BTreeSet::from_iter(filter.kinds.iter().filter_map(|kind| resource(needed(*kind))));
        for (group, plural) in resources {
            if !self.may(user, attributes("watch", group, plural)).await? {
                return Err(Status::permission_denied(format!(
                    "{:?} may not watch {plural}; without that right a caller needs `get` on kuryrnodes/stream, \
                     and must ask for the node that its token is bound to",
                    user.username.as_deref().unwrap_or_default()
                )));
            }
        }
        Ok(())
    }

    async fn may(&self, user: &UserInfo, attributes: ResourceAttributes) -> Result<bool, Status> {
        let UserInfo { extra, groups, uid, username: user } = user.clone();
        let caller = SubjectAccessReviewSpec { user, uid, groups, extra, ..Default::default() };
        let spec = SubjectAccessReviewSpec { resource_attributes: Some(attributes), ..caller };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        Ok(review.map_err(unavailable)?.status.is_some_and(|status| status.allowed))
    }
}

fn attributes(verb: &str, group: &str, plural: &str) -> ResourceAttributes {
    ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(group.into()),
        resource: Some(plural.into()),
        ..Default::default()
    }
}

fn unavailable(error: kube::Error) -> Status {
    Status::unavailable(format!("the watcher cannot check its caller: {}", describe(&error)))
}
