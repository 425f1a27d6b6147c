//! Reading a model's folder. Nothing in it is trusted, and nothing is mapped into memory.

mod config;
pub mod file;
mod json;
mod model;
mod shard;
mod source;
mod weight;

pub use config::{CONFIG, ModelConfig};
pub use model::{INDEX, Model, SINGLE_SHARD};
pub use shard::Stored;
pub use source::Source;
pub use weight::{Weight, Window, amax};
