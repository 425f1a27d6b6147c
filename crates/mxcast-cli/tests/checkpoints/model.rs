//! Models in memory, with a decoder that shares no code with mxcast.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use mxcast::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

pub const INDEX: &str = "model.safetensors.index.json";
pub const FORMATS: [&str; 3] = ["nvfp4", "mxfp8", "mxfp4"];

/// The name of a module or tensor in the first layer.
pub fn layer(name: &str) -> String {
    format!("model.layers.0.{name}")
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let encode = |value: f32| match dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let values = values.into_iter().take(shape.iter().product());
        Self { dtype, shape: shape.to_vec(), bytes: values.flat_map(encode).collect() }
    }

    /// Bell-shaped bf16 values within ±1, which f16 holds exactly too.
    pub fn random(shape: &[usize], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let draw = || (0..4).map(|_| f32::from(rng.i16(-999..=999))).sum::<f32>() / 4096.0;
        Self::new(Dtype::BF16, shape, std::iter::repeat_with(draw))
    }

    pub fn values(&self) -> Vec<f32> {
        let decode = |bytes: &[u8]| match (self.dtype, bytes) {
            (Dtype::BF16, &[low, high]) => bf16::from_le_bytes([low, high]).to_f32(),
            (Dtype::F32, _) => f32::from_le_bytes(bytes.try_into().unwrap()),
            (Dtype::F8_E4M3, &[code]) => e4m3(code),
            (Dtype::U8 | Dtype::F8_E8M0, &[code]) => 2_f64.powi(i32::from(code) - 127) as f32,
            _ => panic!("no decoder for {}", self.dtype),
        };
        self.bytes.chunks(self.dtype.bitsize() / 8).map(decode).collect()
    }

    /// The values of packed E2M1 codes.
    pub fn nibbles(&self) -> Vec<f32> {
        self.bytes.iter().flat_map(|byte| [e2m1(byte & 15), e2m1(byte >> 4)]).collect()
    }

    pub fn set(&mut self, index: usize, value: f32) {
        let element = Self::new(self.dtype, &[1], [value]).bytes;
        self.bytes[index * element.len()..][..element.len()].copy_from_slice(&element);
    }
}

fn e4m3(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (fraction + f32::from(exponent > 0)) * 2_f32.powi(exponent.max(1) - 7);
    if code < 128 { magnitude } else { -magnitude }
}

fn e2m1(code: u8) -> f32 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]
        * [1.0, -1.0][usize::from(code / 8)]
}

/// The norm of the difference over the norm of `original`.
pub fn relative_error(original: &[f32], other: &[f32]) -> f64 {
    assert_eq!(original.len(), other.len());
    let noise: f64 = original.iter().zip(other).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (noise / original.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>()).sqrt()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Model {
    /// One layer of width 64, with its head tied to the embedding.
    pub fn llama() -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64,
            "vocab_size": 100, "tie_word_embeddings": true, "rms_norm_eps": 1e-5,
        });
        let mut model = Self { config, tensors: BTreeMap::new() };
        model.add("model.embed_tokens.weight", &[100, 64]);
        model.add("model.norm.weight", &[64]);
        model.add(&layer("self_attn.q_proj.bias"), &[64]);
        model.add_all(&layer("self_attn."), &["q_proj", "o_proj"], &[64, 64]);
        model.add_all(&layer("self_attn."), &["k_proj", "v_proj"], &[16, 64]);
        model.add_all(&layer("mlp."), &["gate_proj", "up_proj"], &[96, 64]);
        model.add(&layer("mlp.down_proj.weight"), &[64, 96]);
        model
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let seed = name.bytes().fold(0_u64, |seed, byte| seed.rotate_left(5) ^ u64::from(byte));
        self.tensors.insert(name.into(), Tensor::random(shape, seed));
    }

    /// Gives each of these modules a weight of one shape.
    pub fn add_all(&mut self, parent: &str, modules: &[&str], shape: &[usize]) {
        modules.iter().for_each(|module| self.add(&format!("{parent}{module}.weight"), shape));
    }

    /// A tensor of the first layer.
    pub fn at(&mut self, name: &str) -> &mut Tensor {
        self.tensors.get_mut(&layer(name)).unwrap()
    }

    /// Deals the tensors out to the shards in turn, so that neighbours are apart.
    pub fn save(&self, folder: &Path, shards: usize) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("config.json"), format!("{:#}", self.config)).unwrap();
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("part-{shard}.safetensors"),
            };
            let views = self.tensors.iter().skip(shard).step_by(shards).map(|(name, tensor)| {
                weight_map.insert(name, file.clone());
                (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
            });
            fs::write(folder.join(&file), safetensors::serialize(views, None).unwrap()).unwrap();
        }
        if shards > 1 {
            fs::write(folder.join(INDEX), json!({"weight_map": weight_map}).to_string()).unwrap();
        }
    }

    /// Reads a checkpoint, and asserts that its index tells the truth.
    pub fn load(folder: &Path) -> Self {
        let json = |name| serde_json::from_slice(&fs::read(folder.join(name)).unwrap()).unwrap();
        let index: Value = json(INDEX);
        let (mut files, mut tensors) = (BTreeMap::new(), BTreeMap::new());
        for file in index["weight_map"].as_object().unwrap().values() {
            let file = file.as_str().unwrap();
            files.entry(file).or_insert_with(|| fs::read(folder.join(file)).unwrap());
        }
        for (file, bytes) in files {
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                assert_eq!(index["weight_map"][&name], file);
                let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
                assert_eq!(offset * 8 % view.dtype().bitsize(), 0, "{name} is not aligned");
                let (shape, bytes) = (view.shape().to_vec(), view.data().to_vec());
                tensors.insert(name, Tensor { dtype: view.dtype(), shape, bytes });
            }
        }
        assert_eq!(index["weight_map"].as_object().unwrap().len(), tensors.len());
        let total: usize = tensors.values().map(|tensor| tensor.bytes.len()).sum();
        assert_eq!(index["metadata"]["total_size"], total);
        Self { config: json("config.json"), tensors }
    }

    pub fn ignore_list(&self) -> Vec<&str> {
        let entries = self.config["quantization_config"]["ignore"].as_array().unwrap();
        entries.iter().map(|entry| entry.as_str().unwrap()).collect()
    }

    /// Whether a loader that calls a module by this name leaves it unquantized.
    pub fn ignores(&self, module: &str) -> bool {
        let is_modelopt = self.config["quantization_config"]["quant_method"] == "modelopt";
        let matches = |expression: &str| {
            fancy_regex::Regex::new(&format!("^(?:{expression})"))
                .unwrap()
                .is_match(module)
                .unwrap()
        };
        self.ignore_list().into_iter().any(|entry| match entry.strip_prefix("re:") {
            _ if is_modelopt => {
                module.contains(entry)
                    || matches(&(entry.replace('.', r"\.").replace('*', ".*") + "$"))
            }
            Some(expression) => matches(expression),
            None => entry == module,
        })
    }

    pub fn is_quantized(&self, module: &str) -> bool {
        self.tensors.contains_key(&format!("{module}.weight_scale"))
    }

    pub fn global_scale(&self, module: &str) -> f32 {
        let part = |part| self.tensors.get(&format!("{module}.{part}")).map(|t| t.values()[0]);
        part("weight_global_scale").or(part("weight_scale_2").map(f32::recip)).unwrap_or(1.0)
    }

    /// The weight of a quantized module.
    pub fn decode(&self, module: &str) -> Vec<f32> {
        let part = |part| self.tensors.get(&format!("{module}.{part}"));
        let elements = match part("weight_packed").or(part("weight")).unwrap() {
            packed if packed.dtype == Dtype::U8 => packed.nibbles(),
            bytes => bytes.values(),
        };
        let (scales, global) = (part("weight_scale").unwrap().values(), self.global_scale(module));
        let blocks = elements.chunks(elements.len() / scales.len()).zip(scales);
        blocks.flat_map(|(block, scale)| block.iter().map(move |e| e * scale / global)).collect()
    }
}
