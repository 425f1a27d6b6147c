//! Loading the CUDA driver, and putting its failures into words.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt::{self, Display};
use std::ops::Deref;
use std::sync::OnceLock;

use cudarc::driver::sys::*;
use mxcast_core::{Error, Result};

use crate::library::load_for_good;

/// A release of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The oldest driver and NVRTC that will do.
    pub(crate) const OLDEST: Self = Self { major: 12, minor: 0 };
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

functions! {
    Versioned -> CUresult { version = "cuDriverGetVersion"(*mut c_int); }
}

// Every driver from `Version::OLDEST` on has all of these.
functions! {
    Functions -> CUresult {
        init = "cuInit"(c_uint);
        error_name = "cuGetErrorName"(CUresult, *mut *const c_char);
        error_string = "cuGetErrorString"(CUresult, *mut *const c_char);
        device_count = "cuDeviceGetCount"(*mut c_int);
        device_get = "cuDeviceGet"(*mut CUdevice, c_int);
        device_name = "cuDeviceGetName"(*mut c_char, c_int, CUdevice);
        device_attribute = "cuDeviceGetAttribute"(*mut c_int, CUdevice_attribute, CUdevice);
        retain_primary_context = "cuDevicePrimaryCtxRetain"(*mut CUcontext, CUdevice);
        current_context = "cuCtxGetCurrent"(*mut CUcontext);
        current_device = "cuCtxGetDevice"(*mut CUdevice);
        push_context = "cuCtxPushCurrent_v2"(CUcontext);
        pop_context = "cuCtxPopCurrent_v2"(*mut CUcontext);
        stream_create = "cuStreamCreate"(*mut CUstream, c_uint);
        stream_destroy = "cuStreamDestroy_v2"(CUstream);
        stream_is_capturing = "cuStreamIsCapturing"(CUstream, *mut CUstreamCaptureStatus);
        stream_synchronize = "cuStreamSynchronize"(CUstream);
        exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut CUstreamCaptureMode);
        pointer_attributes = "cuPointerGetAttributes"(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        allocate = "cuMemAlloc_v2"(*mut CUdeviceptr, usize);
        allocate_async = "cuMemAllocAsync"(*mut CUdeviceptr, usize, CUstream);
        free = "cuMemFree_v2"(CUdeviceptr);
        free_async = "cuMemFreeAsync"(CUdeviceptr, CUstream);
        copy_to_device = "cuMemcpyHtoDAsync_v2"(CUdeviceptr, *const c_void, usize, CUstream);
        copy_to_host = "cuMemcpyDtoHAsync_v2"(*mut c_void, CUdeviceptr, usize, CUstream);
        library_load_data = "cuLibraryLoadData"(*mut CUlibrary, *const c_void, *mut CUjit_option, *mut *mut c_void, c_uint, *mut CUlibraryOption, *mut *mut c_void, c_uint);
        library_get_kernel = "cuLibraryGetKernel"(*mut CUkernel, CUlibrary, *const c_char);
        kernel_set_attribute = "cuKernelSetAttribute"(CUfunction_attribute, c_int, CUkernel, CUdevice);
        kernel_get_function = "cuKernelGetFunction"(*mut CUfunction, CUkernel);
        encode_tensor_map = "cuTensorMapEncodeTiled"(*mut CUtensorMap, CUtensorMapDataType, c_uint, *mut c_void, *const u64, *const u64, *const u32, *const u32, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);
        launch_kernel = "cuLaunchKernelEx"(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    }
}

/// The loaded driver.
#[derive(Debug)]
pub(crate) struct Driver {
    functions: Functions,
    /// The newest CUDA release that it supports.
    pub version: Version,
}

impl Deref for Driver {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// The driver, or why there is no usable one. This loads the library, but does not initialise CUDA.
#[inline]
pub(crate) fn driver() -> Result<&'static Driver, &'static Error> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    let cure = "install NVIDIA's driver, release 525 or later (in a container, pass the GPU in)";
    DRIVER
        .get_or_init(|| load().map_err(|fault| Error::Unavailable(format!("{fault}: {cure}"))))
        .as_ref()
}

/// The newest CUDA release that the driver supports, or why there is no usable driver.
pub fn driver_version() -> Result<Version, &'static Error> {
    driver().map(|driver| driver.version)
}

fn load() -> Result<Driver, String> {
    // The versioned name comes first: under the other, a toolkit keeps a stub to link against.
    let library =
        ["libcuda.so.1", "libcuda.so"].iter().find_map(|name| load_for_good(name.as_ref()).ok());
    let library = library.ok_or("there is no CUDA driver (libcuda.so.1)")?;
    let incomplete = |error| format!("libcuda is not a whole CUDA driver ({error})");
    let mut number = 0;
    // SAFETY: the driver writes one integer.
    if unsafe { (Versioned::resolve(library).map_err(incomplete)?.version)(&mut number) }
        != CUresult::CUDA_SUCCESS
    {
        return Err("libcuda is a stub, not a CUDA driver".into());
    }
    let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
    if version < Version::OLDEST {
        return Err(format!("the driver is for CUDA {version}"));
    }
    Ok(Driver { functions: Functions::resolve(library).map_err(incomplete)?, version })
}

/// The driver's name and description of a failure.
pub(crate) fn describe(status: CUresult) -> String {
    let ask = |function: unsafe extern "C" fn(_, _) -> CUresult| {
        let mut text = std::ptr::null();
        // SAFETY: if the driver succeeds, it has pointed `text` at a C string that it keeps.
        unsafe {
            (function(status, &raw mut text) == CUresult::CUDA_SUCCESS)
                .then(|| CStr::from_ptr(text))
        }
    };
    match driver().ok().and_then(|cuda| ask(cuda.error_string).zip(ask(cuda.error_name))) {
        Some((text, name)) => format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()),
        None => format!("CUDA error {}", status as u32),
    }
}

/// Turns the driver's status into a result.
pub(crate) trait Check {
    /// A failure reads "cannot `action`: ...".
    fn or_cannot(self, action: impl Display) -> Result<()>;
}

impl Check for CUresult {
    #[inline]
    fn or_cannot(self, action: impl Display) -> Result<()> {
        #[cold]
        fn failure(status: CUresult, action: &dyn Display) -> Error {
            let hint = match status {
                CUresult::CUDA_ERROR_NOT_INITIALIZED => {
                    ". CUDA does not survive a fork: start worker processes with `spawn`"
                }
                _ => "",
            };
            Error::Cuda(format!("cannot {action}: {}{hint}", describe(status)))
        }
        if self == Self::CUDA_SUCCESS { Ok(()) } else { Err(failure(self, &action)) }
    }
}
