// The parts of CUDA C++ that NVRTC has built in, for a host compiler.
#pragma once

#include "simt.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// All fibers run on one host thread. The driver finds this memory as the module's thread-local
// block.
#define __shared__ thread_local

using size_t = decltype(sizeof 0);

#define SIMT_VECTORS(name, T)                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMT_VECTORS(int, int)
SIMT_VECTORS(uint, unsigned)
SIMT_VECTORS(float, float)

// Bits.

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  auto pick = [=](int byte) {
    return unsigned((1ull * high << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// Arithmetic. The host's operators keep a NaN's sign and payload, where a GPU's give 7FFFFFFF.

extern "C" {
float fmaf(float, float, float) noexcept;
float fabsf(float) noexcept;
float copysignf(float, float) noexcept;
float sqrtf(float) noexcept;
float rintf(float) noexcept;
float floorf(float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float tanhf(float) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
int printf(const char*, ...);
}

// As on a GPU, a NaN loses and -0 is less than +0.
inline float fminf(float a, float b) {
  if (a == b) return __uint_as_float(__float_as_uint(a) | __float_as_uint(b));
  return a < b || b != b ? a : b;
}
inline float fmaxf(float a, float b) { return -fminf(-a, -b); }

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }

// Memory. A fiber is never interrupted, so a plain update is atomic.

template <class T> T __ldg(const T* address) { return *address; }

template <class T> T atomicMax(T* address, decltype(T()) value) {
  T old = *address;
  return *address = max(old, value), old;
}
template <class T> T atomicAdd(T* address, decltype(T()) value) {
  T old = *address;
  return *address = old + value, old;
}

inline void __threadfence() {}
inline void __trap() { simt::fault("trap"); }

// Warps and blocks. Threads that meet must come from the same source line.

#define SIMT_LINE int line = __builtin_LINE()

namespace simt {

inline unsigned lane() { return threadIdx.x % 32; }

template <class T> T read_lane(unsigned mask, T value, unsigned source, int line) {
  static_assert(sizeof(T) <= 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, exchange(mask, bits, line) + source, sizeof value);
  return value;
}

}  // namespace simt

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32, SIMT_LINE) {
  return simt::read_lane(mask, value, (simt::lane() & -width) | (source & (width - 1)), line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, SIMT_LINE) {
  unsigned lane = simt::lane(), source = lane ^ (bits & 31);
  return simt::read_lane(mask, value, source / width <= lane / width ? source : lane, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32, SIMT_LINE) {
  unsigned lane = simt::lane();
  return simt::read_lane(mask, value, lane % width >= by ? lane - by : lane, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32, SIMT_LINE) {
  unsigned lane = simt::lane();
  return simt::read_lane(mask, value, lane % width + by < width ? lane + by : lane, line);
}

inline unsigned __ballot_sync(unsigned mask, int vote, SIMT_LINE) {
  const unsigned long long* votes = simt::exchange(mask, vote != 0, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}
inline int __any_sync(unsigned mask, int vote, SIMT_LINE) {
  return __ballot_sync(mask, vote, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, SIMT_LINE) { return !__any_sync(mask, !vote, line); }

inline float rsqrtf(float value) { return 1 / sqrtf(value); }

inline unsigned __reduce_add_sync(unsigned mask, unsigned value, SIMT_LINE) {
  const unsigned long long* values = simt::exchange(mask, value, line);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += unsigned(values[lane]);
  return sum;
}

template <class T> T __reduce_max_sync(unsigned mask, T value, SIMT_LINE) {
  const unsigned long long* values = simt::exchange(mask, value, line);
  for (int lane = 0; lane < 32; ++lane) value = max(value, T(values[lane]));
  return value;
}

inline void __syncwarp(unsigned mask = ~0u, SIMT_LINE) { simt::exchange(mask, 0, line); }
inline void __syncthreads(SIMT_LINE) { simt::barrier(false, line); }
inline int __syncthreads_count(int vote, SIMT_LINE) { return simt::barrier(vote, line); }
inline int __syncthreads_or(int vote, SIMT_LINE) { return simt::barrier(vote, line) != 0; }

// Describes a kernel to the driver.

namespace simt {

inline thread_local volatile char shared_memory_anchor;

template <auto function, class Argument, class... Flag>
constexpr Kernel describe(void (*)(Argument, Flag...), const char* name) {
  auto run_thread = [](const void* argument, unsigned flag) {
    function(*static_cast<const Argument*>(argument), Flag(flag)...);
  };
  return {name,
          SIMT_SM,
          sizeof(Argument),
          sizeof...(Flag) > 0,
          run_thread,
          [] { shared_memory_anchor = 0; }};
}

}  // namespace simt

#define SIMT_EXPORT(function)                                                        \
  extern "C" __attribute__((visibility("default"))) const simt::Kernel simt_kernel = \
      simt::describe<function>(function, #function);
