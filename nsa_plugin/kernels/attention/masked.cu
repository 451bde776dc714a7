// Multi-head attention under a bit mask of each query's selection, and the kernel that builds it.
//
// KEY_WIDTH and VALUE_WIDTH (a head's channels), KEYS (the tokens in a tile) and HAS_SINKS choose a
// variant. masked.py adds QUERIES, SPAN, STAGES, and its launches' sizes as LAUNCH_*.
//
// A block serves 128 queries of one head. One warp copies tiles in by TMA. Two warpgroups, with 64
// queries each, take turns on the tensor cores, so that one's softmax runs under the other's
// WGMMAs, as in FlashAttention-3's ping-pong schedule.
// The mask includes causality, so no tile is special.
#include "warpgroup.cuh"

constexpr int GROUP = 128;  // a warpgroup's threads
constexpr int BOX_ROW_BYTES = 128, QUERY_BOX = QUERIES * BOX_ROW_BYTES, BOX = KEYS * BOX_ROW_BYTES;
constexpr float HUGE_SCORE = 1 << 29;
constexpr int KEY_BOXES = KEY_WIDTH / 64, VALUE_BOXES = VALUE_WIDTH / 64;

static_assert(KEY_WIDTH % 64 == 0, "a TMA box has 64 channels");
static_assert(VALUE_WIDTH == 128 || VALUE_WIDTH == 256,
              "a WGMMA sums 128 value channels, and the registers hold two such sums");
static_assert(KEYS == 64 || KEYS == 128, "a tile's bits are a word of the mask, or half of one");
static_assert(SPAN == 4 * 32, "a span's bits are one word for each of a row's four threads");
static_assert(QUERIES == 2 * 64, "each of two warpgroups takes a WGMMA's 64 rows");
static_assert(LAUNCH_THREADS == 3 * GROUP, "one warpgroup copies and two attend");
static_assert(LAUNCH_MASK_THREADS == GROUP, "one warpgroup builds a row of the mask");

// A row of the mask has four words for each span of 128 keys. Word t holds the 32 keys whose scores
// a thread with lane % 4 == t gets, in the order in which it gets them.
DEVICE int word_of(int key) { return key / SPAN * 4 + key / 2 % 4; }
DEVICE int bit_of(int key) { return key % SPAN / 8 * 2 + key % 2; }

// The compiler checks this against `_Arguments` in masked.py.
struct Arguments {
  const int* indices;
  const int* cu_seqlens_q;
  const int* cu_seqlens_k;
  u32* mask;
  u16* out;
  i64 indices_row_stride, out_row_stride, out_head_stride;
  int requests, queries, keys, selected, heads, spans;
  float scale_log2;  // the softmax's scale, times log2(e)
  const float* sinks;
};

// Bounds are clamped, so that no value leads outside a tensor. The queries after the last request
// form one more request, which has no keys.
struct Request {
  int first_query, queries, first_key, keys;

  DEVICE static int query_bound(const Arguments& a, int index) {
    if (index == 0) return 0;
    return index > a.requests ? a.queries : min(max(a.cu_seqlens_q[index], 0), a.queries);
  }

  DEVICE Request(const Arguments& a, int index) {
    first_query = query_bound(a, index);
    queries = max(query_bound(a, index + 1) - first_query, 0);
    first_key = min(max(a.cu_seqlens_k[index], 0), a.keys);
    keys = min(max(a.cu_seqlens_k[min(index + 1, a.requests)], first_key), a.keys) - first_key;
  }

  // How many keys the request's nth query may see.
  DEVICE int visible(const Arguments& a, int nth) const {
    return min(max(keys - queries + nth + 1, 0), a.spans * SPAN);
  }
};

// The last request for which `start(index) <= target`.
template <class Start>
DEVICE int find_request(const Arguments& a, int target, Start start) {
  int low = 0, high = a.requests;
  while (low < high) {
    int middle = (low + high + 1) / 2;
    if (start(middle) <= target) low = middle;
    else high = middle - 1;
  }
  return low;
}

// A block builds one query's row, as far as the query sees.
extern "C" __global__ void __launch_bounds__(GROUP)
mask_kernel(const __grid_constant__ Arguments a) {
  constexpr int WINDOW = 32768, BATCH = 16;
  __shared__ u32 words[WINDOW / 32];
  await_previous();
  int row = blockIdx.x;
  Request request(a, find_request(a, row, [&](int r) { return Request::query_bound(a, r); }));
  int visible = request.visible(a, row - request.first_query);
  const int* indices = a.indices + row * a.indices_row_stride;
  for (int start = 0; start < visible; start += WINDOW) {
    int keys = min(visible - start, WINDOW), used = (keys + SPAN - 1) / SPAN * 4;
    for (int i = threadIdx.x; i < used; i += GROUP) words[i] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < a.selected; first += BATCH * GROUP) {
      int batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i)
        batch[i] = first + i * GROUP < a.selected ? indices[first + i * GROUP] : -1;
      UNROLL for (int index : batch) {
        u32 key = (u32)index - (u32)(request.first_key + start);
        if (key < (u32)keys) atomicOr(&words[word_of(key)], 1u << bit_of(key));
      }
    }
    __syncthreads();
    u32* to = a.mask + (i64)row * a.spans * 4 + start / 32;
    for (int i = threadIdx.x; i < used; i += GROUP) to[i] = words[i];
  }
}

struct Stages {
  u8 queries[KEY_BOXES][QUERY_BOX];
  u8 keys[STAGES][KEY_BOXES][BOX];
  u8 values[STAGES][VALUE_BOXES][BOX];
  Barrier queries_landed, last_values_landed;
  Barrier keys_landed[STAGES], keys_read[STAGES], values_landed[STAGES], values_read[STAGES];
};

static_assert(QUERY_BOX % 1024 == 0 && BOX % 1024 == 0, "a swizzled box starts on 1,024 bytes");
static_assert(sizeof(Stages) <= LAUNCH_SHARED_BYTES, "the launch allocates the stages");
static_assert(LAUNCH_SHARED_BYTES <= SHARED_BYTES_LIMIT, "the stages must fit in shared memory");

// One block's queries.
struct Work {
  Request request;
  int head, first, tiles;  // `first` counts from the request's first query
};

template <int BOXES, int BYTES>
DEVICE void copy_boxes(u8 (&to)[BOXES][BYTES], const TileMap& map, int head, int token,
                       Barrier& landed) {
  if (threadIdx.x == 0) {
    landed.arrive_expecting(BOXES * BYTES);
    UNROLL for (int box = 0; box < BOXES; ++box)
      copy_tile(offset_of(to[box]), map, 64 * box, head, token, landed);
  }
  __syncwarp();
}

// The first warp's work.
DEVICE void copy_in(Stages& s, const Work& work, const TileMap& q, const TileMap& k,
                    const TileMap& v) {
  const Request& request = work.request;
  copy_boxes(s.queries, q, work.head, request.first_query + work.first, s.queries_landed);
  // Keys run one tile ahead of values, as they are used.
  for (int tile = 0; tile <= work.tiles; ++tile) {
    if (tile < work.tiles) {
      int stage = tile % STAGES;
      if (tile >= STAGES) s.keys_read[stage].wait(tile / STAGES - 1);
      copy_boxes(s.keys[stage], k, work.head, request.first_key + tile * KEYS,
                 s.keys_landed[stage]);
    }
    if (tile == 0) continue;
    int behind = tile - 1, stage = behind % STAGES, own_rows = request.keys - behind * KEYS;
    if (behind >= STAGES) s.values_read[stage].wait(behind / STAGES - 1);
    copy_boxes(s.values[stage], v, work.head, request.first_key + behind * KEYS,
               own_rows < KEYS ? s.last_values_landed : s.values_landed[stage]);
    if (own_rows < KEYS) {
      // The tile runs into the next request, whose NaN would survive a probability of zero.
      s.last_values_landed.wait(0);
      for (auto& box : s.values[stage])
        for (int at = own_rows * BOX_ROW_BYTES + 16 * threadIdx.x; at < BOX; at += 16 * 32)
          *(uint4*)(box + at) = make_uint4(0, 0, 0, 0);
      fence_async();
      __syncwarp();
      if (threadIdx.x == 0) s.values_landed[stage].arrive();
    }
  }
}

// A warpgroup's work. Each thread has a share of two queries, eight rows apart.
struct Attention {
  static constexpr int HALVES = VALUE_WIDTH / 128;
  Stages& s;
  int group;
  float scale;
  float scores[KEYS / 2], sums[HALVES][64] = {};
  u32 probabilities[KEYS / 16][4];
  float highest[2] = {-1e30f, -1e30f}, total[2] = {}, correction[2];

  DEVICE void await_turn() { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
  DEVICE void pass_turn() { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }

  DEVICE static void release(Barrier& read) {
    if (threadIdx.x % 32 == 0) read.arrive();
  }

  DEVICE void start_scores(int tile) {
    u64 queries = operand_at(offset_of(s.queries) + group * 64 * BOX_ROW_BYTES);
    u64 keys = operand_at(offset_of(s.keys[tile % STAGES]));
    begin_products();
    UNROLL for (int step = 0; step < KEY_WIDTH / 16; ++step)
      product_transposed(scores, queries + (step / 4 * QUERY_BOX + step % 4 * 32) / 16,
                         keys + (step / 4 * BOX + step % 4 * 32) / 16, step > 0);
    commit_products();
  }

  DEVICE void start_values(int tile) {
    s.values_landed[tile % STAGES].wait(tile / STAGES);
    u64 values = operand_at(offset_of(s.values[tile % STAGES]), BOX);
    UNROLL for (auto& half : sums) pin(half);
    begin_products();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) UNROLL for (int h = 0; h < HALVES; ++h)
      add_product(sums[h], probabilities[step],
                  values + (2 * h * BOX + 16 * step * BOX_ROW_BYTES) / 16);
    commit_products();
  }

  DEVICE void finish_values() {
    await_products<0>();
    UNROLL for (auto& half : sums) pin(half);
  }

  // Turn the scores into unnormalised probabilities, in place.
  DEVICE void exponentiate(const u32 (&bits)[2]) {
    pin(scores);
    UNROLL for (int row = 0; row < 2; ++row) {
      float best = highest[row];
      UNROLL for (int bit = 0; bit < KEYS / 4; ++bit) {
        float& score = scores[bit / 2 * 4 + 2 * row + bit % 2];
        score = bits[row] & 1u << bit ? score : minus_infinity();
        best = fmaxf(best, score);
      }
      best = lanes_max<4>(best);
      correction[row] = fast_exp2((highest[row] - best) * scale);
      highest[row] = best;
      total[row] *= correction[row];
    }
    // One FMA scales a score and subtracts the highest, whose product is rounded first. For a huge
    // score that rounding would overflow the power, but a power of two scales exactly. Scores that
    // differ at all are then so far apart that either scale gives the lower one no weight.
    float scales[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      float exact = __uint_as_float(__float_as_uint(scale) & 0x7f800000);
      scales[row] = fabsf(highest[row] * scale) > HUGE_SCORE ? exact : scale;
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      int row = i / 2 % 2;
      scores[i] = fast_exp2(fmaf(scores[i], scales[row], -highest[row] * scales[row]));
      total[row] += scores[i];
    }
    pin(scores);
  }

  DEVICE void round_probabilities() {
    UNROLL for (int i = 0; i < KEYS / 4; ++i)
      probabilities[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void correct_sums() {
    UNROLL for (auto& half : sums) UNROLL for (int i = 0; i < 64; ++i)
      half[i] *= correction[i / 2 % 2];
  }

  // `mask(tile, bits)` loads this thread's bits of a tile.
  template <class Mask>
  DEVICE void run(int tiles, Mask mask) {
    u32 bits[2], next_bits[2];
    mask(0, bits);
    mask(1, next_bits);
    if (group == 1) pass_turn();
    s.queries_landed.wait(0);
    s.keys_landed[0].wait(0);
    await_turn();
    start_scores(0);
    pass_turn();
    await_products<0>();
    release(s.keys_read[0]);
    exponentiate(bits);
    round_probabilities();
    for (int tile = 1; tile < tiles; ++tile) {
      bits[0] = next_bits[0], bits[1] = next_bits[1];
      mask(tile + 1, next_bits);
      s.keys_landed[tile % STAGES].wait(tile / STAGES);
      await_turn();
      start_scores(tile);
      correct_sums();
      start_values(tile - 1);
      pass_turn();
      await_products<1>();
      release(s.keys_read[tile % STAGES]);
      exponentiate(bits);
      finish_values();
      release(s.values_read[(tile - 1) % STAGES]);
      round_probabilities();
    }
    correct_sums();
    start_values(tiles - 1);
    finish_values();
    if (group == 0) await_turn();  // takes the other group's last pass
  }

  DEVICE void store(int row, u16* to, bool is_query, float sink_log2) {
    float whole = lanes_sum<4>(total[row]);
    float sunk = HAS_SINKS ? whole + fast_exp2(sink_log2 - __fmul_rn(highest[row], scale)) : whole;
    float inverse = whole == 0 ? 0 : __fdividef(1, sunk);
    if (!is_query) return;
    UNROLL for (int h = 0; h < HALVES; ++h) UNROLL for (int eight = 0; eight < 16; ++eight) {
      const float* pair = &sums[h][4 * eight + 2 * row];
      *(u32*)(to + 128 * h + 8 * eight + 2 * (threadIdx.x % 4)) =
          pack_bf16(pair[0] * inverse, pair[1] * inverse);
    }
  }
};

DEVICE void attend(Stages& s, const Arguments& a, const Work& work) {
  const Request& request = work.request;
  int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP - 1, 0);
  int nth = work.first + 64 * group + threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 4;
  i64 first_row = request.first_query + nth;
  const u32* words = a.mask + first_row * a.spans * 4 + threadIdx.x % 4;
  int visible[2];
  UNROLL for (int row = 0; row < 2; ++row)
    visible[row] = nth + 8 * row < request.queries ? request.visible(a, nth + 8 * row) : 0;

  Attention attention{s, group, a.scale_log2};
  if (work.tiles > 0)
    attention.run(work.tiles, [&](int tile, u32 (&bits)[2]) {
      int key = tile * KEYS;
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32* word = words + 8 * row * a.spans * 4 + key / SPAN * 4;
        // With 64 keys a tile, its bits are one half of the word.
        if (key >= visible[row]) bits[row] = 0;
        else bits[row] = KEYS == SPAN ? *word : ((const u16*)word)[tile % 2];
      }
    });
  float sink_log2 = HAS_SINKS ? a.sinks[work.head] * LOG2_E : 0;
  UNROLL for (int row = 0; row < 2; ++row)
    attention.store(
        row, a.out + (first_row + 8 * row) * a.out_row_stride + work.head * a.out_head_stride,
        nth + 8 * row < request.queries, sink_log2);
}

// The grid is (heads that run together, query tiles, sets of such heads). A request's tiles are
// numbered from first_query / QUERIES + index, which leaves gaps but needs no table.
extern "C" __global__ void __launch_bounds__(3 * GROUP, 1)
masked_kernel(const __grid_constant__ TileMap q, const __grid_constant__ TileMap k,
              const __grid_constant__ TileMap v, const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 shared[];
  Stages& s = *(Stages*)shared;
  if (threadIdx.x == 0) {
    s.queries_landed.init(1), s.last_values_landed.init(1);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      s.keys_landed[stage].init(1), s.values_landed[stage].init(1);
      s.keys_read[stage].init(8), s.values_read[stage].init(8);
    }
    fence_async();
  }
  __syncthreads();
  await_previous();

  int tile = gridDim.y - 1 - blockIdx.y;  // the longest first
  auto first_tile = [&](int r) { return Request::query_bound(a, r) / QUERIES + r; };
  int index = find_request(a, tile, first_tile);
  Work work{Request(a, index)};
  work.head = blockIdx.z * gridDim.x + blockIdx.x;
  work.first = (tile - first_tile(index)) * QUERIES;
  if (work.head >= a.heads || work.first >= work.request.queries) return;
  int last = min(work.first + QUERIES, work.request.queries) - 1;
  work.tiles = (work.request.visible(a, last) + KEYS - 1) / KEYS;

  if (threadIdx.x < GROUP) {
    keep_registers<40>();
    if (threadIdx.x < 32 && work.tiles > 0) copy_in(s, work, q, k, v);
  } else {
    take_registers<232>();
    attend(s, a, work);
  }
}
