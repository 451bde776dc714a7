// What every block-sparse attention kernel is given, and how it finds a row's blocks in the cache.
#pragma once
#include "../select/slots.cuh"

constexpr float NO_SCORE_YET = -1e30f;  // finite, so that differences of scores are never NaN

// An int32 or int64 tensor of one axis.
struct Integers {
  const void* data;
  i64 stride;
  int is_wide;

  DEVICE i64 operator[](int index) const {
    return is_wide ? ((const i64*)data)[index * stride] : ((const int*)data)[index * stride];
  }
};

// The compiler checks this against `Batch` in attention_batch.py.
struct Batch {
  const u16* q;
  const u8* k_cache;
  const u8* v_cache;
  const int* blocks;
  const int* page_table;
  int* gathered;
  u16* out;
  Integers cu_rows, seq_lens, table_rows;
  i64 q_row_stride, q_head_stride, out_row_stride, out_head_stride;
  i64 k_slot_bytes, k_head_bytes, v_slot_bytes, v_head_bytes;
  i64 blocks_head_stride, blocks_row_stride, table_row_stride;
  int rows, requests, group, selected, block_size;
  int entry_tokens, table_count, table_tokens, cache_slots;
  float scale_log2, v_scale;  // the first is the scores' scale, times log2(e)

  DEVICE const int* blocks_of(int kv_head, int row) const {
    return blocks + kv_head * blocks_head_stride + row * blocks_row_stride;
  }
  DEVICE const u16* query(int row, int head) const {
    return q + row * q_row_stride + head * q_head_stride;
  }
  DEVICE u16* result(int row, int head) const {
    return out + row * out_row_stride + head * out_head_stride;
  }
  DEVICE const u8* key(int kv_head, int slot) const {
    return k_cache + kv_head * k_head_bytes + slot * k_slot_bytes;
  }
  DEVICE const u8* value(int kv_head, int slot) const {
    return v_cache + kv_head * v_head_bytes + slot * v_slot_bytes;
  }
  DEVICE void report(int kv_head, int row, int column, int slot) const {
    if (gathered) gathered[((i64)kv_head * rows + row) * selected + column] = slot;
  }
};

// A selected block in the cache: its first slot, and how many of its tokens the row sees.
struct alignas(8) Span {
  int slot, visible;
};

struct Row {
  int request, position;  // a row that sees nothing has a negative position
  const int* table;

  DEVICE Row(const Batch& b, int row) : request(-1), position(-1), table(b.page_table) {
    int end = 0;
    if (b.cu_rows.data) {
      find_request(b, row, end);
    } else {
      u32 each = (u32)b.rows / b.requests;
      request = row / each, end = (request + 1) * each;
    }
    if (request < 0) return;
    i64 length = b.seq_lens[request], own = b.table_rows.data ? b.table_rows[request] : request;
    if (own < 0 || own >= b.table_count) return;
    position = (int)min(max(length, 0ll), (i64)b.table_tokens) - (end - row);
    table += own * b.table_row_stride;
  }

  DEVICE bool sees(const Batch& b, int block) const {
    return block >= 0 && (i64)block * b.block_size <= position;
  }

  DEVICE Span gather(const Batch& b, int block) const {
    u32 size = b.block_size, token = block * size;
    i64 slot = slot_of(sees(b, block), table, token, b.entry_tokens);
    bool is_cached = (slot >= 0) & (slot + size <= b.cache_slots) & ((u32)slot % size == 0);
    return {is_cached ? (int)slot : -1, is_cached ? (int)min(position - token + 1, size) : 0};
  }

 private:
  // Requests often have equally many rows, and a guess then spares the search's chain of loads.
  DEVICE void find_request(const Batch& b, int row, int& end) {
    if (!b.requests) return;
    int found = min((int)__fdividef((row + 0.5f) * b.requests, b.rows), b.requests - 1);
    i64 first = b.cu_rows[found], next = b.cu_rows[found + 1];
    if (row < first || row >= next) {
      found = 0;
      for (int last = b.requests - 1; found < last;) {
        int middle = (found + last + 1) / 2;
        if (b.cu_rows[middle] <= row) found = middle;
        else last = middle - 1;
      }
      first = b.cu_rows[found], next = b.cu_rows[found + 1];
    }
    if (first <= row && row < next) request = found, end = min(next, (i64)b.rows);
  }
};

// The power of two by which a magnitude must shrink to lie just within fp16's range.
DEVICE int excess_over_fp16(float largest) {
  return max(__float_as_int(largest) >> 23, 15) - 127 - 14;
}

DEVICE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }
