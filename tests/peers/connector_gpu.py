"""Check and time the vLLM connector's copies between a GPU's pages and the pool, without vLLM.

Prints one JSON line for each layout, and fails if a byte is wrong. Needs `hearthkv`, PyTorch with
CUDA, 30 GiB on the GPU, and `hearth` on PATH.
"""

import itertools
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from hearthkv import Client, Namespace
from hearthkv.paged import Move, Mover
from hearthkv.paged.device import DeviceCopier
from hearthkv.paged.mover import Queue

Job = TypeVar("Job")
DEVICE = "cuda"
# Llama-3.1-8B in bf16, in blocks of 32 tokens: 4 MiB a block, and offsets beyond 32 bits.
SIZES = {"L": 32, "B": 2100, "H": 8, "N": 32, "C": 512}
# 8,192 tokens, and a last buffer that is not full.
BLOCKS, PASSES = 259, 5
# vLLM's names for the order of the axes in memory. In the last, each layer is allocated apart.
LAYOUTS = ["LBNHC", "BLHNC", "LHBNC", "LBHNC apart"]
names = itertools.count()


@contextmanager
def store() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--transfer-listen=127.0.0.1:0", "--dram=3GiB", "--nvme=0", f"--data-dir={folder}"]
        with subprocess.Popen(
            ["hearth", "store", *flags], stdout=subprocess.PIPE, text=True
        ) as pool:
            try:
                assert pool.stdout is not None
                yield pool.stdout.readline().split("transfer=")[1].strip()
            finally:
                pool.kill()


def allocate(layout: str) -> list[torch.Tensor]:
    order = layout[:5]
    shape = [SIZES[axis] for axis in order]
    cache = torch.empty(shape, dtype=torch.uint8, device=DEVICE).movedim(order.index("L"), 0)
    layers = [layer.movedim(order.replace("L", "").index("B"), 0) for layer in cache]
    layers = [layer.clone() for layer in layers] if "apart" in layout else layers
    for layer in layers:
        layer.random_(256)
    return layers


def run(queue: Queue[Job], job: Job, move: Move) -> bool:
    queue.start(job, [move])
    while not (ended := queue.take_ended()):
        time.sleep(0.0002)
    return ended[0][1]


def timed(call: Callable[..., object], *arguments: object) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    if call(*arguments) is False:
        raise RuntimeError("a copy failed")
    torch.cuda.synchronize()
    return time.perf_counter() - started


def new_moves() -> tuple[Move, Move]:
    """The same new blocks, in two sets of pages."""
    keys = Namespace("model", "layout").chain([b"%d" % next(names) for _ in range(BLOCKS)])
    pages = random.sample(range(SIZES["B"]), 2 * BLOCKS)
    return Move(0, keys, pages[:BLOCKS]), Move(0, keys, pages[BLOCKS:])


def check(mover: Mover, layers: list[torch.Tensor]) -> None:
    source, target = new_moves()
    if run(mover.loads, "absent", target):
        raise RuntimeError("blocks that were never saved were loaded")
    # The save must wait for work that the engine has queued, but that has not run yet.
    pages = torch.tensor(source.pages, device=DEVICE)
    before = [layer[:: SIZES["B"] // 50].clone() for layer in layers]
    torch.cuda._sleep(500_000_000)
    for layer in layers:
        layer[pages] += 1
    if not (run(mover.saves, 0, source) and run(mover.loads, "present", target)):
        raise RuntimeError("a copy failed")
    sampled = range(0, SIZES["B"], SIZES["B"] // 50)
    idle = [row for row, page in enumerate(sampled) if page not in source.pages + target.pages]
    for layer, was in zip(layers, before, strict=True):
        if not torch.equal(layer[source.pages], layer[target.pages]):
            raise RuntimeError("the loaded pages differ from the saved ones")
        if not torch.equal(layer[:: sampled.step][idle], was[idle]):
            raise RuntimeError("a load changed other pages")


def measure(client: Client, layout: str) -> dict[str, object]:
    layers = allocate(layout)
    mover = Mover(lambda: DeviceCopier(client, {0: layers}), 0, [0], saves=True)
    check(mover, layers)
    total_bytes = BLOCKS * sum(layer[0].nbytes for layer in layers)
    pinned = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=True)
    plain = torch.empty(total_bytes, dtype=torch.uint8, device=DEVICE)
    seconds: dict[str, list[float]] = {"save": [], "load": [], "plain_dma": []}
    for _ in range(PASSES):
        source, target = new_moves()
        seconds["save"].append(timed(run, mover.saves, 0, source))
        seconds["load"].append(timed(run, mover.loads, "request", target))
        seconds["plain_dma"].append(timed(plain.copy_, pinned))
    mover.close()
    rates = {
        f"{name}_gb_s": total_bytes / statistics.median(each) / 1e9
        for name, each in seconds.items()
    }
    return {"layout": layout} | {name: round(rate, 1) for name, rate in rates.items()}


def main() -> None:
    with store() as address:
        for lanes in [4, 8]:
            client = Client(address, transport="shm", timeout=30, lanes=lanes)
            for layout in LAYOUTS:
                print(json.dumps(measure(client, layout) | {"lanes": lanes}), flush=True)


if __name__ == "__main__":
    main()
