//! What the dispatcher costs per warm call, with one thread and with two.
//!
//! Run it with `cargo bench -p mxcast`. It needs no GPU: its kernel is one that does nothing.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use mxcast::backend::{Arguments, Backend, Config, Failure, Kernel};
use mxcast::{Format, Quantize, Quantized, Recipe, Request, Stream, Tensor, bf16};
use mxcast_core::job::Plan;

const SHAPE: [usize; 2] = [128, 128];
/// A sample is far shorter than the scheduler's time slice, so that the median leaves out the samples
/// in which the thread lost its core.
const ROUNDS: usize = 50;
const SAMPLES: usize = 10_001;

struct Idle;

impl Backend for Idle {
    fn build(&self, _: &Config) -> Result<Option<Box<dyn Kernel>>, Failure> {
        Ok(Some(Box::new(|arguments: &Arguments| {
            black_box(arguments);
            Ok(())
        })))
    }

    fn verify(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
enum Work {
    Lookup,
    Validation,
    Call,
}

/// The median nanoseconds of `work`, which takes each of `items` in turn.
fn time<T>(items: &[T], work: impl Fn(&T)) -> f64 {
    let sample = |_| {
        let start = Instant::now();
        (0..ROUNDS).for_each(|_| items.iter().for_each(|item| work(black_box(item))));
        start.elapsed().as_nanos() as f64 / (ROUNDS * items.len()) as f64
    };
    let mut samples: [f64; SAMPLES] = std::array::from_fn(sample);
    samples.sort_by(f64::total_cmp);
    samples[SAMPLES / 2]
}

/// Times `work` over eight configurations, once all threads are warm.
fn measure(work: Work, warm: &Barrier) -> mxcast::Result<f64> {
    let values = vec![bf16::ONE; SHAPE[0] * SHAPE[1]];
    let x = Tensor::new(&values, &SHAPE)?;
    let output = |index: usize| {
        let mut recipe = Recipe::new([Format::Mxfp8, Format::Mxfp8E5m2][index % 2]);
        (recipe.columnwise, recipe.swizzle) = (index & 2 != 0, index & 4 != 0);
        Quantized::zeros(&SHAPE, recipe)
    };
    let mut outputs = (0..8).map(output).collect::<Result<Vec<_>, _>>()?;
    let requests: Vec<_> =
        outputs.iter_mut().map(|q| Quantize::new(x, q.recipe(), q.buffers_mut())).collect();
    let mut jobs = Vec::new();
    for request in &requests {
        // While another thread builds the kernel, the built-in one runs.
        while mxcast::run(request, Stream::DEFAULT)
            .map(|()| mxcast::last_dispatch())?
            .is_none_or(|last| last.backend != "idle")
        {}
        let mut plan = Plan::default();
        request.plan(&mut plan)?;
        jobs.extend(plan.jobs().copied());
    }
    warm.wait();
    Ok(match work {
        Work::Lookup => time(&jobs, |job| assert!(mxcast::has_chosen_on_cpu(job))),
        Work::Validation => time(&requests, |request| {
            let mut plan = Plan::default();
            request.plan(&mut plan).unwrap();
            black_box(&plan);
        }),
        Work::Call => time(&requests, |request| mxcast::run(request, Stream::DEFAULT).unwrap()),
    })
}

fn main() -> mxcast::Result<()> {
    mxcast::register_backend("idle", Idle)?;
    mxcast::set_jit_enabled(true);
    println!("{:<40}{:>10}{:>10}", "ns per call", "1 thread", "2 threads");
    for (name, work) in [
        ("key and cache lookup", Work::Lookup),
        ("validation", Work::Validation),
        ("whole call, to a registered kernel", Work::Call),
    ] {
        print!("{name:<40}");
        for threads in [1, 2] {
            let warm = Barrier::new(threads);
            let slowest = std::thread::scope(|scope| {
                let runs: Vec<_> =
                    (0..threads).map(|_| scope.spawn(|| measure(work, &warm))).collect();
                runs.into_iter()
                    .try_fold(0.0, |slowest, run| run.join().unwrap().map(|ns| ns.max(slowest)))
            })?;
            print!("{slowest:>10.1}");
        }
        println!();
    }
    Ok(())
}
