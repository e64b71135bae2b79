#!/usr/bin/env bash
# Times a warm turn on Hearth and on Dynamo's frontend with its mocker, in one run.
#
#   gateway_beside_dynamo.sh HEARTH PYTHON MODEL_FOLDER [more flags of `hearth bench gateway`]
#
# PYTHON has the packages ai-dynamo-runtime, msgspec, packaging, prometheus-client, pyyaml and pyzmq,
# and ai-dynamo without its dependencies; jemalloc is Debian's libjemalloc2. Both servers run in a network namespace that has only
# loopback. Dynamo gets the settings that were fastest; the variables below change them.
set -euo pipefail

if [ -z "${ISOLATED:-}" ]; then
  exec unshare --map-root-user --net env ISOLATED=1 "$0" "$@"
fi
hearth=$1 python=$2 model=$3
shift 3
ip link set lo up
# Dynamo's replies otherwise often wait 40 ms for a delayed acknowledgement.
ip route replace local 127.0.0.1 dev lo table local quickack 1

: "${TOKENIZER:=basetenkenizer}" "${ROUTER:=round-robin}" "${BLOCK_TOKENS:=512}" "${IDS_AS_BYTES:=1}"
: "${MOCKER_FLAGS=}" "${ALLOCATOR=libjemalloc.so.2}"

scratch=$(mktemp -d)
trap 'kill -KILL $(jobs -p); wait 2>/dev/null; rm -rf "$scratch"' EXIT

# Dynamo reads the window from the model's files, and has no use for the weights.
mkdir "$scratch/model"
cp "$model"/*.json "$scratch/model"
sed -i -E 's/("(max_position_embeddings|model_max_length)": *)[0-9]+/\12000000/' "$scratch"/model/*config.json

# It logs a line for each request whatever DYN_LOG says. A filter that stops it slows all its logging.
dynamo() {
  exec env -i HOME="$scratch" TMPDIR="$scratch" DYN_LOG=off HF_HUB_OFFLINE=1 DYN_TCP_RPC_HOST=127.0.0.1 \
    LD_PRELOAD="$ALLOCATOR" DYN_TOKEN_IDS_AS_BYTES="$IDS_AS_BYTES" DYN_REQUEST_PLANE_CODEC=msgpack \
    DYN_TOKENIZER_CACHE=1 DYN_TOKENIZER_CACHE_EXTEND=1 DYN_TOKENIZER_CACHE_BYTES=$((512 << 20)) \
    "$python" -m "$@" --discovery-backend file >>"$scratch/log" 2>&1
}
dynamo dynamo.frontend --http-host 127.0.0.1 --http-port 8000 \
  --tokenizer "$TOKENIZER" --router-mode "$ROUTER" &
# With a speed-up of 0, which is meant to be infinite, the mocker takes its usual time.
dynamo dynamo.mocker --model-path "$scratch/model" --model-name "$model" --speedup-ratio 1000000 \
  --block-size "$BLOCK_TOKENS" --num-gpu-blocks-override $((6400000 / BLOCK_TOKENS)) \
  --max-num-batched-tokens 262144 $MOCKER_FLAGS &

url=http://127.0.0.1:8000
for _ in $(seq 240); do
  curl -s "$url/v1/models" | grep -qF "$model" && break
  sleep 0.5
done
"$hearth" bench gateway http --model "$model" --url "$url" "$@" || { tail "$scratch/log" >&2; false; }
