//! What each GPU architecture has.

use std::fmt;
use std::str::FromStr;

use mxcast_core::{Error, Result};

/// A GPU architecture, and the instructions that kernels may use on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Arch {
    /// The compute capability, as ten times the major number plus the minor.
    pub sm: u32,
    /// What the compiler's name for it ends in. `a` unlocks instructions of this architecture alone.
    pub suffix: &'static str,
    /// Whether it converts to and from FP8.
    pub fp8: bool,
    /// Whether it converts to and from FP4.
    pub fp4: bool,
    /// Whether it converts to and from E8M0.
    pub e8m0: bool,
    /// The most shared memory that a block can have, in bytes.
    pub shared_memory: usize,
}

const fn row(sm: u32, suffix: &'static str, fp8: bool, fp4: bool, e8m0: bool, kib: usize) -> Arch {
    Arch { sm, suffix, fp8, fp4, e8m0, shared_memory: kib * 1024 }
}

impl Arch {
    /// The known architectures, oldest first.
    #[rustfmt::skip]
    pub const ALL: &'static [Self] = &[
        //   sm  suffix  FP8    FP4    E8M0   KiB
        row( 80, "",     false, false, false, 163), // A100
        row( 86, "",     false, false, false,  99), // A10, RTX 30
        row( 87, "",     false, false, false, 163), // Jetson Orin
        row( 89, "",     true,  false, false,  99), // L4, L40, RTX 40
        row( 90, "a",    true,  false, false, 227), // H100, H200
        row(100, "a",    true,  true,  true,  227), // B200
        row(103, "a",    true,  true,  true,  227), // B300
        row(107, "a",    true,  true,  true,  227), // Rubin
        row(110, "a",    true,  true,  true,  227), // Jetson Thor
        row(120, "a",    true,  true,  true,   99), // RTX 50
        row(121, "a",    true,  true,  true,   99), // DGX Spark
    ];

    /// The table's row for `sm`. An unknown architecture gets portable code: only what every GPU
    /// since its predecessors has. Those before the table's first have no kernels.
    pub fn new(sm: u32) -> Option<Self> {
        let nearest = Self::ALL.iter().rfind(|arch| arch.sm <= sm)?;
        Some(if nearest.sm == sm { *nearest } else { row(sm, "", nearest.fp8, false, false, 48) })
    }

    /// The code path that does without the instructions of this architecture alone.
    pub(crate) fn portable(self) -> Self {
        Self { suffix: "", fp4: false, e8m0: false, ..self }
    }

    /// Whether this architecture has every instruction that code written for `other` may use.
    fn includes(&self, other: &Self) -> bool {
        self.sm >= other.sm
            && self.fp8 >= other.fp8
            && self.fp4 >= other.fp4
            && self.e8m0 >= other.e8m0
    }
}

/// The compiler's name for it, such as `sm_90a`.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("sm_{}{}", self.sm, self.suffix))
    }
}

/// Reads `90`, `9.0`, `sm_90` or `sm_90a`.
impl FromStr for Arch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let digits = name.trim_start_matches("sm_").trim_end_matches('a').replacen('.', "", 1);
        digits.parse::<u8>().ok().and_then(|sm| Self::new(sm.into())).ok_or_else(|| {
            let rule = "it must be a compute capability from 80 on, such as 90 or sm_120";
            Error::value("the architecture", format_args!("{name:?}"), rule)
        })
    }
}

/// What a kernel is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The GPU that runs it.
    pub gpu: Arch,
    /// The architecture whose code path it takes: the GPU's own, unless one is forced.
    pub path: Arch,
}

impl Target {
    /// The target for a GPU, with the code path that `MXCAST_FORCE_ARCH` names, if it is set.
    pub fn new(gpu: Arch) -> Result<Self> {
        match crate::variable("MXCAST_FORCE_ARCH") {
            Some(name) => Self::forced(gpu, &name.to_string_lossy()),
            None => Ok(gpu.into()),
        }
    }

    /// The portable code that takes over if the GPU's FP4 or E8M0 instructions fail their trial.
    /// A target that uses neither has none.
    pub fn fallback(self) -> Option<Self> {
        (self.path.fp4 || self.path.e8m0).then(|| Self { path: self.path.portable(), ..self })
    }

    /// Whether kernels may use Hopper's `wgmma`, which no later GPU has.
    pub(crate) fn has_wgmma(&self) -> bool {
        (self.gpu.sm, self.path.sm) == (90, 90)
    }

    fn forced(gpu: Arch, name: &str) -> Result<Self> {
        let path = name.parse().ok().filter(|path| gpu.includes(path)).ok_or_else(|| {
            let choices = Arch::ALL.iter().filter(|path| gpu.includes(path));
            let choices: Vec<_> = choices.map(|path| path.sm.to_string()).collect();
            let rule = format_args!("on {gpu} it must be one of {}", choices.join(", "));
            Error::value("MXCAST_FORCE_ARCH", format_args!("{name:?}"), rule)
        })?;
        Ok(Self { gpu, path })
    }
}

/// An architecture's own code path.
impl From<Arch> for Target {
    fn from(arch: Arch) -> Self {
        Self { gpu: arch, path: arch }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { gpu, path } if path == gpu => gpu.fmt(f),
            Self { gpu, path } if path == gpu.portable() => write!(f, "{gpu} with portable code"),
            Self { gpu, path } => write!(f, "{gpu} with the code path of {path}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arch(name: &str) -> Arch {
        name.parse().unwrap()
    }

    #[test]
    fn names_are_read_in_each_usual_spelling() {
        for name in ["121", "12.1", "sm_121", "sm_121a"] {
            assert_eq!(arch(name).to_string(), "sm_121a");
        }
        for name in ["", "75", "hopper", "-90", "9000"] {
            assert!(name.parse::<Arch>().unwrap_err().to_string().contains(name));
        }
    }

    #[test]
    fn unknown_architectures_get_only_what_lasts() {
        assert!(Arch::ALL.is_sorted_by_key(|arch| arch.sm));
        assert_eq!(arch("88"), row(88, "", false, false, false, 48));
        assert_eq!(arch("130"), row(130, "", true, false, false, 48));
    }

    #[test]
    fn only_a_path_that_the_gpu_can_run_is_forced() {
        assert_eq!(Target::forced(arch("90"), "80").unwrap().path, arch("80"));
        for (gpu, path) in [("90", "100"), ("86", "89"), ("130", "120"), ("90", "old")] {
            let message = Target::forced(arch(gpu), path).unwrap_err().to_string();
            assert!(message.starts_with("MXCAST_FORCE_ARCH") && message.contains("one of 80, 86"));
        }
    }
}
