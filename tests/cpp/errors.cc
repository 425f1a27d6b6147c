// Calls that are refused: the message names the argument, and nothing is written.

#include "tensors.h"

#define REFUSED_CAST(x, output, config, ...)                       \
  do {                                                             \
    const Tensor q = output;                                       \
    REFUSED(nvte_quantize_v2(x, q, config, nullptr), __VA_ARGS__); \
    CHECK(q.untouched());                                          \
  } while (false)

Tensor mxfp8() { return quantized(kMxfp8, 32, 64); }
Tensor nvfp4() { return quantized(kNvfp4, 32, 64); }

TEST(bad_inputs) {
  const Buffer data = values(32, 64).data();
  REFUSED_CAST(Tensor(data.as(kNVTEInt16, {32, 64})), mxfp8(), nullptr,
               "nvte_quantize_v2: input has dtype int16");
  REFUSED_CAST(Tensor(data.as(kNVTENumTypes, {32, 64})), mxfp8(), nullptr,
               "input's kNVTERowwiseData has dtype 12");
  REFUSED_CAST(Tensor(Buffer().as(kNVTEBFloat16, {32, 64})), mxfp8(), nullptr,
               "input has shape [32, 64]", "null");
  REFUSED_CAST(Tensor(), mxfp8(), nullptr, "input's kNVTERowwiseData is not set");
  REFUSED_CAST(values(64, 32), mxfp8(), nullptr, "output is 32 x 64", "input", "64 x 32");
  REFUSED_CAST(Tensor(data).set(kNVTEScale, floats({1})), mxfp8(), nullptr,
               "input's kNVTEScale is set");
  REFUSED_CAST(Tensor(data.as(kNVTEBFloat16, {SIZE_MAX, SIZE_MAX})), mxfp8(), nullptr, "input",
               "so large");
  REFUSED_CAST(values(3, 7), quantized(kNvfp4, 3, 7, kRowwise), nullptr, "even, not 7");
}

TEST(bad_outputs) {
  const Tensor x = values(32, 64);
  REFUSED_CAST(x, Tensor(kMxfp8.mode), nullptr, "output is without data");
  REFUSED_CAST(x, Tensor(NVTE_BLOCK_SCALING_2D), nullptr,
               "output's scaling mode is NVTE_BLOCK_SCALING_2D");
  REFUSED_CAST(x, unquantized(32, 64, kNVTEFloat8E4M3), nullptr, "output has dtype float8_e4m3fn");
  REFUSED_CAST(x, mxfp8().set(kNVTERowwiseData, {kNVTEByte, {32, 64}}), nullptr,
               "output's kNVTERowwiseData has dtype uint8");
  REFUSED_CAST(x, mxfp8().set(kNVTEColumnwiseData, {kNVTEFloat8E5M2, {32, 64}}), nullptr,
               "output's kNVTEColumnwiseData has dtype float8_e5m2");
  REFUSED_CAST(x, nvfp4().set(kNVTEColumnwiseData, {kNVTEFloat4E2M1, {32, 64}}), nullptr,
               "output's kNVTEColumnwiseData has shape [32, 64]");
  REFUSED_CAST(x, mxfp8().set(kNVTEColumnwiseScaleInv, {}), nullptr,
               "output's kNVTEColumnwiseScaleInv is not set");
  REFUSED_CAST(x, nvfp4().set(kNVTEAmax, {kNVTEBFloat16, {1}}), nullptr,
               "output's kNVTEAmax has dtype bfloat16");

  Tensor twice = mxfp8();
  REFUSED_CAST(x, twice.set(kNVTEColumnwiseData, twice.data()), nullptr,
               "output's kNVTEColumnwiseData is in the same memory as output's kNVTERowwiseData");
  const Buffer huge = Buffer().as(kNVTEFloat8E4M3, {SIZE_MAX, 32});
  REFUSED_CAST(x, mxfp8().set(kNVTERowwiseData, huge), nullptr, "output", "so large");
}

TEST(scales_must_be_exact_except_in_plain_mxfp8_casts) {
  const Tensor x = values(32, 64), y = unquantized(32, 64);
  const auto scaled = [](Tensor q, Buffer scales) { return q.set(kNVTERowwiseScaleInv, scales); };
  REFUSED_CAST(x, scaled(nvfp4(), {kNVTEFloat8E4M3, {64, 4}}), nullptr, "[64, 4]", "[128, 4]",
               "[32, 4]");
  REFUSED_CAST(x, scaled(nvfp4(), {kNVTEByte, {128, 4}}), nullptr,
               "kNVTERowwiseScaleInv has dtype uint8");
  REFUSED_CAST(x, scaled(nvfp4(), {kNVTEFloat8UE5M3, {128, 4}}), nullptr,
               "kNVTEColumnwiseScaleInv has dtype");
  for (Buffer scales : {Buffer(kNVTEFloat8E8M0, {128, 8}), Buffer(kNVTEByte, {128, 4})}) {
    const Tensor q = scaled(quantized(kMxfp8, 32, 64, kRowwise), scales);
    REFUSED(nvte_dequantize(q, y, nullptr), "input's kNVTERowwiseScaleInv has");
    REFUSED(nvte_swiglu(values(32, 128), q, nullptr), "output's kNVTERowwiseScaleInv has");
    REFUSED(nvte_swizzle_scaling_factors(q, mxfp8().swizzled(), nullptr),
            "input's kNVTERowwiseScaleInv has");
    CHECK(q.untouched() && y.untouched());
  }
}

TEST(options_that_clash_are_both_named) {
  const Tensor x = values(32, 64), state(Buffer(kNVTEInt32, {2}));
  const auto stochastic = [] { return Config().set(kNVTEQuantizationConfigStochasticRounding); };
  REFUSED_CAST(x, mxfp8(), stochastic(), "stochastic rounding", "mxfp8");
  REFUSED_CAST(x, unquantized(32, 64), stochastic(), "stochastic rounding", "unquantized output");
  REFUSED_CAST(x, nvfp4(), stochastic().set(kNVTEQuantizationConfigNVFP44Over6Mode), "Over6Mode",
               "stochastic");
  REFUSED_CAST(x, nvfp4(), stochastic().set(kNVTEQuantizationConfigRNGState, NVTETensor(state)),
               "RNGState has dtype int32");
  REFUSED_CAST(x, nvfp4().set_value(kNVTENVFP4E4M3Max, 256), nullptr, "kNVTENVFP4E4M3Max 256",
               "Over6Mode");
  REFUSED_CAST(x, nvfp4().set_value(kNVTERowScaledNVFP4, true),
               Config().set(kNVTEQuantizationConfigNVFP42DQuantization), "kNVTERowScaledNVFP4",
               "NVFP42DQuantization");
  REFUSED(nvte_quantize_noop(x, mxfp8(), Tensor(floats({1, 1})), nullptr),
          "noop tensor has shape [2]");
}

TEST(bad_dequantize) {
  const Tensor x = values(32, 64), q = cast(x, kMxfp8);
  REFUSED(nvte_dequantize(x, unquantized(32, 64), nullptr), "input's scaling mode");
  REFUSED(nvte_dequantize(q, unquantized(64, 32), nullptr), "output is 64 x 32");
  REFUSED(nvte_dequantize(q, unquantized(32, 64, kNVTEInt32), nullptr), "output has dtype int32");
}

TEST(bad_swizzles) {
  const Tensor from = quantized(kMxfp8, 32, 64, kRowwise), to = mxfp8().swizzled();
  const auto swizzle = [](const Tensor &from, const Tensor &to) {
    nvte_swizzle_scaling_factors(from, to, nullptr);
  };
  REFUSED(swizzle(from, mxfp8()), "output's WithGEMMSwizzledScales flag is 0");
  REFUSED(swizzle(to, to), "input's WithGEMMSwizzledScales flag is 1");
  REFUSED(swizzle(mxfp8(), to), "input is scaled in both directions");
  REFUSED(swizzle(from, nvfp4().swizzled()), "output's scaling mode");
  REFUSED(swizzle(from, Tensor(kMxfp8.mode).swizzled()), "output is without data");
  REFUSED(swizzle(from, quantized(kMxfp8, 32, 32).swizzled()), "output is 32 x 32");
  REFUSED(
      swizzle(from, mxfp8().swizzled().set(kNVTERowwiseScaleInv, from.at(kNVTERowwiseScaleInv))),
      "output is in the same memory as input");
  CHECK(to.untouched());
}

TEST(one_bad_member_stops_them_all) {
  const Tensor x = values(32, 64), good = mxfp8(), bad = mxfp8().set(kNVTEAmax, floats({1, 2}));
  NVTETensor inputs[] = {x, x}, outputs[] = {good, bad};
  REFUSED(nvte_multi_tensor_quantize(inputs, outputs, nullptr, 2, nullptr),
          "outputs[1]'s kNVTEAmax has shape [2]");
  REFUSED(nvte_multi_tensor_quantize(nullptr, outputs, nullptr, 2, nullptr), "inputs is null");
  const size_t splits[] = {16, 17};
  REFUSED(nvte_group_amax(x, outputs, splits, 2, nullptr), "the sum of splits is 33", "32 rows");
  CHECK(good.untouched());
}

TEST(bad_groups) {
  const Members members{{128, 256}};
  const Tensor x = members.values(64);
  const auto refused = [&](int param, Buffer buffer, const char *message) {
    const Tensor q = members.quantized(kMxfp8, 64).set(param, buffer);
    REFUSED(nvte_group_quantize(x, q, nullptr, nullptr), message);
    CHECK(q.untouched());
  };
  if (on_host()) {
    refused(kNVTEGroupedFirstDims, integers({128, 100}), "kNVTEGroupedFirstDims[1] is 100");
    refused(kNVTEGroupedFirstDims, integers({128, 384}),
            "member 1 of kNVTEGroupedFirstDims is 384 x 64");
    refused(kNVTEGroupedTensorOffsets, integers({0, 128, 384}),
            "kNVTEGroupedTensorOffsets[1] is 128");
  }
  refused(kNVTEGroupedTensorOffsets, Buffer(kNVTEInt64, {0}),
          "output's kNVTEGroupedTensorOffsets has shape [0]");
  refused(kNVTEGroupedRowwiseData, {kNVTEFloat8E4M3, {100}},
          "output's kNVTEGroupedRowwiseData has shape [100]");
  refused(kNVTEGroupedRowwiseScaleInv, {kNVTEFloat8E8M0, {100}},
          "output's kNVTEGroupedRowwiseScaleInv has shape [100]");

  const Tensor q = members.quantized(kMxfp8, 64);
  REFUSED(nvte_group_quantize(Members{{128, 128, 128}}.values(64), q, nullptr, nullptr),
          "output's member count is 2");
  REFUSED(nvte_group_quantize(members.values(64).set(kNVTERowwiseData, {kNVTEBFloat16, {64}}), q,
                              nullptr, nullptr),
          "input's kNVTEGroupedRowwiseData has shape [64]", "24576");
}
