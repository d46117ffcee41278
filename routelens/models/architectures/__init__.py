"""The built-in models. Importing this package registers them."""

from routelens.models.architectures import capsnet, cnn, deep_capsules, patch_models, resnet_capsules, scene_models

__all__ = ["capsnet", "cnn", "deep_capsules", "patch_models", "resnet_capsules", "scene_models"]
