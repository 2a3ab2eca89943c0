//! The committed sample and reference follow the table of options.

use std::{env, fs, path::PathBuf};

use kuryr_config::{reference, sample};

use crate::{load, refusal, settings};

const DOC: &str = "docs/configuration.md";

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../..").join(name)
}

fn assert_current(name: &str, expected: &str) {
    if env::var_os("KURYR_REGENERATE").is_some() {
        fs::write(path(name), expected).unwrap();
    }
    let current = fs::read_to_string(path(name)).is_ok_and(|committed| committed == expected);
    assert!(current, "{name} is out of date; run: KURYR_REGENERATE=1 cargo test -p kuryr-config");
}

#[test]
fn the_committed_sample_is_current() {
    assert_current("etc/kuryr.conf.sample", &sample());
}

#[test]
fn the_documentation_is_current_and_its_examples_are_true() {
    let doc = fs::read_to_string(path(DOC)).unwrap();
    let (prose, _) = doc.split_once("-->\n").expect("the comment that ends the written part");
    assert_current(DOC, &format!("{prose}-->\n\n{}", reference()));

    let block = |fence| prose.split_once(fence).unwrap().1.split_once("\n```").unwrap().0;
    load(block("```ini\n")).require_controller().unwrap();
    let bad = "[DEFAULT]\nuse_syslog = true\n\n\
        [neutron_defaults]\nproject = {id_of_project}\npod_subnt = x";
    assert_eq!(refusal(bad), block("```text\n"));
}

#[test]
fn the_sample_shows_the_real_defaults() {
    let defaults = settings(&load(""));
    assert_eq!(settings(&load(&sample())), defaults);

    let sample = sample();
    let lines = sample.lines().filter(|line| !line.starts_with("# ") && !line.ends_with('='));
    let uncommented = load(&lines.map(|line| line.trim_start_matches('#')).collect::<Vec<_>>().join("\n"));
    assert_eq!(uncommented.warnings, [""; 0]);
    // Whether the service account's files apply by default depends on where the test runs.
    let comparable = |lines: Vec<String>| lines.into_iter().filter(|line| !line.contains("serviceaccount"));
    assert!(comparable(settings(&uncommented)).eq(comparable(defaults)));
}

#[test]
fn every_option_of_the_sample_can_be_left_empty_or_is_refused_at_its_line() {
    let mut section = "";
    let sample = sample();
    for line in sample.lines() {
        if line.starts_with('[') {
            section = line;
        } else if let Some((key, _)) = line.split_once(" =").filter(|_| !line.starts_with("# ")) {
            let key = &key[1..];
            match kuryr_config::Config::from_text(&format!("{section}\n{key} =")) {
                Ok(config) => assert!(config.effective().contains(&format!("{key} =\n")), "{key}"),
                Err(errors) => {
                    crate::assert_has(&errors.to_string(), &format!(":2: {section} {key}: expected"))
                }
            }
        }
    }
}
