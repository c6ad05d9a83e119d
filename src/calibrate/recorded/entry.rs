//! Reads the entry that a statistics file has for one module.

use std::collections::HashMap;
use std::sync::Arc;

use crate::calibrate::input::{Demand, Needs};
use crate::calibrate::statistics::Statistics;
use crate::container::Fault;
use crate::container::checkpoint::{Tensor, safetensors};
use crate::container::gguf::Imatrix;
use crate::error::terms::{CALIBRATION, IMATRIX};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::method::gptq::{self, Hessian};
use crate::runtime::Multiplier;

const VERSION_KEY: &str = "requant.stats";
const VERSION: &str = "1";

/// The tensors of one module in a statistics file.
pub struct StatsEntry {
    /// The name of the module.
    pub module: String,
    mean_square: Tensor,
    count: Option<Tensor>,
    /// The Hessian.
    moments: Option<Tensor>,
    min: Option<Tensor>,
    max: Option<Tensor>,
}

/// Reads the entries of a statistics file, in the file's order.
pub fn entries_of(source: &Arc<Source>) -> Result<Vec<StatsEntry>> {
    let refuse = |problem| Err(Error::input(source.path(), problem));
    if !safetensors::looks_like_safetensors(source) {
        let advice = format!("pass a text with {CALIBRATION}, or an imatrix with {IMATRIX}");
        return refuse(format!("it is not a safetensors file; {advice}"));
    }
    let (metadata, tensors) =
        safetensors::read(source, 0).map_err(|fault| fault.in_file(source.path()))?;
    match metadata.unwrap_or_default()[VERSION_KEY].as_str() {
        Some(VERSION) => {}
        Some(_) => {
            return refuse(format!(
                "it is not version {VERSION} of the statistics format; upgrade requant"
            ));
        }
        None => {
            return refuse(format!(
                "it holds no statistics: its metadata lacks \"{VERSION_KEY}\": \"{VERSION}\""
            ));
        }
    }
    let by_name: HashMap<_, _> = tensors.iter().map(|tensor| (&*tensor.name, tensor)).collect();
    let entry_of = |mean_square: &Tensor| {
        let module = mean_square.name.strip_suffix(".mean_square")?;
        let part = |suffix| by_name.get(&*format!("{module}.{suffix}")).copied().cloned();
        Some(StatsEntry {
            module: module.into(),
            mean_square: mean_square.clone(),
            count: part("count"),
            moments: part("moments"),
            min: part("min"),
            max: part("max"),
        })
    };
    Ok(tensors.iter().filter_map(entry_of).collect())
}

impl StatsEntry {
    pub fn fits(&self, columns: usize) -> bool {
        let [min, max] = [&self.min, &self.max].map(|part| part.as_ref().map(|it| &it.shape[..]));
        let has_ranges_of =
            |shape: &[usize]| matches!(*shape, [len] | [1..=usize::MAX, len] if len == columns);
        self.mean_square.shape == [columns]
            && self.moments.as_ref().is_none_or(|moments| moments.shape == [columns, columns])
            && min == max
            && min.is_none_or(has_ranges_of)
    }

    pub fn has_hessian(&self) -> bool {
        self.moments.is_some()
    }

    pub fn timesteps(&self) -> usize {
        match self.min.as_ref().map(|min| &min.shape[..]) {
            None => 0,
            Some(&[timesteps, _]) => timesteps,
            Some(_) => 1,
        }
    }

    /// The number of tokens that were measured. If the file has no count, it is taken to be so
    /// large that the Hessian needs no extra damping.
    pub fn tokens(&self) -> Result<usize> {
        match values_of(self.count.as_ref())?[..] {
            [] => Ok(usize::MAX),
            [count] if count >= 1.0 => Ok(count as usize),
            _ => {
                let name = &self.mean_square.name;
                Err(self.error(format!("the count beside '{name}' is not one positive number")))
            }
        }
    }

    /// Reads the statistics that `demand` asks for. Column c of the result is column `order[c]` in
    /// the file.
    pub fn read(&self, demand: Demand, order: &[usize]) -> Result<Statistics> {
        let damaged = |what: &str| {
            let tensor = demand.tensor;
            self.error(format!("what it has for tensor '{tensor}' cannot be {what}"))
                .in_tensor(tensor)
        };
        let read_rows = |tensor| Result::Ok(reorder_columns(&values_of(tensor)?, order));

        let mean_squares = read_rows(Some(&self.mean_square))?;
        if !mean_squares.iter().all(|mean| (0.0..=Imatrix::LARGEST_VALUE).contains(mean)) {
            return Err(damaged("mean squares"));
        }
        let mut gptq = None;
        if demand.needs == Needs::Hessian {
            let hessian = reorder_triangle(values_of(self.moments.as_ref())?, order);
            let mut hessian = Hessian { sums: hessian.into(), tokens: demand.input.tokens };
            // On the host, so that both backends write the same bytes from one file.
            let factors = gptq::factor(&mut hessian, &Multiplier::HOST)?;
            gptq = Some(factors.ok_or_else(|| damaged("a Hessian (.moments)"))?.into());
        }
        let least = read_rows(self.min.as_ref())?;
        let greatest = read_rows(self.max.as_ref())?;
        if least.iter().zip(&greatest).any(|(least, greatest)| least > greatest) {
            return Err(damaged("ranges"));
        }
        Ok(Statistics { tokens: 0, mean_squares: mean_squares.into(), least, greatest, gptq })
    }

    fn error(&self, problem: String) -> Error {
        Error::input(self.mean_square.data.source.path(), problem)
    }
}

pub fn reorder_columns(rows: &[f32], order: &[usize]) -> Vec<f32> {
    rows.chunks(order.len()).flat_map(|row| order.iter().map(|&column| row[column])).collect()
}

/// Permutes the rows and columns of a symmetric matrix, of which only the lower triangle is given.
fn reorder_triangle(lower: Vec<f32>, order: &[usize]) -> Vec<f32> {
    if order.is_sorted() {
        return lower;
    }
    let entry = |i: usize, j: usize| lower[i.max(j) * order.len() + i.min(j)];
    order.iter().flat_map(|&i| order.iter().map(move |&j| entry(i, j))).collect()
}

/// Reads a tensor's values. They are empty if the file does not have the tensor.
fn values_of(tensor: Option<&Tensor>) -> Result<Vec<f32>> {
    let Some(tensor) = tensor else { return Ok(Vec::new()) };
    let Some(matrix) = tensor.matrix().filter(|matrix| matrix.weights() > 0) else {
        let fault = Fault::of_tensor(&tensor.name, "holds no F32, F16 or BF16 values");
        return Err(fault.in_file(tensor.data.source.path()));
    };
    matrix.read_all(&tensor.name)
}
