"""Cases on stored sessions, and of compaction."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import inputs
from case import Trial, case
from inputs import Json, Message, user
from interfaces import Action, Asking, Grpc
from server import api

Actions = Iterator[Action]
GRPC = ["grpc"]


def stored(trial: Trial) -> tuple[Grpc, list[Message]]:
    """A session that fills a third of its window, so that compaction keeps an eye on it."""
    server = trial.bench.up(window=1000 * trial.size)
    client, history = Grpc(server, []), inputs.rounds(trial.random, trial.size, 1000)
    for message in history:
        client.turn([message], Asking(1))()
    return client, history


@case("A turn after N stored ones", 100, GRPC)
def _next(trial: Trial) -> Actions:
    client, _ = stored(trial)
    while True:
        yield client.turn([user(trial.random)], Asking())


@case("A turn after N stored ones and a restart", 100, GRPC)
def _restarted(trial: Trial) -> Actions:
    client, _ = stored(trial)
    while True:
        client.server.stop()
        client.server.start()
        yield client.turn([user(trial.random)], Asking())


@case("A fork of N turns, and its first turn", 100, GRPC)
def _fork(trial: Trial) -> Actions:
    client, _ = stored(trial)
    request = api.ForkSessionRequest(parent_id=client.session)

    def fork() -> None:
        client.session = client.server.sessions.ForkSession(request).session.session_id
        client.turn([user(trial.random)], Asking())()

    while True:
        yield fork


@case("ReadResult of the first of N turns", 100, GRPC)
def _read(trial: Trial) -> Actions:
    client, history = stored(trial)
    request = api.ReadResultRequest(session_id=client.session, call_id=history[1].calls[0].id)
    while True:
        yield partial(client.server.sessions.ReadResult, request)


def all_pages(call: Callable[[Any], Any], request: Any, field: str) -> None:
    page = call(request)
    while getattr(page, f"next_{field}"):
        setattr(request, field, getattr(page, f"next_{field}"))
        page = call(request)


@case("ReadResult of all N bytes", 3_000_000, GRPC)
def _read_large(trial: Trial) -> Actions:
    client = Grpc(trial.server, [])
    result = inputs.results(trial.random, [inputs.prose(trial.random, trial.size)])
    client.turn([user(trial.random), result], Asking())()
    while True:
        request = api.ReadResultRequest(session_id=client.session, call_id=result.calls[0].id)
        yield partial(all_pages, client.server.sessions.ReadResult, request, "offset")


@case("GetSession of all N turns", 100, GRPC)
def _get(trial: Trial) -> Actions:
    client, _ = stored(trial)
    while True:
        request = api.GetSessionRequest(session_id=client.session)
        yield partial(all_pages, client.server.sessions.GetSession, request, "page_token")


@case("ResumeTurn of N events", 1000, GRPC)
def _resume(trial: Trial) -> Actions:
    client = Grpc(trial.server, [])
    client.turn([user(trial.random)], Asking(trial.size))()
    turn = client.server.sessions.GetSession(api.GetSessionRequest(session_id=client.session))
    request = api.ResumeTurnRequest(session_id=client.session, turn_id=turn.turns[0].turn_id)
    while True:
        yield lambda: list(client.server.sessions.ResumeTurn(request))


@case("ClearResults of N calls, and a turn", 100, GRPC)
def _clear(trial: Trial) -> Actions:
    while True:
        client, history = Grpc(trial.server, []), inputs.rounds(trial.random, trial.size, 500)
        client.turn(history, Asking())()
        ids = [call.id for message in history for call in message.calls]
        request = api.ClearResultsRequest(session_id=client.session, call_ids=ids)
        clear = partial(client.server.sessions.ClearResults, request)
        yield partial(in_turn, clear, client.turn([user(trial.random)], Asking()))


def in_turn(*actions: Action) -> None:
    for action in actions:
        action()


@case("CompactSession of N calls", 200, GRPC)
def _compact(trial: Trial) -> Actions:
    while True:
        client = Grpc(trial.server, [])
        client.turn(inputs.rounds(trial.random, trial.size, 500), Asking())()
        request = api.CompactSessionRequest(session_id=client.session)
        yield partial(client.server.sessions.CompactSession, request)


def declared(stage: str, interface: str, fields: Callable[[int], Json]) -> None:
    """`fields` takes a window, which the history passes by half."""

    def history(trial: Trial) -> list[Message]:
        return inputs.rounds(trial.random, trial.size // 350, 2000)

    @case(f"{stage} in a window of N, first turn", 100_000, [interface])
    def _first(trial: Trial) -> Actions:
        server, asking = trial.bench.up(window=trial.size), Asking(extra=fields(trial.size))
        while True:
            yield trial.client(server=server).turn(history(trial), asking)

    @case(f"{stage} in a window of N, next turn", 100_000, [interface])
    def _next(trial: Trial) -> Actions:
        client = trial.client(server=trial.bench.up(window=trial.size))
        asking = Asking(extra=fields(trial.size))
        client.turn(history(trial), asking)()
        while True:
            yield client.turn([user(trial.random)], asking)


def edit(kind: str, window: int) -> Json:
    trigger = {"type": "input_tokens", "value": window * 3 // 4}
    return {"context_management": {"edits": [{"type": kind, "trigger": trigger}]}}


declared("Clearing", "messages", partial(edit, "clear_tool_uses_20250919"))
declared("A summary", "messages", partial(edit, "compact_20260112"))
declared("Truncation", "responses", lambda _: {"truncation": "auto"})


def filling(stage: str, message: Callable[[Trial], Message]) -> None:
    @case(f"50 turns that fill a window of N twice, with {stage}", 100_000, GRPC)
    def _fill(trial: Trial) -> Actions:
        server = trial.bench.up(window=trial.size)
        while True:
            client = Grpc(server, [])
            yield partial(in_turn, *(client.turn([message(trial)], Asking()) for _ in range(50)))


def many_results(trial: Trial) -> Message:
    texts = [inputs.prose(trial.random, 2000) for _ in range(trial.size // 12_500)]
    return inputs.results(trial.random, texts)


filling("clearing", many_results)
filling("summaries", lambda trial: user(trial.random, trial.size // 6))


@case("A preview of N bytes of code", 150_000, GRPC)
def _preview(trial: Trial) -> Actions:
    server = trial.bench.up(window=32_000)
    while True:
        result = inputs.results(trial.random, [inputs.code(trial.random, trial.size)])
        yield Grpc(server, []).turn([user(trial.random), result], Asking())
