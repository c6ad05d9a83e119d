use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Model, Options};
use crate::engine::Hardware;
use crate::io::hollow::{self, Hollow};

struct StandIn(PathBuf);

impl Hollow for StandIn {
    fn path(&self) -> &Path {
        &self.0
    }

    fn fill_if_small(&self, _: Range<usize>) {}

    fn note_read(&self, _: Range<usize>) {}
}

#[test]
fn the_plan_of_a_preview_is_never_run() {
    let folder = tempfile::tempdir().unwrap();
    let input = folder.path().join("in.gguf");
    let output = folder.path().join("out.gguf");
    std::fs::copy("samples/tiny-llama-bf16.gguf", &input).unwrap();
    let stand_in: Arc<dyn Hollow> = Arc::new(StandIn(input.canonicalize().unwrap()));
    hollow::register(Arc::downgrade(&stand_in));
    let model = Model::open(&input).unwrap();
    let plan = model.plan("Q8_0", Some(&output), &Options::default()).unwrap();
    let error = plan.run(&Hardware::default(), |_| ControlFlow::Continue(())).err().unwrap();
    assert!(error.to_string().contains("a preview has no weights"));
    assert!(!output.exists());
}
