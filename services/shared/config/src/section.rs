//! Typed access to checked values.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use crate::{
    Ovsdb, Secret, VifDriver,
    options::{DEFAULT, Key},
    resolve::Values,
    value::Value,
};

#[derive(Clone, Copy)]
pub(crate) struct Section<'a> {
    pub values: &'a Values,
    pub name: &'static str,
    pub program: &'a str,
}

impl<'a> Section<'a> {
    pub fn new(values: &'a Values, name: &'static str) -> Self {
        Self { values, name: if name == "default" { DEFAULT } else { name }, program: "" }
    }

    pub fn other(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// A mismatch with the table is a bug, which any load at all shows.
    pub fn get<T: FromValue>(self, name: &'static str) -> T {
        let value = T::from_value(&self.values[&Key::new(self.name, name)].value);
        value.expect("the table has a default, refuses an empty value, and has bounds that fit the field")
    }

    pub fn text(self, name: &'static str) -> Option<String> {
        self.get(name)
    }

    pub fn path(self, name: &'static str) -> Option<PathBuf> {
        self.get(name)
    }

    pub fn list(self, name: &'static str) -> Vec<String> {
        self.get(name)
    }

    pub fn is(self, name: &'static str, word: &str) -> bool {
        self.get::<String>(name) == word
    }

    pub fn has_handler(self, handler: &str) -> bool {
        self.other("kubernetes").list("enabled_handlers").iter().any(|name| name == handler)
    }
}

pub(crate) trait FromValue: Sized {
    fn from_value(value: &Value) -> Option<Self>;
}

/// Such an option is turned off by an empty value, 0 or -1.
impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Option<Self> {
        Some(if matches!(value, Value::Int(..=0)) { None } else { T::from_value(value) })
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: &Value) -> Option<Self> {
        let Value::List(items) = value else { return Some(Vec::new()) };
        Some(items.iter().filter_map(T::from_value).collect())
    }
}

impl FromValue for BTreeMap<String, String> {
    fn from_value(value: &Value) -> Option<Self> {
        let Value::Dict(pairs) = value else { return Some(Self::new()) };
        Some(pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }
}

macro_rules! scalars {
    ($($($type:ty),+: $variant:ident($content:ident) => $read:expr;)*) => {$($(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Option<Self> {
                if let Value::$variant($content) = value { $read } else { None }
            }
        }
    )+)*};
}

scalars! {
    bool: Bool(flag) => Some(*flag);
    u16, u32, u64, usize: Int(number) => (*number).try_into().ok();
    Duration: Int(seconds) => (*seconds).try_into().ok().map(Duration::from_secs);
    String, PathBuf, ipnet::IpNet: Text(text) => text.parse().ok();
    VifDriver: Text(name) => VifDriver::parse(name).ok();
    (String, String): Text(text) => text.split_once('/').map(|(space, name)| (space.into(), name.into()));
    Secret: Secret(secret) => Some(secret.clone());
    IpAddr: Ip(address) => Some(*address);
    Ovsdb: Ovsdb(address) => Some(address.clone());
}
