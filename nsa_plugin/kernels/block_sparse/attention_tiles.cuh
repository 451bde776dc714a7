// Tiles of tokens in shared memory, as bf16 and in the layout that WGMMA reads: boxes of 64
// channels, with each token's pieces of 16 bytes swizzled. Two warpgroups fill a tile together.
#pragma once
#include "warpgroup.cuh"

constexpr int THREADS = 256, BOX_ROW_BYTES = 128, BOXES = WIDTH / 64;

// Eight neighbouring threads move a token, so a pass of all threads moves 32.
DEVICE int token_of_pass(int pass) { return 32 * pass + threadIdx.x / 8; }

DEVICE uint4 bf16_of_fp8(u32 first, u32 second) {
  u32 pairs[4];
  widen_fp8(first, pairs[0], pairs[1]);
  widen_fp8(second, pairs[2], pairs[3]);
  UNROLL for (u32& pair : pairs) {
    float2 values = unpack_fp16(pair);
    pair = pack_bf16(values.x, values.y);
  }
  return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

template <int LENGTH>
struct alignas(1024) Tile {
  static constexpr int BOX = LENGTH * BOX_ROW_BYTES;
  u8 bytes[BOXES * BOX];

  DEVICE u8* piece(int token, int box, int index) {
    return bytes + box * BOX + token * BOX_ROW_BYTES + (index ^ token % 8) * 16;
  }

  // Eight threads start copying a bf16 token, or zeros in its place.
  DEVICE void copy(int token, bool is_wanted, const void* from) {
    int index = threadIdx.x % 8;
    UNROLL for (int box = 0; box < BOXES; ++box)
      copy_sixteen_bytes_or_zeros(is_wanted, offset_of(piece(token, box, index)),
                                  (const u8*)from + box * BOX_ROW_BYTES + 16 * index);
  }

  // As an operand: 16 channels of the tokens from `first` on.
  DEVICE u64 channels(int step, int first = 0) const {
    return operand_at(offset_of(bytes) + first * BOX_ROW_BYTES)
           + (step / 4 * BOX + step % 4 * 32) / 16;
  }

  // As an operand: 128 channels of 16 tokens.
  DEVICE u64 tokens(int step, int half = 0) const {
    return operand_at(offset_of(bytes), BOX) + (2 * half * BOX + 16 * step * BOX_ROW_BYTES) / 16;
  }
};

// A tile on its way from the cache. FP8 passes through registers, where it widens exactly.
template <int LENGTH>
struct Transfer {
  static constexpr int PASSES = LENGTH / 32, RUNS = WIDTH / 128;
  uint4 codes[PASSES][RUNS];

  // A token that is not wanted becomes zeros, since NaN would survive a probability of zero.
  DEVICE void start(Tile<LENGTH>& to, int pass, bool is_wanted, const u8* from) {
    if (!FP8) to.copy(token_of_pass(pass), is_wanted, from);
    else UNROLL for (int run = 0; run < RUNS; ++run)
      codes[pass][run] = is_wanted ? __ldcg((const uint4*)from + 8 * run + threadIdx.x % 8)
                                   : make_uint4(0, 0, 0, 0);
  }

  DEVICE void finish(Tile<LENGTH>& to) {
    // A token's threads fill two boxes. Those of the second begin with their odd piece, so that no
    // two of them meet in a bank.
    int second = threadIdx.x / 4 % 2, even = threadIdx.x % 4 * 2;
    if (FP8) UNROLL for (int pass = 0; pass < PASSES; ++pass)
      UNROLL for (int run = 0; run < RUNS; ++run) UNROLL for (int turn = 0; turn < 2; ++turn) {
        uint4 own = codes[pass][run];
        int odd = turn ^ second;
        *(uint4*)to.piece(token_of_pass(pass), 2 * run + second, even + odd) =
            bf16_of_fp8(odd ? own.z : own.x, odd ? own.w : own.y);
      }
  }
};

// After this, the tensor cores see all that the thread block has copied or stored.
DEVICE void publish_tiles() {
  await_copies();
  fence_async();
  __syncthreads();
}

DEVICE int warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }
