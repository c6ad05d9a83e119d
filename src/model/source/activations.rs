//! Reads from a checkpoint's `quantization_config` how it quantizes each layer's activations, as in
//! W8A8, so that the runtime can simulate that.

use std::collections::HashMap;
use std::fmt::Display;

use fancy_regex::Regex;

use super::CodedWeight;
use crate::backend::fake_quant::{CodeGrid, FakeQuant, Scale};
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::json::Json;
use crate::format::Minifloat;
use crate::tensor::Matrix;

/// Returns how each weight's input is fake-quantized, by the name that the weight has once it is
/// decoded.
pub fn fake_quants(model: &Checkpoint) -> Result<HashMap<String, FakeQuant>, Problem> {
    check_is_not_ascend(model)?;
    let config = model.config.get("quantization_config").unwrap_or(&Json::Null);
    if !config["kv_cache_scheme"].is_null() {
        return Err(cannot_simulate("a quantized KV cache"));
    }
    let groups = config["config_groups"].as_object().into_iter().flat_map(|all| all.values());
    let groups = groups.map(ConfigGroup::new).collect::<Result<Vec<_>, _>>()?;

    let mut found = HashMap::new();
    for weight in model.tensors.iter().filter_map(|tensor| CodedWeight::of(model, tensor)) {
        let Some(module) = weight.name.strip_suffix(".weight") else { continue };
        let scalar = |name: &str| {
            let name = format!("{module}.{name}");
            scalar(model, &name).ok_or_else(|| {
                cannot_simulate(format!(
                    "its activations, since '{name}' is not a single positive number"
                ))
            })
        };
        let fake_quant = if config["quant_method"].as_str() == Some("fp8") {
            Some(of_fp8(config, scalar)?)
        } else {
            let arguments = inputs_of(&groups, module)?;
            arguments.map(|arguments| of_arguments(arguments, scalar)).transpose()?
        };
        let Some(fake_quant) = fake_quant else { continue };
        if fake_quant.group_len.is_some_and(|len| !weight.shape[1].is_multiple_of(len)) {
            return Err(cannot_simulate(format!(
                "groups of activations that do not divide the input of '{module}'"
            )));
        }
        found.insert(weight.name, fake_quant);
    }
    Ok(found)
}

fn cannot_simulate(what: impl Display) -> Problem {
    format!("requant cannot simulate {what}; only its weights can be compared")
}

/// Refuses a checkpoint in the Ascend layout, where only the name of the weights' file tells the
/// scheme, such as `w8a16`.
fn check_is_not_ascend(model: &Checkpoint) -> Result<(), Problem> {
    let names = model.shards.iter().map(|shard| shard.name.to_string_lossy());
    let mut own = names.filter(|name| name.starts_with("quant_model_weight"));
    if own.any(|name| !name.contains("a16")) {
        return Err(cannot_simulate("the quantized activations of the Ascend layout"));
    }
    Ok(())
}

/// One of compressed-tensors' `config_groups`.
struct ConfigGroup<'a> {
    inputs: &'a Json,
    names: Vec<&'a str>,
    patterns: Vec<Regex>,
}

/// The ways in which a group's `targets` can match a module, in compressed-tensors' order of
/// precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Name,
    Pattern,
    Class,
}

impl<'a> ConfigGroup<'a> {
    fn new(group: &'a Json) -> Result<Self, Problem> {
        if !group["output_activations"].is_null() {
            return Err(cannot_simulate("quantized output_activations"));
        }
        let mut own = Self { inputs: &group["input_activations"], names: vec![], patterns: vec![] };
        for target in group["targets"].as_array().into_iter().flatten().filter_map(Json::as_str) {
            match target.strip_prefix("re:") {
                Some(pattern) => {
                    let pattern = Regex::new(&format!("^(?:{pattern})"));
                    own.patterns.push(
                        pattern.map_err(|_| cannot_simulate(format!("the target '{target}'")))?,
                    );
                }
                None => own.names.push(target),
            }
        }
        Ok(own)
    }

    fn claim_on(&self, module: &str) -> Result<Option<Claim>, Problem> {
        if self.names.contains(&module) {
            return Ok(Some(Claim::Name));
        }
        for pattern in &self.patterns {
            // `fancy_regex` fails on a pattern that backtracks too much.
            if pattern
                .is_match(module)
                .map_err(|_| cannot_simulate(format!("the target '{pattern}'")))?
            {
                return Ok(Some(Claim::Pattern));
            }
        }
        Ok(self.names.contains(&"Linear").then_some(Claim::Class))
    }
}

/// Returns the `input_activations`, if any, of the config group whose targets match the module
/// best.
fn inputs_of<'a>(groups: &[ConfigGroup<'a>], module: &str) -> Result<Option<&'a Json>, Problem> {
    let mut claims = Vec::new();
    for group in groups {
        claims.extend(group.claim_on(module)?.map(|claim| (claim, group.inputs)));
    }
    let best = claims.into_iter().min_by_key(|(claim, _)| *claim);
    Ok(best.map(|(_, inputs)| inputs).filter(|inputs| !inputs.is_null()))
}

/// Builds a fake quantization from compressed-tensors' `QuantizationArgs`. `scalar` reads one of
/// the module's tensors.
fn of_arguments(
    arguments: &Json,
    scalar: impl Fn(&str) -> Result<f32, Problem>,
) -> Result<FakeQuant, Problem> {
    let unknown = || cannot_simulate(format!("the input_activations {arguments}"));
    let grid = match (arguments["type"].as_str(), arguments["num_bits"].as_u64()) {
        _ if arguments["symmetric"] == false => return Err(unknown()),
        (Some("int"), Some(bits @ 2..=8)) => CodeGrid::of_integers(bits as u32),
        (Some("float"), Some(4)) => CodeGrid::of_float(Minifloat::E2M1),
        (Some("float"), Some(6)) => CodeGrid::of_float(Minifloat::E2M3),
        (Some("float"), Some(8)) => CodeGrid::of_float(Minifloat::E4M3),
        _ => return Err(unknown()),
    };
    let stated_len =
        arguments["group_size"].as_u64().filter(|&len| len > 0).map(|len| len as usize);
    let is_dynamic = arguments["dynamic"] == true;
    let is_mx = arguments["scale_dtype"] == "torch.uint8" && stated_len == Some(32);
    let (group_len, scale) = match (arguments["strategy"].as_str(), stated_len) {
        (Some("tensor"), _) if !is_dynamic => (None, Scale::Static(scalar("input_scale")?)),
        (Some("token"), _) if is_dynamic => (None, Scale::Absmax),
        (Some("group"), Some(_)) if is_dynamic && is_mx => (stated_len, Scale::Mx),
        (Some("group"), Some(_)) if is_dynamic => (stated_len, Scale::Absmax),
        (Some("tensor_group"), Some(_)) => {
            (stated_len, Scale::Nvfp4(scalar("input_global_scale")?))
        }
        _ => return Err(unknown()),
    };
    Ok(FakeQuant { grid, group_len, scale })
}

/// Builds the fake quantization for the layout of DeepSeek's and Qwen's own FP8 models.
fn of_fp8(
    config: &Json,
    scalar: impl Fn(&str) -> Result<f32, Problem>,
) -> Result<FakeQuant, Problem> {
    let grid = CodeGrid::of_float(Minifloat::E4M3);
    if config["activation_scheme"] == "static" {
        let scale = scalar("activation_scale").or_else(|_| scalar("input_scale"))?;
        return Ok(FakeQuant { grid, group_len: None, scale: Scale::Static(scale) });
    }
    let group_len = config["weight_block_size"][1].as_u64().filter(|&len| len > 0);
    Ok(FakeQuant { grid, group_len: group_len.map(|len| len as usize), scale: Scale::Absmax })
}

fn scalar(model: &Checkpoint, name: &str) -> Option<f32> {
    let tensor = model.tensor(name).filter(|tensor| tensor.shape.iter().all(|&len| len == 1))?;
    let matrix = Matrix::stored(tensor.data.clone(), tensor.dtype.precision()?.format(), 1, 1);
    Some(matrix.read_all(name).ok()?[0]).filter(|&value| value > 0.0)
}
