"""Time Hearth's pool beside Mooncake Store, LMCache and iperf3, each between two processes.

Prints one JSON line for each case. A peer that has several settings gets a line for each. Needs
`hearth`, `iperf3`, `valkey-server`, `lmcache` and `ss` on PATH, and the Python packages `hearthkv`
and Mooncake's. Mooncake listens on every address, so run this in a network namespace of its own:

    unshare --net sh -c 'ip link set lo up && python tests/peers/pool_speed.py'
"""

import argparse
import itertools
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy

import hearthkv

KIB, MIB = 1 << 10, 1 << 20
BLOCK_SIZES = [64 * KIB, MIB, 8 * MIB]
# As in `hearth bench pool`.
WORKING_SET, BATCH_BYTES = 512 * MIB, 64 * MIB
PASSES, SINGLE_CALLS, EXISTS_BATCH = 3, 1000, 1024
# 2,048 tokens of SmolLM2-135M, in LMCache's chunks of 256.
SHARED_SHAPE, SHARED_TOKENS, TOKEN_BYTES = "(2,256,16,3,64):bfloat16:30", 2048, 23040
SHARED_LAYERS, SHARED_PASSES = 30, 22

MOONCAKE_SETTINGS: list[dict[str, str]] = [
    {},
    {"MC_TCP_SLICE_SIZE": str(8 * MIB), "MC_TCP_LANES_PER_PEER": "1"},
]
NO_REPORTING = {"DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false"}

Figures = dict[str, float]
# Keeps a process's Mooncake client, and so its memory, alive between calls.
stores: list[Any] = []


def report(system: str, settings: object, figures: Figures) -> None:
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"system": system, "settings": settings} | rounded), flush=True)


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


@contextmanager
def serving(port: int, command: str) -> Iterator[None]:
    silent = subprocess.DEVNULL
    with subprocess.Popen(command.split(), stdout=silent, stderr=silent) as server:
        try:
            deadline = time.monotonic() + 60
            while f":{port} " not in output("ss", "--listening", "--tcp", "--numeric"):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"`{command}` did not start")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def hearth() -> None:
    shared_chunk = 256 * TOKEN_BYTES
    for transport, sizes in [("tcp", BLOCK_SIZES), ("shm", [*BLOCK_SIZES, shared_chunk])]:
        for size in sizes:
            case = ["--transport", transport, "--block-bytes", size, "--repeats", PASSES]
            figures = json.loads(output("hearth", "bench", "pool", *case, "--json"))
            report("hearth", figures.pop("transport"), figures)


def time_python(
    client: hearthkv.Client, layers: list[Any], pages: list[int], batch: int, passes: int
) -> Figures:
    """Puts new blocks from the first half of the pages, and gets them into the second. Deriving
    their keys and places is timed too."""
    cache, half = hearthkv.Pages(layers), len(layers[0]) // 2
    seconds: dict[str, list[float]] = {"put": [], "get": []}
    for _ in range(1 + passes):
        space = hearthkv.Namespace(os.urandom(16).hex(), "layout")
        for layer in layers:
            layer[half:] = 0
        for name, call, offset in [("put", client.put, 0), ("get", client.get, half)]:
            started = time.perf_counter()
            for first in range(0, len(pages), batch):
                chosen = pages[first : first + batch]
                keys = space.chain([b"block-%d" % page for page in chosen])
                call(keys, cache.select([offset + page for page in chosen]))
            seconds[name].append(time.perf_counter() - started)
        for layer, page in itertools.product(layers, pages):
            if not numpy.array_equal(layer[page], layer[half + page]):
                raise RuntimeError("Hearth returned wrong bytes")
    figures: Figures = {"block_bytes": cache.page_bytes}
    for name, times in seconds.items():
        figures[f"{name}_gb_s"] = len(pages) * cache.page_bytes / statistics.median(times[1:]) / 1e9
    return figures


@contextmanager
def hearth_store(transport: str) -> Iterator[hearthkv.Client]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--transfer-listen 127.0.0.1:7001 --dram 1GiB --nvme 0 --data-dir {folder}"
        with serving(7001, f"hearth store {flags}"):
            yield hearthkv.Client("127.0.0.1:7001", transport=transport)


def python() -> None:
    """`hearthkv` on Mooncake's work."""
    words = numpy.random.default_rng(0).integers(1 << 62, size=2 * WORKING_SET // 8)
    for size in BLOCK_SIZES:
        blocks, pages = words.reshape(-1, size // 8), list(range(WORKING_SET // size))
        with hearth_store("tcp") as client:
            figures = time_python(client, [blocks], pages, BATCH_BYTES // size, PASSES)
        report("hearthkv", "tcp", figures)


def paged() -> None:
    """`hearthkv` on the work of LMCache's server, whose pages of 16 tokens lie in a row in each
    layer. Then with the pages anywhere, as in an engine that has run for a while."""
    random = numpy.random.default_rng(0)
    for block_tokens, order in [(16, "consecutive"), (16, "scattered"), (32, "scattered")]:
        count, layer_words = SHARED_TOKENS // block_tokens, TOKEN_BYTES // SHARED_LAYERS // 8
        shape = (4 * count, block_tokens * layer_words)
        layers = [random.integers(1 << 62, size=shape) for _ in range(SHARED_LAYERS)]
        anywhere = random.permutation(2 * count)[:count].tolist()
        pages = anywhere if order == "scattered" else list(range(count))
        with hearth_store("shm") as client:
            # As for LMCache, the first run faults the server's memory in.
            for _ in range(2):
                figures = time_python(client, layers, pages, count, SHARED_PASSES)
        report("hearthkv", f"shm, {order} pages of {block_tokens} tokens", figures)


def iperf3() -> None:
    with serving(5201, "iperf3 --server --bind 127.0.0.1"):
        for streams in [1, 2]:
            options = f"--time 2 --length 1M --parallel {streams}"
            result = json.loads(output("iperf3", "-c", "127.0.0.1", "--json", *options.split()))
            rate = result["end"]["sum_received"]["bits_per_second"] / 8e9
            report("iperf3", options, {"gb_s": rate})
            time.sleep(0.3)


def join_mooncake(settings: dict[str, str], lent_bytes: int) -> None:
    os.environ.update(settings | {"GLOG_minloglevel": "2", "MC_LOG_LEVEL": "ERROR"})
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    master = "127.0.0.1:50051"
    if store.setup("127.0.0.1", "P2PHANDSHAKE", lent_bytes, 16 * MIB, "tcp", "", master) != 0:
        raise RuntimeError("Mooncake did not start")
    stores.append(store)


def timed(call: Callable[..., list[int]], expected: int, *arguments: object) -> float:
    started = time.perf_counter()
    results = call(*arguments)
    seconds = time.perf_counter() - started
    if set(numpy.atleast_1d(results)) != {expected}:
        raise RuntimeError(f"Mooncake answered {results}")
    return seconds


def time_mooncake(size: int) -> Figures:
    """Zero-copy calls on registered buffers. Emptied between passes, it never has to evict."""
    store = stores[0]
    source = numpy.random.default_rng(0).integers(1 << 62, size=WORKING_SET // 8)
    destination = numpy.empty_like(source)
    for buffer in (source, destination):
        store.register_buffer(buffer.ctypes.data, WORKING_SET)

    def run_pass(blocks: int, batch: int) -> list[list[float]]:
        store.remove_all(True)
        destination.fill(0)
        puts = (store.put_from if batch == 1 else store.batch_put_from, 0, source)
        gets = (store.get_into if batch == 1 else store.batch_get_into, size, destination)
        seconds: list[list[float]] = [[], []]
        for (call, expected, buffer), times in zip([puts, gets], seconds):
            for first in range(0, blocks, batch):
                numbers = range(first, first + batch)
                keys = [f"block-{number}" for number in numbers]
                addresses = [buffer.ctypes.data + number * size for number in numbers]
                if batch == 1:
                    times.append(timed(call, expected, keys[0], addresses[0], size))
                else:
                    times.append(timed(call, expected, keys, addresses, [size] * batch))
        words = blocks * size // 8
        if not numpy.array_equal(source[:words], destination[:words]):
            raise RuntimeError("Mooncake returned wrong bytes")
        return seconds

    blocks = WORKING_SET // size
    passes = [run_pass(blocks, BATCH_BYTES // size) for _ in range(1 + PASSES)][1:]
    figures: Figures = {"block_bytes": size}
    for index, name in enumerate(["put", "get"]):
        seconds = statistics.median(sum(calls[index]) for calls in passes)
        figures[f"{name}_gb_s"] = WORKING_SET / seconds / 1e9
    if blocks >= EXISTS_BATCH:
        keys = [f"block-{number}" for number in range(EXISTS_BATCH)]
        checks = [timed(store.batch_is_exist, 1, keys) for _ in range(200)]
        figures["exists_per_s"] = EXISTS_BATCH / statistics.median(checks)
        for name, calls in zip(["put", "get"], run_pass(SINGLE_CALLS, 1)):
            figures[f"{name}_latency_us"] = statistics.median(calls) * 1e6
    for buffer in (source, destination):
        store.unregister_buffer(buffer.ctypes.data)
    return figures


def mooncake() -> None:
    import mooncake as package

    # The command on PATH is a wrapper, which would leave the master running.
    master = Path(package.__file__).with_name("mooncake_master")
    spawn = multiprocessing.get_context("spawn")
    for settings in MOONCAKE_SETTINGS:
        with (
            serving(50051, f"{master} --enable_metric_reporting=false"),
            ProcessPoolExecutor(1, spawn) as lender,
            ProcessPoolExecutor(1, spawn) as client,
        ):
            lender.submit(join_mooncake, settings, 2 * WORKING_SET).result()
            client.submit(join_mooncake, settings, 0).result()
            for figures in client.map(time_mooncake, BLOCK_SIZES):
                report("mooncake", settings, figures)


def lmcache_bench(*options: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        output("lmcache", "bench", *options, "--format", "json", "--output", result)
        return json.loads(result.read_text())["metrics"]


def valkey() -> None:
    """LMCache's own benchmark, which reuses one batch's buffers."""
    with serving(6379, "valkey-server --bind 127.0.0.1"):
        output("valkey-cli", "config", "set", "save", "")
        for size, workers in [(size, workers) for size in BLOCK_SIZES for workers in [2, 8]]:
            output("valkey-cli", "flushall")
            adapter = {"type": "resp", "host": "127.0.0.1", "port": 6379, "num_workers": workers}
            case = ["--data-size-kb", size // KIB, "--num-keys", BATCH_BYTES // size]
            rounds = ["--rounds", WORKING_SET // BATCH_BYTES]
            metrics = lmcache_bench("l2", "--l2-adapter", json.dumps(adapter), *case, *rounds)
            figures: Figures = {"block_bytes": size}
            for name, result in [("put", metrics["op_0"]), ("get", metrics["op_2"])]:
                if result["total_success"] != result["total_keys"]:
                    raise RuntimeError(f"LMCache lost blocks: {result}")
                figures[f"{name}_gb_s"] = BATCH_BYTES / result["duration_p50_ms"] / 1e6
            report("lmcache with valkey", {"num_workers": workers}, figures)


def shared() -> None:
    """LMCache's own benchmark of its server, with either side doing the copy."""
    server = "lmcache server --l1-size-gb 1 --no-l1-use-lazy --eviction-policy LRU"
    with serving(8080, f"{server} --supported-transfer-mode auto --shm-name pool_speed"):
        for mode in ["engine_driven", "lmcache_driven"]:
            case = ["--kvcache-shape-spec", SHARED_SHAPE, "--num-blocks", 256, "--mode", "cpu"]
            case += ["--transfer-mode", mode, "--num-tokens", SHARED_TOKENS, "--interval", 0]
            # The first run faults the server's memory in.
            for _ in range(2):
                urllib.request.urlopen("http://127.0.0.1:8080/cache/clear", b"", 60).close()
                metrics = lmcache_bench("server", *case, "--end", 7)
            figures: Figures = {"block_bytes": 256 * TOKEN_BYTES}
            for name, step in [("put", "cold_store"), ("get", "warm_retrieve")]:
                milliseconds = metrics[step][f"{step}_p50"]
                figures[f"{name}_gb_s"] = SHARED_TOKENS * TOKEN_BYTES / milliseconds / 1e6
            report("lmcache shared memory", mode, figures)


def main() -> None:
    every = [hearth, python, iperf3, mooncake, valkey, paged, shared]
    systems = {system.__name__: system for system in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=systems, default=list(systems))
    chosen = parser.parse_args().only
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this in a network namespace that has only loopback")
    os.environ.update(NO_REPORTING)
    for name in chosen:
        systems[name]()


if __name__ == "__main__":
    main()
