#![allow(warnings)]

use mxcast::Activate as _;
const _: () = {
    fn parts<'a>(it: mxcast::Activate<'a>) { let mxcast::Activate { input: _input, output: _output, amax: _amax, dbias: _dbias, .. } = it; let _: mxcast::Input<'a> = _input; let _: std::option::Option<mxcast::Tensor<'a>> = _output; let _: std::option::Option<mxcast::Tensor<'a>> = _amax; let _: std::option::Option<mxcast::DBias<'a>> = _dbias; }
    fn new<'a>(input: impl std::convert::Into<mxcast::Input<'a>>, output: std::option::Option<mxcast::Tensor<'a>>) -> mxcast::Activate<'a> { <mxcast::Activate<'a>>::new(input, output) }
    fn traits_0<'a>(it: mxcast::Activate<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Activation as _;
const _: () = {
    fn parts(it: mxcast::Activation) { match it { mxcast::Activation::Relu {  } => {  } mxcast::Activation::Srelu {  } => {  } mxcast::Activation::Silu {  } => {  } mxcast::Activation::Qgelu {  } => {  } mxcast::Activation::Gelu {  } => {  } mxcast::Activation::Glu {  } => {  } mxcast::Activation::Reglu {  } => {  } mxcast::Activation::Sreglu {  } => {  } mxcast::Activation::Swiglu {  } => {  } mxcast::Activation::Qgeglu {  } => {  } mxcast::Activation::Geglu {  } => {  } mxcast::Activation::ClampedSwiglu {  } => {  } mxcast::Activation::Situglu {  } => {  } _ => {} } }
    assert!(mxcast::Activation::Relu as isize == 0);
    assert!(mxcast::Activation::Srelu as isize == 1);
    assert!(mxcast::Activation::Silu as isize == 2);
    assert!(mxcast::Activation::Qgelu as isize == 3);
    assert!(mxcast::Activation::Gelu as isize == 4);
    assert!(mxcast::Activation::Glu as isize == 5);
    assert!(mxcast::Activation::Reglu as isize == 6);
    assert!(mxcast::Activation::Sreglu as isize == 7);
    assert!(mxcast::Activation::Swiglu as isize == 8);
    assert!(mxcast::Activation::Qgeglu as isize == 9);
    assert!(mxcast::Activation::Geglu as isize == 10);
    assert!(mxcast::Activation::ClampedSwiglu as isize == 11);
    assert!(mxcast::Activation::Situglu as isize == 12);
    fn ALL() -> &'static [mxcast::Activation] { <mxcast::Activation>::ALL }
    const fn name<'this>(this: mxcast::Activation) -> &'static str { <mxcast::Activation>::name(this) }
    const fn is_gated<'this>(this: mxcast::Activation) -> bool { <mxcast::Activation>::is_gated(this) }
    fn traits_0(it: mxcast::Activation) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::ActivationParameters as _;
const _: () = {
    fn parts(it: mxcast::ActivationParameters) { let mxcast::ActivationParameters { limit: _limit, alpha: _alpha, offset: _offset, beta1: _beta1, beta2: _beta2, .. } = it; let _: f32 = _limit; let _: f32 = _alpha; let _: f32 = _offset; let _: f32 = _beta1; let _: f32 = _beta2; }
    fn traits_0(it: mxcast::ActivationParameters) -> impl std::clone::Clone + std::cmp::PartialEq + std::default::Default + std::fmt::Debug + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Amax as _;
const _: () = {
    fn parts<'a>(it: mxcast::Amax<'a>) { match it { mxcast::Amax::Compute {  } => {  } mxcast::Amax::InPlace {  } => {  } mxcast::Amax::Given { rowwise: _rowwise, columnwise: _columnwise } => { let _: mxcast::AmaxValue<'a> = _rowwise; let _: std::option::Option<mxcast::AmaxValue<'a>> = _columnwise; } _ => {} } }
    fn traits_0<'a>(it: mxcast::Amax<'a>) -> impl std::clone::Clone + std::default::Default + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::AmaxValue as _;
const _: () = {
    fn parts<'a>(it: mxcast::AmaxValue<'a>) { match it { mxcast::AmaxValue::Number { 0: _0 } => { let _: f32 = _0; } mxcast::AmaxValue::Tensor { 0: _0 } => { let _: mxcast::Tensor<'a> = _0; } _ => {} } }
    fn traits_0<'a>(it: mxcast::AmaxValue<'a>) -> impl std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Buffers as _;
const _: () = {
    fn parts<'a>(it: mxcast::Buffers<'a>) { let mxcast::Buffers { data: _data, scale: _scale, columnwise_data: _columnwise_data, columnwise_scale: _columnwise_scale, amax: _amax, columnwise_amax: _columnwise_amax, .. } = it; let _: std::option::Option<mxcast::Tensor<'a>> = _data; let _: std::option::Option<mxcast::Tensor<'a>> = _scale; let _: std::option::Option<mxcast::Tensor<'a>> = _columnwise_data; let _: std::option::Option<mxcast::Tensor<'a>> = _columnwise_scale; let _: std::option::Option<mxcast::Tensor<'a>> = _amax; let _: std::option::Option<mxcast::Tensor<'a>> = _columnwise_amax; }
    fn traits_0<'a>(it: mxcast::Buffers<'a>) -> impl std::clone::Clone + std::default::Default + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::ComputeAmax as _;
const _: () = {
    fn parts<'a>(it: mxcast::ComputeAmax<'a>) { let mxcast::ComputeAmax { input: _input, amax: _amax, columnwise_amax: _columnwise_amax, row_scaled: _row_scaled, hadamard: _hadamard, noop: _noop, .. } = it; let _: mxcast::Input<'a> = _input; let _: std::option::Option<mxcast::Tensor<'a>> = _amax; let _: std::option::Option<mxcast::Tensor<'a>> = _columnwise_amax; let _: bool = _row_scaled; let _: std::option::Option<u16> = _hadamard; let _: std::option::Option<mxcast::Tensor<'a>> = _noop; }
    fn new<'a>(input: impl std::convert::Into<mxcast::Input<'a>>, amax: std::option::Option<mxcast::Tensor<'a>>) -> mxcast::ComputeAmax<'a> { <mxcast::ComputeAmax<'a>>::new(input, amax) }
    fn traits_0<'a>(it: mxcast::ComputeAmax<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::DBias as _;
const _: () = {
    fn parts<'a>(it: mxcast::DBias<'a>) { let mxcast::DBias { output: _output, workspace: _workspace, .. } = it; let _: mxcast::Tensor<'a> = _output; let _: mxcast::Tensor<'a> = _workspace; }
    fn new<'a>(output: mxcast::Tensor<'a>, workspace: mxcast::Tensor<'a>) -> mxcast::DBias<'a> { <mxcast::DBias<'a>>::new(output, workspace) }
    fn traits_0<'a>(it: mxcast::DBias<'a>) -> impl std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::DType as _;
const _: () = {
    fn parts(it: mxcast::DType) { match it { mxcast::DType::U8 {  } => {  } mxcast::DType::I16 {  } => {  } mxcast::DType::I32 {  } => {  } mxcast::DType::I64 {  } => {  } mxcast::DType::F32 {  } => {  } mxcast::DType::F16 {  } => {  } mxcast::DType::BF16 {  } => {  } mxcast::DType::E4M3 {  } => {  } mxcast::DType::E5M2 {  } => {  } mxcast::DType::E8M0 {  } => {  } mxcast::DType::UE5M3 {  } => {  } mxcast::DType::E2M1 {  } => {  } mxcast::DType::E2M1x2 {  } => {  } _ => {} } }
    assert!(mxcast::DType::U8 as isize == 0);
    assert!(mxcast::DType::I16 as isize == 1);
    assert!(mxcast::DType::I32 as isize == 2);
    assert!(mxcast::DType::I64 as isize == 3);
    assert!(mxcast::DType::F32 as isize == 4);
    assert!(mxcast::DType::F16 as isize == 5);
    assert!(mxcast::DType::BF16 as isize == 6);
    assert!(mxcast::DType::E4M3 as isize == 7);
    assert!(mxcast::DType::E5M2 as isize == 8);
    assert!(mxcast::DType::E8M0 as isize == 9);
    assert!(mxcast::DType::UE5M3 as isize == 10);
    assert!(mxcast::DType::E2M1 as isize == 11);
    assert!(mxcast::DType::E2M1x2 as isize == 12);
    fn ALL() -> &'static [mxcast::DType] { <mxcast::DType>::ALL }
    const fn name<'this>(this: mxcast::DType) -> &'static str { <mxcast::DType>::name(this) }
    const fn bits<'this>(this: mxcast::DType) -> usize { <mxcast::DType>::bits(this) }
    fn traits_0(it: mxcast::DType) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::Dequantize as _;
const _: () = {
    fn parts<'a>(it: mxcast::Dequantize<'a>) { let mxcast::Dequantize { input: _input, recipe: _recipe, groups: _groups, output: _output, .. } = it; let _: mxcast::Buffers<'a> = _input; let _: mxcast::Recipe = _recipe; let _: std::option::Option<mxcast::Groups<'a>> = _groups; let _: mxcast::Tensor<'a> = _output; }
    fn new<'a>(input: mxcast::Buffers<'a>, recipe: impl std::convert::Into<mxcast::Recipe>, output: mxcast::Tensor<'a>) -> mxcast::Dequantize<'a> { <mxcast::Dequantize<'a>>::new(input, recipe, output) }
    fn traits_0<'a>(it: mxcast::Dequantize<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Device as _;
const _: () = {
    fn parts(it: mxcast::Device) { match it { mxcast::Device::Cpu {  } => {  } mxcast::Device::Cuda { 0: _0 } => { let _: u32 = _0; } _ => {} } }
    fn traits_0(it: mxcast::Device) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Direction as _;
const _: () = {
    fn parts(it: mxcast::Direction) { match it { mxcast::Direction::Rowwise {  } => {  } mxcast::Direction::Columnwise {  } => {  } } }
    assert!(mxcast::Direction::Rowwise as isize == 0);
    assert!(mxcast::Direction::Columnwise as isize == 1);
    fn ALL() -> &'static [mxcast::Direction] { <mxcast::Direction>::ALL }
    const fn name<'this>(this: mxcast::Direction) -> &'static str { <mxcast::Direction>::name(this) }
    fn traits_0(it: mxcast::Direction) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::Dispatch as _;
const _: () = {
    fn parts(it: mxcast::Dispatch) { let mxcast::Dispatch { backend: _backend, reason: _reason, key: _key, .. } = it; let _: &'static str = _backend; let _: &'static str = _reason; let _: mxcast::Key = _key; }
    fn traits_0(it: mxcast::Dispatch) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Error as _;
const _: () = {
    fn parts(it: mxcast::Error) { match it { mxcast::Error::Type { 0: _0 } => { let _: std::string::String = _0; } mxcast::Error::Value { 0: _0 } => { let _: std::string::String = _0; } mxcast::Error::Unavailable { 0: _0 } => { let _: std::string::String = _0; } mxcast::Error::Cuda { 0: _0 } => { let _: std::string::String = _0; } mxcast::Error::Interrupted {  } => {  } _ => {} } }
    fn traits_0(it: mxcast::Error) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::error::Error + std::fmt::Debug + std::fmt::Display + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::ErrorMetric as _;
const _: () = {
    fn parts(it: mxcast::ErrorMetric) { match it { mxcast::ErrorMetric::Mae {  } => {  } mxcast::ErrorMetric::Mse {  } => {  } _ => {} } }
    assert!(mxcast::ErrorMetric::Mae as isize == 0);
    assert!(mxcast::ErrorMetric::Mse as isize == 1);
    fn ALL() -> &'static [mxcast::ErrorMetric] { <mxcast::ErrorMetric>::ALL }
    const fn name<'this>(this: mxcast::ErrorMetric) -> &'static str { <mxcast::ErrorMetric>::name(this) }
    fn traits_0(it: mxcast::ErrorMetric) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::Format as _;
const _: () = {
    fn parts(it: mxcast::Format) { match it { mxcast::Format::Mxfp8 {  } => {  } mxcast::Format::Mxfp8E5m2 {  } => {  } mxcast::Format::Nvfp4 {  } => {  } mxcast::Format::Mxfp4 {  } => {  } _ => {} } }
    assert!(mxcast::Format::Mxfp8 as isize == 0);
    assert!(mxcast::Format::Mxfp8E5m2 as isize == 1);
    assert!(mxcast::Format::Nvfp4 as isize == 2);
    assert!(mxcast::Format::Mxfp4 as isize == 3);
    fn ALL() -> &'static [mxcast::Format] { <mxcast::Format>::ALL }
    const fn name<'this>(this: mxcast::Format) -> &'static str { <mxcast::Format>::name(this) }
    const fn block_size<'this>(this: mxcast::Format) -> usize { <mxcast::Format>::block_size(this) }
    const fn element_dtype<'this>(this: mxcast::Format) -> mxcast::DType { <mxcast::Format>::element_dtype(this) }
    fn traits_0(it: mxcast::Format) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
    fn traits_1(it: mxcast::Recipe) -> impl std::convert::From<mxcast::Format> { it }
};

use mxcast::Groups as _;
const _: () = {
    fn parts<'a>(it: mxcast::Groups<'a>) { let mxcast::Groups { count: _count, rows: _rows, cols: _cols, .. } = it; let _: usize = _count; let _: std::option::Option<mxcast::Tensor<'a>> = _rows; let _: std::option::Option<mxcast::Tensor<'a>> = _cols; }
    fn uniform<'a>(count: usize) -> mxcast::Groups<'a> { <mxcast::Groups<'a>>::uniform(count) }
    fn by_rows<'a>(rows: mxcast::Tensor<'a>) -> mxcast::Groups<'a> { <mxcast::Groups<'a>>::by_rows(rows) }
    fn traits_0<'a>(it: mxcast::Groups<'a>) -> impl std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Hadamard as _;
const _: () = {
    fn parts<'a>(it: mxcast::Hadamard<'a>) { let mxcast::Hadamard { input: _input, output: _output, mask: _mask, .. } = it; let _: mxcast::Input<'a> = _input; let _: mxcast::Tensor<'a> = _output; let _: u16 = _mask; }
    fn new<'a>(input: impl std::convert::Into<mxcast::Input<'a>>, output: mxcast::Tensor<'a>, mask: u16) -> mxcast::Hadamard<'a> { <mxcast::Hadamard<'a>>::new(input, output, mask) }
    fn traits_0<'a>(it: mxcast::Hadamard<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Input as _;
const _: () = {
    fn parts<'a>(it: mxcast::Input<'a>) { let mxcast::Input { x: _x, activation: _activation, parameters: _parameters, grad: _grad, groups: _groups, .. } = it; let _: mxcast::Tensor<'a> = _x; let _: std::option::Option<mxcast::Activation> = _activation; let _: mxcast::ActivationParameters = _parameters; let _: std::option::Option<mxcast::Tensor<'a>> = _grad; let _: std::option::Option<mxcast::Groups<'a>> = _groups; }
    fn matrix<'this>(this: &'this mxcast::Input<'_>) -> (usize,usize,) { <mxcast::Input<'_>>::matrix(this) }
    fn dbias_workspace_shape<'this>(this: &'this mxcast::Input<'_>) -> [usize; 2] { <mxcast::Input<'_>>::dbias_workspace_shape(this) }
    fn traits_0<'a>(it: mxcast::Input<'a>) -> impl std::clone::Clone + std::convert::From<mxcast::Tensor<'a>> + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Key as _;
const _: () = {
    fn parts(it: mxcast::Key) { let mxcast::Key { .. } = it;  }
    const fn get<'this>(this: mxcast::Key) -> u32 { <mxcast::Key>::get(this) }
    fn traits_0(it: mxcast::Key) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Quantize as _;
const _: () = {
    fn parts<'a>(it: mxcast::Quantize<'a>) { let mxcast::Quantize { input: _input, recipe: _recipe, output: _output, amax: _amax, rng: _rng, dbias: _dbias, noop: _noop, .. } = it; let _: mxcast::Input<'a> = _input; let _: mxcast::Recipe = _recipe; let _: mxcast::Buffers<'a> = _output; let _: mxcast::Amax<'a> = _amax; let _: std::option::Option<mxcast::Rng<'a>> = _rng; let _: std::option::Option<mxcast::DBias<'a>> = _dbias; let _: std::option::Option<mxcast::Tensor<'a>> = _noop; }
    fn new<'a>(input: impl std::convert::Into<mxcast::Input<'a>>, recipe: impl std::convert::Into<mxcast::Recipe>, output: mxcast::Buffers<'a>) -> mxcast::Quantize<'a> { <mxcast::Quantize<'a>>::new(input, recipe, output) }
    fn traits_0<'a>(it: mxcast::Quantize<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Quantized as _;
const _: () = {
    fn parts(it: mxcast::Quantized) { let mxcast::Quantized { .. } = it;  }
    fn zeros(shape: &'_ [usize], recipe: impl std::convert::Into<mxcast::Recipe>) -> mxcast::Result<mxcast::Quantized> { <mxcast::Quantized>::zeros(shape, recipe) }
    fn recipe<'this>(this: &'this mxcast::Quantized) -> mxcast::Recipe { <mxcast::Quantized>::recipe(this) }
    fn shape<'this>(this: &'this mxcast::Quantized) -> &'this [usize] { <mxcast::Quantized>::shape(this) }
    fn shapes<'this>(this: &'this mxcast::Quantized) -> &'this mxcast::Shapes { <mxcast::Quantized>::shapes(this) }
    fn data<'this>(this: &'this mxcast::Quantized) -> &'this [u8] { <mxcast::Quantized>::data(this) }
    fn scale<'this>(this: &'this mxcast::Quantized) -> &'this [u8] { <mxcast::Quantized>::scale(this) }
    fn columnwise_data<'this>(this: &'this mxcast::Quantized) -> &'this [u8] { <mxcast::Quantized>::columnwise_data(this) }
    fn columnwise_scale<'this>(this: &'this mxcast::Quantized) -> &'this [u8] { <mxcast::Quantized>::columnwise_scale(this) }
    fn amax<'this>(this: &'this mxcast::Quantized) -> &'this [f32] { <mxcast::Quantized>::amax(this) }
    fn columnwise_amax<'this>(this: &'this mxcast::Quantized) -> &'this [f32] { <mxcast::Quantized>::columnwise_amax(this) }
    fn buffers<'this>(this: &'this mxcast::Quantized) -> mxcast::Buffers<'this> { <mxcast::Quantized>::buffers(this) }
    fn buffers_mut<'this>(this: &'this mut mxcast::Quantized) -> mxcast::Buffers<'this> { <mxcast::Quantized>::buffers_mut(this) }
    fn traits_0(it: mxcast::Quantized) -> impl std::clone::Clone + std::cmp::PartialEq + std::fmt::Debug + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Recipe as _;
const _: () = {
    fn parts(it: mxcast::Recipe) { let mxcast::Recipe { format: _format, rowwise: _rowwise, columnwise: _columnwise, swizzle: _swizzle, block_2d: _block_2d, scale_rounding: _scale_rounding, scale_type: _scale_type, scale_bound: _scale_bound, four_over_six: _four_over_six, four_over_six_fast: _four_over_six_fast, row_scaled: _row_scaled, hadamard: _hadamard, .. } = it; let _: mxcast::Format = _format; let _: bool = _rowwise; let _: bool = _columnwise; let _: bool = _swizzle; let _: bool = _block_2d; let _: std::option::Option<mxcast::ScaleRounding> = _scale_rounding; let _: std::option::Option<mxcast::ScaleType> = _scale_type; let _: std::option::Option<u32> = _scale_bound; let _: std::option::Option<mxcast::ErrorMetric> = _four_over_six; let _: bool = _four_over_six_fast; let _: bool = _row_scaled; let _: std::option::Option<u16> = _hadamard; }
    fn HADAMARD_MASK() -> u16 { <mxcast::Recipe>::HADAMARD_MASK }
    const fn new(format: mxcast::Format) -> mxcast::Recipe { <mxcast::Recipe>::new(format) }
    fn traits_0(it: mxcast::Recipe) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::convert::From<mxcast::Format> + std::fmt::Debug + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Request as _;
const _: () = {
    fn supertraits<'a, This>(it: This) -> impl mxcast::Request<'a> + std::marker::Copy where This: mxcast::Request<'a> { it }
    fn traits_0<'a>(it: mxcast::Dequantize<'a>) -> impl mxcast::Request<'a> { it }
    fn traits_1<'a>(it: mxcast::Swizzle<'a>) -> impl mxcast::Request<'a> { it }
    fn traits_2<'a>(it: mxcast::Quantize<'a>) -> impl mxcast::Request<'a> { it }
    fn traits_3<'a>(it: mxcast::Activate<'a>) -> impl mxcast::Request<'a> { it }
    fn traits_4<'a>(it: mxcast::Hadamard<'a>) -> impl mxcast::Request<'a> { it }
    fn traits_5<'a>(it: mxcast::ComputeAmax<'a>) -> impl mxcast::Request<'a> { it }
};

use mxcast::Result as _;
const _: () = {
    fn alias<T, E>(it: mxcast::Result<T, E>) -> std::result::Result<T, E> { it }
};

use mxcast::Rng as _;
const _: () = {
    fn parts<'a>(it: mxcast::Rng<'a>) { match it { mxcast::Rng::Numbers { 0: _0, 1: _1 } => { let _: u64 = _0; let _: u64 = _1; } mxcast::Rng::Tensor { 0: _0 } => { let _: mxcast::Tensor<'a> = _0; } _ => {} } }
    fn traits_0<'a>(it: mxcast::Rng<'a>) -> impl std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Scalar as _;
const _: () = {
    fn DTYPE<This>() -> mxcast::DType where This: mxcast::Scalar { <This as mxcast::Scalar>::DTYPE }
    fn supertraits<This>(it: This) -> impl mxcast::Scalar + std::marker::Copy + std::default::Default where This: mxcast::Scalar { it }
    fn traits_0(it: u8) -> impl mxcast::Scalar { it }
    fn traits_1(it: i32) -> impl mxcast::Scalar { it }
    fn traits_2(it: i64) -> impl mxcast::Scalar { it }
    fn traits_3(it: f32) -> impl mxcast::Scalar { it }
    fn traits_4(it: mxcast::f16) -> impl mxcast::Scalar { it }
    fn traits_5(it: mxcast::bf16) -> impl mxcast::Scalar { it }
};

use mxcast::ScaleRounding as _;
const _: () = {
    fn parts(it: mxcast::ScaleRounding) { match it { mxcast::ScaleRounding::Up {  } => {  } mxcast::ScaleRounding::Floor {  } => {  } mxcast::ScaleRounding::Even {  } => {  } _ => {} } }
    assert!(mxcast::ScaleRounding::Up as isize == 0);
    assert!(mxcast::ScaleRounding::Floor as isize == 1);
    assert!(mxcast::ScaleRounding::Even as isize == 2);
    fn ALL() -> &'static [mxcast::ScaleRounding] { <mxcast::ScaleRounding>::ALL }
    const fn name<'this>(this: mxcast::ScaleRounding) -> &'static str { <mxcast::ScaleRounding>::name(this) }
    fn traits_0(it: mxcast::ScaleRounding) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::ScaleType as _;
const _: () = {
    fn parts(it: mxcast::ScaleType) { match it { mxcast::ScaleType::E8M0 {  } => {  } mxcast::ScaleType::E4M3 {  } => {  } mxcast::ScaleType::UE5M3 {  } => {  } _ => {} } }
    assert!(mxcast::ScaleType::E8M0 as isize == 0);
    assert!(mxcast::ScaleType::E4M3 as isize == 1);
    assert!(mxcast::ScaleType::UE5M3 as isize == 2);
    fn ALL() -> &'static [mxcast::ScaleType] { <mxcast::ScaleType>::ALL }
    const fn name<'this>(this: mxcast::ScaleType) -> &'static str { <mxcast::ScaleType>::name(this) }
    const fn dtype<'this>(this: mxcast::ScaleType) -> mxcast::DType { <mxcast::ScaleType>::dtype(this) }
    fn traits_0(it: mxcast::ScaleType) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr { it }
};

use mxcast::Shapes as _;
const _: () = {
    fn parts(it: mxcast::Shapes) { let mxcast::Shapes { data: _data, scale: _scale, columnwise_data: _columnwise_data, columnwise_scale: _columnwise_scale, amax: _amax, columnwise_amax: _columnwise_amax, .. } = it; let _: std::option::Option<[usize; 2]> = _data; let _: std::option::Option<[usize; 2]> = _scale; let _: std::option::Option<[usize; 2]> = _columnwise_data; let _: std::option::Option<[usize; 2]> = _columnwise_scale; let _: std::option::Option<[usize; 1]> = _amax; let _: std::option::Option<[usize; 1]> = _columnwise_amax; }
    fn new(shape: &'_ [usize], recipe: impl std::convert::Into<mxcast::Recipe>) -> mxcast::Result<mxcast::Shapes> { <mxcast::Shapes>::new(shape, recipe) }
    fn of(input: &'_ mxcast::Input<'_>, recipe: impl std::convert::Into<mxcast::Recipe>) -> mxcast::Result<mxcast::Shapes> { <mxcast::Shapes>::of(input, recipe) }
    fn traits_0(it: mxcast::Shapes) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Stream as _;
const _: () = {
    fn parts(it: mxcast::Stream) { let mxcast::Stream { .. } = it;  }
    fn DEFAULT() -> mxcast::Stream { <mxcast::Stream>::DEFAULT }
    const unsafe fn from_raw(stream: *mut std::ffi::c_void) -> mxcast::Stream { <mxcast::Stream>::from_raw(stream) }
    const fn as_raw<'this>(this: mxcast::Stream) -> *mut std::ffi::c_void { <mxcast::Stream>::as_raw(this) }
    fn traits_0(it: mxcast::Stream) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Swizzle as _;
const _: () = {
    fn parts<'a>(it: mxcast::Swizzle<'a>) { let mxcast::Swizzle { input: _input, recipe: _recipe, direction: _direction, matrix: _matrix, groups: _groups, output: _output, .. } = it; let _: mxcast::Tensor<'a> = _input; let _: mxcast::Recipe = _recipe; let _: mxcast::Direction = _direction; let _: (usize,usize,) = _matrix; let _: std::option::Option<mxcast::Groups<'a>> = _groups; let _: mxcast::Tensor<'a> = _output; }
    fn new<'a>(input: mxcast::Tensor<'a>, recipe: impl std::convert::Into<mxcast::Recipe>, direction: mxcast::Direction, matrix: (usize,usize,), output: mxcast::Tensor<'a>) -> mxcast::Swizzle<'a> { <mxcast::Swizzle<'a>>::new(input, recipe, direction, matrix, output) }
    fn traits_0<'a>(it: mxcast::Swizzle<'a>) -> impl mxcast::Request<'a> + std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::Tensor as _;
const _: () = {
    fn parts<'a>(it: mxcast::Tensor<'a>) { let mxcast::Tensor { .. } = it;  }
    fn new<'a, T>(values: &'a [T], shape: &'a [usize]) -> mxcast::Result<mxcast::Tensor<'a>> where T: mxcast::Scalar { <mxcast::Tensor<'a>>::new::<T>(values, shape) }
    fn new_mut<'a, T>(values: &'a mut [T], shape: &'a [usize]) -> mxcast::Result<mxcast::Tensor<'a>> where T: mxcast::Scalar { <mxcast::Tensor<'a>>::new_mut::<T>(values, shape) }
    unsafe fn from_raw_parts<'a>(data: *mut std::ffi::c_void, dtype: mxcast::DType, shape: &'a [usize], strides: std::option::Option<&'a [isize]>, device: mxcast::Device) -> mxcast::Result<mxcast::Tensor<'a>> { <mxcast::Tensor<'a>>::from_raw_parts(data, dtype, shape, strides, device) }
    fn read_only<'a, 'this>(this: mxcast::Tensor<'a>) -> mxcast::Tensor<'a> { <mxcast::Tensor<'a>>::read_only(this) }
    fn with_dtype<'a, 'this>(this: mxcast::Tensor<'a>, dtype: mxcast::DType) -> mxcast::Result<mxcast::Tensor<'a>> { <mxcast::Tensor<'a>>::with_dtype(this, dtype) }
    fn data<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> *mut std::ffi::c_void { <mxcast::Tensor<'a>>::data(this) }
    fn dtype<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> mxcast::DType { <mxcast::Tensor<'a>>::dtype(this) }
    fn shape<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> &'a [usize] { <mxcast::Tensor<'a>>::shape(this) }
    fn strides<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> std::option::Option<&'a [isize]> { <mxcast::Tensor<'a>>::strides(this) }
    fn device<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> mxcast::Device { <mxcast::Tensor<'a>>::device(this) }
    fn len<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> usize { <mxcast::Tensor<'a>>::len(this) }
    fn is_empty<'a, 'this>(this: &'this mxcast::Tensor<'a>) -> bool { <mxcast::Tensor<'a>>::is_empty(this) }
    fn traits_0<'a>(it: mxcast::Tensor<'a>) -> impl std::clone::Clone + std::fmt::Debug + std::marker::Copy + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
    fn traits_1<'a>(it: mxcast::Input<'a>) -> impl std::convert::From<mxcast::Tensor<'a>> { it }
};

use mxcast::backend::Arguments as _;
const _: () = {
    fn parts<'a>(it: mxcast::backend::Arguments<'a>) { let mxcast::backend::Arguments { input: _input, data: _data, scale: _scale, columnwise_data: _columnwise_data, columnwise_scale: _columnwise_scale, amax: _amax, noop: _noop, activation_input: _activation_input, workspace: _workspace, stream: _stream, .. } = it; let _: &'a mxcast::backend::DLTensor = _input; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _data; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _scale; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _columnwise_data; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _columnwise_scale; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _amax; let _: *const f32 = _noop; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _activation_input; let _: std::option::Option<&'a mxcast::backend::DLTensor> = _workspace; let _: mxcast::Stream = _stream; }
    fn traits_0<'a>(it: mxcast::backend::Arguments<'a>) -> impl std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::backend::Backend as _;
const _: () = {
    fn build<'this, This>(this: &'this This, config: &'_ mxcast::backend::Config) -> std::result::Result<std::option::Option<std::boxed::Box<dyn mxcast::backend::Kernel>>, mxcast::backend::Failure> where This: mxcast::backend::Backend { <This as mxcast::backend::Backend>::build(this, config) }
    fn verify<'this, This>(this: &'this This) -> bool where This: mxcast::backend::Backend { <This as mxcast::backend::Backend>::verify(this) }
    fn supertraits<This>(it: This) -> impl mxcast::backend::Backend + std::marker::Send + std::marker::Sync + 'static where This: mxcast::backend::Backend { it }
    fn object(it: &dyn mxcast::backend::Backend) {  }
    struct Mine; impl mxcast::backend::Backend for Mine { fn build(self: &'_ Self, config: &'_ mxcast::backend::Config) -> std::result::Result<std::option::Option<std::boxed::Box<dyn mxcast::backend::Kernel>>, mxcast::backend::Failure> { loop {} } }
    fn traits_0<F>(it: F) -> impl mxcast::backend::Backend where F: std::ops::Fn(&'_ mxcast::backend::Config) -> std::result::Result<std::option::Option<std::boxed::Box<dyn mxcast::backend::Kernel>>, mxcast::backend::Failure> + std::marker::Send + std::marker::Sync + 'static { it }
};

use mxcast::backend::Config as _;
const _: () = {
    fn parts(it: mxcast::backend::Config) { let mxcast::backend::Config { format: _format, dtype: _dtype, rowwise: _rowwise, columnwise: _columnwise, swizzle: _swizzle, amax: _amax, dbias: _dbias, activation: _activation, backward: _backward, device: _device, arch: _arch, key: _key, .. } = it; let _: mxcast::Format = _format; let _: mxcast::DType = _dtype; let _: bool = _rowwise; let _: bool = _columnwise; let _: bool = _swizzle; let _: bool = _amax; let _: bool = _dbias; let _: std::option::Option<mxcast::Activation> = _activation; let _: bool = _backward; let _: mxcast::Device = _device; let _: u32 = _arch; let _: mxcast::Key = _key; }
    fn traits_0(it: mxcast::backend::Config) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::fmt::Display + std::marker::Copy + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
};

use mxcast::backend::DLTensor as _;

use mxcast::backend::Failure as _;
const _: () = {
    fn parts(it: mxcast::backend::Failure) { match it { mxcast::backend::Failure::Error { 0: _0 } => { let _: std::string::String = _0; } mxcast::backend::Failure::Interrupted {  } => {  } _ => {} } }
    fn new(message: impl std::fmt::Display) -> mxcast::backend::Failure { <mxcast::backend::Failure>::new(message) }
    fn traits_0(it: mxcast::backend::Failure) -> impl std::clone::Clone + std::cmp::Eq + std::cmp::PartialEq + std::fmt::Debug + std::marker::Send + std::marker::Sync + std::marker::Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { it }
    fn traits_1<E>(it: mxcast::backend::Failure) -> impl std::convert::From<E> where E: std::error::Error { it }
};

use mxcast::backend::Kernel as _;
const _: () = {
    fn launch<'this, This>(this: &'this This, arguments: &'_ mxcast::backend::Arguments<'_>) -> std::result::Result<(), mxcast::backend::Failure> where This: mxcast::backend::Kernel { <This as mxcast::backend::Kernel>::launch(this, arguments) }
    fn supertraits<This>(it: This) -> impl mxcast::backend::Kernel + std::marker::Send + std::marker::Sync + 'static where This: mxcast::backend::Kernel { it }
    fn object(it: &dyn mxcast::backend::Kernel) {  }
    struct Mine; impl mxcast::backend::Kernel for Mine { fn launch(self: &'_ Self, arguments: &'_ mxcast::backend::Arguments<'_>) -> std::result::Result<(), mxcast::backend::Failure> { loop {} } }
    fn traits_0<F>(it: F) -> impl mxcast::backend::Kernel where F: std::ops::Fn(&'_ mxcast::backend::Arguments<'_>) -> std::result::Result<(), mxcast::backend::Failure> + std::marker::Send + std::marker::Sync + 'static { it }
};

use mxcast::bf16 as _;

use mxcast::dequantize as _;
const _: () = {
    fn dequantize<T>(q: &'_ mxcast::Quantized) -> mxcast::Result<std::vec::Vec<T>> where T: mxcast::Scalar { mxcast::dequantize::<T>(q) }
};

use mxcast::f16 as _;

use mxcast::jit_enabled as _;
const _: () = {
    fn jit_enabled() -> bool { mxcast::jit_enabled() }
};

use mxcast::last_dispatch as _;
const _: () = {
    fn last_dispatch() -> std::option::Option<mxcast::Dispatch> { mxcast::last_dispatch() }
};

use mxcast::quantize as _;
const _: () = {
    fn quantize<'a>(input: impl std::convert::Into<mxcast::Input<'a>>, recipe: impl std::convert::Into<mxcast::Recipe>) -> mxcast::Result<mxcast::Quantized> { mxcast::quantize(input, recipe) }
};

use mxcast::register_backend as _;
const _: () = {
    fn register_backend(name: &'_ str, backend: impl mxcast::backend::Backend) -> mxcast::Result<()> { mxcast::register_backend(name, backend) }
};

use mxcast::run as _;
const _: () = {
    fn run<'a>(request: &'_ impl mxcast::Request<'a>, stream: mxcast::Stream) -> mxcast::Result<()> { mxcast::run(request, stream) }
};

use mxcast::set_jit_enabled as _;
const _: () = {
    fn set_jit_enabled(enabled: bool) { mxcast::set_jit_enabled(enabled) }
};

use mxcast::unregister_backend as _;
const _: () = {
    fn unregister_backend(name: &'_ str) -> bool { mxcast::unregister_backend(name) }
};
