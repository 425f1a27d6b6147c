//! A child that is forked while other threads are in the dispatcher can still use it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mxcast::backend::{Failure, OperationConfig, OperationKernel};
use mxcast::{Format, Tensor};

/// Registers a backend and casts, which between them take every lock on the CPU's path.
fn register_and_cast(name: &str) -> bool {
    let factory =
        |_: &OperationConfig| -> Result<Option<Box<dyn OperationKernel>>, Failure> { Ok(None) };
    let values = vec![448.0_f32; 32];
    let cast = || mxcast::quantize(Tensor::new(&values, &[1, 32])?, Format::Mxfp8);
    mxcast::register_operation_backend(name, factory).is_ok()
        && cast().is_ok_and(|q| q.data() == [0x7E; 32])
        && mxcast::last_dispatch().is_some_and(|last| last.backend == "cpu")
        && mxcast::unregister_backend(name)
}

/// The status of a child that registers and casts. One that hangs is ended by an alarm.
fn status_of_child() -> i32 {
    let mut status = -1;
    // SAFETY: the child runs only mxcast and the allocator, and leaves without unwinding.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit((!register_and_cast("child")).into());
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status
}

#[test]
fn no_child_hangs() {
    mxcast::set_jit_enabled(true);
    let done = &AtomicBool::new(false);
    let failure = thread::scope(|scope| {
        for name in ["first", "second"] {
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    assert!(register_and_cast(name));
                }
            });
        }
        let failure = (0..300).map(|_| status_of_child()).find(|&status| status != 0);
        done.store(true, Ordering::Relaxed);
        failure
    });
    assert_eq!(failure, None);
}
