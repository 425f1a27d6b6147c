//! Backends written in Rust, and the cost of a warm call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::env;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mxcast::backend::{
    Argument, Arguments, Backend, Config, DLTensor, Failure, Kernel, OperationBackend,
    OperationConfig, OperationKernel, Outcome,
};
use mxcast::{
    Amax, Buffers, Device, Error, Format, Quantize, Quantized, Stream, Tensor, last_dispatch,
};
use mxcast_core::dl;
use parking_lot::{Mutex, MutexGuard};

type Built = Result<Option<Box<dyn Kernel>>, Failure>;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Makes `backend` the only one, until the guard is dropped.
fn only(backend: impl Backend) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    mxcast::register_backend("mine", backend).unwrap();
    mxcast::set_jit_enabled(true);
    turn
}

/// A correct rowwise kernel: it hands its arguments back to mxcast.
fn forward(config: &Config) -> Built {
    fn view(tensor: Option<&DLTensor>) -> Option<Tensor<'_>> {
        // SAFETY: the dispatcher's views are valid during the call.
        tensor.map(|tensor| unsafe { dl::view("argument", tensor) }.unwrap())
    }
    let format = config.format;
    Ok(Some(Box::new(move |arguments: &Arguments| {
        // SAFETY: the flag is null or an `f32` on the CPU.
        if unsafe { arguments.noop.as_ref() } == Some(&1.0) {
            return Ok(());
        }
        let mut output = Buffers::default();
        (output.data, output.scale) = (view(arguments.data), view(arguments.scale));
        output.amax = view(arguments.amax);
        let mut request = Quantize::new(view(Some(arguments.input)).unwrap(), format, output);
        request.amax = Amax::InPlace;
        Ok(mxcast::run(&request, arguments.stream)?)
    })))
}

/// A backend whose kernel is this function, unverified.
struct Trusted(fn(&Arguments) -> Result<(), Failure>);

impl Backend for Trusted {
    fn build(&self, _: &Config) -> Built {
        Ok(Some(Box::new(self.0)))
    }

    fn verify(&self) -> bool {
        false
    }
}

/// A backend of protocol 2 whose kernel does nothing, and says this.
struct Idle(Outcome);

impl OperationBackend for Idle {
    fn build(&self, _: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        let outcome = self.0;
        Ok(Some(Box::new(move |_: &[Argument]| Ok(outcome))))
    }

    fn verify(&self) -> bool {
        false
    }
}

fn cast(format: Format) -> mxcast::Result<Quantized> {
    let values: Vec<_> = (0..33 * 48).map(|i| (i as f32).sin()).collect();
    mxcast::quantize(Tensor::new(&values, &[33, 48])?, format)
}

#[track_caller]
fn assert_cast(format: Format, backend: &str, reason: &str) {
    let (q, dispatch) = (cast(format).unwrap(), last_dispatch().unwrap());
    assert!(dispatch.backend == backend && dispatch.reason.contains(reason), "{dispatch:?}");
    mxcast::set_jit_enabled(false);
    assert_eq!(q, cast(format).unwrap());
    assert_eq!(dispatch.key, last_dispatch().unwrap().key);
    mxcast::set_jit_enabled(true);
}

#[test]
fn a_backend_is_asked_once_for_all_threads_and_dropped_when_removed() {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&asked);
    let _turn = only(move |config: &Config| {
        counter.fetch_add(1, Ordering::Relaxed);
        forward(config)
    });
    for format in [Format::Mxfp8, Format::Nvfp4] {
        assert_cast(format, "mine", "verified");
        std::thread::spawn(move || assert_cast(format, "mine", "verified")).join().unwrap();
    }
    assert!(mxcast::unregister_backend("mine"));
    assert_eq!(Arc::into_inner(asked).unwrap().into_inner(), 2);
    assert_cast(Format::Mxfp8, "cpu", "no backend");
}

#[test]
fn a_panic_in_a_backend_falls_back() {
    let _turn = only(|config: &Config| -> Built { panic!("no {}", config.format) });
    assert_cast(Format::Mxfp8, "cpu", "panicked: no mxfp8");
}

#[test]
fn a_panic_in_a_kernel_falls_back() {
    let _turn = only(Trusted(|_| panic!("out of range")));
    assert_cast(Format::Nvfp4, "cpu", "panicked: out of range");
    assert_cast(Format::Nvfp4, "cpu", "panicked: out of range");
}

#[test]
fn an_interruption_is_not_remembered() {
    let calls = AtomicUsize::new(0);
    let _turn = only(move |config: &Config| match calls.fetch_add(1, Ordering::Relaxed) {
        0 => Err(Failure::Interrupted),
        _ => forward(config),
    });
    assert_eq!(cast(Format::Mxfp8), Err(Error::Interrupted));
    assert_cast(Format::Mxfp8, "mine", "verified");
}

/// The allocations of the second of two equal casts. A fake GPU's memory is the host's.
fn warm_allocations(format: Format, device: Device, backend: &str) -> usize {
    let on_device = |tensor: Tensor<'static>| {
        // SAFETY: the same memory, which both devices can reach.
        unsafe {
            Tensor::from_raw_parts(tensor.data(), tensor.dtype(), tensor.shape(), None, device)
        }
        .ok()
    };
    let tensor =
        |values: Vec<f32>, shape| on_device(Tensor::new_mut(values.leak(), shape).unwrap());
    let mut output =
        Box::leak(Box::new(Quantized::zeros(&[33, 48], format).unwrap())).buffers_mut();
    for part in [&mut output.data, &mut output.scale, &mut output.amax] {
        *part = part.and_then(on_device);
    }
    let mut request = Quantize::new(tensor(vec![1.0; 33 * 48], &[33, 48]).unwrap(), format, output);
    // The kernels themselves are not the subject, so they are told to do nothing.
    request.noop = tensor(vec![1.0], &[1]);

    let cold = ALLOCATIONS.get();
    mxcast::run(&request, Stream::DEFAULT).unwrap();
    let warm = ALLOCATIONS.get();
    mxcast::run(&request, Stream::DEFAULT).unwrap();
    assert!(!mxcast::jit_enabled() || warm > cold, "the counter should see a cold call allocate");
    assert_eq!(last_dispatch().unwrap().backend, backend);
    ALLOCATIONS.get() - warm
}

fn assert_warm_calls_allocate_nothing(device: Device, built_in: &str) {
    for format in [Format::Mxfp8, Format::Nvfp4] {
        let _turn = only(Trusted(|_| Ok(())));
        assert_eq!(warm_allocations(format, device, "mine"), 0);
        mxcast::register_backend("mine", |_: &Config| -> Built { Ok(None) }).unwrap();
        assert_eq!(warm_allocations(format, device, built_in), 0);
        for (outcome, backend) in [(Outcome::Declined, built_in), (Outcome::Ran, "mine")] {
            mxcast::register_operation_backend("mine", Idle(outcome)).unwrap();
            assert_eq!(warm_allocations(format, device, backend), 0);
        }
        mxcast::set_jit_enabled(false);
        assert_eq!(warm_allocations(format, device, built_in), 0);
        let _selection = mxcast::use_backend("mine").unwrap();
        assert_eq!(warm_allocations(format, device, "mine"), 0);
    }
}

#[test]
fn a_warm_call_allocates_nothing() {
    assert_warm_calls_allocate_nothing(Device::Cpu, "cpu");
}

/// It runs itself again, on a fake GPU.
#[test]
fn a_warm_launch_allocates_nothing() {
    if env::var_os("FAKE_CUDA_DEVICES").is_some() {
        return assert_warm_calls_allocate_nothing(Device::Cuda(0), "cuda");
    }
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake-cuda/run"))
        .arg(env::current_exe().unwrap())
        .arg("a_warm_launch_allocates_nothing")
        .env("FAKE_CUDA_DEVICES", "90")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
}
