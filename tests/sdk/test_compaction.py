"""Context management in each dialect, through the vendors' own packages, at a window of 8,192."""

import time
import urllib.request
from collections.abc import Callable
from typing import Any

import anthropic
import openai
import pytest
import test_anthropic
import test_openai
from anthropic.types.beta import BetaMessage
from prompts import fresh_words, user

WINDOW_TOKENS = 8192
READ: Any = {"name": "read", "input_schema": {"type": "object"}}
COMPACT: Any = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 3000}}


@pytest.fixture(scope="module")
def replicas(start_hearth: Callable[..., str]) -> list[str]:
    """Two servers that share nothing."""
    flags = ("--engine=sim", f"--sim=cost=0,window={WINDOW_TOKENS},reply=12,calls=0")
    return [start_hearth(*flags) for _ in range(2)]


@pytest.fixture
def claude(replicas: list[str], api_key: str) -> anthropic.Anthropic:
    return test_anthropic.connect(replicas[0], api_key)


@pytest.fixture
def gpt(replicas: list[str], api_key: str) -> openai.OpenAI:
    return test_openai.connect(replicas[0], api_key)


def output(index: int) -> str:
    """About 400 tokens."""
    return f"File {index}. " + "Keep the fire low and the kettle full. " * 44


def rounds(first: int, end: int) -> list[Any]:
    messages: list[Any] = []
    for index in range(first, end):
        call = {"type": "tool_use", "id": f"c{index}", "name": "read", "input": {"n": index}}
        result = {"type": "tool_result", "tool_use_id": f"c{index}", "content": output(index)}
        messages += [{"role": "assistant", "content": [call]}, user([result])]
    return messages


def items(end: int) -> list[Any]:
    listed: list[Any] = [{"role": "developer", "content": "Be brief."}, user(fresh_words())]
    for index in range(end):
        call = {"type": "function_call", "call_id": f"c{index}", "name": "read", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": f"c{index}", "output": output(index)}
        listed += [call, result]
    return listed


def window(response: Any) -> Any:
    return response.model_extra["context_window"]


def stages(response: Any) -> list[str]:
    return [step["stage"] for step in window(response)["compactions"]]


def prompt_tokens(reply: BetaMessage) -> int:
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return usage.input_tokens + cached


def send(client: anthropic.Anthropic, messages: list[Any], edit: Any, streams: bool = False) -> Any:
    request: Any = {"model": "hearth", "max_tokens": 16, "tools": [READ], "messages": messages}
    request["context_management"] = {"edits": [edit]}
    if not streams:
        return client.beta.messages.create(**request)
    with client.beta.messages.stream(**request) as stream:
        return stream.get_final_message()


def count(client: anthropic.Anthropic, messages: list[Any], edit: Any) -> Any:
    return client.beta.messages.count_tokens(
        model="hearth", tools=[READ], messages=messages, context_management={"edits": [edit]}
    )


def test_clearing_moves_in_steps_on_which_replicas_agree(
    claude: anthropic.Anthropic, replicas: list[str], api_key: str
) -> None:
    other = test_anthropic.connect(replicas[1], api_key)
    edit, opening = {"type": "clear_tool_uses_20250919"}, [user(fresh_words())]
    cleared, last_tokens = [], 0
    for turn in range(1, 25):
        reply = send(claude, opening + rounds(0, turn), edit, streams=turn % 2 == 0)
        applied = reply.context_management.applied_edits
        cleared.append(applied[0].cleared_tool_uses if applied else 0)
        has_stepped = cleared[-2:] != [cleared[-1]] * min(turn, 2)
        assert stages(reply) == (["warm"] if has_stepped else [])
        assert has_stepped == (reply.usage.cache_read_input_tokens < last_tokens - 32)
        last_tokens = prompt_tokens(reply)
    assert 3 <= len(set(cleared)) <= 5 and last_tokens <= WINDOW_TOKENS * 0.51

    counted = count(other, opening + rounds(0, 24), edit)
    assert counted.input_tokens == last_tokens
    freed = counted.context_management.original_input_tokens - last_tokens
    assert applied[0].cleared_input_tokens == pytest.approx(freed, rel=0.02)


def test_old_thinking_is_cleared(claude: anthropic.Anthropic) -> None:
    thought = {"type": "thinking", "thinking": "Let me see.", "signature": "s"}
    turn = [
        user("Why?"),
        {"role": "assistant", "content": [thought, {"type": "text", "text": "So."}]},
    ]
    reply = send(claude, turn * 3 + [user("And?")], {"type": "clear_thinking_20251015"})
    assert reply.context_management.applied_edits[0].cleared_thinking_turns == 2


@pytest.mark.parametrize("streams", [False, True])
def test_a_compaction_block_stands_for_all_before_it(
    claude: anthropic.Anthropic, replicas: list[str], api_key: str, streams: bool
) -> None:
    request = fresh_words()
    history = [user(request), *rounds(0, 9)]
    assert count(claude, history, COMPACT).input_tokens > 3000
    reply = send(claude, history, COMPACT, streams)
    assert [block.type for block in reply.content] == ["compaction", "text"]
    assert request in reply.content[0].content and stages(reply) == ["auto"]
    summary, answer = reply.usage.iterations
    assert (summary.type, answer.type) == ("compaction", "message") and summary.output_tokens > 0
    assert answer.input_tokens == reply.usage.input_tokens and prompt_tokens(reply) < 1500

    echoed = [{"role": "assistant", "content": reply.content}, user("Go on.")]
    after = send(claude, history + echoed, COMPACT)
    assert [block.type for block in after.content] == ["text"] and stages(after) == []
    assert after.usage.cache_read_input_tokens >= prompt_tokens(reply)
    other = test_anthropic.connect(replicas[1], api_key)
    assert count(other, echoed, COMPACT).input_tokens == pytest.approx(prompt_tokens(after), abs=8)


def test_a_response_can_hold_the_summary_alone(claude: anthropic.Anthropic) -> None:
    history = [user(fresh_words()), *rounds(0, 9)]
    paused = send(claude, history, {**COMPACT, "pause_after_compaction": True}, streams=True)
    asked = claude.beta.messages.create(
        model="hearth",
        max_tokens=16,
        tools=[READ],
        messages=history,
        compaction={"type": "summarize", "instructions": "Keep the file numbers."},
    )
    for reply in (paused, asked):
        assert (reply.stop_reason, len(reply.content)) == ("compaction", 1)
        after = send(claude, [{"role": "assistant", "content": reply.content}], COMPACT)
        assert after.stop_reason == "end_turn" and 400 < prompt_tokens(after) < 1500
    with pytest.raises(anthropic.BadRequestError, match="at least 2048 tokens"):
        send(claude, history, {**COMPACT, "trigger": {"type": "input_tokens", "value": 9}})


def test_a_summary_and_its_kv_are_prepared_between_turns(
    claude: anthropic.Anthropic, replicas: list[str]
) -> None:
    def background_tokens() -> str:
        with urllib.request.urlopen(f"{replicas[0]}/metrics") as page:
            lines = page.read().decode().splitlines()
        return str([line for line in lines if line.startswith("hearth_compaction_tokens")])

    history = [user(fresh_words()), *rounds(0, 6)]
    seen = {background_tokens()}
    history.append({"role": "assistant", "content": send(claude, history, COMPACT).content})
    # The counts move when the summary has been written, and again when its KV is there.
    deadline, last_change = time.monotonic() + 120, time.monotonic()
    while len(seen) < 3 and (len(seen) < 2 or time.monotonic() < last_change + 3):
        assert time.monotonic() < deadline
        if (now := background_tokens()) not in seen:
            seen.add(now)
            last_change = time.monotonic()
        time.sleep(0.005)
    reply = send(claude, [*history, user(output(7) * 2)], COMPACT)
    assert stages(reply) == ["memory"] and reply.content[0].type == "compaction"
    assert reply.usage.cache_read_input_tokens > reply.usage.iterations[0].output_tokens


def test_responses_compact_at_their_threshold(gpt: openai.OpenAI) -> None:
    managed: Any = {
        "model": "hearth",
        "context_management": [{"type": "compaction", "compact_threshold": 3000}],
    }
    history = items(9)
    with gpt.responses.stream(input=history, **managed) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["compaction", "message"]
    assert first.usage and first.usage.input_tokens < 1500 and stages(first) == ["auto"]

    echoed: list[Any] = [item.model_dump(exclude_none=True) for item in first.output]
    ways: list[Any] = [
        {"input": [*history, *echoed, user("Go on.")]},
        {"input": [*echoed, user("Go on.")]},
        {"input": "Go on.", "previous_response_id": first.id},
    ]
    for way in ways:
        after = gpt.responses.create(**way, **managed)
        assert [item.type for item in after.output] == ["message"]
        assert after.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_responses_compact_when_asked(gpt: openai.OpenAI) -> None:
    history = items(9)
    compacted = gpt.responses.compact(model="hearth", input=history)
    assert compacted.usage.output_tokens > 0
    trigger: Any = {"type": "compaction_trigger"}
    triggered = gpt.responses.create(model="hearth", input=[*history, trigger])
    for kept in (compacted.output, triggered.output):
        assert [item.type for item in kept] == ["compaction"]
        echoed: Any = kept
        assert 400 < gpt.responses.input_tokens.count(input=echoed).input_tokens < 1500

    short: Any = gpt.responses.compact(model="hearth", input="Hello.").output
    counts = [gpt.responses.input_tokens.count(input=it).input_tokens for it in (short, "Hello.")]
    assert counts[0] == counts[1]
    with pytest.raises(openai.BadRequestError, match="did not write that compaction"):
        gpt.responses.create(input=[{"type": "compaction", "encrypted_content": "gAAAA"}])


def test_nothing_is_cut_unless_the_request_or_the_tenant_asks(
    gpt: openai.OpenAI, replicas: list[str], api_key: str
) -> None:
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        gpt.responses.create(input=items(30))
    assert "reactive" in stages(gpt.responses.create(input=items(30), truncation="auto"))
    plain = gpt.chat.completions.create(model="hearth", messages=[user("Hello.")])
    assert plain.usage and window(plain) == {
        "used_tokens": plain.usage.total_tokens,
        "window_tokens": WINDOW_TOKENS,
        "compact_at_tokens": None,
        "removed_tokens": 0,
        "compactions": [],
    }

    chat = test_openai.connect(replicas[0], f"{api_key}-compacted").chat.completions
    history: list[Any] = []
    seen, last_tokens = [], 0
    for turn in range(30):
        history.append(user(output(turn) * 2))
        reply = chat.create(model="hearth", messages=history)
        assert reply.usage and reply.usage.prompt_tokens_details
        is_extension = (reply.usage.prompt_tokens_details.cached_tokens or 0) >= last_tokens
        assert is_extension != bool(stages(reply))
        seen += stages(reply)
        last_tokens = reply.usage.prompt_tokens
        history.append({"role": "assistant", "content": reply.choices[0].message.content})
    assert 2 <= len(seen) <= 6 and set(seen) <= {"memory", "auto"}
    assert window(reply)["removed_tokens"] > 2 * WINDOW_TOKENS
    with pytest.raises(openai.BadRequestError, match="the new message cannot fit"):
        chat.create(model="hearth", messages=[*history, user(output(0) * 30)])
