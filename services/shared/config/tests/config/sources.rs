use std::{fs, path::PathBuf};

use kuryr_config::{Config, Errors, Source, Sources};
use tempfile::{TempDir, tempdir};

use crate::{assert_has, password};

fn write(dir: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = dir.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

fn sources(paths: Vec<Source>) -> Sources {
    Sources { paths, program: "kuryr-daemon".into(), debug: false }
}

fn load_with(content: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Config, Errors> {
    let dir = tempdir().unwrap();
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    sources(vec![Source::File(write(&dir, "kuryr.conf", content))]).load_with(variables)
}

#[test]
fn files_and_directories_load_in_the_order_given() {
    let dir = tempdir().unwrap();
    let file = Source::File(write(&dir, "first", "[neutron_defaults]\nproject = first\nresource_tags = a,b"));
    write(&dir, "d/20.conf", "[neutron_defaults]\nproject = twenty");
    write(&dir, "d/10.conf", "[neutron_defaults]\nproject = ten\nresource_tags = c");
    write(&dir, "d/30.conf.bak", "not a configuration");
    write(&dir, "d/.#20.conf", "not a configuration");
    let directory = Source::Dir(dir.path().join("d"));

    let defaults = |paths| sources(paths).load_with([]).unwrap().neutron_defaults;
    let directory_last = defaults(vec![file.clone(), directory.clone()]);
    assert_eq!(directory_last.project.as_deref(), Some("twenty"));
    assert_eq!(directory_last.resource_tags, ["c"]);
    assert_eq!(defaults(vec![directory, file]).project.as_deref(), Some("first"));
}

#[test]
fn a_current_name_beats_an_old_one_only_within_a_file() {
    let dir = tempdir().unwrap();
    let both = Source::File(write(&dir, "a", "[neutron]\nusername = current\nuser_name = old"));
    let later = Source::File(write(&dir, "b", "[neutron]\nuser_name = later"));
    let username = |paths| sources(paths).load_with([]).unwrap().neutron.username.unwrap();
    assert_eq!(username(vec![both.clone()]), "current");
    assert_eq!(username(vec![both, later]), "later");
}

#[test]
fn a_missing_file_or_directory_is_fatal() {
    let dir = tempdir().unwrap();
    let paths = vec![Source::File(dir.path().join("a")), Source::Dir(dir.path().join("b"))];
    let errors = sources(paths).load().unwrap_err().to_string();
    assert_has(&errors, "/a: cannot read this file: No such file");
    assert_has(&errors, "/b: cannot read this directory: No such file");
}

#[test]
fn without_flags_the_project_file_and_then_the_program_file_are_sought() {
    let home = tempdir().unwrap();
    write(&home, ".kuryr-k8s/kuryr-k8s.conf", "[neutron]\nusername = project\nregion_name = project");
    write(&home, "kuryr-k8s.conf", "shadowed by the one above");
    write(&home, "kuryr-daemon.conf", "[neutron]\nusername = program");
    let config = sources(Vec::new()).load_with([("HOME".into(), home.path().display().to_string())]).unwrap();
    assert_eq!(config.neutron.username.as_deref(), Some("program"));
    assert_eq!(config.neutron.region_name.as_deref(), Some("project"));
}

#[test]
fn the_environment_beats_files_and_the_flag_beats_both() {
    let config =
        load_with("[neutron]\npassword = {password}", &[("OS_NEUTRON__PASSWORD", "a$$b \n")]).unwrap();
    assert_eq!(password(&config), "a$b ");
    assert_has(&config.effective(), "# environment variable OS_NEUTRON__PASSWORD\npassword = ****");

    let dir = tempdir().unwrap();
    let flagged = Sources { debug: true, ..sources(vec![Source::Dir(dir.path().into())]) };
    assert!(flagged.load_with([("OS_DEFAULT__DEBUG".into(), "false".into())]).unwrap().default.debug);
}

#[test]
fn problems_in_the_environment_name_the_variable() {
    let errors = load_with("", &[("OS_DEFAULT__DEBUG", "x")]).unwrap_err().to_string();
    assert_has(&errors, "environment variable OS_DEFAULT__DEBUG: [DEFAULT] debug: expected true or false");
    let config =
        load_with("", &[("OS_NEUTRON__PASWORD", "x"), ("OS_NOVA__X", "x"), ("OS_CLOUD", "x")]).unwrap();
    let expected =
        "environment variable OS_NEUTRON__PASWORD: unknown option, ignored; did you mean password?";
    assert_eq!(config.warnings, [expected]);
}

#[test]
fn api_root_falls_back_on_the_environment() {
    let variables = [
        ("K8S_API", "http://proxy:8080"),
        ("KUBERNETES_SERVICE_HOST", "fd00::1"),
        ("KUBERNETES_SERVICE_PORT_HTTPS", "6443"),
    ];
    let api_root = |text| load_with(text, &variables).unwrap().kubernetes.api_root.unwrap();
    assert_eq!(api_root("[kubernetes]\napi_root = https://written"), "https://written");
    assert_eq!(api_root(""), "http://proxy:8080");
    assert_eq!(api_root("[kubernetes]\napi_root = \"\""), "https://[fd00::1]:6443");
    let outside_a_pod = load_with("[kubernetes]\napi_root =", &[]).unwrap();
    assert_has(&outside_a_pod.warnings[0], "KUBERNETES_SERVICE_HOST is not set");
}

#[test]
fn the_log_file_is_joined_with_the_log_directory() {
    let log = |lines| load_with(format!("[DEFAULT]\n{lines}"), &[]).unwrap().default.log_file;
    assert_eq!(log(""), None);
    assert_eq!(log("log_dir = /log"), Some("/log/kuryr-daemon.log".into()));
    assert_eq!(log("log_dir = /log\nlog_file = a"), Some("/log/a".into()));
    assert_eq!(log("log_dir = /log\nlog_file = /a"), Some("/a".into()));
}

#[test]
fn utf16_is_read_and_other_encodings_matter_only_in_values() {
    let text = "\u{feff}[neutron]\r\npassword = gr\u{fc}n\r\n";
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
        assert_eq!(password(&load_with(bytes, &[]).unwrap()), "gr\u{fc}n");
    }
    assert_eq!(password(&load_with(b"# gr\xfcn\n[neutron]\npassword = p", &[]).unwrap()), "p");
    let errors = load_with(b"[neutron]\npassword = gr\xfcn", &[]).unwrap_err().to_string();
    assert_has(&errors, ":2: [neutron] password: expected text in UTF-8");
}

#[test]
fn a_file_may_have_one_mebibyte() {
    load_with("#".repeat(1 << 20), &[]).unwrap();
    let refusal = load_with("#".repeat((1 << 20) + 1), &[]).unwrap_err().to_string();
    assert!(refusal.contains("kuryr.conf: cannot read this file: it is larger than 1 MiB"), "{refusal}");
}
