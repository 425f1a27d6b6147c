//! Each cast runs on its tensor's device, with code for that device.

use std::process::Command;
use std::{fs, ptr, thread};

use mxcast::{Format, Stream, Tensor};
use mxcast_cuda::compile::Nvrtc;
use mxcast_cuda::{Arch, Location, current_device, device_count, locate};

use crate::machine::{Machine, files, inside};
use crate::work::{Cast, Memory, driver, launch_something, set_device};

#[test]
fn a_cast_runs_on_its_tensors_device_and_leaves_the_current_one() {
    inside(|| {
        set_device(0);
        Cast::new(1).unwrap().check();
        assert_eq!(current_device(), Some(0));
    });
    let log = Machine::new("90,80").run();
    assert_eq!(log.field("launch", "device"), ["1"]);
    assert_eq!(log.field("launch", "code"), ["sm_80"]);
}

#[test]
fn a_thread_without_a_context_casts_and_gets_none() {
    inside(|| {
        let cast = Cast::new(1).unwrap();
        let fresh = thread::spawn(move || (cast.check(), current_device()).1);
        assert_eq!(fresh.join().unwrap(), None);
    });
    let log = Machine::new("90,90").run();
    assert_eq!(log.field("context", "device"), ["1"], "device 0 must not be opened");
}

#[test]
fn tensors_on_two_devices_are_refused() {
    inside(|| {
        let cast = Cast { data: Memory::new(1, 32).unwrap(), ..Cast::new(0).unwrap() };
        cast.run(Stream::DEFAULT).unwrap();
    });
    let log = Machine::new("90,90").fails_with(&["data", "cuda:0", "cuda:1"]);
    assert_eq!(log.count("launch"), 0);
}

#[test]
fn sixty_four_mixed_devices_each_get_their_own_code() {
    inside(|| {
        assert_eq!(device_count(), 64);
        (0..64).for_each(|device| launch_something(device).unwrap());
    });
    // 130 is newer than any NVRTC, and so may others be. Those get PTX.
    let kinds = Arch::ALL.iter().copied().chain(Arch::new(130));
    let devices: Vec<_> = kinds.cycle().take(64).collect();
    let names: Vec<_> = devices.iter().map(|arch| arch.sm.to_string()).collect();
    let machine = Machine::new(&names.join(",")).with_real_nvrtc();
    let log = machine.run();

    let mut launches: Vec<_> =
        log.field("launch", "device").into_iter().zip(log.field("launch", "code")).collect();
    // Some devices have a trial first.
    launches.dedup();
    assert_eq!(launches.len(), 64);
    for (ordinal, (arch, (device, code))) in devices.iter().zip(launches).enumerate() {
        assert_eq!(device, ordinal.to_string());
        match Nvrtc::get().unwrap().knows(*arch) {
            true => assert_eq!(code, format!("sm_{}", arch.sm)),
            false => assert!(code.starts_with("compute_"), "{arch} got {code}"),
        }
    }
    let trials = Arch::ALL.iter().filter(|arch| arch.fp4).count();
    let entries = files(&machine.path("cache")).len();
    assert_eq!(entries, Arch::ALL.len() + 1 + trials, "equal devices share a compile");
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    inside(|| {
        // The test's own calls would find the stub, so this uses mxcast's alone.
        let context = mxcast_cuda::gpu(0).unwrap().enter().unwrap();
        let memory = context.scratch(16, Stream::DEFAULT).unwrap();
        assert_eq!(locate(memory.as_ptr().cast()), Location::Device(0));
    });
    let machine = Machine::new("90");
    let (stubs, source) = (machine.path("stubs"), machine.path("stub.c"));
    fs::create_dir(&stubs).unwrap();
    fs::write(&source, "int cuDriverGetVersion(int* v) { return 34; }").unwrap();
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-Wl,-soname,libcuda.so.1", "-o"])
        .args([stubs.join("libcuda.so"), source]);
    assert!(compile.status().unwrap().success());
    machine.with("FAKE_CUDA_STUBS", stubs).run();
}

#[test]
fn an_unusable_device_says_why_and_spares_the_others() {
    inside(|| {
        launch_something(0).unwrap();
        launch_something(1).unwrap();
    });
    let log = Machine::new("80,75").fails_with(&["cuda:1", "sm_75", "sm_80 or later"]);
    assert_eq!(log.count("launch"), 1);
    Machine::new("80").fails_with(&["cuda:1", "the number of GPUs that this process sees is 1"]);
}

#[test]
fn without_a_usable_driver_the_cpu_works_and_a_gpu_cast_says_what_to_do() {
    inside(|| {
        let q = mxcast::quantize(Tensor::new(&[448_f32; 32], &[1, 32]).unwrap(), Format::Mxfp8);
        assert_eq!(q.map(|q| q.data()[0]), Ok(0x7E));
        assert_eq!(device_count(), 0);
        launch_something(0).unwrap();
    });
    Machine::new("").fails_with(&["CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES"]);
    Machine::new("90")
        .with("FAKE_CUDA_VERSION", "11080")
        .fails_with(&["CUDA 11.8", "install NVIDIA's driver"]);
}

/// This one asks the real machine, on which either answer can be right.
#[test]
fn the_driver_is_found_only_where_there_is_one() {
    // SAFETY: loading the driver runs only its own initialisers.
    let present =
        ["libcuda.so", "libcuda.so.1"].map(|name| unsafe { libloading::Library::new(name) });
    let error = mxcast_cuda::gpu(u32::MAX).unwrap_err().to_string();
    let says_install = error.contains("no CUDA driver") && error.contains("install NVIDIA's");
    assert_eq!(says_install, present.iter().all(Result::is_err), "{error}");
}

#[test]
fn classifying_pointers_and_casting_on_the_cpu_leave_cuda_uninitialised() {
    inside(|| {
        let values = [1_f32; 32];
        assert_eq!(locate(values.as_ptr().cast()), Location::Pageable);
        assert_eq!(current_device(), None);
        mxcast::quantize(Tensor::new(&values, &[1, 32]).unwrap(), Format::Nvfp4).unwrap();
    });
    assert_eq!(Machine::new("90").run().count("init"), 0);
}

#[test]
fn each_kind_of_memory_is_recognised() {
    inside(|| {
        set_device(1);
        let (mut pinned, mut managed) = (ptr::null_mut(), 0);
        driver!(cuMemAllocHost_v2(&mut pinned, 64));
        driver!(cuMemAllocManaged(&mut managed, 64, 1));
        let within = Memory::new(2, 64).unwrap().pointer().wrapping_byte_add(63);
        assert_eq!(locate(within), Location::Device(2));
        assert_eq!(locate(pinned), Location::Shared(1));
        assert_eq!(locate(managed as _), Location::Shared(1));
        assert_eq!(locate(ptr::from_ref(&managed).cast()), Location::Pageable);
        assert_eq!(locate(ptr::null()), Location::Pageable);
    });
    Machine::new("90,90,90").run();
}

#[test]
fn a_forked_child_sees_host_memory_and_is_told_why_it_has_no_gpu() {
    inside(|| {
        let (cast, mut status) = (Cast::new(0).unwrap(), -1);
        // SAFETY: no other thread holds a lock, and the child leaves by `_exit`.
        unsafe {
            if libc::fork() == 0 {
                let told = cast
                    .run(Stream::DEFAULT)
                    .is_err_and(|error| error.to_string().contains("fork"));
                let pageable = locate(ptr::from_ref(&status).cast()) == Location::Pageable;
                libc::_exit(i32::from(!(told && pageable)));
            }
            libc::wait(&mut status);
        }
        assert_eq!(status, 0);
    });
    Machine::new("90").run();
}

#[test]
fn a_forced_path_is_built_for_the_gpu_at_hand() {
    inside(|| Cast::new(0).unwrap().check());
    let machine = Machine::new("90").with("MXCAST_FORCE_ARCH", "80").dumping();
    let log = machine.run();
    assert!(machine.sources()[0].contains("#define ARCH 80\n"));
    assert_eq!(log.field("launch", "code"), ["sm_90"]);
    assert_eq!(log.field("launch", "dependent"), ["0"], "that path does not wait for its turn");
    machine
        .with("MXCAST_FORCE_ARCH", "100")
        .fails_with(&["MXCAST_FORCE_ARCH", "80, 86, 87, 89, 90"]);
}
