//! The built plugin, called as a runtime calls it.

mod failures;
mod harness;
mod verbs;
