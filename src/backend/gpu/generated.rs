//! Generates each shader's constants from the Rust format tables, so that they cannot drift apart.

use std::cmp::Reverse;
use std::fmt::Write;

use super::kernel::{Kernel, SOURCES};
use crate::backend::chunk::Search;
use crate::format::{
    BlockGeometry, Code, Codebook, FP4_LEVELS, FULL_SCALE, FastSearch, Format, GAP, Grid,
    IQ4_LEVELS, LLOYD_MAX_LEVELS, Lattice, Levels, MOST_CLIPPED, Minifloat, Precision, Rtn, Rule,
    SALIENCE, ScaleStorage, Scaling, Shift, Signs, TRIALS,
};

pub fn prelude(kernel: Kernel) -> String {
    let BlockGeometry { block_len, sub_block_len, block_bytes } = kernel.geometry();
    let (from, format, weighted, search) = match kernel {
        Kernel::Encode { from, format, weighted, search } => (from, format, weighted, search),
        _ => (Format::F32, Format::F32, false, Search::Reference),
    };
    let (sub_blocks, lattice) = (block_len / sub_block_len, format.lattice());
    let span_len = format.outer_span().map_or(usize::MAX, |[_, width]| width);
    let mut constants = vec![
        format!("WORKGROUP_BLOCKS = {}u", kernel.workgroup_blocks()),
        format!("WORKGROUP_SIZE = {}u", kernel.workgroup_blocks() * kernel.invocations_per_block()),
        format!("BLOCK_LEN = {block_len}u"),
        format!("SUB_BLOCK_LEN = {sub_block_len}u"),
        format!("SUB_BLOCKS = {sub_blocks}u"),
        format!("BLOCK_BYTES = {block_bytes}u"),
        format!("FACTORS_AT = {}u", format.factors_at()),
        format!("WEIGHTED = {weighted}"),
        format!("GRID_LEN = {}u", lattice.map_or(0, |it| it.grid.points.len())),
        format!(
            "ROW_INPUTS = {}u",
            if matches!(format, Format::Int8 { .. } | Format::Rtn(_)) { 2 } else { 1 }
        ),
        format!("SPAN_BLOCKS = {}u", span_len.min(1 << 30) / block_len),
    ];
    constants.extend(SOURCES.map(|name| format!("SOURCE_{name} = {}", name == from)));
    constants.extend(format_constants(format));
    constants.extend(lattice.map_or_else(|| own_constants(format), lattice_constants));

    let levels = format.levels().filter(|_| search != Search::Reference);
    constants.extend(levels.into_iter().flat_map(high_effort_constants));
    let fast_search = format.fast_search(weighted).filter(|_| search == Search::Fast);
    constants.extend(fast_search.into_iter().flat_map(fast_constants));
    if let Some(steps) = kernel.scale_steps() {
        constants.push(format!("FIRST_STEP = {}i", steps.start()));
        constants.push(format!("LAST_STEP = {}i", steps.end()));
        constants.push(format!("LLOYD_MAX_LEVELS = {}", floats(&LLOYD_MAX_LEVELS)));
    }
    // naga treats two aliases of one array type as distinct, yet one search may run on both.
    let scales =
        if sub_block_len.pow(2) == block_len { "SubBlock" } else { "array<f32, SUB_BLOCKS>" };
    let entry = match search {
        _ if kernel.scale_steps().is_some() => "encode_scale_search",
        Search::Fast if fast_search.is_some() => "encode_fast",
        Search::Reference | Search::Fast => "encode",
        Search::High => "encode_high_effort",
        Search::Gptq => "encode_panel",
    };
    let entry = format!("fn encode_block() {{ {entry}(); }}");
    let search = lattice.map(|it| least_sum(it.grid)).unwrap_or_default();
    format!("const {};\nalias Scales = {scales};\n{search}{entry}\n", constants.join(";\nconst "))
}

pub fn decoder_prelude(format: Format) -> String {
    let BlockGeometry { block_len, block_bytes, .. } = format.geometry();
    let mut constants =
        vec![format!("BLOCK_LEN = {block_len}u"), format!("BLOCK_BYTES = {block_bytes}u")];
    constants.extend(format_constants(format));
    // The one shader refers to a lattice whatever its format is.
    constants.extend(
        format.lattice().or(Format::IQ1_S.lattice()).into_iter().flat_map(lattice_constants),
    );
    format!("const {};\n", constants.join(";\nconst "))
}

fn format_constants(format: Format) -> Vec<String> {
    let uneven_levels = bytemuck::cast::<_, [u32; 4]>(IQ4_LEVELS).map(|word| format!("{word}u"));
    let mut constants = vec![
        format!("WEIGHTS_PER_SCALE = {}u", format.geometry().sub_block_len),
        format!("IQ4_LEVELS = vec4({})", uneven_levels.join(", ")),
        format!("FP4_LEVELS = {}", floats(&FP4_LEVELS)),
    ];
    constants
        .extend(Format::GGUF_TARGETS.map(|name| format!("FORMAT_{name} = {}", name == format)));
    constants
}

fn own_constants(format: Format) -> Vec<String> {
    match format {
        Format::NBits(nbits) => vec![
            format!("BITS = {}u", nbits.bits),
            format!("SYMMETRIC = {}", nbits.symmetric),
            format!("STANDARD = {}", nbits.standard),
            format!("SCALE_F16 = {}", nbits.scale == Precision::F16),
            format!("SCALE_BF16 = {}", nbits.scale == Precision::BF16),
        ],
        Format::Rtn(rtn) => rtn_constants(rtn),
        Format::Int8 { low, high, .. } => {
            vec![format!("LOW = {low}f"), format!("HIGH = {high}f")]
        }
        _ => Vec::new(),
    }
}

fn high_effort_constants(levels: Levels) -> Vec<String> {
    let (low, high) = if let ScaleStorage::Coded { low, high } = levels.scales {
        (low, high)
    } else {
        (0.0, 0.0)
    };
    let is_stored_as = |it| levels.scales.precision() == it;
    vec![
        format!("LOW_LEVEL = {}f", levels.low),
        format!("HIGH_LEVEL = {}f", levels.high),
        format!("LEVEL_STEP = {}f", levels.step()),
        format!("UNEVEN = {}", levels.are_uneven),
        format!("ANCHORED = {}", levels.are_anchored()),
        format!("MAY_FLIP = {}", levels.may_flip),
        format!("SHIFT_OFFSET = {}", levels.shift == Shift::Offset),
        format!("SHIFT_ZERO_POINT = {}", levels.shift == Shift::ZeroPoint),
        format!("SCALES_CODED = {}", high > 0.0),
        format!("SCALES_GIVEN = {}", matches!(levels.scales, ScaleStorage::Given { .. })),
        format!(
            "GIVEN_ORIGIN = {}f",
            if let ScaleStorage::Given { origin, .. } = levels.scales { origin } else { 0.0 }
        ),
        format!("LOW_CODE = {low}f"),
        format!("HIGH_CODE = {high}f"),
        format!("STORED_F16 = {}", is_stored_as(Precision::F16)),
        format!("STORED_BF16 = {}", is_stored_as(Precision::BF16)),
    ]
}

fn fast_constants(search: FastSearch) -> Vec<String> {
    let candidates = search.candidates.iter().map(|[from, to]| format!("vec2({from}f, {to}f)"));
    vec![
        format!("CANDIDATES = array({})", candidates.collect::<Vec<_>>().join(", ")),
        format!("CANDIDATE_COUNT = {}u", search.candidates.len()),
        format!("NEIGHBOURS = {}u", search.neighbours),
        format!("FRACTION_BITS = {}u", search.fraction_bits),
        format!("WEIGHT_BASE = {}i", search.weight_base),
        format!("WEIGHT_SLOPE = {}i", search.weight_slope),
        format!("MOST_CLIPPED = {MOST_CLIPPED}f"),
    ]
}

fn rtn_constants(format: Rtn) -> Vec<String> {
    let Rtn { code, scaling, precision, rule } = format;
    let minifloat = |it: Minifloat| {
        let least = 127 + it.least_power();
        format!("Minifloat({}u, {}u, {least}u, {}f)", it.bits(), it.mantissa_bits(), it.largest())
    };
    // The shader refers to both of these, so both are defined even if unused.
    let float = if let Code::Float(float) = code { float } else { Minifloat::E4M3 };
    let codebook = if let Code::Level(codebook) = code { codebook } else { Codebook::Nf4 };
    let (codes, boundaries) = codebook.ladder();
    vec![
        format!("BITS = {}u", code.stored_bits()),
        format!("ORIGIN = {}f", format.origin()),
        format!("CODE_FLOAT = {}", matches!(code, Code::Float(_))),
        format!("CODE_LEVEL = {}", matches!(code, Code::Level(_))),
        format!("CODE_AFFINE = {}", matches!(code, Code::Affine { .. })),
        format!("CODE_LLOYD_MAX = {}", code == Code::LloydMax),
        format!("HAS_OUTER_SCALE = {}", format.outer_span().is_some()),
        format!("SCALING_E4M3 = {}", scaling == Scaling::E4M3),
        format!("ROUNDS_POWER_UP = {}", format.rounds_power_up()),
        format!("MLX = {}", rule == Rule::Mlx),
        format!("LLMCOMPRESSOR = {}", rule == Rule::LlmCompressor),
        format!("HAS_ZERO_POINT = {}", code.has_zero_point()),
        format!("SCALING_GROUP = {}", matches!(scaling, Scaling::Group(_))),
        format!("SCALING_MX = {}", scaling == Scaling::Mx),
        format!("SCALING_DUAL_MX = {}", scaling == Scaling::DualMx),
        format!("SCALING_NVFP4 = {}", scaling == Scaling::Nvfp4),
        format!("PRECISION_F16 = {}", precision == Precision::F16),
        format!("PRECISION_BF16 = {}", precision == Precision::BF16),
        format!("EPSILON = {:e}f", precision.epsilon()),
        format!("MSMODELSLIM = {}", rule == Rule::MsModelSlim),
        format!("LOW = {}f", format.range().0),
        format!("HIGH = {}f", format.range().1),
        format!("STEPS = {}f", format.steps()),
        format!("FALLBACK_SCALE = {:e}f", format.fallback_scale()),
        format!("FLOAT = {}", minifloat(float)),
        format!("E4M3 = {}", minifloat(Minifloat::E4M3)),
        format!("LADDER_CODES = array({})", codes.map(|code| format!("{code}u")).join(", ")),
        format!("LADDER_BOUNDARIES = {}", floats(boundaries)),
    ]
}

fn lattice_constants(lattice: Lattice) -> Vec<String> {
    let Lattice { grid, unit, scale_codes, signs, search, fixed } = lattice;
    vec![
        format!("D_PER_ABSMAX = {}f", lattice.d_per_absmax()),
        format!("D_PER_SALIENT = {}f", lattice.d_per_salient()),
        format!("SALIENT_PER_SUM = {}f", SALIENCE / 256.0),
        format!("SEARCHED_PER_STORED = {}f", 1.0 / search.gain),
        format!("UNIT = {unit}f"),
        format!("GROUP_LEN = {}u", grid.group_len),
        format!("LEVEL_COUNT = {}u", grid.levels.len()),
        format!("LEVELS = {}", floats(grid.levels)),
        format!("SCALE_CODES = {scale_codes}u"),
        format!("EVEN_SIGNS = {}", signs == Signs::Even),
        format!("SHIFTED_GROUP = {}", signs == Signs::ShiftedGroup),
        format!("SHIFTS = {}u", if signs.are_shifted() { 2 } else { 1 }),
        format!("SHIFT = {}f", signs.shift()),
        format!("STEP_PER_ABSMAX = {}f", lattice.step_per_absmax()),
        format!("TRIALS = {TRIALS}u"),
        format!("FULL_SCALE = {FULL_SCALE}f"),
        format!("GAP = {GAP}i"),
        format!("PER_LEVEL = {}f", fixed.per_level),
        format!("ORIGIN = {}i", fixed.origin),
        format!("FIXED_SHIFT = {}i", fixed.shift),
        format!("TOP = {}i", fixed.top),
        format!("TOP_BOUNDARY = {}i", fixed.top_boundary),
        format!("GAIN_PER_UNIT = {}f", search.gain / unit),
    ]
}

fn floats(values: &[f32]) -> String {
    format!(
        "array({})",
        values.iter().map(|value| format!("{value}f")).collect::<Vec<_>>().join(", ")
    )
}

/// The twin of `least_cost` in `backend/cpu/search/grid.rs`, with its loops unrolled.
fn least_sum(grid: &Grid) -> String {
    let mut body = String::from("var least = 0xffffffffu;\n");
    let mut uses = [0; 256];
    grid.points.iter().for_each(|&point| uses[usize::from(point as u8)] += 1);
    for &low in &grid.halves().lows {
        let _ = writeln!(body, "let low_{low} = costs[0][{}] + costs[1][{}];", low & 15, low >> 4);
    }
    for branch in grid.halves().runs.chunk_by(|a, b| a.0 >> 4 == b.0 >> 4) {
        let last = branch[0].0 >> 4;
        let _ = writeln!(body, "var rest_{last} = 0xffffffffu;");
        for (high, run) in branch {
            // With the commonest first, runs share prefixes, which a compiler computes only once.
            let mut run = run.clone();
            run.sort_by_key(|&low| Reverse(uses[usize::from(low)]));
            let _ = writeln!(body, "var run_{high} = low_{};", run[0]);
            for lows in run[1..].chunks(8) {
                let with = |least, low| format!("min({least}, low_{low})");
                let least = lows.iter().fold(format!("run_{high}"), with);
                let _ = writeln!(body, "run_{high} = {least};");
            }
            let cost = format!("run_{high} + costs[2][{}]", high & 15);
            let _ = writeln!(body, "rest_{last} = min(rest_{last}, {cost});");
        }
        let _ = writeln!(body, "least = min(least, rest_{last} + costs[3][{last}]);");
    }
    format!("fn least_sum(costs: ptr<function, Costs>) -> u32 {{\n{body}return least;\n}}\n")
}
