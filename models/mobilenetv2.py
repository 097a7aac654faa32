"""MobileNetV2 (Sandler et al., 2018) at width 1.0, in NNX. Call `.eval()` on it for inference."""

import jax
from flax import nnx

# Each stage's expansion factor, output channels, number of blocks and first stride.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class ConvNorm(nnx.Module):
    """A convolution and batch normalisation, then ReLU6 unless it is `linear`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        *,
        linear: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        self.bn = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
        self.linear = linear

    def __call__(self, x: jax.Array) -> jax.Array:
        y: jax.Array = self.bn(self.conv(x))
        return y if self.linear else nnx.relu6(y)


class InvertedResidual(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, expansion: int, *, rngs: nnx.Rngs
    ) -> None:
        hidden = inputs * expansion
        self.expand = ConvNorm(inputs, hidden, rngs=rngs) if expansion > 1 else None
        self.depthwise = ConvNorm(hidden, hidden, 3, stride, groups=hidden, rngs=rngs)
        self.project = ConvNorm(hidden, outputs, linear=True, rngs=rngs)
        self.has_shortcut = stride == 1 and inputs == outputs

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x if self.expand is None else self.expand(x)
        y = self.project(self.depthwise(y))
        return x + y if self.has_shortcut else y


class MobileNetV2(nnx.Module):
    """Maps NHWC images to class logits."""

    def __init__(self, num_classes: int = 1000, *, rngs: nnx.Rngs) -> None:
        channels = 32
        self.stem = ConvNorm(3, channels, 3, stride=2, rngs=rngs)
        blocks = []
        for expansion, outputs, count, first_stride in STAGES:
            for index in range(count):
                stride = first_stride if index == 0 else 1
                blocks.append(InvertedResidual(channels, outputs, stride, expansion, rngs=rngs))
                channels = outputs
        self.blocks = nnx.List(blocks)
        self.head = ConvNorm(channels, 1280, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.classifier = nnx.Linear(1280, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        x = self.head(x)
        with jax.named_scope("global_pool"):
            x = x.mean(axis=(1, 2))
        return self.classifier(self.dropout(x))
