//! Which layers are quantized, which share a global scale, and how the config names the rest.

use serde_json::json;

use crate::converting::reason;
use crate::experts::pair;
use crate::model::{Model, layer};
use crate::sandbox::{Sandbox, warns};

const SQUARE: &[usize] = &[64, 64];
const LAYOUTS: [&str; 2] = ["--layout compressed-tensors", "--layout modelopt"];

/// The Llama with the start of each name replaced.
pub fn moved(from: &str, to: &str) -> Model {
    let Model { config, tensors } = Model::llama();
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.replacen(from, to, 1), tensor));
    Model { config, tensors: tensors.collect() }
}

#[test]
fn what_is_not_a_projection_of_the_main_stack_stays() {
    let cases = [
        ("model.layers.0.self_attn.indexer.wk", "floats"),
        ("model.layers.0.self_attn.indexer.weights_proj", "floats"),
        ("model.layers.0.self_attn.indexer.wq_b", "unrecognised"),
        ("model.layers.0.self_attn.compressor.wkv", "floats"),
        ("model.layers.0.self_attn.kv_b_proj", "floats"),
        ("model.layers.0.self_attn.never_seen_proj", "unrecognised"),
        ("model.layers.0.never_seen.up_proj", "unrecognised"),
        ("model.layers.0.linear_attn.in_proj_ba", "router"),
        ("model.layers.1.self_attn.o_proj", "draft"),
        ("model.layers.1.eh_proj", "draft"),
        ("patch_merge_mlp.linear_1", "outside"),
        ("talker.model.layers.0.mlp.up_proj", "outside"),
        ("code2wav.pre_transformer.layers.0.self_attn.q_proj", "outside"),
        ("model.eyes.layers.0.mlp.fc1", "outside"),
    ];
    let mut source = Model::llama();
    source.config["num_hidden_layers"] = json!(1);
    source.add_all("", &cases.map(|(module, _)| module), SQUARE);
    // Being the largest stack does not make it the main one.
    source.add("model.eyes.layers.0.mlp.fc1.weight", &[1024, 64]);
    let sandbox = Sandbox::with(&source, 2);
    for layout in LAYOUTS {
        let (output, summary) = sandbox.convert(layout);
        assert_eq!(summary["quantized"].as_array().unwrap().len(), 7);
        assert!(warns(&summary, "stay unquantized, such as model.eyes"), "{summary}");
        for (module, why) in cases {
            assert_eq!(reason(&summary, module), Some(why), "{module}");
            assert!(
                output.ignores(module) && output.ignores(&format!("model.{module}")),
                "{module}"
            );
        }
    }
}

#[test]
fn the_main_stack_is_found_under_any_name() {
    for (stack, other) in [
        ("thinker.model.layers", "talker.model.layers"),
        ("language_model.model.layers", "encoder.layers"),
        ("vit.encoder.layer", "classifier"),
        ("unheard_of.stages", "mtp.layers"),
    ] {
        let mut source = moved("model.layers", stack);
        source.add(&format!("{other}.0.mlp.up_proj.weight"), &[1024, 64]);
        let (output, summary) = Sandbox::with(&source, 1).convert("");
        assert_eq!(summary["quantized"].as_array().unwrap().len(), 7, "{stack}");
        assert!(output.is_quantized(&format!("{stack}.0.mlp.up_proj")), "{stack}");
    }
}

#[test]
fn an_encoder_and_a_deeper_decoder_are_both_quantized() {
    let mut source = moved("model.layers", "model.encoder.layers");
    source.config["num_hidden_layers"] = json!(1);
    source.add_all("model.decoder.layers.", &["0.fc1", "1.encoder_attn.out_proj"], SQUARE);
    let (_, summary) = Sandbox::with(&source, 1).convert("");
    assert_eq!(summary["quantized"].as_array().unwrap().len(), 9);
}

#[test]
fn if_nothing_is_recognised_all_that_is_not_special_is_quantized_with_a_warning() {
    let mut source = Model::llama();
    source.tensors.retain(|name, _| !name.contains("layers"));
    source.add_all("", &["net.first", "stages.0.second", "lm_head"], SQUARE);
    let (output, summary) = Sandbox::with(&source, 1).convert("");
    assert_eq!(
        ["net.first", "stages.0.second", "lm_head"].map(|m| output.is_quantized(m)),
        [true, true, false]
    );
    assert!(warns(&summary, "recognised"));
}

#[test]
fn projections_of_one_input_share_a_global_scale() {
    let mut source = Model::llama();
    let sharing =
        ["q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "zz_proj"];
    source.add_all(&layer("linear_attn."), &sharing, SQUARE);
    source.add_all(&layer("linear_attn."), &["o_proj"], SQUARE);
    source.add_all(&layer("linear_attn."), &["g_b_proj"], &[64, 32]);
    source.at("linear_attn.zz_proj.weight").set(0, 8.0);
    let (output, _) = Sandbox::with(&source, 3).convert("");
    let scale = |name| output.global_scale(&layer(&format!("linear_attn.{name}")));
    assert_eq!(sharing.map(scale), [336.0; 8]);
    assert!(scale("o_proj") > 2688.0 && scale("g_b_proj") > 2688.0);
}

#[test]
fn a_gate_for_each_head_stays_and_leaves_its_neighbours_alone() {
    let mut source = Model::llama();
    source.add(&layer("self_attn.g_proj.weight"), &[4, 64]);
    let (output, summary) = Sandbox::with(&source, 1).convert("");
    assert_eq!(reason(&summary, &layer("self_attn.g_proj")), Some("router"));
    assert!(output.is_quantized(&layer("self_attn.q_proj")));
}

#[test]
fn include_overrides_a_default_and_ignore_overrides_both() {
    let mut source = Model::llama();
    source.add_all("", &["lm_head", "visual.blocks.0.fc1", "visual.blocks.0.fc2"], SQUARE);
    let sandbox = Sandbox::with(&source, 1);
    for layout in LAYOUTS {
        let options = "--include lm_head --include visual --ignore fc2 --include embed_tokens";
        let (output, summary) = sandbox.convert(&format!("{layout} {options}"));
        for (module, is_quantized) in
            [("lm_head", true), ("visual.blocks.0.fc1", true), ("visual.blocks.0.fc2", false)]
        {
            assert_eq!(
                (output.is_quantized(module), output.ignores(module)),
                (is_quantized, !is_quantized)
            );
        }
        assert!(warns(&summary, "--include \"embed_tokens\" matches no layer"));
    }
}

#[test]
fn what_stays_is_ignored_under_the_names_that_loaders_give_it() {
    let mut source = moved("model.layers", "backbone.layers");
    let kept = ["mixer.in_proj", "block_sparse_moe.gate"];
    source.add_all("backbone.layers.0.", &kept, SQUARE);
    source.add_all(
        "backbone.layers.1.",
        &["self_attn.q_proj", "self_attn.k_proj", "mixer.out_proj"],
        SQUARE,
    );
    source.add_all("", &["vit_large_projector", "model.embed_vision.embedding_projection"], SQUARE);
    source.add("backbone.layers.0.block_sparse_moe.input_linear.weight", &[2, 64, 64]);
    let sandbox = Sandbox::with(&source, 1);
    for layout in LAYOUTS {
        let (output, summary) =
            sandbox.convert(&format!("{layout} --ignore in_proj --ignore layers.1.self_attn"));
        for (name, stays) in [
            ("model.layers.0.mixer.in_proj", true),
            ("model.layers.0.mlp.router", true),
            ("model.layers.0.block_sparse_moe.experts", true),
            ("model.layers.0.block_sparse_moe.experts.0.w1", true),
            ("model.layers.1.self_attn.qkv_proj", true),
            ("model.multi_modal_projector", true),
            ("embed_vision.embedding_projection", true),
            ("language_model.lm_head", true),
            ("model.layers.0.self_attn.qkv_proj", false),
            ("model.layers.0.mlp.gate_up_proj", false),
            ("model.layers.1.mixer.out_proj", false),
        ] {
            assert_eq!(output.ignores(name), stays, "{name} in {:?}", output.ignore_list());
        }
        assert!(warns(&summary, "input_linear.weight, were not quantized"), "{summary}");
    }
}

#[test]
fn stacks_of_experts_in_an_unknown_form_stay_with_a_warning() {
    for (name, bank) in [("moe.up_proj.weight", "moe"), ("mlp.experts.w13_weight", "mlp")] {
        let mut source = Model::llama();
        source.add(&layer(name), &[4, 64, 64]);
        let (output, summary) = Sandbox::with(&source, 1).convert("");
        assert!(warns(&summary, &format!("{name}, were not quantized")), "{summary}");
        assert!(output.ignores(&layer(&format!("{bank}.experts.0.up_proj"))));
    }
}

#[test]
fn the_experts_of_llama_4_are_split_even_if_they_stay() {
    let [separate, stacked] = pair("llama4", 64, 96, true);
    let [expected, output] =
        [separate, stacked].map(|m| Sandbox::with(&m, 1).convert("--ignore experts").0);
    assert!(output.tensors == expected.tensors);
}

#[test]
fn names_stay_text() {
    let mut source = Model::llama();
    source.add_all("", &["re:.*|x", "Linear", "*", "proj", "a\u{1b}[2J\nb"], SQUARE);
    let sandbox = Sandbox::with(&source, 1);
    let (output, _) = sandbox.convert("");
    assert!(["re:.*|x", "Linear", "*", "proj"].iter().all(|module| output.ignores(module)));
    assert!(!output.ignore_list().contains(&"Linear") && !output.ignores(&layer("mlp.up_proj")));
    sandbox.convert("--layout modelopt");
    let text = sandbox.text("convert src dst --force");
    assert!(text.contains(r"a\u{1b}[2J\nb") && !text.contains('\u{1b}'), "{text}");

    source.tensors.get_mut("a\u{1b}[2J\nb.weight").unwrap().set(0, f32::NAN);
    Sandbox::with(&source, 1).refuses("convert src dst", &[r"a\u{1b}[2J\nb.weight"]);
}

#[test]
fn a_pattern_that_backtracks_without_end_is_an_error() {
    let mut source = Model::llama();
    source.add_all("", &[&"a".repeat(40)], SQUARE);
    let arguments = r"convert src dst --ignore 're:(a|a(?=a))+\1(?=b)b'";
    Sandbox::with(&source, 1).refuses(arguments, &["cannot be tried on", "simplify"]);
}
