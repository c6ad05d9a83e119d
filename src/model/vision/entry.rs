//! One row of a tower's table: a tensor's name in the checkpoint, its name in the mmproj, its shape,
//! and the view that turns the one into the other.

use crate::container::Fault;
use crate::model::names::bias_of;
use crate::model::rope_rows::halves_to_neighbours;
use crate::tensor::Matrix;

/// Red, green and blue.
pub const CHANNELS: usize = 3;

/// The frames of a video that Qwen's and GLM's patches span: `temporal_patch_size`.
pub const FRAMES: usize = 2;

#[derive(Clone)]
pub struct Entry {
    pub source: String,
    pub target: String,
    /// The shape that the checkpoint's tensor has to have.
    pub shape: Vec<usize>,
    pub usage: Usage,
    pub view: View,
    /// Whether the module has a bias too, with a value for each output.
    pub has_bias: bool,
}

/// What ggml does with a tensor, which limits the formats that it may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// The weight of `ggml_mul_mat`, in any format.
    Linear,
    /// A convolution's kernel, or a matrix that the graph transposes: F16 or F32.
    Kernel,
    /// Added, multiplied or interpolated element by element: F32 only.
    Elementwise,
}

#[derive(Clone, Copy)]
pub enum View {
    Whole,
    /// One of Q, K and V, from a fused QKV.
    Third(usize),
    /// One frame of a 3-D convolution, `[E, 3, 2, p, p]`. mtmd adds up two 2-D convolutions.
    Frame(usize),
    /// A matrix over patches in (y, x, channel) order, as a convolution's `[E, 3, p, p]`.
    ChannelsFirst {
        patch: usize,
    },
    /// Q or K, for a RoPE that pairs neighbours where transformers pairs the halves of a head.
    Permuted {
        head_len: usize,
    },
    /// The gain of a norm that stores w and multiplies by 1 + w.
    PlusOne,
}

impl Entry {
    /// A bare parameter or buffer. Both names are complete.
    pub fn tensor(source: &str, target: &str, shape: &[usize]) -> Self {
        Self {
            source: source.into(),
            target: target.into(),
            shape: shape.into(),
            usage: Usage::Elementwise,
            view: View::Whole,
            has_bias: false,
        }
    }

    /// The weight of a module. Both names lack `.weight`.
    fn module(source: &str, target: &str, shape: &[usize]) -> Self {
        Self::tensor(&format!("{source}.weight"), &format!("{target}.weight"), shape)
    }

    pub fn linear(source: &str, target: &str, [outputs, inputs]: [usize; 2]) -> Self {
        Self::module(source, target, &[outputs, inputs]).used_as(Usage::Linear)
    }

    pub fn convolution(source: &str, target: &str, shape: &[usize]) -> Self {
        Self::module(source, target, shape).used_as(Usage::Kernel)
    }

    pub fn positions(source: &str, shape: [usize; 2]) -> Self {
        Self::module(source, "v.position_embd", &shape)
    }

    pub fn rms_norm(source: &str, target: &str, width: usize) -> Self {
        Self::module(source, target, &[width])
    }

    pub fn layer_norm(source: &str, target: &str, width: usize) -> Self {
        Self::module(source, target, &[width]).with_bias()
    }

    /// A linear layer over flattened patches, which mtmd runs as a convolution.
    pub fn flat_patches(source: &str, width: usize, patch: usize) -> Self {
        Self::convolution(source, "v.patch_embd", &[width, patch * patch * CHANNELS])
            .viewed(View::ChannelsFirst { patch })
    }

    /// The two halves of Qwen's and GLM's 3-D patch convolution.
    pub fn video_patches(width: usize, patch: usize, has_bias: bool) -> [Self; FRAMES] {
        let shape = [width, CHANNELS, FRAMES, patch, patch];
        let whole = Self::convolution("patch_embed.proj", "v.patch_embd", &shape);
        let second = Self { target: "v.patch_embd.weight.1".into(), ..whole.clone() };
        [whole.viewed(View::Frame(0)).with_bias_if(has_bias), second.viewed(View::Frame(1))]
    }

    pub fn with_bias(self) -> Self {
        self.with_bias_if(true)
    }

    pub fn with_bias_if(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    pub fn viewed(self, view: View) -> Self {
        Self { view, ..self }
    }

    pub fn used_as(self, usage: Usage) -> Self {
        Self { usage, ..self }
    }

    /// The same entry inside a module that has this name in the checkpoint, and that in the mmproj.
    pub fn within(&self, source: &str, target: &str) -> Self {
        Self {
            source: format!("{source}.{}", self.source),
            target: format!("{target}.{}", self.target),
            ..self.clone()
        }
    }

    pub fn bias(&self) -> Option<Self> {
        if !self.has_bias {
            return None;
        }
        let bias = Self::tensor(&bias_of(&self.source), &bias_of(&self.target), &self.shape[..1]);
        // Of the views that a module with a bias has, only this one changes its outputs.
        Some(if let View::Third(_) = self.view { bias.viewed(self.view) } else { bias })
    }

    /// Applies the view to the checkpoint's tensor, which is called `name` and has the entry's
    /// shape. Returns the result with its shape, in PyTorch's order.
    pub fn apply(&self, name: &str, stored: Matrix) -> Result<(Matrix, Vec<usize>), Fault> {
        let mut shape = self.shape.clone();
        let matrix = match self.view {
            View::Whole => stored,
            View::Third(index) => {
                shape[0] /= 3;
                let outputs = index * shape[0]..(index + 1) * shape[0];
                match shape.len() {
                    1 => stored.with_columns(outputs.collect()),
                    _ => stored.slice(outputs),
                }
            }
            View::Frame(frame) => {
                shape.remove(2);
                // A row is a line of p pixels, and each frame of each channel has p of them.
                let lines = shape[2];
                let rows = (0..stored.rows).filter(|row| row / lines % FRAMES == frame).collect();
                stored.reordered(rows)
            }
            View::ChannelsFirst { patch } => {
                shape = vec![shape[0], CHANNELS, patch, patch];
                let pixels = patch * patch;
                let source_column = |column| column % pixels * CHANNELS + column / pixels;
                let order = (0..CHANNELS * pixels).map(source_column).collect();
                stored.with_columns(order).with_row_len(patch).expect("a patch has whole lines")
            }
            View::Permuted { head_len } => {
                stored.reordered(halves_to_neighbours(shape[0], head_len))
            }
            View::PlusOne => {
                let not_finite = |_| Fault::of_tensor(name, "has NaN or infinity");
                let values = stored.read_all(name).map_err(not_finite)?;
                stored.with_values(&Vec::from_iter(values.iter().map(|value| value + 1.0)))
            }
        };
        Ok((matrix, shape))
    }
}
