#!/usr/bin/env bash
# Tests the chart, for `make chart-test` and `make kube-test`. It installs Helm and Kubernetes.
#   tests/kube/run.sh quick   values, alerts, and the CPU trial serving a session
#   tests/kube/run.sh all     also every value file's life, upgrades, the archive and the image
# Further arguments go to pytest. HEARTH_BINARY names the binary, by default the debug build.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache="${XDG_CACHE_HOME:-$HOME/.cache}/hearth"
tools="$cache/kubernetes-1.34"
export PATH="$tools/bin:$cache:$PATH:/usr/sbin"
export HEARTH_BINARY="${HEARTH_BINARY:-${CARGO_TARGET_DIR:-target}/debug/hearth}"
export HF_HUB_CACHE="${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub}"
pytest=(target/python/bin/pytest --quiet tests/kube)
# Nothing in them reaches this machine's network, or outlives the run.
isolated=(unshare --user --map-root-user --net --pid --fork --kill-child --mount-proc)

fail() {
  echo "$*" >&2
  exit 1
}

install_tools() {
  [ ! -e "$tools/installed" ] || return 0
  command -v micromamba >/dev/null ||
    fail "These tests install Helm and Kubernetes from conda-forge with micromamba, which is not on the PATH.
Install it (https://mamba.readthedocs.io) and try again. Nothing else in Hearth's tests needs it."
  echo "Installing Helm and Kubernetes into $tools"
  micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
    kubernetes-helm=4.2 kubernetes-server=1.34 bubblewrap
  # Installing Debian's package would also start a service, so only its program is unpacked.
  (cd "$tools" && apt-get download -qq prometheus 2>/dev/null && dpkg -x prometheus_*.deb debian) ||
    fail "apt-get could not download prometheus, for its promtool. Try apt-get update."
  mv "$tools/debian/usr/bin/promtool" "$tools/bin/"
  rm -r "$tools/debian" "$tools"/prometheus_*.deb
  touch "$tools/installed"
}

# The pods cannot, so a server that starts once fetches it.
fetch_model() {
  local folder
  folder=$(mktemp -d)
  coproc server {
    exec "$HEARTH_BINARY" up --model HuggingFaceTB/SmolLM2-135M-Instruct --data-dir "$folder" \
      --http 127.0.0.1:0 --grpc 127.0.0.1:0 --dram 256MiB --nvme 0 2>"$folder/log"
  }
  local pid=$!
  read -r _ <&"${server[0]}" || fail "$(cat "$folder/log")"
  kill "$pid"
  wait "$pid"
  rm -r "$folder"
}

case "${1:-}" in
quick) chosen="not long and not packaging" ;;
all) chosen="not packaging" ;;
*) fail "usage: tests/kube/run.sh quick|all" ;;
esac
install_tools
"${isolated[@]}" true || fail "These tests need user namespaces, which this machine does not allow."
fetch_model
"${isolated[@]}" "${pytest[@]}" -m "$chosen" "${@:2}"
if [ "$1" = all ]; then
  "${pytest[@]}" -m packaging
fi
