//! Reads a packed call's arguments, in order, as the core's types.

use mxcast::{AmaxValue, Buffers, DBias, DType, Error, Groups, Result, Rng, Tensor};
use mxcast_core::dl;
use tvm_ffi::{Any, AnyCompatible, AnyView, Array, TensorView, TypeIndex};

/// The arguments that are still unread. Past their end, every argument is `None`.
pub(super) struct Arguments<'a>(std::slice::Iter<'a, AnyView<'a>>);

impl<'a> Arguments<'a> {
    pub fn new(arguments: &'a [AnyView<'a>]) -> Self {
        Self(arguments.iter())
    }

    /// Takes away the last `count`, so that Python can leave out inputs at the end that are `None`.
    #[inline]
    pub fn split_off_outputs(&mut self, count: usize) -> Self {
        let all = self.0.as_slice();
        let (inputs, outputs) = all.split_at(all.len().saturating_sub(count));
        *self = Self::new(inputs);
        Self::new(outputs)
    }

    #[inline]
    fn next(&mut self) -> Option<AnyView<'a>> {
        self.0.next().copied().filter(|value| value.type_index() != TypeIndex::kTVMFFINone as i32)
    }

    /// A value that the Python package always passes as a `T`.
    pub fn value<T: AnyCompatible>(&mut self, name: &str) -> Result<T> {
        typed(name, self.0.next().copied().unwrap_or_default())
    }

    #[inline]
    pub fn tensor(&mut self, name: &str) -> Result<Tensor<'a>> {
        self.optional(name)?.ok_or_else(|| Error::Type(format!("{name} is None: pass a tensor")))
    }

    #[inline]
    pub fn optional(&mut self, name: &str) -> Result<Option<Tensor<'a>>> {
        self.next().map(|value| tensor(name, value, "a tensor")).transpose()
    }

    /// A list of integers, or `None`.
    pub fn list(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.value::<Option<Array<i64>>>(name)?.map(|list| list.iter().collect()))
    }

    /// Three arguments: the number of members, and their rows and columns if those vary.
    #[inline]
    pub fn groups(&mut self, align: usize) -> Result<Option<Groups<'a>>> {
        let count: Option<usize> = self.value("the number of members")?;
        let (rows, cols) = (self.optional("group_sizes")?, self.optional("group_columns")?);
        Ok(count.map(|count| {
            let mut groups = Groups::uniform(count);
            (groups.rows, groups.cols, groups.align) = (rows, cols, align);
            groups
        }))
    }

    /// Six arguments, in the order of the fields.
    #[inline]
    pub fn buffers(&mut self) -> Result<Buffers<'a>> {
        let mut buffers = Buffers::default();
        buffers.data = self.optional("data")?;
        buffers.scale = self.optional("scale")?;
        buffers.columnwise_data = self.optional("columnwise_data")?;
        buffers.columnwise_scale = self.optional("columnwise_scale")?;
        buffers.amax = self.optional("amax")?;
        buffers.columnwise_amax = self.optional("columnwise_amax")?;
        Ok(buffers)
    }

    /// Two arguments: the sums and their workspace.
    #[inline]
    pub fn dbias(&mut self) -> Result<Option<DBias<'a>>> {
        let (sums, workspace) = (self.optional("dbias")?, self.optional("workspace")?);
        Ok(sums.zip(workspace).map(|(sums, workspace)| DBias::new(sums, workspace)))
    }

    /// A number or a tensor.
    #[inline]
    pub fn amax(&mut self, name: &str) -> Result<Option<AmaxValue<'a>>> {
        let Some(value) = self.next() else { return Ok(None) };
        let number = value.try_as::<f32>().or_else(|| value.try_as::<i64>().map(|n| n as f32));
        Ok(Some(match number {
            Some(number) => AmaxValue::Number(number),
            None => AmaxValue::Tensor(tensor(name, value, "a number or a tensor")?),
        }))
    }

    /// A pair of integers, in two's complement, or a tensor.
    #[inline]
    pub fn rng(&mut self) -> Result<Option<Rng<'a>>> {
        let Some(value) = self.next() else { return Ok(None) };
        Ok(Some(match value.try_as::<Array<i64>>().filter(|pair| pair.len() == 2) {
            Some(pair) => {
                let word = |index| typed::<i64>("rng", pair[index]).map(i64::cast_unsigned);
                Rng::Numbers(word(0)?, word(1)?)
            }
            None => Rng::Tensor(tensor("rng", value, "a pair or a tensor")?),
        }))
    }
}

#[inline]
pub(super) fn typed<T: AnyCompatible>(name: &str, value: AnyView) -> Result<T> {
    value.try_as().ok_or_else(|| wrong_type(name, value, &T::type_str()))
}

/// A tensor, or a pair of an integer tensor and the name of the type that its bits really have:
/// NumPy and CuPy do not export the types of `ml_dtypes`.
#[inline]
fn tensor<'a>(name: &str, value: AnyView<'a>, expected: &str) -> Result<Tensor<'a>> {
    let is = |index: TypeIndex| value.type_index() == index as i32;
    if !is(TypeIndex::kTVMFFITensor) && !is(TypeIndex::kTVMFFIDLTensorPtr) {
        return retyped(name, value, expected);
    }
    let view = TensorView::try_from(value).map_err(|_| wrong_type(name, value, expected))?;
    // SAFETY: both crates' types are DLPack's `DLTensor`. The caller owns it during the call, and
    // its framework keeps the memory alive for the work on its stream.
    unsafe { dl::view(name, &*view.as_raw().cast()) }
}

#[inline(never)]
fn retyped<'a>(name: &str, value: AnyView<'a>, expected: &str) -> Result<Tensor<'a>> {
    let pair = value.try_as::<Array<Any>>().filter(|pair| pair.len() == 2);
    let parts = pair.and_then(|pair| Some((pair[0], pair[1].try_as::<tvm_ffi::String>()?)));
    let (bits, dtype) = parts.ok_or_else(|| wrong_type(name, value, expected))?;
    // ml_dtypes gives each FP4 value a byte, so its type is not the packed one of that name.
    let known = dtype.parse().ok().filter(|&known| known != DType::E2M1).ok_or_else(|| {
        Error::dtype(
            name,
            dtype.as_str(),
            "values must be float32, float16 or bfloat16; convert it first",
        )
    })?;
    tensor(name, bits, expected)?.with_dtype(known)
}

#[cold]
fn wrong_type(name: &str, value: AnyView, expected: &str) -> Error {
    let found = None
        .or_else(|| value.try_as::<bool>().map(|flag| if flag { "True" } else { "False" }.into()))
        .or_else(|| value.try_as::<i64>().map(|number| number.to_string()))
        .or_else(|| value.try_as::<f64>().map(|number| format!("{number:?}")))
        .or_else(|| value.try_as::<tvm_ffi::String>().map(|text| format!("{:?}", text.as_str())))
        .or_else(|| value.try_as::<Array<Any>>().map(|items| format!("{} items", items.len())))
        .unwrap_or_else(|| "another kind of object".into());
    Error::Type(format!("{name} is {found}: it must be {expected}"))
}
