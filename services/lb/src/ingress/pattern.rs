//! Hosts and paths, and the L7 rules that match them. Both sort in the order in which they are tried.

use std::{cmp::Reverse, fmt};

use kuryr_cloud::octavia::Condition;

/// Octavia's limit for the value of a rule.
const LONGEST_VALUE: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Exact(String),
    /// One label, and then this domain.
    Wildcard(String),
    Any,
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let domain = lower.strip_prefix("*.").unwrap_or(&lower);
        let is_label =
            |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let host = match domain.to_owned() {
            _ if text.is_empty() => return Ok(Self::Any),
            _ if !domain.split('.').all(is_label) => {
                return Err(format!("the host {text:?} is not a DNS name"));
            }
            domain if domain.len() < lower.len() => Self::Wildcard(domain),
            domain => Self::Exact(domain),
        };
        fits(host.condition(), "host", text).map(|()| host)
    }

    /// The wildcard that takes in this host.
    pub fn wildcard(&self) -> Option<Self> {
        let Self::Exact(name) = self else { return None };
        Some(Self::Wildcard(name.split_once('.')?.1.to_owned()))
    }

    /// The others that match all that this one does, the closest first.
    pub fn broader(&self) -> impl Iterator<Item = Self> + use<> {
        self.wildcard().into_iter().chain((*self != Self::Any).then_some(Self::Any))
    }

    pub fn covers(&self, other: &Self) -> bool {
        self == other || other.broader().any(|broader| broader == *self)
    }

    /// Octavia compares the whole Host header, which may end in a dot and a port.
    pub fn condition(&self) -> Option<Condition> {
        let name = match self {
            Self::Exact(name) => escape(name),
            Self::Wildcard(domain) => format!(r"[^.]+\.{}", escape(domain)),
            Self::Any => return None,
        };
        Some(matching("HOST_NAME", format!(r"^{name}\.?(:[0-9]+)?$")))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(name) => f.write_str(name),
            Self::Wildcard(domain) => write!(f, "*.{domain}"),
            Self::Any => f.write_str("*"),
        }
    }
}

/// Of two prefixes that match one request, one extends the other, and so is the greater.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    Exact(String),
    /// Whole segments, with no slash at the end.
    Prefix(Reverse<String>),
}

impl Path {
    pub const ROOT: Self = Self::Prefix(Reverse(String::new()));

    pub fn parse(text: &str, exact: bool) -> Result<Self, String> {
        if !text.is_empty() && !text.starts_with('/') {
            return Err(format!("the path {text:?} does not start with a slash"));
        }
        if let Some(odd) = text.chars().find(|c| !c.is_ascii_graphic() || "?#".contains(*c)) {
            return Err(format!(
                "the path {text:?} has {odd:?}, which no request's path has; percent-encode it"
            ));
        }
        let path = match exact && !text.is_empty() {
            true => Self::Exact(text.to_owned()),
            false => Self::Prefix(Reverse(text.trim_end_matches('/').to_owned())),
        };
        fits(Some(path.condition()), "path", text).map(|()| path)
    }

    fn text(&self) -> &str {
        let (Self::Exact(text) | Self::Prefix(Reverse(text))) = self;
        text
    }

    pub fn covers(&self, other: &Self) -> bool {
        let rest = other.text().strip_prefix(self.text());
        match self {
            Self::Exact(_) => self == other,
            Self::Prefix(_) => rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
        }
    }

    pub fn condition(&self) -> Condition {
        let end = if matches!(self, Self::Exact(_)) { "$" } else { "(/|$)" };
        matching("PATH", format!("^{}{end}", escape(self.text())))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::ROOT { "/" } else { self.text() })
    }
}

fn matching(kind: &str, value: String) -> Condition {
    Condition { kind: kind.to_owned(), compare_type: "REGEX".to_owned(), value, invert: false }
}

fn fits(condition: Option<Condition>, what: &str, text: &str) -> Result<(), String> {
    if condition.is_none_or(|condition| condition.value.len() <= LONGEST_VALUE) {
        return Ok(());
    }
    Err(format!("the {what} {text:?} is too long for the {LONGEST_VALUE} characters of an L7 rule"))
}

/// Takes printable ASCII. Octavia pastes a value into HAProxy's configuration, where quotes have a meaning,
/// through a template that escapes for HTML. So those characters go by their codes.
fn escape(text: &str) -> String {
    let escaped = |c: char| match c {
        '&' | '<' | '>' | '"' | '\'' => format!(r"\x{:02x}", u32::from(c)),
        _ if r"\.+*()|[]{}^$".contains(c) => format!(r"\{c}"),
        _ => c.to_string(),
    };
    text.chars().map(escaped).collect()
}
