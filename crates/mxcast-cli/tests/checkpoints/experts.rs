//! Mixtures of experts. A stack must give the bytes that its experts give one by one.

use safetensors::Dtype;
use serde_json::json;

use crate::converting::make_fp8;
use crate::model::{Model, Tensor, layer};
use crate::sandbox::Sandbox;

const EXPERTS: usize = 2;

fn base(model_type: &str, hidden: usize) -> Model {
    let mut model = Model::llama();
    model.config["model_type"] = json!(model_type);
    model.config["hidden_size"] = json!(hidden);
    model.add(&layer("mlp.gate.weight"), &[EXPERTS, hidden]);
    model
}

/// A model with a tensor for each expert, and the same with stacked ones.
pub fn pair(model_type: &str, hidden: usize, inner: usize, transposed: bool) -> [Model; 2] {
    let [mut separate, mut stacked] = [(); 2].map(|()| base(model_type, hidden));
    let interleaved = model_type == "gpt_oss";
    for (stack, leaves, rows, cols) in [
        ("gate_up_proj", &["gate_proj", "up_proj"][..], inner, hidden),
        ("down_proj", &["down_proj"], hidden, inner),
    ] {
        let outputs = rows * leaves.len();
        let mut weights = vec![0.0; EXPERTS * outputs * cols];
        let mut biases = vec![0.0; EXPERTS * outputs];
        for (expert, part) in (0..EXPERTS).flat_map(|e| (0..leaves.len()).map(move |p| (e, p))) {
            let module = format!("mlp.experts.{expert}.{}", leaves[part]);
            let output =
                |row| if interleaved { row * leaves.len() + part } else { part * rows + row };
            let mut add = |part, shape: &[usize]| {
                separate.add(&layer(&format!("{module}.{part}")), shape);
                separate.at(&format!("{module}.{part}")).values().into_iter().enumerate()
            };
            for (index, value) in add("weight", &[rows, cols]) {
                let (row, col) = (output(index / cols), index % cols);
                let place = if transposed { col * outputs + row } else { row * cols + col };
                weights[expert * outputs * cols + place] = value;
            }
            for (row, value) in add("bias", &[rows]) {
                biases[expert * outputs + output(row)] = value;
            }
        }
        let shape = if transposed { [EXPERTS, cols, outputs] } else { [EXPERTS, outputs, cols] };
        let name = layer(&format!("mlp.experts.{stack}"));
        let biases = Tensor::new(Dtype::BF16, &[EXPERTS, outputs], biases);
        stacked.tensors.insert(format!("{name}_bias"), biases);
        stacked.tensors.insert(name, Tensor::new(Dtype::BF16, &shape, weights));
    }
    [separate, stacked]
}

#[test]
fn every_known_layout_splits_into_its_experts() {
    for (model_type, hidden, inner, transposed) in [
        ("unheard_of", 64, 96, false),
        ("qwen3_moe", 64, 32, false),
        // The gate and up projections together are square, and the down projection settles it.
        ("mistral4", 64, 32, false),
        ("qwen3_vl_moe", 64, 32, true),
        ("qwen3_vl_moe", 64, 96, false),
        ("qwen3_vl_moe_text", 64, 96, true),
        ("llama4_text", 64, 32, true),
        ("gpt_oss", 64, 64, true),
        // More than one window.
        ("gpt_oss", 736, 736, true),
    ] {
        let [expected, split] = pair(model_type, hidden, inner, transposed).map(|model| {
            let sandbox = Sandbox::with(&model, 2);
            sandbox.text("convert src dst --include experts");
            Model::load(&sandbox.path("dst"))
        });
        assert!(split.is_quantized(&layer("mlp.experts.1.up_proj")), "{model_type}");
        assert!(split == expected, "{model_type}");
    }
}

#[test]
fn each_expert_has_its_own_global_scale_and_the_user_is_warned() {
    let [mut model, _] = pair("qwen3_moe", 64, 32, false);
    model.at("mlp.experts.0.up_proj.weight").set(0, 10.0);
    model.at("mlp.experts.1.gate_proj.weight").set(0, 2.0);
    let (output, summary) = Sandbox::with(&model, 3).convert("");
    let scales = ["0.gate_proj", "0.up_proj", "1.gate_proj", "1.up_proj"]
        .map(|name| output.global_scale(&layer(&format!("mlp.experts.{name}"))));
    assert_eq!(scales, [268.8, 268.8, 1344.0, 1344.0]);
    assert!(summary["warnings"][0].as_str().unwrap().starts_with("transformers"));
}

#[test]
fn an_orientation_that_cannot_be_told_is_refused() {
    for (model_type, inner, transposed) in [
        // They might be halves, or interleaved.
        ("unheard_of", 96, true),
        // The shapes contradict the family.
        ("qwen3_moe", 96, true),
    ] {
        let [_, stacked] = pair(model_type, 64, inner, transposed);
        let sandbox = Sandbox::with(&stacked, 1);
        sandbox.refuses("convert src dst", &["orientation", "mlp.experts", "--ignore experts"]);
        let (output, _) = sandbox.convert("--ignore experts");
        let name = layer("mlp.experts.gate_up_proj");
        assert_eq!(output.tensors[&name], stacked.tensors[&name]);
    }
}

#[test]
fn a_layers_experts_stay_together() {
    // 48 is whole blocks of NVFP4, but not of MXFP4.
    for source in pair("qwen3_moe", 64, 48, false) {
        let sandbox = Sandbox::with(&source, 1);
        for options in ["--format mxfp4", "--ignore experts.1.down_proj"] {
            let (output, _) = sandbox.convert(options);
            let experts = |model: &Model| {
                let tensors = model.tensors.clone().into_iter();
                tensors.filter(|(name, _)| name.contains("experts")).collect::<Vec<_>>()
            };
            assert!(experts(&output) == experts(&source), "{options}");
        }
    }
}

#[test]
fn stacks_in_block_fp8_convert_as_their_exact_values_do() {
    for (model_type, up, down) in
        [("qwen3_moe", [2, 320, 192], [2, 192, 160]), ("llama4", [2, 192, 320], [2, 160, 192])]
    {
        let [mut fp8, mut plain] = [(); 2].map(|()| base(model_type, 192));
        make_fp8(&mut fp8, &mut plain, "mlp.experts.gate_up_proj", &up);
        make_fp8(&mut fp8, &mut plain, "mlp.experts.down_proj", &down);
        let [output, expected] = [fp8, plain].map(|model| Sandbox::with(&model, 1).convert("").0);
        assert!(output == expected, "{model_type}");
    }
}
