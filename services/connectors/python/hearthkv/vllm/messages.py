"""What passes between the connector's copies. vLLM carries these with each step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from hearthkv.paged import Move


@dataclass
class Shard(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What one worker holds. Workers with the same number hold the same bytes."""

    number: int
    # Everything that decides the meaning of those bytes.
    layout: str
    # For each layer group that it has.
    page_bytes: dict[int, int]


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    # By request.
    loads: dict[str, list[Move]] = field(default_factory=dict)
    # By a number of their own, since a save may outlive its request.
    saves: dict[int, list[Move]] = field(default_factory=dict)


@dataclass
class EndedSaves(KVConnectorWorkerMetadata):  # type: ignore[misc]
    # A save is listed once by each worker.
    numbers: list[int]

    def aggregate(self, other: "EndedSaves") -> "EndedSaves":
        return EndedSaves(self.numbers + other.numbers)
