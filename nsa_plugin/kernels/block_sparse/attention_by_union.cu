// Block-sparse attention in which neighbouring rows attend together, to the union of their blocks.
//
// WIDTH and FP8 choose a variant. attention_by_union.py adds QUERIES, TOKENS, MAX_UNION,
// BITMAP_WORDS, and its launches' sizes as LAUNCH_*.
//
// A tile is as many rows as have QUERIES heads between them. The first kernel lists a tile's union
// in ascending order, or finds that the rows share too little, and leaves them to `by_row_kernel`.
// The second is flash attention over the listed tokens, each masked for the rows that lack it.
#include "attention_batch.cuh"
#include "attention_tiles.cuh"

struct alignas(16) Listed {
  int slot;
  int ahead;  // how far the block's first token lies after the position of the tile's first row
  u32 rows;   // a bit for each row that selected the block
  int spare;
};

struct alignas(8) Size {
  int blocks, pairs;  // a pair is a row with one of its blocks
};

// The compiler checks this against `_Arguments` in attention_by_union.py.
struct Arguments {
  Batch batch;
  Listed* lists;  // [KV heads, tiles, capacity]
  Size* sizes;    // [KV heads, tiles]; zeros for a tile that has no list
  int* served;    // [KV heads, tiles]; whether the second kernel has attended for the tile
  int tile_rows, capacity, sms;
  float cost_in_reads;  // a block of a union takes as long as so many rows' own reads of it
  float least_sharing;  // a union is listed if its blocks have so many rows, on average
};

// Both grids are (tiles, KV heads). Later tiles see more, so they start first.
struct Work {
  int kv_head, first_row, rows;
  i64 index;

  DEVICE Work(const Arguments& a) {
    int tile = gridDim.x - 1 - blockIdx.x;
    kv_head = blockIdx.y, index = (i64)kv_head * gridDim.x + tile;
    first_row = tile * a.tile_rows, rows = min(a.batch.rows - first_row, a.tile_rows);
  }
};

constexpr int LISTERS = LAUNCH_LIST_THREADS;

struct Listing {
  u32 bitmap[BITMAP_WORDS];  // a bit for each block of the request
  u16 before[BITMAP_WORDS];  // the bits that are set in earlier words
  u32 rows[MAX_UNION];
  int2 counts[LISTERS / 32];  // each warp's bits, and its pairs of a row and a block
};

static_assert(MAX_UNION < 1 << 16, "a place in the union has 16 bits");
static_assert(sizeof(Listing) == LAUNCH_LIST_SHARED_BYTES, "the launch allocates the listing");

// Call `visit(row within the tile, column, block)` for every entry of the tile's selections.
template <class Visit>
DEVICE void visit_blocks(const Batch& b, const Work& work, Visit visit) {
  constexpr int BATCH = 6;
  u32 width = b.selected, entries = work.rows * width;
  for (u32 first = threadIdx.x; first < entries; first += BATCH * LISTERS) {
    int blocks[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      u32 entry = min(first + i * LISTERS, entries - 1);
      blocks[i] = b.blocks_of(work.kv_head, work.first_row + entry / width)[entry % width];
    }
    UNROLL for (int i = 0; i < BATCH; ++i)
      if (u32 entry = first + i * LISTERS; entry < entries)
        visit(entry / width, entry % width, blocks[i]);
  }
}

// Fill `before`, and return the size of the union. `pairs` becomes its sum over the threads.
DEVICE int count_union(Listing& s, int words, int& pairs) {
  int each = (words + LISTERS - 1) / LISTERS, own = 0;
  int first = threadIdx.x * each, end = min(first + each, words);
  for (int word = first; word < end; ++word) own += __popc(s.bitmap[word]);
  int through = own;
  UNROLL for (int apart = 1; apart < 32; apart *= 2) {
    int earlier = __shfl_up_sync(ALL_LANES, through, apart);
    through += lane() >= apart ? earlier : 0;
  }
  pairs = __reduce_add_sync(ALL_LANES, pairs);
  if (lane() == 31) s.counts[warp()] = make_int2(through, pairs);
  __syncthreads();
  int2 counts = lane() < LISTERS / 32 ? s.counts[lane()] : make_int2(0, 0);
  int before = through - own + __reduce_add_sync(ALL_LANES, lane() < warp() ? counts.x : 0);
  for (int word = first; word < end; ++word)
    s.before[word] = before, before += __popc(s.bitmap[word]);
  pairs = __reduce_add_sync(ALL_LANES, counts.y);
  return __reduce_add_sync(ALL_LANES, counts.x);
}

// Returns the size of the list, or zeros if it wrote none.
DEVICE Size list_union(const Arguments& a, const Work& work, Listing& s) {
  const Batch& b = a.batch;
  Row first(b, work.first_row), last(b, work.first_row + work.rows - 1);
  int words = last.position / b.block_size / 32 + 1;
  if (first.request != last.request || last.position < 0 || words > BITMAP_WORDS) return {};
  int first_position = last.position - (work.rows - 1), pairs = 0;
  auto row_at = [&](int nth) {
    Row row = last;
    row.position = first_position + nth;
    return row;
  };

  for (int word = threadIdx.x; word < words; word += LISTERS) s.bitmap[word] = 0;
  __syncthreads();
  visit_blocks(b, work, [&](int nth, int, int block) {
    if (row_at(nth).sees(b, block)) atomicOr(&s.bitmap[block >> 5], 1u << (block & 31)), ++pairs;
  });
  __syncthreads();
  int size = count_union(s, words, pairs);
  if (size == 0 || size > a.capacity || size * a.least_sharing > pairs) return {};

  Listed* list = a.lists + work.index * a.capacity;
  for (int place = threadIdx.x; place < size; place += LISTERS) s.rows[place] = 0;
  __syncthreads();
  auto place_of = [&](int block) {
    return s.before[block >> 5] + __popc(s.bitmap[block >> 5] & (1u << (block & 31)) - 1);
  };
  visit_blocks(b, work, [&](int nth, int, int block) {
    if (row_at(nth).sees(b, block) && !atomicOr(&s.rows[place_of(block)], 1u << nth))
      list[place_of(block)].slot = block;  // for now
  });
  __syncthreads();
  for (int place = threadIdx.x; place < size; place += LISTERS) {
    int block = list[place].slot, slot = last.gather(b, block).slot;
    list[place] = {slot, block * b.block_size - first_position, slot < 0 ? 0 : s.rows[place]};
  }
  if (b.gathered) {
    __syncthreads();
    visit_blocks(b, work, [&](int nth, int column, int block) {
      int slot = row_at(nth).sees(b, block) ? list[place_of(block)].slot : -1;
      b.report(work.kv_head, work.first_row + nth, column, slot);
    });
  }
  return {size, pairs};
}

extern __shared__ __align__(1024) u8 shared[];

extern "C" __global__ void __launch_bounds__(LISTERS, 3)
list_union_kernel(const __grid_constant__ Arguments a) {
  Work work(a);
  await_previous();
  Size size = list_union(a, work, *(Listing*)shared);
  if (threadIdx.x == 0) a.sizes[work.index] = size;
}

struct Stages {
  Tile<QUERIES> queries;
  Tile<TOKENS> keys[2], values[2];
  u32 seen_by[2][TOKENS];  // for each token, a bit for each row that sees it
};

static_assert(QUERIES == 2 * 64, "each of two warpgroups takes a WGMMA's 64 rows");
static_assert(LAUNCH_THREADS == THREADS, "two warpgroups both fetch and attend");
static_assert(sizeof(Stages) == LAUNCH_SHARED_BYTES, "the launch allocates the stages");
static_assert(LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT, "the stages must fit in shared memory");

// Brings the union's tokens into the stages. It reads the list one step ahead of the tokens.
struct Fetcher {
  static constexpr int PASSES = TOKENS / 32;
  const Batch& b;
  const Listed* list;
  int size, kv_head;
  Listed listed[PASSES];
  Transfer<TOKENS> keys, values;

  DEVICE void look_up(int step) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      u32 entry = (u32)(step * TOKENS + token_of_pass(pass)) / b.block_size;
      listed[pass] = entry < size ? list[entry] : Listed{};
    }
  }

  DEVICE void start(Stages& s, int step) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      int inside = (u32)(step * TOKENS + token_of_pass(pass)) % b.block_size;
      u32 early_rows = max(listed[pass].ahead + inside, 0);
      u32 rows = listed[pass].rows & __funnelshift_lc(0, ALL_LANES, early_rows);
      int slot = rows ? listed[pass].slot + inside : 0;
      keys.start(s.keys[step & 1], pass, rows, b.key(kv_head, slot));
      values.start(s.values[step & 1], pass, rows, b.value(kv_head, slot));
      if (threadIdx.x % 8 == 0) s.seen_by[step & 1][token_of_pass(pass)] = rows;
    }
    look_up(step + 1);
  }

  DEVICE void finish(Stages& s, int step) {
    keys.finish(s.keys[step & 1]), values.finish(s.values[step & 1]);
  }
};

// A warpgroup's attention. Each thread has a share of two queries, eight apart.
struct Attention {
  static constexpr int HALVES = WIDTH / 128;
  float scores[TOKENS / 2], sums[HALVES][64] = {};
  u32 probabilities[TOKENS / 16][4];
  float highest[2] = {NO_SCORE_YET, NO_SCORE_YET}, total[2] = {};

  DEVICE void start_scores(const Tile<QUERIES>& queries, int first, const Tile<TOKENS>& keys) {
    begin_products();
    UNROLL for (int step = 0; step < WIDTH / 16; ++step)
      product_transposed(scores, queries.channels(step, first), keys.channels(step), step > 0);
    commit_products();
  }

  DEVICE void exponentiate(const u32 (&seen_by)[TOKENS], const u32 (&own_bits)[2], float scale) {
    float best[2] = {highest[0], highest[1]}, correction[2];
    UNROLL for (int eight = 0; eight < TOKENS / 8; ++eight) {
      uint2 rows = ((const uint2*)seen_by)[4 * eight + lane() % 4];
      UNROLL for (int i = 0; i < 4; ++i) {
        float& score = scores[4 * eight + i];
        score = (i % 2 ? rows.y : rows.x) & own_bits[i / 2] ? score : minus_infinity();
        best[i / 2] = fmaxf(best[i / 2], score);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      best[half] = lanes_max<4>(best[half]);
      correction[half] = fast_exp2((highest[half] - best[half]) * scale);
      highest[half] = best[half], total[half] *= correction[half];
    }
    UNROLL for (int i = 0; i < TOKENS / 2; ++i) {
      scores[i] = fast_exp2((scores[i] - highest[i / 2 % 2]) * scale);
      total[i / 2 % 2] += scores[i];
    }
    UNROLL for (int i = 0; i < TOKENS / 4; ++i)
      probabilities[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
    if (__any_sync(ALL_LANES, correction[0] != 1 || correction[1] != 1))
      UNROLL for (auto& half : sums) UNROLL for (int i = 0; i < 64; ++i)
        half[i] *= correction[i / 2 % 2];
  }

  DEVICE void start_values(const Tile<TOKENS>& values) {
    UNROLL for (auto& half : sums) pin(half);
    begin_products();
    UNROLL for (int step = 0; step < TOKENS / 16; ++step) UNROLL for (int h = 0; h < HALVES; ++h)
      add_product(sums[h], probabilities[step], values.tokens(step, h));
    commit_products();
  }

  DEVICE void store(int half, bool is_query, u16* to, float v_scale) {
    float unit = inverse_or_zero(lanes_sum<4>(total[half])) * v_scale;
    if (!is_query) return;
    UNROLL for (int h = 0; h < HALVES; ++h) UNROLL for (int eight = 0; eight < 16; ++eight) {
      const float* pair = &sums[h][4 * eight + 2 * half];
      ((u32*)to)[64 * h + 4 * eight + lane() % 4] = pack_bf16(pair[0] * unit, pair[1] * unit);
    }
  }
};

// Whether the listed tiles together beat their rows' own reads. A few of them do not, since the
// other SMs would wait for the longest. Every warp of the grid reaches the same answer.
DEVICE bool unions_pay(const Arguments& a) {
  constexpr int MANY_WAVES = 16;
  int tiles = gridDim.x * gridDim.y;
  if (tiles > MANY_WAVES * a.sms) return true;
  float longest = 0, pairs = 0;
  _Pragma("unroll 4") for (int tile = lane(); tile < tiles; tile += 32) {
    Size size = a.sizes[tile];
    longest = fmaxf(longest, size.blocks), pairs += size.pairs;
  }
  return lanes_max<32>(longest) * a.sms * a.cost_in_reads <= lanes_sum<32>(pairs);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
by_union_kernel(const __grid_constant__ Arguments a) {
  Stages& s = *(Stages*)shared;
  const Batch& b = a.batch;
  Work work(a);
  await_previous();
  int size = a.sizes[work.index].blocks;
  size = __shfl_sync(ALL_LANES, size > 0 && unions_pay(a) ? size : 0, 0);
  if (threadIdx.x == 0) a.served[work.index] = size > 0;
  if (size == 0) return;

  // Query n of the tile is head n % group of row n / group.
  u32 group = b.group, queries = work.rows * group;
  int first_head = work.kv_head * group;
  Fetcher fetcher{b, a.lists + work.index * a.capacity, size, work.kv_head};
  fetcher.look_up(0);
  UNROLL for (int pass = 0; pass < QUERIES / 32; ++pass) {
    u32 query = token_of_pass(pass), own = min(query, queries - 1);
    s.queries.copy(query, query < queries,
                   b.query(work.first_row + own / group, first_head + own % group));
  }
  fetcher.start(s, 0);
  fetcher.finish(s, 0);
  u32 first_query = 16 * warp() + lane() / 4, own_bits[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 query = first_query + 8 * half;
    own_bits[half] = query < queries ? 1u << query / group : 0;
  }

  // A step fetches the next one's tokens, which after the last step are none.
  Attention attention;
  int steps = (size * b.block_size + TOKENS - 1) / TOKENS, first_of_warpgroup = 64 * warpgroup();
  ROLLED for (int step = 0; step < steps; ++step) {
    publish_tiles();
    attention.start_scores(s.queries, first_of_warpgroup, s.keys[step & 1]);
    fetcher.start(s, step + 1);
    await_products<0>();
    pin(attention.scores);
    attention.exponentiate(s.seen_by[step & 1], own_bits, b.scale_log2);
    attention.start_values(s.values[step & 1]);
    fetcher.finish(s, step + 1);
    await_products<0>();
    UNROLL for (auto& half : attention.sums) pin(half);
  }
  await_copies();
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 query = first_query + 8 * half;
    attention.store(half, query < queries,
                    b.result(work.first_row + query / group, first_head + query % group),
                    b.v_scale);
  }
}
