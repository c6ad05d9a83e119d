//! The calibration step for a checkpoint's tensors that are changed before they are encoded, or
//! that get measured constants. It serves AWQ, SmoothQuant, static activation scales and SVDQuant's
//! low-rank branch.

use super::activations;
use super::input::{Demand, Input, Needs};
use super::statistics::{LayerStatistics, Statistics};
use crate::backend::chunk::Search;
use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::error::Result;
use crate::format::scheme::{Data, Method, Scheme};
use crate::format::{Format, Precision, Rtn};
use crate::io::{Span, hash_of};
use crate::layout::Measured;
use crate::method::rescale::{self, Consumer, Rescale};
use crate::method::{absmax, has_tensor_scale, low_rank, tensor_scale};
use crate::model::folds::ScaledOutputs;
use crate::tensor::Matrix;

/// The tensors of one layer that are changed together. The other types in this file refer to them
/// by their index in `tensors`.
#[derive(Default)]
pub struct Edit {
    pub tensors: Vec<EditedTensor>,
    /// The rescalings, in the order in which they are applied.
    pub rescalings: Vec<Rescaling>,
}

pub struct EditedTensor {
    pub name: String,
    /// Floats with a row for each output. A vector is one row.
    pub matrix: Matrix,
    /// Whether the output stores the transpose of `matrix`.
    pub is_transposed: bool,
    /// How the tensor is written. None if the output does not store it as a tensor of its own.
    pub encoding: Option<Encoding>,
    pub quantization: Option<Quantization>,
}

pub struct Quantization {
    pub scheme: Scheme,
    pub format: Rtn,
    /// The weight's input. None if its method reads no statistics.
    pub input: Option<Input>,
    pub bias: Option<usize>,
    /// Where the per-tensor scale is written, if the format has one.
    pub tensor_scale: Option<SmallTensorSlot>,
    pub measured: Vec<(Measured, SmallTensorSlot)>,
}

/// A small tensor of the output, which is filled with numbers.
pub struct SmallTensorSlot {
    /// The float type that the values are stored in, or None for I32.
    pub precision: Option<Precision>,
    pub shape: Box<[usize]>,
    pub destination: Destination,
}

/// A [`Fold`](crate::model::folds::Fold), and the method that finds its scales.
#[derive(Hash)]
pub struct Rescaling {
    pub method: Rescale,
    pub producer: usize,
    pub producer_bias: Option<usize>,
    pub outputs: ScaledOutputs,
    /// The weights that read the scaled input. At least one of them is quantized and has
    /// statistics.
    pub consumers: Vec<usize>,
    pub channels: Vec<usize>,
}

/// A tensor with the rescalings so far applied to it.
struct Rescaled {
    matrix: Matrix,
    /// What each column of its input is now divided by.
    input_scales: Vec<f32>,
}

impl Rescaling {
    pub fn tensors(&self) -> impl Iterator<Item = usize> {
        self.consumers.iter().copied().chain([self.producer]).chain(self.producer_bias)
    }

    pub fn renumber(&mut self, new_index: impl Fn(usize) -> usize) {
        let indices =
            self.consumers.iter_mut().chain([&mut self.producer]).chain(&mut self.producer_bias);
        for index in indices {
            *index = new_index(*index);
        }
    }
}

impl Edit {
    pub fn demands(&self) -> impl Iterator<Item = Demand<'_>> {
        self.tensors.iter().filter_map(|tensor| {
            let quantization = tensor.quantization.as_ref()?;
            let is_awq = quantization.scheme.method() == Method::Awq;
            let needs = if is_awq { Needs::MeanSquares } else { Needs::Ranges };
            Some(Demand { tensor: &tensor.name, input: quantization.input?, needs })
        })
    }

    pub fn fingerprint(&self) -> u64 {
        let schemes =
            self.tensors.iter().map(|tensor| tensor.quantization.as_ref().map(|it| it.scheme));
        let matrices = self.tensors.iter().map(|tensor| &tensor.matrix);
        hash_of((Vec::from_iter(matrices.zip(schemes)), &self.rescalings))
    }

    /// The memory that this step holds. A rescaled tensor is only a view and costs nothing. The
    /// residual of each low-rank branch is held as F32, and the largest one twice while it is
    /// computed.
    pub fn held_bytes(&self) -> u64 {
        let is_split = |tensor: &&EditedTensor| {
            tensor.quantization.as_ref().is_some_and(|it| it.slot(Measured::LowRankInput).is_some())
        };
        let sizes = self.tensors.iter().filter(is_split).map(|tensor| tensor.matrix.weights());
        (size_of::<f32>() * (sizes.clone().sum::<usize>() + sizes.max().unwrap_or(0))) as u64
    }

    pub fn tasks(&self, statistics: &LayerStatistics) -> Result<Vec<Task>> {
        let unscaled = |tensor: &EditedTensor| Rescaled {
            matrix: tensor.matrix.clone(),
            input_scales: vec![1.0; tensor.matrix.columns],
        };
        let mut rescaled: Vec<_> = self.tensors.iter().map(unscaled).collect();
        for rescaling in &self.rescalings {
            let scales = self.find_scales(rescaling, &rescaled, statistics)?;
            self.apply(rescaling, scales, &mut rescaled)?;
        }

        let mut tasks = Vec::new();
        for (tensor, own) in self.tensors.iter().zip(&rescaled) {
            let Some(encoding) = tensor.encoding.clone() else { continue };
            let matrix = own.matrix.clone();
            let matrix = if tensor.is_transposed { matrix.transposed() } else { matrix };
            let mut task = Task::new(tensor.name.clone(), matrix, encoding);
            if let Some(quantization) = &tensor.quantization {
                let statistics = quantization.input.map(|input| &statistics[&input.id]);
                let bias = quantization.bias.map(|index| &rescaled[index].matrix);
                tasks.extend(quantization.complete(
                    &mut task,
                    &own.input_scales,
                    bias,
                    statistics,
                )?);
            }
            tasks.push(task);
        }
        Ok(tasks)
    }

    /// Returns one scale for each channel of the fold.
    fn find_scales(
        &self,
        rescaling: &Rescaling,
        rescaled: &[Rescaled],
        statistics: &LayerStatistics,
    ) -> Result<Vec<f32>> {
        let mut consumers = Vec::new();
        let mut inputs = Vec::new();
        for &index in &rescaling.consumers {
            let EditedTensor { name, quantization, .. } = &self.tensors[index];
            let Some(Quantization { format, input, .. }) = quantization else { continue };
            consumers.push(Consumer {
                name,
                matrix: &rescaled[index].matrix,
                format: Format::Rtn(*format),
            });
            inputs.extend(input.map(|input| input.id));
        }
        // An expert's statistics cover only its own tokens, so those of a consumer that sees every
        // token are preferred.
        if let Some(&dense) = inputs.iter().find(|input| input.member.is_none()) {
            inputs = vec![dense];
        }
        let inputs: Vec<_> = inputs.iter().map(|input| &statistics[input]).collect();

        let channels = &rescaling.channels;
        match rescaling.method {
            Rescale::Awq => {
                let mean = |column: usize| {
                    let sum: f32 = inputs.iter().map(|input| input.mean_squares[column]).sum();
                    sum / inputs.len() as f32
                };
                rescale::awq(channels, &Vec::from_iter((0..channels.len()).map(mean)), &consumers)
            }
            Rescale::SmoothQuant => {
                let extremes =
                    inputs.iter().flat_map(|input| input.least.iter().chain(&input.greatest));
                rescale::smooth_quant(channels, &Vec::from_iter(extremes.copied()), &consumers)
            }
        }
    }

    fn apply(
        &self,
        rescaling: &Rescaling,
        mut scales: Vec<f32>,
        rescaled: &mut [Rescaled],
    ) -> Result<()> {
        let name = &self.tensors[rescaling.producer].name;
        let producer = &mut rescaled[rescaling.producer].matrix;
        let divisors = match &rescaling.outputs {
            &ScaledOutputs::Gains { is_one_plus } => {
                *producer = divide_gains(name, producer, is_one_plus, &mut scales)?;
                scales.clone()
            }
            ScaledOutputs::Rows(rows) => {
                let mut divisors = vec![1.0; producer.rows];
                for (&row, &scale) in rows.iter().zip(&scales) {
                    divisors[row] = scale;
                }
                *producer = producer.clone().with_rows_divided(&divisors);
                divisors
            }
        };
        if let Some(index) = rescaling.producer_bias {
            let bias = &mut rescaled[index].matrix;
            let mut values = bias.read_all(&self.tensors[index].name)?;
            for (value, divisor) in values.iter_mut().zip(divisors) {
                *value /= divisor;
            }
            *bias = bias.with_values(&values);
        }

        let by_column: Vec<_> = rescaling.channels.iter().map(|&channel| scales[channel]).collect();
        for &index in &rescaling.consumers {
            let matrix = rescaled[index].matrix.clone().with_columns_multiplied(&by_column);
            rescaled[index] = Rescaled { matrix, input_scales: by_column.clone() };
        }
        Ok(())
    }
}

/// Divides a norm's gains by the `scales`. The new gains are rounded to the norm's precision, so
/// each scale is adjusted to give exactly the rounded gain, and the model's output stays the same.
fn divide_gains(
    name: &str,
    norm: &Matrix,
    is_one_plus: bool,
    scales: &mut [f32],
) -> Result<Matrix> {
    let offset = if is_one_plus { 1.0 } else { 0.0 };
    let precision = Precision::of(norm.format).unwrap_or(Precision::F32);
    let mut values = norm.read_all(name)?;
    for (value, scale) in values.iter_mut().zip(scales) {
        let gain = *value + offset;
        let stored = precision.round(gain / *scale - offset);
        *scale = gain / (stored + offset);
        if scale.is_normal() {
            *value = gain / *scale - offset;
        } else {
            *scale = 1.0;
        }
    }
    Ok(norm.with_values(&values))
}

impl Quantization {
    /// Adds to `task` the measured values that its encoder needs, and returns the tasks that write
    /// the weight's constants.
    fn complete(
        &self,
        task: &mut Task,
        input_scales: &[f32],
        bias: Option<&Matrix>,
        statistics: Option<&Statistics>,
    ) -> Result<Vec<Task>> {
        let Task { name, matrix, encodings } = task;
        let encoding = &mut encodings[0];
        let mut constants = Vec::new();
        let mut store = |what: Measured, values: &[f32]| {
            constants.extend(self.slot(what).map(|slot| slot.holding(name, values)));
        };

        let is_static = matches!(self.scheme.data(), Data::Ranges | Data::RangesPerStep);
        if let Some(slot) = self.slot(Measured::LowRankInput) {
            let split = low_rank::split(name, matrix, slot.shape[0], self.format.precision)?;
            store(Measured::LowRankInput, &split.input_factor);
            store(Measured::LowRankOutput, &split.output_factor);
            *matrix = split.residual;
        } else if let Some(statistics) = statistics.filter(|_| is_static) {
            let is_by_timestep = self.scheme.data() == Data::RangesPerStep;
            let ranges = activations::ranges(statistics, input_scales, is_by_timestep);
            if self.slot(Measured::InputOffset).is_some() {
                let bias = bias.map(|bias| bias.read_all(name)).transpose()?.unwrap_or_default();
                let found =
                    activations::with_offsets(&ranges, name, matrix.clone(), &bias, self.format)?;
                store(Measured::InputScale, &found.input_scales);
                store(Measured::InputOffset, &found.input_offsets);
                store(Measured::OutputScales, &found.output_scales);
                store(Measured::IntegerBias, &found.integer_biases);
            } else {
                store(Measured::InputScale, &activations::symmetric_scales(&ranges, self.format));
            }
        }

        if let Some(statistics) = statistics
            && self.scheme.method() == Method::Awq
            && encoding.to.gains_by_high_effort()
        {
            let importance = rescale::importance_under(input_scales, &statistics.mean_squares);
            encoding.importance = Some(importance.into());
            encoding.search = Search::High;
        }
        if has_tensor_scale(self.format)
            && let Some(scale) = tensor_scale(self.format, absmax(name, matrix)?)
        {
            encoding.row_scales = RowScales::Given([scale].into());
            constants
                .extend(self.tensor_scale.iter().map(|slot| slot.holding(name, &[scale.scale])));
        }
        Ok(constants)
    }

    fn slot(&self, what: Measured) -> Option<&SmallTensorSlot> {
        self.measured.iter().find(|(own, _)| *own == what).map(|(_, slot)| slot)
    }
}

impl SmallTensorSlot {
    fn holding(&self, name: &str, values: &[f32]) -> Task {
        let bytes = match self.precision {
            Some(precision) => precision.format().to_bytes(values),
            None => values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect(),
        };
        Task::copy(name.into(), Span::owned(bytes), self.destination)
    }
}
