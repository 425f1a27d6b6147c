// The kernels' ptx.cuh in plain C++, for the emulator. It is written from the definitions of the
// instructions, and shares no arithmetic with the kernels.
#pragma once

#include "common.cuh"

namespace ptx {

// The code of the magnitude nearest to |value|, ties to even, and at most `limit`.
static __attribute__((noinline)) u32 nearest(float value, int fraction_bits, int bias, u32 limit) {
  if (__builtin_isinf(value)) return limit;
  double magnitude = __builtin_fabs(value);
  int exponent = magnitude == 0 ? 1 - bias : __builtin_ilogb(magnitude);
  if (exponent < 1 - bias) exponent = 1 - bias;
  u32 steps = u32(__builtin_rint(__builtin_ldexp(magnitude, fraction_bits - exponent)));
  u32 code = (u32(exponent + bias - 1) << fraction_bits) + steps;
  return code < limit ? code : limit;
}

static float magnitude_of(u32 code, int fraction_bits, int bias) {
  int field = code >> fraction_bits, fraction = code & ((1 << fraction_bits) - 1);
  int steps = field ? fraction + (1 << fraction_bits) : fraction;
  return float(__builtin_ldexp(steps, (field ? field : 1) - bias - fraction_bits));
}

template <int WIDTH, int FRACTION_BITS, int BIAS, u32 LIMIT>
u32 convert(float first, float second) {
  auto one = [](float value) -> u32 {
    if (value != value) return (1u << (WIDTH - 1)) - 1;
    return nearest(value, FRACTION_BITS, BIAS, LIMIT) | bits(value) >> 31 << (WIDTH - 1);
  };
  return one(first) | one(second) << WIDTH;
}

// The signs are set, so that code which relies on them fails here too.
static u32 max_magnitude(u32 a, u32 b, u32 infinity) {
  auto one = [=](u32 x, u32 y) { return x > infinity ? y : y > infinity || x > y ? x : y; };
  return one(a & 0x7FFF, b & 0x7FFF) | one(a >> 16 & 0x7FFF, b >> 16 & 0x7FFF) << 16 | 0x80008000;
}

inline void wait_for_predecessor() {}
inline void release_successor() { simt::release_successor(); }
// The fake devices have no clusters.
template <int ROOM> struct Mailbox {
  float slots[ROOM];
  void open() { __builtin_trap(); }
  void send(bool, u32, u32, float) { __builtin_trap(); }
  void wait(u32) { __builtin_trap(); }
};
inline void prefetch(const void* address) { (void)*static_cast<const volatile u8*>(address); }
inline void prefetch(const void* address, u32 bytes) {
  for (u32 i = 0; i < bytes; i += 16) (void)static_cast<const volatile uint4*>(address)[i / 16].x;
}
inline u32 max_magnitude_bf16x2(u32 a, u32 b) { return max_magnitude(a, b, 0x7F80); }
inline u32 max_magnitude_f16x2(u32 a, u32 b) { return max_magnitude(a, b, 0x7C00); }
inline u32 to_bf16x2(float a, float b) { return convert<16, 7, 127, 0x7F80>(a, b); }
inline u32 to_f16x2(float a, float b) { return convert<16, 10, 15, 0x7C00>(a, b); }
inline u16 to_e4m3x2(float a, float b) { return convert<8, 3, 7, 0x7E>(a, b); }
inline u16 to_e5m2x2(float a, float b) { return convert<8, 2, 15, 0x7B>(a, b); }
inline float exp2_approximate(float x) { return __builtin_exp2f(x); }
inline float reciprocal_approximate(float x) { return 1.0f / x; }

// A GPU's arithmetic gives one NaN; a CPU's keeps the operand's sign and payload.
inline float multiply(float a, float b) { return a * b == a * b ? a * b : from_bits(0x7FFFFFFF); }
inline float add(float a, float b) { return multiply(a + b, 1); }

inline float from_f16(u16 half) {
  u32 code = half & 0x7FFF;
  if (code > 0x7C00) return from_bits(0x7FFFFFFF);
  float magnitude = code == 0x7C00 ? __builtin_inff() : magnitude_of(code, 10, 15);
  return half >> 15 ? -magnitude : magnitude;
}

inline u32 e4m3x2_to_f16x2(u16 pair) {
  auto one = [](u32 code) {
    float magnitude = (code & 0x7F) == 0x7F ? __builtin_nanf("") : magnitude_of(code & 0x7F, 3, 7);
    return code & 0x80 ? -magnitude : magnitude;
  };
  return to_f16x2(one(pair & 0xFF), one(pair >> 8));
}

inline u32 to_f16x2_truncated(float a, float b) {
  auto one = [](float value) {
    u32 half = to_f16x2(value, 0);
    return __builtin_fabsf(from_f16(half)) > __builtin_fabsf(value) ? half - 1 : half;
  };
  return one(a) | one(b) << 16;
}

inline u32 clamp_f16x2(u32 pair, u32 limit) {
  auto one = [](u32 x, u32 most) { return (x & 0x8000) | min(x & 0x7FFF, most); };
  return one(pair, limit & 0xFFFF) | one(pair >> 16, limit >> 16) << 16;
}

// For sums that a double holds.
inline float fma_truncated(float a, float b, float c) {
  double sum = double(a) * b + c;
  return __builtin_fabs(float(sum)) > __builtin_fabs(sum) ? from_bits(bits(sum) - 1) : sum;
}

inline float max_magnitude(float value, float limit) {
  return __builtin_fabsf(value) > limit ? value : __builtin_copysignf(limit, value);
}

inline float min_magnitude(float value, float limit) {
  return __builtin_fabsf(value) < limit ? value : __builtin_copysignf(limit, value);
}

struct Product {
  u32 low, high;
};

inline Product multiply_wide(u32 a, u32 b) { return {a * b, u32(u64(a) * b >> 32)}; }

inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 word = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if (selector >> 4 * i & 8)
      word = word >> 8 * i & 0x80 ? word | 0xFF << 8 * i : word & ~(0xFF << 8 * i);
  }
  return word;
}

inline u32 half_twice(u32 pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001; }

template <bool IS_F16> double half_of(u32 pair, int half) {
  return IS_F16 ? from_f16(u16(pair >> 16 * half)) : from_bits(pair >> 16 * half << 16);
}

// A float holds the product of two 16-bit floats, unless that is far below their subnormals.
inline u32 add_bf16x2(u32 a, u32 b) {
  return to_bf16x2(half_of<false>(a, 0) + half_of<false>(b, 0),
                   half_of<false>(a, 1) + half_of<false>(b, 1));
}

inline u32 add_f16x2(u32 a, u32 b) {
  return to_f16x2(half_of<true>(a, 0) + half_of<true>(b, 0),
                  half_of<true>(a, 1) + half_of<true>(b, 1));
}

inline u32 multiply_bf16x2(u32 a, u32 b) {
  return to_bf16x2(half_of<false>(a, 0) * half_of<false>(b, 0),
                   half_of<false>(a, 1) * half_of<false>(b, 1));
}

inline u32 multiply_f16x2(u32 a, u32 b) {
  return to_f16x2(half_of<true>(a, 0) * half_of<true>(b, 0),
                  half_of<true>(a, 1) * half_of<true>(b, 1));
}

inline void load_streaming(u32* words, const void* from) {
  const uint4& vector = *static_cast<const uint4*>(from);
  words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

template <bool IS_F16>
__attribute__((noinline)) void mma(float (&sums)[4], const u32 (&a)[4], const u32* b) {
  // Each lane's two words of the rows from 0, of the rows from 8, and of the columns.
  u64 mine[3] = {a[0] | u64(a[2]) << 32, a[1] | u64(a[3]) << 32, b[0] | u64(b[1]) << 32},
      all[3][32];
  for (int i = 0; i < 3; ++i) memcpy(all[i], simt::exchange(~0u, mine[i], __LINE__), sizeof all[i]);
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) {
      u64 left = all[i / 2][lane() / 4 * 4 + k / 4],
          right = all[2][(lane() % 4 * 2 + i % 2) * 4 + k / 4];
      sum += half_of<IS_F16>(left >> k % 4 * 16, 0) * half_of<IS_F16>(right >> k % 4 * 16, 0);
    }
    sums[i] = float(sum);
  }
}

inline void mma_bf16(float (&sums)[4], const u32 (&a)[4], const u32* b) { mma<false>(sums, a, b); }
inline void mma_f16(float (&sums)[4], const u32 (&a)[4], const u32* b) { mma<true>(sums, a, b); }

// The faults that tests can plant in these two are swapped operands.
inline u32 to_e2m1x2(float a, float b) {
  return simt::is_faulty("e2m1") ? convert<4, 1, 1, 7>(b, a) : convert<4, 1, 1, 7>(a, b);
}

inline u32 to_e8m0_rounding_up(float value) {
  u32 code = 0;
  while (code < 254 && __builtin_ldexp(1, int(code) - 127) < value) ++code;
  return simt::is_faulty("e8m0") ? code << 8 : code;
}

}  // namespace ptx
