//! Everything that goes into one compile.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use mxcast_core::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::cache::Key;
use super::nvrtc::{Output, SOURCE_NAME};
use super::{Image, Nvrtc};
use crate::kernel::{HEADERS, Stub};
use crate::{Target, Version};

/// The bytes of a cast depend on every rounding, so the compiler may not fuse, flush or approximate.
const OPTIONS: [&str; 5] =
    ["--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

/// How much of a failed compile's log an error quotes.
const QUOTED_LINES: usize = 20;

/// The first NVRTC that has sm_89's FP8 conversions.
const FP8_BEFORE_HOPPER: Version = Version { major: 12, minor: 1 };

/// The translation unit of one kernel.
pub(super) struct Unit<'a> {
    pub stub: &'a Stub,
    pub target: Target,
}

impl Unit<'_> {
    /// Identifies the result, apart from the compiler's version.
    pub(super) fn key(&self) -> Key {
        let (arch, source) = (self.target.gpu.to_string(), self.stub.source(&self.target.path));
        let headers = HEADERS.iter().flat_map(|&(name, text)| [name, text]);
        let mut hasher = Xxh3::new();
        for part in [&*arch, &*source].into_iter().chain(OPTIONS).chain(headers) {
            hasher.update(part.as_bytes());
            hasher.update(&[0]);
        }
        Key { arch, digest: hasher.digest128() }
    }

    pub(super) fn compile(&self) -> Result<Image> {
        let nvrtc = Nvrtc::get()?;
        let (architecture, source) = self.within_reach_of(nvrtc);
        let architecture = format!("--gpu-architecture={architecture}");
        let options = [&OPTIONS[..], &[&architecture]].concat();
        let output = nvrtc.compile(&source, HEADERS, &options)?;
        let dump = crate::variable("MXCAST_DUMP_DIR")
            .map(|directory| self.dump(directory.as_ref(), &source, &options, &output));
        let Some(code) = output.code else {
            let replay = match dump {
                Some(Ok(directory)) => format!("The source and log are in {}", directory.display()),
                Some(Err(error)) => format!("MXCAST_DUMP_DIR cannot be written: {error}"),
                None => "Set MXCAST_DUMP_DIR to keep the source and log".into(),
            };
            let log: Vec<_> = output.log.lines().take(QUOTED_LINES).collect();
            return Err(Error::Cuda(format!(
                "NVRTC {} cannot compile {self}. {replay}.\n{}",
                nvrtc.version(),
                log.join("\n"),
            )));
        };
        Ok(Image { code, nvrtc: nvrtc.version() })
    }

    /// What to tell `nvrtc` to build, and from which source. If it is too old for the GPU, that is
    /// portable PTX for the newest architecture that it knows, which the driver translates.
    fn within_reach_of(&self, nvrtc: &Nvrtc) -> (String, String) {
        let Target { gpu, mut path } = self.target;
        path.fp8 &= gpu.sm >= 90 || nvrtc.version() >= FP8_BEFORE_HOPPER;
        match nvrtc.architectures().filter(|&sm| sm <= gpu.sm).max() {
            Some(sm) if sm < gpu.sm => {
                (format!("compute_{sm}"), self.stub.source(&path.portable()))
            }
            _ => (gpu.to_string(), self.stub.source(&path)),
        }
    }

    /// Writes a folder from which nvcc can repeat the compile.
    fn dump(
        &self,
        parent: &Path,
        source: &str,
        options: &[&str],
        output: &Output,
    ) -> io::Result<PathBuf> {
        let Key { arch, digest } = self.key();
        let directory = parent.join(format!("{arch}-{digest:032x}"));
        let (name, options) = (SOURCE_NAME.to_string_lossy(), options.join(" "));
        let script = format!("# {self}\nnvcc --cubin -I. {options} {name}\n");
        let files = [(&*name, source), ("log.txt", &output.log), ("replay.sh", &script)];
        for (name, text) in files.iter().chain(HEADERS) {
            let path = directory.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&directory))?;
            fs::write(path, text)?;
        }
        if let Some(code) = &output.code {
            fs::write(directory.join("kernel.cubin"), code)?;
        }
        Ok(directory)
    }
}

impl fmt::Display for Unit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the kernel {} for {}", self.stub.name, self.target)
    }
}
