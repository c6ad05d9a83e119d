//! From what a caller asks for to a plan: the model is converted or merged if need be, and each
//! type is handed to its container's exporter.

use std::path::Path;

use super::chosen_name::holds_another_model;
use super::lora::Purpose;
use super::{Model, Plan};
use crate::container::Container;
use crate::container::checkpoint::Checkpoint;
use crate::container::ggml::Ggml;
use crate::error::terms::{EFFORT, FAMILY, PRE_TOKENIZER, SAVE_RECIPE};
use crate::error::{Error, Result};
use crate::export::gguf::convert::{Conversion, convert, ggml};
use crate::export::paths::is_folder;
use crate::export::{checkpoint, gguf, onnx};
use crate::model::source::decode_fp8;
use crate::recipe::catalog::{ContainerKind, Type, listing};
use crate::recipe::{Effort, Options};
use crate::report::fingerprint;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub model: &'a Model,
    /// With commas between them.
    pub types: &'a str,
    pub output: Option<&'a Path>,
    /// A new checkpoint goes inside `output` instead of being it.
    pub is_parent: bool,
    pub options: &'a Options,
}

impl Request<'_> {
    pub fn plan(self) -> Result<Plan> {
        let Self { model, types, output, options, .. } = self;
        let checkpoint =
            if let Container::Checkpoint(it) = &model.container { Some(it) } else { None };
        checkpoint.map_or(Ok(()), |source| source.check_links())?;
        let is_ggml = matches!(model.container, Container::Ggml(_));
        let converts = is_ggml || (checkpoint.is_some() && becomes_gguf(types, output));
        if types.contains(',') && (options.has_target() || options.save_recipe.is_some()) {
            return Err(Error::Usage(format!("a size target and {SAVE_RECIPE} take one type")));
        } else if options.pre_tokenizer.is_some() && !converts {
            return Err(Error::Usage(format!(
                "{PRE_TOKENIZER} applies only to a conversion to GGUF"
            )));
        } else if options.family.is_some() && !is_ggml {
            return Err(Error::Usage(format!("{FAMILY} applies only to a file from before GGUF")));
        }
        let purpose = match converts {
            true => Purpose::Gguf { allows_requantizing: options.allow_requantize },
            false => Purpose::Checkpoint,
        };
        let merged = model.merged(options.lora.as_deref(), purpose)?;
        let container = merged.as_ref().map_or(&model.container, |merged| &merged.container);
        let mut plan = match container {
            Container::Checkpoint(source) if converts => self.convert(source)?,
            Container::Checkpoint(source) => {
                let decoded = decode_fp8(source).map_err(|it| it.in_file(&source.path))?;
                let decoded = decoded.map(|it| Container::Checkpoint(it.into()));
                self.plan_from(decoded.as_ref().unwrap_or(container))?
            }
            _ => self.plan_from(container)?,
        };
        if let Some(merged) = merged {
            merged.add_to(&mut plan);
        }
        Ok(plan)
    }

    fn convert(self, source: &Checkpoint) -> Result<Plan> {
        self.options.check_for(ContainerKind::Gguf)?;
        self.plan_converted(convert(source, self.options)?, &source.absolute_path())
    }

    fn convert_ggml(self, source: &Ggml) -> Result<Plan> {
        self.options.check_for(ContainerKind::Gguf)?;
        let conversion = ggml::convert(source, self.options)?;
        // The tokenizer has become the model's own vocabulary.
        let options = &Options { tokenizer: None, ..self.options.clone() };
        Request { options, ..self }.plan_converted(conversion, source.path())
    }

    fn plan_converted(self, conversion: Conversion, source: &Path) -> Result<Plan> {
        let Conversion { model, inputs, warnings } = conversion;
        let beside = source.with_file_name("./");
        let request = Request { output: self.output.or(Some(&beside)), ..self };
        let mut plan = request.plan_from(&Container::Gguf(model))?;
        plan.protect(inputs);
        plan.warnings.extend(warnings);
        Ok(plan)
    }

    /// `container` is the model's own, or what has been made of that.
    fn plan_from(self, container: &Container) -> Result<Plan> {
        let Self { model, types, output, is_parent, options } = self;
        let on_progress = &*model.on_progress.0;
        let kind = match container {
            Container::Gguf(_) => ContainerKind::Gguf,
            Container::Ggml(source) => return self.convert_ggml(source),
            Container::Onnx(_) => ContainerKind::Onnx,
            Container::Checkpoint(_) => ContainerKind::Checkpoint,
        };
        options.check_for(kind)?;
        let mut plan = Plan::empty(model, container, options, options.runs_model())?;
        // A preview has no weights to tell its model by. The plan is made again after the download.
        let has_weights = !container.sources().iter().any(|source| source.is_hollow());
        let source =
            (kind == ContainerKind::Checkpoint && has_weights).then(|| fingerprint(container));
        for type_name in types.split(',').map(str::trim) {
            if let Some(refusal) = Type::named(type_name).find_map(Type::refusal) {
                return Err(Error::Usage(refusal));
            }
            let calibration = plan.schedule.calibration();
            let exports = match container {
                Container::Gguf(source) => {
                    gguf::plan(source, type_name, output, options, calibration, on_progress)
                        .map(|it| vec![it])
                }
                Container::Ggml(_) => unreachable!("it has been converted"),
                Container::Onnx(source) => onnx::plan(source, type_name, output, options),
                Container::Checkpoint(source) => {
                    checkpoint::plan(source, type_name, output, is_parent, options, calibration)
                        .map(|it| vec![it])
                }
            };
            let explain =
                |error| listing::type_of_another_container(type_name, kind).unwrap_or(error);
            for mut export in exports.map_err(explain)? {
                let has_effect = options.effort.apply_to(&mut export.work.tasks);
                if options.effort != Effort::Reference && !has_effect && export.steps.is_empty() {
                    let (effort, name) = (options.effort.name(), &export.output.type_name);
                    export.warnings.push(format!("{EFFORT} {effort} changes nothing in {name}"));
                }
                let path = &export.output.path;
                let is_chosen = match kind {
                    ContainerKind::Checkpoint => output.is_none() || is_parent,
                    _ => output.is_none_or(is_folder),
                };
                if is_chosen && has_weights && holds_another_model(path, container) {
                    plan.taken = Some(path.clone());
                }
                export.work.files.iter_mut().for_each(|file| file.source = source);
                plan.add(export);
            }
        }
        plan.schedule.check_effort(container, types)?;
        // A target may leave every tensor as it is.
        if !options.has_target() {
            plan.schedule.check_is_used(types)?;
        }
        Ok(plan)
    }
}

/// A checkpoint is written as GGUF if the output's name or one of the types asks for that.
fn becomes_gguf(types: &str, output: Option<&Path>) -> bool {
    let is_gguf_file = |path: &Path| {
        path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) && !path.is_dir()
    };
    let is_only_for_gguf = |name: &str| {
        let has = |container| Type::named(name).any(|it| it.container() == Some(container));
        has(ContainerKind::Gguf) && !has(ContainerKind::Checkpoint)
    };
    output.is_some_and(is_gguf_file) || types.split(',').map(str::trim).any(is_only_for_gguf)
}
