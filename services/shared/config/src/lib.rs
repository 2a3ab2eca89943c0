//! Reads `kuryr.conf` as oslo.config does, and checks every value before a service starts.
//!
//! ```text
//! sources ─> ini ─> select ─> expand ─> value ─> build ─> Config
//! ```
//!
//! One table, in `options`, defines every option. Parsing, [`Config::effective`], [`sample`] and the
//! reference in `docs/configuration.md` all derive from it. `feature` says what is built.

mod build;
mod controller;
mod derived;
mod driver;
mod expand;
mod feature;
mod ini;
mod options;
mod render;
mod report;
mod resolve;
mod secret;
mod section;
mod select;
mod settings;
mod sources;
mod value;

pub use driver::VifDriver;
pub use render::{reference, sample};
pub use report::Errors;
pub use secret::Secret;
pub use settings::*;
pub use sources::{Source, Sources};
pub use value::Ovsdb;
