// Carrying KV to earlier positions: values keep their bits, and keys are turned.
#pragma once

#include "heads.cuh"

struct Carry {
  const Row* sources;
  const Row* targets;
  // For each frequency, the cosine and the sine of the turn.
  const float2* turn;
  uint32_t head_size;
  // Of keys and of values, in all layers.
  uint32_t pages;
};

// A block of threads takes a token, and a thread the same dimensions as when it is stored.
DEVICE void carry_token(const Carry& job) {
  const Row source = job.sources[blockIdx.x], target = job.targets[blockIdx.x];
  const uint32_t size = job.head_size, lanes = size / 16;
  for (uint32_t item = threadIdx.x; item < job.pages * lanes; item += blockDim.x) {
    const uint32_t page = item / lanes, chunk = item % lanes;
    const uint32_t token = page * BLOCK_TOKENS + source.position % BLOCK_TOKENS;
    Octet low = load(chunk_of(source.block, size, token, chunk));
    Octet high = load(chunk_of(source.block, size, token, chunk + lanes));
    if (page % 2 == 0) rotate(low, high, job.turn + 8 * chunk);
    store_token(target.block, size, page, target, chunk, low, high);
  }
}
