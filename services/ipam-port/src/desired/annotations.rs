//! The syntax of the annotations. Each error says what was expected.

use std::{collections::BTreeSet, net::IpAddr};

use kuryr_records::{ledger::is_link_name, vif};
use serde::Deserialize;

/// Each costs a call to Neutron, or a port.
const LONGEST_LIST: usize = 16;

pub type Parsed<T> = Result<T, String>;

pub fn names(text: &str) -> Parsed<Vec<String>> {
    let names: Vec<_> = text.split(',').map(|name| name.trim().to_owned()).collect();
    match names.len() > LONGEST_LIST || names.iter().any(|name| name.is_empty() || name.len() > 255) {
        true => Err(format!("up to {LONGEST_LIST} names, separated by commas")),
        false => Ok(names),
    }
}

pub fn flag(text: &str) -> Parsed<bool> {
    text.trim().parse().map_err(|_| "true or false".into())
}

/// One address of each family that the list has. A StatefulSet's pod takes those at its ordinal.
pub fn fixed_ips(text: &str, ordinal: Option<u32>) -> Parsed<Vec<IpAddr>> {
    let all: Result<Vec<IpAddr>, _> = text.split(',').map(|address| address.trim().parse()).collect();
    let all = all.map_err(|_| "addresses, separated by commas")?;
    if BTreeSet::from_iter(&all).len() < all.len() {
        return Err("no address twice".into());
    }
    let (v4, v6): (Vec<_>, Vec<_>) = all.into_iter().partition(IpAddr::is_ipv4);
    let pick = |family: Vec<IpAddr>| match ordinal {
        None if family.len() == 1 => Ok(family[0]),
        None => Err("one address of each family, as the pod is not a StatefulSet's".into()),
        Some(at) => family.get(at as usize).copied().ok_or(format!("an address for the ordinal {at}")),
    };
    [v4, v6].into_iter().filter(|family| !family.is_empty()).map(pick).collect()
}

/// `None` for `auto`.
pub fn floating_ip(text: &str) -> Parsed<Option<IpAddr>> {
    match text.trim() {
        "auto" => Ok(None),
        text => text.parse().map(|v4| Some(IpAddr::V4(v4))).map_err(|_| "an IPv4 address, or auto".into()),
    }
}

/// A Kubernetes quantity of bits a second, in kilobits.
pub fn bandwidth(text: &str) -> Parsed<u32> {
    let text = text.trim();
    let powers = |suffixes: [&'static str; 4], base: f64| (1..).map(move |it| base.powi(it)).zip(suffixes);
    let mut scales = powers(["k", "M", "G", "T"], 1000.0).chain(powers(["Ki", "Mi", "Gi", "Ti"], 1024.0));
    let scaled = scales.find_map(|(scale, suffix)| Some((text.strip_suffix(suffix)?, scale)));
    let (number, scale) = scaled.unwrap_or((text, 1.0));
    let kilobits = number.parse::<f64>().map(|number| (number * scale / 1000.0).round());
    let in_range = kilobits.ok().filter(|kilobits| (1.0..=2e9).contains(kilobits));
    in_range.map(|kilobits| kilobits as u32).ok_or_else(|| "bits a second from 1k to 2T, such as 10M".into())
}

/// One entry of `k8s.v1.cni.cncf.io/networks`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    pub namespace: String,
    pub name: String,
    pub interface: String,
    pub ips: Vec<IpAddr>,
    pub mac: Option<String>,
}

#[derive(Default, Deserialize)]
struct Entry {
    name: String,
    namespace: Option<String>,
    interface: Option<String>,
    ips: Option<Vec<String>>,
    mac: Option<String>,
}

/// `prefix` names the interfaces that the text does not.
pub fn attachments(text: &str, own_namespace: &str, prefix: &str) -> Parsed<Vec<Attachment>> {
    let entries: Vec<Entry> = match text.trim() {
        "" => Vec::new(),
        json if json.starts_with(['[', '{']) => {
            serde_json::from_str(json).map_err(|error| format!("a JSON list of attachments ({error})"))?
        }
        list => names(list)?.iter().map(|item| short_entry(item)).collect(),
    };
    if entries.len() > LONGEST_LIST {
        return Err(format!("at most {LONGEST_LIST} attachments"));
    }
    let mut interfaces = BTreeSet::from([vif::MAIN.to_owned(), "lo".to_owned()]);
    let read = |(number, entry): (u32, Entry)| {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let interface = given(entry.interface).unwrap_or_else(|| format!("{prefix}{number}"));
        if !is_link_name(&interface) || !interfaces.insert(interface.clone()) {
            return Err(format!("a link name of its own for each interface, which {interface:?} is not"));
        }
        // The subnet decides the prefix length.
        let ips: Vec<_> = entry.ips.iter().flatten().filter_map(|ip| ip.split('/').next()).collect();
        Ok(Attachment {
            namespace: given(entry.namespace).unwrap_or_else(|| own_namespace.to_owned()),
            name: entry.name,
            interface,
            ips: match ips.is_empty() {
                true => Vec::new(),
                false => fixed_ips(&ips.join(","), None).map_err(|_| "in ips, one address of each family")?,
            },
            mac: given(entry.mac).map(|text| mac(&text)).transpose()?,
        })
    };
    (1..).zip(entries).map(read).collect()
}

/// `[namespace/]name[@interface]`
fn short_entry(item: &str) -> Entry {
    let (path, interface) =
        item.split_once('@').map_or((item, None), |(path, name)| (path, Some(name.into())));
    let (namespace, name) = path.split_once('/').map_or((None, path), |(of, name)| (Some(of.into()), name));
    Entry { name: name.to_owned(), namespace, interface, ..Entry::default() }
}

fn mac(text: &str) -> Parsed<String> {
    let is_byte = |part: &&str| part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
    let bytes: Option<Vec<_>> =
        text.split(':').map(|part| u8::from_str_radix(Some(part).filter(is_byte)?, 16).ok()).collect();
    match bytes {
        Some(bytes) if bytes.len() == 6 && bytes[0] & 1 == 0 && bytes != [0; 6] => Ok(text.to_lowercase()),
        _ => Err(format!("a unicast MAC, which {text:?} is not")),
    }
}

/// The value of `openstack.org/kuryr-config`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentConfig {
    pub subnet_id: Option<String>,
    pub driver_type: Option<String>,
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_list_has_sixteen_names() {
        let list = |count| vec!["a"; count].join(",");
        assert!(names(&list(16)).is_ok() && attachments(&list(16), "ns", "eth").is_ok());
        assert!(names(&list(17)).is_err() && attachments(&list(17), "ns", "eth").is_err());
    }

    #[test]
    fn each_ordinal_takes_its_own_address_of_each_family() {
        let picked = |text, ordinal| fixed_ips(text, ordinal).map(|ips| format!("{ips:?}"));
        assert_eq!(picked("10.0.0.5, fd00::5,10.0.0.6,fd00::6", Some(1)).unwrap(), "[10.0.0.6, fd00::6]");
        assert_eq!(picked("fd00::5,10.0.0.5", None).unwrap(), "[10.0.0.5, fd00::5]");
        assert!(picked("10.0.0.5", Some(1)).unwrap_err().contains("ordinal 1"));
        for text in ["", "10.0.0.5,", "10.0.0.256", "10.0.0.5,10.0.0.6", "10.0.0.5/24"] {
            assert!(picked(text, None).is_err(), "{text}");
        }
        assert!(picked("10.0.0.5,10.0.0.5", Some(0)).is_err());
    }

    #[test]
    fn bandwidth_is_read_as_kubernetes_reads_quantities() {
        let values = ["10M", "1Mi", "1.5G", "2e6", "1000"].map(|text| bandwidth(text).unwrap());
        assert_eq!(values, [10_000, 1049, 1_500_000, 2000, 1]);
        for text in ["", "fast", "10m", "-1M", "0", "3T", "inf", "NaN", "10 M"] {
            assert!(bandwidth(text).is_err(), "{text}");
        }
    }

    #[test]
    fn both_forms_of_attachments_mean_the_same_and_no_namespace_carries_over() {
        let short = attachments("other/a@st0, b", "own", "eth").unwrap();
        let json = r#"[{"name": "a", "namespace": "other", "interface": "st0"}, {"name": "b"}]"#;
        assert_eq!(short, attachments(json, "own", "eth").unwrap());
        assert_eq!((&*short[1].namespace, &*short[1].interface), ("own", "eth2"));

        let json = r#"[{"name": "a", "ips": ["10.0.0.5/24"], "mac": "FA:16:3e:00:00:05"}]"#;
        let chosen = attachments(json, "own", "eth").unwrap().remove(0);
        assert_eq!(format!("{:?} {:?}", chosen.ips, chosen.mac), r#"[10.0.0.5] Some("fa:16:3e:00:00:05")"#);
        let multicast = r#"[{"name": "a", "mac": "01:00:5e:00:00:01"}]"#;
        for text in ["a@eth0", "a@x,b@x", "a@eth2,b", "a@../x", "a,,b", "[{}]", "{", multicast] {
            assert!(attachments(text, "own", "eth").is_err(), "{text}");
        }
    }

    const PIECES: &[&str] = &[
        "a",
        ",",
        "/",
        "@",
        " ",
        ":",
        "\u{e9}",
        "\0",
        "-",
        "..",
        "1",
        "e99",
        "Mi",
        "10.0.0.5",
        "fd00::5",
        "fa:16:3e:00:00:",
        "eth0",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_refused_or_stays_within_the_limits(pieces in vec(select(PIECES), 0..8), copies in 1..20usize) {
            let (one, ordinal) = (pieces.concat(), Some(copies as u32));
            let list = vec![one.as_str(); copies].join(",");
            let entry = |field: &str| serde_json::json!([{"name": "a", field: one}]).to_string();
            for text in [&one, &list, &entry("mac"), &entry("interface"), &entry("ips")] {
                prop_assert!(bandwidth(text).unwrap_or(1) > 0 && fixed_ips(text, ordinal).unwrap_or_default().len() <= 2);
                let all = attachments(text, "own", "eth").unwrap_or_default();
                prop_assert!(all.len() <= LONGEST_LIST && all.iter().all(|it| is_link_name(&it.interface)));
            }
        }
    }
}
