//! The special tokens and the chat templates of a checkpoint, which several of its files give.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::pre_tokenizer::steps_of;
use super::{SpecialTokens, Vocabulary};
use crate::container::checkpoint::json;
use crate::container::checkpoint::setting::Object;
use crate::error::Result;
use crate::io::read_text;

const LARGEST_TEMPLATE: usize = 16 << 20;

impl Vocabulary {
    /// `config` is the model's, and `post_processor` that of its tokenizer.json.
    pub(super) fn read_settings(
        &mut self,
        folder: &Path,
        config: &Object,
        post_processor: &Value,
    ) -> Result<()> {
        let mut settings = Object::new();
        for name in ["special_tokens_map.json", "tokenizer_config.json"] {
            settings.extend(
                self.find(folder, name).map(|it| json::read(&it)).transpose()?.unwrap_or_default(),
            );
        }
        let settings = Value::from(settings);
        self.special = self.special_tokens(&settings, config, post_processor);

        // One text, or a list of named ones. As in transformers, a file of its own wins.
        let listed = settings["chat_template"].as_array().into_iter().flatten();
        let named = listed.map(|it| (json::text(&it["name"]), json::text(&it["template"])));
        for (name, text) in named.chain([(Some("default"), json::text(&settings["chat_template"]))])
        {
            self.chat_templates
                .extend(name.zip(text).map(|(name, text)| (name.into(), text.into())));
        }
        if let Some(path) = self.find(folder, "chat_template.jinja") {
            let text = read_text(&path, LARGEST_TEMPLATE)?.replace("\r\n", "\n");
            self.chat_templates.insert("default".into(), text);
        }
        Ok(())
    }

    /// The path of a file that the folder has, which from now on counts as an input.
    fn find(&mut self, folder: &Path, name: &str) -> Option<PathBuf> {
        let path = Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())?;
        self.files.push(path.clone());
        Some(path)
    }

    fn special_tokens(
        &self,
        settings: &Value,
        config: &Object,
        post_processor: &Value,
    ) -> SpecialTokens {
        let id_of = |text: &str| self.tokens.iter().position(|(token, _)| token == text);
        let named = |kind: &str| {
            let token = &settings[format!("{kind}_token")];
            let by_text = json::text(token).or(json::text(&token["content"])).and_then(id_of);
            let ids = config.get(&format!("{kind}_token_id"));
            let by_id =
                ids.and_then(|ids| ids.get(0).unwrap_or(ids).as_u64()).map(|id| id as usize);
            by_text.or(by_id.filter(|&id| id < self.tokens.len()))
        };
        // The template for one text, such as [BOS, the text].
        let template =
            steps_of(post_processor).into_iter().find_map(|step| step["single"].as_array());
        let added = |item: Option<&Value>| id_of(item?["SpecialToken"]["id"].as_str()?);
        let first = template.and_then(|items| added(items.first()));
        let last = template.and_then(|items| added(items.last()));
        let (bos, eos) = (first.or(named("bos")), last.or(named("eos")));
        SpecialTokens {
            bos,
            eos,
            unknown: named("unk"),
            padding: named("pad"),
            adds_bos: bos.is_some()
                && settings["add_bos_token"].as_bool().unwrap_or(first.is_some()),
            adds_eos: eos.is_some()
                && settings["add_eos_token"].as_bool().unwrap_or(last.is_some()),
        }
    }
}
