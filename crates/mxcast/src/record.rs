//! The record of what ran, and why.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Write};
use std::sync::LazyLock;

use dashmap::{DashMap, DashSet};

use crate::Key;
use crate::switch::is_on;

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
        static REASONS: LazyLock<DashMap<[&str; 2], &str>> = LazyLock::new(DashMap::new);
        let join = || intern(&format!("{}; {caveat}", self.reason));
        Self { reason: *REASONS.entry([self.reason, caveat]).or_insert_with(join), ..self }
    }

    /// Warns that a cast ran a built-in kernel, if the user asked for that; once per key and reason.
    #[inline]
    pub(crate) fn warn_of_fallback(self) {
        static WARNED: LazyLock<Option<DashSet<(Key, &str)>>> =
            LazyLock::new(|| is_on("NVTE_WARN_IF_CUTEDSL_BACKEND_NOT_CHOSEN").then(DashSet::new));
        let Self { backend, reason, key } = self;
        if WARNED.as_ref().is_some_and(|warned| warned.insert((key, reason))) {
            warn(format_args!("the built-in {backend} kernel runs for key {key}: {reason}"));
        }
    }
}

/// Writes a line to stderr in one piece. A closed stderr does not fail the cast.
#[cold]
pub(crate) fn warn(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("mxcast: warning: {message}\n").as_bytes());
}

/// Keeps one copy of `text` for good, so that warm calls can record it without allocating.
pub(crate) fn intern(text: &str) -> &'static str {
    static TEXTS: LazyLock<DashSet<&str>> = LazyLock::new(DashSet::new);
    TEXTS.get(text).map(|known| *known).unwrap_or_else(|| {
        let text = &*Box::leak(Box::<str>::from(text));
        TEXTS.insert(text);
        text
    })
}
