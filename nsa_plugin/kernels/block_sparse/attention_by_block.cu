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

struct Shared {
  Tile<BLOCK_SIZE> keys, values;
  Tile<16> queries[WARPS];
  Job next;
};

static_assert(WIDTH == 128 && BLOCK_SIZE == 128, "scores and sums each fill one WGMMA");
static_assert(MAX_JOB_OCTETS <= 32 * WARPS, "a lane looks up one octet of a job");
static_assert(LAUNCH_THREADS == THREADS, "two warpgroups both fetch and attend");
static_assert(LAUNCH_MERGE_THREADS == PART_PIECES, "a thread merges one piece of every part");
static_assert(sizeof(Shared) == LAUNCH_SHARED_BYTES, "the launch allocates the shared memory");
static_assert(RESIDENT * LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT,
              "the resident blocks must fit an SM's shared memory");

// A warp takes two octets of a job in each round. Lane 2 * round + half knows about that one.
struct Octets {
  int row, first_member, part, visible;  // `part` is negative past the job's end

  DEVICE Octets(const Arguments& a, const Job& job) {
    u32 index = lane() / 2 * ROUND_OCTETS + 2 * warp() + lane() % 2;
    int nth = index / a.octets, octet = index % a.octets;
    Reader reader = nth < job.readers ? a.readers[job.first_reader + nth] : Reader{0, -1, BLOCK_SIZE};
    row = reader.row, visible = reader.visible;
    first_member = 8 * octet, part = reader.pair * a.octets + octet;
  }

  DEVICE static int of(int value, int round, int half) {
    return __shfl_sync(ALL_LANES, value, 2 * round + half);
  }

  // The last head stands in for any that the group lacks, and the first row for missing readers.
  DEVICE void fetch_queries(const Batch& b, int kv_head, int round, Tile<16>& to) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      int own_row = of(row, round, half), first = of(first_member, round, half);
      UNROLL for (int four = 0; four < 8; four += 4) {
        int within = four + lane() / 8, member = min(first + within, b.group - 1);
        to.copy(8 * half + within, true, b.query(own_row, kv_head * b.group + member));
      }
    }
  }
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
  UNROLL for (int i = 0; i < 32; ++i) {
    float first = fast_exp2((scores[2 * i] - highest[i % 2]) * scale);
    float second = fast_exp2((scores[2 * i + 1] - highest[i % 2]) * scale);
    total[i % 2] += first + second;
    probabilities[i / 4][i % 4] = pack_bf16(first, second);
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    total[half] = lanes_sum<4>(total[half]);
    weight_log2[half] = fmaf(highest[half], scale, __log2f(total[half]));
  }
}

// A part stays in the order of the registers, so that a warp writes 512 consecutive bytes at once.
DEVICE void store_part(const Arguments& a, i64 part, const float (&sums)[64], int half, float total,
                       float weight_log2) {
  float largest = 0;
  UNROLL for (int i = 0; i < 32; ++i)
    largest = fmaxf(largest, fabsf(sums[i / 2 * 4 + 2 * half + i % 2]));
  int excess = excess_over_fp16(lanes_max<4>(largest));
  float factor = power_of_two(-excess);
  if (part < 0) return;
  if (lane() % 4 == 0)
    a.weights[8 * part + lane() / 4] =
        make_float2(weight_log2, power_of_two(excess) * inverse_or_zero(total));
  UNROLL for (int piece = 0; piece < 4; ++piece) {
    u32 words[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float* pair = &sums[16 * piece + 4 * i + 2 * half];
      words[i] = pack_fp16(pair[0] * factor, pair[1] * factor);
    }
    a.parts[part * PART_PIECES + 32 * piece + lane()] =
        make_uint4(words[0], words[1], words[2], words[3]);
  }
}

// A warpgroup's share of a job, whose block and first queries have landed.
DEVICE void attend(const Arguments& a, Shared& s, int kv_head, const Octets& octets, int rounds) {
  Tile<16>& staged = s.queries[warp()];
  ROLLED for (int round = 0; round < rounds; ++round) {
    u32 queries[STEPS][4], probabilities[BLOCK_SIZE / 16][4];
    float scores[64], total[2], weight_log2[2];
    await_copies();
    __syncwarp();
    UNROLL for (int step = 0; step < STEPS; ++step)
      load_matrices(queries[step],
                    offset_of(staged.piece(lane() % 16, step / 4, step % 4 * 2 + lane() / 16)));
    __syncwarp();
    if (round + 1 < rounds) octets.fetch_queries(a.batch, kv_head, round + 1, staged);
    UNROLL for (float& score : scores) score = 0;
    pin(scores);
    begin_products();
    UNROLL for (int step = 0; step < STEPS; ++step)
      product_transposed(scores, queries[step], s.keys.channels(step), true);
    commit_products();
    await_products<0>();
    pin(scores);

    int visible[2] = {Octets::of(octets.visible, round, 0), Octets::of(octets.visible, round, 1)};
    exponentiate(scores, visible, a.batch.scale_log2, probabilities, total, weight_log2);

    float sums[64] = {};
    pin(sums);
    begin_products();
    UNROLL for (int step = 0; step < BLOCK_SIZE / 16; ++step)
      add_product(sums, probabilities[step], s.values.tokens(step));
    commit_products();
    await_products<0>();
    pin(sums);
    UNROLL for (int half = 0; half < 2; ++half)
      store_part(a, Octets::of(octets.part, round, half), sums, half, total[half],
                 weight_log2[half]);
  }
}

// A thread block's first job is that of its own number, and it takes further ones as they come.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
by_block_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& s = *(Shared*)shared;
  const Batch& b = a.batch;
  constexpr Job NO_MORE = {0, 0, 0, -1};
  await_previous();
  Job job = blockIdx.x < a.counters->jobs ? a.jobs[blockIdx.x] : NO_MORE;
  while (__shfl_sync(ALL_LANES, job.readers, 0) >= 0) {
    int next = threadIdx.x == 0 ? gridDim.x + atomicAdd(&a.counters->jobs_taken, 1) : 0;
    Octets octets(a, job);
    int bin = max(job.bin, 0), kv_head = bin / a.cache_blocks;
    int first_slot = (bin - kv_head * a.cache_blocks) * BLOCK_SIZE;
    Transfer<BLOCK_SIZE> keys, values;
    UNROLL for (int pass = 0; pass < BLOCK_SIZE / 32; ++pass) {
      int token = token_of_pass(pass);
      keys.start(s.keys, pass, token < job.visible, b.key(kv_head, first_slot + token));
      values.start(s.values, pass, token < job.visible, b.value(kv_head, first_slot + token));
    }
    int own_octets = __shfl_sync(ALL_LANES, job.readers, 0) * a.octets - 8 * warpgroup();
    int rounds = (own_octets + ROUND_OCTETS - 1) / ROUND_OCTETS;
    if (rounds > 0) octets.fetch_queries(b, kv_head, 0, s.queries[warp()]);
    if (threadIdx.x == 0) s.next = next < a.counters->jobs ? a.jobs[next] : NO_MORE;
    keys.finish(s.keys), values.finish(s.values);
    publish_tiles();
    attend(a, s, kv_head, octets, rounds);
    job = s.next;
    __syncthreads();
  }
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
