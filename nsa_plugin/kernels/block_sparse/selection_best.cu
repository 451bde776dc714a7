// The best blocks of each query, from the scores that selection_scores.cu has just written.
//
// A thread block takes one query, and holds all that it searches in registers. Each quad, or four
// neighbouring threads, has up to QUAD_RUNS neighbouring runs of 16 scores. selection_hopper.py
// adds that and LAUNCH_THREAD_BYTES, and launches enough threads for the table's width.
//
// A long row of pooled keys takes two searches. The first is among the runs' maxima. Its k best
// scores must lie in the k runs that this finds, ties included, so the second reads only those.
//
// A search narrows a range around the k-th score by histograms. Those only count, so the order of
// their atomics cannot show.
#include "selection.cuh"

constexpr int THREAD_BINS = 4;  // one uint4
constexpr int MOST_RANKED = 128;  // so few scores are sooner compared, each with each

static_assert(QUAD_RUNS * RUN == 4 * 32, "a word has a bit for each of a thread's scores");
static_assert(LAUNCH_THREAD_BYTES == THREAD_BINS * sizeof(int), "the launch allocates the bins");

// All scores above `high` are selected, and the first `wanted` of those from `low` to `high`.
struct Range {
  u32 low, high, wanted;
  bool is_all_wanted;
};

struct Shared {
  u32 warp_values[2][32];
  u32 bin, wanted, in_bin;
  u32 outside;  // never read
};

// The threads that a query needs. The others have left.
struct Team {
  Shared& s;
  u32* bins;
  int threads;

  DEVICE u32 sum_before(u32 own, u32& total) const {
    return ::sum_before(own, threads, s.warp_values[0], total);
  }

  DEVICE u32 sum_before(u32 own) const {
    u32 total;
    return sum_before(own, total);
  }
};

DEVICE uint4 load_or_zeros(bool is_wanted, const u32* four) {
  uint4 loaded = {};
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
               "@wanted ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(loaded.x), "+r"(loaded.y), "+r"(loaded.z), "+r"(loaded.w)
               : "l"(four), "r"((int)is_wanted));
  return loaded;
}

// A thread's scores: four of each of its quad's runs. Those past the last are 0, and lose ties.
struct Held {
  uint4 fours[QUAD_RUNS];
  int quad_runs, first_run;

  // Share out `count` scores: the first, or those of the listed runs.
  DEVICE Held(const Arguments& a, const u32* all, int count, bool is_listed, const int* list) {
    int runs = ceil_div(count, RUN), quarter = lane() % 4;
    quad_runs = (runs - 1) / a.searching_quads + 1, first_run = threadIdx.x / 4 * quad_runs;
    const u32* own = all + 4 * quarter;
    UNROLL for (int i = 0; i < QUAD_RUNS && i < quad_runs; ++i) {
      bool exists = first_run + i < runs;
      u32 run = exists && is_listed ? list[first_run + i] : first_run + i;
      fours[i] = load_or_zeros(exists, own + RUN * run);
    }
    int last = runs - 1 - first_run, left = count - RUN * (runs - 1) - 2 * quarter;
    if (count % RUN == 0 || (u32)last >= quad_runs) return;
    UNROLL for (int i = 0; i < QUAD_RUNS && i < quad_runs; ++i) {
      if (i == last && left <= 0) fours[i].x = 0;
      if (i == last && left <= 1) fours[i].y = 0;
      if (i == last && left <= 8) fours[i].z = 0;
      if (i == last && left <= 9) fours[i].w = 0;
    }
  }

  // `visit(score, a bit of its own)`. The bits are those that `mask` can reorder at least cost.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    UNROLL for (int i = 0; i < QUAD_RUNS && i < quad_runs; ++i) {
      u32 bit = 1u << i % 2 * RUN + i / 2 * 2;
      visit(fours[i].x, bit), visit(fours[i].y, bit << 1);
      visit(fours[i].z, bit << 8), visit(fours[i].w, bit << 9);
    }
  }

  // Return which of 32 neighbouring scores, from `first_index`, pass a test. The quad trades bits.
  template <class Test>
  DEVICE u32 mask(Test passes) const {
    u32 own = 0, ordered = 0;
    each([&](u32 score, u32 bit) { own |= passes(score) ? bit : 0; });
    UNROLL for (int from = 0; from < 4; ++from)
      ordered |= (__shfl_sync(ALL_LANES, own, from, 4) >> lane() % 4 * 2 & 0x03030303) << 2 * from;
    return ordered;
  }

  DEVICE int first_index() const { return RUN * (first_run + lane() % 4 * 2); }
};

// Return a range from the lowest of the threads' best scores, which is a guess, to the highest.
DEVICE Range guess_range(const Team& team, const Held& held) {
  u32 best = 0;
  held.each([&](u32 score, u32) { best = max(best, score); });
  u32 high = __reduce_max_sync(ALL_LANES, best);
  u32 below = __reduce_min_sync(ALL_LANES, best - 1);  // a thread that has no scores has no say
  if (lane() == 0) team.s.warp_values[0][warp()] = high, team.s.warp_values[1][warp()] = below;
  __syncthreads();
  int other = 32 * lane() < team.threads ? lane() : 0;
  high = __reduce_max_sync(ALL_LANES, team.s.warp_values[0][other]);
  below = __reduce_min_sync(ALL_LANES, team.s.warp_values[1][other]);
  return {below + 1, high};
}

// A conditional atomic would need a branch, so scores outside the range are counted too, apart.
DEVICE void count_in_bins(const Team& team, const Held& held, Range range, int shift) {
  u32 bins = offset_of(team.bins), apart = offset_of(&team.s.outside);
  held.each([&](u32 score, u32) {
    u32 distance = score - range.low;
    u32 bin = distance <= range.high - range.low ? bins + 4 * (distance >> shift) : apart;
    asm volatile("red.shared.add.u32 [%0], 1;" :: "r"(bin) : "memory");
  });
}

// Narrow a range until all of it is wanted, or all of it is one value. Its `low` may be too high at
// first. The bins are zero before and after.
DEVICE Range narrow(const Team& team, const Held& held, Range range) {
  int bin_bits = 31 - __clz(THREAD_BINS * team.threads);
  u32 own_bins = THREAD_BINS * (team.threads - 1 - threadIdx.x);  // the first has the highest
  Shared& s = team.s;
  ROLLED while (true) {
    int shift = max(32 - __clz(range.high - range.low) - bin_bits, 0);
    count_in_bins(team, held, range, shift);
    __syncthreads();
    uint4 own = *(uint4*)&team.bins[own_bins];
    *(uint4*)&team.bins[own_bins] = {};
    u32 in_own = own.x + own.y + own.z + own.w, total, above = team.sum_before(in_own, total);
    if (total < range.wanted) {
      range = {0, range.low - 1, range.wanted - total};
      continue;
    }

    if (u32 wanted = range.wanted - above; wanted - 1 < in_own) {
      u32 bin = own_bins + 3, in_bin = own.w;
      if (wanted > in_bin) wanted -= in_bin, --bin, in_bin = own.z;
      if (wanted > in_bin) wanted -= in_bin, --bin, in_bin = own.y;
      if (wanted > in_bin) wanted -= in_bin, --bin, in_bin = own.x;
      s.bin = bin, s.wanted = wanted, s.in_bin = in_bin;
    }
    __syncthreads();
    u32 low = range.low + (s.bin << shift);
    range = {low, low + min(range.high - low, (1u << shift) - 1), s.wanted, s.wanted == s.in_bin};
    if (shift == 0 || range.is_all_wanted) return range;
  }
}

// List what a narrowed range selects, in ascending order.
DEVICE void list_selected(const Team& team, const Held& held, Range range, int* list) {
  u32 selected = held.mask([&](u32 score) { return score >= range.low; });
  if (!range.is_all_wanted) {
    u32 tied = held.mask([&](u32 score) { return score == range.low; });
    int ties_left = range.wanted - team.sum_before(__popc(tied));
    ROLLED for (; ties_left > 0 && tied; --ties_left) tied &= tied - 1;
    selected ^= tied;
    __syncthreads();
  }
  int* next = list + team.sum_before(__popc(selected)) + __popc(selected);
  ROLLED while (selected) {
    int last = 31 - __clz(selected);
    *--next = held.first_index() + last, selected ^= 1u << last;
  }
  __syncthreads();
}

// Each thread counts the scores that beat its own. An earlier one need only beat its own less 1.
DEVICE void select_by_rank(const Team& team, const u32* scores, int count, int wanted, int* out,
                           int first_block) {
  int index = threadIdx.x, better = 0;
  u32 own = team.bins[index] = index < count ? max(scores[place_of(index)], 1u) : 0;
  __syncthreads();
  _Pragma("unroll 4") for (int other = 0; other < team.threads; other += 4) {
    uint4 four = *(uint4*)&team.bins[other];
    better += (four.x > own - (other < index)) + (four.y > own - (other + 1 < index));
    better += (four.z > own - (other + 2 < index)) + (four.w > own - (other + 3 < index));
  }
  bool is_selected = index < count && better < wanted;
  int place = team.sum_before(is_selected);
  if (is_selected) out[place] = first_block + index;
}

DEVICE int tokens_of(const Arguments& a, int row) {
  auto first_row = [&](int request) { return first_row_of(a, request); };
  int owner = has_bounds(a) ? last_at_most(row, a.requests, first_row) : row / a.request_rows;
  Request request(a, owner);
  return request.first_row <= row && row < request.end_row ? request.tokens(a, row) : 0;
}

extern "C" __global__ void __launch_bounds__(1024)
best_blocks_kernel(const __grid_constant__ Arguments a) {
  __shared__ Shared s;
  extern __shared__ __align__(16) u32 bins[];  // two lists of k follow
  ((uint4*)bins)[threadIdx.x] = {};

  // The last scores to be written are the likeliest to be in L2, and their rows the longest.
  u32 query = gridDim.x - 1 - blockIdx.x;
  int row = a.first_row + (POOLED ? query : query / a.row_queries);
  // The scorer let this kernel start only after all earlier ones had ended. So until
  // `await_previous`, only the scores must be left alone.
  int tokens = tokens_of(a, row), blocks = blocks_in(a, tokens);
  int candidates = candidates_among(a, blocks), wanted = a.unforced;
  int head = POOLED ? 0 : query % a.row_queries;
  int* out = a.out + head * a.out_head_stride + row * a.out_row_stride;
  if (POOLED && threadIdx.x == 0) out[a.k] = tokens > blocks * a.block_size.value ? blocks : -1;
  // What needs no score is left to the last threads, which are the likeliest to be spare.
  ROLLED for (int i = blockDim.x - 1 - threadIdx.x; i < a.k; i += blockDim.x) {
    if (blocks <= a.k || i < a.first_blocks) out[i] = i < blocks ? i : -1;
    else if (i >= a.k - a.last_blocks) out[i] = blocks - a.k + i;
  }
  int first_block = POOLED ? 0 : a.first_blocks;
  out += first_block;
  const u32* scores = a.scores + (u64)query * a.query_words;
  bool is_ranked = !POOLED && candidates <= min(MOST_RANKED, blockDim.x);
  int threads = 32 * ceil_div(candidates, is_ranked ? 32 : 8 * RUN);
  Team team{s, bins, min(threads, (int)blockDim.x)};
  if (threadIdx.x >= max(team.threads, 32)) return;
  await_previous();  // even with nothing to search, so that later kernels follow the scorer too
  if (!candidates) return;
  if (is_ranked) return select_by_rank(team, scores, candidates, wanted, out, first_block);

  int* best = (int*)bins + THREAD_BINS * blockDim.x;
  int* best_runs = best + a.k;
  bool is_long = POOLED && candidates > RUN * wanted;
  u32 low = 0;  // at least k scores reach the k-th maximum, so it is better than a guess
  ROLLED for (bool of_maxima = is_long;; of_maxima = false) {
    int count = of_maxima ? ceil_div(candidates, RUN) : is_long ? RUN * wanted : candidates;
    Held held(a, scores + (of_maxima ? a.maxima_offset : 0), count, is_long > of_maxima, best_runs);
    Range range = guess_range(team, held);
    range = narrow(team, held, {low ? min(low, range.high) : range.low, range.high, (u32)wanted});
    list_selected(team, held, range, of_maxima ? best_runs : best);
    if (!of_maxima) break;
    low = range.low;
  }
  ROLLED for (int i = threadIdx.x; i < wanted; i += team.threads) {
    u32 index = best[i];
    out[i] = is_long ? RUN * best_runs[index / RUN] + index % RUN : first_block + index;
  }
}
