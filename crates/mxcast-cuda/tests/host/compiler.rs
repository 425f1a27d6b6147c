//! Finding NVRTC, and what is said when it is missing or fails.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use mxcast_cuda::compile::Nvrtc;

use crate::machine::{Machine, files, inside};
use crate::work::{Cast, launch_something};

#[test]
fn a_missing_or_old_nvrtc_names_the_package_that_suits_the_driver() {
    inside(|| launch_something(0).unwrap());
    let machine = Machine::new("90").with("MXCAST_NVRTC", "/no/such/library");
    machine.fails_with(&[
        "/no/such/library",
        "mxcast[cuda13]",
        "mxcast warmup",
        "Clear for sm_90a",
    ]);
    machine.with("FAKE_CUDA_VERSION", "12080").fails_with(&["mxcast[cuda12]"]);
    Machine::new("90").with("FAKE_NVRTC_VERSION", "11.8").fails_with(&["11.8 is older than 12.0"]);
}

#[test]
fn an_nvrtc_that_lacks_a_gpus_instructions_builds_portable_code() {
    inside(|| Cast::new(0).unwrap().check());
    for (device, version, newest, code, feature) in [
        ("107", "13.4", "121", "sm_107", "HAS_FP4 true"),
        ("107", "12.9", "103", "compute_103", "HAS_FP4 false"),
        ("89", "12.1", "90", "sm_89", "HAS_FP8 true"),
        ("89", "12.0", "90", "sm_89", "HAS_FP8 false"),
    ] {
        let machine = Machine::new(device).dumping();
        let machine = machine.with("FAKE_NVRTC_VERSION", version).with("FAKE_NVRTC_NEWEST", newest);
        assert_eq!(machine.run().field("launch", "code").last(), Some(&code));
        assert!(machine.sources().iter().all(|source| source.contains(feature)), "{feature}");
    }
}

#[test]
fn pips_nvrtc_is_found_in_the_release_that_the_driver_can_load() {
    inside(|| {
        // Put the fake NVRTC where the two wheels would be, and leave the choice to mxcast.
        let (fake, site) = (env::var("MXCAST_NVRTC").unwrap(), env::var("PYTHONPATH").unwrap());
        for wheel in ["cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"] {
            let path = Path::new(&site).join("nvidia").join(wheel);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            symlink(&fake, path).unwrap();
        }
        // SAFETY: the only other thread waits for this one.
        unsafe { env::remove_var("MXCAST_NVRTC") };
        let path = Nvrtc::get().unwrap().path();
        assert!(
            path.starts_with(site) && path.ends_with(env::var("EXPECTED").unwrap()),
            "{path:?}"
        );
    });
    for (driver, expected) in [("13000", "libnvrtc.so.13"), ("12090", "libnvrtc.so.12")] {
        let machine = Machine::new("90").with("FAKE_CUDA_VERSION", driver);
        let site = machine.path("site-packages");
        machine.with("PYTHONPATH", site).with("EXPECTED", expected).run();
    }
}

#[test]
fn a_failed_compile_quotes_its_log_and_dumps_what_replays_it() {
    inside(|| launch_something(0).unwrap());
    let machine = Machine::new("90").with("FAKE_NVRTC_FLAGS", "-include missing-header");
    machine.fails_with(&["NVRTC 13.99", "Clear for sm_90a", "missing-header", "MXCAST_DUMP_DIR"]);
    assert!(!machine.path("cache").exists());

    let dump = machine.path("dump");
    let machine = machine.with("MXCAST_DUMP_DIR", &dump);
    machine.fails_with(&[dump.to_str().unwrap()]);
    let files = files(&dump);
    let read = |name| fs::read_to_string(files.iter().find(|file| file.ends_with(name))?).ok();
    assert!(read("log.txt").unwrap().contains("missing-header"));
    assert!(read("replay.sh").unwrap().contains("--gpu-architecture=sm_90a"));
    assert!(read("kernel.cu").unwrap().contains("__global__") && read("ptx.cuh").is_some());
}
