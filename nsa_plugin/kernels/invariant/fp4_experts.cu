// The experts' product for MXFP4 weights in Marlin's layout, with each sum in one order.
//
// ROWS (the routes in a block), TILES (of 64 columns), DEPTH (the channels in a stage) and STAGES
// choose a variant. fp4_experts.py adds LAUNCH_SHARED_BYTES.
//
// A thread block multiplies one block of routes by some columns of its expert's weights. Every sum
// runs through all channels in order, 16 to an instruction, so no variant changes a bit. Weights are
// the instruction's 16 rows, and are widened in registers. Routes are its 8 columns.
#include "hopper.cuh"

constexpr int THREADS = 128, COLUMNS = 64 * TILES;
constexpr int STEP_CHANNELS = 16, GROUP_CHANNELS = 32;  // of an instruction, and of a scale
constexpr int STEPS = DEPTH / STEP_CHANNELS, GROUPS = DEPTH / GROUP_CHANNELS;
constexpr int ROW_COPIES = DEPTH / 8, X_COPIES = (ROWS * ROW_COPIES + THREADS - 1) / THREADS;
// A code's bits, put into a bf16, stand for 2^-126 of its value. The scales make up for this much,
// and the finished sums for the rest.
constexpr int SCALE_EXPONENT = 100;

static_assert(ROWS % 8 == 0 && ROWS <= THREADS, "an instruction takes 8 routes");
static_assert(TILES == 1 || TILES == 2 || TILES == 4, "a warp's words of a step are neighbours");
static_assert(DEPTH % 64 == 0 && STAGES >= 2, "all threads copy equally many words");

struct Arguments {
  const u16* x;
  const u32* words;
  const u8* scales;
  const int* order;
  const int* block_experts;
  const int* length;
  const float* gains;  // or null
  u16* out;
  int routes, routes_per_row, experts, columns, depth;
};

// Rows are padded, so that eight of them lie in different banks.
struct alignas(16) Stage {
  u32 words[STEPS][TILES][32][4];
  u8 scales[GROUPS][TILES][64];
  u16 x[ROWS][DEPTH + 8];
};

struct alignas(16) Shared {
  union {
    Stage stages[STAGES];
    u16 out[ROWS][COLUMNS + 8];
  };
  int routes[ROWS];  // -1 for padding
  float gains[ROWS];
};
static_assert(sizeof(Shared) == LAUNCH_SHARED_BYTES && sizeof(Shared) <= SHARED_BYTES_LIMIT);

struct alignas(4 * TILES) Words {
  u32 of_strip[TILES];
};

// Where a thread block's stages come from.
struct Sources {
  const u32* words;
  const u8* scales;
  const u16* x[X_COPIES];  // this thread's, or null
  int columns;

  DEVICE void copy(Stage& to, int stage) const {
    UNROLL for (int i = 0; i < STEPS * TILES * 32 / THREADS; ++i) {
      const int piece = threadIdx.x + i * THREADS, step = piece / (TILES * 32);
      const u32* from = words + (stage * STEPS + step) * 2 * columns + piece % (TILES * 32) * 4;
      copy_sixteen_bytes_if(true, offset_of(to.words) + 16 * piece, from);
    }
    static_assert(GROUPS * TILES * 4 <= THREADS, "a thread copies at most 16 scales");
    const int group = threadIdx.x / (TILES * 4);
    copy_sixteen_bytes_if(group < GROUPS, offset_of(to.scales) + 16 * threadIdx.x,
                          scales + (stage * GROUPS + group) * columns + threadIdx.x % (TILES * 4) * 16);
    UNROLL for (int i = 0; i < X_COPIES; ++i) {
      const int piece = threadIdx.x + i * THREADS;
      const u32 place = piece / ROW_COPIES * sizeof(to.x[0]) + piece % ROW_COPIES * 16;
      copy_sixteen_bytes_if(x[i] != nullptr, offset_of(to.x) + place, x[i] + stage * DEPTH);
    }
  }
};

// A word has a thread's eight codes of a strip of 16 columns, in the order of the instruction.
// `scales` has those of its two columns, each twice.
DEVICE void widen(u32 (&weights)[4], u32 word, const u32 (&scales)[2]) {
  UNROLL for (int column = 0; column < 2; ++column) {
    const u32 codes = word >> 8 * column;
    // Each product has a code at bits 6 and 12 of either half. The upper copy gives the sign.
    const u32 early = (codes & 0x000f000f) * 0x1040 & 0x81c081c0;
    const u32 late = (codes & 0x00f000f0) * 0x0104 & 0x81c081c0;
    weights[column] = multiply_bf16(early, scales[column]);
    weights[column + 2] = multiply_bf16(late, scales[column]);
  }
}

// A warp has TILES neighbouring strips of the 4 * TILES.
DEVICE void multiply(float (&sums)[TILES][ROWS / 8][4], const Stage& stage) {
  const int tile = warp() * TILES / 4, first_strip = warp() * TILES % 4;
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    u32 weights[2][TILES][4];
    const Words words[2] = {*(const Words*)&stage.words[2 * group][tile][lane()][first_strip],
                            *(const Words*)&stage.words[2 * group + 1][tile][lane()][first_strip]};
    UNROLL for (int i = 0; i < TILES; ++i) {
      // Four bytes have the scales of two strips: those of their first columns, then of their second.
      const int strip = first_strip + i;
      const u32 bytes = *(const u32*)&stage.scales[group][tile][lane() / 4 * 8 + strip / 2 * 4];
      const u32 both = multiply_bf16((bytes >> strip % 2 * 8 & 0x00ff00ff) << 7,
                                     (127 + SCALE_EXPONENT) * 0x00800080u);
      const u32 scales[2] = {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)};
      UNROLL for (int step = 0; step < 2; ++step)
        widen(weights[step][i], words[step].of_strip[i], scales);
    }
    UNROLL for (int eight = 0; eight < ROWS / 8; ++eight) {
      u32 x[4];
      load_matrices(x, offset_of(&stage.x[8 * eight + lane() % 8][32 * group + lane() / 8 * 8]));
      UNROLL for (int step = 0; step < 2; ++step)
        UNROLL for (int i = 0; i < TILES; ++i)
          product_bf16(sums[i][eight], weights[step][i], x[2 * step], x[2 * step + 1]);
    }
  }
}

// The sums are turned round in shared memory, so that each route's leave as one run of bytes.
DEVICE void store(const float (&sums)[TILES][ROWS / 8][4], Shared& shared, u16* out, int columns) {
  UNROLL for (int eight = 0; eight < ROWS / 8; ++eight) {
    const float* gain = &shared.gains[8 * eight + lane() % 4 * 2];
    UNROLL for (int i = 0; i < TILES; ++i) {
      const float(&sum)[4] = sums[i][eight];
      const int column = 16 * (warp() * TILES + i) + lane() / 8 % 2 * 8;
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   :: "r"(offset_of(&shared.out[8 * eight + lane() % 8][column])),
                      "r"(pack_bf16(sum[0] * gain[0], sum[1] * gain[1])),
                      "r"(pack_bf16(sum[2] * gain[0], sum[3] * gain[1])) : "memory");
    }
  }
  __syncthreads();
  for (int piece = threadIdx.x; piece < ROWS * COLUMNS / 8; piece += THREADS) {
    const int row = piece / (COLUMNS / 8), column = piece % (COLUMNS / 8) * 8;
    const i64 route = shared.routes[row];
    if (route >= 0) *(uint4*)&out[route * columns + column] = *(uint4*)&shared.out[row][column];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fp4_experts_kernel(const Arguments args) {
  extern __shared__ uint4 memory[];
  Shared& shared = *(Shared*)memory;
  const int block = blockIdx.x / (args.columns / COLUMNS);
  const int first_column = blockIdx.x % (args.columns / COLUMNS) * COLUMNS;
  await_previous();
  const int length = *args.length, expert = args.block_experts[block];
  const int route = threadIdx.x < ROWS ? args.order[block * ROWS + threadIdx.x] : -1;
  if (block * ROWS >= length) return;
  const bool is_real = (u32)route < (u32)args.routes;
  if (threadIdx.x < ROWS) shared.routes[threadIdx.x] = is_real ? route : -1;
  const float gain = is_real && args.gains ? args.gains[route] : 1.f;
  __syncthreads();

  const i64 first_weight = (i64)expert * args.depth * args.columns;
  Sources sources = {args.words + first_weight / 8 + 2 * first_column,
                     args.scales + first_weight / GROUP_CHANNELS + first_column, {}, args.columns};
  UNROLL for (int i = 0; i < X_COPIES; ++i) {
    const int piece = threadIdx.x + i * THREADS, row = piece / ROW_COPIES;
    const int own = row < ROWS ? shared.routes[row] : -1;
    if (own >= 0)
      sources.x[i] = args.x + (i64)(own / args.routes_per_row) * args.depth + piece % ROW_COPIES * 8;
  }

  float sums[TILES][ROWS / 8][4] = {};
  const int stages = (u32)expert < (u32)args.experts ? args.depth / DEPTH : 0;
  UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) {
    if (stage < stages) sources.copy(shared.stages[stage], stage);
    commit_copies();
  }
  ROLLED for (int stage = 0; stage < stages; ++stage) {
    await_committed_copies<STAGES - 2>();
    __syncthreads();  // this stage has landed, and all warps have left the one before
    const int next = stage + STAGES - 1;
    if (next < stages) sources.copy(shared.stages[next % STAGES], next);
    commit_copies();
    multiply(sums, shared.stages[stage % STAGES]);
  }
  if (threadIdx.x < ROWS) shared.gains[threadIdx.x] = gain * power_of_two(126 - SCALE_EXPONENT);
  __syncthreads();
  store(sums, shared, args.out + first_column, args.columns);
}
