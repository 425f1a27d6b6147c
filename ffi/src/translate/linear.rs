//! The product with a quantized weight.

use mxcast::{Buffers, Error, Linear, LinearInput, QuantizedView, Result};
use mxcast_core::Float;

use super::quantized::{Labels, Quantized};
use super::{Memory, Operand, Roles, run};
use crate::handles::Slot;
use crate::types::RawStream;

/// The arguments of `mxcast_linear` and `mxcast_group_linear`.
pub struct Product {
    pub x: Operand,
    pub w: Operand,
    pub bias: Option<Operand>,
    pub group_sizes: Option<Operand>,
    pub out: Operand,
}

impl Product {
    pub fn run(&self, stream: RawStream) -> Result<()> {
        let Self { x, bias, group_sizes, out, .. } = self;
        let w = rowwise(self.w)?;
        if w.is_tall() {
            let rule = "MXFP8 experts need a multiple of 128 rows each, or they share their scales";
            return Err(Error::value("w", "one tall matrix", rule));
        }
        // As for a cast's output, the type of the data says whether the tensor is quantized.
        let holds_values = x.buffer(Slot::RowwiseData).dtype.known().and_then(Float::of).is_some();
        let is_quantized = x.parts.mode.format().is_some() && !holds_values;
        let quantized_x = is_quantized.then(|| rowwise(*x)).transpose()?;
        let request = Memory::settle(|memory| {
            let tokens: LinearInput = match &quantized_x {
                Some(x) => view(x, memory)?.into(),
                None => x.values(memory)?.into(),
            };
            let mut request = Linear::new(tokens, view(&w, memory)?, out.values(memory)?);
            request.bias = Operand::values_of(bias, memory)?;
            request.group_sizes = Operand::values_of(group_sizes, memory)?;
            Ok(request)
        })?;
        let counts = group_sizes.as_ref().map(|sizes| ("group_sizes", sizes));
        let values = [Some(("x", x)), Some(("w", &self.w)), counts];
        run(&request, &Roles { values, quantized: None }, stream)
    }
}

/// A quantized operand without its columnwise copy, which a product never reads.
fn rowwise(operand: Operand) -> Result<Quantized> {
    let mut quantized = Quantized::new(operand)?;
    if !quantized.recipe.rowwise {
        return Err(operand.missing(Slot::RowwiseData));
    }
    quantized.recipe.columnwise = false;
    Ok(quantized)
}

fn view<'a>(quantized: &'a Quantized, memory: &mut Memory) -> Result<QuantizedView<'a>> {
    let (operand, mut buffers) = (&quantized.operand, Buffers::default());
    quantized.fill(&mut buffers, Labels::AnyShape, memory)?;
    let shape =
        operand.group.map_or(&operand.buffer(Slot::RowwiseData).shape, |group| &group.shape);
    let mut view = QuantizedView::new(buffers, quantized.recipe, shape.sizes());
    view.groups = operand.members(memory)?;
    Ok(view)
}
