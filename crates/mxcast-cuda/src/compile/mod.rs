//! From a configuration to code for a GPU, through the cubin cache. Nothing here needs a GPU.

mod cache;
mod discover;
mod nvrtc;
mod unit;

use mxcast_core::config::KernelConfig;
use mxcast_core::{Error, Result};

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

/// Compiles a kernel, leaving the cache aside.
pub fn compile(config: &KernelConfig, target: Target) -> Result<Image> {
    Unit::new(config, target).compile()
}

/// Makes sure that `cache` holds a kernel. Unlike a cast, this fails if it cannot be written.
pub fn warm(cache: &Cache, config: &KernelConfig, target: Target) -> Result<Origin> {
    let unit = Unit::new(config, target);
    let (image, origin) = obtain(Some(cache), &unit)?;
    if origin == Origin::Compiler {
        cache.store(&unit.key(), &image).map_err(|error| cache.unwritable(&error))?;
    }
    Ok(origin)
}

/// The kernel for a cast. A cache that cannot be read or written only costs time.
pub(crate) fn image(config: &KernelConfig, target: Target) -> Result<Image> {
    let (unit, cache) = (Unit::new(config, target), Cache::from_environment().ok());
    let (image, origin) = obtain(cache.as_ref(), &unit)?;
    if let (Some(cache), Origin::Compiler) = (cache, origin) {
        let _ = cache.store(&unit.key(), &image);
    }
    Ok(image)
}

fn obtain(cache: Option<&Cache>, unit: &Unit) -> Result<(Image, Origin)> {
    let cached = cache.and_then(|cache| cache.fetch(&unit.key()));
    match (cached, Nvrtc::get()) {
        (Some(image), Ok(nvrtc)) if image.nvrtc == nvrtc.version() => Ok((image, Origin::Cache)),
        (cached, _) => match (unit.compile(), cached) {
            (Ok(image), _) => Ok((image, Origin::Compiler)),
            // With no NVRTC, or one too old for this GPU, another version's work will do.
            (Err(Error::Unavailable(_)), Some(image)) => Ok((image, Origin::Cache)),
            (Err(Error::Unavailable(reason)), None) => {
                Err(Error::Unavailable(format!("{reason}. The cache lacks {unit}")))
            }
            (Err(error), _) => Err(error),
        },
    }
}
