//! The programs of llama.cpp build 9222.

use std::path::PathBuf;

use super::fixtures::file::Gguf;
use crate::support::needs;
use crate::support::run::Run;
use crate::support::scratch::Scratch;

pub struct LlamaCpp(PathBuf);

impl LlamaCpp {
    /// For a test that can do without.
    pub fn installed() -> Option<Self> {
        needs::installed("REQUANT_LLAMA_BIN").map(Self)
    }

    pub fn or_skip() -> Option<Self> {
        Self::installed()
            .or_else(|| needs::skip("tests that need llama.cpp (tests/run sets REQUANT_LLAMA_BIN)"))
    }

    /// For a test that compares bytes. Builds for other processors fuse multiplications with
    /// additions, and so round differently.
    pub fn reference_build_or_skip() -> Option<Self> {
        if cfg!(target_arch = "x86_64") {
            Self::or_skip()
        } else {
            needs::skip("tests that need the bytes of llama.cpp's x86-64 build")
        }
    }

    pub fn run(&self, scratch: &Scratch, program: &str, arguments: &str) -> Run {
        Run::of(&mut scratch.command(self.0.join(program), arguments))
    }

    /// The file that `llama-quantize` makes of `input`.
    pub fn quantize(
        &self,
        scratch: &Scratch,
        flags: &str,
        input: &str,
        file_type: &str,
    ) -> Vec<u8> {
        let arguments = format!("{flags} {input} peer.gguf {file_type} 1");
        self.run(scratch, "llama-quantize", &arguments).succeeds();
        scratch.read("peer.gguf")
    }

    /// The name and type of each tensor that `llama-quantize` would make of `model.gguf`.
    pub fn plan(&self, scratch: &Scratch, flags: &str, file_type: &str) -> Vec<(String, String)> {
        let arguments = format!("--dry-run {flags} model.gguf {file_type}");
        let run = self.run(scratch, "llama-quantize", &arguments);
        run.succeeds().stderr.lines().filter_map(planned_tensor).collect()
    }

    /// `input` with its matrices decoded to F32.
    pub fn decode(&self, scratch: &Scratch, input: &str) -> Gguf {
        Gguf::parse(&self.quantize(scratch, "--allow-requantize", input, "F32"))
    }

    /// The prompt, and the likeliest `tokens` after it.
    pub fn complete(&self, scratch: &Scratch, model: &str, prompt: &str, tokens: usize) -> String {
        // Not `llama-completion`, which on a busy machine exits before all of its text is printed.
        let run = self.run(scratch, "llama-simple", &format!("-m {model} -n {tokens} {prompt}"));
        run.succeeds().stdout.trim().trim_start_matches("<s>").to_owned()
    }

    /// Writes the importance matrix of `model` over the file `text`.
    pub fn collect_imatrix(&self, scratch: &Scratch, model: &str, text: &str, output: &str) {
        let arguments = format!("-m {model} -f {text} -o {output} -c 64 -t 1");
        self.run(scratch, "llama-imatrix", &arguments).succeeds();
    }
}

/// Reads `[ 1/ 21] NAME - [SHAPE], type = bf16, size = ... (q5_K)`. The line of a tensor that keeps
/// its type ends after the size.
fn planned_tensor(line: &str) -> Option<(String, String)> {
    let name = line.strip_prefix('[')?.split_once("] ")?.1.split(' ').next()?;
    let source = line.split_once("type =")?.1.split(',').next()?;
    let target = line.strip_suffix(')').and_then(|line| line.rsplit('(').next());
    Some((name.to_owned(), target.unwrap_or(source).trim().to_uppercase()))
}
