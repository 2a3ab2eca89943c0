//! Which CNI plugin the container runtime calls.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

#[derive(Debug, PartialEq)]
pub enum Plugin {
    None,
    Kuryr,
    /// It calls Kuryr's, once for each interface.
    Multus,
    /// With its file.
    Other(PathBuf),
}

/// Runtimes use the first file by name.
pub fn plugin(dir: &Path) -> Plugin {
    let files = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_config = |end: &OsStr| ["conf", "conflist", "json"].iter().any(|known| end == *known);
    let Some(first) = files.filter(|path| path.extension().is_some_and(is_config)).min() else {
        return Plugin::None;
    };
    let conf: serde_json::Value =
        serde_json::from_slice(&fs::read(&first).unwrap_or_default()).unwrap_or_default();
    let chain = conf["plugins"].as_array().into_iter().flatten().chain([&conf]);
    let known = chain.filter_map(|it| it["type"].as_str()).find_map(|name| match name {
        "kuryr-cni" | "kuryr_cni" => Some(Plugin::Kuryr),
        "multus" | "multus-shim" => Some(Plugin::Multus),
        _ => None,
    });
    known.unwrap_or(Plugin::Other(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_file_by_name_decides() {
        let dir = tempfile::tempdir().unwrap();
        let after = |name: &str, text: &str| {
            fs::write(dir.path().join(name), text).unwrap();
            plugin(dir.path())
        };
        assert_eq!(after("00-notes.txt", ""), Plugin::None);
        assert_eq!(after("10-kuryr.conflist", r#"{"plugins": [{"type": "kuryr-cni"}]}"#), Plugin::Kuryr);
        assert_eq!(after("20-other.conf", "{}"), Plugin::Kuryr);
        assert_eq!(after("05-cilium.conflist", "{}"), Plugin::Other(dir.path().join("05-cilium.conflist")));
        let multus = r#"{"type": "multus", "delegates": [{"type": "kuryr-cni"}]}"#;
        assert_eq!(after("00-multus.conf", multus), Plugin::Multus);
    }
}
