"""The vLLM connector's planner and keys, on a real pool, under a stand-in for vLLM's scheduler.
A page that is right holds its block's hash."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace as Record
from typing import Any

import pytest

from hearthkv import Pages, identity
from hearthkv.paged import HostCopier, Mover
from hearthkv.settings import Settings
from tests import stand_ins
from tests.pool import AMPLE_S, Pool
from tests.stand_ins import BLOCK_TOKENS, PAGES, Manager, Request, vllm_config
from tests.test_paged import end

PAGE_BYTES = 32
# Four whole blocks, and some more.
PROMPT, WHOLE_TOKENS = bytes(range(140)), 128
SCOPE = {"tenant": "a", "purge_epoch": 0, "global_blocks": 0}


class Engine:
    def __init__(self, pool: Pool, model: Path, layout: str = "plain") -> None:
        self.manager = Manager()
        settings = Settings(pool.address, timeout=AMPLE_S)
        shards = [stand_ins.Shard(0, layout, {0: PAGE_BYTES})]
        self.planner = stand_ins.Planner(vllm_config(model), settings, self.manager, shards)
        self.memory = memoryview(bytearray(PAGES * PAGE_BYTES))
        copier = HostCopier(pool.client(), {0: Pages([self.memory.cast("B", (PAGES, PAGE_BYTES))])})
        self.mover = Mover(lambda: copier, 0, [0], saves=True)

    def pages(self, request: Request) -> list[memoryview]:
        table = self.manager.tables[request.request_id]
        return [self.memory[page.block_id * PAGE_BYTES :][:PAGE_BYTES] for page in table]

    def plan(self, scheduled: dict[str, int], preempted: Sequence[Request] = ()) -> Any:
        step = Record(
            scheduled_new_reqs=[],
            num_scheduled_tokens=scheduled,
            preempted_req_ids={request.request_id for request in preempted},
        )
        return self.planner.plan(step)

    def admit(self, request: Request, before_load: Callable[[], None] = lambda: None) -> int:
        """Returns the tokens that were loaded. A failed load is looked up again, as in vLLM."""
        for _ in range(10):
            held = request.num_computed_tokens = self.manager.admit(request)
            if not (found := self.planner.look_up(request, held)):
                return 0
            self.manager.allocate(request, held + found)
            self.planner.load(request, found)
            before_load()
            self.mover.loads.start(request.request_id, self.plan({}).loads[request.request_id])
            if end(self.mover.loads):
                request.num_computed_tokens += found
                return found
            self.manager.free(request)
        pytest.fail("the request loads for ever")

    def compute(self, request: Request, until: int) -> None:
        held = request.num_computed_tokens
        self.manager.schedule(request, until)
        plan = self.plan({request.request_id: until - held})
        for block in range(held // BLOCK_TOKENS, until // BLOCK_TOKENS):
            self.pages(request)[block][:] = request.block_hashes[block]
        request.num_computed_tokens = until
        for number, moves in plan.saves.items():
            self.mover.saves.start(number, moves)
            assert end(self.mover.saves)
            self.planner.end_saves([number])

    def serve(self, request: Request, before_load: Callable[[], None] = lambda: None) -> int:
        """Returns the tokens that were loaded, and checks the pages."""
        loaded = self.admit(request, before_load)
        self.compute(request, request.num_tokens)
        whole = self.pages(request)[: len(request.block_hashes)]
        assert [bytes(page) for page in whole] == request.block_hashes
        self.planner.finish(request)
        self.manager.free(request)
        assert not any(page.ref_cnt for page in self.manager.block_pool.blocks)
        return loaded


def write_weights(folder: Path, weights: bytes) -> Path:
    """Serves as a model or as an adapter."""
    folder.mkdir(exist_ok=True)
    (folder / "weights.safetensors").write_bytes(weights)
    (folder / "adapter_config.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return write_weights(tmp_path / "model", b"model")


@pytest.fixture
def old_files(monkeypatch: pytest.MonkeyPatch) -> None:
    """Every file of the test counts as older than its engines."""
    monkeypatch.setattr(identity, "STARTED_NS", 2 * time.time_ns())


@pytest.mark.parametrize("hearth", [None, SCOPE])
def test_a_second_engine_loads_what_the_first_saved(pool: Pool, model: Path, hearth: Any) -> None:
    assert Engine(pool, model).serve(Request(PROMPT, hearth=hearth)) == 0
    second = Engine(pool, model)
    assert second.serve(Request(PROMPT[:80] + bytes(60), hearth=hearth)) == 64
    assert second.serve(Request(PROMPT, hearth=hearth)) == 64, "only what it does not hold"


@pytest.mark.usefixtures("old_files")
def test_keys_bind_weights_layout_salt_adapter_and_tenant(
    pool: Pool, model: Path, tmp_path: Path
) -> None:
    other, third = (write_weights(tmp_path / name, name.encode()) for name in ("other", "third"))
    variants: list[tuple[Path, str, dict[str, Any]]] = [
        (model, "plain", {}),
        (other, "plain", {}),
        (model, "packed", {}),
        (model, "plain", {"salt": "a"}),
        (model, "plain", {"salt": "b"}),
        (model, "plain", {"adapter": other}),
        (model, "plain", {"adapter": third}),
        (model, "plain", {"hearth": SCOPE}),
        (model, "plain", {"hearth": SCOPE | {"tenant": "b"}}),
        (model, "plain", {"hearth": SCOPE | {"purge_epoch": 1}}),
    ]
    for expected in (0, WHOLE_TOKENS):
        for weights, layout, given in variants:
            loaded = Engine(pool, weights, layout).serve(Request(PROMPT, **given))
            assert loaded == expected, (weights, layout, given)


@pytest.mark.usefixtures("old_files")
def test_a_request_stops_saving_when_its_adapter_changes(
    pool: Pool, model: Path, tmp_path: Path
) -> None:
    adapter = write_weights(tmp_path / "adapter", b"old")
    engine, request = Engine(pool, model), Request(PROMPT, adapter=adapter)
    engine.admit(request)
    engine.compute(request, 64)
    write_weights(adapter, b"newer")
    engine.compute(request, len(PROMPT))
    write_weights(adapter, b"old")
    assert Engine(pool, model).serve(Request(PROMPT, adapter=adapter)) == 64


def test_a_failed_load_is_recomputed_and_saved_again(pool: Pool, model: Path) -> None:
    def empty_the_pool() -> None:
        pool.kill()
        pool.start()

    Engine(pool, model).serve(Request(PROMPT))
    assert Engine(pool, model).serve(Request(PROMPT), empty_the_pool) == 0
    assert Engine(pool, model).serve(Request(PROMPT)) == WHOLE_TOKENS


def test_pages_of_a_request_preempted_in_the_step_that_scheduled_them_are_never_hit(
    pool: Pool, model: Path
) -> None:
    engine, victim = Engine(pool, model), Request(PROMPT)
    engine.admit(victim)
    engine.compute(victim, 80)
    engine.manager.schedule(victim, len(PROMPT))
    engine.manager.free(victim)
    assert not engine.plan({}, preempted=[victim]).saves

    follower = Request(PROMPT)
    assert engine.manager.admit(follower) == 64, "the computed pages stay, and no others"
    engine.manager.free(follower)
    engine.serve(follower)
    assert Engine(pool, model).serve(Request(PROMPT)) == WHOLE_TOKENS


def test_a_drafting_pipeline_is_refused_only_on_the_old_model_runner(model: Path) -> None:
    config = vllm_config(model)
    config.parallel_config.pipeline_parallel_size = 2
    config.speculative_config = Record(method="ngram")
    stand_ins.refuse_unsupported(config)
    config.use_v2_model_runner = False
    with pytest.raises(ValueError, match="speculative decoding in a pipeline"):
        stand_ins.refuse_unsupported(config)
    config.speculative_config = None
    stand_ins.refuse_unsupported(config)
