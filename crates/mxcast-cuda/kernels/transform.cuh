// The steps of a source that differ from row to row: factors, a norm, or decoding.
#pragma once

#include "minifloat.cuh"

struct Matrix {
  const u8* data;
  u64 stride;  // in elements
};

// Each transform uses some of these.
struct TransformArguments {
  Floats factors, gradient;
  Matrix second;  // a norm's residual, or the scales of what is decoded
  u8* sum;        // of the input and the residual
  const u8 *weight, *bias;
  float *rstd, *mean;
  float eps;
  u32 gate_interleave;
};

// What a transform knows of a row: its factor or rstd, or a block's scale; and its mean.
struct RowTerms {
  float factor, mean;
};

// The base of the others.
struct NoTransform {
  using Weight = F32;
  static constexpr bool FACTORS = false, GRADIENT = false, DECODES = false;
  static constexpr bool NORM = false, LAYER = false, MEASURES = false, RESIDUAL = false,
                        BIAS = false;

  static INLINE RowTerms terms(const TransformArguments&, u64 row, u32 col) { return {}; }
};

template <bool WITH_GRADIENT> struct Factors : NoTransform {
  static constexpr bool FACTORS = true, GRADIENT = WITH_GRADIENT;

  static INLINE RowTerms terms(const TransformArguments& arguments, u64 row, u32) {
    return {arguments.factors[row]};
  }
};

// One that MEASURES finds its terms itself, and only a walk of whole rows can run it.
template <bool IS_LAYER, class W, bool HAS_BIAS, bool ZERO_CENTERED, bool FINDS_TERMS, bool ADDS>
struct Norm : NoTransform {
  using Weight = W;
  static constexpr bool NORM = true, LAYER = IS_LAYER, BIAS = HAS_BIAS, MEASURES = FINDS_TERMS;
  static constexpr bool RESIDUAL = ADDS;

  static INLINE RowTerms terms(const TransformArguments& arguments, u64 row, u32) {
    if constexpr (MEASURES) return {};
    return {arguments.rstd[row], LAYER ? arguments.mean[row] : 0};
  }

  static INLINE float apply(float x, RowTerms row, float weight, float bias) {
    float normalised = (LAYER ? x - row.mean : x) * row.factor;
    float scaled = ptx::multiply(normalised, ZERO_CENTERED ? weight + 1 : weight);
    return BIAS ? ptx::add(scaled, bias) : scaled;
  }
};

// The input is rowwise MXFP8.
template <class E> struct Decoded : NoTransform {
  using Element = E;
  static constexpr bool DECODES = true;

  static INLINE RowTerms terms(const TransformArguments& arguments, u64 row, u32 col) {
    return {E8M0::decode(arguments.second.data[row * arguments.second.stride + col / 32])};
  }
};
