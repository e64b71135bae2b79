// Causal attention over blocks where they lie, with an online softmax.
//
// A block of threads takes one task for one KV head. Its rows are the task's tokens times the query
// heads that share that KV head, so a key is read once for all of them. A task may cover just a
// part of the context, and parts are merged afterwards. This file holds all but the two products.
//
// A warp owns 16 rows. Lane 4g + t holds rows g and g + 8, and of every eight columns the two from
// 2t. So sum i of a lane is row g + 8 (i / 2 % 2), column 8 (i / 4) + 2t + i % 2, and sums packed
// in pairs are the left operand of the next product as they stand.
#pragma once

#include "heads.cuh"

constexpr uint32_t WHOLE = 0xffffffff;
// Below every score, yet finite: a row may see no key at all in its part of the context.
constexpr float LOWEST_PEAK = -1e30f;

struct Task {
  uint32_t query_row;
  uint32_t output_row;
  uint32_t tokens;
  // That of the first token.
  uint32_t position;
  // Where its sequence starts in the table of blocks.
  uint32_t first_block;
  // A multiple of the tile's keys.
  uint32_t first_key;
  // Likewise, or just past the last token.
  uint32_t end_key;
  // Its number among the step's parts, or WHOLE.
  uint32_t part;
};

// What parts leave for the merge, by part, KV head and row.
struct Partials {
  float* totals;
  // The log2 of the weights' unit, and their sum.
  float2* weights;
};

struct Attend {
  Pages pages;
  Partials partials;
  const Task* tasks;
  char* const* blocks;
  const bf16* qkv;
  bf16* attended;
};

// A lane's share of its two rows.
template <int HEAD>
struct Rows {
  uint32_t queries[HEAD / 4];
  uint32_t positions[2];
  float totals[HEAD / 2] = {};
  float peaks[2] = {LOWEST_PEAK, LOWEST_PEAK};
  // Of the weights in this lane's columns.
  float sums[2] = {0, 0};
  // What the newest peaks do to everything that was weighed before them.
  float corrections[2];
};

DEVICE uint32_t own_task() { return blockIdx.y; }
DEVICE uint32_t own_kv_head() { return blockIdx.x; }
DEVICE uint32_t own_row(int row) {
  return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * row;
}
DEVICE uint32_t own_column() { return threadIdx.x % 4 * 2; }
DEVICE float score_scale(int head_size) { return LOG2_E / sqrtf(head_size); }

// Where tiles may start in shared memory.
DEVICE uint32_t first_tile() {
  return (dynamic_shared_address() + SWIZZLE_BYTES - 1) & ~(SWIZZLE_BYTES - 1);
}

// The block that holds `key`. Past the task's end, its last one stands in.
DEVICE char* block_at(const Attend& job, const Task& task, uint32_t key) {
  return job.blocks[task.first_block + min(key, task.end_key - 1) / BLOCK_TOKENS];
}

template <int HEAD>
DEVICE void load_queries(Rows<HEAD>& rows, const Attend& job, const Task& task) {
  const uint32_t group = job.pages.query_heads / job.pages.kv_heads;
  const uint64_t heads = job.pages.query_heads + 2 * job.pages.kv_heads;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    // Rows past the task's end repeat its last token, and are not written.
    const uint32_t token = min(own_row(row) / group, task.tokens - 1);
    const uint32_t head = own_kv_head() * group + own_row(row) % group;
    const bf16* query = job.qkv + ((task.query_row + token) * heads + head) * HEAD + own_column();
    rows.positions[row] = task.position + token;
#pragma unroll
    for (int chunk = 0; chunk < HEAD / 8; chunk++) {
      rows.queries[2 * chunk + row] = *reinterpret_cast<const uint32_t*>(query + 8 * chunk);
    }
  }
}

template <int HEAD, int COUNT>
DEVICE void hide_the_future(const Rows<HEAD>& rows, float (&scores)[COUNT], uint32_t first_key) {
#pragma unroll
  for (int sum = 0; sum < COUNT; sum++) {
    const uint32_t key = first_key + sum / 4 * 8 + own_column() + sum % 2;
    if (key > rows.positions[sum / 2 % 2]) scores[sum] = -INFINITY;
  }
}

// Turns scores into weights, in place.
template <int HEAD, int COUNT>
DEVICE void soften(Rows<HEAD>& rows, float (&scores)[COUNT]) {
  const float scale = score_scale(HEAD);
#pragma unroll
  for (int row = 0; row < 2; row++) {
    float peak = rows.peaks[row];
#pragma unroll
    for (int index = 2 * row; index < COUNT; index += 4) {
      peak = fmaxf(peak, fmaxf(scores[index], scores[index + 1]));
    }
    peak = fmaxf(peak, shuffle_xor(peak, 1));
    peak = fmaxf(peak, shuffle_xor(peak, 2));
    rows.corrections[row] = power_of_two((rows.peaks[row] - peak) * scale);
    rows.peaks[row] = peak;
    rows.sums[row] *= rows.corrections[row];
#pragma unroll
    for (int index = 2 * row; index < COUNT; index += 4) {
      scores[index] = power_of_two(fmaf(scores[index], scale, -peak * scale));
      scores[index + 1] = power_of_two(fmaf(scores[index + 1], scale, -peak * scale));
      rows.sums[row] += scores[index] + scores[index + 1];
    }
  }
}

// Readies both operands of the second product.
template <int HEAD, int COUNT>
DEVICE void prepare_to_weigh(Rows<HEAD>& rows, const float (&softened)[2 * COUNT],
                             uint32_t (&weights)[COUNT]) {
#pragma unroll
  for (int pair = 0; pair < COUNT; pair++) {
    weights[pair] = pack(softened[2 * pair], softened[2 * pair + 1]);
  }
#pragma unroll
  for (int sum = 0; sum < HEAD / 2; sum++) rows.totals[sum] *= rows.corrections[sum / 2 % 2];
}

template <int HEAD>
DEVICE void write_results(const Rows<HEAD>& rows, const Attend& job, const Task& task) {
  const uint32_t group = job.pages.query_heads / job.pages.kv_heads, tile_rows = blockDim.x / 2;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float sum = sum_over_lanes(rows.sums[row], 4);
    const uint32_t token = own_row(row) / group;
    if (token < task.tokens && task.part == WHOLE) {
      const uint64_t heads = job.pages.query_heads;
      const uint64_t head = own_kv_head() * group + own_row(row) % group;
      bf16* output =
          job.attended + ((task.output_row + token) * heads + head) * HEAD + own_column();
      const float share = 1 / sum;
#pragma unroll
      for (int chunk = 0; chunk < HEAD / 8; chunk++) {
        const float* pair = rows.totals + 4 * chunk + 2 * row;
        *reinterpret_cast<uint32_t*>(output + 8 * chunk) = pack(pair[0] * share, pair[1] * share);
      }
    } else if (token < task.tokens) {
      const uint64_t part = task.part * job.pages.kv_heads + own_kv_head();
      const uint64_t partial = part * tile_rows + own_row(row);
      const float2 weights = {rows.peaks[row] * score_scale(HEAD), sum};
      if (own_column() == 0) job.partials.weights[partial] = weights;
      float* output = job.partials.totals + partial * HEAD + own_column();
#pragma unroll
      for (int chunk = 0; chunk < HEAD / 8; chunk++) {
        const float* pair = rows.totals + 4 * chunk + 2 * row;
        *reinterpret_cast<float2*>(output + 8 * chunk) = float2{pair[0], pair[1]};
      }
    }
  }
}
