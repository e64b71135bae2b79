#!/usr/bin/env bash
# The CUDA build, on a machine that needs no GPU.
#   deploy/cuda.sh check    compiles and lints every kernel and the whole build
#   deploy/cuda.sh bundle   packs the binary with the benchmark's scripts
#   deploy/cuda.sh rdma     only builds, with RDMA too
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$HOME/.cargo/bin:$PATH"
target="${CARGO_TARGET_DIR:-target}"
most_bundle_bytes=60000000

fail() {
  echo "$*" >&2
  exit 1
}

# Prints the folder of a CUDA toolkit: an installed one, or else conda-forge's.
find_toolkit() {
  local own="${XDG_CACHE_HOME:-$HOME/.cache}/hearth/cuda-13.0" on_path folder
  on_path=$(command -v nvcc || true)
  for folder in "${CUDA_HOME:-}" "${on_path%/bin/nvcc}" /usr/local/cuda "$own"; do
    if [ -n "$folder" ] && "$folder/bin/nvcc" --version 2>/dev/null | grep -q 'release 13\.'; then
      echo "$folder"
      return
    fi
  done
  command -v micromamba >/dev/null ||
    fail "Install the CUDA 13 toolkit and set CUDA_HOME to it, or put micromamba on the PATH."
  echo "Installing CUDA 13.0 from conda-forge into $own" >&2
  micromamba create --yes --quiet --prefix "$own" --override-channels --channel conda-forge \
    cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev \
    cuda-nvrtc-dev libcublas-dev libcurand-dev >&2 || fail "micromamba could not install CUDA."
  echo "$own"
}

use_toolkit() {
  local toolkit libraries
  toolkit=$(find_toolkit)
  export NVCC="${NVCC:-$toolkit/bin/nvcc}"
  # candle's own kernels become PTX for this capability, which every later card can run.
  export CUDA_COMPUTE_CAP=80
  # Only CUDA's libraries: a conda prefix also has a C++ runtime, newer than most machines'.
  libraries=$(compgen -G "$toolkit/targets/*-linux" | head -n 1 || true)
  export CUDA_HOME="${libraries:-$toolkit}"
}

# Spills and serialised warpgroup products are only slow, so the compiler lets them pass.
check_kernels() {
  local architecture report
  for architecture in 80 90a; do
    report=$("$NVCC" -std=c++17 -O3 --cubin -o /dev/null -Werror all-warnings -Xptxas -v \
      -gencode "arch=compute_$architecture,code=sm_$architecture" \
      services/engine/src/cuda/kernels/kernels.cu 2>&1) || fail "$report"
    if grep -Eq '[1-9][0-9]* bytes (stack frame|spill)|Performance Loss' <<<"$report"; then
      fail "$report"
    fi
    echo "sm_$architecture: $(grep -c 'Compiling entry' <<<"$report") kernels, no spills"
  done
}

build() {
  cargo build --release --locked -p hearth --features cuda "$@"
}

bundle() {
  local folder="$target/hearth-gpu" bytes
  mkdir -p "$folder"
  strip -o "$folder/hearth" "$target/release/hearth"
  cp tests/peers/gpu_speed.py "$folder/"
  cp tests/peers/gpu_run.sh "$folder/run"
  tar -czf "$folder.tar.gz" -C "$target" hearth-gpu
  bytes=$(wc -c <"$folder.tar.gz")
  [ "$bytes" -lt "$most_bundle_bytes" ] || fail "$folder.tar.gz has $bytes bytes, which is too many."
  echo "$folder.tar.gz ($((bytes / 1000000)) MB): unpack it on the GPU's machine and start hearth-gpu/run"
}

case "${1:-}" in
check)
  use_toolkit
  check_kernels
  cargo clippy --locked -p hearth -p hearth-engine -p hearth-kvstore --features hearth/cuda -- -D warnings
  build
  ;;
bundle)
  use_toolkit
  build
  bundle
  ;;
rdma)
  use_toolkit
  build --features rdma
  ;;
*) fail "usage: deploy/cuda.sh check|bundle|rdma" ;;
esac
