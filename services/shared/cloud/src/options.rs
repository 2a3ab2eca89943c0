//! The options of one source, in the shape of a `clouds.yaml` entry, and how sources combine.
//!
//! Nothing here implements `Debug`, because it holds secrets.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize)]
pub(crate) struct Options {
    pub auth_type: Option<String>,
    pub auth: Auth,
    pub region_name: Option<String>,

    pub interface: Option<String>,
    pub network_endpoint_override: Option<String>,
    pub cacert: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub verify: Option<bool>,
    pub insecure: Option<bool>,
    pub api_timeout: Option<f64>,
}

/// What logs in with an application credential.
#[derive(Default, Deserialize)]
pub struct Delegation {
    pub id: String,
    pub(crate) secret: String,
}

/// Each has the same name in `[neutron]`, where the secrets have a type of their own.
macro_rules! auth {
    ($($plain:ident),+; secrets: $($secret:ident),+) => {
        #[derive(Default, Serialize)]
        pub(crate) struct Auth {
            $(pub $plain: Option<String>,)+
            $(pub $secret: Option<String>,)+
        }

        impl Auth {
            pub const KEYS: &[&str] = &[$(stringify!($plain),)+ $(stringify!($secret),)+];

            pub fn with(value_of: impl Fn(&str) -> Option<String>) -> Auth {
                Auth {
                    $($plain: value_of(stringify!($plain)),)+
                    $($secret: value_of(stringify!($secret)),)+
                }
            }
        }

        impl From<&kuryr_config::Neutron> for Auth {
            fn from(section: &kuryr_config::Neutron) -> Auth {
                Auth {
                    $($plain: section.$plain.clone(),)+
                    $($secret: section.$secret.as_ref().map(|secret| secret.expose().to_owned()),)+
                }
            }
        }
    };
}

auth! {
    auth_url, username, user_id, user_domain_name, user_domain_id, project_name, project_id,
    project_domain_name, project_domain_id, domain_name, domain_id, system_scope, trust_id,
    application_credential_id, application_credential_name;
    secrets: password, token, application_credential_secret
}

/// Takes each group of fields from `$under` if `$over` sets none of them. The fields of a group say the same
/// thing in different ways, so a name written above must also displace an ID written below.
macro_rules! fill {
    ($over:expr, $under:expr; $([$($field:ident),+])+) => {
        $(if $($over.$field.is_none())&&+ {
            $($over.$field = $under.$field;)+
        })+
    };
}

impl Options {
    /// These options, with what they leave open taken from `under`.
    pub fn over(mut self, under: Options) -> Options {
        fill!(self, under;
            [auth_type] [region_name] [interface] [network_endpoint_override]
            [cacert] [cert] [key] [verify, insecure] [api_timeout]);
        fill!(self.auth, under.auth;
            [auth_url] [username, user_id] [password] [token] [user_domain_name, user_domain_id]
            [project_name, project_id, trust_id, system_scope] [project_domain_name, project_domain_id]
            [domain_name, domain_id]
            [application_credential_id, application_credential_name] [application_credential_secret]);
        self
    }
}

impl From<&kuryr_config::Neutron> for Options {
    fn from(section: &kuryr_config::Neutron) -> Options {
        let (auth, section) = (section.into(), section.clone());
        Options {
            auth_type: section.auth_type,
            auth,
            region_name: section.region_name,
            interface: section.endpoint_type,
            network_endpoint_override: section.endpoint_override,
            cacert: section.cafile,
            cert: section.certfile,
            key: section.keyfile,
            verify: None,
            insecure: section.insecure.then_some(true),
            api_timeout: section.timeout.map(|timeout| timeout.as_secs_f64()),
        }
    }
}
