// Positioning a row's heads, and writing its keys and values into their block.
//
// A block is [layer][KV head][keys, values] pages, each of 32 tokens in bf16. Whatever lies past a
// sequence's end in its last block is finite, so a weight of zero cancels it.
#pragma once

#include "octets.cuh"

constexpr int BLOCK_TOKENS = 32;

// One layer's part of every block.
struct Pages {
  uint64_t layer_offset;
  uint32_t query_heads;
  uint32_t kv_heads;
};

// A page is laid out as warpgroup products read shared memory, so that it is copied there in one
// piece, and pages end to end are a tile. Eight tokens by 64 dimensions make a swizzle: a line for
// each token, whose 16-byte chunks are permuted by its number to spread a column over all banks.
constexpr int LINE_BYTES = 128;
constexpr int SWIZZLE_BYTES = 8 * LINE_BYTES;

DEVICE uint32_t chunk_offset(uint32_t head_size, uint32_t token, uint32_t chunk) {
  const uint32_t swizzle = token / 8 * (head_size / 64) + chunk / 8;
  return swizzle * SWIZZLE_BYTES + token % 8 * LINE_BYTES + (chunk ^ token) % 8 * 16;
}

DEVICE bf16* chunk_of(char* pages, uint32_t head_size, uint32_t token, uint32_t chunk) {
  return reinterpret_cast<bf16*>(pages + chunk_offset(head_size, token, chunk));
}

// The keys of one head in one block. Its values follow them.
DEVICE char* page_of(const Pages& pages, char* block, uint32_t kv_head, uint32_t head_size) {
  const uint32_t head_bytes = 2 * BLOCK_TOKENS * head_size * sizeof(bf16);
  return block + pages.layer_offset + kv_head * head_bytes;
}

struct Row {
  char* block;
  uint32_t position;
  // How many tokens after this one to clear, so that a partial block that is published carries
  // nothing of the slot's last user.
  uint32_t blanks;
};

DEVICE void rotate(Octet& low, Octet& high, const float2* rotations) {
#pragma unroll
  for (int index = 0; index < 8; index++) {
    const float x = low.at[index], y = high.at[index];
    const float2 rotation = rotations[index];
    low.at[index] = x * rotation.x - y * rotation.y;
    high.at[index] = y * rotation.x + x * rotation.y;
  }
}

// Writes a chunk of each half of a row's head into one of `pages`, and the blanks that follow.
DEVICE void store_token(char* pages, uint32_t size, uint32_t page, const Row& row, uint32_t chunk,
                        Octet low, Octet high) {
  const uint32_t own_token = page * BLOCK_TOKENS + row.position % BLOCK_TOKENS;
  for (uint32_t token = own_token; token <= own_token + row.blanks; token++) {
    store(chunk_of(pages, size, token, chunk), low);
    store(chunk_of(pages, size, token, chunk + size / 16), high);
    low = high = Octet{};
  }
}

struct Rotations {
  const Row* rows;
  const float* frequencies;
  // For each row and frequency, the cosine and the sine.
  float2* table;
  uint64_t frequency_count;
  double amplitude;
};

// One block for each row, and one thread for each frequency.
DEVICE void tabulate_rotations(const Rotations& job) {
  // The angle is rounded to a float, as in training. Only its reduction needs more precision.
  const float angle = float(job.rows[blockIdx.x].position) * job.frequencies[threadIdx.x];
  const double turns = angle * 0.15915494309189535;
  float sine, cosine;
  sincospif(float(2 * (turns - rint(turns))), &sine, &cosine);
  job.table[blockIdx.x * job.frequency_count + threadIdx.x] =
      float2{float(job.amplitude * cosine), float(job.amplitude * sine)};
}

struct Store {
  Pages pages;
  // Each row is queries, keys and values. The queries are rewritten in place.
  bf16* qkv;
  const bf16* bias;
  // Both null, or neither.
  const bf16* query_gains;
  const bf16* key_gains;
  const float2* rotations;
  const Row* rows;
  uint32_t head_size;
  float epsilon;
};

// A thread takes eight dimensions from a head's first half, and the eight that turn with them.
DEVICE void position_and_store(const Store& job) {
  const uint32_t row = blockIdx.x, size = job.head_size, half = size / 2, lanes = half / 8;
  const uint32_t first_key = job.pages.query_heads, first_value = first_key + job.pages.kv_heads;
  const uint32_t heads = first_value + job.pages.kv_heads;
  const uint32_t thread = blockIdx.y * blockDim.x + threadIdx.x;
  // Surplus threads stay for the shuffles.
  const uint32_t head = min(thread / lanes, heads - 1), dimension = 8 * (thread % lanes);

  bf16* projected = job.qkv + uint64_t(row) * heads * size;
  Octet low = load_biased(projected, job.bias, head * size + dimension);
  Octet high = load_biased(projected, job.bias, head * size + half + dimension);
  const float squares = sum_over_lanes(sum_of_squares(low) + sum_of_squares(high), lanes);
  if (thread / lanes >= heads) return;

  if (head < first_value) {
    if (job.query_gains) {
      const bf16* gains = head < first_key ? job.query_gains : job.key_gains;
      const float factor = rsqrtf(squares / size + job.epsilon);
      scale(low, factor, load(gains + dimension));
      scale(high, factor, load(gains + half + dimension));
    }
    rotate(low, high, job.rotations + uint64_t(row) * half + dimension);
  }

  if (head < first_key) {
    store(projected + head * size + dimension, low);
    store(projected + head * size + half + dimension, high);
    return;
  }

  const Row place = job.rows[row];
  const bool is_value = head >= first_value;
  char* page = page_of(job.pages, place.block, head - (is_value ? first_value : first_key), size);
  store_token(page, size, is_value, place, dimension / 8, low, high);
}
