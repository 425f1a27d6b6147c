//! Recognises the quantized tensors of a source. Their types and shapes tell how they are stored;
//! the config only gives the size of FP8's blocks.

use mxcast::Format;
use safetensors::Dtype;
use serde_json::Value;

use super::config::as_size;
use super::decode::Encoding;
use super::{Model, Stored, Tensor, Weight};
use crate::Result;
use crate::error::refuse;

/// The starts of each `quant_method` whose weights may be floating-point codes times scales.
const METHODS: [&str; 6] =
    ["fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt"];

/// The end of a tensor of codes' name, and what takes its place in the name of the scales.
const SCALES: [(&str, &str); 6] = [
    (".weight_packed", ".weight_scale"),
    ("_blocks", "_scales"),
    ("", "_scale_inv"),
    ("", "_scale"),
    ("", "_weight_scale"),
    (".weight", ".scale"),
];

/// How a quantized model says that it is stored.
pub struct Flavour<'a> {
    model: &'a Model,
    /// The shapes of FP8 blocks that the config names.
    blocks: Vec<[usize; 2]>,
}

/// A quantized tensor, and the scales that belong to it.
pub struct Found<'a> {
    pub tensor: Tensor<'a>,
    pub companions: Vec<&'a Stored>,
}

impl<'a> Flavour<'a> {
    /// `None` for a plain model.
    pub fn of(model: &'a Model) -> Result<Option<Self>> {
        let Some(config) = model.config.quantization() else { return Ok(None) };
        let method = &config["quant_method"];
        if !METHODS.iter().any(|known| method.as_str().is_some_and(|m| m.starts_with(known))) {
            return Self::unreadable(model, &format!("its quant_method is {method}"));
        } else if config["transform_config"].as_object().is_some_and(|config| !config.is_empty()) {
            return Self::unreadable(model, "it has a transform_config");
        }
        let groups = config["config_groups"].as_object().into_iter().flat_map(|g| g.values());
        let structures = groups.map(|group| &group["weights"]["block_structure"]);
        let block = |value: &Value| match &value.as_array()?[..] {
            [rows, cols] => Some([as_size(rows)?, as_size(cols)?]),
            _ => None,
        };
        let blocks = structures.chain([&config["weight_block_size"]]).filter_map(block).collect();
        Ok(Some(Self { model, blocks }))
    }

    pub fn unreadable<T>(model: &Model, evidence: &str) -> Result<T> {
        refuse!(
            "{} is already quantized ({evidence}), in a way that cannot be read: start from the \
             original model, or one in FP8, MXFP8, NVFP4 or MXFP4",
            model.folder.display()
        )
    }

    /// What a tensor stands for, if it holds the codes of a weight.
    pub fn decode(&self, codes: &'a Stored) -> Result<Option<Found<'a>>> {
        let is_packed = matches!(codes.dtype, Dtype::U8 | Dtype::I8 | Dtype::F4);
        if !(is_packed || codes.is_fp8()) || codes.shape.len() < 2 || codes.bytes == 0 {
            return Ok(None);
        }
        let scales = SCALES.iter().find_map(|(own, other)| {
            self.model.get(&format!("{}{other}", codes.name.strip_suffix(own)?))
        });
        match scales {
            Some(scales) if is_packed => self.fp4(codes, scales).map(Some),
            Some(scales) => self.fp8(codes, scales).map(Some),
            None => Ok(None),
        }
    }

    fn fp8(&self, codes: &'a Stored, scales: &'a Stored) -> Result<Found<'a>> {
        let (stack, &matrix) = codes.shape.split_last_chunk().expect("it has two axes or more");
        let [rows, cols] = matrix;
        let is_e8m0 = matches!(scales.dtype, Dtype::F8_E8M0 | Dtype::U8);
        let needs = |[r, c]: [usize; 2]| [stack, &[rows.div_ceil(r), cols.div_ceil(c)]].concat();
        // Writers differ in the axes of size 1 that they keep for a scale per matrix or per row.
        let long =
            |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let fits = |block: &[usize; 2]| long(&needs(*block)) == long(&scales.shape);
        let declared = self.blocks.iter().copied().find(|&block| needs(block) == scales.shape);
        let usual = [matrix, [1, cols]]
            .into_iter()
            .find(fits)
            .filter(|_| scales.shape.len() < codes.shape.len() || scales.shape.last() == Some(&1));
        let mx =
            Some([1, Format::Mxfp8.block_size()]).filter(|&b| is_e8m0 && needs(b) == scales.shape);
        let block = declared.or(mx).or(usual).or((scales.len() == 1).then_some(matrix));
        let Some(block) = block.filter(|_| is_e8m0 || scales.float().is_some()) else {
            let block = self.blocks.first().copied().unwrap_or(matrix);
            let Stored { name, dtype, shape, .. } = scales;
            refuse!(
                "{name} is {dtype} {shape:?}, but blocks of {block:?} need floats of shape {:?}",
                needs(block)
            );
        };
        let encoding = Encoding { is_packed: false, scales, block, matrix, global: None };
        let values = Some(Weight::whole(codes, &codes.shape, Some(encoding)));
        let (name, shape) = (codes.name.clone(), codes.shape.clone());
        Ok(Found {
            tensor: Tensor { name, shape, stored: codes, values },
            companions: vec![scales],
        })
    }

    fn fp4(&self, codes: &'a Stored, scales: &'a Stored) -> Result<Found<'a>> {
        let unreadable = || {
            let [codes, scales] =
                [codes, scales].map(|t| format!("{} is {} {:?}", t.name, t.dtype, t.shape));
            Self::unreadable(self.model, &format!("{codes}, and {scales}"))
        };
        let format = match scales.dtype {
            Dtype::F8_E4M3 => Format::Nvfp4,
            Dtype::F8_E8M0 | Dtype::U8 => Format::Mxfp4,
            _ => return unreadable(),
        };
        let Some((stack, &[rows, blocks])) = scales.shape.split_last_chunk() else {
            return unreadable();
        };
        if codes.bytes != format.data_bytes(scales.len() * format.block_size())
            || !codes.shape.starts_with(&scales.shape[..=stack.len()])
        {
            return unreadable();
        }
        let (matrix, count) = ([rows, blocks * format.block_size()], stack.iter().product());
        let find = |name: String, divides| {
            let tensor = self.model.get(&name).filter(|tensor| tensor.dtype == Dtype::F32)?;
            [1, count].contains(&tensor.len()).then_some((tensor, divides))
        };
        let global = find(scales.name.replace("weight_scale", "weight_global_scale"), true)
            .or_else(|| find(format!("{}_2", scales.name), false));
        if global.is_some() != format.has_tensor_scale() {
            return unreadable();
        }
        let block = [1, format.block_size()];
        let encoding = Encoding { is_packed: true, scales, block, matrix, global };
        let mut values = Weight::whole(codes, &[stack, &matrix].concat(), Some(encoding));
        let mut name = codes.name.strip_suffix("_packed").unwrap_or(&codes.name);
        // Only gpt-oss has these, and its plain experts are `[experts, in, out]`.
        if let Some(plain) = name.strip_suffix("_blocks") {
            (name, values) = (plain, values.transposed());
        }
        let (name, shape) = (name.to_owned(), [stack, &values.shape].concat());
        let companions = [scales].into_iter().chain(global.map(|(tensor, _)| tensor)).collect();
        Ok(Found {
            tensor: Tensor { name, shape, stored: codes, values: Some(values) },
            companions,
        })
    }
}
