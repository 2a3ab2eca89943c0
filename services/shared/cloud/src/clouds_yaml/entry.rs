//! One cloud's entry, and what the `openstack` client makes of it. No I/O.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::options::{Auth, Options};

/// It starts the message about a value that cannot be read, and the key follows.
pub const BAD_VALUE: &str = "expected one value for ";

/// Beside `Auth::KEYS`. Any other key is some other service's, and may hold anything.
const KEYS: &str = "auth_type auth_plugin auth_token tenant_id tenant_name default_domain default_domain_id \
                    default_domain_name profile cloud interface endpoint_type network_interface network_endpoint_type \
                    network_region_name load_balancer_region_name network_endpoint_override cacert cert key verify \
                    insecure api_timeout";

/// Values are kept as they are written, so that a password such as `007` stays whole.
#[derive(Clone, Default)]
pub struct Entry {
    values: BTreeMap<String, String>,
    auth: BTreeMap<String, String>,
    regions: Vec<Region>,
    region_name: Vec<Region>,
}

#[derive(Clone, Default, serde::Deserialize)]
struct Region {
    name: String,
    #[serde(default)]
    values: Entry,
}

impl Entry {
    /// Key by key.
    pub fn over(self, mut under: Entry) -> Entry {
        under.values.extend(self.values);
        under.auth.extend(self.auth);
        under.regions = if self.regions.is_empty() { under.regions } else { self.regions };
        under.region_name = if self.region_name.is_empty() { under.region_name } else { self.region_name };
        under
    }

    /// With the key that names it.
    pub fn profile(&self) -> Option<(&'static str, &str)> {
        ["profile", "cloud"].into_iter().find_map(|key| Some((key, self.values.get(key)?.as_str())))
    }

    /// A profile's regions count only if the entry names none.
    pub fn with_profile(self, mut profile: Entry) -> Entry {
        if !self.regions().is_empty() {
            (profile.regions, profile.region_name) = Default::default();
        }
        self.over(profile)
    }

    /// Whether it has all that a profile would add.
    pub fn is_located(&self) -> bool {
        self.login("auth_url").is_some() && !self.regions().is_empty()
    }

    pub fn has_secret(&self) -> bool {
        ["password", "token", "application_credential_secret"].iter().any(|key| self.login(key).is_some())
    }

    fn regions(&self) -> &[Region] {
        if self.regions.is_empty() { &self.region_name } else { &self.regions }
    }

    /// The client takes a project or a domain from beside `auth` first, and all else from inside it first.
    fn login(&self, key: &str) -> Option<String> {
        let scope = |key| self.values.get(key).or(self.auth.get(key));
        let value = match key {
            "project_id" => scope(key).or(scope("tenant_id")),
            "project_name" => scope(key).or(scope("tenant_name")),
            "token" => scope(key).or(scope("auth_token")),
            _ if key.contains("domain_") => scope(key),
            _ => self.auth.get(key).or(self.values.get(key)),
        };
        value.cloned()
    }

    /// For this region, or else the first. An error names the key.
    pub fn options(self, region: Option<&str>) -> Result<Options, String> {
        let listed = self.regions().iter().find(|it| region.is_none_or(|name| name == it.name)).cloned();
        let region = region.map(str::to_owned).or(listed.as_ref().map(|it| it.name.clone()));
        let entry = listed.unwrap_or_default().values.over(self);
        let first = |keys: &[&str]| keys.iter().find_map(|key| entry.values.get(*key)).cloned();
        let expand = |key, text: Option<String>| {
            let text =
                text.map(|text| text.replace("{region_name}", region.as_deref().unwrap_or("{region_name}")));
            match text {
                Some(text) if text.contains('{') => Err(format!("{key} has a {{placeholder}} with no value")),
                text => Ok(text),
            }
        };
        let flag = |key| match first(&[key]).map(|text| text.to_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "yes" | "on") => Ok(Some(true)),
            Some("false" | "no" | "off") => Ok(Some(false)),
            Some(_) => Err(format!("{key} must be true or false")),
        };
        let path = |key| first(&[key]).map(PathBuf::from);

        let mut auth = Auth::with(|key| entry.login(key));
        auth.auth_url = expand("auth_url", auth.auth_url)?;
        if auth.domain_id.is_none() && auth.domain_name.is_none() {
            let id = entry.login("default_domain_id").or(entry.login("default_domain"));
            for (own_id, own_name) in [
                (&mut auth.user_domain_id, &mut auth.user_domain_name),
                (&mut auth.project_domain_id, &mut auth.project_domain_name),
            ] {
                if own_id.is_none() && own_name.is_none() {
                    (*own_id, *own_name) = (id.clone(), entry.login("default_domain_name"));
                }
            }
        }
        let region_name = first(&["network_region_name"]).or(region.clone());
        if first(&["load_balancer_region_name"]).is_some_and(|own| Some(own) != region_name) {
            return Err("load_balancer_region_name must be Neutron's region".into());
        }
        let timeout =
            first(&["api_timeout"]).map(|text| text.parse().map_err(|_| "api_timeout must be seconds"));
        Ok(Options {
            auth_type: first(&["auth_type", "auth_plugin"]),
            auth,
            region_name,
            interface: first(&["network_endpoint_type", "network_interface", "endpoint_type", "interface"]),
            network_endpoint_override: expand(
                "network_endpoint_override",
                first(&["network_endpoint_override"]),
            )?,
            cacert: path("cacert"),
            cert: path("cert"),
            key: path("key"),
            verify: flag("verify")?,
            insecure: flag("insecure")?,
            api_timeout: timeout.transpose()?,
        })
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entry::default())
    }
}

impl<'de> Visitor<'de> for Entry {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Entry, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let key = key.replace('-', "_");
            let named = |_| A::Error::custom(format!("{BAD_VALUE}{key}"));
            match key.as_str() {
                "auth" => self.auth = map.next_value::<Option<Entry>>()?.unwrap_or_default().values,
                "regions" => self.regions = map.next_value::<Regions>().map_err(named)?.0,
                "region_name" => self.region_name = map.next_value::<Regions>().map_err(named)?.0,
                known if Auth::KEYS.contains(&known) || KEYS.split(' ').any(|it| it == known) => {
                    let value = map.next_value::<Option<String>>().map_err(named)?;
                    self.values.extend(value.filter(|it| !it.is_empty()).map(|value| (key, value)));
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(self)
    }
}

/// Names with commas between them, one region with its `values`, or a list of such.
struct Regions(Vec<Region>);

impl<'de> Deserialize<'de> for Regions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Regions(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Regions {
    type Value = Regions;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("regions")
    }

    fn visit_unit<E>(self) -> Result<Regions, E> {
        Ok(self)
    }

    fn visit_u64<E: Error>(self, name: u64) -> Result<Regions, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_str<E>(self, names: &str) -> Result<Regions, E> {
        let names = names.split(',').filter(|name| !name.is_empty());
        Ok(Regions(names.map(|name| Region { name: name.into(), ..Region::default() }).collect()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Regions, A::Error> {
        Ok(Regions(vec![Region::deserialize(serde::de::value::MapAccessDeserializer::new(map))?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Regions, A::Error> {
        while let Some(Regions(more)) = list.next_element()? {
            self.0.extend(more);
        }
        Ok(self)
    }
}
