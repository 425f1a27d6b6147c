// Every activation, forward and backward, against its definition in double precision.

#include <functional>

#include "tensors.h"

using Curve = double (*)(double);
using Forward = std::function<void(NVTETensor, NVTETensor, cudaStream_t)>;
using Backward = std::function<void(NVTETensor, NVTETensor, NVTETensor, cudaStream_t)>;
using WithBias = void (*)(NVTETensor, NVTETensor, NVTETensor, NVTETensor, NVTETensor, cudaStream_t);

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double relu(double x) { return std::max(x, 0.0); }
double srelu(double x) { return relu(x) * x; }
double silu(double x) { return x * sigmoid(x); }
double qgelu(double x) { return x * sigmoid(1.702 * x); }
double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}
double linear(double g) { return g; }

// No value of `noise` lies on this limit, where the slope jumps.
constexpr double kLimit = 1.3;
double clamped_silu(double x) { return std::min(x, kLimit) * sigmoid(1.5 * std::min(x, kLimit)); }
double clamped(double g) { return std::clamp(g, -kLimit, kLimit); }

// From the left, as relu's is at zero.
double slope(Curve f, double x) { return (f(x) - f(x - 1e-7)) / 1e-7; }

struct Plain {
  const char *name;
  Curve f;
  Forward forward, group_forward;
  Backward backward, group_backward;
  WithBias with_bias, group_with_bias;
};
const Plain kPlain[] = {
    {"gelu", gelu, nvte_gelu, nvte_group_gelu, nvte_dgelu, nvte_group_dgelu,
     nvte_quantize_dbias_dgelu, nvte_group_quantize_dbias_dgelu},
    {"silu", silu, nvte_silu, nvte_group_silu, nvte_dsilu, nvte_group_dsilu,
     nvte_quantize_dbias_dsilu, nvte_group_quantize_dbias_dsilu},
    {"relu", relu, nvte_relu, nvte_group_relu, nvte_drelu, nvte_group_drelu,
     nvte_quantize_dbias_drelu, nvte_group_quantize_dbias_drelu},
    {"qgelu", qgelu, nvte_qgelu, nvte_group_qgelu, nvte_dqgelu, nvte_group_dqgelu,
     nvte_quantize_dbias_dqgelu, nvte_group_quantize_dbias_dqgelu},
    {"srelu", srelu, nvte_srelu, nvte_group_srelu, nvte_dsrelu, nvte_group_dsrelu,
     nvte_quantize_dbias_dsrelu, nvte_group_quantize_dbias_dsrelu},
};

struct Gated {
  const char *name;
  Curve f, gate;
  Forward forward;
  Backward backward;
};
const Gated kGated[] = {
    {"glu", sigmoid, linear, nvte_glu, nvte_dglu},
    {"geglu", gelu, linear, nvte_geglu, nvte_dgeglu},
    {"swiglu", silu, linear, nvte_swiglu, nvte_dswiglu},
    {"reglu", relu, linear, nvte_reglu, nvte_dreglu},
    {"qgeglu", qgelu, linear, nvte_qgeglu, nvte_dqgeglu},
    {"sreglu", srelu, linear, nvte_sreglu, nvte_dsreglu},
    {"situglu", [](double x) { return 2 * std::tanh(x / 2) * sigmoid(x); },
     [](double g) { return 3 * std::tanh(g / 3); },
     [](auto x, auto y, auto s) { nvte_situglu(x, y, 2, 3, s); },
     [](auto grad, auto x, auto y, auto s) { nvte_dsituglu(grad, x, y, 2, 3, s); }},
    {"clamped_swiglu", clamped_silu, [](double g) { return clamped(g) + 0.25; },
     [](auto x, auto y, auto s) { nvte_clamped_swiglu_v2(x, y, kLimit, 1.5, 0.25, s); },
     [](auto grad, auto x, auto y, auto s) {
       nvte_clamped_dswiglu_v2(grad, x, y, kLimit, 1.5, 0.25, s);
     }},
    {nullptr, clamped_silu, [](double g) { return clamped(g) + 1; },
     [](auto x, auto y, auto s) { nvte_clamped_swiglu(x, y, kLimit, 1.5, s); },
     [](auto grad, auto x, auto y, auto s) { nvte_clamped_dswiglu(grad, x, y, kLimit, 1.5, s); }},
};

// The constants of kGated.
Config constants() {
  Config config;
  const std::map<std::string, float> values{
      {"limit", kLimit}, {"alpha", 1.5}, {"offset", 0.25}, {"beta1", 2}, {"beta2", 3}};
  for (const auto &[name, value] : values)
    ok(mxcast_set_activation_parameter(config, name.c_str(), value));
  return config;
}

constexpr size_t M = 130, N = 64;

// `call` must give `expected(row, column)` unquantized, and otherwise the cast of that in bfloat16.
void check_pass(size_t n, std::function<double(size_t, size_t)> expected,
                std::function<void(NVTETensor)> call) {
  const Tensor wide = unquantized(M, n, kNVTEFloat32).set(kNVTEAmax, floats({0})),
               narrow = unquantized(M, n);
  call(wide), call(narrow);
  const Floats found = wide.data().floats();
  for (size_t i = 0; i < M * n; ++i) CHECK(std::abs(found[i] - expected(i / n, i % n)) < 1e-4);
  CHECK(wide.at(kNVTEAmax).floats() == Floats{amax_of(found)});
  for (const Format &format : {kMxfp8, kNvfp4}) {
    const Tensor q = quantized(format, M, n);
    call(q);
    CHECK(q.contents() == cast(narrow, format).contents());
  }
}

// Row `member` of `dbias` must be the sums of `count` rows of `all`, from `first` on.
void check_sums(const Tensor &dbias, size_t member, const Floats &all, size_t n, size_t first,
                size_t count) {
  const Floats found = slice(dbias.data().floats(), member * n, n);
  for (size_t column = 0; column < n; ++column) {
    double sum = 0;
    for (size_t row = first; row < first + count; ++row) sum += all[row * n + column];
    CHECK(std::abs(found[column] - sum) <= std::abs(sum) / 256 + 1e-3);
  }
}

TEST(activations_without_a_gate) {
  const Tensor x = values(M, N), grad = values(M, N, 2);
  const Floats xs = x.data().floats(), grads = grad.data().floats();
  for (const Plain &a : kPlain) {
    context = a.name;
    const auto forward = [&](size_t i, size_t j) { return a.f(xs[i * N + j]); };
    const auto backward = [&](size_t i, size_t j) {
      return grads[i * N + j] * slope(a.f, xs[i * N + j]);
    };
    check_pass(N, forward, [&](auto y) { a.forward(x, y, nullptr); });
    check_pass(N, forward, [&](auto y) { ok(mxcast_forward(a.name, x, y, nullptr, nullptr)); });
    check_pass(N, backward, [&](auto y) { a.backward(grad, x, y, nullptr); });

    const Tensor exact = unquantized(M, N, kNVTEFloat32);
    a.backward(grad, x, exact, nullptr);
    check_pass(N, backward, [&](auto y) {
      const Tensor dbias(Buffer(kNVTEBFloat16, {N}));
      const Tensor workspace =
          with_workspace([&](auto &w) { a.with_bias(grad, x, y, dbias, w, nullptr); });
      CHECK(workspace.data().shape == Sizes{3, N});
      check_sums(dbias, 0, exact.data().floats(), N, 0, M);
    });
  }
}

TEST(gated_activations) {
  const Tensor x = values(M, 2 * N), grad = values(M, N, 2);
  const Floats xs = x.data().floats(), grads = grad.data().floats();
  for (const Gated &a : kGated) {
    context = a.name ? a.name : "clamped_swiglu before _v2";
    const auto forward = [&](size_t i, size_t j) {
      return a.f(xs[2 * i * N + j]) * a.gate(xs[(2 * i + 1) * N + j]);
    };
    const auto backward = [&](size_t i, size_t j) {
      const double v = xs[2 * i * N + j % N], g = xs[(2 * i + 1) * N + j % N];
      return grads[i * N + j % N] * (j < N ? slope(a.f, v) * a.gate(g) : a.f(v) * slope(a.gate, g));
    };
    check_pass(N, forward, [&](auto y) { a.forward(x, y, nullptr); });
    check_pass(2 * N, backward, [&](auto y) { a.backward(grad, x, y, nullptr); });
    if (!a.name) continue;
    check_pass(N, forward, [&](auto y) { ok(mxcast_forward(a.name, x, y, constants(), nullptr)); });
    check_pass(2 * N, backward, [&](auto y) {
      ok(mxcast_backward(a.name, grad, x, y, nullptr, nullptr, constants(), nullptr));
    });
  }
}

TEST(a_workspace_query_writes_nothing) {
  const Tensor x = values(M, N), q = quantized(kMxfp8, M, N), dbias(Buffer(kNVTEBFloat16, {N}));
  Tensor workspace(Buffer().as(kNVTEByte, {0}));
  nvte_quantize_dbias(x, q, dbias, workspace, nullptr);
  CHECK(sizes_of(nvte_tensor_shape(workspace)) == Sizes{2, N} &&
        nvte_tensor_type(workspace) == kNVTEFloat32);
  REFUSED(nvte_quantize_dbias(x, quantized(kMxfp8, M, 32), dbias, workspace, nullptr), "output");
  REFUSED(nvte_quantize_dbias(x, q, dbias, nullptr, nullptr), "workspace is null");
  REFUSED(nvte_quantize_dbias(x, q, dbias, Tensor(floats({0})), nullptr),
          "workspace has shape [1]");
  CHECK(q.untouched() && dbias.untouched());

  nvte_quantize_dbias(x, q, dbias, workspace.set(kNVTERowwiseData, {kNVTEFloat32, {2, N}}),
                      nullptr);
  CHECK(q.contents() == cast(x, kMxfp8).contents());
  check_sums(dbias, 0, x.data().floats(), N, 0, M);

  const Tensor again(Buffer(kNVTEBFloat16, {N}));
  ok(mxcast_backward(nullptr, x, nullptr, q, again, workspace, nullptr, nullptr));
  CHECK(again.contents() == dbias.contents());
}

TEST(the_dbias_of_no_rows_is_zero) {
  const Tensor dbias(Buffer(kNVTEBFloat16, {N}));
  with_workspace([&](auto &w) {
    CHECK(dbias.untouched());
    nvte_quantize_dbias(values(0, N), quantized(kMxfp8, 0, N), dbias, w, nullptr);
  });
  CHECK(dbias.data().floats() == Floats(N));
}

TEST(bad_activation_arguments) {
  const Tensor x = values(4, 64), y = unquantized(4, 32);
  REFUSED(nvte_situglu(x, y, 0, 1, nullptr), "beta1 is 0");
  REFUSED(nvte_gelu(x, y, nullptr), "output is 4 x 32");
  REFUSED(nvte_dgelu(values(4, 32), x, unquantized(4, 64), nullptr), "grad has shape [4, 32]",
          "for input of");
  REFUSED(ok(mxcast_forward("swish", x, y, nullptr, nullptr)), "\"swish\"", "swiglu");
  REFUSED(ok(mxcast_backward(nullptr, x, x, y, nullptr, nullptr, nullptr, nullptr)), "input",
          "null activation");
  REFUSED(ok(mxcast_set_activation_parameter(Config(), "gamma", 1)), "\"gamma\"");
  CHECK(y.untouched());
}

TEST(grouped_activations_equal_those_of_the_whole) {
  for (const Members &members : {Members{{128, 0, 256}}, Members{{40, 40}}}) {
    const size_t m = members.capacity();
    const Tensor x = members.values(N), grad = members.values(N, 2);
    for (const Plain &a : kPlain) {
      context = a.name;
      const Tensor y = members.unquantized(N), whole = unquantized(m, N),
                   exact = unquantized(m, N, kNVTEFloat32);
      a.group_forward(x, y, nullptr), a.forward(values(m, N), whole, nullptr);
      CHECK(y.data().read() == whole.data().read());
      a.group_backward(grad, x, y, nullptr),
          a.backward(values(m, N, 2), values(m, N), whole, nullptr);
      CHECK(y.data().read() == whole.data().read());

      const Tensor q = members.quantized(kMxfp8, N), dbias = members.dbias(N);
      with_workspace([&](auto &w) {
        CHECK(q.untouched());
        a.group_with_bias(grad, x, q, dbias, w, nullptr);
      });
      for (const auto &[param, bytes] : cast(whole, kMxfp8).contents())
        CHECK(q.at(param).read() == bytes);
      a.backward(values(m, N, 2), values(m, N), exact, nullptr);
      for (size_t i = 0; i < members.count(); ++i) {
        check_sums(dbias, i, exact.data().floats(), N, members.first(i), members.rows[i]);
      }
    }
    const Tensor q = members.quantized(kMxfp8, N), dbias = members.dbias(N);
    with_workspace([&](auto &w) { nvte_group_quantize_dbias(x, q, dbias, w, nullptr, nullptr); });
    CHECK(q.data().read() == cast(values(m, N), kMxfp8).data().read());
    check_sums(dbias, 0, x.data().floats(), N, 0, members.rows[0]);
  }
}

TEST(the_gated_passes_of_experts_equal_each_expert_alone) {
  const Members experts{{128, 0, 256}};
  const Tensor x = experts.values(2 * N), grad = experts.values(N, 2), dbias = experts.dbias(2 * N);
  Config config;
  ok(mxcast_set_compute_amax(config, 1));
  for (const Format &format : {kMxfp8, kNvfp4}) {
    const Tensor y = experts.quantized(format, N).set(kNVTEAmax, floats({99, 99, 99}));
    const Tensor dx = experts.quantized(format, 2 * N).set(kNVTEAmax, floats({99, 99, 99}));
    ok(mxcast_group_forward("swiglu", x, y, config, nullptr));
    with_workspace([&](auto &w) {
      ok(mxcast_group_backward("swiglu", grad, x, dx, dbias, w, config, nullptr));
    });

    const size_t first = 128, m = 256;
    const Tensor x2 = rows_of(x, first, m, 2 * N), grad2 = rows_of(grad, first, m, N);
    const Tensor y2 = quantized(format, m, N).set(kNVTEAmax, floats({0}));
    const Tensor dx2 = quantized(format, m, 2 * N).set(kNVTEAmax, floats({0}));
    const Tensor dbias2(Buffer(kNVTEBFloat16, {2 * N})),
        exact = unquantized(m, 2 * N, kNVTEFloat32);
    ok(mxcast_forward("swiglu", x2, y2, config, nullptr));
    with_workspace([&](auto &w) {
      ok(mxcast_backward("swiglu", grad2, x2, dx2, dbias2, w, config, nullptr));
    });
    for (const auto &[group, last] : {std::pair(y, y2), std::pair(dx, dx2)}) {
      for (const auto &[param, bytes] : last.contents()) {
        CHECK(std::equal(bytes.rbegin(), bytes.rend(), group.at(param).read().rbegin()));
      }
      CHECK(group.at(kNVTEAmax).floats()[1] == 0);
    }
    nvte_dswiglu(grad2, x2, exact, nullptr);
    check_sums(dbias, 2, exact.data().floats(), 2 * N, 0, m);
    check_sums(dbias2, 0, exact.data().floats(), 2 * N, 0, m);
  }
}

// The calls with a factor for each row. Their last arguments are the gate's interleave and a
// stream.
struct Scaled {
  const Gated &definition;
  std::function<void(NVTETensor, NVTETensor, NVTETensor, int64_t, cudaStream_t)> forward;
  std::function<void(NVTETensor, NVTETensor, NVTETensor, NVTETensor, NVTETensor, int64_t,
                     cudaStream_t)>
      backward;
};
const Scaled kScaled[] = {
    {kGated[2], nvte_scaled_swiglu, nvte_scaled_dswiglu},
    {kGated[6],
     [](auto x, auto p, auto y, auto... rest) { nvte_scaled_situglu(x, p, y, 2, 3, rest...); },
     [](auto grad, auto x, auto p, auto y, auto dp, auto... rest) {
       nvte_scaled_dsituglu(grad, x, p, y, dp, 2, 3, rest...);
     }},
    {kGated[7],
     [](auto x, auto p, auto y, auto... rest) {
       nvte_scaled_clamped_swiglu(x, p, y, kLimit, 1.5, 0.25, rest...);
     },
     [](auto grad, auto x, auto p, auto y, auto dp, auto... rest) {
       nvte_scaled_clamped_dswiglu(grad, x, p, y, dp, kLimit, 1.5, 0.25, rest...);
     }},
};

// Each of `found` must be the sum along its row of grad * unscaled(row, column).
void check_factors_grad(const Tensor &found, const Floats &grads,
                        std::function<double(size_t, size_t)> unscaled) {
  const Floats sums = found.data().floats();
  for (size_t i = 0; i < M; ++i) {
    double sum = 0;
    for (size_t j = 0; j < N; ++j) sum += grads[i * N + j] * unscaled(i, j);
    CHECK(std::abs(sums[i] - sum) < 1e-4);
  }
}

TEST(gated_activations_with_a_factor_for_each_row) {
  const Tensor x = values(M, 2 * N), grad = values(M, N, 2), factors(bfloats({M}, noise(M, 3)));
  const Floats xs = x.data().floats(), grads = grad.data().floats(), ps = factors.data().floats();
  for (const Scaled &scaled : kScaled) {
    for (int64_t interleave : {0, 32}) {
      const Gated &a = scaled.definition;
      context = a.name + std::to_string(interleave);
      const size_t turn = interleave ? interleave : N;
      const auto value = [&](size_t i, size_t j) {
        return xs[2 * i * N + j / turn * 2 * turn + j % turn];
      };
      const auto gate = [&](size_t i, size_t j) {
        return xs[2 * i * N + j / turn * 2 * turn + j % turn + turn];
      };
      const auto unscaled = [&](size_t i, size_t j) {
        return a.f(value(i, j)) * a.gate(gate(i, j));
      };
      const auto backward = [&](size_t i, size_t column) {
        const size_t j = column / (2 * turn) * turn + column % turn;
        const double v = value(i, j), g = gate(i, j), upstream = grads[i * N + j] * ps[i];
        return upstream *
               (column / turn % 2 ? a.f(v) * slope(a.gate, g) : slope(a.f, v) * a.gate(g));
      };
      check_pass(
          N, [&](size_t i, size_t j) { return unscaled(i, j) * ps[i]; },
          [&](auto y) { scaled.forward(x, factors, y, interleave, nullptr); });
      check_pass(2 * N, backward, [&](auto y) {
        const Tensor factors_grad(Buffer(kNVTEFloat32, {M}));
        scaled.backward(grad, x, factors, y, factors_grad, interleave, nullptr);
        check_factors_grad(factors_grad, grads, unscaled);
      });
    }
  }
  const Tensor y = unquantized(M, N);
  REFUSED(nvte_scaled_swiglu(x, factors, y, -32, nullptr), "gate_interleave is -32");
  REFUSED(nvte_scaled_swiglu(x, factors, y, 16, nullptr), "gate_interleave is 16");
  REFUSED(nvte_scaled_swiglu(x, Tensor(floats(noise(M + 1))), y, 0, nullptr),
          "row_factors has shape [131]");
  REFUSED(nvte_scaled_swiglu(x, nullptr, y, 0, nullptr), "row_factors is null");
  CHECK(y.untouched());
}

TEST(a_factor_for_each_row_without_a_gate) {
  const Tensor x = values(M, N), grad = values(M, N, 2), factors(floats(noise(M, 3)));
  const Floats xs = x.data().floats(), grads = grad.data().floats(), ps = factors.data().floats();
  const auto unscaled = [&](size_t i, size_t j) { return srelu(xs[i * N + j]); };
  const auto forward = [&](size_t i, size_t j) { return unscaled(i, j) * ps[i]; };
  const auto backward = [&](size_t i, size_t j) {
    return grads[i * N + j] * ps[i] * slope(srelu, xs[i * N + j]);
  };
  Config config;
  ok(mxcast_set_row_factors(config, factors, nullptr));
  check_pass(N, forward, [&](auto y) { nvte_scaled_srelu(x, factors, y, nullptr); });
  check_pass(N, forward, [&](auto y) { ok(mxcast_forward("srelu", x, y, config, nullptr)); });
  check_pass(N, backward,
             [&](auto y) { nvte_scaled_dsrelu(grad, x, factors, y, nullptr, nullptr); });

  const Tensor factors_grad(Buffer(kNVTEFloat32, {M}));
  nvte_scaled_dsrelu(grad, x, factors, unquantized(M, N), factors_grad, nullptr);
  check_factors_grad(factors_grad, grads, unscaled);
}

TEST(an_amax_takes_the_factors_of_its_config) {
  const Tensor x(bfloats({2, 16}, Floats(32, 1.5))), factors(floats({2, -4}));
  Tensor q = quantized(kNvfp4, 2, 16, kRowwise).set(kNVTEAmax, floats({9}));
  Config config;
  ok(mxcast_set_row_factors(config, factors, nullptr));
  nvte_compute_amax_with_config(x, q, config, nullptr);
  CHECK(q.at(kNVTEAmax).floats() == Floats{6});
}

TEST(an_expert_with_no_tokens_has_no_factors) {
  const Tensor x = values(0, 128), grad = values(0, 64), none(floats({}));
  nvte_scaled_swiglu(x, none, quantized(kMxfp8, 0, 64), 0, nullptr);
  nvte_scaled_dswiglu(grad, x, none, unquantized(0, 128), Tensor(floats({})), 0, nullptr);
  REFUSED(nvte_scaled_swiglu(values(1, 128), none, unquantized(1, 64), 0, nullptr),
          "row_factors's kNVTERowwiseData is not set");
}
