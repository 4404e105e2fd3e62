"""The detail network: a residual U-Net without normalization layers, so it can run on tiles."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (32, 48, 80)  # channel counts at 1/2, 1/4 and 1/8 resolution
STRIDE = 8  # image sides must be multiples of this
INPUT_SCALE = 4.0  # scales centered pixel values to about unit variance
# Module attribute -> its name in state dicts. Saved edits depend on the values.
STORED_NAMES = {
    "input_conv": "enter",
    "blocks": "blocks",
    "conv1": "first",
    "conv2": "second",
    "downsamplers": "down",
    "upsamplers": "up",
    "output_conv": "leave",
}
_ATTRIBUTE_NAMES = {stored: attribute for attribute, stored in STORED_NAMES.items()}


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).add_(x)


class DetailNetwork(nn.Module):
    """Is the identity until trained. State dicts use the keys of `STORED_NAMES`."""

    def __init__(self, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        fine, middle, coarse = self.widths = tuple(widths)
        self.input_conv = nn.Conv2d(3, fine, 6, stride=2, padding=2)
        self.blocks = nn.ModuleList(map(ResidualBlock, (*widths, *reversed(widths))))
        levels = ((fine, middle), (middle, coarse))
        self.downsamplers = nn.ModuleList(nn.Conv2d(a, b, 2, 2, bias=False) for a, b in levels)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(b, a, 2, 2, bias=False) for a, b in levels
        )
        self.output_conv = nn.Conv2d(fine, 12, 3, padding=1)
        for parameter in self.output_conv.parameters():
            nn.init.zeros_(parameter)
        self.register_state_dict_post_hook(_rename_to_stored_keys)
        self.register_load_state_dict_pre_hook(_rename_to_attribute_keys)

    def forward(
        self, image: Tensor, blocks: Sequence[Callable[[Tensor], Tensor]] | None = None
    ) -> Tensor:
        """Return the edit of `image` (B, 3, H, W) in [0, 1], unclamped.

        `blocks`, if given, replaces the six residual blocks.
        """
        blocks = blocks or list(self.blocks)
        centered = (INPUT_SCALE * (image - 0.5)).contiguous(memory_format=torch.channels_last)
        fine = blocks[0](self.input_conv(centered))
        middle = blocks[1](self.downsamplers[0](fine))
        coarse = blocks[3](blocks[2](self.downsamplers[1](middle)))
        middle = blocks[4](self.upsamplers[1](coarse).add_(middle))
        fine = blocks[5](self.upsamplers[0](middle).add_(fine))
        return image + F.pixel_shuffle(self.output_conv(fine), 2) / INPUT_SCALE


def _rename_keys(state: dict[str, Tensor], prefix: str, names: dict[str, str]) -> None:
    """Replace, in place, each component found in `names` of the keys under `prefix`."""
    for key in [key for key in state if key.startswith(prefix)]:
        components = key.removeprefix(prefix).split(".")
        state[prefix + ".".join(names.get(name, name) for name in components)] = state.pop(key)


def _rename_to_stored_keys(
    _: nn.Module, state: dict[str, Tensor], prefix: str, *__: object
) -> None:
    _rename_keys(state, prefix, STORED_NAMES)


def _rename_to_attribute_keys(
    _: nn.Module, state: dict[str, Tensor], prefix: str, *__: object
) -> None:
    _rename_keys(state, prefix, _ATTRIBUTE_NAMES)
