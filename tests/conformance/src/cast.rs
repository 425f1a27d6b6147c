//! Cases that quantize.

use std::fmt;

use mxcast::{Amax, AmaxValue, Buffers, DType, Dequantize, Direction, Quantize, Recipe, Rng};
use mxcast_core::Float;
use mxcast_core::groups::{Extent, Integers, Split};
use mxcast_core::layout::{ScaleLayout, data_shape, scale_shape};

use crate::compare::{CURVE_SLACK, close_values, few_codes_differ};
use crate::fill::{self, Fill};
use crate::{
    Buffer, Case, Chooser, Outcome, Placement, Shape, Source, Target, Tolerance, Verdict, Views,
};

/// The names of a direction's data, scales and amax.
pub fn names(direction: Direction) -> [&'static str; 3] {
    match direction {
        Direction::Rowwise => ["data", "scale", "amax"],
        Direction::Columnwise => ["columnwise_data", "columnwise_scale", "columnwise_amax"],
    }
}

/// Where the amax of a cast comes from. Later members and the columnwise copy get other values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AmaxMode {
    /// There is none.
    Absent,
    /// The cast computes it.
    Compute,
    /// The output holds it: NVFP4 reads it, and the MX formats raise it.
    InPlace(f32),
    /// It is given as a number.
    Number(f32),
    /// It is given as a tensor.
    Tensor(f32),
    /// A global scale is given instead, as a number.
    GainNumber(f32),
    /// A global scale is given instead, as a tensor.
    GainTensor(f32),
}

/// The shape of a scale tensor. That of a group is flat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleShape {
    /// Whole tiles.
    Padded,
    /// The same in one dimension.
    Flat,
    /// No padding, unless swizzled. A ragged group has room for its own sizes and no others.
    Tight,
    /// Larger than whole tiles both ways.
    Oversized,
}

impl ScaleShape {
    /// All four.
    pub const ALL: &[Self] = &[Self::Padded, Self::Flat, Self::Tight, Self::Oversized];
}

impl Source {
    /// The extent, for its sizes alone: it cannot list the members.
    pub fn extent(&self) -> Extent {
        let unread = |_| Integers { data: std::ptr::null_mut(), wide: true };
        let split = self.groups.as_ref().map(|groups| Split {
            count: groups.count,
            rows: groups.rows.as_ref().map(unread),
            cols: groups.cols.as_ref().map(unread),
            align: [self.group_align; 2],
        });
        Extent { rows: self.rows, cols: self.cols, split }
    }
}

/// A poisoned buffer for one direction's elements.
pub fn data_buffer(source: &Source, recipe: &Recipe, direction: Direction) -> Buffer {
    let shape = match source.groups {
        Some(_) => vec![recipe.format.data_bytes(source.rows * source.cols + 1)],
        None => data_shape(recipe.packing(), direction, source.rows, source.cols).into(),
    };
    Buffer::poisoned(names(direction)[0], DType::U8, &shape)
}

/// A poisoned buffer for one direction's scales.
pub fn scale_buffer(
    source: &Source,
    recipe: &Recipe,
    direction: Direction,
    shape: ScaleShape,
) -> Buffer {
    let (format, Source { rows, cols, .. }) = (recipe.format, source);
    let (packing, extent) = (recipe.packing(), source.extent());
    let [outer, inner] = scale_shape(packing, direction, *rows, *cols);
    let shape = match shape {
        _ if extent.is_ragged() && (shape == ScaleShape::Tight || extent.cols_vary()) => {
            let bytes =
                |(rows, cols)| ScaleLayout::new(packing, direction, rows, cols, false).bytes();
            vec![source.members().into_iter().map(bytes).sum()]
        }
        _ if source.groups.is_some() => vec![extent.scale_bytes(format, direction)],
        ScaleShape::Flat => vec![outer * inner],
        ScaleShape::Oversized => vec![outer + 2, inner + 3],
        ScaleShape::Tight if !recipe.swizzle => {
            let layout = ScaleLayout::new(format, direction, *rows, *cols, false);
            match direction == Direction::Rowwise || packing.transposes(direction) {
                true => vec![layout.lines, layout.blocks],
                false => vec![layout.blocks, layout.lines],
            }
        }
        _ => vec![outer, inner],
    };
    Buffer::poisoned(names(direction)[1], recipe.resolved_scale_type().dtype(), &shape)
}

impl Views<'_> {
    /// The parts of a quantized tensor.
    pub fn quantized(&self) -> Buffers<'_> {
        let mut buffers = Buffers::default();
        [buffers.data, buffers.scale, buffers.amax] =
            names(Direction::Rowwise).map(|name| self.get(name));
        [buffers.columnwise_data, buffers.columnwise_scale, buffers.columnwise_amax] =
            names(Direction::Columnwise).map(|name| self.get(name));
        buffers
    }
}

/// The mean squares of a layer's inputs: they span many powers of two, and a few are zero.
const IMPORTANCE: Fill = Fill("importance", |spot| match spot.noise(1) % 23 {
    _ if spot.noise(32) % 9 == 4 => 0,
    0 => 0,
    step => spot.of(spot.normal().abs() * 2_f32.powi(step as i32 - 12)),
});

/// A call of [`Quantize`].
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Cast {
    pub source: Source,
    pub recipe: Recipe,
    pub amax: AmaxMode,
    /// Whether there is a columnwise amax even if the recipe needs none.
    pub two_amaxes: bool,
    /// The seed and offset of stochastic rounding. A state with an odd seed is passed as a tensor.
    pub rng: Option<[u64; 2]>,
    pub noop: Option<f32>,
    /// Whether the search weights the columns.
    pub importance: bool,
    pub scale_shape: ScaleShape,
    /// How far the data and scales are from an aligned address.
    pub shift: usize,
}

impl Cast {
    /// A cast into aligned, padded buffers. NVFP4 computes its amax.
    pub fn new(source: Source, recipe: impl Into<Recipe>) -> Self {
        let recipe = recipe.into();
        Self {
            source,
            recipe,
            amax: if recipe.format.has_tensor_scale() {
                AmaxMode::Compute
            } else {
                AmaxMode::Absent
            },
            two_amaxes: false,
            rng: None,
            noop: None,
            importance: false,
            scale_shape: ScaleShape::Padded,
            shift: 0,
        }
    }

    /// Casts by the same kernel, with various run-time arguments.
    pub fn variations(self) -> Vec<Self> {
        self.varied(self.source.usual_shapes(self.recipe.row_scaled))
    }

    /// The same in these shapes. An amax that is computed always is, which may be another kernel's
    /// work, and one that is given may become a global scale.
    pub fn in_shapes(&self, shapes: Vec<Shape>) -> Vec<Self> {
        let Recipe { format, rowwise, row_scaled, hadamard, .. } = self.recipe;
        let computes = self.amax == AmaxMode::Compute && format.has_tensor_scale() && !row_scaled;
        let vary = |(index, cast): (usize, Self)| {
            let takes_gain = index % 2 == 1 && !(hadamard.is_some() && rowwise);
            let amax = match cast.amax {
                _ if computes => AmaxMode::Compute,
                AmaxMode::Number(amax) if takes_gain => AmaxMode::GainNumber(2000.0 / amax),
                AmaxMode::Tensor(amax) if takes_gain => AmaxMode::GainTensor(2000.0 / amax),
                amax => amax,
            };
            Self { amax, ..cast }
        };
        self.varied(shapes).into_iter().enumerate().map(vary).collect()
    }

    /// [`in_shapes`](Self::in_shapes), for those that suit the source.
    pub fn in_usual_shapes(&self) -> Vec<Self> {
        self.in_shapes(self.source.usual_shapes(self.recipe.row_scaled || self.importance))
    }

    /// The same with every tensor at an aligned address, which is where kernels take short cuts.
    pub fn aligned(self) -> Self {
        Self { source: self.source.aligned(), shift: 0, ..self }
    }

    fn varied(&self, shapes: Vec<Shape>) -> Vec<Self> {
        let Self { source, recipe, .. } = self;
        let chooser = &mut Chooser::new(self.to_string());
        let pairs =
            |direction| if recipe.format.packs_pairs() && recipe.has(direction) { 2 } else { 1 };
        let multiples = (
            if recipe.hadamard.is_some() { 16 } else { pairs(Direction::Columnwise) },
            match source.is_gated() && source.backward {
                true => 2 * recipe.format.block_size(),
                false => pairs(Direction::Rowwise),
            },
        );
        let sources = source.in_shapes(chooser, multiples, shapes);
        let vary = |source: Source| {
            let value = chooser.one(&[6.0, 0.37, 21.5]);
            let (in_place, number) = (AmaxMode::InPlace(value), AmaxMode::Number(value));
            let amax = match self.amax {
                AmaxMode::Absent if !recipe.format.has_tensor_scale() => AmaxMode::Absent,
                _ if !recipe.format.has_tensor_scale() || recipe.row_scaled => {
                    chooser.one(&[AmaxMode::Compute, in_place])
                }
                mode if chooser.flag() => mode,
                _ => chooser.one(&[AmaxMode::Absent, in_place, number, AmaxMode::Tensor(value)]),
            };
            let can_skip = source.activation.is_none() && !source.dbias && source.norm.is_none();
            Self {
                source,
                amax,
                two_amaxes: chooser.flag(),
                rng: self.rng.map(|_| chooser.one(&[[2, 0], [7, 1], [u64::MAX, 5 << 32 | 9]])),
                noop: chooser.one(&[None, None, Some(0.0)]).filter(|_| can_skip),
                scale_shape: chooser.one(ScaleShape::ALL),
                shift: chooser.one(&[0, 0, 0, 0, 1, 4]),
                ..self.clone()
            }
        };
        sources.into_iter().map(vary).collect()
    }

    /// The directions that are written.
    pub fn directions(&self) -> impl Iterator<Item = Direction> + use<> {
        let recipe = self.recipe;
        Direction::ALL.iter().copied().filter(move |&direction| recipe.has(direction))
    }

    fn has_amax(&self, direction: Direction) -> bool {
        let Recipe { format, columnwise, row_scaled, hadamard, .. } = self.recipe;
        let separate = self.two_amaxes || row_scaled || hadamard.is_some();
        direction == Direction::Rowwise || (format.has_tensor_scale() && columnwise && separate)
    }

    fn amax_buffers(&self, direction: Direction) -> Vec<Buffer> {
        let len = self.source.extent().amax_len(direction, self.recipe.row_scaled);
        let values =
            |first| (0..len).map(move |i| first * direction.orient(1.0, 0.75).0 * (i + 1) as f32);
        let name = names(direction)[2];
        let output = Buffer::poisoned(name, DType::F32, &[len]);
        let tolerance = self.source.tolerance(self.source.dtype);
        match self.amax {
            AmaxMode::Absent => vec![],
            AmaxMode::Compute | AmaxMode::Number(_) => vec![output.within(tolerance)],
            AmaxMode::GainTensor(first) if direction == Direction::Rowwise => {
                vec![output, Buffer::floats("global_scale", values(first))]
            }
            AmaxMode::GainNumber(_) | AmaxMode::GainTensor(_) => vec![output],
            AmaxMode::InPlace(first) => vec![Buffer::floats(name, values(first)).within(tolerance)],
            AmaxMode::Tensor(first) => {
                let given = direction.orient("given_amax", "given_columnwise_amax").0;
                vec![output, Buffer::floats(given, values(first))]
            }
        }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let Self { source, recipe, .. } = self;
        let mut buffers = source.buffers();
        for direction in self.directions() {
            let scales = scale_buffer(source, recipe, direction, self.scale_shape);
            buffers.extend([data_buffer(source, recipe, direction), scales].map(|buffer| {
                let tolerance = if source.is_exact() { Tolerance::Exact } else { Tolerance::Any };
                buffer.placed(Placement::Shifted(self.shift)).within(tolerance)
            }));
        }
        for &direction in Direction::ALL.iter().filter(|&&direction| self.has_amax(direction)) {
            buffers.extend(self.amax_buffers(direction));
        }
        let state = self.rng.filter(|[seed, _]| seed % 2 == 1);
        buffers.extend(state.map(|s| Buffer::integers("rng", DType::I64, &s.map(|x| x as i64))));
        buffers.extend(self.noop.map(|flag| Buffer::floats("noop", [flag])));
        buffers.extend(self.importance.then(|| {
            let weights = IMPORTANCE.matrix(1, source.cols, Float::F32, source.cols as u64);
            Buffer::new("importance", DType::F32, &[source.cols], weights)
                .placed(Placement::Shifted(self.shift.next_multiple_of(4)))
        }));
        buffers
    }

    /// The request, over the buffers of this cast's [`Case`].
    pub fn request<'a>(&self, views: &'a Views) -> Quantize<'a> {
        let mut request = Quantize::new(self.source.input(views), self.recipe, views.quantized());
        request.amax = match self.amax {
            AmaxMode::Compute => Amax::Compute,
            AmaxMode::Absent | AmaxMode::InPlace(_) => Amax::InPlace,
            AmaxMode::Number(value) => Amax::Given {
                rowwise: AmaxValue::Number(value),
                columnwise: views.get("columnwise_amax").map(|_| AmaxValue::Number(value * 0.75)),
            },
            AmaxMode::Tensor(_) => Amax::Given {
                rowwise: AmaxValue::Tensor(views.tensor("given_amax")),
                columnwise: views.get("given_columnwise_amax").map(AmaxValue::Tensor),
            },
            AmaxMode::GainNumber(gain) => Amax::GlobalScale(AmaxValue::Number(gain)),
            AmaxMode::GainTensor(_) => {
                Amax::GlobalScale(AmaxValue::Tensor(views.tensor("global_scale")))
            }
        };
        if let Some(groups) = &mut request.input.groups {
            groups.scales_fit = self.scale_shape == ScaleShape::Tight;
        }
        request.norm = self.source.norm.map(|norm| norm.request(views));
        request.row_factors_grad = views.get("row_factors_grad");
        (request.importance, request.input_scale) = (views.get("importance"), views.get("x_scale"));
        let numbers = self.rng.map(|[seed, offset]| Rng::Numbers(seed, offset));
        request.rng = views.get("rng").map(Rng::Tensor).or(numbers);
        (request.dbias, request.noop) = (self.source.sums(views), views.get("noop"));
        request
    }

    /// One direction of `outcome` as the reference decodes it, with `code` for every element if
    /// there is one.
    pub fn decode(&self, outcome: &Outcome, direction: Direction, code: Option<u8>) -> Vec<f32> {
        let (source, mut recipe) = (self.source.clone(), self.recipe);
        (recipe.rowwise, recipe.columnwise) = direction.orient(true, false);
        recipe.hadamard = None;
        let [data, scale, _] = names(direction);
        let parts = [data, scale, "amax", "columnwise_amax"].map(|name| outcome.get(name).cloned());
        let mut buffers: Vec<_> = parts.into_iter().flatten().collect();
        if let Some(code) = code {
            buffers[0].bytes.fill(if recipe.format.packs_pairs() { code * 0x11 } else { code });
        }
        buffers.push(Buffer::poisoned("out", Float::F32.dtype(), &[source.rows, source.cols]));
        buffers.extend(source.size_buffers());
        let case = Case::new("decode", buffers, move |views, target| {
            let mut request = Dequantize::new(views.quantized(), recipe, views.tensor("out"));
            request.groups = source.groups(views);
            target.run(&request)
        });
        case.observe(Target::Reference).expect("a cast can be decoded")["out"].values()
    }

    /// The tolerance of inexact activations: few codes differ, and no value by more than a step.
    fn nearly_equal(&self, expected: &Outcome, found: &Outcome) -> Verdict {
        let format = self.recipe.format;
        let sharing = if self.recipe.block_2d { format.block_size() } else { 1 };
        self.directions().try_for_each(|direction| {
            let [data, scale, _] = names(direction);
            let spare = sharing * format.block_size();
            few_codes_differ(&expected[data], &found[data], Some(format), spare)?;
            few_codes_differ(&expected[scale], &found[scale], None, sharing)?;
            let [want, got] = [expected, found].map(|side| self.decode(side, direction, None));
            let [a, b] = [expected, found].map(|side| self.decode(side, direction, Some(1)));
            let relative_step = 1.0 / (1 << format.element().fraction_bits) as f32;
            close_values(&format!("decoded {data}"), &want, &got, |i, magnitude| {
                1.01 * (magnitude * relative_step).max(a[i]).max(b[i]) + CURVE_SLACK
            })
        })
    }
}

impl From<Cast> for Case {
    fn from(cast: Cast) -> Self {
        let caller = cast.clone();
        let call = move |views: &Views, target: Target| target.run(&caller.request(views));
        let case = Self::new(&cast, cast.buffers(), call);
        if let Some(norm) = cast.source.norm {
            let source = Source { norm: None, dbias: false, fill: fill::ZERO, ..cast.source };
            return norm.judged_by(case, Cast { source, ..cast }.into());
        }
        match cast.source.is_exact() {
            true => case,
            false => case.audited(move |expected, found| cast.nearly_equal(expected, found)),
        }
    }
}

impl fmt::Display for Cast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, recipe, amax, scale_shape, shift, .. } = self;
        let flag = |set: bool, name: &str| set.then(|| name.to_string());
        let options = [
            flag(recipe.rowwise, "rowwise"),
            flag(recipe.columnwise, "columnwise"),
            flag(recipe.swizzle, "swizzle"),
            flag(recipe.block_2d, "2d"),
            recipe.scale_rounding.map(|rounding| rounding.to_string()),
            recipe.scale_type.map(|scale_type| scale_type.to_string()),
            recipe.scale_bound.map(|bound| format!("bound={bound}")),
            recipe.four_over_six.map(|metric| format!("4over6={metric}")),
            flag(recipe.four_over_six_fast, "fast"),
            flag(recipe.row_scaled, "row_scaled"),
            recipe.hadamard.map(|mask| format!("hadamard={mask:#X}")),
            flag(recipe.transpose, "transpose"),
            flag(!recipe.pad_scales, "unpadded"),
            flag(recipe.search, "search"),
            flag(self.importance, "importance"),
            self.rng.map(|state| format!("rng={state:?}")),
            self.noop.map(|flag| format!("noop={flag}")),
            flag(self.has_amax(Direction::Columnwise), "two_amaxes"),
        ];
        let options = options.into_iter().flatten().collect::<Vec<_>>().join(" ");
        write!(f, "{} {options} amax={amax:?} <- {source}", recipe.format)?;
        write!(f, "; scales {scale_shape:?}, outputs +{shift}")
    }
}
