//! What the recipe and the exporter ask of a layout, in the order in which they ask it.

use super::draft::Draft;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::container::{Fault, Problem};
use crate::format::scheme::{ActivationScale, Scheme};
use crate::format::{Precision, Rtn, Scaling};
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel};
use crate::model::anatomy::{Anatomy, Restated, TensorKind};

pub trait Layout: Sync {
    /// The layout's name, as the user types it.
    fn name(&self) -> &'static str;

    fn loaders(&self) -> &'static [&'static dyn Loader];

    /// Whether the user may change the group size and the symmetry of its integer types.
    fn takes_group_options(&self) -> bool {
        false
    }

    /// Whether the output is one safetensors file, with no folder, config or side files.
    fn is_one_file(&self) -> bool {
        false
    }

    /// Whether its types have no method of their own, and take the best that the job's calibration
    /// allows for each weight, as GGUF's do.
    fn adapts_to_calibration(&self) -> bool {
        false
    }

    /// Decodes a source in a quantized form that the layout's models are published in. None if the
    /// source is to be taken as it is.
    fn decode(&self, _source: &Checkpoint) -> Result<Option<Checkpoint>, Fault> {
        Ok(None)
    }

    fn takes(&self, kind: TensorKind) -> Uptake;

    /// Returns why this tensor is quantized only on request, although its kind is by default.
    fn reason_to_spare(&self, _anatomy: &Anatomy, _tensor: &Tensor) -> Option<&'static str> {
        None
    }

    /// Returns why this tensor has to stay float although the layout quantizes its kind, if there
    /// is such a reason.
    fn obstacle(&self, anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle>;

    /// The model with its tensors split, stacked or transposed as the loaders want them quantized.
    /// None if they want them as they are.
    fn restate<'a>(
        &self,
        anatomy: &Anatomy<'a>,
        is_quantized: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault>;

    /// Whether the tensors that stay float are restated too.
    fn restates_floats(&self) -> bool {
        false
    }

    /// The format of a scheme's weights in a model of this precision. None if they stay float.
    fn format(&self, scheme: Scheme, precision: Precision) -> Option<Rtn>;

    /// The scheme that the type's mix gives this tensor in place of `base`, and the kind of tensor
    /// that the mix has that rule for.
    fn mix(
        &self,
        _anatomy: &Anatomy,
        _tensor: &Tensor,
        _base: Quantized,
    ) -> Option<(Scheme, &'static str)> {
        None
    }

    /// Whether the tensor stays float because its shape does not fit the format. In a layout that
    /// never says so, such a tensor is an error.
    fn leaves_misfit(&self, _tensor: &Tensor, _to: Quantized) -> bool {
        false
    }

    /// Returns the index of a quantized weight that the config could not tell apart from `tensor`,
    /// which then has to be quantized too. It is called for each tensor that is otherwise quantized
    /// only on request.
    fn leader_of(
        &self,
        _anatomy: &Anatomy,
        _tensor: &Tensor,
        _assignments: &[Assignment],
    ) -> Option<usize> {
        None
    }

    fn grouping(&self, _tensor: &Tensor, to: Quantized) -> Grouping {
        Grouping::within_rows(to)
    }

    /// The parts of each tensor, the config and the files. `timesteps` is the number of diffusion
    /// steps that have statistics of their own.
    fn draft(&self, model: &QuantizedModel, timesteps: usize) -> Result<Draft, Problem>;

    /// A key that is equal for the weights that must have the same per-tensor scale. None if this
    /// weight has its own.
    fn scale_sharing_key(&self, _weight: &str, _format: Rtn) -> Option<String> {
        None
    }
}

impl PartialEq for dyn Layout {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

/// Whether a layout quantizes a kind of tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Uptake {
    ByDefault,
    /// Only if the user includes it.
    OnRequest,
    Never,
}

/// The row lengths that a format's groups fit into.
#[derive(Clone, Copy)]
pub struct Grouping {
    /// What the length of a row has to be a multiple of.
    pub unit: usize,
    /// Whether a group runs on into the next row, so that `unit` need only divide the whole matrix.
    pub spans_rows: bool,
}

impl Grouping {
    /// Each row holds whole groups, of weights and of activations.
    pub fn within_rows(Quantized { scheme, format, .. }: Quantized) -> Self {
        let activation_scale = scheme.activations().map(|activations| activations.scale);
        let unit = match (format.scaling, activation_scale) {
            (_, Some(ActivationScale::PerGroup(len))) => len,
            (Scaling::Tensor | Scaling::Row | Scaling::Block, _) => 1,
            _ => format.group_len(),
        };
        Self { unit, spans_rows: false }
    }

    /// The number of consecutive weights that has to divide into whole groups: a row, or the whole
    /// tensor.
    pub fn run_len(self, tensor: &Tensor) -> usize {
        if self.spans_rows {
            tensor.shape.iter().product()
        } else {
            tensor.shape.last().copied().unwrap_or(1)
        }
    }

    pub fn fits(self, tensor: &Tensor) -> bool {
        self.run_len(tensor).is_multiple_of(self.unit)
    }
}
