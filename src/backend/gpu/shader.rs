//! Assembles each shader's source from the files in `shaders/`.

use super::generated::{decoder_prelude, prelude};
use super::kernel::Kernel;
use super::launch::Operation;
use crate::backend::chunk::Search;
use crate::format::Format;

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../../../shaders/", $name, ".wgsl"))),+)
    };
}

pub fn shader_source(kernel: Kernel) -> String {
    let search = match kernel {
        Kernel::Model(operation) => return operation_source(operation),
        Kernel::Carry => {
            return files!("exact", "bindings", "gptq/strip", "gptq/carry").into();
        }
        Kernel::Encode { search: Search::Gptq, format, .. } if format.lattice().is_some() => {
            files!("gptq/strip", "gptq/panel", "gptq/lattice")
        }
        Kernel::Encode { search: Search::Gptq, .. } => {
            files!("search/line", "search/factors", "gptq/strip", "gptq/panel", "gptq/levels")
        }
        _ if kernel.scale_steps().is_some() => files!("formats/scale_search"),
        Kernel::Encode { search: Search::High, .. } => {
            files!("search/line", "search/factors", "formats/high_effort")
        }
        Kernel::Encode { search: Search::Fast, .. } => files!("search/fast", "formats/fast"),
        _ => "",
    };
    [
        &prelude(kernel),
        files!("exact", "lanes", "uneven", "bindings", "input", "output", "block", "exchange"),
        own_files(kernel),
        search,
    ]
    .concat()
}

#[rustfmt::skip]
fn own_files(kernel: Kernel) -> &'static str {
    use Format::*;
    let Kernel::Encode { format, .. } = kernel else { return files!("self_test") };
    match format {
        F32 | F16 | BF16 => files!("cast"),
        Q8_0 => files!("codes", "formats/q8_0"),
        Q4_0 | Q4_1 | Q5_0 | Q5_1 => files!(
            "search/weights", "search/symmetric", "search/affine", "codes", "formats/q45"
        ),
        Q2_K => files!(
            "search/weights", "search/affine", "search/descent", "search/positive",
            "search/affine_block", "codes", "formats/q2_k"
        ),
        Q3_K => files!(
            "search/weights", "search/symmetric", "search/descent", "codes", "formats/q3_k"
        ),
        Q4_K | Q5_K => files!(
            "search/weights", "search/affine", "search/descent", "search/positive",
            "search/affine_block", "codes", "formats/q45_k"
        ),
        Q6_K => files!("search/weights", "search/symmetric", "codes", "formats/q6_k"),
        IQ4_NL | IQ4_XS => files!("search/weights", "search/levels", "codes", "formats/iq4"),
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => {
            files!("search/grid", "search/lattice", "formats/lattice")
        }
        TQ1_0 | TQ2_0 => files!("codes", "formats/ternary"),
        Q1_0 => files!("formats/q1_0"),
        Q2_0 => files!("codes", "formats/q2_0"),
        MXFP4 | NVFP4 => files!("codes", "formats/fp4"),
        NBits(_) => files!("codes", "formats/nbits"),
        Rtn(_) => files!("minifloat", "codes", "formats/rtn"),
        Int8 { .. } => files!("codes", "formats/int8"),
        _ => unreachable!("{format} is not among the targets"),
    }
}

fn operation_source(operation: Operation) -> String {
    let own = match operation {
        Operation::Copy => files!("model/copy"),
        Operation::Decode(format) => &(decoder_prelude(format) + files!("model/decode")),
        Operation::Product => files!("model/product"),
        Operation::Map => files!("model/map"),
        Operation::Combine => files!("model/combine"),
        Operation::Shuffle => files!("model/shuffle"),
        Operation::Standardize => files!("model/standardize"),
        Operation::Softmax => files!("model/softmax"),
        Operation::Rotate => files!("model/rotate"),
        Operation::Convolve => files!("model/convolve"),
        Operation::DeltaRule => files!("model/delta_rule"),
        Operation::SelectiveScan => files!("model/selective_scan"),
        Operation::FakeQuant => files!("model/fake_quant"),
        Operation::Summarize => files!("model/summarize"),
    };
    let lanes = format!("const LANES = {}u;\n", operation.lanes());
    [&lanes, files!("model/common"), own].concat()
}
