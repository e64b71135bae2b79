"""Cases that are one turn. A first turn has new text each time, and a next one follows a reply."""

import itertools
import json
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import grpc
import inputs
from case import HTTP, Trial, case
from inputs import Json, Message, Tool, user
from interfaces import Action, Asking, Client, Http

Actions = Iterator[Action]


def next_turns(trial: Trial, client: Client, history: list[Message], asking: Asking) -> Actions:
    client.turn([*history, user(trial.random)], asking)()
    while True:
        yield client.turn([user(trial.random)], asking)


def first_and_next(
    name: str, size: int, make: Callable[[Random, int], tuple[list[Tool], list[Message]]]
) -> None:
    @case(f"{name}, first turn", size)
    def _first(trial: Trial) -> Actions:
        while True:
            tools, history = make(trial.random, trial.size)
            yield trial.client(tools).turn([*history, user(trial.random)], Asking())

    @case(f"{name}, next turn", size)
    def _next(trial: Trial) -> Actions:
        tools, history = make(trial.random, trial.size)
        return next_turns(trial, trial.client(tools), history, Asking())


def small_talk(random: Random, count: int) -> list[Message]:
    roles = ["user", "assistant"] * (count // 2)
    return [Message(role, inputs.prose(random, 1)) for role in roles]


def parallel_calls(random: Random, count: int) -> list[Message]:
    return [user(random), inputs.results(random, [inputs.prose(random, 1) for _ in range(count)])]


def long_arguments(random: Random, size: int) -> list[Message]:
    written = inputs.results(random, ["Done."])
    written.calls[0].arguments["text"] = inputs.code(random, size)
    return [user(random), written]


first_and_next("N tools", 100, lambda random, size: (inputs.tools(random, size), []))
first_and_next(
    "N strict tools", 20, lambda random, size: (inputs.tools(random, size, strict=True), [])
)
first_and_next(
    "A strict tool of N keys",
    50,
    lambda random, size: (inputs.tools(random, 1, keys=size, strict=True), []),
)
first_and_next("N short messages", 1000, lambda random, size: ([], small_talk(random, size)))
first_and_next("N calls in turn", 150, lambda random, size: ([], inputs.rounds(random, size, 1500)))
first_and_next("N calls at once", 300, lambda random, size: ([], parallel_calls(random, size)))
first_and_next(
    "Arguments of N bytes", 50_000, lambda random, size: ([], long_arguments(random, size))
)


def huge_result(kind: str, text: Callable[[Random, int], str]) -> None:
    @case(f"A result of N bytes: {kind}", 150_000)
    def _result(trial: Trial) -> Actions:
        while True:
            result = inputs.results(trial.random, [text(trial.random, trial.size)])
            yield trial.client().turn([user(trial.random), result], Asking())


huge_result("prose", inputs.prose)
huge_result("code", inputs.code)
huge_result("JSON on one line", inputs.one_line)
huge_result("Base64", inputs.base_64)
huge_result("one word", inputs.one_word)
huge_result("Chinese", inputs.chinese)
huge_result("control tokens", inputs.markup)


def reply(
    name: str, size: int, interfaces: list[str], ask: Callable[[Random, int], Asking]
) -> None:
    @case(name, size, interfaces)
    def _reply(trial: Trial) -> Actions:
        while True:
            yield trial.client().turn([user(trial.random)], ask(trial.random, trial.size))


def long_list(random: Random, items: int) -> Json:
    rows = {"type": "array", "items": inputs.schema(random, 5), "minItems": items}
    return {"type": "object", "properties": {"rows": rows}, "required": ["rows"]}


def stopping(random: Random, count: int) -> Asking:
    return Asking(1000, stop=[f" {inputs.name(random)}" for _ in range(count)])


ALL, WITH_LOGPROBS = ["grpc", *HTTP], ["grpc", "chat", "responses"]
reply("A reply of N tokens", 1000, HTTP, lambda _, size: Asking(size))
reply("A stream of N tokens", 1000, ALL, lambda _, size: Asking(size, stream=True))
reply(
    "A stream of N tokens with 20 log-probabilities",
    200,
    WITH_LOGPROBS,
    lambda _, size: Asking(size, stream=True, logprobs=True),
)
reply("1,000 tokens under N stop strings", 6, ["grpc", "messages", "chat"], stopping)
reply(
    "JSON of N objects under a new schema",
    20,
    ALL,
    lambda random, size: Asking(100_000, stream=True, schema=long_list(random, size)),
)


@case("A forced call among N new tools", 100)
def _forced(trial: Trial) -> Actions:
    while True:
        client = trial.client(inputs.tools(trial.random, trial.size))
        yield client.turn([user(trial.random)], Asking(200, must_call=True))


@case("A streamed call with N objects in its arguments", 20)
def _long_call(trial: Trial) -> Actions:
    tool = Tool("write", "Writes rows.", long_list(trial.random, trial.size), strict=True)
    while True:
        asking = Asking(100_000, stream=True, must_call=True)
        yield trial.client([tool]).turn([user(trial.random)], asking)


@case("Counting the tokens of N new calls", 200, ["messages", "responses"])
def _count(trial: Trial) -> Actions:
    while True:
        client = trial.client()
        assert isinstance(client, Http)
        client.path += "/count_tokens" if trial.interface == "messages" else "/input_tokens"
        yield client.turn(inputs.rounds(trial.random, trial.size, 1500), Asking())


@case("Four breakpoints among N system blocks, next turn", 200, ["messages"])
def _breakpoints(trial: Trial) -> Actions:
    blocks: list[Json] = [
        {"type": "text", "text": inputs.prose(trial.random, 200)} for _ in range(trial.size)
    ]
    for block in blocks[:: trial.size // 4]:
        block["cache_control"] = {"type": "ephemeral"}
    return next_turns(trial, trial.client(), [], Asking(extra={"system": blocks}))


@case("A turn after N others, by previous_response_id", 50, ["responses"])
def _chained(trial: Trial) -> Actions:
    previous = None
    for index in itertools.count():
        client = trial.client()
        assert isinstance(client, Http)
        asking = Asking(extra={"previous_response_id": previous})
        action = client.turn([user(trial.random, 1000)], asking)
        if index < trial.size:
            action()
        else:
            yield action
        previous = json.loads(client.reply)["id"]


@case("N streams of 100 tokens at once", 20)
def _streams(trial: Trial) -> Actions:
    threads = trial.bench.stack.enter_context(ThreadPoolExecutor(trial.size))

    def at_once(actions: list[Action]) -> None:
        for running in [threads.submit(action) for action in actions]:
            running.result()

    while True:
        clients, asking = [trial.client() for _ in range(trial.size)], Asking(100, stream=True)
        yield partial(at_once, [client.turn([user(trial.random)], asking) for client in clients])


@case("N calls in turn, next turn, prefilled apart", 150)
def _apart(trial: Trial) -> Actions:
    client = trial.client(server=trial.bench.up(disaggregate="always"))
    return next_turns(trial, client, inputs.rounds(trial.random, trial.size, 1500), Asking())


@case("N calls in turn, next turn, with TLS", 150)
def _tls(trial: Trial) -> Actions:
    key, certificate = (trial.bench.folder() / name for name in ("key.pem", "certificate.pem"))
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", str(key), "-out", str(certificate)]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    flags = f"--tls-cert={certificate}", f"--tls-key={key}"
    client = trial.client(server=trial.bench.up(*flags, certificate=certificate))
    return next_turns(trial, client, inputs.rounds(trial.random, trial.size, 1500), Asking())


@case("N calls in turn, next turn, with traces", 150)
def _traces(trial: Trial) -> Actions:
    export = {"Export": grpc.unary_unary_rpc_method_handler(lambda _spans, _context: b"")}
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, export)
    collector = grpc.server(ThreadPoolExecutor(1), [handler])
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    trial.bench.stack.callback(collector.stop, 0)
    client = trial.client(server=trial.bench.up(f"--otlp-endpoint=http://127.0.0.1:{port}"))
    return next_turns(trial, client, inputs.rounds(trial.random, trial.size, 1500), Asking())
