// What the shaders that run a model share. Each defines its `Arguments` and `run(group, lane)`, and
// the host adds `LANES`, the invocations in a workgroup.
//
// Their results need not have the CPU's bits, so they alone use plain float arithmetic.

// The twin of `Header` in src/backend/gpu/stream/queue.rs.
struct Header {
    serial: u32,
    // A large operation is several dispatches, and each starts at a workgroup of its own.
    first_group: u32,
    // The start and the length of each operand within its buffer, in words.
    x: vec2<u32>,
    side: vec2<u32>,
    y: vec2<u32>,
    state: vec2<u32>,
}

@group(0) @binding(0) var<uniform> header: Header;
@group(0) @binding(1) var<uniform> args: Arguments;
// Operands may lie in the same buffer, which wgpu allows only if all are bound for writing.
@group(0) @binding(2) var<storage, read_write> x_words: array<u32>;
@group(0) @binding(3) var<storage, read_write> side_words: array<u32>;
@group(0) @binding(4) var<storage, read_write> y_words: array<u32>;
@group(0) @binding(5) var<storage, read_write> state_words: array<u32>;
// The serial number of the latest dispatch, if that and all before it have run.
@group(0) @binding(6) var<storage, read_write> receipt: u32;

fn x_len() -> u32 { return header.x[1]; }
fn y_len() -> u32 { return header.y[1]; }
fn state_len() -> u32 { return header.state[1]; }

fn x(i: u32) -> f32 { return bitcast<f32>(x_words[header.x[0] + i]); }
fn side(i: u32) -> u32 { return side_words[header.side[0] + i]; }
fn side_float(i: u32) -> f32 { return bitcast<f32>(side(i)); }
fn y(i: u32) -> f32 { return bitcast<f32>(y_words[header.y[0] + i]); }
fn set_y(i: u32, value: f32) { y_words[header.y[0] + i] = bitcast<u32>(value); }
fn add_to_y(i: u32, value: f32) { set_y(i, y(i) + value); }
fn state(i: u32) -> f32 { return bitcast<f32>(state_words[header.state[0] + i]); }
fn set_state(i: u32, value: f32) { state_words[header.state[0] + i] = bitcast<u32>(value); }

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    run(header.first_group + id.x, lane);
    if id.x == 0u && lane == 0u && receipt == header.serial - 1u {
        receipt = header.serial;
    }
}

var<workgroup> parts: array<f32, LANES>;

// The sum or the maximum of every lane's `own`.
fn reduce(lane: u32, own: f32, is_maximum: bool) -> f32 {
    workgroupBarrier();
    parts[lane] = own;
    for (var step = LANES / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if lane < step {
            let other = parts[lane + step];
            parts[lane] = select(parts[lane] + other, max(parts[lane], other), is_maximum);
        }
    }
    workgroupBarrier();
    return parts[0];
}

fn sigmoid(value: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-value, 80.0)));
}

// Some drivers' tanh is NaN for large arguments.
fn soft_cap(value: f32, cap: f32) -> f32 {
    return cap * tanh(clamp(value / cap, -15.0, 15.0));
}
