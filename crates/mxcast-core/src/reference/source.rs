//! The values of a pass, and what it adds up along each row on the way.

use super::activation;
use super::memory::{read, write};
use crate::groups::Member;
use crate::job::{Floats, Matrix, Source, Transform};
use crate::minifloat::decode_e8m0;
use crate::norm::Norm;

/// The rows of a member, before rounding. If the source reduces rows, that must have been done.
pub(crate) unsafe fn values(source: &Source, member: &Member) -> Vec<Vec<f32>> {
    let source = &source.once_reduced();
    // SAFETY: the caller vouches for the source, which holds every row of the member.
    (0..member.rows).map(|row| unsafe { row_of(source, member, row) }).collect()
}

/// Writes the statistics of a norm that measures, or the gradient of the factors.
pub(super) unsafe fn reduce_rows(source: &Source, member: &Member) {
    for row in 0..member.rows {
        // SAFETY: the caller vouches for the source, whose outputs have a place for every row.
        unsafe {
            match &source.transform {
                Some(Transform::Norm(norm)) if norm.config.measures => {
                    measure(source, norm, member, row)
                }
                Some(Transform::Factors { gradient: Some(Floats { data, dtype }), .. }) => {
                    let (Some(kind), Some(grad)) = (source.activation, &source.grad) else {
                        return;
                    };
                    let terms = inputs(source, member, row).map(|(col, x, g)| {
                        at(source, member, grad, row, col)
                            * activation::forward(kind, x, g, &source.parameters)
                    });
                    write(*data, *dtype, member.first_row + row, sum(terms));
                }
                _ => {}
            }
        }
    }
}

/// Backends add in any fixed order, in float32.
fn sum(terms: impl Iterator<Item = f32>) -> f32 {
    terms.fold(0.0, |sum, term| sum + f64::from(term)) as f32
}

unsafe fn at(source: &Source, member: &Member, matrix: &Matrix, row: usize, col: usize) -> f32 {
    let Matrix { data, stride } = matrix.of_member(&source.extent, member, source.dtype);
    // SAFETY: the caller vouches for the element.
    unsafe { read(data, source.dtype, row * stride + col) }
}

/// Each column of an activation's output, with its `x` and, if the activation is gated, its `g`.
unsafe fn inputs(
    source: &Source,
    member: &Member,
    row: usize,
) -> impl Iterator<Item = (usize, f32, f32)> {
    let is_gated = source.activation.is_some_and(|kind| kind.is_gated());
    let width = if is_gated && source.grad.is_some() { member.cols / 2 } else { member.cols };
    // SAFETY: these columns are those that `Source` documents for each case.
    let input = move |col| unsafe { at(source, member, &source.input, row, col) };
    (0..width).map(move |col| {
        let [x, g] = source.gate_columns(col, width);
        (col, input(x), if is_gated { input(g) } else { 0.0 })
    })
}

unsafe fn row_of(source: &Source, member: &Member, row: usize) -> Vec<f32> {
    let (index, mut values) = (member.first_row + row, vec![0.0; member.cols]);
    // SAFETY: the caller vouches for the row, and each transform has what it needs for it.
    unsafe {
        let factor = match &source.transform {
            None => None,
            Some(Transform::Factors { values, .. }) => Some(read(values.data, values.dtype, index)),
            Some(Transform::Norm(norm)) => {
                let row = inputs(source, member, row);
                return row.map(|(col, x, _)| normalise(norm, x, index, col)).collect();
            }
            Some(Transform::Decode { format, scales }) => {
                let byte = |Matrix { data, stride }, col| *data.add(index * stride + col);
                let decode = |col| {
                    format.element().decode(byte(source.input, col))
                        * decode_e8m0(byte(*scales, col / format.block_size()))
                };
                return (0..member.cols).map(decode).collect();
            }
        };
        let scaled = |value: f32| factor.map_or(value, |factor| value * factor);
        for (col, x, g) in inputs(source, member, row) {
            match (source.activation, &source.grad) {
                (None, _) => values[col] = scaled(x),
                (Some(kind), None) => {
                    values[col] = scaled(activation::forward(kind, x, g, &source.parameters))
                }
                (Some(kind), Some(grad)) => {
                    let grad = scaled(at(source, member, grad, row, col));
                    let [dx, dg] = activation::backward(kind, grad, x, g, &source.parameters);
                    let [of_x, of_g] = source.gate_columns(col, member.cols / 2);
                    values[of_x] = dx;
                    if kind.is_gated() {
                        values[of_g] = dg;
                    }
                }
            }
        }
    }
    values
}

unsafe fn measure(source: &Source, norm: &Norm, member: &Member, row: usize) {
    // SAFETY: the caller vouches for the row, which the residual, its sum and the statistics have.
    unsafe {
        let add_residual = |(col, x, _)| {
            let Some(residual) = &norm.residual else { return x };
            let total = x + at(source, member, &residual.addend, row, col);
            write(residual.sum, source.dtype, row * member.cols + col, total);
            source.dtype.round(total)
        };
        let (values, count): (Vec<f32>, _) =
            (inputs(source, member, row).map(add_residual).collect(), member.cols as f32);
        let mut mean = 0.0;
        if !norm.mean.is_null() {
            mean = sum(values.iter().copied()) / count;
            *norm.mean.add(row) = mean;
        }
        let variance = sum(values.iter().map(|x| (x - mean) * (x - mean))) / count;
        *norm.rstd.add(row) = 1.0 / (variance + norm.eps).sqrt();
    }
}

unsafe fn normalise(norm: &Norm, x: f32, row: usize, col: usize) -> f32 {
    let dtype = norm.config.weight_dtype;
    // SAFETY: the caller vouches for the row and the column.
    unsafe {
        let statistic = |array: *mut f32| array.add(row).read_unaligned();
        let centred = if norm.mean.is_null() { x } else { x - statistic(norm.mean) };
        let weight = read(norm.weight, dtype, col);
        let weight = if norm.config.zero_centered { weight + 1.0 } else { weight };
        let scaled = centred * statistic(norm.rstd) * weight;
        if norm.bias.is_null() { scaled } else { scaled + read(norm.bias, dtype, col) }
    }
}
