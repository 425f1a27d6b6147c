//! Loading kernels into the driver, and launching them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUlaunchAttributeID};
use mxcast_core::config::KernelConfig;
use mxcast_core::job::Job;
use mxcast_core::{Error, Result, Stream};
use parking_lot::Mutex;

use crate::driver::Check;
use crate::kernel::{self, Launch};
use crate::{Context, Target, compile, driver_version};

/// A loaded kernel. It belongs to no context, and is never unloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(sys::CUkernel);

// SAFETY: the handle stays valid, and the driver takes it from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

/// What comes after a launch in its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    /// Another built-in kernel of the same call. It waits for its inputs, so it may start early.
    BuiltIn,
    /// Anything else. Some libraries' kernels start early and read without waiting, so they must
    /// not be released before the results are stored.
    Unknown,
}

/// Locked while its kernel is built, so that other threads wait for it and do not build their own.
type Slot = Arc<Mutex<Option<Kernel>>>;

/// Every kernel so far. GPUs of one architecture share theirs.
static KERNELS: LazyLock<Mutex<HashMap<(Target, KernelConfig), Slot>>> =
    LazyLock::new(Mutex::default);

impl Context {
    /// The kernel of `config` for this device: from memory, the cubin cache or NVRTC. This takes a
    /// lock, so callers keep the result. It may be called during graph capture.
    pub fn load(&self, config: &KernelConfig) -> Result<Kernel> {
        let slot = Arc::clone(KERNELS.lock().entry((self.gpu().target(), *config)).or_default());
        let mut slot = slot.lock();
        match *slot {
            Some(kernel) => Ok(kernel),
            None => Ok(*slot.insert(self.outside_capture(|| self.build(config))?)),
        }
    }

    fn build(&self, config: &KernelConfig) -> Result<Kernel> {
        let gpu = self.gpu();
        let image = compile::image(config, gpu.target())?;
        let action = &format!(
            "load a kernel that NVRTC {} built for {} on cuda:{}, whose driver is for CUDA {}",
            image.nvrtc,
            gpu.target(),
            gpu.ordinal(),
            driver_version().map_err(Error::clone)?,
        );
        let (mut library, mut handle) = (null_mut(), null_mut());
        // SAFETY: the image is whole, the driver copies it, and each call writes one handle.
        unsafe {
            let code = image.code.as_ptr().cast();
            sys::cuLibraryLoadData(
                &mut library,
                code,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0,
            )
            .or_cannot(action)?;
            sys::cuLibraryGetKernel(&mut handle, library, kernel::ENTRY.as_ptr())
                .or_cannot(action)?;
            // The driver loads lazily. Have it object now, not in the middle of a cast's launches.
            sys::cuKernelGetFunction(&mut null_mut(), handle).or_cannot(action)?;
        }
        Ok(Kernel(handle))
    }

    /// Queues `job` on `stream`. This takes no lock, allocates nothing and does not wait.
    ///
    /// # Safety
    /// `kernel` must have been [loaded](Self::load) on this device for the job's configuration, and
    /// the job's memory must be this device's and stay valid until the job is done.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        job: &Job,
        stream: Stream,
        _next: Successor,
    ) -> Result<()> {
        kernel::launches(job, |Launch { blocks, threads, argument }: Launch| {
            let mut overlap = sys::CUlaunchAttribute {
                id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            };
            let config = sys::CUlaunchConfig {
                gridDimX: blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: stream.as_raw().cast(),
                attrs: &mut overlap,
                numAttrs: u32::from(self.gpu().dependent_launch),
            };
            let mut parameter = ptr::from_ref(argument).cast::<c_void>().cast_mut();
            // SAFETY: the argument is the kernel's one parameter, which the driver copies at once.
            // The caller vouches for the memory that it points to.
            unsafe { sys::cuLaunchKernelEx(&config, kernel.0.cast(), &mut parameter, null_mut()) }
                .or_cannot(format_args!("launch a kernel on cuda:{}", self.gpu().ordinal()))
        })
    }
}
