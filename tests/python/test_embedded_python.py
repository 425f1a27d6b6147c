"""The C++ host that embeds Python, on the CPU, where the CuTeDSL backend declines."""

from support.embedding import run_host, run_swiglu_and_dequantize

HOST_MEMORY_AS_CUDA = """
#include <cstdlib>
#include <cstring>
enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaMalloc(void** p, size_t size) { return *p = malloc(size), cudaSuccess; }
inline cudaError_t cudaFree(void* p) { return free(p), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return memcpy(to, from, size), cudaSuccess;
}
"""


def test_nvte_quantize_asks_the_bundled_backend_and_falls_back(tmp_path):
    (tmp_path / "cuda_runtime_api.h").write_text(HOST_MEMORY_AS_CUDA)
    backends, output = run_host(tmp_path, [f"-I{tmp_path}"])
    assert backends == ["cpu", "cpu"], output
    assert "cutedsl: declined" in output


def test_swiglu_and_dequantize_ask_the_bundled_backend_and_fall_back():
    backends, output = run_swiglu_and_dequantize("cpu")
    assert backends == ["cpu"] * 4, output
    assert output.count("cutedsl: declined") == 2, output
