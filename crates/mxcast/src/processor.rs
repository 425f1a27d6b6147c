//! The CPU or a GPU, ready to run built-in jobs.

use mxcast_core::config::KernelConfig;
use mxcast_core::job::{Job, Plan};
use mxcast_core::{Device, Error, Result, Stream};
use mxcast_cuda::{Context, Kernel, Successor};

use crate::cache::Site;
use crate::key::Key;

/// The device of one call, with its stream. A GPU is current for as long as this lives.
pub(crate) struct Processor {
    gpu: Option<Context>,
    stream: Stream,
}

impl Processor {
    #[inline(always)]
    pub fn enter(device: Device, stream: Stream) -> Result<Self> {
        Ok(match device {
            Device::Cuda(ordinal) => {
                Self { gpu: Some(mxcast_cuda::gpu(ordinal)?.enter()?), stream }
            }
            _ => Self { gpu: None, stream: Stream::DEFAULT },
        })
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.gpu.as_ref().map_or(Device::Cpu, |context| Device::Cuda(context.gpu().ordinal()))
    }

    /// The name of its built-in backend.
    #[inline]
    pub fn name(&self) -> &'static str {
        if self.gpu.is_some() { "cuda" } else { "cpu" }
    }

    /// The architecture; 0 for the CPU.
    #[inline]
    pub fn sm(&self) -> u32 {
        self.gpu.as_ref().map_or(0, |context| context.gpu().arch().sm)
    }

    /// What a user should know about the built-in kernels that have run here, if anything.
    #[inline]
    pub fn caveat(&self) -> Option<&'static str> {
        self.gpu.as_ref()?.gpu().caveat()
    }

    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// The key of `job` on this device.
    #[inline(always)]
    pub fn site(&self, job: &Job) -> Site {
        let key = match job {
            // In an arm of its own, a pass's options go straight from the job into the key.
            Job::Pass(pass) => Key::new(&KernelConfig::Pass(pass.config()), self.sm()),
            _ => Key::new(&job.config(), self.sm()),
        };
        Site { device: self.device(), key }
    }

    pub fn is_capturing(&self) -> Result<bool> {
        self.gpu.as_ref().map_or(Ok(false), |context| context.is_capturing(self.stream))
    }

    /// Runs `work`, which may allocate and wait, without ending the graph captures of others.
    pub fn outside_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.gpu {
            Some(context) => context.outside_capture(work),
            None => work(),
        }
    }

    /// Makes the kernel of `job` ready, so that running it cannot fail for want of one.
    pub fn load(&self, job: &Job) -> Result<()> {
        let key = self.site(job).key;
        self.gpu.as_ref().map_or(Ok(()), |context| self.kernel(context, job, key).map(drop))
    }

    #[inline]
    fn kernel(&self, context: &Context, job: &Job, key: Key) -> Result<Kernel> {
        Site { device: self.device(), key }.built_in(|| context.load(&job.config()))
    }

    /// Runs `job` or, on a GPU, queues it.
    ///
    /// # Safety
    /// The job must be valid for this device, and its memory must outlive the work.
    #[inline]
    pub unsafe fn run(&self, job: &Job, next: Successor) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.run_keyed(job, self.site(job).key, next) }
    }

    /// Runs a job whose key is known.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `key` must be the job's on this device.
    #[inline]
    pub unsafe fn run_keyed(&self, job: &Job, key: Key, next: Successor) -> Result<()> {
        // SAFETY: passed on from the caller. The kernel is the job's, on this device.
        unsafe {
            match &self.gpu {
                Some(context) => {
                    context.launch(self.kernel(context, job, key)?, job, self.stream, next)?
                }
                None => mxcast_cpu::run(job),
            }
        }
        Ok(())
    }

    /// Runs all of `plan`, in one launch if a GPU can.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_plan(&self, plan: &Plan) -> Result<()> {
        // SAFETY: passed on from the caller. A fused job touches the plan's memory alone.
        unsafe {
            match self.gpu.as_ref().and_then(|context| context.gpu().fuse(plan)) {
                Some(job) => self.run(&job, Successor::Unknown),
                None => self.run_all(plan.jobs()),
            }
        }
    }

    /// Runs `jobs` in order, or none of them if one has no kernel.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline]
    pub unsafe fn run_all<'a>(
        &self,
        jobs: impl Iterator<Item = &'a Job<'a>> + Clone,
    ) -> Result<()> {
        // The first is loaded before it runs in any case.
        jobs.clone().skip(1).try_for_each(|job| self.load(job))?;
        let mut jobs = jobs.peekable();
        while let Some(job) = jobs.next() {
            let next = if jobs.peek().is_some() { Successor::BuiltIn } else { Successor::Unknown };
            // SAFETY: passed on from the caller.
            unsafe { self.run(job, next)? };
        }
        Ok(())
    }

    /// Allocates `bytes`, which are not initialised. A graph can capture that.
    pub fn scratch(&self, bytes: usize) -> Result<Scratch<'_>> {
        if let Some(context) = &self.gpu {
            return context.scratch(bytes, self.stream).map(Scratch::Gpu);
        }
        let mut lines = Vec::new();
        lines.try_reserve_exact(bytes.div_ceil(size_of::<CacheLine>())).map_err(|_| {
            Error::Unavailable(format!("out of memory: the call needs {bytes} bytes of scratch"))
        })?;
        Ok(Scratch::Cpu(lines))
    }

    /// Copies `from` to this device, and waits for that.
    ///
    /// # Safety
    /// `to` must be writable memory of this device, as long as `from`.
    pub unsafe fn write(&self, to: *mut u8, from: &[u8]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.gpu {
                Some(context) => context.copy_to_device(to, from, self.stream)?,
                None => to.copy_from(from.as_ptr(), from.len()),
            }
        }
        Ok(())
    }

    /// Fills `to` from this device, once the work on the stream is done.
    ///
    /// # Safety
    /// `from` must be initialised memory of this device, as long as `to`.
    pub unsafe fn read(&self, to: &mut [u8], from: *const u8) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.gpu {
                Some(context) => context.copy_to_host(to, from, self.stream)?,
                None => from.copy_to(to.as_mut_ptr(), to.len()),
            }
        }
        Ok(())
    }
}

/// Memory of a [`Processor`]. Dropping it frees it, after the work that is queued on it.
pub(crate) enum Scratch<'a> {
    /// The vector's spare capacity.
    Cpu(Vec<CacheLine>),
    Gpu(mxcast_cuda::Scratch<'a>),
}

#[repr(C, align(64))]
pub(crate) struct CacheLine([u8; 64]);

impl Scratch<'_> {
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match self {
            Self::Cpu(lines) => lines.as_mut_ptr().cast(),
            Self::Gpu(memory) => memory.as_ptr(),
        }
    }
}
