//! NetworkPolicy on a provider that hides the client. Its listeners admit only what policy has published, and
//! only once they do is the amphora's address published, for the backends to admit.

use kuryr_proto::{KuryrGroupSet, Service};
use kuryr_records::{group_set::Owner, prefixes};

use super::desired::Desired;

/// Returns whether policy limits them.
pub fn limit_sources(desired: &mut Desired, service: &Service, filter: Option<&KuryrGroupSet>) -> bool {
    let name = Owner::Service(service.uid.clone()).to_string();
    let Some(filter) = filter.filter(|filter| filter.name == name) else { return false };
    let vips: Vec<_> = desired.vips().map(|vip| vip.address).collect();
    for listener in &mut desired.listeners {
        // A port that policy has not seen yet admits nobody.
        let sources = filter.sources.get(&format!("{}/{}", listener.protocol, listener.port));
        let sources =
            sources.iter().flat_map(|sources| &sources.prefixes).filter_map(|text| prefixes::parse(text));
        let sources =
            sources.filter(|it| vips.iter().any(|vip| vip.is_ipv4() == it.addr().is_ipv4())).collect();
        listener.allowed = if listener.allowed.is_empty() {
            sources
        } else {
            prefixes::intersect(&listener.allowed, &sources)
        };
        // To Octavia none means everyone, and no client has the VIP.
        if listener.allowed.is_empty() {
            listener.allowed.insert(vips[0].into());
        }
    }
    desired.admitted_pods.clone_from(&filter.addresses);
    true
}
