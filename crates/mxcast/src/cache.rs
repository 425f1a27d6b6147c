//! The built-in kernels of each GPU, and the per-thread memos in front of shared maps.
//!
//! Even a read of a shared map writes its lock, which threads would fight over. A memo is private
//! to its thread, so a hit writes nothing at all.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use mxcast_core::{Device, Result};
use mxcast_cuda::Kernel;
use parking_lot::Mutex;

use crate::key::Key;

/// Counts the changes that can make a choice among registered kernels stale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(u64);

static GENERATION: AtomicU64 = AtomicU64::new(0);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(GENERATION.load(Ordering::Acquire))
    }

    /// Drops every choice, in all threads. Call it after the change.
    pub fn advance() {
        GENERATION.fetch_add(1, Ordering::Release);
    }
}

/// A key on a device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub device: Device,
    pub key: Key,
}

/// The one owner of each built-in kernel of a GPU. A thread holds a kernel's lock while it builds it.
///
/// These locks need no care across `fork`: only calls on a GPU take them, and CUDA does not work in
/// the child of a process that has used it.
type Kernels = DashMap<Key, Arc<Mutex<Option<Kernel>>>>;

thread_local! {
    static BUILT_IN: Memo<Site, Kernel> = const { Memo::new() };
}

impl Site {
    #[inline]
    fn ordinal(self) -> u32 {
        if let Device::Cuda(ordinal) = self.device { ordinal } else { 0 }
    }

    /// Where a [`Memo`] keeps what belongs to this site and `salt`.
    #[inline]
    pub fn slot(self, salt: u32) -> usize {
        // Fibonacci hashing. Neighbouring devices get neighbouring slots.
        let hash = (self.key.get() ^ salt.rotate_left(20)).wrapping_mul(0x9E37_79B9);
        ((hash >> (u32::BITS - SLOTS.ilog2())) + self.ordinal()) as usize % SLOTS
    }

    /// The built-in kernel of a GPU. Of the threads that miss together, one runs `build`.
    /// A failure is not remembered.
    #[inline]
    pub fn built_in(self, build: impl FnOnce() -> Result<Kernel>) -> Result<Kernel> {
        match BUILT_IN.with(|memo| memo.get(self.slot(0), self)) {
            Some(kernel) => Ok(kernel),
            None => self.load_built_in(build),
        }
    }

    #[cold]
    fn load_built_in(self, build: impl FnOnce() -> Result<Kernel>) -> Result<Kernel> {
        static GPUS: LazyLock<Box<[Kernels]>> =
            LazyLock::new(|| (0..mxcast_cuda::device_count()).map(|_| Kernels::new()).collect());
        let place = Arc::clone(&GPUS[self.ordinal() as usize].entry(self.key).or_default());
        let mut place = place.lock();
        let kernel = place.map_or_else(build, Ok)?;
        *place = Some(kernel);
        BUILT_IN.with(|memo| memo.set(self.slot(0), self, kernel));
        Ok(kernel)
    }
}

const SLOTS: usize = 64;

/// A direct-mapped cache. It needs no destructor, so it works while its thread exits.
pub(crate) struct Memo<K, V>([Cell<Option<(K, V)>>; SLOTS]);

impl<K: Copy + Eq, V: Copy> Memo<K, V> {
    pub const fn new() -> Self {
        Self([const { Cell::new(None) }; SLOTS])
    }

    #[inline]
    pub fn get(&self, slot: usize, key: K) -> Option<V> {
        self.0[slot].get().filter(|(held, _)| *held == key).map(|(_, value)| value)
    }

    pub fn set(&self, slot: usize, key: K, value: V) {
        self.0[slot].set(Some((key, value)));
    }
}
