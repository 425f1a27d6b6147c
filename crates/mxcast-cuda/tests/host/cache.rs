//! A cache in any state costs at most a compile.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::{env, fs, thread};

use crate::machine::{Machine, files, inside};
use crate::work::{Cast, launch_something};

fn cast() {
    Cast::new(0).unwrap().check();
}

fn only_entry(machine: &Machine) -> PathBuf {
    let [entry] = files(&machine.path("cache")).try_into().unwrap();
    entry
}

/// Runs a process, and says whether it replaced the only entry.
fn recompiles(machine: &Machine) -> bool {
    // While the old file is open, a new one cannot take its number.
    let old = fs::File::open(only_entry(machine)).unwrap();
    machine.run();
    only_entry(machine).metadata().unwrap().ino() != old.metadata().unwrap().ino()
}

#[test]
fn eight_processes_share_an_empty_cache() {
    inside(cast);
    let machine = Machine::new("90");
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| machine.run()))));
    assert!(!recompiles(&machine));
}

#[test]
fn a_process_killed_while_it_writes_leaves_no_entry() {
    const LIMIT: u64 = 1000;
    inside(|| {
        if env::var_os("DIE").is_some_and(|die| die == "yes") {
            let limit = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
            // SAFETY: each call reads one limit. The write that passes the second is fatal.
            unsafe {
                libc::setrlimit(libc::RLIMIT_CORE, &limit(0));
                libc::setrlimit(libc::RLIMIT_FSIZE, &limit(LIMIT));
                libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
            }
        }
        launch_something(0).unwrap();
    });
    let machine = Machine::new("90").with_real_nvrtc().with("DIE", "yes");
    assert_eq!(machine.attempt().0.status.signal(), Some(libc::SIGXFSZ));
    let draft = only_entry(&machine);
    assert_eq!(draft.extension().unwrap(), "tmp");
    assert_eq!(draft.metadata().unwrap().len(), LIMIT);
    assert_eq!(machine.with("DIE", "no").run().count("launch"), 1);
}

#[test]
fn a_damaged_entry_is_replaced() {
    inside(cast);
    let machine = Machine::new("90");
    machine.run();
    let whole = fs::read(only_entry(&machine)).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&whole[..whole.len() / 2], &[], &flipped] {
        fs::write(only_entry(&machine), damaged).unwrap();
        assert!(recompiles(&machine));
    }
    assert!(!recompiles(&machine));
}

#[test]
fn an_entry_under_another_kernels_name_is_not_used() {
    inside(|| (0..2).for_each(|device| launch_something(device).unwrap()));
    let machine = Machine::new("80,90");
    machine.run();
    let [first, second] = files(&machine.path("cache")).try_into().unwrap();
    fs::copy(first, second).unwrap();
    assert_eq!(machine.run().field("launch", "code"), ["sm_80", "sm_90"]);
}

#[test]
fn the_default_is_the_users_cache_even_if_it_is_read_only() {
    inside(cast);
    let machine = Machine::new("90").with("MXCAST_CACHE_DIR", "").with("XDG_CACHE_HOME", "");
    // Not even root can write there.
    let machine = machine.with("HOME", "/proc/self");
    machine.run();

    let (home, xdg) = (machine.path("home"), machine.path("xdg"));
    let machine = machine.with("HOME", &home);
    machine.run();
    assert_eq!(files(&home.join(".cache/mxcast")).len(), 1);
    let machine = machine.with("XDG_CACHE_HOME", &xdg);
    machine.run();
    assert_eq!(files(&xdg.join("mxcast")).len(), 1);
}

#[test]
fn another_nvrtc_recompiles_unless_it_cannot() {
    inside(cast);
    let machine = Machine::new("90");
    machine.run();
    let machine = machine.with("FAKE_NVRTC_VERSION", "12.9");
    assert!(recompiles(&machine));
    let machine = machine.with("FAKE_NVRTC_VERSION", "12.8").with("FAKE_NVRTC_NEWEST", "89");
    assert!(!recompiles(&machine));
    assert!(!recompiles(&machine.with("MXCAST_NVRTC", "/no/such/library")));
}
