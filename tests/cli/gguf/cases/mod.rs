//! The jobs for which llama-quantize's output is on record, and the means to run them.

mod options;
mod table;

use std::sync::LazyLock;

use super::fixtures::file::Gguf;
use super::fixtures::folder_with;
use super::fixtures::models::FFN_UP;
use super::llama_cpp::LlamaCpp;
use crate::support::digests::Digests;
use crate::support::run::Run;
use crate::support::scratch::Scratch;
use options::Options;
use table::{Model, TABLE};

pub static DIGESTS: LazyLock<Digests> =
    LazyLock::new(|| Digests::load("tests/cli/gguf/digests/cases.sha256"));

pub struct Case {
    /// `model/Options/TYPE`.
    pub name: String,
    model: Model,
    options: Options,
    file_type: &'static str,
}

impl Case {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().flat_map(|&(model_name, model, jobs)| {
            jobs.iter().flat_map(move |&(options, file_types)| {
                file_types.split(' ').map(move |file_type| {
                    let name = format!("{model_name}/{options}/{file_type}");
                    Self { name, model, options, file_type }
                })
            })
        })
    }

    pub fn named(name: &str) -> Self {
        Self::all().find(|case| case.name == name).expect(name)
    }

    fn prepare(&self) -> (Scratch, String) {
        let model = (self.model)();
        let scratch = folder_with(&model);
        let flags = self.options.prepare(&scratch, &model);
        (scratch, flags)
    }

    pub fn run_peer(&self, llama: &LlamaCpp) -> Vec<u8> {
        let (scratch, flags) = self.prepare();
        llama.quantize(&scratch, &flags, "model.gguf", self.file_type)
    }

    /// Runs requant. If its output is not the peer's, the error says how.
    pub fn check(&self, extra_flags: &str) -> Result<(Run, Vec<u8>), String> {
        let Self { name, file_type, .. } = self;
        let (scratch, flags) = self.prepare();
        let run =
            scratch.requant(&format!("{flags} model.gguf out.gguf {file_type} {extra_flags}"));
        if run.code() != Some(0) {
            return Err(format!("{name}: {run}"));
        }
        let output = scratch.read("out.gguf");
        if DIGESTS.matches(name, &output) {
            return Ok((run, output));
        }
        let how = match LlamaCpp::installed() {
            None => "the digest differs; tests/run can tell where".to_owned(),
            Some(llama) => Gguf::parse(&output)
                .difference(&Gguf::parse(&self.run_peer(&llama)))
                .unwrap_or_else(|| "the peer agrees, so the digest is stale".to_owned()),
        };
        Err(format!("{name}: {how}"))
    }

    #[track_caller]
    pub fn assert_same_bytes(&self, extra_flags: &str) -> (Run, Vec<u8>) {
        self.check(extra_flags).unwrap_or_else(|difference| panic!("{difference}"))
    }
}

/// llama-quantize's output for a case, had without it: requant writes it and the digest vouches.
pub fn peer_output(case: &str) -> Vec<u8> {
    Case::named(case).assert_same_bytes("--backend cpu").1
}

/// The blocks that llama-quantize makes of [`FFN_UP`] in the ordinary model, by tensor type.
///
/// Without an imatrix a block depends on its own weights alone, so these are the right bytes for
/// the same weights in any shape and under any name.
pub fn peer_blocks(tensor_type: &str) -> Vec<u8> {
    let file_type = match tensor_type {
        "Q3_K" => "Q3_K_S",
        "Q4_K" => "Q4_K_M",
        "Q5_K" => "Q5_K_M",
        same => same,
    };
    let tensor = Gguf::parse(&peer_output(&format!("ordinary/Plain/{file_type}"))).remove(FFN_UP);
    assert_eq!(tensor.dtype.name, tensor_type);
    tensor.data
}
