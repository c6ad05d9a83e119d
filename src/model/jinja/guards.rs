//! Limits the size of the values that a template makes.
//!
//! minijinja charges fuel for a list by its length alone, but comparing, printing or dropping a
//! list recurses through all that it holds. So each `[a, a]` doubles the work at a constant cost in
//! fuel, and a namespace that holds itself overflows the stack. Here every value is charged by its
//! whole size whenever it is made or looked up, and a value that is put into another is copied
//! first.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

/// The names of the guard filters. They are not valid identifiers, so no template can use them.
const MEASURE: &str = "<measure>";
const COPY: &str = "<copy>";

const DEEPEST_VALUE: usize = 16;

/// The size limit of a value, in items. A string counts as one more item for each 64 bytes.
const LARGEST_VALUE: usize = 10_000;
const ALL_VALUES: usize = 200_000;

/// Adds the guards to a compiled template. Each guarded instruction is replaced by a jump to the
/// end, where it runs with its guard and jumps back, so that no other jump's target moves.
pub fn insert(instructions: &mut Instructions) {
    const UNCACHED: u8 = u8::MAX;
    let filter = |name| Instruction::ApplyFilter(name, Some(1), UNCACHED);
    let len = instructions.add(Instruction::Jump(u32::MAX));
    let mut end = len + 1;
    for index in 0..len {
        let Some(slot) = instructions.get_mut(index) else { break };
        let original = mem::replace(slot, Instruction::Jump(end));
        let guarded = match original {
            // These values are measured but not copied, because a namespace has to stay the same
            // object.
            Instruction::Lookup(_) | Instruction::CallFunction("namespace", _) => {
                vec![original, filter(MEASURE)]
            }
            // On the stack, the value to be set lies under the namespace.
            Instruction::SetAttr(_) => {
                vec![Instruction::Swap, filter(COPY), Instruction::Swap, original]
            }
            Instruction::BuildList(_)
            | Instruction::BuildTuple(_)
            | Instruction::BuildMap(_)
            | Instruction::Add
            | Instruction::Mul
            | Instruction::Slice
            | Instruction::ApplyFilter(..)
            | Instruction::CallFunction(..)
            | Instruction::CallMethod(..)
            | Instruction::CallObject(_) => vec![original, filter(COPY)],
            _ => {
                *slot = original;
                continue;
            }
        };
        for instruction in guarded {
            instructions.add(instruction);
        }
        end = instructions.add(Instruction::Jump(index + 1)) + 1;
    }
}

/// Adds the two guard filters. They share one budget, so an environment serves only one rendering.
pub fn add_filters(environment: &mut Environment) {
    let spent = Arc::new(AtomicUsize::new(0));
    for name in [MEASURE, COPY] {
        let spent = spent.clone();
        environment.add_filter(name, move |value: &Value| {
            let mut size = 0;
            let copy = plain_copy(value, 0, &mut size)?;
            if spent.fetch_add(size, Relaxed) > ALL_VALUES {
                return Err(Error::from(ErrorKind::OutOfFuel));
            }
            Ok(if name == COPY { copy } else { value.clone() })
        });
    }
}

/// Copies a value deeply, with plain lists and mappings in place of namespaces, loops and lazy
/// views.
fn plain_copy(value: &Value, depth: usize, size: &mut usize) -> Result<Value, Error> {
    *size += 1 + value.as_str().map_or(0, |text| text.len() / 64);
    if *size > LARGEST_VALUE || depth > DEEPEST_VALUE {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is too large or too deep"));
    }
    let mut copy = |item: &Value| plain_copy(item, depth + 1, size);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<_> =
                value.try_iter()?.map(|item| copy(&item)).collect::<Result<_, _>>()?;
            let is_tuple = value.downcast_object_ref::<Tuple>().is_some();
            Ok(if is_tuple { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let mut pairs = Vec::new();
            for (key, item) in
                value.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten()
            {
                pairs.push((copy(&key)?, copy(&item)?));
            }
            Ok(Value::from_pairs(pairs))
        }
        _ => Ok(value.clone()),
    }
}
