//! The input of a case: values, what is fused into them, and a division into members.

use std::fmt;

use mxcast::{Activate, Activation, ActivationParameters, DBias, DType, Format, Groups, Input};
use mxcast_core::Float;
use mxcast_core::groups::GRANULE;

use crate::compare::CURVE_SLACK;
use crate::fill::{self, Fill};
use crate::{
    Buffer, Case, Chooser, Factors, Grouping, Normalizer, Placement, Shape, Target, Tolerance,
    Views,
};

/// What a pass reads.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Source {
    /// The rows of the values.
    pub rows: usize,
    /// The columns of the values, after the activation.
    pub cols: usize,
    pub dtype: Float,
    pub fill: Fill,
    pub placement: Placement,
    pub activation: Option<Activation>,
    pub parameters: ActivationParameters,
    pub backward: bool,
    pub dbias: bool,
    pub groups: Option<Grouping>,
    /// What the members' rows are multiples of, if they vary.
    pub group_align: usize,
    pub gate_interleave: usize,
    pub factors: Option<Factors>,
    pub norm: Option<Normalizer>,
    /// The FP8 format that `x` is stored in, if it is quantized. The values are then float32.
    pub stored_as: Option<Format>,
}

impl Source {
    /// A plain matrix.
    pub fn new(rows: usize, cols: usize, dtype: Float) -> Self {
        Self {
            rows,
            cols,
            dtype,
            fill: fill::SPREAD,
            placement: Placement::Aligned,
            activation: None,
            parameters: ActivationParameters::default(),
            backward: false,
            dbias: false,
            groups: None,
            group_align: GRANULE,
            gate_interleave: 0,
            factors: None,
            norm: None,
            stored_as: None,
        }
    }

    /// A source that has only its type and kind so far, for [`variations`](Self::variations).
    pub fn kind(dtype: Float, grouped: bool) -> Self {
        Self { groups: grouped.then(|| Grouping::uniform(1)), ..Self::new(0, 0, dtype) }
    }

    /// The kind of source whose members have any number of rows.
    pub fn ragged_kind(dtype: Float) -> Self {
        Self { group_align: 1, ..Self::kind(dtype, true) }
    }

    /// The same kind of source in another shape.
    pub fn shaped(&self, shape: impl Into<Shape>) -> Self {
        let Shape { rows, cols, groups, align } = shape.into();
        Self { rows, cols, groups, group_align: align, ..self.clone() }
    }

    /// The same with every tensor at an aligned address, which is where kernels take short cuts.
    pub fn aligned(self) -> Self {
        Self {
            placement: self.placement.aligned(),
            norm: self.norm.map(Normalizer::aligned),
            ..self
        }
    }

    /// The shapes that suit this kind. `one_width` rules out groups whose columns vary.
    pub fn usual_shapes(&self, one_width: bool) -> Vec<Shape> {
        let has_rows = self.factors.is_some() || self.stored_as.is_some();
        match self.groups {
            None => Shape::usual_matrices(),
            Some(_) if self.group_align != GRANULE => Shape::usual_ragged_groups(),
            Some(_) => Shape::usual_groups(one_width || has_rows || self.is_gated() || self.dbias),
        }
    }

    /// Sources for the same kernel, in its usual shapes; see [`in_shapes`](Self::in_shapes).
    pub fn variations(
        &self,
        chooser: &mut Chooser,
        multiples: (usize, usize),
        one_width: bool,
    ) -> Vec<Self> {
        self.in_shapes(chooser, multiples, self.usual_shapes(one_width))
    }

    /// Sources for the same kernel, in various places and with various values. The `shapes` grow
    /// until each member's rows and columns are `multiples`.
    pub fn in_shapes(
        &self,
        chooser: &mut Chooser,
        multiples: (usize, usize),
        shapes: Vec<Shape>,
    ) -> Vec<Self> {
        let halves = if self.is_gated() && self.backward { 2 } else { 1 };
        let placements = [
            Placement::Shifted(self.dtype.bytes()),
            Placement::Shifted(16),
            Placement::Window { start: 64, extra: 64 },
            Placement::Window { start: 1, extra: 3 },
        ];
        let has_sums = self.dbias || self.factors.is_some_and(|factors| factors.gradient.is_some());
        let fills: &[Fill] = match (self.is_exact(), has_sums) {
            (true, false) if self.norm.is_some() => &[fill::TOKENS, fill::ODD_TOKENS],
            _ if self.norm.is_some() => &[fill::NORMAL],
            (false, _) => &[fill::NORMAL],
            (true, true) => &[fill::NORMAL, fill::SPREAD, fill::TIES],
            (true, false) => fill::ALL,
        };
        let first_fill = chooser.one(&[0, 1, 2, 3, 4, 5]);
        let vary = |(index, shape): (usize, Shape)| {
            let turn = if self.gate_interleave == 0 { 0 } else { chooser.one(&[32, 64, 96]) };
            let of_cols = multiples.1.max(halves * turn.max(1));
            let mut source = self.shaped(shape.fitted((multiples.0, of_cols)));
            (source.fill, source.gate_interleave) =
                (fills[(first_fill + index) % fills.len()], turn);
            source.placement =
                if chooser.flag() { chooser.one(&placements) } else { Placement::Aligned };
            if let Some(groups) = &mut source.groups {
                groups.dtype = chooser.one(&[DType::I32, DType::I64]);
            }
            source.norm = self.norm.map(|norm| norm.varied(chooser, self.dtype));
            source
        };
        shapes.into_iter().enumerate().map(vary).collect()
    }

    /// Whether the input has two halves.
    pub fn is_gated(&self) -> bool {
        self.activation.is_some_and(Activation::is_gated)
    }

    /// Whether every backend computes the same values.
    pub fn is_exact(&self) -> bool {
        self.activation.is_none_or(Activation::is_exact)
    }

    /// The number of members.
    pub fn count(&self) -> usize {
        self.groups.as_ref().map_or(1, |groups| groups.count)
    }

    /// The rows and columns of each member. Their sizes must be legal.
    pub fn members(&self) -> Vec<(usize, usize)> {
        let Some(Grouping { count, rows, cols, .. }) = &self.groups else {
            return vec![(self.rows, self.cols)];
        };
        let common_rows = if cols.is_some() { self.rows } else { self.rows / count };
        let size = |sizes: &Option<Vec<i64>>, i: usize| sizes.as_ref().map(|s| s[i] as usize);
        let member = |i| (size(rows, i).unwrap_or(common_rows), size(cols, i).unwrap_or(self.cols));
        (0..*count).map(member).collect()
    }

    /// The tolerance of these values, or their amax, once rounded to `dtype`.
    pub fn tolerance(&self, dtype: Float) -> Tolerance {
        if self.is_exact() { Tolerance::Exact } else { Tolerance::Close(dtype, vec![CURVE_SLACK]) }
    }

    /// The sizes of the members, if they vary.
    pub fn size_buffers(&self) -> Vec<Buffer> {
        let Some(Grouping { rows, cols, dtype, .. }) = &self.groups else { return Vec::new() };
        let sizes = [("group_sizes", rows), ("group_columns", cols)].into_iter();
        sizes
            .filter_map(|(name, sizes)| Some(Buffer::integers(name, *dtype, sizes.as_ref()?)))
            .collect()
    }

    /// An input of `width` columns. `salt` tells it from the others.
    pub(crate) fn matrix(&self, name: &'static str, width: usize, salt: u64) -> Buffer {
        let Self { rows, dtype, .. } = *self;
        let bytes = self.fill.matrix(rows, width, dtype, (rows + width) as u64 + salt);
        Buffer::new(name, dtype.dtype(), &[rows, width], bytes).placed(self.placement)
    }

    /// Any FP8 elements, and their scales: any at all under the wilder fills, and else near 1.
    fn quantized_input(&self, format: Format) -> Vec<Buffer> {
        let Self { rows, cols, dtype, .. } = *self;
        let is_wild = [fill::EXTREME.0, fill::SPECIAL.0].contains(&self.fill.0);
        let bytes = |width: usize, salt| {
            let spot = move |i| fill::Spot { row: i / width, col: i % width, dtype, salt };
            (0..rows * width).map(move |i| spot(i).noise(1) as u8)
        };
        let (shift, stride) = match self.placement {
            Placement::Aligned => (0, format.blocks(cols).next_multiple_of(4)),
            Placement::Window { start, .. } => (start, format.blocks(cols) + 1),
            _ => (4, format.blocks(cols)),
        };
        let scales = bytes(stride, 1).map(|code| if is_wild { code } else { 120 + code % 12 });
        [
            Buffer::new("x", format.element_dtype(), &[rows, cols], bytes(cols, 0).collect()),
            Buffer::new("x_scale", DType::U8, &[rows, stride], scales.collect()),
        ]
        .map(|buffer| buffer.placed(Placement::Shifted(shift)))
        .into()
    }

    /// The input, what is fused into it, its sizes, and the buffers of dbias.
    pub fn buffers(&self) -> Vec<Buffer> {
        let Self { cols, dtype, .. } = *self;
        let halves = if self.is_gated() { 2 } else { 1 };
        let mut buffers = match (self.stored_as, self.backward) {
            (Some(format), _) => self.quantized_input(format),
            (_, false) => vec![self.matrix("x", cols * halves, 0)],
            (_, true) => {
                vec![self.matrix("x", cols, 0), self.matrix("grad", cols / halves, 1 << 40)]
            }
        };
        buffers.extend(self.factors.map_or(Vec::new(), |factors| factors.buffers(self, &buffers)));
        buffers.extend(self.norm.iter().flat_map(|norm| norm.buffers(self)));
        buffers.extend(self.size_buffers());
        if self.dbias {
            let sums = Buffer::poisoned("dbias", dtype.dtype(), &[self.count(), cols]);
            let (workspace, slack) = self.measure_sums(buffers.clone());
            buffers.push(sums.within(Tolerance::Close(dtype, slack)));
            buffers
                .push(Buffer::poisoned("workspace", DType::F32, &workspace).within(Tolerance::Any));
        }
        buffers
    }

    /// The shape of dbias's workspace, and each column's slack: 2^-18 of the sum of magnitudes.
    fn measure_sums(&self, mut buffers: Vec<Buffer>) -> ([usize; 2], Vec<f32>) {
        buffers.push(Buffer::floats("out", vec![0.0; self.rows * self.cols]));
        buffers.last_mut().unwrap().shape = vec![self.rows, self.cols];
        let (source, shape) = (self.clone(), std::rc::Rc::new(std::cell::Cell::new([0; 2])));
        let workspace = shape.clone();
        let values = Case::new("the values", buffers, move |views, target| {
            workspace.set(source.input(views).dbias_workspace_shape());
            let mut request = Activate::new(source.input(views), views.get("out"));
            request.norm = source.norm.map(|norm| norm.request(views));
            target.run(&request)
        });
        let curve = if self.is_exact() { 0.0 } else { CURVE_SLACK * (self.rows as f32).sqrt() };
        let mut slack = vec![curve; self.cols];
        // Sizes that the reference refuses leave nothing to compare.
        let values = values.observe(Target::Reference).map(|outcome| outcome["out"].values());
        for (index, value) in values.unwrap_or_default().into_iter().enumerate() {
            slack[index % self.cols] += value.abs() / (1 << 18) as f32;
        }
        (shape.get(), slack)
    }

    /// The division of a call.
    pub fn groups<'a>(&self, views: &'a Views) -> Option<Groups<'a>> {
        let mut groups = Groups::uniform(self.groups.as_ref()?.count);
        (groups.rows, groups.cols) = (views.get("group_sizes"), views.get("group_columns"));
        groups.align = self.group_align;
        Some(groups)
    }

    /// The input of a call.
    pub fn input<'a>(&self, views: &'a Views) -> Input<'a> {
        let mut input = Input::from(views.tensor("x"));
        (input.activation, input.parameters) = (self.activation, self.parameters);
        (input.grad, input.groups) = (views.get("grad"), self.groups(views));
        (input.gate_interleave, input.row_factors) =
            (self.gate_interleave, views.get("row_factors"));
        input
    }

    /// The column sums of a call.
    pub fn sums<'a>(&self, views: &'a Views) -> Option<DBias<'a>> {
        Some(DBias::new(views.get("dbias")?, views.tensor("workspace")))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, cols, dtype, fill, placement, .. } = self;
        write!(f, "{rows}x{cols} {dtype} {} {placement:?}", fill.0)?;
        if let Some(activation) = self.activation {
            write!(f, " {activation} {}", if self.backward { "backward" } else { "forward" })?;
        }
        if self.dbias {
            f.write_str(" dbias")?;
        }
        if self.gate_interleave != 0 {
            write!(f, " gate_interleave={}", self.gate_interleave)?;
        }
        self.factors.iter().try_for_each(|factors| write!(f, " {factors:?}"))?;
        self.norm.iter().try_for_each(|norm| write!(f, " {norm}"))?;
        self.stored_as.iter().try_for_each(|format| write!(f, " stored as {format}"))?;
        if self.group_align != GRANULE {
            write!(f, " group_align={}", self.group_align)?;
        }
        match &self.groups {
            Some(Grouping { count: count @ 17.., rows: Some(rows), dtype, .. }) => {
                write!(f, " {count} members, {dtype} rows {:?} ...", &rows[..14])
            }
            groups => groups.iter().try_for_each(|groups| write!(f, " {groups:?}")),
        }
    }
}
