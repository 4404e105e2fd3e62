"""The pixel loss, and a perceptual loss on the first layers of ResNet-18."""

from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

RESNET_FILE = "resnet18.safetensors"
RESNET_LAYERS = ("conv1", "bn1", "layer1", "layer2")
RESNET_STRIDE = 8
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), 0.226
MSE_FLOOR = 4e-5  # 44 dB; smaller errors are invisible
EDIT_MSE_FRACTION = 0.3  # of an edit's mean error, added to each query's to bound its weight


def compute_pixel_loss(results: Tensor, targets: Tensor) -> Tensor:
    """Return the mean log MSE of (queries, edits, 3, H, W), which weighs all edits alike."""
    errors = (results - targets).square().mean((2, 3, 4))
    floored = errors.lerp(errors.mean(0), EDIT_MSE_FRACTION) + MSE_FLOOR
    return floored.log().mean()


class PerceptualLoss(nn.Module):
    mean: Tensor

    def __init__(self, weights_path: Path) -> None:
        super().__init__()
        resnet = torchvision.models.resnet18().train(False)
        used = nn.ModuleDict({name: resnet.get_submodule(name) for name in RESNET_LAYERS})
        used.load_state_dict(load_file(weights_path))
        for block in (*resnet.layer1, *resnet.layer2):
            block.conv1 = nn.utils.fuse_conv_bn_eval(block.conv1, block.bn1)
            block.conv2 = nn.utils.fuse_conv_bn_eval(block.conv2, block.bn2)
            block.bn1 = block.bn2 = nn.Identity()
        stem = nn.Sequential(nn.utils.fuse_conv_bn_eval(resnet.conv1, resnet.bn1), nn.ReLU())
        self.stages = nn.ModuleList(
            [stem, nn.Sequential(resnet.maxpool, resnet.layer1), resnet.layer2]
        )
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, results: Tensor, targets: Tensor) -> Tensor:
        """Return the distances (B,) between unit-length features of images (B, 3, S, S)."""
        # A random offset keeps the network from printing ResNet's stride pattern.
        offsets = torch.randint(RESNET_STRIDE, (2, 1), device=results.device)
        rows, columns = offsets + torch.arange(
            results.shape[-1] - RESNET_STRIDE, device=results.device
        )
        result_features, target_features = (
            self._extract_features(images.index_select(2, rows).index_select(3, columns))
            for images in (results, targets)
        )
        pairs = zip(result_features, target_features, strict=True)
        return torch.stack([(a - b).square().sum(1).mean((1, 2)) for a, b in pairs]).sum(0)

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        x = ((images - self.mean) / IMAGENET_DEVIATION).contiguous(
            memory_format=torch.channels_last
        )
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x / (torch.linalg.vector_norm(x, dim=1, keepdim=True).float() + 1e-2))
        return features
