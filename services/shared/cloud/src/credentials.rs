//! Turns login options into what Keystone is sent.

use serde_json::{Value, json};

use crate::Error;
use crate::options::Auth;

/// It has no `Debug`, because it holds secrets.
#[derive(PartialEq)]
pub(crate) enum Credentials {
    /// The body of a request for a token.
    Request(Value),
    /// A token given with no scope. It is used as it is, as Keystone would exchange it for an unscoped one.
    Token(String),
}

impl Credentials {
    pub fn new(auth_type: Option<&str>, auth: &Auth) -> Result<Credentials, Error> {
        let (method, proof, scope) = match auth_type.unwrap_or_else(|| implied_type(auth)) {
            "password" | "v3password" => {
                let mut user = user(auth)?;
                user["password"] = required(&auth.password, "password")?.into();
                ("password", json!({ "user": user }), scope(auth))
            }
            "token" | "v3token" => {
                let token = required(&auth.token, "token")?;
                match scope(auth) {
                    None => return Ok(Credentials::Token(token.to_owned())),
                    scope => ("token", json!({ "id": token }), scope),
                }
            }
            // An application credential carries its scope, and Keystone refuses another.
            "v3applicationcredential" => ("application_credential", application_credential(auth)?, None),
            other => {
                return Err(Error::config(format!(
                    "auth_type {other:?} is not supported; use password, token or v3applicationcredential"
                )));
            }
        };
        let mut body = json!({ "auth": { "identity": { "methods": [method], method: proof } } });
        if let Some(scope) = scope {
            body["auth"]["scope"] = scope;
        }
        Ok(Credentials::Request(body))
    }
}

fn implied_type(auth: &Auth) -> &'static str {
    match (&auth.application_credential_secret, &auth.password, &auth.token) {
        (Some(_), _, _) => "v3applicationcredential",
        (None, None, Some(_)) => "token",
        _ => "password",
    }
}

fn application_credential(auth: &Auth) -> Result<Value, Error> {
    let secret = required(&auth.application_credential_secret, "application_credential_secret")?;
    Ok(match (&auth.application_credential_id, &auth.application_credential_name) {
        (Some(id), _) => json!({ "id": id, "secret": secret }),
        (None, Some(name)) => json!({ "name": name, "user": user(auth)?, "secret": secret }),
        (None, None) => return Err(missing("application_credential_id or application_credential_name")),
    })
}

fn user(auth: &Auth) -> Result<Value, Error> {
    let domain = id_or_name(&auth.user_domain_id, &auth.user_domain_name);
    in_domain(&auth.user_id, &auth.username, domain, auth).ok_or_else(|| missing("username or user_id"))
}

/// The narrowest scope that is given.
fn scope(auth: &Auth) -> Option<Value> {
    let project_domain = id_or_name(&auth.project_domain_id, &auth.project_domain_name);
    if let Some(trust) = &auth.trust_id {
        Some(json!({ "OS-TRUST:trust": { "id": trust } }))
    } else if let Some(project) = in_domain(&auth.project_id, &auth.project_name, project_domain, auth) {
        Some(json!({ "project": project }))
    } else if let Some(domain) = id_or_name(&auth.domain_id, &auth.domain_name) {
        Some(json!({ "domain": domain }))
    } else {
        auth.system_scope.as_ref().map(|system| json!({ "system": { system: true } }))
    }
}

/// A user or a project. A name is unique only within a domain: its own, else `domain_*`, else the default.
fn in_domain(id: &Option<String>, name: &Option<String>, own: Option<Value>, auth: &Auth) -> Option<Value> {
    let mut named = id_or_name(id, name)?;
    if id.is_none() {
        let domain = own.or_else(|| id_or_name(&auth.domain_id, &auth.domain_name));
        named["domain"] = domain.unwrap_or_else(|| json!({ "id": "default" }));
    }
    Some(named)
}

fn id_or_name(id: &Option<String>, name: &Option<String>) -> Option<Value> {
    id.as_ref().map(|id| json!({ "id": id })).or_else(|| name.as_ref().map(|name| json!({ "name": name })))
}

pub(crate) fn required<'a>(value: &'a Option<String>, option: &str) -> Result<&'a str, Error> {
    value.as_deref().ok_or_else(|| missing(option))
}

fn missing(option: &str) -> Error {
    Error::config(format!(
        "cannot log in to Keystone without {option}; set it in [neutron] or in clouds.yaml"
    ))
}
