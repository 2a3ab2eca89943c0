//! Resources by ID and by some of their fields, with changes that can be taken back.

use std::{collections::BTreeMap, ops::Bound};

use kuryr_integration::Json;
use kuryr_runtime::multimap::MultiMap;
use serde_json::Value;

/// The most telling first.
const INDEXED: [&str; 11] = [
    "ip_address",
    "vip_address",
    "name",
    "device_id",
    "port_id",
    "security_group_id",
    "parent",
    "balancer",
    "network_id",
    "kind",
    "description",
];

const MANY: usize = 1000;

#[derive(Default)]
pub struct Table {
    rows: BTreeMap<String, Value>,
    index: MultiMap<(&'static str, String), String>,
    /// The earlier states, during a transaction.
    journal: Option<Vec<(String, Option<Value>)>>,
}

fn field<'a>(row: &'a Value, name: &str) -> &'a str {
    if name == "ip_address" { row["fixed_ips"][0][name].text() } else { row[name].text() }
}

impl Table {
    pub fn get(&self, id: &str) -> Option<&Value> {
        self.rows.get(id)
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn after<'a>(&'a self, id: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.rows.range::<str, _>((Bound::Excluded(id), Bound::Unbounded)).map(|(_, row)| row)
    }

    /// In the order of their IDs.
    pub fn with(&self, name: &str, value: &str) -> Vec<&Value> {
        match INDEXED.into_iter().find(|it| *it == name && !value.is_empty()) {
            Some(name) => self.index.get(&(name, value.to_owned())).map(|id| &self.rows[id]).collect(),
            None if name == "id" => self.get(value).into_iter().collect(),
            None => self.rows.values().filter(|row| row[name] == value).collect(),
        }
    }

    /// The rows that can match a query, if the index of one of its filters leaves few.
    pub fn narrow(&self, query: &[(String, String)]) -> Option<Vec<&Value>> {
        // With so many, reading on from the marker is quicker than sorting them for each page.
        let is_telling =
            |name: &'static str, value: &String| self.index.get(&(name, value.clone())).nth(MANY).is_none();
        let narrows = |name: &&'static str| {
            let mut values = query.iter().filter(|it| it.0 == *name).peekable();
            values.peek().is_some() && values.all(|it| is_telling(name, &it.1))
        };
        let name = ["id"].into_iter().chain(INDEXED).find(narrows)?;
        let mut rows =
            Vec::from_iter(query.iter().filter(|it| it.0 == name).flat_map(|it| self.with(name, &it.1)));
        rows.sort_by_key(|row| row["id"].text());
        rows.dedup_by_key(|row| row["id"].text().to_owned());
        Some(rows)
    }

    /// With `None`, it removes the row.
    pub fn set(&mut self, id: &str, row: Option<Value>) {
        let (id, before) = (id.to_owned(), self.rows.remove(id));
        for (row, present) in before.iter().map(|it| (it, false)).chain(row.iter().map(|it| (it, true))) {
            for (name, value) in
                INDEXED.map(|name| (name, field(row, name))).into_iter().filter(|it| !it.1.is_empty())
            {
                self.index.set(&(name, value.to_owned()), &id, present);
            }
        }
        if let Some(journal) = &mut self.journal {
            journal.push((id.clone(), before));
        }
        self.rows.extend(row.map(|row| (id, row)));
    }

    pub fn edit(&mut self, id: &str, change: impl FnOnce(&mut Value)) {
        if let Some(mut row) = self.get(id).cloned() {
            change(&mut row);
            self.set(id, Some(row));
        }
    }

    pub fn remove_with(&mut self, name: &str, value: &str) {
        let ids = Vec::from_iter(self.with(name, value).iter().map(|row| row["id"].text().to_owned()));
        ids.iter().for_each(|id| self.set(id, None));
    }

    pub fn begin(&mut self) {
        self.journal = Some(Vec::new());
    }

    pub fn end(&mut self, has_succeeded: bool) {
        let undone = self.journal.take().filter(|_| !has_succeeded).unwrap_or_default();
        undone.into_iter().rev().for_each(|(id, row)| self.set(&id, row));
    }
}
