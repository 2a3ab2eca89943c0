//! `kuryr doctor`, for the installation with other settings on top.

use serde_json::{Value, json};

use crate::{Json, command::kuryr, wait::Seen};

const OVERLAY: &str = "/data/kustomize/overlays/lab";

pub struct Findings(pub Vec<Value>);

pub fn with(settings: &str) -> Findings {
    let more = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&more, settings).unwrap();
    let files =
        format!("--config-file {OVERLAY}/kuryr.conf --config-file {OVERLAY}/credentials.conf --config-file");
    Findings(kuryr("doctor").words(&files).arg(more.path().display()).findings().1)
}

impl Findings {
    /// The finding of this check and result that has the words.
    pub fn find(&self, check: &str, result: &str, words: &str) -> Seen<&Value> {
        let fits = |it: &&Value| {
            it["check"] == check && it["result"] == result && it["details"].text().contains(words)
        };
        self.0
            .iter()
            .find(fits)
            .ok_or_else(|| format!("no {result} of {check} says {words:?}: {}", json!(self.0)))
    }
}
