#!/usr/bin/env bash
# deploy/dist.sh BINARY FOLDER: writes the release archive, the packaged chart and their checksums.
set -euo pipefail
usage="usage: deploy/dist.sh BINARY FOLDER"
binary=$(realpath "${1:?$usage}")
out=$(realpath -m "${2:?$usage}")
cd "$(dirname "$0")/.."

version=$("$binary" --version | cut -d' ' -f2)
if ! grep -qx "appVersion: $version" helm/hearth/Chart.yaml; then
  echo "The binary is version $version, and appVersion in helm/hearth/Chart.yaml is not." >&2
  exit 1
fi
name="hearth-$version-linux-$(uname -m)"
chart="hearth-$(sed -n 's/^version: //p' helm/hearth/Chart.yaml).tgz"

stage=$(mktemp -d)
trap 'rm -r "$stage"' EXIT
mkdir -p "$out" "$stage/$name"
strip -o "$stage/$name/hearth" "$binary"
cp -r --parents LICENSE README.md docs proto/hearth deploy/monitoring "$stage/$name"
cp -r helm/hearth "$stage/"
cp LICENSE "$stage/hearth/"

# The same files give the same bytes, whoever packs them and when.
pack() {
  tar --create --gzip --sort=name --owner=0 --group=0 --numeric-owner --mtime=2000-01-01Z \
    --mode=go=rX --directory "$stage" --file "$out/$1" "$2"
}
pack "$name.tar.gz" "$name"
# A packaged chart is only this, so Helm need not be installed.
pack "$chart" hearth

cd "$out"
sha256sum "$name.tar.gz" "$chart" >SHA256SUMS
du -h "$out/$name.tar.gz" "$out/$chart"
