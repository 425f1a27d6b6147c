//! Runs part of a test in a new process, on a machine of fake GPUs.
//!
//! The driver, NVRTC and the loaded kernels belong to a process. So a test starts itself again:
//! there it does its work, and here it looks at what the driver logged.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Output};
use std::{env, fs, thread};

use tempfile::{NamedTempFile, TempDir};

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake-cuda/run");
const INSIDE: &str = "MXCAST_TEST_INSIDE";

/// What the processes that this test starts will do. The test itself goes on.
pub fn inside(work: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        work();
        process::exit(0);
    }
}

/// GPUs, an environment and a cubin cache that starts empty.
pub struct Machine {
    test: String,
    variables: Vec<(&'static str, OsString)>,
    launcher: &'static [&'static str],
    folder: TempDir,
}

impl Machine {
    /// `devices` lists their architectures. Kernels are emulated.
    pub fn new(devices: &str) -> Self {
        let test = thread::current().name().expect("a test's thread has its name").to_owned();
        let machine =
            Self { test, variables: vec![], launcher: &[RUN], folder: TempDir::new().unwrap() };
        let cache = machine.path("cache");
        machine.with("FAKE_CUDA_DEVICES", devices).with("MXCAST_CACHE_DIR", cache)
    }

    /// Kernels are real cubins, which the driver checks and logs but cannot run.
    pub fn with_real_nvrtc(self) -> Self {
        Self { launcher: &[RUN, "--real-nvrtc"], ..self }
    }

    /// Sets a variable, from now on.
    pub fn with(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name, value.as_ref().into()));
        self
    }

    /// Keeps the [`sources`](Self::sources) of what is compiled.
    pub fn dumping(self) -> Self {
        let dump = self.path("dump");
        self.with("MXCAST_DUMP_DIR", dump)
    }

    /// The stubs that have been compiled.
    pub fn sources(&self) -> Vec<String> {
        let stubs =
            files(&self.path("dump")).into_iter().filter(|file| file.ends_with("kernel.cu"));
        stubs.map(|file| fs::read_to_string(file).unwrap()).collect()
    }

    /// A place for this test's files.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts a process, whatever becomes of it.
    pub fn attempt(&self) -> (Output, Log) {
        let log = NamedTempFile::new().unwrap();
        let output = Command::new(self.launcher[0])
            .args(&self.launcher[1..])
            .arg(env::current_exe().unwrap())
            .args(["--exact", &self.test, "--nocapture"])
            .env_remove("MXCAST_FORCE_ARCH")
            .env_remove("MXCAST_NVRTC")
            .envs(self.variables.iter().cloned())
            .env("FAKE_CUDA_LOG", log.path())
            .env(INSIDE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(!report.contains("test result: ok"), "the process never got `inside`");
        (output, Log(fs::read_to_string(log).unwrap()))
    }

    /// Starts a process that must succeed.
    pub fn run(&self) -> Log {
        let (output, log) = self.attempt();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        log
    }

    /// Starts a process that must panic, with each of `phrases` in its message.
    pub fn fails_with(&self, phrases: &[&str]) -> Log {
        let (output, log) = self.attempt();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("called `Result::unwrap()` on an `Err`"), "{output:?}");
        for phrase in phrases {
            assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
        }
        log
    }
}

/// What the driver was asked to do.
#[derive(Debug)]
pub struct Log(String);

impl Log {
    /// The number of events of a kind.
    pub fn count(&self, kind: &str) -> usize {
        self.0.lines().filter(|line| line.starts_with(kind)).count()
    }

    /// One field of each event of a kind.
    pub fn field(&self, kind: &str, name: &str) -> Vec<&str> {
        let words =
            self.0.lines().filter(|line| line.starts_with(kind)).flat_map(str::split_whitespace);
        words.filter_map(|word| word.strip_prefix(name)?.strip_prefix('=')).collect()
    }
}

/// The files in the folders within `folder`.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let list = |folder: PathBuf| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    list(folder.into()).flat_map(list).collect()
}
