// DeepSeek-V4's attention over a window and compressed tokens, with sinks. gathered.cuh attends,
// and this file fetches. HEADS chooses a variant.
#include "cache_rows.cuh"
#include "gathered.cuh"

// The compiler checks this against `_Arguments` in window.py.
struct Arguments {
  CacheRows window, compressed;
  const u16* q;
  const float* sinks;
  u16* out;
  i64 q_row_stride, q_head_stride, out_row_stride, out_head_stride;
  int heads, splits;
  float scale_log2;  // the softmax's scale, times log2(e)
};

// A cluster serves a row. Its size is a power of two.
DEVICE i64 own_row(const Arguments& a) { return blockIdx.x >> (__ffs(a.splits) - 1); }
DEVICE int own_split(const Arguments& a) { return blockIdx.x & (a.splits - 1); }

// This block's tiles of its row's entries in one cache. The two caches are dealt to the blocks in
// opposite orders, so that no block has two tiles more than another.
struct Share {
  const CacheRows& rows;
  i64 row;
  u32 first, step;  // in entries
  int given_length;

  DEVICE Share(const Arguments& a, bool compressed)
      : rows(compressed ? a.compressed : a.window), row(own_row(a)),
        first((compressed ? a.splits - 1 - own_split(a) : own_split(a)) * TILE),
        step(a.splits * TILE), given_length(rows.given_length(row)) {}

  DEVICE u32 length() const { return rows.clamped(given_length); }
  DEVICE int tiles() const { return (length() + step - 1 - first) >> (__ffs(step) - 1); }
};

// The fetching warps take a share in batches of four tiles. A thread has one token of one of them,
// and loads its slot a batch ahead: the first together with the row's length.
struct Fetcher {
  const Share& share;
  int slot;

  DEVICE static int token() { return threadIdx.x % THREADS / 4; }
  DEVICE u32 entry(u32 start) const { return start + lane() % 4 * share.step + token(); }

  DEVICE explicit Fetcher(const Share& share)
      : share(share), slot(share.rows.slot_at(share.row, entry(share.first))) {}

  DEVICE static void fetch(CacheRows::Token from, bool valid, u32 stage, Exchange& exchange) {
    u8* to = stages + (stage * TILE + token()) * PITCH;
    exchange.skipped[stage][token()] = !valid;
    if (valid) {
      copy_eight_bytes(offset_of(to + SCALES_OFFSET), from.scales, exchange.landed[stage]);
      exchange.landed[stage].arrive_expecting(ROW_BYTES);
      copy_bytes(offset_of(to), from.row, ROW_BYTES, exchange.landed[stage]);
    } else {
      // A skipped token gets zeros, so that no stale NaN meets its probability of zero.
      UNROLL for (int at = 0; at < PITCH; at += 16) *(uint4*)(to + at) = make_uint4(0, 0, 0, 0);
      fence_async();
      exchange.landed[stage].arrive();
    }
  }

  // `tile` counts the block's tiles, over both shares.
  DEVICE void run(u32& tile, Exchange& exchange) {
    for (u32 start = share.first, length = share.length(); start < length;) {
      bool valid = entry(start) < length && share.rows.holds(slot);
      CacheRows::Token from = share.rows.token(valid ? slot : 0);
      slot = share.rows.slot_at(share.row, entry(start + 4 * share.step));
      _Pragma("unroll 1")
      for (int nth = 0; nth < 4 && start < length; ++nth, ++tile, start += share.step) {
        if (tile >= STAGES) exchange.read[tile % STAGES].wait(tile / STAGES - 1);
        if (lane() % 4 == nth) fetch(from, valid, tile % STAGES, exchange);
        __syncwarp();
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(2 * THREADS, RESIDENT)
window_kernel(const __grid_constant__ Arguments a) {
  __shared__ __align__(16) Exchange exchange;
  exchange.init(TILE);
  if (threadIdx.x >= THREADS) {
    keep_registers<40>();
    await_previous();
    Share window(a, false), compressed(a, true);
    Fetcher of_window(window), of_compressed(compressed);
    u32 tile = 0;
    of_window.run(tile, exchange);
    of_compressed.run(tile, exchange);
    await_copies();
  } else {
    take_registers<RESIDENT == 2 ? 216 : 120>();
    await_previous();
    Share window(a, false), compressed(a, true);
    float sink = a.sinks[min(blockIdx.y * HEADS + threadIdx.x % HEADS, a.heads - 1)];
    const u16* q = a.q + own_row(a) * a.q_row_stride;
    Queries queries;
    queries.load<8>(q, a.q_head_stride, q + NOPE_CHANNELS, a.q_head_stride, a.heads);
    queries.narrow_to_fp16();
    if (threadIdx.x < HEADS) exchange.sinks_log2[threadIdx.x] = sink * LOG2_E;
    attend<true>(a, queries, window.tiles() + compressed.tiles(), exchange, own_row(a),
                 own_split(a));
  }
}
