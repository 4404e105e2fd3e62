"""Low-rank adaptation of a frozen network (Hu et al. 2021), stored under ComfyUI's LoRA keys."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn


class LoRA(nn.Module):
    """Registers a forward hook on every linear and convolutional layer of `network`."""

    def __init__(self, network: nn.Module, rank: int) -> None:
        super().__init__()
        self.layer_names: list[str] = []
        self.down_weights, self.up_weights = nn.ParameterList(), nn.ParameterList()
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                output_width, *input_shape = layer.weight.shape
                down = Tensor(min(rank, output_width), *input_shape)
                up = down.new_zeros(output_width, len(down), *[1] * (len(input_shape) - 1))
                layer.register_forward_hook(partial(self._add_update, len(self.layer_names)))
                self.layer_names.append(name)
                self.down_weights.append(nn.init.kaiming_uniform_(down, nonlinearity="linear"))
                self.up_weights.append(up)

    def _add_update(
        self, index: int, layer: nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> Tensor:
        down, up = self.down_weights[index], self.up_weights[index]
        if isinstance(layer, nn.Conv2d):
            projected = F.conv2d(inputs[0], down, None, layer.stride, layer.padding)
            return output + F.conv2d(projected, up)
        return output + F.linear(F.linear(inputs[0], down), up)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return detached views of the weights, by the keys of ComfyUI's LoRA loader."""
        layers = zip(self.layer_names, self.down_weights, self.up_weights, strict=True)
        return {
            f"diffusion_model.{name}.{key}.weight": weight.detach()
            for name, down, up in layers
            for key, weight in (("lora_down", down), ("lora_up", up))
        }

    def load_stored_tensors(self, tensors: dict[str, Tensor]) -> None:
        for key, weight in self.get_stored_tensors().items():
            weight.copy_(tensors[key])
