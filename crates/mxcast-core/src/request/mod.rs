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
mod rows;
mod unquantized;
mod utility;

pub use amax::{Amax, AmaxValue};
pub use buffers::Buffers;
pub use dequantize::{Dequantize, Swizzle};
pub use groups::Groups;
pub use input::{DBias, Input};
pub use linear::{Linear, LinearInput, QuantizedView};
pub use operands::check_together;
pub use quantize::{Quantize, Rng};
pub use rows::Norm;
pub use unquantized::{Activate, ComputeAmax, Hadamard};
pub use utility::{Differences, RunningSums, Store, Zero};

use crate::job::Plan;
use crate::{Checked, Tensor};

/// A call that mxcast can run.
pub trait Request<'a>: Copy + sealed::Sealed {
    /// Checks every argument and adds the jobs to an empty `plan`. It writes no tensor.
    ///
    /// The tensors of [`strided_mut`](Self::strided_mut) must be [readable in place](Input::needs_copy).
    #[doc(hidden)]
    fn plan(&self, plan: &mut Plan<'a>) -> Checked;

    /// The input, which may have any strides.
    #[doc(hidden)]
    fn input(&self) -> Option<&Input<'a>> {
        None
    }

    /// A norm's residual, which may have any strides too.
    #[doc(hidden)]
    fn residual(&self) -> Option<&Tensor<'a>> {
        None
    }

    /// The input's `x` and `grad`, and the residual, for replacing each with its copy.
    #[doc(hidden)]
    fn strided_mut(&mut self) -> [Option<&mut Tensor<'a>>; 3] {
        [None, None, None]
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
            largest / size_of::<Tensor>()
        };
    };
}

requests!(
    Activate,
    ComputeAmax,
    Dequantize,
    Differences,
    Hadamard,
    Linear,
    Quantize,
    RunningSums,
    Store,
    Swizzle,
    Zero
);

/// Implements the input accessors of [`Request`] for a type with an `input` field, and maybe a `norm`.
macro_rules! has_input {
    ($($norm:ident)?) => {
        fn input(&self) -> Option<&Input<'a>> {
            Some(&self.input)
        }

        $(fn residual(&self) -> Option<&Tensor<'a>> {
            self.$norm.as_ref()?.residual.as_ref()
        })?

        fn strided_mut(&mut self) -> [Option<&mut Tensor<'a>>; 3] {
            let residual = None$(.or(self.$norm.as_mut().and_then(|norm| norm.residual.as_mut())))?;
            [Some(&mut self.input.x), self.input.grad.as_mut(), residual]
        }
    };
}
use has_input;
