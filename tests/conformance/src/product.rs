//! Cases that multiply by a quantized weight.

use std::cell::LazyCell;
use std::fmt;

use mxcast::{DType, Linear, LinearInput, Recipe};
use mxcast_core::Float;
use mxcast_core::minifloat::power_of_two;

use crate::fill::{Fill, NORMAL, Spot};
use crate::{
    Buffer, Case, ExactRow, Expectation, Numbers, Operand, Placement, ScaleShape, Tolerance, judge,
};

/// Tokens that bring the smallest E8M0 scales back into the type's range, where it has room.
const LARGE: Fill = Fill("large", |spot| {
    spot.of(spot.normal() * power_of_two(if spot.dtype == Float::F16 { 4 } else { 96 }))
});

/// Each token has its own magnitude. Those of float16 reach its subnormals.
const ANY_MAGNITUDE: Fill = Fill("any magnitude", |spot| {
    let (lowest, count) = if spot.dtype == Float::F16 { (-22, 36) } else { (-112, 230) };
    let exponent = lowest + (Spot { col: 0, ..spot }.noise(1) % count) as i32;
    spot.of(spot.normal() * power_of_two(exponent))
});

/// One token in five begins with a NaN or an infinity, right after the end of the one before.
const SPOILT: Fill = Fill("spoilt", |spot| match (spot.row % 10, spot.col) {
    (1, 0) => spot.of(f32::NAN),
    (6, 0) => spot.of(f32::NEG_INFINITY),
    _ => NORMAL.1(spot),
});

/// A call of [`Linear`].
#[derive(Clone, Debug)]
pub struct Product {
    /// The weight. Its `numbers` are those of the whole product.
    pub w: Operand,
    /// How `x` is quantized, if it is.
    pub quantized_x: Option<Recipe>,
    /// The type of the output, the bias and an unquantized `x`.
    pub dtype: Float,
    /// The rows of `x`.
    pub tokens: usize,
    /// Where an unquantized `x` is. If it is shifted, so are the bias and the output.
    pub placement: Placement,
    /// Whether there is a bias.
    pub bias: bool,
    /// The tokens of each expert, and the type of those counts.
    pub counts: Option<(Vec<i64>, DType)>,
}

impl Product {
    /// Ordinary and aligned: `m` tokens times one weight of `n` x `k`.
    pub fn new(recipe: impl Into<Recipe>, dtype: Float, [m, n, k]: [usize; 3]) -> Self {
        let w = Operand {
            names: ["w.data", "w.scale", "w.amax"],
            recipe: recipe.into(),
            members: None,
            rows: n,
            cols: k,
            numbers: Numbers::Ordinary,
            scale_shape: ScaleShape::Padded,
            shift: 0,
            amax: true,
        };
        let placement = Placement::Aligned;
        Self { w, quantized_x: None, dtype, tokens: m, placement, bias: false, counts: None }
    }

    /// The same with a weight for each of these counts.
    pub fn with_experts(mut self, counts: &[i64], dtype: DType) -> Self {
        (self.w.members, self.counts) = (Some(counts.len()), Some((counts.to_vec(), dtype)));
        self
    }

    fn x_operand(&self) -> Option<Operand> {
        let names = ["x.data", "x.scale", "x.amax"];
        // Two subnormal scales would leave nothing to compare.
        let numbers = Some(self.w.numbers).filter(|&numbers| numbers != Numbers::Subnormal);
        let (numbers, rows) = (numbers.unwrap_or(Numbers::Ordinary), self.tokens);
        let operand = |recipe| Operand { names, recipe, members: None, rows, numbers, ..self.w };
        self.quantized_x.map(operand)
    }

    fn matrix(&self, name: &'static str, fill: Fill, shape: [usize; 2]) -> Buffer {
        let bytes = fill.matrix(shape[0], shape[1], self.dtype, name.len() as u64);
        Buffer::new(name, self.dtype.dtype(), &shape, bytes)
    }

    /// An unquantized `x`.
    pub fn x(&self) -> Buffer {
        let fill = match self.w.numbers {
            Numbers::Subnormal if !self.w.recipe.format.has_tensor_scale() => LARGE,
            Numbers::Extreme => ANY_MAGNITUDE,
            Numbers::Nans => SPOILT,
            _ => NORMAL,
        };
        let mut x = self.matrix("x", fill, [self.tokens, self.w.cols]).placed(self.placement);
        if self.placement == Placement::Repeated {
            x.bytes = x.bytes[..self.w.cols * self.dtype.bytes()].repeat(self.tokens);
        }
        x
    }

    fn bias(&self) -> Option<Buffer> {
        self.bias.then(|| self.matrix("bias", NORMAL, [self.w.members.unwrap_or(1), self.w.rows]))
    }

    /// The rows of `x`.
    pub fn exact_tokens(&self) -> Vec<ExactRow> {
        let (tokens, cols) = (0..self.tokens, self.w.cols);
        if let Some(x) = self.x_operand() {
            return tokens.map(|token| x.exact_row(token)).collect();
        }
        let values: Vec<_> = self.x().values().into_iter().map(f64::from).collect();
        tokens.map(|token| ExactRow::new(values[token * cols..][..cols].to_vec(), 1.0)).collect()
    }

    /// What each output must be, for counts that are right.
    fn expectations(&self) -> Vec<Expectation> {
        let (x, outputs) = (self.exact_tokens(), self.w.rows);
        let bias = self.bias().map(|bias| bias.values());
        let mut all = vec![Expectation::Untouched; self.tokens * outputs];
        let counts = self.counts.clone().map_or(vec![self.tokens as i64], |(counts, _)| counts);
        let mut tokens = 0..0;
        for (expert, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            tokens = tokens.end..tokens.end + count as usize;
            for (output, row) in (expert * outputs..).take(outputs).enumerate() {
                let w = self.w.exact_row(row);
                let bias = bias.as_ref().map_or(0.0, |bias| bias[row].into());
                for token in tokens.clone() {
                    all[token * outputs + output] = w.times(&x[token], bias, self.dtype);
                }
            }
        }
        all
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { w, dtype, tokens, placement, bias, counts, .. } = self;
        let Operand { rows, cols, numbers, scale_shape, shift, amax, .. } = w;
        let storage = |recipe: Recipe| {
            let flags = [(recipe.swizzle, " swizzled"), (recipe.row_scaled, " row_scaled")];
            let flags = flags.map(|(on, word)| if on { word } else { "" }).concat();
            format!("{} {}{flags}", recipe.format, recipe.resolved_scale_type())
        };
        let x = self.quantized_x.map_or(format!("{placement:?}"), storage);
        write!(
            f,
            "M={tokens} N={rows} K={cols} {dtype} {numbers:?}, x {x}, w {}",
            storage(w.recipe)
        )?;
        write!(f, " {scale_shape:?} shift={shift} amax={amax}, bias={bias}, counts={counts:?}")
    }
}

impl From<Product> for Case {
    fn from(product: Product) -> Self {
        let Product { ref w, dtype, tokens, .. } = product;
        let x = product.x_operand();
        let shifted = |buffer: Buffer| match product.placement {
            shift @ Placement::Shifted(_) => buffer.placed(shift),
            _ => buffer,
        };
        let out = Buffer::poisoned("out", dtype.dtype(), &[tokens, w.rows]).within(Tolerance::Any);
        let mut buffers = w.buffers();
        buffers.extend(x.as_ref().map_or_else(|| vec![product.x()], Operand::buffers));
        buffers.extend(product.bias().into_iter().chain([out]).map(shifted));
        let counts = product.counts.iter();
        buffers.extend(counts.map(|(counts, dtype)| Buffer::integers("counts", *dtype, counts)));

        let (label, w) = (product.to_string(), w.clone());
        let expectations = LazyCell::new(move || product.expectations());
        Case::new(label, buffers, move |views, target| {
            let (w_shape, x_shape) = (w.shape(), [tokens, w.cols]);
            let x: LinearInput = match &x {
                Some(x) => x.view(views, &x_shape).into(),
                None => views.tensor("x").into(),
            };
            let mut request = Linear::new(x, w.view(views, &w_shape), views.tensor("out"));
            (request.bias, request.group_sizes) = (views.get("bias"), views.get("counts"));
            target.run(&request)
        })
        .audited(move |expected, found| {
            judge("the reference's out", &expectations, &expected["out"])?;
            judge("out", &expectations, &found["out"])
        })
        .repeatable("out")
    }
}
