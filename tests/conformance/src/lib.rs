//! Compares a backend with the scalar reference.
//!
//! A [`Case`] is a set of [`Buffer`]s and a call on them. [`check`] makes the call twice: through
//! the reference on plain host copies, and through `mxcast::run` on the device under test, where
//! each buffer lies between guard bands at the address and strides that the case asks for.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MXCAST_TEST_DEVICE` | `cpu` (the default), `cpu:avx512`, `cpu:avx2`, `cpu:portable`, `cuda` or `cuda:N` |
//! | `MXCAST_TEST_GUARD` | the bytes of each guard band; 0 lets a sanitizer see the buffers' ends |
//!
//! `cpu` is each instruction set that the processor has, and a run prints which those were. To
//! name one that it lacks fails every test.
//!
//! `cargo test -p mxcast-conformance --no-run` builds the suite as one self-contained program.

mod bound;
mod buffer;
mod case;
mod cast;
mod choice;
mod compare;
mod factors;
pub mod fill;
mod norm;
mod operand;
mod product;
mod shape;
mod source;
mod target;

pub use bound::{ExactRow, Expectation, judge};
pub use buffer::{Buffer, POISON, Placement, Tolerance};
pub use case::{Case, Outcome, Verdict, Views, check};
pub use cast::{AmaxMode, Cast, ScaleShape, data_buffer, names, scale_buffer};
pub use choice::{Chooser, pairwise};
pub use compare::same_bytes;
pub use factors::Factors;
pub use norm::{Normalizer, Residual};
pub use operand::{Numbers, Operand};
pub use product::Product;
pub use shape::{Grouping, Shape};
pub use source::Source;
pub use target::{Memory, Target};
