//! The calls that move scales between the compact and the swizzled order.

use mxcast::{Direction, Error, Result, Swizzle};
use mxcast_core::layout::scale_shape;

use super::quantized::{Labels, Quantized, slots};
use super::{Memory, Operand, Roles, run, run_all};
use crate::handles::Slot;
use crate::types::{RawStream, product};

/// The order that the output gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Towards {
    Swizzled,
    Compact,
}

/// The scales of one tensor or group, and where they go.
pub struct Reorder {
    from: Quantized,
    to: Quantized,
    /// Whether the rowwise and the columnwise scales move.
    moves: [bool; 2],
    labels: Labels,
    /// For each direction, the shape of one member's scales without rows of padding, and with them.
    member_shapes: [[[usize; 2]; 2]; 2],
}

impl Reorder {
    /// The compact tensor's scales give the direction. A group may have both.
    pub fn new(input: Operand, output: Operand, towards: Towards) -> Result<Self> {
        let swizzles = towards == Towards::Swizzled;
        let (from, to) = (Quantized::of_scales(input)?, Quantized::of_scales(output)?);
        if input.parts.mode != output.parts.mode {
            return Err(output.parts.mode.refuse(output.name, "it must be that of the input"));
        }
        for (operand, expected) in [(&input, !swizzles), (&output, swizzles)] {
            if operand.parts.swizzled != expected {
                let name = format_args!("{}'s WithGEMMSwizzledScales flag", operand.name);
                let rule = format_args!("it must be {} before this call", u8::from(expected));
                return Err(Error::value(name, u8::from(!expected), rule));
            }
            if operand.group.is_none()
                && !operand.has(Slot::RowwiseData)
                && !operand.has(Slot::ColumnwiseData)
            {
                let rule = "the shape of its data is needed, though the pointer may be null";
                return Err(Error::value(operand.name, "without data", rule));
            }
        }
        let (rows, cols) = input.matrix();
        output.check_matches(&input, (rows, cols))?;
        if from.recipe.scale_type != to.recipe.scale_type {
            let [from, to] = [&from, &to].map(|tensor| tensor.recipe.resolved_scale_type().dtype());
            let rule = format_args!("those of {} are {from}", input.name);
            return Err(Error::dtype(format_args!("{}'s scale tensor", output.name), to, rule));
        }

        let compact = if swizzles { &input } else { &output };
        let moves = [Slot::RowwiseScaleInv, Slot::ColumnwiseScaleInv].map(|slot| compact.has(slot));
        let found = match moves {
            _ if rows == 0 || cols == 0 => None,
            [false, false] => Some("without scales"),
            [true, true] if input.group.is_none() => Some("scaled in both directions"),
            _ => None,
        };
        if let Some(found) = found {
            return Err(Error::value(compact.name, found, "it needs the scales of one direction"));
        }

        let (format, rows) =
            (from.recipe.format, rows / input.group.map_or(1, |group| group.count));
        let [rowwise, columnwise] = [Direction::Rowwise, Direction::Columnwise]
            .map(|direction| scale_shape(from.packing(), direction, rows, cols));
        let member_shapes =
            [[[rows, rowwise[1]], rowwise], [[format.blocks(rows), columnwise[1]], columnwise]];
        Ok(Self { from, to, moves, labels: Labels::Exact, member_shapes })
    }

    /// Accepts scales of any shape that holds them.
    pub fn any_shape(self) -> Self {
        Self { labels: Labels::AnyShape, ..self }
    }

    /// Runs it on one tensor, without allocating.
    pub fn run(&self, stream: RawStream) -> Result<()> {
        self.directions().try_for_each(|direction| {
            let request = Memory::settle(|memory| self.whole(direction, memory))?;
            run(&request, &self.roles(), stream)
        })
    }

    /// Runs all, or none if one is not valid.
    pub fn run_all(all: &[Self], stream: RawStream) -> Result<()> {
        let requests = Memory::settle(|memory| {
            let mut requests = Vec::new();
            for one in all {
                for direction in one.directions() {
                    let mut add = |request| requests.push((request, one.roles()));
                    match one.packed_members(direction)? {
                        Some(count) => (0..count).try_for_each(|index| {
                            one.member(direction, index, memory).map(&mut add)
                        })?,
                        None => add(one.whole(direction, memory)?),
                    }
                }
            }
            Ok(requests)
        })?;
        run_all(&requests, stream)
    }

    fn directions(&self) -> impl Iterator<Item = Direction> {
        Direction::ALL.iter().copied().filter(|&direction| self.moves[direction as usize])
    }

    fn roles(&self) -> Roles<'_> {
        let (from, to) = (&self.from.operand, &self.to.operand);
        Roles { values: [Some(("scale", from)), Some(("out", to)), None], quantized: None }
    }

    fn whole(&self, direction: Direction, memory: &mut Memory) -> Result<Swizzle<'_>> {
        let operand = &self.from.operand;
        let [from, to] = [&self.from, &self.to].map(|tensor| match operand.group {
            Some(_) => tensor.group_scales(direction, memory),
            None => tensor.matrix_scales(direction, self.labels, memory),
        });
        let mut request = Swizzle::new(from?, self.from.recipe, direction, operand.matrix(), to?);
        request.groups = operand.members(memory)?;
        if let Some(groups) = &mut request.groups {
            // TransformerEngine swizzles members of any size.
            groups.align = 1;
        }
        Ok(request)
    }

    /// The number of members, if the compact input has no rows of padding between their scales, as
    /// after a cast of one tall matrix. Only its length tells, and where that fits both forms,
    /// TransformerEngine takes the members as padded.
    fn packed_members(&self, direction: Direction) -> Result<Option<usize>> {
        let (from, (_, slot)) = (&self.from, slots(direction));
        let Some(group) = from.operand.group.filter(|_| from.is_tall() && !from.recipe.swizzle)
        else {
            return Ok(None);
        };
        let scales = &from.operand.buffer(slot).shape;
        let [packed, padded] = self.member_shapes[direction as usize]
            .map(|shape| group.count.saturating_mul(product(&shape)));
        if scales.len() == padded {
            return Ok(None);
        }
        if !(packed..padded).contains(&scales.len()) {
            let rule = format_args!(
                "the members' scales are [{padded}] if each is padded, and [{packed}] if none is"
            );
            return Err(Error::shape(from.operand.label(slot), scales.sizes(), rule));
        }
        Ok(Some(group.count))
    }

    /// From one member's part of the packed scales to its own padded ones.
    fn member(
        &self,
        direction: Direction,
        index: usize,
        memory: &mut Memory,
    ) -> Result<Swizzle<'_>> {
        let ((_, slot), [packed, padded]) =
            (slots(direction), &self.member_shapes[direction as usize]);
        let [from, to] = [(&self.from, packed), (&self.to, padded)].map(|(tensor, shape)| {
            let (operand, dtype) =
                (&tensor.operand, tensor.scale_dtype(direction, Labels::AnyShape)?);
            let first = index.saturating_mul(product(shape));
            memory.window(operand.label(slot), operand.buffer(slot), Some(dtype), first, shape)
        });
        let matrix = (self.member_shapes[0][0][0], self.from.operand.matrix().1);
        Ok(Swizzle::new(from?, self.from.recipe, direction, matrix, to?))
    }
}
