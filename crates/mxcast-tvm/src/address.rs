//! The address of a tensor, for releases of TVM-FFI whose Python package cannot tell it.

use tvm_ffi::{Result, TensorView, tvm_ffi_dll_export_typed_func as export};

/// The address of the first element.
fn address(tensor: TensorView) -> Result<usize> {
    // SAFETY: the caller owns the `DLTensor` during the call.
    let tensor = unsafe { &*tensor.as_raw() };
    Ok(tensor.data as usize + tensor.byte_offset as usize)
}

export!(address, address);
