//! Passes that store plain values, rotated values or amaxes.

use mxcast::{Activate, ComputeAmax, DType, Direction, Hadamard, Recipe};
use mxcast_conformance::{Buffer, Case, Chooser, Placement, Source, check, fill, names};
use mxcast_core::Float::{self, BF16, F16, F32};

/// Variations of `kind` stored as `output`, if that is given.
pub fn activate(kind: &Source, output: Option<Float>, tracks_amax: bool) -> Vec<Case> {
    let choose = &mut Chooser::new(kind.to_string());
    let sources = kind.variations(choose, (1, 1), false);
    let case = |source: Source| {
        let shift = choose.one(&[0, 0, 4]);
        let before = (0..source.count()).map(|_| choose.one(&[0.0, 0.5, 1e6]));
        let amax = tracks_amax.then(|| before.collect());
        store(source, output, shift, amax)
    };
    sources.into_iter().map(case).collect()
}

/// `source` stored as `output`, `shift` bytes from an aligned address, raising these amaxes.
pub fn store(source: Source, output: Option<Float>, shift: usize, amax: Option<Vec<f32>>) -> Case {
    let mut buffers = source.buffers();
    buffers.extend(output.map(|dtype| {
        let values = Buffer::poisoned("out", dtype.dtype(), &[source.rows, source.cols]);
        values.placed(Placement::Shifted(shift)).within(source.tolerance(dtype))
    }));
    let tolerance = source.tolerance(output.unwrap_or(source.dtype));
    buffers.extend(amax.clone().map(|before| Buffer::floats("amax", before).within(tolerance)));
    let (label, caller) = (format!("values {output:?} +{shift} <- {source}"), source.clone());
    let case = Case::new(label, buffers, move |views, target| {
        let mut request = Activate::new(caller.input(views), views.get("out"));
        (request.amax, request.dbias) = (views.get("amax"), caller.sums(views));
        request.norm = caller.norm.map(|norm| norm.request(views));
        request.row_factors_grad = views.get("row_factors_grad");
        target.run(&request)
    });
    let Some(norm) = source.norm else { return case };
    // Values are rounded once, to the type of the output.
    let dtype = if output.is_some() { F32 } else { source.dtype };
    let plain = Source { fill: fill::ZERO, ..Source::new(source.rows, source.cols, dtype) };
    norm.judged_by(case, store(plain, output, 0, amax))
}

#[test]
fn conversions() {
    let pairs = [
        (F32, BF16, false),
        (F32, F16, true),
        (BF16, F16, false),
        (F16, F32, true),
        (BF16, BF16, false),
    ];
    check(
        pairs
            .into_iter()
            .flat_map(|(from, to, grouped)| activate(&Source::kind(from, grouped), Some(to), true)),
    );
}

#[test]
fn hadamard() {
    rotate(&[false, true].map(|grouped| Source::kind(BF16, grouped)));
}

/// Stores the Hadamard transform of variations of `kinds`.
pub fn rotate(kinds: &[Source]) {
    let choose = &mut Chooser::new("hadamard");
    let sources: Vec<_> = kinds.iter().flat_map(|k| k.variations(choose, (16, 1), false)).collect();
    check(sources.into_iter().map(|source| {
        let mask = choose.one(&[0, Recipe::HADAMARD_MASK, 0xFFFF]);
        let output = Buffer::poisoned("out", DType::BF16, &[source.cols, source.rows]);
        let (mut buffers, shift) = (source.buffers(), choose.one(&[0, 0, 2]));
        buffers.push(output.placed(Placement::Shifted(shift)));
        Case::new(
            format!("hadamard {mask:#X} +{shift} <- {source}"),
            buffers,
            move |views, target| {
                target.run(&Hadamard::new(source.input(views), views.tensor("out"), mask))
            },
        )
    }));
}

fn amax(dtypes: &[Float], row_scaled: bool, hadamard: Option<u16>) {
    let kinds = dtypes.iter().flat_map(|&dtype| [false, true].map(|g| Source::kind(dtype, g)));
    amaxes(&kinds.collect::<Vec<_>>(), row_scaled, hadamard);
}

/// Finds the amaxes of variations of `kinds`.
pub fn amaxes(kinds: &[Source], row_scaled: bool, hadamard: Option<u16>) {
    let choose = &mut Chooser::new("amax");
    let multiples = (if hadamard.is_some() { 16 } else { 1 }, 1);
    let mut sources: Vec<_> =
        kinds.iter().flat_map(|k| k.variations(choose, multiples, row_scaled)).collect();
    sources.push(Source::new(0, 32, kinds[0].dtype));
    check(sources.into_iter().map(|source| {
        let mut buffers = source.buffers();
        let wanted: &[_] =
            choose.one(&[Direction::ALL, &[Direction::Rowwise], &[Direction::Columnwise]]);
        buffers.extend(wanted.iter().map(|&direction| {
            let len = source.extent().amax_len(direction, row_scaled);
            Buffer::poisoned(names(direction)[2], DType::F32, &[len])
        }));
        let noop = choose.one(&[None, None, None, None, Some(0.0), Some(1.0)]);
        buffers.extend(noop.map(|flag| Buffer::floats("noop", [flag])));
        Case::new(
            format!("amax {wanted:?} noop={noop:?} <- {source}"),
            buffers,
            move |views, target| {
                let mut request = ComputeAmax::new(source.input(views), views.get("amax"));
                (request.columnwise_amax, request.noop) =
                    (views.get("columnwise_amax"), views.get("noop"));
                (request.row_scaled, request.hadamard) = (row_scaled, hadamard);
                target.run(&request)
            },
        )
    }));
}

tests! { amax:
    amax_of_the_tensor(Float::ALL, false, None);
    amax_of_each_line(&[BF16], true, None);
    amax_after_hadamard(&[BF16], false, Some(Recipe::HADAMARD_MASK));
}
