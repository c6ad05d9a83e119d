//! From what a caller asks for to a plan: the model is converted or merged if need be, and each
//! type is handed to its container's exporter.

use std::path::Path;

use super::chosen_name::holds_another_model;
use super::{Model, Plan};
use crate::container::Container;
use crate::container::checkpoint::Checkpoint;
use crate::container::ggml::Ggml;
use crate::error::terms::{EFFORT, FAMILY, LORA, PRE_TOKENIZER, SAVE_RECIPE};
use crate::error::{Error, Result};
use crate::export::gguf::convert::{Conversion, convert, ggml};
use crate::export::paths::is_folder;
use crate::export::{checkpoint, gguf, onnx};
use crate::model::source::{Adapter, decode_fp8};
use crate::recipe::catalog::{Kind, Type, listing};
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
        let pipeline = checkpoint.and_then(|it| it.pipeline.as_ref());
        let has_several_denoisers = pipeline.is_some_and(|it| !it.later_denoisers.is_empty());
        if types.contains(',') && (options.has_target() || options.save_recipe.is_some()) {
            return Err(Error::Usage(format!("a size target and {SAVE_RECIPE} take one type")));
        } else if options.lora.is_some() && checkpoint.is_none() {
            return Err(Error::Usage(format!("{LORA} applies only to a Hugging Face checkpoint")));
        } else if options.lora.is_some() && has_several_denoisers {
            return Err(Error::Usage(format!(
                "{LORA} is for one denoiser, and the pipeline has several; name the folder of one"
            )));
        } else if options.pre_tokenizer.is_some() && !converts {
            return Err(Error::Usage(format!(
                "{PRE_TOKENIZER} applies only to a conversion to GGUF"
            )));
        } else if options.family.is_some() && !is_ggml {
            return Err(Error::Usage(format!("{FAMILY} applies only to a file from before GGUF")));
        }
        let adapter = options.lora.as_deref().map(Adapter::open).transpose()?;
        let mut plan = match (checkpoint, &adapter) {
            (Some(source), adapter) if converts => self.convert(source, adapter.as_ref())?,
            (Some(source), adapter) => {
                let mut changed = decode_fp8(source).map_err(|it| it.in_file(&source.path))?;
                if let Some(adapter) = adapter {
                    changed = Some(adapter.merge_into(changed.as_ref().unwrap_or(source))?);
                }
                let changed = changed.map(|it| Container::Checkpoint(it.into()));
                self.plan_from(changed.as_ref().unwrap_or(&model.container))?
            }
            _ => self.plan_from(&model.container)?,
        };
        if let Some(Adapter { config_path, weights, .. }) = adapter {
            plan.protect([config_path, weights.path().into()]);
            plan.work.sources.push(weights);
        }
        Ok(plan)
    }

    fn convert(self, source: &Checkpoint, adapter: Option<&Adapter>) -> Result<Plan> {
        self.options.check_for(Kind::Gguf)?;
        self.plan_converted(convert(source, adapter, self.options)?, &source.absolute_path())
    }

    fn convert_ggml(self, source: &Ggml) -> Result<Plan> {
        self.options.check_for(Kind::Gguf)?;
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
            Container::Gguf(_) => Kind::Gguf,
            Container::Ggml(source) => return self.convert_ggml(source),
            Container::Onnx(_) => Kind::Onnx,
            Container::Checkpoint(_) => Kind::Checkpoint,
        };
        options.check_for(kind)?;
        let mut plan = Plan::empty(model, container, options, options.runs_model())?;
        let source = (kind == Kind::Checkpoint).then(|| fingerprint(container));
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
                    Kind::Checkpoint => output.is_none() || is_parent,
                    _ => output.is_none_or(is_folder),
                };
                if is_chosen && holds_another_model(path, container) {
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
        has(Kind::Gguf) && !has(Kind::Checkpoint)
    };
    output.is_some_and(is_gguf_file) || types.split(',').map(str::trim).any(is_only_for_gguf)
}
