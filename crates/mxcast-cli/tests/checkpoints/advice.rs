//! What `convert` says of loaders. `make test-loaders` holds its table against the loaders.

use serde_json::json;

use crate::experts::pair;
use crate::model::{Model, layer};
use crate::sandbox::{Sandbox, warns};

/// The status of a loader, and its notes.
fn advice(model: &Model, options: &str, loader: &str) -> String {
    let summary = Sandbox::with(model, 1).json(&format!("convert src dst --dry-run {options}"));
    let mut loaders = summary["loaders"].as_array().unwrap().iter();
    let own = loaders.find(|own| own["loader"].as_str().unwrap().starts_with(loader)).unwrap();
    format!("{} {}", own["status"].as_str().unwrap(), own["notes"])
}

#[test]
fn a_loader_is_good_only_for_what_was_tried() {
    let mut model = Model::llama();
    assert_eq!(advice(&model, "", "vLLM"), "loads []");
    assert_eq!(advice(&model, "", "SGLang"), "untested []");
    assert_eq!(advice(&model, "--include mlp", "vLLM"), "untested []");
    assert!(advice(&model, "--layout modelopt", "transformers").starts_with("fails"));
    model.config["model_type"] = json!("unheard_of");
    assert_eq!(advice(&model, "", "vLLM"), "untested []");
    let [mixture, _] = pair("unheard_of", 64, 96, false);
    assert!(advice(&mixture, "--format mxfp4", "transformers").starts_with("untested"));
}

#[test]
fn what_loaders_do_unasked_is_told() {
    let ([llama4, _], [qwen, _]) = (pair("llama4", 64, 96, true), pair("qwen3_moe", 64, 96, false));
    assert!(
        advice(&Model::llama(), "--format mxfp4", "vLLM").contains("activations too on Blackwell")
    );
    assert!(advice(&llama4, "", "SGLang").contains("does not permute"));
    assert!(advice(&qwen, "--format mxfp4", "SGLang").starts_with("fails"));
    let text = Sandbox::with(&Model::llama(), 1).text("convert src dst");
    assert!(text.contains("It widens all weights at the first forward pass"), "{text}");
}

#[test]
fn no_trial_covers_what_is_quantized_for_want_of_a_projection() {
    let mut model = Model::llama();
    model.add("talker.fc.weight", &[64, 64]);
    assert_eq!(advice(&model, "", "vLLM"), "loads []");
    assert_eq!(advice(&model, "--ignore layers.0", "vLLM"), "untested []");
}

#[test]
fn including_what_no_engine_loads_is_warned_of() {
    let [mut model, _] = pair("qwen3_moe", 64, 32, false);
    model.add(&layer("self_attn.indexer.wk.weight"), &[64, 64]);
    let sandbox = Sandbox::with(&model, 1);
    for (pattern, expected) in [
        ("gate", [true, false]),
        ("indexer", [false, true]),
        ("'*'", [true, true]),
        ("o_proj", [false, false]),
    ] {
        let summary = sandbox.json(&format!("convert src dst --dry-run --include {pattern}"));
        let warned = ["mlp.gate, but", "indexer.wk, but"].map(|words| warns(&summary, words));
        assert_eq!(warned, expected, "{pattern}");
    }
}

#[test]
fn a_refusal_gives_the_reason_that_nothing_is_left() {
    let [_, mut gpt_oss] = pair("gpt_oss", 64, 96, true);
    gpt_oss.tensors.retain(|name, _| !(name.contains("mlp") && name.ends_with("_proj.weight")));
    let sandbox = Sandbox::with(&gpt_oss, 1);
    let arguments = "convert src dst --ignore self_attn";
    sandbox.refuses(arguments, &["no engine loads it", "--format mxfp4"]);
    assert!(!String::from_utf8_lossy(&sandbox.run(arguments).stderr).contains("multiple of"));
    sandbox.text(&format!("{arguments} --format mxfp4"));

    let mut narrow = Model::llama();
    narrow.add(&layer("mlp.down_proj.weight"), &[64, 40]);
    let arguments = "convert src dst --ignore self_attn --ignore up_proj --ignore gate_proj";
    Sandbox::with(&narrow, 1).refuses(arguments, &["multiple of 16"]);
}
