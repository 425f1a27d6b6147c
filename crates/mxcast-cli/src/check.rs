//! `mxcast check`: finds the faults in a quantized checkpoint.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use mxcast_checkpoint::Verdict;

use crate::report::{self, Bar, count, plain};

/// Validate a checkpoint in NVFP4, MXFP8 or MXFP4: compressed-tensors, ModelOpt or gpt-oss
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the checkpoint has a fault or cannot be read.")]
pub struct Args {
    /// The checkpoint's folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Also compare each tensor with the model that the checkpoint was made from
    #[arg(long, value_name = "SRC")]
    against: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let bar = Bar::new("Checking");
    let verdict =
        mxcast_checkpoint::check(&args.folder, args.against.as_deref(), &|done, total| {
            bar.show(done, total);
            ControlFlow::Continue(())
        })
        .map_err(report::failure)?;
    drop(bar);

    report::print(|out| match args.json {
        true => report::json(out, &verdict),
        false => describe(out, args, &verdict),
    })?;
    report::warn(&verdict.warnings);
    Ok(if verdict.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(out: &mut impl Write, args: &Args, verdict: &Verdict) -> io::Result<()> {
    if let Some(error) = verdict.error {
        writeln!(out, "Each layer against its source:")?;
        report::layers(out, verdict.quantized.iter())?;
        report::errors(out, error, &verdict.quantized)?;
        writeln!(out)?;
    }
    verdict
        .faults
        .iter()
        .try_for_each(|fault| writeln!(out, "fault: {}", plain(&fault.to_string())))?;
    let faults = match verdict.faults.len() {
        0 => "no faults".to_owned(),
        number => count(number, "fault"),
    };
    let (layers, formats) =
        (count(verdict.quantized.len(), "layer"), verdict.formats.join(" and "));
    let activations = report::activations(verdict.activations);
    writeln!(out, "{}: {layers} in {formats}{activations}, {faults}", args.folder.display())
}
