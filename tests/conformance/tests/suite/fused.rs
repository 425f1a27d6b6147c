//! Activations, forward and backward, and dbias.

use mxcast::Activation::{self, *};
use mxcast::ActivationParameters;
use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast_conformance::{AmaxMode, Case, Cast, Chooser, Source, check, pairwise};
use mxcast_core::Float::{self, BF16};

use crate::unquantized::activate;
use crate::{BOTH, DIRECTIONS, ROWWISE, recipe};

/// Constants under which normal inputs reach the clamps and the bends.
fn tight_parameters() -> ActivationParameters {
    let mut tight = ActivationParameters::default();
    (tight.limit, tight.alpha, tight.offset) = (1.25, 1.3, 0.5);
    (tight.beta1, tight.beta2) = (1.5, 0.8);
    tight
}

/// Both passes of `activation`, each into an MX format, NVFP4 and unquantized values.
fn into_every_epilogue(activation: Activation) {
    let choose = &mut Chooser::new(activation.name());
    let mut cases = Vec::new();
    for backward in [false, true] {
        let source = |choose: &mut Chooser, parameters| Source {
            activation: Some(activation),
            parameters,
            backward,
            dbias: backward && choose.flag(),
            ..Source::kind(choose.one(Float::ALL), choose.one(&[false, false, true]))
        };
        let mx = choose.one(&[Mxfp8, Mxfp8, Mxfp8E5m2, Mxfp4]);
        for (format, parameters) in [(mx, tight_parameters()), (Nvfp4, Default::default())] {
            let recipe = recipe(format, choose.one(DIRECTIONS), choose.flag());
            // Computing NVFP4's amax takes another kernel, so most casts are given one.
            let other =
                if format.has_tensor_scale() { AmaxMode::Number(9.0) } else { AmaxMode::Absent };
            let amax = choose.one(&[AmaxMode::Compute, other, other]);
            let cast = Cast { amax, ..Cast::new(source(choose, parameters), recipe) };
            cases.extend(cast.variations().into_iter().map(Case::from));
        }
        let source = source(choose, tight_parameters());
        cases.extend(activate(&source, Some(choose.one(Float::ALL)), choose.flag()));
    }
    check(cases);
}

macro_rules! activations {
    ($($name:ident = $activation:ident),+) => {
        tests! { into_every_epilogue: $($name($activation);)+ }

        #[test]
        fn every_activation_has_a_test() {
            assert_eq!(Activation::ALL, [$($activation),+]);
        }
    };
}

activations!(
    relu = Relu,
    srelu = Srelu,
    silu = Silu,
    qgelu = Qgelu,
    gelu = Gelu,
    glu = Glu,
    reglu = Reglu,
    sreglu = Sreglu,
    swiglu = Swiglu,
    qgeglu = Qgeglu,
    geglu = Geglu,
    clamped_swiglu = ClampedSwiglu,
    situglu = Situglu
);

#[test]
fn dbias_of_a_plain_gradient() {
    let casts = pairwise(|choose| {
        let recipe = recipe(choose.one(&[Mxfp8, Nvfp4]), choose.one(DIRECTIONS), false);
        let source = Source::kind(choose.one(&[BF16, Float::F32]), choose.flag());
        Some(Cast::new(Source { dbias: true, ..source }, recipe))
    });
    check(casts.into_iter().flat_map(Cast::variations));
}

#[test]
fn dbias_alone() {
    let sources =
        [(BF16, false), (Float::F16, true)].map(|(dtype, grouped)| Source::kind(dtype, grouped));
    check(sources.into_iter().flat_map(|s| activate(&Source { dbias: true, ..s }, None, false)));
}

#[test]
fn dbias_of_tall_and_empty_matrices() {
    check([(5000, 40), (0, 40)].map(|(rows, cols)| {
        Cast::new(Source { dbias: true, ..Source::new(rows, cols, BF16) }, Mxfp8)
    }));
}

/// The backward pass of a mixture of experts: everything at once.
fn epilogue(activation: Activation, format: Format) {
    check([false, true].into_iter().flat_map(|grouped| {
        let (activation, plain) = (Some(activation), Source::kind(BF16, grouped));
        let source = Source { activation, backward: true, dbias: true, ..plain };
        Cast { amax: AmaxMode::Compute, ..Cast::new(source, recipe(format, BOTH, true)) }
            .variations()
    }));
}

tests! { epilogue:
    epilogue_mxfp8(Swiglu, Mxfp8);
    epilogue_nvfp4(Reglu, Nvfp4);
}

#[test]
fn activations_under_the_nvfp4_recipe() {
    let cast = |activation, backward, recipe| {
        let source = Source { activation: Some(activation), backward, ..Source::kind(BF16, false) };
        Cast::new(source, recipe)
    };
    let mut rotated = cast(Reglu, true, recipe(Nvfp4, BOTH, false));
    (rotated.recipe.hadamard, rotated.rng) = (Some(0x1234), Some([0, 0]));
    let mut square = cast(Sreglu, true, recipe(Nvfp4, BOTH, true));
    square.recipe.block_2d = true;
    let mut row_scaled = cast(Reglu, false, recipe(Nvfp4, ROWWISE, false));
    row_scaled.recipe.row_scaled = true;
    check([rotated, square, row_scaled].into_iter().flat_map(Cast::variations));
}
