//! Making a GPU current, and asking about its streams.

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{CUresult, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus};
use mxcast_core::{Result, Stream};

use crate::Gpu;
use crate::device::current_handle;
use crate::driver::{Check, Driver};

/// Keeps a GPU current on this thread. Dropping it restores whatever was current before.
#[derive(Debug)]
pub struct Context {
    gpu: &'static Gpu,
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Gpu {
    /// Makes this device current until the result is dropped. If it already is, in its primary
    /// context or any other, that only queries the driver.
    #[inline]
    pub fn enter(&'static self) -> Result<Context> {
        let pushed = current_handle(self.driver) != Some(self.handle);
        if pushed {
            // SAFETY: the context is never released.
            unsafe { (self.driver.push_context)(self.primary_context()?) }
                .or_cannot(format_args!("make cuda:{} current", self.ordinal()))?;
        }
        Ok(Context { gpu: self, pushed, on_this_thread: PhantomData })
    }
}

impl Drop for Context {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: `enter` pushed a context on this thread. The driver writes one handle.
            unsafe { (self.driver().pop_context)(&mut ptr::null_mut()) };
        }
    }
}

impl Context {
    /// The device that is current.
    #[inline]
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    #[inline]
    pub(crate) fn driver(&self) -> &'static Driver {
        self.gpu.driver
    }

    /// Runs `work` with a new stream, which is ordered with no other.
    pub(crate) fn on_own_stream<T>(&self, work: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        let (mut raw, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the driver writes one handle, which is alive until `work` has returned. What is
        // queued on it by then still runs.
        unsafe {
            (self.driver().stream_create)(&mut raw, flags).or_cannot("create a stream")?;
            let result = work(Stream::from_raw(raw.cast()));
            (self.driver().stream_destroy)(raw);
            result
        }
    }

    /// Whether work on `stream` is being captured in a graph, or would disturb a capture.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let idle = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut state = idle;
        // SAFETY: a `Stream` is alive, and the driver writes one state.
        match unsafe { (self.driver().stream_is_capturing)(stream.as_raw().cast(), &mut state) } {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            status => status.or_cannot("query the stream").map(|()| state != idle),
        }
    }

    /// Waits for the work on `stream`, and reports any fault in it.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: a `Stream` is alive.
        unsafe { (self.driver().stream_synchronize)(stream.as_raw().cast()) }
            .or_cannot(format_args!("finish the work on cuda:{}", self.gpu.ordinal()))
    }

    /// Runs `work`, which has no part in any graph. CUDA would otherwise take a call that allocates
    /// or waits for a mistake, and end every capture that is under way on any thread.
    pub fn outside_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Exchange(&'static Driver, CUstreamCaptureMode);

        impl Exchange {
            fn exchange(&mut self) {
                // SAFETY: the driver swaps one mode with this thread's.
                unsafe { (self.0.exchange_capture_mode)(&mut self.1) };
            }
        }

        impl Drop for Exchange {
            fn drop(&mut self) {
                self.exchange();
            }
        }

        let mut mode = Exchange(self.driver(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        mode.exchange();
        work()
    }
}
