mod controller;
mod generated;
mod guides;
mod properties;
mod services;
mod sources;
mod syntax;
mod values;

use kuryr_config::Config;

const ID: &str = "3d2f6c1a-8b4e-4f7a-9c5d-1e2f3a4b5c6d";

#[track_caller]
fn load(text: &str) -> Config {
    Config::from_text(text).unwrap_or_else(|errors| panic!("{errors}"))
}

#[track_caller]
fn refusal(text: &str) -> String {
    Config::from_text(text).expect_err(text).to_string()
}

/// The effective settings without their origins.
fn settings(config: &Config) -> Vec<String> {
    config.effective().lines().filter(|line| !line.starts_with('#')).map(String::from).collect()
}

fn password(config: &Config) -> &str {
    config.neutron.password.as_ref().expect("a password").expose()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
