//! Turns a caller's request into a plan: adapters are merged, the model is converted if need be,
//! and each type is handed to its container's exporter.

use std::path::{Path, PathBuf};

use super::chosen_name::holds_another_model;
use super::companions;
use super::lora::{Merged, Purpose};
use super::options::Options;
use super::plan::Plan;
use super::probing;
use super::resolve::{Job, OutputOptions, Route};
use crate::backend::effort::Effort;
use crate::calibrate::{Calibration, CalibrationSource, Measuring};
use crate::container::Container;
use crate::engine::{Hardware, apply_effort};
use crate::error::terms::{EFFORT, IMATRIX, LIST_TYPES};
use crate::error::{Error, Result};
use crate::export::gguf::convert::{Conversion, convert, ggml};
use crate::export::paths::is_folder;
use crate::export::{Export, checkpoint, gguf, onnx};
use crate::model::source::decode_fp8;
use crate::progress::OnProgress;
use crate::recipe::catalog::{ContainerKind, MLX_AUTO, Type, listing, usual_mix_of_width};
use crate::recipe::{GgufOptions, MmprojChoice};
use crate::report::fingerprint;
use crate::runtime::check_window;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub model: &'a Container,
    /// Adapters to merge before the one that the options name.
    pub loras: &'a [PathBuf],
    /// The names of the types, with commas between them.
    pub types: &'a str,
    pub output: Option<&'a Path>,
    /// Whether `output` is the folder in which a new checkpoint's folder is made, and not the
    /// checkpoint's own folder.
    pub is_parent: bool,
    /// Where a size target runs its probes.
    pub hardware: &'a Hardware,
    pub on_progress: OnProgress<'a>,
}

impl Request<'_> {
    pub fn plan(self, options: &Options) -> Result<Plan> {
        // Without a layout, `auto` is GGUF's.
        let is_mlx = options.layout.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("mlx"));
        if is_mlx && self.types.trim().eq_ignore_ascii_case("auto") {
            return Self { types: MLX_AUTO, ..self }.plan(options);
        }
        if let Container::Checkpoint(source) = self.model {
            source.check_links()?;
        }
        let route = self.route();
        let names_safetensors =
            |path: &Path| path.extension().is_some_and(|end| end == "safetensors");
        if route == Route::CheckpointToGguf && self.output.is_some_and(names_safetensors) {
            let types = self.types;
            return Err(Error::Usage(format!(
                "{types} is for GGUF, so end the output's name in .gguf"
            )));
        }
        if route.output() == ContainerKind::Gguf
            && self.type_names().any(|name| usual_mix_of_width(name).is_some())
        {
            let names = self.type_names().map(|name| usual_mix_of_width(name).unwrap_or(name));
            let types = Vec::from_iter(names).join(",");
            return Request { types: &types, ..self }.plan(options);
        }
        if route == Route::Checkpoint {
            self.type_names().try_for_each(refuse_bare_width)?;
        }
        let type_names: Vec<_> = self.type_names().collect();
        let mut job = Job::resolve(options, route, &type_names)?;
        let purpose = match route {
            Route::CheckpointToGguf => Purpose::Gguf {
                allows_requantizing: job.conversion.allow_requantize,
                wants_mmproj: job.conversion.mmproj != MmprojChoice::None,
            },
            _ => Purpose::Checkpoint,
        };
        let merged = Merged::open(self.model, self.loras, job.lora.as_deref(), purpose)?;
        let model = merged.as_ref().map_or(self.model, |merged| &merged.container);

        let mut plan = match model {
            Container::Checkpoint(source) if route == Route::CheckpointToGguf => {
                let conversion = convert(source, &job.conversion)?;
                self.plan_converted(conversion, &source.absolute_path(), &mut job)?
            }
            Container::Ggml(source) => {
                let conversion = ggml::convert(source, &job.conversion)?;
                self.plan_converted(conversion, source.path(), &mut job)?
            }
            Container::Checkpoint(source) => {
                match decode_fp8(source).map_err(|fault| fault.in_file(&source.path))? {
                    Some(decoded) => {
                        self.plan_from(&Container::Checkpoint(decoded.into()), &job)?
                    }
                    None => self.plan_from(model, &job)?,
                }
            }
            Container::Gguf(_) | Container::Onnx(_) => self.plan_from(model, &job)?,
        };
        plan.protect(job.inputs);
        plan.protect(self.model.paths());
        if let Some(merged) = merged {
            merged.add_to(&mut plan);
        }
        Ok(plan)
    }

    fn route(self) -> Route {
        match self.model {
            Container::Gguf(_) => Route::Gguf,
            Container::Ggml(_) => Route::GgmlToGguf,
            Container::Onnx(_) => Route::Onnx,
            Container::Checkpoint(_) if self.asks_for_gguf() => Route::CheckpointToGguf,
            Container::Checkpoint(_) => Route::Checkpoint,
        }
    }

    /// Whether a checkpoint is to be converted to GGUF: because the output ends in `.gguf`, or
    /// because a type exists only in GGUF.
    fn asks_for_gguf(self) -> bool {
        let is_gguf_file = |path: &Path| {
            let extension = path.extension().unwrap_or_default();
            extension.eq_ignore_ascii_case("gguf") && !path.is_dir()
        };
        let is_only_for_gguf = |name: &str| {
            let exists_in =
                |container| Type::named(name).any(|it| it.container() == Some(container));
            exists_in(ContainerKind::Gguf) && !exists_in(ContainerKind::Checkpoint)
        };
        self.output.is_some_and(is_gguf_file) || self.type_names().any(is_only_for_gguf)
    }

    fn type_names(&self) -> impl Iterator<Item = &str> {
        self.types.split(',').map(str::trim)
    }

    fn plan_converted(self, conversion: Conversion, source: &Path, job: &mut Job) -> Result<Plan> {
        let Conversion { model, companions, inputs, warnings, ignored_window } = conversion;
        if let Some(CalibrationSource::Text { sampling, .. }) = &job.calibration {
            check_window(&model.path, ignored_window, sampling.asked_len())?;
        }
        let beside_source = source.with_file_name("./");
        let output = self.output.unwrap_or(&beside_source);
        if let OutputOptions::Gguf(GgufOptions { room_to_run: Some(room), .. }) = &mut job.output {
            let measuring = Measuring { gpu: None, on_progress: self.on_progress };
            for companion in &companions {
                let path = companion.path(output, self.types);
                room.companion_bytes += companion.plan(&path, measuring)?.output.bytes;
            }
        }
        let request = Request { output: Some(output), ..self };
        let mut plan = request.plan_from(&Container::Gguf(model), job)?;
        for companion in companions {
            companions::add_to(&mut plan, companion, output, self.on_progress)?;
        }
        plan.protect(inputs);
        plan.warn(warnings);
        Ok(plan)
    }

    /// `model` is the model that was opened, after any merging, decoding or conversion.
    fn plan_from(self, model: &Container, job: &Job) -> Result<Plan> {
        let open = |source| Calibration::open(model, source);
        let calibration = job.calibration.as_ref().map(open).transpose()?;
        let mut plan = Plan::new(model, calibration, job.effort, job.resume);

        let container = self.route().output();
        let is_checkpoint = container == ContainerKind::Checkpoint;
        let chooses_name = match self.output {
            None => true,
            Some(_) if is_checkpoint => self.is_parent,
            Some(output) => is_folder(output),
        };
        // A preview of a download has only headers, so its weights cannot be fingerprinted. The
        // plan is made again after the download.
        let has_weights = !model.sources().iter().any(|source| source.is_hollow());
        let source_fingerprint = (is_checkpoint && has_weights).then(|| fingerprint(model));

        for type_name in self.type_names() {
            if let Some(refusal) = Type::named(type_name).find_map(Type::refusal) {
                return Err(Error::Usage(refusal));
            }
            let exports = self.export(model, type_name, job, plan.schedule().calibration());
            let explain =
                |error| listing::type_of_another_container(type_name, container).unwrap_or(error);
            for mut export in exports.map_err(explain)? {
                let has_effect = apply_effort(job.effort, &mut export.work.tasks);
                if job.effort != Effort::Reference && !has_effect && export.steps.is_empty() {
                    let effort = job.effort.name();
                    let name = &export.output.type_name;
                    export.warnings.push(format!("{EFFORT} {effort} changes nothing in {name}"));
                }
                if chooses_name && has_weights && holds_another_model(&export.output.path, model) {
                    plan.refuse_to_replace(&export.output.path);
                }
                for file in &mut export.work.files {
                    file.source = source_fingerprint;
                }
                plan.add(export);
            }
        }
        self.check_calibration_is_used(&plan, job)?;
        Ok(plan)
    }

    fn export(
        self,
        model: &Container,
        type_name: &str,
        job: &Job,
        calibration: Option<&Calibration>,
    ) -> Result<Vec<Export>> {
        let Self { output, is_parent, on_progress, .. } = self;
        let plan = |measuring: Measuring| match (model, &job.output) {
            (Container::Gguf(model), OutputOptions::Gguf(options)) => {
                gguf::plan(model, type_name, output, options, calibration, measuring)
            }
            (Container::Checkpoint(model), OutputOptions::Checkpoint(options)) => checkpoint::plan(
                model,
                type_name,
                output,
                is_parent,
                options,
                calibration,
                measuring,
            ),
            _ => unreachable!("the model has been converted to the container of its route"),
        };
        if let (Container::Onnx(model), OutputOptions::Onnx(options)) = (model, &job.output) {
            return onnx::plan(model, type_name, output, options);
        }
        let export = match calibration.and_then(Calibration::text) {
            Some(text) if job.output.has_size_limit() => {
                probing::plan(text, job.effort, self.hardware, on_progress, plan)?
            }
            _ => plan(Measuring { gpu: None, on_progress })?,
        };
        Ok(vec![export])
    }

    /// Refuses calibration data that no type of the job reads, like any other option that would
    /// have no effect.
    fn check_calibration_is_used(self, plan: &Plan, job: &Job) -> Result<()> {
        let types = self.types;
        let is_used = plan.schedule().reads_statistics();
        let problem = match (&job.output, &job.calibration) {
            // The best effort fits each layer to the outputs of the quantized layers before it. Of
            // a checkpoint's methods, only GPTQ can do that.
            (OutputOptions::Checkpoint(_), _)
                if job.effort == Effort::Best && !(is_used && plan.schedule().is_all_gptq()) =>
            {
                format!(
                    "for a checkpoint, {EFFORT} best takes W4A16_GPTQ, W8A16_GPTQ or mlx-2bit to mlx-8bit, and not {types}"
                )
            }
            (_, None) => return Ok(()),
            _ if is_used => return Ok(()),
            // A size target may leave every tensor as it is.
            (output, _) if output.has_size_limit() => return Ok(()),
            (_, Some(CalibrationSource::Imatrix(_))) => {
                format!(
                    "of a checkpoint's types, only those with AWQ and MLX's, apart from MXFP8, take an {IMATRIX}"
                )
            }
            _ => format!("{types} has no use for calibration; {LIST_TYPES} shows which types do"),
        };
        Err(Error::Usage(problem))
    }
}

/// A checkpoint could become any of several things that have this width.
fn refuse_bare_width(name: &str) -> Result<()> {
    let is_known = Type::named(name).any(|it| it.container() == Some(ContainerKind::Checkpoint));
    let Some(mix) = usual_mix_of_width(name).filter(|_| !is_known) else { return Ok(()) };
    let bits = &mix[1..2];
    let for_vllm =
        if ["4", "8"].contains(&bits) { format!(", W{bits}A16 for vLLM") } else { String::new() };
    Err(Error::Usage(format!(
        "{name} does not say which program it is for; take {mix} for llama.cpp{for_vllm} or mlx-{bits}bit for MLX"
    )))
}
