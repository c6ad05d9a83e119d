//! Turns a finished model into files, and tells each task where its results go.

use std::path::Path;

use super::store::Store;
use crate::container::onnx::{Fill, OnnxModel, lay_out};
use crate::engine::{Destination, Task, Work};
use crate::error::{Error, Result};
use crate::io::{OutputFile, check_stays_in_its_folder, check_takes_several_files};
use crate::recipe::onnx::Variant;

const LARGEST_PROTOBUF: usize = i32::MAX as usize;

pub fn work(model: OnnxModel, store: &Store, path: &Path, variant: &Variant) -> Result<Work> {
    let refuse = |problem: &str| Error::write(path)(std::io::Error::other(problem));
    let inline = (!variant.options.external_data)
        .then(|| lay_out(&model, None).0)
        .filter(|splice| splice.len <= LARGEST_PROTOBUF);
    let splices = if let Some(splice) = inline {
        vec![(path.to_path_buf(), splice)]
    } else {
        check_takes_several_files(path)?;
        check_stays_in_its_folder(path)?;
        let mut data_path = path.to_path_buf();
        data_path.as_mut_os_string().push(if variant.web_suffix.is_some() {
            "_data"
        } else {
            ".data"
        });
        let data_name = data_path.file_name().and_then(|name| name.to_str());
        let (splice, data) =
            lay_out(&model, Some(data_name.ok_or_else(|| refuse("ONNX needs its name in UTF-8"))?));
        if splice.len > LARGEST_PROTOBUF {
            return Err(refuse(
                "the graph exceeds protobuf's limit of 2 GiB even without its weights",
            ));
        }
        vec![(data_path, data), (path.into(), splice)]
    };

    let planned_count = model.graph.initializers.len();
    drop(model);
    let mut files = Vec::new();
    let mut copies = Vec::new();
    let mut places = vec![None; planned_count];
    for (file, (path, splice)) in splices.into_iter().enumerate() {
        let literals = splice.literals();
        for (range, fill) in splice.holes {
            let destination = Destination { file, offset: range.start as u64 };
            match fill {
                Fill::Planned(index) => places[index] = Some(destination),
                Fill::Copy(span) => copies.push(Task::copy(String::new(), *span, destination)),
                Fill::Zeros => {}
            }
        }
        files.push(OutputFile { literals, ..OutputFile::new(path, splice.len as u64, Vec::new()) });
    }

    let mut tasks = store.tasks(|index| places[index]);
    tasks.extend(copies);
    Ok(Work { files, tasks, ..Work::default() })
}
