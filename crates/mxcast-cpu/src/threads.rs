//! The threads that help a caller with a large job.

use std::io::Write;
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, io, process, ptr, thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::float_mode;

/// The elements that make it worth waking one more thread.
const ELEMENTS_PER_THREAD: usize = 1 << 19;

struct Helpers {
    /// The process that they run in. A child of `fork` inherits the pool but not its threads.
    process: u32,
    /// Absent if the caller is to work alone, or threads cannot be started.
    pool: Option<ThreadPool>,
}

impl Helpers {
    /// Those of this process. It takes no lock, which a `fork` could leave held.
    fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Helpers> = AtomicPtr::new(ptr::null_mut());
        let process = process::id();
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: what is published is never freed.
            if let Some(helpers) = unsafe { seen.as_ref() }.filter(|seen| seen.process == process) {
                return helpers;
            }
            let fresh = Box::into_raw(Box::new(Self { process, pool: start_pool() }));
            if CURRENT.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed).is_err()
            {
                // SAFETY: another thread won, so this box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// The number of threads that work on a job, its caller included.
fn thread_count() -> usize {
    let cores = || thread::available_parallelism().map_or(1, NonZero::get);
    let Some(text) = env::var_os("MXCAST_NUM_THREADS").filter(|text| !text.is_empty()) else {
        return cores();
    };
    match text.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(0) => cores(),
        Some(count) => count,
        None => {
            let complaint = format!("MXCAST_NUM_THREADS is {text:?}: it must be a whole number");
            let _ = writeln!(io::stderr(), "mxcast: warning: {complaint}; using every core");
            cores()
        }
    }
}

fn start_pool() -> Option<ThreadPool> {
    let helpers = NonZero::new(thread_count() - 1)?;
    let builder = ThreadPoolBuilder::new().thread_name(|index| format!("mxcast-{index}"));
    with_signals_blocked(|| builder.num_threads(helpers.get()).build().ok())
}

/// Calls `start` with signals blocked, so that the threads it starts are born that way.
///
/// A signal for the process goes to any thread that does not block it. One of ours would take it
/// from a program that blocks it to wait for it. Faults stay unblocked: they go to the thread that
/// caused them, and a blocked one would end the process without calling its handler.
fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises the first set, and `pthread_sigmask` the second.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS]
        {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: the set was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    started
}

/// Calls `work` on this thread, and at the same time on as many others as `elements` can feed.
/// Each call is told how many there are.
pub(crate) fn together(elements: usize, work: &(dyn Fn(usize) + Sync)) {
    let wanted = elements / ELEMENTS_PER_THREAD;
    let Some(pool) = (wanted > 1).then(|| Helpers::get().pool.as_ref()).flatten() else {
        return work(1);
    };
    let threads = wanted.min(pool.current_num_threads() + 1);
    pool.in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| float_mode::with_default(|| work(threads)));
        }
        work(threads);
    });
}
