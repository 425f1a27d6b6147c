//! How many times a call reads its input: rows are added up once, and a GPU needs one launch.

use mxcast_core::Format::{Mxfp8, Nvfp4};
use mxcast_core::job::{Job, Plan};
use mxcast_core::request::{Norm, Request};
use mxcast_core::{Activation, NormKind, Recipe, Tensor};

use crate::request;

/// Whether each pass of a cast of 128 x 128 values adds up the rows. The second list is the same for
/// a GPU that fuses the amax of at most `small` values into the cast.
fn passes(recipe: Recipe, has_norm: bool, small: usize) -> [Vec<bool>; 2] {
    let x = vec![0.0; 128 * 128];
    let [mut data, mut columnwise_data] = [(); 2].map(|()| vec![0_u8; 128 * 128]);
    let [mut scale, mut columnwise_scale] = [[0_u8; 128 * 8]; 2];
    let [mut rstd, mut amax] = [[0.0_f32; 128]; 2];
    let data_shape = [128, recipe.format.data_bytes(128)];
    let (data_len, scale_len) = (128 * data_shape[1], [128 * recipe.format.blocks(128)]);
    let amax_len = [if recipe.row_scaled { 128 } else { 1 }];

    let mut request = request(&x, &[128, 128], recipe);
    let output = &mut request.output;
    [output.data, output.columnwise_data] = [&mut data, &mut columnwise_data]
        .map(|data| Tensor::new_mut(&mut data[..data_len], &data_shape).ok());
    [output.scale, output.columnwise_scale] = [&mut scale, &mut columnwise_scale]
        .map(|scale| Tensor::new_mut(&mut scale[..scale_len[0]], &scale_len).ok());
    output.amax = Tensor::new_mut(&mut amax[..amax_len[0]], &amax_len).ok();
    let (weight, rstd) = (Tensor::new(&x[..128], &[128]), Tensor::new_mut(&mut rstd, &[128]));
    request.norm = has_norm.then(|| Norm::new(NormKind::Rms, weight.unwrap(), rstd.unwrap()));

    let mut plan = Plan::default();
    request.plan(&mut plan).unwrap();
    let reduces = |job: &Job| match job {
        Job::Pass(pass) => Some(pass.source.reduces_rows()),
        _ => None,
    };
    let all: Vec<_> = plan.jobs().filter_map(reduces).collect();
    [all.clone(), plan.fused(small).map_or(all, |job| reduces(&job).into_iter().collect())]
}

#[test]
fn the_first_pass_of_a_norm_adds_up_the_rows() {
    let [mx, mut two_copies] = [Recipe::new(Mxfp8); 2];
    let [own, mut per_row] = [Recipe::new(Nvfp4); 2];
    (two_copies.columnwise, per_row.row_scaled) = (true, true);
    assert_eq!(passes(mx, true, usize::MAX), [[true]; 2]);
    assert_eq!(passes(two_copies, true, usize::MAX), [[true, false]; 2]);
    assert_eq!(passes(own, true, usize::MAX), [[true, false]; 2]);
    assert_eq!(passes(per_row, true, 0), [vec![true, false, false], vec![true]]);
}

#[test]
fn a_gpu_finds_the_amax_of_a_row_or_of_a_small_matrix_in_the_cast() {
    let [own, mut per_row, mut two_copies] = [Recipe::new(Nvfp4); 3];
    (two_copies.columnwise, per_row.row_scaled) = (true, true);
    let count = |recipe, small| passes(recipe, false, small).map(|passes| passes.len());
    assert_eq!(count(own, 128 * 128), [2, 1]);
    assert_eq!(count(own, 128 * 128 - 1), [2, 2]);
    assert_eq!(count(per_row, 0), [2, 1]);
    assert_eq!(count(two_copies, usize::MAX), [2, 2]);
}

#[test]
fn only_factors_are_added_up_in_tiles() {
    let x = vec![0.0; 128 * 128];
    let [mut data, mut scale] = [vec![0_u8; 128 * 128], vec![0; 128 * 4]];
    let mut sums = [0.0_f32; 128];
    let mut recipe = Recipe::new(Mxfp8);
    (recipe.rowwise, recipe.columnwise) = (false, true);
    for has_norm in [false, true] {
        let mut request = request(&x, &[128, 128], recipe);
        request.output.columnwise_data = Tensor::new_mut(&mut data, &[128, 128]).ok();
        request.output.columnwise_scale = Tensor::new_mut(&mut scale, &[128 * 4]).ok();
        let line = || Tensor::new(&x[..128], &[128]).unwrap();
        let sums = Tensor::new_mut(&mut sums, &[128]).unwrap();
        if has_norm {
            request.norm = Some(Norm::new(NormKind::Rms, line(), sums));
        } else {
            request.input.activation = Some(Activation::Relu);
            request.input.grad = Tensor::new(&x, &[128, 128]).ok();
            (request.input.row_factors, request.row_factors_grad) = (Some(line()), Some(sums));
        }
        let mut plan = Plan::default();
        request.plan(&mut plan).unwrap();
        assert_eq!(plan.jobs().count(), 2);
        let fused = plan.with_gradient_fused();
        assert_eq!(fused.map(|pass| pass.source.reduces_rows()), (!has_norm).then_some(true));
    }
}
