//! The codebooks of bitsandbytes' NF4 and FP4 (`get_4bit_type`), also used by ONNX's MatMulBnb4.

use std::sync::LazyLock;

/// The codes sorted by level, and the 15 thresholds between them.
type Ladder = ([u32; 16], [f32; 15]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codebook {
    /// Quantiles of the normal distribution, from the QLoRA paper.
    Nf4,
    /// bitsandbytes' FP4. Unlike E2M1's, its smallest positive level is 1/192 of the largest.
    Fp4,
    /// The same levels, rounded as by ONNX Runtime's `QuantizeOneFP4`, which keeps a zero's sign.
    OnnxFp4,
}

impl Codebook {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nf4 => "nf4",
            Self::Fp4 | Self::OnnxFp4 => "fp4",
        }
    }

    pub fn ladder(self) -> &'static Ladder {
        static LADDERS: LazyLock<[Ladder; 3]> =
            LazyLock::new(|| [Codebook::Nf4.sorted(), Codebook::Fp4.sorted(), onnx_fp4_ladder()]);
        &LADDERS[self as usize]
    }

    fn sorted(self) -> Ladder {
        let levels = self.levels();
        let mut codes = std::array::from_fn(|code| code as u32);
        codes.sort_by(|&a, &b| levels[a as usize].total_cmp(&levels[b as usize]));
        let level = |rung: usize| levels[codes[rung] as usize];
        (codes, std::array::from_fn(|rung| (level(rung) + level(rung + 1)) / 2.0))
    }

    /// The level of each code, for a block whose absmax is 1.
    #[rustfmt::skip]
    pub fn levels(self) -> [f32; 16] {
        match self {
            Self::Nf4 => [
                -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43,
                -0.091_050_036, 0.0, 0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24,
                0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
            ],
            Self::Fp4 | Self::OnnxFp4 => [
                0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0,
                0.0, -0.0625, -8.0, -12.0, -4.0, -6.0, -2.0, -3.0,
            ].map(|level| level / 12.0),
        }
    }
}

/// The midpoints have only as many digits as ONNX Runtime gives them.
fn onnx_fp4_ladder() -> Ladder {
    let midpoints: [f32; 7] = [
        0.002_604_17,
        0.085_937_5,
        0.208_333_33,
        0.291_666_66,
        0.416_666_7,
        0.583_333,
        0.833_333_3,
    ];
    let boundary = |rung: usize| match rung {
        ..7 => -midpoints[6 - rung].next_up(),
        // A GPU may flush anything nearer to zero, which would be subnormal.
        7 => -f32::MIN_POSITIVE,
        _ => midpoints[rung - 8],
    };
    ([11, 10, 13, 12, 15, 14, 9, 8, 0, 1, 6, 7, 4, 5, 2, 3], std::array::from_fn(boundary))
}
