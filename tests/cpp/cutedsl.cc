// TransformerEngine's functions reach the bundled backend's general protocol from a program that
// embeds Python. MXCAST_TEST_PYTHON names the interpreter. The caller checks the printed backends.

#include <Python.h>

#include "tensors.h"

// Starts Python, imports mxcast, and lets go of the GIL.
static PyThreadState *start_python() {
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  const char *executable = getenv("MXCAST_TEST_PYTHON");
  CHECK(executable);
  CHECK(!PyStatus_Exception(PyConfig_SetBytesString(&config, &config.program_name, executable)));
  CHECK(!PyStatus_Exception(Py_InitializeFromConfig(&config)));
  PyConfig_Clear(&config);
  CHECK(PyRun_SimpleString("import mxcast") == 0);
  return PyEval_SaveThread();
}

// Makes a tensor with registered kernels and then without. The bytes must be the same.
template <class Make>
static Tensor compare(const char *name, Make make) {
  const auto with_jit = [&](bool enabled) {
    mxcast_set_jit_enabled(enabled);
    const Tensor made = make();
    mxcast_dispatch dispatch;
    ok(mxcast_last_dispatch(&dispatch));
    std::printf("backend: %s (%s: %s)\n", dispatch.backend, name, dispatch.reason);
    return made;
  };
  const Tensor registered = with_jit(true), builtin = with_jit(false);
  context = name;
  CHECK(!registered.untouched() && registered.contents() == builtin.contents());
  return registered;
}

TEST(swiglu_then_dequantize) {
  PyThreadState *const python = start_python();
  const size_t m = 300, n = 1056;
  const Tensor x = values(m, 2 * n);
  const Tensor q = compare("nvte_swiglu", [&] {
    const Tensor q = quantized(kMxfp8, m, n, kRowwise);
    nvte_swiglu(x, q, nullptr);
    return q;
  });
  compare("nvte_dequantize", [&] {
    const Tensor y = unquantized(m, n);
    nvte_dequantize(q, y, nullptr);
    return y;
  });
  PyEval_RestoreThread(python);
  CHECK(Py_FinalizeEx() == 0);
}
