"""What a case is, and the list of them all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from inputs import Tool
from interfaces import CLIENTS, Action, Client
from server import Bench, Server

HTTP = ["messages", "chat", "responses"]


@dataclass
class Trial:
    bench: Bench
    #: Shared by a feature's trials.
    server: Server
    interface: str
    size: int
    random: Random

    def client(self, tools: Sequence[Tool] = (), server: Server | None = None) -> Client:
        return CLIENTS[self.interface](server or self.server, list(tools))


#: Yields actions without end. Only those are timed, and not what it does between them.
Script = Callable[[Trial], Iterator[Action]]


@dataclass
class Case:
    #: With `N` where the size goes.
    name: str
    size: int
    interfaces: Sequence[str]
    script: Script


CASES: list[Case] = []


def case(name: str, size: int, interfaces: Sequence[str] = (*CLIENTS,)) -> Callable[[Script], None]:
    return lambda script: CASES.append(Case(name, size, interfaces, script))
