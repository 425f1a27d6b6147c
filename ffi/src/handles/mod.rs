//! The objects behind C's handles, and the functions that make, change and read them.

mod config;
mod group;
mod pool;
mod tensor;

pub use config::{CastOptions, ConfigHandle};
pub use group::{Group, GroupHandle};
pub use tensor::{Parts, Slot, TensorHandle};
