// Block-sparse attention in which a large block is read once for all the rows that selected it.
//
// FP8 chooses a variant. attention_by_block.py adds WIDTH, BLOCK_SIZE, MAX_JOB_OCTETS, RESIDENT,
// and its launches' sizes as LAUNCH_*.
//
// A thread block takes one job after another. It holds the job's block in shared memory, and
// gathers its readers' queries, so the tensor cores are full however the rows select. Each pair of
// a row and a block gives a part of the row's result, which is kept as fp16 with a scale for each
// head. The last kernel merges a row's parts in the order of its list. No sum depends on another
// row, so neither do a row's bits.
#include "attention_pairs.cuh"
#include "attention_tiles.cuh"

constexpr int WARPS = THREADS / 32, ROUND_OCTETS = 2 * WARPS, STEPS = WIDTH / 16;
constexpr int PART_PIECES = 8 * WIDTH * 2 / 16;  // an octet's part, in pieces of 16 bytes

// Eight heads of one reader of a job. The last head stands in for any that the group lacks.
struct alignas(16) Octet {
  const u16* first_query;
  int part;  // negative past the job's end, where the first row stands in
  short visible, last_head;
};

struct Shared {
  Tile<BLOCK_SIZE> keys, values;
  Tile<16> staged[WARPS];  // a warp's queries arrive here, and its parts leave from here, in turns
  Octet octets[MAX_JOB_OCTETS];
  Job next;
};

static_assert(WIDTH == 128 && BLOCK_SIZE == 128, "scores and sums each fill one WGMMA");
static_assert(MAX_JOB_OCTETS == 16 * ROUND_OCTETS, "a lane looks up one octet of a job");
static_assert(LAUNCH_THREADS == THREADS, "two warpgroups both fetch and attend");
static_assert(LAUNCH_MERGE_THREADS == PART_PIECES, "a thread merges one piece of every part");
static_assert(sizeof(Shared) == LAUNCH_SHARED_BYTES, "the launch allocates the shared memory");
static_assert(RESIDENT * LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT,
              "the resident blocks must fit an SM's shared memory");

// A warp takes two octets of a job in each round.
DEVICE int octet_at(int round, int half) { return round * ROUND_OCTETS + 2 * warp() + half; }

DEVICE Octet look_up_octet(const Arguments& a, const Job& job, int kv_head, u32 index) {
  int nth = index / a.octets, octet = index % a.octets, group = a.batch.group;
  Reader reader = nth < job.readers ? a.readers[job.first_reader + nth] : Reader{0, -1, BLOCK_SIZE};
  return {a.batch.query(reader.row, kv_head * group + 8 * octet), reader.pair * a.octets + octet,
          (short)reader.visible, (short)(group - 1 - 8 * octet)};
}

DEVICE void fetch_queries(const Batch& b, Shared& s, int round) {
  await_outgoing_reads();
  __syncwarp();
  UNROLL for (int half = 0; half < 2; ++half) {
    Octet octet = s.octets[octet_at(round, half)];
    UNROLL for (int four = 0; four < 8; four += 4) {
      int head = four + lane() / 8;
      s.staged[warp()].copy(8 * half + head, true,
                            octet.first_query + min(head, octet.last_head) * b.q_head_stride);
    }
  }
}

// A score's probability is exp2(score * scale + offset), in one FMA. The offset is rounded, which
// for a huge highest score would overflow the power, but a power of two scales exactly. Scores that
// differ at all are then so far apart that either scale gives the lower one no weight.
struct Exponent {
  float scale, offset;

  DEVICE Exponent(float highest, float scale_log2) {
    float exact = __uint_as_float(__float_as_uint(scale_log2) & 0x7f800000);
    scale = fabsf(highest * scale_log2) > 1 << 29 ? exact : scale_log2;
    offset = -highest * scale;
  }
  DEVICE float probability(float score) const { return fast_exp2(fmaf(score, scale, offset)); }
};

// Turn scores into probabilities. Of each of this thread's two queries, this also gives the sum of
// those, and log2 of its part's weight.
DEVICE void exponentiate(float (&scores)[64], const int (&visible)[2], float scale,
                         u32 (&probabilities)[BLOCK_SIZE / 16][4], float (&total)[2],
                         float (&weight_log2)[2]) {
  if (min(visible[0], visible[1]) < BLOCK_SIZE) UNROLL for (int i = 0; i < 64; ++i)
    if (i / 4 * 8 + i % 2 >= visible[i / 2 % 2] - 2 * (lane() % 4)) scores[i] = minus_infinity();
  float highest[2] = {NO_SCORE_YET, NO_SCORE_YET};
  UNROLL for (int i = 0; i < 64; ++i) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
  UNROLL for (int half = 0; half < 2; ++half)
    highest[half] = lanes_max<4>(highest[half]), total[half] = 0;
  Exponent exponents[2] = {{highest[0], scale}, {highest[1], scale}};
  UNROLL for (int i = 0; i < 32; ++i) {
    float first = exponents[i % 2].probability(scores[2 * i]);
    float second = exponents[i % 2].probability(scores[2 * i + 1]);
    total[i % 2] += first + second;
    probabilities[i / 4][i % 4] = pack_bf16(first, second);
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    total[half] = lanes_sum<4>(total[half]);
    weight_log2[half] = fmaf(highest[half], scale, __log2f(total[half]));
  }
}

// A part stays in the order of the registers. Returns the unit of its values.
DEVICE float stage_part(uint4* to, const float (&sums)[64], int half) {
  float largest = 0;
  UNROLL for (int i = 0; i < 32; ++i)
    largest = fmaxf(largest, fabsf(sums[i / 2 * 4 + 2 * half + i % 2]));
  int excess = excess_over_fp16(lanes_max<4>(largest));
  float factor = power_of_two(-excess);
  UNROLL for (int piece = 0; piece < 4; ++piece) {
    u32 words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float* pair = &sums[16 * piece + 4 * i + 2 * half];
      words[i] = pack_fp16(pair[0] * factor, pair[1] * factor);
    }
    to[32 * piece + lane()] = make_uint4(words[0], words[1], words[2], words[3]);
  }
  return power_of_two(excess);
}

// The TMA writes the warp's two parts. Of a head's four threads, the first two write their weights.
DEVICE void send_parts(const Arguments& a, Shared& s, int round, const float (&sums)[64],
                       const float (&total)[2], const float (&weight_log2)[2]) {
  auto piece_of = [&](int half) { return (uint4*)s.staged[warp()].bytes + half * PART_PIECES; };
  float units[2] = {stage_part(piece_of(0), sums, 0), stage_part(piece_of(1), sums, 1)};
  fence_async();
  __syncwarp();
  int half = lane() % 2;
  i64 part = s.octets[octet_at(round, half)].part;
  if (part >= 0 && lane() < 2)
    copy_bytes_out(a.parts + part * PART_PIECES, offset_of(piece_of(half)), 16 * PART_PIECES);
  float unit = (half ? units[1] : units[0]) * inverse_or_zero(half ? total[1] : total[0]);
  if (part >= 0 && lane() % 4 < 2)
    a.weights[8 * part + lane() / 4] = make_float2(half ? weight_log2[1] : weight_log2[0], unit);
  __syncwarp();
}

DEVICE void take_queries(u32 (&queries)[STEPS][4], Tile<16>& staged) {
  await_copies();
  __syncwarp();
  u32 first = offset_of(staged.piece(lane() % 16, 0, lane() / 16));
  asm volatile("" : "+r"(first));  // or all eight addresses would be kept in registers
  UNROLL for (int step = 0; step < STEPS; ++step)
    load_matrices(queries[step], (first ^ step % 4 * 32) + step / 4 * staged.BOX);
  __syncwarp();
}

// A warpgroup's share of a job, whose block and first queries have landed.
DEVICE void attend(const Arguments& a, Shared& s, int rounds) {
  Tile<16>& staged = s.staged[warp()];
  u32 queries[STEPS][4];
  take_queries(queries, staged);
  ROLLED for (int round = 0; round < rounds; ++round) {
    u32 probabilities[BLOCK_SIZE / 16][4];
    float scores[64] = {}, total[2], weight_log2[2];
    pin(scores);
    begin_products();
    UNROLL for (int step = 0; step < STEPS; ++step)
      product_transposed(scores, queries[step], s.keys.channels(step), true);
    commit_products();
    await_products<0>();
    pin(scores);
    if (round + 1 < rounds) fetch_queries(a.batch, s, round + 1);

    int visible[2] = {s.octets[octet_at(round, 0)].visible, s.octets[octet_at(round, 1)].visible};
    exponentiate(scores, visible, a.batch.scale_log2, probabilities, total, weight_log2);

    float sums[64] = {};
    pin(sums);
    begin_products();
    UNROLL for (int step = 0; step < BLOCK_SIZE / 16; ++step)
      add_product(sums, probabilities[step], s.values.tokens(step));
    commit_products();
    await_products<0>();
    pin(sums);

    await_outgoing_reads();  // in the last round no fetch has waited for them
    take_queries(queries, staged);
    send_parts(a, s, round, sums, total, weight_log2);
  }
}

// A thread block's first job is that of its own number, and it takes further ones as they come.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
by_block_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& s = *(Shared*)shared;
  const Batch& b = a.batch;
  await_previous();
  Job job = nth_job(a, blockIdx.x);
  while (__shfl_sync(ALL_LANES, job.readers, 0) >= 0) {
    int next = threadIdx.x == 0 ? gridDim.x + atomicAdd(&a.counters->jobs_taken, 1) : 0;
    int bin = max(job.bin, 0), kv_head = bin / a.cache_blocks;
    int first_slot = (bin - kv_head * a.cache_blocks) * BLOCK_SIZE;
    int own_octet = octet_at(lane() / 2, lane() % 2);
    Octet octet = look_up_octet(a, job, kv_head, own_octet);
    Transfer<BLOCK_SIZE> keys, values;
    UNROLL for (int pass = 0; pass < BLOCK_SIZE / 32; ++pass) {
      int token = token_of_pass(pass);
      keys.start(s.keys, pass, token < job.visible, b.key(kv_head, first_slot + token));
      values.start(s.values, pass, token < job.visible, b.value(kv_head, first_slot + token));
    }
    int own_octets = __shfl_sync(ALL_LANES, job.readers, 0) * a.octets - 8 * warpgroup();
    int rounds = (own_octets + ROUND_OCTETS - 1) / ROUND_OCTETS;
    s.octets[own_octet] = octet;
    if (rounds > 0) fetch_queries(b, s, 0);
    if (threadIdx.x == 0) s.next = nth_job(a, next);
    keys.finish(s.keys), values.finish(s.values);
    publish_tiles();
    if (rounds > 0) attend(a, s, rounds);
    job = s.next;
    __syncthreads();
  }
  await_outgoing_copies();
}

// The grid is (lists, octets). A thread takes the same piece of each of the row's parts.
extern "C" __global__ void __launch_bounds__(PART_PIECES)
merge_blocks_kernel(const __grid_constant__ Arguments a) {
  constexpr int BATCH = 8;
  __shared__ __align__(16) u32 words[PART_PIECES][4];
  const Batch& b = a.batch;
  float highest = -3e38f, total = 0, sums[8] = {};
  await_previous();
  ROLLED for (int first = 0; first < b.selected; first += BATCH) {
    auto part = [&](int i) {
      return ((i64)blockIdx.x * b.selected + first + i) * a.octets + blockIdx.y;
    };
    float2 weights[BATCH];
    uint4 pieces[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i)
      weights[i] = first + i < b.selected ? a.weights[8 * part(i) + lane() / 4]
                                          : make_float2(minus_infinity(), 0);
    UNROLL for (int i = 0; i < BATCH; ++i)
      pieces[i] = weights[i].x != minus_infinity()
                      ? __ldcs(a.parts + part(i) * PART_PIECES + threadIdx.x)
                      : make_uint4(0, 0, 0, 0);
    float best = highest;
    UNROLL for (float2 weight : weights) best = fmaxf(best, weight.x);
    float correction = fast_exp2(highest - best);
    highest = best, total *= correction;
    UNROLL for (float& sum : sums) sum *= correction;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      float weight = fast_exp2(weights[i].x - highest), factor = weight * weights[i].y;
      total += weight;
      u32 pairs[4] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
      UNROLL for (int j = 0; j < 4; ++j) {
        float2 values = unpack_fp16(pairs[j]);
        sums[2 * j] += factor * values.x, sums[2 * j + 1] += factor * values.y;
      }
    }
  }

  // A head's four threads hold 32 channels, interleaved in pairs. Each writes eight neighbours.
  float unit = inverse_or_zero(total) * b.v_scale;
  UNROLL for (int j = 0; j < 4; ++j)
    words[threadIdx.x / 4 * 4 + j][lane() % 4] =
        pack_bf16(sums[2 * j] * unit, sums[2 * j + 1] * unit);
  __syncwarp();
  int list = a.first_list + blockIdx.x, member = 8 * blockIdx.y + lane() / 4;
  if (member < b.group)
    ((uint4*)b.result(list % b.rows, list / b.rows * b.group + member))[4 * warp() + lane() % 4] =
        *(const uint4*)words[threadIdx.x];
}
