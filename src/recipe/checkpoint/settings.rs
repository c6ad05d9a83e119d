//! The type, the layout and the options of a checkpoint job, checked against each other.

use crate::backend::effort::Effort;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::{
    ASYMMETRIC, BLOCK_SIZE, CALIBRATE, CALIBRATION, EFFORT, IMATRIX, LAYOUT, PER_CHANNEL, RECIPE,
    STATS, TARGET_BPW, TARGET_SIZE, TENSOR_TYPES,
};
use crate::error::{Error, Result};
use crate::format::scheme::{self, Data, Granularity, Linear, Method, Number, Scheme};
use crate::format::{Format, Precision};
use crate::layout::Layout;
use crate::recipe::catalog::{
    ContainerKind, LAYOUTS, MIXED, MLX_AUTO, MLX_WIDTHS, Type, TypeDefinition,
};
use crate::recipe::file::{KnownNames, RecipeFile};
use crate::recipe::options::{CalibrationData, CheckpointOptions, SizeLimit};
use crate::recipe::selection::Selection;

/// The type that casts only F32 tensors, and leaves 16-bit ones as they are.
const ANY_16_BITS: &str = "W16A16";

pub struct Settings {
    pub layout: &'static dyn Layout,
    pub effort: Effort,
    /// The type that was asked for.
    pub base: Preset,
    pub selection: Selection<Preset>,
    pub recipe: RecipeFile<Preset>,
    pub size_limit: Option<SizeLimit>,
    /// The types that a size target chooses from, with the smallest first.
    pub candidates: Vec<Preset>,
}

impl Settings {
    pub fn new(model: &Checkpoint, type_name: &str, options: &CheckpointOptions) -> Result<Self> {
        let settings = Self::in_first_layout(model, type_name, options)?;
        settings.check(model, options)?;
        Ok(settings)
    }

    /// Uses the first layout that can hold this type and every type that an override or a rule names.
    fn in_first_layout(
        model: &Checkpoint,
        type_name: &str,
        options: &CheckpointOptions,
    ) -> Result<Self> {
        let allowed = match &options.layout {
            Some(name) => vec![layout_named(name)?],
            None => LAYOUTS.to_vec(),
        };
        let mut candidates = Preset::find(type_name, &allowed, options)?.layouts.to_vec();
        candidates.retain(|layout| allowed.contains(layout));

        let in_layout = |layout| Self::in_layout(layout, model, type_name, options);
        // If no layout works, the error from the type's usual layout is the clearest one.
        in_layout(candidates[0]).or_else(|error| {
            candidates[1..].iter().find_map(|&layout| in_layout(layout).ok()).ok_or(error)
        })
    }

    fn in_layout(
        layout: &'static dyn Layout,
        model: &Checkpoint,
        type_name: &str,
        options: &CheckpointOptions,
    ) -> Result<Self> {
        let parse_type = |name: &str| Preset::new(name, layout, options);
        let is_name = |text: &str| {
            model.tensor(text).is_some() || model.tensor(&format!("{text}.weight")).is_some()
        };
        let known_names = KnownNames { bases: &[], parse_type: &parse_type };
        let base = parse_type(type_name)?;
        let widths = MLX_WIDTHS.into_iter().filter(|_| base.name == MLX_AUTO);
        let candidates = widths.map(parse_type).collect::<Result<_>>()?;
        Ok(Self {
            layout,
            effort: options.effort,
            base,
            selection: Selection::new(
                ContainerKind::Checkpoint,
                &options.patterns,
                is_name,
                parse_type,
            )?,
            recipe: RecipeFile::open(options.recipe.as_deref(), known_names)?,
            size_limit: options.size_limit,
            candidates,
        })
    }

    fn check(&self, model: &Checkpoint, options: &CheckpointOptions) -> Result<()> {
        let may_take_group_options =
            |name: &String| match Self::in_first_layout(model, name, options) {
                Ok(listed) => listed.takes_group_options(),
                // That type's own error says more, and comes when it is planned.
                Err(_) => true,
            };
        let has_group_options =
            options.block_size.is_some() || options.per_channel || options.asymmetric;
        let problem = if has_group_options
            && !self.takes_group_options()
            && !options.listed_types.iter().any(may_take_group_options)
        {
            let layouts = LAYOUTS.iter().copied().filter(|layout| layout.takes_group_options());
            format!(
                "{BLOCK_SIZE}, {PER_CHANNEL} and {ASYMMETRIC} apply only to integers in groups, in \
                 the {} layout",
                one_of(layouts)
            )
        } else if self.base.name == MIXED && self.later_presets().next().is_none() {
            format!(
                "{MIXED} needs a {TENSOR_TYPES} or a {RECIPE} to say which layer gets which type"
            )
        } else if self.size_limit.is_some() && self.base.name != MLX_AUTO {
            format!("with a size target, the type must be auto for GGUF, or {MLX_AUTO}")
        } else if self.size_limit.is_none() && self.presets().any(|preset| preset.name == MLX_AUTO)
        {
            format!("the type {MLX_AUTO} needs {TARGET_SIZE} or {TARGET_BPW}")
        } else if self.later_presets().any(|preset| preset.scheme.attention.is_some()) {
            "a type that quantizes attention is for the whole model, not for a rule".into()
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem))
    }

    fn takes_group_options(&self) -> bool {
        self.presets().any(|preset| preset.takes_group_options)
    }

    fn presets(&self) -> impl Iterator<Item = Preset> {
        [self.base].into_iter().chain(self.later_presets())
    }

    /// The types that overrides and rules name.
    fn later_presets(&self) -> impl Iterator<Item = Preset> {
        self.selection.types().chain(self.recipe.types())
    }

    pub fn quantizes_weights(&self) -> bool {
        self.presets().any(|preset| preset.scheme.weights().is_some())
    }

    /// Returns the precision that the tensor is cast to, if any. A model has one precision, so only
    /// the base type can cast, and it then casts every float tensor.
    pub fn cast_of(&self, tensor: &Tensor) -> Option<Precision> {
        let from = tensor.dtype.precision()?;
        match self.base.scheme.linear {
            Linear::Cast(_) if self.base.name == ANY_16_BITS && from != Precision::F32 => None,
            Linear::Cast(scheme::F16) => Some(Precision::F16),
            Linear::Cast(_) => Some(Precision::BF16),
            _ => None,
        }
    }

    /// The warnings about patterns and rules that have matched nothing.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.selection.warnings().chain(self.recipe.warnings())
    }
}

fn layout_named(name: &str) -> Result<&'static dyn Layout> {
    let hyphenated = name.replace('_', "-");
    let layouts = LAYOUTS.iter().copied();
    let found = layouts.clone().find(|layout| layout.name().eq_ignore_ascii_case(&hyphenated));
    found.ok_or_else(|| Error::Usage(format!("{LAYOUT} must be {}, not '{name}'", one_of(layouts))))
}

/// Lists the names of the layouts, as "a, b or c".
fn one_of(layouts: impl Iterator<Item = &'static dyn Layout>) -> String {
    let names: Vec<_> = layouts.map(|layout| layout.name()).collect();
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// A type for checkpoints, with the options applied to its scheme.
#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    pub scheme: Scheme,
    /// The layouts in which the name has this meaning.
    layouts: &'static [&'static dyn Layout],
    takes_group_options: bool,
}

impl Preset {
    fn new(name: &str, layout: &'static dyn Layout, options: &CheckpointOptions) -> Result<Self> {
        let mut preset = Self::find(name, &[layout], options)?;
        preset.check_has_data(options)?;
        let is_grouped_int = preset.scheme.weights().is_some_and(|weights| {
            matches!((weights.format, weights.granularity), (Number::Int(_), Granularity::Group(_)))
        });
        if is_grouped_int && layout.takes_group_options() {
            preset.takes_group_options = true;
            preset.scheme = preset.scheme.with_weights(|weights| {
                if let Some(len) = options.block_size {
                    weights.granularity = Granularity::Group(len);
                } else if options.per_channel {
                    weights.granularity = Granularity::Channel;
                }
                weights.symmetric &= !options.asymmetric;
            });
            if layout.format(preset.scheme, Precision::F32).is_none() {
                let name = preset.name;
                return Err(Error::Usage(format!(
                    "{name} takes only a {BLOCK_SIZE} of 32, 64 or 128"
                )));
            }
        }
        if layout.adapts_to_calibration() && options.data.is_some() {
            // Eight-bit floats have no search that an imatrix could guide.
            let format = layout.format(preset.scheme, Precision::F32).map(Format::Rtn);
            let method = match format {
                Some(format) if format.has_gptq() && has_statistics(options) => Method::Gptq,
                Some(format) if format.gains_by_high_effort() => Method::Weighted,
                _ => Method::Rounding,
            };
            preset.scheme = preset.scheme.with_weights(|weights| weights.method = method);
        }
        Ok(preset)
    }

    /// The catalog's row for a name in any of these layouts, with no options applied.
    fn find(
        name: &str,
        layouts: &[&'static dyn Layout],
        options: &CheckpointOptions,
    ) -> Result<Self> {
        if let Some(refusal) = Type::named(name).find_map(Type::refusal) {
            return Err(Error::Usage(refusal));
        }
        let rows: Vec<_> = Type::named(name).filter_map(Self::of_row).collect();
        let Some(usual) = rows.first() else {
            let known = Type::all_for(ContainerKind::Checkpoint).map(|row| row.name().into());
            return Err(Error::unknown_type(name, known));
        };
        let is_held = |row: &&Self| row.layouts.iter().any(|layout| layouts.contains(layout));
        let mut held = rows.iter().filter(is_held);
        // W8A8 can have dynamic or static activation scales. It means static ones whenever the job
        // has statistics to compute them from.
        let calibrated =
            held.clone().find(|row| has_statistics(options) && row.scheme.data() != Data::None);
        calibrated.or(held.next()).copied().ok_or_else(|| {
            Error::Usage(format!(
                "the {} layout cannot hold {}; {LAYOUT} {} can",
                layouts[0].name(),
                usual.name,
                usual.layouts[0].name()
            ))
        })
    }

    fn of_row(row: &Type) -> Option<Self> {
        let TypeDefinition::Checkpoint(layouts, scheme) = row.definition else { return None };
        Some(Self { name: row.name(), scheme, layouts, takes_group_options: false })
    }

    fn check_has_data(&self, options: &CheckpointOptions) -> Result<()> {
        let missing = match self.scheme.data() {
            Data::MeanSquares if options.data.is_none() => {
                format!("{CALIBRATION}, {STATS} or {IMATRIX}, for which {CALIBRATE} writes a file")
            }
            Data::Moments if !has_statistics(options) && self.name.ends_with("A16_GPTQ") => {
                format!("{EFFORT} best, which has a built-in text, {CALIBRATION} or {STATS}")
            }
            Data::Moments | Data::Ranges if !has_statistics(options) => {
                format!("{CALIBRATION} or {STATS}")
            }
            Data::RangesPerStep if options.data != Some(CalibrationData::Stats) => {
                format!("{STATS}, with a range for each step")
            }
            _ => return Ok(()),
        };
        Err(Error::Usage(format!("{} needs calibration; pass {missing}", self.name)))
    }
}

fn has_statistics(options: &CheckpointOptions) -> bool {
    matches!(options.data, Some(CalibrationData::Text | CalibrationData::Stats))
}
