//! What a checkpoint's `quantization_config` promises a loader.

use std::collections::{BTreeMap, BTreeSet};

use mxcast::Format;
use mxcast_layers::bank_of;
use serde::Deserialize;
use serde_json::Value;

use super::{Fault, FaultKind, Verdict};
use crate::Result;
use crate::error::refuse;
use crate::pattern::Selection;
use crate::read::{CONFIG, MODELOPT_CONFIG, Model};
use crate::scheme::{FORMATS, Layout, Scheme};

pub struct Declared {
    pub layout: Layout,
    /// Whether the key-value cache is quantized under scales that must be stored.
    pub needs_cache_scales: bool,
    groups: Vec<Group>,
    ignore: Selection,
}

pub struct Group {
    /// `None` for a format that mxcast does not know.
    pub scheme: Option<Scheme>,
    /// Whether activations are NVFP4 under a calibrated global scale.
    pub needs_input_scale: bool,
    targets: Selection,
}

#[derive(Deserialize)]
struct CompressedTensors {
    config_groups: BTreeMap<String, CompressedTensorsGroup>,
    format: Option<String>,
    ignore: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct CompressedTensorsGroup {
    targets: Vec<String>,
    format: Option<String>,
    #[serde(default)]
    weights: Value,
    #[serde(default)]
    input_activations: Value,
}

#[derive(Deserialize, PartialEq)]
struct ModelOpt {
    quant_algo: String,
    group_size: Option<usize>,
    ignore: Option<BTreeSet<String>>,
    exclude_modules: Option<BTreeSet<String>>,
    /// Each layer's algorithm, where they differ.
    quantized_layers: Option<BTreeMap<String, ModelOpt>>,
}

#[derive(Deserialize)]
struct GptOss {
    modules_to_not_convert: Option<Vec<String>>,
}

impl Declared {
    pub fn read(model: &Model, verdict: &mut Verdict) -> Result<Self> {
        let path = model.folder.join(CONFIG);
        let path = path.display();
        let Some(config) = model.config.quantization() else {
            refuse!("{path} has no quantization_config: `mxcast convert` makes a checkpoint");
        };
        let method = &config["quant_method"];
        let is_used =
            |layout: &Layout| method.as_str().is_some_and(|m| m.starts_with(layout.method()));
        let declared = match [Layout::CompressedTensors, Layout::ModelOpt, Layout::GptOss]
            .into_iter()
            .find(is_used)
        {
            Some(Layout::CompressedTensors) => Self::compressed_tensors(model, config, verdict)?,
            Some(Layout::ModelOpt) => Self::modelopt(model, config, verdict)?,
            Some(Layout::GptOss) => Self::gpt_oss(parse(model, config)?)?,
            None => refuse!(
                "{path} has the quant_method {method}, not compressed-tensors, modelopt or mxfp4"
            ),
        };
        let formats = declared.groups.iter().filter_map(|group| Some(group.scheme?.format.name()));
        verdict.formats = formats.collect::<BTreeSet<_>>().into_iter().collect();
        verdict.layout = declared.layout.name();
        if verdict.formats.is_empty() {
            refuse!("{path} declares no weights in nvfp4, mxfp8 or mxfp4, which are all it checks");
        }
        Ok(declared)
    }

    fn compressed_tensors(model: &Model, config: &Value, verdict: &mut Verdict) -> Result<Self> {
        let (raw, layout): (CompressedTensors, _) =
            (parse(model, config)?, Layout::CompressedTensors);
        let faults = &mut verdict.faults;
        if config["quantization_status"] != "compressed" {
            faults.push(wrong(
                "quantization_status",
                &config["quantization_status"],
                "\"compressed\"",
            ));
        }
        let overall = raw.format.filter(|format| format != "mixed-precision");
        let mut groups = Vec::new();
        for (name, group) in raw.config_groups {
            let scheme = Scheme::described_by(layout, &group.weights);
            if let Some(scheme) = scheme {
                let mut labels = [&overall, &group.format].into_iter().flatten();
                if let Some(label) = labels.find(|&label| label != scheme.label()) {
                    faults.push(wrong(&format!("for {name} the format"), label, scheme.label()));
                }
                for (key, right) in scheme.contradictions(&group.weights) {
                    faults.push(wrong(
                        &format!("for {name} the {key}"),
                        &group.weights[key],
                        right,
                    ));
                }
            } else {
                verdict.warnings.push(format!("{name} is in another format, and was not checked"));
            }
            let activations = &group.input_activations;
            verdict.activations |= scheme.is_some() && activations.is_object();
            let needs_input_scale = activations["dynamic"] != true
                && Scheme::described_by(layout, activations).is_some_and(|s| s.has_global_scale());
            groups.push(Group {
                scheme,
                needs_input_scale,
                targets: Selection::new(&group.targets)?,
            });
        }
        let cache = &config["kv_cache_scheme"];
        let needs_cache_scales = cache.is_object() && cache["dynamic"] != true;
        let ignore = Selection::new(&raw.ignore.unwrap_or_default())?;
        Ok(Self { layout, needs_cache_scales, groups, ignore })
    }

    fn modelopt(model: &Model, config: &Value, verdict: &mut Verdict) -> Result<Self> {
        let layout = Layout::ModelOpt;
        let raw: ModelOpt = parse(model, config.get("quantization").unwrap_or(config))?;
        let excluded =
            |raw: &ModelOpt| raw.ignore.clone().or(raw.exclude_modules.clone()).unwrap_or_default();
        // Engines differ in which of the two files they read.
        if let Some(own) = &model.config.modelopt {
            let own = ModelOpt::deserialize(own).ok();
            if own.is_none_or(|own| {
                own.quant_algo != raw.quant_algo || excluded(&own) != excluded(&raw)
            }) {
                let message =
                    format!("differs from {CONFIG} in its quant_algo or in what it excludes");
                verdict.faults.push(Fault::new(FaultKind::Config, MODELOPT_CONFIG, message));
            }
        }
        let mut algorithms = BTreeMap::<_, Vec<_>>::new();
        for (name, own) in raw.quantized_layers.iter().flatten() {
            algorithms.entry((&own.quant_algo, own.group_size)).or_default().push(name.clone());
        }
        if algorithms.is_empty() {
            algorithms.insert((&raw.quant_algo, raw.group_size), vec!["Linear".to_owned()]);
        }
        let mut groups = Vec::new();
        for ((algorithm, group_size), targets) in algorithms {
            let names = |format: &Format| {
                algorithm.split('_').any(|word| word.eq_ignore_ascii_case(format.name()))
            };
            let scheme = FORMATS.into_iter().find(names).map(|format| Scheme { layout, format });
            match (scheme.map(|scheme| scheme.format.block_size()), group_size) {
                (None, _) => {
                    verdict.warnings.push(format!("layers in {algorithm} were not checked"))
                }
                (Some(right), Some(size)) if size != right => {
                    verdict.faults.push(wrong("the group_size", size, right));
                }
                _ => {}
            }
            let needs_input_scale = algorithm.eq_ignore_ascii_case("NVFP4");
            verdict.activations |= needs_input_scale;
            groups.push(Group { scheme, needs_input_scale, targets: Selection::new(&targets)? });
        }
        let mut described = config["config_groups"].as_object().into_iter().flatten();
        verdict.activations |= described.any(|(_, group)| group["input_activations"].is_object());
        let ignore = Selection::of_globs(&Vec::from_iter(excluded(&raw)))?;
        Ok(Self { layout, needs_cache_scales: false, groups, ignore })
    }

    fn gpt_oss(raw: GptOss) -> Result<Self> {
        let layout = Layout::GptOss;
        let scheme = Some(Scheme { layout, format: Format::Mxfp4 });
        let targets = Selection::new(&[r"re:.*\.experts\.".to_owned()])?;
        let groups = vec![Group { scheme, needs_input_scale: false, targets }];
        let ignore = Selection::of_affixes(&raw.modules_to_not_convert.unwrap_or_default())?;
        Ok(Self { layout, needs_cache_scales: false, groups, ignore })
    }

    /// Whether a module is in `ignore` under this very name.
    pub fn ignores_exactly(&self, module: &str) -> Result<bool> {
        self.ignore.selects(module)
    }

    /// Whether a module is in `ignore`, under its stored name or the one that transformers gives it.
    pub fn ignores(&self, module: &str, class: Option<&str>) -> Result<bool> {
        let by_bank = bank_of(module).filter(|_| self.layout == Layout::ModelOpt);
        Ok(self.ignore.selects(module)?
            || by_bank.map_or(Ok(false), |bank| self.ignore.selects(bank))?
            || self.ignore.lists(&format!("model.{module}"))
            || (module.ends_with(".lm_head") && self.ignore.selects("lm_head")?)
            || class.is_some_and(|class| self.ignore.lists(class)))
    }

    /// The group that targets a module. A name outranks a pattern, and a pattern a class.
    pub fn group_of(&self, module: &str, class: Option<&str>) -> Result<Option<&Group>> {
        let listing = |name: &str| self.groups.iter().find(|group| group.targets.lists(name));
        if let Some(group) = listing(module).or_else(|| listing(bank_of(module)?)) {
            return Ok(Some(group));
        }
        for group in &self.groups {
            if group.targets.selects(module)? {
                return Ok(Some(group));
            }
        }
        Ok(class.and_then(listing))
    }
}

fn parse<'a, T: Deserialize<'a>>(model: &Model, config: &'a Value) -> Result<T> {
    match T::deserialize(config) {
        Ok(raw) => Ok(raw),
        Err(error) => {
            refuse!(
                "{} has an invalid quantization_config: {error}",
                model.folder.join(CONFIG).display()
            )
        }
    }
}

fn wrong(key: &str, found: impl ToString, right: impl ToString) -> Fault {
    let message = format!("has {key} {}, not {}", found.to_string(), right.to_string());
    Fault::new(FaultKind::Config, CONFIG, message)
}
