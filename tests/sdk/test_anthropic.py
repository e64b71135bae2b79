"""The Messages API, through Anthropic's own package."""

import json
from collections.abc import Callable
from typing import Any

import anthropic
import pytest
from anthropic.types import Message, Usage
from prompts import SLACK_TOKENS, fresh_text, user

WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "strict": True,
    "input_schema": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "get_time", "input_schema": {"type": "object"}}
SHORT = {"type": "ephemeral"}
HOUR = {"type": "ephemeral", "ttl": "1h"}


def connect(url: str, key: str) -> anthropic.Anthropic:
    """A client that checks every response against the package's types."""
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, timeout=300, _strict_response_validation=True
    )


@pytest.fixture
def client(sim_url: str, api_key: str) -> anthropic.Anthropic:
    return connect(sim_url, api_key)


def echo(reply: Message) -> dict[str, Any]:
    return {"role": "assistant", "content": reply.content}


def marked(text: str, marker: dict[str, str] | None) -> dict[str, Any]:
    return {"type": "text", "text": text, "cache_control": marker}


def request(**fields: Any) -> dict[str, Any]:
    greedy = {"temperature": 0, **fields.pop("extra_body", {})}
    usual = {"model": "hearth", "max_tokens": 64, "messages": [user("Hello")]}
    return {**usual, "extra_body": greedy, **fields}


def ask(client: anthropic.Anthropic, **fields: Any) -> Message:
    reply: Message = client.messages.create(**request(**fields))
    return reply


def stream(client: anthropic.Anthropic, **fields: Any) -> Message:
    with client.messages.stream(**request(**fields)) as events:
        return events.get_final_message()


def text(reply: Message) -> str:
    return "".join(block.text for block in reply.content if block.type == "text")


def called(reply: Message) -> list[str]:
    return [block.name for block in reply.content if block.type == "tool_use"]


def results(reply: Message) -> Any:
    ids = [block.id for block in reply.content if block.type == "tool_use"]
    return user([{"type": "tool_result", "tool_use_id": id, "content": "9 °C"} for id in ids])


def prompt_tokens(usage: Usage) -> int:
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return usage.input_tokens + cached


def assert_extends(later: Message, earlier: Message) -> None:
    """The earlier prompt and reply were both read from the cache, to within a block."""
    known = prompt_tokens(earlier.usage) + earlier.usage.output_tokens
    assert (later.usage.cache_read_input_tokens or 0) >= known - SLACK_TOKENS - 1


def test_a_real_model_completes_a_streamed_tool_loop(model_url: str, api_key: str) -> None:
    client = connect(model_url, api_key)
    history = [user("What is the weather in Oslo?")]
    forced = {"type": "any", "disable_parallel_tool_use": True}
    call = stream(client, tools=[WEATHER], tool_choice=forced, messages=history)
    [block] = call.content
    assert call.stop_reason == "tool_use" and block.type == "tool_use"
    assert block.name == "get_weather" and block.input in [{"city": "Oslo"}, {"city": "Lima"}]

    history += [echo(call), results(call)]
    never = {"type": "none"}
    answer = stream(client, tools=[WEATHER], tool_choice=never, messages=history, max_tokens=16)
    assert text(answer) and not called(answer)
    assert_extends(answer, call)


def test_a_streamed_loop_hits_on_every_turn_with_late_system_messages(
    client: anthropic.Anthropic,
) -> None:
    system, history = fresh_text(), [user("Go.")]
    replies: list[Message] = []
    for turn in range(3):
        billing = marked(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};", None)
        blocks = [billing, marked(system, {**SHORT, "scope": "global"})]
        replies.append(stream(client, system=blocks, tools=[WEATHER], messages=history))
        note = {"role": "system", "content": f"{1000 - turn} tokens are left."}
        history += [echo(replies[-1]), results(replies[-1]), note]
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert_extends(replies[1], replies[0])
    assert_extends(replies[2], replies[1])


def test_a_stream_and_a_whole_reply_agree(client: anthropic.Anthropic) -> None:
    whole, streamed = ask(client, max_tokens=5), stream(client, max_tokens=5)
    assert text(whole) == text(streamed) != ""
    assert whole.stop_reason == streamed.stop_reason == "max_tokens"
    assert whole.usage.output_tokens == streamed.usage.output_tokens == 5
    assert whole.id != streamed.id


def test_tools_come_and_go_without_a_miss(client: anthropic.Anthropic) -> None:
    def change(kind: str, name: str) -> dict[str, Any]:
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    tools = [WEATHER, {**CLOCK, "defer_loading": True}]
    fields = {"system": fresh_text(), "tools": tools, "tool_choice": {"type": "any"}}
    first = ask(client, **fields)
    history = [user("Hello"), echo(first), results(first)]
    unchanged = ask(client, messages=history, **fields)
    changes = [change("tool_addition", "get_time"), change("tool_removal", "get_weather")]
    changed = ask(client, messages=[*history, {"role": "system", "content": changes}], **fields)
    assert called(first) == called(unchanged) == ["get_weather"]
    assert called(changed) == ["get_time"]
    assert prompt_tokens(changed.usage) > prompt_tokens(unchanged.usage)
    assert_extends(changed, first)


def test_a_named_tool_is_called_and_hosted_ones_are_skipped(client: anthropic.Anthropic) -> None:
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}, CLOCK]
    fields = request(tools=tools, tool_choice={"type": "tool", "name": "get_time"})
    response = client.messages.with_raw_response.create(**fields)
    assert response.headers["hearth-skipped-tools"] == "web_search"
    assert called(response.parse()) == ["get_time"]


def test_output_follows_a_schema(client: anthropic.Anthropic) -> None:
    format = {"type": "json_schema", "schema": WEATHER["input_schema"]}
    reply = ask(client, output_config={"format": format})
    assert json.loads(text(reply)) in [{"city": "Oslo"}, {"city": "Lima"}]


def test_a_reply_ends_at_a_stop_sequence_and_continues_a_prefill(
    model_url: str, api_key: str
) -> None:
    client = connect(model_url, api_key)
    history = [user("Count to ten."), {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = ask(client, messages=history, stop_sequences=["7"], max_tokens=16)
    assert (text(reply), reply.stop_reason, reply.stop_sequence) == (
        " 5, 6, ",
        "stop_sequence",
        "7",
    )


def test_the_input_counts_are_disjoint_and_add_up_to_the_count(client: anthropic.Anthropic) -> None:
    prompt: dict[str, Any] = {
        "system": [marked(fresh_text(), HOUR)],
        "tools": [WEATHER],
        "messages": [
            user([marked(fresh_text(), SHORT)]),
            {"role": "assistant", "content": "Well, as I was about to say,"},
        ],
    }
    count = client.messages.count_tokens(model="hearth", **prompt).input_tokens
    cold, warm = stream(client, **prompt).usage, ask(client, **prompt).usage
    assert prompt_tokens(cold) == prompt_tokens(warm) == count
    assert cold.cache_creation is not None
    hour = cold.cache_creation.ephemeral_1h_input_tokens
    short = cold.cache_creation.ephemeral_5m_input_tokens
    assert min(hour, short) > 200 and hour + short == cold.cache_creation_input_tokens
    assert 0 < cold.input_tokens < 32
    assert (warm.cache_read_input_tokens or 0) >= count - SLACK_TOKENS
    assert warm.to_dict()["cached_by_tier"] == {"dram": warm.cache_read_input_tokens}


def test_no_tokens_warms_the_cache(client: anthropic.Anthropic) -> None:
    system = fresh_text()
    warming = ask(client, system=system, max_tokens=0, cache_control=SHORT)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert (warming.usage.input_tokens, warming.usage.output_tokens) == (0, 0)
    assert_extends(ask(client, system=system), warming)


def test_diagnostics_name_the_change(client: anthropic.Anthropic) -> None:
    def reason(previous: str, **fields: Any) -> str | None:
        found = stream(client, diagnostics={"previous_message_id": previous}, **fields).diagnostics
        return found.cache_miss_reason.type if found and found.cache_miss_reason else None

    system, opening = fresh_text(), user(fresh_text())
    first = ask(
        client, system=system, messages=[opening], diagnostics={"previous_message_id": None}
    )
    rest = [echo(first), user("More.")]
    assert first.diagnostics is None
    assert reason(first.id, system=system, messages=[opening, *rest]) is None
    assert reason(first.id, system=fresh_text(), messages=[opening, *rest]) == "system_changed"
    assert reason(first.id, system=system, messages=[user("No."), *rest]) == "messages_changed"
    assert reason("msg_unknown") == "previous_message_not_found"


def test_what_claude_code_sends_is_accepted_and_no_edit_is_claimed(
    client: anthropic.Anthropic,
) -> None:
    fields = request(
        model="claude-haiku-4-5",
        max_tokens=32_000,
        betas=["context-management-2025-06-27", "one-from-the-future"],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        metadata={"user_id": "someone"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        extra_headers={"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"},
        extra_body={"from_the_future": [{}]},
    )
    with client.beta.messages.stream(**fields) as events:
        reply = events.get_final_message()
    assert (reply.model, reply.stop_reason) == ("hearth", "end_turn")
    assert reply.context_management and reply.context_management.applied_edits == []


def test_overflow_has_the_wording_that_agents_compact_on(
    start_hearth: Callable[..., str], api_key: str
) -> None:
    client = connect(start_hearth("--engine=sim", "--sim=cost=0,window=128"), api_key)
    history: Any = [user(fresh_text())]
    count = client.messages.count_tokens(model="hearth", messages=history).input_tokens
    for send in (ask, stream):
        with pytest.raises(anthropic.BadRequestError) as refusal:
            send(client, messages=history)
        assert refusal.value.api_message == f"prompt is too long: {count} tokens > 127 maximum"
    assert stream(client, max_tokens=32_000).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "another"}, 404, "not_found_error", "hearth"),
        ({"messages": [user([{"type": "image"}])]}, 400, "invalid_request_error", "`image`"),
        ({"system": [marked("a", SHORT)] * 5}, 400, "invalid_request_error", "at most 4"),
        ({"system": "a" * (33 << 20)}, 413, "request_too_large", "32 MiB"),
    ],
)
def test_errors_have_a_type_and_an_id(
    client: anthropic.Anthropic, fields: dict[str, Any], status: int, kind: str, words: str
) -> None:
    with pytest.raises(anthropic.APIStatusError) as refusal:
        ask(client, **fields)
    response = refusal.value.response
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]
    assert body["request_id"] == refusal.value.request_id
    assert response.headers["x-should-retry"] == "false"


def test_a_wrong_key_is_refused(sim_url: str) -> None:
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        ask(connect(sim_url, "wrong"))
    assert refusal.value.type == "authentication_error"


def test_a_thread_is_not_found_so_that_its_client_sends_the_history(
    client: anthropic.Anthropic,
) -> None:
    with pytest.raises(anthropic.NotFoundError) as refusal:
        ask(client, extra_body={"thread": {"type": "continue", "previous_message_id": "msg_1"}})
    assert refusal.value.error_code == "thread_not_found"


def test_models_are_listed_with_their_window(client: anthropic.Anthropic) -> None:
    models = list(client.models.list(limit=1000))
    assert [model.id for model in models] == ["hearth", "anthropic-compat/hearth"]
    for model in models:
        assert client.models.retrieve(model.id).max_input_tokens == 199_999
        assert ask(client, model=model.id).content
