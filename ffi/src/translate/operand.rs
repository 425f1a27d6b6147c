//! A tensor or a group as an argument: its name, and views of its buffers.

use std::fmt::{self, Display};

use mxcast::{Device, Error, Groups, Result, Tensor};

use super::Memory;
use crate::handles::{Group, GroupHandle, Parts, Slot, TensorHandle};
use crate::pointers::array;
use crate::types::{Buffer, product};

/// What the header calls an argument, or an element of one.
#[derive(Clone, Copy)]
pub struct Name(pub &'static str, pub Option<usize>);

impl From<&'static str> for Name {
    fn from(argument: &'static str) -> Self {
        Self(argument, None)
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(index) => write!(f, "{}[{index}]", self.0),
            None => f.write_str(self.0),
        }
    }
}

/// A tensor argument.
#[derive(Clone, Copy)]
pub struct Operand {
    pub name: Name,
    pub parts: &'static Parts,
    pub group: Option<&'static Group>,
    part: Part,
}

/// What a call takes from a tensor.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    /// The values from this row on, with this shape.
    Rows(usize, [usize; 2]),
    /// Its rowwise data and scales, as the columnwise copy.
    Transposed,
}

impl TensorHandle {
    #[inline(always)]
    pub fn named(self, name: impl Into<Name>) -> Result<Operand> {
        let name = name.into();
        Ok(Operand { name, parts: self.get(name)?, group: None, part: Part::Whole })
    }

    /// The tensor of an optional argument.
    #[inline]
    pub fn unless_null(self, name: &'static str) -> Result<Option<Operand>> {
        (!self.is_null()).then(|| self.named(name)).transpose()
    }

    /// The same for an argument that also counts as absent if its data pointer is null.
    #[inline]
    pub fn if_given(self, name: &'static str) -> Result<Option<Operand>> {
        let operand = self.unless_null(name)?;
        Ok(operand.filter(|operand| !operand.parts[Slot::RowwiseData].data.is_null()))
    }
}

impl GroupHandle {
    pub fn named(self, name: &'static str) -> Result<Operand> {
        let group = self.get(name)?;
        Ok(Operand {
            name: name.into(),
            parts: &group.parts,
            group: Some(group),
            part: Part::Whole,
        })
    }
}

impl Operand {
    /// The tensors of an array argument.
    ///
    /// # Safety
    /// `handles` must be null or hold `count` handles.
    pub unsafe fn each(
        name: &'static str,
        handles: *const TensorHandle,
        count: usize,
    ) -> Result<Vec<Self>> {
        // SAFETY: passed on from the caller.
        let handles = unsafe { array(name, handles, count)? }.iter().enumerate();
        handles.map(|(index, handle)| handle.named(Name(name, Some(index)))).collect()
    }

    /// Cuts the values into runs of rows.
    pub fn split(self, splits: &[usize]) -> Result<impl Iterator<Item = Self>> {
        let (rows, cols) = self.matrix();
        let total = splits.iter().fold(0, |total: usize, &split| total.saturating_add(split));
        if total != rows {
            let rule = format_args!("{} has {rows} rows", self.name);
            return Err(Error::value("the sum of splits", total, rule));
        }
        Ok(splits.iter().scan(0, move |next, &rows| {
            let first = std::mem::replace(next, *next + rows);
            Some(Self { part: Part::Rows(first, [rows, cols]), ..self })
        }))
    }

    /// A group without the spare rows that follow its first `rows`.
    pub fn first_rows(self, rows: usize) -> Self {
        Self { part: Part::Rows(0, [rows, self.matrix().1]), ..self }
    }

    /// A tensor with a value for each row of `input`. That of a group may have more, to be left out.
    pub fn for_rows_of(self, input: &Self) -> Self {
        let (len, _) = input.matrix();
        let is_longer = input.group.is_some() && self.buffer(Slot::RowwiseData).shape.len() > len;
        if is_longer { Self { part: Part::Rows(0, [1, len]), ..self } } else { self }
    }

    /// Whether the call takes only some of its rows.
    pub fn is_cut(&self) -> bool {
        matches!(self.part, Part::Rows(..))
    }

    /// The same tensor, whose rowwise data and scales hold a columnwise copy.
    pub fn transposed(self) -> Self {
        Self { part: Part::Transposed, ..self }
    }

    /// The parameter that serves as `slot`, if any does.
    #[inline]
    fn resolve(&self, slot: Slot) -> Option<Slot> {
        match (self.part, slot) {
            (Part::Transposed, Slot::ColumnwiseData) => Some(Slot::RowwiseData),
            (Part::Transposed, Slot::ColumnwiseScaleInv) => Some(Slot::RowwiseScaleInv),
            (Part::Transposed, Slot::RowwiseData | Slot::ColumnwiseAmax) => None,
            _ => Some(slot),
        }
    }

    #[inline(always)]
    pub fn buffer(&self, slot: Slot) -> &'static Buffer {
        self.resolve(slot).map_or(&Buffer::UNSET, |slot| &self.parts[slot])
    }

    /// What errors call the buffer in `slot`, such as "output's kNVTEAmax".
    pub fn label(&self, slot: Slot) -> Label<'_> {
        Label(self, slot)
    }

    /// Whether `slot` is set. The flat buffers of an empty group tell that by their dtype alone.
    #[inline(always)]
    pub fn has(&self, slot: Slot) -> bool {
        let buffer = self.buffer(slot);
        buffer.is_present()
            || self
                .group
                .is_some_and(|group| group.shape.len() == 0 && buffer.dtype != Buffer::UNSET.dtype)
    }

    #[cold]
    pub fn missing(&self, slot: Slot) -> Error {
        Error::value(self.label(slot), "not set", "this call needs it")
    }

    /// The rows and columns of the values.
    #[inline(always)]
    pub fn matrix(&self) -> (usize, usize) {
        let (rowwise, columnwise) =
            (self.buffer(Slot::RowwiseData), self.buffer(Slot::ColumnwiseData));
        let (sizes, transposed) = match (self.group, &self.part) {
            (_, Part::Rows(_, shape)) => (&shape[..], false),
            (Some(group), _) => (group.shape.sizes(), false),
            _ if rowwise.is_present() || !columnwise.is_present() => (rowwise.shape.sizes(), false),
            _ => (columnwise.shape.sizes(), self.parts.transposes()),
        };
        match sizes {
            [] => (1, 1),
            [cols, rows @ ..] if transposed => (product(rows), *cols),
            [rows, cols] => (*rows, *cols),
            [rows @ .., cols] => (product(rows), *cols),
        }
    }

    /// The buffer in `slot`, as it is labelled.
    #[inline(always)]
    pub fn view(&self, slot: Slot, memory: &mut Memory) -> Result<Tensor<'static>> {
        memory.view(self.label(slot), self.buffer(slot))
    }

    /// The buffer in `slot`, unless its pointer is null. Amaxes are present by that alone.
    #[inline(always)]
    pub fn pointed(&self, slot: Slot, memory: &mut Memory) -> Result<Option<Tensor<'static>>> {
        (!self.buffer(slot).data.is_null()).then(|| self.view(slot, memory)).transpose()
    }

    /// The rowwise data of a tensor that holds unquantized values.
    #[inline(always)]
    pub fn values(&self, memory: &mut Memory) -> Result<Tensor<'_>> {
        for slot in [Slot::Scale, Slot::RowwiseScaleInv, Slot::ColumnwiseScaleInv] {
            if !self.buffer(slot).data.is_null() {
                let rule =
                    "an unquantized tensor has no scales, and per-tensor FP8 is not supported";
                return Err(Error::value(self.label(slot), "set", rule));
            }
        }
        let data = Slot::RowwiseData;
        match (self.group, &self.part) {
            (Some(_), _) => self.whole_group(data, memory),
            _ if !self.has(data) => Err(self.missing(data)),
            (None, Part::Rows(first, shape)) => {
                let first = first.saturating_mul(shape[1]);
                memory.window(self.label(data), self.buffer(data), None, first, shape)
            }
            (None, _) => self.view(data, memory),
        }
    }

    /// The [values](Self::values) of an argument with one for each of `rows`. Without rows, it
    /// looks as if it were not set.
    pub fn per_row(&self, rows: usize, memory: &mut Memory) -> Result<Tensor<'_>> {
        let data = Slot::RowwiseData;
        if rows == 0 && !self.has(data) { self.view(data, memory) } else { self.values(memory) }
    }

    /// The [values](Self::values) of an optional argument.
    #[inline(always)]
    pub fn values_of<'a>(
        operand: &'a Option<Self>,
        memory: &mut Memory,
    ) -> Result<Option<Tensor<'a>>> {
        operand.as_ref().map(|operand| operand.values(memory)).transpose()
    }

    /// A group's flat data as one matrix of its logical shape.
    pub fn whole_group(&self, slot: Slot, memory: &mut Memory) -> Result<Tensor<'_>> {
        let buffer = self.buffer(slot);
        let shape = match &self.part {
            Part::Rows(_, shape) => shape,
            _ => self.group.map_or(&buffer.shape, |group| &group.shape).sizes(),
        };
        memory.window(self.label(slot), buffer, None, 0, shape)
    }

    /// How a group divides into members.
    #[inline]
    pub fn members(&self, memory: &mut Memory) -> Result<Option<Groups<'static>>> {
        self.group.map(|group| self.divide(group, memory)).transpose()
    }

    fn divide(&self, group: &'static Group, memory: &mut Memory) -> Result<Groups<'static>> {
        let mut sizes = |buffer: &'static Buffer| {
            buffer.is_present().then(|| memory.view(self.name, buffer)).transpose()
        };
        let mut members = Groups::uniform(group.count);
        (members.rows, members.cols) = (sizes(&group.first_dims)?, sizes(&group.last_dims)?);
        members.align = group.align.unwrap_or(members.align);
        if group.varies() {
            self.check_offsets(&members, memory.view(self.name, &group.offsets)?)?;
        }
        Ok(members)
    }

    /// The core derives offsets from the sizes. Those on the host must agree with it.
    fn check_offsets(&self, members: &Groups, offsets: Tensor) -> Result<()> {
        let name = format_args!("{}'s kNVTEGroupedTensorOffsets", self.name);
        if offsets.data().is_null() || offsets.len().checked_sub(1) != Some(members.count) {
            let rule = format_args!(
                "{} members that vary need one offset each, and the end",
                members.count
            );
            return Err(Error::shape(name, offsets.shape(), rule));
        }
        let mut arrays = [members.rows, members.cols, Some(offsets)].into_iter().flatten();
        if !arrays.all(|array| array.device() == Device::Cpu) {
            return Ok(());
        }
        let (rows, cols) = self.matrix();
        // Wrong sizes are reported with the request.
        let Ok(extent) = Groups::checked_extent(&Some(*members), rows, cols) else { return Ok(()) };
        // SAFETY: the sizes are on the host.
        let ends = unsafe { extent.members() }.map(|m| m.first_element + m.rows * m.cols);
        for (index, expected) in std::iter::once(0).chain(ends).enumerate() {
            // SAFETY: the offsets are on the host, and there is one more than there are members.
            let found = unsafe { offsets.data().cast::<i64>().add(index).read_unaligned() };
            if usize::try_from(found) != Ok(expected) {
                let rule = format_args!("members lie back to back, so it must be {expected}");
                return Err(Error::value(format_args!("{name}[{index}]"), found, rule));
            }
        }
        Ok(())
    }

    /// Checks that this tensor has `matrix` for its values, and as many members as `other`.
    #[inline(always)]
    pub fn check_matches(&self, other: &Self, matrix: (usize, usize)) -> Result<()> {
        let [count, expected] = [self, other].map(|operand| operand.group.map(|group| group.count));
        if let (Some(count), Some(expected)) = (count, expected)
            && count != expected
        {
            let rule = format_args!("{} has {expected}", other.name);
            return Err(Error::value(format_args!("{}'s member count", self.name), count, rule));
        }
        let ((rows, cols), found) = (matrix, self.matrix());
        if found != matrix && (rows != 0 && cols != 0 || found.0 != 0 && found.1 != 0) {
            let rule = format_args!("for this {} it must be {rows} x {cols}", other.name);
            return Err(Error::value(self.name, format_args!("{} x {}", found.0, found.1), rule));
        }
        Ok(())
    }
}

/// The name of one buffer of an argument.
#[derive(Clone, Copy)]
pub struct Label<'a>(&'a Operand, Slot);

impl Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(operand, slot) = *self;
        let prefix = if operand.group.is_some() { "kNVTEGrouped" } else { "kNVTE" };
        write!(f, "{}'s {prefix}{:?}", operand.name, operand.resolve(slot).unwrap_or(slot))
    }
}
