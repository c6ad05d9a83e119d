"""Tiny language models with a vision tower."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import texts
from checkpoints import Json
from networks import Network, normal

IMAGE_TOKENS = [
    "<image>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<start_of_image>",
    "<end_of_image>",
    "<|image>",
    "<image|>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "<fake_token_around_image>",
    "<global-img>",
    "<row_1_col_1>",
    "<|image_start|>",
    "<|image_end|>",
    "<|begin_of_image|>",
    "<|end_of_image|>",
]
IDS = {token: texts.VOCABULARY + index for index, token in enumerate(IMAGE_TOKENS)}
PROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
# Gemma 4's clamps, tight enough to cut many values.
BOUNDS = {"input_min": -1.0, "input_max": 1.5, "output_min": -1.25, "output_max": 0.75}


@dataclass(frozen=True, eq=False)
class Multimodal(Network):
    """The fields of Network describe its text model."""

    outer_type: str = ""
    vision: Json = field(default_factory=dict)
    outer: Json = field(default_factory=dict)
    """The settings at the top level of its config."""
    processor: Json = field(default_factory=lambda: PROCESSOR)
    has_tower: bool = True
    """If not, it is saved as a fine-tune of the text model alone is."""

    def build(self, config: Any) -> Any:
        if self.has_tower:
            config.vocab_size += len(IMAGE_TOKENS)
        settings = copy.deepcopy({"vision_config": self.vision} | self.outer)
        config = transformers.AutoConfig.for_model(self.outer_type, text_config=config, **settings)
        config.image_token_id = IDS["<image>"]
        kind: Any = transformers.AutoModelForImageTextToText
        model = kind.from_config(config, dtype=self.dtype, attn_implementation="eager")
        if not self.has_tower:
            del model.model.visual
        for name, buffer in model.named_buffers():
            leaf = name.rpartition(".")[2]
            if leaf in BOUNDS:
                buffer.fill_(BOUNDS[leaf])
            elif leaf in ("std_bias", "std_scale"):
                buffer.copy_(torch.from_numpy(normal(name, *buffer.shape)))
        return model

    def save(self, folder: Path, shard_size: str = "1GB", is_fused: bool = False) -> Path:
        super().save(folder, shard_size, is_fused)
        if self.has_tower:
            tokenizer = texts.tokenizer(self.starts)
            tokenizer.add_special_tokens(IMAGE_TOKENS)
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        return folder


def text_model(
    model_type: str, settings: Json, sections: list[int], **vision: object
) -> Multimodal:
    """Of a family with M-RoPE, for which transformers has no class without a tower."""
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections}
    sizes = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 4}
    return Multimodal(
        f"{model_type}_text",
        settings | {"rope_parameters": rope | settings.get("rope_parameters", {})},
        # llama.cpp cannot add DeepStack's inputs after its last layer.
        layers=3 if "deepstack_visual_indexes" in vision else 2,
        outer_type=model_type,
        vision=sizes | {"patch_size": 4, "out_hidden_size": 64} | vision,
        has_tower=False,
    )
