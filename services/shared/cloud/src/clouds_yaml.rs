//! Finds and reads `clouds.yaml`, `secure.yaml` and `clouds-public.yaml`, as the `openstack` client does.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;

use self::entry::{BAD_VALUE, Entry};
use crate::error::{Error, Result};

use crate::options::{Auth, Delegation, Options};

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    clouds: Option<Entries>,
    #[serde(rename = "public-clouds")]
    profiles: Option<Entries>,
}

type Entries = BTreeMap<String, Option<Entry>>;

/// Where the client looks.
#[derive(Default)]
struct Places {
    folders: Vec<PathBuf>,
    clouds: Option<PathBuf>,
    secure: Option<PathBuf>,
    profiles: Option<PathBuf>,
    region: Option<String>,
}

/// The options of the cloud `name`, for `region` if there is one.
pub(crate) fn load(name: &str, clouds_file: Option<&Path>, region: Option<&str>) -> Result<Options> {
    let (home, site) = (path_in("HOME"), [Some("/etc/xdg".into()), Some("/etc".into())]);
    let user = [path_in("XDG_CONFIG_HOME"), home.as_ref().map(|home| home.join(".config"))];
    let folders = user.into_iter().chain(site).flatten().map(|folder| folder.join("openstack"));
    let places = Places {
        folders: [".".into()].into_iter().chain(folders).collect(),
        clouds: path_in("OS_CLIENT_CONFIG_FILE"),
        secure: path_in("OS_CLIENT_SECURE_FILE"),
        profiles: path_in("OS_CLIENT_VENDOR_FILE"),
        region: region.map(str::to_owned).or(env::var("OS_REGION_NAME").ok()).filter(|it| !it.is_empty()),
    };
    let mut options = places.load(name, clouds_file)?;
    for path in [&mut options.cacert, &mut options.cert, &mut options.key].into_iter().flatten() {
        if let (Some(home), Ok(rest)) = (&home, path.strip_prefix("~")) {
            *path = home.join(rest);
        }
    }
    Ok(options)
}

impl Places {
    fn load(&self, name: &str, clouds_file: Option<&Path>) -> Result<Options> {
        let folders = &self.folders;
        let path =
            clouds_file.map(Path::to_owned).or(self.clouds.clone()).or_else(|| find(folders, "clouds"));
        let path = path.ok_or_else(|| {
            Error::config(format!(
                "[neutron] cloud is {name:?}, but none of {folders:?} has a clouds.yaml; set [neutron] clouds_file"
            ))
        })?;
        let mut clouds = read(&path)?.clouds.unwrap_or_default();
        let (entry, beside) = (clouds.remove(name), Vec::from_iter(path.parent().map(Path::to_owned)));
        let is_whole = entry.iter().flatten().any(Entry::has_secret);
        let search = |stem, is_whole: bool| match clouds_file {
            // Secrets from elsewhere on the host only complete a login of kuryr.conf's own.
            Some(_) => find(&beside, stem).or_else(|| find(folders, stem).filter(|_| !is_whole)),
            None => find(folders, stem).or_else(|| find(&beside, stem)),
        };
        let secure = self.secure.clone().or_else(|| search("secure", is_whole));
        let secure = secure.map(|path| read(&path)).transpose()?;
        let secrets = secure.and_then(|file| file.clouds?.remove(name));
        if entry.is_none() && secrets.is_none() {
            let known = clouds.keys();
            return Err(Error::config(format!("{} has no cloud {name:?}; it has {known:?}", path.display())));
        }
        let mut entry = secrets.flatten().unwrap_or_default().over(entry.flatten().unwrap_or_default());
        let refusal = |why| Error::config(format!("{}: the cloud {name:?}: {why}", path.display()));
        if let Some((key, profile)) = entry.profile() {
            let profiles = self.profiles.clone().or_else(|| search("clouds-public", false));
            let profiles = profiles.map(|path| read(&path)).transpose()?;
            match profiles.and_then(|file| file.profiles?.remove(profile)?) {
                Some(profile) => entry = entry.with_profile(profile),
                None if entry.is_located() => {}
                None => {
                    return Err(refusal(format!(
                        "{key} is {profile:?}, which no clouds-public.yaml defines, and Kuryr has none built in; \
                         add auth_url and region_name, which `openstack configuration show` prints"
                    )));
                }
            }
        }
        entry.options(self.region.as_deref()).map_err(refusal)
    }
}

/// Contents by name.
type Files = Vec<(&'static str, Vec<u8>)>;

/// The application credential in a file that `export` has made.
pub fn exported(name: &str, path: &Path) -> Option<Delegation> {
    let auth = read(path).ok()?.clouds?.remove(name)??.options(None).ok()?.auth;
    Some(Delegation { id: auth.application_credential_id?, secret: auth.application_credential_secret? })
}

/// The files that hold just this cloud's login, or `instead`, for a process that has them in `folder`.
pub fn export(
    name: &str,
    clouds_file: Option<&Path>,
    folder: &Path,
    instead: Option<Delegation>,
) -> Result<Files> {
    let (mut options, mut files) = (load(name, clouds_file, None)?, Vec::new());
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

fn find(folders: &[PathBuf], stem: &str) -> Option<PathBuf> {
    let names =
        |folder: &PathBuf| ["yaml", "yml", "json"].map(|suffix| folder.join(stem).with_extension(suffix));
    folders.iter().flat_map(names).find(|path| path.is_file())
}

fn read(path: &Path) -> Result<File> {
    let text = fs::read_to_string(path)
        .map_err(|error| Error::config(format!("cannot read {}: {error}", path.display())))?;
    let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let file: Option<File> = serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
        // The parser's own message quotes the text around the mistake, which may be a password.
        let place = error.location().map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
        let cause = match error.without_snippet() {
            serde_saphyr::Error::Message { msg, .. } if msg.starts_with(BAD_VALUE) => msg,
            _ => "not valid YAML, or a value of the wrong type",
        };
        Error::config(format!("{}{place}: {cause}", path.display()))
    })?;
    Ok(file.unwrap_or_default())
}
