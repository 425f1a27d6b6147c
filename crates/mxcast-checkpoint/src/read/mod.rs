//! Reading a model's folder. Nothing in it is trusted, and nothing is mapped into memory.

mod calibration;
mod config;
mod decode;
pub mod file;
mod json;
mod model;
mod quantized;
mod shard;
mod source;
mod weight;

pub use calibration::{Calibration, Inputs};
pub use config::{CONFIG, CONFIG_LIMIT_MIB, MODELOPT_CONFIG, ModelConfig};
pub use model::{INDEX, INDEX_LIMIT_MIB, Model, SINGLE_SHARD};
pub use shard::Stored;
pub use source::{Source, Tensor};
pub use weight::{Weight, Window, amax};
