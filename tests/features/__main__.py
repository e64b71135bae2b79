"""Times each feature through each interface, at a usual size N and at ten times that.

The model is simulated and costs nothing. A figure is the median CPU time, in ms, of the servers and
of any command, which other load disturbs less than it does the clock. With `--clock wall` it is what
this client waits. docs/scaling.md says how to run it.
"""

import argparse
import contextlib
import itertools
import re
import resource
import statistics
import time
from random import Random

import commands  # noqa: F401
import sessions  # noqa: F401
import turns  # noqa: F401
from case import CASES, Case, Trial
from server import Bench

#: A thread's time is added to its process's when it stops running.
SETTLE_SECONDS = 0.003


def cpu_seconds(trial: Trial) -> float:
    time.sleep(SETTLE_SECONDS)
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = time.process_time() if trial.interface == "python" else 0
    servers = sum(server.cpu_seconds() for server in trial.bench.servers)
    return ended.ru_utime + ended.ru_stime + own + servers


def measure(case: Case, trial: Trial, args: argparse.Namespace) -> float:
    samples = []
    for action in itertools.islice(case.script(trial), args.repeats):
        cpu, wall = cpu_seconds(trial), time.perf_counter()
        action()
        wall = time.perf_counter() - wall
        samples.append(wall if args.clock == "wall" else cpu_seconds(trial) - cpu)
    return 1000 * statistics.median(samples)


def row(case: Case, args: argparse.Namespace) -> str:
    cells = []
    with contextlib.ExitStack() as stack:
        server = Bench(args.hearth, args.model, stack, []).up()
        for interface in filter(re.compile(args.interfaces).search, case.interfaces):
            times = []
            for size in (case.size, 10 * case.size):
                with contextlib.ExitStack() as own:
                    bench = Bench(args.hearth, args.model, own, [server])
                    random = Random(f"{args.seed} {interface} {size}")
                    times.append(measure(case, Trial(bench, server, interface, size, random), args))
            small, large = times
            cells.append(f"{interface} {small:.1f} / {large:.1f} ({large / small:.1f}x)")
    return f"{case.name:<52} N={case.size:<8} " + "   ".join(f"{cell:<30}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a pattern for their names")
    parser.add_argument("--interfaces", default="", help="a pattern, such as 'grpc|cli'")
    parser.add_argument("--hearth", default="target/release/hearth")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clock", choices=["cpu", "wall"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for case in CASES:
        is_offered = any(re.search(args.interfaces, name) for name in case.interfaces)
        if is_offered and re.search(args.cases, case.name):
            print(row(case, args).rstrip(), flush=True)


if __name__ == "__main__":
    main()
