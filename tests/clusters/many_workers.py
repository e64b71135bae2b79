"""Time `hearth pool` and `hearth evictions` on a cluster of many worker processes, on loopback.

Two workers run the simulated engine and serve some turns; the others are stores, which need no
tokenizer and answer the same call. Each command is timed from its start to its exit, with every
worker running and then with a few frozen, which it must name. Prints one JSON object, in ms.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from loopback import etcd_command, free_address

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = 2
FROZEN = 3

Process = subprocess.Popen[str]


def ready_line(process: Process) -> dict[str, str]:
    assert process.stdout is not None
    words = process.stdout.readline().split()
    if not words:
        raise SystemExit(f"{process.args!r} did not start")
    return dict(word.split("=", 1) for word in words if "=" in word)


class Cluster:
    """Its processes end with `stack`."""

    def __init__(self, hearth: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self.hearth, self.folder, self.stack, self.started = hearth, folder, stack, 0
        self.etcd = f"http://{free_address()}"
        self.spawn(etcd_command(self.etcd, folder))

    def spawn(self, command: list[str]) -> Process:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def start(self, role: str, *flags: str) -> Process:
        self.started += 1
        common = [f"--etcd={self.etcd}", f"--data-dir={self.folder / str(self.started)}"]
        return self.spawn([self.hearth, role, *common, f"--model={MODEL}", *flags])


def timed(command: list[str], repeats: int, silent: set[str]) -> dict[str, float]:
    times, exact = [], 0
    for _ in range(repeats):
        start = time.perf_counter()
        output = subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE).stdout
        times.append(round(1000 * (time.perf_counter() - start), 1))
        exact += {worker["address"] for worker in json.loads(output)["silent"]} == silent
    return {
        "first": times[0],
        "median": round(statistics.median(times), 1),
        "most": max(times),
        "named_exactly": exact / repeats,
    }


def measure(cluster: Cluster, count: int, repeats: int) -> dict[str, dict[str, float]]:
    endpoint = ready_line(cluster.start("gateway", "--http=127.0.0.1:0", "--grpc=127.0.0.1:0"))
    target = f"--endpoint={endpoint['grpc']}"
    workers = {}
    for number in range(count):
        role = ["--engine=sim", "--sim=cost=0"] if number < ENGINES else ["--role=store"]
        worker = cluster.start("worker", *role, "--dram=1MiB", "--nvme=0")
        workers[ready_line(worker)["listen"]] = worker
    for number in range(16):
        chat = [cluster.hearth, "chat", target, "--max-tokens=1"]
        text = f"{number}: " + "word " * 2000
        subprocess.run(chat, check=True, capture_output=True, input=text, text=True)

    results = {}
    for frozen in (set(), set(list(workers)[-FROZEN:])):
        for address in frozen:
            os.kill(workers[address].pid, signal.SIGSTOP)
        for name in ("pool", "evictions"):
            label = f"{name}_with_frozen" if frozen else name
            results[label] = timed([cluster.hearth, name, target], repeats, frozen)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hearth", default="target/release/hearth")
    parser.add_argument("--workers", type=int, default=256)
    # A frozen worker leaves the cluster after about 15 seconds.
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        cluster = Cluster(args.hearth, Path(folder), stack)
        print(json.dumps({"workers": args.workers} | measure(cluster, args.workers, args.repeats)))


if __name__ == "__main__":
    main()
