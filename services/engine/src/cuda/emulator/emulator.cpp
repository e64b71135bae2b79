// The kernels' own source as a library for the CPU. Each entry point runs a whole launch.

#include "ptx.h"

struct Launch {
  Dimensions grid;
  uint32_t threads;
  uint32_t shared_bytes;
  const void* job;
  size_t job_bytes;
};

// Returns null, or what a card would have refused or done unpredictably.
template <typename Job>
static const char* run(const Launch& launch, uint32_t most_threads, void (*kernel)(const Job&)) {
  if (launch.job_bytes != sizeof(Job)) return "the job is not this kernel's";
  if (launch.threads > most_threads || launch.threads % 32) return "a wrong number of threads";
  if (!launch.grid.x || !launch.grid.y || launch.grid.y > 65535) return "a wrong grid";
  Job job;
  memcpy(&job, launch.job, sizeof(Job));
  threads::kernel = [&] { kernel(job); };
  threads::fault = nullptr;
  blockDim.x = launch.threads;
  for (uint32_t thread = 0; thread < launch.threads; thread++) threads::create(thread);

  for (uint32_t block = 0; block < launch.grid.x * launch.grid.y && !threads::fault; block++) {
    blockIdx = {block % launch.grid.x, block / launch.grid.x};
    shared_memory.assign(launch.shared_bytes / 16, Chunk{});
    backgrounds.clear();
    tallies.clear();
    if (launch.shared_bytes) backgrounds.resize(launch.threads);
    threads::run_block(block % 2);
  }
  return threads::fault;
}

#define KERNEL(name, Job, most_threads, ...)             \
  extern "C" const char* name(const Launch* launch) {    \
    return run<Job>(*launch, most_threads, __VA_ARGS__); \
  }

#include "../kernels/kernels.cu"
