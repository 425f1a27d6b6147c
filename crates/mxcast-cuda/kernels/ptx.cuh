// Every instruction that C++ cannot spell. Where two values share a word, the first is the low
// half.
#pragma once

#include "common.cuh"

namespace ptx {

// Programmatic dependent launch starts a kernel while the one before it drains. This waits for that
// one's results, so every kernel calls it before it touches memory.
INLINE void wait_for_predecessor() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has stored anything. Only the generated stub calls
// this, and only if the next kernel is ours: others may read without waiting.
INLINE void release_successor() {
#if ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks for a sector to be brought into the L2. All writes pass through there, so this may come
// before `wait_for_predecessor`.
INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for any multiple of 16 bytes, which start on 16, in one instruction. It needs sm_90.
INLINE void prefetch(const void* address, u32 bytes) {
#if ARCH >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Receives floats from every thread block of a cluster, in shared memory. It needs sm_90. Unlike a
// barrier of the cluster it orders nothing else, and so does not wait for loads and stores.
template <int ROOM> struct Mailbox {
  u64 barrier;
  float slots[ROOM];

  // Every thread calls `open` and `send`. Those of a block that receives then call `wait`.
  INLINE void open() {
#if ARCH >= 90
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
              address(&barrier))
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // If that is `wanted`, puts `value` into a slot of the block of rank `to`, which must `wait`.
  INLINE void send(bool wanted, u32 to, u32 slot, float value) {
#if ARCH >= 90
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (!wanted) return;
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
        "%1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [done]; }" ::"r"(
            address(slots + slot)),
        "r"(address(&barrier)), "r"(to), "r"(bits(value))
        : "memory");
#endif
  }

  // Returns once `count` slots are filled.
  INLINE void wait(u32 count) {
#if ARCH >= 90
    __syncwarp();
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(&barrier)),
          "r"(4 * count)
          : "memory");
    }
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;"
        "@!done bra again; }" ::"r"(address(&barrier))
        : "memory");
#endif
  }

 private:
  static INLINE u32 address(void* variable) { return u32(__cvta_generic_to_shared(variable)); }
};

// The larger magnitude in each half, skipping NaN. The signs of the result have no meaning.
#if ARCH >= 86
#define MAX_MAGNITUDE(type) asm("max.xorsign.abs." type " %0, %0, %1;" : "+r"(a) : "r"(b))
#else
#define MAX_MAGNITUDE(type) \
  asm("max." type " %0, %1, %2;" : "=r"(a) : "r"(a & 0x7FFF7FFF), "r"(b & 0x7FFF7FFF))
#endif

INLINE u32 max_magnitude_bf16x2(u32 a, u32 b) {
  MAX_MAGNITUDE("bf16x2");
  return a;
}

INLINE u32 max_magnitude_f16x2(u32 a, u32 b) {
  MAX_MAGNITUDE("f16x2");
  return a;
}

INLINE u32 to_bf16x2(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE u32 to_f16x2(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE u32 to_f16x2_truncated(float first, float second) {
  u32 pair;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Limits each half's magnitude to that of a positive `limit`, and keeps its sign, also a NaN's.
INLINE u32 clamp_f16x2(u32 pair, u32 limit) {
#if ARCH >= 86
  asm("min.xorsign.abs.f16x2 %0, %1, %0;" : "+r"(limit) : "r"(pair));
  return limit;
#else
  asm("min.f16x2 %0, %1, %0;" : "+r"(limit) : "r"(pair & 0x7FFF7FFF));
  return limit | pair & 0x80008000;
#endif
}

INLINE float from_f16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// A product whose NaN, as from all arithmetic here, is 0x7FFFFFFF. Callers rely on its sign.
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE float add(float a, float b) { return __fadd_rn(a, b); }

// a * b + c, rounded towards zero.
INLINE float fma_truncated(float a, float b, float c) { return __fmaf_rz(a, b, c); }

// The larger or smaller of a magnitude and a positive `limit`, with the value's sign. NaN loses.
#if ARCH >= 86
#define LIMIT(which) asm(#which ".xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit))
#else
#define LIMIT(which) value = copysignf(f##which##f(fabsf(value), limit), value)
#endif

INLINE float max_magnitude(float value, float limit) {
  LIMIT(max);
  return value;
}

INLINE float min_magnitude(float value, float limit) {
  LIMIT(min);
  return value;
}

struct Product {
  u32 low, high;
};

// One instruction. Spelled in C++, it gets 64-bit additions too.
INLINE Product multiply_wide(u32 a, u32 b) {
  Product product;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
}

// These two are good to about an ulp, and flush subnormals.
INLINE float exp2_approximate(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal_approximate(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Picks four of the eight bytes by the low four nibbles of `selector`. A nibble whose top bit is
// set gives copies of the byte's sign, which __byte_perm does not offer.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// One half in both places. The compiler folds this into the multiplication that follows.
INLINE u32 half_twice(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// These four keep subnormals.
INLINE u32 add_bf16x2(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3F803F80), "r"(b));
  return a;
}

INLINE u32 add_f16x2(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 multiply_bf16x2(u32 a, u32 b) {
#if ARCH >= 90
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
#endif
  return a;
}

INLINE u32 multiply_f16x2(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Loads 16 bytes that are read once, past the L1, and has the L2 fetch their neighbours.
INLINE void load_streaming(u32* words, const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// A warp adds a 16 x 16 matrix times a 16 x 8 one to `sums`. Lane 4g + t has, of `a`, pair t of
// rows g and g + 8 and then pair t + 4 of both; of `b`, pairs t and t + 4 of column g; and of
// `sums`, columns 2t and 2t + 1 of row g and then of row g + 8.
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

INLINE void mma_bf16(float (&sums)[4], const u32 (&a)[4], const u32* b) { MMA("bf16"); }
INLINE void mma_f16(float (&sums)[4], const u32 (&a)[4], const u32* b) { MMA("f16"); }

// With HAS_FP8.
INLINE u16 to_e4m3x2(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

// With HAS_FP8.
INLINE u16 to_e5m2x2(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

// With HAS_FP8.
INLINE u32 e4m3x2_to_f16x2(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// With HAS_FP4.
INLINE u32 to_e2m1x2(float first, float second) {
  u32 pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(second), "f"(first));
  return pair;
}

// With HAS_E8M0.
INLINE u32 to_e8m0_rounding_up(float value) {
  u16 pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(value));
  return pair;
}

}  // namespace ptx
