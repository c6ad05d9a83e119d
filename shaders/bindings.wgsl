// What passes between the host and every shader.

struct Params {
    zero: u32,
    block_count: u32,
    blocks_per_row: u32,
    // For GPTQ: how many panels of columns lie before this one.
    earlier_panels: u32,
    // Differs for each dispatch, so that the host can tell a fresh report from a stale one.
    serial: u32,
}

// What a workgroup says about its blocks: one bit for each that the CPU has to redo.
struct Report {
    serial: u32,
    redo: array<u32, 8>,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> source: array<vec4<u32>>;
// f32 bits: an i-quant grid, each column's importance, then each row's scales or mean square. GPTQ
// has its own layout, in gptq/strip.wgsl.
@group(0) @binding(2) var<storage, read> side_inputs: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read_write> encoded: array<u32>;
@group(0) @binding(4) var<storage, read_write> reports: array<Report>;
