//! From a configuration to code for a GPU, through the cubin cache. Nothing here needs a GPU.

mod cache;
mod discover;
mod nvrtc;
mod unit;

use std::collections::HashSet;

use mxcast_core::config::KernelConfig;
use mxcast_core::{Error, Result};

use crate::kernel::{self, Stub};
use crate::{Target, Version};
pub use cache::Cache;
pub use nvrtc::Nvrtc;
use unit::Unit;

/// A compiled kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image {
    /// A cubin, or PTX for a GPU that is newer than the compiler.
    pub code: Vec<u8>,
    /// The compiler's version.
    pub nvrtc: Version,
}

/// Where an image came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It was in the cache.
    Cache,
    /// NVRTC built it.
    Compiler,
}

/// One kernel that a GPU may come to need.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    stub: Stub,
    target: Target,
}

impl Program {
    /// All that jobs of `configs` can launch on `target`. Where its instructions get a trial, that
    /// includes the trial and the portable code that takes over if it fails.
    pub fn all(configs: &[KernelConfig], target: Target) -> Vec<Self> {
        let trial = target.fallback().map(|_| Self { stub: kernel::probe::stub(), target });
        let kernels = [target].into_iter().chain(target.fallback()).flat_map(|target| {
            let stubs = configs.iter().flat_map(move |config| kernel::stubs(config, &target));
            stubs.map(move |stub| Self { stub, target })
        });
        let mut seen = HashSet::new();
        kernels.chain(trial).filter(|program| seen.insert(program.clone())).collect()
    }

    /// What it is built for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The dynamic shared memory that a block asks for, in bytes.
    pub fn shared_memory(&self) -> usize {
        self.stub.shared_memory as usize
    }

    /// Compiles it, leaving the cache aside.
    pub fn compile(&self) -> Result<Image> {
        self.unit().compile()
    }

    /// Makes sure that `cache` holds it. Unlike a cast, this fails if that cannot be written.
    pub fn warm(&self, cache: &Cache) -> Result<Origin> {
        let unit = self.unit();
        let (image, origin) = obtain(Some(cache), &unit)?;
        if origin == Origin::Compiler {
            cache.store(&unit.key(), &image).map_err(|error| cache.unwritable(&error))?;
        }
        Ok(origin)
    }

    fn unit(&self) -> Unit<'_> {
        Unit { stub: &self.stub, target: self.target }
    }
}

/// The kernel for a cast. A cache that cannot be read or written only costs time.
pub(crate) fn image(stub: &Stub, target: Target) -> Result<Image> {
    let (unit, cache) = (Unit { stub, target }, Cache::from_environment().ok());
    let (image, origin) = obtain(cache.as_ref(), &unit)?;
    if let (Some(cache), Origin::Compiler) = (cache, origin) {
        let _ = cache.store(&unit.key(), &image);
    }
    Ok(image)
}

fn obtain(cache: Option<&Cache>, unit: &Unit) -> Result<(Image, Origin)> {
    // With no NVRTC, or one too old for this GPU, another version's work will do.
    let would_replace = |image: &Image, nvrtc: &Nvrtc| {
        image.nvrtc != nvrtc.version() && nvrtc.knows(unit.target.gpu)
    };
    match (cache.and_then(|cache| cache.fetch(&unit.key())), Nvrtc::get()) {
        (Some(image), Ok(nvrtc)) if !would_replace(&image, nvrtc) => Ok((image, Origin::Cache)),
        (Some(image), Err(_)) => Ok((image, Origin::Cache)),
        (None, Err(error)) => Err(Error::Unavailable(format!("{error}. The cache lacks {unit}"))),
        (_, Ok(_)) => Ok((unit.compile()?, Origin::Compiler)),
    }
}
