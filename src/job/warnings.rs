//! A plan's warnings. Each is said once, and names its outputs unless it is about all of them.

#[derive(Default)]
pub struct Warnings {
    entries: Vec<Entry>,
    /// How many models the plan has.
    models: usize,
    lines: Vec<String>,
}

struct Entry {
    text: String,
    /// The types of the models that it is about. Empty if it is about the whole job.
    types: Vec<String>,
}

impl Warnings {
    pub fn add(&mut self, warnings: impl IntoIterator<Item = String>) {
        for text in warnings {
            self.entry(text);
        }
        self.spell();
    }

    /// Call it once for each model, even if that has no warning.
    pub fn add_model(&mut self, type_name: &str, warnings: Vec<String>) {
        self.models += 1;
        for text in warnings {
            let types = &mut self.entry(text).types;
            if types.last().is_none_or(|last| last != type_name) {
                types.push(type_name.into());
            }
        }
        self.spell();
    }

    pub fn lines(&self) -> &[String] {
        &self.lines
    }

    fn entry(&mut self, text: String) -> &mut Entry {
        let index = self.entries.iter().position(|entry| entry.text == text).unwrap_or_else(|| {
            self.entries.push(Entry { text, types: Vec::new() });
            self.entries.len() - 1
        });
        &mut self.entries[index]
    }

    fn spell(&mut self) {
        let line = |Entry { text, types }: &Entry| {
            let needs_names = !types.is_empty() && types.len() < self.models;
            let has_names = types.iter().all(|name| text.split(' ').any(|word| word == name));
            if needs_names && !has_names {
                format!("{}: {text}", types.join(", "))
            } else {
                text.clone()
            }
        };
        self.lines = self.entries.iter().map(line).collect();
    }
}
