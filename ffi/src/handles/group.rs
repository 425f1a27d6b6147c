//! `NVTEGroupedTensor`: matrices that lie back to back in flat buffers.

use std::ffi::{c_int, c_void};

use mxcast::{Error, Result};

use super::Parts;
use super::pool::{Handle, object};
use crate::pointers::{Payload, Written};
use crate::types::{Buffer, Mode, Shape, TypeCode};

pub type GroupHandle = Handle<Group>;

const FIRST_DIMS: c_int = 7;
const LAST_DIMS: c_int = 8;
const OFFSETS: c_int = 9;
const SWIZZLED: c_int = 10;

/// A group as C describes it.
pub struct Group {
    pub parts: Parts,
    pub count: usize,
    /// The shape of the whole.
    pub shape: Shape,
    pub first_dims: Buffer,
    pub last_dims: Buffer,
    pub offsets: Buffer,
    /// What the members' rows are multiples of, if the caller has said.
    pub align: Option<usize>,
}

object!(Group, 0xC2, "NVTEGroupedTensor", Group::new(Mode::UNQUANTIZED, 0, Shape::UNSET));

impl Group {
    const fn new(mode: Mode, count: usize, shape: Shape) -> Self {
        let unset = Buffer { dtype: TypeCode::I64, ..Buffer::UNSET };
        let parts = Parts::new(mode);
        Self {
            parts,
            count,
            shape,
            first_dims: unset,
            last_dims: unset,
            offsets: unset,
            align: None,
        }
    }

    /// Whether the members differ in shape.
    pub fn varies(&self) -> bool {
        self.first_dims.is_present() || self.last_dims.is_present()
    }

    /// Whether the members have one width, and differ in their rows.
    pub fn only_rows_vary(&self) -> bool {
        self.first_dims.is_present() && !self.last_dims.is_present()
    }
}

fn integers(name: &str, payload: &Payload) -> Result<Buffer> {
    match payload.read::<Buffer>()? {
        buffer if buffer.dtype == TypeCode::I64 => buffer.checked(name),
        buffer => Err(Error::dtype(name, buffer.dtype, "it must be int64")),
    }
}

c_functions! {
    fn nvte_create_grouped_tensor | mxcast_create_grouped_tensor(
        mode: Mode, count: usize, logical_shape: Shape,
    ) -> GroupHandle {
        let shape = logical_shape.checked("logical_shape")?;
        if count == 0 {
            return Err(Error::value("count", count, "a group needs at least one member"));
        }
        if shape.sizes().len() != 2 {
            return Err(Error::shape("logical_shape", shape.sizes(), "it must have two dimensions"));
        }
        Ok(Handle::create(Group::new(mode, count, shape)))
    }

    fn nvte_destroy_grouped_tensor | mxcast_destroy_grouped_tensor(tensor: GroupHandle) {
        // SAFETY: no other call uses a handle that the caller destroys.
        unsafe { tensor.destroy("tensor") }
    }

    fn nvte_set_grouped_tensor_param | mxcast_set_grouped_tensor_param(
        tensor: GroupHandle, param: c_int, buffer: *const c_void, size: usize,
    ) {
        // SAFETY: the caller's buffer has `size` bytes, and no other call uses the handle.
        let (payload, group) = unsafe { (Payload::new(buffer, size), tensor.get_mut("tensor")?) };
        match param {
            FIRST_DIMS => group.first_dims = integers("kNVTEGroupedFirstDims", &payload)?,
            LAST_DIMS => group.last_dims = integers("kNVTEGroupedLastDims", &payload)?,
            OFFSETS => group.offsets = integers("kNVTEGroupedTensorOffsets", &payload)?,
            SWIZZLED => group.parts.swizzled = payload.flag()?,
            _ => group.parts.set_buffer(param, || payload.read())?,
        }
        Ok(())
    }

    fn nvte_get_grouped_tensor_param | mxcast_get_grouped_tensor_param(
        tensor: GroupHandle, param: c_int, buffer: *mut c_void, size: usize, written: Written,
    ) {
        let group = tensor.get_or_default("tensor")?;
        // SAFETY: the caller's buffer has room for `size` bytes.
        let payload = unsafe { Payload::new(buffer, size) };
        match param {
            FIRST_DIMS => payload.write(group.first_dims, written),
            LAST_DIMS => payload.write(group.last_dims, written),
            OFFSETS => payload.write(group.offsets, written),
            SWIZZLED => payload.write(group.parts.swizzled, written),
            _ => payload.write(*group.parts.buffer(param)?, written),
        }
    }

    fn mxcast_set_group_align(tensor: GroupHandle, align: usize) {
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { tensor.get_mut("tensor")? }.align = (align != 0).then_some(align);
        Ok(())
    }

    fn nvte_grouped_tensor_num_tensors | mxcast_grouped_tensor_num_tensors(
        tensor: GroupHandle,
    ) -> usize {
        Ok(tensor.get_or_default("tensor")?.count)
    }

    fn nvte_grouped_tensor_type | mxcast_grouped_tensor_type(tensor: GroupHandle) -> TypeCode {
        Ok(tensor.get_or_default("tensor")?.parts.dtype())
    }

    fn nvte_grouped_tensor_scaling_mode | mxcast_grouped_tensor_scaling_mode(
        tensor: GroupHandle,
    ) -> Mode {
        Ok(tensor.get_or_default("tensor")?.parts.mode)
    }

    fn nvte_get_grouped_tensor_logical_shape | mxcast_get_grouped_tensor_logical_shape(
        tensor: GroupHandle,
    ) -> Shape {
        Ok(tensor.get_or_default("tensor")?.shape)
    }
}
