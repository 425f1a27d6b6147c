//! The host's half of the built-in kernels, whose device half is in `kernels/`.
//!
//! A [`KernelConfig`](mxcast_core::config::KernelConfig) becomes a [`stub`] that names template arguments, and
//! a job becomes [`launches`] of the kernel that was compiled from it.

mod arguments;
mod launch;
mod stub;
mod tuning;

use std::ffi::CStr;

pub(crate) use launch::{Launch, launches};
pub(crate) use stub::stub;

/// The name of the one kernel in every stub.
pub(crate) const ENTRY: &CStr = c"mxcast";

macro_rules! headers {
    ($($name:literal)+) => {
        &[$((concat!($name, ".cuh"), include_str!(concat!("../../kernels/", $name, ".cuh")))),+]
    };
}

/// The name and text of everything that a stub can include.
pub(crate) const HEADERS: &[(&str, &str)] = headers!(
    "activation" "common" "decode" "hadamard" "member" "memory" "minifloat" "pass" "patch" "ptx"
    "quantize" "random" "relayout" "run" "scale" "side" "sink" "source" "stack" "utility"
);
