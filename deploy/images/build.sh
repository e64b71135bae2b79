#!/usr/bin/env bash
# Makes an image, under the tag that the chart asks for, from what has been built.
#   deploy/images/build.sh cpu|cuda BINARY [BUILDER'S FLAGS]
#   deploy/images/build.sh vllm WHEEL [BUILDER'S FLAGS]
# BUILDER is docker, podman or buildah. REPOSITORY names the image, and BASE what it is built on.
set -euo pipefail
root=$(dirname "$0")/../..
version=$(sed -n 's/^appVersion: //p' "$root/helm/hearth/Chart.yaml")
context=$(mktemp -d)
trap 'rm -r "$context"' EXIT

case "${1:-}" in
cpu) file=Dockerfile tag=$version ;;
cuda)
  file=Dockerfile tag=$version-cuda
  BASE=${BASE:-docker.io/nvidia/cuda:13.0.1-runtime-ubuntu24.04}
  ;;
vllm) file=vllm.Dockerfile tag=$version-vllm ;;
*)
  echo "usage: $0 cpu|cuda|vllm FILE [BUILDER'S FLAGS]" >&2
  exit 2
  ;;
esac

built=${2:?name the binary or the wheel}
if [ "$1" = vllm ]; then
  cp "$built" "$context/"
else
  strip -o "$context/hearth" "$built"
  chmod 755 "$context/hearth"
  cp "$root/LICENSE" "$context/"
fi
"${BUILDER:-docker}" build --file "$root/deploy/images/$file" --tag "${REPOSITORY:-hearth}:$tag" \
  ${BASE:+--build-arg "BASE=$BASE"} "${@:3}" "$context"
