// The best blocks of each query, from the scores that selection_scores.cu has just written.
//
// A thread block takes one query, and holds all that it searches in registers: each thread has one
// or two neighbouring runs of 16. The launch chooses the number of threads to make them fit.
//
// A long row of pooled keys takes two searches. The first is among the runs' maxima. Its k best
// scores must lie in the k runs that this finds, ties included, so the second reads only those.
//
// A search narrows a range around the k-th score by histograms. Those only count, so the order of
// their atomics cannot show.
#include "selection.cuh"

constexpr int THREAD_RUNS = 2, THREAD_BINS = 4;
constexpr u32 LIKELY_SPAN = 1 << 25;  // the k-th score is seldom under a 16th of the best

static_assert(LAUNCH_THREAD_RUNS == THREAD_RUNS && THREAD_RUNS * RUN <= 32,
              "a word has a bit for each of a thread's scores");
static_assert(LAUNCH_THREAD_BYTES == THREAD_BINS * sizeof(int), "the launch allocates the bins");

// Scores above `high` are selected, and the first `wanted` of those from `low` to `high`.
struct Range {
  u32 low, high, wanted;

  DEVICE bool holds(u32 score) const { return score - low <= high - low; }
};

struct Shared {
  u32 warp_values[32];
  u32 bin, wanted, in_bin;
};

// A thread's scores. Those past the last are 0, and so lose every tie.
struct Held {
  u32 scores[THREAD_RUNS][RUN];
  int runs[THREAD_RUNS];  // which they are, or -1

  // Share out `count` scores: the first, or with a list those of its runs.
  DEVICE Held(const u32* all, int count, const int* list) {
    int each = count > RUN * blockDim.x ? THREAD_RUNS : 1;
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
      int index = each * threadIdx.x + i;
      runs[i] = i >= each || RUN * index >= count ? -1 : list ? list[index] : index;
    }
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
      uint4 fours[RUN / 4] = {};
      if (runs[i] >= 0)
        UNROLL for (int j = 0; j < RUN / 4; ++j) fours[j] = ((const uint4*)(all + RUN * runs[i]))[j];
      UNROLL for (int j = 0; j < RUN; ++j) {
        uint4 four = fours[place_of(j) / 4];
        scores[i][j] = j & 8 ? (j & 1 ? four.w : four.z) : (j & 1 ? four.y : four.x);
      }
    }
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i)
      if (int left = count - RUN * (each * threadIdx.x + i); 0 < left && left < RUN)
        UNROLL for (int j = 1; j < RUN; ++j) scores[i][j] = j < left ? scores[i][j] : 0;
  }

  // `visit(score, its bit)`
  template <class Visit>
  DEVICE void each(Visit visit) const {
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i)
      if (runs[i] >= 0) UNROLL for (int j = 0; j < RUN; ++j) visit(scores[i][j], 1u << RUN * i + j);
  }

  DEVICE int index_of(int bit) const { return RUN * (bit < RUN ? runs[0] : runs[1]) + bit % RUN; }
};

DEVICE u32 find_highest(Shared& s, const Held& held) {
  u32 highest = 0;
  held.each([&](u32 score, u32) { highest = max(highest, score); });
  highest = __reduce_max_sync(ALL_LANES, highest);
  if (lane() == 0) s.warp_values[warp()] = highest;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, 32 * lane() < blockDim.x ? s.warp_values[lane()] : 0);
}

// Narrow a range until all of it is wanted, or all of it is one value. At first its `low` is only
// a guess. `bins` are zero before and after.
DEVICE Range narrow(Shared& s, u32* bins, const Held& held, Range range) {
  int bin_bits = 31 - __clz(THREAD_BINS * blockDim.x);
  u32 own_bins = THREAD_BINS * (blockDim.x - 1 - threadIdx.x);  // the first thread has the highest
  ROLLED while (true) {
    int shift = max(32 - __clz(range.high - range.low) - bin_bits, 0);
    held.each([&](u32 score, u32) {
      if (range.holds(score)) atomicAdd(&bins[score - range.low >> shift], 1);
    });
    __syncthreads();
    uint4 own = *(uint4*)&bins[own_bins];
    *(uint4*)&bins[own_bins] = {};
    u32 total, above = sum_before(own.x + own.y + own.z + own.w, s.warp_values, total);
    if (total < range.wanted) {
      range = {0, range.low - 1, range.wanted - total};
      continue;
    }

    u32 counts[THREAD_BINS] = {own.x, own.y, own.z, own.w};
    UNROLL for (int i = THREAD_BINS - 1; i >= 0; --i) {
      if (range.wanted - above - 1 < counts[i])
        s.bin = own_bins + i, s.wanted = range.wanted - above, s.in_bin = counts[i];
      above += counts[i];
    }
    __syncthreads();
    u32 low = range.low + (s.bin << shift);
    range = {low, low + min(range.high - low, (1u << shift) - 1), s.wanted};
    if (shift == 0 || s.wanted == s.in_bin) return range;
  }
}

// List what a range selects, in ascending order.
DEVICE void list_selected(Shared& s, const Held& held, Range range, int* list) {
  u32 above = 0, tied = 0, total;
  held.each([&](u32 score, u32 bit) {
    if (score > range.high) above |= bit;
    if (score >= range.low) tied |= bit;
  });
  tied &= ~above;
  u32 before = sum_before(__popc(above) | __popc(tied) << 16, s.warp_values, total);
  int earlier_ties = min(before >> 16, range.wanted), ties_left = range.wanted - earlier_ties;
  if (!ties_left) tied = 0;
  ROLLED while (__popc(tied) > ties_left) tied ^= 0x80000000u >> __clz(tied);
  list += (before & 0xffff) + earlier_ties;
  ROLLED for (u32 bits = above | tied; bits; bits &= bits - 1)
    *list++ = held.index_of(__ffs(bits) - 1);
  __syncthreads();
}

DEVICE int tokens_of(const Arguments& a, int row) {
  auto first_row = [&](int request) { return first_row_of(a, request); };
  Request request(a, a.cu_rows.words ? last_at_most(row, a.requests, first_row)
                                     : row / a.request_rows);
  return request.first_row <= row && row < request.end_row ? request.tokens(a, row) : 0;
}

extern "C" __global__ void __launch_bounds__(1024)
best_blocks_kernel(const __grid_constant__ Arguments a) {
  __shared__ Shared s;
  extern __shared__ __align__(16) u32 bins[];
  int* list = (int*)bins + THREAD_BINS * blockDim.x;
  ((uint4*)bins)[threadIdx.x] = {};

  // The last scores to be written are the likeliest to be in L2, and their rows the longest.
  u32 query = gridDim.x - 1 - blockIdx.x;
  int row = a.first_row + query / a.row_queries;
  // The scorer started only after it had awaited these lengths.
  int tokens = tokens_of(a, row), blocks = blocks_in(a, tokens);
  int candidates = candidates_among(a, blocks), wanted = a.k - a.first_blocks - a.last_blocks;
  await_previous();

  int* out = a.out + query % a.row_queries * a.out_head_stride + row * a.out_row_stride;
  if (a.pooled && threadIdx.x == 0) out[a.k] = tokens > blocks * a.block_size.value ? blocks : -1;
  ROLLED for (int i = threadIdx.x; i < a.k; i += blockDim.x) {  // what needs no score
    if (blocks <= a.k || i < a.first_blocks) out[i] = i < blocks ? i : -1;
    else if (i >= a.k - a.last_blocks) out[i] = blocks - a.k + i;
  }
  if (!candidates) return;

  const u32* scores = a.scores + (u64)query * a.query_words;
  int searches = a.pooled && candidates > RUN * wanted ? 2 : 1;
  u32 low = 0;
  ROLLED for (int search = 0; search < searches; ++search) {
    bool of_maxima = search < searches - 1;
    int count = of_maxima ? ceil_div(candidates, RUN) : search ? RUN * wanted : candidates;
    Held held(scores + (of_maxima ? a.maxima_offset : 0), count, search ? list : nullptr);
    u32 high = find_highest(s, held);
    low = search ? min(low, high) : high - min(high, LIKELY_SPAN - 1);
    Range range = narrow(s, bins, held, {low, high, (u32)wanted});
    list_selected(s, held, range, list);
    low = range.low;
  }
  ROLLED for (int i = threadIdx.x; i < wanted; i += blockDim.x)
    out[a.first_blocks + i] = a.first_blocks + list[i];
}
