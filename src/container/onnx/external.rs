//! Finds the files that hold a model's external data.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::sync::Arc;

use super::Span;
use crate::container::Problem;
use crate::io::Source;
use crate::io::hub_cache::is_inside_or_blob;

/// The `external_data` entries of a tensor.
#[derive(Default)]
pub struct Reference {
    pub location: String,
    pub offset: Option<String>,
    pub length: Option<String>,
}

pub struct DataFiles<'a> {
    model: &'a Path,
    opened: BTreeMap<String, Arc<Source>>,
}

impl<'a> DataFiles<'a> {
    pub fn new(model: &'a Path) -> Self {
        Self { model, opened: BTreeMap::new() }
    }

    /// `needed` is the size that the tensor's shape calls for, if its type is known.
    pub fn resolve(
        &mut self,
        reference: &Reference,
        needed: Option<usize>,
    ) -> Result<Span, Problem> {
        let location = &reference.location;
        if !self.opened.contains_key(location) {
            self.opened.insert(location.clone(), Arc::new(self.open(location)?));
        }
        let source = self.opened[location].clone();
        let number = |text: &Option<String>| {
            let parse = |text: &String| {
                text.parse().map_err(|_| format!("has '{text}' for an offset or a length"))
            };
            text.as_ref().map(parse).transpose()
        };
        let start: usize = number(&reference.offset)?.unwrap_or(0);
        let len = number(&reference.length)?
            .or(needed)
            .ok_or("has no length, and a type of unknown size")?;
        if needed.is_some_and(|needed| needed != len) {
            return Err(format!("is {len} bytes long, which does not match its shape"));
        }
        match start.checked_add(len).filter(|&end| end <= source.len()) {
            Some(end) => Ok(Span { source, range: start..end }),
            None => Err(format!(
                "runs past the end of '{location}', which is truncated; download it again"
            )),
        }
    }

    fn open(&self, location: &str) -> Result<Source, Problem> {
        let outside = || format!("is at '{location}', outside the model's folder");
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(stays_inside) {
            return Err(outside());
        }
        let unreadable = |error| format!("should be in '{location}' beside the model: {error}");
        let named_model = std::path::absolute(self.model).map_err(unreadable)?;
        let path = named_model.with_file_name("").join(location);
        let real_path = path.canonicalize().map_err(unreadable)?;
        let real_folder = named_model.with_file_name("").canonicalize().map_err(unreadable)?;
        // If the model is a link, its data may lie beside the file that the link leads to.
        let folder_of_real_model =
            self.model.canonicalize().map_err(unreadable)?.with_file_name("");
        let is_inside = is_inside_or_blob(&real_folder, &real_path)
            || real_path.starts_with(folder_of_real_model);
        if !is_inside {
            return Err(outside());
        }
        Source::open(&path).map_err(|error| format!("is unusable: {error}"))
    }

    pub fn sources(&self) -> Vec<Arc<Source>> {
        self.opened.values().cloned().collect()
    }
}
