"""Chat Completions and Responses, through OpenAI's own package."""

import json
from collections.abc import Callable
from typing import Any, Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseUsage
from prompts import SLACK_TOKENS, fresh_text, user

WEATHER: dict[str, Any] = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK: dict[str, Any] = {**WEATHER, "name": "get_time", "description": "Gives a city's time."}
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]
TOOLS: list[Any] = [{"type": "function", **tool} for tool in (WEATHER, CLOCK)]


class Verdict(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_cold: bool


def connect(url: str, key: str) -> openai.OpenAI:
    """A client that checks every response and event against the package's types."""
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=key,
        max_retries=0,
        timeout=300,
        _strict_response_validation=True,
    )


@pytest.fixture
def client(sim_url: str, api_key: str) -> openai.OpenAI:
    return connect(sim_url, api_key)


def request(**fields: Any) -> dict[str, Any]:
    return {"model": "hearth", "temperature": 0, **fields}


def chat(client: openai.OpenAI, **fields: Any) -> ChatCompletion:
    fields = request(max_tokens=96, stream_options={"include_usage": True}, **fields)
    with client.chat.completions.stream(**fields) as events:
        return events.get_final_completion()


def respond(client: openai.OpenAI, **fields: Any) -> Response:
    response: Response = client.responses.create(**request(max_output_tokens=96, **fields))
    return response


def stream(client: openai.OpenAI, **fields: Any) -> Response:
    with client.responses.stream(**request(max_output_tokens=96, **fields)) as events:
        return events.get_final_response()


def usage(response: Response) -> ResponseUsage:
    assert response.usage is not None
    return response.usage


def results(response: Response) -> list[dict[str, Any]]:
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
        for call in calls
    ]


def assert_continues(earlier: Response, later: Response) -> None:
    """All whole blocks of the earlier prompt and reply were read from the cache."""
    cached_tokens = usage(later).input_tokens_details.cached_tokens
    assert usage(earlier).total_tokens - SLACK_TOKENS <= cached_tokens < usage(later).input_tokens


def test_a_streamed_chat_tool_loop_hits_the_cache_on_every_turn(client: openai.OpenAI) -> None:
    messages: list[Any] = [{"role": "developer", "content": fresh_text()}, user("Weather?")]
    earlier_tokens = 0
    for finish_reason in ["tool_calls", "tool_calls", "stop"]:
        reply = chat(client, messages=messages, tools=CHAT_TOOLS)
        assert reply.choices[0].finish_reason == finish_reason
        assert reply.usage is not None and reply.usage.prompt_tokens_details is not None
        cached_tokens = reply.usage.prompt_tokens_details.cached_tokens or 0
        assert earlier_tokens - SLACK_TOKENS <= cached_tokens < reply.usage.prompt_tokens
        earlier_tokens = reply.usage.total_tokens
        messages.append(reply.choices[0].message)
        for call in reply.choices[0].message.tool_calls or []:
            assert call.type == "function"
            assert json.loads(call.function.arguments)["city"] in ["Oslo", "Lima"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Rain."})
    assert messages[-1].content


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_streamed_responses_tool_loop_hits_the_cache_on_every_turn(
    client: openai.OpenAI, is_stored: bool
) -> None:
    items: list[Any] = [user("Weather?")]
    fields = {"instructions": fresh_text(), "tools": TOOLS, "store": is_stored}
    replies = [stream(client, input=items, **fields)]
    while new := results(replies[-1]):
        items += [*replies[-1].output, *new]
        chained = {"input": new, "previous_response_id": replies[-1].id}
        replies.append(stream(client, **(chained if is_stored else {"input": items}), **fields))
        assert_continues(*replies[-2:])
    assert len(replies) == 3 and replies[-1].output_text


def test_references_to_stored_items_hit_the_cache(client: openai.OpenAI) -> None:
    items: list[Any] = [user("Weather?")]
    fields = {"instructions": fresh_text(), "tools": TOOLS}
    replies = [stream(client, input=items, **fields)]
    for _ in range(3):
        items += [{"type": "item_reference", "id": item.id} for item in replies[-1].output]
        items += results(replies[-1]) or [user("And tomorrow?")]
        replies.append(stream(client, input=items, **fields))
        assert_continues(*replies[-2:])


def test_a_real_model_completes_a_tool_loop_on_both_apis(model_url: str, api_key: str) -> None:
    client = connect(model_url, api_key)
    question = user("What is the weather in Oslo?")
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    asked = stream(client, input=[question], tools=TOOLS[:1], **forced)
    message = chat(client, messages=[question], tools=CHAT_TOOLS[:1], **forced).choices[0].message
    [item], [call] = asked.output, message.tool_calls or []
    assert item.type == "function_call" and call.type == "function"
    assert json.loads(item.arguments)["city"] in ["Oslo", "Lima"]
    assert (item.name, item.arguments) == (call.function.name, call.function.arguments)

    items = [question, item, *results(asked)]
    answer = respond(client, input=items, tools=TOOLS[:1], tool_choice="none")
    assert_continues(asked, answer)
    messages = [question, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    fields = request(messages=messages, tools=CHAT_TOOLS[:1], tool_choice="none", max_tokens=96)
    assert answer.output_text
    assert client.chat.completions.create(**fields).choices[0].message.content == answer.output_text

    verdict = client.responses.parse(text_format=Verdict, **request(input="Is Oslo cold?"))
    assert isinstance(verdict.output_parsed, Verdict)


def test_hosted_tools_are_skipped_and_named(client: openai.OpenAI) -> None:
    tools = [{"type": "web_search"}, *TOOLS, {"type": "file_search", "vector_store_ids": []}]
    raw = client.responses.with_raw_response.create(**request(input="Hi", tools=tools))
    assert raw.headers["hearth-skipped-tools"] == "web_search, file_search"
    assert [tool.type for tool in raw.parse().tools] == ["function", "function"]
    without = client.responses.input_tokens.count(input="Hi", tools=TOOLS)
    assert usage(raw.parse()).input_tokens == without.input_tokens


def test_a_call_into_a_namespace_names_it(client: openai.OpenAI) -> None:
    tools = [*TOOLS, {"type": "namespace", "name": "sky", "description": "Up.", "tools": TOOLS}]
    allowed = [{"type": "function", "namespace": "sky", "name": "get_weather"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    items: list[Any] = [user(fresh_text())]
    asked = stream(client, input=items, tools=tools, tool_choice=choice)
    call = asked.output[0]
    assert call.type == "function_call" and (call.namespace, call.name) == ("sky", "get_weather")
    later = stream(client, input=[*items, *asked.output, *results(asked)], tools=tools)
    assert_continues(asked, later)


def test_a_compaction_request_without_tools_hits_the_cache(client: openai.OpenAI) -> None:
    items: list[Any] = [user(fresh_text())]
    asked = stream(client, input=items, tools=TOOLS)
    summary = stream(client, input=[*items, *asked.output, *results(asked), user("Summarise.")])
    assert_continues(asked, summary)
    assert [item.type for item in summary.output] == ["message"]


def test_warming_writes_the_prompt_and_diagnostics_name_a_change(client: openai.OpenAI) -> None:
    text = fresh_text()
    warmed = respond(client, input=text, prompt_cache_options={"prewarm": True})
    details = usage(warmed).input_tokens_details
    assert (warmed.status, warmed.output) == ("completed", [])
    assert details.cached_tokens + details.cache_write_tokens == usage(warmed).input_tokens

    def diagnose(response_id: str, **fields: Any) -> dict[str, Any]:
        options = {"comparison_response_id": response_id}
        response = respond(client, input=text, prompt_cache_options=options, **fields)
        assert response.prompt_cache_diagnostics is not None
        return response.prompt_cache_diagnostics.to_dict()

    assert diagnose(warmed.id) == {"type": "cache_hit"}
    assert diagnose(warmed.id, tools=TOOLS)["reason"] == "tools_changed"
    assert diagnose("resp_unknown") == {"type": "comparison_response_not_found"}


def test_a_response_that_was_not_stored_cannot_be_continued(client: openai.OpenAI) -> None:
    first = respond(client, input="Hi", store=False)
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(client, input="Again", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"


def test_overflow_has_the_code_and_the_words_that_agents_look_for(
    start_hearth: Callable[..., str], api_key: str
) -> None:
    client = connect(start_hearth("--engine=sim", "--sim=cost=0,window=128"), api_key)
    words = r"prompt is too long: \d+ tokens > 127 maximum.*maximum context length is 128 tokens"
    for send, field in [(chat, "messages"), (stream, "input")]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            send(client, **{field: [user(fresh_text())]})
        assert refusal.value.code == "context_length_exceeded"
        assert refusal.value.response.headers["x-should-retry"] == "false"
