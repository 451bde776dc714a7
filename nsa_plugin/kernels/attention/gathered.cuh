// Attention over gathered tokens, for the few heads that one rank has: all but the fetching.
//
// HEADS (a block's share), STAGES, MAX_SPLITS, the macros of the cache's `CacheLayout`, and the
// launch's sizes as LAUNCH_* come from Python.
//
// A block serves one query row, and takes its selection 32 tokens at a time. Tokens are the
// matrices' rows and heads their columns, so few heads waste no tensor-core work. Each of the four
// warps owns a quarter of the plain channels, and of any rotary ones. FP8 scales multiply scores
// and probabilities, never keys. Four more warps only fetch. The blocks of a cluster share a row's
// tiles, and merge their sums through distributed shared memory.
//
// FP8 values are weighted in fp16, whose range is narrow. So a token's size joins its score's
// exponent and leaves its scales, and each head's largest term in the sum gets fp16's best range.
#pragma once
#include "hopper.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, TILE = 32, VALUE_CHANNELS = 512;
constexpr bool SCALED = GROUP_CHANNELS > 0;  // the plain channels are FP8
constexpr bool ROPE_IS_VALUE = NOPE_CHANNELS < VALUE_CHANNELS;
constexpr int RESIDENT = SCALED && HEADS == 8 ? 3 : 2;  // blocks on each SM, without spills
constexpr int OCTETS = HEADS / 8;  // an MMA has eight columns
constexpr int STEPS = NOPE_CHANNELS / WARPS / 16;  // and is 16 channels deep
constexpr int CHANNEL_BYTES = NOPE_BYTES / NOPE_CHANNELS;
constexpr int PITCH = ROW_BYTES | 16;  // an odd multiple of 16 bytes meets no bank twice
constexpr int SCALES_OFFSET = SCALES_END_PAGE ? ROW_BYTES : NOPE_BYTES;  // in a staged token
constexpr int SUMS_PITCH = VALUE_CHANNELS + 4;

static_assert(HEADS == 8 || HEADS == 16, "the softmax takes 8 of the 128 threads for each head");
static_assert(TILE == 32 && THREADS == 4 * TILE, "a token has one lane, or four threads");
static_assert(NOPE_CHANNELS + ROPE_IS_VALUE * ROPE_CHANNELS == VALUE_CHANNELS,
              "the value is the plain channels, or the whole key");
static_assert(!ROPE_CHANNELS || ROPE_CHANNELS == 16 * WARPS, "a warp owns 16 rotary channels");
static_assert(SCALES_OFFSET + SCALE_BYTES <= PITCH, "a staged token has room for its scales");
static_assert(ROW_BYTES % 16 == 0 && ROPE_OFFSET % 16 == 0, "copies and ldmatrix move 16 bytes");
static_assert(MAX_SPLITS == 16, "the merge is instantiated for clusters of up to 16 blocks");
static_assert(LAUNCH_THREADS == 2 * THREADS, "one warpgroup attends and one fetches");
static_assert(LAUNCH_SHARED_BYTES == STAGES * TILE * PITCH, "the launch allocates the stages");
static_assert(HEADS * SUMS_PITCH * 4 <= LAUNCH_SHARED_BYTES, "the stages must hold the sums");

// A warp's steps come in runs, each within one group of channels, and so with one scale. Four
// groups of 128 give each warp one run of 8 steps. Seven groups of 64 give it runs of 4, 2 and 1.
constexpr int RUNS = STEPS == 8 ? 1 : 3;
DEVICE constexpr int first_step(int run) { return run == RUNS ? STEPS : 8 - (8 >> run); }
DEVICE constexpr int run_of(int step) { return RUNS == 1 || step < 4 ? 0 : step < 6 ? 1 : 2; }

// The first of the 16 channels that this warp takes in a step.
DEVICE int channel_of(int step) {
  int first = first_step(run_of(step)), steps = first_step(run_of(step) + 1) - first;
  return 16 * (WARPS * first + warp() * steps + step - first);
}

// Probabilities in fp16 are lifted by a power of two, away from its subnormals. That leaves room
// for the running maximum to lag by SLACK, which spares most corrections of the sums.
constexpr int SLACK = SCALED ? 4 : 0, LIFT = SCALED ? 15 - SLACK : 0;
// A token's size is the exponent of the least power of two above its scales, and at least this.
constexpr int LEAST_SIZE = -64;

struct Exchange {
  float4 scores[WARPS][HEADS][9];  // by lane / 4, whose tokens are eight apart; one of padding
  float4 sizes[8];  // in the same order; minus infinity for a skipped token
  uint4 ratios[WARPS][RUNS][4];  // scales over 2^size, as fp16 in the order of an MMA's operand
  // The second set is for rotary channels that are values: it is bf16, and has no sizes in it.
  u16 probabilities[1 + ROPE_IS_VALUE][HEADS][TILE + 8];
  bool skipped[STAGES][TILE];
  float corrections[HEADS], sinks_log2[HEADS];
  float2 highest_and_total[HEADS];
  Barrier landed[STAGES], read[STAGES];

  // So many fetching threads arrive for each tile.
  DEVICE void init(int fetchers) {
    if (threadIdx.x < STAGES) landed[threadIdx.x].init(fetchers), read[threadIdx.x].init(THREADS);
    fence_async();
    __syncthreads();
  }
};

static_assert(RESIDENT * (LAUNCH_SHARED_BYTES + sizeof(Exchange)) <= SHARED_BYTES_LIMIT,
              "the resident blocks must fit an SM's shared memory");

extern __shared__ __align__(128) u8 stages[];

DEVICE void sync_attending_warps() { asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory"); }

// This warp's channels of the block's queries, as the second operand of an MMA.
struct Queries {
  u32 plain[OCTETS][STEPS][2], rope[OCTETS][2];
  float unit[OCTETS][2];  // FP8: what a score is multiplied by, for this thread's two columns

  // The pointers are to the row's first head. Heads are aligned to 4 or 8 bytes.
  template <int ALIGNMENT>
  DEVICE void load(const u16* q_nope, i64 nope_stride, const u16* q_rope, i64 rope_stride,
                   int heads) {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      int head = min((int)blockIdx.y * HEADS + 8 * o + lane() / 4, heads - 1), pair = lane() % 4;
      auto nope = (const u32*)(q_nope + head * nope_stride);
      auto rotary = (const u32*)(q_rope + head * rope_stride) + 8 * warp();
      UNROLL for (int half = 0; half < 2; ++half) {
        if (ROPE_CHANNELS) rope[o][half] = rotary[pair + 4 * half];
        // A thread gets four neighbouring FP8 channels of a key, so it takes the same of a query.
        UNROLL for (int step = 0; step < STEPS; ++step) {
          const u32* own = nope + channel_of(step) / 2 + (SCALED ? 2 * pair : pair);
          own = (const u32*)__builtin_assume_aligned(own, SCALED ? ALIGNMENT : 4);
          plain[o][step][half] = own[SCALED ? half : 4 * half];
        }
      }
    }
  }

  // FP8 keys widen to fp16, so queries must too. A power of two brings each head into its range.
  DEVICE void narrow_to_fp16() {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      float largest = 0;
      UNROLL for (auto& step : plain[o]) UNROLL for (u32 pair : step)
        largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
      int excess = max(__float_as_int(lanes_max<4>(largest)) >> 23, 15) - 127 - 13;
      float factor = power_of_two(-excess);
      UNROLL for (auto& step : plain[o]) UNROLL for (u32& pair : step)
        pair = pack_fp16(low_bf16(pair) * factor, high_bf16(pair) * factor);
      UNROLL for (int column = 0; column < 2; ++column)
        unit[o][column] =
            power_of_two(__shfl_sync(ALL_LANES, excess, 4 * (2 * (lane() % 4) + column)));
    }
  }
};

// Scales are float32 in a row, or exponents (ue8m0) at the end of a page.
DEVICE float scale_of(const u8* tile, int token, int run) {
  const u8* scales = tile + token * PITCH + SCALES_OFFSET;
  u32 group = (u32)channel_of(first_step(run)) / (SCALED ? GROUP_CHANNELS : 1);
  return SCALES_END_PAGE ? __int_as_float(scales[group] << 23) : ((const float*)scales)[group];
}

// The biased exponent of a token's largest scale.
DEVICE int largest_exponent(const u8* tile, int token) {
  const u8* scales = tile + token * PITCH + SCALES_OFFSET;
  if (SCALES_END_PAGE) {
    uint2 bytes = *(const uint2*)scales;
    u32 largest = 0;
    UNROLL for (int group = 0; group < STEPS; ++group)
      largest = max(largest, __byte_perm(group < 4 ? bytes.x : bytes.y, 0, 0x4440 + group % 4));
    return largest;
  }
  float4 all = *(const float4*)scales;
  float largest = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
  return __float_as_int(largest) >> 23;
}

// Write the tile's sizes, and this warp's ratios. Each lane takes a token.
DEVICE void measure(const u8* tile, bool skipped, Exchange& exchange) {
  int size = SCALED ? min(max(largest_exponent(tile, lane()) - 126, LEAST_SIZE), 126) : 0;
  if (SCALED) __syncwarp();  // every lane has read the last tile's ratios
  if (SCALED) UNROLL for (int run = 0; run < RUNS; ++run)
    ((u16*)&exchange.ratios[warp()][run][lane() % 8 / 2])[lane() / 8 * 2 + lane() % 2] =
        pack_fp16(scale_of(tile, lane(), run) * power_of_two(-size), 0);
  if (warp() == 0)
    ((float*)&exchange.sizes[lane() % 8])[lane() / 8] = skipped ? minus_infinity() : size;
}

// Write this warp's share of the tile's scores.
DEVICE void score(const Queries& q, const u8* tile, Exchange& exchange) {
  u32 base = offset_of(tile), by_halves = base + lane() % 16 * PITCH + lane() / 16 * 16;
  float by_run[RUNS][2][OCTETS][4] = {};
  UNROLL for (int step = 0; step < STEPS; ++step) {
    u32 bytes[4], keys[4], at = CHANNEL_BYTES * channel_of(step);
    if (SCALED) load_matrices(bytes, base + lane() * PITCH + at);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (SCALED) {
        widen_fp8(bytes[2 * half], keys[0], keys[2]);
        widen_fp8(bytes[2 * half + 1], keys[1], keys[3]);
      } else {
        load_matrices(keys, by_halves + 16 * half * PITCH + at);
      }
      UNROLL for (int o = 0; o < OCTETS; ++o)
        (SCALED ? product_fp16 : product_bf16)(
            by_run[run_of(step)][half][o], keys, q.plain[o][step][0], q.plain[o][step][1]);
    }
  }
  auto& sums = by_run[0];
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 keys[4];
    if (ROPE_CHANNELS)
      load_matrices(keys, by_halves + 16 * half * PITCH + ROPE_OFFSET + 32 * warp());
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      if (SCALED) UNROLL for (int i = 0; i < 4; ++i) {
        int token = 16 * half + i / 2 * 8 + lane() / 4;
        float sum = sums[half][o][i] * scale_of(tile, token, 0);
        UNROLL for (int run = 1; run < RUNS; ++run)
          sum = fmaf(by_run[run][half][o][i], scale_of(tile, token, run), sum);
        sums[half][o][i] = sum * q.unit[o][i % 2];
      }
      if (ROPE_CHANNELS) product_bf16(sums[half][o], keys, q.rope[o][0], q.rope[o][1]);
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
      float4 share = exchange.scores[w][head][token];
      scores[0] += share.x, scores[1] += share.y, scores[2] += share.z, scores[3] += share.w;
    }
    float4 own = exchange.sizes[token];
    float sizes[4] = {own.x, own.y, own.z, own.w};
    // A skipped token's score is replaced, since a query of NaN would survive a sum.
    UNROLL for (int i = 0; i < 4; ++i)
      scores[i] = sizes[i] < LEAST_SIZE ? minus_infinity() : fmaf(scores[i], scale, sizes[i]);
    float best = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    best = lanes_max<8>(best);
    best = best - highest > SLACK ? best : highest;
    float correction = fast_exp2(highest - best);
    highest = best;
    total *= correction;
    if (token == 0) exchange.corrections[head] = correction;
    UNROLL for (int i = 0; i < 4; ++i) {
      float below = scores[i] - highest, weight = fast_exp2(below + LIFT);
      u16 rounded = SCALED ? pack_fp16(weight, 0) : pack_bf16(weight, 0);
      exchange.probabilities[0][head][token + 8 * i] = rounded;
      // Summing what was rounded cancels bf16's rounding. In fp16, a small token may round to 0.
      float term = SCALED ? fast_exp2(below - fmaxf(sizes[i], LEAST_SIZE)) : low_bf16(rounded);
      if (ROPE_IS_VALUE)
        exchange.probabilities[ROPE_IS_VALUE][head][token + 8 * i] = pack_bf16(term, 0);
      total += term;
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
  float sums[STEPS + ROPE_IS_VALUE][OCTETS][4] = {};
  u32 tile[STEPS][CHANNEL_BYTES][4], rotary[2][4];

  DEVICE static void load_bf16(u32 (*halves)[4], u32 from) {
    UNROLL for (int half = 0; half < 2; ++half) {
      int token = 16 * half + lane() / 16 * 8 + lane() % 8;
      load_transposed(halves[half], from + token * PITCH + lane() / 8 % 2 * 16);
    }
  }

  // Take the tile into registers, so that its stage can be refilled.
  DEVICE void load(const u8* from) {
    u32 base = offset_of(from);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (SCALED) load_transposed(tile[step][0], base + lane() * PITCH + channel_of(step));
      else load_bf16(tile[step], base + 2 * channel_of(step));
    }
    if (ROPE_IS_VALUE) load_bf16(rotary, base + ROPE_OFFSET + 32 * warp());
  }

  DEVICE static void load_weights(u32 (&to)[4], const Exchange& exchange, int set, int octet) {
    load_matrices(
        to, offset_of(&exchange.probabilities[set][8 * octet + lane() % 8][lane() / 8 * 8]));
  }

  DEVICE void add(const Exchange& exchange) {
    u32 weights[RUNS][OCTETS][4], rotary_weights[OCTETS][4], ratios[RUNS][4];
    if (SCALED) UNROLL for (int run = 0; run < RUNS; ++run) {
      uint4 own = exchange.ratios[warp()][run][lane() % 4];
      ratios[run][0] = own.x, ratios[run][1] = own.y, ratios[run][2] = own.z, ratios[run][3] = own.w;
    }
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      u32 unscaled[4];
      load_weights(unscaled, exchange, 0, o);
      if (ROPE_IS_VALUE) load_weights(rotary_weights[o], exchange, ROPE_IS_VALUE, o);
      UNROLL for (int run = 0; run < RUNS; ++run) UNROLL for (int i = 0; i < 4; ++i)
        weights[run][o][i] = SCALED ? multiply_fp16(unscaled[i], ratios[run][i]) : unscaled[i];
      const float* own = exchange.corrections + 8 * o + 2 * (lane() % 4);
      float factors[2] = {own[0], own[1]};
      if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1))
        UNROLL for (auto& step : sums) UNROLL for (int i = 0; i < 4; ++i)
          step[o][i] *= factors[i % 2];
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int step = 0; step < STEPS; ++step) {
        u32 widened[4];
        // Transposing moved pairs of channels. Regroup each word by channel: even, then odd.
        if (SCALED) UNROLL for (int i = 0; i < 2; ++i)
          widen_fp8(__byte_perm(tile[step][0][2 * half + i], 0, 0x3120),
                    widened[2 * i], widened[2 * i + 1]);
        UNROLL for (int o = 0; o < OCTETS; ++o) {
          const u32* pair = weights[run_of(step)][o] + 2 * half;
          if (SCALED) product_fp16(sums[step][o], widened, pair[0], pair[1]);
          else product_bf16(sums[step][o], tile[step][SCALED ? 0 : half], pair[0], pair[1]);
        }
      }
      if (ROPE_IS_VALUE) UNROLL for (int o = 0; o < OCTETS; ++o) {
        const u32* pair = rotary_weights[o] + 2 * half;
        product_bf16(sums[ROPE_IS_VALUE * STEPS][o], rotary[half], pair[0], pair[1]);
      }
    }
  }

  DEVICE void store(float* to) const {
    UNROLL for (int step = 0; step < STEPS + ROPE_IS_VALUE; ++step) {
      bool widened = SCALED && step < STEPS;
      int first = step < STEPS ? channel_of(step) : NOPE_CHANNELS + 16 * warp();
      UNROLL for (int o = 0; o < OCTETS; ++o) UNROLL for (int i = 0; i < 4; ++i) {
        int head = 8 * o + 2 * (lane() % 4) + i % 2;
        int within = widened ? lane() / 4 * 2 + i / 2 : lane() / 4 + i / 2 * 8;
        to[head * SUMS_PITCH + first + within] =
            sums[step][o][i] * power_of_two(widened ? -LIFT : 0);
      }
    }
  }
};

template <bool SINKS>
DEVICE float inverse_total(const Exchange& exchange, int head, float highest, float total) {
  float whole = SINKS ? total + fast_exp2(exchange.sinks_log2[head] - highest) : total;
  return total == 0 ? 0 : __fdividef(1, whole);
}

// A block that has a whole row writes it from its registers, where FP8's channels lie in pairs.
template <bool SINKS, class Arguments>
DEVICE void write_alone(const Arguments& a, const Values& values, const Exchange& exchange,
                        i64 row) {
  sync_attending_warps();
  UNROLL for (int o = 0; o < OCTETS; ++o) UNROLL for (int c = 0; c < 2; ++c) {
    int own_head = 8 * o + 2 * (lane() % 4) + c, head = blockIdx.y * HEADS + own_head;
    float2 state = exchange.highest_and_total[own_head];
    float inverse = inverse_total<SINKS>(exchange, own_head, state.x, state.y);
    float unit = inverse * power_of_two(-LIFT);
    u16* to = a.out + row * a.out_row_stride + head * a.out_head_stride;
    if (head >= a.heads) continue;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const float* sums = values.sums[step][o];
      ((u32*)(to + channel_of(step)))[lane() / 4] = pack_bf16(sums[c] * unit, sums[c + 2] * unit);
    }
    if (ROPE_IS_VALUE) UNROLL for (int i = 0; i < 2; ++i)
      to[NOPE_CHANNELS + 16 * warp() + 8 * i + lane() / 4] =
          pack_bf16(values.sums[ROPE_IS_VALUE * STEPS][o][c + 2 * i] * inverse, 0);
  }
}

// Each block of the cluster merges and writes an equal share of the channels.
template <int SPLITS, bool SINKS, class Arguments>
DEVICE void merge(const Arguments& a, const Exchange& exchange, i64 row, int split) {
  constexpr int QUADS = VALUE_CHANNELS / 4 / SPLITS;
  int first_head = blockIdx.y * HEADS;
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
    float inverse = inverse_total<SINKS>(exchange, head, highest, total);
    if (item < HEADS * QUADS && first_head + head < a.heads)
      *(uint2*)(a.out + row * a.out_row_stride + (first_head + head) * a.out_head_stride
                + channel) =
          make_uint2(pack_bf16(x * inverse, y * inverse), pack_bf16(z * inverse, w * inverse));
  }
  if (SPLITS > 1) cluster_leave();
}

// The attending warps' work. Of `Arguments`, it reads `out` with its strides, `heads`, `splits` and
// `scale_log2`. With SINKS, these warps have written `sinks_log2`.
template <bool SINKS, class Arguments>
DEVICE void attend(const Arguments& a, const Queries& queries, int tiles, Exchange& exchange,
                   i64 row, int split) {
  Softmax softmax;
  Values values;
  for (int tile = 0; tile < tiles; ++tile) {
    int stage = tile % STAGES;
    const u8* tokens = stages + stage * TILE * PITCH;
    exchange.landed[stage].wait(tile / STAGES);
    measure(tokens, exchange.skipped[stage][lane()], exchange);
    score(queries, tokens, exchange);
    auto release = [&] {
      fence_async();  // a barrier alone lets the refill overtake these reads
      exchange.read[stage].arrive();
    };
    // With stages to spare, one is held longer, so that its values load under the softmax.
    constexpr bool HOLDS = STAGES > 3;
    if (!HOLDS) values.load(tokens), release();
    sync_attending_warps();
    if (HOLDS) values.load(tokens);
    if (Softmax::has_work()) softmax.advance(a.scale_log2, exchange);
    sync_attending_warps();
    values.add(exchange);
    if (HOLDS) release();
  }

  if (Softmax::has_work()) softmax.finish(exchange);
  if (SCALED && a.splits == 1) return write_alone<SINKS>(a, values, exchange, row);
  values.store((float*)stages);
  switch (a.splits) {
    case 1: return merge<1, SINKS>(a, exchange, row, split);
    case 2: return merge<2, SINKS>(a, exchange, row, split);
    case 4: return merge<4, SINKS>(a, exchange, row, split);
    case 8: return merge<8, SINKS>(a, exchange, row, split);
    default: return merge<16, SINKS>(a, exchange, row, split);
  }
}
