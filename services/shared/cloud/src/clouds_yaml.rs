//! Finds and reads `clouds.yaml` and `secure.yaml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;

use crate::error::{Error, Result};

use crate::options::{Auth, Delegation, Options};

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    clouds: BTreeMap<String, Options>,
}

/// The options of the cloud `name`, with those of `secure.yaml` on top.
pub(crate) fn load(name: &str, clouds_file: Option<&Path>) -> Result<Options> {
    let named = clouds_file.map(Path::to_owned).or_else(|| path_in("OS_CLIENT_CONFIG_FILE"));
    // Beside a named file only: secrets from elsewhere on the host belong to another clouds.yaml.
    let folders = match &named {
        Some(path) => path.parent().map(Path::to_owned).into_iter().collect(),
        None => standard_folders(),
    };
    let path = named.or_else(|| find(&folders, "clouds")).ok_or_else(|| {
        Error::config(format!(
            "[neutron] cloud is {name:?}, but none of {folders:?} has a clouds.yaml; set [neutron] clouds_file"
        ))
    })?;
    let mut clouds = read(&path)?.clouds;
    let options = clouds.remove(name).ok_or_else(|| {
        Error::config(format!("{} has no cloud {name:?}; it has {:?}", path.display(), clouds.keys()))
    })?;
    let secrets = match path_in("OS_CLIENT_SECURE_FILE").or_else(|| find(&folders, "secure")) {
        Some(path) => read(&path)?.clouds.remove(name),
        None => None,
    };
    Ok(secrets.unwrap_or_default().over(options))
}

/// Contents by name.
type Files = Vec<(&'static str, Vec<u8>)>;

/// The application credential in a file that `export` has made.
pub fn exported(name: &str, path: &Path) -> Option<Delegation> {
    let auth = read(path).ok()?.clouds.remove(name)?.auth;
    Some(Delegation { id: auth.application_credential_id?, secret: auth.application_credential_secret? })
}

/// The files that hold just this cloud's login, or `instead`, for a process that has them in `folder`.
pub fn export(
    name: &str,
    clouds_file: Option<&Path>,
    folder: &Path,
    instead: Option<Delegation>,
) -> Result<Files> {
    let (mut options, mut files) = (load(name, clouds_file)?, Vec::new());
    if let Some(Delegation { id, secret }) = instead {
        options.auth_type = Some("v3applicationcredential".into());
        options.auth = Auth {
            auth_url: options.auth.auth_url,
            application_credential_id: Some(id),
            application_credential_secret: Some(secret),
            ..Auth::default()
        };
    }
    for (file, path) in
        [("ca.crt", &mut options.cacert), ("tls.crt", &mut options.cert), ("tls.key", &mut options.key)]
    {
        let Some(path) = path else { continue };
        let unreadable = |error| Error::config(format!("cannot read {}: {error}", path.display()));
        files.push((file, fs::read(&path).map_err(unreadable)?));
        *path = folder.join(file);
    }
    // JSON is YAML too.
    let clouds = format!("{:#}\n", serde_json::json!({"clouds": {name: options}}));
    files.push(("clouds.yaml", clouds.into_bytes()));
    Ok(files)
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn standard_folders() -> Vec<PathBuf> {
    let user = path_in("XDG_CONFIG_HOME").or_else(|| Some(path_in("HOME")?.join(".config")));
    let folders = [Some(".".into()), user.map(|user| user.join("openstack")), Some("/etc/openstack".into())];
    folders.into_iter().flatten().collect()
}

fn find(folders: &[PathBuf], stem: &str) -> Option<PathBuf> {
    let names = |folder: &PathBuf| ["yaml", "yml"].map(|suffix| folder.join(stem).with_extension(suffix));
    folders.iter().flat_map(names).find(|path| path.is_file())
}

fn read(path: &Path) -> Result<File> {
    let text = fs::read_to_string(path)
        .map_err(|error| Error::config(format!("cannot read {}: {error}", path.display())))?;
    let file: Option<File> = serde_saphyr::from_str(&text).map_err(|error| {
        // The parser's own message quotes the text around the mistake, which may be a password.
        let place = error.location().map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
        Error::config(format!("{}{place}: not valid YAML, or a value of the wrong type", path.display()))
    })?;
    Ok(file.unwrap_or_default())
}
