// The curves and gates of the activations, under the names that the core's table gives them.
// Each returns a value and a slope; the compiler drops the one that a kernel does not use.
#pragma once

#include "ptx.cuh"

struct ActivationParameters {
  float limit, alpha, offset, beta1, beta2;
};

struct Point {
  float value, slope;
};

// σ(scale * x).
INLINE float sigmoid(float x, float scale = 1) {
  constexpr float LOG2_E = 1.44269504f;
  return ptx::reciprocal_approximate(1 + ptx::exp2_approximate(x * (scale * -LOG2_E)));
}

// tanh(x / bound). Near zero the sigmoid form cancels, so the Taylor series takes over.
INLINE float tanh_of_ratio(float x, float bound) {
  float scale = ptx::reciprocal_approximate(bound), y = x * scale, square = y * y;
  float series = fmaf(2.0f / 15, square, -1.0f / 3);
  float far = fmaf(2, sigmoid(y, 2), -1);
  return square < 0.025f ? fmaf(series * square, y, y) : far;
}

// x s, where s is the sigmoid of a function whose slope at x is `inner_slope`.
INLINE Point self_gated(float x, float s, float inner_slope) {
  return {x * s, fmaf(x, inner_slope * fmaf(-s, s, s), s)};
}

namespace curve {

using Parameters = const ActivationParameters&;

INLINE Point Relu(float x, Parameters) { return x > 0 ? Point{x, 1} : Point{0, 0}; }

INLINE Point SquaredRelu(float x, Parameters parameters) {
  float y = Relu(x, parameters).value;
  return {y * y, 2 * y};
}

INLINE Point Sigmoid(float x, Parameters) {
  float s = sigmoid(x);
  return {s, fmaf(-s, s, s)};
}

INLINE Point Silu(float x, Parameters) { return self_gated(x, sigmoid(x), 1); }

INLINE Point QuickGelu(float x, Parameters) { return self_gated(x, sigmoid(x, 1.702f), 1.702f); }

// (1 + tanh(u)) / 2 is σ(2u).
INLINE Point Gelu(float x, Parameters) {
  constexpr float LINEAR = 0.79788456f, CUBIC = 0.03567741f;
  float square = x * x;
  return self_gated(x, sigmoid(x * fmaf(CUBIC, square, LINEAR), 2),
                    fmaf(6 * CUBIC, square, 2 * LINEAR));
}

INLINE Point ClampedSilu(float x, Parameters parameters) {
  float z = fminf(x, parameters.limit);
  Point point = self_gated(z, sigmoid(z, parameters.alpha), parameters.alpha);
  return {point.value, x <= parameters.limit ? point.slope : 0};
}

INLINE Point Situ(float x, Parameters parameters) {
  float t = tanh_of_ratio(x, parameters.beta1), s = sigmoid(x), value = parameters.beta1 * t * s;
  return {value, fmaf(value, 1 - s, fmaf(-t, t, 1) * s)};
}

}  // namespace curve

namespace gate {

using curve::Parameters;

INLINE Point Linear(float g, Parameters) { return {g, 1}; }

INLINE Point Clamped(float g, Parameters parameters) {
  float limit = parameters.limit;
  return {fminf(fmaxf(g, -limit), limit) + parameters.offset, fabsf(g) <= limit ? 1.0f : 0.0f};
}

INLINE Point Tanh(float g, Parameters parameters) {
  float w = tanh_of_ratio(g, parameters.beta2);
  return {parameters.beta2 * w, fmaf(-w, w, 1)};
}

}  // namespace gate

using Function = Point (*)(float, const ActivationParameters&);

// The input as it is.
struct Identity {
  static constexpr bool GATED = false, BACKWARD = false;
  static INLINE void apply(float x, float, float, const ActivationParameters&, float (&values)[2]) {
    values[0] = x;
  }
};

// An activation. Only a gated backward pass gives two values.
template <bool IS_BACKWARD, Function CURVE, bool IS_GATED = false, Function GATE = gate::Linear>
struct Activation {
  static constexpr bool GATED = IS_GATED, BACKWARD = IS_BACKWARD;

  static INLINE float output(float x, float g, const ActivationParameters& parameters) {
    float f = CURVE(x, parameters).value;
    return GATED ? f * GATE(g, parameters).value : f;
  }

  static INLINE void apply(float x, float g, float grad, const ActivationParameters& parameters,
                           float (&values)[2]) {
    Point f = CURVE(x, parameters), u = GATE(g, parameters);
    values[0] = BACKWARD ? ptx::multiply(f.slope, grad) : f.value;
    if constexpr (GATED) values[0] = ptx::multiply(values[0], u.value);
    if constexpr (GATED && BACKWARD) values[1] = ptx::multiply(u.slope * f.value, grad);
  }
};
