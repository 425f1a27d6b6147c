//! `mxcast convert`: a Hugging Face model to a quantized checkpoint.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::DecimalBytes;
use mxcast::Format;
use mxcast_checkpoint::{Advice, Layout, Options, Status, Summary};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

use crate::report::{self, Bar, Shape, count, plain};

/// Turn a Hugging Face model into a quantized checkpoint
#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    mxcast convert \"$(hf download -q HuggingFaceTB/SmolLM2-135M-Instruct)\" smol-nvfp4")]
pub struct Args {
    /// The model's folder: safetensors in bf16, f16, f32, FP8, MXFP8, NVFP4 or MXFP4
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The folder to create
    #[arg(value_name = "DST")]
    destination: PathBuf,
    /// The format of the weights; bf16 makes a plain model of a quantized one
    #[arg(long, default_value = "nvfp4", ignore_case = true, value_parser = formats())]
    format: Weights,
    /// The names of the tensors, and the config. gpt-oss in mxfp4 gets its own layout instead
    #[arg(long, default_value = "compressed-tensors", ignore_case = true, value_parser = layouts())]
    layout: Layout,
    /// Also leave matching modules as they are: a part of a name (down_proj, layers.0), a glob, or
    /// re:REGEX. May be repeated
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
    /// Quantize matching linear layers that would stay by default. May be repeated; --ignore wins
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Lower NVFP4's error by trying two scales for each block
    #[arg(long)]
    four_over_six: bool,
    /// Lower the error of NVFP4 or MXFP4 by searching for each block's scale
    #[arg(long)]
    search: bool,
    /// Search, and weight each column by its input, from a file that `mxcast calibrate` wrote
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Have engines quantize the layers' inputs too. NVFP4 needs --calibration for that
    #[arg(long)]
    activations: bool,
    /// Print the plan, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace DST, with everything in it
    #[arg(long)]
    force: bool,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// A quantized format, or none.
#[derive(Clone)]
struct Weights(Option<Format>);

fn formats() -> impl TypedValueParser<Value = Weights> {
    let quantized = [Format::Nvfp4, Format::Mxfp8, Format::Mxfp4].map(Format::name);
    PossibleValuesParser::new(quantized.into_iter().chain(["bf16"]))
        .map(|name| Weights(name.to_lowercase().parse().ok()))
}

fn layouts() -> impl TypedValueParser<Value = Layout> {
    PossibleValuesParser::new([Layout::CompressedTensors, Layout::ModelOpt].map(Layout::name)).map(
        |name| match name.eq_ignore_ascii_case(Layout::ModelOpt.name()) {
            true => Layout::ModelOpt,
            false => Layout::CompressedTensors,
        },
    )
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut options = Options::new(args.format.0);
    options.layout = args.layout;
    options.include.clone_from(&args.include);
    options.ignore.clone_from(&args.ignore);
    options.four_over_six = args.four_over_six;
    options.search = args.search;
    options.calibration.clone_from(&args.calibration);
    options.activations = args.activations;
    options.dry_run = args.dry_run;
    options.force = args.force;

    let (start, stop, bar) = (Instant::now(), stop_on_signals()?, Bar::new("Converting"));
    let progress = |done, total| {
        bar.show(done, total);
        if stop.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let summary = mxcast_checkpoint::convert(&args.source, &args.destination, &options, &progress)
        .map_err(report::failure)?;
    drop(bar);

    report::print(|out| match args.json {
        true => report::json(out, &summary),
        false => describe(out, args, &summary, start.elapsed()),
    })?;
    report::warn(&summary.warnings);
    Ok(ExitCode::SUCCESS)
}

/// A flag that the first Ctrl-C raises, so that the partial output is removed. A second one kills.
fn stop_on_signals() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, stop.clone())?;
        flag::register(signal, stop.clone())?;
    }
    // With this one handled, a file past `ulimit -f` is an ordinary error.
    flag::register(SIGXFSZ, Arc::default())?;
    Ok(stop)
}

fn describe(
    out: &mut impl Write,
    args: &Args,
    summary: &Summary,
    time: Duration,
) -> io::Result<()> {
    let Summary { format, dry_run, source_bytes, output_bytes, .. } = *summary;
    let (destination, layers) =
        (args.destination.display(), count(summary.quantized.len(), "layer"));
    let format = format!("{format}{}", report::activations(summary.activations));
    let time = time.as_secs_f64();
    match summary.layout {
        None if dry_run => writeln!(out, "Would write a plain model to {destination}")?,
        None => writeln!(out, "Wrote {destination} in {time:.2} s: a plain model")?,
        Some(layout) if dry_run => {
            writeln!(out, "Would quantize {layers} to {format}:")?;
            let shapes = summary.quantized.iter().map(|layer| (Shape(&layer.shape), &*layer.name));
            families(out, shapes)?;
            writeln!(out, "\nWould write {destination}, in the {layout} layout")?;
        }
        Some(layout) => {
            writeln!(
                out,
                "Wrote {destination} in {time:.2} s: {layers} in {format}, {layout} layout"
            )?;
        }
    }
    let share = 100.0 * output_bytes as f64 / source_bytes as f64;
    let [from, to] = [source_bytes, output_bytes].map(DecimalBytes);
    writeln!(out, "Weights: {from} -> {to} ({share:.0}%)")?;
    for (label, files) in [("Other files", &summary.copied), ("Left out", &summary.not_copied)] {
        if !files.is_empty() {
            writeln!(out, "{label}: {}", plain(&files.join(", ")))?;
        }
    }
    if !summary.skipped.is_empty() {
        writeln!(out, "\nNot quantized:")?;
        families(out, summary.skipped.iter().map(|skipped| (skipped.reason, &*skipped.name)))?;
    }
    if let Some(error) = summary.error {
        report::errors(out, error, &summary.quantized)?;
        writeln!(out, "`mxcast evaluate DST --against SRC` measures what the predictions lost.")?;
    }
    match summary.inexact.as_deref() {
        None => {}
        Some([]) => writeln!(out, "\nThe source's FP4 values were kept exactly.")?,
        Some(names) => {
            writeln!(out, "\nThe source's FP4 values were kept exactly, except in:")?;
            names.iter().try_for_each(|name| writeln!(out, "  {}", plain(name)))?;
        }
    }
    loaders(out, &summary.loaders)
}

fn loaders(out: &mut impl Write, loaders: &[Advice]) -> io::Result<()> {
    if !loaders.is_empty() {
        writeln!(out, "\nLoaders:")?;
    }
    for Advice { loader, status, notes, .. } in loaders {
        let status = match status {
            Status::Loads => "loaded a small model of this type on the CPU",
            Status::Fails => "known to fail",
            Status::Untested => "untested with such a checkpoint",
        };
        writeln!(out, "  {loader}: {status}")?;
        notes.iter().try_for_each(|note| writeln!(out, "    It {note}."))?;
    }
    Ok(())
}

/// A table of modules by their labels. Names that differ only in their numbers share a line.
fn families<'a>(
    out: &mut impl Write,
    modules: impl Iterator<Item = (impl Ord + Display, &'a str)>,
) -> io::Result<()> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for (label, name) in modules {
        let parts = name.split('.').map(|part| part.parse::<usize>().map_or(part, |_| "*"));
        families.entry((label, parts.collect::<Vec<_>>().join("."))).or_default().push(name);
    }
    let width = families.keys().map(|(label, _)| label.to_string().len()).max().unwrap_or(0);
    families.iter().try_for_each(|((label, family), names)| match names[..] {
        [name] => writeln!(out, "  {label:width$}  {}", plain(name)),
        _ => writeln!(out, "  {label:width$}  {} ({})", plain(family), names.len()),
    })
}
