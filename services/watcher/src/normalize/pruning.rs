//! Readers that pass over the bulkiest parts of an object, where a derived one would build them.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

/// Without `managedFields`, which is often half of a pod.
pub fn metadata<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    macro_rules! only { ($($field:ident: $type:ty,)*) => {{
            #[derive(Deserialize)]
            #[serde(rename_all = "camelCase")]
            struct Used { $($field: Option<$type>,)* }
            let Used { $($field,)* } = Used::deserialize(from)?;
            Ok(ObjectMeta { $($field,)* ..ObjectMeta::default() })
        }}; }
    only! {
        namespace: String,
        name: String,
        uid: String,
        resource_version: String,
        generation: i64,
        labels: BTreeMap<String, String>,
        annotations: BTreeMap<String, String>,
        finalizers: Vec<String>,
        owner_references: Vec<OwnerReference>,
        creation_timestamp: Time,
        deletion_timestamp: Time,
        deletion_grace_period_seconds: i64,
    }
}

/// Any JSON, down to so many levels of objects. Arrays, numbers and deeper objects read as null.
#[derive(Clone, Default)]
pub struct Shallow<const LEVELS: u8>(pub Value);

impl<'de, const LEVELS: u8> Deserialize<'de> for Shallow<LEVELS> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Levels(LEVELS)).map(Self)
    }
}

struct Levels(u8);

impl<'de> serde::de::DeserializeSeed<'de> for Levels {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Levels {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let Some(deeper) = self.0.checked_sub(1) else {
            return IgnoredAny.visit_map(members).map(|_| Value::Null);
        };
        let mut object = Map::new();
        while let Some(key) = members.next_key()? {
            object.insert(key, members.next_value_seed(Self(deeper))?);
        }
        Ok(object.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Value::Null)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_json_is_refused_and_what_lies_too_deep_is_null() {
        let text = r#"{"a": {"b": {"c": 1}, "text": "x", "flag": true, "list": [{}]}, "n": -1, "u": 1, "f": 0.5, "z": null}"#;
        let kept = json!({"a": {"b": null, "text": "x", "flag": true, "list": null}, "n": null, "u": null, "f": null, "z": null});
        assert_eq!(serde_json::from_str::<Shallow<2>>(text).unwrap().0, kept);
    }
}
