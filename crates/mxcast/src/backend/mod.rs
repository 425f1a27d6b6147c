//! Kernels of your own behind the dispatcher.
//!
//! While [`jit_enabled`](crate::jit_enabled), the first call of each configuration on each device
//! asks the registered backends for a kernel, newest first. A new kernel is compared with the
//! built-in one, and used only if they agree. On any miss the built-in kernel runs, and
//! [`last_dispatch`](crate::last_dispatch) says why.
//!
//! | Protocol | Serves | Implement | Register with |
//! |---|---|---|---|
//! | 1 | the casts that TransformerEngine's ten arguments express | [`Backend`] | [`register_backend`](crate::register_backend) |
//! | 2 | every operation and option | [`OperationBackend`] | [`register_operation_backend`](crate::register_operation_backend) |
//!
//! ```
//! use mxcast::backend::{Failure, OperationConfig, OperationKernel};
//! use mxcast::{Format, Tensor};
//!
//! fn factory(config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
//!     Err(Failure::new(format_args!("no {} for {}", config.operation, config.device)))
//! }
//!
//! mxcast::register_operation_backend("mine", factory)?;
//! mxcast::set_jit_enabled(true);
//! let values = vec![1.0_f32; 32];
//! mxcast::quantize(Tensor::new(&values, &[1, 32])?, Format::Mxfp8)?;
//!
//! let dispatch = mxcast::last_dispatch().unwrap();
//! assert_eq!(dispatch.backend, "cpu");
//! assert!(dispatch.reason.contains("no quantize for cpu"));
//! # Ok::<(), mxcast::Error>(())
//! ```

mod answer;
mod call;
mod casts;
pub(crate) mod choice;
mod protocol;
pub(crate) mod registry;
mod verify;

pub use casts::{Arguments, Backend, Config, Kernel};
pub use mxcast_core::dl::DLTensor;
pub use mxcast_core::offer::Setting;
#[doc(hidden)]
pub use protocol::Presence;
pub use protocol::{
    Argument, Failure, OperationBackend, OperationConfig, OperationKernel, Outcome,
};
pub use registry::Selection;
#[doc(hidden)]
pub use {
    crate::lock::Locked,
    crate::switch::select,
    registry::{Factories, Rank, reconsider, register_at},
};
