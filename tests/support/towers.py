"""A tiny model of each kind of vision tower, and the judge of an mmproj: what mtmd sees with it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import mtmd
from checkpoints import Array, Json
from families import DELTA_NET, NETWORKS
from multimodal import IDS, PROCESSOR, Multimodal, text_model
from networks import Network
from program import skip

PATCH = 4
VIT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": PATCH,
}
# The picture's height and width, which no processor changes.
OBLONG = 24, 48
SQUARE = 24, 24


def with_tower(text: Network, outer_type: str = "", **fields: Any) -> Multimodal:
    own = {it.name: getattr(text, it.name) for it in dataclasses.fields(text)}
    own |= {"outer_type": outer_type} if outer_type else {}
    own |= fields
    own["has_tower"] = True
    return Multimodal(**own)


QWEN3_5 = text_model(
    "qwen3_5",
    DELTA_NET | {"rope_parameters": {"partial_rotary_factor": 0.5}},
    [3, 3, 2],
    num_position_embeddings=64,
)
PIXTRAL_VIT = VIT | {"image_size": 48, "hidden_act": "silu"}
GEMMA4_VIT = VIT | {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "position_embedding_size": 20,
    "use_clipped_linears": True,
    "standardize": True,
}

TOWERS = {
    "qwen3_5": with_tower(QWEN3_5),
    "qwen3_vl": with_tower(NETWORKS["qwen3_vl"]),
    "qwen3_vl_moe": with_tower(NETWORKS["qwen3_vl_moe"]),
    "qwen2_5_vl": with_tower(NETWORKS["qwen2_5_vl"]),
    "gemma3": with_tower(
        NETWORKS["gemma3"],
        "gemma3",
        vision=VIT | {"image_size": 24},
        outer={"mm_tokens_per_image": 9},
    ),
    "gemma4": with_tower(
        NETWORKS["gemma4_moe"], "gemma4", vision=GEMMA4_VIT, processor={"do_normalize": False}
    ),
    "mistral3": with_tower(NETWORKS["mistral"], "mistral3", vision=PIXTRAL_VIT),
    "ministral3": with_tower(NETWORKS["ministral3"], "mistral3", vision=PIXTRAL_VIT),
    "smolvlm": with_tower(
        NETWORKS["llama"],
        "smolvlm",
        vision=VIT | {"image_size": 24},
        outer={"scale_factor": 3, "pad_token_id": 0},
        processor=PROCESSOR | {"size": {"longest_edge": 24}},
    ),
    "lfm2_vl": with_tower(
        NETWORKS["lfm2"],
        "lfm2_vl",
        vision=VIT | {"model_type": "siglip2_vision_model", "num_patches": 64},
        outer={"projector_hidden_size": 96},
    ),
    "glm_ocr": with_tower(NETWORKS["glm_ocr"]),
}


def picture(network: Multimodal) -> Array:
    """Noise, as [height, width, channel]."""
    size = SQUARE if network.outer_type in ("gemma3", "smolvlm") else OBLONG
    # Qwen2.5-VL's windows are 112 pixels wide.
    size = (24, 128) if network.outer_type == "qwen2_5_vl" else size
    return np.random.RandomState(0).randint(0, 256, (*size, 3), np.uint8)


def image_inputs(network: Multimodal, tiles: int) -> Json:
    """What the model's image processor makes of the picture."""
    mean = np.array(network.processor.get("image_mean", 0))
    std = np.array(network.processor.get("image_std", 1))
    pixels = torch.from_numpy((picture(network) / 255 - mean) / std).float()
    height, width, _ = pixels.shape
    rows, columns = height // PATCH, width // PATCH
    planes = pixels.permute(2, 0, 1)
    patches = (
        pixels.view(rows, PATCH, columns, PATCH, 3).transpose(1, 2).reshape(1, -1, 3 * PATCH**2)
    )
    match network.outer_type:
        case "gemma3":
            return {"pixel_values": planes[None]}
        case "smolvlm":
            return {"pixel_values": planes.repeat(1, tiles, 1, 1, 1)}
        case "mistral3":
            return {"pixel_values": planes[None], "image_sizes": torch.tensor([[height, width]])}
        case "gemma4":
            places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            return {"pixel_values": patches, "image_position_ids": places[None]}
        case "lfm2_vl":
            return {
                "pixel_values": patches,
                "spatial_shapes": torch.tensor([[rows, columns]]),
                "pixel_attention_mask": torch.ones(1, rows * columns),
            }
    # A patch is (channel, frame, y, x) with the picture in both frames, and they come 2 x 2.
    video = planes[:, None].repeat(1, 2, 1, 1).view(3, 2, rows // 2, 2, PATCH, -1, 2, PATCH)
    return {
        "pixel_values": video.permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(rows * columns, -1),
        "image_grid_thw": torch.tensor([[1, rows, columns]]),
    }


@contextlib.contextmanager
def as_build_9222(network: Multimodal, model: Any) -> Iterator[None]:
    """Gives transformers' model the differences of that build, which no file can remove."""
    inner = model.model

    def rms_norm(x: torch.Tensor, epsilon: float) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon)

    with contextlib.ExitStack() as changes:
        if network.outer_type.startswith("qwen3"):
            # It resamples the table of positions with antialiasing, and does not align corners.
            rows, columns = (side // PATCH for side in OBLONG)
            side = inner.visual.num_grid_per_side
            table = inner.visual.pos_embed.weight.T.reshape(1, -1, side, side)
            table = torch.nn.functional.interpolate(
                table, (rows, columns), mode="bilinear", antialias=True
            )
            grouped = table.view(-1, rows // 2, 2, columns // 2, 2).permute(1, 3, 2, 4, 0)
            # The model takes a weighted mean of four rows for each patch.
            four_times = grouped.reshape(rows * columns, 1, -1).expand(-1, 4, -1)
            hook = inner.visual.pos_embed.register_forward_hook(lambda *_: four_times)
            changes.enter_context(hook)
        elif network.outer_type == "gemma4":
            # It has the last norm after the projection, and not before it.
            project = inner.embed_vision.embedding_projection

            def embed(inputs_embeds: torch.Tensor) -> torch.Tensor:
                return rms_norm(project(inputs_embeds), 1e-6)

            def unmask(_: object, arguments: Any, named: Json) -> tuple[Any, Json]:
                is_image = named["mm_token_type_ids"][0].bool()
                is_seen = torch.ones(len(is_image), len(is_image)).tril().bool()
                is_seen |= is_image[:, None] & is_image
                mask = torch.where(is_seen, 0, -torch.inf)[None, None]
                masks = {"full_attention": mask, "sliding_attention": mask}
                return arguments, named | {"attention_mask": masks}

            changes.enter_context(mock.patch.object(inner.embed_vision, "forward", embed))
            # An image's tokens see each other both ways in every layer of the text model.
            changes.enter_context(inner.register_forward_pre_hook(unmask, with_kwargs=True))
        elif network.outer_type == "glm_ocr":
            # It normalizes the patches, as GLM-4V does.
            hook = inner.visual.patch_embed.register_forward_hook(
                lambda _, __, patches: rms_norm(patches, 1e-5)
            )
            changes.enter_context(hook)
        yield


def by_transformers(network: Multimodal, model: Any, seen: mtmd.Reading) -> tuple[Array, Array]:
    """The picture's embeddings as mtmd arranges them, and the logits after the same prompt."""
    ids = torch.tensor([[IDS["<image>"] if it is None else it for it in seen["tokens"]]])
    is_image = ids == IDS["<image>"]
    images = image_inputs(network, len(seen["images"]))
    inputs: Json = {}
    if "image_grid_thw" in images or network.outer_type == "gemma4":
        inputs["mm_token_type_ids"] = is_image.long()
    elif network.outer_type == "gemma3":
        inputs["token_type_ids"] = is_image.long()
    elif network.outer_type == "mistral3":
        row_len = OBLONG[1] // (2 * PATCH)
        ids[0, is_image[0].nonzero()[row_len :: row_len + 1]] = IDS["[IMG_BREAK]"]

    given: Json = {}
    text = getattr(model.model, "text_model", None) or model.model.language_model
    keep = text.register_forward_pre_hook(lambda _, __, it: given.update(it), with_kwargs=True)
    with torch.no_grad(), keep, as_build_9222(network, model):
        logits = model(input_ids=ids, **images, **inputs).logits[0, -1]
    parts = [given["inputs_embeds"][is_image], *(given.get("deepstack_visual_embeds") or [])]
    return torch.cat(parts, dim=1).numpy().ravel(), logits.numpy()


def see(network: Multimodal, model_file: Path, mmproj: Path) -> mtmd.Reading:
    if "REQUANT_LLAMA_BIN" not in os.environ:
        skip("tests that need llama.cpp (tests/run sets REQUANT_LLAMA_BIN)")
    pixels = picture(network)
    return mtmd.read(model_file, mmproj, pixels.tobytes(), pixels.shape[1])


def errors(network: Multimodal, report: Json, folder: Path, model: Any = None) -> list[float]:
    """How far llama.cpp is from transformers with the two files of this report: the relative error
    of the picture's embeddings, and that of the logits after it."""
    model_file, mmproj = (folder / output["path"] for output in report["outputs"])
    seen = see(network, model_file, mmproj)
    found = np.concatenate(seen["images"]), np.array(seen["logits"])
    expected = by_transformers(network, model or network.model, seen)
    pairs = zip(found, expected, strict=True)
    return [float(np.linalg.norm(ours - peer) / np.linalg.norm(peer)) for ours, peer in pairs]
