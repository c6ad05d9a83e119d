//! The flags of a case, and the files that they name.

use std::fmt;

use crate::gguf::fixtures::file::Gguf;
use crate::gguf::fixtures::imatrix::{Entry, Imatrix};
use crate::support::scratch::Scratch;
use Options::*;

#[derive(Clone, Copy, Debug)]
pub enum Options {
    Plain,
    Pure,
    WithImatrix,
    PureWithImatrix,
    LegacyImatrix,
    /// No call counts and no trailer.
    BareLegacyImatrix,
    /// Lacks some entries, and has some that are unusual or of no use.
    PartialImatrix,
    /// Longer than the output's metadata keeps.
    LongImatrixPath,
    Flags(&'static str),
    FlagsWithImatrix(&'static str),
    /// The contents of the file for `--tensor-type-file`.
    TypeFile(&'static str),
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Flags(flags) => f.write_str(flags),
            FlagsWithImatrix(flags) => write!(f, "WithImatrix {flags}"),
            TypeFile(_) => f.write_str("TypeFile"),
            _ => write!(f, "{self:?}"),
        }
    }
}

impl Options {
    /// Writes any file that the flags name, and returns the flags. Paths are relative, since the
    /// output records that of the imatrix.
    pub fn prepare(self, scratch: &Scratch, model: &Gguf) -> String {
        let gguf = |imatrix: Imatrix, name: &str| {
            imatrix.write_gguf(&scratch.path(name));
            format!("--imatrix {name}")
        };
        let legacy = |imatrix: Imatrix| {
            imatrix.write_legacy(&scratch.path("imatrix.dat"));
            "--imatrix imatrix.dat".to_owned()
        };
        let whole = || Imatrix::for_model(model);
        match self {
            Plain => String::new(),
            Pure => "--pure".to_owned(),
            WithImatrix => gguf(whole(), "imatrix.gguf"),
            PureWithImatrix => gguf(whole(), "imatrix.gguf") + " --pure",
            LegacyImatrix => legacy(whole()),
            BareLegacyImatrix => legacy(Imatrix { chunks: 0, datasets: Vec::new(), ..whole() }),
            LongImatrixPath => gguf(whole(), &"long".repeat(35)),
            Flags(flags) => flags.to_owned(),
            FlagsWithImatrix(flags) => format!("{} {flags}", gguf(whole(), "imatrix.gguf")),
            TypeFile(text) => {
                scratch.write("types.txt", text);
                "--tensor-type-file types.txt".to_owned()
            }
            PartialImatrix => {
                let mut imatrix = whole();
                imatrix.entries.retain(|entry| entry.name.contains("attn"));
                imatrix.entries.extend([
                    Entry::random("output.weight", model.tensor("output.weight").shape[0], 1),
                    Entry::random("token_embd.weight", 100, 1),
                    Entry::random("blk.99.absent.weight", 32, 1),
                ]);
                // The content tells the format, whatever the name suggests.
                gguf(imatrix, "imatrix.dat")
            }
        }
    }
}
