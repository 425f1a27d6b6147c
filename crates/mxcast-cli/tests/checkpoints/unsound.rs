//! Checkpoints whose tensors and config agree, and that `mxcast check` must fault all the same.

use safetensors::Dtype;
use serde_json::json;

use crate::checking::faults;
use crate::experts::pair;
use crate::layers::moved;
use crate::model::{FORMATS, Model, Tensor, layer};
use crate::sandbox::{Sandbox, warns};

const NONE: [&str; 0] = [];

/// Converts `source`, spoils the result, and saves that as `bad`.
fn spoiled(source: &Model, options: &str, plant: impl FnOnce(&mut Model)) -> Sandbox {
    let sandbox = Sandbox::with(source, 1);
    sandbox.text(&format!("convert src dst {options}"));
    let mut model = Model::load(&sandbox.path("dst"));
    plant(&mut model);
    model.save(&sandbox.path("bad"), 2);
    sandbox
}

/// The faults of a spoiled checkpoint, without the source and with it.
fn found(source: &Model, options: &str, plant: impl FnOnce(&mut Model)) -> [Vec<String>; 2] {
    let sandbox = spoiled(source, options, plant);
    ["check bad", "check bad --against src"].map(|arguments| faults(&sandbox, arguments))
}

/// Gives a model a second layer, with those tensors of the first whose names `keep` accepts.
fn with_second_layer(mut model: Model, keep: impl Fn(&str) -> bool) -> Model {
    let own = model.tensors.clone().into_iter().filter(|(name, _)| keep(name));
    model.tensors.extend(own.map(|(name, tensor)| (name.replace("layers.0", "layers.1"), tensor)));
    model
}

fn scalar(value: f32) -> Tensor {
    Tensor::new(Dtype::F32, &[1], [value])
}

#[test]
fn global_scales_stored_as_reciprocals() {
    let [alone, against] = found(&Model::llama(), "", |model| {
        let scale = model.at("mlp.down_proj.weight_global_scale");
        scale.set(0, scale.values()[0].recip());
    });
    assert_eq!(
        [alone, against],
        [["bad_value mlp.down_proj.weight_global_scale"], ["mismatch mlp.down_proj"]]
    );
}

#[test]
fn a_missing_expert() {
    let [mut source, _] = pair("qwen3_moe", 64, 32, false);
    let without = |source: &Model, part: &str| {
        let [faults, _] =
            found(source, "", |model| model.tensors.retain(|name, _| !name.contains(part)));
        faults
    };
    assert_eq!(without(&source, "experts.0."), ["missing mlp.experts.0"]);
    assert_eq!(without(&source, "experts.1.down_proj"), ["missing mlp.experts.1.down_proj"]);
    source.config["num_experts"] = json!(2);
    assert_eq!(without(&source, "experts.1."), ["missing mlp.experts.1"]);
}

#[test]
fn bad_scales_of_the_cache_and_bad_floats() {
    let with = |scales: &[(&str, f32)]| {
        let [faults, _] = found(&Model::llama(), "", |model| {
            model.config["quantization_config"]["kv_cache_scheme"] =
                json!({"type": "float", "num_bits": 8});
            model.tensors.extend(scales.iter().map(|&(name, value)| (layer(name), scalar(value))));
        });
        faults
    };
    let (k, v) = ("self_attn.k_scale", "self_attn.v_scale");
    assert_eq!(with(&[(k, 0.1), (v, 0.2)]), NONE);
    assert_eq!(with(&[(k, f32::NAN), (v, 0.0)]), [k, v].map(|name| format!("bad_value {name}")));
    assert_eq!(with(&[(k, 0.1)]), [format!("activation_scale {v}")]);
    let [faults, _] =
        found(&Model::llama(), "", |m| m.at("self_attn.q_proj.bias").set(3, f32::NAN));
    assert_eq!(faults, ["bad_value self_attn.q_proj.bias"]);
}

#[test]
fn fused_layers_with_different_activation_scales() {
    let [faults, _] = found(&Model::llama(), "", |model| {
        let group = &mut model.config["quantization_config"]["config_groups"]["group_0"];
        group["input_activations"] = group["weights"].clone();
        for name in
            model.tensors.clone().keys().filter_map(|name| name.strip_suffix("weight_packed"))
        {
            let value = if name.contains("v_proj") || name.contains("o_proj") { 9.0 } else { 7.0 };
            model.tensors.insert(format!("{name}input_global_scale"), scalar(value));
        }
    });
    assert_eq!(faults, ["siblings self_attn.v_proj"]);
}

#[test]
fn only_groups_that_an_engine_fuses_must_share_a_scale() {
    let mut source = Model::llama();
    source.add(&layer("self_attn.g_proj.weight"), &[64, 64]);
    let apart = |source: &Model| {
        let [faults, _] =
            found(source, "", |m| m.at("self_attn.g_proj.weight_global_scale").set(0, 999.0));
        faults
    };
    assert_eq!(apart(&source), NONE);
    source.config["model_type"] = json!("olmo_hybrid");
    assert_eq!(apart(&source), ["siblings self_attn.g_proj"]);
}

#[test]
fn a_layer_far_worse_than_its_peers_and_than_rounding() {
    let [alone, against] = found(&Model::llama(), "", |model| {
        let scale = model.at("mlp.down_proj.weight_global_scale");
        scale.set(0, scale.values()[0] * 1.33);
    });
    assert_eq!((alone, against), (vec![], vec!["mismatch mlp.down_proj".to_owned()]));

    // Rounding explains the error of a layer whose every block has one large weight.
    let mut source = Model::llama();
    let values = (0..).map(|index| if index % 16 == 0 { 6.0 } else { 0.26 });
    *source.at("mlp.down_proj.weight") = Tensor::new(Dtype::BF16, &[64, 96], values);
    let (_, summary) = Sandbox::with(&source, 1).convert("");
    assert!(summary["quantized"][0]["error"]["relative"].as_f64().unwrap() > 0.15);
}

#[test]
fn zeros_from_an_unfinished_download() {
    for format in FORMATS {
        let (options, data) = (
            format!("--format {format}"),
            if format == "mxfp8" { "weight" } else { "weight_packed" },
        );
        let data = format!("mlp.down_proj.{data}");
        for part in [&data, "mlp.down_proj.weight_scale"] {
            let [faults, _] =
                found(&Model::llama(), &options, |model| model.at(part).bytes.fill(0));
            assert_eq!(faults, ["bad_value mlp.down_proj"], "{format} {part}");
        }
        let [faults, _] =
            found(&Model::llama(), &options, |model| model.at(&data).bytes[2000..].fill(0));
        assert_eq!(faults, [format!("bad_value {data}")]);
    }
    let mut source = Model::llama();
    source.at("mlp.down_proj.weight").bytes[4000..].fill(0);
    assert_eq!(found(&source, "", |_| {}), [NONE; 2]);
    source.at("mlp.down_proj.weight").bytes.fill(0);
    let sandbox = Sandbox::with(&source, 1);
    assert!(warns(&sandbox.convert("").1, "down_proj is all zeros"));
    assert!(warns(&sandbox.json("check dst --against src"), "down_proj is all zeros"));
}

#[test]
fn a_quantized_layer_that_engines_hold_as_floats() {
    let mut source = Model::llama();
    source.add_all(&layer("self_attn."), &["indexer.wk", "kv_b_proj"], &[64, 64]);
    let [faults, _] = found(&source, "--include indexer", |_| {});
    assert_eq!(faults, ["unloadable self_attn.indexer.wk"]);
    // Only some engines need this one as floats.
    let sandbox = Sandbox::with(&source, 1);
    sandbox.convert("--include kv_b_proj");
    assert!(warns(&sandbox.json("check dst"), "kv_b_proj is quantized"));
}

#[test]
fn a_kept_module_that_is_listed_only_under_its_stored_name() {
    for (model_type, module, shape, fault) in [
        ("mllama", "multi_modal_projector", &[64, 64][..], "multi_modal_projector"),
        ("phimoe", "model.layers.0.block_sparse_moe.gate", &[4, 64], "block_sparse_moe.gate"),
        (
            "nemotron_h",
            "backbone.layers.0.mixer.in_proj",
            &[64, 8],
            "backbone.layers.0.mixer.in_proj",
        ),
        ("granitemoe", "model.layers.0.moe.input_linear", &[4, 64, 64], "moe.experts"),
    ] {
        let mut source =
            moved("model", if model_type == "nemotron_h" { "backbone" } else { "model" });
        source.config["model_type"] = json!(model_type);
        source.add_all("", &[module], shape);
        assert_eq!(found(&source, "", |_| {}), [NONE; 2], "{model_type}");
        let [faults, _] = found(&source, "", |m| {
            m.config["quantization_config"]["ignore"] = json!(["lm_head", module])
        });
        assert_eq!(faults, [format!("ignore_list {fault}")]);
    }
}

#[test]
fn a_hole_in_the_scales() {
    for format in FORMATS {
        let sandbox = spoiled(&Model::llama(), &format!("--format {format}"), |model| {
            let scales = &mut model.at("mlp.down_proj.weight_scale").bytes;
            let half = scales.len() / 2;
            scales[half..].fill(0);
        });
        assert!(
            warns(&sandbox.json("check bad"), "weight_scale has zeros from row 32"),
            "{format}"
        );
        assert_eq!(faults(&sandbox, "check bad --against src"), ["mismatch mlp.down_proj"]);
    }
}

#[test]
fn the_weights_of_dead_neurons_are_no_fault() {
    for tiny in [-0.0, 1e-8, 1e-20, 1.2e-37, 3e-39] {
        let mut source = Model::llama();
        let weight = source.at("mlp.down_proj.weight");
        (2048..6144).for_each(|index| weight.set(index, tiny * [1.0, -2.0, 3.0][index % 3]));
        for options in ["", "--four-over-six", "--format mxfp4", "--format mxfp8"] {
            let sandbox = spoiled(&source, options, |_| {});
            assert_eq!(faults(&sandbox, "check bad --against src"), NONE, "{tiny} {options}");
            let is_doubted = warns(&sandbox.json("check bad"), "zeros");
            assert!(!is_doubted || (tiny > 0.0 && tiny < 1e-35), "{tiny} {options}");
        }
    }
}

#[test]
fn zeros_in_every_layer_or_a_table_of_tokens() {
    let mut source = Model::llama();
    source.add("lm_head.weight", &[100, 64]);
    let zeroed = |part: &str| {
        let plant = |model: &mut Model| {
            let tensors = model.tensors.iter_mut().filter(|(name, _)| name.contains(part));
            tensors.for_each(|(_, tensor)| tensor.bytes.fill(0));
        };
        spoiled(&source, "--format mxfp4", plant).json("check bad")
    };
    assert!(warns(&zeroed("layers"), "every quantized layer is all zeros"));
    assert!(warns(&zeroed("lm_head"), "lm_head.weight is all zeros"));
    assert!(warns(&zeroed("embed_tokens"), "embed_tokens.weight is all zeros"));
    assert_eq!(zeroed("bias")["warnings"], json!([]));
}

#[test]
fn a_router_without_experts() {
    for mixture in pair("qwen3_moe", 64, 32, false) {
        let source = with_second_layer(mixture.clone(), |_| true);
        for options in ["", "--ignore experts"] {
            let [faults, _] = found(&source, options, |model| {
                model.tensors.retain(|name, _| !name.starts_with(&layer("mlp.experts")));
            });
            assert_eq!(faults, ["missing mlp.experts"]);
        }
        // A dense layer has no router, or a projection with a router's name.
        let mut dense = with_second_layer(mixture, |name| !name.contains("mlp"));
        dense.add_all("model.layers.1.mlp.", &["up", "down"], &[64, 64]);
        assert_eq!(found(&dense, "", |_| {}), [NONE; 2]);
        dense.add("model.layers.1.mlp.gate.weight", &[64, 64]);
        assert_eq!(found(&dense, "", |_| {}), [NONE; 2]);
    }
}

#[test]
fn layers_may_differ_in_their_experts_if_the_config_has_no_count() {
    let [mixture, _] = pair("qwen3_moe", 64, 32, false);
    let source = with_second_layer(mixture, |name| !name.contains("experts.1"));
    let verdict = spoiled(&source, "", |_| {}).json("check bad");
    assert!(warns(&verdict, "layers.1.mlp.experts has 1 experts and another layer 2"));
}

#[test]
fn a_learned_vector_is_no_scale_of_the_cache() {
    let mut source = Model::llama();
    source.add(&layer("self_attn.q_scale"), &[64]);
    assert_eq!(found(&source, "", |_| {}), [NONE; 2]);
    let [faults, _] = found(&source, "", |model| {
        model.tensors.insert(layer("self_attn.k_scale"), scalar(-1.0));
    });
    assert_eq!(faults, ["bad_value self_attn.k_scale"]);
}

#[test]
fn a_convolution_is_no_stack_of_experts() {
    let mut source = Model::llama();
    source.add(&layer("moe_norm.conv.weight"), &[32, 32, 16]);
    let plant = |m: &mut Model| m.config["quantization_config"]["ignore"] = json!(["lm_head"]);
    assert_eq!(found(&source, "", plant), [NONE; 2]);
}
