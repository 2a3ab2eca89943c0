//! The words that the other modules share.

pub mod class;
pub mod driver;
pub mod id;
pub mod lookup;
pub mod namespace;
pub mod network_name;
pub mod port;
pub mod settings;

pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}
