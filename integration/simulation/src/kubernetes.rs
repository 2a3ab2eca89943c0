//! An API server: versions, preconditions, patches, finalizers and the history behind watches. It knows no schema.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_integration::Json;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::http::{Answer, Request, Response, stamp, uuid};

/// The events that each collection keeps at least.
const HISTORY: usize = 10_000;
/// The objects of a collection beyond which it keeps only their text.
const MANY: usize = 200;

/// The namespace, or nothing, and the name.
type Key = (String, String);

#[derive(Clone)]
struct Stored {
    text: Arc<str>,
    namespace: Arc<str>,
    /// Left out where there are many: it takes ten times the room of the text.
    value: Option<Arc<Value>>,
}

impl Stored {
    fn value(&self) -> Arc<Value> {
        self.value
            .clone()
            .unwrap_or_else(|| Arc::new(serde_json::from_str(&self.text).expect("our own text")))
    }
}

#[derive(Default)]
struct Collection {
    objects: BTreeMap<Key, Stored>,
    history: Vec<(u64, &'static str, Stored)>,
    /// The version of the last event that the history has dropped.
    forgotten: u64,
    changed: watch::Sender<()>,
}

pub struct ApiServer {
    dice: fastrand::Rng,
    /// By their plural names.
    collections: BTreeMap<String, Collection>,
    version: u64,
    /// No watch can resume from before this.
    compacted: u64,
    /// How often it has been stopped, which ends every call and watch.
    pub restarts: u32,
}

/// A copy of etcd.
#[derive(Clone, Default)]
pub struct Backup {
    objects: BTreeMap<String, BTreeMap<Key, Stored>>,
    version: u64,
}

/// What a request is about.
pub struct Address {
    pub plural: String,
    namespace: String,
    name: Option<String>,
    /// A selector of one term: `key` or `key=value`.
    label: Option<String>,
}

impl Address {
    pub fn of(request: &Request) -> Self {
        let path = request.segments();
        let (namespace, rest) = match &path[if path[0] == "api" { 2 } else { 3 }..] {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        Self {
            plural: rest[0].into(),
            namespace: namespace.into(),
            name: rest.get(1).map(|name| (*name).into()),
            label: request.param("labelSelector").map(Into::into),
        }
    }

    pub fn is_collection(&self) -> bool {
        self.name.is_none()
    }

    fn selects(&self, stored: &Stored) -> bool {
        (self.namespace.is_empty() || *stored.namespace == self.namespace)
            && self.label.as_ref().is_none_or(|term| {
                let labels = &stored.value()["metadata"]["labels"];
                term.split_once('=').map_or(labels[term].is_string(), |(key, value)| labels[key] == value)
            })
    }
}

pub fn refusal(code: u16, reason: &str) -> Response {
    let status =
        json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason});
    Response::new(code, &status)
}

/// The last line of a watch that is too far behind.
pub fn expiry() -> String {
    format!("{}\n", json!({"type": "ERROR", "object": refusal(410, "Expired").json()}))
}

pub fn key(object: &Value) -> Key {
    (object["metadata"]["namespace"].text().into(), object["metadata"]["name"].text().into())
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => drop(target.as_object_mut().map(|all| all.remove(key))),
            _ => merge(&mut target[key], value),
        }
    }
}

fn drop_nulls(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

/// Turns a strategic patch into a merge patch. Kuryr uses it for finalizers alone.
fn unroll(mut patch: Value, object: &Value) -> Value {
    let removed =
        patch["metadata"].as_object_mut().and_then(|it| it.remove("$deleteFromPrimitiveList/finalizers"));
    let (mut all, added) =
        (object["metadata"]["finalizers"].items().to_vec(), &patch["metadata"]["finalizers"]);
    all.extend(Vec::from_iter(added.items().iter().filter(|it| !all.contains(it)).cloned()));
    all.retain(|it| removed.as_ref().is_none_or(|removed| !removed.items().contains(it)));
    patch["metadata"]["finalizers"] = if all.is_empty() { Value::Null } else { json!(all) };
    patch
}

impl ApiServer {
    pub fn new(dice: fastrand::Rng) -> Self {
        Self { dice, collections: BTreeMap::new(), version: 1, compacted: 0, restarts: 0 }
    }

    pub fn all(&self, plural: &str) -> Vec<Arc<Value>> {
        let objects = self.collections.get(plural).into_iter().flat_map(|it| it.objects.values());
        objects.map(Stored::value).collect()
    }

    pub fn get(&self, plural: &str, key: &Key) -> Option<Arc<Value>> {
        Some(self.collections.get(plural)?.objects.get(key)?.value())
    }

    pub fn handle(&mut self, request: &Request) -> Response {
        self.answer(request).unwrap_or_else(|refusal| refusal)
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let address = Address::of(request);
        let (plural, mut body) = (&address.plural, request.body.clone());
        let is_apply = request.content_type.contains("apply");
        let key = (address.namespace.clone(), address.name.clone().unwrap_or_default());
        match (request.method.as_str(), self.get(plural, &key)) {
            ("GET", _) if address.name.is_none() => Ok(self.list(&address, request)),
            (method, None) if method == "POST" || is_apply => {
                if !address.namespace.is_empty() {
                    body["metadata"]["namespace"] = json!(address.namespace);
                }
                self.create(plural, body)
            }
            (_, None) => Err(refusal(404, "NotFound")),
            ("GET", Some(object)) => Ok(Response::new(200, &object)),
            ("PUT", Some(object)) => {
                for field in ["uid", "creationTimestamp", "generation", "deletionTimestamp", "namespace"] {
                    if let Some(value) = object["metadata"].get(field) {
                        body["metadata"][field] = value.clone();
                    }
                }
                self.update(plural, &object, body)
            }
            ("PATCH", Some(object)) if request.content_type.contains("strategic") => {
                self.patch_object(plural, &object, &unroll(body, &object))
            }
            ("PATCH", Some(object)) => self.patch_object(plural, &object, &body),
            ("DELETE", _) => self.delete(plural, &key, &body),
            _ => Err(refusal(405, "MethodNotAllowed")),
        }
    }

    /// Unlike a real server's, a later page shows its objects as they are by then.
    fn list(&self, address: &Address, request: &Request) -> Response {
        let resumed = request.param("continue").and_then(|token| serde_json::from_str(token).ok());
        let (version, first) = resumed.unwrap_or((self.version, (address.namespace.clone(), String::new())));
        let limit = request.param("limit").and_then(|it| it.parse().ok()).unwrap_or(usize::MAX);
        let objects = self.collections.get(&address.plural).into_iter();
        let objects = objects.flat_map(|it| it.objects.range::<Key, _>(&first..));
        let near = objects.take_while(|(key, _)| address.namespace.is_empty() || key.0 == address.namespace);
        let mut found = near.filter(|(_, it)| address.selects(it));
        let items = Vec::from_iter(found.by_ref().take(limit).map(|(_, it)| &*it.text)).join(",");
        let token = found.next().map(|(key, _)| json!((version, key)).to_string());
        let metadata = json!({"resourceVersion": version.to_string(), "continue": token});
        Response { status: 200, body: format!(r#"{{"metadata":{metadata},"items":[{items}]}}"#) }
    }

    pub fn count(&self, plural: &str) -> usize {
        self.collections.get(plural).map_or(0, |it| it.objects.len())
    }

    pub fn create(&mut self, plural: &str, mut object: Value) -> Answer {
        let key = key(&object);
        match self.get("namespaces", &(String::new(), key.0.clone())) {
            None if !key.0.is_empty() => return Err(refusal(404, "NotFound")),
            Some(namespace) if is_deleting(&namespace) => return Err(refusal(403, "Forbidden")),
            _ if self.get(plural, &key).is_some() => return Err(refusal(409, "AlreadyExists")),
            _ => drop_nulls(&mut object),
        }
        let born = json!({"uid": uuid(&mut self.dice), "creationTimestamp": stamp(), "generation": 1});
        merge(&mut object["metadata"], &born);
        Ok(Response { status: 201, ..self.commit(plural, "ADDED", object) })
    }

    pub fn patch(&mut self, plural: &str, key: &Key, patch: &Value) -> Answer {
        let old = self.get(plural, key).ok_or_else(|| refusal(404, "NotFound"))?;
        self.patch_object(plural, &old, patch)
    }

    fn patch_object(&mut self, plural: &str, old: &Value, patch: &Value) -> Answer {
        let mut new = old.clone();
        merge(&mut new, patch);
        self.update(plural, old, new)
    }

    fn update(&mut self, plural: &str, old: &Value, mut new: Value) -> Answer {
        // Only a LoadBalancer Service has a public address.
        let shown = |object: &Value| object["status"]["loadBalancer"]["ingress"].items().to_vec();
        let is_misplaced =
            plural == "services" && new["spec"]["type"] != "LoadBalancer" && !shown(&new).is_empty();
        if is_misplaced && shown(&new) != shown(old) {
            return Err(refusal(422, "Invalid"));
        } else if is_misplaced {
            new["status"]["loadBalancer"] = json!({});
        }
        let differs = |field: &str| new["metadata"][field] != old["metadata"][field];
        let finalizers = |object: &Value| object["metadata"]["finalizers"].items().len();
        if differs("resourceVersion") {
            return Err(refusal(409, "Conflict"));
        } else if differs("uid") || (is_deleting(old) && finalizers(&new) > finalizers(old)) {
            return Err(refusal(422, "Invalid"));
        } else if new == *old {
            return Ok(Response::new(200, old));
        } else if new["spec"] != old["spec"] {
            new["metadata"]["generation"] = json!(old["metadata"]["generation"].as_u64().unwrap_or(0) + 1);
        }
        let has_grace = new["metadata"]["deletionGracePeriodSeconds"].as_u64() > Some(0);
        let is_gone = is_deleting(&new) && finalizers(&new) == 0 && !has_grace;
        Ok(self.commit(plural, if is_gone { "DELETED" } else { "MODIFIED" }, new))
    }

    pub fn delete(&mut self, plural: &str, key: &Key, options: &Value) -> Answer {
        let object = self.get(plural, key).ok_or_else(|| refusal(404, "NotFound"))?;
        let mut preconditions = options["preconditions"].as_object().into_iter().flatten();
        if preconditions.any(|(field, value)| !value.is_null() && object["metadata"][field] != *value) {
            return Err(refusal(409, "Conflict"));
        }
        let usual = if plural == "pods" && !is_deleting(&object) { 30 } else { 0 };
        let grace = options["gracePeriodSeconds"].as_u64();
        let grace = grace.or(object["metadata"]["deletionGracePeriodSeconds"].as_u64()).unwrap_or(usual);
        let since = object["metadata"]["deletionTimestamp"].as_str().map_or_else(stamp, String::from);
        self.patch(
            plural,
            key,
            &json!({"metadata": {"deletionTimestamp": since, "deletionGracePeriodSeconds": grace}}),
        )
    }

    fn commit(&mut self, plural: &str, event: &'static str, mut object: Value) -> Response {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        let (key, response) = (key(&object), Response::new(200, &object));
        let collection = self.collections.entry(plural.into()).or_default();
        let stored = Stored {
            text: response.body.as_str().into(),
            namespace: key.0.as_str().into(),
            value: (collection.objects.len() < MANY).then(|| Arc::new(object)),
        };
        match event {
            "DELETED" => collection.objects.remove(&key),
            _ => collection.objects.insert(key, stored.clone()),
        };
        collection.history.push((self.version, event, stored));
        if collection.history.len() > 2 * HISTORY {
            collection.forgotten = collection.history.drain(..HISTORY).next_back().map_or(0, |it| it.0);
        }
        collection.changed.send_replace(());
        response
    }

    pub fn changes(&mut self, plural: &str) -> watch::Receiver<()> {
        self.collections.entry(plural.into()).or_default().changed.subscribe()
    }

    /// The lines of a watch after `cursor`, which moves on; `None` if that is too long ago. At 0, all objects.
    pub fn events(&self, address: &Address, cursor: &mut u64) -> Option<String> {
        let collection = self.collections.get(&address.plural)?;
        let line = |event: &str, it: &Stored| {
            address.selects(it).then(|| format!("{{\"type\":\"{event}\",\"object\":{}}}\n", it.text))
        };
        // A watch from the future is no error. It stays silent until then.
        match std::mem::replace(cursor, self.version.max(*cursor)) {
            0 => Some(collection.objects.values().filter_map(|it| line("ADDED", it)).collect()),
            seen if seen < self.compacted.max(collection.forgotten) => None,
            seen => {
                let later = &collection.history[collection.history.partition_point(|it| it.0 <= seen)..];
                Some(later.iter().filter_map(|(_, event, it)| line(event, it)).collect())
            }
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn compact(&mut self) {
        self.compacted = self.version;
    }

    pub fn back_up(&self) -> Backup {
        let objects =
            self.collections.iter().map(|(plural, it)| (plural.clone(), it.objects.clone())).collect();
        Backup { objects, version: self.version }
    }

    /// As `etcdutl snapshot restore --bump-revision --mark-compacted`.
    pub fn restore(&mut self, backup: Backup) {
        self.load(Backup { version: self.version + 1000, ..backup });
    }

    /// As a plain `etcdutl snapshot restore`, after which versions are given out a second time.
    pub fn roll_back(&mut self, backup: Backup) {
        self.restarts += 1;
        self.load(backup);
    }

    fn load(&mut self, mut backup: Backup) {
        self.version = backup.version;
        self.compact();
        for (plural, collection) in &mut self.collections {
            collection.objects = backup.objects.remove(plural).unwrap_or_default();
            collection.history.clear();
            collection.changed.send_replace(());
        }
    }
}
