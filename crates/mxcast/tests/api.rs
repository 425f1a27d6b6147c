//! The owning API, and input that is copied first.

use mxcast::{
    Activate, Activation, Amax, AmaxValue, Buffers, DType, Device, Error, Format, Groups, Input,
    Norm, NormKind, Quantize, Quantized, Recipe, Shapes, Stream, Tensor, bf16, dequantize,
    last_dispatch, quantize, quantize_norm,
};

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.37).sin() * 5.0).collect()
}

fn len(shape: &[usize]) -> usize {
    shape.iter().product()
}

fn both_directions(format: Format) -> Recipe {
    let mut recipe = Recipe::new(format);
    recipe.columnwise = true;
    recipe
}

/// A view of `values` from `first`, which the callers keep within it.
fn strided<'a>(
    values: &'a [f32],
    first: usize,
    shape: &'a [usize],
    strides: &'a [isize],
) -> Tensor<'a> {
    let data = values.as_ptr().wrapping_add(first).cast_mut().cast();
    // SAFETY: every element lies in `values`, and the view is read-only.
    let view =
        unsafe { Tensor::from_raw_parts(data, DType::F32, shape, Some(strides), Device::Cpu) };
    view.unwrap().read_only()
}

#[test]
fn values_that_every_format_holds_come_back_exactly() {
    let grid = [6.0, -4.0, 3.0, 2.0, -1.5, 1.0, 0.5, 0.0];
    let values: Vec<_> = (0..32 * 64).map(|i| bf16::from_f32(grid[(i + i / 64) % 8])).collect();
    for &format in Format::ALL {
        let mut recipe = both_directions(format);
        for rowwise in [true, false] {
            recipe.rowwise = rowwise;
            let q = quantize(Tensor::new(&values, &[2, 16, 64]).unwrap(), recipe).unwrap();
            assert_eq!(q.data().is_empty(), !rowwise);
            assert_eq!(dequantize::<bf16>(&q).unwrap(), values, "{format}");
        }
    }
}

#[test]
fn transposed_and_reversed_input_equals_its_copy() {
    let (memory, shape) = (values(34 * 48), [34, 48]);
    let transposed: Vec<_> = (0..34 * 48).map(|i| memory[i % 48 * 34 + i / 48]).collect();
    let reversed: Vec<_> = memory.iter().rev().copied().collect();
    let cast = |x, grad| {
        let mut input = Input::from(x);
        (input.activation, input.grad) = (Some(Activation::Srelu), Some(grad));
        quantize(input, both_directions(Format::Nvfp4)).unwrap()
    };
    let q = cast(
        strided(&memory, 0, &shape, &[1, 34]),
        strided(&memory, 34 * 48 - 1, &shape, &[-48, -1]),
    );
    let key = last_dispatch().unwrap().key;
    assert_eq!(
        q,
        cast(Tensor::new(&transposed, &shape).unwrap(), Tensor::new(&reversed, &shape).unwrap())
    );
    assert_eq!(key, last_dispatch().unwrap().key);
}

#[test]
fn strided_input_is_validated_before_its_copy_is_allocated() {
    // One value, broadcast to 64 TiB.
    let x = strided(&[1.0], 0, &[1 << 22, 1 << 22], &[0, 0]);
    let mut q = Quantized::zeros(&[1, 32], Format::Mxfp8).unwrap();
    let result = mxcast::run(&Quantize::new(x, Format::Mxfp8, q.buffers_mut()), Stream::DEFAULT);
    assert!(
        matches!(result, Err(Error::Value(text)) if text.starts_with("data has shape [1, 32]"))
    );
}

#[test]
fn a_gated_activation_halves_the_shape() {
    let values = values(4 * 64);
    let mut input = Input::from(Tensor::new(&values, &[2, 2, 64]).unwrap());
    input.activation = Some(Activation::Swiglu);
    assert_eq!(quantize(input, Format::Mxfp8).unwrap().shape(), [2, 2, 32]);
}

#[test]
fn a_group_has_shapes_but_no_owner() {
    let values = values(66 * 32);
    let mut input = Input::from(Tensor::new(&values, &[66, 32]).unwrap());
    input.groups = Some(Groups::uniform(2));
    let shapes = Shapes::of(&input, Format::Nvfp4).unwrap();
    assert_eq!(
        (shapes.data, shapes.scale, shapes.amax),
        (Some([66, 16]), Some([1, 1024]), Some([2]))
    );
    assert!(quantize(input, Format::Nvfp4).unwrap_err().to_string().contains("Shapes::of"));
}

#[test]
fn the_shapes_of_a_group_hold_its_transposed_members() {
    let (values, sizes) = (values(129 * 128), [128_i64]);
    let sizes = Tensor::new(&sizes, &[1]).unwrap();
    // Capacities with an odd number of rows, and of elements.
    for (shape, member, cols_vary) in [
        ([1, 128 * 128], [128, 128], true),
        ([129, 64], [128, 64], false),
        ([129, 3], [128, 3], false),
    ] {
        let mut recipe = both_directions(Format::Mxfp4);
        recipe.rowwise = member[1] % 2 == 0;
        let mut groups = Groups::by_rows(sizes);
        groups.cols = cols_vary.then_some(sizes);
        let view = |shape| Tensor::new(&values[..len(shape)], shape).unwrap();
        let mut input = Input::from(view(&shape));
        input.groups = Some(groups);

        let shapes = Shapes::of(&input, recipe).unwrap();
        let shapes = [shapes.data, shapes.scale, shapes.columnwise_data, shapes.columnwise_scale];
        let mut parts = shapes.map(|shape| shape.map(|shape| (vec![0_u8; len(&shape)], shape)));
        let mut output = Buffers::default();
        [output.data, output.scale, output.columnwise_data, output.columnwise_scale] = parts
            .each_mut()
            .map(|part| part.as_mut().map(|(bytes, shape)| Tensor::new_mut(bytes, shape).unwrap()));
        mxcast::run(&Quantize::new(input, recipe, output), Stream::DEFAULT).unwrap();

        let alone = quantize(view(&member), recipe).unwrap();
        assert!(parts[2].as_ref().unwrap().0.starts_with(alone.columnwise_data()), "{shape:?}");
    }
}

#[test]
fn members_without_elements_may_be_of_any_height() {
    let (rows, cols) = ([1_i64 << 62; 8], [0_i64; 8]);
    let mut groups = Groups::by_rows(Tensor::new(&rows, &[8]).unwrap());
    groups.cols = Some(Tensor::new(&cols, &[8]).unwrap());
    let mut input = Input::from(Tensor::new(&[0.0_f32; 32], &[1, 32]).unwrap());
    input.groups = Some(groups);
    assert_eq!(Shapes::of(&input, Format::Nvfp4).unwrap().amax, Some([8]));
}

#[test]
fn empty_and_illegal_tensors() {
    let q = quantize(Tensor::new::<f32>(&[], &[0, 64]).unwrap(), Format::Nvfp4).unwrap();
    assert_eq!((q.data().len(), q.amax()), (0, &[0.0][..]));
    assert_eq!(dequantize::<f32>(&q).unwrap(), []);

    let odd = quantize(Tensor::new(&[1.0_f32; 7], &[7]).unwrap(), Format::Mxfp4);
    assert!(odd.unwrap_err().to_string().contains("must be even, not 7"));
    assert!(matches!(dequantize::<i32>(&q), Err(Error::Type(_))));
    assert!(Shapes::new(&[usize::MAX, 2], Format::Mxfp8).is_err());
}

#[test]
fn the_key_follows_the_options_and_not_the_shape() {
    let values = values(64 * 64);
    let key = |shape: &[usize], recipe: Recipe| {
        quantize(Tensor::new(&values, shape).unwrap(), recipe).unwrap();
        last_dispatch().unwrap().key
    };
    let plain = Recipe::new(Format::Nvfp4);
    assert_eq!(key(&[64, 64], plain), key(&[2, 2048], plain));
    assert_ne!(key(&[64, 64], plain), key(&[64, 64], both_directions(Format::Nvfp4)));
}

#[test]
fn a_norm_agrees_with_float64_and_casts_what_it_would_store() {
    let (x, weight, bias) = (values(6 * 64), values(65), values(66));
    let (weight, bias) = (&weight[1..], &bias[2..]);
    let [w, b] = [weight, bias].map(|each| Tensor::new(each, &[64]).unwrap());
    for &kind in NormKind::ALL {
        let input = Tensor::new(&x, &[2, 3, 64]).unwrap();
        let result = quantize_norm(input, kind, w, Some(b), 0.5, Format::Nvfp4).unwrap();
        let is_layer = kind == NormKind::Layer;
        assert_eq!((result.rstd.len(), result.mean.len()), (6, if is_layer { 6 } else { 0 }));

        let mut stored = Vec::new();
        for (index, row) in x.chunks(64).enumerate() {
            let average =
                |f: &dyn Fn(f64) -> f64| row.iter().map(|&x| f(x.into())).sum::<f64>() / 64.0;
            let mean = if is_layer { average(&|x| x) } else { 0.0 };
            let rstd = (average(&|x| (x - mean).powi(2)) + 0.5).powf(-0.5);
            let found = (result.mean.get(index).copied().unwrap_or(0.0), result.rstd[index]);
            assert!(
                (f64::from(found.0) - mean).abs() < 1e-6
                    && (f64::from(found.1) - rstd).abs() < 1e-6
            );
            stored.extend((0..64).map(|i| (row[i] - found.0) * found.1 * weight[i] + bias[i]));
        }
        assert_eq!(
            result.q,
            quantize(Tensor::new(&stored, &[2, 3, 64]).unwrap(), Format::Nvfp4).unwrap()
        );
    }
}

#[test]
fn a_norm_of_nothing_and_of_the_wrong_weight() {
    let weight = Tensor::new(&[1.0_f32; 32], &[32]).unwrap();
    let norm = |values, shape| {
        let x = Tensor::new::<f32>(values, shape).unwrap();
        quantize_norm(x, NormKind::Layer, weight, None, 1e-6, Format::Mxfp8)
    };
    assert_eq!(norm(&[], &[0, 32]).unwrap().rstd, []);
    assert!(norm(&[], &[5, 0]).unwrap_err().to_string().contains("at least one column"));
    assert!(
        norm(&[1.0; 64], &[1, 64]).unwrap_err().to_string().starts_with("weight has shape [32]")
    );
}

#[test]
fn a_transposed_residual_is_copied_first() {
    let (x, memory, shape) = (values(4 * 32), values(5 * 32), [4, 32]);
    let (mut sum, mut rstd) = (vec![0.0_f32; 4 * 32], [0.0_f32; 4]);
    let weight = Tensor::new(&[1.0_f32; 32], &[32]).unwrap();
    let mut norm = Norm::new(NormKind::Rms, weight, Tensor::new_mut(&mut rstd, &[4]).unwrap());
    norm.residual = Some(strided(&memory, 0, &shape, &[1, 5]));
    norm.residual_out = Tensor::new_mut(&mut sum, &shape).ok();
    let mut request = Activate::new(Tensor::new(&x, &shape).unwrap(), None);
    request.norm = Some(norm);
    mxcast::run(&request, Stream::DEFAULT).unwrap();
    assert!((0..4 * 32).all(|i| sum[i] == x[i] + memory[i % 32 * 5 + i / 32]));
}

#[test]
fn members_of_any_size_have_exactly_the_scales_of_their_own_casts() {
    let (values, sizes) = (values(140 * 64), [130_i32, 0, 6]);
    let mut groups = Groups::by_rows(Tensor::new(&sizes, &[3]).unwrap());
    groups.align = 2;
    let mut input = Input::from(Tensor::new(&values, &[140, 64]).unwrap());
    input.groups = Some(groups);
    let recipe = both_directions(Format::Mxfp4);
    let shapes = Shapes::of(&input, recipe).unwrap();
    let all = [shapes.data, shapes.scale, shapes.columnwise_data, shapes.columnwise_scale];
    let mut parts = all.map(|shape| shape.map(|shape| (vec![0_u8; len(&shape)], shape)).unwrap());
    let mut output = Buffers::default();
    [output.data, output.scale, output.columnwise_data, output.columnwise_scale] =
        parts.each_mut().map(|(bytes, shape)| Tensor::new_mut(bytes, shape).ok());
    mxcast::run(&Quantize::new(input, recipe, output), Stream::DEFAULT).unwrap();

    let [first, last] = [(0, [130, 64]), (130, [6, 64])].map(|(row, shape)| {
        quantize(Tensor::new(&values[row * 64..][..len(&shape)], &shape).unwrap(), recipe).unwrap()
    });
    assert_eq!(parts[1].0, [first.scale(), last.scale()].concat());
    assert_eq!(parts[3].0, [first.columnwise_scale(), last.columnwise_scale()].concat());

    // SAFETY: the sizes are never read, since they are not on the CPU.
    let on_gpu =
        unsafe { Tensor::from_raw_parts(64 as _, DType::I32, &[3], None, Device::Cuda(0)) };
    groups.rows = on_gpu.ok();
    input.groups = Some(groups);
    assert_eq!(Shapes::of(&input, recipe).unwrap().scale, Some([1, 4 * 128 * 4]));
}

#[test]
fn a_transposed_copy_without_padding_is_the_cast_of_the_transpose() {
    let values = values(64 * 96);
    let transposed: Vec<_> = (0..96 * 64).map(|i| values[i % 64 * 96 + i / 64]).collect();
    let mut recipe = Recipe::new(Format::Mxfp8);
    recipe.pad_scales = false;
    let expected = quantize(Tensor::new(&transposed, &[96, 64]).unwrap(), recipe).unwrap();
    (recipe.columnwise, recipe.transpose) = (true, true);
    let q = quantize(Tensor::new(&values, &[64, 96]).unwrap(), recipe).unwrap();
    assert_eq!(q.shapes().columnwise_scale, Some([96, 2]));
    assert_eq!((q.columnwise_data(), q.columnwise_scale()), (expected.data(), expected.scale()));
}

#[test]
fn a_global_scale_and_a_weighted_search() {
    let (values, importance) = (values(8 * 32), [[0.0_f32, 1.0]; 16].concat());
    let x = Tensor::new(&values, &[8, 32]).unwrap();
    // The squared error of the odd columns.
    let error = |search, importance| {
        let mut recipe = Recipe::new(Format::Nvfp4);
        recipe.search = search;
        let mut q = Quantized::zeros(&[8, 32], recipe).unwrap();
        let mut request = Quantize::new(x, recipe, q.buffers_mut());
        (request.amax, request.importance) =
            (Amax::GlobalScale(AmaxValue::Number(256.0)), importance);
        mxcast::run(&request, Stream::DEFAULT).unwrap();
        assert_eq!(q.amax(), [2688.0 / 256.0]);
        let errors =
            dequantize::<f32>(&q).unwrap().into_iter().zip(&values).map(|(a, b)| (a - b).powi(2));
        errors.skip(1).step_by(2).sum::<f32>()
    };
    let weighted = error(true, Tensor::new(&importance, &[32]).ok());
    assert!(weighted < error(true, None) && weighted < error(false, None));
}
