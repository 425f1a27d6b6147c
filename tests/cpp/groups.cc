// Grouped tensors, and tensors that are split by rows on the host.

#include "tensors.h"

TEST(a_group_equals_its_members) {
  const size_t n = 96;
  for (const Members &members : {Members{{128, 0, 0, 256}, 128}, Members{{128, 128}}}) {
    for (const Format &format : kFormats) {
      for (bool swizzled : {false, true}) {
        context = format.name;
        const Tensor x = members.values(n), y = members.unquantized(n);
        Tensor q = members.quantized(format, n).swizzled(swizzled);
        q.set(kNVTEAmax, floats(Floats(members.count(), 0)));
        if (format.mode == kNvfp4.mode) nvte_group_compute_amax_with_config(x, q, nullptr, nullptr);
        nvte_group_quantize(x, q, nullptr, nullptr);
        nvte_group_dequantize(q, y, nullptr);

        std::vector<Tensor> qs, ys;
        for (size_t i = 0; i < members.count(); ++i) {
          const size_t m = members.rows[i];
          const Tensor member = rows_of(x, members.first(i), m, n);
          qs.push_back(quantized(format, m, n)
                           .swizzled(swizzled)
                           .set(kNVTEAmax, floats({amax_of(member.data().floats())})));
          nvte_quantize(member, qs.back(), nullptr);
          nvte_dequantize(qs.back(), ys.emplace_back(unquantized(m, n)), nullptr);
        }
        check_joined(q, qs), check_joined(y, ys);
      }
    }
  }
}

TEST(members_may_vary_in_width) {
  for (Integers rows : {Integers{128, 128}, Integers{256, 128}}) {
    const Integers cols{128, 256}, offsets{0, rows[0] * 128, rows[0] * 128 + rows[1] * 256};
    const size_t size = offsets[2];
    const bool both = rows[0] != rows[1];
    const Sizes shape = both ? Sizes{1, size} : Sizes{128, 384};
    Tensor x(NVTE_DELAYED_TENSOR_SCALING, 2, shape), q(kMxfp8.mode, 2, shape);
    x.set(kNVTERowwiseData, bfloats({size}, noise(size)));
    for (int param : {kNVTERowwiseData, kNVTEColumnwiseData})
      q.set(param, {kMxfp8.element, {size}});
    for (int param : {kNVTERowwiseScaleInv, kNVTEColumnwiseScaleInv})
      q.set(param, {kMxfp8.scale, {size / 32}});
    q.set(kNVTEGroupedLastDims, integers(cols)).set(kNVTEGroupedTensorOffsets, integers(offsets));
    if (both) q.set(kNVTEGroupedFirstDims, integers(rows));
    nvte_group_quantize(x, q, nullptr, nullptr);

    std::vector<Tensor> members;
    for (size_t i : {0, 1}) {
      const Sizes shape{size_t(rows[i]), size_t(cols[i])};
      members.push_back(
          cast(Tensor(bfloats(shape, slice(noise(size), offsets[i], product(shape)))), kMxfp8));
    }
    check_joined(q, members);
  }
}

TEST(short_uniform_members_are_one_tall_matrix) {
  const Members members{{32, 32, 32}};
  const Tensor x = members.values(64), y = members.unquantized(64), whole = unquantized(96, 64);
  const Tensor q = members.quantized(kMxfp8, 64).set(kNVTEAmax, floats({0, 9, 0}));
  nvte_group_quantize(x, q, nullptr, nullptr);
  check_joined(q, {cast(values(96, 64), kMxfp8)});
  const auto amax = [&](size_t first) {
    return amax_of(rows_of(x, first, 32, 64).data().floats());
  };
  CHECK(q.at(kNVTEAmax).floats() == Floats{amax(0), 9, amax(64)});
  nvte_group_dequantize(q, y, nullptr);
  nvte_dequantize(cast(values(96, 64), kMxfp8), whole, nullptr);
  check_joined(y, {whole});
}

TEST(a_group_of_nothing_is_no_error) {
  const Members members{{0, 0}};
  const Tensor x = members.values(64), q = members.quantized(kMxfp8, 64), dbias = members.dbias(64);
  nvte_group_quantize(x, q, nullptr, nullptr);
  nvte_group_dequantize(q, x, nullptr);
  with_workspace([&](auto &w) { nvte_group_quantize_dbias(x, q, dbias, w, nullptr, nullptr); });
  CHECK(dbias.data().floats() == Floats(128));
}

TEST(grouped_swizzles_pad_each_member) {
  const size_t n = 96;
  for (const Members &members :
       {Members{{128, 0, 256}}, Members{{128, 128}}, Members{{32, 32, 32}}}) {
    const Tensor x = members.values(n), compact = members.quantized(kMxfp8, n);
    nvte_group_quantize(x, compact, nullptr, nullptr);
    Tensor there = members.group(kMxfp8.mode, n).swizzled(), back = members.group(kMxfp8.mode, n);
    Tensor again = members.group(kMxfp8.mode, n).swizzled();
    const int slots[] = {kNVTERowwiseScaleInv, kNVTEColumnwiseScaleInv};
    for (Tensor *group : {&there, &back, &again}) {
      for (int slot : slots) group->set(slot, {kMxfp8.scale, {1536}});
    }
    nvte_swizzle_grouped_scaling_factors(compact, there, nullptr);
    nvte_unswizzle_grouped_scaling_factors(there, back, nullptr);
    nvte_swizzle_grouped_scaling_factors(back, again, nullptr);
    CHECK(again.contents() == there.contents());

    for (bool swizzled : {false, true}) {
      std::vector<Tensor> scales(members.count());
      for (size_t i = 0; i < members.count(); ++i) {
        const Tensor q =
            cast(rows_of(x, members.first(i), members.rows[i], n), kMxfp8, kBoth, swizzled);
        for (int slot : slots) scales[i].set(slot, q.at(slot));
      }
      check_joined(swizzled ? there : back, scales);
    }
  }
}

TEST(a_grouped_swizzle_tells_the_form_of_its_scales_by_their_length) {
  // With 65 rows, the last columnwise block of each member is ragged.
  const Members members{{65, 65}};
  const size_t n = 64;
  const int slots[] = {kNVTERowwiseScaleInv, kNVTEColumnwiseScaleInv};
  const std::map<int, size_t> unpadded{{slots[0], 65 * 4}, {slots[1], 3 * 128}};
  const auto swizzle = [&](const std::map<int, Bytes> &scales) {
    Tensor from = members.group(kMxfp8.mode, n), to = members.group(kMxfp8.mode, n).swizzled();
    for (const auto &[slot, bytes] : scales) {
      from.set(slot, {kMxfp8.scale, {bytes.size()}, bytes});
      to.set(slot, {kMxfp8.scale, {1024}});
    }
    nvte_swizzle_grouped_scaling_factors(from, to, nullptr);
    return to;
  };
  for (bool padded : {false, true}) {
    std::map<int, Bytes> all;
    std::vector<Tensor> expected(2);
    for (uint32_t i : {0, 1}) {
      const Tensor x = values(65, n, i), compact = cast(x, kMxfp8);
      for (int slot : slots) {
        const Bytes own = slice(compact.at(slot).read(), 0, padded ? 512 : unpadded.at(slot));
        all[slot].insert(all[slot].end(), own.begin(), own.end());
        expected[i].set(slot, cast(x, kMxfp8, kBoth, true).at(slot));
      }
    }
    check_joined(swizzle(all), expected);
  }
  REFUSED(swizzle({{slots[0], Bytes(2000)}}), "kNVTEGroupedRowwiseScaleInv has shape [2000]",
          "[1024]", "[520]");
  REFUSED(swizzle({{slots[1], Bytes(5 * 128)}}), "kNVTEGroupedColumnwiseScaleInv", "[768]");
}

TEST(rows_to_spare_need_no_memory) {
  const Members roomy{{128, 0, 0, 256}, 128}, exact{roomy.rows};
  const size_t n = 160;
  // The buffers of `exact`, in a group with the logical shape of `roomy`. Its data is labelled
  // with that shape too, though the last rows do not exist.
  const auto with_spare_rows = [&](const Tensor &buffers) {
    Tensor group = roomy.group(nvte_grouped_tensor_scaling_mode(buffers), n);
    for (const auto &[param, bytes] : buffers.contents()) {
      const Buffer &buffer = buffers.at(param);
      group.set(param, param <= kNVTEColumnwiseData ? buffer.as(buffer.dtype, {512, n}) : buffer);
    }
    return group;
  };
  const auto results = [&](auto as_passed) {
    const Tensor q = exact.quantized(kMxfp8, n), y = exact.unquantized(n), dbias = exact.dbias(n);
    const Tensor x = as_passed(exact.values(n)), grad = as_passed(exact.values(n, 2));
    const Tensor output = as_passed(q), decoded = as_passed(y);
    const Tensor workspace = with_workspace(
        [&](auto &w) { nvte_group_quantize_dbias_drelu(grad, x, output, dbias, w, nullptr); });
    nvte_group_dequantize(output, decoded, nullptr);
    return std::vector{q.contents(), y.contents(), dbias.contents()};
  };
  CHECK(results(with_spare_rows) == results([](const Tensor &same) { return same; }));

  // The amaxes that NVFP4 needs first end there too. This input is labelled as it is allocated.
  const Tensor x = exact.values(n);
  const Tensor expected = exact.quantized(kNvfp4, n).set(kNVTEAmax, floats({8, 8, 8, 8}));
  const Tensor found = with_spare_rows(expected).set(kNVTEAmax, floats({9, 9, 9, 9}));
  nvte_group_amax_graph_safe(x, expected, nullptr);
  nvte_group_amax_graph_safe(with_spare_rows(x).set(kNVTERowwiseData, x.data()), found, nullptr);
  CHECK(found.at(kNVTEAmax).floats() == expected.at(kNVTEAmax).floats());

  if (on_host()) {
    const Tensor q = exact.quantized(kMxfp8, n).set(kNVTERowwiseScaleInv, {kMxfp8.scale, {2048}});
    REFUSED(nvte_group_quantize(exact.values(n), q, nullptr, nullptr),
            "output's kNVTEGroupedRowwiseScaleInv has shape [2048]");
    CHECK(q.untouched());
  }
}

TEST(grouped_hadamard_calls_equal_their_members) {
  const Members members{{128, 0, 256}};
  const size_t n = 48, *const splits = members.rows.data();
  const Tensor x = values(384, n), matrix(bfloats({16, 16}, hadamard_entries(kHadamardMask)));
  const auto with_amaxes = [](Tensor q, size_t count) {
    q.set(kNVTEAmax, floats(Floats(count, 9)));
    return q.set(kNVTEColumnwiseAmax, floats(Floats(count, 9)));
  };
  std::vector<Tensor> alone, split, transposed;
  for (size_t i = 0; i < members.count(); ++i) {
    const size_t m = members.rows[i];
    const Tensor member = rows_of(x, members.first(i), m, n);
    alone.push_back(with_amaxes(quantized(kNvfp4, m, n), 1));
    nvte_hadamard_transform_amax(member, alone[i], 0, kHadamardMask, nullptr);
    nvte_quantize_with_hadamard_transform(member, alone[i], matrix, nullptr, nullptr);
    // The outputs of an empty member are left unset.
    split.push_back(m ? with_amaxes(quantized(kNvfp4, m, n), 1) : Tensor());
    transposed.push_back(m ? quantized(kNvfp4, n, m, kRowwise) : Tensor());
    transposed[i].set(kNVTEAmax, alone[i].at(kNVTEColumnwiseAmax));
  }

  NVTETensor outputs[] = {split[0], split[1], split[2]};
  nvte_group_hadamard_transform_amax(x, outputs, splits, 3, 0, kHadamardMask, nullptr);
  nvte_group_hadamard_transform_cast_fusion(x, outputs, matrix, splits, 3, nullptr, nullptr,
                                            nullptr);
  NVTETensor copies[] = {transposed[0], transposed[1], transposed[2]};
  nvte_group_hadamard_transform_cast_fusion_columnwise(x, copies, matrix, splits, 3, nullptr,
                                                       nullptr);
  for (size_t i : {0, 2}) {
    CHECK(split[i].contents() == alone[i].contents());
    CHECK(transposed[i].data().read() == alone[i].at(kNVTEColumnwiseData).read());
    CHECK(transposed[i].at(kNVTERowwiseScaleInv).read() ==
          alone[i].at(kNVTEColumnwiseScaleInv).read());
  }

  const Tensor all = members.values(n), q = with_amaxes(members.quantized(kNvfp4, n), 3);
  nvte_group_hadamard_transform_amax_graph_safe(all, q, 0, kHadamardMask, nullptr);
  nvte_group_hadamard_transform_cast_fusion_graph_safe(all, q, matrix, nullptr, nullptr, nullptr);
  check_joined(q, alone);
}

TEST(grouped_amaxes) {
  const Members members{{128, 0, 128}};
  Floats all(256 * 32);
  all[5] = -2, all[128 * 32] = 3;
  const Tensor x = members.values(32).set(kNVTERowwiseData, bfloats({all.size()}, all)),
               skip(floats({1}));
  Tensor q(kNvfp4.mode, 3, {256, 32});
  q.set(kNVTEAmax, floats({9, 9, 9})).set(kNVTEColumnwiseAmax, floats({9, 9, 9}));
  nvte_group_compute_amax_with_config(
      x, q, Config().set(kNVTEQuantizationConfigNoopTensor, NVTETensor(skip)), nullptr);
  CHECK(q.at(kNVTEAmax).floats() == Floats{9, 9, 9});
  nvte_group_compute_amax_with_config(x, q, nullptr, nullptr);
  CHECK(q.at(kNVTEAmax).floats() == Floats{2, 0, 3} &&
        q.at(kNVTEColumnwiseAmax).floats() == Floats{9, 9, 9});
  nvte_group_amax_graph_safe(x, q, nullptr);
  CHECK(q.at(kNVTEColumnwiseAmax).floats() == Floats{2, 0, 3});
}

TEST(splits_on_the_host_equal_their_members) {
  const Members members{{64, 0, 130}};
  const size_t n = 32;
  const Tensor x = values(194, n);
  for (bool row_scaled : {false, true}) {
    const auto fresh = [&](size_t m) {
      Tensor q = quantized(kNvfp4, m, n).set_value(kNVTERowScaledNVFP4, row_scaled);
      q.set(kNVTEAmax, floats(Floats(row_scaled ? m : 1, 9)));
      return q.set(kNVTEColumnwiseAmax, floats(Floats(row_scaled ? n : 1, 9)));
    };
    const Tensor q[] = {fresh(64), Tensor(), fresh(130)};
    NVTETensor outputs[] = {q[0], q[1], q[2]};
    (row_scaled ? nvte_group_nvfp4_compute_amax : nvte_group_amax)(x, outputs, members.rows.data(),
                                                                   3, nullptr);
    const auto amaxes = q[2].contents();
    nvte_group_nvfp4_quantize_with_amax(x, outputs, members.rows.data(), 3, nullptr, nullptr);

    Config config;
    ok(mxcast_set_compute_amax(config, 1));
    for (size_t i : {0, 2}) {
      const Tensor alone = fresh(members.rows[i]);
      nvte_quantize_v2(rows_of(x, members.first(i), members.rows[i], n), alone, config, nullptr);
      CHECK(q[i].contents() == alone.contents());
    }
    for (int slot : {kNVTEAmax, kNVTEColumnwiseAmax})
      CHECK(amaxes.at(slot) == q[2].at(slot).read());
  }
}

TEST(offsets) {
  const Buffer sizes = integers({2, 0, 3}), offsets(kNVTEInt64, {4});
  nvte_splits_to_offsets(sizes.start<int64_t>(), offsets.start<int64_t>(), 3, 10, nullptr);
  CHECK(offsets.read<int64_t>() == Integers{0, 20, 20, 50});
  REFUSED(nvte_splits_to_offsets(nullptr, offsets.start<int64_t>(), 3, 1, nullptr), "sizes",
          "null");

  const Tensor first(integers({2, 0, 3})), last(Buffer(kNVTEInt32, {3}, std::vector<int>{5, 6, 7}));
  const Tensor wide(Buffer(kNVTEInt64, {4})), narrow(Buffer(kNVTEInt32, {3}));
  nvte_splits_to_offsets_2d(first, last, wide, nullptr);
  CHECK(wide.data().read<int64_t>() == Integers{0, 10, 10, 31});

  NVTETensor outputs[] = {wide, narrow};
  const int64_t strides[] = {1, 4};
  const int zeros[] = {1, 0}, wrong_zeros[] = {1, 1};
  REFUSED(nvte_splits_to_offsets_multi(first, outputs, strides, wrong_zeros, 2, nullptr),
          "outputs[1] has shape [3]");
  CHECK(wide.data().read<int64_t>()[3] == 31);
  nvte_splits_to_offsets_multi(first, outputs, strides, zeros, 2, nullptr);
  CHECK(wide.data().read<int64_t>() == Integers{0, 2, 2, 5});
  CHECK(narrow.data().read<int>() == std::vector<int>{8, 8, 20});
}
