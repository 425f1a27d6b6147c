//! `NVTETensor`: the buffers and flags of one tensor.

use std::ffi::{c_int, c_void};

use mxcast::{DType, Error, Format, Recipe, Result, ScaleType};

use super::pool::{Handle, object};
use crate::pointers::{Payload, Written, array, array_start, required};
use crate::types::{Buffer, Mode, Shape, TypeCode};

pub type TensorHandle = Handle<Parts>;

/// The buffers that tensors and groups share, numbered as their parameters are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    RowwiseData,
    ColumnwiseData,
    Scale,
    Amax,
    RowwiseScaleInv,
    ColumnwiseScaleInv,
    ColumnwiseAmax,
}

const SWIZZLED: c_int = 7;
const ROW_SCALED: c_int = 8;
const SCALE_BOUND: c_int = 9;

/// A tensor as C describes it. It owns no memory.
pub struct Parts {
    pub mode: Mode,
    pub swizzled: bool,
    pub row_scaled: bool,
    /// NVFP4's scale bound, unless it is the default.
    pub scale_bound: Option<u32>,
    buffers: [Buffer; 7],
}

object!(Parts, 0xC1, "NVTETensor", Parts::new(Mode::UNQUANTIZED));

impl std::ops::Index<Slot> for Parts {
    type Output = Buffer;

    fn index(&self, slot: Slot) -> &Buffer {
        &self.buffers[slot as usize]
    }
}

impl Parts {
    pub const fn new(mode: Mode) -> Self {
        let buffers = [Buffer::UNSET; 7];
        Self { mode, swizzled: false, row_scaled: false, scale_bound: None, buffers }
    }

    /// Labels the rowwise data, which is the answer to a workspace query.
    pub fn describe_workspace(&mut self, dtype: TypeCode, shape: &[usize]) {
        let buffer = &mut self.buffers[Slot::RowwiseData as usize];
        (buffer.dtype, buffer.shape) = (dtype, Shape::of(shape));
    }

    pub(super) fn buffer(&self, param: c_int) -> Result<&Buffer> {
        self.buffers.get(param as usize).ok_or_else(|| unknown_param(param))
    }

    pub(super) fn set_buffer(
        &mut self,
        param: c_int,
        value: impl FnOnce() -> Result<Buffer>,
    ) -> Result<()> {
        let place = self.buffers.get_mut(param as usize).ok_or_else(|| unknown_param(param))?;
        *place = value()?.checked("the new value")?;
        Ok(())
    }

    /// The rowwise one of two buffers, unless only the columnwise one is set.
    #[inline]
    fn leading(&self, rowwise: Slot, columnwise: Slot) -> Slot {
        if !self[rowwise].is_present() && self[columnwise].is_present() {
            columnwise
        } else {
            rowwise
        }
    }

    /// The data that gives the tensor its type and shape.
    fn leading_data(&self) -> Slot {
        self.leading(Slot::RowwiseData, Slot::ColumnwiseData)
    }

    /// The type of NVFP4's scales, which their dtype chooses.
    #[inline]
    pub fn nvfp4_scale_type(&self) -> ScaleType {
        let scales = &self[self.leading(Slot::RowwiseScaleInv, Slot::ColumnwiseScaleInv)];
        if scales.dtype.known() == Some(DType::UE5M3) { ScaleType::UE5M3 } else { ScaleType::E4M3 }
    }

    pub(super) fn dtype(&self) -> TypeCode {
        self[self.leading_data()].dtype
    }

    /// Whether columnwise data is stored with its last dimension first.
    #[inline]
    pub fn transposes(&self) -> bool {
        self.mode != Mode::MXFP8
    }

    /// The shape of the values.
    fn shape(&self) -> Shape {
        let slot = self.leading_data();
        let mut shape = self[slot].shape;
        if slot == Slot::ColumnwiseData && self.transposes() && shape.sizes().len() > 1 {
            shape.sizes_mut().rotate_left(1);
        }
        shape
    }

    fn bits(&self) -> Result<usize> {
        Ok(self.dtype().get("tensor")?.bits())
    }

    fn resolved_scale_bound(&self) -> u32 {
        let format = self.mode.format().unwrap_or(Format::Mxfp8);
        let mut recipe = Recipe::new(format);
        recipe.scale_bound = self.scale_bound;
        recipe.scale_type = format.has_tensor_scale().then(|| self.nvfp4_scale_type());
        recipe.resolved_scale_bound()
    }

    fn float_pointer(&self, slot: Slot) -> Result<*mut c_void> {
        match &self[slot] {
            buffer if buffer.dtype == TypeCode::F32 => Ok(buffer.data),
            buffer => {
                let name = format_args!("tensor's kNVTE{slot:?}");
                Err(Error::dtype(name, buffer.dtype, "it must be float32"))
            }
        }
    }
}

#[cold]
fn unknown_param(param: c_int) -> Error {
    Error::value("param", param, "this function has no such parameter")
}

fn checked_scale_bound(bound: c_int) -> Result<Option<u32>> {
    match bound {
        0 => Ok(None),
        256 | 448 | 114688 => Ok(Some(bound.cast_unsigned())),
        _ => Err(Error::value("kNVTENVFP4E4M3Max", bound, "it must be 0, 256, 448 or 114688")),
    }
}

/// `NVTETensorPack`.
#[repr(C)]
struct Pack {
    tensors: [TensorHandle; 10],
    size: usize,
}

/// Destroys all of `tensors`, or none if one is not valid.
///
/// # Safety
/// As for [`Handle::destroy`].
unsafe fn destroy_all(tensors: &[TensorHandle]) -> Result<()> {
    let numbered = || tensors.iter().enumerate();
    numbered().try_for_each(|(i, t)| t.get_or_default(format_args!("tensors[{i}]")).map(drop))?;
    // SAFETY: passed on from the caller.
    numbered().try_for_each(|(i, t)| unsafe { t.destroy(format_args!("tensors[{i}]")) })
}

c_functions! {
    fn nvte_create_tensor | mxcast_create_tensor(mode: Mode) -> TensorHandle {
        Ok(Handle::create(Parts::new(mode)))
    }

    fn nvte_create_tensors | mxcast_create_tensors(
        mode: Mode, tensors: *mut TensorHandle, count: usize,
    ) {
        let tensors = array_start("tensors", tensors, count)?;
        for index in 0..count {
            // SAFETY: the caller's array has room for `count` handles.
            unsafe { tensors.add(index).write(Handle::create(Parts::new(mode))) };
        }
        Ok(())
    }

    fn nvte_destroy_tensor | mxcast_destroy_tensor(tensor: TensorHandle) {
        // SAFETY: no other call uses a handle that the caller destroys.
        unsafe { tensor.destroy("tensor") }
    }

    fn nvte_destroy_tensors | mxcast_destroy_tensors(tensors: *const TensorHandle, count: usize) {
        let count = if tensors.is_null() { 0 } else { count };
        // SAFETY: the caller's array has `count` handles, which no other call uses.
        unsafe { destroy_all(array("tensors", tensors, count)?) }
    }

    fn nvte_tensor_pack_create | mxcast_tensor_pack_create(pack: Option<&mut Pack>) {
        let tensors = &mut required("pack", pack)?.tensors;
        tensors.fill_with(|| Handle::create(Parts::new(Mode::UNQUANTIZED)));
        Ok(())
    }

    fn nvte_tensor_pack_destroy | mxcast_tensor_pack_destroy(pack: Option<&Pack>) {
        // SAFETY: no other call uses a handle that the caller destroys.
        pack.map_or(Ok(()), |pack| unsafe { destroy_all(&pack.tensors) })
    }

    fn nvte_make_shape | mxcast_make_shape(sizes: *const usize, ndim: usize) -> Shape {
        let mut shape = Shape::zeros("ndim", ndim)?;
        if !sizes.is_null() {
            // SAFETY: the caller's array has `ndim` sizes.
            shape.sizes_mut().copy_from_slice(unsafe { array("sizes", sizes, ndim)? });
        }
        Ok(shape)
    }

    fn nvte_set_tensor_param_v2 | mxcast_set_tensor_param_v2(
        tensor: TensorHandle, param: c_int, buffer: *const c_void, size: usize,
    ) {
        // SAFETY: the caller's buffer has `size` bytes, and no other call uses the handle.
        let (payload, parts) = unsafe { (Payload::new(buffer, size), tensor.get_mut("tensor")?) };
        match param {
            SWIZZLED => parts.swizzled = payload.flag()?,
            ROW_SCALED => parts.row_scaled = payload.flag()?,
            SCALE_BOUND => parts.scale_bound = checked_scale_bound(payload.read()?)?,
            _ => parts.set_buffer(param, || payload.read())?,
        }
        Ok(())
    }

    fn nvte_get_tensor_param_v2 | mxcast_get_tensor_param_v2(
        tensor: TensorHandle, param: c_int, buffer: *mut c_void, size: usize, written: Written,
    ) {
        let parts = tensor.get_or_default("tensor")?;
        // SAFETY: the caller's buffer has room for `size` bytes.
        let payload = unsafe { Payload::new(buffer, size) };
        match param {
            SWIZZLED => payload.write(parts.swizzled, written),
            ROW_SCALED => payload.write(parts.row_scaled, written),
            SCALE_BOUND => payload.write(parts.resolved_scale_bound(), written),
            _ => payload.write(*parts.buffer(param)?, written),
        }
    }

    fn nvte_set_tensor_param | mxcast_set_tensor_param(
        tensor: Option<&TensorHandle>, param: c_int, value: Option<&Buffer>,
    ) {
        let value = || required("value", value).copied();
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { required("tensor", tensor)?.get_mut("*tensor")? }.set_buffer(param, value)
    }

    fn nvte_get_tensor_param | mxcast_get_tensor_param(
        tensor: TensorHandle, param: c_int,
    ) -> Buffer {
        tensor.get_or_default("tensor")?.buffer(param).copied()
    }

    fn nvte_tensor_data | mxcast_tensor_data(tensor: TensorHandle) -> *mut c_void {
        Ok(tensor.get_or_default("tensor")?[Slot::RowwiseData].data)
    }

    fn nvte_tensor_columnwise_data | mxcast_tensor_columnwise_data(
        tensor: TensorHandle,
    ) -> *mut c_void {
        Ok(tensor.get_or_default("tensor")?[Slot::ColumnwiseData].data)
    }

    fn nvte_tensor_amax | mxcast_tensor_amax(tensor: TensorHandle) -> *mut c_void {
        tensor.get_or_default("tensor")?.float_pointer(Slot::Amax)
    }

    fn nvte_tensor_scale | mxcast_tensor_scale(tensor: TensorHandle) -> *mut c_void {
        tensor.get_or_default("tensor")?.float_pointer(Slot::Scale)
    }

    fn nvte_tensor_scale_inv | mxcast_tensor_scale_inv(tensor: TensorHandle) -> *mut c_void {
        Ok(tensor.get_or_default("tensor")?[Slot::RowwiseScaleInv].data)
    }

    fn nvte_tensor_shape | mxcast_tensor_shape(tensor: TensorHandle) -> Shape {
        Ok(tensor.get("tensor")?.shape())
    }

    fn nvte_tensor_columnwise_shape | mxcast_tensor_columnwise_shape(
        tensor: TensorHandle,
    ) -> Shape {
        Ok(tensor.get("tensor")?[Slot::ColumnwiseData].shape)
    }

    fn nvte_tensor_scale_inv_shape | mxcast_tensor_scale_inv_shape(tensor: TensorHandle) -> Shape {
        Ok(tensor.get_or_default("tensor")?[Slot::RowwiseScaleInv].shape)
    }

    fn nvte_tensor_ndims | mxcast_tensor_ndims(tensor: TensorHandle) -> usize {
        Ok(tensor.get("tensor")?.shape().sizes().len())
    }

    fn nvte_tensor_numel | mxcast_tensor_numel(tensor: TensorHandle) -> usize {
        Ok(tensor.get("tensor")?.shape().len())
    }

    fn nvte_tensor_size | mxcast_tensor_size(tensor: TensorHandle, dim: usize) -> usize {
        let shape = tensor.get("tensor")?.shape();
        let missing = || Error::value("dim", dim, format_args!("the shape is {:?}", shape.sizes()));
        shape.sizes().get(dim).copied().ok_or_else(missing)
    }

    fn nvte_tensor_size_bytes | mxcast_tensor_size_bytes(tensor: TensorHandle) -> usize {
        let parts = tensor.get_or_default("tensor")?;
        Ok(parts.shape().len().saturating_mul(parts.bits()?) / 8)
    }

    fn nvte_tensor_element_size | mxcast_tensor_element_size(tensor: TensorHandle) -> usize {
        let parts = tensor.get_or_default("tensor")?;
        match parts.bits()? {
            ..8 => Err(Error::dtype("tensor", parts.dtype(), "ask for its element size in bits")),
            bits => Ok(bits / 8),
        }
    }

    fn nvte_tensor_element_size_bits | mxcast_tensor_element_size_bits(
        tensor: TensorHandle,
    ) -> usize {
        tensor.get_or_default("tensor")?.bits()
    }

    fn nvte_tensor_type | mxcast_tensor_type(tensor: TensorHandle) -> TypeCode {
        Ok(tensor.get_or_default("tensor")?.dtype())
    }

    fn nvte_tensor_scaling_mode | mxcast_tensor_scaling_mode(tensor: TensorHandle) -> Mode {
        Ok(tensor.get_or_default("tensor")?.mode)
    }
}
