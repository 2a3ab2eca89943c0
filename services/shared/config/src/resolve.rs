//! Gives every option its checked value.

use std::{collections::BTreeMap, net::Ipv6Addr, path::Path};

use crate::{
    expand::Expander,
    ini::Environment,
    options::{self, Key, Opt},
    report::{Origin, Report},
    select::Written,
    value::{Kind, Remarks, Value},
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    pub value: Value,
    pub origin: Origin,
}

/// A setting for every option in the table, once resolving has reported no error.
pub(crate) type Values = BTreeMap<Key, Setting>;

pub(crate) fn resolve(
    written: &BTreeMap<Key, Written>,
    environment: &Environment,
    report: &mut Report,
) -> Values {
    let mut expander = Expander::new(written);
    let mut values = Values::new();
    for (key, opt) in options::all() {
        let setting = match written.get(&key) {
            None => Setting { value: default(opt), origin: Origin::Default },
            Some(written) => match expander.text(key).and_then(|text| check(opt, &text, written, report)) {
                Ok(value) => Setting { value, origin: written.origin.clone() },
                Err(error) => {
                    report.error(&written.origin, format!("{}: {error}", written.label));
                    continue;
                }
            },
        };
        values.insert(key, setting);
    }
    let key = Key::new("kubernetes", "api_root");
    if let Some(setting) = values.get_mut(&key).filter(|setting| setting.value == Value::Unset) {
        api_root_from_environment(setting, environment, report);
    }
    values
}

fn default(opt: &Opt) -> Value {
    // Outside a pod the service account's files are absent, and old files never mention them.
    if opt.default_if_present && !Path::new(opt.default).exists() {
        Value::Unset
    } else {
        opt.default_value().0
    }
}

fn check(opt: &Opt, text: &str, written: &Written, report: &mut Report) -> Result<Value, String> {
    if text.is_empty() {
        return if opt.may_be_empty() {
            Ok(Value::Unset)
        } else {
            Err(format!("expected {}, found nothing; remove the line for {}", opt.kind, opt.default))
        };
    }
    match (opt.kind, text.lines().next().and_then(placeholder)) {
        (Kind::Secret, Some(found)) if found == text && !written.quoted => {
            return Err("expected a secret, found a placeholder in braces; \
                fill it in, or put it in quotes if it is the real value"
                .into());
        }
        (Kind::Secret, _) | (_, None) => {}
        (kind, _) if kind.is_free_text() && written.quoted => {}
        // A URL's user part may hold a secret. Parsing refuses it unseen.
        (Kind::Url, _) if text.contains('@') => {}
        (kind, Some(found)) => {
            return Err(format!("expected {kind}, found the placeholder {found}; fill it in"));
        }
    }
    let mut remarks = Remarks::default();
    let value = opt.kind.parse(text, &mut remarks)?;
    let Written { label, origin, .. } = written;
    for (name, feature) in remarks.unbuilt {
        report.error(origin, format!("{label}: {name} asks for {feature}, which is not built yet"));
    }
    for old in remarks.old_names {
        report.warn(origin, format!("{label}: {} is an old name; write {}", old.name, old.means.join(",")));
    }
    Ok(value)
}

/// The first `{word}`, as guides write for what the reader is to fill in.
fn placeholder(text: &str) -> Option<&str> {
    text.match_indices('{').find_map(|(start, _)| {
        let found = &text[start..=start + text[start..].find('}')?];
        let name = found.trim_matches(['{', '}', ' ']);
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-. ".contains(c));
        is_name.then_some(found)
    })
}

/// Not written, `api_root` is `K8S_API`. Written empty, it is what kubelet tells a pod.
fn api_root_from_environment(setting: &mut Setting, environment: &Environment, report: &mut Report) {
    const HOST: &str = "KUBERNETES_SERVICE_HOST";
    let get = |name: &str| environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
    let (name, url) = if setting.origin == Origin::Default {
        let Some(url) = get("K8S_API") else { return };
        ("K8S_API", url.to_owned())
    } else {
        let Some(host) = get(HOST) else {
            let message = format!("[kubernetes] api_root: empty, but {HOST} is not set; the default applies");
            return report.warn(&setting.origin, message);
        };
        let port = get("KUBERNETES_SERVICE_PORT_HTTPS").or(get("KUBERNETES_SERVICE_PORT")).unwrap_or("443");
        let host = if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host.into() };
        (HOST, format!("https://{host}:{port}"))
    };
    setting.origin = Origin::Environment(name.into());
    match Kind::Url.parse(&url, &mut Remarks::default()) {
        Ok(value) => setting.value = value,
        Err(error) => report.error(&setting.origin, format!("[kubernetes] api_root: {error}")),
    }
}
