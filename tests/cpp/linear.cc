// Products with quantized weights, against a product of the dequantized values in double precision.

#include "tensors.h"

Floats decoded(const Tensor &q, size_t m, size_t n) {
  const Tensor y = unquantized(m, n, kNVTEFloat32);
  nvte_dequantize(q, y, nullptr);
  return y.data().floats();
}

// Checks `count` rows of `y` from `first` on, within the manual's bound.
void check_rows(const Floats &y, const Floats &x, const Floats &w, const Floats &bias, size_t first,
                size_t count) {
  const size_t n = bias.size(), k = w.size() / n;
  for (size_t token = first; token < first + count; ++token) {
    for (size_t row = 0; row < n; ++row) {
      double exact = bias[row], magnitude = 0;
      for (size_t i = 0; i < k; ++i) {
        const double term = double(x[token * k + i]) * w[row * k + i];
        exact += term, magnitude += std::abs(term);
      }
      CHECK(std::abs(y[token * n + row] - exact) <= std::abs(exact) / 128 + magnitude / 32768);
    }
  }
}

TEST(every_format_multiplies_values_and_quantized_tokens) {
  const size_t m = 3, n = 40, k = 96;
  const Tensor x = values(m, k, 2), qx = cast(x, kMxfp8), bias(bfloats({n}, noise(n, 3)));
  for (const Format &format : kFormats) {
    context = format.name;
    const Tensor w = cast(values(n, k), format, kBoth, format.fp4()), y = unquantized(m, n);
    ok(mxcast_linear(x, w, bias, y, nullptr));
    CHECK(last_backend() == (on_host() ? "cpu" : "cuda"));
    check_rows(y.data().floats(), x.data().floats(), decoded(w, n, k), bias.data().floats(), 0, m);
    ok(mxcast_linear(qx, w, nullptr, y, nullptr));
    check_rows(y.data().floats(), decoded(qx, m, k), decoded(w, n, k), Floats(n), 0, m);
  }
}

TEST(each_expert_multiplies_its_own_tokens) {
  const size_t m = 7, n = 128, k = 64;
  const Members experts{{n, n, n}};
  const Tensor weights = experts.values(k);
  const Tensor w = experts.quantized(kNvfp4, k).set(kNVTEAmax, floats({4, 8, 16}));
  nvte_group_quantize(weights, w, nullptr, nullptr);
  const Tensor x = values(m, k, 2), bias = values(3, n, 3), y = unquantized(m, n);
  ok(mxcast_group_linear(x, w, bias, Tensor(integers({2, 0, 4})), y, nullptr));

  auto check_expert = [&](size_t expert, float amax, size_t first, size_t count) {
    const Tensor alone = quantized(kNvfp4, n, k, kRowwise).set(kNVTEAmax, floats({amax}));
    nvte_quantize(rows_of(weights, expert * n, n, k), alone, nullptr);
    check_rows(y.data().floats(), x.data().floats(), decoded(alone, n, k),
               slice(bias.data().floats(), expert * n, n), first, count);
  };
  check_expert(0, 4, 0, 2);
  check_expert(2, 16, 2, 4);
  CHECK(slice(y.data().read(), 6 * n * 2, n * 2) == Bytes(n * 2, kPoison));
}

TEST(a_refused_product_names_its_argument_and_writes_nothing) {
  const Tensor x = values(3, 64), w = cast(values(8, 64), kNvfp4), y = unquantized(3, 8);
  auto linear = [&](void *x, void *w, void *bias) { ok(mxcast_linear(x, w, bias, y, nullptr)); };
  REFUSED(linear(values(3, 32), w, nullptr), "mxcast_linear: x has shape [3, 32]", "64");
  REFUSED(linear(x, values(8, 64), nullptr), "w", "MXFP8, NVFP4 or MXFP4");
  REFUSED(linear(x, cast(values(16, 64), kNvfp4, kColumnwise), nullptr), "w's kNVTERowwiseData");
  REFUSED(linear(x, Tensor(w).set(kNVTEAmax, floats({1, 2})), nullptr), "w's kNVTEAmax has shape");
  const Tensor plain = cast(values(8, 64), kMxfp4);
  REFUSED(linear(x, plain, Tensor(floats(Floats(8)))), "bias has dtype float32", "bfloat16");
  REFUSED(linear(values(4, 64), plain, nullptr), "out has shape [3, 8]");
  REFUSED(linear(nullptr, plain, nullptr), "x is");

  const Tensor wide = unquantized(3, 128);
  auto by_experts = [&](const Members &experts, const Integers &counts) {
    const Tensor sizes(integers(counts));
    ok(mxcast_group_linear(x, experts.quantized(kMxfp8, 64), nullptr, sizes, wide, nullptr));
  };
  REFUSED(by_experts({{128, 128}}, {1, 1, 1}), "group_sizes has shape [3]", "2 experts");
  REFUSED(by_experts({{128, 256}}, {1, 2}), "w is a group whose sizes vary");
  REFUSED(by_experts({{64, 64}}, {1, 2}), "w is one tall matrix");
  if (on_host()) REFUSED(by_experts({{128, 128}}, {2, 2}), "the sum of group_sizes is 4");
  CHECK(y.untouched() && wide.untouched());
}
