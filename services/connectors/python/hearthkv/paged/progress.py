"""Decides what one request loads and saves. Only whole blocks move, and only computed ones are
saved. A prefix counts as found when every group and shard has what its next token attends to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hearthkv import Client, Keys

# A load that fails is followed by a new lookup, which may find a shorter prefix. Then no more.
MOST_LOADS = 2

# Given the keys so far, the tokens in a block and a number of blocks, derives the keys that follow,
# up to that number. It gives fewer if the request has no more.
Naming = Callable[[Keys, int, int], Keys]
# The pages of a request in one group, given a range of its blocks. None where there is no page.
PageTable = Callable[[int, slice], Sequence[int | None]]


@dataclass(frozen=True)
class Group:
    """Layers that share a page table."""

    block_tokens: int
    # How many earlier tokens the engine keeps. None for all of them.
    window_tokens: int | None
    shards: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """Each shard moves its own part of these blocks."""

    group: int
    keys: Keys
    pages: list[int]


class Progress:
    def __init__(self, groups: Sequence[Group], naming: Naming) -> None:
        self._groups = groups
        self._naming = naming
        self._keys = {group.block_tokens: Keys() for group in groups}
        # For each group, the blocks that were found in the pool or have been offered to it.
        self._saved = [0] * len(groups)
        # Kept while the request waits for room, since it is then looked up at every step.
        self._chains: list[tuple[Keys, int, int | None]] = []
        self._held_tokens = 0
        self._loads = 0

    def look_up(self, client: Client, held_tokens: int, total_tokens: int) -> int:
        """How many tokens the pool adds to those that the engine holds. The last token is always
        left to compute."""
        self._held_tokens = held_tokens
        if self._loads >= MOST_LOADS:
            return 0
        self._saved = [0] * len(self._groups)
        self._chains = self._chains or [
            (keys.part(number, shard), group.block_tokens, group.window_tokens)
            for number, group in enumerate(self._groups)
            for keys in [self._leading_keys(group, total_tokens)]
            for shard in group.shards
        ]
        ends = client.resumable(self._chains)
        stored_tokens = max(ends, default=0)
        self._saved = [stored_tokens // group.block_tokens for group in self._groups]
        if stored_tokens < held_tokens:
            ends = client.resumable(self._chains, held_tokens)
        useful = [end for end in ends if held_tokens < end < total_tokens]
        return max(useful, default=held_tokens) - held_tokens

    def load(self, table: PageTable, found_tokens: int) -> list[Move]:
        """Follows a `look_up`, once the engine has given the tokens their pages."""
        self._loads += 1
        moves = []
        for number, group in enumerate(self._groups):
            keys = self._leading_keys(group, self._held_tokens + found_tokens)
            moves += self._moves(table, number, keys, self._held_tokens // group.block_tokens)
        return moves

    def run(self) -> None:
        """The request is scheduled. If it is preempted, it will have more tokens to look up."""
        self._chains, self._loads = [], 0

    def save(self, table: PageTable, computed_tokens: int) -> list[Move]:
        """What the pool lacks of the tokens that are computed by the end of this step."""
        moves = []
        for number, group in enumerate(self._groups):
            if computed_tokens // group.block_tokens > self._saved[number]:
                keys = self._leading_keys(group, computed_tokens)
                moves += self._moves(table, number, keys, self._saved[number])
                self._saved[number] = max(self._saved[number], len(keys))
        return moves

    def _leading_keys(self, group: Group, tokens: int) -> Keys:
        blocks, keys = tokens // group.block_tokens, self._keys[group.block_tokens]
        if len(keys) < blocks:
            keys += self._naming(keys, group.block_tokens, blocks)
            self._keys[group.block_tokens] = keys
        return keys if len(keys) <= blocks else keys[:blocks]

    @staticmethod
    def _moves(table: PageTable, group: int, keys: Keys, first: int) -> list[Move]:
        """Leaves out the leading blocks that have left the window, and so have no page."""
        places, pages = table(group, slice(first, len(keys))), []
        for page in reversed(places):
            if page is None:
                break
            pages.append(page)
        end = first + len(places)
        return [Move(group, keys[end - len(pages) : end], pages[::-1])] if pages else []
