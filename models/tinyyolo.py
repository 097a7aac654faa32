"""Tiny YOLOv2 (Redmon and Farhadi, 2016), with the node names of its ONNX export.

Batch normalisation is folded into the convolutions, as it is for deployment.
"""

import flax.linen as nn
import jax

# Each convolution's channels, and the stride of the pool after it, if it has one.
STAGES = ((16, 2), (32, 2), (64, 2), (128, 2), (256, 2), (512, 1), (1024, None), (1024, None))


class TinyYOLO(nn.Module):
    """Maps NHWC images to box predictions, one cell for each 32x32 pixels."""

    num_classes: int = 20
    num_anchors: int = 5

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        height, width = images.shape[1:3]
        if height % 32 or width % 32:
            raise ValueError(f"height and width must be multiples of 32, not {height}x{width}")

        with jax.named_scope("Mul"):
            x = images * (1 / 255)
        for index, (channels, pool_stride) in enumerate(STAGES):
            number = index or ""
            x = nn.Conv(channels, (3, 3), name=f"convolution{number}")(x)
            with jax.named_scope(f"activation{number}"):
                x = nn.leaky_relu(x, negative_slope=0.1)
            if pool_stride:
                with jax.named_scope(f"pooling{number}"):
                    x = nn.max_pool(x, (2, 2), (pool_stride, pool_stride), padding="SAME")

        # Each anchor predicts a box, a confidence and the class scores.
        outputs = self.num_anchors * (4 + 1 + self.num_classes)
        return nn.Conv(outputs, (1, 1), name="convolution8")(x)
