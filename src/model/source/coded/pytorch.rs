//! The weights that PyTorch's loaders read: compressed-tensors, FP8, GPTQ and bitsandbytes.

use std::sync::Arc;

use super::module::{CodedModule, Recognized, floats, matrix_shape, positive};
use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{Dtype, Tensor};
use crate::format::{Minifloat, Precision};
use crate::tensor::{Coded, CodedField, DecodeStep, Element};

/// How the codes of a weight with scales are stored.
struct CodeType {
    name: String,
    element: Element,
    bits: usize,
    /// The true length of a row. It is set only for codes that are packed into int32, since a row's
    /// last word may be padded.
    columns: Option<usize>,
}

/// The weights that share a scale.
struct ScaleSpan {
    /// The rows and columns of the block that shares a scale.
    shape: [usize; 2],
    name: String,
}

impl CodedModule<'_> {
    pub fn for_pytorch(&self) -> Option<Recognized> {
        self.bitsandbytes("nf4")
            .or_else(|| self.bitsandbytes("fp4"))
            .or_else(|| self.llm_int8())
            .or_else(|| self.scaled())
    }

    /// Recognizes compressed-tensors and similar layouts: weight = (code − zero point) ·
    /// `weight_scale`.
    fn scaled(&self) -> Option<Recognized> {
        let scales = self.part("weight_scale").or(self.part("weight_scale_inv"))?;
        let &[rows, stored_len] = &self.codes.shape[..] else { return None };
        let [scale_rows, groups] = matrix_shape(scales)?;
        let CodeType { name, element, bits, columns } = self.code_type(stored_len, groups)?;
        let row_len = stored_len * self.codes.dtype.bits() / bits;
        let size = [rows, columns.unwrap_or(row_len)];
        let mut span = self.scale_span(size, [scale_rows, groups])?;

        // compressed-tensors decodes MX and NVFP4 in bf16. MX's power-of-two scales round nothing.
        let (scale_element, precision) = match scales.dtype {
            Dtype::U8 => {
                span.name = "mx".into();
                (Element::e8m0(), Precision::F32)
            }
            Dtype::F8_E4M3 => {
                span.name = "nv".into();
                (Element::Level(Minifloat::E4M3.levels()), Precision::BF16)
            }
            dtype => (Element::Float(dtype.precision()?), dtype.precision()?),
        };
        // With GPTQ's act-order, the columns of a group are not next to each other, and this table
        // gives each column's group.
        let column_groups = self.part("weight_g_idx").map(indices);
        if column_groups.is_some() {
            span.shape = [1, 1];
        }
        let by_group = |tensor: &Tensor, element| CodedField {
            column_groups: column_groups.clone(),
            ..CodedField::new(tensor.data.clone(), element, span.shape, groups)
        };
        let codes = CodedField::new(self.codes.data.clone(), element.clone(), [1, 1], row_len);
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
        Some(Recognized { type_name: format!("{name}{asymmetric}-{}", span.name), coded })
    }

    /// Infers the type of the codes, given that a row has `stored_len` elements of their tensor's
    /// dtype, and `groups` scales.
    fn code_type(&self, stored_len: usize, groups: usize) -> Option<CodeType> {
        let float = |float: Minifloat| CodeType {
            name: float.to_string(),
            element: Element::Level(float.levels()),
            bits: float.bits(),
            columns: None,
        };
        Some(match self.codes.dtype {
            Dtype::I8 => CodeType {
                name: "int8".into(),
                element: Element::twos_complement(8),
                bits: 8,
                columns: None,
            },
            Dtype::F8_E4M3 => float(Minifloat::E4M3),
            Dtype::F8_E5M2 => float(Minifloat::E5M2),
            // A group of 32 six-bit codes takes 24 bytes.
            Dtype::U8 if groups.checked_mul(24) == Some(stored_len) => float(Minifloat::E2M3),
            Dtype::U8 => float(Minifloat::E2M1),
            Dtype::I32 => {
                let columns = self.stated_columns()?;
                let bits = self.packed_bits(columns, stored_len)?;
                let element = Element::counting_from(-1 << (bits - 1), bits);
                CodeType { name: format!("int{bits}"), element, bits, columns: Some(columns) }
            }
            _ => return None,
        })
    }

    /// Infers which weights share a scale, from the shapes of the weight and of its scales.
    fn scale_span(&self, [rows, columns]: [usize; 2], scales: [usize; 2]) -> Option<ScaleSpan> {
        let [scale_rows, groups] = scales;
        if rows == 0 || columns == 0 {
            None
        } else if scales == [1, 1] {
            Some(ScaleSpan { shape: [rows, columns], name: "tensor".into() })
        } else if scale_rows == rows {
            let group_len = columns.div_ceil(groups);
            let name = if groups == 1 { "channel".into() } else { group_len.to_string() };
            Some(ScaleSpan { shape: [1, group_len], name })
        } else {
            let [height, width] = self.block_size()?;
            let fits = [rows.div_ceil(height), columns.div_ceil(width)] == scales;
            fits.then(|| ScaleSpan { shape: [height, width], name: "block".into() })
        }
    }

    /// The bits per code, from the int32 words in a row. Under 32 columns several widths can give
    /// the same count, and then the config's `num_bits` must settle it.
    fn packed_bits(&self, columns: usize, words: usize) -> Option<usize> {
        let mut widths: Vec<_> =
            (2..=8).filter(|bits| (columns * bits).div_ceil(32) == words).collect();
        if widths.len() > 1 {
            let groups =
                self.model.config.get("quantization_config")?["config_groups"].as_object()?;
            widths.retain(|&bits| {
                groups
                    .values()
                    .any(|group| group["weights"]["num_bits"].as_u64() == Some(bits as u64))
            });
        }
        if let [bits] = widths[..] { Some(bits) } else { None }
    }

    /// The rows and columns of a block that shares a scale, as in DeepSeek's FP8.
    fn block_size(&self) -> Option<[usize; 2]> {
        let config = self.model.config.get("quantization_config").unwrap_or(&Json::Null);
        let groups = config["config_groups"].as_object().into_iter().flat_map(|all| all.values());
        let of_groups = groups.map(|group| &group["weights"]["block_structure"]);
        match of_groups.chain([&config["weight_block_size"]]).find(|sides| sides.is_array()) {
            Some(sides) => Some([positive(&sides[0])?, positive(&sides[1])?]),
            None => Some([128, 128]),
        }
    }

    /// weight[i, o] = scale[g, o] · (code[i, o] − zero[g, o]), where g = `g_idx`[i]. The codes are
    /// packed along the inputs i, and the zero points along the outputs o.
    pub fn gptq(&self) -> Option<Recognized> {
        let config = self.model.config.get("quantization_config")?;
        let bits = config["bits"].as_u64().filter(|bits| [2, 4, 8].contains(bits))? as usize;
        let scales = self.part("scales")?;
        let zero_points = self.part("qzeros")?;
        let &[words, outputs] = &self.codes.shape[..] else { return None };
        let [groups, scale_outputs] = matrix_shape(scales)?;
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
                let group_len = positive(&config["group_size"]).unwrap_or(inputs);
                (0..inputs).map(|input| input / group_len).collect()
            }
        };
        let by_group = |tensor: &Tensor, element, row_len| CodedField {
            row_groups: Some(row_groups.clone()),
            ..CodedField::new(tensor.data.clone(), element, [1, 1], row_len)
        };
        // With the checkpoint_format `gptq`, each stored zero point is one too small. With
        // `gptq_v2` it is exact.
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
        Some(Recognized { type_name: format!("int{bits}-gptq-{}", inputs.div_ceil(groups)), coded })
    }

    /// The weight's number of columns: the second of the two integers in `weight_shape`, which are
    /// int32 or int64.
    fn stated_columns(&self) -> Option<usize> {
        let shape = self.part("weight_shape")?.data.bytes();
        let columns = shape.get(shape.len() / 2..)?.first_chunk()?;
        Some(u32::from_le_bytes(*columns) as usize)
    }

    /// bitsandbytes' LLM.int8(): weight = code / 127 · `SCB`, which is the absmax of each row.
    fn llm_int8(&self) -> Option<Recognized> {
        let absmax = self.part("SCB")?;
        let &[rows, columns] = &self.codes.shape[..] else { return None };
        // A weight that is not row-major is tiled for one generation of GPUs, and bitsandbytes no
        // longer reads it.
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
        Some(Recognized { type_name: "int8-channel".into(), coded })
    }

    /// bitsandbytes' 4-bit weights: weight = `quant_map`[code] · `absmax`. `name` is nf4 or fp4.
    fn bitsandbytes(&self, name: &str) -> Option<Recognized> {
        let state = self.part(&format!("weight.quant_state.bitsandbytes__{name}"))?;
        let state = json::parse(str::from_utf8(state.data.bytes()).ok()?).ok()?;
        let count = |value: &Json| positive(value).filter(|&count| count < 1 << 31);
        let rows = count(&state["shape"][0])?;
        let columns = count(&state["shape"][1])?;
        let block_len = count(&state["blocksize"])?;
        let precision = Precision::from_torch_name(state["dtype"].as_str()?)?;
        let table =
            |suffix| Some(bytemuck::pod_collect_to_vec::<u8, f32>(self.part(suffix)?.data.bytes()));
        // bitsandbytes flattens the weight, so a block may run on from one row into the next.
        let flat = |tensor: &Tensor, element, shared_by| {
            CodedField::flat(tensor.data.clone(), element, columns, shared_by)
        };

        let absmax = self.part("weight.absmax")?;
        let levels = table("weight.quant_map")?.try_into().ok()?;
        let codes = flat(self.codes, Element::HighFirst(levels), 1);
        let scales = flat(absmax, Element::Float(Precision::F32), block_len);
        let mut coded = Coded::new([rows, columns], codes, scales, precision);
        // Double quantization: absmax = `nested_quant_map`[code] · `nested_absmax` + `nested_offset`.
        if let Some(nested_absmax) = self.part("weight.nested_absmax") {
            let levels = table("weight.nested_quant_map").filter(|levels| levels.len() == 256)?;
            let offset = vec![state["nested_offset"].as_f64()? as f32; 256];
            let nested_len = block_len * count(&state["nested_blocksize"])?;
            let nested_scales = flat(nested_absmax, Element::Float(Precision::F32), nested_len);
            coded.scale = vec![
                (DecodeStep::Multiply, flat(absmax, Element::Level(levels), block_len)),
                (DecodeStep::Multiply, nested_scales),
                (DecodeStep::Add, flat(absmax, Element::Level(offset), block_len)),
            ];
        }
        Some(Recognized { type_name: format!("{name}-{block_len}"), coded })
    }
}

fn indices(tensor: &Tensor) -> Arc<[usize]> {
    tensor
        .data
        .bytes()
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from_le_bytes(*word) as usize)
        .collect()
}
