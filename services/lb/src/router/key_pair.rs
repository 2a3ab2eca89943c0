//! A certificate chain with its key: checked, and packed as the PKCS #12 file that Octavia reads.
//!
//! All hosts share one listener, and an amphora that cannot load one certificate takes no change at all. So what
//! OpenSSL is known to refuse is refused here. No error quotes the input.

use ring::{digest, hmac};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use webpki::EndEntityCert;
use yasna::{ASN1Result, DERWriter, Tag, models::ObjectIdentifier};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const RSA: &[u64] = &[1, 2, 840, 113549, 1, 1, 1];
const ELLIPTIC_CURVE: &[u64] = &[1, 2, 840, 10045, 2, 1];
/// RSA with MD5 and with SHA-1, and ECDSA with SHA-1.
const WEAK_SIGNATURES: [&[u64]; 3] =
    [&[1, 2, 840, 113549, 1, 1, 4], &[1, 2, 840, 113549, 1, 1, 5], &[1, 2, 840, 10045, 4, 1]];
const VERSION_TAG: u8 = 0xa0;
/// The bytes of a 2048-bit public key, with its framing.
const SHORTEST_RSA_KEY: usize = 292;
const DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const KEY_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
const SHA_256: &[u64] = &[2, 16, 840, 1, 101, 3, 4, 2, 1];

/// It has no `Debug`, since it holds the key.
pub struct KeyPair {
    /// The SHA-256 of the chain.
    pub id: String,
    /// Those by which an amphora picks it: its DNS names and common names, in lower case.
    pub names: Vec<String>,
    pub pkcs12: Vec<u8>,
}

impl KeyPair {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, &'static str> {
        let mut chain = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|chain| !chain.is_empty())
            .ok_or("the certificate is not in PEM")?;
        chain.dedup();
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key is not in PEM, or is encrypted")?;
        let leaf =
            EndEntityCert::try_from(&chain[0]).map_err(|_| "the certificate is not X.509 version 3")?;
        let malformed = |_| "the certificate is malformed";
        let algorithm =
            items(&leaf.subject_public_key_info()).map_err(malformed)?.into_iter().next().unwrap_or_default();
        let kind = identifier(&algorithm).map_err(malformed)?;
        let signer = rustls::crypto::ring::sign::any_supported_type(&key).ok();
        let signer = signer
            .filter(|_| [RSA, ELLIPTIC_CURVE].contains(&kind.components().as_slice()))
            .ok_or("the key is neither RSA of 2048 to 4096 bits, nor ECDSA on P-256 or P-384")?;
        CertifiedKey::new(chain.clone(), signer)
            .keys_match()
            .map_err(|_| "the key is not that of the first certificate")?;
        chain.iter().try_for_each(check_strength)?;

        let mut names = common_names(leaf.subject()).map_err(malformed)?;
        names.extend(leaf.valid_dns_names().map(str::to_owned));
        names.iter_mut().for_each(|name| name.make_ascii_lowercase());
        names.sort();
        names.dedup();
        if names.is_empty() {
            return Err("the certificate has neither a DNS name nor a common name");
        }
        let hash = digest::digest(
            &digest::SHA256,
            &Vec::from_iter(chain.iter().flat_map(|der| der.iter().copied())),
        );
        let id = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { id, names, pkcs12: pack(&chain, &pkcs8(&key, &algorithm)) })
    }
}

fn check_strength(certificate: &CertificateDer) -> Result<(), &'static str> {
    let malformed = "a certificate of the chain is malformed";
    webpki::anchor_from_trusted_cert(certificate).map_err(|_| malformed)?;
    let fields = items(certificate).ok().and_then(|parts| items(parts.first()?).ok()).ok_or(malformed)?;
    // Version 1 does not name its version.
    let fields = &fields[usize::from(fields.first().is_some_and(|field| field[0] == VERSION_TAG))..];
    let [_, signature, issuer, _, subject, key, ..] = fields else { return Err(malformed) };
    let kind = items(key).ok().and_then(|parts| identifier(parts.first()?).ok()).ok_or(malformed)?;
    let signature = identifier(signature).map_err(|_| malformed)?;
    // A root's own signature counts for nothing.
    if WEAK_SIGNATURES.contains(&signature.components().as_slice()) && issuer != subject {
        return Err("a certificate of the chain is signed with MD5 or SHA-1");
    }
    if kind.components() == RSA && key.len() < SHORTEST_RSA_KEY {
        return Err("a certificate of the chain has an RSA key of under 2048 bits");
    }
    Ok(())
}

/// webpki gives the content of a sequence without its head.
fn sequence(content: &[u8]) -> Vec<u8> {
    yasna::construct_der(|out| out.write_sequence(|out| out.next().write_der(content)))
}

fn items(sequence: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    yasna::parse_der(sequence, |input| input.collect_sequence_of(|item| item.read_der()))
}

/// The one with which a sequence starts.
fn identifier(sequence: &[u8]) -> ASN1Result<ObjectIdentifier> {
    yasna::parse_der(items(sequence)?.first().map_or(&[][..], Vec::as_slice), |input| input.read_oid())
}

fn common_names(subject: &[u8]) -> ASN1Result<Vec<String>> {
    let mut names = Vec::new();
    for part in items(&sequence(subject))? {
        for attribute in yasna::parse_ber(&part, |input| input.collect_set_of(|item| item.read_der()))? {
            let (kind, value) = yasna::parse_der(&attribute, |input| {
                input
                    .read_sequence(|fields| Ok((fields.next().read_oid()?, fields.next().read_tagged_der()?)))
            })?;
            // In the wide string types, an ASCII name is the same bytes among zeros.
            let text = String::from_utf8_lossy(value.value()).replace('\0', "");
            names.extend((kind.components() == COMMON_NAME && !text.is_empty()).then_some(text));
        }
    }
    Ok(names)
}

fn pkcs8(key: &PrivateKeyDer, algorithm: &[u8]) -> Vec<u8> {
    if let PrivateKeyDer::Pkcs8(key) = key {
        return key.secret_pkcs8_der().to_vec();
    }
    yasna::construct_der(|out| {
        out.write_sequence(|out| {
            out.next().write_u8(0);
            out.next().write_der(algorithm);
            out.next().write_bytes(key.secret_der());
        })
    })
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
    let bags = yasna::construct_der(|out| {
        out.write_sequence(|out| {
            typed(out.next(), KEY_BAG, |out| out.write_der(key));
            for certificate in chain {
                typed(out.next(), CERTIFICATE_BAG, |out| {
                    typed(out, X509_CERTIFICATE, |out| out.write_bytes(certificate))
                });
            }
        })
    });
    let safe = yasna::construct_der(|out| {
        out.write_sequence(|out| typed(out.next(), DATA, |out| out.write_bytes(&bags)))
    });
    // OpenSSL before 3.0 wants a MAC all the same. Its key is that of appendix B, for no password and one round.
    let salt = [0; 8];
    let secret = digest::digest(&digest::SHA256, &[vec![3; 64], salt.repeat(8)].concat());
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref()), &safe);
    yasna::construct_der(|out| {
        out.write_sequence(|out| {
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
                prop_assert_eq!(items(&pair.pkcs12).unwrap().len(), 3);
            }
        }
    }
}
