//! Dequantizing, and moving scales between the two orders.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast::{Dequantize, Direction, Recipe, ScaleType, Swizzle};
use mxcast_conformance::{
    Buffer, Case, Chooser, Placement, ScaleShape, Shape, Source, check, data_buffer, names,
    pairwise, scale_buffer,
};
use mxcast_core::Float;

use crate::recipe;

/// `buffer` with arbitrary bytes, its padding included, and perhaps unaligned.
fn scrambled(mut buffer: Buffer, choose: &mut Chooser) -> Buffer {
    let all: Vec<u8> = (0..=255).collect();
    buffer.bytes.fill_with(|| choose.one(&all));
    buffer.placed(Placement::Shifted(choose.one(&[0, 0, 1, 4])))
}

/// Decodes `parts` into the shape and type of `source`.
fn dequantize(source: Source, recipe: Recipe, mut parts: Vec<Buffer>) -> Case {
    let placement = match source.placement {
        Placement::Window { .. } => Placement::Aligned,
        contiguous => contiguous,
    };
    let shifts: Vec<_> =
        parts.iter().map(|part| (part.name, part.shape.clone(), part.placement)).collect();
    parts.push(
        Buffer::poisoned("out", source.dtype.dtype(), &[source.rows, source.cols])
            .placed(placement),
    );
    parts.extend(source.size_buffers());
    Case::new(
        format!("dequantize {recipe:?} {shifts:?} -> {source}"),
        parts,
        move |views, target| {
            let mut request = Dequantize::new(views.quantized(), recipe, views.tensor("out"));
            request.groups = source.groups(views);
            target.run(&request)
        },
    )
}

/// Decodes arbitrary bytes into the usual shapes of `kind`.
pub fn variations(kind: &Source, recipe: Recipe) -> Vec<Case> {
    in_shapes(kind, recipe, kind.usual_shapes(recipe.row_scaled))
}

/// Decodes arbitrary bytes into `shapes`.
pub fn in_shapes(kind: &Source, recipe: Recipe, shapes: Vec<Shape>) -> Vec<Case> {
    let choose = &mut Chooser::new(format!("{kind}{recipe:?}"));
    let direction = if recipe.rowwise { Direction::Rowwise } else { Direction::Columnwise };
    let pairs = if recipe.format.packs_pairs() { 2 } else { 1 };
    let multiples = direction.orient(1, if recipe.hadamard.is_some() { 16 } else { pairs });
    let case = |source: Source| {
        let scales = scale_buffer(&source, &recipe, direction, choose.one(ScaleShape::ALL));
        let parts = [data_buffer(&source, &recipe, direction), scales];
        let mut parts: Vec<_> = parts.map(|part| scrambled(part, choose)).into();
        if recipe.format == Nvfp4 && (choose.one(&[true, true, true, false]) || recipe.row_scaled) {
            let len = source.extent().amax_len(direction, recipe.row_scaled);
            let amaxes = [1.0, 0.37, 2688.0, 1e-38, 3e38, 0.0, 21.5, 5e-3];
            parts.push(Buffer::floats(names(direction)[2], (0..len).map(|_| choose.one(&amaxes))));
        }
        dequantize(source, recipe, parts)
    };
    kind.in_shapes(&mut Chooser::new("shapes"), multiples, shapes).into_iter().map(case).collect()
}

fn options(format: Format) {
    let kinds = pairwise(|choose| {
        let directions = choose.one(&[crate::ROWWISE, crate::COLUMNWISE]);
        let mut recipe = recipe(choose.one(Format::ALL), directions, choose.flag());
        (recipe.scale_type, recipe.scale_bound) =
            choose.one(&[(None, None), (Some(ScaleType::UE5M3), None), (None, Some(256))]);
        recipe.row_scaled = choose.flag();
        let kind = Source::kind(choose.one(Float::ALL), choose.flag());
        recipe.check_storage().is_ok().then_some((kind, recipe))
    });
    let kinds = kinds.iter().filter(|(_, recipe)| recipe.format == format);
    check(kinds.flat_map(|(kind, recipe)| variations(kind, *recipe)));
}

tests! { options:
    mxfp8(Mxfp8);
    e5m2(Mxfp8E5m2);
    nvfp4(Nvfp4);
    mxfp4(Mxfp4);
}

#[test]
fn rotated_back() {
    let kinds = pairwise(|choose| {
        let mut recipe = recipe(Nvfp4, crate::COLUMNWISE, choose.flag());
        recipe.scale_type = choose.one(&[None, Some(ScaleType::UE5M3)]);
        recipe.hadamard = Some(choose.one(&[Recipe::HADAMARD_MASK, 0x2817]));
        recipe.row_scaled = choose.flag();
        Some((Source::kind(choose.one(Float::ALL), choose.flag()), recipe))
    });
    check(kinds.iter().flat_map(|(kind, recipe)| variations(kind, *recipe)));
}

/// Row `r` has every data byte under the scale byte `r`: each once, or each for a whole block.
fn every_code(format: Format, scale_type: Option<ScaleType>) {
    let mut recipe = Recipe::new(format);
    recipe.scale_type = scale_type;
    let kinds = Float::ALL.iter().map(|&dtype| (dtype, 1));
    let per_block = format.data_bytes(format.block_size());
    check(kinds.chain([(Float::BF16, per_block)]).map(|(dtype, repeats)| {
        let source = Source::new(256, repeats * 256 * 8 / format.element_dtype().bits(), dtype);
        let mut data = data_buffer(&source, &recipe, Direction::Rowwise);
        let mut scale = scale_buffer(&source, &recipe, Direction::Rowwise, ScaleShape::Padded);
        data.bytes
            .iter_mut()
            .zip(0_usize..)
            .for_each(|(byte, index)| *byte = (index / repeats) as u8);
        scale.bytes.chunks_mut(scale.shape[1]).zip(0..=255).for_each(|(row, code)| row.fill(code));
        let amax = (format == Nvfp4).then(|| Buffer::floats("amax", [3.7]));
        dequantize(source, recipe, [data, scale].into_iter().chain(amax).collect())
    }));
}

tests! { every_code:
    every_code_mxfp8(Mxfp8, None);
    every_code_e5m2(Mxfp8E5m2, None);
    every_code_nvfp4(Nvfp4, None);
    every_code_ue5m3(Nvfp4, Some(ScaleType::UE5M3));
    every_code_mxfp4(Mxfp4, None);
}

fn relayout(swizzled: bool) {
    let choose = &mut Chooser::new("relayout");
    let mut sources = vec![Source::new(130, 5472, Float::BF16), Source::new(0, 32, Float::BF16)];
    for grouped in [false, true] {
        sources.extend(Source::kind(Float::BF16, grouped).variations(choose, (1, 1), false));
    }
    let recipes = [Mxfp8, Nvfp4, Mxfp4].map(|format| recipe(format, crate::BOTH, swizzled));
    check(relayouts(&sources, &recipes, choose));
}

/// Moves the scales of both copies of `sources` out of the order that each of `recipes` names.
pub fn relayouts(sources: &[Source], recipes: &[Recipe], choose: &mut Chooser) -> Vec<Case> {
    let mut cases = Vec::new();
    for (source, &from) in sources.iter().flat_map(|s| recipes.iter().map(move |r| (s, r))) {
        let (format, mut to) = (from.format, from);
        to.swizzle = !from.swizzle;
        for &direction in Direction::ALL {
            let [input, output] = [from, to].map(|recipe| {
                scrambled(
                    scale_buffer(source, &recipe, direction, choose.one(ScaleShape::ALL)),
                    choose,
                )
            });
            let label = format!(
                "{format} {direction} scales (swizzle={}, transpose={}) of {source}: \
                 {:?} {:?} -> {:?} {:?}",
                from.swizzle,
                from.transpose,
                input.shape,
                input.placement,
                output.shape,
                output.placement
            );
            let mut buffers =
                vec![Buffer { name: "in", ..input }, Buffer { name: "out", ..output }];
            buffers.extend(source.size_buffers());
            let source = source.clone();
            cases.push(Case::new(label, buffers, move |views, target| {
                let (input, matrix) = (views.tensor("in"), (source.rows, source.cols));
                let mut request = Swizzle::new(input, from, direction, matrix, views.tensor("out"));
                request.groups = source.groups(views);
                target.run(&request)
            }));
        }
    }
    cases
}

tests! { relayout:
    swizzle(false);
    unswizzle(true);
}
