// Hopper's instructions as functions. NVRTC has no toolkit headers, so this file stands alone.
// Shared memory is addressed by its 32-bit offset, as the instructions take it.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Numbers

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// max(x, 0), which keeps NaN.
DEVICE float positive_part(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// Each bit comes from `set` where the mask has it, and otherwise from `clear`.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_fp16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

DEVICE float2 unpack_fp16(u32 pair) {
  float2 values;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

DEVICE u32 multiply_fp16(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Each value's magnitude becomes at most the limit's, and NaN becomes the limit.
DEVICE u32 limit_bf16(u32 pair, u32 limits) {
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  return pair;
}

// Four e4m3 values become two pairs of bf16 that are 2^120 times too small, and NaN counts as 480.
// Each byte is extended by its sign, and moved to where its fraction lines up with bf16's.
DEVICE void spread_fp8(u32 bytes, u32& low, u32& high) {
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(low) : "r"(bytes));
  asm("prmt.b32 %0, %1, 0, 0xb3a2;" : "=r"(high) : "r"(bytes));
  low = low << 4 & 0x87f087f0, high = high << 4 & 0x87f087f0;
}

// Four e4m3 values become two pairs of fp16, exactly.
DEVICE void widen_fp8(u32 bytes, u32& low, u32& high) {
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
      : "=r"(low), "=r"(high) : "r"(bytes));
}

// Over each run of LANES neighbouring lanes.
template <int LANES>
DEVICE float lanes_max(float value) {
  UNROLL for (int step = 1; step < LANES; step *= 2)
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

template <int LANES>
DEVICE float lanes_sum(float value) {
  UNROLL for (int step = 1; step < LANES; step *= 2)
    value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// Programmatic dependent launch (PDL): a kernel may start while the one before it drains, and must
// call this before it touches global memory.
DEVICE void await_previous() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int EACH>
DEVICE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(EACH)); }

template <int EACH>
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(EACH)); }

// Barriers in shared memory (mbarriers), which count arrivals and copied bytes

DEVICE u32 offset_of(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// Orders this thread's accesses to shared memory before the TMA's and the tensor cores'.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(offset_of(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(offset_of(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(offset_of(this)), "r"(bytes) : "memory");
  }
  // Wait until the barrier has completed for the (round + 1)th time.
  DEVICE void wait(int round) {
    asm volatile("{ .reg .pred done; again:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 :: "r"(offset_of(this)), "r"(round & 1) : "memory");
  }
};

// An asynchronous copy (cp.async) too small for the TMA. The barrier waits for it, provided that
// this thread arrives afterwards.
DEVICE void copy_eight_bytes(u32 to, const void* from, Barrier& landed) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
               "cp.async.mbarrier.arrive.shared::cta.b64 [%2];"
               :: "r"(to), "l"(from), "r"(offset_of(&landed)) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Such copies can also be awaited in the batches in which their thread committed them.
DEVICE void copy_sixteen_bytes_if(bool is_wanted, u32 to, const void* from) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
               "@wanted cp.async.cg.shared.global [%0], [%1], 16; }"
               :: "r"(to), "l"(from), "r"((int)is_wanted) : "memory");
}

// Where the bytes are not wanted, this reads nothing and writes zeros.
DEVICE void copy_sixteen_bytes_or_zeros(bool is_wanted, u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(to), "l"(from), "r"(is_wanted ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void await_committed_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(STILL_RUNNING) : "memory");
}

// The tensor memory accelerator (TMA). A `TileMap` is the driver's CUtensorMap.

struct alignas(64) TileMap {
  u8 opaque[128];
};

DEVICE void copy_bytes(u32 to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];"
               :: "r"(to), "l"(from), "r"(bytes), "r"(offset_of(&landed)) : "memory");
}

// From shared to global memory. The thread that starts such copies is the one that can await them.
DEVICE void copy_bytes_out(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               "cp.async.bulk.commit_group;"
               :: "l"(to), "r"(from), "r"(bytes) : "memory");
}

// Afterwards their shared memory may be reused, though they may not have arrived yet.
DEVICE void await_outgoing_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void await_outgoing_copies() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void copy_tile(u32 to, const TileMap& map, int channel, int head, int token,
                      Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(to), "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(offset_of(&landed))
               : "memory");
}

// Bring a tile into the L2 cache.
DEVICE void prefetch_tile(const TileMap& map, int channel, int head, int token) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(&map), "r"(channel), "r"(head), "r"(token) : "memory");
}

// Clusters

// The barrier counts the threads that have not exited.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync() { cluster_arrive(), cluster_wait(); }

// Cheaper than `cluster_sync`, where blocks wrote only to their own shared memory.
DEVICE void cluster_share() {
#if NVRTC_VERSION < 1208  // it lacks this fence
  cluster_sync();
#else
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;"
               "barrier.cluster.wait;" ::: "memory");
#endif
}

// Keeps a block, and so its shared memory, alive until the whole cluster has finished reading.
DEVICE void cluster_leave() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
DEVICE T* in_block(T* shared, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

DEVICE void add_in_block(int* shared, int rank, int amount) {
  asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "red.relaxed.cluster.shared::cluster.add.s32 [remote], %2; }"
               :: "r"(offset_of(shared)), "r"(rank), "r"(amount) : "memory");
}

// A warp's matrix instructions (MMA)

// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

DEVICE void load_transposed(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

DEVICE void store_matrices(u32 row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}

// One 8 x 8 matrix of 16-bit values, in registers.
DEVICE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]
#define WARP_PRODUCT(name, type)                                                     \
  DEVICE void name(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));             \
  }
WARP_PRODUCT(product_bf16, "bf16")
WARP_PRODUCT(product_fp16, "f16")
