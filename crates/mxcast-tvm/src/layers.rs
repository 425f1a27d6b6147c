//! The rule of `mxcast-layers`, for the Python package alone. Modules come as names, with the
//! outputs and inputs of each one after another in `sizes`.

use mxcast_layers::{Hints, Module, Roles, sharing_a_scale};
use tvm_ffi::{Array, Result, String, tvm_ffi_dll_export_typed_func as export};

/// The indices of the modules that are quantized by default. A size that is not known is 0.
fn default_layers(
    names: Array<String>,
    sizes: Array<i64>,
    model_types: Array<String>,
    vocabulary: i64,
    depth: i64,
) -> Result<Array<i64>> {
    let [vocabulary, depth] = [vocabulary, depth].map(|size| (size > 0).then_some(size as usize));
    let hints = Hints { vocabulary, depth, ..hints(&model_types) };
    let reasons = with_modules(&names, &sizes, |modules| Roles::of(modules, &hints).reasons);
    Ok(Array::new(
        (0..).zip(reasons).filter(|(_, reason)| reason.is_none()).map(|(i, _)| i).collect(),
    ))
}

/// The groups, of indices, that share a global scale.
fn scale_groups(
    names: Array<String>,
    sizes: Array<i64>,
    model_types: Array<String>,
) -> Result<Array<Array<i64>>> {
    let groups =
        with_modules(&names, &sizes, |modules| sharing_a_scale(modules, &hints(&model_types)));
    let indices = |group: Vec<usize>| Array::new(group.into_iter().map(|i| i as i64).collect());
    Ok(Array::new(groups.into_iter().map(indices).collect()))
}

export!(default_layers, default_layers);
export!(scale_groups, scale_groups);

fn hints(model_types: &Array<String>) -> Hints {
    let model_types = model_types.iter().map(|name| name.as_str().to_owned()).collect();
    Hints { model_types, ..Hints::default() }
}

fn with_modules<T>(names: &Array<String>, sizes: &Array<i64>, rule: impl Fn(&[Module]) -> T) -> T {
    let names: Vec<_> = names.iter().collect();
    let sizes: Vec<_> = sizes.iter().map(|size| size as usize).collect();
    let pairs = names.iter().zip(sizes.chunks(2));
    rule(&pairs.map(|(name, shape)| Module { name: name.as_str(), shape }).collect::<Vec<_>>())
}
