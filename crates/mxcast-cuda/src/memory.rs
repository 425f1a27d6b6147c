//! Telling where memory is, borrowing some, and copying.

use std::ffi::c_void;

use cudarc::driver::sys::{CUdeviceptr, CUmemorytype, CUpointer_attribute, CUresult};
use mxcast_core::{Result, Stream};

use crate::Context;
use crate::driver::{Check, driver};

/// What kind of memory a pointer leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// Ordinary host memory, which only the CPU reaches.
    Pageable,
    /// Memory of the GPU with this ordinal.
    Device(u32),
    /// Pinned or managed memory, which every GPU reaches. It was allocated under this ordinal.
    Shared(u32),
}

/// Classifies a pointer without initialising CUDA. A process that has no driver, has not
/// initialised it or was forked from one that had, has only pageable memory.
#[inline]
pub fn locate(pointer: *const c_void) -> Location {
    let Ok(cuda) = driver() else { return Location::Pageable };
    let mut attributes = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let mut values = [0u32; 3];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: the driver is loaded. It writes at most 32 bits per attribute, and reads nothing at
    // the address.
    let status = unsafe {
        let address = pointer as CUdeviceptr;
        (cuda.pointer_attributes)(3, attributes.as_mut_ptr(), places.as_mut_ptr(), address)
    };
    const DEVICE: u32 = CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
    match values {
        _ if status != CUresult::CUDA_SUCCESS => Location::Pageable,
        [0, _, _] => Location::Pageable,
        [DEVICE, 0, ordinal] => Location::Device(ordinal),
        [_, _, ordinal] => Location::Shared(ordinal),
    }
}

/// Device memory for work on one stream. Dropping it frees it once that work is done.
#[derive(Debug)]
pub struct Scratch<'a> {
    context: &'a Context,
    address: CUdeviceptr,
    stream: Stream,
}

impl Scratch<'_> {
    /// The first byte, which is aligned to 256.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner, its device is current, and either way of
        // freeing waits for the stream.
        unsafe {
            match self.context.gpu().memory_pools {
                true => {
                    (self.context.driver().free_async)(self.address, self.stream.as_raw().cast())
                }
                false => (self.context.driver().free)(self.address),
            }
        };
    }
}

impl Context {
    /// Allocates uninitialised memory in the order of `stream`. A graph can capture that.
    pub fn scratch(&self, bytes: usize, stream: Stream) -> Result<Scratch<'_>> {
        let mut address = 0;
        // SAFETY: a `Stream` is alive, and the driver writes one address.
        let status = unsafe {
            match self.gpu().memory_pools {
                true => (self.driver().allocate_async)(
                    &mut address,
                    bytes.max(1),
                    stream.as_raw().cast(),
                ),
                false => (self.driver().allocate)(&mut address, bytes.max(1)),
            }
        };
        status
            .or_cannot(format_args!("allocate {bytes} bytes on cuda:{}", self.gpu().ordinal()))?;
        Ok(Scratch { context: self, address, stream })
    }

    /// Copies `from` to the device in the order of `stream`, and waits for it.
    ///
    /// # Safety
    /// `to` must be writable memory of this device, as long as `from`.
    pub unsafe fn copy_to_device(&self, to: *mut u8, from: &[u8], stream: Stream) -> Result<()> {
        let (to, raw) = (to as CUdeviceptr, stream.as_raw().cast());
        // SAFETY: the caller vouches for `to`, and `from` is borrowed until the copy is done.
        unsafe { (self.driver().copy_to_device)(to, from.as_ptr().cast(), from.len(), raw) }
            .or_cannot("copy to the GPU")?;
        self.synchronize(stream)
    }

    /// Fills `to` from the device in the order of `stream`, and waits for it.
    ///
    /// # Safety
    /// `from` must be memory of this device, as long as `to`.
    pub unsafe fn copy_to_host(
        &self,
        to: &mut [u8],
        from: *const u8,
        stream: Stream,
    ) -> Result<()> {
        let (from, raw) = (from as CUdeviceptr, stream.as_raw().cast());
        // SAFETY: the caller vouches for `from`, and `to` is borrowed until the copy is done.
        unsafe { (self.driver().copy_to_host)(to.as_mut_ptr().cast(), from, to.len(), raw) }
            .or_cannot("copy from the GPU")?;
        self.synchronize(stream)
    }
}
