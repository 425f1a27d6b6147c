//! Calls as front ends state them, and their validation.
//!
//! Build a request with its `new`, then set the optional fields. A refusal uses the names that
//! Python gives the arguments.

mod amax;
mod buffers;
mod dequantize;
mod groups;
mod input;
mod linear;
mod operands;
mod quantize;
mod unquantized;
mod utility;

pub use amax::{Amax, AmaxValue};
pub use buffers::Buffers;
pub use dequantize::{Dequantize, Swizzle};
pub use groups::Groups;
pub use input::{DBias, Input};
pub use linear::{Linear, LinearInput, QuantizedView};
pub use quantize::{Quantize, Rng};
pub use unquantized::{Activate, ComputeAmax, Hadamard};
pub use utility::{RunningSums, Store, Zero};

use crate::Checked;
use crate::job::Plan;

/// A call that mxcast can run.
pub trait Request<'a>: Copy + sealed::Sealed {
    /// Checks every argument and adds the jobs to an empty `plan`. It writes no tensor.
    ///
    /// The tensors of [`input_mut`](Self::input_mut) must be [readable in place](Input::needs_copy).
    #[doc(hidden)]
    fn plan(&self, plan: &mut Plan<'a>) -> Checked;

    /// The input, which may have any strides.
    #[doc(hidden)]
    fn input(&self) -> Option<&Input<'a>> {
        None
    }

    /// The input, for replacing a strided tensor with its copy.
    #[doc(hidden)]
    fn input_mut(&mut self) -> Option<&mut Input<'a>> {
        None
    }
}

mod sealed {
    pub trait Sealed {}
}

/// Lists every request, and makes room for the tensors of the largest.
macro_rules! requests {
    ($($request:ident),+) => {
        $(impl sealed::Sealed for $request<'_> {})+

        /// A request holds its tensors by value, so its size bounds their number.
        const MOST_TENSORS: usize = {
            let mut largest = 0;
            $(if size_of::<$request>() > largest { largest = size_of::<$request>() })+
            largest / size_of::<crate::Tensor>()
        };
    };
}

requests!(
    Activate,
    ComputeAmax,
    Dequantize,
    Hadamard,
    Linear,
    Quantize,
    RunningSums,
    Store,
    Swizzle,
    Zero
);

/// Implements the input accessors of [`Request`] for a type with an `input` field.
macro_rules! has_input {
    () => {
        fn input(&self) -> Option<&Input<'a>> {
            Some(&self.input)
        }

        fn input_mut(&mut self) -> Option<&mut Input<'a>> {
            Some(&mut self.input)
        }
    };
}
use has_input;
