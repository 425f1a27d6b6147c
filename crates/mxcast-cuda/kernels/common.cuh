// Names that every kernel uses. Kernels include no system header, so NVRTC alone compiles them.
//
// The generated stub defines the code path: ARCH (90 for sm_90), and HAS_FP8, HAS_FP4 and HAS_E8M0
// for the conversions in hardware. Nothing is contracted into an FMA unless it says fmaf.
#pragma once

#define INLINE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda
#define OUTLINE __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 SIGN = 0x80000000;
constexpr u32 EXPONENT = 0x7F800000;
constexpr float FLOAT_MAX = 3.402823466e38f;

enum class Direction { Rowwise, Columnwise };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <bool FIRST, class A, class B> struct Either {
  using Type = B;
};
template <class A, class B> struct Either<true, A, B> {
  using Type = A;
};

INLINE u32 lane() { return threadIdx.x % WARP; }
INLINE u32 warp() { return threadIdx.x / WARP; }
INLINE u32 bits(float value) { return __float_as_uint(value); }
INLINE float from_bits(u32 value) { return __uint_as_float(value); }
INLINE u32 div_up(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
INLINE u32 round_up(u32 value, u32 multiple) { return div_up(value, multiple) * multiple; }

// Tells the compiler what the host guarantees.
INLINE void assume(bool fact) {
  if (!fact) __builtin_unreachable();
}

// 2^exponent, for exponents from -126 to 127.
INLINE float power_of_two(int exponent) { return from_bits(u32(exponent + 127) << 23); }

// The value of the lane whose number differs in the bits of `mask`.
template <class T> INLINE T exchange(T value, int mask) {
  return __shfl_xor_sync(ALL_LANES, value, mask);
}

// The maximum over the lanes that differ in the bits from FIRST up to, not including, END.
template <int FIRST, int END> INLINE float max_across(float value) {
  UNROLL for (int mask = FIRST; mask < END; mask *= 2) value = fmaxf(value, exchange(value, mask));
  return value;
}

// The sum over each LANES neighbouring lanes.
template <int LANES, class T> INLINE T sum_across(T value) {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) value += exchange(value, mask);
  return value;
}

// The maximum over a warp of floats that are not negative. Those order as their bits do.
INLINE float max_of_warp(float value) {
  return from_bits(__reduce_max_sync(ALL_LANES, bits(value)));
}

INLINE u32 sum_of_warp(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

// The sum over this lane and those below it.
INLINE u32 running_sum(u32 value) {
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    u32 below = __shfl_up_sync(ALL_LANES, value, step);
    if (lane() >= step) value += below;
  }
  return value;
}

// Whether a noop flag, which may be null, says to write nothing.
INLINE bool is_skipped(const float* noop) { return noop && *noop == 1.0f; }

struct Place {
  u32 row, col;
};

// Threads laid over a matrix in the order of memory, `width` to a row, so that none is idle.
struct Raster {
  u64 width;
  u64 reciprocal;  // 2^64 / width, rounded up

  INLINE Place place(u64 thread) const {
    u32 row = u32(__umul64hi(thread, reciprocal));
    return {row, u32(thread) - row * u32(width)};
  }
};
