// The scores of DeepSeek-V4.1's indexer: each FP4 key is widened once for a group of rows.
//
// ROWS (the most rows in a group), WARPGROUPS, BLOCKS_PER_SM, STAGES, PIECE_BLOCKS and ADDS (`out`
// holds the sum over earlier heads) choose a variant. fp4_scores.py adds HEADS, BLOCK_KEYS, the
// cache's layout and LAUNCH_SHARED_BYTES.
//
// A group is neighbouring rows of one request, and a tile is 8 blocks of 8 keys. Every thread block
// prices all groups by their lengths, and takes an equal stretch of that work. It goes through its
// stretch in pieces: it lists where a piece's blocks are, and its warpgroups then take tiles of
// that list in turn.
//
// Keys are the WGMMA's 64 rows, and are widened in registers. They become bf16 and not FP8, since
// bf16 holds them under any scale, and FP8 products are summed with fewer bits than float32 has.
// The queries' heads are the WGMMA's columns, in shared memory.
#include "warpgroup.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int TILE_BLOCKS = 8, TILE_KEYS = TILE_BLOCKS * BLOCK_KEYS;
constexpr int ROUND_BLOCKS = WARPGROUPS * TILE_BLOCKS;  // a tile for each warpgroup
constexpr int ALL_BLOCKS = 1 << 30;
constexpr int BOX_ROW_BYTES = 128, BOX_BYTES = ROWS * HEADS * BOX_ROW_BYTES;

static_assert(NOPE_CHANNELS == 4 * GROUP_CHANNELS && NOPE_BYTES == 4 * 16 && SCALE_BYTES == 4,
              "each of a key's four threads takes 16 bytes of codes, and their scale");
static_assert(SCALES_END_PAGE, "a block's codes are one run of bytes, and its scales another");
static_assert(BLOCK_KEYS == 8, "a thread has one key in each of its warp's two blocks");
static_assert(HEADS == 4 * 8, "a score is four sums of 8 heads");
static_assert(ROWS == 1 || ROWS % 4 == 0, "rows are multiplied singly, or in fours and pairs");
static_assert(PIECE_BLOCKS % TILE_BLOCKS == 0 && PIECE_BLOCKS * BLOCK_KEYS <= 1 << 16,
              "a piece has whole tiles, and a column in it has 16 bits");

struct Arguments {
  const u16* q;
  const void* weights;
  const u8* cache;
  const int* page_table;
  const int* lengths;
  const int* blocks;  // or null, as it always is unless ROWS is 1
  float* out;
  i64 q_row_stride, q_head_stride, weights_row_stride, page_stride;
  i64 table_row_stride, blocks_row_stride, out_row_stride;
  int requests, request_rows, heads, cache_pages, page_size, table_keys, row_blocks;
  int float32_weights;
};

// A block of keys that is to be scored.
struct alignas(16) Listed {
  const u8* codes;
  u32 to_scales;  // the bytes from its codes to its scales
  u16 column;  // of its first key, in the piece
  u16 seen_keys;
};

// A warp's two blocks of a tile.
struct Stage {
  uint4 codes[2][32];
  u8 scales[2][32];
};

// A point in the work: a group, and a block among its scores.
struct Position {
  int group, block;
};

struct Shared {
  u8 queries[2][BOX_BYTES];
  float4 weights[ROWS * HEADS / 4];
  Stage stages[WARPS][STAGES];
  Listed list[PIECE_BLOCKS + STAGES * ROUND_BLOCKS];  // those past the end are read, not used
  i64 warp_costs[WARPS];
  Position begin, end;  // this thread block's stretch
  u32 ever_listed;
};
static_assert(sizeof(Shared) <= LAUNCH_SHARED_BYTES, "the launch allocates the shared memory");
static_assert(BLOCKS_PER_SM * (LAUNCH_SHARED_BYTES + 1024) <= SHARED_BYTES_LIMIT + 1024,
              "an SM's thread blocks must fit in its shared memory");

// For a value that all lanes share. The compiler then keeps it in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Keeps the compiler from taking an address apart, and adding it up again at each use.
DEVICE float* whole(float* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

DEVICE int ceil_div(u32 count, u32 size) { return (count + size - 1) / size; }

// Sharing out the work

struct Group {
  int request, first_row, rows;
  int length;  // of its longest row
  int blocks;  // how many `out` gets

  DEVICE Group(const Arguments& a, int index) {
    int per_request = ceil_div(a.request_rows, ROWS), skipped = index % per_request * ROWS;
    request = index / per_request;
    first_row = request * a.request_rows + skipped;
    rows = ROWS == 1 ? 1 : min(ROWS, a.request_rows - skipped);
    length = 0;
    UNROLL for (int row = 0; row < ROWS; ++row)
      length = max(length, a.lengths[first_row + min(row, rows - 1)]);
    length = min(length, a.table_keys);
    blocks = ROWS == 1 && a.blocks ? a.row_blocks : ceil_div(length, BLOCK_KEYS);
  }

  // Costs are in units of one row's products with one tile. Reading a tile takes as long as two.
  // Of chosen blocks, no more can be seen than the row has, and those usually come first.
  static constexpr int START_COST = 16, FILLED_TILES_PER_COST = 8;
  DEVICE int tile_cost() const { return rows + rows % 2; }
  DEVICE int seen_tiles() const { return ceil_div(min(blocks * BLOCK_KEYS, length), TILE_KEYS); }

  DEVICE int cost() const {
    int filled_tiles = ceil_div(blocks, TILE_BLOCKS) - seen_tiles();
    return START_COST + rows + seen_tiles() * tile_cost() + filled_tiles / FILLED_TILES_PER_COST;
  }

  // Return how many tiles are done when so much of the cost has been spent.
  DEVICE int tiles_after(int spent) const {
    int on_tiles = max(spent - START_COST - rows, 0);
    int on_fills = on_tiles - seen_tiles() * tile_cost();
    return on_fills < 0 ? on_tiles / tile_cost() : seen_tiles() + on_fills * FILLED_TILES_PER_COST;
  }
};

// Return where so much cost has been spent, counting from the start of group `index`.
DEVICE Position position_after(const Arguments& a, int index, i64 spent) {
  ROLLED for (;; ++index) {
    Group group(a, index);
    if (spent < group.cost()) return {index, group.tiles_after(spent) * TILE_BLOCKS};
    spent -= group.cost();
  }
}

// Set `s.begin` and `s.end`. Each thread prices a run of groups, and looks for both in its own.
DEVICE void find_stretch(const Arguments& a, Shared& s) {
  int groups = a.requests * ceil_div(a.request_rows, ROWS), each = ceil_div(groups, THREADS);
  int first = min(each * (int)threadIdx.x, groups), last = min(first + each, groups);
  i64 own = 0;
  ROLLED for (int group = first; group < last; ++group) own += Group(a, group).cost();

  i64 through = own;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    i64 earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane() >= step) through += earlier;
  }
  if (lane() == 31) s.warp_costs[warp()] = through;
  if (threadIdx.x == 0) s.end = {groups - 1, ALL_BLOCKS};  // the last stretch ends past every run
  __syncthreads();
  i64 total = 0;
  UNROLL for (int other = 0; other < WARPS; ++other) {
    if (other == warp()) through += total;
    total += s.warp_costs[other];
  }

  ROLLED for (int is_end = 0; is_end < 2; ++is_end) {
    u32 fraction = (blockIdx.x + is_end << 20) / gridDim.x;  // a 64-bit division would be slow
    i64 spent = (total * fraction >> 20) - (through - own);
    if (0 <= spent && spent < own) (is_end ? s.end : s.begin) = position_after(a, first, spent);
  }
  __syncthreads();
}

// Listing a piece's blocks

// A warp gives -inf to those of 32 neighbouring blocks, from `first`, whose bits are set.
DEVICE void fill_blocks(const Arguments& a, const Group& group, int first, u32 chosen) {
  float* out = a.out + group.first_row * a.out_row_stride + first * BLOCK_KEYS + lane();
  chosen >>= lane() / BLOCK_KEYS;
  ROLLED for (int row = 0; row < group.rows; ++row, out += a.out_row_stride) {
    UNROLL for (int step = 0; step < BLOCK_KEYS; ++step)
      if (chosen >> 32 / BLOCK_KEYS * step & 1) out[32 * step] = minus_infinity();
  }
}

// Of `count` blocks from `first`, list those that have keys to score, and fill the others.
// The list has no fixed order.
DEVICE void list_blocks(const Arguments& a, Shared& s, const Group& group, int first, int count,
                        u32 listed_before) {
  constexpr int EACH = (PIECE_BLOCKS + THREADS - 1) / THREADS;
  const int* pages = a.page_table + group.request * a.table_row_stride;
  u32 page_blocks = a.page_size / BLOCK_KEYS, seen_blocks = ceil_div(group.length, BLOCK_KEYS);
  u32 block[EACH], page[EACH];  // unsigned, so that a negative one is too large

  UNROLL for (int i = 0; i < EACH; ++i) {
    int place = i * THREADS + threadIdx.x;
    block[i] = place < count ? first + place : -1;
    if (ROWS == 1 && a.blocks && place < count)
      block[i] = a.blocks[group.first_row * a.blocks_row_stride + first + place];
  }
  UNROLL for (int i = 0; i < EACH; ++i)
    page[i] = block[i] < seen_blocks ? pages[block[i] / page_blocks] : -1;

  u32 unlisted = 0;
  UNROLL for (int i = 0; i < EACH; ++i) {
    int place = i * THREADS + threadIdx.x;
    if (page[i] < a.cache_pages) {
      u32 slot = block[i] % page_blocks * BLOCK_KEYS;
      s.list[atomicAdd(&s.ever_listed, 1) - listed_before] = {  // the compiler makes it one a warp
          a.cache + page[i] * (u64)a.page_stride + slot * NOPE_BYTES,
          (a.page_size - slot) * NOPE_BYTES + slot * SCALE_BYTES, u16(place * BLOCK_KEYS),
          (u16)min(BLOCK_KEYS, group.length - (int)block[i] * BLOCK_KEYS)};
    } else if (place < count) {
      unlisted |= 1 << i;
    }
  }
  ROLLED for (int from = first + 32 * warp(); __any_sync(ALL_LANES, unlisted); from += THREADS) {
    fill_blocks(a, group, from, __ballot_sync(ALL_LANES, unlisted & 1));
    unlisted >>= 1;
  }
}

// The queries

// One WGMMA takes a part of the group: 4 rows, or at the group's end perhaps 2, or the only one.
// A part's heads, row after row, are cut into four runs. Each of a key's four threads gets one run
// as its columns, so with 4 rows no score is shared between threads.
DEVICE int part_rows(int rows_left) { return ROWS == 1 ? 1 : rows_left > 2 ? 4 : 2; }

// Write the group's queries and weights in the order of the products. What fills a part is zero.
DEVICE void load_queries(const Arguments& a, Shared& s, const Group& group) {
  int head = threadIdx.x % 128 / 4, word = threadIdx.x % 4;
  int filled_rows = ROWS == 1 ? 1 : group.rows + group.rows % 2;
  _Pragma("unroll 2") for (int row = threadIdx.x / 128; row < filled_rows; row += WARPGROUPS) {
    uint4 channels[4] = {};  // for each of a key's threads, those of its `word` of codes
    float weight = 0;
    if (row < group.rows && head < a.heads) {
      i64 own = group.first_row + row, at = own * a.weights_row_stride + head;
      const u16* q = a.q + own * a.q_row_stride + head * a.q_head_stride + 8 * word;
      UNROLL for (int t = 0; t < 4; ++t) channels[t] = *(const uint4*)(q + t * GROUP_CHANNELS);
      weight = a.float32_weights ? ((const float*)a.weights)[at]
                                 : low_bf16(((const u16*)a.weights)[at]);
    }

    int part = row / 4 * 4, run_heads = part_rows(group.rows - part) * HEADS / 4;
    int in_part = row % 4 * HEADS + head, run = in_part / run_heads, in_run = in_part % run_heads;
    int column = part * HEADS + in_run / 2 * 8 + run * 2 + in_run % 2;
    float* four_weights = (float*)&s.weights[part * HEADS / 4 + in_run / 4 * 4 + run];
    if (word == 0) four_weights[in_run % 4] = weight;
    UNROLL for (int pair = 0; pair < 4; ++pair) {  // channels `pair` and `pair + 4`, as in `widen`
      u32 pairs[4];
      UNROLL for (int t = 0; t < 4; ++t) {
        uint4 c = channels[t];
        u32 low = pair < 2 ? c.x : c.y, high = pair < 2 ? c.z : c.w;
        pairs[t] = __byte_perm(low, high, pair % 2 ? 0x7632 : 0x5410);
      }
      int chunk = (word % 2 * 4 + pair) ^ column % 8;
      *(uint4*)&s.queries[word / 2][column * BOX_ROW_BYTES + 16 * chunk] =
          {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
  fence_async();
}

// The keys

// Start to copy a warp's two blocks, of which the list has `listed`. Half of the warp takes each.
DEVICE void fetch(const Listed* blocks, int listed, Stage& stage) {
  int half = lane() / 16, chunk = lane() % 16;
  Listed block = blocks[half];
  const u8* codes = block.codes + 16 * chunk;
  u32 to = offset_of(&stage.codes[half][chunk]);
  u32 scales_to = offset_of(&stage.scales[half][16 * chunk]);
  copy_sixteen_bytes_if(half < listed, to, codes);
  copy_sixteen_bytes_if(half < listed, to + 256, codes + 256);
  copy_sixteen_bytes_if(half < listed && chunk < 2, scales_to, codes + block.to_scales);
  commit_copies();
}

// Eight e2m1 codes become four pairs of bf16 that are 2^126 times too small. Pair i has codes i and
// i + 4. A code's three low bits go to bf16's lowest exponents and the top of its fraction.
DEVICE void spread_fp4(u32 codes, u32 (&pairs)[4]) {
  constexpr u32 MAGNITUDES = 0x03ff03ff, KEPT = 0x81c081c0;
  u32 low = select_bits(MAGNITUDES, codes << 2, codes << 8);
  u32 high = select_bits(MAGNITUDES, codes >> 6, codes);
  pairs[0] = low << 4 & KEPT, pairs[1] = low & KEPT;
  pairs[2] = high << 4 & KEPT, pairs[3] = high & KEPT;
}

// A thread's part of the WGMMAs' first operand: 32 channels of one key from each of two blocks.
struct Keys {
  u32 steps[8][4];

  DEVICE u32& pair(int block, int index) { return steps[index / 2][index % 2 * 2 + block]; }
};

DEVICE u32 bf16_pair_with_exponent(u32 biased) { return biased * 0x00800080; }

DEVICE void widen(const Stage& stage, Keys& keys) {
  // One factor undoes the 2^126 and applies a scale of up to 2. Larger scales need a second.
  constexpr u32 ONE_FACTOR = 128, NOT_A_NUMBER = 255;
  u32 scales[2] = {stage.scales[0][lane()], stage.scales[1][lane()]};
  UNROLL for (int block = 0; block < 2; ++block) {
    uint4 codes = stage.codes[block][lane()];
    u32 words[4] = {codes.x, codes.y, codes.z, codes.w}, pairs[4];
    u32 factor = bf16_pair_with_exponent(min(scales[block], ONE_FACTOR) + 126);
    UNROLL for (int word = 0; word < 4; ++word) {
      spread_fp4(words[word], pairs);
      UNROLL for (int i = 0; i < 4; ++i)
        keys.pair(block, 4 * word + i) = multiply_bf16(pairs[i], factor);
    }
  }
  if (!__any_sync(ALL_LANES, max(scales[0], scales[1]) > ONE_FACTOR)) return;
  UNROLL for (int block = 0; block < 2; ++block) {
    u32 factor = bf16_pair_with_exponent(max(scales[block], ONE_FACTOR) - ONE_FACTOR + 127);
    if (scales[block] == NOT_A_NUMBER) factor = 0x7fff7fff;
    UNROLL for (int i = 0; i < 16; ++i)
      keys.pair(block, i) = multiply_bf16(keys.pair(block, i), factor);
  }
}

// The scores

// A warp's two blocks of a tile.
struct Tile {
  Keys keys;
  const Listed* blocks;
  int listed;  // how many entries the list has from there on, which may be fewer than two
};

// `out` is where this thread's key would go in the piece's first block. Only chosen blocks, whose
// groups are single rows, owe -inf for a key that is not seen.
DEVICE void store(const Tile& tile, int block, bool is_wanted, float* out, float score) {
  out += tile.blocks[block].column;
  if (ROWS == 1 && lane() / 4 >= tile.blocks[block].seen_keys) score = minus_infinity();
  is_wanted &= block < tile.listed;
  if (is_wanted && ADDS) atomicAdd(out, score);  // its only writer, but this takes no register
  if (is_wanted && !ADDS) *out = score;
}

// Score the part that starts at `first_row`. Whatever its size, a score is (a + b) + (c + d), where
// each term sums 8 heads in order. So its bits do not depend on the group.
template <int PART_ROWS>
DEVICE void score_part(const Arguments& a, const Shared& s, const Tile& tile, int first_row,
                       int rows, float* out) {
  float products[PART_ROWS * HEADS / 2];
  u64 queries = operand_at(offset_of(s.queries) + first_row * HEADS * BOX_ROW_BYTES);
  begin_products();
  UNROLL for (int step = 0; step < 8; ++step) {
    u64 channels = queries + (step / 4 * BOX_BYTES + step % 4 * 32 >> 4);
    product_transposed(products, tile.keys.steps[step], channels, step > 0);
  }
  commit_products();
  await_products<0>();
  pin(products);

  int run = lane() % 4, row = first_row + run * PART_ROWS / 4;
  if (ROWS > 1) out = whole(out + (u32)row * (u64)a.out_row_stride);
  float sums[2][PART_ROWS] = {};
  UNROLL for (int four = 0; four < 2 * PART_ROWS; ++four) {
    float4 loaded = s.weights[first_row * HEADS / 4 + 4 * four + run];
    float weights[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    UNROLL for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 2 % 2][four / 2];
      sum = __fmaf_rn(positive_part(products[8 * four + i]), weights[i / 4 * 2 + i % 2], sum);
    }
  }

  if constexpr (PART_ROWS == 4) {
    UNROLL for (int block = 0; block < 2; ++block) {
      float(&sum)[4] = sums[block];
      store(tile, block, row < rows, out, (sum[0] + sum[1]) + (sum[2] + sum[3]));
    }
  } else {  // neighbouring threads trade sums, and each finishes one block
    if constexpr (PART_ROWS == 2) sums[0][0] += sums[0][1], sums[1][0] += sums[1][1];
    float score = run % 2 ? sums[1][0] : sums[0][0];
    score += __shfl_xor_sync(ALL_LANES, run % 2 ? sums[0][0] : sums[1][0], 1);
    if constexpr (PART_ROWS == 1) score += __shfl_xor_sync(ALL_LANES, score, 2);
    store(tile, run % 2, PART_ROWS == 1 ? run < 2 : row < rows, out, score);
  }
}

// Score the listed blocks. Each warp copies its own, STAGES - 1 tiles ahead.
DEVICE void score_piece(const Arguments& a, Shared& s, const Group& group, int first_block,
                        int listed, bool has_queries) {
  int own_warp = uniform(warp());
  Stage* stages = s.stages[own_warp];
  Tile tile;
  tile.blocks = s.list + 2 * own_warp, tile.listed = listed - 2 * own_warp;
  float* out = whole(a.out + group.first_row * a.out_row_stride + first_block * BLOCK_KEYS +
                     lane() / 4);
  auto fetch_ahead = [&](int rounds, Stage& stage) {
    fetch(tile.blocks + rounds * ROUND_BLOCKS, tile.listed - rounds * ROUND_BLOCKS, stage);
  };
  UNROLL for (int rounds = 0; rounds < STAGES - 1; ++rounds) fetch_ahead(rounds, stages[rounds]);
  if (!has_queries) {
    load_queries(a, s, group);
    __syncthreads();
  }

  int stage = 0, free_stage = STAGES - 1;
  int earlier_blocks = own_warp % 4 * 2;  // a warp goes on while its warpgroup has any block
  ROLLED for (; tile.listed > -earlier_blocks;
              tile.blocks += ROUND_BLOCKS, tile.listed -= ROUND_BLOCKS) {
    await_committed_copies<STAGES - 2>();
    __syncwarp();
    fetch_ahead(STAGES - 1, stages[free_stage]);
    widen(stages[stage], tile.keys);
    free_stage = stage, stage = (stage + 1u) % STAGES;

    if constexpr (ROWS == 1) {
      score_part<1>(a, s, tile, 0, 1, out);
    } else {
      int row = 0;
      ROLLED for (; part_rows(group.rows - row) == 4; row += 4)
        score_part<4>(a, s, tile, row, group.rows, out);
      if (row < group.rows) score_part<2>(a, s, tile, row, group.rows, out);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fp4_scores_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  // Through `uniform`, the address is worked out once, and not for every tile.
  Shared& s = *(Shared*)__cvta_shared_to_generic(uniform(offset_of(shared)));
  if (threadIdx.x == 0) s.ever_listed = 0;
  await_previous();

  find_stretch(a, s);
  u32 listed_before = 0;
  bool has_queries = false;
  for (Position at = s.begin; at.group <= s.end.group;) {
    Group group(a, at.group);
    int left = min(at.group == s.end.group ? s.end.block : ALL_BLOCKS, group.blocks) - at.block;
    if (left > 0) {
      list_blocks(a, s, group, at.block, min(left, PIECE_BLOCKS), listed_before);
      __syncthreads();
      int listed = uniform(s.ever_listed) - listed_before;
      listed_before += listed;
      if (listed) score_piece(a, s, group, at.block, listed, has_queries), has_queries = true;
      __syncthreads();
    }
    at.block += PIECE_BLOCKS;
    if (left <= PIECE_BLOCKS) at = {at.group + 1, 0}, has_queries = false;
  }
}
