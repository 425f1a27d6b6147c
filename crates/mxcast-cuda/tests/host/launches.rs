//! What a launch costs, and how it behaves on streams and in graphs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cudarc::driver::sys;
use mxcast::{Buffers, DType, Format, Quantize, Stream};

use crate::machine::{Machine, inside};
use crate::work::{Cast, Memory, captured, launch_something, set_device, stream};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn driver_calls() -> u64 {
    // SAFETY: this is the signature of the fake driver's counter.
    unsafe { sys::culib().get::<extern "C" fn() -> u64>(c"fake_cuda_calls").unwrap()() }
}

#[test]
fn a_warm_cast_makes_three_driver_calls_and_no_allocation() {
    inside(|| {
        set_device(0);
        let cast = Cast::new(0).unwrap();
        cast.check();
        cast.fill(-5);
        let (calls, allocations) = (driver_calls(), ALLOCATIONS.get());
        cast.run(stream(77)).unwrap();
        assert_eq!(ALLOCATIONS.get(), allocations);
        assert_eq!(driver_calls() - calls, 3, "the current context, its device, and the launch");
        cast.expect(-5);
    });
    let log = Machine::new("90").run();
    assert_eq!(log.field("launch", "stream"), ["0", "77"]);
    assert_eq!(log.count("synchronize"), 0);
}

#[test]
fn the_first_call_ever_can_be_captured_and_replayed() {
    inside(|| {
        set_device(0);
        let (cast, stream) = (Cast { step: 2, ..Cast::new(0).unwrap() }, stream(1));
        let context = mxcast_cuda::gpu(0).unwrap().enter().unwrap();
        assert_eq!(context.is_capturing(stream), Ok(false));
        let replay = captured(stream, || {
            assert_eq!(context.is_capturing(stream), Ok(true));
            cast.run(stream).unwrap();
        });
        assert_eq!(cast.data.read(), [0xCD; 32], "nothing runs during a capture");
        for exponent in [7, -9] {
            cast.fill(exponent);
            replay();
            cast.expect(exponent);
        }
    });
    Machine::new("90").run();
}

#[test]
fn scratch_memory_is_freed_with_or_without_a_pool() {
    inside(|| Cast { step: 2, ..Cast::new(0).unwrap() }.check());
    let machine = Machine::new("90");
    assert_eq!(machine.run().count("free"), 1);
    assert_eq!(machine.with("FAKE_CUDA_MEMORY_POOLS", "0").run().count("free"), 1);
}

#[test]
fn dependent_launch_needs_hopper_and_a_driver_that_can_capture_it() {
    inside(|| (0..2).for_each(|device| launch_something(device).unwrap()));
    let machine = Machine::new("89,90");
    assert_eq!(machine.run().field("launch", "dependent"), ["0", "1"]);
    let old = machine.with("FAKE_CUDA_VERSION", "12020");
    assert_eq!(old.run().field("launch", "dependent"), ["0", "0"]);
}

#[test]
fn a_kernel_releases_its_successor_early_unless_it_ends_the_call() {
    inside(|| {
        let cast = Cast { step: 2, ..Cast::new(0).unwrap() };
        let mut request = cast.request();
        request.output.amax = Some(Memory::new(0, 4).unwrap().tensor(DType::F32, &[1], &[1]));
        mxcast::run(&request, Stream::DEFAULT).unwrap();
        Cast { step: 1, ..cast }.check();
        launch_something(0).unwrap();
    });
    // A copy, a cleared amax and a cast; then a cast and a clear that are calls by themselves.
    assert_eq!(Machine::new("90").run().field("ran", "released"), ["1", "1", "0", "0", "0"]);
}

#[test]
fn a_cast_that_is_too_large_for_a_gpu_launches_nothing() {
    inside(|| {
        const COLS: usize = 1 << 31;
        // The buffers are far apart, and never touched.
        let far = |place: u64| Memory::nowhere(0, place << 40);
        let mut output = Buffers::default();
        output.data = Some(far(1).tensor(DType::U8, &[1, COLS / 2], &[0, 1]));
        output.scale = Some(far(2).tensor(DType::U8, &[1, COLS / 16], &[0, 1]));
        output.amax = Some(far(3).tensor(DType::F32, &[1], &[1]));
        let x = far(4).tensor(DType::BF16, &[1, COLS], &[0, 1]);
        mxcast::run(&Quantize::new(x, Format::Nvfp4, output), Stream::DEFAULT).unwrap();
    });
    let log = Machine::new("90").fails_with(&["columns is 2147483648", "below 2^31"]);
    assert_eq!(log.count("launch"), 0);
}
