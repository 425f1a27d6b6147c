//! Models with very many tensors or shards. Their speed is measured by `benches/convert.py`.

use std::fs;

use serde_json::json;

use crate::model::Model;
use crate::sandbox::Sandbox;

fn mixture(prefix: &str, layers: usize, experts: usize) -> Model {
    let mut model = Model::llama();
    model.tensors.retain(|name, _| !name.contains("layers"));
    for (layer, expert) in (0..layers).flat_map(|l| (0..experts).map(move |e| (l, e))) {
        let parent = format!("{prefix}.layers.{layer}.mlp.experts.{expert}.");
        model.add_all(&parent, &["gate_proj", "up_proj", "down_proj"], &[1, 16]);
    }
    model
}

#[test]
fn ignored_layers_take_one_pattern_however_many_modules_they_have() {
    let mut source = mixture("language_model.model", 24, 16);
    source.add("vision_tower.fc.weight", &[16, 16]);
    let (output, _) = Sandbox::with(&source, 3).convert("--ignore 'layers.?'");
    let list = output.ignore_list();
    assert!(
        list.len() < 10 && list.iter().filter(|entry| entry.contains("layers")).count() == 1,
        "{list:?}"
    );
    let stays =
        |layer| output.ignores(&format!("model.language_model.layers.{layer}.mlp.experts.1.w1"));
    assert_eq!([1, 9, 10, 19].map(stays), [true, true, false, false]);
}

#[test]
fn there_may_be_more_shards_than_descriptors() {
    let sandbox = Sandbox::with(&mixture("model", 10, 20), 520);
    for arguments in ["convert src dst", "check dst --against src"] {
        let output = sandbox.command("ulimit -n 256", arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_shard_is_cut_before_its_header_grows_too_large() {
    let sandbox = Sandbox::with(&mixture(&"x".repeat(20_000), 1, 100), 1);
    sandbox.text("convert src dst --json");
    assert_eq!(sandbox.json("check dst")["faults"], json!([]));
    assert!(
        fs::metadata(sandbox.path("dst/model-00001-of-00002.safetensors")).unwrap().len()
            < 16 << 20
    );
}

#[test]
fn an_index_past_the_limit_is_refused_before_anything_is_written() {
    let mut source = Model::llama();
    let bank = format!("model.layers.0.{}_mlp.experts", "x".repeat(20_000));
    source.add(&format!("{bank}.gate_up_proj"), &[800, 32, 16]);
    source.add(&format!("{bank}.down_proj"), &[800, 16, 16]);
    source.config["hidden_size"] = json!(16);
    source.config["model_type"] = json!("qwen3_moe");
    Sandbox::with(&source, 1).refuses("convert src dst", &["too many for an index", "128 MiB"]);
}
