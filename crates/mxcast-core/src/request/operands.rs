//! The rules that hold for every tensor of a call: one device, no null, no overlap with an output.

use std::{iter, ptr};

use arrayvec::ArrayVec;

use super::MOST_TENSORS;
use crate::groups::Integers;
use crate::job::Floats;
use crate::{Checked, DType, Device, Float, Refusal, Tensor};

/// What a call does with a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy)]
struct Claim {
    name: &'static str,
    start: usize,
    end: usize,
    access: Access,
}

/// The memory that a call has claimed so far. It claims each of its tensors at most once.
pub(super) struct Operands {
    device: Option<Device>,
    claims: ArrayVec<Claim, MOST_TENSORS>,
}

impl Operands {
    #[inline]
    pub fn new() -> Self {
        Self { device: None, claims: ArrayVec::new() }
    }

    /// The device of all tensors that are not empty.
    pub fn device(&self) -> Option<Device> {
        self.device
    }

    /// Claims the first `bytes` of `tensor`.
    #[inline(always)]
    pub fn claim_bytes(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        bytes: usize,
        access: Access,
    ) -> Checked<*mut u8> {
        let data = tensor.data().cast::<u8>();
        if bytes == 0 {
            return Ok(data);
        }
        if data.is_null() {
            return Err(Refusal::shape(name, tensor.shape(), "its data pointer must not be null"));
        }
        if access == Access::Write && !tensor.is_writable() {
            return Err(Refusal::value(name, "read-only", "an output must be writable"));
        }
        let mut earlier = self.claims.iter();
        let device = *self.device.get_or_insert(tensor.device());
        if device != tensor.device() {
            let first = earlier.next().map_or("", |claim| claim.name);
            let rule =
                format_args!("`{first}` is on {device}, and all tensors must be on one device");
            return Err(Refusal::value(name, format_args!("on {}", tensor.device()), rule));
        }
        let (start, end) = (data.addr(), data.addr().saturating_add(bytes));
        let clashes = |other: &&Claim| {
            start < other.end
                && other.start < end
                && (access == Access::Write || other.access == Access::Write)
        };
        if let Some(other) = earlier.find(clashes) {
            let found = format_args!("in the same memory as `{}`", other.name);
            return Err(Refusal::value(name, found, "an output must not overlap another argument"));
        }
        self.claims.push(Claim { name, start, end, access });
        Ok(data)
    }

    /// Claims the whole of a tensor that must be contiguous.
    #[inline(always)]
    pub fn claim(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        access: Access,
    ) -> Checked<*mut u8> {
        if !tensor.is_contiguous() {
            let rule = format_args!(
                "it must be contiguous, but its strides are {:?}",
                tensor.strides().unwrap_or(&[])
            );
            return Err(Refusal::shape(name, tensor.shape(), rule));
        }
        self.claim_bytes(name, tensor, tensor.bytes(), access)
    }

    /// Claims exactly `len` aligned elements of type `dtype`.
    pub fn array(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        dtype: DType,
        len: usize,
        access: Access,
    ) -> Checked<*mut u8> {
        if tensor.dtype() != dtype {
            return Err(Refusal::dtype(name, tensor.dtype(), format_args!("it must be {dtype}")));
        }
        if tensor.len() != len {
            let rule = format_args!("it must have {len} element(s)");
            return Err(Refusal::shape(name, tensor.shape(), rule));
        }
        check_alignment(name, tensor)?;
        self.claim(name, tensor, access)
    }

    /// Claims `len` floats, or gives null if there is no tensor or nothing in it.
    #[inline(always)]
    pub fn floats(
        &mut self,
        name: &'static str,
        tensor: &Option<Tensor>,
        len: usize,
        access: Access,
    ) -> Checked<*mut f32> {
        let Some(tensor) = tensor else { return Ok(ptr::null_mut()) };
        let data = self.array(name, tensor, DType::F32, len, access)?;
        Ok(if len == 0 { ptr::null_mut() } else { data.cast() })
    }

    /// Claims `len` numbers of any of the unquantized types.
    pub fn any_floats(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        len: usize,
        access: Access,
    ) -> Checked<Floats> {
        let dtype = float_of(name, tensor)?;
        Ok(Floats { data: self.array(name, tensor, dtype.dtype(), len, access)?, dtype })
    }

    /// Claims `len` integers of either width.
    pub fn integers(
        &mut self,
        name: &'static str,
        tensor: &Tensor,
        len: usize,
        access: Access,
    ) -> Checked<Integers> {
        let dtype = tensor.dtype();
        if !matches!(dtype, DType::I32 | DType::I64) {
            return Err(Refusal::dtype(name, dtype, "it must be int64 or int32"));
        }
        Ok(Integers {
            data: self.array(name, tensor, dtype, len, access)?,
            wide: dtype == DType::I64,
        })
    }

    /// Claims the optional noop flag.
    #[inline(always)]
    pub fn noop(&mut self, flag: &Option<Tensor>) -> Checked<*const f32> {
        self.floats("noop", flag, 1, Access::Read).map(<*mut f32>::cast_const)
    }
}

/// Checks the tensors of several requests that make one call, as those of one request are checked.
#[doc(hidden)]
pub fn check_together<'a>(
    inputs: impl IntoIterator<Item = (&'static str, Option<Tensor<'a>>)>,
    outputs: impl IntoIterator<Item = (&'static str, Option<Tensor<'a>>)>,
) -> Checked {
    let mut operands = Operands::new();
    let inputs = inputs.into_iter().zip(iter::repeat(Access::Read));
    for ((name, tensor), access) in
        inputs.chain(outputs.into_iter().zip(iter::repeat(Access::Write)))
    {
        if let Some(tensor) = tensor {
            operands.claim_bytes(name, &tensor, tensor.bytes(), access)?;
        }
    }
    Ok(())
}

/// Checks that a tensor is aligned to its element type.
#[inline]
pub(super) fn check_alignment(name: &str, tensor: &Tensor) -> Checked {
    let size = tensor.dtype().bits() / 8;
    if !tensor.is_empty() && !tensor.data().addr().is_multiple_of(size) {
        let rule = format_args!("it must be aligned to {size} bytes");
        return Err(Refusal::value(name, format_args!("at {:p}", tensor.data()), rule));
    }
    Ok(())
}

/// The type of a tensor of unquantized values.
#[inline]
pub(super) fn float_of(name: &str, tensor: &Tensor) -> Checked<Float> {
    Float::of(tensor.dtype()).ok_or_else(|| {
        Refusal::dtype(name, tensor.dtype(), "it must be float32, float16 or bfloat16")
    })
}

/// The tensor that an option needs.
#[inline(always)]
pub(super) fn required<'t, 'a>(
    name: &str,
    tensor: &'t Option<Tensor<'a>>,
    by: &str,
) -> Checked<&'t Tensor<'a>> {
    tensor.as_ref().ok_or_else(|| Refusal::value(name, "missing", format_args!("`{by}` needs it")))
}
