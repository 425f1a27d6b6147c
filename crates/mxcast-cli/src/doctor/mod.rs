//! `mxcast doctor`: what this machine has, and whether casts on it are right.

mod python;
mod self_test;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use mxcast::Error;
use mxcast_cuda::compile::{Cache, Nvrtc};
use mxcast_cuda::{Gpu, device_count, driver_version, gpu};

use self_test::SelfTest;

/// The kernel's side of the driver, which is there only if the machine has a GPU.
const KERNEL_DRIVER: &str = "/dev/nvidiactl";

/// Check the driver, NVRTC, each device and each backend. Exits with 1 on a fault
#[derive(clap::Args)]
pub struct Args {
    /// Leave out tvm-ffi and CuTeDSL, which need Python
    #[arg(long)]
    no_python: bool,
}

/// Prints a line for each check as it is made.
pub fn run(args: &Args) -> Result<ExitCode> {
    let mut report = Report::default();
    report.line(Verdict::Ok, "mxcast", env!("CARGO_PKG_VERSION"))?;

    let driver = driver_version().map(|version| format!("for CUDA {version}"));
    let if_missing = if Path::new(KERNEL_DRIVER).exists() { Verdict::Fault } else { Verdict::Note };
    report.check("driver", driver.as_ref(), if_missing)?;

    // Neither is a fault by itself. If a GPU cannot get its kernels, its self-test fails.
    let nvrtc =
        Nvrtc::get().map(|nvrtc| format!("{}, {}", nvrtc.version(), nvrtc.path().display()));
    report.check("NVRTC", nvrtc, Verdict::Note)?;
    let cache = Cache::from_environment()
        .and_then(|cache| cache.check_writable().map(|()| cache.directory().display().to_string()));
    report.check("cubin cache", cache, Verdict::Note)?;

    let self_test = SelfTest::new()?;
    report.check("cpu self-test", self_test.check_cpu(), Verdict::Fault)?;
    if driver.is_ok() {
        check_gpus(&mut report, &self_test)?;
    }
    if !args.no_python {
        python::check(&mut report)?;
    }
    report.conclude()
}

fn check_gpus(report: &mut Report, self_test: &SelfTest) -> io::Result<()> {
    if let (0, Err(error)) = (device_count(), gpu(0)) {
        let absent = matches!(error, Error::Unavailable(_));
        return report.line(if absent { Verdict::Note } else { Verdict::Fault }, "GPUs", error);
    }
    for ordinal in 0..device_count() {
        let (name, gpu) = (format!("cuda:{ordinal}"), gpu(ordinal));
        let description = gpu.as_ref().map(|gpu| {
            let (major, minor) = (gpu.arch().sm / 10, gpu.arch().sm % 10);
            format!("{}, compute capability {major}.{minor}, target {}", gpu.name(), gpu.target())
        });
        report.check(&name, description, Verdict::Fault)?;
        if let Ok(gpu) = gpu {
            check_instructions(report, &name, gpu)?;
            report.check(&format!("{name} self-test"), self_test.check_gpu(gpu), Verdict::Fault)?;
        }
    }
    Ok(())
}

/// Says whether the GPU's own instructions are used. Portable code is slower, and no less right.
fn check_instructions(report: &mut Report, name: &str, gpu: &'static Gpu) -> io::Result<()> {
    let subject = format!("{name} instructions");
    if let Some(nvrtc) = Nvrtc::get().ok().filter(|nvrtc| !nvrtc.knows(gpu.arch())) {
        let (version, arch) = (nvrtc.version(), gpu.arch());
        let text =
            format!("NVRTC {version} is too old for {arch}, and builds portable code for it");
        report.line(Verdict::Note, &subject, text)?;
    }
    // If the trial cannot run, neither can the self-test that follows, which says why.
    match (gpu.enter().and_then(|context| context.proven_target()), gpu.caveat()) {
        (_, Some(caveat)) => report.line(Verdict::Note, &subject, caveat),
        (Ok(target), None) if target.fallback().is_some() => {
            report.line(Verdict::Ok, &subject, "FP4 and E8M0 conversions equal the reference")
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    /// Something is missing, but casts are right without it.
    Note,
    Fault,
}

#[derive(Default)]
struct Report {
    faulty: bool,
}

impl Report {
    fn line(&mut self, verdict: Verdict, subject: &str, text: impl Display) -> io::Result<()> {
        self.faulty |= verdict == Verdict::Fault;
        let word = match verdict {
            Verdict::Ok => "",
            Verdict::Note => "note: ",
            Verdict::Fault => "FAULT: ",
        };
        writeln!(io::stdout(), "{subject}: {word}{text:#}")
    }

    /// Reports what a check found, or its error under `if_failed`.
    fn check(
        &mut self,
        subject: &str,
        outcome: Result<impl Display, impl Display>,
        if_failed: Verdict,
    ) -> io::Result<()> {
        match outcome {
            Ok(finding) => self.line(Verdict::Ok, subject, finding),
            Err(error) => self.line(if_failed, subject, error),
        }
    }

    fn conclude(self) -> Result<ExitCode> {
        let (text, code) = match self.faulty {
            true => ("See the lines that say FAULT.", ExitCode::FAILURE),
            false => ("No faults.", ExitCode::SUCCESS),
        };
        writeln!(io::stdout(), "\n{text}")?;
        Ok(code)
    }
}
