//! What tests do on the fake GPUs, whose memory the host can read and write.

use std::ffi::c_void;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUresult};
use mxcast::{Buffers, DType, Device, Format, Quantize, Result, Stream, Tensor};
use mxcast_core::request::Zero;

/// Makes a call that must succeed.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: tests pass the driver its own handles, and places for its results.
        crate::work::succeed(unsafe { cudarc::driver::sys::$function($($argument),*) })
    };
}
pub(crate) use driver;

#[track_caller]
pub fn succeed(status: CUresult) {
    assert_eq!(status, CUresult::CUDA_SUCCESS);
}

/// Makes a device current for good, as `cudaSetDevice` does.
pub fn set_device(ordinal: i32) {
    let mut context = ptr::null_mut();
    driver!(cuInit(0));
    driver!(cuDevicePrimaryCtxRetain(&mut context, ordinal));
    driver!(cuCtxSetCurrent(context));
}

/// The stream with this handle. The fake driver takes any.
pub fn stream(handle: usize) -> Stream {
    // SAFETY: as said.
    unsafe { Stream::from_raw(ptr::without_provenance_mut(handle)) }
}

/// Captures what `work` queues on `stream`, and returns what replays that.
pub fn captured(stream: Stream, work: impl FnOnce()) -> impl Fn() {
    let (raw, mut graph, mut replay) = (stream.as_raw().cast(), ptr::null_mut(), ptr::null_mut());
    driver!(cuStreamBeginCapture_v2(raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    work();
    driver!(cuStreamEndCapture(raw, &mut graph));
    driver!(cuGraphInstantiateWithFlags(&mut replay, graph, 0));
    move || driver!(cuGraphLaunch(replay, raw))
}

/// Device memory that is never freed. It starts as `CD` bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    address: sys::CUdeviceptr,
    len: usize,
    device: u32,
}

impl Memory {
    pub fn new(device: u32, len: usize) -> Result<Self> {
        let (_current, mut address) = (mxcast_cuda::gpu(device)?.enter()?, 0);
        driver!(cuMemAlloc_v2(&mut address, len));
        Ok(Self { address, len, device })
    }

    /// An address for a call that is to be refused.
    pub fn nowhere(device: u32, address: u64) -> Self {
        Self { address, len: 0, device }
    }

    pub fn pointer(self) -> *mut c_void {
        self.address as _
    }

    pub fn read(self) -> Vec<u8> {
        // SAFETY: it is host memory of this length.
        unsafe { slice::from_raw_parts(self.pointer().cast(), self.len).to_vec() }
    }

    pub fn tensor<'a>(self, dtype: DType, shape: &'a [usize], strides: &'a [isize]) -> Tensor<'a> {
        let device = Device::Cuda(self.device);
        // SAFETY: the callers' shapes fit, and the memory lives for ever.
        unsafe { Tensor::from_raw_parts(self.pointer(), dtype, shape, Some(strides), device) }
            .unwrap()
    }
}

/// Launches the kernel that is quickest to compile.
pub fn launch_something(device: u32) -> Result<()> {
    let memory = Memory::new(device, 4)?;
    mxcast::run(&Zero([Some(memory.tensor(DType::U8, &[4], &[1])), None]), Stream::DEFAULT)
}

/// One block of float32, cast to MXFP8 unless `format` is changed.
#[derive(Clone, Copy)]
pub struct Cast {
    pub x: Memory,
    pub data: Memory,
    pub scale: Memory,
    /// The elements from one of `x` to the next, up to 2. More than 1 calls for a copy.
    pub step: isize,
    pub format: Format,
}

impl Cast {
    pub fn new(device: u32) -> Result<Self> {
        let memory = |len| Memory::new(device, len);
        Ok(Self {
            x: memory(256)?,
            data: memory(32)?,
            scale: memory(1)?,
            step: 1,
            format: Format::Mxfp8,
        })
    }

    /// Makes every input E4M3's largest value times `2^exponent`.
    pub fn fill(&self, exponent: i32) {
        self.fill_with(|_| 448.0 * 2_f32.powi(exponent));
    }

    pub fn fill_with(&self, value: impl FnMut(usize) -> f32) {
        // SAFETY: `x` is host memory for 64 floats.
        unsafe { self.x.pointer().cast::<[f32; 64]>().write(std::array::from_fn(value)) };
    }

    pub fn request(&self) -> Quantize<'static> {
        let mut output = Buffers::default();
        let shape = if self.format == Format::Mxfp8 { &[1, 32] } else { &[1, 16] };
        output.data = Some(self.data.tensor(DType::U8, shape, &[32, 1]));
        output.scale = Some(self.scale.tensor(DType::U8, &[1, 1], &[1, 1]));
        let strides = if self.step == 1 { &[64, 1] } else { &[64, 2] };
        Quantize::new(self.x.tensor(DType::F32, &[1, 32], strides), self.format, output)
    }

    pub fn run(&self, stream: Stream) -> Result<()> {
        mxcast::run(&self.request(), stream)
    }

    /// Checks the result for [`fill`](Self::fill).
    pub fn expect(&self, exponent: i32) {
        assert_eq!(self.data.read(), [0x7E; 32]);
        assert_eq!(self.scale.read(), [(127 + exponent) as u8]);
    }

    /// Casts, and checks the bytes.
    pub fn check(&self) {
        self.fill(3);
        self.run(Stream::DEFAULT).unwrap();
        self.expect(3);
    }
}
