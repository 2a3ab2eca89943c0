//! `$name`, `${name}` and `${section.name}`: one option's value inside another's.

use std::collections::BTreeMap;

use crate::{
    ini,
    options::{self, DEFAULT, Key},
    select::Written,
    value::Kind,
};

/// Far above any real value. It stops a few lines that double each other from filling the memory.
const MAX_LEN: usize = 64 * 1024;

pub(crate) struct Expander<'a> {
    written: &'a BTreeMap<Key, Written>,
    /// `None` while an option is being expanded, which is how a cycle shows.
    results: BTreeMap<Key, Option<Result<String, String>>>,
}

impl<'a> Expander<'a> {
    pub fn new(written: &'a BTreeMap<Key, Written>) -> Self {
        Self { written, results: BTreeMap::new() }
    }

    /// The option's text, written or default, with every reference replaced.
    pub fn text(&mut self, key: Key) -> Result<String, String> {
        let Some(written) = self.written.get(&key) else {
            return Ok(key.definition().default.into());
        };
        if let Some(result) = self.results.get(&key) {
            return result.clone().unwrap_or_else(|| Err("its $ references form a cycle".into()));
        }
        self.results.insert(key, None);
        let result = self.substitute(key, &written.text);
        self.results.insert(key, Some(result.clone()));
        result
    }

    fn substitute(&mut self, key: Key, mut rest: &str) -> Result<String, String> {
        let mut text = String::new();
        while let Some(first) = rest.chars().next() {
            if let Some(after) = rest.strip_prefix("$$").or_else(|| rest.strip_prefix("\\$")) {
                text.push('$');
                rest = after;
            } else if let Some((name, after)) = reference(rest) {
                text.push_str(&self.insert(key, name)?);
                rest = after;
            } else {
                text.push(first);
                rest = &rest[first.len_utf8()..];
            }
            if text.len() > MAX_LEN {
                return Err(format!("expected at most {MAX_LEN} bytes"));
            }
        }
        Ok(text)
    }

    fn insert(&mut self, into: Key, name: &str) -> Result<String, String> {
        let target = match name.split_once('.') {
            Some((section, name)) => options::find(&ini::section_name(section), name),
            None => options::find(into.section, name).or_else(|| options::find(DEFAULT, name)),
        };
        let is_secret = |key: Key| matches!(key.definition().kind, Kind::Secret);
        let advice = "write $$ for a dollar sign (environment variables are not expanded)";
        match target {
            // In a password, the supposed name is a piece of the password.
            None if is_secret(into) => Err(format!("a $ in the value names no option; {advice}")),
            None => Err(format!("${name} names no option; {advice}")),
            Some(target) if is_secret(target) && !is_secret(into) => {
                Err(format!("${name} is a secret, and this option's value is shown in logs"))
            }
            Some(target) if is_secret(into) => {
                self.text(target).map_err(|_| "a $ in the value names an option that is in error".into())
            }
            Some(target) => self.text(target),
        }
    }
}

/// The name that `text` refers to at its start, and what follows.
fn reference(text: &str) -> Option<(&str, &str)> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let rest = text.strip_prefix('$')?;
    let (name, after) = match rest.strip_prefix('{') {
        Some(inner) => {
            inner.split_once('}').filter(|(name, _)| name.chars().all(|c| is_word(c) || c == '.'))?
        }
        None => rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len())),
    };
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_').then_some((name, after))
}
