// Block scores, straight from paged keys: each tile of keys is read once for a group of rows.
//
// POOLED, FEW_ROWS and FP8_KEYS choose a variant. selection_hopper.py adds WARPGROUPS (that
// multiply), PARTS (of 64 query heads in each), STAGES, WIDE_STAGES and LAUNCH_SHARED_BYTES.
//
// A group is neighbouring rows of one request. Every thread block prices all groups by their live
// lengths, and takes an equal stretch of their tiles. One warp has the TMA copy those. Queries stay
// in registers, as the rows of the WGMMA, and a tile's 128 keys are its columns. All variants for
// one rule and type use the same instruction in the same order, so a score's bits never change.
//
// bf16 queries cannot be multiplied with FP8 keys. Three more warps then widen the keys to fp16,
// and each query is brought into fp16's range by a power of two, which keeps its ranking.
#include "selection.cuh"
#include "warpgroup.cuh"

constexpr bool FP8_PRODUCTS = FP8_KEYS && POOLED, WIDENS = FP8_KEYS && !POOLED;
constexpr int THREADS = 128 * (1 + WARPGROUPS), BLOCKS_PER_SM = 2 / WARPGROUPS;
constexpr int WARPGROUP_QUERIES = POOLED ? 32 : 64 * PARTS, WIDENING_WARPS = 3;
constexpr int BOX_ROW_BYTES = 128, BOX_BYTES = TILE_KEYS * BOX_ROW_BYTES;
constexpr int KEY_BOXES = FP8_KEYS ? 1 : 2, STEPS = FP8_PRODUCTS ? 4 : 8, STEP_BYTES = 32;
constexpr int FETCHING_REGISTERS = WIDENS ? 56 : WARPGROUPS == 1 ? 32 : 40;
constexpr int SCORING_REGISTERS = WARPGROUPS == 1 ? 256 - FETCHING_REGISTERS
                                                  : (504 - FETCHING_REGISTERS) / 2;

static_assert(TILE_KEYS == 128, "a WGMMA takes a tile, which is a block unless keys are pooled");
static_assert(WARPGROUPS == 1 || WARPGROUPS == 2, "an SM has the registers for two");
static_assert(PARTS == 2 || (PARTS == 1 && !POOLED), "a thread needs all four heads of its row");
static_assert(WIDENS == (WIDE_STAGES > 0), "only widened keys need stages of their own");

// Stages that one role fills and another empties, in turn. Both count the tiles that have passed.
template <int COUNT>
struct Ring {
  Barrier filled[COUNT], emptied[COUNT];

  DEVICE void init(int fillers, int emptiers) {
    UNROLL for (int stage = 0; stage < COUNT; ++stage)
      filled[stage].init(fillers), emptied[stage].init(emptiers);
  }
  DEVICE int await_empty(u32 passed) {
    emptied[passed % COUNT].wait(passed / COUNT - 1);
    return passed % COUNT;
  }
  DEVICE int await_full(u32 passed) {
    filled[passed % COUNT].wait(passed / COUNT);
    return passed % COUNT;
  }
};

// A point in the work.
struct Mark {
  int group, tile;
};

struct Shared {
  u8 copied[STAGES][KEY_BOXES * BOX_BYTES];
#if WIDE_STAGES
  u8 widened[WIDE_STAGES][2 * BOX_BYTES];
  Ring<WIDE_STAGES> widening;
#endif
  Ring<STAGES> copying;
  Mark stretch[2];  // where this thread block's work begins and ends
  u32 warp_sums[THREADS / 32];
};
static_assert(sizeof(Shared) <= LAUNCH_SHARED_BYTES, "the launch allocates the stages");
static_assert(BLOCKS_PER_SM * (LAUNCH_SHARED_BYTES + 1024) <= SHARED_BYTES_LIMIT + 1024,
              "an SM's thread blocks must fit in its shared memory");

// Sharing out the work

DEVICE int in_slice(const Arguments& a, int row) { return min(max(row, a.first_row), a.end_row); }

// With `cu_rows` a request may get one group more than it needs, so that no sum over requests is
// needed to number them.
DEVICE int first_group_of(const Arguments& a, int request) {
  if (!has_bounds(a)) return FEW_ROWS ? request : request * a.request_groups.value;
  return (in_slice(a, first_row_of(a, request)) - a.first_row) / a.group_rows + request;
}

DEVICE int count_groups(const Arguments& a) {
  if (!has_bounds(a)) return first_group_of(a, a.requests);
  return (a.end_row - a.first_row) / a.group_rows + a.requests;
}

DEVICE int owner_of(const Arguments& a, int group) {
  if (!has_bounds(a)) return FEW_ROWS ? group : group / a.request_groups;
  return last_at_most(group, a.requests, [&](int request) { return first_group_of(a, request); });
}

struct Group {
  static constexpr u32 IDLE_COST = 1, START_COST = 16, TILE_COST = 8;
  int owner;
  Request request;
  int first_row, end_row;

  DEVICE Group(const Arguments& a, int index) : owner(owner_of(a, index)), request(a, owner) {
    int skipped = (index - first_group_of(a, owner)) * a.group_rows.value;
    first_row = in_slice(a, request.first_row) + skipped;
    end_row = in_slice(a, request.end_row);
    if (!FEW_ROWS) end_row = skipped < 0 ? first_row : min(end_row, first_row + a.group_rows.value);
  }

  DEVICE int candidates(const Arguments& a, int row) const {
    if (row < first_row || row >= end_row) return 0;
    return candidates_among(a, blocks_in(a, request.tokens(a, row)));
  }

  // A whole warp finds the most that any row has.
  DEVICE int most_candidates(const Arguments& a) const {
    if (!has_positions(a)) return candidates(a, end_row - 1);
    int most = 0;
    for (int row = first_row + lane(); row < end_row; row += 32)
      most = max(most, candidates(a, row));
    return __reduce_max_sync(ALL_LANES, most);
  }

  static DEVICE int tiles_of(int candidates) {
    return POOLED ? ceil_div(candidates, TILE_KEYS) : candidates;
  }

  // The last row is usually the longest. If not, whoever has the group's end also does the rest.
  DEVICE u32 cost(const Arguments& a) const {
    int tiles = tiles_of(candidates(a, end_row - 1));
    return tiles ? START_COST + tiles * TILE_COST : IDLE_COST;
  }
};

// Await the lengths, and set `s.stretch`. Each thread prices some neighbouring groups, and looks
// for both marks in those.
DEVICE void mark_stretch(const Arguments& a, Shared& s) {
  int groups = count_groups(a), each = ceil_div(groups, THREADS);
  int first = each * threadIdx.x, end = min(first + each, groups);
  if (threadIdx.x < 2) s.stretch[threadIdx.x] = {groups, 0};
  await_previous();
  u32 own = first < end ? Group(a, first).cost(a) : 0, total;
  if (each > 1)
    ROLLED for (int group = first + 1; group < end; ++group) own += Group(a, group).cost(a);
  u32 before = sum_before(own, THREADS, s.warp_sums, total);
  int share = total / a.scoring_blocks, remainder = total % a.scoring_blocks;

  UNROLL for (u32 side = 0; side < 2; ++side) {
    int shares = blockIdx.x + side;
    u32 spent = share * shares + remainder * shares / a.scoring_blocks - before;
    if (spent >= own) continue;
    int group = first;
    ROLLED for (; group < end - 1; ++group) {
      u32 cost = Group(a, group).cost(a);
      if (spent < cost) break;
      spent -= cost;
    }
    int tile = (max(spent, Group::START_COST) - Group::START_COST) / Group::TILE_COST;
    s.stretch[side] = {group, tile};
  }
  __syncthreads();
}

// `visit(group, its most candidates, first tile, end tile)` for each group of the stretch.
template <class Visit>
DEVICE void each_piece(const Arguments& a, const Shared& s, Visit visit) {
  ROLLED for (int index = s.stretch[0].group;
              index < s.stretch[1].group + (s.stretch[1].tile > 0); ++index) {
    Group group(a, index);
    int candidates = group.most_candidates(a), end = Group::tiles_of(candidates);
    int first = index == s.stretch[0].group ? s.stretch[0].tile : 0;
    if (index == s.stretch[1].group) end = min(end, s.stretch[1].tile);
    if (first < end) visit(group, candidates, first, end);
  }
}

// The keys

// A copy brings keys of one page. Each lane looks up one copy, a round ahead.
DEVICE void fetch_keys(const Arguments& a, Shared& s, const TileMap& map) {
  int round_tiles = POOLED ? 32 / a.tile_copies : 32;
  int own_tile = POOLED ? lane() / a.tile_copies : lane();
  int own_key = POOLED ? lane() * TILE_KEYS / a.tile_copies % TILE_KEYS : 0;
  u32 passed = 0;
  each_piece(a, s, [&](const Group& group, int candidates, int first, int end) {
    int table_row = a.table_rows.words ? a.table_rows[group.owner] : group.owner;
    const int* table = a.page_table + table_row * a.table_row_stride;
    u32 end_key = POOLED ? min(candidates, end * TILE_KEYS) : (a.first_blocks + end) * TILE_KEYS;
    if ((u32)table_row >= a.table_count) end_key = 0;
    auto look_up = [&](u32 key) {
      return key < end_key ? table[key / a.page_keys * (a.token_table ? a.page_size : 1)] : -1;
    };

    u32 key = (a.first_blocks + first + own_tile) * TILE_KEYS + own_key;
    int entry = look_up(key);
    ROLLED for (int left = end - first; left > 0; left -= round_tiles) {
      u64 page_start = a.token_table ? (POOLED ? entry / a.block_size : entry)
                                     : (u64)entry * a.page_keys.value;
      // Past the cache's end, the TMA gives zeros.
      int slot = entry < 0 ? a.cache_keys : min(page_start + key % a.page_keys, (u64)a.cache_keys);
      key += round_tiles * TILE_KEYS;
      entry = look_up(key);
      ROLLED for (int tile = 0; tile < min(left, round_tiles); ++tile) {
        int stage = s.copying.await_empty(passed++);
        Barrier& landed = s.copying.filled[stage];
        if (lane() == 0) landed.arrive_expecting(sizeof(s.copied[0]));
        __syncwarp();
        if (tile == own_tile) {
          u32 to = offset_of(s.copied[stage]) + own_key * BOX_ROW_BYTES;
          UNROLL for (int box = 0; box < KEY_BOXES; ++box)
            copy_tile(to + box * BOX_BYTES, map, 64 * box, 0, slot, landed);
        }
      }
    }
  });
}

#if WIDE_STAGES
// A warp takes 8 keys at a time. Neighbouring lanes have different keys, and so different banks.
DEVICE void widen_keys(const Arguments& a, Shared& s) {
  int key = lane() % 8, chunk = lane() / 8;
  auto swizzled = [&](int chunk) { return key * BOX_ROW_BYTES + (chunk ^ key) * 16; };
  u32 tiles = 0;
  each_piece(a, s, [&](const Group&, int, int first, int end) { tiles += end - first; });
  ROLLED for (u32 passed = 0; passed < tiles; ++passed) {
    int from = s.copying.await_full(passed), to = s.widening.await_empty(passed);
    constexpr int EIGHT_KEYS = 8 * BOX_ROW_BYTES, ROUND = WIDENING_WARPS * EIGHT_KEYS;
    UNROLL for (int round = 0; round < BOX_BYTES; round += 2 * ROUND) {
      int at = round + (warp() - 1) * EIGHT_KEYS;
      uint4 bytes[2][2];
      UNROLL for (int i = 0; i < 2; ++i)
        UNROLL for (int box = 0; box < 2; ++box)
          if (at + i * ROUND < BOX_BYTES)
            bytes[i][box] = *(uint4*)&s.copied[from][at + i * ROUND + swizzled(4 * box + chunk)];
      UNROLL for (int i = 0; i < 2; ++i)
        UNROLL for (int box = 0; box < 2; ++box)
          if (at + i * ROUND < BOX_BYTES) {
            uint4 own = bytes[i][box], low, high;
            widen_fp8(own.x, low.x, low.y), widen_fp8(own.y, low.z, low.w);
            widen_fp8(own.z, high.x, high.y), widen_fp8(own.w, high.z, high.w);
            u8* keys = &s.widened[to][box * BOX_BYTES + at + i * ROUND];
            *(uint4*)(keys + swizzled(2 * chunk)) = low;
            *(uint4*)(keys + swizzled(2 * chunk + 1)) = high;
          }
    }
    fence_async();
    __syncwarp();
    if (lane() == 0) s.copying.emptied[from].arrive(), s.widening.filled[to].arrive();
  }
}
#endif

// The queries

// A thread's share of a part: two of its 64 query heads, which lie 8 apart.
struct Part {
  u32 steps[STEPS][4];

  // `head` is null where the group has no such head.
  DEVICE void load(int half, const u8* head) {
    UNROLL for (int i = 0; i < 2 * STEPS; ++i)
      word(half, i) = head ? *(const u32*)(head + 16 * i + lane() % 4 * 4) : 0;
  }

  // The largest value lands just under 2^15. Those within 2^31 of it stay exact.
  DEVICE void scale_to_fp16(int half) {
    float largest = 0;
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      u32 pair = word(half, i);
      largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
    }
    int exponent = (__float_as_int(lanes_max<4>(largest)) >> 23) - 127;
    float factor = power_of_two(min(14 - exponent, 127));
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      u32& pair = word(half, i);
      pair = pack_fp16(low_bf16(pair) * factor, high_bf16(pair) * factor);
    }
  }

  DEVICE u32& word(int half, int index) { return steps[index / 2][index % 2 * 2 + half]; }
};

// Which of the group's queries a thread has in one half of a part. With pooled keys it is the same
// in all four, which are its heads.
DEVICE u32 query_in(int part, int half) {
  int scoring_warp = warp() - 4;
  if (POOLED) return 8 * scoring_warp + lane() / 4;
  return scoring_warp / 4 * WARPGROUP_QUERIES + 64 * part + scoring_warp % 4 * 16 + 8 * half +
         lane() / 4;
}

DEVICE void load_queries(const Arguments& a, const Group& group, Part (&parts)[PARTS]) {
  UNROLL for (int i = 0; i < 2 * PARTS; ++i) {
    u32 query = query_in(i / 2, i % 2), head = POOLED ? i : query % a.row_queries;
    int row = group.first_row + (POOLED ? query : query / a.row_queries);
    const u8* values = a.q + row * a.q_row_bytes + head * a.q_head_bytes;
    parts[i / 2].load(i % 2, row < group.end_row ? values : nullptr);
  }
  if (WIDENS) UNROLL for (int i = 0; i < 2 * PARTS; ++i) parts[i / 2].scale_to_fp16(i % 2);
}

// The scores

#define PRODUCT(shape_and_types, transposes)                                                   \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0;"                                    \
               "wgmma.mma_async.sync.aligned." shape_and_types " {" NAMES_64 "},"              \
               " {%64, %65, %66, %67}, %68, add, 1, 1" transposes "; }"                        \
               : SUMS_32(products, 0), SUMS_32(products, 32)                                   \
               : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]), "l"(keys), "r"(step))

DEVICE void start_products(float (&products)[64], const Part& part, u32 tile) {
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const u32(&own)[4] = part.steps[step];
    u64 keys = operand_at(tile) + (step / 4 * BOX_BYTES + step % 4 * STEP_BYTES >> 4);
    if constexpr (FP8_PRODUCTS) PRODUCT("m64n128k32.f32.e4m3.e4m3", "");
    else if constexpr (WIDENS) PRODUCT("m64n128k16.f32.f16.f16", ", 0");
    else product_transposed(products, own, keys, step > 0);
  }
  commit_products();
}

// MiniMax-M3's rule. Each of the four threads that share two heads of each part stores one score.
struct LargestProduct {
  float own;

  DEVICE void take(int part, const float (&products)[64]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float chains[2] = {products[2 * half], products[2 * half + 1]};
      UNROLL for (int i = 2; i < 32; ++i)
        chains[i % 2] = fmaxf(chains[i % 2], products[i / 2 * 4 + 2 * half + i % 2]);
      float largest = lanes_max<4>(fmaxf(chains[0], chains[1]));
      if (part + half == 0 || lane() % 4 == 2 * part + half) own = largest;
    }
  }

  DEVICE void store(const Arguments&, u32* scores, int tile, int candidates) {
    u32 bits = __float_as_uint(fmaxf(own, minus_infinity()) + 0.0f);  // neither NaN nor -0
    if (tile < candidates) scores[place_of(tile)] = bits ^ ((int)bits >> 31 | 0x80000000u);
  }
};

// Qwen's rule. A score is never negative or NaN, so its bits order as it does.
struct SumOfPositiveParts {
  float sums[32];

  DEVICE void take(int part, const float (&products)[64]) {
    UNROLL for (int i = 0; i < 32; ++i) {
      int at = i / 2 * 4 + i % 2;
      float pair = fmaxf(products[at], 0.0f) + fmaxf(products[at + 2], 0.0f);
      sums[i] = part ? sums[i] + pair : pair;
    }
  }

  // Halve the runs that a thread has, by trading with the thread at that distance.
  template <int KEPT>
  static DEVICE void trade(float (&maxima)[8], int distance) {
    bool is_upper = lane() & distance;
    UNROLL for (int i = 0; i < KEPT; ++i) {
      float given = is_upper ? maxima[i] : maxima[KEPT + i];
      float kept = is_upper ? maxima[KEPT + i] : maxima[i];
      maxima[i] = fmaxf(kept, __shfl_xor_sync(ALL_LANES, given, distance));
    }
  }

  // Keys past a row's last get 0, and so lose every tie.
  DEVICE void store(const Arguments& a, u32* scores, int tile, int candidates) {
    int left = candidates - tile * TILE_KEYS, quarter = lane() % 4;
    if (0 < left && left < TILE_KEYS) {
      UNROLL for (int i = 0; i < 32; ++i)
        if (i / 2 * 8 + i % 2 >= left - 2 * quarter) sums[i] = 0;
    }
    float maxima[8];
    float4* runs = (float4*)(scores + tile * TILE_KEYS) + quarter;
    UNROLL for (int run = 0; run < 8; ++run) {
      float4 own = {sums[4 * run], sums[4 * run + 1], sums[4 * run + 2], sums[4 * run + 3]};
      if (left > 0) runs[4 * run] = own;
      maxima[run] = fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w));
    }
    trade<4>(maxima, 2), trade<2>(maxima, 1);
    u32* two_maxima = scores + a.maxima_offset + place_of(8 * tile + 2 * quarter);
    if (left > 0) *(float2*)two_maxima = {maxima[0], maxima[1]};
  }
};

DEVICE void score_tiles(const Arguments& a, Shared& s) {
#if WIDE_STAGES
  auto& ring = s.widening;
  auto& tiles = s.widened;
#else
  auto& ring = s.copying;
  auto& tiles = s.copied;
#endif
  u32 passed = 0;
  each_piece(a, s, [&](const Group& group, int, int first, int end) {
    Part parts[PARTS];
    load_queries(a, group, parts);
    u32 query = query_in(lane() % 4 / 2, lane() % 2);  // whose scores this thread stores
    int row = group.first_row + (POOLED ? query : query / a.row_queries);
    int candidates = lane() % 4 < 2 * PARTS ? group.candidates(a, row) : 0;
    query += (group.first_row - a.first_row) * a.row_queries.value;
    u32* scores = a.scores + (u64)query * a.query_words;

    ROLLED for (int tile = first; tile < end; ++tile) {
      int stage = ring.await_full(passed++);
      float products[PARTS][64];
      begin_products();
      UNROLL for (int part = 0; part < PARTS; ++part)
        start_products(products[part], parts[part], offset_of(tiles[stage]));
#if POOLED
      SumOfPositiveParts rule;
#else
      LargestProduct rule;
#endif
      if constexpr (PARTS == 2) {
        await_products<1>();
        pin(products[0]);
        rule.take(0, products[0]);
      }
      await_products<0>();
      pin(products[PARTS - 1]);
      if (lane() == 0) ring.emptied[stage].arrive();
      rule.take(PARTS - 1, products[PARTS - 1]);
      rule.store(a, scores, tile, candidates);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
block_scores_kernel(const __grid_constant__ Arguments a, const __grid_constant__ TileMap keys) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& s = *(Shared*)shared;
  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" :: "l"(&keys) : "memory");
    s.copying.init(1, WIDENS ? WIDENING_WARPS : 4 * WARPGROUPS);
#if WIDE_STAGES
    s.widening.init(WIDENING_WARPS, 4 * WARPGROUPS);
#endif
    fence_async();
  }
  if (blockIdx.x == 0 && threadIdx.x < a.requests)
    a.seq_lens.prefetch(threadIdx.x), a.table_rows.prefetch(threadIdx.x);
  mark_stretch(a, s);

  if (warp() < 4) {
    keep_registers<FETCHING_REGISTERS>();
    if (warp() == 0) fetch_keys(a, s, keys);
#if WIDE_STAGES
    else widen_keys(a, s);
#endif
  } else {
    take_registers<SCORING_REGISTERS>();
    score_tiles(a, s);
  }
}
