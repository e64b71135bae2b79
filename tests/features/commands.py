"""Cases of the command line, each from its start to its exit, and of the Python package."""

import json
from collections.abc import Iterator
from functools import partial
from importlib import import_module

import inputs
from case import Trial, case
from interfaces import Action, Asking, Grpc
from server import Server

Actions = Iterator[Action]
CLI = ["cli"]


def command(trial: Trial, server: Server, *arguments: str, text: str = "") -> Action:
    return partial(trial.bench.run, *arguments, f"--endpoint={server.ports['grpc']}", text=text)


def populate(trial: Trial, server: Server) -> None:
    for _ in range(trial.size):
        Grpc(server, []).turn([inputs.user(trial.random, 8000)], Asking(1))()


def report(*arguments: str) -> None:
    @case(f"{arguments[0]}, with N sessions of 2,000 tokens", 50, CLI)
    def _report(trial: Trial) -> Actions:
        server = trial.bench.up()
        populate(trial, server)
        while True:
            yield command(trial, server, *arguments)


for name in ("sessions", "pool", "evictions", "status"):
    report(name)


@case("purge of N sessions of 2,000 tokens", 20, CLI)
def _purge(trial: Trial) -> Actions:
    server = trial.bench.up()
    while True:
        populate(trial, server)
        yield command(trial, server, "purge", "--tenant=default", "--yes", "--json")


@case("chat, N lines", 20, CLI)
def _chat(trial: Trial) -> Actions:
    while True:
        text = "\n".join(trial.random.choices(inputs.LINES, k=trial.size))
        yield command(trial, trial.server, "chat", "--json", "--max-tokens=8", text=text)


@case("chat, a reply of N tokens", 1000, CLI)
def _long_reply(trial: Trial) -> Actions:
    while True:
        flags = "--json", f"--max-tokens={trial.size}"
        yield command(trial, trial.server, "chat", *flags, text=inputs.prose(trial.random, 1))


@case("explain, after N turns", 25, CLI)
def _explain(trial: Trial) -> Actions:
    client = Grpc(trial.server, [])
    for _ in range(trial.size):
        client.turn([inputs.user(trial.random)], Asking())()
    while True:
        yield command(trial, trial.server, "explain", client.session)


def simulation(what: str, *flags: str) -> None:
    @case(f"simulate {what}, N sessions of 30 turns", 20, CLI)
    def _simulate(trial: Trial) -> Actions:
        trace = trial.bench.folder() / "trace.jsonl"
        sessions = []
        for index in range(trial.size):
            requests, blocks = [], 200
            for turn in range(30):
                blocks += trial.random.randrange(40)
                runs = {"hash_runs": [[1, blocks]], "stop": "tool_use", "out": 100}
                requests.append({"t": 10 * turn + trial.random.random(), "api_time": 3} | runs)
            sessions.append({"start": 5 * index, "block_size": 64, "requests": requests})
        trace.write_text("\n".join(map(json.dumps, sessions)))
        while True:
            yield partial(trial.bench.run, "simulate", what, str(trace), *flags)


simulation("pool", "--capacity-tokens=100000")
simulation("cluster", "--policy=hearth")


def pool_call(call: str) -> None:
    @case(f"{call} of N blocks of 4 KiB", 1000, ["python"])
    def _call(trial: Trial) -> Actions:
        hearthkv = import_module("hearthkv")
        flags = "--dram=128MiB", "--nvme=0", "--transfer-listen=127.0.0.1:0"
        client = hearthkv.Client(trial.bench.start("store", *flags).ports["transfer"])
        space = hearthkv.Namespace("weights", "layout")
        blocks = [bytearray(trial.random.randbytes(4096)) for _ in range(trial.size)]
        while True:
            keys = space.chain([trial.random.randbytes(16) for _ in blocks])
            if call != "put":
                client.put(keys, blocks)
            arguments = [keys] if call == "exists" else [keys, blocks]
            yield partial(getattr(client, call), *arguments)


for name in ("put", "get", "exists"):
    pool_call(name)
