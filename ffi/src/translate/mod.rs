//! From TransformerEngine's description of a call to the core's.
//!
//! The core checks shapes, layouts and options. The checks here are those that belong to the ABI.

mod amax;
mod cast;
mod linear;
mod memory;
mod norm;
mod operand;
mod quantized;
mod requantize;
mod rotation;
mod submit;
mod swizzle;

pub use amax::FindAmax;
pub use cast::Cast;
pub use linear::Product;
pub use memory::Memory;
pub use norm::NormOperands;
pub use operand::Operand;
pub use quantized::dequantize;
pub use requantize::Requantize;
pub use submit::{Roles, run, run_all};
pub use swizzle::{Reorder, Towards};
