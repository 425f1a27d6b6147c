//! Words for people: warnings, and reasons that outlive a call.

use std::collections::BTreeSet;
use std::fmt;

use crate::lock::Locked;

/// Writes a line to stderr in one piece. A closed stderr does not fail the call.
#[cold]
pub(crate) fn warn(message: fmt::Arguments) {
    let line = format!("mxcast: warning: {message}\n");
    // SAFETY: the line is readable. Rust's own stderr has a lock, which a `fork` could leave held.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// Keeps one copy of `text` for good, so that warm calls can record it without allocating.
pub(crate) fn intern(text: &str) -> &'static str {
    static TEXTS: Locked<BTreeSet<&str>> = Locked::new(BTreeSet::new());
    TEXTS.with(|texts| {
        texts.get(text).copied().unwrap_or_else(|| {
            let text = &*Box::leak(Box::<str>::from(text));
            texts.insert(text);
            text
        })
    })
}
