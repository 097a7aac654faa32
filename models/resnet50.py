"""ResNet-50 (He et al., 2015), version 1.5: a block strides in its 3x3 convolution."""

from functools import partial

import flax.linen as nn
import jax

# The bottleneck's channels and the number of blocks in each stage.
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


class Bottleneck(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)

        y = conv(self.channels, (1, 1), name="conv1")(x)
        y = nn.relu(norm(name="bn1")(y))
        y = conv(self.channels, (3, 3), self.stride, padding=1, name="conv2")(y)
        y = nn.relu(norm(name="bn2")(y))
        y = conv(4 * self.channels, (1, 1), name="conv3")(y)
        y = norm(name="bn3")(y)
        if x.shape != y.shape:
            x = conv(4 * self.channels, (1, 1), self.stride, name="shortcut_conv")(x)
            x = norm(name="shortcut_bn")(x)
        with jax.named_scope("add_relu"):
            return nn.relu(x + y)


class Stage(nn.Module):
    channels: int
    blocks: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for index in range(self.blocks):
            stride = self.stride if index == 0 else 1
            x = Bottleneck(self.channels, stride, name=f"block{index + 1}")(x, train)
        return x


class ResNet50(nn.Module):
    """Maps NHWC images to class logits."""

    num_classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Conv(64, (7, 7), strides=2, padding=3, use_bias=False, name="conv1")(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9, name="bn1")(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for index, (channels, blocks) in enumerate(STAGES):
            stride = 1 if index == 0 else 2
            x = Stage(channels, blocks, stride, name=f"stage{index + 1}")(x, train)
        with jax.named_scope("global_pool"):
            x = x.mean(axis=(1, 2))
        return nn.Dense(self.num_classes, name="fc")(x)
