//! Loading compiled kernels into the driver, and launching them.

use std::ffi::c_void;
use std::ptr::{self, null_mut};

use cudarc::driver::sys::{
    self, CUfunction_attribute, CUlaunchAttributeID as Id, CUlaunchAttributeValue as Value,
};
use mxcast_core::{Error, Result, Stream};

use crate::driver::Check;
use crate::kernel::{Argument, ENTRY, Stub};
use crate::{Context, Target, compile};

/// One compiled kernel in the driver. It belongs to no context, and is never unloaded.
#[derive(Debug)]
pub(crate) struct Function {
    handle: sys::CUkernel,
    threads: u32,
    shared_memory: u32,
}

// SAFETY: the handle stays valid, and the driver takes it from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Context {
    /// Compiles and loads `stub` for this device. It may be called during graph capture.
    pub(crate) fn function(&self, stub: &Stub) -> Result<Function> {
        self.outside_capture(|| self.function_for(stub, self.proven_target()?))
    }

    /// The same for any code path that the device can run, outside any capture.
    pub(crate) fn function_for(&self, stub: &Stub, target: Target) -> Result<Function> {
        let (gpu, cuda) = (self.gpu(), self.driver());
        let image = compile::image(stub, target)?;
        let action = &format!(
            "load a kernel that NVRTC {} built for {target} on cuda:{}, whose driver is for CUDA {}",
            image.nvrtc,
            gpu.ordinal(),
            cuda.version,
        );
        let (mut library, mut handle) = (null_mut(), null_mut());
        // SAFETY: the image is whole, the driver copies it, and each call writes one handle.
        unsafe {
            let code = image.code.as_ptr().cast();
            (cuda.library_load_data)(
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
            (cuda.library_get_kernel)(&mut handle, library, ENTRY.as_ptr()).or_cannot(action)?;
            if stub.shared_memory > 0 {
                let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                (cuda.kernel_set_attribute)(most, stub.shared_memory as i32, handle, gpu.handle)
                    .or_cannot(action)?;
            }
            // The driver loads lazily. Have it object now, not in the middle of a cast's launches.
            (cuda.kernel_get_function)(&mut null_mut(), handle).or_cannot(action)?;
        }
        Ok(Function { handle, threads: stub.threads, shared_memory: stub.shared_memory })
    }
}

/// What comes after a launch in its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    /// Another built-in kernel of the same call. It waits for its inputs, so it may start early.
    BuiltIn,
    /// Anything else. Some libraries' kernels start early and read without waiting, so they must
    /// not be released before the results are stored.
    Unknown,
}

/// The place in a stream where a job's launches go.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    pub context: &'a Context,
    pub stream: Stream,
    next: Successor,
    /// The thread blocks of a cluster.
    cluster: u32,
    /// The threads of a block, if that has fewer than the kernel's most.
    threads: Option<u32>,
}

impl<'a> Queue<'a> {
    /// # Safety
    /// The arguments of every launch must suit its kernel, and point to memory of this device that
    /// stays valid until the kernel is done.
    #[inline]
    pub unsafe fn new(context: &'a Context, stream: Stream, next: Successor) -> Self {
        Self { context, stream, next, cluster: 1, threads: None }
    }

    /// For a launch that is not the job's last.
    pub fn with_more_to_come(self) -> Self {
        Self { next: Successor::BuiltIn, ..self }
    }

    /// For a launch whose thread blocks run in clusters of this many. More than one needs sm_90.
    pub fn in_clusters_of(self, cluster: u32) -> Self {
        Self { cluster, ..self }
    }

    /// For a kernel whose blocks can have any number of warps, up to those of its stub.
    pub fn with_threads(self, threads: u32) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Launches `kernel` on a one-dimensional grid, which has at least one cluster.
    #[inline]
    pub fn launch(self, kernel: &Function, blocks: usize, arguments: &impl Argument) -> Result<()> {
        let gpu = self.context.gpu();
        let Ok(blocks) = i32::try_from(blocks.max(self.cluster as usize)) else {
            return Err(Error::Cuda(format!("cannot launch a grid of {blocks} thread blocks")));
        };
        let attribute = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let cluster =
            sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: self.cluster, y: 1, z: 1 };
        let mut attributes = [
            attribute(
                Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                Value { programmaticStreamSerializationAllowed: 1 },
            ),
            attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, Value { clusterDim: cluster }),
        ];
        let attributes =
            &mut attributes[usize::from(!gpu.dependent_launch)..1 + usize::from(self.cluster > 1)];
        let config = sys::CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads.unwrap_or(kernel.threads),
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_memory,
            hStream: self.stream.as_raw().cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let successor_is_ours = u32::from(self.next == Successor::BuiltIn);
        let mut parameters: [*const c_void; 2] =
            [ptr::from_ref(arguments).cast(), ptr::from_ref(&successor_is_ours).cast()];
        let (launch, parameters) = (self.context.driver().launch_kernel, parameters.as_mut_ptr());
        // SAFETY: these are every stub's two parameters, which the driver copies at once. The maker
        // of the queue vouches for the memory that they point to.
        unsafe { launch(&config, kernel.handle.cast(), parameters.cast(), null_mut()) }
            .or_cannot(format_args!("launch a kernel on cuda:{}", gpu.ordinal()))
    }
}
