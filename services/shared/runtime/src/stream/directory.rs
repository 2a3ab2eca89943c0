//! How subscribers find and trust a watcher with no DNS, Service or certificate authority:
//! each watcher publishes its address and its certificate's fingerprint in its own Lease.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, ResourceExt};
use rustls::{
    DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::time::{Instant, sleep};
use tonic::transport::{ClientTlsConfig, Endpoint};

use crate::{
    Service,
    process::health::Probe,
    sharding::lease::{self, Leases, Liveness},
};

const ADDRESS: &str = "kuryr.openstack.org/address";
const FINGERPRINT: &str = "kuryr.openstack.org/fingerprint";

#[derive(Clone)]
pub struct Directory(Leases);

#[derive(Clone, Debug)]
pub struct Listing {
    pub address: SocketAddr,
    pub fingerprint: String,
}

pub fn fingerprint(certificate: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
    digest.as_ref().iter().fold("sha256:".to_owned(), |text, byte| text + &format!("{byte:02x}"))
}

impl Directory {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Leases::new(client, namespace, "watcher"))
    }

    /// Lists this watcher until it stops, and clears away dead ones. `listing` is asked until it answers.
    pub fn publish<F>(self, service: &mut Service, listing: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Listing>> + Send,
    {
        let (condition, stop) = (service.health.condition("lease", Probe::Ready), service.stop.clone());
        let (identity, mut liveness, mut known, mut lease) =
            (self.0.new_identity(), Liveness::default(), None, None);
        service.spawn_draining(async move {
            while !stop.is_cancelled() {
                let round = async {
                    let own = match &known {
                        Some(own) => own,
                        None => known.insert(listing().await?),
                    };
                    self.round(&identity, own, &mut lease, &mut liveness).await
                };
                condition.set(&round.await);
                stop.run_until_cancelled(sleep(lease::RENEWAL)).await;
            }
            self.0.remove(&identity, None).await;
            Ok(())
        });
    }

    async fn round(
        &self,
        identity: &str,
        own: &Listing,
        lease: &mut Option<Lease>,
        liveness: &mut Liveness,
    ) -> Result<()> {
        let annotations = [(ADDRESS, own.address.to_string()), (FINGERPRINT, own.fingerprint.clone())];
        let annotations = BTreeMap::from(annotations.map(|(key, value)| (key.to_owned(), value)));
        self.0.renew(&self.0.draft(identity.to_owned(), annotations), lease).await?;
        let asked = Instant::now();
        // Subscribers need only the renewal.
        let listed = self.0.list().await.inspect_err(|error| tracing::debug!("{error:#}"));
        let Ok(listed) = listed else { return Ok(()) };
        let (_, dead) = liveness.sort(&listed, asked);
        for lease in dead.iter().filter(|lease| lease.name_any() != identity) {
            self.0.remove(&lease.name_any(), lease.resource_version()).await;
        }
        Ok(())
    }

    /// In random order, which spreads the subscribers.
    pub async fn watchers(&self) -> Result<Vec<Listing>> {
        let leases = self.0.list().await?;
        let listings = leases.iter().filter_map(|lease| {
            let annotations = lease.annotations();
            let address = annotations.get(ADDRESS)?.parse().ok()?;
            Some(Listing { address, fingerprint: annotations.get(FINGERPRINT)?.clone() })
        });
        let mut listings: Vec<_> = listings.collect();
        fastrand::shuffle(&mut listings);
        Ok(listings)
    }
}

impl Listing {
    /// An endpoint that accepts this watcher's certificate and no other.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let pin = Arc::new(Pin::new(self.fingerprint.clone()));
        Endpoint::from_shared(format!("https://{}", self.address))?
            .tls_config_with_verifier(ClientTlsConfig::new().domain_name("kuryr-watcher"), pin)
            .context("cannot set up TLS")
    }
}

#[derive(Debug)]
struct Pin {
    fingerprint: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Pin {
    fn new(fingerprint: String) -> Self {
        Self { fingerprint, algorithms: crate::process::tls::provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match fingerprint(certificate) == self.fingerprint {
            true => Ok(ServerCertVerified::assertion()),
            false => {
                Err(rustls::Error::General("the certificate is not the one in the watcher's Lease".into()))
            }
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_certificate_is_accepted() {
        let pin = Pin::new(fingerprint(b"listed"));
        let name = ServerName::try_from("kuryr-watcher").unwrap();
        let accepts =
            |bytes: &[u8]| pin.verify_server_cert(&bytes.into(), &[], &name, &[], UnixTime::now()).is_ok();
        assert!(accepts(b"listed"));
        assert!(!accepts(b"another"));
    }
}
