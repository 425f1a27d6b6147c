//! Views of C's buffers, on the device that their pointers lead to.

use std::ffi::c_void;
use std::fmt::Display;

use mxcast::{DType, Device, Error, Result, Tensor};
use mxcast_cuda::{Location, current_device, locate};

use crate::types::{Buffer, product};

/// Makes the views of one call.
///
/// Every GPU can reach pinned and managed memory, so it counts as being on the GPU that holds the
/// call's other tensors. Until one of those is seen, the current GPU is a guess.
#[derive(Default)]
pub struct Memory {
    /// The GPU of the first device memory.
    owner: Option<u32>,
    /// The GPU that pinned or managed memory was given while there was no owner.
    guess: Option<u32>,
}

impl Memory {
    /// Calls `build` to make the views, and again if it has put one on the wrong GPU.
    #[inline]
    pub fn settle<T>(mut build: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let mut memory = Self::default();
        loop {
            let built = build(&mut memory);
            if !memory.take_wrong_guess() {
                return built;
            }
        }
    }

    /// Whether a view was put on a guessed GPU, and a later tensor proved to be on another. The
    /// caller must then make its views again; the right GPU is known by then.
    #[inline]
    pub fn take_wrong_guess(&mut self) -> bool {
        self.guess.take().zip(self.owner).is_some_and(|(guess, owner)| guess != owner)
    }

    #[inline(never)]
    fn place(&mut self, data: *mut c_void) -> Device {
        match locate(data) {
            Location::Pageable => Device::Cpu,
            Location::Device(ordinal) => {
                self.owner.get_or_insert(ordinal);
                Device::Cuda(ordinal)
            }
            Location::Shared(home) => Device::Cuda(self.owner.unwrap_or_else(|| {
                *self.guess.get_or_insert_with(|| current_device().unwrap_or(home))
            })),
        }
    }

    /// A view of the memory at `data`.
    ///
    /// # Safety
    /// `data` must be null, or hold `shape` elements as [`Tensor::from_raw_parts`] asks.
    #[inline(always)]
    pub unsafe fn view_raw<'a>(
        &mut self,
        name: impl Display,
        data: *mut c_void,
        dtype: DType,
        shape: &'a [usize],
    ) -> Result<Tensor<'a>> {
        let device = if data.is_null() { Device::Cpu } else { self.place(data) };
        // SAFETY: passed on from the caller.
        unsafe { Tensor::from_raw_parts(data, dtype, shape, None, device) }
            .map_err(|_| Error::shape(name, shape, "no tensor is so large"))
    }

    /// A view of `buffer`, as it is labelled.
    #[inline(always)]
    pub fn view<'a>(&mut self, name: impl Display, buffer: &'a Buffer) -> Result<Tensor<'a>> {
        let dtype = buffer.dtype.get(&name)?;
        self.view_as(name, buffer, dtype)
    }

    /// A view of `buffer` as `dtype`, which is its own or at most a byte wide.
    #[inline(always)]
    pub fn view_as<'a>(
        &mut self,
        name: impl Display,
        buffer: &'a Buffer,
        dtype: DType,
    ) -> Result<Tensor<'a>> {
        // SAFETY: the C caller vouches for every buffer that it sets.
        unsafe { self.view_raw(name, buffer.data, dtype, buffer.shape.sizes()) }
    }

    /// A view of the elements of `buffer` from `first` on. With a `dtype`, which is at most a byte
    /// wide, the buffer's own is ignored.
    #[inline(always)]
    pub fn window<'a>(
        &mut self,
        name: impl Display,
        buffer: &Buffer,
        dtype: Option<DType>,
        first: usize,
        shape: &'a [usize],
    ) -> Result<Tensor<'a>> {
        let dtype = dtype.map_or_else(|| buffer.dtype.get(&name), Ok)?;
        let end = first.saturating_add(product(shape));
        if end > buffer.shape.len() {
            let rule = format_args!("it must hold {end} elements");
            return Err(Error::shape(name, buffer.shape.sizes(), rule));
        }
        let skipped =
            if buffer.data.is_null() { 0 } else { first.saturating_mul(dtype.bits()) / 8 };
        // SAFETY: the C caller vouches for the buffer, which holds the window.
        unsafe { self.view_raw(name, buffer.data.wrapping_byte_add(skipped), dtype, shape) }
    }
}
