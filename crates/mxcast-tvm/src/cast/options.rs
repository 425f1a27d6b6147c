//! The keywords that stay the same from call to call.

use std::str::FromStr;

use mxcast::{Activation, ActivationParameters, Error, Format, Recipe, Result};
use mxcast_core::groups::GRANULE;
use tvm_ffi::{Any, AnyView, Map, TypeIndex};

use super::arguments::typed;

/// Python's keywords in the core's terms.
#[derive(Clone, Copy)]
pub(super) struct Options {
    pub recipe: Recipe,
    pub activation: Option<Activation>,
    pub parameters: ActivationParameters,
    pub gate_interleave: usize,
    pub group_align: usize,
    /// MX formats: also find the tensor's amax.
    pub track_amax: bool,
}

impl Options {
    /// A keyword that is `None` keeps its default. Calls without a format take NVFP4's options.
    pub fn parse(keywords: &Map<tvm_ffi::String, Any>) -> Result<Self> {
        let mut options = Self {
            recipe: Recipe::new(Format::Nvfp4),
            activation: None,
            parameters: ActivationParameters::default(),
            gate_interleave: 0,
            group_align: GRANULE,
            track_amax: false,
        };
        for (name, value) in keywords {
            if value.type_index() != TypeIndex::kTVMFFINone as i32 {
                options.set(&name, (&value).into())?;
            }
        }
        options.parameters.check_used_by(options.activation)?;
        Ok(options)
    }

    fn set(&mut self, name: &str, value: AnyView) -> Result<()> {
        let Self { recipe, parameters, .. } = self;
        match name {
            "format" => recipe.format = named(name, value)?,
            "rowwise" => recipe.rowwise = typed(name, value)?,
            "columnwise" => recipe.columnwise = typed(name, value)?,
            "swizzle" => recipe.swizzle = typed(name, value)?,
            "block_2d" => recipe.block_2d = typed(name, value)?,
            "scale_rounding" => recipe.scale_rounding = Some(named(name, value)?),
            "scale_type" => recipe.scale_type = Some(named(name, value)?),
            "scale_bound" => recipe.scale_bound = Some(unsigned(name, value)?),
            "four_over_six" => recipe.four_over_six = Some(named(name, value)?),
            "four_over_six_fast" => recipe.four_over_six_fast = typed(name, value)?,
            "row_scaled" => recipe.row_scaled = typed(name, value)?,
            "hadamard" => {
                recipe.hadamard = match value.try_as::<bool>() {
                    Some(on) => on.then_some(Recipe::HADAMARD_MASK),
                    None => Some(unsigned(name, value)?),
                }
            }
            "transpose" => recipe.transpose = typed(name, value)?,
            "pad_scales" => recipe.pad_scales = typed(name, value)?,
            "search" => recipe.search = typed(name, value)?,
            "gate_interleave" => self.gate_interleave = unsigned(name, value)?,
            "group_align" => self.group_align = unsigned(name, value)?,
            "track_amax" => self.track_amax = typed(name, value)?,
            "activation" => self.activation = Some(named(name, value)?),
            _ => match parameters.get_mut(name) {
                Some(constant) => *constant = typed(name, value)?,
                None => return Err(Error::Type(format!("there is no keyword {name:?}"))),
            },
        }
        Ok(())
    }
}

fn named<T: FromStr<Err = Error>>(name: &str, value: AnyView) -> Result<T> {
    typed::<tvm_ffi::String>(name, value)?.parse()
}

fn unsigned<T: TryFrom<i64>>(name: &str, value: AnyView) -> Result<T> {
    let number: i64 = typed(name, value)?;
    number.try_into().map_err(|_| {
        Error::value(name, number, format_args!("it must fit {} unsigned bits", size_of::<T>() * 8))
    })
}
