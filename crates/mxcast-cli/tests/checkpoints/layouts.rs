//! The layouts of ModelOpt and of gpt-oss.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checking::faults;
use crate::experts::pair;
use crate::model::{FORMATS, Model, layer, relative_error};
use crate::sandbox::{Sandbox, warns};

#[test]
fn modelopt_has_the_same_codes_under_other_names() {
    let mut source = Model::llama();
    source.at("mlp.down_proj.weight").set(0, 21.0);
    let (sandbox, module) = (Sandbox::with(&source, 2), layer("mlp.down_proj"));
    for (format, algorithm) in FORMATS.into_iter().zip(["W4A16_NVFP4", "MXFP8", "MXFP4"]) {
        let (usual, _) = sandbox.convert(&format!("--format {format}"));
        let (mut output, summary) =
            sandbox.convert(&format!("--format {format} --layout modelopt"));
        assert_eq!(summary["layout"], "modelopt");
        assert_eq!(output.decode(&module), usual.decode(&module));
        assert_eq!(output.at("mlp.down_proj.weight").shape[0], 64);

        let own: Value = serde_json::from_slice(&sandbox.read("dst/hf_quant_config.json")).unwrap();
        let config = &output.config["quantization_config"];
        assert_eq!([&own["quantization"]["quant_algo"], &config["quant_algo"]], [algorithm; 2]);
        assert_eq!(own["quantization"]["exclude_modules"], config["ignore"]);
        assert!(output.ignores("lm_head"));
        if format == "nvfp4" {
            let scale = output.at("mlp.down_proj.weight_scale_2");
            assert_eq!((scale.shape.len(), scale.values()), (0, vec![21.0 / 2688.0]));
        }
    }
}

#[test]
fn modelopt_names_the_members_of_a_fused_layer_that_stays() {
    let (output, _) =
        Sandbox::with(&Model::llama(), 1).convert("--layout modelopt --ignore k_proj");
    for member in ["q_proj", "k_proj", "v_proj"].map(|leaf| layer(&format!("self_attn.{leaf}"))) {
        assert!(output.ignore_list().contains(&&*member), "{member}");
    }
    assert!(!output.ignores(&layer("self_attn.o_proj")));
}

#[test]
fn the_faults_of_a_modelopt_checkpoint() {
    let sandbox = Sandbox::with(&Model::llama(), 1);
    let (sound, _) = sandbox.convert("--layout modelopt");
    let found = |plant: &dyn Fn(&mut Model)| {
        let mut model = sound.clone();
        plant(&mut model);
        model.save(&sandbox.path("bad"), 1);
        faults(&sandbox, "check bad")
    };
    let reciprocal = found(&|model| {
        let scale = model.at("mlp.down_proj.weight_scale_2");
        scale.set(0, scale.values()[0].recip());
    });
    assert_eq!(reciprocal, ["bad_value mlp.down_proj.weight_scale_2"]);
    assert_eq!(
        found(&|m| m.at("mlp.up_proj.weight_scale_2").set(0, 0.001)),
        ["siblings mlp.up_proj"]
    );
    let with_activations =
        found(&|m| m.config["quantization_config"]["quant_algo"] = json!("NVFP4"));
    assert!(with_activations.contains(&"activation_scale mlp.up_proj.input_scale".to_owned()));
    // vLLM looks for an entry anywhere in a name.
    let substring =
        found(&|m| m.config["quantization_config"]["ignore"] = json!(["lm_head", "mlp.gate"]));
    assert_eq!(substring, ["ignore_list mlp.gate_proj"]);

    sandbox.write("bad/hf_quant_config.json", sandbox.read("dst/hf_quant_config.json"));
    assert_eq!(
        found(&|m| drop(m.config.as_object_mut().unwrap().remove("quantization_config"))),
        [""; 0]
    );
    assert_eq!(
        found(&|m| m.config["quantization_config"]["ignore"] = json!(["lm_head"])),
        ["config hf_quant_config.json"]
    );
}

#[test]
fn gpt_oss_in_mxfp4_has_its_own_layout() {
    let [separate, stacked] = pair("gpt_oss", 64, 96, true);
    let sandbox = Sandbox::with(&stacked, 2);
    let (mut output, summary) = sandbox.convert("--format mxfp4");
    assert_eq!((&summary["layout"], &summary["warnings"]), (&json!("gpt-oss"), &json!([])));
    assert_eq!(output.config["quantization_config"]["quant_method"], "mxfp4");
    for name in ["self_attn.q_proj.weight", "mlp.experts.gate_up_proj_bias"] {
        assert_eq!(*output.at(name), stacked.tensors[&layer(name)]);
    }
    let blocks = output.at("mlp.experts.gate_up_proj_blocks").clone();
    let scales = output.at("mlp.experts.gate_up_proj_scales").clone();
    assert_eq!((&blocks.shape[..], &scales.shape[..]), (&[2, 192, 2, 16][..], &[2, 192, 2][..]));
    assert_eq!([blocks.dtype, scales.dtype], [Dtype::U8; 2]);
    let scales = scales.values();
    let decoded: Vec<_> =
        blocks.nibbles().iter().enumerate().map(|(i, e)| e * scales[i / 32]).collect();
    // The second expert's odd rows are its up projection.
    let up: Vec<_> = decoded.chunks(64).skip(193).step_by(2).flatten().copied().collect();
    let original = separate.tensors[&layer("mlp.experts.1.up_proj.weight")].values();
    assert!(relative_error(&original, &up) < 0.13);

    output.at("mlp.experts.down_proj_scales").bytes[5] = 0xFF;
    output.tensors.remove(&layer("mlp.experts.gate_up_proj_scales"));
    output.save(&sandbox.path("bad"), 1);
    let expected =
        ["missing mlp.experts.gate_up_proj_scales", "bad_value mlp.experts.down_proj_scales"];
    assert_eq!(faults(&sandbox, "check bad"), expected);
}

#[test]
fn in_other_formats_the_experts_of_gpt_oss_stay() {
    let [_, source] = pair("gpt_oss", 64, 96, true);
    let sandbox = Sandbox::with(&source, 1);
    for options in ["--format nvfp4", "--format mxfp8 --layout modelopt"] {
        let (output, summary) = sandbox.convert(options);
        let name = layer("mlp.experts.down_proj");
        assert_eq!(output.tensors[&name], source.tensors[&name]);
        assert!(
            output.is_quantized(&layer("self_attn.q_proj")) && warns(&summary, "--format mxfp4")
        );
    }
    let summary = sandbox.json("convert src split --include experts");
    assert!(warns(&summary, "vLLM cannot load gpt-oss"));
    assert_eq!(faults(&sandbox, "check split"), ["unloadable mlp.experts"]);
}

#[test]
fn gpt_oss_as_released_is_a_source_unless_it_would_grow() {
    let [_, original] = pair("gpt_oss", 64, 96, true);
    let (released, _) = Sandbox::with(&original, 1).convert("--format mxfp4");
    let sandbox = Sandbox::with(&released, 2);
    for options in ["--format nvfp4", "--format mxfp8", "--format mxfp4 --ignore experts"] {
        sandbox.refuses(&format!("convert src dst {options}"), &["would grow", "--format bf16"]);
    }
    let (again, summary) = sandbox.convert("--format mxfp4");
    assert!(again == released && summary["inexact"] == json!([]));

    sandbox.text("convert src plain --format bf16");
    let plain = Model::load(&sandbox.path("plain"));
    assert_eq!(plain.config, original.config);
    assert!(plain.tensors.keys().eq(original.tensors.keys()));
    for (name, tensor) in &original.tensors {
        assert_eq!(plain.tensors[name].shape, tensor.shape);
        assert!(relative_error(&tensor.values(), &plain.tensors[name].values()) < 0.13, "{name}");
    }
    // Rows that are interleaved in packed bytes split as they do in floats.
    let [from_released, from_plain] = ["src", "plain"].map(|source| {
        sandbox.text(&format!("convert {source} split --force --format mxfp8 --include experts"));
        Model::load(&sandbox.path("split"))
    });
    assert!(from_released == from_plain);
}
