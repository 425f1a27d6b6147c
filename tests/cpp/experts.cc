// What a mixture of experts asks of a group: members of any size, a factor per row, and a second
// cast of tokens that arrived quantized.

#include "tensors.h"

const int kScales[] = {kNVTERowwiseScaleInv, kNVTEColumnwiseScaleInv};

TEST(members_of_any_size_are_padded_by_themselves) {
  const size_t n = 96;
  for (const Members &members : {Members{{4, 0, 130, 30}, 6}, Members{{40, 40}}}) {
    for (const Format &format : {kMxfp8, kMxfp8Transposed, kNvfp4}) {
      context = format.name;
      const Tensor x = members.values(n), y = members.unquantized(n);
      Tensor q = members.quantized(format, n).swizzled();
      const size_t worst = members.capacity() + 127 * members.count();
      for (int slot : kScales) q.set(slot, {format.scale, {up(worst, 128) * 8}});
      ok(mxcast_set_group_align(q, format.fp4() ? 2 : 1));
      nvte_group_quantize(x, q, nullptr, nullptr);
      nvte_group_dequantize(q, y, nullptr);

      std::vector<Tensor> qs, ys;
      for (size_t i = 0; i < members.count(); ++i) {
        qs.push_back(cast(rows_of(x, members.first(i), members.rows[i], n), format, kBoth, true));
        nvte_dequantize(qs[i], ys.emplace_back(unquantized(members.rows[i], n)), nullptr);
      }
      check_joined(q, qs), check_joined(y, ys);
    }
  }

  const Members members{{3, 130}};
  const Tensor x = members.values(n), q = members.quantized(kMxfp8, n);
  ok(mxcast_set_group_align(q, 1));
  REFUSED(nvte_group_quantize(x, q, nullptr, nullptr), "output's kNVTEGroupedRowwiseScaleInv",
          "1536 bytes");
  ok(mxcast_set_group_align(q, 0));
  if (on_host()) REFUSED(nvte_group_quantize(x, q, nullptr, nullptr), "FirstDims[0] is 3", "128");
  CHECK(q.untouched());
}

// A group that holds the buffers of `members`, one after another, and says which sizes vary.
Tensor join(NVTEScalingMode mode, const std::vector<Tensor> &members) {
  Integers rows, cols, offsets{0};
  for (const Tensor &member : members) {
    const Sizes shape = sizes_of(nvte_tensor_shape(member));
    rows.push_back(shape[0]), cols.push_back(shape[1]);
    offsets.push_back(offsets.back() + product(shape));
  }
  const auto varies = [](const Integers &sizes) {
    return sizes != Integers(sizes.size(), sizes[0]);
  };
  const size_t size = offsets.back(), m = !varies(rows)  ? rows[0]
                                          : varies(cols) ? 1
                                                         : size / cols[0];
  Tensor group(mode, members.size(), {m, size / m});
  if (varies(rows)) group.set(kNVTEGroupedFirstDims, integers(rows));
  if (varies(cols)) group.set(kNVTEGroupedLastDims, integers(cols));
  for (const auto &[param, bytes] : joined(members)) {
    const NVTEDType dtype = members[0].at(param).dtype;
    group.set(param, {dtype, {bytes.size() * 8 / bits(dtype)}, bytes});
  }
  return group.set(kNVTEGroupedTensorOffsets, integers(offsets));
}

TEST(scales_are_swizzled_for_members_of_any_shape) {
  const std::vector<Sizes> groups[] = {
      {{130, 160}, {33, 64}, {1, 32}}, {{128, 64}, {200, 64}, {64, 64}}, {{128, 32}, {128, 160}}};
  for (const auto &shapes : groups) {
    std::vector<Tensor> compact, swizzled, blank;
    for (const Sizes &shape : shapes) {
      const Tensor x = values(shape[0], shape[1], compact.size());
      compact.push_back(cast(x, kMxfp8)), swizzled.push_back(cast(x, kMxfp8, kBoth, true));
      blank.push_back(quantized(kMxfp8, shape[0], shape[1]));
    }
    const Tensor there = join(kMxfp8.mode, blank).swizzled(), back = join(kMxfp8.mode, blank);
    nvte_swizzle_grouped_scaling_factors(join(kMxfp8.mode, compact), there, nullptr);
    nvte_unswizzle_grouped_scaling_factors(there, back, nullptr);
    for (int slot : kScales) {
      CHECK(there.at(slot).read() == joined(swizzled).at(slot));
      CHECK(back.at(slot).read() == joined(compact).at(slot));
    }
  }
}

TEST(members_that_vary_in_width_are_decoded_with_any_rows) {
  for (size_t m : {96, 160}) {
    for (Directions direction : {kRowwise, kColumnwise}) {
      std::vector<Tensor> qs, ys, blank;
      for (size_t n : {128, 256, 128}) {
        qs.push_back(cast(values(m, n, qs.size()), kMxfp8, direction));
        nvte_dequantize(qs.back(), ys.emplace_back(unquantized(m, n)), nullptr);
        blank.push_back(unquantized(m, n));
      }
      const Tensor y = join(NVTE_DELAYED_TENSOR_SCALING, blank);
      nvte_group_dequantize(join(kMxfp8.mode, qs), y, nullptr);
      check_joined(y, ys);
    }
  }
}

TEST(row_factors_of_a_group_equal_those_of_its_members) {
  const Members members{{128, 0, 128}, 128};
  const size_t n = 64, live = 256;
  const Tensor x = members.values(2 * n), grad = members.values(n, 2);
  const Floats all = noise(members.capacity() + 5, 3);
  const Tensor factors(floats(all)), factors_grad(Buffer(kNVTEFloat32, {members.capacity()}));
  const Tensor y = members.quantized(kMxfp8, n), clamped = members.quantized(kMxfp8, n);
  const Tensor dx = members.quantized(kMxfp8, 2 * n);
  nvte_group_scaled_swiglu(x, factors, y, nullptr);
  nvte_group_scaled_clamped_swiglu(x, factors, clamped, 1.3, 1.5, 0.25, nullptr);
  Config config;
  ok(mxcast_set_row_factors(config, factors, factors_grad));
  ok(mxcast_group_backward("swiglu", grad, x, dx, nullptr, nullptr, config, nullptr));

  std::vector<Tensor> ys, clampeds, dxs;
  for (size_t first : {0, 128}) {
    const Tensor own_x = rows_of(x, first, 128, 2 * n), own(floats(slice(all, first, 128)));
    const Tensor own_grad(Buffer(kNVTEFloat32, {128}));
    nvte_scaled_swiglu(own_x, own, ys.emplace_back(quantized(kMxfp8, 128, n)), 0, nullptr);
    nvte_scaled_clamped_swiglu(own_x, own, clampeds.emplace_back(quantized(kMxfp8, 128, n)), 1.3,
                               1.5, 0.25, 0, nullptr);
    nvte_scaled_dswiglu(rows_of(grad, first, 128, n), own_x, own,
                        dxs.emplace_back(quantized(kMxfp8, 128, 2 * n)), own_grad, 0, nullptr);
    const Floats found = slice(factors_grad.data().floats(), first, 128),
                 expected = own_grad.data().floats();
    for (size_t i = 0; i < 128; ++i) CHECK(std::abs(found[i] - expected[i]) < 1e-4);
  }
  check_joined(y, ys), check_joined(clamped, clampeds), check_joined(dx, dxs);
  CHECK(slice(factors_grad.data().read(), 4 * live, 4 * 128) == Bytes(4 * 128, kPoison));
  REFUSED(ok(mxcast_group_forward("swiglu", x, y, config, nullptr)), "grad is missing",
          "row_factors_grad");
  REFUSED(nvte_group_scaled_swiglu(x, Tensor(floats(noise(live))), y, nullptr),
          "row_factors has shape [256]");
}

TEST(requantizing_equals_decoding_and_casting_each_member) {
  const Members members{{0, 128, 0, 256}, 128};
  const size_t m = members.capacity(), n = 256;
  const Tensor x = values(m, n),
               offsets(members.group(kMxfp8.mode, n).at(kNVTEGroupedTensorOffsets));
  for (const Format &format : {kMxfp8, kMxfp8E5m2}) {
    context = format.name;
    const Tensor q = quantized(kMxfp8, m, n).set(kNVTERowwiseData, {}), y = unquantized(m, n);
    const bool decodes = format.element == kMxfp8.element;
    nvte_group_requantize(cast(x, format, kRowwise), q, offsets, decodes ? NVTETensor(y) : nullptr,
                          nullptr, nullptr);

    std::vector<Tensor> qs, ys;
    for (size_t i : {1, 3}) {
      const Tensor arrived =
          cast(rows_of(x, members.first(i), members.rows[i], n), format, kRowwise, true);
      nvte_dequantize(arrived, ys.emplace_back(unquantized(members.rows[i], n)), nullptr);
      qs.push_back(
          cast(ys.back(), kMxfp8, kColumnwise, true).set(kScales[0], arrived.at(kScales[0])));
    }
    check_joined(q, qs);
    if (decodes) check_joined(y, ys);
    uint8_t swizzled = 0;
    nvte_get_tensor_param_v2(q, kNVTEWithGEMMSwizzledScales, &swizzled, 1, nullptr);
    CHECK(swizzled == 1);
  }
}

TEST(bad_requantize_arguments) {
  const size_t m = 256, n = 128;
  const Tensor arrived = quantized(kMxfp8, m, n, kRowwise), q = quantized(kMxfp8, m, n),
               y = unquantized(m, n);
  const Buffer whole = integers({0, m * n});
  const auto requantize = [&](const Tensor &from, const Tensor &to, const Buffer &offsets) {
    nvte_group_requantize(from, to, Tensor(offsets), y, nullptr, nullptr);
  };
  REFUSED(requantize(quantized(kNvfp4, m, n), q, whole), "input's scaling mode");
  REFUSED(requantize(quantized(kMxfp8, m, n).swizzled(), q, whole),
          "input's WithGEMMSwizzledScales");
  REFUSED(requantize(quantized(kMxfp8, m, 96), q, whole), "input has shape [256, 96]");
  REFUSED(requantize(arrived, quantized(kMxfp8, m, n, kRowwise), whole),
          "output's kNVTEColumnwiseData");
  REFUSED(requantize(arrived, quantized(kMxfp8, m, n, kColumnwise), whole),
          "output's kNVTERowwiseScaleInv");
  REFUSED(requantize(arrived, quantized(kMxfp8E5m2, m, n), whole),
          "output's kNVTEColumnwiseData has dtype");
  REFUSED(requantize(arrived, q, integers({0})), "offsets has shape [1]");
  REFUSED(requantize(arrived, q, whole.as(kNVTEInt32, {4})), "offsets has dtype int32");
  // Three steps write the columnwise copy, the swizzled scales and the values.
  const auto with_scales_in = [&](const Buffer &memory) {
    return quantized(kMxfp8, m, n).set(kNVTERowwiseScaleInv, memory.as(kNVTEFloat8E8M0, {m, 4}));
  };
  REFUSED(requantize(arrived, with_scales_in(arrived.data()), whole),
          "output's kNVTERowwiseScaleInv is in the same memory as input's kNVTERowwiseData");
  REFUSED(requantize(arrived, with_scales_in(y.data()), whole),
          "dequantized is in the same memory as output's kNVTERowwiseScaleInv");
  const Buffer shared = q.at(kNVTEColumnwiseScaleInv);
  REFUSED(requantize(arrived, with_scales_in(shared).set(kNVTEColumnwiseScaleInv, shared), whole),
          "in the same memory as output's kNVTEColumnwiseScaleInv");
  if (on_host()) {
    REFUSED(requantize(arrived, q, integers({0, 100 * n})), "offsets[1] is 12800");
    REFUSED(requantize(arrived, q, integers({128 * n, m * n})), "offsets[0] is 16384");
    REFUSED(requantize(arrived, q, integers({0, 384 * n})), "member 0 of offsets is 384 x 128");
  }
  CHECK(q.untouched() && y.untouched() && arrived.untouched());
}
