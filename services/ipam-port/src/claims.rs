//! A fixed address on a shared subnet stays with the first namespace that names it. A Lease says which, since only
//! the control services can write those. The Namespace owns it, so Kubernetes deletes the two together.

use anyhow::Result;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, ObjectMeta, PostParams},
};
use kuryr_records::ledger::Address;
use kuryr_runtime::k8s::{failed, status};

/// Its value is the namespace's name.
const LABEL: &str = "openstack.org/kuryr-address-of";
const MOST_CLAIMS: usize = 1000;

pub struct AddressClaims {
    leases: Api<Lease>,
    home: String,
}

impl AddressClaims {
    pub fn new(client: Client, lease_namespace: &str) -> Self {
        Self { leases: Api::namespaced(client, lease_namespace), home: lease_namespace.to_owned() }
    }

    /// The inner error says why the namespace may not have it. `is_in_use` by another namespace's pod, it is not claimed.
    pub async fn claim(
        &self,
        address: &Address,
        namespace: &str,
        uid: &str,
        is_in_use: bool,
    ) -> Result<Result<(), String>> {
        let name = format!("address-{}-{}", address.ip, address.subnet).replace(':', "-");
        let lease = match self.leases.get_opt(&name).await.map_err(failed("read a Lease"))? {
            Some(lease) => lease,
            None if is_in_use => return Ok(Err("is taken by another namespace's pod".into())),
            None => {
                let own = self
                    .leases
                    .list_metadata(&ListParams::default().labels(&format!("{LABEL}={namespace}")))
                    .await;
                if own.map_err(failed("list Leases"))?.items.len() >= MOST_CLAIMS {
                    return Ok(Err(format!(
                        "is one more than the {MOST_CLAIMS} fixed addresses that a namespace may have"
                    )));
                }
                let metadata = ObjectMeta {
                    name: Some(name.clone()),
                    labels: Some([(LABEL.to_owned(), namespace.to_owned())].into()),
                    owner_references: Some(vec![kuryr_records::owner("Namespace", namespace, uid)]),
                    ..ObjectMeta::default()
                };
                let spec =
                    Some(LeaseSpec { holder_identity: Some(namespace.to_owned()), ..LeaseSpec::default() });
                match self.leases.create(&PostParams::default(), &Lease { metadata, spec }).await {
                    Err(error) if status(&error) == Some(409) => self.leases.get(&name).await,
                    created => created,
                }
                .map_err(failed("create a Lease"))?
            }
        };
        Ok(match lease.owner_references().iter().any(|owner| owner.uid == uid) {
            true => Ok(()),
            false => Err(format!(
                "belongs to another namespace; the operator can free it with `kubectl delete lease -n {} {name}`",
                self.home
            )),
        })
    }
}
