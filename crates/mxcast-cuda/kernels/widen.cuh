// Turning stored weights into the pairs of 16-bit floats that tensor cores multiply. It is exact.
//
// A code's magnitude, placed so that its fraction lines up with that of a wider float, is already
// the right value times a power of two, subnormals included. One multiplication then applies both
// the block's scale and most of that power.
#pragma once

#include "minifloat.cuh"

constexpr u32 BOTH_HALVES = 0x00010001;

// A multiplication of both halves by 2^POWER.
template <class T, int POWER> INLINE u32 times_power_of_two(u32 pair) {
  return T::multiply(pair, (POWER + T::EXPONENT_BIAS << T::FRACTION_BITS) * BOTH_HALVES);
}

// Two codes of a minifloat as a pair of T, times 2^-DEFICIT.
template <class Code, class T> struct Widened {
  static constexpr int DEFICIT = T::EXPONENT_BIAS - Code::EXPONENT_BIAS;

  // Each half of `codes` has one at the top of its low byte, and copies of its sign above that.
  static INLINE u32 of(u32 codes) {
    constexpr int PLACE = T::FRACTION_BITS - Code::FRACTION_BITS;
    constexpr u32 MAGNITUDES = 1 << Code::BITS - Code::SIGNED, TOP = MAGNITUDES << PLACE;
    u32 pair = codes << PLACE - (8 - Code::BITS) & (0x8000 | TOP - (1 << PLACE)) * BOTH_HALVES;
    if constexpr (Code::FINITE_MAGNITUDES < MAGNITUDES) {
      // Only NaN and infinity carry into bit TOP. They get the rest of T's exponent.
      u32 carries = pair + (TOP - (Code::FINITE_MAGNITUDES << PLACE)) * BOTH_HALVES;
      pair += (carries & TOP * BOTH_HALVES) * (0x8000 / TOP - 1);
    }
    return pair;
  }
};

// The weights of format F as pairs of T, each times its block's scale and 2^-DEFICIT. A chunk is 32
// weights of a row, and an octet is 8.
template <class F, class T> struct Widen {
  using Element = typename F::Element;
  using ScaleType = typename F::ScaleType;
  static constexpr int CHUNK = 32, WORDS = CHUNK / Element::PER_WORD, SCALES = CHUNK / F::BLOCK;
  static constexpr bool POWERS = same<ScaleType, E8M0>;
  static_assert(same<T, BF16> || same<ScaleType, E4M3>, "f16 lacks the range for other scales");

  // The power of two that a scale can take on without overflowing T.
  static constexpr INLINE int headroom() {
    if constexpr (POWERS) return 0;
    else return T::EXPONENT_BIAS - ScaleType::LARGEST_EXPONENT;
  }

  static constexpr int DEFICIT = POWERS ? 0 : Widened<Element, T>::DEFICIT - headroom();

  // E8M0 spans all of bf16's exponents, so its large scales have no room for the missing power.
  // Models rarely have any. Where they do, the `large` form of the next functions multiplies twice.
  static INLINE bool is_large(u32 scales) {
    return POWERS && scales > 254 - Widened<Element, T>::DEFICIT;
  }

  // What `pair` multiplies by, from the bytes of a chunk's scales.
  static INLINE u32 multipliers(u32 scales, bool large) {
    if constexpr (POWERS) {
      return large ? bits(E8M0::decode(scales)) : scales + Widened<Element, T>::DEFICIT << 23;
    } else {
      using Scale = Widened<ScaleType, T>;
      u32 pair = Scale::of(ptx::permute(scales, 0, ScaleType::SIGNED ? 0x9180 : 0x4140));
      return times_power_of_two<T, headroom()>(times_power_of_two<T, Scale::DEFICIT>(pair));
    }
  }

  // What tells `pair` to take weights 2i and 2i + 1 of an octet.
  static INLINE u32 selector(u32 i) {
    return Element::BITS == 4 ? 0xC480 + 0x1111 * i : 0x9180 + 0x2222 * i;
  }

  static INLINE u32 pair(const u32 (&chunk)[WORDS], int octet, u32 selector, u32 multipliers,
                         bool large) {
    u32 codes;
    if constexpr (Element::BITS == 4)
      codes = ptx::permute(chunk[octet] << 4, chunk[octet], selector);
    else codes = ptx::permute(chunk[2 * octet], chunk[2 * octet + 1], selector);
    u32 pair = Widened<Element, T>::of(codes);
    if (POWERS && large) pair = times_power_of_two<T, Widened<Element, T>::DEFICIT>(pair);
    return T::multiply(pair, ptx::half_twice(multipliers, POWERS || octet >= 2));
  }
};
