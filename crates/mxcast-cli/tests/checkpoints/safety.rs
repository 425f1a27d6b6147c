//! Nothing is lost: not by a wrong destination, a kill or a full disk. Memory stays bounded.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::model::{Model, layer};
use crate::sandbox::Sandbox;

const WORKSPACE: &str = ".dst.mxcast-partial";

/// Makes `large`, a model of one 4 GiB tensor. It is a hole in its file, so it reads as zeros.
fn with_large_model() -> Sandbox {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let size = 4_u64 << 30;
    let tensor = json!({"dtype": "BF16", "shape": [1 << 16, 1 << 15], "data_offsets": [0, size]});
    let header = json!({layer("mlp.down_proj.weight"): tensor}).to_string();
    sandbox.write("large/config.json", "{}");
    let mut file = File::create(sandbox.path("large/model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + size).unwrap();
    sandbox
}

/// Starts converting the large model, and waits until its output is being written.
fn halfway(sandbox: &Sandbox) -> Child {
    let mut command = sandbox.command("", "convert large dst --force --format mxfp4");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    while !sandbox.path(WORKSPACE).join("new/model.safetensors").exists() {
        assert!(child.try_wait().unwrap().is_none(), "the conversion ended early");
        thread::sleep(Duration::from_millis(1));
    }
    child
}

#[test]
fn a_4_gb_shard_converts_under_a_512_mb_cap() {
    let sandbox = with_large_model();
    let stamp = || {
        let file = sandbox.path("large/model.safetensors").metadata().unwrap();
        (file.len(), file.blocks(), file.modified().unwrap())
    };
    let before = stamp();
    // The cap is on address space, so mapped files would count.
    for arguments in ["convert large dst", "check dst"] {
        let output = sandbox.command("ulimit -v 500000", arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert!(sandbox.path("dst/model.safetensors").metadata().unwrap().len() > 9 << 27);
    assert_eq!(stamp(), before);
}

#[test]
fn a_kill_leaves_the_old_output_and_nothing_that_looks_finished() {
    let sandbox = with_large_model();
    let (old, _) = sandbox.convert("");
    let mut child = halfway(&sandbox);
    let rival = sandbox.run("convert src dst --force");
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(String::from_utf8_lossy(&rival.stderr).contains("another conversion"));
    assert!(Model::load(&sandbox.path("dst")) == old);
    assert!(!sandbox.path(WORKSPACE).join("new/config.json").exists());

    sandbox.convert("");
    assert!(!sandbox.path(WORKSPACE).exists());
}

#[test]
fn ctrl_c_leaves_nothing() {
    let sandbox = with_large_model();
    let mut child = halfway(&sandbox);
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(!sandbox.path(WORKSPACE).exists() && !sandbox.path("dst").exists());
}

/// A limit on file sizes refuses writes as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_changes_nothing() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.refuses_under("ulimit -f 8", "convert src dst", &["cannot write", "make room"]);
    sandbox.convert("");
    sandbox.refuses_under("ulimit -f 8", "convert src dst --force", &["cannot write"]);
}

#[test]
fn only_force_replaces_a_destination() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.write("dst/notes.txt", "mine");
    sandbox.refuses("convert src dst", &["dst exists", "new or empty folder", "erases everything"]);
    sandbox.convert("");
    sandbox.refuses("convert src dst", &["dst exists", "pass --force"]);
    assert!(!sandbox.path("dst/notes.txt").exists());
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 2);
}

#[test]
fn force_is_recommended_only_for_what_a_conversion_writes() {
    let sandbox = Sandbox::with(&Model::llama(), 2);
    sandbox.write("src/tokenizer.json", "{}");
    sandbox.write("src/1_Pooling/config.json", "{}");
    sandbox.convert("--layout modelopt");
    for own in ["dst/thesis.docx", "dst/.env", "dst/1_Pooling/notes.txt"] {
        sandbox.refuses("convert src dst", &["pass --force"]);
        sandbox.write(own, "mine");
        sandbox.refuses("convert src dst", &["new or empty folder", "erases everything"]);
        assert!(!String::from_utf8_lossy(&sandbox.run("convert src dst").stderr).contains("pass"));
        fs::remove_file(sandbox.path(own)).unwrap();
    }
}

#[test]
fn not_even_force_touches_the_source() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    symlink("src", sandbox.path("link")).unwrap();
    for destination in ["src", "src/", "src/new/dst", "link", "link/../src", "src/config.json", "."]
    {
        sandbox.refuses(&format!("convert src {destination} --force"), &["source"]);
    }
}

#[test]
fn an_empty_folder_needs_no_force_and_a_folder_keeps_its_mode() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    fs::create_dir(sandbox.path("dst")).unwrap();
    for (mode, arguments) in [(0o700, "convert src dst"), (0o750, "convert src dst --force")] {
        fs::set_permissions(sandbox.path("dst"), fs::Permissions::from_mode(mode)).unwrap();
        sandbox.text(arguments);
        assert_eq!(sandbox.path("dst").metadata().unwrap().mode() & 0o777, mode);
    }
}

#[test]
fn a_reader_that_has_left_does_not_change_the_exit_status() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    for arguments in ["convert src dst --ignore typo", "check dst --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = sandbox.command("", arguments);
        assert!(
            command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success()
        );
    }
}
