//! A certificate chain with its key: checked, and packed as the PKCS #12 file that Octavia reads.
//!
//! All hosts share one listener, and an amphora that cannot load one certificate takes no change at all. So what
//! OpenSSL is known to refuse is refused here. No error quotes the input.

use ring::{digest, hmac};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::{
    oid_registry as oid,
    prelude::{FromDer, GeneralName, X509Certificate, X509Version},
    public_key::PublicKey,
};
use yasna::{DERWriter, DERWriterSeq, Tag, models::ObjectIdentifier};

const WEAK_SIGNATURES: [oid::Oid; 2] = [oid::OID_PKCS1_MD5WITHRSAENC, oid::OID_PKCS1_SHA1WITHRSA];
const ECDSA_WITH_SHA_1: &str = "1.2.840.10045.4.1";
const DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const KEY_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
const SHA_256: &[u64] = &[2, 16, 840, 1, 101, 3, 4, 2, 1];

/// It has no `Debug`, since it holds the key.
#[derive(PartialEq)]
pub struct KeyPair {
    /// The SHA-256 of the chain.
    pub id: String,
    /// Those by which an amphora picks it: its DNS names and common names, in lower case.
    pub names: Vec<String>,
    pub pkcs12: Vec<u8>,
}

impl KeyPair {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, &'static str> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
        let mut chain = chain.ok().filter(|it| !it.is_empty()).ok_or("the certificate is not in PEM")?;
        chain.dedup();
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key is not in PEM, or is encrypted")?;
        let parsed: Result<Vec<_>, _> =
            chain.iter().map(|der| X509Certificate::from_der(der).map(|it| it.1)).collect();
        let parsed = parsed.map_err(|_| "a certificate of the chain is malformed")?;
        let leaf = Some(&parsed[0])
            .filter(|it| it.version() == X509Version::V3)
            .ok_or("the certificate is not X.509 version 3")?;
        let signer = rustls::crypto::ring::sign::any_supported_type(&key).ok();
        let signer = signer
            .filter(|_| matches!(leaf.public_key().parsed(), Ok(PublicKey::RSA(_) | PublicKey::EC(_))))
            .ok_or("the key is neither RSA of 2048 to 4096 bits, nor ECDSA on P-256 or P-384")?;
        let certified = CertifiedKey::new(chain.clone(), signer);
        certified.keys_match().map_err(|_| "the key is not that of the first certificate")?;
        parsed.iter().try_for_each(check_strength)?;

        // In the wide string types, an ASCII name is the same bytes among zeros.
        let common = leaf.subject().iter_common_name();
        let common = common.map(|it| String::from_utf8_lossy(it.as_slice()).replace('\0', ""));
        let mut names = Vec::from_iter(common.filter(|name| !name.is_empty()));
        let others = leaf.subject_alternative_name().map_err(|_| "the certificate is malformed")?;
        for name in others.iter().flat_map(|it| &it.value.general_names) {
            if let GeneralName::DNSName(name) = name {
                names.push((*name).to_owned());
            }
        }
        names.iter_mut().for_each(|name| name.make_ascii_lowercase());
        names.sort();
        names.dedup();
        if names.is_empty() {
            return Err("the certificate has neither a DNS name nor a common name");
        }
        let bytes = Vec::from_iter(chain.iter().flat_map(|der| der.iter().copied()));
        let hash = digest::digest(&digest::SHA256, &bytes);
        let id = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        // PKCS #8 names the key's algorithm just as the certificate does.
        let fields = yasna::parse_der(leaf.public_key().raw, |input| {
            input.collect_sequence_of(|item| item.read_der())
        });
        let algorithm =
            fields.ok().and_then(|it| it.into_iter().next()).ok_or("the certificate is malformed")?;
        Ok(Self { id, names, pkcs12: pack(&chain, &pkcs8(&key, &algorithm)) })
    }
}

fn check_strength(certificate: &X509Certificate) -> Result<(), &'static str> {
    let signature = &certificate.signature_algorithm.algorithm;
    let is_weak = WEAK_SIGNATURES.contains(signature) || signature.to_id_string() == ECDSA_WITH_SHA_1;
    // A root's own signature counts for nothing.
    if is_weak && certificate.issuer() != certificate.subject() {
        return Err("a certificate of the chain is signed with MD5 or SHA-1");
    }
    match certificate.public_key().parsed() {
        Ok(PublicKey::RSA(key)) if key.key_size() < 2048 => {
            Err("a certificate of the chain has an RSA key of under 2048 bits")
        }
        _ => Ok(()),
    }
}

fn pkcs8(key: &PrivateKeyDer, algorithm: &[u8]) -> Vec<u8> {
    if let PrivateKeyDer::Pkcs8(key) = key {
        return key.secret_pkcs8_der().to_vec();
    }
    sequence(|out| {
        out.next().write_u8(0);
        out.next().write_der(algorithm);
        out.next().write_bytes(key.secret_der());
    })
}

fn sequence(items: impl FnOnce(&mut DERWriterSeq)) -> Vec<u8> {
    yasna::construct_der(|out| out.write_sequence(items))
}

/// The shape of every container in PKCS #12: a type, and a value under the tag 0.
fn typed(out: DERWriter, kind: &[u64], value: impl FnOnce(DERWriter)) {
    out.write_sequence(|out| {
        out.next().write_oid(&ObjectIdentifier::from_slice(kind));
        out.next().write_tagged(Tag::context(0), value);
    })
}

/// RFC 7292, with nothing encrypted: Octavia takes no password, and the crates for this format insist on one.
fn pack(chain: &[CertificateDer], key: &[u8]) -> Vec<u8> {
    let bags = sequence(|out| {
        typed(out.next(), KEY_BAG, |out| out.write_der(key));
        for certificate in chain {
            typed(out.next(), CERTIFICATE_BAG, |out| {
                typed(out, X509_CERTIFICATE, |out| out.write_bytes(certificate))
            });
        }
    });
    let safe = sequence(|out| typed(out.next(), DATA, |out| out.write_bytes(&bags)));
    // OpenSSL before 3.0 wants a MAC all the same. Its key is that of appendix B, for no password and one round.
    let salt = [0; 8];
    let secret = digest::digest(&digest::SHA256, &[vec![3; 64], salt.repeat(8)].concat());
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref()), &safe);
    sequence(|out| {
        out.next().write_u8(3);
        typed(out.next(), DATA, |out| out.write_bytes(&safe));
        out.next().write_sequence(|out| {
            out.next().write_sequence(|out| {
                out.next().write_sequence(|out| {
                    out.next().write_oid(&ObjectIdentifier::from_slice(SHA_256));
                    out.next().write_null();
                });
                out.next().write_bytes(mac.as_ref());
            });
            out.next().write_bytes(&salt);
        });
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
    use rcgen::{CertificateParams, DnType, PKCS_ECDSA_P256_SHA256, PKCS_ED25519, SignatureAlgorithm};

    use super::*;

    fn issue(algorithm: &'static SignatureAlgorithm) -> [String; 2] {
        let key = rcgen::KeyPair::generate_for(algorithm).unwrap();
        let mut params = CertificateParams::new(["*.b.test".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, "A.test");
        [params.self_signed(&key).unwrap().pem(), key.serialize_pem()]
    }

    #[test]
    fn a_pair_gives_its_names_and_a_bad_one_its_fault() {
        let ([chain, key], [_, other]) = (issue(&PKCS_ECDSA_P256_SHA256), issue(&PKCS_ECDSA_P256_SHA256));
        let read =
            |chain: &str, key: &str| KeyPair::from_pem(chain.as_bytes(), key.as_bytes()).map(|it| it.names);
        assert_eq!(read(&chain, &key).unwrap(), ["*.b.test", "a.test"]);
        let [edwards, edwards_key] = issue(&PKCS_ED25519);
        let junk = format!("{chain}-----BEGIN CERTIFICATE-----\nMAA=\n-----END CERTIFICATE-----\n");
        for (chain, key, fault) in [
            (&chain, &other, "not that of the first"),
            (&key, &key, "certificate is not in PEM"),
            (&chain, &chain, "key is not in PEM"),
            (&edwards, &edwards_key, "neither RSA"),
            (&junk, &key, "chain is malformed"),
        ] {
            assert!(read(chain, key).unwrap_err().contains(fault), "{fault}");
        }
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

            #[test]
            fn a_damaged_pair_is_refused_or_packed_as_sound_der(damage in vec((any::<Index>(), b'A'..=b'Z'), 1..4)) {
                let [chain, key] = issue(&PKCS_ECDSA_P256_SHA256);
                let mut text = [chain.as_str(), &chain, &key].concat().into_bytes();
                damage.into_iter().for_each(|(at, letter)| *at.get_mut(&mut text) = letter);
                if let Ok(pair) = KeyPair::from_pem(&text, &text) {
                    let items = yasna::parse_der(&pair.pkcs12, |it| it.collect_sequence_of(|it| it.read_der()));
    prop_assert_eq!(items.unwrap().len(), 3);
                }
            }
        }
}
