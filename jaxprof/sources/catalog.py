"""The built-in networks, described without importing them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltIn:
    class_name: str
    framework: str
    input_shape: tuple[int, ...]
    parameters: int  # with the default arguments and input; a test holds each to the real count
    description: str
    input_dtype: str = "float32"


_IMAGENET = (1, 224, 224, 3)

BUILT_INS = {
    "squeezenet": BuiltIn("SqueezeNet", "linen", (1, 227, 227, 3), 1_248_424, "SqueezeNet 1.0"),
    "vgg16": BuiltIn("VGG16", "linen", _IMAGENET, 138_357_544, "VGG16"),
    "googlenet": BuiltIn("GoogLeNet", "linen", _IMAGENET, 13_378_280, "GoogLeNet, three heads"),
    "tinyyolo": BuiltIn("TinyYOLO", "linen", (1, 416, 416, 3), 15_858_717, "Tiny YOLOv2"),
    "resnet50": BuiltIn("ResNet50", "linen", _IMAGENET, 25_557_032, "ResNet-50 v1.5"),
    "mobilenetv2": BuiltIn("MobileNetV2", "nnx", _IMAGENET, 3_504_872, "MobileNetV2"),
    "vit": BuiltIn("ViT", "linen", _IMAGENET, 22_050_664, "ViT-S/16"),
    "gpt": BuiltIn("GPT", "nnx", (1, 128), 124_439_808, "GPT-2 small", input_dtype="int32"),
}
