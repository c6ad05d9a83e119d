//! What a tower's blueprint is drawn from: its configs, and the text model that it feeds.

use serde_json::{Value, json};

use super::names::name_in_tower;
use super::processor::Processor;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::model::config::Config;
use crate::model::families::GELU;
use crate::model::vocabulary::Vocabulary;
use crate::tensor::Matrix;

/// The limit on any size. It is far above any tower's, and keeps products of sizes from overflowing.
const LARGEST_SIZE: usize = 1 << 16;

const MOST_BLOCKS: usize = 512;

pub struct Settings<'a> {
    pub checkpoint: &'a Checkpoint,
    /// `vision_config`
    pub vision: Config<'a>,
    pub processor: &'a Processor,
    pub text_model: TextModel<'a>,
}

#[derive(Clone, Copy)]
pub struct TextModel<'a> {
    pub embedding: &'a Matrix,
    pub vocabulary: &'a Vocabulary,
}

/// The sizes that every tower has.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// `hidden_size`
    pub width: usize,
    /// `intermediate_size`
    pub ffn: usize,
    pub blocks: usize,
    pub heads: usize,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The `hidden_size` of the text model.
    pub text_width: usize,
}

impl Sizes {
    pub fn head_len(self) -> usize {
        self.width / self.heads
    }

    /// The length of `side` × `side` patches that are joined into one token.
    pub fn merged(self, side: usize) -> usize {
        self.width * side * side
    }

    /// Early mmproj files had the names of up and down exchanged. mtmd tells them by the shape of
    /// down, and exchanges the two again.
    pub fn check_up_differs_from_down(self) -> Result<(), Problem> {
        if self.ffn == self.width {
            return Err("its intermediate_size equals its hidden_size, for which llama.cpp would exchange the FFN's two matrices".into());
        }
        Ok(())
    }
}

impl Settings<'_> {
    /// The top level of config.json, which has the settings of the projector.
    pub fn outer(&self, defaults: Value) -> Config<'_> {
        Config::new(self.checkpoint, defaults)
    }

    pub fn sizes(&self) -> Result<Sizes, Problem> {
        // Qwen and GLM have names of their own for two sizes.
        let either = |own, usual| {
            let key = if self.vision.get::<usize>(own)?.is_some() { own } else { usual };
            size(&self.vision, key)
        };
        let sizes = Sizes {
            width: size(&self.vision, "hidden_size")?,
            ffn: size(&self.vision, "intermediate_size")?,
            blocks: either("depth", "num_hidden_layers")?,
            heads: either("num_heads", "num_attention_heads")?,
            patch: size(&self.vision, "patch_size")?,
            text_width: self.text_model.embedding.columns,
        };
        let Sizes { width, blocks, heads, .. } = sizes;
        if blocks > MOST_BLOCKS {
            return Err(format!("it has {blocks} blocks, and the limit is {MOST_BLOCKS}"));
        }
        if !width.is_multiple_of(heads) {
            return Err(format!(
                "its hidden_size ({width}) is not a multiple of its {heads} heads"
            ));
        }
        Ok(sizes)
    }

    /// Refuses a tower whose 2-D RoPE is not the one that mtmd has built in.
    pub fn check_rope(&self, sizes: Sizes, base: f64) -> Result<(), Problem> {
        let stated = self.vision.rope_setting("rope_theta")?.unwrap_or(base);
        if stated != base {
            return Err(format!("its rope_theta is {stated}, where llama.cpp hard-codes {base}"));
        }
        // Half of a head's pairs turn with the row, and half with the column.
        if !sizes.head_len().is_multiple_of(4) {
            return Err(format!("its heads of {} do not suit a 2-D RoPE", sizes.head_len()));
        }
        Ok(())
    }

    /// For a tower that states the width of its output.
    pub fn check_out_hidden_size(&self, Sizes { text_width, .. }: Sizes) -> Result<(), Problem> {
        match self.vision.need::<usize>("out_hidden_size")? {
            width if width == text_width => Ok(()),
            width => Err(format!(
                "its out_hidden_size ({width}) is not the text model's hidden_size ({text_width})"
            )),
        }
    }

    /// Refuses a projector whose activation is not GELU, which mtmd has built in.
    pub fn check_projector_is_gelu(&self) -> Result<(), Problem> {
        self.outer(json!({})).check_built_in(json!({ "projector_hidden_act": GELU }))
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.tensors.iter().any(|tensor| name_in_tower(&tensor.name) == name)
    }
}

impl TextModel<'_> {
    pub fn id_of(self, token: &str) -> Result<usize, Problem> {
        let id = self.vocabulary.tokens.iter().position(|known| known.text == token);
        id.ok_or_else(|| format!("the text model has no token {token}, which marks an image"))
    }
}

pub fn size(config: &Config, key: &str) -> Result<usize, Problem> {
    match config.need(key)? {
        size @ 1..=LARGEST_SIZE => Ok(size),
        size => Err(format!("its {key} ({size}) is not from 1 to {LARGEST_SIZE}")),
    }
}

/// The side of a square grid that has as many cells as this setting says.
pub fn side(config: &Config, key: &str) -> Result<usize, Problem> {
    let cells = size(config, key)?;
    let side = cells.isqrt();
    if side * side == cells { Ok(side) } else { Err(format!("its {key} ({cells}) is no square")) }
}
