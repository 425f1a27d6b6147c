//! Converts Hugging Face models to quantized checkpoints, and checks such checkpoints.
//!
//! Tensors pass through memory in small windows, so a model of any size needs about the same
//! memory. This crate is internal; its stable interface is the `mxcast` command.

mod anatomy;
mod check;
mod codec;
mod convert;
mod distortion;
mod error;
mod handle;
mod pattern;
mod read;
mod scheme;
mod workers;

pub use check::{Fault, FaultKind, Verdict, check};
pub use convert::{Advice, Options, Skipped, Status, Summary, convert};
pub use distortion::{Distortion, Layer};
pub use error::{Error, Result};
pub use mxcast_layers::Reason;
pub use scheme::Layout;
pub use workers::Progress;
