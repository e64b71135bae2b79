// Attention with products by single warps, which every card since Ampere has.
#pragma once

#include "attention.cuh"

// Pages of keys in shared memory, followed by those of their values.
template <int HEAD_SIZE, int TILE_KEYS, int WARPS>
struct WarpTile {
  static constexpr int HEAD = HEAD_SIZE, KEYS = TILE_KEYS;
  static constexpr int TOKEN_BYTES = HEAD * sizeof(bf16), PAGE_BYTES = BLOCK_TOKENS * TOKEN_BYTES;
  static constexpr int VALUES_OFFSET = KEYS * TOKEN_BYTES, BYTES = 2 * VALUES_OFFSET;

  DEVICE void fetch(uint32_t tile, const Attend& job, const Task& task, uint32_t first_key) {
    constexpr int BYTES_A_PASS = 16 * WARPS * WARP;
    static_assert(PAGE_BYTES % BYTES_A_PASS == 0 && KEYS % BLOCK_TOKENS == 0);
#pragma unroll
    for (int key = 0; key < KEYS; key += BLOCK_TOKENS) {
      char* block = block_at(job, task, first_key + key);
      const char* source = page_of(job.pages, block, own_kv_head(), HEAD) + 16 * threadIdx.x;
      const uint32_t target = tile + key * TOKEN_BYTES + 16 * threadIdx.x;
#pragma unroll
      for (int offset = 0; offset < PAGE_BYTES; offset += BYTES_A_PASS) {
        copy_async(target + offset, source + offset);
        copy_async(target + VALUES_OFFSET + offset, source + PAGE_BYTES + offset);
      }
    }
  }

  DEVICE void score(float (&scores)[KEYS / 2], const Rows<HEAD>& rows, uint32_t tile) {
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
    for (int chunk = 0; chunk < HEAD / 8; chunk += 2) {
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        const uint32_t own_key = key + lane / 16 * 8 + lane % 8;
        uint32_t keys[4];
        load_matrices(keys, tile + chunk_offset(HEAD, own_key, chunk + lane / 8 % 2));
        warp_multiply(scores + key / 2, rows.queries + 2 * chunk, keys);
        warp_multiply(scores + key / 2 + 4, rows.queries + 2 * chunk, keys + 2);
      }
    }
  }

  DEVICE void weigh(Rows<HEAD>& rows, const uint32_t (&weights)[KEYS / 4], uint32_t tile) {
    const uint32_t lane = threadIdx.x % WARP, first_value = tile + VALUES_OFFSET;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < HEAD / 8; chunk += 2) {
        const uint32_t offset = chunk_offset(HEAD, key + lane % 16, chunk + lane / 16);
        uint32_t values[4];
        load_matrices_transposed(values, first_value + offset);
        warp_multiply(rows.totals + 4 * chunk, weights + key / 4, values);
        warp_multiply(rows.totals + 4 * chunk + 4, weights + key / 4, values + 2);
      }
    }
  }
};

template <typename Tile, int STAGES>
DEVICE void attend_by_warps(const Attend& job) {
  constexpr int KEYS = Tile::KEYS;
  const Task task = job.tasks[own_task()];
  const auto tile = [&](uint32_t index) { return first_tile() + index % STAGES * Tile::BYTES; };
  // Commits a group even past the end, so that groups can be counted.
  const auto fetch = [&](uint32_t index) {
    const uint32_t first_key = task.first_key + index * KEYS;
    if (first_key < task.end_key) Tile::fetch(tile(index), job, task, first_key);
    commit_copies();
  };
#pragma unroll
  for (int index = 0; index < STAGES - 1; index++) fetch(index);

  Rows<Tile::HEAD> rows;
  load_queries(rows, job, task);
  for (uint32_t index = 0; task.first_key + index * KEYS < task.end_key; index++) {
    const uint32_t first_key = task.first_key + index * KEYS;
    await_copies<STAGES - 2>();
    // Now this tile is whole, and no warp reads the one before it any more.
    __syncthreads();
    fetch(index + STAGES - 1);

    float scores[KEYS / 2] = {};
    uint32_t weights[KEYS / 4];
    Tile::score(scores, rows, tile(index));
    if (first_key + KEYS - 1 > task.position) hide_the_future(rows, scores, first_key);
    soften(rows, scores);
    prepare_to_weigh(rows, scores, weights);
    Tile::weigh(rows, weights, tile(index));
  }
  write_results(rows, job, task);
}
