use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = if env::var("CARGO_CFG_TARGET_ENDIAN")? == "big" { "bpfeb" } else { "bpfel" };
    // The loader needs -g for the maps' types. Later instruction sets need later kernels on arm64.
    let status = Command::new(&clang)
        .args(["-target", target, "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror", "-fno-strict-aliasing"])
        .args(["-fdebug-compilation-dir=.", "-c", "src/proxy.c", "-o"])
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("proxy.o"))
        .status()
        .map_err(|error| format!("cannot run {clang}: {error}; install clang, or name it in $CLANG"))?;
    if status.success() { Ok(()) } else { Err(format!("{clang} failed").into()) }
}
