"""Adapts a loaded ComfyUI VAE to the Codec protocol.

It calls the network directly, because the VAE's own methods load models, which could evict the
diffusion model while a graph references its weights.
"""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from comfy.sd import VAE
from latent_preview import Latent2RGBPreviewer
from torch import Tensor

from ..errors import VAE_NAN_HINT, require_finite
from ..ops.conversion import from_pil
from .autograd import GraphRecorder, call_with_loss_scaling, is_resident
from .memory import override_attribute

GRAPH_MEMORY_FACTOR = 3  # times ComfyUI's estimate for decoding without a graph


class HostCodec:
    def __init__(self, vae: VAE, latent_format: Any) -> None:
        self._vae, self._latent_format = vae, latent_format
        self._has_frame_axis = vae.latent_dim == 3

    def compute_latent_side(self, side_px: int) -> int:
        return int(side_px // self._vae.spacial_compression_encode())

    def estimate_memory(self, tile_px: int, graph_px: int = 0) -> int:
        """Return the bytes to decode a square of `tile_px`, or one of `graph_px` with a graph."""

        def estimate_decoding(side_px: int) -> int:
            side, frame_axis = self.compute_latent_side(side_px), [1] * self._has_frame_axis
            shape = (1, self._vae.latent_channels, *frame_axis, side, side)
            return int(self._vae.memory_used_decode(shape, self._vae.vae_dtype))

        return max(estimate_decoding(tile_px), GRAPH_MEMORY_FACTOR * estimate_decoding(graph_px))

    def encode(self, pixels: Tensor) -> Tensor:
        # For a VAE with alpha, this appends that channel.
        pixels = self._vae.vae_encode_crop_pixels(pixels.movedim(1, -1)).movedim(-1, 1)
        with torch.inference_mode():
            network_input = self._to_network_layout(self._vae.process_input(pixels))
            latent = self._vae.first_stage_model.encode(network_input)
            latent = self._drop_frame_axis(self._latent_format.process_in(latent.float()))
        latent = latent.clone(memory_format=torch.contiguous_format)
        return require_finite(latent, "VAE encoding", VAE_NAN_HINT)

    def decode(self, latent: Tensor) -> Tensor:
        if latent.requires_grad:
            with ExitStack() as exit_stack:
                for layer in self._fused_layers:
                    exit_stack.enter_context(override_attribute(layer, "fused_norm", False))
                self._recorder.select_mode(self._run_decoder, [latent[:1, :, :8, :8]])
                with self._recorder.record_graph():
                    return call_with_loss_scaling(self._run_decoder, [latent])
        with torch.inference_mode():
            pixels = self._run_decoder(latent)
        return pixels.clone()

    def render_preview(self, latent: Tensor) -> Tensor | None:
        if self._latent_format.latent_rgb_factors is None:
            return None
        names = ("latent_rgb_factors", "latent_rgb_factors_bias", "latent_rgb_factors_reshape")
        previewer = Latent2RGBPreviewer(*(getattr(self._latent_format, name) for name in names))
        return from_pil(previewer.decode_latent_to_preview(latent))

    @cached_property
    def _fused_layers(self) -> list[torch.nn.Module]:
        """Layers whose in-place kernels have no backward pass, as in Flux.2's VAE."""
        layers = self._vae.first_stage_model.modules()
        return [layer for layer in layers if getattr(layer, "fused_norm", False)]

    @cached_property
    def _recorder(self) -> GraphRecorder:
        return GraphRecorder(self._vae.first_stage_model, not is_resident(self._vae.patcher))

    def _run_decoder(self, latent: Tensor) -> Tensor:
        latent = latent.unsqueeze(2) if self._has_frame_axis else latent
        unscaled = self._drop_frame_axis(self._latent_format.process_out(latent))
        pixels = self._vae.first_stage_model.decode(self._to_network_layout(unscaled))
        return self._drop_frame_axis(pixels.float())[:, :3] / 2 + 0.5

    def _to_network_layout(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._vae.device, self._vae.vae_dtype)
        if self._has_frame_axis:
            return tensor.unsqueeze(2)
        return tensor.contiguous(memory_format=torch.channels_last)

    def _drop_frame_axis(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(2) if self._has_frame_axis else tensor
