//! Trying a GPU's FP4 and E8M0 instructions before any result depends on them.
//!
//! The project has had no GPU that has them, so their use has only ever been compiled. Each such
//! GPU runs them once on known answers, and gets portable code if it gives others.

use std::io::{self, Write};

use mxcast_core::Result;

use crate::{Context, Gpu, Target};

/// What came of the trial.
#[derive(Debug)]
pub(crate) struct Verdict {
    target: Target,
    caveat: Option<String>,
}

impl Context {
    /// What this device's kernels are built for, once its instructions have been tried.
    pub fn proven_target(&self) -> Result<Target> {
        let (gpu, own) = (self.gpu(), self.gpu().target());
        let Some(portable) = own.fallback() else { return Ok(own) };
        if let Some(verdict) = gpu.verdict.get() {
            return Ok(verdict.target);
        }
        // Threads that race here each run the trial, so none waits for another's compile.
        let caveat = self.find_wrong_conversion(own)?.map(|fault| {
            format!(
                "cuda:{} runs portable code, which is slower, because its conversion instructions \
                 failed their self-test: {fault}. Please report this to the mxcast project",
                gpu.ordinal()
            )
        });
        let verdict = gpu.verdict.get_or_init(|| {
            if let Some(caveat) = &caveat {
                // A closed stderr does not fail the cast.
                let _ = io::stderr().write_all(format!("mxcast: warning: {caveat}\n").as_bytes());
            }
            Verdict { target: if caveat.is_some() { portable } else { own }, caveat }
        });
        Ok(verdict.target)
    }
}

impl Gpu {
    /// Why its kernels do without some of its instructions, if they do.
    #[inline]
    pub fn caveat(&self) -> Option<&str> {
        self.verdict.get()?.caveat.as_deref()
    }
}
