"""The VDC paper: a diffusion model steered by learned contexts."""
