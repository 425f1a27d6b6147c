//! Sources that are quantized already, and the files that lie beside a source.

use std::os::unix::fs::symlink;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::experts::pair;
use crate::model::{FORMATS, Model, Tensor, layer, relative_error};
use crate::sandbox::{Sandbox, warns};

const MODULE: &str = "model.layers.0.mlp.down_proj";

fn plain(sandbox: &Sandbox, source: &str) -> Model {
    sandbox.text(&format!("convert {source} plain --format bf16 --force"));
    Model::load(&sandbox.path("plain"))
}

#[test]
fn every_flavour_of_fp8_converts_as_its_exact_values_do() {
    let (rows, cols) = (130, 288);
    let fp8 = |block: Value| json!({"quant_method": "fp8", "weight_block_size": block});
    let mxfp8 = json!({"quant_method": "mxfp8", "weight_block_size": [1, 32]});
    let groups = json!({"g": {"weights": {"block_structure": [64, 128]}}});
    let compressed = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    for (config, ending, dtype, shape, block) in [
        (fp8(json!([128, 128])), "scale", Dtype::F8_E8M0, &[2, 3][..], [128, 128]),
        (fp8(json!(null)), "weight_scale_inv", Dtype::BF16, &[], [rows, cols]),
        (fp8(json!(null)), "weight_scale", Dtype::F32, &[1], [rows, cols]),
        (mxfp8, "weight_scale_inv", Dtype::U8, &[130, 9], [1, 32]),
        (compressed.clone(), "weight_scale", Dtype::BF16, &[130, 1], [1, cols]),
        (compressed, "weight_scale", Dtype::F32, &[3, 3], [64, 128]),
    ] {
        let mut rng = fastrand::Rng::with_seed(7);
        let bytes = (0..rows * cols).map(|_| rng.u8(0x40..0x7F) | rng.u8(..) & 0x80).collect();
        let codes = Tensor { dtype: Dtype::F8_E4M3, shape: vec![rows, cols], bytes };
        let powers = (0..shape.iter().product()).map(|_| rng.u8(114..119)).collect();
        let mut scales = Tensor { dtype: Dtype::U8, shape: shape.to_vec(), bytes: powers };
        let factors = scales.values();
        scales = if dtype.bitsize() == 8 {
            Tensor { dtype, ..scales }
        } else {
            Tensor::new(dtype, shape, factors.clone())
        };
        let factor =
            |i: usize| factors[i / cols / block[0] * cols.div_ceil(block[1]) + i % cols / block[1]];
        let values = codes.values().into_iter().enumerate().map(|(i, value)| value * factor(i));

        let (mut source, mut exact) = (Model::llama(), Model::llama());
        *exact.at("mlp.down_proj.weight") = Tensor::new(Dtype::BF16, &[rows, cols], values);
        *source.at("mlp.down_proj.weight") = codes;
        source.tensors.insert(format!("{MODULE}.{ending}"), scales);
        source.add(&format!("{MODULE}.activation_scale"), &[]);
        source.config["quantization_config"] = config;
        let sandbox = Sandbox::with(&source, 2);
        assert!(
            sandbox.convert("").0 == Sandbox::with(&exact, 1).convert("").0,
            "{ending} {shape:?}"
        );
        assert!(plain(&sandbox, "src") == exact, "{ending} {shape:?}");
    }
}

#[test]
fn a_stack_in_fp8_may_have_a_scale_for_each_expert() {
    let [_, mut source] = pair("mistral4", 64, 32, false);
    let name = layer("mlp.experts.down_proj");
    let ones = Tensor { dtype: Dtype::F8_E4M3, shape: vec![2, 64, 32], bytes: vec![0x38; 4096] };
    let scales = Tensor::new(Dtype::F32, &[2, 1, 1], [3.0, 0.25]);
    source.tensors.extend([(name.clone(), ones), (name + "_scale_inv", scales)]);
    source.config["quantization_config"] = json!({"quant_method": "fp8"});
    let (output, _) = Sandbox::with(&source, 1).convert("--format mxfp4");
    let decoded = ["0", "1"].map(|e| output.decode(&layer(&format!("mlp.experts.{e}.down_proj"))));
    assert_eq!(decoded, [[3.0; 2048], [0.25; 2048]]);
}

#[test]
fn our_formats_give_a_plain_model_back_and_change_layout_without_loss() {
    let source = Model::llama();
    let sandbox = Sandbox::with(&source, 2);
    for options in FORMATS.into_iter().chain(["nvfp4 --four-over-six"]) {
        for [layout, other] in
            [["compressed-tensors", "modelopt"], ["modelopt", "compressed-tensors"]]
        {
            let (output, _) = sandbox.convert(&format!("--format {options} --layout {layout}"));
            let (expected, back) = (output.decode(MODULE), plain(&sandbox, "dst"));
            assert!(back.config == source.config && back.tensors.keys().eq(source.tensors.keys()));
            assert!(
                relative_error(&expected, &back.tensors[&format!("{MODULE}.weight")].values())
                    < 0.003
            );
            assert!(!sandbox.path("plain/hf_quant_config.json").exists());

            sandbox.text(&format!(
                "convert dst again --force --format {} --layout {other}",
                &options[..5]
            ));
            sandbox.text("check again --against dst");
            let again = Model::load(&sandbox.path("again")).decode(MODULE);
            assert!(relative_error(&expected, &again) < 1e-6, "{options} {layout}");
        }
    }
    sandbox.refuses("convert dst x --format bf16 --ignore mlp", &["--ignore", "quantizes nothing"]);
}

#[test]
fn a_plain_model_has_its_stacks_back_where_it_has_no_other_form() {
    for (model_type, transposed) in [("llama4", true), ("gemma4_text", false)] {
        let [_, mut source] = pair(model_type, 64, 96, transposed);
        source.tensors.retain(|name, _| !name.ends_with("_bias"));
        let sandbox = Sandbox::with(&source, 2);
        sandbox.convert("--format mxfp8");
        let back = plain(&sandbox, "dst");
        assert!(back.tensors.keys().eq(source.tensors.keys()));
        for (name, tensor) in &source.tensors {
            assert_eq!(back.tensors[name].shape, tensor.shape);
            assert!(
                relative_error(&tensor.values(), &back.tensors[name].values()) < 0.03,
                "{name}"
            );
        }
    }
}

#[test]
fn mxfp4_becomes_nvfp4_exactly_where_the_range_of_scales_allows() {
    let (mut source, _) = Sandbox::with(&Model::llama(), 1).convert("--format mxfp4");
    // NVFP4's scales span 2^17, and this block's is that far below the largest.
    let scales = &mut source.at("mlp.down_proj.weight_scale").bytes;
    (scales[0], scales[1]) = (130, 113);
    for layout in ["compressed-tensors", "modelopt"] {
        let (output, summary) = Sandbox::with(&source, 1).convert(&format!("--layout {layout}"));
        assert_eq!(summary["inexact"], json!([]));
        for module in [MODULE, &layer("self_attn.k_proj")] {
            assert_eq!(output.decode(module), source.decode(module));
        }
    }
    source.at("mlp.down_proj.weight_scale").bytes[1] = 111;
    let sandbox = Sandbox::with(&source, 1);
    let (output, summary) = sandbox.convert("");
    assert_eq!(summary["inexact"], json!([MODULE]));
    assert_eq!(output.decode(MODULE)[64..], source.decode(MODULE)[64..]);
    assert!(sandbox.text("convert src dst --force").contains(&format!("except in:\n  {MODULE}")));
}

#[test]
fn fp4_experts_beside_fp8_are_read_and_integers_are_not() {
    let (mut source, _) = Sandbox::with(&Model::llama(), 1).convert("--format mxfp4");
    let expected = source.decode(MODULE);
    let mut take = |part| source.tensors.remove(&format!("{MODULE}.{part}")).unwrap();
    let [codes, scales] = ["weight_packed", "weight_scale"].map(&mut take);
    source.tensors.insert(format!("{MODULE}.weight"), Tensor { dtype: Dtype::I8, ..codes });
    source.tensors.insert(format!("{MODULE}.scale"), Tensor { dtype: Dtype::F8_E8M0, ..scales });
    assert_eq!(Sandbox::with(&source, 1).convert("").0.decode(MODULE), expected);

    source.add(&format!("{MODULE}.scale"), &[64, 3]);
    Sandbox::with(&source, 1)
        .refuses("convert src dst", &["already quantized", "down_proj.weight is I8"]);
}

#[test]
fn damaged_pictures_and_stale_files_are_left_out() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    sandbox.write("src/chart.png", "version https://git-lfs.github.com/spec/v1\n");
    symlink("nowhere", sandbox.path("src/logo.jpg")).unwrap();
    for name in ["adapter_config.json", "model.safetensors.part", "model.safetensors.1"] {
        sandbox.write(&format!("src/{name}"), "{}");
    }
    let (_, summary) = sandbox.convert("");
    assert_eq!(
        (&summary["copied"], summary["not_copied"].as_array().unwrap().len()),
        (&json!([]), 5)
    );
    assert!(warns(&summary, "chart.png was left out") && warns(&summary, "logo.jpg was left out"));
}
