//! What commands show: tables for people, JSON for scripts, and progress on a terminal.

use std::{
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write, stdin, stdout},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::cli::Output;

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

impl Output {
    pub fn show<T: Serialize + ?Sized>(self, value: &T, for_people: impl FnOnce() -> String) -> Result<()> {
        print(&match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Table => for_people(),
        })
    }
}

/// Names and messages are users' text, and must not steer the terminal.
pub fn plain(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(shown).collect()
}

/// As kubectl's.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}

/// On standard error, if that is a terminal. It goes when it is dropped.
pub fn progress(what: &'static str, steps: usize) -> ProgressBar {
    let template = if steps > 0 { "{msg} [{wide_bar}] {pos}/{len}, {eta} left" } else { "{spinner} {msg}" };
    let style = ProgressStyle::with_template(template).expect("a fixed template").progress_chars("=> ");
    let bar = ProgressBar::new(steps as u64).with_style(style).with_message(what);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar.with_finish(ProgressFinish::AndClear)
}

/// False where there is nobody to ask.
pub fn is_confirmed(question: &str) -> Result<bool> {
    let mut answer = String::new();
    if stdin().is_terminal() {
        eprint!("{question} Type yes: ");
        stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim() == "yes")
}

/// Says what is to be done, and lets it be done only if the operator has agreed.
#[derive(Clone, Copy)]
pub struct Consent(pub bool);

impl Consent {
    pub fn to_remove(self, what: impl Display) -> Result<bool> {
        self.say(["would remove", "removing"], what)
    }

    pub fn to_write(self, what: impl Display) -> Result<bool> {
        self.say(["would write", "writing"], what)
    }

    fn say(self, verbs: [&str; 2], what: impl Display) -> Result<bool> {
        print(&format!("{} {what}\n", verbs[usize::from(self.0)])).map(|()| self.0)
    }
}

/// The exit codes of the original's `upgrade check`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Verdict {
    Success = 0,
    Warning = 1,
    Failure = 2,
}

/// One result of `doctor` or `upgrade check`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub result: Verdict,
    pub details: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
    /// What it is about, one by one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<String>,
}

impl Finding {
    pub fn new(result: Verdict, details: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check: "", result, details: details.into(), fix: fix.into(), items: Vec::new() }
    }

    pub fn success(details: impl Into<String>) -> Self {
        Self::new(Verdict::Success, details, "")
    }

    pub fn warning(details: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Verdict::Warning, details, fix)
    }

    pub fn failure(details: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Verdict::Failure, details, fix)
    }

    /// For a service's message, in which the fix follows the first semicolon.
    pub fn of_problem(problem: String) -> Self {
        let (details, fix) = problem.split_once("; ").unwrap_or((&problem, ""));
        Self::failure(details, fix)
    }

    pub fn about(self, items: Vec<String>) -> Self {
        Self { items, ..self }
    }

    /// What follows the details, a line each.
    pub fn notes(&self) -> Vec<String> {
        const SHOWN: usize = 30;
        let rest =
            self.items.len().checked_sub(SHOWN + 1).map(|rest| format!("and {} more; see -o json", rest + 1));
        let items = self.items.iter().take(SHOWN).cloned().chain(rest).map(|item| format!("- {item}"));
        let fix = (!self.fix.is_empty()).then(|| format!("Fix: {}", self.fix));
        items.chain(fix).map(|line| plain(&line)).collect()
    }
}

pub fn exit_code(findings: &[Finding]) -> ExitCode {
    ExitCode::from(findings.iter().map(|finding| finding.result as u8).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_move_the_cursor_or_add_a_row() {
        let table = super::table(["NAME"], [["a\x1b[2J\nb \"\u{e9}\"".into()]]);
        assert_eq!(table, "NAME\na\\u{1b}[2J\\nb \"\u{e9}\"\n");
    }
}
