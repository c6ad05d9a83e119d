//! The format that a scheme has in each layout of a checkpoint.

use crate::format::scheme::{self, Granularity, Number, Scheme};
use crate::format::{Code, Codebook, Minifloat, Precision, Rtn, Rule, Scaling};
use crate::recipe::catalog::Layout;

/// The format in which a layout stores a scheme's weights, for a model of this precision.
pub fn stored_format(scheme: Scheme, layout: Layout, precision: Precision) -> Option<Rtn> {
    let (weights, ascend) = (scheme.weights()?, layout == Layout::Ascend);
    let code = match weights.format {
        // Kernels that multiply integers take them a byte each.
        Number::Int(bits) => {
            Code::int(bits.into(), weights.symmetric, !ascend && scheme.activations().is_none())
        }
        scheme::E4M3 => Code::Float(Minifloat::E4M3),
        scheme::E2M3 => Code::Float(Minifloat::E2M3),
        scheme::E2M1 => Code::Float(Minifloat::E2M1),
        Number::Normal(4) => Code::Level(Codebook::Nf4),
        Number::Table(4) => Code::Level(Codebook::Fp4),
        _ => return None,
    };
    let scaling = match weights.granularity {
        Granularity::Tensor => Scaling::Tensor,
        Granularity::Channel => Scaling::Row,
        Granularity::Group(len) => Scaling::Group(len),
        Granularity::Block(_) => Scaling::Block,
        Granularity::Microscale(_) => Scaling::Mx,
        Granularity::DualMicroscale(..) => Scaling::DualMx,
        Granularity::TensorGroup(_) => Scaling::Nvfp4,
    };
    let works_in_f32 = layout == Layout::BitsAndBytes || scaling == Scaling::DualMx;
    Some(Rtn {
        code,
        scaling,
        precision: if works_in_f32 { Precision::F32 } else { precision },
        rule: if ascend { Rule::MsModelSlim } else { Rule::LlmCompressor },
    })
}
