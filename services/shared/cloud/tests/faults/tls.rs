use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use rcgen::{CertifiedKey, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use crate::fake::{Client, skip};

fn identity() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap()
}

/// A Keystone that accepts any token from the holder of `client`. Returns its URL.
fn keystone(server: &CertifiedKey<KeyPair>, client: &CertifiedKey<KeyPair>) -> String {
    let mut roots = RootCertStore::empty();
    roots.add(client.cert.der().clone()).unwrap();
    let key = PrivatePkcs8KeyDer::from(server.signing_key.serialize_der());
    #[allow(deprecated, reason = "ring is the provider that the whole workspace uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![server.cert.der().clone()], key.into());
    let config = Arc::new(config.unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let serve = move || -> io::Result<()> {
        let mut stream =
            StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), listener.accept()?.0);
        BufReader::new(&mut stream)
            .lines()
            .find(|line| !line.as_ref().is_ok_and(|line| !line.is_empty()))
            .transpose()?;
        let body = r#"{"token": {"expires_at": "2100-01-01T00:00:00.000000Z"}}"#;
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nX-Subject-Token: t\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        stream.flush()
    };
    // Failed handshakes are what the test is about; the client reports them.
    std::thread::spawn(move || std::iter::repeat_with(serve).for_each(drop));
    url
}

#[tokio::test]
async fn both_ends_are_verified_and_a_replaced_authority_is_picked_up() {
    let (server, own) = (identity(), identity());
    let login = format!("auth_url = {}\ntoken = t\n", keystone(&server, &own));
    let folder = tempfile::tempdir().unwrap();
    let option = |name: &str, pem: String| {
        let path = folder.path().join(name);
        fs::write(&path, pem).unwrap();
        format!("{name} = {}\n", path.display())
    };
    let certificate =
        option("certfile", own.cert.pem()) + &option("keyfile", own.signing_key.serialize_pem());
    let authenticate =
        async |more: &str| Client::new(&format!("{login}{more}")).unwrap().cloud.authenticate().await;

    let error = authenticate(&certificate).await.unwrap_err();
    assert!(error.to_string().contains("invalid peer certificate"), "{error}");
    authenticate("insecure = true").await.unwrap_err();
    authenticate(&format!("{certificate}insecure = true")).await.unwrap();

    let client =
        Client::new(&format!("{login}{certificate}{}", option("cafile", identity().cert.pem()))).unwrap();
    client.cloud.authenticate().await.unwrap_err();
    option("cafile", identity().cert.pem() + &server.cert.pem());
    skip(2).await;
    client.cloud.authenticate().await.unwrap();
}
