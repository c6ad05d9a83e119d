//! The settings of a model's image processor, which says how pixels are scaled for the tower.

use std::path::PathBuf;

use super::entry::CHANNELS;
use crate::container::Problem;
use crate::container::checkpoint::json::{self, Json, Object};
use crate::container::checkpoint::setting::Setting;
use crate::container::checkpoint::{Checkpoint, check_is_inside};
use crate::error::Result;

/// The file of the whole processor. Since transformers 5 it holds the image processor's settings.
const PROCESSOR_CONFIG: &str = "processor_config.json";
const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";

/// The default one states nothing, and so leaves every setting to the tower.
#[derive(Default)]
pub struct Processor {
    settings: Object,
    /// The name of the file that has the settings.
    file_name: &'static str,
    /// The files that were read.
    pub files: Vec<PathBuf>,
}

/// A pixel from 0 to 1 becomes (pixel − mean) / std, in each channel.
#[derive(Clone, Copy)]
pub struct Normalization {
    pub mean: [f32; CHANNELS],
    pub std: [f32; CHANNELS],
}

impl Normalization {
    pub const NONE: Self = Self { mean: [0.0; CHANNELS], std: [1.0; CHANNELS] };
    pub const SIGLIP: Self = Self { mean: [0.5; CHANNELS], std: [0.5; CHANNELS] };
    pub const OPENAI_CLIP: Self = Self {
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    };
}

impl Processor {
    /// What is wrong with a folder for which [`read`](Self::read) finds nothing.
    pub fn absence() -> Problem {
        format!(
            "the folder has no {PREPROCESSOR_CONFIG}, and no {PROCESSOR_CONFIG} with an image_processor; copy those of the base model into it"
        )
    }

    /// Reads the settings from where transformers looks for them, in its order.
    pub fn read(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let mut files = Vec::new();
        for file_name in [PROCESSOR_CONFIG, PREPROCESSOR_CONFIG] {
            let Some(path) = checkpoint.side_file(file_name) else { continue };
            if let Some(folder) = path.parent() {
                check_is_inside(folder, &path)?;
            }
            let mut settings = Some(json::read(&path)?);
            files.push(path);
            if file_name == PROCESSOR_CONFIG {
                settings =
                    settings.and_then(|all| all.get("image_processor")?.as_object().cloned());
            }
            if let Some(settings) = settings {
                return Ok(Some(Self { settings, file_name, files }));
            }
        }
        Ok(None)
    }

    pub(super) fn normalization(&self, usual: Normalization) -> Result<Normalization, Problem> {
        let factor = self.get::<f64>("rescale_factor")?;
        if factor.is_some_and(|factor| (255.0 * factor - 1.0).abs() > 1e-4) {
            return Err(self.bad_setting("rescale_factor", "1/255, as in llama.cpp"));
        }
        if self.get("do_normalize")? == Some(false) {
            return Ok(Normalization::NONE);
        }
        let mean = self.by_channel("image_mean")?.unwrap_or(usual.mean);
        let std = self.by_channel("image_std")?.unwrap_or(usual.std);
        if std.iter().any(|&std| std <= 0.0) {
            return Err(self.bad_setting("image_std", "positive"));
        }
        Ok(Normalization { mean, std })
    }

    /// The longer side to which Idefics3's processor scales an image before it cuts it into tiles.
    /// None if it does not cut images.
    pub(super) fn longest_edge(&self) -> Result<Option<usize>, Problem> {
        const USUAL: usize = 4 * 364;
        if self.get("do_image_splitting")? == Some(false) {
            return Ok(None);
        }
        let Some(size) = self.get::<&Object>("size")? else { return Ok(Some(USUAL)) };
        match size.get("longest_edge").and_then(usize::from_json) {
            Some(pixels @ 1..=0xffff) => Ok(Some(pixels)),
            _ => Err(self.bad_setting("size", "an object with a longest_edge of 1 to 65535")),
        }
    }

    /// Reads a number for each channel, or one for all of them.
    fn by_channel(&self, key: &str) -> Result<Option<[f32; CHANNELS]>, Problem> {
        let Some(value) = self.stated(key) else { return Ok(None) };
        let numbers = match f64::from_json(value) {
            Some(number) => Some([number; CHANNELS]),
            None => Vec::<f64>::from_json(value).and_then(|list| list.try_into().ok()),
        };
        let numbers = numbers.ok_or_else(|| self.bad_setting(key, "three numbers"))?;
        Ok(Some(numbers.map(|number| number as f32)))
    }

    fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>, Problem> {
        let parse = |value| T::from_json(value).ok_or_else(|| self.bad_setting(key, T::KIND));
        self.stated(key).map(parse).transpose()
    }

    fn stated(&self, key: &str) -> Option<&Json> {
        self.settings.get(key).filter(|value| !value.is_null())
    }

    fn bad_setting(&self, key: &str, wanted: &str) -> Problem {
        format!("the {key} of its {} is not {wanted}", self.file_name)
    }
}
