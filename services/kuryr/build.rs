fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // See `platform.rs`.
    println!("cargo::rustc-link-arg-bin=kuryr=-Wl,--wrap=memcmp,--wrap=bcmp");
}
