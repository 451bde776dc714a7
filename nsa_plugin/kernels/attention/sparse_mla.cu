// Absorbed attention over selected cache slots, for the few heads that one rank has.
//
// FP8 (which cache) and HEADS (a block's share) choose a variant. sparse_mla.py adds the macros of
// the cache's `CacheLayout`, MOST_SPLITS, and its launch's sizes as LAUNCH_*.
//
// A block serves one query row, and takes its selection 32 tokens at a time. Tokens are the
// matrices' rows and heads their columns, so few heads waste no tensor-core work. Each of the four
// warps owns 128 latent channels, which share one FP8 scale, and 16 rotary channels. So scales
// multiply scores and probabilities, never keys. Four more warps only fetch, with one TMA bulk copy
// a token. The blocks of a cluster share a row's tiles, and merge their sums through distributed
// shared memory.
//
// FP8 values are weighted in fp16, whose range is narrow. So a token's size joins its score's
// exponent and leaves its scales, and each head's largest term in the sum gets fp16's best range.
#include "hopper.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, TILE = 32, LATENT = NOPE_CHANNELS;
constexpr int STAGES = 2;  // more were no faster; at the end they hold the sums
constexpr int RESIDENT = FP8 && HEADS == 8 ? 3 : 2;  // blocks a multiprocessor, without spills
constexpr int OCTETS = HEADS / 8;  // an MMA has eight columns
constexpr int STEPS = LATENT / WARPS / 16;
constexpr int WARP_BYTES = NOPE_BYTES / WARPS;
constexpr int PITCH = ROW_BYTES | 16;  // an odd multiple of 16 bytes meets no bank twice
constexpr int SUMS_PITCH = LATENT + 4;

static_assert(HEADS == 8 || HEADS == 16, "the softmax takes 8 of the 128 threads for each head");
static_assert(TILE == 32 && THREADS == 4 * TILE, "a token has one lane, or four threads");
static_assert(LATENT == 128 * WARPS, "a warp owns 128 latent channels");
static_assert(ROPE_CHANNELS == 16 * WARPS, "a warp owns 16 rotary channels");
static_assert(GROUP_CHANNELS == (FP8 ? 128 : 0) && SCALE_BYTES == (FP8 ? 4 * WARPS : 0),
              "a warp's FP8 channels share one float32 scale");
static_assert(!SCALES_END_PAGE, "one bulk copy fetches a token with its scales");
static_assert(ROW_BYTES % 16 == 0 && ROPE_OFFSET % 16 == 0, "TMA and ldmatrix move 16-byte units");
static_assert(MOST_SPLITS == 16, "the merge is instantiated for clusters of up to 16 blocks");
static_assert(LAUNCH_THREADS == 2 * THREADS, "one warpgroup attends and one fetches");
static_assert(LAUNCH_SHARED_BYTES == STAGES * TILE * PITCH, "the launch allocates the stages");
static_assert(HEADS * SUMS_PITCH * 4 <= LAUNCH_SHARED_BYTES, "the stages must hold the sums");

// Probabilities in fp16 are lifted by this power of two, away from its subnormals.
constexpr int LIFT = FP8 ? 15 : 0;
// A token's size is the exponent of the least power of two above its scales, and at least this.
constexpr int LEAST_SIZE = -64;

// The compiler checks this against `_Arguments` in sparse_mla.py.
struct Arguments {
  const u16* q_nope;
  const u16* q_rope;
  const u8* cache;
  const int* slots;
  u16* out;
  i64 nope_row_stride, nope_head_stride, rope_row_stride, rope_head_stride;
  i64 slots_row_stride, out_row_stride, out_head_stride;
  int cache_slots, selected, heads, splits;
  float scale_log2;  // the softmax's scale, times log2(e)
};

struct Exchange {
  float4 scores[WARPS][HEADS][9];  // by lane / 4, whose tokens are eight apart; one of padding
  float4 sizes[8];  // in the same order; minus infinity for a skipped token
  uint4 ratios[WARPS][4];  // FP8: scales over 2^size, as fp16 in the order of an MMA's operand
  u16 probabilities[HEADS][TILE + 8];
  bool skipped[STAGES][TILE];
  float corrections[HEADS];
  float2 highest_and_total[HEADS];
  Barrier landed[STAGES], read[STAGES], counted;
  int tiles[WARPS];
};

static_assert(RESIDENT * (LAUNCH_SHARED_BYTES + sizeof(Exchange)) <= SHARED_BYTES_LIMIT,
              "the resident blocks must fit a multiprocessor's shared memory");

extern __shared__ __align__(128) u8 stages[];

DEVICE void sync_attending_warps() { asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory"); }

// This block's tiles of a row's slots.
struct Selection {
  const Arguments& a;
  const int* slots;
  int split;

  DEVICE int slot_at(int tile, int token) const {
    i64 entry = (i64)(tile * a.splits + split) * TILE + token;
    return entry < a.selected ? slots[entry] : -1;
  }
  DEVICE bool is_valid(int slot) const { return (u32)slot < (u32)a.cache_slots; }
  DEVICE int all_tiles() const { return ((a.selected - 1) / TILE + a.splits - split) / a.splits; }

  // These are fetched before we know where the selection ends.
  DEVICE int early_tiles() const { return min(STAGES, all_tiles()); }

  // Each attending warp finds the last tile with a valid entry, among those that it looks at.
  DEVICE void count_tiles(Exchange& exchange) const {
    int used = early_tiles(), all = all_tiles();
    _Pragma("unroll 16") for (int tile = warp(); tile < all; tile += WARPS)
      if (is_valid(slot_at(tile, lane()))) used = max(used, tile + 1);
    used = __reduce_max_sync(ALL_LANES, used);
    if (lane() == 0) {
      exchange.tiles[warp()] = used;
      exchange.counted.arrive();
    }
  }

  DEVICE static int await_count(Exchange& exchange) {
    exchange.counted.wait(0);
    int tiles = 0;
    UNROLL for (int seen : exchange.tiles) tiles = max(tiles, seen);
    return tiles;
  }
};

// Start the copy of this thread's token. Four neighbouring lanes share a token.
DEVICE void fetch_token(const Selection& selection, int slot, u8* to, Barrier& landed) {
  bool valid = selection.is_valid(slot), copies = valid && lane() % 4 == 0;
  if (!valid) {
    // A skipped token gets zeros, so that no stale NaN meets its probability of zero.
    for (int at = lane() % 4 * 16; at < ROW_BYTES; at += 64)
      *(uint4*)(to + at) = make_uint4(0, 0, 0, 0);
    fence_async();
  }
  __syncwarp();
  landed.arrive_expecting(copies ? ROW_BYTES : 0);
  if (copies)
    copy_bytes(offset_of(to), selection.a.cache + (i64)slot * ROW_BYTES, ROW_BYTES, landed);
  __syncwarp();
}

// The fetching warps' part. Starting a tile's copies takes about as long as attending to it.
DEVICE void fetch(const Selection& selection, Exchange& exchange) {
  int token = (threadIdx.x - THREADS) / 4, slot = selection.slot_at(0, token);
  int early = selection.early_tiles();
  for (int tile = 0, tiles = early; tile < tiles; ++tile) {
    int stage = tile % STAGES, next_slot = selection.slot_at(tile + 1, token);
    if (tile >= STAGES) exchange.read[stage].wait(tile / STAGES - 1);
    exchange.skipped[stage][token] = !selection.is_valid(slot);
    fetch_token(selection, slot, stages + (stage * TILE + token) * PITCH, exchange.landed[stage]);
    slot = next_slot;
    if (tile + 1 == early) tiles = selection.await_count(exchange);
  }
}

// This warp's channels of the block's queries, as the second operand of an MMA.
struct Queries {
  u32 latent[OCTETS][STEPS][2], rope[OCTETS][2];
  float unit[OCTETS][2];  // FP8: what a score is multiplied by, for this thread's two columns

  DEVICE void load(const Arguments& a, i64 row, int first_head) {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      int head = min(first_head + 8 * o + lane() / 4, a.heads - 1), pair = lane() % 4;
      auto nope = (const u32*)(a.q_nope + row * a.nope_row_stride + head * a.nope_head_stride)
                  + 64 * warp();
      auto rotary = (const u32*)(a.q_rope + row * a.rope_row_stride + head * a.rope_head_stride)
                    + 8 * warp();
      UNROLL for (int half = 0; half < 2; ++half) {
        rope[o][half] = rotary[pair + 4 * half];
        // A thread gets four neighbouring FP8 channels of a key, so it takes the same of a query.
        UNROLL for (int step = 0; step < STEPS; ++step)
          latent[o][step][half] = nope[8 * step + (FP8 ? 2 * pair + half : pair + 4 * half)];
      }
    }
  }

  // FP8 keys widen to fp16, so queries must too. A power of two brings each head into its range.
  DEVICE void narrow_to_fp16() {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      float largest = 0;
      UNROLL for (auto& step : latent[o]) UNROLL for (u32 pair : step)
        largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
      int excess = max(__float_as_int(lanes_max<4>(largest)) >> 23, 15) - 127 - 13;
      float factor = power_of_two(-excess);
      UNROLL for (auto& step : latent[o]) UNROLL for (u32& pair : step)
        pair = pack_fp16(low_bf16(pair) * factor, high_bf16(pair) * factor);
      UNROLL for (int column = 0; column < 2; ++column)
        unit[o][column] =
            power_of_two(__shfl_sync(ALL_LANES, excess, 4 * (2 * (lane() % 4) + column)));
    }
  }
};

DEVICE float scale_of(const u8* tile, int token) {
  return ((const float*)(tile + token * PITCH + NOPE_BYTES))[warp()];
}

// Write the tile's sizes, and this warp's ratios. Each lane takes a token.
DEVICE void measure(const u8* tile, bool skipped, Exchange& exchange) {
  int size = 0;
  if (FP8) {
    float4 all = *(const float4*)(tile + lane() * PITCH + NOPE_BYTES);
    float largest = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
    size = min(max((__float_as_int(largest) >> 23) - 126, LEAST_SIZE), 126);
    ((u16*)&exchange.ratios[warp()][lane() % 8 / 2])[lane() / 8 * 2 + lane() % 2] =
        pack_fp16(scale_of(tile, lane()) * power_of_two(-size), 0);
  }
  if (warp() == 0)
    ((float*)&exchange.sizes[lane() % 8])[lane() / 8] = skipped ? minus_infinity() : size;
}

// Write this warp's part of the tile's scores.
DEVICE void score(const Queries& q, const u8* tile, Exchange& exchange) {
  u32 base = offset_of(tile), by_halves = base + lane() % 16 * PITCH + lane() / 16 * 16;
  float sums[2][OCTETS][4] = {};
  UNROLL for (int step = 0; step < STEPS; ++step) {
    u32 bytes[4], keys[4];
    if (FP8) load_matrices(bytes, base + lane() * PITCH + warp() * WARP_BYTES + 16 * step);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (FP8) {
        widen_fp8(bytes[2 * half], keys[0], keys[2]);
        widen_fp8(bytes[2 * half + 1], keys[1], keys[3]);
      } else {
        load_matrices(keys, by_halves + 16 * half * PITCH + warp() * WARP_BYTES + 32 * step);
      }
      UNROLL for (int o = 0; o < OCTETS; ++o)
        (FP8 ? product_fp16 : product_bf16)(
            sums[half][o], keys, q.latent[o][step][0], q.latent[o][step][1]);
    }
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 keys[4];
    load_matrices(keys, by_halves + 16 * half * PITCH + ROPE_OFFSET + 32 * warp());
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      if (FP8) UNROLL for (int i = 0; i < 4; ++i)
        sums[half][o][i] *= scale_of(tile, 16 * half + i / 2 * 8 + lane() / 4) * q.unit[o][i % 2];
      product_bf16(sums[half][o], keys, q.rope[o][0], q.rope[o][1]);
    }
  }
  UNROLL for (int o = 0; o < OCTETS; ++o) UNROLL for (int c = 0; c < 2; ++c)
    exchange.scores[warp()][8 * o + 2 * (lane() % 4) + c][lane() / 4] =
        make_float4(sums[0][o][c], sums[0][o][c + 2], sums[1][o][c], sums[1][o][c + 2]);
}

// The running softmax. Eight threads serve each head, with four of a tile's tokens each.
struct Softmax {
  float highest = -1e30f, total = 0;

  DEVICE static bool has_work() { return threadIdx.x < 8 * HEADS; }

  DEVICE void advance(float scale, Exchange& exchange) {
    int head = threadIdx.x / 8, token = threadIdx.x % 8;
    float scores[4] = {};
    UNROLL for (int w = 0; w < WARPS; ++w) {
      float4 part = exchange.scores[w][head][token];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
    float4 own = exchange.sizes[token];
    float sizes[4] = {own.x, own.y, own.z, own.w};
    // A skipped token's score is replaced, since a query of NaN would survive a sum.
    UNROLL for (int i = 0; i < 4; ++i)
      scores[i] = sizes[i] < LEAST_SIZE ? minus_infinity() : fmaf(scores[i], scale, sizes[i]);
    float best = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    best = fmaxf(lanes_max<8>(best), highest);
    float correction = fast_exp2(highest - best);
    highest = best;
    total *= correction;
    if (token == 0) exchange.corrections[head] = correction;
    UNROLL for (int i = 0; i < 4; ++i) {
      float below = scores[i] - highest;
      u16 rounded = FP8 ? pack_fp16(fast_exp2(below + LIFT), 0) : pack_bf16(fast_exp2(below), 0);
      exchange.probabilities[head][token + 8 * i] = rounded;
      // Summing what was rounded cancels bf16's rounding. In fp16, a small token may round to 0.
      total += FP8 ? fast_exp2(below - fmaxf(sizes[i], LEAST_SIZE)) : low_bf16(rounded);
    }
  }

  DEVICE void finish(Exchange& exchange) {
    float whole = lanes_sum<8>(total);
    if (threadIdx.x % 8 == 0)
      exchange.highest_and_total[threadIdx.x / 8] = make_float2(highest, whole);
  }
};

// This warp's channels of the weighted sum of values, channels by heads.
struct Values {
  float sums[STEPS][OCTETS][4] = {};
  u32 tile[STEPS][FP8 ? 1 : 2][4];

  // Take the tile into registers, so that its stage can be refilled during the softmax.
  DEVICE void load(const u8* from) {
    u32 base = offset_of(from) + warp() * WARP_BYTES;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if constexpr (FP8) {
        load_transposed(tile[step][0], base + lane() * PITCH + 16 * step);
      } else {
        UNROLL for (int half = 0; half < 2; ++half) {
          int token = 16 * half + lane() / 16 * 8 + lane() % 8;
          load_transposed(tile[step][FP8 ? 0 : half],
                          base + token * PITCH + 32 * step + lane() / 8 % 2 * 16);
        }
      }
    }
  }

  DEVICE void add(const Exchange& exchange) {
    uint4 own_ratios = FP8 ? exchange.ratios[warp()][lane() % 4] : uint4{};
    u32 weights[OCTETS][4], ratios[4] = {own_ratios.x, own_ratios.y, own_ratios.z, own_ratios.w};
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      load_matrices(weights[o],
                    offset_of(&exchange.probabilities[8 * o + lane() % 8][lane() / 8 * 8]));
      if (FP8) UNROLL for (int i = 0; i < 4; ++i)
        weights[o][i] = multiply_fp16(weights[o][i], ratios[i]);
      const float* own = exchange.corrections + 8 * o + 2 * (lane() % 4);
      float factors[2] = {own[0], own[1]};
      if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1))
        UNROLL for (auto& step : sums) UNROLL for (int i = 0; i < 4; ++i)
          step[o][i] *= factors[i % 2];
    }
    UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int step = 0; step < STEPS; ++step) {
      u32 widened[4];
      // Transposing moved pairs of channels. Regroup each word by channel: even, then odd.
      if (FP8) UNROLL for (int i = 0; i < 2; ++i)
        widen_fp8(__byte_perm(tile[step][0][2 * half + i], 0, 0x3120),
                  widened[2 * i], widened[2 * i + 1]);
      UNROLL for (int o = 0; o < OCTETS; ++o) {
        u32 first = weights[o][2 * half], second = weights[o][2 * half + 1];
        if (FP8) product_fp16(sums[step][o], widened, first, second);
        else product_bf16(sums[step][o], tile[step][FP8 ? 0 : half], first, second);
      }
    }
  }

  DEVICE void store(float* to) const {
    float unit = power_of_two(-LIFT);
    UNROLL for (int step = 0; step < STEPS; ++step) UNROLL for (int o = 0; o < OCTETS; ++o)
      UNROLL for (int i = 0; i < 4; ++i) {
        int head = 8 * o + 2 * (lane() % 4) + i % 2;
        int within = FP8 ? lane() / 4 * 2 + i / 2 : lane() / 4 + i / 2 * 8;
        to[head * SUMS_PITCH + 128 * warp() + 16 * step + within] = sums[step][o][i] * unit;
      }
  }
};

// Each block of the cluster merges and writes an equal share of the channels.
template <int SPLITS>
DEVICE void merge(const Arguments& a, const Exchange& exchange, i64 row, int first_head,
                  int split) {
  constexpr int QUADS = LATENT / 4 / SPLITS;
  if (SPLITS > 1) cluster_share();
  else sync_attending_warps();
  UNROLL for (int first = 0; first < HEADS * QUADS; first += THREADS) {
    int item = first + threadIdx.x;
    int head = min(item / QUADS, HEADS - 1), channel = 4 * (split * QUADS + item % QUADS);
    auto own_sums = (const float4*)((const float*)stages + head * SUMS_PITCH + channel);
    auto own_state = &exchange.highest_and_total[head];
    float4 parts[SPLITS];
    float2 states[SPLITS];
    float highest = minus_infinity();
    UNROLL for (int s = 0; s < SPLITS; ++s) {
      states[s] = SPLITS > 1 ? *in_block(own_state, s) : *own_state;
      parts[s] = SPLITS > 1 ? *in_block(own_sums, s) : *own_sums;
      highest = fmaxf(highest, states[s].x);
    }
    float total = 0, x = 0, y = 0, z = 0, w = 0;
    UNROLL for (int s = 0; s < SPLITS; ++s) {
      float weight = fast_exp2(states[s].x - highest);
      total += weight * states[s].y;
      x += weight * parts[s].x, y += weight * parts[s].y;
      z += weight * parts[s].z, w += weight * parts[s].w;
    }
    float inverse = total == 0 ? 0 : __fdividef(1, total);
    if (item < HEADS * QUADS && first_head + head < a.heads)
      *(uint2*)(a.out + row * a.out_row_stride + (first_head + head) * a.out_head_stride
                + channel) =
          make_uint2(pack_bf16(x * inverse, y * inverse), pack_bf16(z * inverse, w * inverse));
  }
  if (SPLITS > 1) cluster_leave();
}

// The attending warps' part.
DEVICE void attend(const Selection& selection, Exchange& exchange, i64 row) {
  const Arguments& a = selection.a;
  int first_head = blockIdx.y * HEADS;
  Queries queries;
  queries.load(a, row, first_head);
  selection.count_tiles(exchange);
  if (FP8) queries.narrow_to_fp16();
  int tiles = selection.await_count(exchange);

  Softmax softmax;
  Values values;
  for (int tile = 0; tile < tiles; ++tile) {
    int stage = tile % STAGES;
    const u8* tokens = stages + stage * TILE * PITCH;
    exchange.landed[stage].wait(tile / STAGES);
    measure(tokens, exchange.skipped[stage][lane()], exchange);
    score(queries, tokens, exchange);
    values.load(tokens);
    fence_async();  // a barrier alone lets the refill overtake these reads
    exchange.read[stage].arrive();
    sync_attending_warps();
    if (Softmax::has_work()) softmax.advance(a.scale_log2, exchange);
    sync_attending_warps();
    values.add(exchange);
  }

  values.store((float*)stages);
  if (Softmax::has_work()) softmax.finish(exchange);
  switch (a.splits) {
    case 1: return merge<1>(a, exchange, row, first_head, selection.split);
    case 2: return merge<2>(a, exchange, row, first_head, selection.split);
    case 4: return merge<4>(a, exchange, row, first_head, selection.split);
    case 8: return merge<8>(a, exchange, row, first_head, selection.split);
    default: return merge<16>(a, exchange, row, first_head, selection.split);
  }
}

extern "C" __global__ void __launch_bounds__(2 * THREADS, RESIDENT)
sparse_mla_kernel(const __grid_constant__ Arguments a) {
  __shared__ __align__(16) Exchange exchange;
  if (threadIdx.x < STAGES) {
    exchange.landed[threadIdx.x].init(THREADS);
    exchange.read[threadIdx.x].init(THREADS);
  }
  if (threadIdx.x == 0) exchange.counted.init(WARPS);
  fence_async();
  __syncthreads();
  await_previous();

  i64 row = blockIdx.x / a.splits;
  Selection selection{a, a.slots + row * a.slots_row_stride, (int)(blockIdx.x % a.splits)};
  if (threadIdx.x >= THREADS) {
    keep_registers<24>();
    fetch(selection, exchange);
  } else {
    take_registers<RESIDENT == 2 ? 232 : 136>();
    attend(selection, exchange, row);
  }
}
