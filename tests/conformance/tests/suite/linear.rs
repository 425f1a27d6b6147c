//! Products with quantized weights, against a float64 product of the decoded values.
//!
//! A GPU picks its kernel by the number of tokens, by whether rows are whole aligned tiles, and by
//! whether so few outputs call for splitting K. Each configuration meets all of those. Tests named
//! `small_*` are light enough for the fake GPU.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast::{DType, Device, Recipe, ScaleType};
use mxcast_conformance::{
    Case, Chooser, Numbers, POISON, Placement, Product, ScaleShape, Target, check, judge,
};
use mxcast_core::Float::{self, BF16, F16, F32};

const TOKENS: [usize; 9] = [1, 7, 9, 16, 17, 33, 65, 130, 300];
const OUTPUTS: [usize; 7] = [1, 24, 67, 128, 130, 264, 391];
const WHOLE_K: [usize; 7] = [128, 256, 384, 1024, 1792, 4096, 7168];
/// Less than a block, ragged in a block, and whole blocks that do not fill a tile of scales.
const RAGGED_K: [usize; 8] = [2, 30, 96, 208, 576, 1000, 2880, 4130];
/// The multiplications of a case, at most, which keeps the float64 product cheap.
const BUDGET: usize = 12 << 20;

fn compact(format: Format) -> Recipe {
    format.into()
}

fn swizzled(format: Format) -> Recipe {
    crate::recipe(format, crate::ROWWISE, true)
}

fn row_scaled(mut recipe: Recipe) -> Recipe {
    recipe.row_scaled = true;
    recipe
}

fn ue5m3(mut recipe: Recipe) -> Recipe {
    recipe.scale_type = Some(ScaleType::UE5M3);
    recipe
}

/// `kind` with `tokens` tokens, and a weight that the budget allows.
fn resized(kind: &Product, tokens: usize, whole: bool, choose: &mut Chooser) -> Product {
    let lengths = if whole { &WHOLE_K[..] } else { &RAGGED_K };
    let sizes = OUTPUTS.iter().flat_map(|&n| lengths.iter().map(move |&k| (n, k)));
    let weights = kind.w.members.unwrap_or(1);
    let affordable = |(n, k): &(usize, usize)| (tokens + 12 * weights) * n * k <= BUDGET;
    let (rows, cols) = choose.one(&sizes.filter(affordable).collect::<Vec<_>>());
    let mut product = Product { tokens, bias: choose.flag(), ..kind.clone() };
    let mut formats = kind.quantized_x.iter().chain([&kind.w.recipe]).map(|r| r.format);
    let odd = !whole && !formats.any(Format::packs_pairs) && choose.flag();
    (product.w.rows, product.w.cols) = (rows, cols + usize::from(odd));
    product.w.scale_shape = choose.one(ScaleShape::ALL);
    product.w.amax = choose.one(&[true, true, true, false]);
    let window = |start, extra| Placement::Window { start, extra };
    product.placement = choose.one(&[Placement::Aligned, Placement::Aligned, window(64, 64)]);
    if !whole && choose.flag() {
        product = misaligned(product, choose);
    }
    product
}

fn misaligned(mut product: Product, choose: &mut Chooser) -> Product {
    let element = Placement::Shifted(product.dtype.bytes());
    product.placement = choose.one(&[element, Placement::Window { start: 1, extra: 3 }]);
    product.w.shift = choose.one(&[0, 1, 4]);
    product
}

/// Every number of tokens with whole and with ragged rows, then whole rows at odd addresses, and
/// then each kind of numbers on each path.
fn variations(kind: &Product) -> Vec<Product> {
    let choose = &mut Chooser::new(kind.to_string());
    let mut products = Vec::new();
    for tokens in TOKENS {
        products.extend([true, false].map(|whole| resized(kind, tokens, whole, choose)));
    }
    for tokens in [7, 65] {
        products.push(misaligned(resized(kind, tokens, true, choose), choose));
    }
    for numbers in [Numbers::Subnormal, Numbers::Extreme, Numbers::Outliers, Numbers::Nans] {
        for (tokens, whole) in [(7, true), (130, true), (choose.one(&[2, 17, 65]), false)] {
            let mut product = resized(kind, tokens, whole, choose);
            // A bias would drown small products.
            (product.w.numbers, product.w.rows, product.bias) = (numbers, 130, false);
            product.w.cols = product.w.cols.min(if whole { 512 } else { 576 });
            products.push(product);
        }
    }
    products
}

fn dense(recipe: Recipe, dtype: Float) {
    check(variations(&Product::new(recipe, dtype, [0; 3])));
}

tests! { dense:
    nvfp4_bf16(compact(Nvfp4), BF16);
    nvfp4_swizzled_bf16(swizzled(Nvfp4), BF16);
    nvfp4_row_scaled_f16(row_scaled(compact(Nvfp4)), F16);
    ue5m3_row_scaled_bf16(ue5m3(row_scaled(compact(Nvfp4))), BF16);
    ue5m3_swizzled_f16(ue5m3(swizzled(Nvfp4)), F16);
    mxfp4_bf16(compact(Mxfp4), BF16);
    mxfp4_swizzled_f16(swizzled(Mxfp4), F16);
    mxfp8_swizzled_bf16(swizzled(Mxfp8), BF16);
    mxfp8_f16(compact(Mxfp8), F16);
    e5m2_bf16(compact(Mxfp8E5m2), BF16);
    e5m2_swizzled_f16(swizzled(Mxfp8E5m2), F16);
}

fn quantized_x(x: Recipe, w: Recipe, dtype: Float) {
    check(variations(&Product { quantized_x: Some(x), ..Product::new(w, dtype, [0; 3]) }));
}

tests! { quantized_x:
    nvfp4_times_nvfp4(swizzled(Nvfp4), swizzled(Nvfp4), BF16);
    mxfp8_times_mxfp4(compact(Mxfp8), compact(Mxfp4), BF16);
    row_scaled_times_mxfp8(row_scaled(compact(Nvfp4)), compact(Mxfp8), F16);
    mxfp4_times_e5m2(compact(Mxfp4), swizzled(Mxfp8E5m2), F16);
}

/// Tokens for each expert, and how many of `x` follow the last.
fn routings() -> [(Vec<i64>, usize); 8] {
    let sparse = (0..70).map(|expert| i64::from(expert % 9 == 4) * (1 + expert % 3)).collect();
    [
        (vec![0, 1, 0, 0], 0),
        (vec![3, 0, 1, 0, 5], 0),
        (sparse, 0),
        (vec![9, 8, 0, 17], 3),
        (vec![0, 0, 0], 2),
        (vec![33], 0),
        (vec![65, 0, 0, 2, 31], 0),
        (vec![1, 270, 130, 0], 40),
    ]
}

fn experts(x: Option<Recipe>, w: Recipe, dtype: Float) {
    let kind = Product { quantized_x: x, ..Product::new(w, dtype, [0; 3]) };
    let (choose, mut products) = (&mut Chooser::new(kind.to_string()), Vec::new());
    for (counts, spare) in routings() {
        let tokens = counts.iter().sum::<i64>() as usize + spare;
        for (whole, width) in [(true, DType::I32), (false, DType::I64)] {
            let mut product =
                resized(&kind.clone().with_experts(&counts, width), tokens, whole, choose);
            product.w.numbers = choose.one(&[Numbers::Ordinary, Numbers::Ordinary, Numbers::Nans]);
            products.push(product);
        }
    }
    check(products);
}

tests! { experts:
    experts_nvfp4(None, compact(Nvfp4), BF16);
    experts_row_scaled_f16(None, row_scaled(swizzled(Nvfp4)), F16);
    experts_mxfp4(None, swizzled(Mxfp4), BF16);
    experts_mxfp8(None, compact(Mxfp8), BF16);
    experts_quantized_x(Some(row_scaled(compact(Nvfp4))), compact(Nvfp4), BF16);
}

/// The CPU refuses them. A GPU must stay inside its buffers, and leave its inputs alone.
fn wrong_counts(sizes: &[[usize; 3]]) {
    let target = Target::under_test()[0];
    for &[m, n, k] in sizes {
        let (too_many, huge) = (m as i64 + 1, i64::from(i32::MAX));
        let wrong = [
            ([2, -1, 3], DType::I32),
            ([1, too_many, 1], DType::I32),
            ([huge, huge, 3], DType::I32),
            ([i64::MIN, 1 << 32, i64::MAX], DType::I64),
        ];
        for (counts, width) in wrong {
            let product = Product { bias: true, ..Product::new(Nvfp4, BF16, [m, n, k]) };
            let case = Case::from(product.with_experts(&counts, width));
            match (case.observe(target), target.device()) {
                (Err(error), Device::Cpu) => assert!(error.contains("group_sizes"), "{error}"),
                (Ok(after), Device::Cuda(_)) => {
                    let mut inputs = case.buffers.iter().filter(|buffer| buffer.name != "out");
                    assert!(inputs.all(|input| input.bytes == after[input.name].bytes));
                }
                (outcome, _) => panic!("{counts:?} of {m} on {target}: {:?}", outcome.err()),
            }
        }
    }
}

tests! { wrong_counts:
    wrong_counts_stay_in_bounds(&[[6, 130, 256], [70, 264, 512], [300, 67, 208], [700, 128, 256]]);
    small_wrong_counts(&[[6, 24, 96]]);
}

/// Several tiles in every direction at once, and a K that is long enough for errors to pile up.
#[test]
fn many_tiles() {
    let sizes = [
        [300, 391, 1024],
        [16, 1100, 2048],
        [1, 20_000, 256],
        [5, 11_000, 384],
        [3, 20, 40_960],
        [40, 20, 40_960],
    ];
    check([Nvfp4, Mxfp4].into_iter().flat_map(|format| {
        sizes.map(|sizes| Product { bias: true, ..Product::new(format, BF16, sizes) })
    }));
}

#[test]
fn negative_scales_count_as_in_dequantize() {
    check([[3, 67, 256], [70, 130, 256], [9, 24, 208]].map(|sizes| {
        let mut product = Product::new(Nvfp4, BF16, sizes);
        product.w.numbers = Numbers::Signed;
        product
    }));
}

#[test]
fn x_at_any_strides() {
    let placements = [Placement::Transposed, Placement::Reversed, Placement::Repeated];
    check(placements.into_iter().flat_map(|placement| {
        let sizes = [[5, 67, 208], [65, 130, 256]];
        sizes.map(|sizes| Product { placement, ..Product::new(Nvfp4, BF16, sizes) })
    }));
}

#[test]
fn float32_is_for_the_cpu() {
    let target = Target::under_test()[0];
    if target.device() == Device::Cpu {
        for recipe in [row_scaled(swizzled(Nvfp4)), compact(Mxfp8)] {
            dense(recipe, F32);
        }
    } else {
        let refusal = Case::from(Product::new(Nvfp4, F32, [3, 24, 96])).observe(target).err();
        assert!(refusal.is_some_and(|error| error.contains("x has dtype float32: on a GPU")));
    }
}

#[test]
fn small_products() {
    let mut ragged = Product { bias: true, ..Product::new(Nvfp4, BF16, [7, 19, 46]) };
    (ragged.placement, ragged.w.scale_shape, ragged.w.shift) =
        (Placement::Shifted(2), ScaleShape::Tight, 1);
    let mut extreme = Product::new(swizzled(Mxfp8), F16, [5, 40, 128]);
    extreme.w.numbers = Numbers::Extreme;
    let quantized = Product::new(compact(Mxfp4), BF16, [3, 24, 96]);
    let quantized = Product { quantized_x: Some(compact(Mxfp8)), ..quantized };
    check([Product::new(Nvfp4, BF16, [2, 40, 256]), ragged, extreme, quantized]);
}

#[test]
fn small_experts() {
    let product = Product { bias: true, ..Product::new(Nvfp4, BF16, [7, 24, 128]) };
    check([product.with_experts(&[2, 0, 3, 1], DType::I32)]);
}

#[test]
fn small_empty_products() {
    let sizes = [[3, 24, 0], [40, 130, 0], [0, 24, 32], [3, 0, 32]];
    check(sizes.into_iter().flat_map(|sizes| {
        [false, true].map(|bias| Product { bias, ..Product::new(Nvfp4, BF16, sizes) })
    }));
}

/// The comparison itself: an output that was never written, or is off by two steps, must fail.
#[test]
fn the_bound_notices_small_errors() {
    let product = Product::new(Nvfp4, BF16, [1, 1, 64]);
    let expected = [product.w.exact_row(0).times(&product.exact_tokens()[0], 0.0, BF16)];
    let mut out = Case::from(product).observe(Target::Reference).unwrap()["out"].clone();
    judge("out", &expected, &out).unwrap();
    out.bytes[0] ^= 4;
    judge("out", &expected, &out).unwrap_err();
    out.bytes.fill(POISON);
    judge("out", &expected, &out).unwrap_err();
}
