//! What becomes of a connection at each step, and in all. No I/O.

use std::fmt;

use serde::Serialize;

use super::ends::End;
use crate::terminal::plain;

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub stage: &'static str,
    /// `None` if that cannot be told.
    pub passes: Option<bool>,
    pub details: String,
    /// What a pod's groups do, where its policies have the word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub neutron: Option<Check>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub agrees: bool,
    pub details: String,
}

/// What one port's security groups do.
pub struct Filtered {
    pub stage: &'static str,
    pub allows: bool,
    pub details: String,
    pub fix: String,
}

impl Step {
    fn new(stage: &'static str, passes: Option<bool>, details: impl Into<String>) -> Self {
        Self { stage, passes, details: details.into(), neutron: None, fix: String::new() }
    }

    pub fn passes(stage: &'static str, details: impl Into<String>) -> Self {
        Self::new(stage, Some(true), details)
    }

    pub fn unknown(stage: &'static str, details: impl Into<String>) -> Self {
        Self::new(stage, None, details)
    }

    pub fn stops(stage: &'static str, details: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..Self::new(stage, Some(false), details) }
    }

    /// The packet obeys the groups.
    pub fn checked_against(mut self, groups: Filtered) -> Self {
        let agrees = self.passes == Some(groups.allows);
        if !agrees {
            self.fix = "see `kuryr status`; `kuryr sweep` restores Kuryr's groups. A pod that no policy isolates has \
                        the rules of pod_security_groups, or of the groups that it has chosen".into();
        }
        Self { passes: Some(groups.allows), neutron: Some(Check { agrees, details: groups.details }), ..self }
    }

    pub fn cause(&self) -> String {
        let groups = self.neutron.as_ref().filter(|it| !it.agrees);
        format!("{}: {}", self.stage, groups.map_or(&self.details, |it| &it.details))
    }
}

impl From<Filtered> for Step {
    fn from(Filtered { stage, allows, details, fix }: Filtered) -> Self {
        if allows {
            Self::passes(stage, format!("allowed by {details}"))
        } else {
            Self::stops(stage, format!("denied, as {details}"), fix)
        }
    }
}

/// The way to one backend.
#[derive(Serialize)]
pub struct Leg {
    pub to: String,
    pub port: u32,
    pub steps: Vec<Step>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Way {
    from: String,
    to: String,
    port: String,
    /// allowed, partly allowed or denied.
    verdict: &'static str,
    /// The first thing that stops a packet.
    pub stopped_by: Option<Step>,
    /// Those before it has a backend.
    pub steps: Vec<Step>,
    pub legs: Vec<Leg>,
    pub notes: Vec<String>,
}

impl Way {
    pub fn new(from: &End, to: &str, port: String, steps: Vec<Step>) -> Self {
        Self {
            from: from.to_string(),
            to: to.into(),
            port,
            verdict: "",
            stopped_by: None,
            steps,
            legs: Vec::new(),
            notes: Vec::new(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().chain(self.legs.iter().flat_map(|leg| &leg.steps))
    }

    pub fn concluded(mut self) -> Self {
        let is_open = |steps: &[Step]| steps.iter().all(|step| step.passes != Some(false));
        let stopped_by = self.all().find(|step| step.passes == Some(false)).cloned();
        self.verdict = match () {
            () if stopped_by.is_none() => "allowed",
            () if is_open(&self.steps) && self.legs.iter().any(|leg| is_open(&leg.steps)) => "partly allowed",
            () => "denied",
        };
        Self { stopped_by, ..self }
    }

    pub fn has_neutron_s_consent(&self) -> bool {
        self.all().flat_map(|step| &step.neutron).all(|check| check.agrees)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines = |steps: &[Step]| {
            Vec::from_iter(steps.iter().flat_map(|step| {
                let check = |it: &Check| {
                    format!("  Neutron {}: {}", if it.agrees { "agrees" } else { "disagrees" }, it.details)
                };
                [format!("{}: {}", step.stage, step.details)]
                    .into_iter()
                    .chain(step.neutron.as_ref().map(check))
            }))
        };
        let mut all = vec![format!("{} to {} on {}: {}", self.from, self.to, self.port, self.verdict)];
        all.extend(lines(&self.steps));
        for leg in &self.legs {
            all.extend(
                (!self.steps.is_empty())
                    .then(|| [String::new(), format!("To {} on {}:", leg.to, leg.port)])
                    .into_iter()
                    .flatten(),
            );
            all.extend(lines(&leg.steps));
        }
        if let Some(step) = &self.stopped_by {
            all.extend([String::new(), format!("Stopped by {}", step.cause())]);
            all.extend(
                format!("Fix: {}", step.fix).lines().map(String::from).filter(|_| !step.fix.is_empty()),
            );
        }
        all.extend(self.notes.iter().flat_map(|note| [String::new(), note.clone()]));
        all.iter().try_for_each(|line| writeln!(f, "{}", plain(line)))
    }
}
