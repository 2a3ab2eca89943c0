//! Picks, for each option, the assignment that wins, and warns of those that set nothing.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ini::{self, Entry, Input},
    options::{self, DEFAULT, Key, Opt},
    report::{Origin, Report, nearest},
    value::Kind,
};

/// A winning value, without quotes and comments but before `$` substitution.
pub(crate) struct Written {
    pub text: String,
    pub quoted: bool,
    pub origin: Origin,
    /// `[section] key` as the file has it, which may be an old name or the `auth_section`.
    pub label: String,
}

pub(crate) fn select(input: &Input, report: &mut Report) -> BTreeMap<Key, Written> {
    let pointer = Key::new("neutron", "auth_section");
    let auth_section = winner(input, pointer.section, pointer.definition(), &mut Report::default())
        .map(|written| ini::section_name(&written.text))
        .filter(|name| !name.is_empty());
    let layout = Layout { auth_section };

    let mut written = BTreeMap::new();
    for (key, opt) in options::all() {
        written.extend(winner(input, layout.section_of(key, opt), opt, report).map(|value| (key, value)));
    }
    if input.debug {
        let (text, label) = ("true".into(), "--debug".into());
        let flag = Written { text, quoted: false, origin: Origin::CommandLine, label };
        written.insert(Key::new(DEFAULT, "debug"), flag);
    }
    layout.warn_of_strays(input, report);
    written
}

fn variable(section: &str, name: &str) -> String {
    format!("OS_{section}__{name}").to_uppercase()
}

fn winner(input: &Input, section: &str, opt: &Opt, report: &mut Report) -> Option<Written> {
    let mut last = None;
    for file in &input.files {
        let mut entries: Vec<&Entry> =
            file.iter().filter(|entry| entry.section == section && opt.answers_to(&entry.key)).collect();
        for old in entries.iter().filter(|entry| entry.key != opt.name) {
            report.warn(&old.origin, format!("[{section}] {}: deprecated; write {}", old.key, opt.name));
        }
        // Within one file the current name wins wherever it stands. The sort is stable.
        entries.sort_by_key(|entry| entry.key == opt.name);
        last = entries.pop().or(last);
    }
    let name = variable(section, opt.name);
    let Some(text) = input.environment.get(&name) else {
        return last.map(|entry| clean(entry, opt, report));
    };
    // A variable filled from a file usually ends in a newline. Spaces may belong to a password.
    let text =
        if matches!(opt.kind, Kind::Secret) { text.trim_end_matches(['\r', '\n']) } else { text.trim() };
    let label = format!("[{section}] {}", opt.name);
    Some(Written { text: text.into(), quoted: false, origin: Origin::Environment(name), label })
}

fn clean(entry: &Entry, opt: &Opt, report: &mut Report) -> Written {
    let label = format!("[{}] {}", entry.section, entry.key);
    let inner = ini::unquote(&entry.value);
    let mut text = inner.unwrap_or(&entry.value).to_owned();
    if let Some(stripped) = ini::strip_comments(&text) {
        if !opt.kind.is_free_text() {
            report.warn(&entry.origin, format!("{label}: a comment follows the value; give it its own line"));
            text = ini::unquote(&stripped).unwrap_or(&stripped).into();
        } else if inner.is_none() {
            let advice = "what looks like a comment is read as part of the value; \
                give a comment its own line, or put the value in quotes";
            report.warn(&entry.origin, format!("{label}: {advice}"));
        }
    }
    Written { text, quoted: inner.is_some(), origin: entry.origin.clone(), label }
}

/// Which section each option is read from. Only `auth_section` moves any.
struct Layout {
    auth_section: Option<String>,
}

impl Layout {
    fn section_of(&self, key: Key, opt: &Opt) -> &str {
        self.auth_section.as_deref().filter(|_| opt.auth).unwrap_or(key.section)
    }

    fn options(&self) -> impl Iterator<Item = (&str, &'static Opt)> {
        options::all().map(|(key, opt)| (self.section_of(key, opt), opt))
    }

    fn warn_of_strays(&self, input: &Input, report: &mut Report) {
        for file in &input.files {
            let mut unknown_sections = BTreeSet::new();
            for Entry { section, key, origin, .. } in file {
                if options::is_ignored(section, key)
                    || self.options().any(|(home, opt)| home == section && opt.answers_to(key))
                {
                    continue;
                }
                if self.options().any(|(home, _)| home == section) {
                    let advice = self.advice(section, key);
                    report.warn(origin, format!("[{section}] {key}: unknown option, ignored{advice}"));
                } else if unknown_sections.insert(section) {
                    let near = nearest(section, self.options().map(|(home, _)| home));
                    let advice = near.map(|name| format!("; did you mean [{name}]?")).unwrap_or_default();
                    report.warn(origin, format!("[{section}] {key}: unknown section, ignored{advice}"));
                }
            }
        }
        for name in input.environment.keys() {
            let Some((section, key)) = name.strip_prefix("OS_").and_then(|rest| rest.split_once("__")) else {
                continue;
            };
            let section = ini::section_name(section);
            let here = self.options().filter(|(home, _)| *home == section);
            let known: Vec<String> = here.map(|(home, opt)| variable(home, opt.name)).collect();
            let key = key.to_lowercase();
            // A variable for a section that Kuryr lacks belongs to another OpenStack program.
            if !known.is_empty() && !known.contains(name) && !options::is_ignored(&section, &key) {
                let advice = self.advice(&section, &key);
                report.warn(&Origin::Environment(name.clone()), format!("unknown option, ignored{advice}"));
            }
        }
    }

    fn advice(&self, section: &str, key: &str) -> String {
        let elsewhere = self.options().filter(|(home, opt)| *home != section && opt.answers_to(key));
        let elsewhere: Vec<String> = elsewhere.map(|(home, _)| format!("[{home}]")).collect();
        if !elsewhere.is_empty() {
            return format!("; it belongs in {}", elsewhere.join(" or "));
        }
        let here = || self.options().filter(|(home, _)| *home == section).map(|(_, opt)| opt);
        let renamed = here().find(|opt| opt.answers_to(key)).map(|opt| opt.name);
        let near = renamed.or_else(|| nearest(key, here().map(|opt| opt.name)));
        near.map(|name| format!("; did you mean {name}?")).unwrap_or_default()
    }
}
