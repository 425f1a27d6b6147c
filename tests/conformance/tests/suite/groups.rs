//! Grouped casts: against their members, with many members, and with sizes that break the rules.

use mxcast::Format::{self, Mxfp8, Nvfp4};
use mxcast::{Dequantize, Device, Error, Swizzle};
use mxcast_conformance::{
    AmaxMode, Buffer, Case, Cast, Grouping, Outcome, Source, Target, Verdict, check, names,
    same_bytes,
};
use mxcast_core::Float::BF16;

use crate::{BOTH, Directions, ROWWISE, recipe};

fn grouped(rows: usize, cols: usize, groups: Grouping) -> Source {
    Source { groups: Some(groups), ..Source::new(rows, cols, BF16) }
}

/// Casts each of `shapes` by itself, and looks for the results back to back in `found`.
pub fn equals_its_members(cast: &Cast, shapes: &[(usize, usize)], found: &Outcome) -> Verdict {
    let mut input = &found["x"].bytes[..];
    let mut members = Vec::new();
    for &(rows, cols) in shapes {
        let mut case = Case::from(Cast { source: Source::new(rows, cols, BF16), ..cast.clone() });
        case.buffers[0].bytes = input.split_off(..rows * cols * 2).unwrap().to_vec();
        members.push(case.observe(Target::Reference)?);
    }
    let parts = cast.directions().flat_map(names);
    parts.filter_map(|name| found.get(name)).try_for_each(|Buffer { name, bytes, .. }| {
        let joined: Vec<u8> = members.iter().flat_map(|m| m[*name].bytes.clone()).collect();
        same_bytes(&format!("{name} against the members'"), &joined, &bytes[..joined.len()])
    })
}

fn members(format: Format, directions: Directions, swizzle: bool) {
    let divisions: [(Source, &[_]); 4] = [
        (grouped(100, 72, Grouping::uniform(2)), &[(50, 72); 2]),
        (
            grouped(512, 96, Grouping::sized(&[128, 0, 0, 256], &[])),
            &[(128, 96), (0, 96), (0, 96), (256, 96)],
        ),
        (
            grouped(256, 384, Grouping::sized(&[], &[256, 0, 128])),
            &[(256, 256), (256, 0), (256, 128)],
        ),
        (grouped(1, 1 << 17, Grouping::sized(&[256, 128], &[128, 384])), &[(256, 128), (128, 384)]),
    ];
    check(divisions.map(|(source, shapes)| {
        let cast = Cast::new(source, recipe(format, directions, swizzle));
        Case::from(cast.clone()).audited(move |_, found| equals_its_members(&cast, shapes, found))
    }));
}

tests! { members:
    mxfp8_rowwise_equals_its_members(Mxfp8, ROWWISE, false);
    mxfp8_both_equals_its_members(Mxfp8, BOTH, true);
    nvfp4_rowwise_equals_its_members(Nvfp4, ROWWISE, true);
    nvfp4_both_equals_its_members(Nvfp4, BOTH, false);
}

#[test]
fn many_members() {
    let sizes: Vec<i64> = (0..1100).map(|i| if i % 67 == 5 { 128 } else { 0 }).collect();
    let sources = [
        grouped(600, 34, Grouping::uniform(300)),
        grouped(17 * 128, 32, Grouping::sized(&sizes, &[])),
        grouped(256, 32, Grouping::sized(&[0; 5], &[])),
        grouped(256, 32, Grouping::sized(&[256], &[])),
    ];
    let recipes = [recipe(Mxfp8, BOTH, true), recipe(Nvfp4, BOTH, false)];
    check(
        sources.iter().flat_map(|source| recipes.map(|recipe| Cast::new(source.clone(), recipe))),
    );
}

/// The CPU refuses bad sizes. A GPU cannot, and must stay inside the buffers.
#[test]
fn bad_sizes_stay_inside_the_guard_bands() {
    let bad: [&[i64]; 7] = [
        &[128, 256, 128],
        &[1 << 40, 128, 0],
        &[i64::MAX - 127, i64::MAX - 127, 256],
        &[-128, 256, 128],
        &[128, i64::MIN, 128],
        &[100, 27, 129],
        &[1, 1, 1],
    ];
    let sources = bad.into_iter().flat_map(|sizes| {
        [
            grouped(300, 96, Grouping::sized(sizes, &[])),
            Source { dbias: true, ..grouped(256, 64, Grouping::sized(sizes, &[])) },
            grouped(128, 300, Grouping::sized(&[], sizes)),
            grouped(1, 40_000, Grouping::sized(sizes, sizes)),
        ]
    });
    let recipes = [recipe(Mxfp8, BOTH, true), recipe(Nvfp4, BOTH, false)];
    for (source, recipe) in sources.flat_map(|source| recipes.map(|r| (source.clone(), r))) {
        let cast = Cast { amax: AmaxMode::Compute, ..Cast::new(source, recipe) };
        stays_inside(&cast, Case::from(cast.clone()).buffers, "group_");
    }
}

/// Casts into `buffers`, decodes them and reorders their scales. The CPU must refuse, with words
/// that hold `reason`, and a GPU must keep to the buffers.
pub fn stays_inside(cast: &Cast, mut buffers: Vec<Buffer>, reason: &'static str) {
    let (label, cast) = (cast.to_string(), cast.clone());
    let direction = cast.directions().next().unwrap();
    let (recipe, scale_name) = (cast.recipe, names(direction)[1]);
    let scale = buffers.iter().find(|buffer| buffer.name == scale_name).unwrap();
    buffers.push(Buffer { name: "reordered", ..scale.clone() });
    let case = Case::new(&label, buffers, move |views, target| {
        let mut decode = Dequantize::new(views.quantized(), recipe, views.tensor("x"));
        decode.groups = cast.source.groups(views);
        let [scale, out] = [scale_name, "reordered"].map(|name| views.tensor(name));
        let mut reorder = Swizzle::new(scale, recipe, direction, decode.output.matrix(), out);
        reorder.groups = decode.groups;
        [target.run(&cast.request(views)), target.run(&decode), target.run(&reorder)]
            .into_iter()
            .try_for_each(|result| match (target.device(), result) {
                (Device::Cpu, Err(Error::Value(why))) if why.contains(reason) => Ok(()),
                (Device::Cpu, result) => panic!("the sizes gave {result:?}"),
                (_, result) => result,
            })
    });
    for &target in Target::under_test() {
        let found = case.observe(target).unwrap_or_else(|fault| panic!("{label}\n  {fault}"));
        let scale = &found[scale_name].bytes;
        let untouched = scale.iter().all(|&byte| byte == mxcast_conformance::POISON);
        assert!(untouched || target.device() != Device::Cpu, "{label}: a refusal wrote");
    }
}
