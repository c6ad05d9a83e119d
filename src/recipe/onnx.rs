//! The type and the options of an ONNX job, checked against each other.

use super::catalog::{ContainerKind, Form, Type, TypeDefinition, Web};
use super::options::OnnxOptions;
use super::selection::Selection;
use crate::container::onnx::{MICROSOFT_DOMAIN, Node};
use crate::error::terms::*;
use crate::error::{Error, Result};
use crate::format::Codebook;

/// The ONNX type of this name: its usual spelling, and what it does to a node.
fn find_type(name: &str) -> Result<(&'static str, Form)> {
    for known in Type::named(name) {
        if let TypeDefinition::Onnx(form) = known.definition {
            return Ok((known.name(), form));
        }
    }
    let known = Vec::from_iter(Type::all_for(ContainerKind::Onnx).map(Type::name)).join(", ");
    Err(Error::Usage(format!("there is no type '{name}' for ONNX, which has {known}")))
}

/// What one output of an ONNX job is to be.
pub struct Variant {
    pub name: &'static str,
    /// What replaces the nodes that have weights. [`Form::Web`] here means that no node is
    /// replaced.
    pub form: Form,
    pub options: OnnxOptions,
    /// Whether the parts of the graph that are not quantized become F16.
    pub is_half: bool,
    /// The suffix of the file's name by which transformers.js finds this output.
    pub web_suffix: Option<&'static str>,
    /// Whether this is one of the several outputs of the type `web`.
    pub is_of_set: bool,
}

impl Variant {
    pub fn all_named(type_name: &str, options: &OnnxOptions) -> Result<Vec<Self>> {
        use Web::*;
        Ok(match find_type(type_name)? {
            (_, Form::Web(All)) => [Fp16, Q8, Int8, Uint8, Q4, Q4f16, Bnb4]
                .map(|web| Self::for_web(web, options, true))
                .into(),
            (_, Form::Web(web)) => vec![Self::for_web(web, options, false)],
            (name, form) => vec![Self {
                name,
                form,
                options: options.clone(),
                is_half: false,
                web_suffix: None,
                is_of_set: false,
            }],
        })
    }

    fn for_web(web: Web, options: &OnnxOptions, is_of_set: bool) -> Self {
        let (name, suffix, form) = match web {
            Web::Fp16 | Web::All => ("fp16", "fp16", Form::Web(Web::Fp16)),
            Web::Q8 => ("q8", "quantized", Form::Dynamic),
            Web::Int8 => ("web-int8", "int8", Form::Dynamic),
            Web::Uint8 => ("uint8", "uint8", Form::Dynamic),
            Web::Q4 => ("q4", "q4", Form::NBits(4)),
            Web::Q4f16 => ("q4f16", "q4f16", Form::NBits(4)),
            Web::Bnb4 => ("bnb4", "bnb4", Form::Bnb4(Codebook::Nf4)),
        };
        let mut options = options.clone();
        if form == Form::Dynamic && options.ops.is_empty() {
            options.ops.push("all".into());
        } else if form == Form::NBits(4) {
            options.symmetric = true;
            if !options.qdq {
                options.accuracy_level.get_or_insert(4);
            }
        }
        // Seven-bit weights cannot saturate the int8 products of an x86 processor without VNNI.
        options.reduce_range |= web == Web::Int8 && !options.signed_weights;
        options.signed_weights &= web == Web::Int8 || !is_of_set;
        let is_half = matches!(web, Web::Fp16 | Web::Q4f16);
        Self { name, form, options, is_half, web_suffix: Some(suffix), is_of_set }
    }
}

/// The operators that have weights, as [`Options::ops`](crate::Options::ops) names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    MatMul,
    Gemm,
    Gather,
    Conv,
    Lstm,
    /// ONNX Runtime's own Attention operator, which takes the weights of its projections as inputs.
    Attention,
}

impl Op {
    const ALL: [Self; 6] =
        [Self::MatMul, Self::Gemm, Self::Gather, Self::Conv, Self::Lstm, Self::Attention];

    pub fn of(node: &Node) -> Option<Self> {
        match node.standard_op() {
            "" if node.domain == MICROSOFT_DOMAIN && node.op == "Attention" => {
                Some(Self::Attention)
            }
            "LSTM" => Some(Self::Lstm),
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
        if self == Self::Gather { 0 } else { 1 }
    }
}

pub struct OnnxSettings<'a> {
    pub options: &'a OnnxOptions,
    pub form: Form,
    pub block_size: usize,

    /// Whether the source has QuantizeLinear nodes, so that ONNX Runtime may fuse a Conv into
    /// QLinearConv.
    pub has_quantized_activations: bool,
    ops: Vec<Op>,
    selection: Selection<Form>,
}

impl<'a> OnnxSettings<'a> {
    /// `is_name` says whether a text is an exact name in the model. Any other text is taken as a
    /// regular expression.
    pub fn new(
        &Variant { form, ref options, is_of_set, .. }: &'a Variant,
        is_name: impl Fn(&str) -> bool,
        has_quantized_activations: bool,
    ) -> Result<Self> {
        let block_size = options.block_size.unwrap_or(32);
        let selection =
            Selection::new(ContainerKind::Onnx, &options.patterns, is_name, parse_override)?;
        let ops = parse_ops(&options.ops)?;
        let settings =
            Self { options, form, block_size, has_quantized_activations, ops, selection };
        // The type `web` passes an option to those of its outputs that can use it, so an unused
        // option is refused only for other types.
        if !is_of_set {
            settings.check_flags()?;
        }
        Ok(settings)
    }

    /// Every form that some node may get.
    pub fn forms(&self) -> impl Iterator<Item = Form> {
        [self.form].into_iter().chain(self.selection.types())
    }

    pub fn has_dynamic(&self) -> bool {
        self.forms().any(|form| form == Form::Dynamic)
    }

    /// Refuses an option that no node of this job would use.
    fn check_flags(&self) -> Result<()> {
        let options = self.options;
        if matches!(self.form, Form::Web(_)) {
            for (flag, values) in [(OPS, &options.ops), (INCLUDE, &options.patterns.include)] {
                if !values.is_empty() {
                    return Err(Error::Usage(format!(
                        "{flag} does not apply to the type fp16, which converts every node that is safe in F16; to keep a node in F32, name it with {EXCLUDE}"
                    )));
                }
            }
        }
        let has_nbits = self.forms().any(|form| matches!(form, Form::NBits(_)));
        let has_bnb4 = self.forms().any(|form| matches!(form, Form::Bnb4(_)));
        let has_dynamic = self.has_dynamic();
        let quantizes = !matches!(self.form, Form::MatMulInteger | Form::Web(_));
        let has_conv = self.ops.contains(&Op::Conv);
        let may_fuse_conv = has_conv && self.has_quantized_activations;
        let only_for =
            |flag: Term, users: &str| Err(Error::Usage(format!("{flag} applies only to {users}")));

        if options.block_size.is_some() && !has_nbits && !has_bnb4 {
            only_for(BLOCK_SIZE, "int2, int4, int8, nf4 and fp4")
        } else if options.symmetric && !has_nbits {
            only_for(SYMMETRIC, "int2, int4 and int8")
        } else if options.qdq && !has_nbits {
            only_for(QDQ, "int2, int4 and int8")
        } else if options.accuracy_level.is_some() && (!has_nbits || options.qdq) {
            only_for(ACCURACY_LEVEL, "MatMulNBits")
        } else if options.per_tensor && !has_dynamic {
            only_for(PER_TENSOR, "int8-dynamic")
        } else if options.reduce_range && !has_dynamic {
            only_for(REDUCE_RANGE, "int8-dynamic")
        } else if options.signed_weights && quantizes && !has_dynamic && !may_fuse_conv {
            only_for(
                SIGNED_WEIGHTS,
                "int8-dynamic, matmul-integer, and a Conv between quantized activations",
            )
        } else if !options.patterns.tensor_types.is_empty() && !quantizes {
            only_for(TENSOR_TYPES, "types that quantize")
        } else if (has_conv || self.ops.contains(&Op::Gather)) && !quantizes {
            only_for(OPS, "matmul and gemm when the type is matmul-integer")
        } else {
            Ok(())
        }
    }

    /// The form for a node, given its own name and its weight's, or the reason to leave it alone.
    pub fn choose(&self, op: Op, names: &[&str]) -> Result<Form, String> {
        let selected = self.selection.choose(names);
        if !self.ops.contains(&op) {
            return Err(format!("{OPS} lacks {}; {OPS} all would take it", op.name()));
        }
        let selected = selected.map_err(|reason| reason.to_string())?;
        Ok(selected.own_type.map_or(self.form, |(form, _)| form))
    }

    /// Whether the user has left out a node that goes by any of these names.
    pub fn is_excluded(&self, names: &[&str]) -> bool {
        self.selection.is_excluded(names)
    }

    /// Returns MatMulNBits's attribute `accuracy_level`, or 0 to leave it out. Below level 4, ONNX
    /// Runtime's CPU provider has a kernel only for 4 bits, and dequantizes any other weight whole
    /// on each run.
    pub fn accuracy_level(&self, bits: usize) -> u8 {
        let needs_level = bits != 4 && has_int8_kernel(bits, self.block_size);
        self.options.accuracy_level.unwrap_or(if needs_level { 4 } else { 0 })
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.selection.warnings()
    }
}

/// Whether accuracy level 4 gives MatMulNBits a fast kernel in ONNX Runtime 1.32's CPU provider.
pub fn has_int8_kernel(bits: usize, block_size: usize) -> bool {
    bits != 2 || (32..=128).contains(&block_size)
}

fn parse_ops(names: &[String]) -> Result<Vec<Op>> {
    let mut ops = if names.is_empty() { vec![Op::MatMul, Op::Gemm] } else { Vec::new() };
    for name in names.iter().map(|name| name.trim().to_lowercase()) {
        let before = ops.len();
        ops.extend(Op::ALL.into_iter().filter(|op| name == "all" || name == op.name()));
        if ops.len() == before {
            return Err(Error::Usage(format!(
                "{OPS} takes matmul, gemm, gather, conv, lstm, attention or all, not '{name}'"
            )));
        }
    }
    Ok(ops)
}

fn parse_override(type_name: &str) -> Result<Form> {
    match find_type(type_name)? {
        (name, Form::MatMulInteger | Form::Web(_)) => Err(Error::Usage(format!(
            "{name} applies only to a whole model, so {TENSOR_TYPES} cannot name it"
        ))),
        (_, form) => Ok(form),
    }
}
