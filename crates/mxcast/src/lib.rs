//! Casts tensors to MXFP8, NVFP4 and MXFP4, with TransformerEngine's bytes.
//!
//! ```
//! use mxcast::{Format, Tensor};
//!
//! let values: Vec<f32> = (0..64).map(|i| (i % 7 - 3) as f32).collect();
//! let q = mxcast::quantize(Tensor::new(&values, &[2, 32])?, Format::Mxfp4)?;
//! assert_eq!(q.data().len(), 32);
//! assert_eq!(mxcast::dequantize::<f32>(&q)?, values);
//! # Ok::<(), mxcast::Error>(())
//! ```
//!
//! - [`quantize`], [`quantize_norm`], [`dequantize`] and [`linear()`] allocate their results, on the
//!   CPU.
//! - [`run`] takes a [`Request`] over memory of your own, on the CPU or a GPU. [`Shapes`] says what
//!   to allocate.
//! - [`backend`] puts kernels of your own behind both, and [`last_dispatch`] says what ran.

pub mod backend;
mod cache;
mod dispatch;
mod key;
mod linear;
mod lock;
mod norm;
mod processor;
mod quantized;
mod record;
mod shapes;
mod switch;
mod text;

#[doc(hidden)]
pub use backend::choice::has_chosen_on_cpu;
pub use backend::registry::{
    backends, register_backend, register_operation_backend, unregister_backend, use_backend,
};
pub use dispatch::run;
pub use half::{bf16, f16};
pub use key::Key;
pub use linear::linear;
pub use mxcast_core::request::{
    Activate, Amax, AmaxValue, Buffers, ComputeAmax, DBias, Dequantize, Groups, Hadamard, Input,
    Linear, LinearInput, Norm, Quantize, QuantizedView, Request, Rng, Swizzle,
};
pub use mxcast_core::{
    Activation, ActivationParameters, DType, Device, Direction, Error, ErrorMetric, Format,
    NormKind, Recipe, Result, Scalar, ScaleRounding, ScaleType, Stream, Tensor,
};
pub use norm::{Normalized, quantize_norm};
pub use quantized::{Quantized, dequantize, quantize};
pub use record::{Dispatch, last_dispatch};
pub use shapes::Shapes;
pub use switch::{jit_enabled, set_jit_enabled};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/linear.md")]
#[doc = include_str!("../../../docs/kernels.md")]
struct Manual;
