use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kuryr");
    println!("cargo::rerun-if-changed=kubelet");
    let files =
        ["agent", "ipam_port", "lb", "policy", "watcher"].map(|name| format!("kuryr/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    // Without the transport, the shim links no TLS.
    let generator = tonic_prost_build::configure().build_transport(false).btree_map(".");
    generator.clone().compile_fds(descriptors)?;
    // The watcher once more, to send objects as it keeps them.
    let encoded = PathBuf::from(env::var("OUT_DIR")?).join("encoded");
    fs::create_dir_all(&encoded)?;
    let server = generator.clone().out_dir(encoded).extern_path(".kuryr.v1", "crate");
    let server = server.extern_path(".kuryr.v1.SubscribeResponse", "crate::encoded::SubscribeResponse");
    server.compile_fds(protox::compile(["kuryr/v1/watcher.proto"], ["."])?)?;
    generator.compile_fds(protox::compile(["kubelet/pod_resources.proto"], ["."])?)?;
    Ok(())
}
