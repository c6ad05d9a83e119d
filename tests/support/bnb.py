"""bitsandbytes as a judge that gives the same verdict on every processor.

Its AVX-512 kernels assume that each row holds whole blocks, and misread other rows even in its own
round trip. With AVX-512 BF16 its product also takes rows only 32 at a time. Such shapes go to its
portable decoder, which is written in PyTorch.
"""

from functools import partial

import torch
from bitsandbytes.backends.default.ops import _dequantize_4bit_compute
from bitsandbytes.functional import QuantState, dequantize_4bit, get_4bit_type
from bitsandbytes.nn import Linear4bit

PRODUCT_ROWS = 32

# Without torch.compile, which would take seconds for each new shape.
portable_decoder = _dequantize_4bit_compute.__wrapped__


def has_whole_blocks(state: QuantState) -> bool:
    return bool(state.shape[-1] % state.blocksize == 0)


def dequantize(packed: torch.Tensor, state: QuantState) -> torch.Tensor:
    if has_whole_blocks(state):
        return dequantize_4bit(packed, state)
    assert not state.nested, "the portable decoder takes plain scales"
    levels = get_4bit_type(state.quant_type, device="cpu")
    codes = packed.view(torch.uint8).flatten()
    return portable_decoder(codes, state.absmax, levels, state.blocksize, state.shape, state.dtype)


def portable_forward(layer: Linear4bit, inputs: torch.Tensor) -> torch.Tensor:
    weight = dequantize(layer.weight.data, layer.weight.quant_state).to(inputs.dtype)
    bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
    return torch.nn.functional.linear(inputs, weight, bias)


def run_odd_shapes_portably(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            state = layer.weight.quant_state
            if not has_whole_blocks(state) or layer.out_features % PRODUCT_ROWS:
                layer.forward = partial(portable_forward, layer)
