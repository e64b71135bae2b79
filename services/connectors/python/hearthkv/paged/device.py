"""Copies between the pool and pages on a GPU, on a stream of its own.

    pages <-gather, scatter-> device buffer <-DMA-> two pinned buffers <-client-> pool

One pinned buffer is with the GPU while the other is with the pool. A call returns, or raises, only
when its stream is idle.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from hearthkv import Blocks, Client, Keys, Pages

BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class Chunk:
    """As many blocks as a buffer holds."""

    keys: Keys
    pages: torch.Tensor
    # A row of bytes for each block.
    on_device: torch.Tensor
    pinned: torch.Tensor
    # The GPU is done with `pinned`.
    copied: torch.cuda.Event

    def blocks(self) -> Blocks:
        return Pages([self.pinned.numpy()]).select(range(len(self.keys)))

    def beside(self, stacks: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each stack, and its columns of the device buffer in the same shape."""
        columns = self.on_device.split([stack[0].nbytes for stack in stacks], dim=1)
        for stack, staged in zip(stacks, columns, strict=True):
            yield stack, staged.view(stack.dtype).unflatten(1, stack.shape[1:])


class DeviceCopier:
    def __init__(self, client: Client, groups: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """Each layer is a tensor of bytes, whose first axis is the page."""
        self._client = client
        self._stacks = {group: stack_layers(layers) for group, layers in groups.items()}
        self._page_bytes = {
            group: sum(layer[0].nbytes for layer in layers) for group, layers in groups.items()
        }
        self._device = next(iter(groups.values()))[0].device
        size = max(BUFFER_BYTES, *self._page_bytes.values())
        self._stream = torch.cuda.Stream(self._device)
        with self._working():
            self._on_device = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._pinned = [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(2)
        ]
        self._copied = [torch.cuda.Event() for _ in range(2)]

    def fence(self) -> Callable[[], None]:
        begun = torch.cuda.current_stream(self._device).record_event()
        return lambda: self._stream.wait_event(begun)

    def load(self, group: int, keys: Keys, pages: list[int]) -> bool:
        with self._working():
            for chunk in self._chunks(group, keys, pages):
                chunk.copied.synchronize()
                blocks = chunk.blocks()
                if self._client.get(chunk.keys, blocks) != blocks.sizes():
                    return False
                chunk.on_device.copy_(chunk.pinned, non_blocking=True)
                chunk.copied.record()
                for stack, staged in chunk.beside(self._stacks[group]):
                    stack.index_copy_(0, chunk.pages, staged)
        return True

    def save(self, group: int, keys: Keys, pages: list[int]) -> bool:
        with self._working():
            before = None
            for chunk in self._chunks(group, keys, pages):
                for stack, staged in chunk.beside(self._stacks[group]):
                    torch.index_select(stack, 0, chunk.pages, out=staged)
                chunk.pinned.copy_(chunk.on_device, non_blocking=True)
                chunk.copied.record()
                if before and not self._put(before):
                    return False
                before = chunk
            return before is None or self._put(before)

    def _put(self, chunk: Chunk) -> bool:
        chunk.copied.synchronize()
        return all(self._client.put(chunk.keys, chunk.blocks()))

    @contextmanager
    def _working(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self._device):
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                self._stream.synchronize()

    def _chunks(self, group: int, keys: Keys, pages: list[int]) -> Iterator[Chunk]:
        page_bytes = self._page_bytes[group]
        numbers = torch.tensor(pages, dtype=torch.int64, device=self._device)
        length = len(self._on_device) // page_bytes
        for turn, start in enumerate(range(0, len(pages), length)):
            chosen = slice(start, start + length)
            count = len(keys[chosen])
            on_device = self._on_device[: count * page_bytes].view(count, page_bytes)
            pinned = self._pinned[turn % 2][: count * page_bytes].view(count, page_bytes)
            yield Chunk(keys[chosen], numbers[chosen], on_device, pinned, self._copied[turn % 2])


def stack_layers(layers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views evenly spaced layers of one allocation as one tensor of [page, layer, ...], so that
    one kernel gathers them all. Its elements are as wide as the addresses allow."""
    runs: list[list[torch.Tensor]] = []
    for layer in layers:
        if runs and continues(runs[-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    stacks = []
    for first, *others in runs:
        step = others[0].data_ptr() - first.data_ptr() if others else first.stride(0)
        shape = (first.shape[0], 1 + len(others), *first.shape[1:])
        stacks.append(first.as_strided(shape, (first.stride(0), step, *first.stride()[1:])))
    lengths = [
        length
        for stack in stacks
        for length in (stack.storage_offset(), stack.shape[-1], *stack.stride()[:-1])
    ]
    is_aligned = all(length % torch.int64.itemsize == 0 for length in lengths)
    return [stack.view(torch.int64) for stack in stacks] if is_aligned else stacks


def continues(run: Sequence[torch.Tensor], layer: torch.Tensor) -> bool:
    last = run[-1]
    step = layer.data_ptr() - last.data_ptr()
    return bool(
        layer.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
        and (layer.shape, layer.stride()) == (last.shape, last.stride())
        and step > 0
        and (len(run) == 1 or step == last.data_ptr() - run[-2].data_ptr())
    )
