//! What a conversion writes.

use std::fs;
use std::os::unix::fs::symlink;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::model::{FORMATS, INDEX, Model, Tensor, layer, relative_error};
use crate::sandbox::Sandbox;

pub fn reason<'a>(summary: &'a Value, module: &str) -> Option<&'a str> {
    let mut skipped = summary["skipped"].as_array().unwrap().iter();
    skipped.find(|entry| entry["name"] == module)?["reason"].as_str()
}

#[test]
fn each_format_decodes_to_the_source_with_the_reported_error() {
    let mut source = Model::llama();
    // Several windows, whose edges fall within rows.
    source.add(&layer("mlp.down_proj.weight"), &[1111, 96]);
    let sandbox = Sandbox::with(&source, 3);
    for (format, limit) in FORMATS.into_iter().zip([0.11, 0.03, 0.13]) {
        let (output, summary) = sandbox.convert(&format!("--format {format}"));
        assert_eq!(summary["quantized"].as_array().unwrap().len(), 7);
        for entry in summary["quantized"].as_array().unwrap() {
            let module = entry["name"].as_str().unwrap();
            let original = source.tensors[&format!("{module}.weight")].values();
            let error = relative_error(&original, &output.decode(module));
            assert!(error < limit, "{format} {module}: {error}");
            assert!((entry["error"]["relative"].as_f64().unwrap() - error).abs() < 1e-5);
        }
        assert_eq!(sandbox.json("check dst --against src")["quantized"], summary["quantized"]);
        for name in ["model.embed_tokens.weight", "model.norm.weight"] {
            assert_eq!(output.tensors[name], source.tensors[name]);
        }
        let mut config = output.config.clone();
        config.as_object_mut().unwrap().remove("quantization_config");
        assert_eq!(config, source.config);
    }
}

#[test]
fn a_worked_nvfp4_block() {
    let mut source = Model::llama();
    let values = [6.0, -3.0, 0.5, 1.25].into_iter().chain([0.0; 12]).chain([1.5; 16]);
    *source.at("self_attn.o_proj.weight") = Tensor::new(Dtype::BF16, &[1, 32], values);
    let (mut output, _) = Sandbox::with(&source, 1).convert("");
    let packed = [&[0xD7, 0x21][..], &[0; 6], &[0x77; 8]].concat();
    assert_eq!(output.at("self_attn.o_proj.weight_packed").bytes, packed);
    // 448 and 112.
    assert_eq!(output.at("self_attn.o_proj.weight_scale").bytes, [0x7E, 0x6E]);
    assert_eq!(output.global_scale(&layer("self_attn.o_proj")), 448.0);
}

#[test]
fn siblings_in_different_shards_share_a_global_scale() {
    let mut source = Model::llama();
    source.at("mlp.gate_proj.weight").set(5, 1.0);
    source.at("mlp.up_proj.weight").set(9, -10.0);
    source.at("self_attn.v_proj.weight").set(0, 2.0);
    let sandbox = Sandbox::with(&source, 2);
    let index: Value = serde_json::from_slice(&sandbox.read(&format!("src/{INDEX}"))).unwrap();
    let shard = |name| &index["weight_map"][layer(name)];
    assert_ne!(shard("mlp.gate_proj.weight"), shard("mlp.up_proj.weight"));

    let (output, _) = sandbox.convert("");
    let scale = |name| output.global_scale(&layer(name));
    assert_eq!(["mlp.gate_proj", "mlp.up_proj"].map(scale), [268.8; 2]);
    assert_eq!(
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(scale),
        [1344.0; 3]
    );
    assert!(scale("mlp.down_proj") > 2688.0);
}

#[test]
fn what_is_unsafe_to_quantize_stays_and_is_ignored() {
    let cases = [
        ("model.layers.0.mlp.gate", [8, 64], "router"),
        ("model.layers.0.mlp.shared_expert_gate", [1, 64], "router"),
        ("model.embed_tokens", [100, 64], "embedding"),
        ("model.layers.0.mlp.down_proj", [64, 588], "unaligned"),
        ("model.layers.0.mlp.fc", [64, 0], "unaligned"),
        ("vision_tower.encoder.layers.0.mlp.fc1", [64, 64], "tower"),
        ("multi_modal_projector.linear_1", [64, 64], "tower"),
        ("mtp.layers.0.mlp.down_proj", [64, 64], "draft"),
        ("lm_head", [100, 64], "head"),
        ("output", [100, 64], "head"),
        ("model.layers.0.self_attn.q_norm", [2, 32], "norm"),
    ];
    let mut source = Model::llama();
    cases.iter().for_each(|(module, shape, _)| source.add(&format!("{module}.weight"), shape));
    let sandbox = Sandbox::with(&source, 2);
    for format in FORMATS {
        let (output, summary) = sandbox.convert(&format!("--format {format}"));
        for (module, _, why) in cases {
            let name = format!("{module}.weight");
            assert_eq!(output.tensors[&name], source.tensors[&name]);
            assert!(output.ignores(module), "{module}");
            assert_eq!(reason(&summary, module), Some(why));
        }
    }
}

#[test]
fn ignoring_a_layer_keeps_its_siblings_and_a_typo_is_reported() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let (output, summary) =
        sandbox.convert("--ignore k_proj --ignore 're:.*down' --ignore lm_head --ignore typo");
    let reasons = ["self_attn.k_proj", "self_attn.q_proj", "mlp.down_proj", "mlp.up_proj"]
        .map(|name| reason(&summary, &layer(name)));
    assert_eq!(reasons, [Some("ignored"), Some("sibling"), Some("ignored"), None]);
    assert!(output.ignores(&layer("self_attn.v_proj")) && output.ignores("lm_head"));
    assert_eq!(summary["warnings"], json!(["--ignore \"typo\" matches no module"]));
}

#[test]
fn options_may_precede_the_folders() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let summary = sandbox.json("convert --ignore down_proj src dst");
    assert_eq!(reason(&summary, &layer("mlp.down_proj")), Some("ignored"));
}

#[test]
fn a_matrix_that_is_no_modules_weight_is_kept_and_reported() {
    let (mut source, name) = (Model::llama(), layer("ffn.experts.mlp.w1"));
    source.add(&name, &[128, 64]);
    let (output, summary) = Sandbox::with(&source, 1).convert("");
    assert_eq!(output.tensors[&name], source.tensors[&name]);
    assert_eq!(reason(&summary, &name), Some("parameter"));
}

#[test]
fn equal_values_in_f16_and_f32_give_the_same_bytes() {
    let source = Model::llama();
    let (expected, _) = Sandbox::with(&source, 1).convert("");
    for dtype in [Dtype::F16, Dtype::F32] {
        let mut retyped = source.clone();
        for (_, tensor) in retyped.tensors.iter_mut().filter(|(n, _)| n.ends_with("proj.weight")) {
            *tensor = Tensor::new(dtype, &tensor.shape, tensor.values());
        }
        assert!(Sandbox::with(&retyped, 1).convert("").0 == expected, "{dtype}");
    }
}

/// Replaces a tensor in `fp8` with random block FP8, and in `plain` with the same values.
pub fn make_fp8(fp8: &mut Model, plain: &mut Model, name: &str, shape: &[usize]) {
    let [stack @ .., rows, cols] = shape else { panic!("not a matrix") };
    let mut rng = fastrand::Rng::with_seed(*rows as u64);
    let len = shape.iter().product();
    let bytes = (0..len).map(|_| rng.u8(0x40..0x7F) | rng.u8(..) & 0x80).collect();
    let codes = Tensor { dtype: Dtype::F8_E4M3, shape: shape.to_vec(), bytes };
    let blocks = [rows.div_ceil(128), cols.div_ceil(128)];
    let draws = std::iter::repeat_with(|| (1.0 + 3.0 * rng.f32()) / 1000.0);
    let scales = Tensor::new(Dtype::F32, &[stack, &blocks].concat(), draws);
    let factors = scales.values();
    let values = codes.values().into_iter().enumerate().map(|(index, value)| {
        let (matrix, row, col) = (index / cols / rows, index / cols % rows, index % cols);
        value * factors[(matrix * blocks[0] + row / 128) * blocks[1] + col / 128]
    });
    plain.tensors.insert(layer(name), Tensor::new(Dtype::F32, shape, values));
    fp8.tensors.extend([(layer(name), codes), (layer(name) + "_scale_inv", scales)]);
    fp8.config["quantization_config"] =
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
}

#[test]
fn block_fp8_converts_as_its_exact_values_do() {
    let (mut fp8, mut plain) = (Model::llama(), Model::llama());
    make_fp8(&mut fp8, &mut plain, "mlp.down_proj.weight", &[300, 288]);
    make_fp8(&mut fp8, &mut plain, "self_attn.o_proj.weight", &[130, 200]);
    let (mut expected, _) = Sandbox::with(&plain, 1).convert("");
    // The unaligned layer cannot stay in FP8, which the new config does not describe.
    let kept = expected.at("self_attn.o_proj.weight");
    *kept = Tensor::new(Dtype::BF16, &kept.shape, kept.values());
    assert!(Sandbox::with(&fp8, 2).convert("").0 == expected);
}

#[test]
fn four_over_six_lowers_the_error() {
    let source = Model::llama();
    let (sandbox, module) = (Sandbox::with(&source, 1), layer("mlp.down_proj"));
    let original = source.tensors[&format!("{module}.weight")].values();
    let [plain, searched] = ["", "--four-over-six"]
        .map(|option| relative_error(&original, &sandbox.convert(option).0.decode(&module)));
    assert!(searched < 0.95 * plain, "{searched} against {plain}");
    sandbox.refuses("convert src new --format mxfp8 --four-over-six", &["four_over_six", "mxfp8"]);
}

#[test]
fn zeros_convert_and_a_layer_lost_under_its_siblings_scale_is_reported() {
    let mut source = Model::llama();
    source.at("mlp.down_proj.weight").bytes.fill(0);
    let (output, _) = Sandbox::with(&source, 1).convert("");
    assert_eq!(output.decode(&layer("mlp.down_proj")), [0.0; 64 * 96]);

    source.at("mlp.up_proj.weight").set(0, 1e9);
    let summary = Sandbox::with(&source, 1).json("convert src dst");
    assert!(summary["warnings"][0].as_str().unwrap().contains("gate_proj has an error of 100%"));
}

#[test]
fn a_dry_run_writes_nothing_and_foretells_the_result() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let before = sandbox.snapshot();
    assert!(sandbox.text("convert src a/dst --dry-run").contains(&layer("mlp.up_proj")));
    let plan = sandbox.json("convert src a/dst --dry-run");
    assert!(before == sandbox.snapshot());

    let text = sandbox.text("convert src a/dst");
    assert_eq!(plan["output_bytes"], sandbox.read("a/dst/model.safetensors").len());
    for words in ["7 layers in nvfp4", "embedding  model.embed_tokens", "The worst layers"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn the_plan_gives_like_layers_one_line() {
    let mut source = Model::llama();
    (1..12).for_each(|n| source.add(&format!("model.layers.{n}.fc.weight"), &[48, 32]));
    let text = Sandbox::with(&source, 1).text("convert src dst --dry-run");
    let line = text.lines().find(|line| line.contains(".fc")).unwrap();
    assert_eq!(Vec::from_iter(line.split_whitespace()).join(" "), "48 x 32 model.layers.*.fc (11)");
}

#[test]
fn the_links_of_the_hugging_face_cache_become_files() {
    let sandbox = Sandbox::with(&Model::llama(), 2);
    for name in ["tokenizer.json", "additional_chat_templates/a.jinja", "onnx/a.onnx", "old.bin"] {
        sandbox.write(&format!("src/{name}"), name);
    }
    fs::create_dir_all(sandbox.path("snapshots/main")).unwrap();
    for entry in fs::read_dir(sandbox.path("src")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        symlink(format!("../../src/{name}"), sandbox.path("snapshots/main").join(name)).unwrap();
    }
    let summary = sandbox.json("convert snapshots/main dst");
    assert_eq!(summary["copied"], json!(["additional_chat_templates/a.jinja", "tokenizer.json"]));
    assert_eq!(summary["not_copied"], json!(["old.bin", "onnx"]));
    assert!(!sandbox.path("dst/tokenizer.json").is_symlink());
    assert_eq!(sandbox.read("dst/tokenizer.json"), b"tokenizer.json");
    sandbox.refuses("convert snapshots/main src --force", &["would destroy the source"]);
}

#[test]
fn files_saved_on_windows_read_as_clean_ones() {
    let sandbox = Sandbox::with(&Model::llama(), 2);
    sandbox.write("src/generation_config.json", "{}");
    sandbox.convert("");
    let names = ["config.json", INDEX, "generation_config.json"];
    let outputs = || names.map(|name| sandbox.read(&format!("dst/{name}")));
    let expected = outputs();
    let marked = names.map(|name| {
        let text = String::from_utf8(sandbox.read(&format!("src/{name}"))).unwrap();
        (format!("src/{name}"), format!("\u{FEFF}{}", text.replace('\n', "\r\n")))
    });
    marked.iter().for_each(|(name, text)| sandbox.write(name, text));
    sandbox.convert("");
    assert_eq!(outputs(), expected);

    let (name, text) = &marked[0];
    sandbox.write(name, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    sandbox.convert("");
    assert_eq!(outputs(), expected);
}

#[test]
fn pythons_infinity_survives_in_the_config() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.write("src/config.json", r#"{"note": "\"NaN\\", "low": -Infinity, "high": Infinity}"#);
    sandbox.text("convert src dst");
    sandbox.text("check dst");
    let config = String::from_utf8(sandbox.read("dst/config.json")).unwrap().replace("\n ", "");
    assert!(config.starts_with(r#"{ "note": "\"NaN\\", "low": -Infinity, "high": Infinity,"#));
}
