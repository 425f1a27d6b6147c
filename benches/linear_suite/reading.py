"""The limit: a kernel that only reads the weights, launched in the ordinary way."""

import torch
from gpu_suite import kernel

BYTES_PER_BLOCK = kernel.THREADS_PER_BLOCK * 4 * 16

SOURCE = b"""
extern "C" __global__ void limit(const uint4* __restrict__ in, unsigned* __restrict__ out) {
  in += size_t(blockIdx.x) * 4 * 256 + threadIdx.x;
  unsigned total = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 v = in[i * 256];
    total += v.x + v.y + v.z + v.w;
  }
  total = __reduce_add_sync(~0u, total);
  if (threadIdx.x % 32 == 0) out[blockIdx.x * 8 + threadIdx.x / 32] = total;
}
"""


def partial_sums(words: torch.Tensor) -> torch.Tensor:
    """One wrapping sum for each warp. `words` is int32, and fills whole thread blocks."""
    blocks, warps = words.nbytes // BYTES_PER_BLOCK, kernel.THREADS_PER_BLOCK // 32
    if not words.is_cuda:
        return words.view(blocks * warps, -1).sum(1, dtype=torch.int32)
    out = words.new_empty(blocks * warps)
    kernel.launch(SOURCE, blocks, words, out)
    return out
