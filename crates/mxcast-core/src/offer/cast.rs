//! A quantized tensor among a job's arguments: its description, and how two casts compare.

use super::trial::{Pair, Verdict, near};
use super::{Access, Description, Setting, View};
use crate::groups::{Extent, Member};
use crate::job::{Blocks, GlobalAmax, Scales, Side};
use crate::layout::{Order, Packing, ScaleLayout, TILE_BLOCKS, TILE_LINES};
use crate::minifloat::decode_e8m0;
use crate::reference::element_index;
use crate::shapes::Dims;
use crate::{DType, Direction, Format, Recipe, ScaleType};

/// The names of the parts of one copy.
#[derive(Clone, Copy)]
pub(super) struct Names {
    pub data: &'static str,
    pub scale: &'static str,
    pub amax: &'static str,
    /// Stands in for an amax that is in no tensor.
    pub amax_value: &'static str,
}

impl Names {
    pub fn of(direction: Direction) -> Self {
        match direction {
            Direction::Rowwise => {
                Self { data: "data", scale: "scale", amax: "amax", amax_value: "amax_value" }
            }
            Direction::Columnwise => Self {
                data: "columnwise_data",
                scale: "columnwise_scale",
                amax: "columnwise_amax",
                amax_value: "columnwise_amax_value",
            },
        }
    }
}

/// How one copy of a quantized tensor is stored.
#[derive(Clone, Copy)]
pub(super) struct Storage {
    pub packing: Packing,
    pub scale_dtype: DType,
    pub direction: Direction,
    pub extent: Extent,
    /// If not, compact scales have no padding at all.
    pub pad_scales: bool,
}

/// Whether `scales` are whole tiles.
pub(super) fn is_padded(Scales { layout, .. }: &Scales) -> bool {
    layout.padded_lines.is_multiple_of(TILE_LINES)
        && layout.padded_blocks.is_multiple_of(TILE_BLOCKS)
}

impl Storage {
    /// The layout that kernels expect, in the order that `scales` has now.
    fn layout(&self, scales: &Scales) -> ScaleLayout {
        let (Extent { rows, cols, .. }, order) = (self.extent, scales.layout.order);
        let padded =
            ScaleLayout::new(self.packing, self.direction, rows, cols, order == Order::Swizzled);
        if self.pad_scales {
            padded
        } else {
            padded.within(padded.unpadded_shape()).unwrap_or(padded)
        }
    }

    /// Gives `scales` that layout. A ragged group's get just the room that its `members` need.
    pub fn fit(&self, scales: &mut Scales, members: &[Member]) {
        let Self { packing: Packing { format, .. }, direction, extent, .. } = *self;
        scales.layout = self.layout(scales);
        scales.len = match members.last() {
            Some(last) if extent.is_ragged() => last.end_of_scales(format, direction),
            _ => extent.scale_bytes(format, direction),
        };
    }
}

impl Description {
    /// The data and the scales of one copy.
    pub(super) fn side(
        &mut self,
        names: Names,
        side: &mut Side,
        storage: &Storage,
        access: Access,
    ) {
        let Storage { packing, direction, extent, .. } = *storage;
        let dims = extent.data_dims(packing, direction);
        let view = View::matrix(packing.format.data_dtype(), dims.matrix()).ranked_as(dims);
        self.tensor(names.data, &mut side.data, view, access);
        self.scales(names.scale, &mut side.scales, storage, access);
    }

    /// A scale tensor. The padding of a lone matrix's is zeroed for the kernel that writes it.
    pub(super) fn scales(
        &mut self,
        name: &'static str,
        scales: &mut Scales,
        storage: &Storage,
        access: Access,
    ) {
        let Storage { packing, scale_dtype, direction, extent, .. } = *storage;
        let dims = match is_padded(scales) {
            false => Dims::Matrix(scales.layout.unpadded_shape()),
            true if extent.is_ragged() => Dims::Flat(scales.len),
            true => extent.scale_dims(packing, direction),
        };
        let view = View::table(scale_dtype, dims.matrix()).ranked_as(dims);
        self.require(view.len() > 0, super::EMPTY);
        self.tensor(name, &mut scales.data, view, access);
        let is_expected = scales.layout == storage.layout(scales);
        self.require(is_expected, "backends need scales of the padded shape, or with no padding");
        if extent.split.is_none() && access == Access::Write && scales.layout.has_padding() {
            // Padding lies all over a scale tensor, so the whole is cleared.
            self.zero_first(scales.data, scales.layout.bytes());
        }
    }

    /// The option `name`, which is off if scales have no padding.
    pub(super) fn pad_scales(&mut self, name: &'static str, pad_scales: bool) {
        self.varies(!pad_scales);
        self.usually_on(name, pad_scales);
    }

    /// The `len` amaxes that block scales are relative to, or the one number that replaces them.
    /// Gains take their place under other names.
    pub(super) fn global_amax(&mut self, names: Names, amax: &mut GlobalAmax, len: usize) {
        let [tensor, number] = match self.varies(amax.is_gain) {
            true => ["global_scale", "global_scale_value"],
            false => [names.amax, names.amax_value],
        };
        match self.varies(amax.data.is_null()) {
            true => self.number(number, amax.value),
            false => {
                self.tensor(tensor, &mut amax.data, View::vector(DType::F32, len), Access::Read)
            }
        }
    }

    /// The options `scale_type` and `scale_bound`. `range` is what the amax is mapped to.
    pub(super) fn scale_options(&mut self, format: Format, scale_type: ScaleType, range: f32) {
        self.named_scale_options(["scale_type", "scale_bound"], format, scale_type, range);
    }

    /// The same two options under other names, for a job with several quantized tensors.
    pub(super) fn named_scale_options(
        &mut self,
        [type_name, bound_name]: [&'static str; 2],
        format: Format,
        scale_type: ScaleType,
        range: f32,
    ) {
        let mut usual = Recipe::new(format);
        let is_usual = scale_type == usual.resolved_scale_type();
        self.choice(type_name, (!is_usual).then_some(scale_type.name()));
        usual.scale_type = Some(scale_type);
        // Validation allows one bound besides the default.
        if self.varies(range != usual.range()) {
            let bound = range / format.element().largest();
            self.option(bound_name, Some(Setting::Integer(bound as i64)));
        }
    }
}

/// The shares of codes and of scales that inexact values may change.
const CHANGED_CODES: f32 = 0.005;
const CHANGED_SCALES: f32 = 0.02;

/// Checks that no more than a `share` of the `count` numbers in the tensor `name` have `changed`.
fn few_changed(name: &str, changed: usize, count: usize, share: f32) -> Verdict {
    match changed <= (count as f32 * share).ceil() as usize {
        true => Ok(()),
        false => Err(format!("{changed} of the {count} codes in {name} differ")),
    }
}

/// One quantized value.
struct Element {
    code: u8,
    value: f32,
    /// The distance to the next code.
    step: f32,
}

/// One copy of a cast, as the two kernels of a trial wrote it.
pub(super) struct Copies<'a> {
    pub pair: &'a Pair<'a>,
    pub blocks: &'a Blocks,
    pub side: &'a Side,
    pub storage: Storage,
    /// How far the values may be off before they are cast, if they may.
    pub slack: Option<f32>,
}

impl Copies<'_> {
    /// Where one member's scales begin, and their layout.
    fn layout(&self, member: &Member) -> (usize, ScaleLayout) {
        let Storage { packing: Packing { format, .. }, direction, extent, .. } = self.storage;
        let scales = self.side.scales.of_member(&extent, member, format, direction);
        (member.first_scale(format, direction), scales.layout)
    }

    /// A few scales that follow from inexact values may differ, and are judged with their elements.
    pub fn scales(&self) -> Verdict {
        let name = Names::of(self.storage.direction).scale;
        if self.slack.is_none() {
            return self.pair.identical(name);
        }
        let [mut expected, mut found] = self.pair.bytes(name).map(<[u8]>::to_vec);
        let (mut changed, mut count) = (0, 0);
        for (first, layout) in self.pair.members().iter().map(|member| self.layout(member)) {
            for index in 0..layout.lines * layout.blocks {
                let at = first + layout.offset(index / layout.blocks, index % layout.blocks);
                changed += usize::from(expected[at] != found[at]);
                (expected[at], found[at]) = (0, 0);
            }
            count += layout.lines * layout.blocks;
        }
        few_changed(name, changed, count, CHANGED_SCALES)?;
        match expected.iter().zip(found).position(|(&expected, found)| expected != found) {
            None => Ok(()),
            Some(at) => {
                Err(format!("byte {at} of {name} is padding, and not {:#04x}", expected[at]))
            }
        }
    }

    /// Reads the expected and the found element at a row and column of `member`.
    fn reader(&self, member: &Member) -> impl Fn(usize, usize) -> [Element; 2] {
        let Storage { packing: packing @ Packing { format, .. }, direction, .. } = self.storage;
        let Blocks { scheme, range, .. } = *self.blocks;
        let (names, element) = (Names::of(direction), format.element());
        let [data, scales] = [names.data, names.scale].map(|name| self.pair.bytes(name));
        let amaxes = [names.amax, "amax", "global_scale"].map(|name| self.pair.floats(name));
        let amaxes = amaxes.into_iter().find(|amaxes| !amaxes.is_empty()).unwrap_or_default();
        let (amax, (first_scale, layout)) = (self.side.amax, self.layout(member));
        move |row, col| {
            let (line, position) = direction.orient(row, col);
            let index = element_index(packing, direction, member, line, position);
            let at = member.first_amax(direction, scheme.row_scaled)
                + if scheme.row_scaled { line } else { 0 };
            let given = if amax.data.is_null() { amax.value } else { amaxes[at] };
            let amax = if amax.is_gain { range / given } else { given };
            [0, 1].map(|kernel| {
                let byte = data[kernel][format.data_bytes(index)];
                let code = if format.packs_pairs() { byte >> (index % 2 * 4) & 0xF } else { byte };
                let block = position / format.block_size();
                let scale = scales[kernel][first_scale + layout.offset(line, block)];
                let factor = match scheme.scale_type.minifloat() {
                    None => decode_e8m0(scale),
                    Some(scale_type) => scale_type.decode(scale) * amax / range,
                };
                let magnitude = code & !element.sign;
                let lower = magnitude.min(element.largest_code - 1);
                Element {
                    code: if magnitude == 0 { 0 } else { code },
                    value: element.decode(code) * factor,
                    step: (element.decode(lower + 1) - element.decode(lower)) * factor,
                }
            })
        }
    }

    /// The sign of a zero is free, and inexact values may land on a neighbouring code now and then.
    pub fn elements(&self) -> Verdict {
        let name = Names::of(self.storage.direction).data;
        // Under another scale, stochastic rounding may go the other way as well.
        let steps = if self.blocks.scheme.stochastic { 2.0 } else { 1.0 };
        let (mut changed, mut count) = (0, 0);
        for member in self.pair.members() {
            let (read, Member { rows, cols, first_row, .. }) = (self.reader(member), *member);
            for (row, col) in (0..rows * cols).map(|index| (index / cols, index % cols)) {
                let [expected, found] = read(row, col);
                changed += usize::from(expected.code != found.code);
                let fits = self.slack.map_or(changed == 0, |slack| {
                    near(expected.value, found.value, expected.step.max(found.step) * steps + slack)
                });
                if !fits {
                    let [expected, found] = [expected, found]
                        .map(|each| format!("{:e} (code {:#04x})", each.value, each.code));
                    let row = first_row + row;
                    return Err(format!(
                        "element ({row}, {col}) of {name} is {found}, not {expected}"
                    ));
                }
            }
            count += rows * cols;
        }
        few_changed(name, changed, count, CHANGED_CODES)?;
        let [expected, found] = self
            .pair
            .bytes(name)
            .map(|bytes| &bytes[self.storage.packing.format.data_bytes(count)..]);
        if expected == found {
            Ok(())
        } else {
            Err(format!("it wrote {name} past the last member"))
        }
    }
}
