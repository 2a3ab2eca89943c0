//! Kuryr under the lab profile `namespaces`, seen from outside. `integration/test` runs these.
//!
//! A network takes seconds to make, so each test covers several related points. Tests look only at their own
//! namespaces: what earlier ones and the profile `flat` have left may still be on its way out.

mod addresses;
mod bandwidth;
mod clouds;
mod commands;
mod doctor;
mod exposure;
mod hostile;
mod interfaces;
mod interruptions;
mod life_cycle;
mod monitoring;
mod networks;
mod operating;
mod policy;
mod refusals;
mod safe_defaults;
mod tenants;
mod with_settings;
