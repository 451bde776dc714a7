// What the two kernels of block selection share: their arguments, which blocks compete for a row,
// and how scores lie in the scratch memory. selection_hopper.py adds RUN and TILE_KEYS.
//
// POOLED chooses Qwen's rule, or else MiniMax-M3's. FEW_ROWS is for decode, where every instruction
// before the first load counts: there is no `cu_rows` or `positions`, and a request is one group.
//
// A query is one selection: a head of a row, or with pooled keys all its heads. Its scores are kept
// as unsigned integers that order as the scores do. With pooled keys the largest of each run of 16
// scores follows them, so that the search can leave most runs unread.
#pragma once
#include "hopper.cuh"

static_assert(RUN == 16, "four threads each store four scores of a run");

// A tensor of int32 or int64, or none.
struct Integers {
  const int* words;
  i64 word_stride;
  int is_wide;

  // Values end at -1 and at 2^30, far beyond every limit.
  DEVICE int operator[](int index) const {
    const int* own = words + index * word_stride;
    int low = own[0], high = is_wide ? own[1] : low >> 31;
    return high < 0 ? -1 : high ? 1 << 30 : (int)min((u32)low, 1u << 30);
  }

  // The L2 cache is coherent, so this may come before `await_previous`.
  DEVICE void prefetch(int index) const {
    if (words) asm volatile("prefetch.global.L2 [%0];" :: "l"(words + index * word_stride));
  }
};

// A decode step waits for a chain of divisions, so the host turns each into a product.
struct Divisor {
  int value, multiplier, shift;
};

// These take any dividend that is not negative.
DEVICE int operator/(int dividend, const Divisor& divisor) {
  return (u64)(u32)dividend * (u32)divisor.multiplier >> divisor.shift;
}
DEVICE int operator%(int dividend, const Divisor& divisor) {
  return dividend - dividend / divisor * divisor.value;
}

// The compiler checks this against `_Arguments` in selection_hopper.py.
struct Arguments {
  const u8* q;
  const int* page_table;
  u32* scores;
  int* out;
  Integers cu_rows, seq_lens, positions, table_rows;
  i64 q_row_bytes, q_head_bytes, table_row_stride, out_head_stride, out_row_stride;
  Divisor request_rows, request_groups;  // without `cu_rows`
  Divisor row_queries, group_rows, scoring_blocks, searching_quads;
  Divisor block_size, page_keys, tile_copies;
  int first_row, end_row;  // of the slice that this launch takes
  int rows, requests, table_count, table_tokens, token_table, page_size, cache_keys;
  int k, first_blocks, last_blocks, unforced;  // the last three make up k
  int query_words, maxima_offset;
};

DEVICE int ceil_div(u32 count, u32 size) { return (count + size - 1) / size; }

// Return the last index below `count` at which a rising `value` is at most `bound`, or else 0.
template <class Value>
DEVICE int last_at_most(int bound, int count, Value value) {
  int low = 0;
  ROLLED while (count > 1) {
    int half = count / 2;
    if (value(low + half) <= bound) low += half;
    count -= half;
  }
  return low;
}

DEVICE bool has_bounds(const Arguments& a) { return !FEW_ROWS && a.cu_rows.words; }
DEVICE bool has_positions(const Arguments& a) { return !FEW_ROWS && a.positions.words; }

DEVICE int first_row_of(const Arguments& a, int request) {
  if (!has_bounds(a)) return request * a.request_rows.value;
  return min(max(a.cu_rows[request], 0), a.rows);
}

struct Request {
  int first_row, end_row, length;

  DEVICE Request(const Arguments& a, int index)
      : first_row(first_row_of(a, index)), end_row(first_row_of(a, index + 1)),
        length(min(a.seq_lens[index], a.table_tokens)) {}

  // The tokens that one of its rows sees.
  DEVICE int tokens(const Arguments& a, int row) const {
    int seen = has_positions(a) ? min(a.positions[row] + 1, length) : length - (end_row - 1 - row);
    return max(seen, 0);
  }
};

// The blocks that a row with so many tokens selects from.
DEVICE int blocks_in(const Arguments& a, int tokens) {
  return POOLED ? tokens / a.block_size : ceil_div(tokens, TILE_KEYS);
}

// How many of those compete, from `first_blocks` on. It is 0 where scores would decide nothing.
DEVICE int candidates_among(const Arguments& a, int blocks) {
  return blocks > a.k && a.unforced ? blocks - a.k + a.unforced : 0;
}

// Within a run, scores lie as the tensor cores leave them: 0 1 8 9, 2 3 10 11, and so on.
DEVICE constexpr int place_of(int index) {
  return index & ~(RUN - 2) | (index & 6) << 1 | (index & 8) >> 2;
}

// Return the sum of `own` over earlier threads, and set `total` to that over all `threads`.
// Another barrier must come before `warp_sums` is written again.
DEVICE u32 sum_before(u32 own, int threads, u32* warp_sums, u32& total) {
  u32 through = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    if (u32 earlier = __shfl_up_sync(ALL_LANES, through, distance); lane() >= distance)
      through += earlier;
  if (lane() == 31) warp_sums[warp()] = through;
  __syncthreads();
  u32 of_warp = 32 * lane() < threads ? warp_sums[lane()] : 0;
  total = __reduce_add_sync(ALL_LANES, of_warp);
  return through - own + __reduce_add_sync(ALL_LANES, lane() < warp() ? of_warp : 0);
}
