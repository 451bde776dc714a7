// Exact top-k of each row, in ascending order of position, with ties to the lower position.
//
// THREADS chooses a variant. topk.py adds MAX_K and LAUNCH_MAX_BLOCKS.
//
// A radix search finds the k-th highest score, 11 bits a pass. Histograms only count, so the order
// of their atomics cannot show. Each warp owns one stretch of the row, and keeps the start of it in
// registers. Counting what each warp selects then tells it where to write. A long row is shared
// among the blocks of a cluster, which add their counts into each other's shared memory.
#include "hopper.cuh"

constexpr int WARPS = THREADS / 32, BINS = 2048, PASSES = 3, MAX_BLOCKS = 16;
constexpr int BATCH = 8, KEPT = 32;  // a thread's loads in flight, and its keys in registers
constexpr int MAX_LENGTH_ALONE = 16 * THREADS;  // below this, a cluster's barriers cost too much

// The compiler checks this against `_Arguments` in topk.py.
struct Arguments {
  const float* scores;
  const int* lengths;
  const int* starts;  // this and the next three may be null
  const int* offsets;
  const int* page_table;
  const int* table_rows;
  int* out;
  i64 scores_row_stride, table_row_stride, out_row_stride;
  int width, k, tables, pages, page_size, blocks;
};

struct Shared {
  union {
    int histograms[PASSES + 1][BINS];  // the whole row's for each pass, then this block's own
    int picked[(PASSES + 1) * BINS];
  };
  int warp_totals[WARPS];
  int bin, wanted, in_bin;
  int2 counts[MAX_BLOCKS * WARPS];  // each warp's keys above the threshold, and at it
};

static_assert(THREADS % 32 == 0 && WARPS <= 32, "one warp adds up all the warps' totals");
static_assert(BINS % THREADS == 0, "each thread scans an equal share of the bins");
static_assert(BINS == 1 << 11 && 11 * PASSES >= 32, "the passes cover a key, 11 bits each");
static_assert(KEPT % (2 * BATCH) == 0, "the kept keys are loaded two batches at a time");
static_assert(MAX_K * sizeof(int) <= sizeof(Shared::picked), "a block may pick a whole result");
static_assert(LAUNCH_MAX_BLOCKS <= MAX_BLOCKS, "each warp of a cluster needs its own count");
static_assert(sizeof(Shared) <= 48 * 1024, "static shared memory ends at 48 KiB");

// Orders as the scores do, with -0 equal to 0, and NaN lowest.
DEVICE u32 key_of(float score) {
  u32 bits = __float_as_uint(score + 0.0f);
  return score == score ? bits ^ ((int)bits >> 31 | 0x80000000u) : 0;
}

// One warp's stretch. Past the row's end keys are 0: they tie with NaN, and lose by position.
struct Stretch {
  const float* scores;
  int length, first, steps;  // `first` is this thread's first position; its next are 32 apart
  u32 kept[KEPT];

  DEVICE void load(u32* keys, int step) const {
    float loaded[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      int position = first + 32 * (step + i);
      loaded[i] = position < length ? scores[position] : __uint_as_float(0x7fc00000u);
    }
    UNROLL for (int i = 0; i < BATCH; ++i) keys[i] = key_of(loaded[i]);
  }

  DEVICE Stretch(const float* scores, int length, int start, int max_steps)
      : scores(scores), length(length), first(start + lane()),
        steps(min(max_steps, (length - start + 31) / 32)) {
    UNROLL for (int step = 0; step < KEPT; step += 2 * BATCH) {
      if (step + BATCH < steps) {
        load(kept + step, step);
        load(kept + step + BATCH, step + BATCH);
      } else if (step < steps) {
        load(kept + step, step);
      }
    }
  }

  // `visit(key, position)`, in order of position, with the whole warp in step.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    UNROLL for (int step = 0; step < KEPT; step += BATCH)
      if (step < steps)
        UNROLL for (int i = step; i < step + BATCH; ++i) visit(kept[i], first + 32 * i);
    for (int step = KEPT; step < steps; step += BATCH) {
      u32 keys[BATCH];
      load(keys, step);
      UNROLL for (int i = 0; i < BATCH; ++i) visit(keys[i], first + 32 * (step + i));
    }
  }
};

// Find the bin that holds the `wanted`th highest key, and how many of that bin are wanted.
DEVICE void find_bin(Shared& s, const int* histogram, int wanted) {
  constexpr int OWN = BINS / THREADS;
  int top = BINS - 1 - OWN * threadIdx.x, counts[OWN], own = 0;
  UNROLL for (int i = 0; i < OWN; ++i) {
    counts[i] = histogram[top - i];
    own += counts[i];
  }
  int through = own;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    int earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane() >= step) through += earlier;
  }
  if (lane() == 31) s.warp_totals[warp()] = through;
  __syncthreads();
  int above = through - own;
  above += __reduce_add_sync(ALL_LANES, lane() < warp() ? s.warp_totals[lane()] : 0);
  UNROLL for (int i = 0; i < OWN; ++i) {
    if (above < wanted && wanted <= above + counts[i]) {
      s.bin = top - i;
      s.wanted = wanted - above;
      s.in_bin = counts[i];
    }
    above += counts[i];
  }
  __syncthreads();
}

// Keys above `highest` are selected, and the first `ties` of those from `lowest` to `highest`.
struct Threshold {
  u32 lowest = 0, highest = ~0u;
  int ties;

  DEVICE bool is_tie(u32 key) const { return key - lowest <= highest - lowest; }
};

DEVICE Threshold find_threshold(Shared& s, const Stretch& stretch, int k, int blocks) {
  Threshold threshold{0, ~0u, k};
  for (int pass = 0; pass < PASSES; ++pass) {
    int shift = max(21 - 11 * pass, 0);
    int* own = s.histograms[blocks > 1 ? PASSES : pass];
    stretch.each([&](u32 key, int) {
      if (threshold.is_tie(key)) atomicAdd(&own[(key - threshold.lowest) >> shift], 1);
    });
    __syncthreads();
    if (blocks > 1) {
      if (pass == 0) cluster_wait();  // every block has cleared its histograms
      for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
        if (int count = own[bin]) {
          own[bin] = 0;
          for (int block = 0; block < blocks; ++block)
            add_in_block(&s.histograms[pass][bin], block, count);
        }
      cluster_sync();
    }
    find_bin(s, s.histograms[pass], threshold.ties);
    threshold.lowest += (u32)s.bin << shift;
    threshold.highest = threshold.lowest + ((1u << shift) - 1);
    threshold.ties = s.wanted;
    if (s.wanted == s.in_bin) break;
  }
  return threshold;
}

// Writes positions in the form that the caller asked for.
struct Writer {
  const Arguments& a;
  int* out;
  const int* table = nullptr;
  int offset = 0;

  DEVICE Writer(const Arguments& a, int row) : a(a), out(a.out + row * a.out_row_stride) {
    if (a.offsets) offset = a.offsets[row];
    int table_row = a.table_rows ? a.table_rows[row] : row;
    if (a.page_table && (u32)table_row < (u32)a.tables)
      table = a.page_table + table_row * a.table_row_stride;
  }

  DEVICE int translate(int position) const {
    i64 entry = (i64)position + offset;
    if (a.page_table) {
      int page = position / a.page_size;
      if (!table || page >= a.pages) return -1;
      entry = (i64)table[page] * a.page_size + position % a.page_size;
    }
    return 0 <= entry && entry <= 0x7fffffff ? entry : -1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
topk_kernel(const __grid_constant__ Arguments a) {
  __shared__ Shared s;
  int row = blockIdx.x / a.blocks, block = blockIdx.x % a.blocks;
  for (int i = threadIdx.x; i < (PASSES + 1) * BINS; i += THREADS) s.picked[i] = 0;
  await_previous();
  int start = a.starts ? min(max(a.starts[row], 0), a.width) : 0;
  int length = min(max(a.lengths[row], 0), a.width - start);
  Writer writer(a, row);
  if (length <= a.k) {
    for (int i = block * THREADS + threadIdx.x; i < a.k; i += a.blocks * THREADS)
      writer.out[i] = i < length ? writer.translate(i) : -1;
    return;
  }

  int sharing = length > MAX_LENGTH_ALONE ? a.blocks : 1;
  int steps = ((length - 1) / (sharing * THREADS * BATCH) + 1) * BATCH;
  int blocks = (length - 1) / (steps * THREADS) + 1, own_warp = block * WARPS + warp();
  if (block >= blocks) return;
  if (blocks > 1) cluster_arrive();
  Stretch stretch(a.scores + row * a.scores_row_stride + start, length,
                  own_warp * 32 * steps, steps);
  __syncthreads();
  Threshold threshold = find_threshold(s, stretch, a.k, blocks);

  int above = 0, tied = 0;
  stretch.each([&](u32 key, int) {
    above += key > threshold.highest, tied += key >= threshold.lowest;
  });
  above = __reduce_add_sync(ALL_LANES, above), tied = __reduce_add_sync(ALL_LANES, tied) - above;
  if (lane() < blocks)
    *(blocks > 1 ? in_block(&s.counts[own_warp], lane()) : &s.counts[own_warp]) =
        make_int2(above, tied);
  if (blocks > 1) cluster_sync();
  else __syncthreads();

  // Where in the result the warps from number `first` on begin, and the ties before them.
  auto before = [&](int first) {
    int above = 0, tied = 0;
    for (int i = lane(); i < first; i += 32) above += s.counts[i].x, tied += s.counts[i].y;
    above = __reduce_add_sync(ALL_LANES, above), tied = __reduce_add_sync(ALL_LANES, tied);
    return make_int2(above + min(tied, threshold.ties), tied);
  };
  int2 own = before(own_warp);
  int next = own.x, ties_left = threshold.ties - own.y;
  u32 earlier_lanes = (1u << lane()) - 1;
  auto pick = [&](bool is_picked, int position) {
    u32 lanes = __ballot_sync(ALL_LANES, is_picked);
    if (is_picked) s.picked[next + __popc(lanes & earlier_lanes)] = position;
    next += __popc(lanes);
  };
  if (ties_left >= tied) {
    stretch.each([&](u32 key, int position) { pick(key >= threshold.lowest, position); });
  } else {
    stretch.each([&](u32 key, int position) {
      u32 ties = __ballot_sync(ALL_LANES, threshold.is_tie(key));
      bool wins_tie = threshold.is_tie(key) && __popc(ties & earlier_lanes) < ties_left;
      pick(key > threshold.highest || wins_tie, position);
      ties_left -= __popc(ties);
    });
  }
  int first = before(block * WARPS).x, end = before((block + 1) * WARPS).x;
  __syncthreads();
  for (int i = first + threadIdx.x; i < end; i += 2 * THREADS) {
    bool has_second = i + THREADS < end;  // so that two page look-ups are in flight
    int one = writer.translate(s.picked[i]);
    int two = writer.translate(s.picked[has_second ? i + THREADS : i]);
    writer.out[i] = one;
    if (has_second) writer.out[i + THREADS] = two;
  }
}
