//! The types of values, and how text becomes one.

use std::{fmt, net::IpAddr, path::PathBuf};

use http::uri::{Authority, Uri};

use crate::{Secret, feature::Feature, report::nearest};

const OVSDB_PORT: u16 = 6640;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Bool,
    /// A boolean, one value of which asks for a feature.
    Switch(bool, Feature),
    /// Inclusive bounds.
    Int(i64, i64),
    /// 0 for none, or one that every IPv4 host takes.
    Mtu,
    Text,
    Path,
    AbsolutePath,
    Secret,
    /// One word, such as a Keystone ID or the name of a link.
    Word,
    Uuid,
    Url,
    Ip,
    Cidr,
    Ovsdb,
    ClusterId,
    Namespace,
    /// `NAMESPACE/NAME`
    ObjectName,
    OneOf(&'static [Choice]),
    List(&'static Kind),
    Dict(&'static Kind, &'static Kind),
}

/// A handler, a driver or another fixed word.
pub(crate) struct Choice {
    pub name: &'static str,
    pub needs: Feature,
    /// What the name stands for, if not just itself. It is an old name unless it is among them.
    pub means: &'static [&'static str],
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Unset,
    Bool(bool),
    Int(i64),
    Text(String),
    Secret(Secret),
    Ip(IpAddr),
    Ovsdb(Ovsdb),
    List(Vec<Value>),
    Dict(Vec<(Value, Value)>),
}

/// Where the Open vSwitch database listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ovsdb {
    Unix(PathBuf),
    /// `host:port`.
    Tcp(String),
}

impl fmt::Display for Ovsdb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(address) => write!(f, "tcp:{address}"),
        }
    }
}

/// What a well-formed value has to answer for.
#[derive(Default)]
pub(crate) struct Remarks {
    pub unbuilt: Vec<(String, Feature)>,
    pub old_names: Vec<&'static Choice>,
}

impl Kind {
    /// Whether `#` can be part of a value, so that nothing may be taken for a comment.
    pub fn is_free_text(self) -> bool {
        match self {
            Self::Text | Self::Path | Self::AbsolutePath | Self::Secret => true,
            Self::List(item) => item.is_free_text(),
            _ => false,
        }
    }

    /// Choices that are not built are left out of the value and noted in `remarks`.
    pub fn parse(self, text: &str, remarks: &mut Remarks) -> Result<Value, String> {
        match self {
            // Further lines may be anything, even a misspelt `password =`, so they are not shown.
            _ if text.lines().skip(1).any(|line| line.contains('=')) => {
                Err("an indented line below, with an unknown key, continues the value".into())
            }
            Self::List(item) => list(*item, text, remarks),
            Self::Dict(key, value) => dict(*key, *value, text, remarks),
            _ if text.contains('\n') => {
                Err("expected one line, but an indented line below continues the value".into())
            }
            _ if text.contains(char::REPLACEMENT_CHARACTER) => Err("expected text in UTF-8".into()),
            Self::Secret => Ok(Value::Secret(text.to_owned().into())),
            Self::Url if text.contains('@') => Err("expected a URL without a user name or password".into()),
            Self::OneOf(choices) => self.choose(choices, text.trim(), remarks),
            _ => {
                let value = self.scalar(text).ok_or_else(|| format!("expected {self}, found {text:?}"))?;
                if let Self::Switch(asks, feature) = self
                    && value == Value::Bool(asks)
                    && !feature.is_built()
                {
                    remarks.unbuilt.push((asks.to_string(), feature));
                }
                Ok(value)
            }
        }
    }

    fn scalar(self, text: &str) -> Option<Value> {
        let word = text.trim();
        let word_if = |valid: bool| valid.then(|| Value::Text(word.into()));
        let made_of = |max: usize, allowed: fn(char) -> bool| {
            (1..=max).contains(&word.len()) && word.chars().all(allowed)
        };
        match self {
            Self::Bool | Self::Switch(..) => match word.to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(Value::Bool(true)),
                "false" | "no" | "off" | "0" => Some(Value::Bool(false)),
                _ => None,
            },
            Self::Int(min, max) => word.parse().ok().filter(|n| (min..=max).contains(n)).map(Value::Int),
            Self::Mtu => Self::Int(0, 0).scalar(text).or_else(|| Self::Int(576, 65_535).scalar(text)),
            Self::AbsolutePath => Self::Path.scalar(text).filter(|_| text.starts_with('/')),
            Self::Word => word_if(made_of(255, |c| c.is_ascii_alphanumeric() || "._-/:".contains(c))),
            Self::Uuid => is_uuid(word).then(|| Value::Text(word.to_ascii_lowercase())),
            Self::Url => word_if(is_url(word)),
            Self::Ip => word.parse().ok().map(Value::Ip),
            Self::Cidr => word_if(word.parse::<ipnet::IpNet>().is_ok()),
            Self::Ovsdb => ovsdb(word).map(Value::Ovsdb),
            Self::ClusterId => word_if(made_of(40, |c| c.is_ascii_alphanumeric() || "._-".contains(c))),
            Self::Namespace => word_if(
                made_of(63, |c| matches!(c, 'a'..='z' | '0'..='9' | '-')) && word.trim_matches('-') == word,
            ),
            Self::ObjectName => word.split_once('/').and_then(|(namespace, name)| {
                let is_name =
                    !name.is_empty() && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'));
                word_if(is_name && Self::Namespace.scalar(namespace) == Some(Value::Text(namespace.into())))
            }),
            _ => (!text.is_empty() && !text.contains(char::is_control)).then(|| Value::Text(text.into())),
        }
    }

    fn choose(self, choices: &'static [Choice], name: &str, remarks: &mut Remarks) -> Result<Value, String> {
        let Some(choice) = choices.iter().find(|choice| choice.name == name) else {
            let near = nearest(name, choices.iter().map(|choice| choice.name));
            let advice = near.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
            return Err(format!("expected {self}, found {name:?}{advice}"));
        };
        if !choice.needs.is_built() {
            remarks.unbuilt.push((name.into(), choice.needs));
            return Ok(Value::Unset);
        }
        if choice.is_old() {
            remarks.old_names.push(choice);
        }
        Ok(match choice.means {
            [] => Value::Text(name.into()),
            [one] => Value::Text((*one).into()),
            many => Value::List(many.iter().map(|name| Value::Text((*name).into())).collect()),
        })
    }
}

impl Choice {
    pub fn is_old(&self) -> bool {
        !self.means.is_empty() && !self.means.contains(&self.name)
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn list(kind: Kind, text: &str, remarks: &mut Remarks) -> Result<Value, String> {
    let mut values = Vec::new();
    for item in items(text) {
        let parsed = match kind.parse(item, remarks)? {
            Value::Unset => Vec::new(),
            Value::List(several) => several,
            one => vec![one],
        };
        // Neutron refuses a group or a tag that is named twice.
        for value in parsed {
            if !values.contains(&value) {
                values.push(value);
            }
        }
    }
    Ok(Value::List(values))
}

fn dict(keys: Kind, values: Kind, text: &str, remarks: &mut Remarks) -> Result<Value, String> {
    let mut seen = Vec::new();
    let mut pairs = Vec::new();
    for item in items(text) {
        let (key, value) = item.split_once(':').ok_or("expected key:value pairs, separated by commas")?;
        let key = key.trim();
        pairs.push((keys.parse(key, remarks)?, values.parse(value.trim(), remarks)?));
        if seen.contains(&key) {
            return Err(format!("expected each key once, found {key:?} twice"));
        }
        seen.push(key);
    }
    Ok(Value::Dict(pairs))
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

fn is_url(text: &str) -> bool {
    let plain = text.chars().all(|c| c.is_ascii_graphic() && !"#?\"".contains(c));
    plain
        && text.parse::<Uri>().is_ok_and(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(is_host_and_port)
        })
}

/// `Authority` takes any text for a port, and then says that there is none.
fn is_host_and_port(authority: &Authority) -> bool {
    !authority.host().is_empty() && (authority.port_u16().is_some() || authority.as_str() == authority.host())
}

fn ovsdb(text: &str) -> Option<Ovsdb> {
    match text.split_once(':')? {
        ("unix", path) if path.starts_with('/') => Some(Ovsdb::Unix(path.into())),
        ("tcp", address) if !address.contains('@') => {
            let authority = address.parse().ok().filter(is_host_and_port)?;
            Some(Ovsdb::Tcp(format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(OVSDB_PORT))))
        }
        _ => None,
    }
}

/// What is expected, for messages and the reference.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool | Self::Switch(..) => f.write_str("true or false"),
            Self::Int(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::Text => f.write_str("text"),
            Self::Path => f.write_str("a path"),
            Self::AbsolutePath => f.write_str("an absolute path"),
            Self::Mtu => f.write_str("0, or a whole number from 576 to 65535"),
            Self::Secret => f.write_str("a secret"),
            Self::Word => f.write_str("one word"),
            Self::Uuid => f.write_str("a UUID"),
            Self::Url => f.write_str("an http:// or https:// URL"),
            Self::Ip => f.write_str("an IP address"),
            Self::Cidr => f.write_str("a range such as 10.0.0.0/16"),
            Self::Ovsdb => f.write_str("unix:/PATH or tcp:HOST:PORT"),
            Self::ClusterId => f.write_str("1 to 40 letters, digits, dots, dashes or underscores"),
            Self::ObjectName => f.write_str("NAMESPACE/NAME"),
            Self::Namespace => f.write_str("the name of a Kubernetes namespace"),
            Self::OneOf(choices) => {
                let current = choices.iter().filter(|choice| choice.needs.is_built() && !choice.is_old());
                f.write_str(&current.map(|choice| choice.name).collect::<Vec<_>>().join(" or "))
            }
            Self::List(item) => write!(f, "a list, each item {item}"),
            Self::Dict(key, value) => write!(f, "key:value pairs, from {key} to {value}"),
        }
    }
}

/// The value as a file would have it, before quoting. A secret is masked.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unset => Ok(()),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
            Self::Secret(_) => f.write_str("****"),
            Self::Ip(value) => value.fmt(f),
            Self::Ovsdb(value) => value.fmt(f),
            Self::List(items) => {
                f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(","))
            }
            Self::Dict(pairs) => {
                let pairs: Vec<_> = pairs.iter().map(|(key, value)| format!("{key}:{value}")).collect();
                f.write_str(&pairs.join(","))
            }
        }
    }
}
