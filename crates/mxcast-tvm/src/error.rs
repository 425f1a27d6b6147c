//! mxcast's errors as the exceptions that Python raises.

use mxcast::Error;
use tvm_ffi_sys::{TVMFFIByteArray, TVMFFIErrorCreate, TVMFFIErrorSetRaised, TVMFFIObjectHandle};

unsafe extern "C" {
    fn TVMFFIObjectDecRef(object: TVMFFIObjectHandle) -> i32;
}

/// The TVM-FFI error for `error`. The Python package maps `mxcast.Interrupted` to
/// `KeyboardInterrupt`, and `mxcast.Unavailable` to a `RuntimeError` with a backend's traceback.
#[cold]
pub(crate) fn to_ffi(error: Error) -> tvm_ffi::Error {
    let kind = match error {
        Error::Type(_) => "TypeError",
        Error::Value(_) => "ValueError",
        Error::Interrupted => "mxcast.Interrupted",
        Error::Unavailable(_) => "mxcast.Unavailable",
        _ => "RuntimeError",
    };
    without_backtrace(kind, &error.to_string().replace('\0', "\\0"))
}

/// An error of any kind; the safe crate takes no kinds but its own.
///
/// TVM-FFI's other ways to raise one record the native stack. The first time, that reads the debug
/// information of every loaded library, which can take over a second.
fn without_backtrace(kind: &str, message: &str) -> tvm_ffi::Error {
    let mut handle = std::ptr::null_mut();
    // SAFETY: the three strings outlive the call, which copies them. Raising the new object takes
    // a reference of its own, so ours is given up.
    unsafe {
        let [kind, text, backtrace] = [kind, message, ""].map(|s| TVMFFIByteArray::from_str(s));
        if TVMFFIErrorCreate(&kind, &text, &backtrace, &mut handle) != 0 {
            return tvm_ffi::Error::new(tvm_ffi::error::RUNTIME_ERROR, message, "");
        }
        TVMFFIErrorSetRaised(handle);
        TVMFFIObjectDecRef(handle);
    }
    tvm_ffi::Error::from_raised()
}
