//! The calls that prepare the arguments of others.

use mxcast::DType::{I32, I64, U8};
use mxcast_conformance::{Buffer, Case, Chooser, Placement, check, same_bytes};
use mxcast_core::request::{Differences, RunningSums, Store, Zero};

#[test]
fn zero() {
    let sizes = [(1, 0, 4), (0, 0, 4), (4096, 0, 0), (100_003, 3, 28), (15, 1, 70_000)];
    check(sizes.map(|(first, shift, second)| {
        let buffers = vec![
            Buffer::poisoned("first", U8, &[first]).placed(Placement::Shifted(shift)),
            Buffer::poisoned("second", U8, &[second]),
        ];
        Case::new(format!("zero {first} bytes +{shift}, and {second}"), buffers, |views, target| {
            target.run(&Zero([views.get("first"), views.get("second")]))
        })
        .audited(move |_, found| same_bytes("zeros", &vec![0; first], &found["first"].bytes))
    }));
}

#[test]
fn store() {
    check([0, 1, 64, 65, 3000].into_iter().flat_map(|len| {
        [(I32, 1), (I64, 1 << 33)].map(|(dtype, unit)| {
            let values: Vec<i64> = (0..len).map(|i| (i * 7 - 20) * unit).collect();
            let wanted = Buffer::integers("out", dtype, &values);
            let buffers = vec![Buffer::poisoned("out", dtype, &wanted.shape)];
            Case::new(format!("store {len} {dtype}"), buffers, move |views, target| {
                target.run(&Store { values: &values, output: views.tensor("out") })
            })
            .audited(move |_, found| same_bytes("the values", &wanted.bytes, &found["out"].bytes))
        })
    }));
}

#[test]
fn running_sums() {
    let choose = &mut Chooser::new("running sums");
    check([0, 1, 5, 32, 33, 256, 257, 1025, 5000].repeat(3).into_iter().map(|count| {
        let integers = |name, choose: &mut Chooser| {
            let values: Vec<_> = (0..count).map(|_| choose.one(&[0, 1, 128, 384, 7])).collect();
            Buffer::integers(name, choose.one(&[I32, I64]), &values)
        };
        let (leading_zero, (dtype, stride)) =
            (choose.flag(), choose.one(&[(I32, 3), (I64, 1 << 30)]));
        let output = Buffer::poisoned("out", dtype, &[count + usize::from(leading_zero)]);
        let mut buffers = vec![integers("sizes", choose), output];
        if choose.flag() {
            buffers.push(integers("factors", choose));
        }
        let types: Vec<_> = buffers.iter().map(|buffer| (buffer.name, buffer.dtype)).collect();
        let label = format!("{count} running sums, {types:?}, leading_zero={leading_zero}");
        Case::new(label, buffers, move |views, target| {
            let (sizes, factors) = (views.tensor("sizes"), views.get("factors"));
            target.run(&RunningSums {
                sizes,
                factors,
                stride,
                leading_zero,
                output: views.tensor("out"),
            })
        })
    }));
}

#[test]
fn differences() {
    let choose = &mut Chooser::new("differences");
    check([0, 1, 5, 32, 33, 256, 257, 1025, 5000].repeat(2).into_iter().map(|count| {
        let sizes: Vec<_> = (0..count).map(|_| choose.one(&[0, 1, 128, 384, 7])).collect();
        let (dtype, stride) = choose.one(&[(I32, 1), (I32, 96), (I64, 7168), (I64, u32::MAX)]);
        let offsets =
            (0..=count).map(|end| (3 + sizes[..end].iter().sum::<i64>()) * i64::from(stride));
        let wanted = Buffer::integers("out", choose.one(&[I32, I64]), &sizes);
        let buffers = vec![
            Buffer::integers("offsets", dtype, &offsets.collect::<Vec<_>>()),
            Buffer::poisoned("out", wanted.dtype, &[count]),
        ];
        let label = format!("{count} differences by {stride}, {dtype} to {}", wanted.dtype);
        Case::new(label, buffers, move |views, target| {
            let (offsets, output) = (views.tensor("offsets"), views.tensor("out"));
            target.run(&Differences { offsets, stride: stride.try_into().unwrap(), output })
        })
        .audited(move |_, found| same_bytes("the sizes", &wanted.bytes, &found["out"].bytes))
    }));
}
