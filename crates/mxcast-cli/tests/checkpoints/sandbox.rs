//! A temporary folder in which the command runs. The source is `src`, and the output `dst`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::model::Model;

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn with(model: &Model, shards: usize) -> Self {
        let sandbox = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        model.save(&sandbox.path("src"), shards);
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// A shell that runs `limits`, and then becomes `mxcast ARGUMENTS`.
    pub fn command(&self, limits: &str, arguments: &str) -> Command {
        let mut command = Command::new("sh");
        let script = format!("{limits}\nexec \"$0\" {arguments}");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_mxcast")]).current_dir(self.0.path());
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.command("", arguments).output().unwrap()
    }

    /// The standard output of a run that must succeed.
    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.run(arguments);
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success(), "mxcast {arguments}: {stdout}{stderr}");
        stdout
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    /// Converts `src` to `dst`, which must then pass the check. Gives it, and the summary.
    #[track_caller]
    pub fn convert(&self, options: &str) -> (Model, Value) {
        let summary = self.json(&format!("convert src dst --force {options}"));
        self.text("check dst --against src");
        (Model::load(&self.path("dst")), summary)
    }

    /// Asserts that the command fails with each of `words` in its message, and changes no file.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        self.refuses_under("", arguments, words);
    }

    #[track_caller]
    pub fn refuses_under(&self, limits: &str, arguments: &str, words: &[&str]) {
        let before = self.snapshot();
        let output = self.command(limits, arguments).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "mxcast {arguments}: {message}");
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
        assert!(before == self.snapshot(), "mxcast {arguments} changed a file");
    }

    /// Every file and folder, with its contents.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        fn visit(folder: &Path, found: &mut BTreeMap<PathBuf, Vec<u8>>) {
            for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
                if entry.file_type().unwrap().is_dir() {
                    visit(&entry.path(), found);
                }
                found.insert(entry.path(), fs::read(entry.path()).unwrap_or_default());
            }
        }
        let mut found = BTreeMap::new();
        visit(self.0.path(), &mut found);
        found
    }
}

/// Whether a warning in a command's JSON has these words.
pub fn warns(report: &Value, words: &str) -> bool {
    report["warnings"].as_array().unwrap().iter().any(|text| text.as_str().unwrap().contains(words))
}
