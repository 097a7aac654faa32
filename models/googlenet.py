"""GoogLeNet (Szegedy et al., 2014), fully convolutional, with the layer names that Boda uses.

The classifiers are convolutions, so an image larger than 224x224 gives a map of class scores.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

# Channels of each inception block: 1x1; reduction and 3x3; reduction and 5x5; pool projection.
INCEPTION_CHANNELS = {
    1: (64, 96, 128, 16, 32, 32),
    2: (128, 128, 192, 32, 96, 64),
    3: (192, 96, 208, 16, 48, 64),
    4: (160, 112, 224, 24, 64, 64),
    5: (128, 128, 256, 24, 64, 64),
    6: (112, 144, 288, 32, 64, 64),
    7: (256, 160, 320, 32, 128, 128),
    8: (256, 160, 320, 32, 128, 128),
    9: (384, 192, 384, 48, 128, 128),
}


class LRN(nn.Module):
    """Local response normalisation across neighbouring channels."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75

    def __call__(self, x: jax.Array) -> jax.Array:
        window = (1, 1, 1, self.size)
        energy = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, window, (1, 1, 1, 1), "SAME")
        return x * jnp.power(1 + self.alpha / self.size * energy, -self.beta)


def conv_relu(
    x: jax.Array, channels: int, size: int, name: str, stride: int = 1, padded: bool = True
) -> jax.Array:
    x = nn.Conv(channels, (size, size), stride, size // 2 if padded else 0, name=name)(x)
    with jax.named_scope(f"relu_{name}"):
        return nn.relu(x)


def downsample(x: jax.Array, name: str) -> jax.Array:
    # Caffe rounds a pool's output size up, which is `stride - 1` more padding at the far edges.
    with jax.named_scope(name):
        return jnp.asarray(nn.max_pool(x, (3, 3), (2, 2), padding=((0, 1), (0, 1))))


def inception(x: jax.Array, index: int, output_name: str | None = None) -> jax.Array:
    """One block. It is a function and not a module, because Boda's names are not nested."""
    name = f"icp{index}"
    out0, reduction1, out1, reduction2, out2, out3 = INCEPTION_CHANNELS[index]
    branch1 = conv_relu(x, reduction1, 1, f"{name}_reduction1")
    branch1 = conv_relu(branch1, out1, 3, f"{name}_out1")
    branch2 = conv_relu(x, reduction2, 1, f"{name}_reduction2")
    branch2 = conv_relu(branch2, out2, 5, f"{name}_out2")
    with jax.named_scope(f"{name}_pool"):
        branch3 = nn.max_pool(x, (3, 3), padding="SAME")
    branch3 = conv_relu(branch3, out3, 1, f"{name}_out3")
    branch0 = conv_relu(x, out0, 1, f"{name}_out0")
    with jax.named_scope(output_name or f"{name}_out"):
        return jnp.concatenate([branch0, branch1, branch2, branch3], axis=-1)


def side_head(x: jax.Array, num_classes: int, train: bool, name: str) -> jax.Array:
    with jax.named_scope(f"{name}_pool"):
        mean = nn.avg_pool(x, (5, 5), (3, 3), padding=((0, 2), (0, 2)), count_include_pad=False)
        x = mean.astype(x.dtype)  # Flax counts the window's cells in float32.
    x = conv_relu(x, 128, 1, f"{name}_reduction")
    x = conv_relu(x, 1024, 4, f"{name}_fc1-conv", padded=False)
    x = nn.Dropout(0.7, deterministic=not train, name=f"{name}_drop")(x)
    return nn.Conv(num_classes, (1, 1), name=f"{name}_fc2-conv")(x)


class GoogLeNet(nn.Module):
    """Maps NHWC images to three maps of logits: the two side heads', then the main head's."""

    num_classes: int = 1000

    @nn.compact
    def __call__(
        self, images: jax.Array, train: bool = False
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = conv_relu(images, 64, 7, "conv1", stride=2)
        x = LRN(name="norm1")(downsample(x, "pool1"))
        x = conv_relu(x, 64, 1, "reduction2")
        x = conv_relu(x, 192, 3, "conv2")
        x = downsample(LRN(name="norm2")(x), "pool2")

        x = inception(x, 1, output_name="icp2_in")
        x = downsample(inception(x, 2), "icp3_in")
        x = inception(x, 3)
        cls1 = side_head(x, self.num_classes, train, "cls1")
        for index in (4, 5, 6):
            x = inception(x, index)
        cls2 = side_head(x, self.num_classes, train, "cls2")
        x = downsample(inception(x, 7), "icp8_in")
        x = inception(inception(x, 8), 9)

        with jax.named_scope("cls3_pool"):
            x = nn.avg_pool(x, (7, 7))
        x = nn.Dropout(0.4, deterministic=not train, name="cls3_drop")(x)
        return cls1, cls2, nn.Conv(self.num_classes, (1, 1), name="cls3_fc-conv")(x)
