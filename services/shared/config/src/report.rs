//! Errors and warnings, each with the place that it concerns.

use std::{fmt, path::Path, sync::Arc};

/// Where a value comes from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Path(Arc<Path>),
    Line(Arc<Path>, usize),
    Environment(String),
    CommandLine,
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => write!(f, "{}", path.display()),
            Self::Line(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Environment(name) => write!(f, "environment variable {name}"),
            Self::CommandLine => f.write_str("command line"),
            Self::Default => f.write_str("default"),
        }
    }
}

/// Everything that is wrong with the configuration, one problem a line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Errors(Vec<String>);

/// Collects problems, so that one run shows them all.
#[derive(Default)]
pub(crate) struct Report {
    errors: Vec<(Origin, String)>,
    warnings: Vec<(Origin, String)>,
}

impl Report {
    pub fn error(&mut self, origin: &Origin, message: impl Into<String>) {
        self.errors.push((origin.clone(), message.into()));
    }

    pub fn warn(&mut self, origin: &Origin, message: impl Into<String>) {
        self.warnings.push((origin.clone(), message.into()));
    }

    /// Fails if there is an error. Warnings come along, as a misspelt key often explains one.
    pub fn check(&self) -> Result<(), Errors> {
        if self.errors.is_empty() {
            return Ok(());
        }
        let warnings = self.warnings().into_iter().map(|line| format!("{line} (warning)"));
        Err(Errors(lines(&self.errors).into_iter().chain(warnings).collect()))
    }

    pub fn warnings(&self) -> Vec<String> {
        lines(&self.warnings)
    }
}

fn lines(problems: &[(Origin, String)]) -> Vec<String> {
    let mut problems: Vec<_> = problems.iter().collect();
    problems.sort_by_key(|(origin, _)| origin);
    problems.dedup();
    let line = |(origin, message): &(Origin, String)| match origin {
        Origin::Default => message.clone(),
        _ => format!("{origin}: {message}"),
    };
    problems.into_iter().map(line).collect()
}

/// The most similar name, unless none is close enough to be a help.
pub(crate) fn nearest<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    names
        .map(|name| (strsim::normalized_damerau_levenshtein(&word, &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity >= 0.45)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
