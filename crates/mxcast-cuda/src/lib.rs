//! The built-in CUDA kernels of mxcast, and what compiles and launches them.
//!
//! The driver and NVRTC are loaded when first needed, so this crate builds and runs without either.
//! A cast finds its [`gpu`], [enters](Gpu::enter) it, [loads](Context::load) the kernel of its
//! job's configuration once, and [launches](Context::launch) it.
//!
//! This crate is internal. Its stable parts are those that the `mxcast` crate documents.

#[macro_use]
mod library;

mod arch;
pub mod compile;
mod context;
mod device;
mod driver;
mod function;
mod kernel;
mod memory;
mod proof;

pub use arch::{Arch, Target};
pub use context::Context;
pub use device::{Gpu, current_device, device_count, gpu};
pub use driver::{Version, driver_version};
pub use function::Successor;
pub use kernel::Kernel;
pub use memory::{Location, Scratch, locate};

/// The value of an environment variable, unless it is unset or empty.
fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
