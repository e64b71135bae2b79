#!/usr/bin/env bash
# Installs what the build and the tests need, and compiles RocksDB once for this machine. Safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$HOME/.cargo/bin:$PATH"
cache="${XDG_CACHE_HOME:-$HOME/.cache}/hearth"

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Prints the Debian name of each package that is missing.
missing_packages() {
  command -v g++ >/dev/null || echo g++
  command -v curl >/dev/null || echo curl
  [ -d /etc/ssl/certs ] || echo ca-certificates
  # RocksDB's bindings are generated with libclang and its built-in headers.
  { compgen -G '/usr/lib*/libclang.so*' || compgen -G '/usr/lib/llvm-*/lib/libclang.so'; } >/dev/null ||
    [ -n "${LIBCLANG_PATH:-}" ] || echo libclang-dev
  # Hearth's protobuf files and etcd-client's are compiled with protoc.
  command -v protoc >/dev/null || [ -n "${PROTOC:-}" ] || printf '%s\n' protobuf-compiler libprotobuf-dev
  for option in "$@"; do
    case "$option" in
    --python) python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv ;;
    --rdma) pkg-config --exists libibverbs librdmacm 2>/dev/null || printf '%s\n' pkg-config libibverbs-dev librdmacm-dev ;;
    --pods)
      command -v ip >/dev/null || echo iproute2
      command -v openssl >/dev/null || echo openssl
      ;;
    --image)
      command -v buildah >/dev/null || echo buildah
      command -v debootstrap >/dev/null || echo debootstrap
      ;;
    --guest)
      for package in qemu-system-x86 busybox-static cpio ibverbs-providers iproute2 kmod; do
        dpkg -s "$package" >/dev/null 2>&1 || echo "$package"
      done
      ;;
    esac
  done
}

install_packages() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalent of these packages, then try again: ${missing[*]}" >&2
    exit 1
  fi
  echo "Installing ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

has_rust() {
  local needed found
  needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || return 1
  printf '%s\n' "$needed" "$found" | sort -CV
}

# A distribution's own Rust is usually too old. rustup's goes into the home folder, beside it.
install_rust() {
  has_rust && return
  echo "Installing the current Rust with rustup"
  if command -v rustup >/dev/null; then
    rustup toolchain install stable
    has_rust || rustup override set stable
  else
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
    hash -r
  fi
}

# Cargo would compile RocksDB again for each profile and target folder. Keep one static library
# outside them, and point every build at it. It holds only small records, so -O1 is enough.
install_rocksdb() {
  local version folder
  version=$(sed -n '/^name = "librocksdb-sys"/{n;s/version = "\(.*\)"/\1/p}' Cargo.lock)
  folder="$cache/rocksdb-$version"
  mkdir -p "$folder" .cargo
  exec 9>"$folder/lock"
  flock 9
  if [ ! -f "$folder/librocksdb.a" ]; then
    echo "Compiling RocksDB into $folder. This happens once, and takes 10 to 20 minutes on two cores."
    ROCKSDB_COMPILE=1 CXXFLAGS="-O1 -g0" cargo build --locked -p librocksdb-sys --target-dir "$folder/build"
    mv "$folder"/build/debug/build/librocksdb-sys-*/out/librocksdb.a "$folder/"
    rm -r "$folder/build"
  fi
  printf '# Written by deploy/setup.sh.\n[env]\nROCKSDB_LIB_DIR = "%s"\nROCKSDB_STATIC = "1"\n' "$folder" >.cargo/config.toml
}

# The cluster tests start an etcd of their own. Installing Debian's package would also start a
# service, so only its program is unpacked.
install_etcd() {
  if command -v etcd >/dev/null || [ -x "$cache/etcd" ]; then return; fi
  local folder
  folder=$(mktemp -d)
  mkdir -p "$cache"
  if command -v apt-get >/dev/null && (
    cd "$folder" &&
      { apt-get download -qq etcd-server 2>/dev/null || { as_root apt-get update -qq && apt-get download -qq etcd-server; }; } &&
      dpkg -x etcd-server_*.deb . && mv usr/bin/etcd "$cache/etcd"
  ); then
    echo "Unpacked etcd into $cache"
  else
    echo "The cluster tests need etcd 3.4 or later on the PATH. Everything else works without it." >&2
  fi
  rm -r "$folder"
}

install_packages "$@"
install_etcd
install_rust
install_rocksdb
