//! Each fault that `mxcast check` must name, planted in a sound checkpoint.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::model::{INDEX, Model, Tensor, layer};
use crate::sandbox::Sandbox;

/// The kind and the subject of each fault that the check finds.
pub fn faults(sandbox: &Sandbox, arguments: &str) -> Vec<String> {
    let output = sandbox.run(&format!("{arguments} --json"));
    let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
    let faults = verdict["faults"].as_array().unwrap();
    assert_eq!(output.status.code(), Some(i32::from(!faults.is_empty())));
    let text = |value: &Value| value.as_str().unwrap().replace(&layer(""), "");
    faults.iter().map(|fault| text(&fault["kind"]) + " " + &text(&fault["name"])).collect()
}

fn planted(format: &str, plant: impl FnOnce(&mut Model)) -> Sandbox {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let (mut model, _) = sandbox.convert(&format!("--format {format}"));
    plant(&mut model);
    model.save(&sandbox.path("bad"), 2);
    sandbox
}

fn found(format: &str, plant: impl FnOnce(&mut Model)) -> Vec<String> {
    faults(&planted(format, plant), "check bad")
}

fn found_against(format: &str, plant: impl FnOnce(&mut Model)) -> Vec<String> {
    let sandbox = planted(format, plant);
    assert_eq!(faults(&sandbox, "check bad"), [""; 0], "it shows without the source");
    faults(&sandbox, "check bad --against src")
}

fn group(model: &mut Model) -> &mut Value {
    &mut model.config["quantization_config"]["config_groups"]["group_0"]
}

fn set_ignore(model: &mut Model, ignore: Value) {
    model.config["quantization_config"]["ignore"] = ignore;
}

fn unquantize(model: &mut Model, module: &str) {
    let name = layer(&format!("{module}.weight"));
    model.tensors.retain(|tensor, _| !tensor.starts_with(&name));
    model.tensors.insert(name.clone(), Model::llama().tensors[&name].clone());
}

#[test]
fn bad_values() {
    for (format, part, code) in [
        ("nvfp4", "weight_scale", 0x7F),
        ("nvfp4", "weight_scale", 0xFF),
        ("nvfp4", "weight_scale", 0xB8),
        ("mxfp4", "weight_scale", 0xFF),
        ("mxfp8", "weight_scale", 0xFF),
        ("mxfp8", "weight", 0x7F),
    ] {
        let name = format!("mlp.down_proj.{part}");
        let faults = found(format, |model| model.at(&name).bytes[7] = code);
        assert_eq!(faults, [format!("bad_value {name}")]);
    }
    for value in [f32::NAN, f32::INFINITY, 0.0, -1.0] {
        let name = "mlp.up_proj.weight_global_scale";
        let faults = found("nvfp4", |model| model.at(name).set(0, value));
        assert_eq!(faults, [format!("bad_value {name}")]);
    }
}

#[test]
fn missing_and_misshapen_tensors() {
    for part in ["weight_packed", "weight_scale", "weight_global_scale"] {
        let name = format!("mlp.down_proj.{part}");
        let faults = found("nvfp4", |model| drop(model.tensors.remove(&layer(&name))));
        assert_eq!(faults, [format!("missing {name}")]);
    }
    let (name, expected) = ("mlp.up_proj.weight_scale", ["misshapen mlp.up_proj.weight_scale"]);
    assert_eq!(found("nvfp4", |model| model.at(name).shape.reverse()), expected);
    assert_eq!(found("mxfp4", |model| model.at(name).dtype = Dtype::F8_E8M0), expected);
    let faults = found("nvfp4", |model| model.add(&layer("mlp.up_proj.weight"), &[96, 64]));
    assert_eq!(faults, ["unexpected mlp.up_proj.weight"]);
}

#[test]
fn siblings_with_different_global_scales_are_both_named() {
    let sandbox = planted("nvfp4", |model| {
        model.at("mlp.gate_proj.weight_global_scale").set(0, 2688.0);
        model.at("mlp.up_proj.weight_global_scale").set(0, 268.8);
    });
    assert_eq!(faults(&sandbox, "check bad"), ["siblings mlp.up_proj"]);
    let text = String::from_utf8(sandbox.run("check bad").stdout).unwrap();
    assert!(text.contains("up_proj has the global scale 268.8, but model.layers.0.mlp.gate_proj"));
}

#[test]
fn a_partly_quantized_group() {
    let faults = found("mxfp8", |model| {
        unquantize(model, "self_attn.k_proj");
        set_ignore(model, json!(["lm_head", "re:.*k_proj"]));
    });
    assert_eq!(faults, ["siblings self_attn.k_proj"]);
}

#[test]
fn a_missing_activation_scale() {
    let faults = found("nvfp4", |model| {
        group(model)["input_activations"] = group(model)["weights"].clone();
        group(model)["input_activations"]["dynamic"] = json!("local");
        for name in model.tensors.clone().keys().filter(|name| !name.contains("o_proj")) {
            if let Some(module) = name.strip_suffix("weight_packed") {
                let scale = Tensor::new(Dtype::F32, &[1], [1.0]);
                model.tensors.insert(format!("{module}input_global_scale"), scale);
            }
        }
    });
    assert_eq!(faults, ["activation_scale self_attn.o_proj.input_global_scale"]);
}

#[test]
fn a_wrong_ignore_list() {
    let down = ["ignore_list mlp.down_proj"];
    assert_eq!(found("nvfp4", |model| unquantize(model, "mlp.down_proj")), down);
    assert_eq!(found("nvfp4", |m| set_ignore(m, json!(["lm_head", "re:.*down_proj$"]))), down);
    assert_eq!(found("nvfp4", |m| group(m)["targets"] = json!(["re:(?!.*down).*proj"])), down);
    assert_eq!(found("nvfp4", |model| set_ignore(model, json!([]))), ["ignore_list lm_head"]);
    let faults = found("nvfp4", |model| model.add(&layer("mlp.gate.weight"), &[8, 64]));
    assert_eq!(faults, ["ignore_list mlp.gate"]);
}

#[test]
fn a_config_or_an_index_that_contradicts_the_rest() {
    let config = ["config config.json"];
    assert_eq!(found("mxfp4", |m| group(m)["format"] = json!("nvfp4-pack-quantized")), config);
    assert_eq!(found("mxfp8", |m| group(m)["weights"]["symmetric"] = json!(false)), config);

    let sandbox = planted("nvfp4", |_| {});
    let path = sandbox.path("bad").join(INDEX);
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("model.norm", "lost")).unwrap();
    assert_eq!(faults(&sandbox, "check bad"), ["index lost.weight", "index model.norm.weight"]);
}

#[test]
fn faults_that_only_the_source_shows() {
    let swapped = found_against("mxfp4", |model| {
        model
            .at("mlp.down_proj.weight_packed")
            .bytes
            .iter_mut()
            .for_each(|b| *b = b.rotate_left(4));
    });
    assert_eq!(swapped, ["mismatch mlp.down_proj"]);

    let faults = found_against("mxfp8", |model| {
        model.tensors.retain(|name, _| !name.contains("o_proj"));
        model.at("self_attn.q_proj.bias").bytes[0] ^= 1;
        model.add("model.norm.weight", &[32]);
    });
    assert_eq!(
        faults,
        [
            "missing self_attn.o_proj.weight",
            "misshapen model.norm.weight",
            "mismatch self_attn.q_proj.bias"
        ]
    );
}
