//! The cryptography of every TLS connection.

use rustls::crypto::{CryptoProvider, ring};

/// rustls offers P-384 first, which costs ten times as much, and thousands of agents come back to one watcher.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but every other client here uses it")]
pub fn provider() -> CryptoProvider {
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..ring::default_provider() }
}

/// Call it before the first connection. Later calls do nothing.
pub fn install() {
    let _ = provider().install_default();
}
