//! Checks on the shaders that need no adapter.
//!
//! A software adapter neither fuses nor approximates, so matching the CPU there does not prove that
//! a shader keeps to `exact.wgsl`. Walking the shader's IR does.

use std::mem::offset_of;

use naga::valid::{Capabilities, FunctionInfo, ValidationFlags, Validator};
use naga::{
    AddressSpace, Barrier, BinaryOperator, Expression, Function, MathFunction, Module, ScalarKind,
    Statement,
};

use crate::backend::chunk::Search;
use crate::backend::gpu::kernel::SOURCES;
use crate::backend::gpu::slot::{KernelReport, Params};
use crate::backend::gpu::stream::DispatchHeader;
use crate::backend::gpu::{Kernel, Operation, shader_source};
use crate::format::{Code, Format, NBits, Precision, Rtn, Rule, Scaling};

fn parse(source: &str) -> Module {
    naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)))
}

/// The functions that use float arithmetic which a GPU may fuse, regroup or approximate.
fn offenders(source: &str) -> Vec<String> {
    let module = parse(source);
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let main = (&module.entry_points[0].function, info.get_entry_point(0));
    let offends =
        |(function, info): &(&Function, &FunctionInfo)| !is_exact(&module, function, info);
    functions
        .chain([main])
        .filter(offends)
        .filter_map(|(function, _)| function.name.clone())
        .collect()
}

fn is_exact(module: &Module, function: &Function, info: &FunctionInfo) -> bool {
    // In these two a float is only a guess that integers correct, which another test proves.
    if matches!(function.name.as_deref(), Some("quotient_bits" | "root")) {
        return true;
    }
    // The operands of these two are so short that their products are exact.
    if matches!(function.name.as_deref(), Some("sub_short_product" | "add_products")) {
        return true;
    }
    // These have one operator, whose result goes to something that it cannot be fused with.
    let needs_no_pin = matches!(function.name.as_deref(), Some("round_product" | "sum_bits"));
    let is_float = |handle| {
        let ty = std::ops::Index::<naga::Handle<Expression>>::index(info, handle)
            .ty
            .inner_with(&module.types);
        ty.scalar_kind() == Some(ScalarKind::Float)
    };
    let is_pinned = |handle| {
        function.body.iter().any(|statement| {
            matches!(statement, Statement::Call { function, arguments, .. }
                if module.functions[*function].name.as_deref() == Some("pin") && arguments == &[handle])
        })
    };
    // Constant operands that naga folded stay in the arena, but nothing refers to them.
    let mut live = function.expressions.iter().filter(|(handle, _)| info[*handle].ref_count > 0);
    live.all(|(handle, expression)| match *expression {
        Expression::Binary { op, left, .. } if is_float(handle) => {
            use BinaryOperator::*;
            // One operator on the function's own arguments, with nothing to fuse it to.
            let is_argument = matches!(function.expressions[left], Expression::FunctionArgument(_));
            matches!(op, Add | Subtract | Multiply)
                && is_argument
                && (needs_no_pin || is_pinned(handle))
        }
        Expression::Math { fun, arg, .. } if is_float(handle) || is_float(arg) => {
            use MathFunction::*;
            matches!(fun, Abs | Min | Max | Clamp | Round | Trunc | Floor)
        }
        Expression::Unary { .. } => !is_float(handle),
        _ => true,
    })
}

#[test]
fn every_shader_is_valid_and_keeps_to_exact_arithmetic() {
    let encoders = Kernel::all().zip(SOURCES.into_iter().cycle());
    for kernel in encoders
        .map(|(kernel, from)| kernel.reading(from))
        .chain([Kernel::Arithmetic, Kernel::Carry])
    {
        assert_eq!(offenders(&shader_source(kernel)), [""; 0], "{kernel:?}");
    }
}

#[test]
fn inexact_arithmetic_is_noticed() {
    let source = shader_source(Kernel::Encode {
        from: Format::F16,
        format: Format::Q8_0,
        weighted: false,
        search: Search::Reference,
    });
    for (exact, sloppy, function) in [
        ("mul(x[i], multiplier)", "x[i] * multiplier", "encode"),
        ("div(abs(absmax(&x)), 127.0)", "abs(absmax(&x)) / 127.0", "encode"),
        ("found[i] = mul(x[i], x[i])", "found[i] = fma(x[i], x[i], 0.0)", "squares"),
        ("= to_half(value)", "= pack2x16float(vec2(value, 0.0))", "checked_half"),
        ("pin(a * b)", "a * b", "mul"),
    ] {
        assert_eq!(offenders(&source.replace(exact, sloppy)), [function], "{sloppy}");
    }
}

#[test]
fn the_serial_number_follows_a_barrier_for_all_other_stores() {
    let module = parse(&shader_source(Kernel::Arithmetic));
    let (_, function) =
        module.functions.iter().find(|it| it.1.name.as_deref() == Some("finish")).unwrap();
    let is_idle = |it: &&Statement| matches!(it, Statement::Emit(_) | Statement::Return { .. });
    let last: Vec<_> = function.body.iter().rev().filter(|it| !is_idle(it)).take(2).collect();
    // The `if` is the one in which the first invocation reports.
    assert!(
        matches!(last[..], [Statement::If { .. }, Statement::ControlBarrier(Barrier::STORAGE)]),
        "it ends in {last:?}"
    );
}

/// The tests with a device try only a few members of each family, and not the largest blocks.
#[test]
fn the_largest_codes_fit_in_workgroup_memory_at_every_group_length() {
    let limit = wgpu::Limits::downlevel_defaults().max_compute_workgroup_storage_size;
    for group_len in [16, 32, 64, 128, 256] {
        let nbits = Format::NBits(NBits { bits: 8, group_len, ..NBits::DEFAULT });
        let rtn = Format::Rtn(Rtn {
            code: Code::int(8, false, true),
            scaling: Scaling::Group(group_len),
            precision: Precision::F32,
            rule: Rule::LlmCompressor,
        });
        for (format, search) in
            [(nbits, Search::Reference), (nbits, Search::High), (rtn, Search::Gptq)]
        {
            let kernel = Kernel::Encode {
                from: Format::F32,
                format,
                weighted: search.is_high_effort(),
                search,
            };
            let module = parse(&shader_source(kernel));
            let shared = module
                .global_variables
                .iter()
                .filter(|(_, it)| it.space == AddressSpace::WorkGroup);
            let sizes = shared.map(|(_, it)| {
                module.types[it.ty].inner.size(module.to_ctx()).next_multiple_of(16)
            });
            assert!(sizes.sum::<u32>() <= limit, "{kernel:?}");
        }
    }
}

#[test]
fn the_structs_have_the_same_layout_on_both_sides() {
    let modules =
        [Kernel::Arithmetic, Kernel::Model(Operation::Copy)].map(|it| parse(&shader_source(it)));
    let layout = |name: &str| -> Vec<(&str, usize)> {
        let mut types = modules.iter().flat_map(|module| module.types.iter());
        let found = types.find(|(_, ty)| ty.name.as_deref() == Some(name)).unwrap();
        let naga::TypeInner::Struct { members, span } = &found.1.inner else { panic!("{name}") };
        let members =
            members.iter().map(|member| (member.name.as_deref().unwrap(), member.offset as usize));
        members.chain([("end", *span as usize)]).collect()
    };
    macro_rules! host_layout {
        ($name:ty: $($field:ident),+) => {
            [$((stringify!($field), offset_of!($name, $field)),)+ ("end", size_of::<$name>())]
        };
    }
    assert_eq!(
        layout("Params"),
        host_layout!(Params: zero, block_count, blocks_per_row, earlier_panels, serial)
    );
    assert_eq!(layout("Report"), host_layout!(KernelReport: serial, redo));
    assert_eq!(
        layout("Header"),
        host_layout!(DispatchHeader: serial, first_group, x, side, y, state)
    );
}
