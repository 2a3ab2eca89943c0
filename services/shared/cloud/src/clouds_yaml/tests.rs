use serde_json::{Value, json};

use super::*;

/// Of the cloud `a`, with these files in a usual folder.
fn options(files: &[(&str, &str)]) -> Result<Value> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    Ok(json!(Places { folders: vec![folder.path().into()], ..Places::default() }.load("a", None)?))
}

fn of_entry(entry: &str) -> Result<Value> {
    let profiles = "public-clouds: {p: {regions: [x, z], auth: {auth_url: 'http://{region_name}.test'}}}";
    options(&[("clouds.yaml", &format!("clouds: {{a: {{{entry}}}}}")), ("clouds-public.yaml", profiles)])
}

#[test]
fn each_form_means_what_it_does_to_the_openstack_client() {
    for (entry, pointer, expected) in [
        ("regions: [two, one], region_name: three", "/region_name", json!("two")),
        ("region-name: 'two,one'", "/region_name", json!("two")),
        ("region_name: 2", "/region_name", json!("2")),
        ("regions: [{name: two, values: {auth: {project_id: p}}}]", "/auth/project_id", json!("p")),
        ("auth: {tenant-name: t}", "/auth/project_name", json!("t")),
        ("tenant_id: t, auth: {project_id: p}", "/auth/project_id", json!("p")),
        ("project_name: top, auth: {project_name: inner}", "/auth/project_name", json!("top")),
        ("username: top, auth: {username: inner}", "/auth/username", json!("inner")),
        ("auth: {password: 007}", "/auth/password", json!("007")),
        ("default_domain: d", "/auth/user_domain_id", json!("d")),
        ("verify: No", "/verify", json!(false)),
        ("profile: p", "/auth/auth_url", json!("http://x.test")),
        ("cloud: p, region_name: z", "/auth/auth_url", json!("http://z.test")),
        ("profile: ovh, region_name: r, auth: {auth_url: u}", "/region_name", json!("r")),
    ] {
        assert_eq!(of_entry(entry).unwrap().pointer(pointer), Some(&expected), "{entry}");
    }
}

#[test]
fn what_cannot_be_followed_is_refused_by_its_key() {
    for (entry, key) in [
        ("profile: ovh", "profile is"),
        ("auth: {password: [hunter2]}", "for password"),
        ("regions: [{values: {}}]", "for regions"),
        ("auth: {auth_url: 'http://{zone}.test'}", "auth_url has"),
        ("verify: /ca.pem", "verify must"),
        ("region_name: one, load_balancer_region_name: two", "load_balancer_region_name must"),
    ] {
        let error = of_entry(entry).unwrap_err().to_string();
        assert!(error.contains(key) && !error.contains("hunter2"), "{entry}: {error}");
    }
}

#[test]
fn a_file_means_the_same_however_an_editor_saved_it() {
    let clean = "clouds:\n  a:\n    region_name: r\n    auth:\n      password: p\n";
    let merged = "base: &base {region_name: r, auth: {password: old}}\nclouds: {a: {<<: *base, auth: {password: p}}, b:}";
    let twice = clean.replace("    region_name: r", "    region_name: old\n    region_name: r");
    let expected = options(&[("clouds.yaml", clean)]).unwrap();
    assert_eq!(expected["auth"]["password"], "p");
    let windows = format!("\u{feff}{}", clean.replace('\n', " \r\n"));
    for text in [&windows, clean.trim_end(), &format!("---\n{clean}...\n"), merged, &twice] {
        assert_eq!(options(&[("clouds.yml", text)]).unwrap(), expected, "{text:?}");
    }
    let json = "{\n\t\"clouds\": {\"a\": {\"region_name\": \"r\", \"auth\": {\"password\": \"p\"}}}\n}";
    assert_eq!(options(&[("clouds.json", json)]).unwrap(), expected);
}

#[test]
fn secure_yaml_is_found_in_the_usual_folders_when_clouds_yaml_is_named() {
    let [usual, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(usual.path().join("secure.yaml"), "clouds: {a: {auth: {password: secure}}}").unwrap();
    let named = other.path().join("mine.yaml");
    let places =
        Places { folders: vec![usual.path().into()], clouds: Some(named.clone()), ..Places::default() };
    for (own, by_kuryr_conf) in [("", "secure"), ("password: own", "own")] {
        fs::write(&named, format!("clouds: {{a: {{auth: {{{own}}}}}}}")).unwrap();
        let password = |clouds_file| places.load("a", clouds_file).unwrap().auth.password.unwrap();
        assert_eq!([password(None), password(Some(&named))], ["secure", by_kuryr_conf]);
    }
}
