"""Visual Diffusion Conditioning for ComfyUI."""

from .nodes import comfy_entrypoint

WEB_DIRECTORY = "web"  # help pages, sample images, and the script that shows results on nodes

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
