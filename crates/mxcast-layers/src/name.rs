//! The structure of a module's dotted name.

/// Whether a part of a name numbers a layer or an expert.
pub fn is_number(part: &str) -> bool {
    part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<usize>().is_ok()
}

/// The last part of a name.
pub fn leaf(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// A name without its last part.
pub(crate) fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// The module that holds all experts of a layer, if `module` is within one of them.
pub fn bank_of(module: &str) -> Option<&str> {
    let (parent, rest) = module.rsplit_once(".experts.")?;
    is_number(rest.split('.').next()?).then(|| &module[..parent.len() + ".experts".len()])
}

/// Where a module is in a stack of layers: `model.layers`, 3 and `mlp.up_proj`, for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place<'a> {
    /// The list of layers.
    pub stack: &'a str,
    /// The layer's number.
    pub layer: usize,
    /// The module's name within the layer.
    pub path: &'a str,
}

impl<'a> Place<'a> {
    /// Splits a name at its first number.
    pub fn of(name: &'a str) -> Option<Self> {
        let mut start = 0_usize;
        for part in name.split('.') {
            let next = start + part.len() + 1;
            if is_number(part) {
                let (stack, path) = (&name[..start.saturating_sub(1)], name.get(next..));
                return Some(Self { stack, layer: part.parse().ok()?, path: path.unwrap_or("") });
            }
            start = next;
        }
        None
    }
}
