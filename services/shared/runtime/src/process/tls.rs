//! The cryptography of every TLS connection.

use std::sync::Arc;

use anyhow::Result;
use rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer},
};

/// rustls offers P-384 first, which costs ten times as much.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but every other client here uses it")]
pub fn provider() -> CryptoProvider {
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..ring::default_provider() }
}

/// Call it before the first connection. Later calls do nothing.
pub fn install() {
    let _ = provider().install_default();
}

/// A server of rustls takes P-384 whenever both sides have it, and thousands of agents come back to one watcher.
pub fn grpc_server(
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
) -> Result<ServerConfig> {
    let mut provider = provider();
    provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    let builder =
        ServerConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(vec![certificate], key)?;
    config.alpn_protocols.push(b"h2".into());
    Ok(config)
}
