//! `--search`, `--calibration` and `--activations`, with calibrations that are made by hand.

use std::collections::{BTreeMap, HashMap};
use std::iter::zip;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::experts::pair;
use crate::model::{Model, Tensor, layer, relative_error};
use crate::sandbox::{Sandbox, warns};

const W4A4: &str = "--calibration stats --activations";

/// The tensors of a calibration, in version 1 of its format.
#[derive(Clone, Default)]
struct Calibration(BTreeMap<String, Tensor>);

impl Calibration {
    /// Statistics for each projection. `transposed` says that stacks are `[experts, in, out]`.
    fn of(model: &Model, transposed: bool) -> Self {
        let mut calibration = Self::default();
        let is_projection = |name: &str| name.trim_end_matches(".weight").ends_with("_proj");
        for (name, weight) in model.tensors.iter().filter(|(name, _)| is_projection(name)) {
            let (experts, inputs) = match weight.shape[..] {
                [experts, rows, cols] => (0..experts, if transposed { rows } else { cols }),
                _ if name.contains("experts.1.") => (1..2, weight.shape[1]),
                _ => (0..1, weight.shape[1]),
            };
            let (rows, bytes) = (experts.len(), weight.bytes[..128].to_vec());
            let squares = experts.clone().flat_map(|e| (0..inputs).map(move |c| importance(e, c)));
            let amaxes = experts.map(|expert| amax(name, expert));
            calibration.0.extend(
                [
                    ("mean_square", Tensor::new(Dtype::F32, &[rows, inputs], squares)),
                    ("amax", Tensor::new(Dtype::F32, &[rows], amaxes)),
                    ("first_bytes", Tensor { dtype: Dtype::U8, shape: vec![128], bytes }),
                ]
                .map(|(part, tensor)| (format!("{name}.{part}"), tensor)),
            );
        }
        calibration
    }

    fn file(&self, version: Value) -> Vec<u8> {
        let contents: Vec<_> = self.0.values().flat_map(|tensor| tensor.bytes.clone()).collect();
        let note = json!({"version": version, "crc32": crc32fast::hash(&contents)});
        let notes = HashMap::from([("mxcast_calibration".to_owned(), note.to_string())]);
        let views = self.0.iter().map(|(name, tensor)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
        });
        safetensors::serialize(views, Some(notes)).unwrap()
    }
}

/// One column in seven matters, and each expert has others.
fn importance(expert: usize, column: usize) -> f32 {
    if column % 7 == expert { 100.0 } else { 0.5 }
}

fn amax(weight: &str, expert: usize) -> f32 {
    let own = [("k_proj", 12.0), ("o_proj", 2.0), ("down_proj", 7.0)];
    let own = own.into_iter().find(|(leaf, _)| weight.contains(leaf));
    own.map_or(3.0, |(_, amax)| amax) * (1 + expert) as f32
}

fn calibrated(model: &Model, transposed: bool) -> Sandbox {
    let sandbox = Sandbox::with(model, 2);
    sandbox.write("stats", Calibration::of(model, transposed).file(json!(1)));
    sandbox
}

#[test]
fn no_block_is_worse_for_a_search_and_the_whole_is_better() {
    // The rows are no power of two long, and fill several windows.
    let (mut source, module, cols) = (Model::llama(), layer("mlp.down_proj"), 1184);
    source.add(&format!("{module}.weight"), &[70, cols]);
    let (sandbox, original) = (calibrated(&source, false), source.at("mlp.down_proj.weight"));
    for (format, block, gain) in [("nvfp4", 16, 0.85), ("mxfp4", 32, 1.0)] {
        let convert = |option| sandbox.convert(&format!("--format {format} {option}")).0;
        let [nearest, searched, weighted] = ["", "--search", "--calibration stats"].map(convert);
        for (before, after, is_weighted) in
            [(&nearest, &searched, false), (&searched, &weighted, true)]
        {
            let weight = |index| if is_weighted { importance(0, index % cols) } else { 1.0 };
            let [before, after] = [before, after].map(|model| {
                let pairs = zip(original.values(), model.decode(&module)).enumerate();
                let errors: Vec<_> = pairs.map(|(i, (a, b))| weight(i) * (a - b).powi(2)).collect();
                errors.chunks(block).map(|block| block.iter().sum()).collect::<Vec<f32>>()
            });
            assert!(zip(&before, &after).all(|(before, after)| *after <= before * 1.0001));
            assert!(after.iter().sum::<f32>() < gain * before.iter().sum::<f32>(), "{format}");
        }
    }
}

#[test]
fn each_expert_of_a_stack_has_its_own_statistics() {
    for (model_type, transposed) in [("qwen3_moe", false), ("llama4", true)] {
        let [separate, stacked] = pair(model_type, 64, 96, transposed)
            .map(|model| calibrated(&model, transposed).convert(W4A4).0);
        assert!(separate.tensors == stacked.tensors, "{model_type}");
    }
    // In gpt-oss's own layout the stack is cast whole.
    let [separate, stacked] = pair("gpt_oss", 64, 96, true);
    let options = "--format mxfp4 --calibration stats";
    let (mut stacked, _) = calibrated(&stacked, true).convert(options);
    let sandbox = calibrated(&separate, true);
    sandbox.text(&format!("convert src dst {options} --include experts"));
    let mut separate = Model::load(&sandbox.path("dst"));
    let mut scales =
        |e| separate.at(&format!("mlp.experts.{e}.down_proj.weight_scale")).bytes.clone();
    assert_eq!(stacked.at("mlp.experts.down_proj_scales").bytes, [scales(0), scales(1)].concat());
}

#[test]
fn fused_layers_and_the_experts_of_a_layer_share_the_scale_of_their_input() {
    let [source, _] = pair("qwen3_moe", 64, 96, false);
    let sandbox = calibrated(&source, false);
    let (mut usual, summary) = sandbox.convert(W4A4);
    assert_eq!([&summary["activations"], &sandbox.json("check dst")["activations"]], [true; 2]);
    let (mut modelopt, _) = sandbox.convert(&format!("{W4A4} --layout modelopt"));
    for (module, amax) in [
        ("self_attn.q_proj", 12.0),
        ("self_attn.v_proj", 12.0),
        ("self_attn.o_proj", 2.0),
        ("mlp.up_proj", 3.0),
        ("mlp.down_proj", 7.0),
        ("mlp.experts.0.gate_proj", 6.0),
        ("mlp.experts.1.up_proj", 6.0),
        ("mlp.experts.0.down_proj", 14.0),
    ] {
        let divisor = Tensor::new(Dtype::F32, &[1], [2688.0 / amax]);
        assert_eq!(*usual.at(&format!("{module}.input_global_scale")), divisor, "{module}");
        let factor = Tensor::new(Dtype::F32, &[], [amax / 2688.0]);
        assert_eq!(*modelopt.at(&format!("{module}.input_scale")), factor, "{module}");
    }
    let group = &usual.config["quantization_config"]["config_groups"]["group_0"];
    let mut expected = group["weights"].clone();
    expected["dynamic"] = json!("local");
    assert_eq!(group["input_activations"], expected);
    let own: Value = serde_json::from_slice(&sandbox.read("dst/hf_quant_config.json")).unwrap();
    assert_eq!(own["quantization"]["quant_algo"], "NVFP4");

    // A change of layout needs no calibration, and keeps every value.
    let summary = sandbox.json("convert dst again --activations");
    assert!(!warns(&summary, "left out"));
    let mut again = Model::load(&sandbox.path("again"));
    let [scales, input] =
        ["mlp.experts.1.up_proj.weight_scale", "mlp.experts.1.up_proj.input_global_scale"];
    assert_eq!(again.at(scales), usual.at(scales));
    // The reciprocal of a reciprocal may be off in the last place.
    assert!(relative_error(&usual.at(input).values(), &again.at(input).values()) < 2e-7);
}

#[test]
fn mx_activations_are_dynamic_and_need_no_file() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    for options in ["--format mxfp4", "--format mxfp8", "--format mxfp8 --layout modelopt"] {
        let (plain, _) = sandbox.convert(options);
        assert_eq!(sandbox.json("check dst")["activations"], false);
        let (output, summary) = sandbox.convert(&format!("{options} --activations"));
        assert!(sandbox.text("check dst").contains("with quantized activations, no faults"));
        assert!(output.tensors == plain.tensors);
        let group = &output.config["quantization_config"]["config_groups"]["group_0"];
        let mut expected = group["weights"].clone();
        expected["dynamic"] = json!(true);
        assert_eq!(group["input_activations"], expected);
        assert!(!summary["loaders"].to_string().contains("activations"));
    }
}

#[test]
fn a_layer_without_statistics_is_searched_evenly_and_has_no_input_scale() {
    let source = Model::llama();
    let (sandbox, mut calibration) = (Sandbox::with(&source, 1), Calibration::of(&source, false));
    calibration.0.retain(|name, _| !name.contains("o_proj"));
    sandbox.write("stats", calibration.file(json!(1)));
    sandbox.refuses(&format!("convert src dst {W4A4}"), &["none for", "o_proj", "--ignore"]);
    sandbox.convert(&format!("{W4A4} --ignore o_proj"));
    let ((output, summary), module) =
        (sandbox.convert("--calibration stats"), layer("self_attn.o_proj"));
    assert!(warns(&summary, &format!("no statistics for 1 of the layers, such as {module}")));
    assert_eq!(output.decode(&module), sandbox.convert("--search").0.decode(&module));
}

#[test]
fn options_that_do_not_go_together_are_refused() {
    let sandbox = calibrated(&Model::llama(), false);
    for (options, words) in [
        ("--activations", "mxcast calibrate"),
        ("--search --format mxfp8", "--search chooses the scales of nvfp4 and mxfp4"),
        ("--calibration stats --format mxfp8", "--calibration chooses the scales"),
        ("--search --four-over-six", "pass only --search"),
        ("--search --format bf16", "quantizes nothing"),
        ("--calibration stats --format bf16", "quantizes nothing"),
        ("--activations --format bf16", "quantizes nothing"),
        ("--calibration absent", "absent does not exist"),
        ("--calibration src", "not a regular file"),
        ("--calibration src/part-0.safetensors", "is not a calibration"),
        ("--calibration src/config.json", "not a safetensors file"),
    ] {
        sandbox.refuses(&format!("convert src dst {options}"), &[words]);
    }
    let [_, gpt_oss] = pair("gpt_oss", 64, 96, true);
    Sandbox::with(&gpt_oss, 1)
        .refuses("convert src dst --format mxfp4 --activations", &["gpt-oss"]);
}

#[test]
fn a_damaged_calibration_or_another_models_is_refused() {
    let source = Model::llama();
    let (sandbox, sound) = (Sandbox::with(&source, 1), Calibration::of(&source, false));
    let changed = |part: &str, tensor: Option<Tensor>| {
        let (mut calibration, name) = (sound.clone(), layer(&format!("mlp.up_proj.weight.{part}")));
        calibration.0.remove(&name);
        calibration.0.extend(tensor.map(|tensor| (name, tensor)));
        calibration.file(json!(1))
    };
    let floats = |shape, value| Some(Tensor::new(Dtype::F32, shape, std::iter::repeat(value)));
    let of_another = |name: &str| {
        let mut model = source.clone();
        model.tensors.insert(layer(name), Tensor::random(&[96, 64], 7));
        Calibration::of(&model, false).file(json!(1))
    };
    let (whole, mut flipped) = (sound.file(json!(1)), sound.file(json!(1)));
    flipped[whole.len() - 2000] ^= 1;
    for (file, words) in [
        (Vec::new(), "truncated"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (flipped, "checksum"),
        (sound.file(json!(2)), "has version 2"),
        (sound.file(json!("one")), "no version"),
        (changed("amax", None), "up_proj.weight are not valid"),
        (changed("amax", floats(&[1], 0.0)), "are not valid"),
        (changed("amax", floats(&[2], 1.0)), "are not valid"),
        (changed("mean_square", floats(&[1, 64], f32::NAN)), "are not valid"),
        (changed("mean_square", floats(&[1, 64], -1.0)), "are not valid"),
        (changed("mean_square", floats(&[1, 32], 1.0)), "another model"),
        (of_another("mlp.up_proj.weight"), "another model: src has other values in"),
        (of_another("mlp.new_proj.weight"), "another model: src has no model.layers.0.mlp.new"),
    ] {
        sandbox.write("stats", file);
        sandbox.refuses("convert src dst --calibration stats", &["stats", words]);
    }
}
