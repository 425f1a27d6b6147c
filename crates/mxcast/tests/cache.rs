//! The cache of a GPU's built-in kernels.

use std::process::Command;
use std::sync::Barrier;
use std::{env, fs, thread};

use mxcast::{ComputeAmax, DType, Device, Stream, Tensor};

/// Takes an amax, which needs two kernels. A fake GPU's memory is the host's.
fn take_amax() {
    let (mut values, mut amax) = (vec![-3.0_f32; 64], [0.0_f32]);
    let on_gpu = |memory: &mut [f32], shape| {
        // SAFETY: the memory outlives the call, which a fake GPU finishes before it returns.
        unsafe {
            Tensor::from_raw_parts(
                memory.as_mut_ptr().cast(),
                DType::F32,
                shape,
                None,
                Device::Cuda(0),
            )
        }
        .unwrap()
    };
    let request = ComputeAmax::new(on_gpu(&mut values, &[64]), Some(on_gpu(&mut amax, &[1])));
    mxcast::run(&request, Stream::DEFAULT).unwrap();
    assert_eq!(amax, [3.0]);
}

/// It runs itself again, on a fake GPU.
#[test]
fn threads_that_miss_together_build_each_kernel_once() {
    if env::var_os("FAKE_CUDA_LOG").is_some() {
        let start = Barrier::new(8);
        return thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (start.wait(), take_amax()));
            }
        });
    }
    let log = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache.log");
    fs::write(log, "").unwrap();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake-cuda/run"))
        .arg(env::current_exe().unwrap())
        .envs([("FAKE_CUDA_DEVICES", "90"), ("FAKE_CUDA_LOG", log)])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let events = fs::read_to_string(log).unwrap();
    let count = |event| events.lines().filter(|line| line.starts_with(event)).count();
    assert_eq!((count("load"), count("launch")), (2, 16), "{events}");
}
