//! The TVM-FFI side of mxcast: registered kernels, and the functions Python calls.

mod address;
mod backend;
mod cast;
mod error;

pub use backend::install;
