// DeepSeek-V4's attention for rows whose neighbours select much the same tokens, as in prefill.
//
// HEADS (a band's share) chooses a variant. v4_prefill.py adds TILE, the macros of the cache's
// `CacheLayout`, and its launches' sizes as LAUNCH_*.
//
// A band is as many neighbouring rows as fill a WGMMA's 64 rows with their heads. `union_kernel`
// lists each band's tokens once, with a bit for each row that selects them. `band_kernel` attends
// over those lists. Its blocks are persistent, and pass each tile of tokens down a pipeline: one
// warpgroup widens it to bf16, one scores it, and two sum half of its channels each.
#include "cache_rows.cuh"
#include "warpgroup.cuh"

constexpr int GROUP = 128;  // a warpgroup's threads
constexpr int ROWS = 64 / HEADS, STAGES = 2;
constexpr int BOXES = 8, BOX_ROW_BYTES = 128, BOX = 64 * BOX_ROW_BYTES;
constexpr int PIECES = 2;  // scoring starts when the first piece of a tile's boxes is written

static_assert(HEADS == 8 || HEADS == 16, "a band's rows are the bits of a byte");
static_assert(TILE == 64, "a tile's boxes have the shape of the queries'");
static_assert(NOPE_CHANNELS + ROPE_CHANNELS == 64 * BOXES && ROPE_CHANNELS == 64,
              "a box is one group of FP8 channels, or the rotary ones");
static_assert(LAUNCH_THREADS == 4 * GROUP, "one warpgroup widens, one scores and two sum");

// The compiler checks this against `_Arguments` in v4_prefill.py.
struct Arguments {
  CacheRows window, compressed;
  const float* sinks;
  u32* keys;  // [bands, capacity]
  u8* masks;  // [bands, capacity]: the band's rows that select each key
  int* tiles;  // [bands]: at least 1
  u16* out;
  i64 capacity, out_row_stride, out_head_stride;
  int rows, heads, bands, shares;  // a band's heads come in so many shares of HEADS
  float scale_log2;  // the softmax's scale, times log2(e)
};

// A key names a token: its slot plus one, with this bit in the compressed cache. Zero is padding.
constexpr u32 COMPRESSED = 1u << 31;

// Listing a band's tokens

constexpr int UNION_THREADS = LAUNCH_UNION_THREADS, UNION_WARPS = UNION_THREADS / 32;
constexpr int CELL_BITS = 12, CELLS = 1 << CELL_BITS;
constexpr int COLUMNS = 5;  // a thread takes one of the window's and four compressed ones at a time

// A hash table without probing. The highest key takes each cell, and the others try again in the
// next round, as does an entry that its row repeats. So no race decides the list's order.
struct Table {
  u32 keys[CELLS], masks[CELLS];
  int counts[UNION_WARPS];

  DEVICE static u32 cell_of(u32 key, u32 round) {
    return key * (0x9e3779b1u * (2 * round + 1)) >> (32 - CELL_BITS);
  }

  // Move the table's keys to the end of a list of `length`, and return its new length.
  DEVICE int drain(u32* to_keys, u8* to_masks, int length) {
    u32 taken = 0;  // a bit for each of this thread's cells, which lie in runs of four
    UNROLL for (int run = 0; run < CELLS / UNION_THREADS / 4; ++run) {
      uint4 four = ((const uint4*)keys)[run * UNION_THREADS + threadIdx.x];
      u32 own[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 4; ++i) taken |= (own[i] != 0) << (4 * run + i);
    }
    int through = __popc(taken);
    UNROLL for (int step = 1; step < 32; step *= 2) {
      int before = __shfl_up_sync(ALL_LANES, through, step);
      if (lane() >= step) through += before;
    }
    if (lane() == 31) counts[warp()] = through;
    __syncthreads();
    int count = lane() < UNION_WARPS ? counts[lane()] : 0;
    int at = length + __reduce_add_sync(ALL_LANES, lane() < warp() ? count : 0) + through;
    for (; taken; taken &= taken - 1) {
      u32 nth = __ffs(taken) - 1, cell = (nth / 4 * UNION_THREADS + threadIdx.x) * 4 + nth % 4;
      --at;
      to_keys[at] = keys[cell], to_masks[at] = masks[cell];
      keys[cell] = masks[cell] = 0;
    }
    return length + __reduce_add_sync(ALL_LANES, count);
  }
};

// One column of a band's slots.
struct Column {
  static constexpr u32 ALL_ROWS = (1 << ROWS) - 1;
  u32 keys[ROWS], pending;  // a bit for each row whose entry is not in the list yet

  DEVICE void load(const CacheRows& from, i64 first_row, const u32* lengths, u32 entry) {
    const int* slot = from.slots + first_row * from.slots_row_stride + entry;
    UNROLL for (int r = 0; r < ROWS; ++r, slot += from.slots_row_stride)
      keys[r] = entry < lengths[r] ? *slot : -1;
  }

  DEVICE void name(const CacheRows& from, u32 cache_bit) {
    pending = 0;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      pending |= from.holds(keys[r]) << r;
      keys[r] = (keys[r] + 1) | cache_bit;
    }
  }

  // Where all rows agree, as in a table that is in order, the key needs no hashing.
  DEVICE bool place_if_shared(Table& table, u32 cell) {
    bool agree = pending == ALL_ROWS;
    UNROLL for (int r = 1; r < ROWS; ++r) agree &= keys[r] == keys[0];
    if (agree) table.keys[cell] = keys[0], table.masks[cell] = ALL_ROWS, pending = 0;
    return agree;
  }

  DEVICE void bid(Table& table, u32 round) const {
    if (pending) UNROLL for (int r = 0; r < ROWS; ++r)
      if (pending >> r & 1) atomicMax(&table.keys[Table::cell_of(keys[r], round)], keys[r]);
  }

  DEVICE void join(Table& table, u32 round) {
    if (!pending) return;
    u32 winners[ROWS], before[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) winners[r] = table.keys[Table::cell_of(keys[r], round)];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      bool won = pending >> r & 1 && winners[r] == keys[r];
      before[r] = won ? atomicOr(&table.masks[Table::cell_of(keys[r], round)], 1 << r) : ALL_ROWS;
    }
    UNROLL for (int r = 0; r < ROWS; ++r) pending &= before[r] | ~(1 << r);
  }
};

// A block lists one band's tokens, and pads the list to whole tiles.
extern "C" __global__ void __launch_bounds__(LAUNCH_UNION_THREADS, HEADS == 8 ? 3 : 5)
union_kernel(const __grid_constant__ Arguments a) {
  constexpr int THREADS = LAUNCH_UNION_THREADS;
  __shared__ __align__(16) Table table;
  __shared__ u32 lengths[2][ROWS];
  for (int cell = 4 * threadIdx.x; cell < CELLS; cell += 4 * THREADS)
    *(uint4*)&table.keys[cell] = *(uint4*)&table.masks[cell] = make_uint4(0, 0, 0, 0);
  await_previous();
  i64 band = blockIdx.x, first_row = band * ROWS;
  if (threadIdx.x < 2 * ROWS) {
    const CacheRows& from = threadIdx.x < ROWS ? a.window : a.compressed;
    i64 row = first_row + threadIdx.x % ROWS;
    lengths[threadIdx.x / ROWS][threadIdx.x % ROWS] =
        row < a.rows ? from.clamped(from.given_length(row)) : 0;
  }
  __syncthreads();
  u32 longest = 0;
  UNROLL for (int r = 0; r < ROWS; ++r)
    longest = max(longest, max(lengths[0][r] * (COLUMNS - 1), lengths[1][r]));

  u32* keys = a.keys + band * a.capacity;
  u8* masks = a.masks + band * a.capacity;
  int length = 0;
  for (u32 first = 0; first < longest; first += (COLUMNS - 1) * THREADS) {
    Column columns[COLUMNS];
    columns[0].load(a.window, first_row, lengths[0], first / (COLUMNS - 1) + threadIdx.x);
    UNROLL for (int c = 1; c < COLUMNS; ++c)
      columns[c].load(a.compressed, first_row, lengths[1], first + (c - 1) * THREADS + threadIdx.x);
    columns[0].name(a.window, 0);
    UNROLL for (int c = 1; c < COLUMNS; ++c) columns[c].name(a.compressed, COMPRESSED);
    bool placed = false;
    UNROLL for (int c = 1; c < COLUMNS; ++c)
      placed |= columns[c].place_if_shared(table, 4 * threadIdx.x + c - 1);
    if (__syncthreads_or(placed)) length = table.drain(keys, masks, length);
    for (u32 round = 0;; ++round) {
      u32 pending = 0;
      UNROLL for (const Column& column : columns) pending |= column.pending;
      if (!__syncthreads_or(pending)) break;
      UNROLL for (const Column& column : columns) column.bid(table, round);
      __syncthreads();
      UNROLL for (Column& column : columns) column.join(table, round);
      __syncthreads();
      length = table.drain(keys, masks, length);
    }
  }
  int tiles = max((length + TILE - 1) / TILE, 1), place = length + threadIdx.x;
  if (place < tiles * TILE) keys[place] = masks[place] = 0;
  if (threadIdx.x == 0) a.tiles[band] = tiles;
}

// Attending

struct Stage {
  u8 tokens[BOXES][BOX];
  u8 probabilities[BOX];
};

struct Shared {
  u8 queries[BOXES][BOX];
  Stage stages[STAGES];
  u8 results[8][16 * BOX_ROW_BYTES];  // each summing warp turns its results into whole rows here
  // For the two rows of each quad: what corrects the sums, and in a band's last tile, their totals'
  // inverses.
  float4 factors[STAGES][GROUP / 4];
  Barrier queries_landed, widened[STAGES][PIECES], scored[STAGES], summed[STAGES];
};

static_assert(sizeof(Stage) % 1024 == 0, "a swizzled box starts on 1,024 bytes");
static_assert(sizeof(Shared) <= LAUNCH_SHARED_BYTES, "the launch allocates the stages");
static_assert(LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT, "the stages must fit in shared memory");

// A band's rows and one share of their heads. A block takes every gridDim.x-th, the last rows first
// since they see the most.
struct Work {
  u32 index = blockIdx.x;

  DEVICE bool exists(const Arguments& a) const { return index < a.bands * a.shares; }
  DEVICE void advance() { index += gridDim.x; }
  DEVICE int band(const Arguments& a) const { return a.bands - 1 - index / a.shares; }
  DEVICE int first_head(const Arguments& a) const { return index % a.shares * HEADS; }
};

// The place of a row's nth 16 bytes in a swizzled box.
DEVICE u32 swizzled(u32 row, u32 nth) { return row * BOX_ROW_BYTES + (nth ^ row % 8) * 16; }

// A thread's quarter of a token, on its way from the cache to a stage. Whatever its bytes hold, it
// arrives finite, since rows that do not select it multiply it by zero.
struct Quarter {
  static constexpr int GROUPS = BOXES - 1;
  static constexpr u32 BOTH_EXPONENTS = 0x00800080, LARGEST = 0x7f7f7f7f;  // as pairs of bf16
  uint4 plain[GROUPS] = {}, rotary[2] = {};
  uint2 exponents = {};

  // Neighbouring tokens take the rotary halves in opposite orders, and so meet no bank twice.
  DEVICE static u32 rotary_place(int half) { return (threadIdx.x ^ 4 * half) % 8; }

  DEVICE void load(CacheRows::Token from) {
    exponents = __ldg((const uint2*)from.scales);
    UNROLL for (int group = 0; group < GROUPS; ++group)
      plain[group] = __ldg((const uint4*)from.row + 4 * group + threadIdx.x % 4);
    UNROLL for (int half = 0; half < 2; ++half)
      rotary[half] = __ldg((const uint4*)(from.row + ROPE_OFFSET) + rotary_place(half));
  }

  // Whether a scale is above 2^7, so that bf16 cannot hold it times 2^120.
  DEVICE bool is_large() const {
    auto above = [](u32 bytes) { return ((bytes & 0x7f7f7f7f) + 0x79797979) & bytes; };
    return (above(exponents.x) & 0x80808080) | (above(exponents.y) & 0x808080);
  }

  template <bool LARGE>
  DEVICE void store(u8* to, u32 token, int box) const {
    if (box == GROUPS) {
      UNROLL for (int half = 0; half < 2; ++half) {
        uint4 given = rotary[half];
        *(uint4*)(to + swizzled(token, rotary_place(half))) =
            make_uint4(limit_bf16(given.x, LARGEST), limit_bf16(given.y, LARGEST),
                       limit_bf16(given.z, LARGEST), limit_bf16(given.w, LARGEST));
      }
      return;
    }
    u32 exponent = __byte_perm(box < 4 ? exponents.x : exponents.y, 0, 0x4440 + box % 4);
    u32 codes[4] = {plain[box].x, plain[box].y, plain[box].z, plain[box].w}, pairs[8];
    UNROLL for (int i = 0; i < 4; ++i) spread_fp8(codes[i], pairs[2 * i], pairs[2 * i + 1]);
    UNROLL for (u32& pair : pairs) {
      pair = multiply_bf16(pair, ((LARGE ? 127 : exponent) + 120) * BOTH_EXPONENTS);
      if (LARGE) pair = multiply_bf16(pair, min(exponent, 246) * BOTH_EXPONENTS);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32* own = pairs + 4 * half;
      *(uint4*)(to + swizzled(token, threadIdx.x % 4 * 2 + half)) =
          make_uint4(own[0], own[1], own[2], own[3]);
    }
  }
};

template <bool LARGE>
DEVICE void store_tile(Shared& s, int stage, const Quarter (&quarters)[2]) {
  UNROLL for (int box = 0; box < BOXES; ++box) {
    UNROLL for (int i = 0; i < 2; ++i)
      quarters[i].store<LARGE>(s.stages[stage].tokens[box], threadIdx.x / 4 + 32 * i, box);
    if ((box + 1) % (BOXES / PIECES) == 0) {
      fence_async();
      s.widened[stage][box / (BOXES / PIECES)].arrive();
    }
  }
}

// The first warpgroup's work. A tile waits in registers until its stage is free.
DEVICE void widen(Shared& s, const Arguments& a) {
  Work work;
  Quarter quarters[2];
  const u32* next = a.keys + work.band(a) * a.capacity + threadIdx.x / 4;
  u32 keys[2] = {next[0], next[32]};
  int tiles_left = a.tiles[work.band(a)];
  // A tile's keys are loaded, and turned into addresses, while the tile before is in flight.
  auto load_keys = [&] {
    next += TILE;
    if (--tiles_left == 0) {
      work.advance();
      int band = work.exists(a) ? work.band(a) : 0;
      next = a.keys + band * a.capacity + threadIdx.x / 4, tiles_left = a.tiles[band];
    }
    keys[0] = next[0], keys[1] = next[32];
  };
  CacheRows::Token tokens[2];
  auto locate = [&] {
    UNROLL for (int i = 0; i < 2; ++i) {
      const CacheRows& from = keys[i] & COMPRESSED ? a.compressed : a.window;
      tokens[i] = from.token((keys[i] & ~COMPRESSED) - 1);
      if (keys[i] == 0) tokens[i].row = nullptr;
    }
  };
  locate();
  for (u32 turn = 0; work.exists(a); ++turn) {
    load_keys();
    UNROLL for (int i = 0; i < 2; ++i) if (tokens[i].row) quarters[i].load(tokens[i]);
    locate();
    int stage = turn % STAGES;
    if (turn >= STAGES) s.summed[stage].wait(turn / STAGES - 1);
    if (__any_sync(ALL_LANES, quarters[0].is_large() || quarters[1].is_large()))
      store_tile<true>(s, stage, quarters);
    else
      store_tile<false>(s, stage, quarters);
  }
}

// The running softmax of a thread's two rows of the WGMMA, which are eight apart.
struct Softmax {
  // `highest` may lag the true one by this much, which spares most corrections of the sums.
  static constexpr float SLACK = 8;
  float highest[2] = {-1e30f, -1e30f}, total[2] = {};

  DEVICE static int place(int row) { return threadIdx.x % GROUP / 32 * 16 + lane() / 4 + 8 * row; }

  // Scale a row's scores and mask them, and return its correction. Lane i has the masks of tokens i
  // and 32 + i.
  DEVICE float advance(float (&scores)[32], int row, const u32 (&masks)[2], float scale) {
    float best[2] = {minus_infinity(), minus_infinity()};
    UNROLL for (int half = 0; half < 2; ++half) {
      u32 bits = __ballot_sync(ALL_LANES, masks[half] >> place(row) / HEADS & 1) >> lane() % 4 * 2;
      UNROLL for (int i = 0; i < 8; ++i) {
        float& score = scores[16 * half + i / 2 * 4 + 2 * row + i % 2];
        score = bits & 1u << (i / 2 * 8 + i % 2) ? score * scale : minus_infinity();
        best[half] = fmaxf(best[half], score);
      }
    }
    float raised = lanes_max<4>(fmaxf(best[0], best[1]));
    raised = raised - highest[row] > SLACK ? raised : highest[row];
    float correction = fast_exp2(highest[row] - raised);
    highest[row] = raised, total[row] *= correction;
    return correction;
  }

  DEVICE void write_probabilities(const float (&scores)[32], Stage& stage) {
    UNROLL for (int step = 0; step < TILE / 16; ++step) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* own = scores + 8 * step + 2 * i;
        pairs[i] =
            pack_bf16(fast_exp2(own[0] - highest[i % 2]), fast_exp2(own[1] - highest[i % 2]));
        total[i % 2] += low_bf16(pairs[i]) + high_bf16(pairs[i]);  // so the rounding cancels
      }
      u32 at = swizzled(warp() % 4 * 16 + lane() % 16, 2 * step + lane() / 16);
      store_matrices(offset_of(stage.probabilities) + at, pairs);
    }
    fence_async();
  }

  DEVICE float inverse(int row, float sink) const {
    float own = lanes_sum<4>(total[row]);
    return own == 0 ? 0 : __fdividef(1, own + fast_exp2(sink * LOG2_E - highest[row]));
  }
};

DEVICE void copy_queries(Shared& s, const Arguments& a, const TileMap& q, const Work& work) {
  if (threadIdx.x == GROUP && work.exists(a)) {
    s.queries_landed.arrive_expecting(sizeof(s.queries));
    UNROLL for (int box = 0; box < BOXES; ++box)
      copy_tile(offset_of(s.queries[box]), q, 64 * box, work.first_head(a), work.band(a) * ROWS,
                s.queries_landed);
  }
  __syncwarp();
}

DEVICE void prefetch_queries(const Arguments& a, const TileMap& q, const Work& work) {
  if (threadIdx.x == GROUP && work.exists(a)) UNROLL for (int box = 0; box < BOXES; ++box)
    prefetch_tile(q, 64 * box, work.first_head(a), work.band(a) * ROWS);
  __syncwarp();
}

DEVICE void multiply_tile(Shared& s, u32 turn, float (&scores)[32]) {
  int stage = turn % STAGES;
  u64 queries = operand_at(offset_of(s.queries));
  u64 tokens = operand_at(offset_of(s.stages[stage].tokens));
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    constexpr int STEPS = 4 * BOXES / PIECES;
    s.widened[stage][piece].wait(turn / STAGES);
    begin_products();
    UNROLL for (int step = piece * STEPS; step < (piece + 1) * STEPS; ++step) {
      int at = (step / 4 * BOX + step % 4 * 32) / 16;
      product_transposed(scores, queries + at, tokens + at, step > 0);
    }
    commit_products();
  }
  await_products<0>();
  pin(scores);
}

// The second warpgroup's work.
DEVICE void score(Shared& s, const Arguments& a, const TileMap& q) {
  Work work;
  copy_queries(s, a, q, work);
  for (u32 turn = 0, works = 0; work.exists(a); ++works) {
    const u8* next = a.masks + work.band(a) * a.capacity + lane();
    int tiles_left = a.tiles[work.band(a)];
    float sinks[2];
    UNROLL for (int row = 0; row < 2; ++row)
      sinks[row] = a.sinks[min(work.first_head(a) + Softmax::place(row) % HEADS, a.heads - 1)];
    work.advance();
    Softmax softmax;
    prefetch_queries(a, q, work);
    s.queries_landed.wait(works);
    do {
      u32 masks[2] = {next[0], next[32]};
      float scores[32];
      multiply_tile(s, turn, scores);
      if (--tiles_left == 0) {
        asm volatile("bar.sync 1, %0;" :: "n"(GROUP) : "memory");  // all have read the queries
        copy_queries(s, a, q, work);
      }
      int stage = turn % STAGES;
      float4 factors = {};
      factors.x = softmax.advance(scores, 0, masks, a.scale_log2);
      factors.y = softmax.advance(scores, 1, masks, a.scale_log2);
      softmax.write_probabilities(scores, s.stages[stage]);
      if (tiles_left == 0)
        factors.z = softmax.inverse(0, sinks[0]), factors.w = softmax.inverse(1, sinks[1]);
      if (lane() % 4 == 0) s.factors[stage][threadIdx.x % GROUP / 4] = factors;
      s.scored[stage].arrive();
      ++turn, next += TILE;
    } while (tiles_left > 0);
  }
}

// A warpgroup's 256 channels of the weighted sums.
struct Sums {
  float sums[2][64] = {};

  DEVICE void multiply(float upper, float lower) {
    UNROLL for (auto& own : sums) UNROLL for (int i = 0; i < 64; ++i)
      own[i] *= i / 2 % 2 ? lower : upper;
  }

  DEVICE void add(const Stage& stage, int first_box) {
    u64 weights = operand_at(offset_of(stage.probabilities));
    u64 values = operand_at(offset_of(stage.tokens[first_box]), BOX);
    UNROLL for (auto& own : sums) pin(own);
    begin_products();
    UNROLL for (int step = 0; step < TILE / 16; ++step) UNROLL for (int h = 0; h < 2; ++h)
      add_product(sums[h], weights + 2 * step,
                  values + (2 * h * BOX + 16 * step * BOX_ROW_BYTES) / 16);
    commit_products();
    await_products<0>();
    UNROLL for (auto& own : sums) pin(own);
  }

  DEVICE void store(Shared& s, const Arguments& a, const Work& work, int first_box) const {
    u8* results = s.results[warp() % 8];
    int first_row = work.band(a) * ROWS + warp() % 4 * 16 / HEADS;
    int first_head = work.first_head(a) + lane() / 8;
    u16* to = a.out + first_row * a.out_row_stride + first_head * a.out_head_stride
              + 64 * first_box + lane() % 8 * 8;
    UNROLL for (int box = 0; box < 4; ++box) {
      UNROLL for (int sixteen = 0; sixteen < 4; ++sixteen) {
        const float* own = &sums[box / 2][box % 2 * 32 + 8 * sixteen];
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = pack_bf16(own[2 * i], own[2 * i + 1]);
        store_matrices(offset_of(results) + swizzled(lane() % 16, 2 * sixteen + lane() / 16),
                       pairs);
      }
      __syncwarp();
      UNROLL for (int place = 0; place < 16; place += 4) {
        uint4 values = *(const uint4*)(results + swizzled(place + lane() / 8, lane() % 8));
        int row = place / HEADS, head = place % HEADS;
        if (first_row + row < a.rows && first_head + head < a.heads)
          *(uint4*)(to + row * a.out_row_stride + head * a.out_head_stride + 64 * box) = values;
      }
      __syncwarp();
    }
  }
};

// The work of each of the last two warpgroups.
DEVICE void sum(Shared& s, const Arguments& a) {
  int first_box = __shfl_sync(ALL_LANES, threadIdx.x / GROUP % 2 * 4, 0);
  u32 turn = 0;
  for (Work work; work.exists(a); work.advance()) {
    int tiles_left = a.tiles[work.band(a)];
    Sums sums;
    float4 factors;
    do {
      int stage = turn % STAGES;
      s.scored[stage].wait(turn / STAGES);
      factors = s.factors[stage][threadIdx.x % GROUP / 4];
      if (__any_sync(ALL_LANES, factors.x != 1 || factors.y != 1))
        sums.multiply(factors.x, factors.y);
      sums.add(s.stages[stage], first_box);
      s.summed[stage].arrive();
      ++turn;
    } while (--tiles_left > 0);
    sums.multiply(factors.z, factors.w);
    sums.store(s, a, work, first_box);
  }
}

extern "C" __global__ void __launch_bounds__(4 * GROUP, 1)
band_kernel(const __grid_constant__ TileMap q, const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& s = *(Shared*)shared;
  if (threadIdx.x == 0) {
    s.queries_landed.init(1);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      UNROLL for (Barrier& piece : s.widened[stage]) piece.init(GROUP);
      s.scored[stage].init(GROUP), s.summed[stage].init(2 * GROUP);
    }
    fence_async();
  }
  __syncthreads();
  await_previous();

  if (threadIdx.x < GROUP) {
    keep_registers<120>();
    widen(s, a);
  } else if (threadIdx.x < 2 * GROUP) {
    keep_registers<72>();
    score(s, a, q);
  } else {
    take_registers<160>();
    sum(s, a);
  }
}
