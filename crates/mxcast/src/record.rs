//! The record of what ran, and why.

use std::cell::Cell;

use crate::key::Key;
use crate::lock::LockedMap;
use crate::switch::Switch;
use crate::text::{intern, warn};

/// Which kernel ran a call, and why.
///
/// It describes the call's main job, not what prepares or finishes it, such as an amax pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch {
    /// `"cuda"`, `"cpu"` or the name of a registered backend.
    pub backend: &'static str,
    /// Why that one ran, with the answer of each backend that was asked. It is meant for people.
    pub reason: &'static str,
    /// The configuration and architecture. It is 0 if there was nothing to cast.
    pub key: Key,
}

thread_local! {
    static LAST: Cell<Option<Dispatch>> = const { Cell::new(None) };
}

/// The last call of this thread that succeeded, if there was one.
///
/// ```
/// # use mxcast::{Format, Tensor};
/// mxcast::quantize(Tensor::new(&[1.0_f32; 32], &[32])?, Format::Mxfp8)?;
/// assert_eq!(mxcast::last_dispatch().unwrap().backend, "cpu");
/// # Ok::<(), mxcast::Error>(())
/// ```
pub fn last_dispatch() -> Option<Dispatch> {
    LAST.get()
}

impl Dispatch {
    #[inline]
    pub(crate) fn record(self) {
        LAST.set(Some(self));
    }

    /// Adds what is amiss with the device's built-in kernels to the reason.
    #[cold]
    pub(crate) fn with_caveat(self, caveat: &'static str) -> Self {
        static REASONS: LockedMap<[&str; 2], &str> = LockedMap::empty();
        let parts = [self.reason, caveat];
        let reason = REASONS.with(|known| known.get(&parts).copied()).unwrap_or_else(|| {
            let reason = intern(&parts.join("; "));
            REASONS.with(|known| known.insert(parts, reason));
            reason
        });
        Self { reason, ..self }
    }

    /// Warns that a cast ran a built-in kernel, if the user asked for that; once per key and reason.
    #[inline]
    pub(crate) fn warn_of_fallback(self) {
        static WANTED: Switch = Switch::new(&["NVTE_WARN_IF_CUTEDSL_BACKEND_NOT_CHOSEN"]);
        static WARNED: LockedMap<(Key, &str), ()> = LockedMap::empty();
        let Self { backend, reason, key } = self;
        if WANTED.is_on() && WARNED.with(|warned| warned.insert((key, reason), ())).is_none() {
            warn(format_args!("the built-in {backend} kernel runs for key {key}: {reason}"));
        }
    }
}
