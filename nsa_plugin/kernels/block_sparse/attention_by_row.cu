// Block-sparse attention in which rows share nothing, so that the memory system sets the pace.
//
// WIDTH, FP8, OCTETS (the heads that a thread block serves, in eights) and WARPS choose a variant.
// attention_by_row.py adds TOKENS, WINDOW, MAX_SPLITS, RESIDENT and LAUNCH_SHARED_BYTES.
//
// A cluster serves one row of one KV head, and deals the row's blocks out to its thread blocks.
// Their warps work alone, each on TOKENS tokens at a time: a warp's next keys are on their way
// while it weighs its values, and its next values while it scores. Tokens are the matrices' rows
// and heads their columns, so few heads waste no tensor-core work. FP8 widens to fp16 in registers.
// In the end the warps merge their sums, and then the thread blocks, both in a fixed order.
#include "attention_batch.cuh"

constexpr int THREADS = 32 * WARPS, HEADS = 8 * OCTETS, TILES = TOKENS / 16, STEPS = WIDTH / 16;
constexpr int ROW_BYTES = WIDTH * (FP8 ? 1 : 2);
// The running maximum may lag by SLACK, which spares most corrections of the sums. Probabilities
// in fp16 are lifted by a power of two, away from its subnormals.
constexpr float SLACK = 4, LIFT = FP8 ? 15 - SLACK : 0;

// The compiler checks this against `_Arguments` in attention_by_row.py.
struct Arguments {
  Batch batch;
  const int* served;  // if given, it says which tiles of rows `by_union_kernel` has done
  int tiles, tile_rows, splits, head_sets;
};

struct Shared {
  union {
    u8 tokens[2][TOKENS * ROW_BYTES];  // keys, and values
    float sums[HEADS][WIDTH];
  } warps[WARPS];
  Span spans[WINDOW];
  float2 highest_and_total[WARPS + 1][HEADS];  // of each warp, and then of all together
};

static_assert(WIDTH == 128 || WIDTH == 256, "a token is copied in runs of 128 bytes");
static_assert(TOKENS == 16 || TOKENS == 32, "a token has a lane, and an MMA takes 16 of them");
static_assert(sizeof(Shared) == LAUNCH_SHARED_BYTES, "the launch allocates the shared memory");
static_assert(RESIDENT * LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT,
              "the resident blocks must fit an SM's shared memory");

// Where 16 bytes of a token lie. They are swizzled, so that eight tokens meet no bank twice.
DEVICE u32 piece_at(u32 tokens, int token, int piece) {
  return tokens + token * ROW_BYTES + piece / 8 * 128 + (piece % 8 ^ token % 8) * 16;
}

// Start copying the token whose slot each lane gives. A negative slot gives zeros.
DEVICE void fetch(u32 tokens, const u8* cache, i64 slot_bytes, int slot) {
  __syncwarp();  // every lane has read the last tokens
  if (__any_sync(ALL_LANES, slot >= 0)) UNROLL for (int four = 0; four < TOKENS; four += 4) {
    int token = four + lane() / 8, own = __shfl_sync(ALL_LANES, slot, token);
    const u8* from = cache + (u32)max(own, 0) * slot_bytes + lane() % 8 * 16;
    UNROLL for (int run = 0; run < ROW_BYTES / 128; ++run)
      copy_sixteen_bytes_or_zeros(own >= 0, piece_at(tokens, token, lane() % 8) + 128 * run,
                                  from + 128 * run);
  }
  commit_copies();
}

DEVICE void await_older_fetch() {
  await_committed_copies<1>();
  __syncwarp();
}

// A warp's attention. Of each octet a thread has the heads 2 * (lane % 4) and the next.
struct Attention {
  u32 queries[OCTETS][STEPS][2], probabilities[TILES][OCTETS][2];
  float scales[OCTETS][2], highest[OCTETS][2], total[OCTETS][2];
  float scores[TILES][OCTETS][4], sums[STEPS][OCTETS][4];

  // The last head stands in for any that the group lacks.
  DEVICE void load_queries(const Batch& b, int row, int first_head, int heads) {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      auto pairs = (const u32*)b.query(row, first_head + min(8 * o + lane() / 4, heads - 1));
      UNROLL for (int step = 0; step < STEPS; ++step) {
        // A thread gets four neighbouring FP8 channels of a key, so it takes the same of a query.
        const u32* own = pairs + 8 * step + (FP8 ? 2 : 1) * (lane() % 4);
        uint2 four = FP8 ? *(const uint2*)own : make_uint2(own[0], own[4]);
        queries[o][step][0] = four.x, queries[o][step][1] = four.y;
      }
    }
  }

  DEVICE void begin(float scale) {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      int excess = FP8 ? narrow_to_fp16(queries[o]) : 0;
      UNROLL for (int c = 0; c < 2; ++c) {
        int own = FP8 ? __shfl_sync(ALL_LANES, excess, 4 * (2 * (lane() % 4) + c)) : 0;
        scales[o][c] = scale * power_of_two(own), highest[o][c] = NO_SCORE_YET, total[o][c] = 0;
      }
      UNROLL for (auto& step : sums) UNROLL for (float& sum : step[o]) sum = 0;
    }
  }

  // Returns the power of two by which the head was divided to fit.
  DEVICE static int narrow_to_fp16(u32 (&head)[STEPS][2]) {
    float largest = 0;
    UNROLL for (auto& step : head) UNROLL for (u32 pair : step)
      largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
    int excess = excess_over_fp16(lanes_max<4>(largest));
    float factor = power_of_two(-excess);
    UNROLL for (auto& step : head) UNROLL for (u32& pair : step)
      pair = pack_fp16(low_bf16(pair) * factor, high_bf16(pair) * factor);
    return excess;
  }

  DEVICE void score(u32 keys) {
    UNROLL for (auto& tile : scores) UNROLL for (auto& octet : tile)
      UNROLL for (float& score : octet) score = 0;
    UNROLL for (int run = 0; run < ROW_BYTES / 32; ++run) UNROLL for (int t = 0; t < TILES; ++t) {
      u32 loaded[4], widened[4];
      load_matrices(loaded, piece_at(keys, 16 * t + lane() % 16, 2 * run + lane() / 16));
      if constexpr (FP8) {
        UNROLL for (int half = 0; half < 2; ++half) {
          widen_fp8(loaded[2 * half], widened[0], widened[2]);
          widen_fp8(loaded[2 * half + 1], widened[1], widened[3]);
          UNROLL for (int o = 0; o < OCTETS; ++o) {
            const u32* query = queries[o][2 * run + half];
            product_fp16(scores[t][o], widened, query[0], query[1]);
          }
        }
      } else {
        UNROLL for (int o = 0; o < OCTETS; ++o)
          product_bf16(scores[t][o], loaded, queries[o][run][0], queries[o][run][1]);
      }
    }
  }

  // `seen` has a bit for each token.
  DEVICE void exponentiate(u32 seen) {
    UNROLL for (int o = 0; o < OCTETS; ++o) {
      float best[2] = {highest[o][0], highest[o][1]};
      UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int i = 0; i < 4; ++i) {
        float& score = scores[t][o][i];
        bool is_seen = seen >> lane() / 4 & 1u << (16 * t + i / 2 * 8);
        score = is_seen ? __fmul_rn(score, scales[o][i % 2]) : minus_infinity();
        best[i % 2] = fmaxf(best[i % 2], score);
      }
      if (__any_sync(ALL_LANES, fmaxf(best[0] - highest[o][0], best[1] - highest[o][1]) > SLACK))
        raise_highest(o, best);
      UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int half = 0; half < 2; ++half) {
        float weights[2];
        UNROLL for (int c = 0; c < 2; ++c)
          weights[c] = fast_exp2(scores[t][o][2 * half + c] - highest[o][c] + LIFT);
        u32 pair = (FP8 ? pack_fp16 : pack_bf16)(weights[0], weights[1]);
        // Summing what was rounded cancels the rounding of a dominant token.
        float2 rounded = FP8 ? unpack_fp16(pair) : make_float2(low_bf16(pair), high_bf16(pair));
        total[o][0] += rounded.x, total[o][1] += rounded.y;
        probabilities[t][o][half] = transposed(pair);
      }
    }
  }

  DEVICE void raise_highest(int o, float (&best)[2]) {
    UNROLL for (int c = 0; c < 2; ++c) {
      UNROLL for (int apart = 4; apart < 32; apart *= 2)
        best[c] = fmaxf(best[c], __shfl_xor_sync(ALL_LANES, best[c], apart));
      float correction = fast_exp2(highest[o][c] - best[c]);
      highest[o][c] = best[c], total[o][c] *= correction;
      UNROLL for (auto& step : sums) step[o][c] *= correction, step[o][c + 2] *= correction;
    }
  }

  DEVICE void weigh(u32 values) {
    UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int run = 0; run < ROW_BYTES / 32; ++run) {
      u32 loaded[4], widened[4];
      load_transposed(loaded, piece_at(values, 16 * t + lane() % 16, 2 * run + lane() / 16));
      auto& weights = probabilities[t];
      if constexpr (FP8) {
        UNROLL for (int half = 0; half < 2; ++half) {
          // Transposing moved pairs of channels. Regroup each word by channel: even, then odd.
          widen_fp8(__byte_perm(loaded[2 * half], 0, 0x3120), widened[0], widened[1]);
          widen_fp8(__byte_perm(loaded[2 * half + 1], 0, 0x3120), widened[2], widened[3]);
          UNROLL for (int o = 0; o < OCTETS; ++o)
            product_fp16(sums[2 * run + half][o], widened, weights[o][0], weights[o][1]);
        }
      } else {
        u32 ordered[4] = {loaded[0], loaded[2], loaded[1], loaded[3]};
        UNROLL for (int o = 0; o < OCTETS; ++o)
          product_bf16(sums[run][o], ordered, weights[o][0], weights[o][1]);
      }
    }
  }

  // Attend to this warp's share of the tokens of the first `count` spans.
  DEVICE void run(const Batch& b, int kv_head, Shared& s, u32 count) {
    auto slot_at = [&](u32 first) {
      u32 place = first + lane() % TOKENS, entry = place / b.block_size;
      int inside = place - entry * b.block_size;
      Span span = entry < count ? s.spans[entry] : Span{-1, 0};
      return inside < span.visible ? span.slot + inside : -1;
    };
    u32 keys = offset_of(s.warps[warp()].tokens[0]), values = keys + TOKENS * ROW_BYTES;
    int slot = slot_at(warp() * TOKENS);
    fetch(keys, b.key(kv_head, 0), b.k_slot_bytes, slot);
    fetch(values, b.value(kv_head, 0), b.v_slot_bytes, slot);
    ROLLED for (u32 first = warp() * TOKENS; first < count * b.block_size;) {
      u32 seen = __ballot_sync(ALL_LANES, slot >= 0);
      slot = slot_at(first += WARPS * TOKENS);
      await_older_fetch();
      if (seen) score(keys);
      fetch(keys, b.key(kv_head, 0), b.k_slot_bytes, slot);
      await_older_fetch();
      if (seen) exponentiate(seen), weigh(values);
      fetch(values, b.value(kv_head, 0), b.v_slot_bytes, slot);
    }
  }

  DEVICE void store(Shared& s) {
    UNROLL for (int o = 0; o < OCTETS; ++o) UNROLL for (int c = 0; c < 2; ++c) {
      int head = 8 * o + 2 * (lane() % 4) + c;
      UNROLL for (int apart = 4; apart < 32; apart *= 2)
        total[o][c] += __shfl_xor_sync(ALL_LANES, total[o][c], apart);
      if (lane() < 4) s.highest_and_total[warp()][head] = make_float2(highest[o][c], total[o][c]);
      UNROLL for (int step = 0; step < STEPS; ++step) UNROLL for (int half = 0; half < 2; ++half) {
        int channel = 16 * step + (FP8 ? lane() / 4 * 2 + half : lane() / 4 + 8 * half);
        s.warps[warp()].sums[head][channel] = sums[step][o][2 * half + c];
      }
    }
  }
};

// Four channels of a head's attention to some of its tokens.
struct Part {
  float4 sums;
  float2 highest_and_total;
};

template <int MOST, class Read>
DEVICE Part merge(int count, Read read) {
  Part parts[MOST];
  float highest = NO_SCORE_YET, total = 0, x = 0, y = 0, z = 0, w = 0;
  UNROLL for (int i = 0; i < MOST; ++i) parts[i] = i < count ? read(i) : Part{{}, {highest, 0}};
  UNROLL for (Part& part : parts) highest = fmaxf(highest, part.highest_and_total.x);
  UNROLL for (Part& part : parts) {
    float weight = fast_exp2(part.highest_and_total.x - highest);
    total += weight * part.highest_and_total.y;
    x += weight * part.sums.x, y += weight * part.sums.y;
    z += weight * part.sums.z, w += weight * part.sums.w;
  }
  return {{x, y, z, w}, {highest, total}};
}

DEVICE void merge_and_write(const Arguments& a, Shared& s, int row, int split, int first_head,
                            int heads) {
  constexpr u32 QUADS = WIDTH / 4;
  auto sums_at = [&](int warp, u32 quad) { return (float4*)s.warps[warp].sums + quad; };
  auto write = [&](u32 quad, const Part& whole) {
    float unit = inverse_or_zero(whole.highest_and_total.y) * a.batch.v_scale;
    ((uint2*)a.batch.result(row, first_head + quad / QUADS))[quad % QUADS] =
        make_uint2(pack_bf16(whole.sums.x * unit, whole.sums.y * unit),
                   pack_bf16(whole.sums.z * unit, whole.sums.w * unit));
  };
  __syncthreads();
  for (u32 quad = threadIdx.x; quad < heads * QUADS; quad += THREADS) {
    Part own = merge<WARPS>(WARPS, [&](int warp) {
      return Part{*sums_at(warp, quad), s.highest_and_total[warp][quad / QUADS]};
    });
    if (a.splits == 1) write(quad, own);
    else *sums_at(0, quad) = own.sums;
    if (quad % QUADS == 0) s.highest_and_total[WARPS][quad / QUADS] = own.highest_and_total;
  }
  if (a.splits == 1) return;
  cluster_share();
  u32 share = heads * QUADS / a.splits;
  for (u32 quad = split * share + threadIdx.x; quad < (split + 1) * share; quad += THREADS)
    write(quad, merge<MAX_SPLITS>(a.splits, [&](int rank) {
      return Part{*in_block(sums_at(0, quad), rank),
                  *in_block(&s.highest_and_total[WARPS][quad / QUADS], rank)};
    }));
  cluster_leave();
}

// The grid is (rows * splits, KV heads * sets of HEADS heads). `splits` is a power of two.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
by_row_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) u8 shared[];
  Shared& s = *(Shared*)shared;
  const Batch& b = a.batch;
  int row = blockIdx.x / a.splits, split = blockIdx.x % a.splits;
  int kv_head = blockIdx.y / a.head_sets, head_set = blockIdx.y % a.head_sets;
  int first_head = kv_head * b.group + head_set * HEADS;
  int heads = min(b.group - head_set * HEADS, HEADS);
  int own_blocks = (u32)(b.selected - split + a.splits - 1) / a.splits;
  await_previous();
  if (a.served && a.served[(i64)kv_head * a.tiles + row / a.tile_rows]) return;

  // Look up a window of this thread block's blocks, with all loads of a kind under way together.
  auto gather = [&](int first) {
    constexpr int EACH = (WINDOW + THREADS - 1) / THREADS;
    int blocks[EACH], count = min(own_blocks - first, WINDOW);
    auto entry = [&](int i) { return i * THREADS + (int)threadIdx.x; };
    auto column = [&](int i) { return (first + entry(i)) * a.splits + split; };
    UNROLL for (int i = 0; i < EACH; ++i)
      blocks[i] = entry(i) < count ? b.blocks_of(kv_head, row)[column(i)] : -1;
    Row own(b, row);
    Span spans[EACH];
    UNROLL for (int i = 0; i < EACH; ++i) spans[i] = own.gather(b, blocks[i]);
    UNROLL for (int i = 0; i < EACH; ++i) if (entry(i) < count) {
      s.spans[entry(i)] = spans[i];
      if (head_set == 0) b.report(kv_head, row, column(i), spans[i].slot);
    }
    __syncthreads();
  };

  Attention attention;
  attention.load_queries(b, row, first_head, heads);
  gather(0);
  attention.begin(b.scale_log2);
  ROLLED for (int first = 0;;) {
    attention.run(b, kv_head, s, min(own_blocks - first, WINDOW));
    if ((first += WINDOW) >= own_blocks) break;
    __syncthreads();
    gather(first);
  }
  attention.store(s);
  merge_and_write(a, s, row, split, first_head, heads);
}
