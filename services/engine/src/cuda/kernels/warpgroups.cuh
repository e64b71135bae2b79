// Attention with Hopper's products by four warps, which run in the background.
//
// Two warpgroups of 64 rows take turns. In turn i one starts the scores of tile i and the weighing
// of tile i - 1, and its softmax then hides behind the products of the other. So stage i of shared
// memory holds the keys of tile i and the values of tile i - 1, and the copy engine fills it.
#pragma once

#include "attention.cuh"

#ifdef HAS_WARPGROUPS

template <typename Register, int COUNT>
DEVICE void pin_all(Register (&registers)[COUNT]) {
#pragma unroll
  for (int index = 0; index < COUNT; index++) pin(registers[index]);
}

template <int HEAD>
struct Stages {
  static constexpr int COUNT = 3, KEYS = 128, PAGES = KEYS / BLOCK_TOKENS;
  static constexpr int PAGE_BYTES = BLOCK_TOKENS * HEAD * sizeof(bf16);
  static constexpr int VALUES_OFFSET = PAGES * PAGE_BYTES, BYTES = 2 * VALUES_OFFSET;

  DEVICE uint32_t start(uint32_t turn) { return first_tile() + turn % COUNT * BYTES; }
  DEVICE uint32_t tally(uint32_t turn) { return first_tile() + COUNT * BYTES + turn % COUNT * 8; }
  DEVICE void await(uint32_t turn) { await_tally(tally(turn), turn / COUNT % 2); }

  // Sends one of a stage's pages of keys, and the values that go with the page of `earlier_keys`.
  DEVICE void send(uint32_t turn, uint32_t page, const char* keys, const char* earlier_keys) {
    const uint32_t target = start(turn) + page * PAGE_BYTES;
    announce_bytes(tally(turn), (bool(keys) + bool(earlier_keys)) * PAGE_BYTES);
    if (keys) copy_bulk(target, keys, PAGE_BYTES, tally(turn));
    if (!earlier_keys) return;
    copy_bulk(target + VALUES_OFFSET, earlier_keys + PAGE_BYTES, PAGE_BYTES, tally(turn));
  }

  // The descriptor of a matrix in the 128-byte swizzle. Its stride leads to the next eight tokens,
  // and its leading offset to the next 64 dimensions.
  DEVICE uint64_t describe(uint32_t stage, uint32_t offset) {
    constexpr uint32_t SWIZZLE_128 = 1u << 30, STRIDE = 8 * HEAD * sizeof(bf16) / 16;
    constexpr uint32_t LEADING = SWIZZLE_BYTES / 16 << 16;
    return uint64_t(SWIZZLE_128 | STRIDE) << 32 | (LEADING + (stage & 0x3ffff) / 16 + offset / 16);
  }

  DEVICE void score(float (&scores)[KEYS / 2], const Rows<HEAD>& rows, uint32_t turn) {
    pin_all(scores);
    warpgroup_fence();
#pragma unroll
    for (int chunk = 0; chunk < HEAD / 8; chunk += 2) {
      const uint64_t keys = describe(start(turn), chunk_offset(HEAD, 0, chunk));
      warpgroup_multiply<0>(scores, rows.queries + 2 * chunk, keys, chunk > 0);
    }
    warpgroup_commit();
  }

  DEVICE void weigh(Rows<HEAD>& rows, uint32_t (&weights)[KEYS / 4], uint32_t turn) {
    pin_all(rows.totals);
    pin_all(weights);
    warpgroup_fence();
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      const uint64_t values = describe(start(turn), VALUES_OFFSET + chunk_offset(HEAD, key, 0));
      warpgroup_multiply<1>(rows.totals, weights + key / 4, values, true);
    }
    warpgroup_commit();
  }
};

// Waits for all but the newest PENDING products. The one into `sums` must be among them.
template <int PENDING, int COUNT>
DEVICE void await_product(float (&sums)[COUNT]) {
  warpgroup_await<PENDING>();
  pin_all(sums);
}

template <int HEAD>
DEVICE void attend_by_warpgroups(const Attend& job) {
  using Stage = Stages<HEAD>;
  constexpr uint32_t KEYS = Stage::KEYS, GROUP_THREADS = 4 * WARP, THREADS = 2 * GROUP_THREADS;
  const Task task = job.tasks[own_task()];
  const uint32_t tiles = (task.end_key - task.first_key + KEYS - 1) / KEYS;
  const bool goes_second = threadIdx.x >= GROUP_THREADS;
  const auto first_key = [&](uint32_t tile) { return task.first_key + tile * KEYS; };

  // Each warp of the second group has one sender, for one page of every stage. It looks an address
  // up a turn before it needs it.
  const bool sends = goes_second && threadIdx.x % WARP == 0;
  const uint32_t page = threadIdx.x / WARP % Stage::PAGES;
  const auto block_in = [&](uint32_t tile) {
    return block_at(job, task, first_key(tile) + page * BLOCK_TOKENS);
  };
  char* next_block = block_in(0);
  const char* last_keys = nullptr;
  const auto send = [&](uint32_t turn) {
    if (!sends || turn > tiles) return;
    const char* keys = turn < tiles ? page_of(job.pages, next_block, own_kv_head(), HEAD) : nullptr;
    Stage::send(turn, page, keys, last_keys);
    last_keys = keys;
    next_block = block_in(turn + 1);
  };
  if (threadIdx.x < Stage::COUNT) create_tally(Stage::tally(threadIdx.x), Stage::PAGES);
  __syncthreads();
  send(0);
  Rows<HEAD> rows;
  load_queries(rows, job, task);
  send(1);

  const auto take_turn = [&] { barrier_sync(1 + goes_second, THREADS); };
  // By now both groups have finished with the stage before this turn's, if this is the second.
  const auto end_turn = [&](uint32_t turn) {
    barrier_arrive(2 - goes_second, THREADS);
    send(turn + 2);
  };
  if (goes_second) barrier_arrive(1, THREADS);

  float scores[KEYS / 2] = {};
  uint32_t weights[KEYS / 4];
  Stage::await(0);
  take_turn();
  Stage::score(scores, rows, 0);
  end_turn(0);
  await_product<0>(scores);
  hide_the_future(rows, scores, first_key(0));
  soften(rows, scores);
  Stage::await(1);
  prepare_to_weigh(rows, scores, weights);

  const auto play = [&](uint32_t turn, bool meets_the_future) {
    take_turn();
    Stage::score(scores, rows, turn);
    Stage::weigh(rows, weights, turn);
    end_turn(turn);
    await_product<1>(scores);
    if (meets_the_future) hide_the_future(rows, scores, first_key(turn));
    soften(rows, scores);
    pin_all(scores);
    // Its loop also keeps the assembler from lifting the next wait above the softmax.
    Stage::await(turn + 1);
    await_product<0>(rows.totals);
    prepare_to_weigh(rows, scores, weights);
  };
  uint32_t turn = 1;
  for (; turn < tiles && first_key(turn + 1) <= task.position + 1; turn++) play(turn, false);
  for (; turn < tiles; turn++) play(turn, true);

  take_turn();
  Stage::weigh(rows, weights, tiles);
  if (!goes_second) end_turn(tiles);
  await_product<0>(rows.totals);
  write_results(rows, job, task);
}

#endif
