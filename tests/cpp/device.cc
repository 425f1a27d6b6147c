// What only a GPU has: graphs, sizes that the host cannot read, and several kinds of memory.
// The CPU gives the expected bytes.

#include <thread>

#include "tensors.h"

// Work that was captured, and has not run yet.
class Graph {
 public:
  template <class Work>
  explicit Graph(Work work) {
    constexpr unsigned kNonBlocking = 1, kGlobalMode = 0;
    void *graph = nullptr;
    cuda("cuStreamCreate", &stream_, kNonBlocking);
    cuda("cuStreamBeginCapture_v2", stream_, kGlobalMode);
    work(stream_);
    cuda("cuStreamEndCapture", stream_, &graph);
    cuda("cuGraphInstantiateWithFlags", &executable_, graph, 0ull);
  }

  void replay() const { cuda("cuGraphLaunch", executable_, stream_); }

 private:
  cudaStream_t stream_ = nullptr;
  void *executable_ = nullptr;
};

TEST(a_graph_captures_the_first_call_of_a_process) {
  const auto output = [] { return quantized(kNvfp4, 130, 96).set(kNVTEAmax, floats({99})); };
  const auto work = [](const Tensor &x, const Tensor &q, cudaStream_t stream) {
    nvte_compute_amax(x, q, stream);
    nvte_quantize(x, q, stream);
  };
  const Tensor x = values(130, 96), q = output();
  const Graph graph([&](cudaStream_t stream) { work(x, q, stream); });
  CHECK(last_backend() == "cuda" && q.untouched());

  for (uint32_t seed : {2, 3}) {
    const Tensor new_x = in(kHost, [&] { return values(130, 96, seed); }),
                 expected = in(kHost, output);
    work(new_x, expected, nullptr);
    x.data().write(new_x.data().read());
    graph.replay();
    CHECK(q.contents() == expected.contents());
  }
}

TEST(a_replay_reads_the_noop_flag_after_its_handle_is_gone) {
  const Tensor x = values(33, 40), q = quantized(kMxfp8, 33, 40);
  const Buffer flag = floats({1});
  const Graph graph([&](cudaStream_t stream) { nvte_quantize_noop(x, q, Tensor(flag), stream); });
  graph.replay();
  CHECK(q.untouched());
  flag.write(Floats{0});
  graph.replay();
  CHECK(q.contents() == in(kHost, [] { return cast(values(33, 40), kMxfp8); }).contents());
}

// The CPU's cast of a group with room for 384 rows of 64.
Tensor cast_on_host(const Sizes &rows) {
  const Members members{rows, 384 - sum(rows)};
  return in(kHost, [&] {
    const Tensor q = members.quantized(kMxfp8, 64).swizzled();
    nvte_group_quantize(members.values(64), q, nullptr, nullptr);
    return q;
  });
}

TEST(a_replay_reads_new_group_sizes_and_survives_bad_ones) {
  const Members members{{128, 0, 256}};
  const Tensor x = members.values(64), q = members.quantized(kMxfp8, 64).swizzled();
  const Buffer &sizes = q.at(kNVTEGroupedFirstDims), &offsets = q.at(kNVTEGroupedTensorOffsets);
  const Graph graph([&](cudaStream_t stream) {
    nvte_splits_to_offsets(sizes.start<int64_t>(), offsets.start<int64_t>(), 3, 64, stream);
    nvte_group_quantize(x, q, nullptr, stream);
  });

  const int outputs[] = {kNVTERowwiseData, kNVTEColumnwiseData, kNVTERowwiseScaleInv,
                         kNVTEColumnwiseScaleInv};
  const auto check = [&](const Integers &given, const Sizes &effective) {
    for (int param : outputs) q.at(param).write(Bytes(q.at(param).size, kPoison));
    sizes.write(given);
    graph.replay();
    const Tensor expected = cast_on_host(effective);
    for (int param : outputs) CHECK(q.at(param).read() == expected.at(param).read());
  };
  check({256, 128, 0}, {256, 128, 0});
  check({0, 0, 128}, {0, 0, 128});
  CHECK(offsets.read<int64_t>() == Integers{0, 0, 0, 128 * 64});
  for (int64_t bad : Integers{100, -128, 384, int64_t{1} << 40}) {
    context = std::to_string(bad);
    check({128, bad, 0}, {128, 0, 0});
  }
}

TEST(pinned_and_managed_memory_run_on_the_gpu) {
  const auto expected = in(kHost, [] { return cast(values(33, 40), kMxfp8); }).contents();
  for (const Space *from : {&kDevice, &kPinned, &kManaged}) {
    for (const Space *to : {&kDevice, &kPinned, &kManaged}) {
      const Tensor x = in(*from, [] { return values(33, 40); });
      const Tensor q = in(*to, [&] { return cast(x, kMxfp8); });
      CHECK(last_backend() == "cuda" && q.contents() == expected);
    }
  }
}

TEST(ordinary_memory_does_not_mix_with_a_gpus) {
  const Tensor x = values(4, 32), q = quantized(kNvfp4, 4, 32);
  REFUSED(nvte_quantize(in(kHost, [] { return values(4, 32); }), q, nullptr),
          "output's kNVTERowwiseData is on cuda:0", "input is on cpu");
  REFUSED(
      nvte_quantize(x, Tensor(q).set(kNVTEAmax, in(kHost, [] { return floats({1}); })), nullptr),
      "output's kNVTEAmax is on cpu");
  CHECK(q.untouched());
}

TEST(a_thread_without_a_context_casts_and_still_has_none) {
  const Tensor x = values(33, 40), q = quantized(kMxfp8, 33, 40);
  std::thread([&] {
    nvte_quantize(x, q, nullptr);
    void *current = &current;
    cuda("cuCtxGetCurrent", &current);
    CHECK(last_backend() == "cuda" && !current);
  }).join();
  CHECK(q.contents() == in(kHost, [] { return cast(values(33, 40), kMxfp8); }).contents());
}

TEST(the_hadamard_matrix_may_be_on_either_side) {
  const auto rotated = [](const Space &matrix_space) {
    const Tensor x = values(32, 48), q = quantized(kNvfp4, 32, 48);
    const Tensor matrix =
        in(matrix_space, [] { return Tensor(bfloats({16, 16}, hadamard_entries(kHadamardMask))); });
    nvte_quantize_with_hadamard_transform(x, q, matrix, nullptr, nullptr);
    return q.contents();
  };
  const auto expected = in(kHost, [&] { return rotated(kHost); });
  CHECK(rotated(kDevice) == expected && rotated(kHost) == expected);
}

TEST(a_replay_requantizes_by_new_offsets) {
  const size_t m = 256, n = 128;
  const auto arrived = [] { return cast(values(m, n), kMxfp8, kRowwise); };
  const Tensor input = arrived(), q = quantized(kMxfp8, m, n), offsets(integers({0, 0, 0}));
  const Graph graph([&](cudaStream_t stream) {
    nvte_group_requantize(input, q, offsets, nullptr, nullptr, stream);
  });
  // Each replay covers the rows of the one before it.
  for (const Integers &ends : {Integers{0, 0, 128 * n}, Integers{0, 128 * n, m * n}}) {
    offsets.data().write(ends);
    graph.replay();
    CHECK(q.contents() == in(kHost, [&] {
            const Tensor expected = quantized(kMxfp8, m, n);
            nvte_group_requantize(arrived(), expected, Tensor(integers(ends)), nullptr, nullptr,
                                  nullptr);
            return expected.contents();
          }));
  }
}
