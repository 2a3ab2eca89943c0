//! The drivers of a pod's interfaces, and what each cannot give.

use kuryr_config::{GroupsDriver, VifDriver};
use kuryr_records::annotations::{EGRESS_BANDWIDTH, FLOATING_IP, INGRESS_BANDWIDTH, SECURITY_GROUPS};

use super::{Reason, Resolved, Resolver, refuse};
use crate::model::driver;

impl Resolver<'_> {
    /// Until the pod is scheduled, the default stands in.
    pub(super) fn node_driver(&self) -> Resolved<VifDriver> {
        let default = self.tenant.config.kubernetes.pod_vif_driver;
        let driver = self.node.map_or(Ok(default), |node| driver::of_node(node, default));
        driver.or_else(|why| refuse(Reason::Invalid, why))
    }

    /// Refuses what would silently have no effect. An extra virtual function is the operator's to allow, on
    /// a network that policy does not cover.
    pub(super) fn check_driver(&self, driver: VifDriver, main: bool) -> Resolved<()> {
        if driver.is_filtered() || (driver == VifDriver::Sriov && !main) {
            return Ok(());
        }
        let unseen = format!("the pod's own port never sees {driver} traffic");
        let settings = &self.tenant.config.kubernetes;
        if settings.insists_on_groups && settings.groups_driver != GroupsDriver::Default {
            let why = format!("{unseen}, so no policy would hold; use another VIF driver");
            return refuse(Reason::NotAllowed, why);
        }
        let of_the_port = [SECURITY_GROUPS, FLOATING_IP, INGRESS_BANDWIDTH, EGRESS_BANDWIDTH];
        match of_the_port.into_iter().find(|key| main && self.pod.annotations.contains_key(*key)) {
            Some(key) => refuse(Reason::NotAllowed, format!("{unseen}, so {key} would have no effect")),
            None => Ok(()),
        }
    }
}
