// CUDA's threads as fibers, one block at a time.
//
// A warp runs as far as it can before the next one starts, and every other block takes its warps in
// reverse. So a missing barrier gives a wrong result every time, and not just now and then.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

struct Dimensions {
  uint32_t x, y;
};

static Dimensions threadIdx, blockIdx, blockDim;

namespace threads {

constexpr uint32_t LANES = 32, MOST_THREADS = 1024;

enum State { READY, AT_WARP_BARRIER, DONE };

struct Fiber {
  jmp_buf resume_at;
  State state;
  uint32_t exchanges;
  alignas(64) char stack[64 << 10];
};

static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static std::function<void()> kernel;
// The first thing that would have been undefined on a card.
static const char* fault;
// Counts the waits that have ended. A round of all warps without one is a deadlock.
static uint64_t progress;

struct Barrier {
  uint32_t arrived, falls;
};

static Barrier barriers[16];

static void require(bool holds, const char* otherwise) {
  if (!holds && !fault) fault = otherwise;
}

// Unlike swapcontext, these jumps make no system call.
__attribute__((noinline)) static void pause(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume_at)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(uint32_t thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume_at, 1);
}

static void serve() {
  for (;;) {
    pause(DONE);
    kernel();
  }
}

__attribute__((noinline)) static void create(uint32_t thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack;
  context.uc_stack.ss_size = sizeof(Fiber::stack);
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

template <typename Condition>
static void wait_until(const Condition& holds) {
  while (!holds()) pause(READY);
  progress++;
}

static void arrive(uint32_t number, uint32_t threads) {
  Barrier& barrier = barriers[number];
  if (++barrier.arrived == threads) barrier = {0, barrier.falls + 1};
}

static void synchronise(uint32_t number, uint32_t threads) {
  const uint32_t falls = barriers[number].falls;
  arrive(number, threads);
  wait_until([&] { return barriers[number].falls != falls; });
}

static uint32_t count_in(State state, uint32_t first, uint32_t count) {
  const auto is_in = [&](const Fiber& fiber) { return fiber.state == state; };
  return std::count_if(fibers + first, fibers + first + count, is_in);
}

static void run_warp(uint32_t first) {
  for (uint64_t before = ~progress; before != progress;) {
    before = progress;
    for (uint32_t thread = first; thread < first + LANES; thread++) {
      if (fibers[thread].state == READY) resume(thread);
    }
    if (count_in(AT_WARP_BARRIER, first, LANES) == LANES) {
      for (uint32_t lane = 0; lane < LANES; lane++) fibers[first + lane].state = READY;
      progress++;
    }
  }
}

static void run_block(bool reversed) {
  const uint32_t warps = blockDim.x / LANES;
  for (Barrier& barrier : barriers) barrier = {};
  for (uint32_t thread = 0; thread < blockDim.x; thread++) {
    fibers[thread].state = READY;
    fibers[thread].exchanges = 0;
  }
  for (uint64_t before = ~progress; before != progress && !fault;) {
    before = progress;
    for (uint32_t turn = 0; turn < warps; turn++) {
      run_warp((reversed ? warps - 1 - turn : turn) * LANES);
    }
  }
  require(count_in(DONE, 0, blockDim.x) == blockDim.x, "some threads wait for ever");
  for (Barrier& barrier : barriers) require(!barrier.arrived, "some threads skipped a barrier");
}

// Shows `mine` to the warp, and returns what each lane showed. It lasts until the next exchange.
template <typename Value>
static const Value* exchange(const Value& mine) {
  static Value boards[MOST_THREADS / LANES][2][LANES];
  Value* board = boards[threadIdx.x / LANES][fibers[threadIdx.x].exchanges++ % 2];
  board[threadIdx.x % LANES] = mine;
  pause(AT_WARP_BARRIER);
  return board;
}

}  // namespace threads

static void __syncthreads() { threads::synchronise(0, blockDim.x); }
