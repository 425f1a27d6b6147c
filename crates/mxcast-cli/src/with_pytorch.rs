//! `mxcast calibrate` and `mxcast evaluate`. They run a model, so the Python package does the work.
//!
//! Their arguments are parsed here for the help and the usual errors, and are passed on as typed.
//! `python/mxcast/_commands/arguments.py` takes the same ones.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::python::{self, Package};

/// Measure the inputs of a model's layers, for `convert --calibration`. This needs PyTorch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    mxcast calibrate SRC -o stats.safetensors\n  \
    mxcast convert SRC DST --calibration stats.safetensors")]
pub struct Calibrate {
    /// The model's folder
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace FILE, if it is an earlier calibration
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    shared: Shared,
}

/// Measure how far a checkpoint's predictions are from its source's. This needs PyTorch
#[derive(clap::Args)]
pub struct Evaluate {
    /// The checkpoint's folder
    #[arg(value_name = "DIR")]
    checkpoint: PathBuf,
    /// The model that it was made from
    #[arg(long, value_name = "SRC")]
    against: PathBuf,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
struct Shared {
    /// The text to run, in UTF-8 or UTF-16. By default SRC writes its own, from a fixed seed
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// How many tokens to run, from the start of the text
    #[arg(long, value_name = "N", default_value_t = 4096)]
    tokens: usize,
    /// How many of them the model sees at once
    #[arg(long, value_name = "N", default_value_t = 256)]
    window: usize,
    /// cpu, cuda or cuda:N. The default is a GPU if there is one
    #[arg(long)]
    device: Option<String>,
    /// The type to compute in. The default is float32 on the CPU, and 16 bits on a GPU
    #[arg(long, value_parser = ["bfloat16", "float16", "float32"])]
    dtype: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Replaces this process with `python -m mxcast`, so that signals reach it.
pub fn run() -> Result<ExitCode> {
    let Package { interpreter, .. } = Package::find("mxcast").context(
        "this command runs the model with PyTorch, and no Python here has the mxcast package: \
         install it with pip, and torch and transformers too",
    )?;
    let arguments = env::args_os().skip(1);
    let error = python::command(&interpreter).args(["-m", "mxcast"]).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", interpreter.display()))
}
