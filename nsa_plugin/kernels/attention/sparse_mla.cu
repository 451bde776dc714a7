// Absorbed attention over selected slots of the latent cache. gathered.cuh attends, and this file
// fetches, with one TMA bulk copy a token. FP8, ROTARY, HEADS and HAS_SINKS choose a variant.
#include "gathered.cuh"

static_assert(NOPE_CHANNELS == 128 * WARPS, "a warp owns 128 latent channels");
static_assert(GROUP_CHANNELS == (FP8 ? 128 : 0) && SCALE_BYTES == (FP8 ? 4 * WARPS : 0),
              "a warp's FP8 channels share one float32 scale");
static_assert(!SCALES_END_PAGE, "one bulk copy fetches a token with its scales");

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
  const float* sinks;
};

// Where a row's selection ends, as each attending warp found it.
struct Count {
  Barrier done;
  int tiles[WARPS];
};

// This block's tiles of a row's slots.
struct Selection {
  const Arguments& a;
  const int* slots;
  int split;
  Count& count;

  DEVICE int slot_at(int tile, int token) const {
    i64 entry = (i64)(tile * a.splits + split) * TILE + token;
    return entry < a.selected ? slots[entry] : -1;
  }
  DEVICE bool is_valid(int slot) const { return (u32)slot < (u32)a.cache_slots; }
  DEVICE int all_tiles() const { return ((a.selected - 1) / TILE + a.splits - split) / a.splits; }

  // These are fetched before we know where the selection ends.
  DEVICE int early_tiles() const { return min(STAGES, all_tiles()); }

  // Each attending warp finds the last tile with a valid entry, among those that it looks at.
  DEVICE void count_tiles() const {
    int used = early_tiles(), all = all_tiles();
    _Pragma("unroll 16") for (int tile = warp(); tile < all; tile += WARPS)
      if (is_valid(slot_at(tile, lane()))) used = max(used, tile + 1);
    used = __reduce_max_sync(ALL_LANES, used);
    if (lane() == 0) {
      count.tiles[warp()] = used;
      count.done.arrive();
    }
  }

  DEVICE int await_count() const {
    count.done.wait(0);
    int tiles = 0;
    UNROLL for (int seen : count.tiles) tiles = max(tiles, seen);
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

// The fetching warps' work. Starting a tile's copies takes about as long as attending to it.
DEVICE void fetch(const Selection& selection, Exchange& exchange) {
  int token = (threadIdx.x - THREADS) / 4, slot = selection.slot_at(0, token);
  int early = selection.early_tiles();
  for (int tile = 0, tiles = early; tile < tiles; ++tile) {
    int stage = tile % STAGES, next_slot = selection.slot_at(tile + 1, token);
    if (tile >= STAGES) exchange.read[stage].wait(tile / STAGES - 1);
    exchange.skipped[stage][token] = !selection.is_valid(slot);
    fetch_token(selection, slot, stages + (stage * TILE + token) * PITCH, exchange.landed[stage]);
    slot = next_slot;
    if (tile + 1 == early) tiles = selection.await_count();
  }
}

extern "C" __global__ void __launch_bounds__(2 * THREADS, RESIDENT)
sparse_mla_kernel(const __grid_constant__ Arguments a) {
  __shared__ __align__(16) Exchange exchange;
  __shared__ Count count;
  if (threadIdx.x == 0) count.done.init(WARPS);
  exchange.init(THREADS);
  await_previous();

  i64 row = blockIdx.x / a.splits;
  int split = blockIdx.x % a.splits;
  Selection selection{a, a.slots + row * a.slots_row_stride, split, count};
  if (threadIdx.x >= THREADS) {
    keep_registers<24>();
    fetch(selection, exchange);
  } else {
    take_registers<RESIDENT == 2 ? 232 : 136>();
    float sink = HAS_SINKS ? a.sinks[min(blockIdx.y * HEADS + threadIdx.x % HEADS, a.heads - 1)] : 0;
    Queries queries;
    queries.load<4>(a.q_nope + row * a.nope_row_stride, a.nope_head_stride,
                    a.q_rope + row * a.rope_row_stride, a.rope_head_stride, a.heads);
    selection.count_tiles();
    if (FP8) queries.narrow_to_fp16();
    if (HAS_SINKS && threadIdx.x < HEADS) exchange.sinks_log2[threadIdx.x] = sink * LOG2_E;
    attend<HAS_SINKS>(a, queries, selection.await_count(), exchange, row, split);
  }
}
