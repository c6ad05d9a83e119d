//! The type and the options of an ONNX job, checked against each other.

use std::collections::HashSet;

use super::catalog::{Definition, Form, Kind, Type};
use super::options::Options;
use super::selection::Selection;
use crate::error::terms::*;
use crate::error::{Error, Result};

impl Form {
    pub fn from_name(name: &str) -> Result<(&'static str, Self)> {
        let found = Type::named(name).find_map(|it| match it.definition {
            Definition::Onnx(form) => Some((it.name(), form)),
            _ => None,
        });
        found.ok_or_else(|| {
            let known = Vec::from_iter(Type::all_for(Kind::Onnx).map(Type::name)).join(", ");
            Error::Usage(format!("there is no type '{name}' for ONNX, which has {known}"))
        })
    }
}

/// The operators that have weights, as [`Options::ops`] names them.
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
    pub form: Form,
    pub block_size: usize,
    /// The source has QuantizeLinear, so ONNX Runtime may fuse a Conv into QLinearConv.
    pub has_quantized_activations: bool,
    ops: Vec<Op>,
    selection: Selection<Form>,
}

impl<'a> Settings<'a> {
    /// `names` holds every name in the model, to tell an exact name from a regular expression.
    pub fn new(
        form: Form,
        options: &'a Options,
        names: &HashSet<String>,
        has_quantized_activations: bool,
    ) -> Result<Self> {
        let block_size = options.checked_block_size()?.unwrap_or(32);
        if options.accuracy_level > Some(4) {
            return Err(Error::Usage(format!("{ACCURACY_LEVEL} goes from 0 to 4")));
        }
        let selection =
            Selection::new(Kind::Onnx, options, |text| names.contains(text), parse_override)?;
        let ops = parse_ops(&options.ops)?;
        let settings =
            Self { options, form, block_size, has_quantized_activations, ops, selection };
        settings.check_flags()?;
        Ok(settings)
    }

    /// Every form that some node may get.
    pub fn forms(&self) -> impl Iterator<Item = Form> {
        [self.form].into_iter().chain(self.selection.types())
    }

    pub fn has_dynamic(&self) -> bool {
        self.forms().any(|form| form == Form::Dynamic)
    }

    fn check_flags(&self) -> Result<()> {
        let options = self.options;
        let has_blocks = self.forms().any(|form| matches!(form, Form::NBits(_)));
        let has_levels = self.forms().any(|form| matches!(form, Form::Bnb4(_)));
        let has_dynamic = self.has_dynamic();
        let quantizes = self.form != Form::MatMulInteger;
        let takes_floats = self.ops.contains(&Op::Gather) || self.ops.contains(&Op::Conv);
        let has_integer_conv = self.ops.contains(&Op::Conv) && self.has_quantized_activations;
        let (blocks, dynamic) = ("int2, int4 and int8", "int8-dynamic");
        let misplaced = [
            (
                BLOCK_SIZE,
                options.block_size.is_some() && !has_blocks && !has_levels,
                "int2, int4, int8, nf4 and fp4",
            ),
            (SYMMETRIC, options.symmetric && !has_blocks, blocks),
            (QDQ, options.qdq && !has_blocks, blocks),
            (
                ACCURACY_LEVEL,
                options.accuracy_level.is_some() && (!has_blocks || options.qdq),
                "MatMulNBits",
            ),
            (PER_TENSOR, options.per_tensor && !has_dynamic, dynamic),
            (REDUCE_RANGE, options.reduce_range && !has_dynamic, dynamic),
            (
                SIGNED_WEIGHTS,
                options.signed_weights && quantizes && !has_dynamic && !has_integer_conv,
                "int8-dynamic, matmul-integer, and a Conv between quantized activations",
            ),
            (TENSOR_TYPES, !options.tensor_types.is_empty() && !quantizes, "types that quantize"),
            (OPS, takes_floats && !quantizes, "matmul and gemm when the type is matmul-integer"),
        ];
        match misplaced.into_iter().find(|it| it.1) {
            Some((flag, _, users)) => Err(Error::Usage(format!("{flag} applies only to {users}"))),
            None => Ok(()),
        }
    }

    /// The form for a node, given its own name and its weight's, or the reason to leave it alone.
    pub fn choose(&self, op: Op, names: &[&str]) -> Result<Form, String> {
        let selected = self.selection.choose(names);
        if !self.ops.contains(&op) {
            return Err(format!("{OPS} lacks {}; {OPS} all would take it", op.name()));
        }
        Ok(selected
            .map_err(|reason| reason.to_string())?
            .own_type
            .map_or(self.form, |(form, _)| form))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.selection.warnings()
    }
}

fn parse_ops(names: &[String]) -> Result<Vec<Op>> {
    let mut ops = if names.is_empty() { vec![Op::MatMul, Op::Gemm] } else { Vec::new() };
    for name in names.iter().map(|name| name.trim().to_lowercase()) {
        let before = ops.len();
        ops.extend(Op::ALL.into_iter().filter(|op| name == "all" || name == op.name()));
        if ops.len() == before {
            return Err(Error::Usage(format!(
                "{OPS} takes matmul, gemm, gather, conv or all, not '{name}'"
            )));
        }
    }
    Ok(ops)
}

fn parse_override(type_name: &str) -> Result<Form> {
    match Form::from_name(type_name)? {
        (name, Form::MatMulInteger) => {
            Err(Error::Usage(format!("{name} is for a whole model, not for {TENSOR_TYPES}")))
        }
        (_, form) => Ok(form),
    }
}
