//! `mxcast doctor` and `mxcast warmup`, on the fake GPUs of `tests/fake-cuda`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use tempfile::TempDir;

const MXCAST: &str = env!("CARGO_BIN_EXE_mxcast");
const FAKE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake-cuda/run");
const NO_NVRTC: (&str, &str) = ("MXCAST_NVRTC", "/no/such/library");

/// Checks the exit code, and that each of `phrases` is printed. Returns all that was.
#[track_caller]
fn expect(command: &mut Command, code: i32, phrases: &[&str]) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
    text
}

fn on_fake(devices: &str, arguments: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(FAKE);
    command.arg(MXCAST).args(arguments.split(' ')).env("FAKE_CUDA_DEVICES", devices);
    command.envs(variables.iter().copied());
    command
}

fn doctor(devices: &str, variables: &[(&str, &str)]) -> Command {
    on_fake(devices, "doctor --no-python", variables)
}

fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[test]
fn the_doctor_lists_and_tests_each_device() {
    let lines = [
        "driver: for CUDA 13.0",
        "NVRTC: 13.99",
        "cpu self-test: 8 casts",
        "cuda:0: Fake GPU 0, compute capability 12.1, target sm_121a",
        "cuda:0 instructions: FP4 and E8M0 conversions equal the reference\ncuda:0 self-test: 8 casts",
        "cuda:1: FAULT: cuda:1 (Fake GPU 1) is sm_75",
    ];
    expect(&mut doctor("121,75", &[]), 1, &lines);
    expect(&mut doctor("121", &[("MXCAST_FORCE_ARCH", "130")]), 1, &["FAULT: MXCAST_FORCE_ARCH"]);
}

#[test]
fn the_doctor_says_that_a_wrong_instruction_was_replaced() {
    let lines =
        ["cuda:0 instructions: note: cuda:0 runs portable code", "cuda:0 self-test: 8 casts"];
    expect(&mut doctor("121", &[("FAKE_CUDA_FAULT", "e2m1")]), 0, &lines);
}

#[test]
fn a_machine_without_a_gpu_nvrtc_or_a_cache_has_no_fault() {
    let notes = ["GPUs: note", "NVRTC: note", "cubin cache: note", "No faults"];
    expect(&mut doctor("", &[NO_NVRTC, ("MXCAST_CACHE_DIR", "/proc/self/cache")]), 0, &notes);
}

#[test]
fn a_gpu_that_writes_wrong_bytes_is_a_fault() {
    // The fake driver does not run real cubins, so the outputs stay as they were.
    let mut command = Command::new(FAKE);
    command.args(["--real-nvrtc", MXCAST, "doctor", "--no-python"]);
    expect(
        &mut command,
        1,
        &["cuda:0 self-test: FAULT: bfloat16 to mxfp8, rowwise: the bytes differ"],
    );
}

#[test]
fn a_cache_warmed_without_a_gpu_needs_no_nvrtc() {
    let folder = folder();
    let cache = ("MXCAST_CACHE_DIR", folder.path().to_str().unwrap());
    expect(&mut doctor("89", &[cache, NO_NVRTC]), 1, &["self-test: FAULT", "mxcast[cuda13]"]);

    // The doctor casts each format in turn, so it gets past the one that is warm.
    let warmup = "warmup --arch sm_89 --format mxfp8 --dtype bfloat16 --direction rowwise,both";
    expect(&mut on_fake("", warmup, &[cache]), 0, &["15 kernels for sm_89\n15 compiled"]);
    expect(&mut on_fake("", warmup, &[cache]), 0, &["\n0 compiled", "15 already"]);
    expect(&mut doctor("89", &[cache, NO_NVRTC]), 1, &["self-test: FAULT: bfloat16 to mxfp8_e5m2"]);
}

#[test]
fn warmup_counts_the_kernels_of_each_choice() {
    // Seven small kernels, then casts and dequantizes with compact and swizzled scales.
    let one = "--arch 90 --dtype float32 --direction rowwise --format";
    let columns = "--arch 90 --dtype bfloat16 --direction columnwise --format mxfp8";
    let products = "--arch 90 --format mxfp4 --direction rowwise --dtype";
    for (options, count) in [
        (format!("{one} mxfp8"), 7 + 2 + 2),
        // NVFP4 adds the amax pass, and the casts that find a small matrix's amax by themselves.
        (format!("{one} nvfp4"), 7 + 2 + 2 + 1 + 2),
        // A norm's statistics come from the amax pass or, if the amax is given, from the cast.
        (format!("{one} nvfp4 --with rms_norm"), 7 + 2 + 2 + 1 + 2 + (1 + 2 + 2)),
        (format!("{one} mxfp8 --with layer_norm,norm_bias,weight_dtype"), 7 + 7 * 2 + 2),
        (format!("{one} mxfp4 --with search,importance,group_align"), 7 + 6 * 2 + 2 * 2),
        // Every pass can take factors, and a backward one may find their gradient.
        (
            format!("{one} mxfp8 --activation glu --with gate_interleave,row_factors"),
            7 + (2 + 2 * (2 + 3)) * 2 + 2,
        ),
        // Beside a columnwise copy, that is a pass of its own or a part of the cast.
        (
            format!("{columns} --activation relu --with row_factors,track_amax"),
            7 + (3 + 3 + 1) * 2 * 2 + 1 + 2 * 2,
        ),
        (format!("{one} mxfp8 --activation swiglu"), 7 + 3 * 2 + 2),
        (format!("{one} mxfp8 --activation all"), 7 + 27 * 2 + 2),
        (format!("{one} mxfp8 --with grouped,dbias"), 7 + 4 * 2 + 2 * 2),
        (format!("{one} nvfp4 --with four_over_six,stochastic"), 7 + 6 * (2 + 2) + 2 + 1),
        (format!("{one} mxfp4 --with scale_rounding,track_amax"), 7 + 3 * 2 * 2 + 2),
        // A product has 8 tiles for mma.sync and 12 for wgmma, which an f16 x and MX cannot use.
        (format!("{products} bfloat16 --with linear,grouped"), 7 + 2 * (2 + 4 + 2 * 20)),
        (format!("{products} float16 --with linear"), 7 + 2 + 4 + 2 * 8),
        // Blackwell and later also get the portable code, and the trial that chooses.
        ("--arch all".into(), 5 * 136 + 6 * (2 * 136 + 1)),
        ("--format all".into(), 2 * 136),
    ] {
        let mut command = on_fake("90,80,90", &format!("warmup --dry-run {options}"), &[]);
        let text = expect(&mut command, 0, &[]);
        assert!(text.starts_with(&format!("{count} kernels")), "{options}: {text}");
    }
}

#[test]
fn warmup_takes_each_option_by_itself() {
    let options = "grouped dbias track_amax block_2d scale_rounding row_scaled four_over_six \
                   hadamard stochastic ue5m3 unquantized linear quantized_x group_align \
                   transpose search importance row_factors rms_norm layer_norm requantize \
                   rms_norm,zero_centered,residual";
    for option in options.split(' ') {
        let arguments = format!("warmup --dry-run --arch 90 --with {option}");
        let text = expect(Command::new(MXCAST).args(arguments.split(' ')), 0, &[]);
        assert!(text.split(' ').next().unwrap().parse::<u32>().unwrap() > 136, "{option}: {text}");
    }
}

#[test]
fn warmup_compiles_the_way_back_from_a_rotation() {
    let count = |with: &str| -> u32 {
        let options = "--arch 90 --format nvfp4 --dtype bfloat16 --direction columnwise";
        let arguments = format!("warmup --dry-run {options}{with}");
        let text = expect(Command::new(MXCAST).args(arguments.split(' ')), 0, &[]);
        text.split(' ').next().unwrap().parse().unwrap()
    };
    // The rotated amax, and for each order of scales a cast and a dequantize to two types.
    assert_eq!(count(" --with hadamard") - count(""), 1 + 2 * (1 + 2));
}

#[test]
fn warmup_says_what_is_wrong() {
    let warmup = |options: &str, variables| on_fake("", &format!("warmup {options}"), variables);
    expect(&mut warmup("--arch 75", &[]), 2, &["\"75\"", "from 80 on"]);
    expect(&mut warmup("--arch 90 --format fp8", &[]), 2, &["\"fp8\"", "mxfp8, mxfp8_e5m2"]);
    expect(&mut warmup("--arch 90 --format mxfp8 --with hadamard", &[]), 1, &["--with hadamard"]);
    expect(&mut warmup("--format mxfp8", &[]), 1, &["pass --arch", "CUDA_ERROR_NO_DEVICE"]);
    expect(&mut warmup("--arch 103", &[NO_NVRTC]), 1, &["mxcast[cuda13]"]);
    expect(&mut warmup("--arch 90 --cache-dir /proc/self/cache", &[]), 1, &["cannot be written"]);
}

/// A prefix with the program in its `bin`, run with no variables.
fn installed(prefix: &TempDir) -> Command {
    let program = prefix.path().join("bin/mxcast");
    if fs::create_dir(prefix.path().join("bin")).is_ok() {
        fs::hard_link(MXCAST, &program).unwrap();
    }
    let mut command = Command::new(program);
    command.arg("doctor").env_clear().env("PATH", "/nowhere").env("CUDA_VISIBLE_DEVICES", "");
    command.env("MXCAST_CACHE_DIR", prefix.path().join("cache"));
    command
}

#[test]
fn the_doctor_needs_no_python_and_passes_on_the_verdict_of_one() {
    let prefix = folder();
    expect(&mut installed(&prefix), 0, &["Python: note", "No faults"]);

    // A shell writes the script: a file that this process had open for writing could not be run.
    let python = prefix.path().join("bin/python3");
    let script = "#!/bin/sh\n[ \"$1\" = -c ] && exit 0\necho \"asked: $*\"; exit $VERDICT";
    expect(Command::new("sh").args(["-c", "echo \"$0\" > \"$1\"", script]).arg(&python), 0, &[]);
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    expect(installed(&prefix).env("VERDICT", "0"), 0, &["asked: -m mxcast doctor\n\nNo faults"]);
    expect(installed(&prefix).env("VERDICT", "1"), 1, &["Python: FAULT"]);
}

#[test]
fn the_command_finds_the_nvrtc_of_its_own_environment() {
    let real = mxcast_cuda::compile::Nvrtc::get().unwrap();
    let prefix = folder();
    let wheel = if real.version().major == 12 { "cuda_nvrtc" } else { "cu13" };
    let lib = prefix.path().join(format!("lib/python3.12/site-packages/nvidia/{wheel}/lib"));
    let library = lib.join(real.path().file_name().unwrap());
    fs::create_dir_all(lib).unwrap();
    symlink(real.path(), &library).unwrap();
    expect(&mut installed(&prefix), 0, &[library.to_str().unwrap()]);
}
