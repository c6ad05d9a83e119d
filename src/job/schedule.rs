//! The part of a plan that waits for calibration. It is done a layer at a time, so that the
//! statistics of a whole model are never held at once.

use std::collections::BTreeMap;

use super::layers::{Steps, hessians_of};
use super::sequence::sequence_bytes;
use crate::container::Container;
use crate::engine::{MemoryNeed, cores};
use crate::error::terms::{
    CALIBRATE, CALIBRATION, CHUNKS, CONTEXT, EFFORT, IMATRIX, LIST_TYPES, STATS, TENSOR_TYPES,
    TOKENIZER,
};
use crate::error::{Error, Result};
use crate::export::{Step, layer_key};
use crate::io::hash_of;
use crate::method::gptq::hessian_bytes;
use crate::method::{Calibration, Recorded};
use crate::model::Transformer;
use crate::recipe::{Effort, Options};
use crate::runtime::{EXPERTS_AT_ONCE, Text};

pub struct Schedule {
    pub(super) calibration: Option<Calibration>,
    pub(super) effort: Effort,
    /// By layer, each with the number of files that come before its own.
    pub(super) steps: BTreeMap<String, Vec<(Step, usize)>>,
}

impl Schedule {
    /// `runs_model` asks for the built-in text if the options name none.
    pub fn new(model: &Container, options: &Options, runs_model: bool) -> Result<Self> {
        // A GGUF plan reads its imatrix itself.
        let imatrix =
            options.imatrix.as_ref().filter(|_| matches!(model, Container::Checkpoint(_)));
        let usage = |problem: String| Err(Error::Usage(problem));
        let runner = options
            .calibration
            .as_ref()
            .map_or(format!("{EFFORT} best"), |_| CALIBRATION.to_string());
        let calibration = match (
            runs_model.then_some(options.calibration.as_deref()),
            &options.stats,
            imatrix,
        ) {
            (None, ..)
                if options.tokenizer.is_some() || options.chunks.or(options.context).is_some() =>
            {
                return usage(format!(
                    "{TOKENIZER}, {CHUNKS} and {CONTEXT} apply only with {CALIBRATION} or {EFFORT} best"
                ));
            }
            (None, None, None) => None,
            (Some(text), None, None) => {
                let text = Text::open(model, text, options.sample())?;
                Some(Calibration::Text(text.into()))
            }
            (None, Some(stats), None) => Some(Calibration::Recorded(Recorded::open_stats(stats)?)),
            (None, None, Some(imatrix)) => {
                Some(Calibration::Recorded(Recorded::open_imatrix(imatrix)?))
            }
            (Some(_), Some(_), _) => {
                return usage(format!("{runner} and {STATS} cannot be combined"));
            }
            _ => {
                return usage(format!(
                    "for a checkpoint, {IMATRIX} cannot be combined with {runner} or {STATS}"
                ));
            }
        };
        Ok(Self { calibration, effort: options.effort, steps: BTreeMap::new() })
    }

    pub fn calibration(&self) -> Option<&Calibration> {
        self.calibration.as_ref()
    }

    pub fn add(&mut self, steps: Vec<Step>, files_before: usize) {
        for step in steps {
            self.steps.entry(layer_key(&step.name).into()).or_default().push((step, files_before));
        }
    }

    /// Of a checkpoint's methods, only GPTQ can follow the student.
    pub fn check_effort(&self, model: &Container, types: &str) -> Result<()> {
        let mut reads = self.all_steps().flat_map(|step| &step.reads).peekable();
        let is_gptq = reads.peek().is_some() && reads.all(|it| it.1);
        if self.effort == Effort::Best && matches!(model, Container::Checkpoint(_)) && !is_gptq {
            return Err(Error::Usage(format!(
                "for a checkpoint, {EFFORT} best takes W4A16_GPTQ or W8A16_GPTQ, and not {types}"
            )));
        }
        Ok(())
    }

    /// Refuses a calibration that none of the `types` would read.
    pub fn check_is_used(&self, types: &str) -> Result<()> {
        let is_unused = self.all_steps().all(|step| step.reads.is_empty());
        if is_unused
            && matches!(&self.calibration, Some(Calibration::Recorded(it)) if it.is_imatrix())
        {
            return Err(Error::Usage(format!(
                "of a checkpoint's types, only those with AWQ take an {IMATRIX}"
            )));
        } else if is_unused && self.calibration.is_some() {
            return Err(Error::Usage(format!(
                "{types} has no use for calibration; {LIST_TYPES} shows which types do"
            )));
        }
        Ok(())
    }

    pub(super) fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.values().flatten().map(|(step, _)| step)
    }

    /// The steps of each layer and then of the head, as far as there are any.
    pub(super) fn by_layer(&self, model: &Transformer) -> Result<Vec<&Steps>> {
        let members = model.layers.iter().flat_map(|it| it.iter().next()).chain([model.head()]);
        let steps_of = |name| self.steps.get(layer_key(name)).map_or(&[][..], Vec::as_slice);
        let mut layers: Vec<_> = members.map(|module| steps_of(&module.name)).collect();
        if layers.iter().map(|steps| steps.len()).sum::<usize>() != self.all_steps().count() {
            return Err(Error::Internal(
                "a calibrated tensor is in none of the model's layers".into(),
            ));
        }
        layers.truncate(
            layers.iter().rposition(|steps| !steps.is_empty()).map_or(0, |last| last + 1),
        );
        Ok(layers)
    }

    /// All the Hessians of a layer are summed together, and stay until it is encoded. Those of its
    /// experts come a few at a time.
    fn need_of_layer(&self, steps: &[(Step, usize)], threads: usize) -> MemoryNeed {
        let hessians: BTreeMap<_, _> = hessians_of(steps)
            .filter(|weight| {
                self.calibration.as_ref().and_then(|it| it.expert_of(weight))
                    < Some(EXPERTS_AT_ONCE)
            })
            .filter_map(|weight| self.calibration.as_ref()?.hessian_of(weight))
            .collect();
        let sizes = hessians.values().map(|&columns| hessian_bytes(columns, threads));
        // Sequential calibration has one at a time, with half of it again and its drift.
        let sizes: Vec<_> = match self.effort {
            Effort::Best => sizes.max().into_iter().map(|it| it.saturating_mul(2)).collect(),
            _ => sizes.collect(),
        };
        let bytes = sizes
            .into_iter()
            .chain(steps.iter().map(|(step, _)| step.memory))
            .fold(0, u64::saturating_add);
        match hessians.into_iter().max_by_key(|&(_, columns)| columns) {
            Some((widest, _)) => MemoryNeed {
                bytes,
                tensor: Some(widest.into()),
                remedy: format!(
                    "leave that tensor as it is with {TENSOR_TYPES} NAME=keep, or use an {IMATRIX} from {CALIBRATE}, which needs no Hessians"
                ),
            },
            None => MemoryNeed { bytes, tensor: None, remedy: "write fewer types at once".into() },
        }
    }

    /// How much progress it will report.
    pub fn bytes(&self) -> u64 {
        self.all_steps().map(|step| step.bytes).sum()
    }

    /// A hash of all that its tasks depend on, if it has any.
    pub fn fingerprint(&self, arithmetic: &str) -> Option<u64> {
        let steps: Vec<_> = self.all_steps().map(|step| step.fingerprint).collect();
        (!steps.is_empty()).then(|| hash_of((&self.calibration, self.effort, steps, arithmetic)))
    }

    pub fn need(&self, threads: usize) -> MemoryNeed {
        let threads = threads.min(cores());
        let layers = self.steps.values().map(|steps| self.need_of_layer(steps, threads));
        let layer = layers.max_by_key(|need| need.bytes).unwrap_or_default();
        let Some(Calibration::Text(text)) = &self.calibration else { return layer };
        let is_best = self.effort == Effort::Best;
        let for_text = text.bytes(threads) * (1 + u64::from(is_best));
        let for_model =
            text.tokenizer_bytes() + if is_best { sequence_bytes(&text.model) } else { 0 };
        let bytes = layer.bytes.saturating_add(for_text + for_model);
        if for_model > layer.bytes.max(for_text) {
            let remedy = format!("use an {IMATRIX}, with which the model does not run");
            return MemoryNeed { bytes, tensor: Some(text.model.head().name.clone()), remedy };
        }
        match layer.bytes > for_text {
            true => MemoryNeed { bytes, ..layer },
            false => MemoryNeed { bytes, tensor: None, remedy: format!("pass fewer {CHUNKS}") },
        }
    }
}
