//! The objects that a pickle of tensors builds.
//!
//! They lie in flat lists and refer to each other by index. So sharing one costs nothing, and no
//! depth of nesting and no cycle can make the reader recurse.

use std::mem;

use super::globals::Global;
use crate::container::Problem;
use crate::container::checkpoint::safetensors::Dtype;
use crate::tensor::Axis;

const MOST_DIMENSIONS: usize = 16;
/// PyTorch's keys are decimal numbers.
const LONGEST_STORAGE_KEY: usize = 64;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    None,
    Int(i64),
    /// An integer of more than 64 bits, in little-endian order.
    BigInt(&'a [u8]),
    Text(&'a str),
    /// A bool or a float. Nothing depends on its value.
    Ignored,
    Global(Global),
    /// A tuple or a list, by its index in [`Objects::collections`].
    Sequence(usize),
    /// The same for a dict, whose keys and values alternate.
    Dict(usize),
    Storage(usize),
    Tensor(usize),
}

/// A flat array, whose bytes are elsewhere in the file. Several tensors may be views of it.
#[derive(Clone, Copy)]
pub struct Storage<'a> {
    pub key: &'a str,
    pub dtype: Dtype,
    pub elements: usize,
}

/// A tensor as the pickle describes it. Nothing here has been checked against its storage.
pub struct PickledTensor<'a> {
    pub storage_key: &'a str,
    pub dtype: Dtype,
    /// Where it starts in its storage, in elements.
    pub offset: usize,
    pub axes: Vec<Axis>,
}

#[derive(Default)]
pub struct Objects<'a> {
    pub collections: Vec<Vec<Value<'a>>>,
    pub storages: Vec<Storage<'a>>,
    pub tensors: Vec<PickledTensor<'a>>,
}

pub fn damaged(how: &str) -> Problem {
    format!("its pickle is damaged: {how}")
}

impl<'a> Objects<'a> {
    pub fn new_sequence(&mut self, items: Vec<Value<'a>>) -> Value<'a> {
        self.collections.push(items);
        Value::Sequence(self.collections.len() - 1)
    }

    pub fn new_dict(&mut self, keys_and_values: Vec<Value<'a>>) -> Value<'a> {
        self.collections.push(keys_and_values);
        Value::Dict(self.collections.len() - 1)
    }

    /// The items of a tuple or a list.
    pub fn items(&self, sequence: Value) -> Option<&[Value<'a>]> {
        let Value::Sequence(index) = sequence else { return None };
        Some(&self.collections[index])
    }

    /// Stands in for the `persistent_load` of `torch.load`, which turns an id into a storage.
    pub fn load_storage(&mut self, id: Value) -> Result<Value<'a>, Problem> {
        let storage = self.storage_with_id(id);
        self.storages.push(storage.ok_or_else(|| damaged("the id of a storage is malformed"))?);
        Ok(Value::Storage(self.storages.len() - 1))
    }

    /// An id is ("storage", class, key, device, elements). The legacy format adds a None.
    fn storage_with_id(&self, id: Value) -> Option<Storage<'a>> {
        let (fields, rest) = self.items(id)?.split_first_chunk()?;
        let [Value::Text("storage"), class, Value::Text(key), _device, elements] = *fields else {
            return None;
        };
        let Value::Global(Global::Storage(dtype)) = class else { return None };
        let is_sound = key.len() <= LONGEST_STORAGE_KEY && matches!(rest, [] | [Value::None]);
        is_sound.then_some(Storage { key, dtype, elements: count(elements)? })
    }

    /// Stands in for a call: makes the data that `callable` would return.
    pub fn reduce(&mut self, callable: Value, arguments: Value) -> Result<Value<'a>, Problem> {
        let (Value::Global(global), Some(arguments)) = (callable, self.items(arguments)) else {
            return Err(damaged("a call has no function or no arguments"));
        };
        match (global, arguments) {
            (Global::OrderedDict, []) => Ok(self.new_dict(Vec::new())),
            (Global::OrderedDict, &[Value::Sequence(pairs)]) => self.dict_of_pairs(pairs),
            (Global::RebuildParameter, &[tensor @ Value::Tensor(_), ..]) => Ok(tensor),
            (Global::RebuildTensorV2 | Global::RebuildTensorV3, _) => {
                let tensor = self.tensor_of(arguments);
                self.tensors.push(tensor.ok_or_else(|| damaged("a tensor is malformed"))?);
                Ok(Value::Tensor(self.tensors.len() - 1))
            }
            _ => Err(damaged("a call has the wrong arguments")),
        }
    }

    /// Python 2 pickled an `OrderedDict` as a call with a list of its pairs.
    fn dict_of_pairs(&mut self, pairs: usize) -> Result<Value<'a>, Problem> {
        let mut keys_and_values = Vec::new();
        // The list is used up, or a short pickle could have it copied a million times.
        for pair in mem::take(&mut self.collections[pairs]) {
            let Some(&[key, value]) = self.items(pair) else {
                return Err(damaged("an item of a dict is not a pair"));
            };
            keys_and_values.extend([key, value]);
        }
        Ok(self.new_dict(keys_and_values))
    }

    fn tensor_of(&self, arguments: &[Value]) -> Option<PickledTensor<'a>> {
        let (common, rest) = arguments.split_first_chunk()?;
        let [Value::Storage(storage), offset, shape, strides, _requires_grad, _hooks] = *common
        else {
            return None;
        };
        let storage = self.storages[storage];
        // Any further argument says that the values are to be negated or conjugated.
        let dtype = match *rest {
            [] => storage.dtype,
            [Value::Global(Global::Dtype(dtype))] => dtype,
            _ => return None,
        };
        let shape = self.items(shape)?;
        let strides = self.items(strides)?;
        if shape.len() != strides.len() || shape.len() > MOST_DIMENSIONS {
            return None;
        }
        let axis = |(&len, &stride)| Some(Axis { len: count(len)?, stride: count(stride)? });
        let axes = shape.iter().zip(strides).map(axis).collect::<Option<_>>()?;
        Some(PickledTensor { storage_key: storage.key, dtype, offset: count(offset)?, axes })
    }
}

fn count(value: Value) -> Option<usize> {
    let Value::Int(number) = value else { return None };
    number.try_into().ok()
}
