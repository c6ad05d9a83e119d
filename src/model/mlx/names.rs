//! Turns transformers' name for a tensor into mlx-lm's, and back.

use super::classes::MlxClass;
use crate::model::names::bare_name;

const EXPERTS: &str = ".experts.";

/// Where mlx-lm keeps a tensor.
pub struct MlxName {
    pub tensor: String,
    /// Which of the tensor's matrices it is, if the tensor is a stack of experts.
    pub expert: Option<usize>,
}

impl MlxName {
    /// The name without its last part, such as `weight`.
    pub fn module(&self) -> &str {
        self.tensor.rsplit_once('.').map_or("", |(module, _)| module)
    }
}

impl MlxClass {
    /// `name` is that of a tensor whose experts are apart.
    pub fn name_of(self, name: &str) -> MlxName {
        // With a dot in front, every part of the name lies between two dots.
        let mut dotted = format!(".{}", bare_name(name));
        for (other, usual) in self.text.spellings {
            dotted = dotted.replace(other, usual);
        }
        let mut expert = None;
        if let Some((block, rest)) = dotted.split_once(EXPERTS)
            && let Some((number, projection)) = rest.split_once('.')
            && let Ok(number) = number.parse()
        {
            expert = Some(number);
            dotted = format!("{block}.{}.{projection}", self.text.stack);
        }
        for (in_transformers, in_mlx) in self.text.renames {
            dotted = dotted.replace(in_transformers, in_mlx);
        }
        let is_head = [".lm_head.", ".embed_out."].iter().any(|head| dotted.starts_with(head));
        let prefix = if is_head { self.text.head_prefix } else { self.text.prefix };
        let wrapper = if self.wrapper.is_some() { "language_model." } else { "" };
        MlxName { tensor: format!("{wrapper}{prefix}{}", &dotted[1..]), expert }
    }

    pub(super) fn is_stack_of_experts(self, name: &str) -> bool {
        name.contains(&format!(".{}.", self.text.stack))
    }

    /// The inverse of [`Self::name_of`], apart from the wrappers at the start.
    pub(super) fn name_in_transformers(self, name: &str, expert: Option<usize>) -> String {
        let mut name = name.to_owned();
        for (in_transformers, in_mlx) in self.text.renames {
            name = name.replace(in_mlx, in_transformers);
        }
        match expert {
            Some(expert) => {
                name.replace(&format!(".{}.", self.text.stack), &format!("{EXPERTS}{expert}."))
            }
            None => name,
        }
    }
}
