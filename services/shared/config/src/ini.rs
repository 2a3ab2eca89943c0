//! The syntax of oslo.config's files.
//!
//! Any line may hold a password, so no message here quotes one.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use crate::{
    options,
    report::{Origin, Report},
};

/// One assignment. The value is trimmed, but still has its quotes and any comment after it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub section: String,
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

pub(crate) fn parse(path: &Path, bytes: &[u8], report: &mut Report) -> Vec<Entry> {
    let path: Arc<Path> = path.into();
    let mut parser = Parser { report, entries: Vec::new(), section: Section::None, open: None };
    // Python ends a line at a lone CR too.
    for (index, line) in decode(bytes).replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        // Files joined with `cat` have byte-order marks in the middle.
        parser.line(line.trim_start_matches('\u{feff}'), Origin::Line(path.clone(), index + 1));
    }
    parser.entries
}

/// Section names other than `DEFAULT` fold to lower case.
pub(crate) fn section_name(written: &str) -> String {
    if written == options::DEFAULT { written.into() } else { written.to_lowercase() }
}

/// Bad bytes become U+FFFD: harmless in a comment, and refused later in a value.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

enum Section {
    None,
    /// The header was bad and is reported; its keys would only add noise.
    Broken,
    Named(String),
}

struct Parser<'a> {
    report: &'a mut Report,
    entries: Vec<Entry>,
    section: Section,
    /// The indent of the last entry's key, while further lines may continue its value.
    open: Option<usize>,
}

impl Parser<'_> {
    fn line(&mut self, line: &str, origin: Origin) {
        let text = line.trim();
        let indent = line.chars().take_while(|c| c.is_whitespace()).count();
        if text.is_empty() || (is_comment(text) && indent == 0) {
            self.open = None;
        } else if is_comment(text) {
            // An indented comment may stand between the items of a list.
        } else if let Some(rest) = text.strip_prefix('[') {
            self.open = None;
            self.header(rest, indent, origin);
        } else if self.continues(text, indent)
            && let Some(entry) = self.entries.last_mut()
        {
            if !entry.value.is_empty() {
                entry.value.push('\n');
            }
            entry.value.push_str(text);
        } else {
            self.assignment(text, indent, origin);
        }
    }

    /// oslo.config joins every indented line to the value above, so that a stray space swallows an
    /// option. A line that sets a known option is never meant that way.
    fn continues(&self, text: &str, indent: usize) -> bool {
        self.open.is_some_and(|open| indent > open)
            && !split(text).is_some_and(|(key, _)| options::is_known_key(&key.to_lowercase()))
    }

    fn header(&mut self, text: &str, indent: usize, origin: Origin) {
        let parts = text.split_once(']').map(|(name, rest)| (name.trim(), rest.trim()));
        let Some((name, rest)) = parts.filter(|(name, _)| !name.is_empty()) else {
            self.section = Section::Broken;
            return self.report.error(&origin, "expected a section header such as [kubernetes]");
        };
        self.section = Section::Named(section_name(name));
        if !rest.is_empty() && !is_comment(rest) {
            if split(rest).is_some() {
                self.report.warn(&origin, "an option follows the section header; give it a line of its own");
            }
            self.assignment(rest, indent, origin);
        }
    }

    fn assignment(&mut self, text: &str, indent: usize, origin: Origin) {
        self.open = None;
        match (split(text), &self.section) {
            (None, _) => self.report.error(&origin, "expected `key = value`, a [section] or a # comment"),
            (Some(_), Section::Broken) => {}
            (Some(_), Section::None) => {
                self.report.error(&origin, "expected a section header such as [DEFAULT] before this option");
            }
            (Some((key, value)), Section::Named(section)) => {
                let section = section.clone();
                self.entries.push(Entry { section, key: key.to_lowercase(), value: value.into(), origin });
                self.open = Some(indent);
            }
        }
    }
}

fn is_comment(text: &str) -> bool {
    text.starts_with(['#', ';'])
}

/// Keys are one word. Else `password hunter=2` would put most of a password into a warning.
fn split(text: &str) -> Option<(&str, &str)> {
    let (key, value) = text.split_once(['=', ':'])?;
    let key = key.trim();
    let is_word = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    is_word.then(|| (key, value.trim()))
}

/// The text inside one pair of matching quotes, if there is such a pair.
pub(crate) fn unquote(value: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote))
}

/// The value without its comments, if it has any. One starts at a `#` or `;` that begins a word.
pub(crate) fn strip_comments(value: &str) -> Option<String> {
    fn cut(line: &str) -> &str {
        let mut marks = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
        marks.find(|before| before.is_empty() || before.ends_with(char::is_whitespace)).unwrap_or(line)
    }
    let stripped = value.split('\n').map(cut).collect::<Vec<_>>().join("\n");
    (stripped != value).then(|| stripped.trim().to_owned())
}

pub(crate) type Environment = BTreeMap<String, String>;

/// Everything that decides the settings, already read.
#[derive(Default)]
pub(crate) struct Input {
    pub files: Vec<Vec<Entry>>,
    pub environment: Environment,
    pub debug: bool,
}
