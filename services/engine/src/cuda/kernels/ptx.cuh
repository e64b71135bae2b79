// The PTX instructions that the kernels use, one function each.
//
// This is the only kernel source that the emulator replaces, so it holds no logic.
// Shared memory is addressed by its 32-bit offsets, as PTX does.
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__

DEVICE uint32_t dynamic_shared_address() {
  extern __shared__ uint4 dynamic_shared[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(dynamic_shared));
}

// Rounds two floats to bf16.
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

DEVICE float shuffle_xor(float value, int lanes) {
  return __shfl_xor_sync(0xffffffff, value, lanes);
}

// Starts to copy 16 bytes to shared memory.
DEVICE void copy_async(uint32_t target, const char* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(target), "l"(__cvta_generic_to_global(source))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest PENDING groups.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices. Each lane gives the address of one row.
DEVICE void load_matrices(uint32_t (&fragments)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&fragments)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row)
               : "memory");
}

// sums (16x8) += left (16x16) * right (16x8), across a warp.
DEVICE void warp_multiply(float* sums, const uint32_t* left, const uint32_t* right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS

// Hardware barriers, which fall once `threads` have arrived. Number 0 is __syncthreads'.
DEVICE void barrier_arrive(uint32_t number, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

DEVICE void barrier_sync(uint32_t number, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

// A tally is an mbarrier: eight bytes of shared memory. One of its phases ends when `senders` have
// announced their bytes, and all of those have come.
DEVICE void create_tally(uint32_t tally, uint32_t senders) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
               :
               : "r"(tally), "r"(senders)
               : "memory");
}

DEVICE void announce_bytes(uint32_t tally, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(tally), "r"(bytes)
               : "memory");
}

// Has the copy engine fill shared memory, and count the bytes on a tally.
DEVICE void copy_bulk(uint32_t target, const char* source, uint32_t bytes, uint32_t tally) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(target), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(tally)
      : "memory");
}

// Waits until the latest phase with this parity has ended.
DEVICE void await_tally(uint32_t tally, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }"
      :
      : "r"(tally), "r"(parity)
      : "memory");
}

// Must come between a write to registers and the warpgroup product that uses them.
DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void warpgroup_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the register across the fences and waits around it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) : : "memory"); }
DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value) : : "memory"); }

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define FACTORS \
  "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int(adds)), \
      "n"(TRANSPOSED)
#define FIRST_32_SUMS                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// Starts sums (64x64) = left (64x16) * right (16x64), plus the old sums if `adds`, across four
// warps. `right` describes shared memory, whose rows run along its columns if TRANSPOSED.
template <int TRANSPOSED>
DEVICE void warpgroup_multiply(float (&sums)[32], const uint32_t* left, uint64_t right, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32_SUMS "}, "
      "{%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"
      : SUMS_16(0), SUMS_16(16)
      : FACTORS);
}

// The same with 128 columns.
template <int TRANSPOSED>
DEVICE void warpgroup_multiply(float (&sums)[64], const uint32_t* left, uint64_t right, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32_SUMS ", "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, adds, 1, 1, %70; }"
      : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
      : FACTORS);
}
#endif
