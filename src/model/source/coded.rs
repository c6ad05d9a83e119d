//! A quantized weight of a checkpoint. The tensors of its module say by their names, types and
//! shapes how it is coded.

use std::sync::Arc;

use serde_json::Value;

use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::format::{Minifloat, Precision};
use crate::tensor::{Coded, CodedField, DecodeStep, Element, Matrix};

/// The suffixes of the tensors that hold a weight's scales, zero points and other parameters.
const PARTS: [&str; 19] = [
    "weight_scale",
    "weight_shape",
    "weight_g_idx",
    "weight_zero_point",
    "weight_global_scale",
    "weight_offset",
    "weight_dual_scale",
    "weight_scale_inv",
    "qzeros",
    "scales",
    "g_idx",
    "SCB",
    "weight_format",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
];

pub struct CodedWeight<'a> {
    /// What it was called before it was quantized.
    pub name: String,
    pub shape: Vec<usize>,
    pub type_name: String,
    /// None if one of its tensors is too short for that shape.
    pub matrix: Option<Matrix>,
    /// The tensors besides its codes.
    pub parts: Vec<&'a Tensor>,
}

impl<'a> CodedWeight<'a> {
    /// None unless this tensor is the codes of a weight.
    pub fn of(model: &'a Checkpoint, codes: &Tensor) -> Option<Self> {
        if let Some(name) = codes.name.strip_suffix("_blocks") {
            return Self::mxfp4(name, codes, model.tensor(&format!("{name}_scales"))?);
        }
        let endings = ["qweight", "weight", "weight_packed"];
        let stem = endings.into_iter().find_map(|it| codes.name.strip_suffix(it))?;
        let (module, is_gptq) =
            (CodedModule { model, stem, codes }, codes.name.ends_with("qweight"));
        let (type_name, coded) = if is_gptq { module.gptq() } else { module.decode() }?;
        let (mut shape, mut matrix) = (coded.size.to_vec(), Matrix::coded(coded));
        if is_gptq {
            shape.reverse();
            matrix = matrix.map(Matrix::transposed);
        }
        let parts =
            PARTS.iter().filter_map(|suffix| model.tensor(&format!("{stem}{suffix}"))).collect();
        Some(Self { name: format!("{stem}weight"), shape, type_name, matrix, parts })
    }

    /// gpt-oss's experts, as `[experts, outputs, blocks, 16]`.
    fn mxfp4(name: &str, codes: &Tensor, scales: &'a Tensor) -> Option<Self> {
        let &[experts, rows, blocks, 16] = &codes.shape[..] else { return None };
        let is_sound = [codes.dtype, scales.dtype] == [Dtype::U8; 2]
            && scales.shape == [experts, rows, blocks]
            && !scales.shape.contains(&0);
        let matrix = is_sound
            .then(|| Matrix::mxfp4(codes.data.clone(), scales.data.clone(), experts * rows));
        let shape = vec![experts, rows, 32 * blocks];
        Some(Self {
            name: name.into(),
            shape,
            type_name: "fp4_e2m1-mx".into(),
            matrix,
            parts: vec![scales],
        })
    }
}

fn precision_named(name: &str) -> Option<Precision> {
    match name {
        "float32" => Some(Precision::F32),
        "float16" => Some(Precision::F16),
        "bfloat16" => Some(Precision::BF16),
        _ => None,
    }
}

#[derive(Clone, Copy)]
struct CodedModule<'a> {
    model: &'a Checkpoint,
    /// The module's name, with a trailing dot.
    stem: &'a str,
    codes: &'a Tensor,
}

impl<'a> CodedModule<'a> {
    fn part(&self, suffix: &str) -> Option<&'a Tensor> {
        self.model.tensor(&format!("{}{suffix}", self.stem))
    }

    fn decode(&self) -> Option<(String, Coded)> {
        ["nf4", "fp4"]
            .into_iter()
            .find_map(|name| self.bitsandbytes(name))
            .or_else(|| self.llm_int8())
            .or_else(|| self.scaled())
    }

    fn scaled(&self) -> Option<(String, Coded)> {
        let scales = self.part("weight_scale").or(self.part("weight_scale_inv"))?;
        let (&[rows, stored_len], [scale_rows, groups]) =
            (&self.codes.shape[..], matrix_shape(scales)?)
        else {
            return None;
        };
        let float =
            |float: Minifloat| (float.to_string(), Element::Level(float.levels()), float.bits());
        let mut columns = None;
        let (name, element, bits) = match self.codes.dtype {
            Dtype::I8 => ("int8".into(), Element::twos_complement(8), 8),
            Dtype::F8_E4M3 => float(Minifloat::E4M3),
            Dtype::F8_E5M2 => float(Minifloat::E5M2),
            Dtype::U8 if groups.checked_mul(24) == Some(stored_len) => float(Minifloat::E2M3),
            Dtype::U8 => float(Minifloat::E2M1),
            Dtype::I32 => {
                let len = self.stated_columns()?;
                let bits = self.packed_bits(len, stored_len)?;
                columns = Some(len);
                (format!("int{bits}"), Element::counting_from(-1 << (bits - 1), bits), bits)
            }
            _ => return None,
        };
        let row_len = stored_len * self.codes.dtype.bits() / bits;
        let size @ [_, columns] = [rows, columns.unwrap_or(row_len)];
        let (shared, scaling) = match (scale_rows, groups) {
            _ if rows == 0 || columns == 0 => return None,
            (1, 1) => (size, "tensor".into()),
            (_, 1) if scale_rows == rows => ([1, columns], "channel".into()),
            _ if scale_rows == rows => {
                ([1, columns.div_ceil(groups)], columns.div_ceil(groups).to_string())
            }
            _ => (
                self.block_size().filter(|it| {
                    rows.div_ceil(it[0]) == scale_rows && columns.div_ceil(it[1]) == groups
                })?,
                "block".into(),
            ),
        };
        let powers = || (0..256).map(|code| 2f64.powi(code - 127) as f32).collect();
        // compressed-tensors decodes MX and NVFP4 in bf16. MX's power-of-two scales round nothing.
        let (scale_element, precision, scaling) = match scales.dtype {
            Dtype::U8 => (Element::Level(powers()), Precision::F32, "mx".into()),
            Dtype::F8_E4M3 => {
                (Element::Level(Minifloat::E4M3.levels()), Precision::BF16, "nv".into())
            }
            dtype => (Element::Float(dtype.precision()?), dtype.precision()?, scaling),
        };
        let codes = CodedField::new(self.codes.data.clone(), element.clone(), [1, 1], row_len);
        // With activation ordering, a group's columns lie anywhere.
        let column_groups = self.part("weight_g_idx").map(indices);
        let shared = if column_groups.is_some() { [1, 1] } else { shared };
        let by_group = |tensor: &Tensor, element| CodedField {
            column_groups: column_groups.clone(),
            ..CodedField::new(tensor.data.clone(), element, shared, groups)
        };
        let mut coded = Coded::new(size, codes, by_group(scales, scale_element), precision);
        if let Some(divisor) = self.part("weight_global_scale") {
            coded.scale.push((DecodeStep::Divide, floats(divisor, size)?));
        } else if let Some(outer) = self.part("weight_dual_scale") {
            coded.scale.push((DecodeStep::Multiply, floats(outer, [1, 512])?));
        } else if let Some(zero_points) = self.part("weight_zero_point") {
            let field = by_group(zero_points, element);
            let rows_in_word = if zero_points.dtype == Dtype::I32 { 32 / bits } else { 1 };
            coded.zero_points = Some(CodedField { interleaved_rows: rows_in_word, ..field });
        }
        let asymmetric = if coded.zero_points.is_some() { "-asym" } else { "" };
        Some((format!("{name}{asymmetric}-{scaling}"), coded))
    }

    /// The bits per code, from the int32 words in a row. Under 32 columns several widths can give
    /// the same count, and then the config's `num_bits` must settle it.
    fn packed_bits(&self, columns: usize, words: usize) -> Option<usize> {
        let mut widths: Vec<_> =
            (2..=8).filter(|bits| (columns * bits).div_ceil(32) == words).collect();
        if widths.len() > 1 {
            let groups =
                self.model.config.get("quantization_config")?["config_groups"].as_object()?;
            widths.retain(|&bits| groups.values().any(|it| it["weights"]["num_bits"] == bits));
        }
        if let [bits] = widths[..] { Some(bits) } else { None }
    }

    /// The rows and columns that share a scale.
    fn block_size(&self) -> Option<[usize; 2]> {
        let config = self.model.config.get("quantization_config").unwrap_or(&Value::Null);
        let groups = config["config_groups"].as_object().into_iter().flat_map(|it| it.values());
        let mut stated = groups
            .map(|it| &it["weights"]["block_structure"])
            .chain([&config["weight_block_size"]]);
        let Some(sides) = stated.find(|it| it.is_array()) else { return Some([128, 128]) };
        let side = |index: usize| sides[index].as_u64().filter(|&it| it > 0).map(|it| it as usize);
        Some([side(0)?, side(1)?])
    }

    /// weight[i, o] = scale[g, o] · (code[i, o] − zero[g, o]), where g = `g_idx`[i]. The codes are
    /// packed along the inputs i, and the zero points along the outputs o.
    fn gptq(&self) -> Option<(String, Coded)> {
        let config = self.model.config.get("quantization_config")?;
        let bits = config["bits"].as_u64().filter(|bits| [2, 4, 8].contains(bits))? as usize;
        let (scales, zero_points) = (self.part("scales")?, self.part("qzeros")?);
        let (&[words, outputs], [groups, scale_outputs]) =
            (&self.codes.shape[..], matrix_shape(scales)?)
        else {
            return None;
        };
        if config["quant_method"] != "gptq"
            || self.codes.dtype != Dtype::I32
            || scale_outputs != outputs
        {
            return None;
        }
        let inputs = words * 32 / bits;
        let row_groups: Arc<[usize]> = match self.part("g_idx") {
            Some(groups) => indices(groups),
            None => {
                let len = config["group_size"]
                    .as_u64()
                    .filter(|&it| it > 0)
                    .map_or(inputs, |it| it as usize);
                (0..inputs).map(|input| input / len).collect()
            }
        };
        let by_group = |tensor: &Tensor, element, row_len| CodedField {
            row_groups: Some(row_groups.clone()),
            ..CodedField::new(tensor.data.clone(), element, [1, 1], row_len)
        };
        // The first format stores each zero point less one.
        let offset = usize::from(config["checkpoint_format"].as_str().unwrap_or("gptq") == "gptq");
        let levels = (0..1 << bits).map(|code| ((code + offset) % (1 << bits)) as f32).collect();
        let codes = CodedField::new(
            self.codes.data.clone(),
            Element::counting_from(0, bits),
            [1, 1],
            outputs,
        );
        let precision = scales.dtype.precision()?;
        let scales = by_group(scales, Element::Float(precision), outputs);
        let mut coded = Coded::new(
            [inputs, outputs],
            CodedField { interleaved_rows: 32 / bits, ..codes },
            scales,
            precision,
        );
        coded.zero_points = Some(by_group(
            zero_points,
            Element::Level(levels),
            outputs.next_multiple_of(32 / bits),
        ));
        Some((format!("int{bits}-gptq-{}", inputs.div_ceil(groups)), coded))
    }

    fn stated_columns(&self) -> Option<usize> {
        let shape = self.part("weight_shape")?.data.bytes();
        let columns = shape.get(shape.len() / 2..)?.first_chunk()?;
        Some(u32::from_le_bytes(*columns) as usize)
    }

    /// bitsandbytes' LLM.int8(): weight = code / 127 · `SCB`, which is the absmax of each row.
    fn llm_int8(&self) -> Option<(String, Coded)> {
        let absmax = self.part("SCB")?;
        let &[rows, columns] = &self.codes.shape[..] else { return None };
        // Any other format is tiled for one generation of GPUs, and bitsandbytes no longer reads it.
        let is_row_major =
            self.part("weight_format").is_none_or(|format| format.data.bytes() == [0]);
        if self.codes.dtype != Dtype::I8 || absmax.shape != [rows] || columns == 0 || !is_row_major
        {
            return None;
        }
        let levels = (0..=u8::MAX).map(|code| f32::from(code.cast_signed()) / 127.0).collect();
        let codes =
            CodedField::new(self.codes.data.clone(), Element::Level(levels), [1, 1], columns);
        let coded =
            Coded::new([rows, columns], codes, floats(absmax, [1, columns])?, Precision::F32);
        Some(("int8-channel".into(), coded))
    }

    fn bitsandbytes(&self, name: &str) -> Option<(String, Coded)> {
        let state = self.part(&format!("weight.quant_state.bitsandbytes__{name}"))?;
        let state: Value = serde_json::from_slice(state.data.bytes()).ok()?;
        let count = |value: &Value| {
            value.as_u64().filter(|it| (1..1 << 31).contains(it)).map(|it| it as usize)
        };
        let size @ [_, columns] = [count(&state["shape"][0])?, count(&state["shape"][1])?];
        let table = |suffix| {
            self.part(suffix).map(|it| bytemuck::pod_collect_to_vec::<u8, f32>(it.data.bytes()))
        };
        let flat = |tensor: &Tensor, element, run| {
            CodedField::flat(tensor.data.clone(), element, columns, run)
        };

        let (absmax, run) = (self.part("weight.absmax")?, count(&state["blocksize"])?);
        let codes =
            flat(self.codes, Element::HighFirst(table("weight.quant_map")?.try_into().ok()?), 1);
        let precision = precision_named(state["dtype"].as_str()?)?;
        let mut coded =
            Coded::new(size, codes, flat(absmax, Element::Float(Precision::F32), run), precision);
        if let Some(nested) = self.part("weight.nested_absmax") {
            let levels = table("weight.nested_quant_map").filter(|levels| levels.len() == 256)?;
            let offset = vec![state["nested_offset"].as_f64()? as f32; 256];
            coded.scale = vec![
                (DecodeStep::Multiply, flat(absmax, Element::Level(levels), run)),
                (
                    DecodeStep::Multiply,
                    flat(
                        nested,
                        Element::Float(Precision::F32),
                        run * count(&state["nested_blocksize"])?,
                    ),
                ),
                (DecodeStep::Add, flat(absmax, Element::Level(offset), run)),
            ];
        }
        Some((format!("{name}-{run}"), coded))
    }
}

fn indices(tensor: &Tensor) -> Arc<[usize]> {
    tensor.data.bytes().as_chunks().0.iter().map(|it| u32::from_le_bytes(*it) as usize).collect()
}

fn matrix_shape(scales: &Tensor) -> Option<[usize; 2]> {
    let (&rows, rest) = scales.shape.split_first().unwrap_or((&1, &[]));
    Some([rows, rest.iter().product()]).filter(|shape| !shape.contains(&0))
}

fn floats(tensor: &Tensor, shared: [usize; 2]) -> Option<CodedField> {
    let element = Element::Float(tensor.dtype.precision()?);
    Some(CodedField::new(tensor.data.clone(), element, shared, matrix_shape(tensor)?[1]))
}
