//! Programs, run to their end or in the background.

use std::{
    fmt, fs,
    io::{Seek, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{
    parse,
    wait::{Seen, check, eventually},
};

/// Turns a hung program into a failed test.
const LIMIT_SECONDS: &str = "300";

#[derive(Clone)]
#[must_use]
pub struct Cmd {
    words: Vec<String>,
    input: String,
}

/// A command from words parted by white space. No shell reads it; [`Cmd::arg`] adds a word as it is.
pub fn cmd(line: &str) -> Cmd {
    Cmd { words: Vec::new(), input: String::new() }.words(line)
}

pub fn kubectl(line: &str) -> Cmd {
    cmd("kubectl").words(line)
}

/// The operator's program, with the administrator's kubeconfig.
pub fn kuryr(line: &str) -> Cmd {
    cmd("/data/bin/kuryr").words(line)
}

#[derive(Debug)]
pub struct Outcome {
    pub success: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Cmd {
    pub fn words(mut self, line: &str) -> Self {
        self.words.extend(line.split_whitespace().map(String::from));
        self
    }

    pub fn arg(mut self, word: impl ToString) -> Self {
        self.words.push(word.to_string());
        self
    }

    pub fn input(mut self, text: impl ToString) -> Self {
        self.input = text.to_string();
        self
    }

    pub fn outcome(&self) -> Outcome {
        let mut input = tempfile::tempfile().expect("a temporary file");
        input.write_all(self.input.as_bytes()).and_then(|()| input.rewind()).expect("a writable file");
        let output = Command::new("timeout").arg(LIMIT_SECONDS).args(&self.words).stdin(input).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run `{self}`: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        Outcome {
            success: output.status.success(),
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The output, if the program succeeds.
    pub fn attempt(&self) -> Seen<String> {
        let Outcome { success, stdout, stderr, .. } = self.outcome();
        if success { Ok(stdout) } else { Err(format!("`{self}` failed: {stdout}\n{stderr}")) }
    }

    #[track_caller]
    pub fn run(&self) -> String {
        match self.attempt() {
            Ok(output) => output,
            Err(failure) => panic!("{failure}"),
        }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        parse(&self.run())
    }

    /// The exit code and the list of one of `kuryr`'s commands that report findings.
    #[track_caller]
    pub fn findings(self) -> (i32, Vec<Value>) {
        let outcome = self.words("-o json").outcome();
        match (outcome.code, serde_json::from_str(&outcome.stdout)) {
            (Some(code), Ok(findings)) => (code, findings),
            _ => panic!("no findings: {outcome:?}"),
        }
    }

    /// Starts the program in a process group of its own. It dies with the calling thread at the latest.
    pub fn spawn(&self) -> Process {
        let log = NamedTempFile::new().expect("a temporary file");
        let sink = || log.as_file().try_clone().expect("a file descriptor");
        let child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL"])
            .args(&self.words)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(sink())
            .stderr(sink())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start `{self}`: {error}"));
        Process { name: self.to_string(), child, log }
    }
}

impl fmt::Display for Cmd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words.join(" "))
    }
}

/// A program in the background. Dropping it ends its process group, gracefully if it can.
#[must_use]
pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Both of its output streams so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("`{}` prints {text:?}", self.name), || {
            let log = self.log();
            check(log.contains(text), log)
        });
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn signal(&mut self, signal: &str) {
        // Once the child is reaped, its ID may belong to another process.
        if self.is_running() {
            cmd(&format!("kill -s {signal} -- -{}", self.child.id())).outcome();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal("TERM");
        let start = Instant::now();
        while self.is_running() && start.elapsed() < Duration::from_secs(15) {
            sleep(Duration::from_millis(20));
        }
        self.signal("KILL");
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
