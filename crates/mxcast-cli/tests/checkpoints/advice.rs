//! What `convert` says of loaders. `make test-loaders` holds its table against the loaders.

use serde_json::json;

use crate::experts::pair;
use crate::model::Model;
use crate::sandbox::Sandbox;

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
