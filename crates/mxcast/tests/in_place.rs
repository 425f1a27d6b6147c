//! A residual that is updated in place is added exactly once, whatever a registered kernel does.

use mxcast::backend::{
    Argument, Failure, OperationBackend, OperationConfig, OperationKernel, Outcome,
};
use mxcast::{Format, Norm, NormKind, Quantize, Quantized, Recipe, Stream, Tensor, last_dispatch};

const SHAPE: [usize; 2] = [32, 64];
const LEN: usize = SHAPE[0] * SHAPE[1];

/// A backend whose kernels scribble on the amax, if they are to write one, and end in this way.
struct GivesUp(Result<Outcome, Failure>);

impl OperationBackend for GivesUp {
    fn build(&self, config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        let end = self.0.clone();
        let amax =
            config.option("track_amax").and(config.position("amax")).filter(|_| end.is_err());
        Ok(Some(Box::new(move |arguments: &[Argument]| {
            if let Some(amax) = amax.and_then(|place| arguments[place].tensor()) {
                // SAFETY: the amax is one float32 on the CPU, which the kernel may write.
                unsafe { *amax.data.cast::<f32>() = 1e9 };
            }
            end.clone()
        })))
    }

    fn verify(&self) -> bool {
        false
    }
}

/// Casts the norm of `x + residual`, and returns all that was written.
fn step(recipe: Recipe) -> (mxcast::Result<()>, Quantized, Vec<f32>, [f32; 1]) {
    let x: Vec<_> = (0..LEN).map(|i| (i as f32).sin()).collect();
    let (weight, mut residual) = (vec![1.5_f32; SHAPE[1]], vec![2.0_f32; LEN]);
    let (mut rstd, mut amax) = ([0.0_f32; SHAPE[0]], [0.0_f32]);
    let mut q = Quantized::zeros(&SHAPE, recipe).unwrap();

    let weight = Tensor::new(&weight, &SHAPE[1..]).unwrap();
    let mut norm =
        Norm::new(NormKind::Rms, weight, Tensor::new_mut(&mut rstd, &SHAPE[..1]).unwrap());
    norm.residual = Tensor::new_mut(&mut residual, &SHAPE).ok();
    norm.residual_out = norm.residual;
    let mut request = Quantize::new(Tensor::new(&x, &SHAPE).unwrap(), recipe, q.buffers_mut());
    request.norm = Some(norm);
    request.output.amax = request.output.amax.or(Tensor::new_mut(&mut amax, &[1]).ok());
    (mxcast::run(&request, Stream::DEFAULT), q, residual, amax)
}

/// The backends and the switch belong to the process, so the cases take turns in one test.
#[test]
fn a_kernel_that_gives_up_never_has_the_residual_added_twice() {
    // In all but the first, a built-in job has updated the residual before the kernel runs.
    let mut recipes = [Format::Mxfp8, Format::Mxfp8, Format::Nvfp4, Format::Nvfp4].map(Recipe::new);
    (recipes[1].columnwise, recipes[3].row_scaled) = (true, true);
    for (case, recipe) in recipes.into_iter().enumerate() {
        mxcast::set_jit_enabled(false);
        let (result, q, residual, amax) = step(recipe);
        result.unwrap();
        assert_eq!(residual[1], 2.0 + 1.0_f32.sin());
        let expected = (q, residual, amax);

        mxcast::set_jit_enabled(true);
        for (end, reason) in
            [(Ok(Outcome::Declined), "declined this call"), (Err(Failure::new("broke")), "broke")]
        {
            mxcast::register_operation_backend("mine", GivesUp(end.clone())).unwrap();
            let (result, q, residual, amax) = step(recipe);
            if case == 0 && end.is_err() {
                let message = result.unwrap_err().to_string();
                assert!(
                    message.contains("broke") && message.contains("cannot be redone"),
                    "{message}"
                );
                // The kernel is retired, so the next call is the built-in one's.
                assert!(matches!(step(recipe), (Ok(()), q, ..) if q == expected.0));
                continue;
            }
            result.unwrap();
            assert!(last_dispatch().unwrap().reason.contains(reason), "{:?}", last_dispatch());
            assert!((q, residual, amax) == expected, "{recipe:?} after a kernel that {reason}");
        }

        mxcast::register_operation_backend("mine", GivesUp(Ok(Outcome::Declined))).unwrap();
        let _selection = mxcast::use_backend("mine").unwrap();
        let (result, _, residual, _) = step(recipe);
        let warns = result.unwrap_err().to_string().contains("the residual has been updated");
        assert_eq!((warns, residual[1] != 2.0), (case > 0, case > 0));
    }
}
