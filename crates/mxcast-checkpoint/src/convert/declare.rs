//! The config files that tell a loader how the checkpoint is quantized.

use mxcast_layers::Hints;
use serde_json::{Value, json};

use super::exclusions;
use super::plan::Plan;
use crate::Result;
use crate::error::refuse;
use crate::read::{CONFIG, CONFIG_LIMIT_MIB, MODELOPT_CONFIG, Model};
use crate::scheme::{Layout, Scheme};

/// Each file's name and text. No loader takes a folder without a config, so that comes last.
pub fn files(model: &Model, plan: &Plan, hints: &Hints) -> Result<Vec<(&'static str, String)>> {
    let mut files = Vec::new();
    let quantization = match plan.scheme {
        None => None,
        Some(scheme @ Scheme { layout: Layout::CompressedTensors, .. }) => {
            Some(compressed_tensors(
                scheme,
                plan.activations,
                &exclusions::list(plan, hints, scheme.layout)?,
            ))
        }
        Some(scheme @ Scheme { layout: Layout::ModelOpt, .. }) => {
            let [own_file, config] =
                modelopt(scheme, plan.activations, &exclusions::list(plan, hints, scheme.layout)?);
            files.push((MODELOPT_CONFIG, format!("{own_file:#}\n")));
            Some(config)
        }
        Some(Scheme { layout: Layout::GptOss, .. }) => Some(gpt_oss()),
    };
    let config = model.config.text_with(quantization);
    if config.len() as u64 > CONFIG_LIMIT_MIB << 20 {
        let size = config.len();
        refuse!(
            "the new {CONFIG} would have {size} bytes, and the limit is {CONFIG_LIMIT_MIB} MiB"
        );
    }
    files.push((CONFIG, config));
    Ok(files)
}

fn compressed_tensors(scheme: Scheme, activations: bool, ignore: &[String]) -> Value {
    json!({
        "quant_method": scheme.layout.method(),
        "format": scheme.label(),
        "quantization_status": "compressed",
        "config_groups": {"group_0": {
            "targets": ["Linear"],
            "format": scheme.label(),
            "weights": scheme.weights(),
            "input_activations": activations.then(|| scheme.activations()),
            "output_activations": null,
        }},
        "kv_cache_scheme": null,
        "ignore": ignore,
    })
}

/// ModelOpt's own file, and the same again for the config.
fn modelopt(scheme: Scheme, activations: bool, ignore: &[String]) -> [Value; 2] {
    // Engines choose their reader by the producer's name, so it names the layout and its version.
    let written_by = concat!("mxcast ", env!("CARGO_PKG_VERSION"));
    let producer = json!({"name": "modelopt", "version": "0.49.0", "written_by": written_by});
    let algorithm = if activations { scheme.label_with_activations() } else { scheme.label() };
    let group_size = scheme.format.block_size();
    let mut group = json!({"targets": ["Linear"], "weights": scheme.weights()});
    if activations {
        group["input_activations"] = scheme.activations();
    }
    let own_file = json!({
        "producer": producer,
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": null,
            "group_size": group_size,
            "exclude_modules": ignore,
        },
    });
    let config = json!({
        "quant_method": scheme.layout.method(),
        "quant_algo": algorithm,
        "group_size": group_size,
        "producer": producer,
        "config_groups": {"group_0": group},
        "ignore": ignore,
    });
    [own_file, config]
}

fn gpt_oss() -> Value {
    json!({
        "quant_method": Layout::GptOss.method(),
        "modules_to_not_convert":
            ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
    })
}
