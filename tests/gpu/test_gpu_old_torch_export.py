"""The current stream is honoured when tensors cross as they do from an old PyTorch."""

from support.backends import python

# Without its native exporter, PyTorch goes through TVM-FFI's fallback. A graph records only what is
# queued on the capturing stream, so the replay gives the new values only if every call used that.
SCRIPT = """
import torch

del torch.Tensor.__dlpack_c_exchange_api__

import mxcast
from mxcast._frameworks import _torch

_torch._UNEXPORTABLE |= _torch._NARROW_DTYPES


def round_trip(x, format):
    return mxcast.dequantize(mxcast.swizzle(mxcast.quantize(x, format)))


for format in ("mxfp8", "nvfp4"):
    x = torch.zeros(256, 256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = round_trip(x, format)
    x.normal_()
    graph.replay()
    assert torch.equal(y.cpu(), round_trip(x.cpu(), format)), format
assert not hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
"""


def test_tensors_that_cross_as_bytes_still_name_their_stream():
    python(SCRIPT, TVM_FFI_DISABLE_TORCH_C_DLPACK="1")
