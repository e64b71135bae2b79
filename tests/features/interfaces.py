"""One conversation through each interface. A request is encoded before its clock starts."""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from inputs import Json, Message, Tool
from server import Server, api

Action = Callable[[], object]


@dataclass
class Asking:
    max_tokens: int = 8
    stream: bool = False
    must_call: bool = False
    schema: Json | None = None
    stop: list[str] = field(default_factory=list)
    logprobs: bool = False
    #: Fields that only one dialect has.
    extra: Json = field(default_factory=dict)


class Client:
    def __init__(self, server: Server, tools: list[Tool]) -> None:
        self.server, self.tools = server, tools

    def turn(self, messages: list[Message], asking: Asking) -> Action:
        """Adds `messages` and, once the action has run, the text of a reply that is not streamed."""
        raise NotImplementedError


class Grpc(Client):
    session = ""

    def turn(self, messages: list[Message], asking: Asking) -> Action:
        create = None if self.session else self.creation()
        schema = json.dumps(asking.schema)
        request = api.SendTurnRequest(
            session_id=self.session,
            turn_id=uuid.uuid4().hex,
            messages=[wire for message in messages for wire in self.encode(message)],
            max_tokens=asking.max_tokens,
            stop=asking.stop,
            tool_choice={"mode": "MODE_REQUIRED"} if asking.must_call else None,
            json_output={"schema_json": schema} if asking.schema else None,
            sampling={"top_logprobs": 20} if asking.logprobs else None,
        )

        def send() -> None:
            if create:
                self.server.sessions.CreateSession(create)
            *_, last = self.server.sessions.SendTurn(request)
            self.result = last.result

        return send

    def creation(self) -> Any:
        self.session = uuid.uuid4().hex
        tools = [
            {"name": tool.name, "description": tool.description, "strict": tool.strict}
            | {"schema_json": json.dumps(tool.schema)}
            for tool in self.tools
        ]
        return api.CreateSessionRequest(session_id=self.session, tools=tools)

    def encode(self, message: Message) -> Iterator[Json]:
        if not message.calls:
            yield {"role": f"ROLE_{message.role.upper()}", "text": message.text}
            return
        calls, results = [], []
        for call in message.calls:
            arguments = json.dumps(call.arguments)
            calls.append({"call": {"id": call.id, "name": "read", "arguments_json": arguments}})
            results.append({"result": {"call_id": call.id, "text": call.result}})
        yield {"role": "ROLE_ASSISTANT", "parts": calls}
        yield {"role": "ROLE_TOOL", "parts": results}


class Http(Client):
    path = ""

    def __init__(self, server: Server, tools: list[Tool]) -> None:
        super().__init__(server, tools)
        self.history: list[Json] = []
        self.reply = b""
        self.connection = server.http()
        self.connection.connect()

    def turn(self, messages: list[Message], asking: Asking) -> Action:
        if self.reply.startswith(b"{"):
            self.history.append({"role": "assistant", "content": self.text(json.loads(self.reply))})
        for message in messages:
            plain = [{"role": message.role, "content": message.text}]
            self.history += self.encode(message) if message.calls else plain
        fields = self.body(asking) | {"temperature": 0, "stream": asking.stream} | asking.extra
        body = json.dumps(fields, ensure_ascii=False).encode()

        def send() -> None:
            self.connection.request("POST", self.path, body, {"content-type": "application/json"})
            response = self.connection.getresponse()
            self.reply = response.read()
            if response.status != 200 or b'"error":{' in self.reply:
                raise RuntimeError(f"{self.path} failed: {self.reply[-400:]!r}")

        return send

    def encode(self, message: Message) -> list[Json]:
        raise NotImplementedError

    def body(self, asking: Asking) -> Json:
        raise NotImplementedError

    def text(self, reply: Json) -> Any:
        raise NotImplementedError


def function(tool: Tool, schema_key: str) -> Json:
    described = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return described | {schema_key: tool.schema}


class Messages(Http):
    path = "/v1/messages"

    def encode(self, message: Message) -> list[Json]:
        calls, results = [], []
        for call in message.calls:
            called = {"name": "read", "input": call.arguments}
            calls.append({"type": "tool_use", "id": call.id} | called)
            results.append({"type": "tool_result", "tool_use_id": call.id, "content": call.result})
        return [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]

    def body(self, asking: Asking) -> Json:
        output = {"format": {"type": "json_schema", "schema": asking.schema}}
        return {
            "messages": self.history,
            "max_tokens": asking.max_tokens,
            "tools": [function(tool, "input_schema") for tool in self.tools],
            "tool_choice": {"type": "any"} if asking.must_call else None,
            "output_config": output if asking.schema else None,
            "stop_sequences": asking.stop,
        }

    def text(self, reply: Json) -> Any:
        return reply["content"]


class Chat(Http):
    path = "/v1/chat/completions"

    def encode(self, message: Message) -> list[Json]:
        calls, results = [], []
        for call in message.calls:
            called = {"name": "read", "arguments": json.dumps(call.arguments)}
            calls.append({"type": "function", "id": call.id, "function": called})
            results.append({"role": "tool", "tool_call_id": call.id, "content": call.result})
        return [{"role": "assistant", "tool_calls": calls}, *results]

    def body(self, asking: Asking) -> Json:
        output = {"type": "json_schema", "json_schema": {"name": "out", "schema": asking.schema}}
        functions = [function(tool, "parameters") for tool in self.tools]
        return {
            "messages": self.history,
            "max_tokens": asking.max_tokens,
            "tools": [{"type": "function", "function": fields} for fields in functions],
            "tool_choice": "required" if asking.must_call else None,
            "response_format": output if asking.schema else None,
            "stop": asking.stop,
            "logprobs": asking.logprobs,
            "top_logprobs": 20 if asking.logprobs else None,
        }

    def text(self, reply: Json) -> Any:
        return reply["choices"][0]["message"]["content"]


class Responses(Http):
    path = "/v1/responses"

    def encode(self, message: Message) -> list[Json]:
        calls, results = [], []
        for call in message.calls:
            called = {"name": "read", "arguments": json.dumps(call.arguments)}
            calls.append({"type": "function_call", "call_id": call.id} | called)
            output = {"call_id": call.id, "output": call.result}
            results.append({"type": "function_call_output"} | output)
        return calls + results

    def body(self, asking: Asking) -> Json:
        output = {"format": {"type": "json_schema", "name": "out", "schema": asking.schema}}
        return {
            "input": self.history,
            "max_output_tokens": asking.max_tokens,
            "tools": [{"type": "function"} | function(tool, "parameters") for tool in self.tools],
            "tool_choice": "required" if asking.must_call else None,
            "text": output if asking.schema else None,
            "include": ["message.output_text.logprobs"] if asking.logprobs else [],
            "top_logprobs": 20 if asking.logprobs else None,
        }

    def text(self, reply: Json) -> Any:
        return reply["output"][-1]["content"][0]["text"]


CLIENTS: dict[str, type[Client]] = {
    "grpc": Grpc,
    "messages": Messages,
    "chat": Chat,
    "responses": Responses,
}
