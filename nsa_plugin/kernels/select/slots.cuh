// Page gathering for the CUDA kernels that fuse it. This is `slots_of` of slots.py.
#pragma once
#include "hopper.cuh"

// The slot of a token by one row of a page table, which must reach that far. A token that is not
// wanted, or whose page is negative, gets a negative slot. Nothing branches, so look-ups overlap.
DEVICE i64 slot_of(bool is_wanted, const int* table, u32 token, u32 page_size) {
  u32 entry = token / page_size;
  int page = is_wanted ? table[entry] : -1;
  return (i64)page * page_size + (token - entry * page_size);
}
