//! Certificates on their way from Kubernetes to Barbican, and out of it again.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kuryr_cloud::{Error, ErrorKind, Mark, Ownership};
use kuryr_proto::ObjectName;
use kuryr_records::router::Certificate;
use kuryr_runtime::k8s::failed;
use tokio::time::Instant;

use super::{IngressController, status::routes};
use crate::{
    index::routing::Objects,
    ingress::{
        certificates::{Choice, Chooser, Offer, Origin, Use},
        key_pair::KeyPair,
        layout::Layout,
    },
    model::tree,
};

/// While Barbican is down, changes of members should not wait for it each time.
const PAUSE: Duration = Duration::from_secs(15);

#[derive(Default, PartialEq)]
pub struct Vault {
    /// With the resource version that each was read for.
    pairs: HashMap<Origin, (u64, Result<KeyPair, &'static str>)>,
    /// Why Octavia or Barbican will not have a certificate, by its ID. They are asked again at the next sweep.
    rejected: HashMap<String, String>,
    /// Whether the record is known to list just what Barbican has.
    is_listed: bool,
    /// Why Barbican cannot be used, and when it is tried again, if before the next sweep.
    outage: Option<(String, Option<Instant>)>,
    has_unread: bool,
}

impl Vault {
    pub fn doubt(&mut self) {
        (self.rejected, self.is_listed, self.outage) = Default::default();
    }

    /// How soon something that failed is due again.
    pub fn retry(&self) -> Option<Duration> {
        (self.has_unread || self.outage.as_ref().is_some_and(|(_, until)| until.is_some())).then_some(PAUSE)
    }

    /// Learns from what became of the listener. `refusal` gives Octavia's answer to a call that named a URL.
    pub fn judge(
        &mut self,
        stored: &mut [Certificate],
        layout: &Layout,
        refusal: impl Fn(&str) -> Option<String>,
    ) {
        for certificate in stored.iter_mut().filter(|certificate| !certificate.proven) {
            let why = match layout.holder_of(&certificate.reference) {
                Some(listener) if tree::failed(&listener.provisioning_status) => {
                    Some("the router's listener went to ERROR with it".to_owned())
                }
                Some(_) => {
                    certificate.proven = true;
                    None
                }
                None => refusal(&certificate.reference),
            };
            self.rejected.extend(why.map(|why| (certificate.id.clone(), why)));
        }
    }

    fn fail(&mut self, error: &Error) {
        self.is_listed = false;
        self.outage = Some(match error.kind() {
            ErrorKind::Config => (format!("TLS needs Barbican: {error}"), None),
            _ => (format!("Barbican failed: {error}"), Some(Instant::now() + PAUSE)),
        });
    }
}

impl IngressController {
    /// Chooses the certificates, and has them in Barbican and in `stored`. A failure stays with its certificate.
    pub(super) async fn certify<'a>(
        &self,
        uses: &[Use<'a>],
        objects: &Objects,
        stored: &mut Vec<Certificate>,
        one_at_a_time: bool,
        vault: &mut Vault,
    ) -> Choice<'a> {
        let default = self.cloud.config.ingress.default_tls_secret.clone();
        let default = default.map(|(namespace, name)| Origin { namespace, name, inline: false });
        let unread = self.read_pairs(uses, default.as_ref(), objects, vault).await;
        vault.outage.take_if(|(_, until)| until.is_some_and(|until| until <= Instant::now()));
        if !vault.is_listed && vault.outage.is_none() {
            match self.list_certificates(stored).await {
                Ok(()) => vault.is_listed = true,
                Err(error) => vault.fail(&error),
            }
        }
        loop {
            let offer = |origin: &Origin| match (unread.get(origin), vault.pairs.get(origin)) {
                (Some(why), _) => Offer::Faulty(why.clone()),
                (_, None) => Offer::Absent,
                (_, Some((_, Err(why)))) => Offer::Faulty((*why).to_owned()),
                (_, Some((_, Ok(KeyPair { id, names, .. })))) => {
                    let outage = vault.outage.as_ref().filter(|_| stored.iter().all(|it| it.id != *id));
                    let sound = Certificate { id: id.clone(), names: names.clone(), ..Default::default() };
                    let why = vault.rejected.get(id).or(outage.map(|(why, _)| why));
                    why.cloned().map_or(Offer::Sound(sound), Offer::Faulty)
                }
            };
            let mut choice = Chooser { default: default.as_ref(), stored, one_at_a_time }.choose(uses, offer);
            let is_new = |id: &String| {
                choice.certificates.iter().any(|it| it.id == *id) && stored.iter().all(|it| it.id != *id)
            };
            let mut pairs = vault.pairs.values().filter_map(|(_, pair)| pair.as_ref().ok());
            let Some(new) = pairs.find(|pair| is_new(&pair.id)) else {
                record_origins(&mut choice.certificates, stored);
                return choice;
            };
            let (id, name) = (new.id.clone(), self.cloud.ownership.describe(Mark::RouterPart(&new.id)));
            match self.barbican.store(&name, &new.pkcs12).await {
                Ok(secret) => stored.push(untried(id, secret.reference)),
                Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::OverQuota) => {
                    vault.rejected.insert(id, error.to_string());
                }
                Err(error) => vault.fail(&error),
            }
        }
    }

    /// Returns those that could not be read, and why.
    async fn read_pairs(
        &self,
        uses: &[Use<'_>],
        default: Option<&Origin>,
        objects: &Objects,
        vault: &mut Vault,
    ) -> HashMap<Origin, String> {
        let (mut known, mut unread) = (std::mem::take(&mut vault.pairs), HashMap::new());
        for each in uses {
            let Some(origin) = each.origin.as_ref().or(default) else { continue };
            let secret = || objects.secrets.get(&ObjectName::new(&origin.namespace, &origin.name)).copied();
            let version = origin.inline.then_some(each.owner.spec.resource_version).or_else(secret);
            let is_new = !vault.pairs.contains_key(origin) && !unread.contains_key(origin);
            let Some(version) = version.filter(|_| is_new) else { continue };
            let pair = match known.remove(origin).filter(|(read_for, _)| *read_for == version) {
                Some((_, pair)) => Ok(pair),
                None => self.read_pem(origin).await.map(|[chain, key]| KeyPair::from_pem(&chain, &key)),
            };
            match pair {
                Ok(pair) => drop(vault.pairs.insert(origin.clone(), (version, pair))),
                Err(error) => drop(unread.insert(origin.clone(), format!("{error:#}"))),
            }
        }
        vault.has_unread = !unread.is_empty();
        unread
    }

    /// Keys come straight from the API server, and never through the watcher.
    async fn read_pem(&self, Origin { namespace, name, inline }: &Origin) -> Result<[Vec<u8>; 2]> {
        if *inline {
            let route =
                routes(&self.cloud.kube, Some(namespace)).get(name).await.map_err(failed("read it"))?;
            let field = |name: &str| route.data["spec"]["tls"][name].as_str().unwrap_or_default();
            let chain = format!("{}\n{}", field("certificate"), field("caCertificate"));
            return Ok([chain.into(), field("key").into()]);
        }
        let secret = Api::<Secret>::namespaced(self.cloud.kube.clone(), namespace).get(name).await;
        let mut data = secret.map_err(failed("read it"))?.data.unwrap_or_default();
        Ok(["tls.crt", "tls.key"].map(|name| data.remove(name).unwrap_or_default().0))
    }

    /// Takes in what a crash or a lost reply has left, and disowns what somebody has deleted.
    async fn list_certificates(&self, stored: &mut Vec<Certificate>) -> Result<(), Error> {
        let prefix = self.cloud.ownership.describe(Mark::RouterPart(""));
        let secrets = self.barbican.secrets(&prefix).await?;
        for lost in stored.iter_mut().filter(|it| secrets.iter().all(|own| own.reference != it.reference)) {
            // Its URL is still ours to take off the listener.
            *lost = untried(String::new(), lost.reference.clone());
        }
        for secret in secrets {
            if stored.iter().all(|it| it.reference != secret.reference) {
                stored.push(untried(secret.name[prefix.len()..].to_owned(), secret.reference));
            }
        }
        Ok(())
    }

    /// Deletes those that are not chosen, on no listener, and not needed to fall back on.
    pub(super) async fn retire_certificates(
        &self,
        chosen: &[Certificate],
        layout: &Layout,
        stored: &mut Vec<Certificate>,
        vault: &mut Vault,
    ) -> Result<()> {
        let on_trial = BTreeSet::from_iter(chosen.iter().filter(|it| !it.proven).flat_map(|it| &it.origins));
        let is_needed = |it: &Certificate| {
            chosen.iter().any(|chosen| chosen.reference == it.reference)
                || layout.holder_of(&it.reference).is_some()
                || (it.proven && it.origins.iter().any(|origin| on_trial.contains(origin)))
        };
        while let Some(at) = stored.iter().position(|it| !is_needed(it)).filter(|_| vault.outage.is_none()) {
            let deleted = self.barbican.delete(&Ownership::recorded_certificate(&stored[at])).await;
            deleted.inspect_err(|error| vault.fail(error)).context("cannot delete an old certificate")?;
            stored.remove(at);
        }
        Ok(())
    }
}

fn untried(id: String, reference: String) -> Certificate {
    Certificate { id, reference, ..Certificate::default() }
}

/// Fills in the chosen from the record, and the other way round. An origin leaves its old certificate only
/// once its new one serves.
fn record_origins(chosen: &mut [Certificate], stored: &mut [Certificate]) {
    for certificate in chosen {
        // Of twins, the one that serves.
        let twins = (0..stored.len()).filter(|at| stored[*at].id == certificate.id);
        let Some(at) = twins.min_by_key(|at| !stored[*at].proven) else { continue };
        if stored[at].proven {
            stored.iter_mut().for_each(|it| it.origins = &it.origins - &certificate.origins);
        }
        let own = &mut stored[at];
        own.origins.extend(certificate.origins.iter().cloned());
        own.names.clone_from(&certificate.names);
        (certificate.reference, certificate.proven) = (own.reference.clone(), own.proven);
    }
}
