// Sorting the pairs of a row and a selected block by the block's place in the cache.
//
// Four small kernels have a thread for each pair, and touch only the bins of selected blocks, so
// their time does not grow with the cache. They leave a list of jobs, each a block with some of its
// readers. Atomics decide the order of both, but no pair's result depends on its place in a job.
#pragma once
#include "attention_batch.cuh"

// A bin is a block of the cache, for one KV head.
struct alignas(16) Bin {
  int readers, visible;  // the second is the most tokens that any of them sees
  int first_reader, first_job;
};

struct alignas(16) Pair {
  int bin, visible, rank, spare;  // a skipped block has the bin -1
};

struct alignas(16) Reader {
  int row, pair, visible, spare;
};

struct alignas(16) Job {
  int bin, visible, first_reader, readers;
};

struct alignas(16) Counters {
  int readers, jobs, late_jobs, jobs_taken;
};

// The compiler checks this against `_Arguments` in attention_by_block.py. A list is one row's
// blocks for one KV head, and a launch takes a range of them. An octet is eight heads.
struct Arguments {
  Batch batch;
  Counters* counters;
  Bin* bins;
  Pair* pairs;
  Reader* readers;
  Job* jobs;
  float2* weights;  // [lists, selected, octets, 8]: log2 of a part's weight, and its values' unit
  uint4* parts;     // [lists, selected, octets, 128]
  int first_list, lists, octets, cache_blocks;
  int job_readers;  // at most so many; with 0 nothing is sorted, and every pair is a job
  int late_job_readers, late_eighths;
};

// Long jobs spend least on starting, but leave the thread blocks to end far apart. So the bins with
// few readers, and some eighths of the others, become short jobs that are taken last. Those are
// listed from the end of `jobs` backwards.
DEVICE bool is_late(const Arguments& a, int bin, int readers) {
  return readers <= a.late_job_readers || bin * 0x9e3779b9u >> 29 < a.late_eighths;
}

DEVICE Job& job_at(const Arguments& a, bool late, int nth) {
  return a.jobs[late ? a.lists * a.batch.selected - 1 - nth : nth];
}

// Past the last job, the count of readers is negative.
DEVICE Job nth_job(const Arguments& a, int nth) {
  int early = a.counters->jobs;
  if (nth >= early + a.counters->late_jobs) return {0, 0, 0, -1};
  return job_at(a, nth >= early, nth >= early ? nth - early : nth);
}

// A thread's pair. A warp's lanes take the same column of neighbouring rows, which often agree.
struct Place {
  int thread, column, kv_head, row, pair;
  bool exists;

  DEVICE Place(const Arguments& a) {
    thread = blockIdx.x * LAUNCH_PAIR_THREADS + threadIdx.x;
    column = thread / a.lists, exists = column < a.batch.selected;
    int list = thread % a.lists;
    kv_head = (a.first_list + list) / a.batch.rows, row = (a.first_list + list) % a.batch.rows;
    pair = list * a.batch.selected + column;
  }
};

extern "C" __global__ void __launch_bounds__(LAUNCH_PAIR_THREADS)
gather_pairs_kernel(const __grid_constant__ Arguments a) {
  const Batch& b = a.batch;
  Place own(a);
  await_previous();
  if (!own.exists) return;
  if (own.thread == 0) *a.counters = {0, a.job_readers ? 0 : a.lists * b.selected, 0, 0};
  int block = b.blocks_of(own.kv_head, own.row)[own.column];
  Span span = Row(b, own.row).gather(b, block);
  b.report(own.kv_head, own.row, own.column, span.slot);
  int bin = span.slot < 0 ? -1 : own.kv_head * a.cache_blocks + span.slot / BLOCK_SIZE;
  if (bin < 0)
    for (int head = 0; head < 8 * a.octets; ++head)
      a.weights[(i64)own.pair * 8 * a.octets + head] = make_float2(minus_infinity(), 0);
  if (a.job_readers) {
    a.pairs[own.thread] = {bin, span.visible};
    if (bin >= 0) a.bins[bin] = {};
  } else {
    a.readers[own.thread] = {own.row, own.pair, span.visible};
    a.jobs[own.thread] = {bin, span.visible, own.thread, bin >= 0};
  }
}

extern "C" __global__ void __launch_bounds__(LAUNCH_PAIR_THREADS)
count_pairs_kernel(const __grid_constant__ Arguments a) {
  Place own(a);
  await_previous();
  Pair pair = own.exists ? a.pairs[own.thread] : Pair{-1};
  u32 alike = __match_any_sync(ALL_LANES, pair.bin);
  int leader = 31 - __clz(alike), first = 0;
  int leader_sees = __shfl_sync(ALL_LANES, pair.visible, leader);
  if (pair.bin >= 0) {
    Bin& bin = a.bins[pair.bin];
    if (lane() == leader) first = atomicAdd(&bin.readers, __popc(alike));
    if (lane() == leader || pair.visible > leader_sees) atomicMax(&bin.visible, pair.visible);
  }
  first = __shfl_sync(ALL_LANES, first, leader);
  if (pair.bin >= 0) a.pairs[own.thread].rank = first + __popc(alike & (1u << lane()) - 1);
}

// A bin's first pair finds room for all its readers and jobs.
extern "C" __global__ void __launch_bounds__(LAUNCH_PAIR_THREADS)
place_bins_kernel(const __grid_constant__ Arguments a) {
  Place own(a);
  await_previous();
  Pair pair = own.exists ? a.pairs[own.thread] : Pair{-1};
  if (pair.bin < 0 || pair.rank > 0) return;
  Bin& bin = a.bins[pair.bin];
  int readers = bin.readers, first_reader = atomicAdd(&a.counters->readers, readers);
  bool late = is_late(a, pair.bin, readers);
  int each = late ? a.late_job_readers : a.job_readers;
  bin.first_job =
      atomicAdd(late ? &a.counters->late_jobs : &a.counters->jobs, (readers + each - 1) / each);
  bin.first_reader = first_reader;
}

extern "C" __global__ void __launch_bounds__(LAUNCH_PAIR_THREADS)
list_pairs_kernel(const __grid_constant__ Arguments a) {
  Place own(a);
  await_previous();
  Pair pair = own.exists ? a.pairs[own.thread] : Pair{-1};
  if (pair.bin < 0) return;
  Bin bin = a.bins[pair.bin];
  int reader = bin.first_reader + pair.rank;
  a.readers[reader] = {own.row, own.pair, pair.visible};
  bool late = is_late(a, pair.bin, bin.readers);
  int each = late ? a.late_job_readers : a.job_readers;
  if (pair.rank % each == 0)
    job_at(a, late, bin.first_job + pair.rank / each) = {
        pair.bin, bin.visible, reader, min(bin.readers - pair.rank, each)};
}
