"""What both engines' adapters are told about the pool, and how they complain when it is away."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from hearthkv import Client, Namespace, PoolError, Refused

logger = logging.getLogger("hearthkv")
COMPLAINT_INTERVAL_S = 10


@dataclass(frozen=True)
class Settings:
    address: str
    # Stands for the digest of the model's files.
    weights: str | None = None
    transport: str | None = None
    timeout: float = 2.0
    lanes: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise ValueError(f"hearthkv has no setting {unknown[0]!r}, only {', '.join(known)}")
        if "address" not in given:
            raise ValueError("hearthkv needs `address`: the HOST:PORT of a pool's transfer port")
        return cls(**given)

    def connect(self) -> Client:
        """Raises `Refused` for a wrong secret or transport. A pool that is away may come later."""
        client = Client(
            self.address, transport=self.transport, timeout=self.timeout, lanes=self.lanes
        )
        try:
            client.exists(Namespace("", "").keys([b""]))
        except Refused:
            raise
        except PoolError as error:
            logger.warning("Prompts are computed in full until Hearth's pool answers: %s", error)
        return client


class Complaints:
    """Logs at most one failure in ten seconds, since a pool that is away fails every call."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._quiet_until = 0.0

    def add(self, cause: object) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + COMPLAINT_INTERVAL_S
            logger.warning("%s: %s", self._consequence, cause)
