# shellcheck shell=bash
# The set-up that the demo, the tests and CI share. It leaves the shell in the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
# shellcheck source=integration/lab/host.sh
. integration/lab/host.sh
lab=$PWD/integration/lab/lab
export LAB_SHARE=$PWD

install_rust() {
  local needed found
  needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin # sudo drops it
  found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || found=0
  printf '%s\n' "$needed" "$found" | sort --version-sort --check=quiet || conda_tools rust "rust=$needed"
}

prepare_host() {
  need_root
  apt_install ca-certificates clang gcc libc6-dev jq procps python3 util-linux
  install_rust
}

# while_lab_builds CMD...: the lab's build mostly waits for the network and the disk, so compile meanwhile.
while_lab_builds() {
  local builder
  "$lab" build >&2 &
  builder=$!
  if ! "$@"; then
    wait "$builder" || : # what it has built stays in the cache
    return 1
  fi
  wait "$builder"
}
