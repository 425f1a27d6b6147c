//! Sources that cannot be converted. Each message names the cause and the cure.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::model::{FORMATS, INDEX, Model, Tensor, layer};
use crate::sandbox::Sandbox;

const CONVERT: &str = "convert src dst";

#[test]
fn nan_and_inf_are_named() {
    let names = [&layer("mlp.up_proj.weight"), "model.embed_tokens.weight"];
    for (format, dtype) in FORMATS.into_iter().zip([Dtype::BF16, Dtype::F16, Dtype::F32]) {
        for (name, value) in names.into_iter().flat_map(|n| [(n, f32::NAN), (n, -f32::INFINITY)]) {
            let mut model = Model::llama();
            let tensor = model.tensors.get_mut(name).unwrap();
            *tensor = Tensor::new(dtype, &tensor.shape, tensor.values());
            tensor.set(777, value);
            let arguments = format!("{CONVERT} --format {format}");
            Sandbox::with(&model, 2).refuses(&arguments, &[name, "NaN or Inf"]);
        }
    }
}

#[test]
fn a_git_lfs_pointer() {
    for file in ["model.safetensors", "tokenizer.json"] {
        let sandbox = Sandbox::with(&Model::llama(), 1);
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
        sandbox.write(&format!("src/{file}"), pointer);
        sandbox.refuses(CONVERT, &[file, "Git LFS pointer", "git lfs pull"]);
    }
}

#[test]
fn a_truncated_file() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let whole = sandbox.read("src/model.safetensors");
    for len in [0, 5, 100, whole.len() - 1] {
        sandbox.write("src/model.safetensors", &whole[..len]);
        sandbox.refuses(CONVERT, &["model.safetensors is truncated", "download it again"]);
    }
}

#[test]
fn a_missing_shard_or_index() {
    let sandbox = Sandbox::with(&Model::llama(), 2);
    fs::remove_file(sandbox.path("src/part-1.safetensors")).unwrap();
    sandbox.refuses(CONVERT, &["part-1.safetensors is missing", "download"]);
    fs::remove_file(sandbox.path(&format!("src/{INDEX}"))).unwrap();
    sandbox.refuses(CONVERT, &[INDEX, "download"]);
}

#[test]
fn pickled_weights_only() {
    let sandbox = Sandbox::with(&Model::llama(), 0);
    sandbox.refuses(CONVERT, &["no weights"]);
    sandbox.write("src/pytorch_model.bin", "PK");
    sandbox.refuses(CONVERT, &["pytorch_model.bin", "safetensors", "save_pretrained"]);
}

#[test]
fn a_model_that_is_quantized_in_an_unknown_way() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.convert("");
    sandbox.write("dst/config.json", r#"{"quantization_config": {"quant_method": "gptq"}}"#);
    sandbox.refuses("convert dst again", &["already quantized", "gptq", "original"]);
    sandbox.write("dst/config.json", "{}");
    sandbox.refuses("convert dst again", &["already quantized", "weight_global_scale"]);
}

#[test]
fn something_that_is_not_a_models_folder() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.refuses("convert org/name dst", &["does not exist", "hf download"]);
    sandbox.refuses("convert src/model.safetensors dst", &["is a file", "folder"]);
    sandbox.refuses("convert . dst", &["no config.json"]);
    sandbox.refuses("check src", &["no quantization_config"]);
    sandbox.refuses("convert src dst --ignore 're:('", &["re:(", "regular expression"]);
}

#[test]
fn nothing_to_quantize() {
    let mut model = Model::llama();
    Sandbox::with(&model, 1).refuses("convert src dst --ignore '*'", &["nothing", "--ignore: 7"]);
    model.tensors.retain(|name, _| !name.contains("layers"));
    model.add("h.0.attn.c_attn.weight", &[64, 192]);
    model.add("h.0.attn.c_attn.bias", &[192]);
    Sandbox::with(&model, 1).refuses(CONVERT, &["nothing", "Conv1D", "h.0.attn.c_attn"]);
}

#[test]
fn an_index_cannot_lead_outside_its_folder() {
    let sandbox = Sandbox::with(&Model::llama(), 2);
    Model::llama().save(&sandbox.path("other"), 1);
    let absolute = sandbox.path("other/model.safetensors");
    for shard in ["../other/model.safetensors", "a/../../other/x", absolute.to_str().unwrap()] {
        let index = json!({"weight_map": {"model.norm.weight": shard}});
        sandbox.write(&format!("src/{INDEX}"), index.to_string());
        sandbox.refuses(CONVERT, &[shard, "outside its folder"]);
    }
}

#[test]
fn an_index_that_promises_an_absent_tensor() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let index = json!({"weight_map": {"lost.weight": "model.safetensors"}});
    sandbox.write(&format!("src/{INDEX}"), index.to_string());
    sandbox.refuses(CONVERT, &["lost.weight", "does not hold it"]);
}

#[test]
fn json_past_the_limits() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let deep = r#"{"a":"#.repeat(100_000);
    sandbox.write("src/model.safetensors", (1_u64 << 40).to_le_bytes());
    sandbox.refuses(CONVERT, &["model.safetensors", "the limit is 100 MB"]);
    let header = [&(deep.len() as u64).to_le_bytes(), deep.as_bytes()].concat();
    sandbox.write("src/model.safetensors", header);
    sandbox.refuses(CONVERT, &["model.safetensors", "recursion limit"]);
    sandbox.write("src/config.json", deep);
    sandbox.refuses(CONVERT, &["config.json", "recursion limit"]);
    sandbox.write("src/config.json", vec![b' '; (16 << 20) + 1]);
    sandbox.refuses(CONVERT, &["config.json", "the limit is 16 MiB"]);
}
