//! The GPUs of this machine.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute as Attribute, CUresult};
use mxcast_core::{Error, Result};

use crate::driver::{Check, Driver, describe, driver};
use crate::proof::Verdict;
use crate::{Arch, Target, Version};

/// Older drivers cannot capture a dependent launch in a graph.
const CAPTURES_DEPENDENT_LAUNCH: Version = Version { major: 12, minor: 3 };

/// A CUDA device that has kernels.
#[derive(Debug)]
pub struct Gpu {
    ordinal: u32,
    name: String,
    target: Target,
    pub(crate) driver: &'static Driver,
    pub(crate) handle: CUdevice,
    /// Whether a kernel may be launched before its predecessor in the stream has ended.
    pub(crate) dependent_launch: bool,
    pub(crate) multiprocessors: u32,
    /// Whether it runs thread blocks in clusters.
    pub(crate) clusters: bool,
    /// Whether it has a stream-ordered allocator. Some virtual GPUs do not.
    pub(crate) memory_pools: bool,
    /// Set once its conversion instructions have been tried.
    pub(crate) verdict: OnceLock<Verdict>,
    primary_context: AtomicPtr<sys::CUctx_st>,
}

/// The number of CUDA devices: none without a driver. This initialises CUDA.
pub fn device_count() -> u32 {
    devices().map_or(0, |devices| devices.len() as u32)
}

/// The device with this ordinal, or why it cannot be used. This initialises CUDA.
#[inline]
pub fn gpu(ordinal: u32) -> Result<&'static Gpu> {
    let devices = devices().map_err(Error::clone)?;
    match devices.get(ordinal as usize) {
        Some(device) => device.as_ref().map_err(Error::clone),
        None => Err(Error::value(
            "the device",
            format_args!("cuda:{ordinal}"),
            format_args!("the number of GPUs that this process sees is {}", devices.len()),
        )),
    }
}

/// The ordinal of the device that is current on this thread, if any. This never initialises CUDA.
pub fn current_device() -> Option<u32> {
    // The driver's handle of a device is its ordinal.
    current_handle(driver().ok()?).map(|handle| handle as u32)
}

/// The device of this thread's current context.
#[inline]
pub(crate) fn current_handle(driver: &Driver) -> Option<CUdevice> {
    let (mut context, mut handle) = (std::ptr::null_mut(), 0);
    // Asking for the device without a context is an error, which compute-sanitizer would report.
    // SAFETY: each call writes one handle.
    let found = unsafe {
        (driver.current_context)(&mut context) == CUresult::CUDA_SUCCESS
            && !context.is_null()
            && (driver.current_device)(&mut handle) == CUresult::CUDA_SUCCESS
    };
    found.then_some(handle)
}

#[inline]
fn devices() -> Result<&'static [Result<Gpu>], &'static Error> {
    static DEVICES: OnceLock<Result<Vec<Result<Gpu>>>> = OnceLock::new();
    DEVICES.get_or_init(enumerate).as_deref()
}

fn enumerate() -> Result<Vec<Result<Gpu>>> {
    let driver = driver().map_err(Error::clone)?;
    // SAFETY: the driver is loaded, and may be initialised any number of times.
    match unsafe { (driver.init)(0) } {
        status @ CUresult::CUDA_ERROR_NO_DEVICE => {
            let cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
            return Err(Error::Unavailable(format!("{}: {cure}", describe(status))));
        }
        status => status.or_cannot("initialise CUDA")?,
    }
    let mut count = 0;
    // SAFETY: the driver writes one integer.
    unsafe { (driver.device_count)(&mut count) }.or_cannot("count the GPUs")?;
    Ok((0..count as u32).map(|ordinal| Gpu::query(ordinal, driver)).collect())
}

impl Gpu {
    fn query(ordinal: u32, driver: &'static Driver) -> Result<Self> {
        let action = &format!("query cuda:{ordinal}");
        let (mut handle, mut name) = (0, [0u8; 256]);
        // SAFETY: the driver writes one handle, and a name no longer than it is told.
        unsafe {
            (driver.device_get)(&mut handle, ordinal as i32).or_cannot(action)?;
            (driver.device_name)(name.as_mut_ptr().cast(), 255, handle).or_cannot(action)?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            unsafe { (driver.device_attribute)(&mut value, attribute, handle) }
                .or_cannot(action)
                .map(|()| value as u32)
        };
        let sm = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let target = Target::new(Arch::new(sm).ok_or_else(|| {
            Error::Unavailable(format!(
                "cuda:{ordinal} ({name}) is sm_{sm}, and the kernels need sm_80 or later: \
                 move the tensor to the CPU or to a newer GPU"
            ))
        })?)?;
        Ok(Self {
            ordinal,
            name: name.into_owned(),
            target,
            driver,
            handle,
            verdict: OnceLock::new(),
            dependent_launch: target.path.sm >= 90 && driver.version >= CAPTURES_DEPENDENT_LAUNCH,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clusters: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0,
            memory_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            primary_context: AtomicPtr::default(),
        })
    }

    /// Its place among the devices that this process sees.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its architecture, whichever code path is forced.
    #[inline]
    pub fn arch(&self) -> Arch {
        self.target.gpu
    }

    /// What its kernels are built for, unless its instructions fail their
    /// [trial](crate::Context::proven_target).
    pub fn target(&self) -> Target {
        self.target
    }

    /// The context that the CUDA runtime uses too. It is retained for the life of the process, so
    /// threads that race here only raise its count.
    pub(crate) fn primary_context(&self) -> Result<CUcontext> {
        let mut context = self.primary_context.load(Ordering::Acquire);
        if context.is_null() {
            // SAFETY: the driver writes one handle.
            unsafe { (self.driver.retain_primary_context)(&mut context, self.handle) }
                .or_cannot(format_args!("open cuda:{}", self.ordinal))?;
            self.primary_context.store(context, Ordering::Release);
        }
        Ok(context)
    }
}
