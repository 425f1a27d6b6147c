//! The casts as TVM-FFI functions. They are private to the Python package.
//!
//! Python names an operation and its options once, with [`bind`], and keeps the function that it
//! gets. A call of that function passes only what changes: inputs first, then outputs.

mod arguments;
mod linear;
mod operations;
mod options;
mod process;
mod quantize;
mod shapes;

use mxcast::{Error, Result};
use tvm_ffi::{Any, AnyView, Function, Map, tvm_ffi_dll_export_typed_func as export};

use self::arguments::Arguments;
use self::options::Options;
use crate::error::to_ffi;

/// The function that runs the operation `name` with these keywords.
fn bind(name: tvm_ffi::String, keywords: Map<tvm_ffi::String, Any>) -> tvm_ffi::Result<Function> {
    let options = Options::parse(&keywords).map_err(to_ffi)?;
    Ok(match name.as_str() {
        "quantize" => bound(options, quantize::forward),
        "quantize_backward" => bound(options, quantize::backward),
        "quantize_norm" => bound(options, quantize::norm),
        "dequantize" => bound(options, operations::dequantize),
        "swizzle" => bound(options, operations::swizzle),
        "amax" => bound(options, operations::amax),
        "activate" => bound(options, operations::activate),
        "hadamard" => bound(options, operations::hadamard),
        "storage" => bound(options, shapes::storage),
        "shapes" => bound(options, shapes::shapes),
        "geometry" => bound(options, shapes::geometry),
        "coverage" => bound(options, shapes::coverage),
        "check_stored" => bound(options, operations::check_stored),
        "check_sizes" => bound(options, operations::check_sizes),
        "store_sizes" => bound(options, operations::store_sizes),
        other => return Err(to_ffi(Error::value("the operation", other, "there is none such"))),
    })
}

export!(bind, bind);

fn bound<T: Into<Any> + 'static>(
    options: Options,
    operation: fn(&Options, &mut Arguments) -> Result<T>,
) -> Function {
    Function::from_packed(move |arguments: &[AnyView]| {
        operation(&options, &mut Arguments::new(arguments)).map(Into::into).map_err(to_ffi)
    })
}
