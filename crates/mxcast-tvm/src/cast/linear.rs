//! The product with a quantized weight. Python binds it once for each way of storing its operands.

use mxcast::{Buffers, Error, Linear, LinearInput, QuantizedView, Result};
use tvm_ffi::{Any, AnyView, Array, Function, Map, tvm_ffi_dll_export_typed_func as export};

use super::arguments::Arguments;
use super::operations::run;
use super::options::Options;
use crate::error::to_ffi;

type Keywords = Map<tvm_ffi::String, Any>;

/// What is known of a quantized operand before the call.
struct Layout {
    options: Options,
    shape: Vec<usize>,
}

impl Layout {
    fn new(keywords: &Keywords, shape: &Array<i64>) -> Result<Self> {
        // A negative size becomes a huge one, which the core refuses.
        let shape = shape.iter().map(|size| size as usize).collect();
        Ok(Self { options: Options::parse(keywords)?, shape })
    }

    /// Reads `data, scale, amax, *groups`. Errors call the first three by these `names`.
    #[inline]
    fn view<'a>(
        &'a self,
        names: [&str; 3],
        arguments: &mut Arguments<'a>,
    ) -> Result<QuantizedView<'a>> {
        let mut buffers = Buffers::default();
        buffers.data = arguments.optional(names[0])?;
        buffers.scale = arguments.optional(names[1])?;
        buffers.amax = arguments.optional(names[2])?;
        let mut view = QuantizedView::new(buffers, self.options.recipe, &self.shape);
        view.groups = arguments.groups(self.options.group_align)?;
        Ok(view)
    }
}

/// The function that multiplies by such a weight. `x` has keywords only if it is quantized.
fn bind_linear(
    w: Keywords,
    w_shape: Array<i64>,
    x: Option<Keywords>,
    x_shape: Array<i64>,
) -> tvm_ffi::Result<Function> {
    let w = Layout::new(&w, &w_shape).map_err(to_ffi)?;
    let x = x.map(|x| Layout::new(&x, &x_shape)).transpose().map_err(to_ffi)?;
    Ok(Function::from_packed(move |arguments: &[AnyView]| {
        linear(x.as_ref(), &w, &mut Arguments::new(arguments)).map(Into::into).map_err(to_ffi)
    }))
}

/// `x or *x, *w, bias, group_sizes, whether to clear the output; out`
fn linear<'a>(x: Option<&'a Layout>, w: &'a Layout, arguments: &mut Arguments<'a>) -> Result<()> {
    let x: LinearInput = match x {
        Some(x) => x.view(["x.data", "x.scale", "x.amax"], arguments)?.into(),
        None => arguments.tensor("x")?.into(),
    };
    let w = w.view(["w.data", "w.scale", "w.amax"], arguments)?;
    let (bias, group_sizes) = (arguments.optional("bias")?, arguments.optional("group_sizes")?);
    let clear_output = arguments.value("whether to clear the output")?;
    let mut request = Linear::new(x, w, arguments.tensor("out")?);
    (request.bias, request.group_sizes, request.clear_output) = (bias, group_sizes, clear_output);
    run(&request, &request.output)
}

/// Checks counts that Python holds as a list. One that stops short of the tokens is a mistake.
fn check_counts(counts: Array<i64>, tokens: usize) -> tvm_ffi::Result<()> {
    match Linear::sum_counts(counts.iter(), tokens) {
        Ok(sum) if sum == tokens => Ok(()),
        Ok(sum) => {
            let rule = format_args!("a list must account for all {tokens} rows of x");
            Err(to_ffi(Error::value("the sum of group_sizes", sum, rule)))
        }
        Err(refusal) => Err(to_ffi(refusal.into())),
    }
}

export!(bind_linear, bind_linear);
export!(check_counts, check_counts);
