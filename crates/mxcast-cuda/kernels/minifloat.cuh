// The quantized types: encoding to nearest with saturation, and decoding.
#pragma once

#include "run.cuh"

// What any of them can do without help from the hardware.
template <int FRACTION, int BIAS, u32 LARGEST_CODE, u32 SIGN_BIT> struct Minifloat {
  static constexpr int BITS = LARGEST_CODE < 8 ? 4 : 8, PER_WORD = 32 / BITS;
  static constexpr int FRACTION_BITS = FRACTION, EXPONENT_BIAS = BIAS;
  static constexpr u32 FINITE_MAGNITUDES = LARGEST_CODE + 1;
  static constexpr bool SIGNED = SIGN_BIT != 0;
  static constexpr int LARGEST_EXPONENT = int(LARGEST_CODE >> FRACTION) - BIAS;
  static constexpr float LARGEST =
      float(1 << LARGEST_EXPONENT) * (1 + float(LARGEST_CODE % (1 << FRACTION)) / (1 << FRACTION));

  static INLINE u32 encode(float value) {
    if (value != value) return (1 << BITS) - 1 - SIGN_BIT;
    // Subnormals are spaced like the lowest binade. Adding a number whose last bit is one step of
    // the binade rounds to nearest even, and leaves the count of steps in the low bits.
    constexpr u32 LOWEST = u32(128 - BIAS) << 23;
    float magnitude = fminf(fabsf(value), LARGEST);
    u32 binade = max(bits(magnitude) & EXPONENT, LOWEST);
    u32 steps = bits(magnitude + from_bits(binade + ((23 - FRACTION) << 23))) & 0xFF;
    return ((binade - LOWEST) >> (23 - FRACTION)) + steps | (bits(value) & SIGN ? SIGN_BIT : 0);
  }

  // Ignores the bits above the code.
  static INLINE float decode(u32 code) {
    u32 magnitude = code & ((1 << BITS) - 1 - SIGN_BIT),
        sign = SIGN_BIT ? code << (32 - BITS) & SIGN : 0;
    if (magnitude > LARGEST_CODE) return from_bits(~SIGN);
    return from_bits(sign | magnitude << (23 - FRACTION)) * power_of_two(127 - BIAS);
  }
};

struct E4M3 : Minifloat<3, 7, 0x7E, 0x80> {
  static INLINE u32 encode(float value) {
    if constexpr (HAS_FP8) return ptx::to_e4m3x2(value, 0);
    return Minifloat::encode(value);
  }

  static INLINE u32 encode_word(const float* v) {
    if constexpr (HAS_FP8)
      return ptx::to_e4m3x2(v[0], v[1]) | u32(ptx::to_e4m3x2(v[2], v[3])) << 16;
    return encode(v[0]) | encode(v[1]) << 8 | encode(v[2]) << 16 | encode(v[3]) << 24;
  }

  static INLINE float get(u32 word, int i) {
    if constexpr (HAS_FP8) return F16::get(ptx::e4m3x2_to_f16x2(u16(word >> i / 2 * 16)), i % 2);
    return decode(word >> 8 * i);
  }
};

struct E5M2 : Minifloat<2, 15, 0x7B, 0x80> {
  static INLINE u32 encode_word(const float* v) {
    if constexpr (HAS_FP8)
      return ptx::to_e5m2x2(v[0], v[1]) | u32(ptx::to_e5m2x2(v[2], v[3])) << 16;
    return encode(v[0]) | encode(v[1]) << 8 | encode(v[2]) << 16 | encode(v[3]) << 24;
  }

  // It is the upper byte of an f16, infinities included.
  static INLINE float get(u32 word, int i) {
    return F16::get(__byte_perm(word, 0, i < 2 ? 0x1404 : 0x3424), i % 2);
  }
};

struct UE5M3 : Minifloat<3, 15, 0xFE, 0> {
  static INLINE float get(u32 word, int i) { return decode(word >> 8 * i); }
};

struct E2M1 : Minifloat<1, 1, 7, 8> {
  // With HAS_FP4. The values come from ptx::multiply, so a NaN among them is positive.
  static INLINE u32 encode_word(const float* v) {
    u32 word = 0;
    UNROLL for (int i = 0; i < 8; i += 2) word |= ptx::to_e2m1x2(v[i], v[i + 1]) << 4 * i;
    return word;
  }

  // Times one of these, the codes are bits 9 to 11 of an f16, or bits 2 to 4 of an E4M3.
  static constexpr float F16_FACTOR = 0x1p-14f, E4M3_FACTOR = 0x1p-6f;

  // Whether a multiplier can take such a factor on without losing bits.
  static INLINE bool absorbs_factor(float multiplier) {
    return fabsf(multiplier) >= 0x1p-126f / F16_FACTOR;
  }

  // Without HAS_FP4: encodes a run, whose block has this `amax`, times `multiplier`. It goes
  // through the narrowest type that the hardware converts to. Few runs have to be clamped. A
  // POWER_OF_TWO stays exact even if the factor makes it subnormal.
  template <bool POWER_OF_TWO, class T>
  static INLINE void encode_run(const Run<T>& run, float amax, float multiplier, u32 (&words)[2]) {
    const bool absorbs = POWER_OF_TWO || absorbs_factor(multiplier);
    const float first = absorbs ? FACTOR : 1, second = absorbs ? 1 : FACTOR;
    float values[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) values[i] = ptx::multiply(run[i], multiplier * first);
    if (!(absorbs & fabsf(amax * multiplier) < 7)) {
      UNROLL for (float& v : values) v = ptx::min_magnitude(v, LARGEST * first) * second;
    }
    UNROLL for (float& v : values) v = nearest_and_a_bit(v);
    auto every_other = [](const float* v) {
      const float four[4] = {v[0], v[2], v[4], v[6]};
      if constexpr (HAS_FP8) return E4M3::encode_word(four);
      else return high_bytes(F16::pack(four), F16::pack(four + 2));
    };
    UNROLL for (int i = 0; i < 2; ++i) {
      words[i] =
          codes<HAS_FP8 ? 2 : 1>(every_other(values + 8 * i), every_other(values + 8 * i + 1));
    }
  }

  // Rounds stochastically: adds a random byte to the 8 bits below each code. The values come times
  // F16_FACTOR. A word holds two that are two apart.
  static INLINE u32 encode_word(const float* v, const u32* random) {
    auto pair = [&](int i) {
      u32 halves = ptx::to_f16x2_truncated(v[i], v[i + 2]);
      u32 bytes = __byte_perm(random[i / 4], 0, i % 2 ? 0x4341 : 0x4240);
      return ptx::clamp_f16x2(halves, 0x0E000E00) + 2 * bytes;
    };
    return codes<1>(high_bytes(pair(0), pair(4)), high_bytes(pair(1), pair(5)));
  }

  // The magnitude of the nearest value. Scaled by 2^22, a magnitude's last bit is one step of its
  // binade, so subtracting from that rounds to nearest even.
  static INLINE float round_magnitude(float value) {
    float magnitude = fminf(fabsf(value), LARGEST), binade = fmaxf(magnitude, 1.5f);
    return fmaf(binade, 1 << 22, -fmaf(binade, 1 << 22, -magnitude));
  }

  static INLINE float get(u32 word, int i) { return decode(word >> 4 * i); }

 private:
  static constexpr float FACTOR = HAS_FP8 ? E4M3_FACTOR : F16_FACTOR;

  // Rounds like round_magnitude but keeps the sign, for values below 7 that come times FACTOR. A
  // quarter of `binade` is left over. That gives a zero its sign, and stays below 7/8 of a step, so
  // the next conversion does not reach another code. Only in the 4 ulps below 2 and 4 does the sum
  // leave its binade. The result may then be just under that power of two, and the conversion
  // rounds it up.
  static INLINE float nearest_and_a_bit(float value) {
    float binade = ptx::max_magnitude(value, 1.5f * FACTOR);
    return ptx::fma_truncated(binade, 0.25f - (1 << 22), fmaf(binade, 1 << 22, value));
  }

  static INLINE u32 high_bytes(u32 low, u32 high) { return __byte_perm(low, high, 0x7531); }

  // Packs the codes of eight values. Each is a byte, with the sign on top and the magnitude from
  // bit LOW.
  template <int LOW> static INLINE u32 codes(u32 even, u32 odd) {
    return blend(0x77777777, blend(0x0F0F0F0F, even >> LOW, odd << 4 - LOW),
                 blend(0x0F0F0F0F, even >> 4, odd));
  }

  static INLINE u32 blend(u32 mask, u32 where_set, u32 elsewhere) {
    return where_set & mask | elsewhere & ~mask;
  }
};

struct E8M0 {
  static INLINE u32 encode_rounding_up(float value) {
    if constexpr (HAS_E8M0) return ptx::to_e8m0_rounding_up(value);
    // Code 0 is 2^-127, which lies halfway through the subnormals.
    return bits(value) <= 0x400000 ? 0 : min((bits(value) + 0x7FFFFF) >> 23, 254u);
  }

  // For codes below 255, which is NaN.
  static INLINE float decode_finite(u32 code) { return from_bits(max(code << 23, 0x400000u)); }
  static INLINE float decode(u32 code) {
    return code == 255 ? from_bits(~SIGN) : decode_finite(code);
  }
};

// The size of `count` packed elements.
template <class Element, class Count> INLINE Count packed_bytes(Count count) {
  return Element::BITS == 4 ? count / 2 : count;
}
