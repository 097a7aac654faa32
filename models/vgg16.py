"""VGG16 (Simonyan and Zisserman, 2014)."""

import flax.linen as nn
import jax

# The channels and the number of convolutions in each stage.
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


class VGG16(nn.Module):
    """Maps NHWC images to class logits."""

    num_classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = images
        for stage, (channels, convolutions) in enumerate(STAGES, start=1):
            for index in range(1, convolutions + 1):
                x = nn.Conv(channels, (3, 3), name=f"conv{stage}_{index}")(x)
                with jax.named_scope(f"relu{stage}_{index}"):
                    x = nn.relu(x)
            with jax.named_scope(f"pool{stage}"):
                x = nn.max_pool(x, (2, 2), strides=(2, 2))

        with jax.named_scope("flatten"):
            x = x.reshape(x.shape[0], -1)
        for index in (6, 7):
            x = nn.Dense(4096, name=f"fc{index}")(x)
            with jax.named_scope(f"relu{index}"):
                x = nn.relu(x)
            x = nn.Dropout(0.5, deterministic=not train, name=f"drop{index}")(x)
        return nn.Dense(self.num_classes, name="fc8")(x)
