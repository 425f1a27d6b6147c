// A C++ program that reaches the CuTeDSL kernels through nvte_quantize. Their compiler is a Python
// package, so it starts an interpreter first.
//
//   g++ -std=c++17 embed_python.cc -o embed_python $(mxcast config --cflags --libs)
//       $(python3-config --includes --ldflags --embed)
//       -I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lcudart
//   NVTE_ENABLE_CUTEDSL_QUANT_BACKEND=1 ./embed_python $(which python3)

#include <Python.h>
#include <cuda_runtime_api.h>
#include <mxcast/mxcast.h>

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <vector>

namespace {

constexpr size_t kRows = 256, kCols = 1024;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Starts the Python that `executable` would be, virtual environment included, and imports mxcast.
// That is all it takes: the package and this program share libmxcast.so, and so one dispatcher.
void start_python(const char *executable) {
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  PyStatus status = PyConfig_SetBytesString(&config, &config.program_name, executable);
  if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  if (PyStatus_Exception(status)) Py_ExitStatusException(status);
  if (PyRun_SimpleString("import mxcast") != 0) throw std::runtime_error("cannot import mxcast");
}

// Gives `tensor` a new matrix on the GPU.
void *attach(NVTETensor tensor, NVTETensorParam param, NVTEDType dtype, size_t cols, size_t bytes) {
  const size_t shape[] = {kRows, cols};
  NVTEBasicTensor matrix{nullptr, dtype, nvte_make_shape(shape, 2)};
  check(cudaMalloc(&matrix.data_ptr, kRows * cols * bytes));
  nvte_set_tensor_param(&tensor, param, &matrix);
  return matrix.data_ptr;
}

// The MXFP8 elements of `values`, followed by their scales.
std::vector<unsigned char> quantize(const std::vector<float> &values) {
  NVTETensor input = nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING);
  NVTETensor output = nvte_create_tensor(NVTE_MXFP8_1D_SCALING);
  void *x = attach(input, kNVTERowwiseData, kNVTEFloat32, kCols, sizeof(float));
  void *data = attach(output, kNVTERowwiseData, kNVTEFloat8E4M3, kCols, 1);
  void *scales = attach(output, kNVTERowwiseScaleInv, kNVTEFloat8E8M0, kCols / 32, 1);
  const size_t count = values.size();
  check(cudaMemcpy(x, values.data(), count * sizeof(float), cudaMemcpyHostToDevice));

  nvte_quantize(input, output, nullptr);

  mxcast_dispatch dispatch;
  mxcast_last_dispatch(&dispatch);
  std::printf("backend: %s (%s)\n", dispatch.backend, dispatch.reason);
  std::vector<unsigned char> bytes(count + count / 32);
  check(cudaMemcpy(&bytes[0], data, count, cudaMemcpyDeviceToHost));
  check(cudaMemcpy(&bytes[count], scales, count / 32, cudaMemcpyDeviceToHost));
  for (void *buffer : {x, data, scales}) check(cudaFree(buffer));
  for (NVTETensor tensor : {input, output}) nvte_destroy_tensor(tensor);
  return bytes;
}

}  // namespace

int main(int argc, char **argv) try {
  start_python(argc > 1 ? argv[1] : "python3");
  // Any thread may now cast. One that must compile takes the GIL for that long.
  PyThreadState *python = PyEval_SaveThread();

  std::vector<float> values(kRows * kCols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(std::sin(i), i / 100 % 40);
  const auto compiled = quantize(values);
  mxcast_set_jit_enabled(0);
  const bool same = compiled == quantize(values);
  std::puts(same ? "the bytes are the same" : "the bytes differ");

  PyEval_RestoreThread(python);
  return Py_FinalizeEx() == 0 && same ? 0 : 1;
} catch (const std::runtime_error &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
