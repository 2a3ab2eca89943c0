# shellcheck shell=bash
# What the scripts that prepare a host share: root, packages and the cache.

lab_home=${LAB_HOME:-/var/cache/kuryr-lab}
lab_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

step() { printf '==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

need_root() {
  ((EUID == 0)) || fail "run this as root, with sudo. The lab installs packages, keeps a cache in $lab_home,
and makes the namespaces, mounts and links in which OpenStack and Kubernetes run.
'cargo test' runs the tests that need neither root nor the lab."
}

# apt_install PACKAGE...: installs those that are missing.
apt_install() {
  local package missing=()
  command -v apt-get >/dev/null || fail "this needs a Debian-like system, to install: $*"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  step "Installing ${missing[*]}"
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
}

# cached DIR INPUTS CMD...: has CMD make DIR anew, unless DIR was made from the same INPUTS.
cached() {
  local dir=$1 stamp
  stamp=$(sha256sum <<<"$2")
  [[ ! -d $dir || $(cat "$dir.stamp" 2>/dev/null) != "$stamp" ]] || return 0
  mkdir -p "${dir%/*}"
  rm -f "$dir.stamp"
  "${@:3}"
  echo "$stamp" >"$dir.stamp"
}

# conda_create PREFIX SPEC...: replaces PREFIX with an environment of conda-forge packages.
conda_create() {
  step "Installing ${*:2} from conda-forge"
  rm -rf "$1"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
  else
    local venv
    venv=$(mktemp -d)
    apt_install python3-venv ca-certificates
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check 'py-rattler>=0.15,<1'
    "$venv/bin/python" "$lab_dir/conda_create.py" "$@"
    rm -rf "$venv"
  fi
}

# conda_tools NAME SPEC...: puts the programs of a cached conda-forge environment first on the PATH.
conda_tools() {
  cached "$lab_home/$1" "${*:2}" conda_create "$lab_home/$1" "${@:2}"
  PATH=$lab_home/$1/bin:$PATH
}
