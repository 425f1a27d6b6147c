//! The trials of a pass, and how closely a kernel must match the built-in one.
//!
//! Exactly, with three exceptions: the sign of a zero is free, sums may be taken in any order, and
//! norms, and activations that use `exp` or `tanh`, may be a little off.

use std::ptr;

use super::cast::{Copies, Names};
use super::pass::{shares_amax, sides};
use super::source::{CANCELLATION, SUM_ERROR};
use super::trial::{Division, Pair, SHAPES, Trial, Verdict, step};
use super::values::{mix, uniform, value};
use crate::groups::{GRANULE, Member};
use crate::job::{Epilogue, Job, Pass, SKIP};
use crate::minifloat::power_of_two;
use crate::reference::{block, pass_values};
use crate::{Direction, Float};

/// Tried if rows are added up: they are longer than a kernel is likely to hold at once.
const LONG_ROWS: [usize; 2] = [3, 8320];

pub(super) fn trials(pass: &Pass, optional_noop: bool) -> Vec<Trial> {
    let can_skip = !pass.noop.is_null()
        || (optional_noop && pass.source.activation.is_none() && pass.partial_sums.is_null());
    let flag = |case| match case {
        1 => Some(0.0),
        _ => (!optional_noop).then_some(0.0),
    };
    let shapes = SHAPES.into_iter().chain(pass.source.reduces_rows().then_some(LONG_ROWS));
    let cases = shapes.enumerate().map(|(case, shape)| (case, shape, flag(case)));
    let skipped = can_skip.then_some((SHAPES.len(), [34, 48], Some(SKIP)));
    let trial = |(case, shape, flag): (_, _, Option<f32>)| {
        trial(*pass, case, shape, flag.filter(|_| can_skip))
    };
    cases.chain(skipped).map(trial).collect()
}

/// What the rows of a matrix must be a multiple of.
fn row_multiple(pass: &Pass) -> usize {
    match &pass.epilogue {
        _ if is_rotated(pass) => 16,
        Epilogue::Blocks(blocks) if blocks.scheme.format.packs_pairs() => {
            1 + usize::from(blocks.scheme.columnwise)
        }
        _ => 1,
    }
}

fn is_rotated(pass: &Pass) -> bool {
    match &pass.epilogue {
        Epilogue::Blocks(blocks) => blocks.scheme.hadamard,
        epilogue => {
            matches!(epilogue, Epilogue::RotatedValues { .. } | Epilogue::RotatedAmax { .. })
        }
    }
}

/// One case. The constants change from case to case, so that a kernel must heed its arguments.
fn trial(mut pass: Pass, case: usize, [rows, cols]: [usize; 2], noop: Option<f32>) -> Trial {
    let shape = [rows, pass.source.vary(case.is_multiple_of(2), cols)];
    let division = Division::new(&pass.source.extent, shape, [row_multiple(&pass), GRANULE]);
    pass.resize(division.extent, &division.members);
    pass.noop = if noop.is_some() { ptr::dangling() } else { ptr::null() };
    let random = |salt| mix(case as u32 * 8 + salt);
    let rng = [1, 2].map(|salt| u64::from(random(salt)) * u64::from(random(salt + 2)));

    // An amax that is written begins at zero, or so high that it must stay.
    let mut amax = if case == 3 && !pass.is_amax() { 1e30 } else { 0.0 };
    let mut gain = 0.0;
    let fused = pass.source.activation.is_some()
        || pass.source.transform.is_some()
        || !pass.partial_sums.is_null();
    let is_half = [pass.source.dtype, pass.value_dtype()].contains(&Float::F16);
    let mut exponents = if is_half { -20..15 } else { -80..80 };
    match &mut pass.epilogue {
        Epilogue::Blocks(blocks) if blocks.scheme.format.has_tensor_scale() => {
            // 21 makes the tensor's scale a power of two, so that ties stay ties. 4.7 saturates.
            (amax, exponents) = ([21.0, 21.0, 4.7, 39.3][case % 4], -15..4);
            (blocks.hadamard_mask, blocks.rng.value) = (random(5) as u16, rng);
            gain = blocks.range / amax;
            let factors = [1.0, if shares_amax(blocks) { 1.0 } else { 1.5 }];
            for ((_, side), factor) in sides(blocks, &division.extent).zip(factors) {
                side.amax.value = if side.amax.is_gain { gain } else { amax * factor };
            }
        }
        Epilogue::RotatedValues { mask, .. } | Epilogue::RotatedAmax { mask, .. } => {
            *mask = random(5) as u16
        }
        _ => {}
    }
    if fused {
        // The tolerances of sums and activations are meant for values of ordinary size.
        exponents = 0..2;
    }

    let mut trial = Trial::divided(Job::Pass(pass), division);
    for (seed, name) in [(0, "x"), (1, "grad"), (1, "residual")] {
        trial.fill_floats(name, |shape, index| value(shape, index, seed, exponents.clone()));
    }
    pass.source.fill_transform(&mut trial);
    trial.fill_floats("importance", |_, col| (uniform(col, 0) + 0.75).max(0.0).powi(4));
    trial.fill_floats("global_scale", |_, member| gain / (1 + member) as f32);
    trial.fill_floats("amax", |_, member| amax * (1 + member) as f32);
    trial.fill_floats("columnwise_amax", |_, member| amax * 1.5 * (1 + member) as f32);
    trial.fill_floats("hadamard_matrix", |_, index| {
        // Column j of a Hadamard matrix, under the signs of the first.
        let (row, col) = (index / 16, index % 16);
        [0.25, -0.25][((random(5) >> row) + (row & col).count_ones()) as usize % 2]
    });
    trial.fill_integers("rng", &rng.map(u64::cast_signed));
    if let Some(noop) = noop {
        trial.fill_floats("noop", |_, _| noop);
        trial.label += &format!(" with the noop flag at {noop}");
    }
    if matches!(pass.epilogue, Epilogue::Blocks(blocks) if blocks.scheme.row_scaled) {
        fill_line_amaxes(&mut trial);
    }
    trial
}

/// Gives a row-scaled cast the amaxes of its own lines, as every real call does.
fn fill_line_amaxes(trial: &mut Trial) {
    let Job::Pass(Pass { source, .. }) = trial.job_on_host() else { return };
    let mut amaxes = [Vec::new(), Vec::new()];
    for member in &trial.members {
        // SAFETY: the job lies over the trial's own memory, which holds this member.
        let rows = unsafe { pass_values(&source, member) };
        let column = |col: usize| block::amax(rows.iter().map(|row| row[col]));
        amaxes[0].extend(rows.iter().map(|row| block::amax(row.iter().copied())));
        amaxes[1].extend((0..member.cols).map(column));
    }
    for (&direction, amaxes) in Direction::ALL.iter().zip(amaxes) {
        let amax = |_, line| amaxes.get(line).map_or(0.0, |&amax| source.dtype.round(amax));
        trial.fill_floats(Names::of(direction).amax, amax);
    }
}

/// # Safety
/// `pass` must be the trial's job, over the expected memory of `pair`.
pub(super) unsafe fn compare(pass: &Pass, pair: &Pair, name: &str) -> Verdict {
    if pair.floats("noop") == [SKIP] {
        return pair.identical(name);
    }
    if let Some(verdict) = pass.source.compare(pair, name) {
        return verdict;
    }
    if name == "workspace" {
        // SAFETY: passed on from the caller.
        return unsafe { sums(pass, pair) };
    }
    // A rotation spreads one input's step of bfloat16 over outputs of any size.
    let is_spread = is_rotated(pass) && (name == "out" || name.starts_with("columnwise"));
    let slack = pass.source.slack().map(|slack| if is_spread { power_of_two(-5) } else { slack });
    if let Epilogue::Blocks(blocks) = &pass.epilogue {
        for (storage, side) in sides(&mut { *blocks }, &pass.source.extent) {
            let copies = Copies { pair, blocks, side, storage, slack };
            match Names::of(storage.direction) {
                Names { data, .. } if name == data => return copies.elements(),
                Names { scale, .. } if name == scale => return copies.scales(),
                _ => {}
            }
        }
    }
    // What is left are values and their amaxes, which were rounded to this type.
    let dtype = pass.value_dtype();
    let count: usize = pair.members().iter().map(|member| member.rows * member.cols).sum();
    match slack {
        None if name != "out" => pair.identical(name),
        _ => pair.within(name, |index, value| match slack {
            Some(slack) if name != "out" || index < count => {
                Some(step(dtype, value).max(value.abs() * CANCELLATION) + slack)
            }
            _ => Some(0.0),
        }),
    }
}

/// # Safety
/// As for [`compare`].
unsafe fn sums(pass: &Pass, pair: &Pair) -> Verdict {
    let (chunk_rows, cols) = (pass.source.chunk_rows(), pass.source.extent.cols);
    let cancellation =
        pass.source.slack().or(pass.source.activation.map(|_| CANCELLATION)).unwrap_or(0.0);
    // Sums that belong to no member are never read, so they have no tolerance to meet.
    let mut tolerances = vec![None; pair.floats("workspace").len()];
    for member @ Member { first_padded_row, .. } in pair.members() {
        // SAFETY: passed on from the caller.
        let rows = unsafe { pass_values(&pass.source, member) };
        for (row, values) in (*first_padded_row..).zip(rows) {
            for (tolerance, value) in tolerances[row / chunk_rows * cols..].iter_mut().zip(values) {
                *tolerance.get_or_insert(0.0) += value.abs() * SUM_ERROR + cancellation;
            }
        }
    }
    pair.within("workspace", |index, _| tolerances[index])
}
