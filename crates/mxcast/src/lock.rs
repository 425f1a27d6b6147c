//! The lock on what the dispatcher shares between threads, made safe for `fork`.
//!
//! The child of a `fork` has only the thread that called it. A lock that another thread held would
//! stay held, over data that may be half changed. So there is one lock, which `fork` itself takes
//! first, and both processes release afterwards. Warm calls do not need it.

use std::cell::{Cell, UnsafeCell};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};

static LOCK: Mutex<()> = Mutex::new(());

fn lock() -> MutexGuard<'static, ()> {
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Data under the lock.
#[derive(Default)]
pub struct Locked<T>(UnsafeCell<T>);

// SAFETY: the data is only reached while the lock is held.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    /// Puts `value` under the lock.
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Runs `work`, which must be brief. It must use no other `Locked` and run no backend's code,
    /// not even a destructor.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _guard = lock();
        // SAFETY: the lock is held, and it cannot be taken twice.
        work(unsafe { &mut *self.0.get() })
    }
}

/// A map under the lock.
pub(crate) type LockedMap<K, V> = Locked<HashMap<K, V, BuildHasherDefault<DefaultHasher>>>;

impl<K, V> LockedMap<K, V> {
    pub(crate) const fn empty() -> Self {
        Self::new(HashMap::with_hasher(BuildHasherDefault::new()))
    }
}

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn after_fork() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Runs when the library is loaded. To wait for the first use would race with a `fork`.
#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = {
    extern "C" fn install() {
        // SAFETY: the handlers are functions of this library, and only take and release the lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    }
    install
};
