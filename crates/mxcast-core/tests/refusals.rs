//! A bad request is refused while it is planned, which writes nothing, in words that name the
//! argument or the two options.

use mxcast_core::Format::{Mxfp4, Mxfp8, Nvfp4};
use mxcast_core::job::Plan;
use mxcast_core::request::{
    Amax, AmaxValue, Buffers, ComputeAmax, DBias, Dequantize, Groups, Norm, Quantize, Request, Rng,
};
use mxcast_core::{
    Activation, DType, Device, ErrorMetric, NormKind, Recipe, ScaleRounding, ScaleType, Tensor,
};

/// A tensor on `device` in address space that nothing maps, so that any access to it is fatal.
/// Those of different `slot`s do not overlap.
fn phantom(slot: usize, dtype: DType, shape: &'static [usize], device: Device) -> Tensor<'static> {
    // SAFETY: these tests never run a job, nor plan with sizes that the host must read.
    unsafe { Tensor::from_raw_parts((slot << 56) as *mut _, dtype, shape, None, device) }.unwrap()
}

fn tensor(slot: usize, dtype: DType, shape: &'static [usize]) -> Tensor<'static> {
    phantom(slot, dtype, shape, Device::Cuda(0))
}

/// The complaint about an NVFP4 cast of 128 x 128 values both ways, which is legal until `spoil`.
#[track_caller]
fn complaint(spoil: impl FnOnce(&mut Quantize)) -> String {
    let mut output = Buffers::default();
    [output.data, output.columnwise_data] = [2, 3].map(|i| Some(tensor(i, DType::U8, &[128, 64])));
    [output.scale, output.columnwise_scale] = [4, 5].map(|i| Some(tensor(i, DType::U8, &[128, 8])));
    [output.amax, output.columnwise_amax] = [6, 7].map(|i| Some(tensor(i, DType::F32, &[1])));
    let mut request = Quantize::new(tensor(1, DType::BF16, &[128, 128]), Nvfp4, output);
    request.recipe.columnwise = true;
    request.plan(&mut Plan::default()).unwrap();
    spoil(&mut request);
    request.plan(&mut Plan::default()).expect_err("it should be refused").to_string()
}

type Setting = (&'static str, fn(&mut Quantize));

const MXFP4: Setting = ("mxfp4", |q| q.recipe.format = Mxfp4);
const NVFP4: Setting = ("nvfp4", |_| {});
const NO_ROWS: Setting = ("rowwise=false", |q| q.recipe.rowwise = false);
const NO_COLUMNS: Setting = ("columnwise=false", |q| q.recipe.columnwise = false);
const BLOCK_2D: Setting = ("block_2d", |q| q.recipe.block_2d = true);
const ROW_SCALED: Setting = ("row_scaled", |q| q.recipe.row_scaled = true);
const HADAMARD: Setting = ("hadamard", |q| q.recipe.hadamard = Some(0));
const SEARCH: Setting = ("four_over_six", |q| q.recipe.four_over_six = Some(ErrorMetric::Mae));
const NO_SEARCH: Setting = ("four_over_six off", |_| {});
const BOUND: Setting = ("scale_bound", |q| q.recipe.scale_bound = Some(256));
const UE5M3: Setting = ("ue5m3", |q| q.recipe.scale_type = Some(ScaleType::UE5M3));
const E8M0: Setting = ("e8m0", |q| q.recipe.scale_type = Some(ScaleType::E8M0));
const FLOOR: Setting = ("scale_rounding", |q| q.recipe.scale_rounding = Some(ScaleRounding::Floor));
const RNG: Setting = ("rng", |q| q.rng = Some(Rng::Numbers(1, 2)));
const NOOP: Setting = ("noop", |q| q.noop = Some(tensor(8, DType::F32, &[1])));
const GELU: Setting = ("activation", |q| q.input.activation = Some(Activation::Gelu));
const NO_ACTIVATION: Setting = ("no activation", |_| {});
const GRAD: Setting = ("grad", |q| q.input.grad = Some(tensor(9, DType::BF16, &[128, 128])));
const AMAX: Setting =
    ("amax", |q| q.amax = Amax::Given { rowwise: AmaxValue::Number(1.0), columnwise: None });
const DBIAS: Setting = ("dbias", |q| {
    q.dbias = Some(DBias::new(tensor(10, DType::BF16, &[128]), tensor(11, DType::F32, &[1, 128])))
});
const BEST_SCALE: Setting = ("search", |q| q.recipe.search = true);
const NO_BEST_SCALE: Setting = ("search=false", |_| {});
const IMPORTANCE: Setting = ("importance", |q| q.importance = Some(tensor(12, DType::F32, &[128])));
const SEARCH_OF_COLUMNS: Setting =
    ("rowwise=false", |q| (q.recipe.search, q.recipe.rowwise) = (true, false));
const MXFP8: Setting = ("mxfp8", |q| q.recipe.format = Mxfp8);
const TRANSPOSE: Setting = ("transpose", |q| q.recipe.transpose = true);
const SWIZZLE: Setting = ("swizzle", |q| q.recipe.swizzle = true);
const UNPADDED: Setting = ("pad_scales=false", |q| q.recipe.pad_scales = false);
const GAIN: Setting = ("global_scale", |q| q.amax = Amax::GlobalScale(AmaxValue::Number(2.0)));
const INTERLEAVE: Setting = ("gate_interleave", |q| q.input.gate_interleave = 32);
const FACTORS: Setting =
    ("row_factors", |q| q.input.row_factors = Some(tensor(13, DType::F16, &[128])));
const GROUPS: Setting = ("group_sizes", |q| q.input.groups = Some(Groups::uniform(1)));
const WIDTHS: Setting = ("group_columns", |q| {
    let groups = q.input.groups.get_or_insert(Groups::uniform(1));
    groups.cols = Some(tensor(14, DType::I32, &[1]));
});
const RAGGED: Setting = ("group_align", |q| {
    let groups = q.input.groups.get_or_insert(Groups::uniform(1));
    (groups.rows, groups.align) = (Some(tensor(15, DType::I64, &[1])), 2);
});
const NORM: Setting = ("norm", |q| {
    let [weight, rstd] = [16, 17].map(|slot| tensor(slot, DType::F32, &[128]));
    q.norm = Some(Norm::new(NormKind::Rms, weight, rstd));
});

/// The RMSNorm that this adds to `request`.
fn norm<'r, 'a>(request: &'r mut Quantize<'a>) -> &'r mut Norm<'a> {
    NORM.1(request);
    request.norm.as_mut().unwrap()
}

/// The ragged group that this adds to `request`.
fn ragged<'r, 'a>(request: &'r mut Quantize<'a>) -> &'r mut Groups<'a> {
    RAGGED.1(request);
    request.input.groups.as_mut().unwrap()
}

fn matrix(slot: usize) -> Option<Tensor<'static>> {
    Some(tensor(slot, DType::BF16, &[128, 128]))
}

#[test]
fn options_that_exclude_each_other() {
    let clashes: [(Setting, &[Setting]); 17] = [
        (MXFP4, &[ROW_SCALED, HADAMARD, SEARCH, BOUND, UE5M3, RNG]),
        (NVFP4, &[E8M0, FLOOR]),
        (NO_COLUMNS, &[NO_ROWS, HADAMARD]),
        (SEARCH, &[RNG, UE5M3]),
        (BOUND, &[NO_SEARCH, UE5M3]),
        (ROW_SCALED, &[BLOCK_2D, HADAMARD, AMAX]),
        (HADAMARD, &[AMAX]),
        (NOOP, &[GELU, DBIAS]),
        (GRAD, &[NO_ACTIVATION]),
        (NORM, &[GELU, FACTORS, GROUPS, NOOP]),
        (BEST_SCALE, &[MXFP8, SEARCH, RNG, BLOCK_2D]),
        (IMPORTANCE, &[NO_BEST_SCALE, SEARCH_OF_COLUMNS]),
        (GAIN, &[ROW_SCALED, HADAMARD, MXFP4]),
        (TRANSPOSE, &[NO_COLUMNS]),
        (UNPADDED, &[SWIZZLE, GROUPS]),
        (INTERLEAVE, &[GELU]),
        (WIDTHS, &[FACTORS, RAGGED]),
    ];
    for ((first, set_first), others) in clashes {
        for (second, set_second) in others {
            let text = complaint(|request| {
                set_first(request);
                set_second(request);
            });
            let (named, _reason) = text.split_once(": ").unwrap();
            let parts = [first, " cannot be combined with ", second];
            assert!(parts.iter().all(|part| named.contains(part)), "{first}, {second}: {text}");
        }
    }
}

#[test]
fn wrong_arguments() {
    let mistakes: [Setting; 18] = [
        ("x has dtype int32", |q| q.input.x = tensor(1, DType::I32, &[128, 128])),
        ("x has shape [128, 128]: its data pointer", |q| {
            q.input.x = tensor(0, DType::BF16, &[128, 128])
        }),
        ("the tensor has shape [128, 127]", |q| q.input.x = tensor(1, DType::BF16, &[128, 127])),
        ("data has shape [128, 64]: rowwise mxfp8", |q| q.recipe.format = Mxfp8),
        ("data has dtype float16", |q| q.output.data = Some(tensor(2, DType::F16, &[128, 32]))),
        ("data is read-only", |q| q.output.data = q.output.data.map(Tensor::read_only)),
        ("data is in the same memory as x", |q| {
            q.output.data = Some(tensor(1, DType::U8, &[128, 64]))
        }),
        ("scale is on cuda:1: x is on cuda:0", |q| {
            q.output.scale = Some(phantom(4, DType::U8, &[128, 8], Device::Cuda(1)))
        }),
        ("scale has shape [128, 7]", |q| q.output.scale = Some(tensor(4, DType::U8, &[128, 7]))),
        ("scale has dtype float32", |q| q.output.scale = Some(tensor(4, DType::F32, &[128, 8]))),
        ("columnwise_scale is missing", |q| q.output.columnwise_scale = None),
        ("amax is missing", |q| q.output.amax = None),
        ("amax has dtype bfloat16", |q| q.output.amax = Some(tensor(6, DType::BF16, &[1]))),
        ("amax has shape [1]: it must have 128", ROW_SCALED.1),
        ("rng has shape [1]", |q| q.rng = Some(Rng::Tensor(tensor(8, DType::I64, &[1])))),
        ("grad has dtype float16", |q| {
            GELU.1(q);
            q.input.grad = Some(tensor(9, DType::F16, &[128, 128]));
        }),
        ("workspace has shape [64]", |q| {
            q.dbias = Some(DBias::new(tensor(8, DType::BF16, &[128]), tensor(9, DType::F32, &[64])))
        }),
        ("the length of group_sizes is 0", |q| q.input.groups = Some(Groups::uniform(0))),
    ];
    begin_as_named(&mistakes);
}

#[track_caller]
fn begin_as_named(mistakes: &[Setting]) {
    for &(start, spoil) in mistakes {
        let text = complaint(spoil);
        assert!(text.starts_with(start), "{text:?} should start with {start:?}");
    }
}

#[test]
fn wrong_norms() {
    begin_as_named(&[
        ("weight has shape [64]", |q| norm(q).weight = tensor(16, DType::F32, &[64])),
        ("weight has dtype int32", |q| norm(q).weight = tensor(16, DType::I32, &[128])),
        ("bias has dtype float16", |q| norm(q).bias = Some(tensor(18, DType::F16, &[128]))),
        ("rstd has dtype bfloat16", |q| norm(q).rstd = tensor(17, DType::BF16, &[128])),
        ("rstd has shape [1]", |q| norm(q).rstd = tensor(17, DType::F32, &[1])),
        ("rstd is in the same memory as weight", |q| norm(q).rstd = tensor(16, DType::F32, &[128])),
        ("mean is missing", |q| norm(q).kind = NormKind::Layer),
        ("mean cannot be combined", |q| norm(q).mean = Some(tensor(18, DType::F32, &[128]))),
        ("eps is -1", |q| norm(q).eps = -1.0),
        ("eps is NaN", |q| norm(q).eps = f32::NAN),
        ("residual_out is missing", |q| norm(q).residual = matrix(18)),
        ("residual is missing", |q| norm(q).residual_out = matrix(18)),
        ("residual_out is in the same memory as x", |q| {
            let norm = norm(q);
            (norm.residual, norm.residual_out) = (matrix(18), matrix(1));
        }),
        ("residual has dtype float16", |q| {
            let (norm, other) = (norm(q), tensor(18, DType::F16, &[128, 128]));
            (norm.residual, norm.residual_out) = (Some(other), matrix(19));
        }),
        ("residual_out has shape [64, 256]", |q| {
            let (norm, other) = (norm(q), tensor(19, DType::BF16, &[64, 256]));
            (norm.residual, norm.residual_out) = (matrix(18), Some(other));
        }),
        ("x has shape [128, 0]", |q| {
            NORM.1(q);
            q.input.x = tensor(1, DType::BF16, &[128, 0]);
        }),
    ]);
}

#[test]
fn wrong_factors_gains_and_groups() {
    begin_as_named(&[
        ("row_factors has shape [1]", |q| q.input.row_factors = Some(tensor(13, DType::F32, &[1]))),
        ("grad is missing", |q| q.row_factors_grad = Some(tensor(18, DType::F32, &[128]))),
        ("row_factors is missing", |q| {
            [GELU, GRAD].iter().for_each(|(_, set)| set(q));
            q.row_factors_grad = Some(tensor(18, DType::F32, &[128]));
        }),
        ("gate_interleave is 16", |q| {
            (q.input.activation, q.input.gate_interleave) = (Some(Activation::Swiglu), 16);
        }),
        ("gate_interleave is 96", |q| {
            (q.input.activation, q.input.gate_interleave) = (Some(Activation::Swiglu), 96);
        }),
        ("global_scale is 0", |q| q.amax = Amax::GlobalScale(AmaxValue::Number(0.0))),
        ("global_scale is inf", |q| q.amax = Amax::GlobalScale(AmaxValue::Number(f32::INFINITY))),
        ("the output's amax is in the same memory as global_scale", |q| {
            q.amax = Amax::GlobalScale(AmaxValue::Tensor(q.output.amax.unwrap()));
        }),
        ("importance has shape [1]", |q| {
            (q.recipe.search, q.importance) = (true, Some(tensor(12, DType::F32, &[1])));
        }),
        ("group_align is 0", |q| ragged(q).align = 0),
        ("group_align is 3: columnwise nvfp4", |q| ragged(q).align = 3),
        ("group_align is 2: hadamard", |q| [RAGGED, HADAMARD].iter().for_each(|(_, set)| set(q))),
        ("scale is 1024 bytes: with group_sizes on a GPU, the worst case needs 2048", |q| {
            let groups = ragged(q);
            (groups.count, groups.rows) = (2, Some(tensor(15, DType::I64, &[2])));
        }),
    ]);
}

#[test]
fn a_rotated_amax_cannot_share_the_place_of_the_plain_one() {
    let amax = Some(tensor(2, DType::F32, &[1]));
    let mut request = ComputeAmax::new(tensor(1, DType::BF16, &[128, 128]), amax);
    request.columnwise_amax = amax;
    request.plan(&mut Plan::default()).unwrap();
    request.hadamard = Some(0);
    let text = request.plan(&mut Plan::default()).unwrap_err().to_string();
    assert!(text.starts_with("columnwise_amax is in the same memory as amax"), "{text}");
}

#[test]
fn row_scaled_values_are_not_decoded_without_their_amaxes() {
    let mut input = Buffers::default();
    [input.data, input.columnwise_data] = [Some(tensor(1, DType::U8, &[128, 64])); 2];
    [input.scale, input.columnwise_scale] = [Some(tensor(2, DType::U8, &[128, 8])); 2];
    let amaxes = Some(tensor(3, DType::F32, &[128]));
    for (rowwise, missing) in [(true, "amax is missing"), (false, "columnwise_amax is missing")] {
        let mut recipe = Recipe::new(Nvfp4);
        (recipe.rowwise, recipe.columnwise, recipe.row_scaled) = (rowwise, true, true);
        let mut request = Dequantize::new(input, recipe, tensor(4, DType::F32, &[128, 128]));
        [request.input.amax, request.input.columnwise_amax] = [amaxes; 2];
        request.plan(&mut Plan::default()).unwrap();
        *if rowwise { &mut request.input.amax } else { &mut request.input.columnwise_amax } = None;
        let text = request.plan(&mut Plan::default()).unwrap_err().to_string();
        assert!(text.starts_with(missing), "{text}");
    }
}

#[test]
fn a_front_end_renames_arguments_but_no_other_word() {
    let spell = |x, data| {
        let mut output = Buffers::default();
        (output.data, output.scale) = (Some(data), Some(tensor(3, DType::U8, &[1, 1])));
        let refusal = Quantize::new(x, Mxfp8, output).plan(&mut Plan::default()).unwrap_err();
        refusal.spell(|name| ["x", "data"].contains(&name).then(|| name.to_uppercase())).to_string()
    };
    let x = tensor(1, DType::F32, &[1, 32]);
    assert_eq!(
        spell(x, tensor(1, DType::U8, &[1, 32])),
        "DATA is in the same memory as X: an output must not overlap another argument"
    );
    assert_eq!(
        spell(x, tensor(2, DType::U8, &[1, 8])),
        "DATA has shape [1, 8]: rowwise mxfp8 data of 1 x 32 values is [1, 32] of uint8"
    );
}

/// Releases have allocated and stored the scales of this group with this length.
#[test]
fn spare_columns_of_a_group_need_no_padded_scales() {
    let split = mxcast_core::groups::Split::new(1, None, Some(()));
    let extent = mxcast_core::groups::Extent { rows: 128, cols: 200, split: Some(split) };
    assert_eq!(extent.scale_bytes(Mxfp8, mxcast_core::Direction::Rowwise), 800);
}

#[test]
fn a_group_of_no_members_has_a_workspace_shape_before_it_is_refused() {
    let mut input = mxcast_core::request::Input::from(tensor(1, DType::BF16, &[128, 64]));
    input.groups = Some(Groups::uniform(0));
    assert_eq!(input.dbias_workspace_shape(), [1, 64]);
}
