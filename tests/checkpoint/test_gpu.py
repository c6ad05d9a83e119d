"""The shaders write the CPU's bytes. Each format costs a compilation, so this is a sample."""

import pytest

from checkpoints import Model, read

pytestmark = pytest.mark.usefixtures("adapter")


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ("W4A16", "BF16"),
        ("W4A16 --block-size 32 --asymmetric", "F16"),
        ("W8A8_DYNAMIC", "F32"),
        ("FP8_DYNAMIC", "BF16"),
        ("FP8_BLOCK", "F16"),
        ("MXFP4", "BF16"),
        ("MXFP6", "F16"),
        ("NVFP4", "BF16"),
        ("nf4", "BF16"),
        ("W8A8_MXFP8 --layout ascend", "BF16"),
        ("W4A4_MXFP4_DUALSCALE", "BF16"),
    ],
)
def test_the_shader_alone_writes_the_same_tensors(requant, arguments, dtype):
    requant.quantize(Model(dtype), arguments)
    report = requant.quantize(None, f"{arguments} --backend gpu", "in gpu")
    assert read(requant.folder / "gpu") == read(requant.output)
    assert (report["backend"], report["redone_on_cpu"]) == ("gpu", 0)
