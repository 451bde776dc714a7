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
constexpr bool EARLY = WARPGROUPS * BLOCKS_PER_SM < 4;
constexpr int ALL_BLOCKS = 1 << 30;
constexpr int BOX_ROW_BYTES = 128, BOX_BYTES = ROWS * HEADS * BOX_ROW_BYTES;

static_assert(NOPE_CHANNELS == 4 * GROUP_CHANNELS && NOPE_BYTES == 4 * 16 && SCALE_BYTES == 4,
              "each of a key's four threads takes 16 bytes of codes, and their scale");
static_assert(SCALES_END_PAGE, "a block's codes are one run of bytes, and its scales another");
static_assert(BLOCK_KEYS == 8, "a thread has one key in each of its warp's two blocks");
static_assert(HEADS == 4 * 8, "a score is four sums of 8 heads");
static_assert(ROWS == 1 || ROWS % 4 == 0, "rows are multiplied singly, or in fours and pairs");
static_assert(PIECE_BLOCKS % TILE_BLOCKS == 0 && PIECE_BLOCKS <= 4096, "a place has 12 bits");

struct Arguments {
  const u16* q;
  const void* weights;
  const u8* cache;
  const int* page_table;
  const int* lengths;
  const int* blocks;  // or null
  float* out;
  i64 q_row_stride, q_head_stride, weights_row_stride, page_stride;
  i64 table_row_stride, blocks_row_stride, out_row_stride;
  int requests, request_rows, heads, cache_pages, page_size, table_keys, row_blocks;
  int float32_weights;
};

// A block of keys that is to be scored.
struct alignas(8) Listed {
  int page;
  u16 first_slot;
  u16 place_and_seen;  // 16 * its place in the piece, plus how many of its keys are seen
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
  Listed list[PIECE_BLOCKS];
  i64 warp_costs[WARPS];
  Position begin, end;  // this thread block's stretch
  u32 ever_listed;
};
static_assert(sizeof(Shared) <= LAUNCH_SHARED_BYTES, "the launch allocates the shared memory");
static_assert(BLOCKS_PER_SM * (LAUNCH_SHARED_BYTES + 1024) <= SHARED_BYTES_LIMIT + 1024,
              "an SM's thread blocks must fit in its shared memory");

// For a value that all lanes share. The compiler then keeps it in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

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
    blocks = a.blocks ? a.row_blocks : ceil_div(length, BLOCK_KEYS);
  }

  DEVICE int tiles() const { return ceil_div(blocks, TILE_BLOCKS); }

  // In units of one row's products with one tile. Reading a tile takes as long as two of those,
  // and a tile that is not seen is only filled.
  DEVICE int cost() const {
    constexpr int START = 16;
    int seen = min(tiles(), ceil_div(length, TILE_KEYS));
    return START + rows + seen * (rows + rows % 2) + (tiles() - seen) / 8;
  }
};

// Return where so much cost has been spent, counting from the start of group `index`.
DEVICE Position position_after(const Arguments& a, int index, i64 spent) {
  ROLLED for (;; ++index) {
    Group group(a, index);
    if (spent < group.cost()) return {index, int(spent * group.tiles() / group.cost()) * TILE_BLOCKS};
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
    i64 spent = total * (blockIdx.x + is_end) / gridDim.x - (through - own);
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
      int seen = min(BLOCK_KEYS, group.length - (int)block[i] * BLOCK_KEYS);
      s.list[atomicAdd(&s.ever_listed, 1) - listed_before] =  // the compiler makes it one a warp
          {(int)page[i], u16(block[i] % page_blocks * BLOCK_KEYS), u16(16 * place + seen)};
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
    if (word == 0) ((float*)&s.weights[part * HEADS / 4 + in_run / 4 * 4 + run])[in_run % 4] = weight;
    UNROLL for (int pair = 0; pair < 4; ++pair) {  // channels `pair` and `pair + 4`, as in `widen`
      u32 pairs[4];
      UNROLL for (int t = 0; t < 4; ++t) {
        uint4 c = channels[t];
        pairs[t] = __byte_perm(pair < 2 ? c.x : c.y, pair < 2 ? c.z : c.w, pair % 2 ? 0x7632 : 0x5410);
      }
      int chunk = (word % 2 * 4 + pair) ^ column % 8;
      *(uint4*)&s.queries[word / 2][column * BOX_ROW_BYTES + 16 * chunk] =
          {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
  fence_async();
}

// The keys

// Start to copy a warp's two blocks, from entry `first` of the list. Half of the warp takes each.
DEVICE void fetch(const Arguments& a, const Shared& s, int first, int listed, Stage& stage) {
  u32 half = lane() / 16, chunk = lane() % 16;
  if (first + half < listed) {
    Listed block = s.list[first + half];
    const u8* page = a.cache + (u32)block.page * (u64)a.page_stride;
    const u8* codes = page + (block.first_slot * NOPE_BYTES + 16 * chunk);
    u32 scales = a.page_size * NOPE_BYTES + block.first_slot * SCALE_BYTES + 16 * chunk;
    copy_sixteen_bytes(offset_of(&stage.codes[half][chunk]), codes);
    copy_sixteen_bytes(offset_of(&stage.codes[half][chunk + 16]), codes + 256);
    if (chunk < 2) copy_sixteen_bytes(offset_of(&stage.scales[half][16 * chunk]), page + scales);
  }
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

// Where the score of a thread's key in one block goes.
struct Target {
  int column;  // in the piece, or negative past the list's end
  bool is_seen;

  DEVICE void store(float* row, float score) const {
    if (column < 0) return;
    if (ADDS) score += row[column];
    row[column] = is_seen ? score : minus_infinity();
  }
};

DEVICE Target target_of(const Shared& s, int entry, int listed) {
  int place_and_seen = entry < listed ? s.list[entry].place_and_seen : -16, key = lane() / 4;
  return {(place_and_seen >> 4) * BLOCK_KEYS + key, key < (place_and_seen & 15)};
}

// A warp's two blocks of a tile.
struct Tile {
  Keys keys;
  Target targets[2];
  Target traded;  // of the two, the one that this thread finishes where threads share a score
  float* out;  // the score of the piece's first key, in the group's first row
};

// Score the part that starts at `first_row`. Whatever its size, a score is (a + b) + (c + d), where
// each term sums 8 heads in order. So its bits do not depend on the group.
template <int PART_ROWS>
DEVICE void score_part(const Arguments& a, const Shared& s, const Tile& tile, int first_row,
                       int rows) {
  float products[PART_ROWS * HEADS / 2];
  u64 queries = operand_at(offset_of(s.queries) + first_row * HEADS * BOX_ROW_BYTES);
  begin_products();
  UNROLL for (int step = 0; step < 8; ++step) {
    u64 channels = queries + (step / 4 * BOX_BYTES + step % 4 * 32 >> 4);
    product_transposed(products, tile.keys.steps[step], channels, step > 0);
  }
  commit_products();

  int run = lane() % 4, row = first_row + run * PART_ROWS / 4;
  float* out = tile.out + row * a.out_row_stride;
  float4 weights[2 * PART_ROWS];
  UNROLL for (int four = 0; four < (EARLY ? 2 * PART_ROWS : 2); ++four)
    weights[four] = s.weights[first_row * HEADS / 4 + 4 * four + run];
  await_products<0>();
  pin(products);

  float sums[2][PART_ROWS] = {};
  UNROLL for (int four = 0; four < 2 * PART_ROWS; ++four) {
    if (!EARLY && four >= 2) weights[four] = s.weights[first_row * HEADS / 4 + 4 * four + run];
    float weight[4] = {weights[four].x, weights[four].y, weights[four].z, weights[four].w};
    UNROLL for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 2 % 2][four / 2];
      sum = __fmaf_rn(positive_part(products[8 * four + i]), weight[i / 4 * 2 + i % 2], sum);
    }
  }

  if constexpr (PART_ROWS == 4) {
    UNROLL for (int block = 0; block < 2; ++block) {
      float(&sum)[4] = sums[block];
      if (row < rows) tile.targets[block].store(out, (sum[0] + sum[1]) + (sum[2] + sum[3]));
    }
  } else {  // neighbouring threads trade sums, and each finishes one block
    if constexpr (PART_ROWS == 2) sums[0][0] += sums[0][1], sums[1][0] += sums[1][1];
    float score = run % 2 ? sums[1][0] : sums[0][0];
    score += __shfl_xor_sync(ALL_LANES, run % 2 ? sums[0][0] : sums[1][0], 1);
    if constexpr (PART_ROWS == 1) score += __shfl_xor_sync(ALL_LANES, score, 2);
    if (PART_ROWS == 1 ? run < 2 : row < rows) tile.traded.store(out, score);
  }
}

// Score the listed blocks. Each warp copies its own, STAGES - 1 tiles ahead.
DEVICE void score_piece(const Arguments& a, Shared& s, const Group& group, int first_block,
                        int listed, bool has_queries) {
  constexpr int STRIDE = WARPGROUPS * TILE_BLOCKS;
  int own_warp = uniform(warp());
  Stage* stages = s.stages[own_warp];
  Tile tile;
  int first = 2 * own_warp;  // the entry of the list for this warp's first block
  tile.out = a.out + group.first_row * a.out_row_stride + first_block * BLOCK_KEYS;
  UNROLL for (int ahead = 0; ahead < STAGES - 1; ++ahead)
    fetch(a, s, first + ahead * STRIDE, listed, stages[ahead]);
  if (!has_queries) {
    load_queries(a, s, group);
    __syncthreads();
  }

  int stage = 0, free_stage = STAGES - 1;
  ROLLED for (; (first & -TILE_BLOCKS) < listed; first += STRIDE) {
    await_committed_copies<STAGES - 2>();
    __syncwarp();
    fetch(a, s, first + (STAGES - 1) * STRIDE, listed, stages[free_stage]);
    UNROLL for (int block = 0; block < 2; ++block)
      tile.targets[block] = target_of(s, first + block, listed);
    tile.traded = target_of(s, first + lane() % 2, listed);
    widen(stages[stage], tile.keys);
    free_stage = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;

    if constexpr (ROWS == 1) {
      score_part<1>(a, s, tile, 0, 1);
    } else {
      int row = 0;
      ROLLED for (; part_rows(group.rows - row) == 4; row += 4)
        score_part<4>(a, s, tile, row, group.rows);
      if (row < group.rows) score_part<2>(a, s, tile, row, group.rows);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fp4_scores_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& s = *(Shared*)shared;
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
