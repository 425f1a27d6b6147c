//! Every request and option of mxcast against the scalar reference, on one device.
//!
//! A GPU compiles a kernel for each configuration, so options are covered in pairs, and each
//! configuration meets many run-time arguments. Tests under `huge` need gigabytes.

/// Declares one test per line, each a call of `$function`.
macro_rules! tests {
    ($function:ident: $($name:ident($($argument:expr),*);)+) => {$(
        #[test]
        fn $name() {
            $function($($argument),*)
        }
    )+};
}

mod dequantize;
mod fused;
mod groups;
mod huge;
mod linear;
mod options;
mod plain;
mod rows;
mod unquantized;
mod utility;
mod values;

use mxcast::{Format, Recipe};

/// Which copies a cast makes.
type Directions = (bool, bool);
const ROWWISE: Directions = (true, false);
const COLUMNWISE: Directions = (false, true);
const BOTH: Directions = (true, true);
const DIRECTIONS: &[Directions] = &[ROWWISE, COLUMNWISE, BOTH];

fn recipe(format: Format, directions: Directions, swizzle: bool) -> Recipe {
    let mut recipe = Recipe::new(format);
    ((recipe.rowwise, recipe.columnwise), recipe.swizzle) = (directions, swizzle);
    recipe
}
