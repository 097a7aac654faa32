"""ResNet-18 with the weights of timm/resnet18.a1_in1k, and the preprocessing that they expect."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def _conv(width: int, size: int, stride: int, name: str) -> nn.Module:
    return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=name)


def _norm(name: str) -> nn.Module:
    return nn.BatchNorm(use_running_average=True, name=name)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        y = nn.relu(_norm("bn1")(_conv(self.width, 3, self.stride, "conv1")(x)))
        y = _norm("bn2")(_conv(self.width, 3, 1, "conv2")(y))
        if self.stride > 1:
            x = _norm("downsample_1")(_conv(self.width, 1, self.stride, "downsample_0")(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.relu(_norm("bn1")(_conv(64, 7, 2, "conv1")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            x = Block(width, 1 if stage == 1 else 2, name=f"layer{stage}_0")(x)
            x = Block(width, 1, name=f"layer{stage}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean(axis=(1, 2)))


def variables() -> Any:
    from flax.traverse_util import unflatten_dict
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    flat = {}
    for key, x in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
        *path, leaf = key.replace(".0.", "_0.").replace(".1.", "_1.").split(".")
        if leaf.startswith("running_"):
            flat["batch_stats", *path, leaf.removeprefix("running_")] = x
        elif leaf == "weight" and x.ndim > 1:
            flat["params", *path, "kernel"] = x.transpose(*range(2, x.ndim), 1, 0)
        elif leaf != "num_batches_tracked":
            flat["params", *path, "scale" if leaf == "weight" else leaf] = x
    return unflatten_dict(flat)


def make() -> tuple[Any, Any]:
    weights = variables()
    return (lambda x: ResNet18().apply(weights, x)), jax.ShapeDtypeStruct((1, 224, 224, 3), "f4")


def preprocess(picture: Any) -> Any:
    from PIL import Image, ImageOps

    pixels = np.asarray(ImageOps.fit(picture, (224, 224), Image.Resampling.BICUBIC), np.float32)
    return (pixels / 255 - _MEAN) / _DEVIATION
