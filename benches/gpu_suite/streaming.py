"""The limit: a kernel that only moves bytes, in the proportion of a cast."""

import torch

from . import kernel

BYTES_PER_THREAD = 48

SOURCE = b"""
extern "C" __global__ void limit(const uint4* __restrict__ in, uint4* __restrict__ out, size_t n) {
  const size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i >= n) return;
  const uint4 a = in[2 * i], b = in[2 * i + 1];
  out[i] = make_uint4(a.x ^ b.x, a.y ^ b.y, a.z ^ b.z, a.w ^ b.w);
}
"""


def expected(x: torch.Tensor) -> torch.Tensor:
    """What `stream` computes."""
    return x[:, :4] ^ x[:, 4:]


def stream(x: torch.Tensor) -> torch.Tensor:
    """Folds int32 `[threads, 8]` into `[threads, 4]`."""
    if not x.is_cuda:
        return expected(x)
    threads = len(x)
    out = x.new_empty(threads, 4)
    kernel.launch(SOURCE, -(-threads // kernel.THREADS_PER_BLOCK), x, out, threads)
    return out
