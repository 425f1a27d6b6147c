//! The opt-in to registered kernels: for all threads, or for one thread and one backend.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::cache::Generation;
use crate::text::{intern, warn};

/// A switch that begins as on if one of its variables is. They are read on first use.
pub(crate) struct Switch {
    variables: &'static [&'static str],
    state: AtomicU8,
}

impl Switch {
    const UNREAD: u8 = 2;

    pub const fn new(variables: &'static [&'static str]) -> Self {
        Self { variables, state: AtomicU8::new(Self::UNREAD) }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        match self.state.load(Relaxed) {
            Self::UNREAD => self.read(),
            state => state != 0,
        }
    }

    /// Threads may race to read the variables, so that none has to wait. The winner warns.
    #[cold]
    fn read(&self) -> bool {
        let (mut on, mut unclear) = (false, Vec::new());
        for variable in self.variables {
            let value = std::env::var_os(variable).unwrap_or_default();
            match value.to_string_lossy().to_ascii_lowercase().as_str() {
                "1" | "true" | "on" | "yes" => on = true,
                "" | "0" | "false" | "off" | "no" => {}
                _ => unclear.push((variable, value)),
            }
        }
        if self.state.compare_exchange(Self::UNREAD, on.into(), Relaxed, Relaxed).is_ok() {
            for (variable, value) in unclear {
                warn(format_args!(
                    "{variable} is {value:?}, which counts as off: set it to 1 or 0"
                ));
            }
        }
        self.is_on()
    }
}

/// TransformerEngine has spelled the variable in both ways.
static JIT: Switch =
    Switch::new(&["NVTE_ENABLE_CUTEDSL_QUANT_BACKEND", "NVTE_ENABLE_CUTEDSL_BACKEND"]);

/// Whether calls may run [registered kernels](crate::backend).
///
/// It starts as true only if `NVTE_ENABLE_CUTEDSL_QUANT_BACKEND` or `NVTE_ENABLE_CUTEDSL_BACKEND`
/// is `1`, `true`, `on` or `yes`. They are read once, on first use.
#[inline]
pub fn jit_enabled() -> bool {
    JIT.is_on()
}

/// Lets calls in all threads run [registered kernels](crate::backend), or stops them.
/// Kernels that were built stay ready.
pub fn set_jit_enabled(enabled: bool) {
    JIT.state.store(enabled.into(), Relaxed);
    Generation::advance();
}

/// Spares calls the look at [`SELECTED`] until some thread has set it.
static ANY_SELECTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static SELECTED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The name of the one backend that must serve this thread's calls.
#[inline]
pub(crate) fn selected() -> Option<&'static str> {
    // Inlined, the address of the variable would be looked up before the test.
    #[inline(never)]
    fn read() -> Option<&'static str> {
        SELECTED.get()
    }
    ANY_SELECTED.load(Relaxed).then(read).flatten()
}

/// Sets that name without checking it, and returns the one before.
pub fn select(name: Option<&str>) -> Option<&'static str> {
    ANY_SELECTED.store(true, Relaxed);
    SELECTED.replace(name.map(intern))
}

/// Whether a call of this thread could run a registered kernel.
#[inline]
pub(crate) fn opted_in() -> bool {
    jit_enabled() || selected().is_some()
}
