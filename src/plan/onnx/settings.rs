//! The type and the options of an ONNX job, checked against each other.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::plan::Options;
use crate::plan::pattern::{Pattern, read_overrides, split_override};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Weights in blocks of this many bits, multiplied with float activations.
    Blocks(usize),
    /// Weights of eight bits, multiplied with activations that are quantized as the model runs.
    Dynamic,
    /// A graph that is already quantized gets integer products.
    Rewrite,
}

pub const SCHEMES: [(&str, Scheme); 5] = [
    ("int2", Scheme::Blocks(2)),
    ("int4", Scheme::Blocks(4)),
    ("int8", Scheme::Blocks(8)),
    ("int8-dynamic", Scheme::Dynamic),
    ("matmul-integer", Scheme::Rewrite),
];

impl Scheme {
    pub fn from_name(name: &str) -> Result<(&'static str, Self)> {
        let found = SCHEMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::unknown_type(name, SCHEMES.iter().map(|it| it.0.into())))
    }
}

/// The kinds of node that have weights, by their names in `--ops`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    MatMul,
    Gemm,
    Gather,
    Conv,
}

impl Op {
    const ALL: [Self; 4] = [Self::MatMul, Self::Gemm, Self::Gather, Self::Conv];

    pub fn of(op_type: &str) -> Option<Self> {
        match op_type {
            "MatMul" => Some(Self::MatMul),
            "Gemm" => Some(Self::Gemm),
            "Gather" => Some(Self::Gather),
            "Conv" | "ConvTranspose" => Some(Self::Conv),
            _ => None,
        }
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Which of the node's inputs is the weight.
    pub fn weight_input(self) -> usize {
        usize::from(self != Self::Gather)
    }
}

pub struct Settings<'a> {
    pub options: &'a Options,
    pub scheme: Scheme,
    pub block_size: usize,
    ops: Vec<Op>,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    /// No scheme means that the weight is kept.
    overrides: Vec<(Pattern, Option<Scheme>)>,
}

impl<'a> Settings<'a> {
    /// `names` are those of the model, by which an exact name is told from a pattern.
    pub fn new(scheme: Scheme, options: &'a Options, names: &HashSet<String>) -> Result<Self> {
        let block_size = options.block_size.unwrap_or(32);
        if !block_size.is_power_of_two() || !(16..=256).contains(&block_size) {
            return Err(Error::Usage(format!(
                "--block-size is 16, 32, 64, 128 or 256, not {block_size}"
            )));
        }
        if options.accuracy_level > Some(4) {
            return Err(Error::Usage("--accuracy-level goes from 0 to 4".into()));
        }
        let patterns = |texts: &[String]| {
            let pattern = |text: &String| {
                if names.contains(text) { Pattern::exact(text) } else { Pattern::new(text) }
            };
            texts.iter().map(pattern).collect::<Result<_>>()
        };
        let settings = Self {
            options,
            scheme,
            block_size,
            ops: parse_ops(&options.ops)?,
            include: patterns(&options.include)?,
            exclude: patterns(&options.exclude)?,
            overrides: read_overrides(&options.tensor_types, parse_override)?,
        };
        settings.check_flags()?;
        Ok(settings)
    }

    /// Every scheme that some node may get.
    pub fn schemes(&self) -> impl Iterator<Item = Scheme> {
        [self.scheme].into_iter().chain(self.overrides.iter().filter_map(|it| it.1))
    }

    fn check_flags(&self) -> Result<()> {
        let options = self.options;
        let has_blocks = self.schemes().any(|scheme| matches!(scheme, Scheme::Blocks(_)));
        let has_dynamic = self.schemes().any(|scheme| scheme == Scheme::Dynamic);
        let quantizes = self.scheme != Scheme::Rewrite;
        let takes_floats = self.ops.contains(&Op::Gather) || self.ops.contains(&Op::Conv);
        let (blocks, dynamic) = ("int2, int4 and int8", "int8-dynamic");
        let misplaced = [
            ("--block-size", options.block_size.is_some() && !has_blocks, blocks),
            ("--symmetric", options.symmetric && !has_blocks, blocks),
            ("--qdq", options.qdq && !has_blocks, blocks),
            (
                "--accuracy-level",
                options.accuracy_level.is_some() && (!has_blocks || options.qdq),
                "MatMulNBits",
            ),
            ("--per-tensor", options.per_tensor && !has_dynamic, dynamic),
            ("--reduce-range", options.reduce_range && !has_dynamic, dynamic),
            ("--tensor-type", !self.overrides.is_empty() && !quantizes, "types that quantize"),
            ("--ops with gather or conv", takes_floats && !quantizes, "types that quantize"),
        ];
        match misplaced.into_iter().find(|it| it.1) {
            Some((flag, _, users)) => Err(Error::Usage(format!("{flag} applies only to {users}"))),
            None => Ok(()),
        }
    }

    /// The scheme for a node, given its own name and its weight's; or else why it gets none.
    pub fn choose(&self, op: Op, names: &[&str]) -> Result<Scheme, String> {
        let matches =
            |pattern: &Pattern| names.iter().any(|name| !name.is_empty() && pattern.matches(name));
        // Every pattern is tried, so that none is later reported as matching nothing.
        let any_matches =
            |patterns: &[Pattern]| patterns.iter().filter(|it| matches(it)).count() > 0;
        let (included, excluded) = (any_matches(&self.include), any_matches(&self.exclude));
        let overrides: Vec<_> = self.overrides.iter().filter(|it| matches(&it.0)).collect();
        if !self.ops.contains(&op) {
            Err(format!("--ops lacks {}; --ops all would take it", op.name()))
        } else if excluded {
            Err("left out by --exclude".into())
        } else if !included && !self.include.is_empty() {
            Err("not named by --include".into())
        } else {
            overrides
                .first()
                .map_or(Some(self.scheme), |it| it.1)
                .ok_or("kept by --tensor-type".into())
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let include = self.include.iter().map(|pattern| (pattern, "--include"));
        let exclude = self.exclude.iter().map(|pattern| (pattern, "--exclude"));
        let overrides = self.overrides.iter().map(|it| (&it.0, "--tensor-type"));
        include
            .chain(exclude)
            .chain(overrides)
            .filter_map(|(pattern, flag)| pattern.warning_if_unused(flag))
    }
}

fn parse_ops(names: &[String]) -> Result<Vec<Op>> {
    let mut ops = if names.is_empty() { vec![Op::MatMul, Op::Gemm] } else { Vec::new() };
    for name in names.iter().map(|name| name.trim().to_lowercase()) {
        let before = ops.len();
        ops.extend(Op::ALL.into_iter().filter(|op| name == "all" || name == op.name()));
        if ops.len() == before {
            return Err(Error::Usage(format!(
                "--ops takes matmul, gemm, gather, conv or all, not '{name}'"
            )));
        }
    }
    Ok(ops)
}

fn parse_override(argument: &str) -> Result<(Pattern, Option<Scheme>)> {
    let (pattern, type_name) = split_override(argument)?;
    if type_name.eq_ignore_ascii_case("keep") {
        return Ok((pattern, None));
    }
    match Scheme::from_name(type_name)? {
        (name, Scheme::Rewrite) => {
            Err(Error::Usage(format!("{name} is for a whole model, not for --tensor-type")))
        }
        (_, scheme) => Ok((pattern, Some(scheme))),
    }
}
