//! Turns the entries of a pickled state_dict into views of the file.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::objects::{PickledTensor, Value};
use super::pickle::Pickle;
use crate::container::Fault;
use crate::container::checkpoint::safetensors::Tensor;
use crate::io::{Source, Span};
use crate::tensor::{Matrix, Strided};

/// Tensors may share a storage or repeat its elements, so a tiny file can describe a huge model.
/// Together they may be this many times as large as the file. T5 has its embedding four times.
const MOST_EXPANSION: usize = 16;
/// The most bytes that are copied, of the tensors that are not contiguous and cannot be views.
const MOST_COPIED: usize = 64 << 20;

pub struct StateDict<'a> {
    pub pickle: Pickle<'a>,
    /// Where each storage is in the file, by its key.
    pub storages: HashMap<&'a str, Range<usize>>,
}

/// A tensor that is known to lie inside its storage.
struct Located<'a> {
    name: &'a str,
    pickled: &'a PickledTensor<'a>,
    values: Strided,
}

impl StateDict<'_> {
    /// The tensors, in the order of their data. With a `lone_name`, the pickle may also be just a tensor.
    pub fn tensors(
        &self,
        file: &Arc<Source>,
        shard: usize,
        lone_name: Option<&str>,
    ) -> Result<Vec<Tensor>, Fault> {
        let mut located = self.locate_all(file, lone_name)?;
        let sizes = located.iter().map(|tensor| tensor.values.dense_len());
        if sizes.fold(0, usize::saturating_add) / MOST_EXPANSION > file.len() {
            return Err(format!(
                "its tensors repeat their data so often that they are over {MOST_EXPANSION} times as large as the file"
            )
            .into());
        }
        located.sort_by_key(|tensor| tensor.values.bytes.range.start);

        let mut copied_bytes = 0;
        let mut tensors = Vec::with_capacity(located.len());
        for Located { name, pickled: &PickledTensor { dtype, .. }, values } in located {
            let shape: Vec<_> = values.axes.iter().map(|axis| axis.len).collect();
            let mut data = values.bytes.clone();
            let mut view = None;
            match dtype.precision() {
                _ if values.is_contiguous() => {}
                Some(precision) if shape.len() >= 2 => {
                    view = Some(Matrix::strided(values, precision.format()).into());
                }
                _ => {
                    copied_bytes += values.dense_len();
                    if copied_bytes > MOST_COPIED {
                        let problem = format!(
                            "is {dtype} and not contiguous, and requant rearranges only {} MiB of such tensors; save the model as safetensors",
                            MOST_COPIED >> 20
                        );
                        return Err(Fault::of_tensor(name, problem));
                    }
                    data = Span::whole(Source::owned(file.path(), values.to_dense()));
                }
            }
            tensors.push(Tensor { name: name.into(), dtype, shape, data, shard, view });
        }
        Ok(tensors)
    }

    fn locate_all<'a>(
        &'a self,
        file: &Arc<Source>,
        lone_name: Option<&'a str>,
    ) -> Result<Vec<Located<'a>>, Fault> {
        let Pickle { root, objects } = &self.pickle;
        let entries = match (*root, lone_name) {
            (Value::Dict(root), _) => objects.collections[root].as_chunks().0,
            (Value::Tensor(_), Some(name)) => &[[Value::Text(name), *root]],
            _ => return Err("it holds no state_dict, which is a dict of tensors".into()),
        };
        let mut names = HashSet::new();
        let mut located = Vec::new();
        for &[key, value] in entries {
            let Value::Text(name) = key else {
                return Err("it holds no state_dict: one of its keys is not a string".into());
            };
            if !names.insert(name) {
                return Err(Fault::of_tensor(name, "is in the file twice"));
            }
            let pickled = match value {
                Value::Tensor(index) => &objects.tensors[index],
                // A module's `_extra_state`, if it has none.
                Value::None => continue,
                _ => {
                    let problem = format!(
                        "its entry '{name}' is not a tensor; save the model's state_dict by itself"
                    );
                    return Err(problem.into());
                }
            };
            let storage = self.storages.get(pickled.storage_key);
            let storage =
                storage.ok_or_else(|| Fault::of_tensor(name, "has no data in the file"))?;
            let storage = Span { source: file.clone(), range: storage.clone() };
            let element_len = pickled.dtype.bits() / 8;
            let values = Strided::new(&storage, element_len, pickled.offset, pickled.axes.clone());
            let values =
                values.ok_or_else(|| Fault::of_tensor(name, "does not fit its storage"))?;
            located.push(Located { name, pickled, values });
        }
        Ok(located)
    }
}
