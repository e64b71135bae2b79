"""Check `hearth simulate cluster` against a real cluster of processes on loopback.

Starts etcd, a scheduler, a gateway and workers, and runs seeded agent sessions on them. The same
sessions are then simulated with the rates that the workers measured. Prints both results, and
fails if they differ by more than 15%. Needs only Python and etcd, and an otherwise idle machine.
"""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from loopback import etcd_command, free_address

TOLERANCE = 0.15
# One token each in any common vocabulary.
WORDS = ["red", "blue", "stone", "river", "light", "house", "tree", "road", "water", "bird"]
TURNS = 6
DRAM = "1GiB"
# Bypasses any proxy in the environment.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Engine:
    flags: list[str]
    workers: int
    sessions: int
    first_words: int
    chunk_tokens: int
    token_bytes: int


ENGINES = {
    # It sleeps through each step, so many workers fit on few cores, and queues are what is checked.
    "sim": Engine(["--sim", "step=0.01,token=2e-4,pair=5e-8,chunk=512"], 4, 60, 2000, 512, 128),
    # The real model, with a core for each worker. The size of its KV is the default model's.
    "candle": Engine([], 2, 16, 500, 288, 23_040),
}


@dataclass
class Turn:
    sent_at: float
    ttft: float
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def read(address: str, path: str) -> str:
    """Waits for up to a minute until the path is served."""
    for _ in range(600):
        try:
            with LOOPBACK.open(f"http://{address}{path}", timeout=5) as response:
                return str(response.read().decode())
        except OSError:
            time.sleep(0.1)
    sys.exit(f"{address}{path} was never served")


def start_cluster(
    stack: ExitStack, args: argparse.Namespace, folder: Path
) -> tuple[str, list[str]]:
    """Returns the gateway's address, and where each worker serves its metrics."""

    def start(command: list[str]) -> None:
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)

    log = None if args.verbose else subprocess.DEVNULL
    etcd, http, scheduler = f"http://{free_address()}", free_address(), free_address()
    start(etcd_command(etcd, folder))

    engine, member = ENGINES[args.engine], [f"--etcd={etcd}", f"--model={args.model}"]
    workers, cores = (
        [free_address() for _ in range(engine.workers)],
        sorted(os.sched_getaffinity(0)),
    )
    for index, metrics in enumerate(workers):
        pinned = ["taskset", "-c", str(cores[index % len(cores)])]
        own = [f"--data-dir={folder}/{index}", f"--metrics={metrics}", f"--engine={args.engine}"]
        pool = [f"--dram={DRAM if args.engine == 'candle' else '64MiB'}", "--nvme=0"]
        start([*pinned, args.hearth, "worker", *member, *own, *pool, *engine.flags])
    for metrics in workers:
        read(metrics, "/readyz")
    start([args.hearth, "scheduler", f"--etcd={etcd}", f"--metrics={scheduler}"])
    read(scheduler, "/readyz")
    ports = [f"--http={http}", "--grpc=127.0.0.1:0"]
    start([args.hearth, "gateway", *member, f"--data-dir={folder}/gateway", *ports])
    read(http, "/readyz")
    return http, workers


def ask(http: str, model: str, messages: list[dict[str, str]], max_tokens: int) -> Turn:
    body = {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"http://{http}/v1/chat/completions",
        json.dumps(body | streamed).encode(),
        {"content-type": "application/json"},
    )
    sent_at, first_at = time.monotonic(), math.inf
    with LOOPBACK.open(request, timeout=120) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if any(
                    one["delta"].get("content") or one["finish_reason"] for one in event["choices"]
                ):
                    first_at = min(first_at, time.monotonic())
    usage, seconds = event["usage"], time.monotonic() - sent_at
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    tokens = usage["prompt_tokens"], cached, usage["completion_tokens"]
    return Turn(sent_at, first_at - sent_at, seconds, *tokens)


def run_session(http: str, args: argparse.Namespace, index: int) -> list[Turn]:
    draw, size = random.Random(f"{args.seed} {index}"), ENGINES[args.engine].first_words

    def words(role: str, mean: float) -> dict[str, str]:
        count = round(mean * draw.uniform(0.3, 1.7))
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=count))}

    time.sleep(draw.uniform(0, args.seconds))
    messages, turns = [words("system", size)], []
    for _ in range(TURNS):
        messages.append(words("user", size / 4))
        turns.append(ask(http, args.model, messages, draw.randint(4, 20)))
        # Traces do not say whether a reply is sent back, so the simulator never reuses one.
        messages.append({"role": "assistant", "content": "Noted."})
        time.sleep(draw.uniform(0.1, 1.0))
    return turns


def measured_rates(workers: list[str]) -> dict[str, float]:
    rates: dict[str, list[float]] = {}
    for metrics in workers:
        gauges = re.findall(r'hearth_rate_seconds\{rate="(.+)"\} (\S+)', read(metrics, "/metrics"))
        for name, seconds in gauges:
            rates.setdefault(name, []).append(float(seconds))
    return {name: statistics.mean(seconds) for name, seconds in rates.items()}


def write_trace(path: Path, sessions: list[list[Turn]]) -> None:
    with path.open("w") as trace:
        for index, turns in enumerate(sessions):
            start = turns[0].sent_at
            requests = [
                {
                    "t": turn.sent_at - start,
                    "api_time": turn.seconds,
                    "out": turn.output_tokens,
                    "stop": "tool_use",
                    "subagent": False,
                    "hash_runs": [[1, turn.prompt_tokens]],
                }
                for turn in turns
            ]
            session = {"id": str(index), "start": start, "block_size": 1, "requests": requests}
            print(json.dumps(session), file=trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hearth", default="target/release/hearth")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", choices=ENGINES, default="sim")
    parser.add_argument("--seconds", type=float, default=30, help="over which sessions start")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="show the processes' logs")
    args = parser.parse_args()
    engine = ENGINES[args.engine]

    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack, ThreadPoolExecutor(engine.sessions) as threads:
            http, workers = start_cluster(stack, args, Path(folder))
            indices = range(engine.sessions)
            sessions = list(threads.map(lambda index: run_session(http, args, index), indices))
            rates = measured_rates(workers) | {"chunk": engine.chunk_tokens}
        trace = Path(folder, "trace.jsonl")
        write_trace(trace, sessions)
        rates_flag = "--rates=" + ",".join(f"{name}={value:.4g}" for name, value in rates.items())
        sizes = ["--hbm=0", f"--dram={DRAM}", "--nvme=0", f"--token-bytes={engine.token_bytes}"]
        flags = ["--policy=hearth", f"--decode={engine.workers}", *sizes, rates_flag, "--json"]
        report = subprocess.check_output([args.hearth, "simulate", "cluster", str(trace), *flags])

    turns = [turn for session in sessions for turn in session]
    ttfts = sorted(turn.ttft for turn in turns)
    real = {
        "ttft_mean_seconds": statistics.mean(ttfts),
        "ttft_p90_seconds": ttfts[math.ceil(0.9 * len(ttfts)) - 1],
        "recomputed_tokens": sum(turn.prompt_tokens - turn.cached_tokens for turn in turns),
    }
    simulated = json.loads(report)["runs"][0]
    errors = {name: simulated[name] / value - 1 for name, value in real.items()}
    print(f"{len(turns)} requests on {engine.workers} {args.engine} workers, {rates_flag}")
    for name, error in errors.items():
        print(f"{name:18} real {real[name]:<9.6g} simulated {simulated[name]:<9.6g} {error:+.1%}")
    sys.exit(any(abs(error) > TOLERANCE for error in errors.values()))


if __name__ == "__main__":
    main()
