// What a serving step asks of a cast: a norm before it, another choice of scales, other layouts.

#include "tensors.h"

constexpr size_t M = 35, N = 90;
constexpr float kEps = 0.125;

Tensor per_row() { return Tensor(Buffer(kNVTEFloat32, {M})); }
Tensor per_column(uint32_t seed) { return Tensor(floats(noise(N, seed))); }

TEST(norms_follow_their_definitions) {
  const Tensor x = values(M, N), weight = per_column(2), bias = per_column(3);
  const Floats xs = x.data().floats(), weights = weight.data().floats(),
               biases = bias.data().floats();
  for (bool layer : {false, true}) {
    for (bool zero_centered : {false, true}) {
      const Tensor mean = per_row(), rstd = per_row();
      const auto norm = [&](const Tensor &y) {
        with_workspace([&](auto &workspace) {
          CHECK(y.untouched());
          if (layer) {
            nvte_layernorm_fwd(x, weight, bias, kEps, y, mean, rstd, workspace, 0, zero_centered,
                               nullptr);
          } else {
            nvte_rmsnorm_fwd(x, weight, kEps, y, rstd, workspace, 0, zero_centered, nullptr);
          }
        });
        return y;
      };
      nvte_enable_zero_centered_gamma_in_weight_dtype(layer);
      const Floats found = norm(unquantized(M, N, kNVTEFloat32)).data().floats();
      for (size_t i = 0; i < M; ++i) {
        const Floats row = slice(xs, i * N, N);
        const double centre = layer ? std::accumulate(row.begin(), row.end(), 0.0) / N : 0;
        double variance = 0;
        for (float value : row) variance += (value - centre) * (value - centre) / N;
        const double scale = 1 / std::sqrt(variance + kEps);
        CHECK(std::abs(rstd.data().floats()[i] - scale) < 1e-6);
        CHECK(!layer || std::abs(mean.data().floats()[i] - centre) < 1e-6);
        for (size_t j = 0; j < N; ++j) {
          const double expected = (row[j] - centre) * scale * (weights[j] + zero_centered);
          CHECK(std::abs(found[i * N + j] - expected - layer * biases[j]) < 1e-5);
        }
      }
      const Tensor stored = norm(unquantized(M, N));
      CHECK(norm(quantized(kMxfp8, M, N).swizzled()).contents() ==
            cast(stored, kMxfp8, kBoth, true).contents());

      // These calls leave the padding out of compact MXFP8 scales, whatever their label.
      Tensor unpadded = quantized(kMxfp8, M, N).set(kNVTERowwiseScaleInv, {kMxfp8.scale, {M, 3}});
      nvte_quantize(stored, unpadded.set(kNVTEColumnwiseScaleInv, {kMxfp8.scale, {2, N}}), nullptr);
      check_joined(norm(quantized(kMxfp8, M, N)), {unpadded});
    }
  }
}

TEST(a_norm_adds_its_residual_first) {
  // Sums of these small integers are exact in bfloat16.
  Floats xs(M * N), addends(M * N), sums(M * N);
  for (size_t i = 0; i < M * N; ++i) sums[i] = (xs[i] = i % 23) + (addends[i] = -float(i % 17));
  const Tensor x(bfloats({M, N}, xs)), weight = per_column(2), stored = unquantized(M, N);
  const Tensor expected_rstd = per_row();
  ok(mxcast_norm("rms", Tensor(bfloats({M, N}, sums)), nullptr, weight, nullptr, kEps, 0, stored,
                 nullptr, nullptr, expected_rstd, nullptr, nullptr));
  Config config;
  ok(mxcast_set_compute_amax(config, 1));
  const auto output = [] { return quantized(kNvfp4, M, N, kRowwise).set(kNVTEAmax, floats({99})); };
  const Tensor expected = output();
  nvte_quantize_v2(stored, expected, config, nullptr);

  for (bool in_place : {false, true}) {
    const Tensor residual(bfloats({M, N}, addends)), sum = in_place ? residual : unquantized(M, N);
    const Tensor q = output(), rstd = per_row();
    ok(mxcast_norm("rms", x, residual, weight, nullptr, kEps, 0, q, sum, nullptr, rstd, config,
                   nullptr));
    CHECK(sum.data().floats() == sums && residual.data().floats() == (in_place ? sums : addends));
    CHECK(q.contents() == expected.contents() && rstd.contents() == expected_rstd.contents());
  }

  const Tensor padded = quantized(kMxfp8, M, N);
  ok(mxcast_norm("rms", Tensor(bfloats({M, N}, sums)), nullptr, weight, nullptr, kEps, 0, padded,
                 nullptr, nullptr, expected_rstd, nullptr, nullptr));
  CHECK(padded.contents() == cast(stored, kMxfp8).contents());
}

TEST(a_norm_of_no_rows_has_no_statistics) {
  const Tensor weight = per_column(2), none(floats({}));
  const auto norm = [&](const Tensor &x, const Tensor &y) {
    with_workspace([&](auto &workspace) {
      nvte_layernorm_fwd(x, weight, weight, kEps, y, none, none, workspace, 0, false, nullptr);
    });
  };
  norm(values(0, N), unquantized(0, N)), norm(values(0, N), quantized(kMxfp8, 0, N));
  REFUSED(norm(values(1, N), unquantized(1, N)), "kNVTERowwiseData is not set");
}

TEST(bad_norm_arguments) {
  const Tensor x = values(M, N), q = quantized(kMxfp8, M, N), weight = per_column(2),
               rstd = per_row();
  const auto norm = [&](const char *kind, NVTETensor residual, NVTETensor weight, float eps) {
    ok(mxcast_norm(kind, x, residual, weight, nullptr, eps, 0, q, nullptr, nullptr, rstd, nullptr,
                   nullptr));
  };
  REFUSED(norm("batch", nullptr, weight, kEps), "\"batch\"", "rms, layer");
  REFUSED(norm("layer", nullptr, weight, kEps), "mean is missing");
  REFUSED(norm("rms", values(M, N), weight, kEps), "residual_out is missing");
  REFUSED(norm("rms", nullptr, per_row(), kEps), "weight has shape [35]", "90");
  REFUSED(norm("rms", nullptr, nullptr, kEps), "weight is null");
  REFUSED(norm("rms", nullptr, weight, -1), "eps is -1");
  REFUSED(nvte_rmsnorm_fwd(x, weight, kEps, q, rstd, nullptr, 0, false, nullptr),
          "workspace is null");
  CHECK(q.untouched() && rstd.untouched());
}

TEST(a_global_scale_stands_for_an_amax) {
  const Tensor x = values(32, 64), gain(floats({512}));
  const auto output = [](float amax) {
    return quantized(kNvfp4, 32, 64).set(kNVTEAmax, floats({amax}));
  };
  const Tensor q = output(99), expected = output(2688.0f / 512);
  Config config;
  ok(mxcast_set_global_scale(config, gain));
  nvte_quantize_v2(x, q, config, nullptr);
  nvte_quantize(x, expected, nullptr);
  CHECK(q.contents() == expected.contents());

  REFUSED(nvte_quantize_v2(x, quantized(kMxfp8, 32, 64), config, nullptr), "global_scale", "mxfp8");
  REFUSED(nvte_quantize_v2(x, unquantized(32, 64), config, nullptr), "global_scale", "unquantized");
  ok(mxcast_set_compute_amax(config, 1));
  REFUSED(nvte_quantize_v2(x, q, config, nullptr), "global_scale", "mxcast_set_compute_amax");
}

TEST(the_search_lowers_the_error_that_it_is_told_to) {
  const size_t m = 32, n = 64;
  const Tensor x = values(m, n);
  Floats weights(n);
  for (size_t j = 0; j < n; j += 8) weights[j] = 1;
  const Tensor importance(floats(weights));
  for (const Format &format : {kNvfp4, kMxfp4}) {
    context = format.name;
    // The squared error, plain and weighted.
    const auto errors = [&](int search, NVTETensor importance) {
      Config config;
      ok(mxcast_set_search(config, search, importance));
      const Tensor q = quantized(format, m, n, kRowwise), y = unquantized(m, n, kNVTEFloat32);
      nvte_quantize_v2(x, q, config, nullptr);
      nvte_dequantize(q, y, nullptr);
      const Floats xs = x.data().floats(), ys = y.data().floats();
      std::pair<double, double> sums;
      for (size_t i = 0; i < m * n; ++i) {
        const double square = std::pow(xs[i] - ys[i], 2);
        sums.first += square, sums.second += square * weights[i % n];
      }
      return sums;
    };
    const auto usual = errors(0, nullptr), searched = errors(1, nullptr);
    CHECK(searched.first < usual.first && errors(1, importance).second < searched.second);
    REFUSED(errors(0, importance), "importance", "mxcast_set_search");
    REFUSED(errors(1, per_row()), "importance has shape [35]");
  }
  Config config;
  ok(mxcast_set_search(config, 1, nullptr));
  REFUSED(nvte_quantize_v2(x, quantized(kMxfp8, m, n), config, nullptr), "mxcast_set_search",
          "mxfp8");
  REFUSED(nvte_quantize_v2(x, unquantized(m, n), config, nullptr), "mxcast_set_search",
          "unquantized");
}

TEST(transposed_mxfp8_is_the_rowwise_cast_of_the_transpose) {
  const Tensor x = values(M, N);
  const Floats xs = x.data().floats();
  Floats turned(M * N);
  for (size_t i = 0; i < M * N; ++i) turned[i % N * M + i / N] = xs[i];
  const Tensor transpose(bfloats({N, M}, turned));

  std::vector<Tensor> copies;
  for (bool swizzled : {false, true}) {
    const Tensor q =
        copies.emplace_back(quantized(kMxfp8Transposed, M, N, kColumnwise).swizzled(swizzled));
    const Tensor both = cast(x, kMxfp8Transposed, kBoth, swizzled),
                 expected = cast(transpose, kMxfp8, kRowwise, swizzled);
    nvte_quantize(x, q, nullptr);
    for (const Tensor &found : {q, both}) {
      CHECK(found.at(kNVTEColumnwiseData).read() == expected.data().read());
      CHECK(found.at(kNVTEColumnwiseScaleInv).read() == expected.at(kNVTERowwiseScaleInv).read());
    }
    CHECK(both.data().read() == cast(x, kMxfp8Transposed, kRowwise).data().read());
    CHECK(sizes_of(nvte_tensor_shape(q)) == Sizes{M, N});

    const Tensor y = unquantized(M, N), usual = unquantized(M, N);
    nvte_dequantize(q, y, nullptr);
    nvte_dequantize(cast(x, kMxfp8, kColumnwise), usual, nullptr);
    CHECK(y.contents() == usual.contents());
  }
  const Tensor moved = quantized(kMxfp8Transposed, M, N, kColumnwise).swizzled();
  nvte_swizzle_scaling_factors(copies[0], moved, nullptr);
  CHECK(moved.at(kNVTEColumnwiseScaleInv).read() == copies[1].at(kNVTEColumnwiseScaleInv).read());
}

TEST(scales_of_the_unpadded_shape_have_no_padding) {
  const size_t m = 3, n = 96;
  const Tensor x = values(m, n);
  for (const Format &format : {kMxfp8, kNvfp4, kMxfp4}) {
    context = format.name;
    const size_t blocks = n / format.block, stride = up(blocks, 4);
    const Tensor padded = cast(x, format, kRowwise);
    Tensor q =
        quantized(format, m, n, kRowwise).set(kNVTERowwiseScaleInv, {format.scale, {m, blocks}});
    nvte_quantize(x, q, nullptr);
    for (size_t row = 0; row < m; ++row) {
      CHECK(slice(q.at(kNVTERowwiseScaleInv).read(), row * blocks, blocks) ==
            slice(padded.at(kNVTERowwiseScaleInv).read(), row * stride, blocks));
    }
    const Tensor y = unquantized(m, n), expected = unquantized(m, n);
    nvte_dequantize(q, y, nullptr), nvte_dequantize(padded, expected, nullptr);
    CHECK(y.contents() == expected.contents());

    const Tensor swizzled = quantized(format, m, n, kRowwise).swizzled();
    nvte_swizzle_scaling_factors(q, swizzled, nullptr);
    CHECK(swizzled.at(kNVTERowwiseScaleInv).read() ==
          cast(x, format, kRowwise, true).at(kNVTERowwiseScaleInv).read());
    REFUSED(nvte_quantize(x, q.swizzled(), nullptr),
            "output's kNVTERowwiseScaleInv has shape [3, ");
  }
}
