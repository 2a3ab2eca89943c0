//! Certificates on their way from Kubernetes to Barbican, and out of it again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use kuryr_cloud::{Error, ErrorKind, Mark, Ownership};

use kuryr_records::router::Certificate;
use kuryr_runtime::k8s::failed;
use tokio::time::Instant;

use super::{IngressController, status::routes};
use crate::{
    ingress::{
        certificates::{Choice, Chooser, Offer, Origin, Use},
        key_pair::KeyPair,
        layout::Layout,
    },
    model::tree,
};

/// While Barbican is down, changes of members should not wait for it each time.
const PAUSE: Duration = Duration::from_secs(15);
/// Only the right to list every Secret would allow a watch. Each Secret lengthens the period by `POLL_EACH`.
const POLL: Duration = Duration::from_secs(3);
const POLL_EACH: Duration = Duration::from_millis(100);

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
    /// The Secrets that did not exist when they were last read, and when all are read again.
    absent: BTreeSet<Origin>,
    poll_at: Option<Instant>,
}

impl Vault {
    pub fn doubt(&mut self) {
        (self.rejected, self.is_listed, self.outage) = Default::default();
    }

    /// How soon something that failed is due again.
    pub fn retry(&self) -> Option<Duration> {
        let has_failed = self.has_unread || self.outage.as_ref().is_some_and(|(_, until)| until.is_some());
        self.poll_at
            .map(|at| at.saturating_duration_since(Instant::now()))
            .into_iter()
            .chain(has_failed.then_some(PAUSE))
            .min()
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
        stored: &mut Vec<Certificate>,
        one_at_a_time: bool,
        vault: &mut Vault,
    ) -> Choice<'a> {
        let default = self.cloud.config.ingress.default_tls_secret.clone();
        let default = default.map(|(namespace, name)| Origin { namespace, name, inline: false });
        let unread = self.read_pairs(uses, default.as_ref(), vault).await;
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
        vault: &mut Vault,
    ) -> HashMap<Origin, String> {
        let (mut known, mut unread) = (std::mem::take(&mut vault.pairs), HashMap::new());
        let (absent, is_due) =
            (std::mem::take(&mut vault.absent), vault.poll_at.is_none_or(|at| at <= Instant::now()));
        let versions = uses
            .iter()
            .filter_map(|it| Some((it.origin.as_ref().or(default)?, it.owner.spec.resource_version)));
        let versions = BTreeMap::from_iter(versions);
        for (&origin, &version) in &versions {
            let known = known.remove(origin);
            let is_current = match &known {
                Some((read_for, _)) if origin.inline => *read_for == version,
                Some(_) => !is_due,
                None => !is_due && absent.contains(origin),
            };
            let read = if is_current { Ok(None) } else { self.read_pem(origin).await.map(Some) };
            let pair = match (read, known) {
                (Ok(Some(Some((version, _)))), Some(known)) if known.0 == version => Some(known),
                (Ok(Some(pem)), _) => {
                    pem.map(|(version, [chain, key])| (version, KeyPair::from_pem(&chain, &key)))
                }
                (Err(error), None) => {
                    unread.insert(origin.clone(), format!("{error:#}"));
                    continue;
                }
                (Ok(None) | Err(_), known) => known,
            };
            match pair {
                Some(pair) => drop(vault.pairs.insert(origin.clone(), pair)),
                None => drop(vault.absent.insert(origin.clone())),
            }
        }
        let secrets = versions.keys().filter(|it| !it.inline).count() as u32;
        vault.poll_at = vault
            .poll_at
            .filter(|_| !is_due)
            .or((secrets > 0).then(|| Instant::now() + POLL + POLL_EACH * secrets));
        vault.has_unread = !unread.is_empty();
        unread
    }

    /// With its resource version. Keys come straight from the API server, and never through the watcher.
    async fn read_pem(
        &self,
        Origin { namespace, name, inline }: &Origin,
    ) -> Result<Option<(u64, [Vec<u8>; 2])>> {
        let version = |text: Option<String>| text.and_then(|it| it.parse().ok()).unwrap_or_default();
        if *inline {
            let route =
                routes(&self.cloud.kube, Some(namespace)).get(name).await.map_err(failed("read it"))?;
            let field = |name: &str| route.data["spec"]["tls"][name].as_str().unwrap_or_default();
            let chain = format!("{}\n{}", field("certificate"), field("caCertificate"));
            return Ok(Some((version(route.resource_version()), [chain.into(), field("key").into()])));
        }
        let secret = Api::<Secret>::namespaced(self.cloud.kube.clone(), namespace).get_opt(name).await;
        let secret =
            secret.map_err(failed("read it"))?.filter(|it| it.type_.as_deref() == Some("kubernetes.io/tls"));
        Ok(secret.map(|secret| {
            let (version, mut data) = (version(secret.resource_version()), secret.data.unwrap_or_default());
            (version, ["tls.crt", "tls.key"].map(|name| data.remove(name).unwrap_or_default().0))
        }))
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
