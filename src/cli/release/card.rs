//! The model card: a README with the hub's front matter, the table of files, and how to run them.

use std::path::Path;

use indicatif::HumanBytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use requant::{Agreement, Output, Provenance, Task};
use serde_json::json;

use super::files::file_name;
use super::shelf::{LeftOut, Measured};
use crate::chart::{self, ErrorAxis, Point};
use crate::markup::{markdown_table, markdown_text};
use crate::ranking::{figures, method, name_of_loss};
use crate::run_command::{self, most_usual, shell_line};
use crate::terminal::Column::{Left, Right};
use crate::terminal::printable;

pub const CHART: &str = "quality.svg";

const UNSAFE_IN_LINK: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub struct Card<'a> {
    pub name: &'a str,
    /// Its `repository` is the base model.
    pub source: &'a Provenance,
    /// Where the release will be.
    pub repository: Option<&'a str>,
    /// Never empty, and the largest comes first.
    pub models: &'a [Measured],
    /// The models and their companions.
    pub outputs: &'a [Output],
    pub left_out: &'a [LeftOut],
    pub imatrix: Option<&'a Path>,
    /// What the models were measured on, if not on the built-in text.
    pub text: Option<&'a Path>,
    pub has_modelfile: bool,
    pub has_adapters: bool,
    pub is_requantized: bool,
}

impl Card<'_> {
    pub fn lines(&self) -> Vec<String> {
        let sections = [self.front_matter(), self.introduction(), self.files(), self.running()];
        [sections.join(&String::new()), vec![String::new()]].concat()
    }

    pub fn chart(&self) -> String {
        let point = |model: &Measured| Point {
            label: model.output.type_name.clone(),
            bytes: model.output.bytes,
            error: model.agreement.loss(),
        };
        let points = Vec::from_iter(self.models.iter().map(point));
        chart::render_file(&points, ErrorAxis::Logarithmic, &self.chart_title())
    }

    fn chart_title(&self) -> String {
        format!("Size against {}", name_of_loss(&self.models[0].agreement))
    }

    /// Each value is written as JSON, which is YAML too.
    fn front_matter(&self) -> Vec<String> {
        let Provenance { repository, licenses, license_name, license_link, languages, .. } =
            self.source;
        let text = |text: &String| json!(printable(text).replace(['\u{2028}', '\u{2029}'], " "));
        let list = |texts: &[String]| json!(Vec::from_iter(texts.iter().map(text)));
        let has_vision = self.outputs.iter().any(|output| output.companion == Some("mmproj"));
        let pipeline = match self.models[0].agreement {
            Agreement::Predictions(_) if has_vision => "image-text-to-text",
            Agreement::Predictions(_) => "text-generation",
            Agreement::Embeddings(_) => "feature-extraction",
            Agreement::Rankings(_) => "text-ranking",
        };
        let mut tags = Vec::new();
        for model in self.models {
            let tag = model.output.layout.unwrap_or("gguf");
            if !tags.contains(&tag) {
                tags.push(tag);
            }
        }
        tags.extend(self.imatrix.map(|_| "imatrix"));
        tags.push("quantized");

        let license = match &licenses[..] {
            [] => None,
            [license] => Some(text(license)),
            several => Some(list(several)),
        };
        let fields = [
            ("license", license),
            ("license_name", license_name.as_ref().map(text)),
            ("license_link", license_link.as_ref().map(text)),
            ("language", (!languages.is_empty()).then(|| list(languages))),
            ("pipeline_tag", Some(json!(pipeline))),
            ("tags", Some(json!(tags))),
            ("base_model", repository.as_ref().map(text)),
            ("base_model_relation", repository.as_ref().map(|_| json!("quantized"))),
        ];
        let fields =
            fields.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", value?)));
        ["---".into()].into_iter().chain(fields).chain(["---".into()]).collect()
    }

    fn introduction(&self) -> Vec<String> {
        let name = markdown_text(self.name);
        let source = match &self.source.repository {
            Some(id) => format!("[{}](https://huggingface.co/{id})", markdown_text(id)),
            None => name.clone(),
        };
        let version = env!("CARGO_PKG_VERSION");
        let mut text = format!("This is {source}, quantized by requant {version}.");
        if self.has_adapters {
            text +=
                " An adapter was merged in first, and the figures are against the merged model.";
        }
        if self.is_requantized {
            text += " The source was quantized already, and the figures leave that loss out.";
        }
        let mut calibrated = self.models.iter().filter_map(|model| model.output.calibration_tokens);
        if let Some(tokens) = calibrated.next() {
            text += &format!(" The types that take calibration had {tokens} tokens of it.");
        } else if self.imatrix.is_some() {
            text += " The types that take an importance matrix had one.";
        }
        vec![format!("# {name}, quantized"), String::new(), text]
    }

    fn files(&self) -> Vec<String> {
        let agreement = &self.models[0].agreement;
        let mut columns = vec![Left("type"), Right("size"), Right("bits")];
        columns.extend(figures(agreement).map(|(heading, _)| Right(heading)));
        let row = |Measured { output, agreement }: &Measured| {
            let mut cells = vec![
                link(&output.type_name, &output.path),
                HumanBytes(output.bytes).to_string(),
                format!("{:.2}", output.bits_per_weight),
            ];
            cells.extend(figures(agreement).map(|(_, cell)| cell));
            cells
        };

        let mut paragraphs = vec![
            vec!["## Files".into()],
            markdown_table(&columns, self.models.iter().map(row).collect()),
            vec![method(agreement, self.text)],
            vec![format!("![{}]({CHART})", self.chart_title())],
        ];
        let mut remarks = Vec::new();
        for output in self.outputs {
            if let Some(memory) = output.run_memory {
                let bytes = HumanBytes(output.bytes + memory.bytes());
                let context = memory.context;
                remarks.push(format!("- auto runs in {bytes} with {context} tokens of context."));
            }
            let file = link(&file_name(&output.path), &output.path);
            match output.companion {
                Some("mmproj") => remarks.push(format!("- {file} lets each GGUF file see images.")),
                Some(_) => {
                    remarks.push(format!("- {file} drafts tokens for speculative decoding."))
                }
                None => {}
            }
        }
        if let Some(path) =
            self.imatrix.filter(|path| path.parent() == self.outputs[0].path.parent())
        {
            remarks.push(format!("- {} is the importance matrix.", link(&file_name(path), path)));
        }
        for LeftOut { type_name, reason } in self.left_out {
            remarks.push(markdown_text(&format!("- {type_name} is left out: it is {reason}.")));
        }
        paragraphs.extend((!remarks.is_empty()).then_some(remarks));
        paragraphs.join(&String::new())
    }

    fn running(&self) -> Vec<String> {
        let mut layouts = Vec::from_iter(self.models.iter().map(|model| model.output.layout));
        layouts.sort();
        layouts.dedup();
        let mut commands = Vec::new();
        for layout in layouts {
            let of_layout = self.outputs.iter().filter(|output| output.layout == layout);
            let of_layout = Vec::from_iter(of_layout.cloned());
            commands.extend(most_usual(&of_layout).map(|model| self.commands(model)));
        }
        if self.has_modelfile {
            let words = ["ollama", "create", &tag_for_ollama(self.name), "-f", "Modelfile"];
            commands.push(vec![words.map(String::from).into()]);
        }

        let lines: Vec<_> =
            commands.iter().flatten().filter_map(|words| shell_line(words)).collect();
        // A fence is closed only by one that is at least as long.
        let backticks = lines.iter().map(|line| line.matches('`').count()).max();
        let fence = "`".repeat(3.max(backticks.unwrap_or(0) + 1));
        let start = vec!["## Running".into(), String::new(), format!("{fence}sh")];
        [start, lines, vec![fence]].concat()
    }

    /// The first runs the model from the hub, or fetches it, if the repository is known.
    fn commands(&self, model: &Output) -> Vec<Vec<String>> {
        let mut commands = Vec::new();
        if let Some(repository) = self.repository {
            let tagged = format!("{repository}:{}", model.type_name);
            let files = format!("{}/*", file_name(&model.path));
            let words: &[&str] = match model.task {
                _ if model.layout.is_some() => {
                    &["hf", "download", repository, "--include", &files, "--local-dir", "."]
                }
                Some(Task::Embedding) => &["llama-server", "-hf", &tagged, "--embedding"],
                Some(Task::Reranking) => &["llama-server", "-hf", &tagged, "--reranking"],
                _ => &["llama-server", "-hf", &tagged],
            };
            let mut words = Vec::from_iter(words.iter().map(|&word| word.into()));
            if let Some(memory) = model.run_memory {
                words.extend(["-c".into(), memory.context.to_string(), "-np".into(), "1".into()]);
            }
            commands.push(words);
        }
        commands.extend(run_command::words(model, self.outputs, file_name));
        commands
    }
}

fn link(label: &str, path: &Path) -> String {
    format!("[{}]({})", markdown_text(label), link_target(path))
}

pub fn link_target(path: &Path) -> String {
    utf8_percent_encode(&file_name(path), UNSAFE_IN_LINK).to_string()
}

/// The model's name with only the characters that the hub and Ollama allow.
pub fn plain_name(name: &str) -> String {
    let is_allowed =
        |letter: char| letter.is_ascii_alphanumeric() || letter == '_' || letter == '.';
    let words = name.split(|letter| !is_allowed(letter)).map(|word| word.trim_matches('.'));
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    if name.is_empty() { "model".into() } else { name }
}

fn tag_for_ollama(name: &str) -> String {
    plain_name(name).to_lowercase()
}
