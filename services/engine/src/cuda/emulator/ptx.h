// `../kernels/ptx.cuh` on the CPU, written from the PTX ISA's definitions of the instructions.
//
// Whatever is asynchronous happens as late as the ISA allows, and until then its target is NaN.
#pragma once

#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "threads.h"

#define DEVICE static inline
#define __shared__ static
#define HAS_WARPGROUPS

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

using std::min;
using threads::exchange;
using threads::require;

DEVICE float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
DEVICE float __fdividef(float above, float below) { return above / below; }
DEVICE float rsqrtf(float value) { return 1 / sqrtf(value); }
DEVICE void sincospif(float angle, float* sine, float* cosine) {
  *sine = sin(M_PI * angle);
  *cosine = cos(M_PI * angle);
}

DEVICE uint32_t pack(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

DEVICE float half_of(uint32_t pair, uint32_t which) {
  return __uint_as_float(pair >> 16 * which << 16);
}

DEVICE float power_of_two(float exponent) { return exp2f(exponent); }
DEVICE uint32_t own_lane() { return threadIdx.x % 32; }
DEVICE float shuffle_xor(float value, int lanes) { return exchange(value)[own_lane() ^ lanes]; }

// The least alignment that a card promises.
constexpr uint32_t SHARED_START = 16;

struct Chunk {
  std::array<uint16_t, 8> values = {0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff};
};

// One thread's asynchronous operations.
struct Queue {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> groups;

  void commit() { groups.push_back(std::exchange(open, {})); }

  void await(size_t pending) {
    for (; groups.size() > pending; groups.pop_front()) {
      for (const auto& operation : groups.front()) operation();
    }
  }
};

struct Background {
  Queue copies, products;
};

struct Tally {
  uint32_t senders, announced, phase;
  int64_t missing_bytes;
  Queue copies;
};

static std::vector<Chunk> shared_memory;
static std::vector<Background> backgrounds;
static std::map<uint32_t, Tally> tallies;

DEVICE uint32_t dynamic_shared_address() { return SHARED_START; }

DEVICE Chunk& chunk_at(uint32_t address) {
  static Chunk outside;
  const uint32_t index = (address - SHARED_START) / 16;
  require(address % 16 == 0, "a misaligned address in shared memory");
  require(index < shared_memory.size(), "an address outside shared memory");
  return index < shared_memory.size() ? shared_memory[index] : outside;
}

DEVICE void start_copy(Queue& queue, uint32_t target, const char* source) {
  require(uintptr_t(source) % 16 == 0, "a misaligned source of a copy");
  Chunk* chunk = &(chunk_at(target) = Chunk{});
  queue.open.push_back([=] { memcpy(&chunk->values, source, 16); });
}

DEVICE void copy_async(uint32_t target, const char* source) {
  start_copy(backgrounds[threadIdx.x].copies, target, source);
}

DEVICE void commit_copies() { backgrounds[threadIdx.x].copies.commit(); }

template <int PENDING>
DEVICE void await_copies() {
  backgrounds[threadIdx.x].copies.await(PENDING);
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Lane 4g + t gets row g, columns 2t and 2t + 1.
static void load_fragments(uint32_t (&fragments)[4], uint32_t row, bool transposed) {
  const uint32_t* rows = exchange(row);
  const uint32_t g = own_lane() / 4, t = own_lane() % 4;
  for (int matrix = 0; matrix < 4; matrix++) {
    const auto element = [&](uint32_t row, uint32_t column) -> uint32_t {
      if (transposed) std::swap(row, column);
      return chunk_at(rows[8 * matrix + row]).values[column];
    };
    fragments[matrix] = element(g, 2 * t) | element(g, 2 * t + 1) << 16;
  }
}

DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) { load_fragments(to, row, false); }
DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
  load_fragments(to, row, true);
}

using Line = std::array<float, 16>;

DEVICE float dot(const Line& left, const Line& right) {
  float sum = 0;
  for (int k = 0; k < 16; k++) sum += left[k] * right[k];
  return sum;
}

// What a lane holds of a product's operands.
struct Operands {
  uint32_t left[4], right[2];
};

// Of a 16x16 left operand, lane 4g + t has (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8),
// each with the element to its right. This returns the rows g and g + 8.
static std::array<Line, 2> own_rows(const Operands* lanes) {
  std::array<Line, 2> rows;
  for (int row = 0; row < 2; row++) {
    for (int k = 0; k < 16; k++) {
      rows[row][k] = half_of(lanes[own_lane() / 4 * 4 + k % 8 / 2].left[k / 8 * 2 + row], k % 2);
    }
  }
  return rows;
}

// Of the right operand it has (2t, g) and (2t + 8, g), each with the element below. Of the sums it
// has (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
static void warp_multiply(float* sums, const uint32_t* left, const uint32_t* right) {
  const Operands* lanes =
      exchange(Operands{{left[0], left[1], left[2], left[3]}, {right[0], right[1]}});
  const auto rows = own_rows(lanes);
  for (int side = 0; side < 2; side++) {
    const uint32_t n = own_lane() % 4 * 2 + side;
    Line column;
    for (int k = 0; k < 16; k++) column[k] = half_of(lanes[4 * n + k % 8 / 2].right[k / 8], k % 2);
    for (int row = 0; row < 2; row++) sums[2 * row + side] += dot(rows[row], column);
  }
}

DEVICE void barrier_arrive(uint32_t number, uint32_t count) { threads::arrive(number, count); }
DEVICE void barrier_sync(uint32_t number, uint32_t count) { threads::synchronise(number, count); }

DEVICE void create_tally(uint32_t tally, uint32_t senders) {
  require(tally % 8 == 0, "a misaligned tally");
  chunk_at(tally & ~15u);
  tallies[tally] = Tally{senders};
}

DEVICE void announce_bytes(uint32_t address, uint32_t bytes) {
  Tally& tally = tallies[address];
  require(++tally.announced <= tally.senders, "a tally has too many senders");
  tally.missing_bytes += bytes;
  threads::progress++;
}

DEVICE void copy_bulk(uint32_t target, const char* source, uint32_t bytes, uint32_t address) {
  Tally& tally = tallies[address];
  for (uint32_t at = 0; at < bytes; at += 16) start_copy(tally.copies, target + at, source + at);
  tally.missing_bytes -= bytes;
}

DEVICE void await_tally(uint32_t address, uint32_t parity) {
  Tally& tally = tallies[address];
  threads::wait_until([&] {
    if (tally.phase % 2 != parity) return true;
    if (tally.announced < tally.senders || tally.missing_bytes != 0) return false;
    tally.copies.commit();
    tally.copies.await(0);
    tally.announced = 0;
    tally.phase++;
    return true;
  });
}

DEVICE void warpgroup_fence() {}
DEVICE void warpgroup_commit() { backgrounds[threadIdx.x].products.commit(); }

template <int PENDING>
DEVICE void warpgroup_await() {
  backgrounds[threadIdx.x].products.await(PENDING);
}

template <typename Register>
DEVICE void pin(Register&) {}

// A column of the matrix that a descriptor names, by the canonical layouts of the 128-byte swizzle.
static Line described_column(uint64_t descriptor, uint32_t n, bool transposed) {
  require(descriptor >> 46 == 1 << 16, "a descriptor of another swizzle, or with a base offset");
  const uint32_t start = (descriptor & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16;
  Line column;
  for (uint32_t k = 0; k < 16; k++) {
    const uint32_t line = transposed ? k : n, along = transposed ? n : k;
    const uint32_t plain =
        start + line / 8 * stride + line % 8 * 128 + along / 64 * leading + along % 64 * 2;
    const uint32_t address = plain ^ (plain >> 7 & 7) << 4;
    column[k] = half_of(chunk_at(address & ~15u).values[address % 16 / 2], 0);
  }
  return column;
}

// Each warp has 16 of the rows, laid out as for warp_multiply, once for every eight columns.
template <int TRANSPOSED, int COUNT>
static void warpgroup_multiply(float (&sums)[COUNT], const uint32_t* left, uint64_t right,
                               bool adds) {
  const auto rows = own_rows(exchange(Operands{{left[0], left[1], left[2], left[3]}, {}}));
  backgrounds[threadIdx.x].products.open.push_back([=, &sums] {
    for (int pair = 0; pair < COUNT / 4; pair++) {
      for (int side = 0; side < 2; side++) {
        const uint32_t n = 8 * pair + own_lane() % 4 * 2 + side;
        const Line column = described_column(right, n, TRANSPOSED);
        for (int row = 0; row < 2; row++) {
          float& sum = sums[4 * pair + 2 * row + side];
          sum = (adds ? sum : 0) + dot(rows[row], column);
        }
      }
    }
  });
}
