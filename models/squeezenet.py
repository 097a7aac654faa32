"""SqueezeNet 1.0 (Iandola et al., 2016), with the layer names and shapes of the Caffe original."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def relu(x: jax.Array, name: str) -> jax.Array:
    with jax.named_scope(name):
        return nn.relu(x)


def max_pool(x: jax.Array, name: str) -> jax.Array:
    # Caffe rounds a pool's output size up, which is one more row and column of padding.
    with jax.named_scope(name):
        return jnp.asarray(nn.max_pool(x, (3, 3), strides=(2, 2), padding=((0, 1), (0, 1))))


class Fire(nn.Module):
    """Squeezes the channels with a 1x1 convolution, then expands them with a 1x1 and a 3x3."""

    squeeze: int
    expand: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = relu(nn.Conv(self.squeeze, (1, 1), name="squeeze1x1")(x), "relu_squeeze1x1")
        narrow = relu(nn.Conv(self.expand, (1, 1), name="expand1x1")(x), "relu_expand1x1")
        wide = relu(nn.Conv(self.expand, (3, 3), name="expand3x3")(x), "relu_expand3x3")
        with jax.named_scope("concat"):
            return jnp.concatenate([narrow, wide], axis=-1)


class SqueezeNet(nn.Module):
    """Maps NHWC images to class probabilities."""

    num_classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Conv(96, (7, 7), strides=2, padding="VALID", name="conv1")(images)
        x = max_pool(relu(x, "relu_conv1"), "pool1")
        x = Fire(16, 64, name="fire2")(x)
        x = Fire(16, 64, name="fire3")(x)
        x = Fire(32, 128, name="fire4")(x)
        x = max_pool(x, "pool4")
        x = Fire(32, 128, name="fire5")(x)
        x = Fire(48, 192, name="fire6")(x)
        x = Fire(48, 192, name="fire7")(x)
        x = Fire(64, 256, name="fire8")(x)
        x = max_pool(x, "pool8")
        x = Fire(64, 256, name="fire9")(x)
        x = nn.Dropout(0.5, deterministic=not train, name="drop9")(x)
        # Version 1.0 pads this 1x1 convolution, so its output is 15x15 and not 13x13.
        x = relu(nn.Conv(self.num_classes, (1, 1), padding=1, name="conv10")(x), "relu_conv10")
        with jax.named_scope("pool10"):
            x = x.mean(axis=(1, 2))
        with jax.named_scope("prob"):
            return nn.softmax(x)
