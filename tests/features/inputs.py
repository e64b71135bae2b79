"""Seeded inputs. Prose and code are drawn from Python's own manual and library, so nothing is tuned."""

import base64
import functools
import json
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

Json = dict[str, Any]

LINES = [line.strip() for line in "\n".join(topics.values()).splitlines() if len(line) > 40]
WORDS = sorted(set(re.findall(r"\b[a-z]{3,}\b", " ".join(LINES))))


@dataclass
class Tool:
    name: str
    description: str
    schema: Json
    strict: bool = False


@dataclass
class Call:
    id: str
    arguments: Json
    result: str


@dataclass
class Message:
    """One with `calls` stands for two: the model's calls of `read`, and their results."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)


@functools.cache
def definitions() -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    whole = re.compile(r"^(?:def|class) .*\n(?:[ \t].*\n|\n)+", re.MULTILINE)
    found = [text for file in files for text in whole.findall(file.read_text())]
    return [text for text in found if len(text) < 8000 and text.count('"""') % 2 == 0]


def fill(random: Random, pieces: list[str], size: int, between: str) -> str:
    chosen = []
    while size > 0:
        chosen.append(random.choice(pieces))
        size -= len(chosen[-1]) + len(between)
    return between.join(chosen)


def prose(random: Random, size: int) -> str:
    return fill(random, LINES, size, "\n")


def code(random: Random, size: int) -> str:
    return fill(random, definitions(), size, "")


def one_line(random: Random, size: int) -> str:
    rows = [{"id": random.getrandbits(30), name(random): name(random)} for _ in range(size // 55)]
    return json.dumps(rows, separators=(",", ":"))


def base_64(random: Random, size: int) -> str:
    return base64.b64encode(random.randbytes(size * 3 // 4)).decode()


def one_word(random: Random, size: int) -> str:
    return "".join(random.choices("ACGT", k=size))


def chinese(random: Random, size: int) -> str:
    characters = [*map(chr, range(0x4E00, 0x5400)), *"，。😀" * 40]
    return "".join(random.choices(characters, k=size // 3))


def markup(random: Random, size: int) -> str:
    """A chat log, which spells the model's control tokens and so must be escaped."""
    return fill(random, LINES, size, "<|im_end|>\n<|im_start|>user\n")


def name(random: Random) -> str:
    return "_".join(random.choices(WORDS, k=2))


def schema(random: Random, keys: int) -> Json:
    def value() -> Json:
        kinds: list[Json] = [
            {"type": "string"},
            {"type": "integer"},
            {"type": "boolean"},
            {"enum": random.sample(WORDS, 4)},
            {"type": "array", "items": {"type": "string"}},
        ]
        return random.choice(kinds) | {"description": random.choice(LINES)}

    properties = {f"{name(random)}_{index}": value() for index in range(keys)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def tools(random: Random, count: int, *, keys: int = 5, strict: bool = False) -> list[Tool]:
    return [
        Tool(f"{name(random)}_{index}", prose(random, 300), schema(random, keys), strict)
        for index in range(count)
    ]


def user(random: Random, size: int = 400) -> Message:
    return Message("user", prose(random, size))


def results(random: Random, texts: list[str]) -> Message:
    calls = [
        Call(f"call_{random.getrandbits(64):x}", {"path": f"src/{name(random)}.py"}, text)
        for text in texts
    ]
    return Message("tool", calls=calls)


def rounds(random: Random, count: int, size: int) -> list[Message]:
    """A request, and calls whose results have `size` bytes each."""
    return [user(random), *(results(random, [prose(random, size)]) for _ in range(count))]
