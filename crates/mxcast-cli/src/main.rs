//! The `mxcast` command. Each subcommand is a module with its `Args` and a `run`.

mod check;
mod config;
mod convert;
mod doctor;
mod installation;
mod python;
mod report;
mod sample;
mod warmup;
mod with_pytorch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Casts tensors and model checkpoints to MXFP8, NVFP4 and MXFP4.
#[derive(Parser)]
#[command(name = "mxcast", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Convert(convert::Args),
    Check(check::Args),
    Calibrate(with_pytorch::Calibrate),
    Evaluate(with_pytorch::Evaluate),
    Config(config::Args),
    Doctor(doctor::Args),
    Warmup(warmup::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Convert(args) => convert::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Calibrate(_) | Command::Evaluate(_) => with_pytorch::run(),
        Command::Config(args) => config::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Warmup(args) => warmup::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, needs no message.
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            let _ = writeln!(io::stderr(), "error: {error:#}");
        }
        ExitCode::FAILURE
    })
}
