//! Handles that are made, checked and destroyed without a lock, so `fork` cannot leave one held.
//!
//! A handle is a number: its kind, a generation and an index. Entries are reused but never freed,
//! so a destroyed or foreign handle is an error, not a wild pointer.
//!
//! Objects are lent out like a leaked `Box`: reading one is safe and gives a `'static` reference,
//! and whoever changes or destroys it must know that no such reference is used again.

use std::cell::UnsafeCell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use mxcast::{Error, Result};

const INDEX_BITS: u32 = 32;
const KIND_SHIFT: u32 = 56;
/// Ends the list of vacant entries. No entry has its index.
const END: usize = usize::MAX;

/// What a handle stands for.
pub trait Object: Sized + 'static {
    /// The top byte of its handles.
    const KIND: u8;
    /// The C type of its handles.
    const C_TYPE: &str;
    /// What a null handle reads as, where null is allowed.
    const DEFAULT: &Self;

    fn pool() -> &'static Pool<Self>;
}

struct Entry<T> {
    /// The handle of the object that lives here, or 0.
    handle: AtomicUsize,
    /// The entry's index, and above it the number of objects that have lived here before.
    serial: AtomicUsize,
    /// While the entry is vacant, the serial of the next vacant one.
    next_vacant: AtomicUsize,
    object: UnsafeCell<T>,
}

/// All objects of one kind.
pub struct Pool<T> {
    entries: boxcar::Vec<Entry<T>>,
    /// The top of a Treiber stack of vacant entries. It is a serial, so an entry that was taken and
    /// put back in the meantime does not compare equal.
    first_vacant: AtomicUsize,
}

// SAFETY: objects are plain data. One is written only while no handle leads to it, or by `get_mut`,
// whose caller vouches that nothing else uses it.
unsafe impl<T: Object> Sync for Pool<T> {}

impl<T> Pool<T> {
    pub const fn new() -> Self {
        Self { entries: boxcar::Vec::new(), first_vacant: AtomicUsize::new(END) }
    }

    /// Stores `object` in a vacant entry or a new one, and returns the entry's serial.
    fn insert(&self, object: T) -> usize {
        let next = |serial| Some(self.entries.get(index_of(serial))?.next_vacant.load(Relaxed));
        let Ok(serial) = self.first_vacant.fetch_update(AcqRel, Acquire, next) else {
            let [handle, serial, next_vacant] = [0, 0, END].map(AtomicUsize::new);
            let index =
                self.entries.push(Entry { handle, serial, next_vacant, object: object.into() });
            self.entries[index].serial.store(index, Relaxed);
            return index;
        };
        // SAFETY: this thread alone took the entry, and whoever destroyed its last object vouched
        // that no reference to it is used again.
        unsafe { *self.entries[index_of(serial)].object.get() = object };
        serial
    }

    /// Offers an entry for reuse, once this thread has cleared its handle.
    fn vacate(&self, entry: &Entry<T>) {
        let serial = entry.serial.load(Relaxed).wrapping_add(1 << INDEX_BITS);
        entry.serial.store(serial, Relaxed);
        _ = self.first_vacant.fetch_update(Release, Relaxed, |first| {
            entry.next_vacant.store(first, Relaxed);
            Some(serial)
        });
    }
}

/// An `NVTETensor`, `NVTEGroupedTensor` or `NVTEQuantizationConfig`.
#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<T>);

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Handle<T> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn create(object: T) -> Self {
        let pool = T::pool();
        let handle = usize::from(T::KIND) << KIND_SHIFT | (pool.insert(object) % (1 << KIND_SHIFT));
        pool.entries[index_of(handle)].handle.store(handle, Release);
        Self(handle, PhantomData)
    }

    /// Null is ignored.
    ///
    /// # Safety
    /// No reference from [`get`](Self::get) to this object may be used again, on any thread.
    pub unsafe fn destroy(self, name: impl Display) -> Result<()> {
        if !self.is_null() {
            // Of two calls that race, one fails here, even if the entry has a new object by then.
            let entry = self.entry(&name)?;
            let cleared = entry.handle.compare_exchange(self.0, 0, AcqRel, Relaxed);
            cleared.map_err(|_| self.invalid(&name))?;
            T::pool().vacate(entry);
        }
        Ok(())
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The object. The headers ask that it is not changed or destroyed during the call, so the
    /// reference must not be kept beyond it.
    #[inline]
    pub fn get(self, name: impl Display) -> Result<&'static T> {
        // SAFETY: only `get_mut` and `destroy` lead to a write, and their callers vouch for it.
        Ok(unsafe { &*self.entry(&name)?.object.get() })
    }

    /// As [`get`](Self::get), but null reads as a fresh object.
    #[inline]
    pub fn get_or_default(self, name: impl Display) -> Result<&'static T> {
        if self.is_null() { Ok(T::DEFAULT) } else { self.get(name) }
    }

    /// The object, to be changed.
    ///
    /// # Safety
    /// No earlier reference from [`get`](Self::get) to this object may be used again, and nothing
    /// else may use the handle during `'a`.
    pub unsafe fn get_mut<'a>(self, name: &str) -> Result<&'a mut T> {
        // SAFETY: passed on from the caller.
        Ok(unsafe { &mut *self.entry(&name)?.object.get() })
    }

    #[inline]
    fn entry(self, name: &dyn Display) -> Result<&'static Entry<T>> {
        let entry = T::pool().entries.get(index_of(self.0));
        entry
            .filter(|entry| !self.is_null() && entry.handle.load(Acquire) == self.0)
            .ok_or_else(|| self.invalid(name))
    }

    #[cold]
    fn invalid(self, name: &dyn Display) -> Error {
        let found = match self.0 {
            0 => "null",
            handle if handle >> KIND_SHIFT == T::KIND.into() => "a destroyed handle",
            handle => &format!("{handle:#x}"),
        };
        Error::value(name, found, format_args!("it must be a live {} from libmxcast", T::C_TYPE))
    }
}

fn index_of(handle: usize) -> usize {
    handle % (1 << INDEX_BITS)
}

/// Implements [`Object`] with a pool of its own.
macro_rules! object {
    ($type:ty, $kind:literal, $c_type:literal, $default:expr) => {
        impl $crate::handles::pool::Object for $type {
            const KIND: u8 = $kind;
            const C_TYPE: &str = $c_type;
            const DEFAULT: &Self = &$default;

            fn pool() -> &'static $crate::handles::pool::Pool<Self> {
                static POOL: $crate::handles::pool::Pool<$type> =
                    $crate::handles::pool::Pool::new();
                &POOL
            }
        }
    };
}
pub(super) use object;
