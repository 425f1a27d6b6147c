// The unquantized types, and the run: 16 values that follow each other in a line, still packed.
#pragma once

#include "ptx.cuh"

constexpr int RUN = 16;

// Each type says how values share a word. The signs that max_magnitude gives have no meaning.
// `Wide` is the type of the same size that has f32's exponents.
struct F32 {
  using Wide = F32;
  static constexpr int BYTES = 4, PER_WORD = 1;
  static INLINE u32 add(u32 a, u32 b) { return bits(ptx::add(from_bits(a), from_bits(b))); }
  static INLINE float get(u32 word, int) { return from_bits(word); }
  static INLINE u32 pack(const float* values) { return bits(values[0]); }
  static INLINE u32 max_magnitude(u32 a, u32 b) {
    return bits(fmaxf(fabsf(from_bits(a)), fabsf(from_bits(b))));
  }
};

struct F16 {
  using Wide = struct BF16;
  static constexpr int BYTES = 2, PER_WORD = 2, FRACTION_BITS = 10, EXPONENT_BIAS = 15;
  static INLINE u32 add(u32 a, u32 b) { return ptx::add_f16x2(a, b); }
  static INLINE u32 multiply(u32 a, u32 b) { return ptx::multiply_f16x2(a, b); }
  static INLINE float get(u32 word, int half) { return ptx::from_f16(u16(word >> 16 * half)); }
  static INLINE u32 pack(const float* values) { return ptx::to_f16x2(values[0], values[1]); }
  static INLINE u32 max_magnitude(u32 a, u32 b) { return ptx::max_magnitude_f16x2(a, b); }
};

struct BF16 {
  using Wide = BF16;
  static constexpr int BYTES = 2, PER_WORD = 2, FRACTION_BITS = 7, EXPONENT_BIAS = 127;
  static INLINE u32 add(u32 a, u32 b) { return ptx::add_bf16x2(a, b); }
  static INLINE u32 multiply(u32 a, u32 b) { return ptx::multiply_bf16x2(a, b); }
  static INLINE float get(u32 word, int half) {
    return from_bits(half ? word & 0xFFFF0000 : word << 16);
  }
  static INLINE u32 pack(const float* values) { return ptx::to_bf16x2(values[0], values[1]); }
  static INLINE u32 max_magnitude(u32 a, u32 b) { return ptx::max_magnitude_bf16x2(a, b); }
};

// An aligned array whose type is known only at run time.
struct Floats {
  enum Type : u64 { Single, Half, Brain };  // F32, F16 and BF16

  u8* data;
  Type type;

  INLINE float operator[](u64 i) const {
    if (type == Single) return reinterpret_cast<float*>(data)[i];
    u32 half = reinterpret_cast<u16*>(data)[i];
    return type == Half ? F16::get(half, 0) : BF16::get(half, 0);
  }

  INLINE void set(u64 i, float value) const {
    float pair[2] = {value, 0};
    if (type == Single) reinterpret_cast<float*>(data)[i] = value;
    else reinterpret_cast<u16*>(data)[i] = u16(type == Half ? F16::pack(pair) : BF16::pack(pair));
  }
};

template <class T, int LENGTH = RUN> struct Run {
  static constexpr int WORDS = LENGTH / T::PER_WORD;
  u32 word[WORDS];

  // Rounds to nearest, ties to even.
  static INLINE Run of(const float (&values)[LENGTH]) {
    Run run;
    UNROLL for (int i = 0; i < WORDS; ++i) run.word[i] = T::pack(values + i * T::PER_WORD);
    return run;
  }

  INLINE float operator[](int i) const { return T::get(word[i / T::PER_WORD], i % T::PER_WORD); }

  // The largest magnitude, skipping NaN.
  INLINE float amax() const {
    u32 largest = 0;
    UNROLL for (int i = 0; i < WORDS; ++i) largest = T::max_magnitude(largest, word[i]);
    return fmaxf(fabsf(T::get(largest, 0)), fabsf(T::get(largest, T::PER_WORD - 1)));
  }
};
