//! The TVM-FFI side of mxcast: registered kernels, and the functions Python calls.

mod address;
mod backend;
mod cast;
mod error;
mod layers;

pub use backend::install;
