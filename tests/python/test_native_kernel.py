"""A kernel compiled against the installed TVM-FFI serves casts, with no Python in between."""

import numpy as np
import tvm_ffi
import tvm_ffi.libinfo

import mxcast
from support import native
from support.backends import assert_ran
from support.backends import register as register

# It copies each input's top byte, so the test can tell which memory it was given.
SOURCE = """
#include <tvm/ffi/c_api.h>

int __tvm_ffi_kernel(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  if (count != 10 || arguments[0].type_index != kTVMFFIDLTensorPtr) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", "these are not the protocol's arguments");
    return -1;
  }
  const DLTensor *x = arguments[0].v_ptr, *data = arguments[1].v_ptr;
  for (int64_t i = 0; i < x->shape[0] * x->shape[1]; ++i) {
    ((uint8_t*)data->data)[i] = ((const uint32_t*)x->data)[i] >> 24;
  }
  return 0;
}
"""


def test_a_kernel_in_c_gets_views_of_the_callers_memory(register, tmp_path):
    source, library = tmp_path / "kernel.c", tmp_path / "kernel.so"
    source.write_text(SOURCE)
    includes = [f"-I{folder}" for folder in tvm_ffi.libinfo.include_paths()]
    native.run("cc", "-shared", "-fPIC", *includes, source, "-o", library)
    module = tvm_ffi.load_module(str(library))
    register(lambda config: module.kernel, verify=False)

    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    q = mxcast.quantize(x, "mxfp8")
    assert_ran("mine")
    assert (q.data.view(np.uint8) == x.view(np.uint32) >> 24).all()
