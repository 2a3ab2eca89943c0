//! Finds and reads the files and the environment.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{
    Config, Errors, build,
    ini::{self, Environment, Input},
    report::{Origin, Report},
    resolve, select,
};

const PROJECT: &str = "kuryr-k8s";
/// What a ConfigMap can hold.
const LARGEST_FILE: usize = 1 << 20;

/// A `--config-file` or `--config-dir` argument.
#[derive(Clone, Debug)]
pub enum Source {
    File(PathBuf),
    Dir(PathBuf),
}

/// What the command line says about the configuration.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// In command-line order. If there are none, the default places are searched.
    pub paths: Vec<Source>,
    /// The name under which the program runs, for the default search and the log file.
    pub program: String,
    /// `-d`.
    pub debug: bool,
}

impl Sources {
    /// Reads the files and the process's environment. Cheap enough to poll for new credentials.
    pub fn load(&self) -> Result<Config, Errors> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        self.load_with(env::vars_os().map(|(name, value)| (lossy(name), lossy(value))))
    }

    /// As [`load`](Self::load), with the given variables in place of the process's.
    pub fn load_with(&self, variables: impl IntoIterator<Item = (String, String)>) -> Result<Config, Errors> {
        let mut input =
            Input { files: Vec::new(), environment: variables.into_iter().collect(), debug: self.debug };
        let mut report = Report::default();
        for path in self.files(&input.environment, &mut report) {
            match read(&path) {
                Ok(bytes) => input.files.push(ini::parse(&path, &bytes, &mut report)),
                Err(error) => unreadable(&path, "file", &error, &mut report),
            }
        }
        interpret(&input, &self.program, report)
    }

    fn files(&self, environment: &Environment, report: &mut Report) -> Vec<PathBuf> {
        if self.paths.is_empty() {
            let found = search(&self.program, environment.get("HOME").map(Path::new));
            if found.is_empty() {
                let advice = "no configuration file was given or found; \
                    the usual one needs --config-file /etc/kuryr/kuryr.conf";
                report.warn(&Origin::Default, advice);
            }
            return found;
        }
        let mut files = Vec::new();
        for source in &self.paths {
            match source {
                Source::File(path) => files.push(path.clone()),
                Source::Dir(path) => match list(path) {
                    Ok(found) => files.extend(found),
                    Err(error) => unreadable(path, "directory", &error, report),
                },
            }
        }
        files
    }
}

impl Config {
    /// Reads one file's text, with no environment. Messages call it `kuryr.conf`.
    pub fn from_text(text: &str) -> Result<Config, Errors> {
        let mut report = Report::default();
        let files = vec![ini::parse(Path::new("kuryr.conf"), text.as_bytes(), &mut report)];
        interpret(&Input { files, ..Input::default() }, "", report)
    }
}

fn interpret(input: &Input, program: &str, mut report: Report) -> Result<Config, Errors> {
    let written = select::select(input, &mut report);
    let values = resolve::resolve(&written, &input.environment, &mut report);
    report.check()?;
    Ok(build::build(values, if program.is_empty() { "kuryr" } else { program }, report))
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match fs::File::open(path)?.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)? {
        0..=LARGEST_FILE => Ok(bytes),
        _ => Err(io::Error::other("it is larger than 1 MiB")),
    }
}

fn unreadable(path: &Path, what: &str, error: &io::Error, report: &mut Report) {
    report.error(&Origin::Path(path.into()), format!("cannot read this {what}: {error}"));
}

/// The project's file and then the program's, each from the first directory that has it.
fn search(program: &str, home: Option<&Path>) -> Vec<PathBuf> {
    let personal = home.into_iter().flat_map(|home| [home.join(format!(".{PROJECT}")), home.into()]);
    let dirs: Vec<PathBuf> = personal.chain([Path::new("/etc").join(PROJECT), "/etc".into()]).collect();
    let first = |name| dirs.iter().map(|dir| dir.join(format!("{name}.conf"))).find(|path| path.is_file());
    [PROJECT, program].into_iter().filter(|name| !name.is_empty()).filter_map(first).collect()
}

/// What the shell's `*.conf` gives: sorted, and without the hidden files that editors leave.
fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name();
        let bytes = name.as_encoded_bytes();
        if bytes.ends_with(b".conf") && !bytes.starts_with(b".") {
            files.push(dir.join(name));
        }
    }
    files.sort();
    Ok(files)
}
