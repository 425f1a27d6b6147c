//! A job by names: its operation, its options and the arguments of its kernel.

use std::{fmt, ptr};

use arrayvec::ArrayVec;

use crate::dl::{self, DLTensor};
use crate::groups::Extent;
use crate::job::{Clear, Job, Matrix};
use crate::numbering::Numbered;
use crate::shapes::Dims;
use crate::{DType, Device, Float, Format};

/// The value of an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// On or off.
    Flag(bool),
    /// A number that selects the kernel, such as a scale bound.
    Integer(i64),
    /// One of several choices, such as an activation.
    Name(&'static str),
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => flag.fmt(f),
            Self::Integer(integer) => integer.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// What a kernel does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads it.
    Read,
    /// It overwrites it, or raises it to a maximum. Either can be done again after a failure.
    Write,
    /// It replaces it with a result of its old contents, which a failure may have destroyed.
    Update,
}

/// The value of an argument.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    /// A tensor.
    Tensor(View, Access),
    /// An integer.
    Integer(i64),
    /// A real number.
    Number(f32),
}

/// A row-major vector or matrix, with the arrays that its `DLTensor` points to.
#[derive(Clone, Copy, Debug)]
pub struct View {
    data: *mut u8,
    pub(super) dtype: DType,
    /// A vector is one row.
    pub(super) shape: [usize; 2],
    strides: [usize; 2],
    is_vector: bool,
    alignment: u8,
}

impl View {
    /// A matrix of values or elements, which kernels load 16 bytes at a time.
    pub(super) fn matrix(dtype: DType, shape: [usize; 2]) -> Self {
        let strides = [shape[1], 1];
        Self { data: ptr::null_mut(), dtype, shape, strides, is_vector: false, alignment: 16 }
    }

    /// A matrix of scales or sums, which need only be aligned to 4 bytes.
    pub(super) fn table(dtype: DType, shape: [usize; 2]) -> Self {
        Self { alignment: 4, ..Self::matrix(dtype, shape) }
    }

    /// A vector that need only be aligned to 4 bytes.
    pub(super) fn vector(dtype: DType, len: usize) -> Self {
        Self::table(dtype, [1, len]).flat()
    }

    /// The same elements as a vector.
    pub(super) fn flat(self) -> Self {
        Self { is_vector: true, shape: [1, self.len()], ..self }
    }

    /// A vector if `dims` is flat.
    pub(super) fn ranked_as(self, dims: Dims) -> Self {
        if matches!(dims, Dims::Flat(_)) { self.flat() } else { self }
    }

    pub(super) fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    pub(super) fn bytes(&self) -> usize {
        self.len() * self.dtype.bits() / 8
    }

    /// A `DLTensor` that borrows this view's shape and strides.
    #[inline]
    pub fn export(&self, device: Device) -> DLTensor {
        let first = usize::from(self.is_vector);
        DLTensor {
            data: self.data.cast(),
            ctx: dl::context(device),
            ndim: 2 - first as i32,
            dtype: dl::data_type(self.dtype),
            shape: self.shape[first..].as_ptr().cast_mut().cast(),
            strides: self.strides[first..].as_ptr().cast_mut().cast(),
            byte_offset: 0,
        }
    }
}

/// A job's pointer, of any type.
pub(super) trait Pointer: Copy {
    fn erased(self) -> *mut u8;
    fn typed(pointer: *mut u8) -> Self;
}

macro_rules! pointers {
    ($($type:ty),+) => {$(
        impl<T> Pointer for $type {
            fn erased(self) -> *mut u8 {
                self as _
            }

            fn typed(pointer: *mut u8) -> Self {
                pointer as _
            }
        }
    )+};
}

pointers!(*const T, *mut T);

/// What a job says of itself. Names are those of the Python API.
#[derive(Default)]
pub struct Description {
    /// The name of the function.
    pub operation: &'static str,
    /// The block-scaled format, if there is one.
    pub format: Option<Format>,
    /// The type of the unquantized values, if there are any.
    pub dtype: Option<Float>,
    /// The options that differ from their defaults.
    pub options: ArrayVec<(&'static str, Setting), { Self::ROOM }>,
    /// The kernel's arguments, in order, but for the stream.
    pub arguments: ArrayVec<(&'static str, Value), { Self::ROOM }>,
    /// Numbers what a built-in kernel finds out as it runs, but a registered one is built for, such
    /// as which optional arguments there are. With the job's configuration it fixes all names above.
    pub form: u32,
    /// Why no registered kernel can take this one call.
    pub obstacle: Option<&'static str>,
    /// The bits of `form` that are in use.
    form_bits: u32,
    pub(super) clear_padding: Option<Job<'static>>,
    /// New addresses for the job's tensors, the last one first. It is empty outside trials.
    pub(super) addresses: Vec<*mut u8>,
}

impl Description {
    /// The most options, and the most arguments, that a job can have.
    pub const ROOM: usize = 24;

    /// Whether a kernel that fails may have destroyed an input.
    pub fn updates_in_place(&self) -> bool {
        self.arguments.iter().any(|(_, value)| matches!(value, Value::Tensor(_, Access::Update)))
    }

    pub(super) fn name(
        &mut self,
        name: &'static str,
        format: Option<Format>,
        dtype: Option<Float>,
    ) {
        (self.operation, self.format, self.dtype) = (name, format, dtype);
    }

    /// Notes a choice that the job's configuration lacks, and returns it. The usual choice should be
    /// the one numbered zero.
    pub(super) fn varies<T: Numbered>(&mut self, choice: T) -> T {
        self.form |= choice.number() << self.form_bits;
        self.form_bits += T::COUNT.next_power_of_two().ilog2();
        assert!(self.form_bits < u32::BITS, "{} has too many forms", self.operation);
        choice
    }

    pub(super) fn require(&mut self, holds: bool, reason: &'static str) {
        if !holds {
            self.obstacle.get_or_insert(reason);
        }
    }

    /// Kernels may count on whole 16-byte loads in every row.
    pub(super) fn require_width(&mut self, cols: usize) {
        const REASON: &str = "backends need a last dimension that is a multiple of 16";
        self.require(cols.is_multiple_of(16), REASON);
    }

    /// An option that is off by default.
    pub(super) fn flag(&mut self, name: &'static str, on: bool) {
        self.option(name, on.then_some(Setting::Flag(true)));
    }

    /// An option that is on by default.
    pub(super) fn usually_on(&mut self, name: &'static str, on: bool) {
        self.option(name, (!on).then_some(Setting::Flag(false)));
    }

    /// An option whose default is `None`.
    pub(super) fn choice(&mut self, name: &'static str, choice: Option<&'static str>) {
        self.option(name, choice.map(Setting::Name));
    }

    pub(super) fn option(&mut self, name: &'static str, setting: Option<Setting>) {
        if let Some(setting) = setting {
            self.options.push((name, setting));
        }
    }

    pub(super) fn directions(&mut self, rowwise: bool, columnwise: bool) {
        self.usually_on("rowwise", rowwise);
        self.flag("columnwise", columnwise);
    }

    pub(super) fn integer(&mut self, name: &'static str, value: i64) {
        self.arguments.push((name, Value::Integer(value)));
    }

    pub(super) fn number(&mut self, name: &'static str, value: f32) {
        self.arguments.push((name, Value::Number(value)));
    }

    /// A tensor at `pointer`, unless that is null.
    pub(super) fn tensor<P: Pointer>(
        &mut self,
        name: &'static str,
        pointer: &mut P,
        view: View,
        access: Access,
    ) {
        const ALIGNMENT: &str =
            "backends need values and data aligned to 16 bytes, and the rest to 4";
        if pointer.erased().is_null() {
            return;
        }
        let data = self.addresses.pop().unwrap_or(pointer.erased());
        *pointer = P::typed(data);
        self.require(view.len() <= i32::MAX as usize, "backends take fewer than 2^31 elements");
        self.require(data.addr() & (usize::from(view.alignment) - 1) == 0, ALIGNMENT);
        self.arguments.push((name, Value::Tensor(View { data, ..view }, access)));
    }

    /// Rows that the kernel reads.
    pub(super) fn input(&mut self, name: &'static str, matrix: &mut Matrix, view: View) {
        self.require(matrix.stride == view.shape[1], "backends need contiguous input");
        self.tensor(name, &mut matrix.data, view, Access::Read);
    }

    /// The division into members, if there is one.
    pub(super) fn groups(&mut self, extent: &mut Extent) {
        let is_ragged = extent.is_ragged();
        let Some(split) = &mut extent.split else { return };
        self.flag("grouped", true);
        self.varies(is_ragged);
        self.flag("ragged", is_ragged);
        if split.rows.is_none() && split.cols.is_none() {
            self.integer("members", split.count as i64);
        }
        for (name, sizes) in [("group_sizes", &mut split.rows), ("group_columns", &mut split.cols)]
        {
            self.varies(sizes.map(|sizes| sizes.wide));
            let Some(sizes) = sizes else { continue };
            let dtype = if sizes.wide { DType::I64 } else { DType::I32 };
            self.choice(name, Some(dtype.name()));
            self.tensor(name, &mut sizes.data, View::vector(dtype, split.count), Access::Read);
        }
    }

    /// Has up to two outputs zeroed before the kernel runs.
    pub(super) fn zero_first(&mut self, data: *mut u8, bytes: usize) {
        match &mut self.clear_padding {
            Some(Job::Clear(clear)) => clear.ranges[1] = (data, bytes),
            none => {
                let ranges = [(data, bytes), (ptr::null_mut(), 0)];
                *none = Some(Job::Clear(Clear { ranges, noop: ptr::null() }));
            }
        }
    }

    /// The optional noop flag, which must be the last argument.
    pub(super) fn noop(&mut self, flag: &mut *const f32) {
        self.varies(!flag.is_null());
        self.tensor("noop", flag, View::vector(DType::F32, 1), Access::Read);
        if let Some(Job::Clear(clear)) = &mut self.clear_padding {
            clear.noop = *flag;
        }
    }
}
