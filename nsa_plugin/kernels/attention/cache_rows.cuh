// One of DeepSeek-V4's paged caches, and each query row's slots in it.
#pragma once
#include "hopper.cuh"

static_assert(SCALES_END_PAGE && SCALE_BYTES == 8 && GROUP_CHANNELS == 64 && NOPE_CHANNELS == 448,
              "a token has seven exponents and a spare byte, at the end of its page");

// The compiler checks this against `Packed` in cache_rows.py.
struct CacheRows {
  const u8* cache;
  const int* slots;
  const int* lengths;  // or null
  i64 page_stride, slots_row_stride;
  int page_size, cache_slots, width;

  struct Token {
    const u8 *row, *scales;
  };

  // These are two steps, so that other loads can start before the first one's has landed.
  DEVICE int given_length(i64 row) const { return lengths ? lengths[row] : width; }
  DEVICE u32 clamped(int length) const { return min(max(length, 0), width); }

  // This does not wait for the row's length, so the caller must apply it.
  DEVICE int slot_at(i64 row, u32 entry) const {
    return entry < (u32)width ? slots[row * slots_row_stride + entry] : -1;
  }

  DEVICE bool holds(int slot) const { return (u32)slot < (u32)cache_slots; }

  DEVICE Token token(u32 slot) const {
    const u8* page = cache + slot / page_size * page_stride;
    i64 nth = slot % page_size;
    return {page + nth * ROW_BYTES, page + (i64)page_size * ROW_BYTES + nth * SCALE_BYTES};
  }
};
