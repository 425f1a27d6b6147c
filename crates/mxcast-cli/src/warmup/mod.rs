//! `mxcast warmup`: fills a cubin cache, so that casts need not compile.

mod extra;
mod selection;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use mxcast_cuda::compile::{Cache, Origin, Program};
use mxcast_cuda::{Arch, Target};
use rayon::prelude::*;

use selection::{Choice, Selection};

/// Compile GPU kernels into the cubin cache. This needs NVRTC, but no GPU
#[derive(clap::Args)]
#[command(after_help = "Each list takes commas, and the word `all`.\n\nExamples:\n  \
    mxcast warmup --arch 90,100\n  \
    mxcast warmup --arch 120 --format nvfp4 --dtype bfloat16 --activation swiglu --with grouped")]
pub struct Args {
    /// The architectures, such as 90 or sm_120 [default: those of this machine's GPUs]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Choice<Arch>>,
    #[command(flatten)]
    selection: Selection,
    /// The cache to fill [default: MXCAST_CACHE_DIR, or the user's cache]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Count the kernels, and compile nothing
    #[arg(long)]
    dry_run: bool,
}

/// Compiles what the cache lacks, on every core.
pub fn run(args: &Args) -> Result<ExitCode> {
    let (targets, configs) = (targets(&args.arch)?, args.selection.configs()?);
    let programs: Vec<_> =
        targets.iter().flat_map(|&target| Program::all(&configs, target)).collect();
    let total = programs.len();
    let names = targets.iter().map(Target::to_string).collect::<Vec<_>>().join(", ");
    let mut out = io::stdout();
    writeln!(out, "{total} kernels for {names}")?;
    if args.dry_run {
        return Ok(ExitCode::SUCCESS);
    }
    let cache = args.cache_dir.as_ref().map(Cache::new).map_or_else(Cache::from_environment, Ok)?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    let (progress, start) = (ProgressBar::new(total as u64).with_style(style), Instant::now());
    let origins: mxcast::Result<Vec<_>> = (programs.par_iter())
        .map(|program| program.warm(&cache))
        .inspect(|_| progress.inc(1))
        .collect();
    progress.finish_and_clear();

    let compiled = origins?.into_iter().filter(|&origin| origin == Origin::Compiler).count();
    writeln!(
        out,
        "{compiled} compiled in {:.1} s, {} already in {}",
        start.elapsed().as_secs_f32(),
        total - compiled,
        cache.directory().display()
    )?;
    Ok(ExitCode::SUCCESS)
}

fn targets(chosen: &[Choice<Arch>]) -> Result<Vec<Target>> {
    let mut archs = Choice::expand(chosen, Arch::ALL);
    if archs.is_empty() {
        // Without any device, asking for the first says why.
        archs = (0..mxcast_cuda::device_count().max(1))
            .map(|ordinal| Ok(mxcast_cuda::gpu(ordinal)?.arch()))
            .collect::<mxcast::Result<_>>()
            .context("pass --arch, since this machine's GPUs cannot be asked")?;
    }
    archs.sort_by_key(|arch| arch.sm);
    archs.dedup();
    Ok(archs.into_iter().map(Target::new).collect::<mxcast::Result<_>>()?)
}
