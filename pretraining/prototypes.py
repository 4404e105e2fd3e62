"""Clusters the encoder's tokens of varied photographs, for the region classifier's prior."""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from vdc.models.encoder import EncoderProvider
from vdc.ops.conversion import from_pil
from vdc.ops.geometry import downsample_image
from vdc.stages.region.classifier import PROTOTYPES_PATH, compute_features

PROTOTYPE_COUNT = 512
SCENE_STEP = 3  # consecutive scenes are often alike
ENCODER_SIDE_PX = 294
KMEANS_ITERATIONS = 6


def cluster_features(features: Tensor, cluster_count: int) -> Tensor:
    """Return the k-means centers of (count, channels), starting from evenly spaced rows."""
    centers = features[torch.linspace(0, len(features) - 1, cluster_count).long()]
    for _ in range(KMEANS_ITERATIONS):
        indices = torch.cdist(features, centers).argmin(1)
        counts = indices.bincount(minlength=cluster_count)[:, None]
        sums = torch.zeros_like(centers).index_add_(0, indices, features)
        centers = (sums / counts).where(counts > 0, centers)
    return centers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that pretraining.prepare wrote")
    parser.add_argument("encoder", type=Path, help="dinov2-small.safetensors")
    arguments = parser.parse_args()
    paths = sorted((arguments.data / "scenes").glob("*.jpg"), key=lambda path: int(path.stem))
    encoder, features = EncoderProvider(arguments.encoder), []
    for path in paths[::SCENE_STEP]:
        image = from_pil(Image.open(path).convert("RGB"))
        image = downsample_image(image, ENCODER_SIDE_PX)
        features.append(compute_features(encoder, image, ENCODER_SIDE_PX).flatten(0, 1)[::3])
    prototypes = cluster_features(torch.cat(features), PROTOTYPE_COUNT)
    safetensors.torch.save_file({"prototypes": prototypes.half()}, PROTOTYPES_PATH)


if __name__ == "__main__":
    main()
