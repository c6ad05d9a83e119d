//! Statistics that something else has measured: a statistics file, or an imatrix.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Inputs, Known};
use crate::container::Fault;
use crate::container::checkpoint::{Tensor, safetensors};
use crate::container::gguf::Imatrix;
use crate::error::terms::{CALIBRATION, IMATRIX};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::method::gptq;
use crate::model::gguf_name_of;

const VERSION_KEY: &str = "requant.stats";
const VERSION: &str = "1";

pub struct Recorded {
    pub path: PathBuf,
    pub source: Arc<Source>,
    entries: Entries,
}

enum Entries {
    Stats(HashMap<String, Tensor>),
    Imatrix(BTreeMap<String, Vec<f32>>),
}

/// The tensors of one module in a statistics file.
struct Module<'a> {
    mean_square: &'a Tensor,
    count: Option<&'a Tensor>,
    hessian: Option<&'a Tensor>,
    min: Option<&'a Tensor>,
    max: Option<&'a Tensor>,
}

impl Recorded {
    pub fn open_stats(path: &Path) -> Result<Self> {
        let source = Arc::new(Source::open(path)?);
        if !safetensors::looks_like_safetensors(&source) {
            let advice = format!("a text goes with {CALIBRATION}, and an imatrix with {IMATRIX}");
            return Err(Error::input(path, format!("it is not a safetensors file; {advice}")));
        }
        let (metadata, tensors) =
            safetensors::read(&source, 0).map_err(|fault| fault.in_file(path))?;
        let problem = match metadata.unwrap_or_default()[VERSION_KEY].as_str() {
            Some(VERSION) => {
                // A checkpoint's statistics also serve its GGUF form, whose inputs are the same.
                let aliases = tensors.iter().filter_map(|it| Some((gguf_name_of(&it.name)?, it)));
                let named = aliases.chain(tensors.iter().map(|it| (it.name.clone(), it)));
                let entries = Entries::Stats(named.map(|(name, it)| (name, it.clone())).collect());
                return Ok(Self { path: path.into(), source, entries });
            }
            Some(_) => format!("this requant reads statistics of version {VERSION}; upgrade it"),
            None => format!(
                "it holds no statistics: its metadata lacks \"{VERSION_KEY}\": \"{VERSION}\""
            ),
        };
        Err(Error::input(path, problem))
    }

    pub fn open_imatrix(path: &Path) -> Result<Self> {
        let entries = Entries::Imatrix(Imatrix::open(path)?.entries);
        Ok(Self { path: path.into(), source: Arc::new(Source::open(path)?), entries })
    }

    pub fn is_imatrix(&self) -> bool {
        matches!(self.entries, Entries::Imatrix(_))
    }

    pub fn knows(&self, weight: &str, columns: usize) -> Result<Option<Known>> {
        let (fits, known) = match (self.imatrix_entry(weight), self.module(weight)) {
            (Some(values), _) => {
                (values.len() == columns, Known { tokens: 0, has_hessian: false, steps: 0 })
            }
            (_, Some(module @ Module { min, hessian, .. })) => {
                let steps = min.map_or(0, |it| it.shape.iter().product::<usize>() / columns.max(1));
                let (tokens, has_hessian) = (self.tokens(&module)?, hessian.is_some());
                (module.fits(columns), Known { tokens, has_hessian, steps })
            }
            _ => return Ok(None),
        };
        let misfit = || self.fault(weight, &format!("does not fit its {columns} columns"));
        fits.then_some(Some(known)).ok_or_else(misfit)
    }

    fn fault(&self, weight: &str, clause: &str) -> Error {
        Error::input(&self.path, format!("what it has for tensor '{weight}' {clause}"))
            .in_tensor(weight)
    }

    pub fn columns(&self, weight: &str) -> Option<usize> {
        self.module(weight)?.mean_square.shape.first().copied()
    }

    /// For a weight that it [knows](Self::knows).
    pub fn read(&self, weight: &str, wants_hessian: bool) -> Result<Inputs> {
        let Some(module) = self.module(weight) else {
            let mean_squares = self.imatrix_entry(weight).unwrap_or_default().into();
            return Ok(Inputs { mean_squares, ..Inputs::default() });
        };
        let damaged = |what: &str| self.fault(weight, &format!("cannot be {what}"));
        let mean_squares = values(Some(module.mean_square))?;
        if !mean_squares.iter().all(|it| (0.0..=Imatrix::LARGEST_VALUE).contains(it)) {
            return Err(damaged("mean squares"));
        }
        let mut gptq = None;
        if wants_hessian && module.hessian.is_some() {
            let factored = gptq::factor(values(module.hessian)?, self.tokens(&module)?);
            gptq = Some(factored.ok_or_else(|| damaged("a Hessian (.moments)"))?.into());
        }
        let (least, greatest) = (values(module.min)?, values(module.max)?);
        if least.iter().zip(&greatest).any(|(least, greatest)| least > greatest) {
            return Err(damaged("ranges"));
        }
        Ok(Inputs { tokens: 0, mean_squares: mean_squares.into(), least, greatest, gptq })
    }

    fn imatrix_entry(&self, weight: &str) -> Option<&[f32]> {
        let Entries::Imatrix(entries) = &self.entries else { return None };
        entries.get(weight).or_else(|| entries.get(&gguf_name_of(weight)?)).map(Vec::as_slice)
    }

    fn module(&self, weight: &str) -> Option<Module<'_>> {
        let Entries::Stats(tensors) = &self.entries else { return None };
        let part = |suffix| {
            tensors.get(&format!("{}.{suffix}", weight.strip_suffix(".weight").unwrap_or(weight)))
        };
        let [count, hessian, min, max] = ["count", "moments", "min", "max"].map(part);
        Some(Module { mean_square: part("mean_square")?, count, hessian, min, max })
    }

    /// Without a count, a Hessian is taken to come from so many tokens that it needs no shrinkage.
    fn tokens(&self, module: &Module) -> Result<usize> {
        let name = &module.mean_square.name;
        let problem = || format!("the count beside '{name}' is not one positive number");
        match values(module.count)?[..] {
            [] => Ok(usize::MAX),
            [count] if count >= 1.0 => Ok(count as usize),
            _ => Err(Error::input(&self.path, problem())),
        }
    }
}

impl Module<'_> {
    fn fits(&self, columns: usize) -> bool {
        let (min, max) = (self.min.map(|it| &it.shape[..]), self.max.map(|it| &it.shape[..]));
        self.mean_square.shape == [columns]
            && self.hessian.is_none_or(|it| it.shape == [columns, columns])
            && min == max
            && min.is_none_or(
                |shape| matches!(shape, [len] | [1..=usize::MAX, len] if *len == columns),
            )
    }
}

fn values(tensor: Option<&Tensor>) -> Result<Vec<f32>> {
    let Some(tensor) = tensor else { return Ok(Vec::new()) };
    let not_floats = || Fault::of_tensor(&tensor.name, "holds no F32, F16 or BF16 values");
    let matrix = tensor.matrix().filter(|matrix| matrix.weights() > 0).ok_or_else(not_floats);
    matrix.map_err(|fault| fault.in_file(tensor.data.source.path()))?.read_all(&tensor.name)
}
