// The entry points. Each takes one structure, which `../jobs.rs` mirrors, as it does the tiles.

#ifdef __CUDACC__
#include "ptx.cuh"

#define KERNEL(name, Job, most_threads, ...)                                          \
  extern "C" __global__ void __launch_bounds__(most_threads, 1) name(const Job job) { \
    __VA_ARGS__(job);                                                                 \
  }
#endif

#include "carry.cuh"
#include "merge.cuh"
#include "rows.cuh"
#include "warpgroups.cuh"
#include "warps.cuh"

KERNEL(gather, Gather, 1024, gather_row)
KERNEL(add_norm, AddNorm, 1024, add_and_normalise)
KERNEL(gate, Gate, 256, gate_row)
KERNEL(rotations, Rotations, 64, tabulate_rotations)
KERNEL(store_heads, Store, 128, position_and_store)
KERNEL(carry, Carry, 256, carry_token)
KERNEL(merge, Merge, 128, merge_parts)

KERNEL(attend_narrow_64, Attend, 32, attend_by_warps<WarpTile<64, 32, 1>, 3>)
KERNEL(attend_narrow_128, Attend, 32, attend_by_warps<WarpTile<128, 32, 1>, 3>)
KERNEL(attend_ampere_64, Attend, 256, attend_by_warps<WarpTile<64, 64, 8>, 2>)
KERNEL(attend_ampere_128, Attend, 256, attend_by_warps<WarpTile<128, 64, 8>, 2>)
#ifdef HAS_WARPGROUPS
KERNEL(attend_hopper_64, Attend, 256, attend_by_warpgroups<64>)
KERNEL(attend_hopper_128, Attend, 256, attend_by_warpgroups<128>)
#endif
