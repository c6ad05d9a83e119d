//! The type and the options of a checkpoint job, checked against each other.

use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::*;
use crate::error::{Error, Result};
use crate::format::Precision;
use crate::format::scheme::{self, Data, Granularity, Linear, Number, Scheme};
use crate::recipe::catalog::{ContainerKind, Layout, MIXED, Type, TypeDefinition};
use crate::recipe::file::{KnownNames, RecipeFile};
use crate::recipe::options::{Effort, Options};
use crate::recipe::selection::Selection;

/// A type for checkpoints, with the options applied to its scheme.
#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    pub layouts: &'static [Layout],
    pub scheme: Scheme,
}

pub struct Settings {
    pub type_name: &'static str,
    pub layout: Layout,
    pub effort: Effort,
    pub base: Preset,
    pub selection: Selection<Preset>,
    pub recipe: RecipeFile<Preset>,
}

impl Settings {
    pub fn new(model: &Checkpoint, type_name: &str, options: &Options) -> Result<Self> {
        let asked = options.layout.as_deref().map(parse_layout).transpose()?;
        let parse = |layouts: &[Layout]| {
            let parse_type = |name: &str| preset(name, layouts, options);
            let is_name = |text: &str| {
                model.tensor(text).or(model.tensor(&format!("{text}.weight"))).is_some()
            };
            let vocabulary = KnownNames { bases: &[], parse_type: &parse_type };
            let base = parse_type(type_name)?;
            Ok(Self {
                type_name: base.name,
                layout: *layouts.iter().find(|it| base.layouts.contains(it)).unwrap_or(&layouts[0]),
                effort: options.effort,
                base,
                selection: Selection::new(ContainerKind::Checkpoint, options, is_name, parse_type)?,
                recipe: RecipeFile::open(options.recipe.as_deref(), vocabulary)?,
            })
        };
        // If no layout will do, the mistake is best told for the first that has the type itself.
        let layouts = asked.map_or(Layout::ALL.into(), |layout| vec![layout]);
        let usual =
            preset(type_name, &layouts, options)?.layouts.iter().filter(|it| layouts.contains(it));
        let settings: Self = usual
            .map(|&layout| parse(&[layout]))
            .reduce(|first, later| first.or_else(|error| later.or(Err(error))))
            .unwrap_or_else(|| parse(&layouts))?;
        settings.check_flags(options)?;
        Ok(settings)
    }

    pub fn presets(&self) -> impl Iterator<Item = Preset> {
        [self.base].into_iter().chain(self.selection.types()).chain(self.recipe.types())
    }

    /// A model has one precision, so only its own type casts, and then every tensor.
    pub fn cast_of(&self, tensor: &Tensor) -> Option<Precision> {
        let from = tensor.dtype.precision()?;
        match self.base.scheme.linear {
            Linear::Cast(_) if self.base.name == "W16A16" && from != Precision::F32 => None,
            Linear::Cast(scheme::F16) => Some(Precision::F16),
            Linear::Cast(_) => Some(Precision::BF16),
            _ => None,
        }
    }

    fn check_flags(&self, options: &Options) -> Result<()> {
        let is_regrouped =
            options.block_size.is_some() || options.per_channel || options.asymmetric;
        let problem = if options.per_channel && options.block_size.is_some() {
            format!("{PER_CHANNEL} and {BLOCK_SIZE} cannot be combined")
        } else if is_regrouped && !self.presets().any(|it| takes_group_flags(&it, self.layout)) {
            format!(
                "{BLOCK_SIZE}, {PER_CHANNEL} and {ASYMMETRIC} apply only to integers in groups, in the compressed-tensors layout"
            )
        } else if self.type_name == MIXED && self.presets().count() == 1 {
            format!(
                "MIXED_PRECISION needs a {TENSOR_TYPES} or a {RECIPE} to say what becomes of which layer"
            )
        } else if self.presets().skip(1).any(|it| it.scheme.attention.is_some()) {
            "a type for attention is for the whole model, not for a rule".into()
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.selection.warnings().chain(self.recipe.warnings())
    }
}

fn parse_layout(name: &str) -> Result<Layout> {
    let found =
        Layout::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(&name.replace('_', "-")));
    found.ok_or_else(|| {
        Error::Usage(format!(
            "{LAYOUT} is compressed-tensors, bitsandbytes or ascend, not '{name}'"
        ))
    })
}

fn presets_named(name: &str) -> impl Iterator<Item = Preset> {
    Type::named(name).filter_map(|it| match it.definition {
        TypeDefinition::Checkpoint(layouts, scheme) => {
            Some(Preset { name: it.name(), layouts, scheme })
        }
        _ => None,
    })
}

fn takes_group_flags(preset: &Preset, layout: Layout) -> bool {
    let usual = presets_named(preset.name).next().and_then(|it| it.scheme.weights());
    layout == Layout::CompressedTensors
        && usual.is_some_and(|it| {
            matches!((it.format, it.granularity), (Number::Int(_), Granularity::Group(_)))
        })
}

/// What a name means in the first of these layouts that has it.
fn preset(name: &str, layouts: &[Layout], options: &Options) -> Result<Preset> {
    if let Some(refusal) = Type::named(name).find_map(Type::refusal) {
        return Err(Error::Usage(refusal));
    }
    let named: Vec<_> = presets_named(name).collect();
    let Some(usual) = named.first() else {
        return Err(Error::unknown_type(
            name,
            Type::all_for(ContainerKind::Checkpoint).map(|it| it.name().into()),
        ));
    };
    let held = named.iter().filter(|it| it.layouts.iter().any(|layout| layouts.contains(layout)));
    // W8A8 is static as soon as there is data for that.
    let has_statistics = options.runs_model() || options.stats.is_some();
    let Some(&(mut preset)) =
        held.min_by_key(|it| has_statistics && it.scheme.data() == Data::None)
    else {
        let (name, asked, own) = (usual.name, layouts[0].name(), usual.layouts[0].name());
        return Err(Error::Usage(format!(
            "the {asked} layout cannot hold {name}; {LAYOUT} {own} can"
        )));
    };
    let missing = match preset.scheme.data() {
        Data::MeanSquares if !has_statistics && options.imatrix.is_none() => {
            Some(format!("{CALIBRATION}, {STATS} or {IMATRIX}"))
        }
        Data::Moments | Data::Ranges if !has_statistics => {
            Some(format!("{CALIBRATION} or {STATS}"))
        }
        Data::RangesPerStep if options.stats.is_none() => {
            Some(format!("{STATS}, with a range for each step"))
        }
        _ => None,
    };
    if let Some(flags) = missing {
        return Err(Error::Usage(format!("{} needs calibration; pass {flags}", preset.name)));
    }
    if takes_group_flags(&preset, layouts[0]) {
        let grouping = options.checked_block_size()?.map(Granularity::Group);
        let grouping = grouping.or(options.per_channel.then_some(Granularity::Channel));
        preset.scheme = preset.scheme.with_weights(|weights| {
            weights.granularity = grouping.unwrap_or(weights.granularity);
            weights.symmetric &= !options.asymmetric;
        });
    }
    Ok(preset)
}
