//! The rules of mxcast: formats, layouts, legal options and the arithmetic, each stated once.
//!
//! A front end describes a call as a [`request`] over [`Tensor`] views. Validation turns it into a
//! [`job::Plan`] of plain jobs, which every backend runs to the same bytes as the [`reference`].
//!
//! This crate is internal. Its stable parts are those that the `mxcast` crate documents.

#[macro_use]
mod named;

pub mod activation;
pub mod config;
pub mod dl;
mod dtype;
mod error;
mod format;
pub mod groups;
pub mod job;
pub mod layout;
mod limits;
pub mod linear;
pub mod minifloat;
pub mod norm;
pub mod numbering;
pub mod offer;
mod plan;
mod recipe;
pub mod reference;
pub mod request;
pub mod shapes;
mod source;
mod tensor;

pub use activation::{Activation, ActivationParameters};
pub use dtype::{DType, Float, Scalar};
pub use error::{Checked, Error, Refusal, Result};
pub use format::{Direction, ErrorMetric, Format, ScaleRounding, ScaleType, Scaling};
pub use norm::NormKind;
pub use recipe::Recipe;
pub use tensor::{Device, Stream, Tensor};
