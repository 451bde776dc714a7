// WGMMA, the asynchronous bf16 matrix instructions of a warpgroup: four warps, 64 rows, 16 deep.
// Of a result with N columns, a thread holds N / 2 values. Value i is in row
// 16 * warp + lane / 4 + 8 * (i / 2 % 2), and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once
#include "hopper.cuh"

// An operand in shared memory is a row of boxes, each with rows of 64 channels and swizzled as the
// TMA leaves it. `box_bytes` matters only where one instruction spans two boxes.
DEVICE u64 operand_at(u32 offset, u32 box_bytes = 16) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024;
  return SWIZZLE_128 | (EIGHT_ROWS >> 4) << 32 | (box_bytes >> 4) << 16 | offset >> 4;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving uses of a result across the wait for it.
template <int N>
DEVICE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}

#define SUMS_4(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(c, i) SUMS_4(c, i), SUMS_4(c, i + 4), SUMS_4(c, i + 8), SUMS_4(c, i + 12)
#define SUMS_32(c, i) SUMS_16(c, i), SUMS_16(c, i + 16)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 \
  NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                      \
  NAMES_32 ", "                                                                       \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// c = a b^T, or with `add`, c += a b^T. Both are in shared memory, and b has 64 or 128 rows.
DEVICE void product_transposed(float (&c)[32], u64 a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
               " {" NAMES_32 "}, %32, %33, add, 1, 1, 0, 0; }"
               : SUMS_32(c, 0) : "l"(a), "l"(b), "r"((int)add));
}

DEVICE void product_transposed(float (&c)[64], u64 a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
               " {" NAMES_64 "}, %64, %65, add, 1, 1, 0, 0; }"
               : SUMS_32(c, 0), SUMS_32(c, 32) : "l"(a), "l"(b), "r"((int)add));
}

// The same, with a in registers. b has 32, 64 or 128 rows.
#define PRODUCT_FROM_REGISTERS(values, shape, names, a_and_b, add_name, ...)                    \
  DEVICE void product_transposed(float (&c)[values], const u32 (&a)[4], u64 b, bool add) {      \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_name ", 0;"                          \
                 "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16"                         \
                 " {" names "}, " a_and_b ", add, 1, 1, 0; }"                                   \
                 : __VA_ARGS__                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add));          \
  }
PRODUCT_FROM_REGISTERS(16, "m64n32k16", NAMES_16, "{%16, %17, %18, %19}, %20", "%21", SUMS_16(c, 0))
PRODUCT_FROM_REGISTERS(32, "m64n64k16", NAMES_32, "{%32, %33, %34, %35}, %36", "%37", SUMS_32(c, 0))
PRODUCT_FROM_REGISTERS(64, "m64n128k16", NAMES_64, "{%64, %65, %66, %67}, %68", "%69",
                       SUMS_32(c, 0), SUMS_32(c, 32))

// c += a b, with a in registers, and b's 16 rows of 128 channels in shared memory.
DEVICE void add_product(float (&c)[64], const u32 (&a)[4], u64 b) {
  asm volatile("{ .reg .pred add; setp.eq.b32 add, 0, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
               " {" NAMES_64 "}, {%64, %65, %66, %67}, %68, add, 1, 1, 1; }"
               : SUMS_32(c, 0), SUMS_32(c, 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The same, with a in shared memory too.
DEVICE void add_product(float (&c)[64], u64 a, u64 b) {
  asm volatile("{ .reg .pred add; setp.eq.b32 add, 0, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
               " {" NAMES_64 "}, %64, %65, add, 1, 1, 0, 1; }"
               : SUMS_32(c, 0), SUMS_32(c, 32) : "l"(a), "l"(b));
}
