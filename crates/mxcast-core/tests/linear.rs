//! What a product on a GPU is refused for. Planning reads no tensor there, so none needs memory.

use std::ptr;

use mxcast_core::job::Plan;
use mxcast_core::request::{Buffers, Groups, Linear, QuantizedView, Request};
use mxcast_core::{DType, Device, Format, Tensor};

/// A tensor at the `place`th of some addresses that lie far apart. An empty one has no device, as in C.
fn nowhere(place: usize, dtype: DType, shape: &[usize]) -> Tensor<'_> {
    let (address, device) =
        if shape.contains(&0) { (0, Device::Cpu) } else { (place << 48, Device::Cuda(0)) };
    let data = ptr::without_provenance_mut(address);
    // SAFETY: the tensor is only planned with.
    unsafe { Tensor::from_raw_parts(data, dtype, shape, None, device) }.unwrap()
}

fn plan(dtype: DType, experts: Option<usize>, [m, n, k]: [usize; 3]) -> Result<(), String> {
    let rows = n * experts.unwrap_or(1);
    let (x, w, out, scales) = ([m, k], [rows, k], [m, n], [rows.max(128), k.div_ceil(32)]);
    let counts = experts.map(|count| [count]);
    let mut buffers = Buffers::default();
    buffers.data = Some(nowhere(1, DType::U8, &w));
    buffers.scale = Some(nowhere(2, DType::U8, &scales));
    let w = QuantizedView::new(buffers, Format::Mxfp8, &w);
    let mut request = Linear::new(nowhere(3, dtype, &x), w, nowhere(4, dtype, &out));
    request.w.groups = experts.map(Groups::uniform);
    request.group_sizes = counts.as_ref().map(|shape| nowhere(5, DType::I32, shape));
    request.plan(&mut Plan::default()).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_gpu_takes_over_2_32_weights_and_counts_that_the_host_cannot_read() {
    plan(DType::BF16, None, [(1 << 31) - 1, 1, 32]).unwrap();
    plan(DType::F16, None, [1, 1 << 20, 1 << 14]).unwrap();
    plan(DType::BF16, Some(512), [8, 4096, 4096]).unwrap();
}

#[test]
fn every_size_has_a_limit_on_a_gpu() {
    let cases = [
        (None, [1 << 31, 1, 32], "the number of tokens is 2147483648"),
        (Some(2), [1 << 31, 128, 128], "the number of tokens is 2147483648"),
        (None, [1, 1 << 31, 32], "the number of rows is 2147483648"),
        (None, [1, 1, 1 << 31], "the number of columns is 2147483648"),
        (None, [1 << 20, 1, 1 << 18], "the number of values of x"),
        (None, [1 << 20, 1 << 18, 32], "the number of values of out"),
    ];
    for (experts, sizes, words) in cases {
        let message = plan(DType::BF16, experts, sizes).unwrap_err();
        assert!(message.contains(words) && message.contains("on a GPU"), "{message}");
    }
}

#[test]
fn float32_never_reaches_a_gpu() {
    for k in [32, 0] {
        let message = plan(DType::F32, None, [2, 8, k]).unwrap_err();
        assert_eq!(message, "x has dtype float32: on a GPU it must be bfloat16 or float16");
    }
}
