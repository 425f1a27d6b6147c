//! Casts that allocate their results, on the CPU.

use mxcast_core::request::{Buffers, Dequantize, Input, Quantize};
use mxcast_core::{Device, Error, Recipe, Result, Scalar, Stream, Tensor};

use crate::{Shapes, run};

/// Casts `input`, which is on the CPU, and computes any amax that the format needs.
///
/// ```
/// use mxcast::{Format, Recipe, Tensor, bf16};
///
/// let weights = vec![bf16::from_f32(0.25); 64 * 128];
/// let mut recipe = Recipe::new(Format::Nvfp4);
/// recipe.columnwise = true;
/// let q = mxcast::quantize(Tensor::new(&weights, &[64, 128])?, recipe)?;
/// assert_eq!(q.shapes().columnwise_data, Some([128, 32]));
/// assert_eq!(q.amax(), [0.25]);
/// # Ok::<(), mxcast::Error>(())
/// ```
///
/// An [`Input`] adds an activation, and a factor for each row:
///
/// ```
/// use mxcast::{Activation, Format, Input, Tensor};
///
/// let mut input = Input::from(Tensor::new(&[2.0_f32; 128], &[2, 64])?);
/// input.activation = Some(Activation::Reglu);
/// input.row_factors = Some(Tensor::new(&[0.25_f32, 0.5], &[2])?);
/// let q = mxcast::quantize(input, Format::Mxfp8)?;
/// assert_eq!(mxcast::dequantize::<f32>(&q)?, [[1.0; 32], [2.0; 32]].concat());
/// # Ok::<(), mxcast::Error>(())
/// ```
///
/// For a given amax or global scale, stochastic rounding, importance or dbias, pass
/// [`Quantized::buffers_mut`] to [`run`].
pub fn quantize<'a>(input: impl Into<Input<'a>>, recipe: impl Into<Recipe>) -> Result<Quantized> {
    let (input, recipe) = (input.into(), recipe.into());
    let mut q = Quantized::for_input(&input, recipe, "quantize")?;
    run(&Quantize::new(input, recipe, q.buffers_mut()), Stream::DEFAULT)?;
    Ok(q)
}

/// The values of `q` in row-major order, as `f32`, [`f16`](struct@crate::f16) or
/// [`bf16`](crate::bf16). They come from its rowwise copy, if it has one.
pub fn dequantize<T: Scalar>(q: &Quantized) -> Result<Vec<T>> {
    let mut values = vec![T::default(); q.shape.iter().product()];
    let output = Tensor::new_mut(&mut values, &q.shape)?;
    run(&Dequantize::new(q.buffers(), q.recipe, output), Stream::DEFAULT)?;
    Ok(values)
}

/// A quantized tensor that owns its memory, in TransformerEngine's layouts.
///
/// A part that the recipe does not ask for is empty.
#[derive(Clone, PartialEq)]
pub struct Quantized {
    recipe: Recipe,
    shape: Vec<usize>,
    shapes: Shapes,
    data: Vec<u8>,
    scale: Vec<u8>,
    columnwise_data: Vec<u8>,
    columnwise_scale: Vec<u8>,
    amax: Vec<f32>,
    columnwise_amax: Vec<f32>,
}

/// The [`Buffers`] of `$q`, each made by `$view` from a part that is borrowed with `$borrow`.
macro_rules! buffers {
    ($q:ident, $view:path, $borrow:ident) => {
        buffers!($q, $view, $borrow: data, scale, columnwise_data, columnwise_scale, amax, columnwise_amax)
    };
    ($q:ident, $view:path, $borrow:ident: $($part:ident),+) => {{
        let mut buffers = Buffers::default();
        $(buffers.$part = $q.shapes.$part.as_ref().map(|shape| {
            $view($q.$part.$borrow(), shape).expect("each part was allocated for its shape")
        });)+
        buffers
    }};
}

impl Quantized {
    /// Room for the cast of a tensor of `shape`, filled with zeros.
    pub fn zeros(shape: &[usize], recipe: impl Into<Recipe>) -> Result<Self> {
        fn zeros<T: Scalar, const RANK: usize>(shape: Option<[usize; RANK]>) -> Vec<T> {
            vec![T::default(); shape.map_or(0, |shape| shape.iter().product())]
        }
        let recipe = recipe.into();
        let shapes = Shapes::new(shape, recipe)?;
        Ok(Self {
            recipe,
            shape: shape.to_vec(),
            shapes,
            data: zeros(shapes.data),
            scale: zeros(shapes.scale),
            columnwise_data: zeros(shapes.columnwise_data),
            columnwise_scale: zeros(shapes.columnwise_scale),
            amax: zeros(shapes.amax),
            columnwise_amax: zeros(shapes.columnwise_amax),
        })
    }

    /// Room for the cast of `input` by `function`, which messages name.
    pub(crate) fn for_input(input: &Input, recipe: Recipe, function: &str) -> Result<Self> {
        if input.x.device() != Device::Cpu {
            let rule =
                format_args!("{function} allocates on the CPU; pass buffers on that device to run");
            return Err(Error::value("x", format_args!("on {}", input.x.device()), rule));
        }
        if input.groups.is_some() {
            let reason = "its result is one tensor; pass buffers of Shapes::of to run";
            return Err(Error::conflict("groups", function, reason));
        }
        let mut shape = input.x.shape().to_vec();
        if let Some(cols) = shape.last_mut() {
            *cols = input.matrix().1;
        }
        Self::zeros(&shape, recipe)
    }

    /// The format and its options.
    pub fn recipe(&self) -> Recipe {
        self.recipe
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shapes of the parts.
    pub fn shapes(&self) -> &Shapes {
        &self.shapes
    }

    /// The rowwise elements. Two FP4 elements share a byte, the first in its low half.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The rowwise scales. Their padding is zeros.
    pub fn scale(&self) -> &[u8] {
        &self.scale
    }

    /// The columnwise elements. They are transposed in the FP4 formats, and under [`Recipe::transpose`].
    pub fn columnwise_data(&self) -> &[u8] {
        &self.columnwise_data
    }

    /// The columnwise scales. Their padding is zeros.
    pub fn columnwise_scale(&self) -> &[u8] {
        &self.columnwise_scale
    }

    /// NVFP4: the amax of the rowwise copy, or of each row if it is row-scaled.
    pub fn amax(&self) -> &[f32] {
        &self.amax
    }

    /// NVFP4: the amax of the columnwise copy, or of each column if it is row-scaled.
    pub fn columnwise_amax(&self) -> &[f32] {
        &self.columnwise_amax
    }

    /// The parts as the input of a request.
    pub fn buffers(&self) -> Buffers<'_> {
        buffers!(self, Tensor::new, as_slice)
    }

    /// The parts as the output of a request.
    ///
    /// ```
    /// use mxcast::{Amax, AmaxValue, Format, Quantize, Quantized, Stream, Tensor};
    ///
    /// let x = Tensor::new(&[1.0_f32; 64], &[4, 16])?;
    /// let mut q = Quantized::zeros(x.shape(), Format::Nvfp4)?;
    /// let mut request = Quantize::new(x, q.recipe(), q.buffers_mut());
    /// request.amax = Amax::Given { rowwise: AmaxValue::Number(10.0), columnwise: None };
    /// mxcast::run(&request, Stream::DEFAULT)?;
    /// assert_eq!(q.amax(), [10.0]);
    /// # Ok::<(), mxcast::Error>(())
    /// ```
    pub fn buffers_mut(&mut self) -> Buffers<'_> {
        buffers!(self, Tensor::new_mut, as_mut_slice)
    }
}

impl std::fmt::Debug for Quantized {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, recipe, .. } = self;
        f.debug_struct("Quantized")
            .field("shape", shape)
            .field("recipe", recipe)
            .finish_non_exhaustive()
    }
}
