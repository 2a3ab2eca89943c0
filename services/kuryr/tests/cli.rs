//! The commands that need no cluster, run as a user runs them.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

/// Whether it succeeded, then what it printed and what it complained of.
fn run(program: impl AsRef<Path>, dir: &Path, args: &str) -> (bool, String, String) {
    let output =
        Command::new(program.as_ref()).args(args.split(' ')).current_dir(dir).env_clear().output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

const KURYR: &str = env!("CARGO_BIN_EXE_kuryr");

#[test]
fn check_config_hides_secrets_and_suggests_the_nearest_name() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(
        dir.path().join("k.conf"),
        "[neutron]\npassword = hunter2\n[vif_pool]\nports_pool_mim = 3\nports_pool_max = 9\n",
    )
    .unwrap();
    let (ok, settings, warnings) = run(KURYR, dir.path(), "check-config --config-file k.conf");
    assert!(ok && settings.contains("ports_pool_max = 9"), "{settings}{warnings}");
    assert!(warnings.contains("k.conf:4") && warnings.contains("ports_pool_min"), "{warnings}");
    assert!(!(settings + &warnings).contains("hunter2"));
}

#[test]
fn the_original_s_programs_refuse_a_placeholder_by_file_and_line() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("k.conf"), "[neutron_defaults]\nproject = {id_of_project}\n").unwrap();
    for program in [env!("CARGO_BIN_EXE_kuryr-k8s-controller"), env!("CARGO_BIN_EXE_kuryr-daemon")] {
        let (ok, _, error) = run(program, dir.path(), "--config-file k.conf -d");
        assert!(!ok && error.contains("k.conf:2") && error.contains("{id_of_project}"), "{error}");
    }
}

#[test]
fn install_cni_needs_the_plugin_beside_it_and_can_run_twice() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let kuryr = dir.path().join("kuryr");
    fs::hard_link(KURYR, &kuryr).unwrap();
    let install =
        |more: &str| run(&kuryr, dir.path(), &format!("install-cni --bin-dir bin --conf-dir net.d{more}"));
    assert!(install("").2.contains("install kuryr-cni beside kuryr"));
    assert!(!dir.path().join("net.d").exists());

    fs::write(dir.path().join("kuryr-cni"), "plugin").unwrap();
    assert_eq!(
        install("").1,
        "installed bin/kuryr-cni\ninstalled bin/loopback\ninstalled net.d/10-kuryr.conflist\n"
    );
    assert_eq!(fs::metadata(dir.path().join("bin/kuryr-cni")).unwrap().permissions().mode() & 0o777, 0o755);
    fs::write(dir.path().join("bin/loopback"), "another's").unwrap();
    assert_eq!(install("").1.matches("is up to date").count(), 2);
    assert_eq!(fs::read(dir.path().join("bin/loopback")).unwrap(), b"another's");

    fs::write(dir.path().join("other.json"), r#"{"plugins": [{"type": "ptp"}]}"#).unwrap();
    assert!(install(" --conf other.json").2.contains("other.json: expected a list"));
}
