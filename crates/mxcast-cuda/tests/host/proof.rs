//! A GPU's FP4 and E8M0 instructions are tried before any result depends on them.

use mxcast::{Format, Stream};
use mxcast_core::job::{Job, Plan};
use mxcast_core::request::Request;
use mxcast_cuda::compile::{Cache, Program};

use crate::machine::{Machine, inside};
use crate::work::{Cast, captured, set_device, stream};

/// MXFP4 uses both instructions.
fn cast() -> Cast {
    let cast = Cast { format: Format::Mxfp4, ..Cast::new(0).unwrap() };
    cast.fill_with(|index| [6.0, -1.5][index % 2] * 8.0);
    cast
}

fn expect(cast: &Cast) {
    assert_eq!((&cast.data.read()[..16], cast.scale.read()[0]), (&[0xB7; 16][..], 127 + 3));
    eprintln!("reason: {}", mxcast::last_dispatch().unwrap().reason);
}

/// Runs a process on each kind of GPU. `casts` is how many it makes.
fn check_each_fault(machine: impl Fn() -> Machine, casts: usize) {
    for (fault, complaint) in [("", None), ("e2m1", Some("FP4 code")), ("e8m0", Some("E8M0 scale"))]
    {
        let (output, log) = machine().with("FAKE_CUDA_FAULT", fault).attempt();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{stderr}");
        assert_eq!(log.count("launch"), 1 + casts, "the trial runs once");
        let saying = |start: &str| {
            let phrases = ["cuda:0 runs portable code", complaint.unwrap_or("")];
            let says =
                |line: &&str| line.starts_with(start) && phrases.iter().all(|p| line.contains(p));
            stderr.lines().filter(says).count()
        };
        let expected = if complaint.is_some() { (1, casts) } else { (0, 0) };
        assert_eq!((saying("mxcast: warning"), saying("reason")), expected, "{stderr}");
    }
}

#[test]
fn a_wrong_instruction_is_replaced_by_portable_code_and_reported_once() {
    inside(|| {
        for cast in [cast(), cast()] {
            cast.run(Stream::DEFAULT).unwrap();
            expect(&cast);
        }
    });
    check_each_fault(|| Machine::new("100"), 2);
}

#[test]
fn the_trial_runs_beside_a_capture_and_is_no_part_of_it() {
    inside(|| {
        set_device(0);
        let cast = cast();
        let replay = captured(stream(1), || cast.run(stream(1)).unwrap());
        assert_eq!(cast.scale.read(), [0xCD], "nothing runs during a capture");
        replay();
        expect(&cast);
    });
    check_each_fault(|| Machine::new("120"), 1);
}

#[test]
fn a_warmed_cache_has_the_trial_and_the_portable_code() {
    inside(|| {
        let cast = cast();
        if std::env::var_os("WARM").is_some_and(|warm| warm == "yes") {
            warm(&cast);
        } else {
            cast.run(Stream::DEFAULT).unwrap();
            expect(&cast);
        }
    });
    let warm = Machine::new("100").with("WARM", "yes");
    assert_eq!(warm.run().count("launch"), 0);
    let without_nvrtc = || {
        Machine::new("100")
            .with("MXCAST_CACHE_DIR", warm.path("cache"))
            .with("MXCAST_NVRTC", "/none")
    };
    check_each_fault(without_nvrtc, 1);
}

fn warm(cast: &Cast) {
    let mut plan = Plan::default();
    cast.request().plan(&mut plan).unwrap();
    let configs: Vec<_> = plan.jobs().map(Job::config).collect();
    let (cache, target) =
        (Cache::from_environment().unwrap(), mxcast_cuda::gpu(0).unwrap().target());
    Program::all(&configs, target).iter().for_each(|program| _ = program.warm(&cache).unwrap());
}

#[test]
fn a_gpu_without_those_instructions_has_no_trial() {
    inside(|| {
        let cast = cast();
        cast.run(Stream::DEFAULT).unwrap();
        expect(&cast);
    });
    assert_eq!(Machine::new("90").with("FAKE_CUDA_FAULT", "e2m1").run().count("launch"), 1);
}
