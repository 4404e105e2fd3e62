"""Builds workflows in ComfyUI's API format."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import paths


@dataclass(frozen=True, eq=False)
class Node:
    """A reference to one output of a node: the first, or `node[index]`."""

    kind: str
    inputs: dict[str, Any]
    output: int = 0

    def __getitem__(self, output: int) -> "Node":
        return replace(self, output=output)

    def add_to(self, prompt: dict[str, Any]) -> str:
        """Add the node and its inputs. Its id is a content hash, so equal nodes stay cached."""
        inputs = {
            name: [value.add_to(prompt), value.output] if isinstance(value, Node) else value
            for name, value in self.inputs.items()
        }
        entry = {"class_type": self.kind, "inputs": inputs}
        key = hashlib.sha1(json.dumps(entry).encode()).hexdigest()[:10]
        prompt[key] = entry
        return key


def create_node(kind: str, /, **inputs: Any) -> Node:
    """Inputs of None are left unconnected."""
    return Node(kind, {name: value for name, value in inputs.items() if value is not None})


def call_function(function: str, /, *linked_inputs: Node, **constants: Any) -> Node:
    """Run `module:function(*linked_inputs, **constants)` inside the server's executor."""
    slots = {f"input{index}": value for index, value in enumerate(linked_inputs)}
    return create_node("HarnessCall", function=function, constants=json.dumps(constants), **slots)


def spread_list(items: Node) -> Node:
    """A Python list as a ComfyUI list, which nodes map over."""
    return create_node("HarnessSpread", items=items)


@dataclass(frozen=True)
class Models:
    """The nodes that supply MODEL, CLIP and VAE. By default they are unconnected."""

    model: Any = None
    clip: Any = None
    vae: Any = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Path = paths.STARTER, vae: Path | None = None) -> "Models":
        """A checkpoint's own VAE is used unless one is named; the starter has none."""
        loader = create_node("CheckpointLoaderSimple", ckpt_name=checkpoint.name)
        vae = vae or (paths.VAE if checkpoint.name == paths.STARTER.name else None)
        return cls(
            loader, loader[1], create_node("VAELoader", vae_name=vae.name) if vae else loader[2]
        )

    @classmethod
    def from_random_weights(cls, architecture: str, **precision: str) -> "Models":
        """One of devkit.random_models' architectures, with no text encoder."""
        model = call_function(
            "devkit.random_models:create_diffusion_model", name=architecture, **precision
        )
        return cls(
            model,
            cls.from_checkpoint().clip,
            call_function("devkit.random_models:create_vae", name=architecture),
        )

    def learn_edit(
        self,
        before: Node,
        after: Node,
        preset: str = "draft",
        seed: int = 0,
        mask: Node | None = None,
        config: Node | None = None,
        **settings: Any,
    ) -> Node:
        """`config` gives fields of a TrainingConfig directly, in place of the settings node's."""
        overrides = create_node("VDCLearnSettings", **SETTINGS | settings) if settings else config
        return create_node(
            "VDCLearnCondition",
            **vars(self),
            before=before,
            after=after,
            preset=preset,
            seed=seed,
            mask=mask,
            settings=overrides,
        )

    def apply_edit(
        self, condition: Node, image: Node, strength: float = 1.0, **options: Any
    ) -> Node:
        inputs = {"model": self.model, "vae": self.vae, "condition": condition, "image": image}
        return create_node("VDCApplyEdit", **inputs, strength=strength, **options)

    def sample_latent(
        self, condition: Node, latent: Node, strength: float = 1.0, **options: Any
    ) -> Node:
        inputs = {"model": self.model, "condition": condition, "latent": latent}
        return create_node("VDCSteeredSample", **inputs, strength=strength, **options)

    def invert_latent(self, condition: Node, latent: Node, iterations: int, **options: Any) -> Node:
        inputs = {"model": self.model, "condition": condition, "latent": latent}
        return create_node("VDCInversionCorrection", **inputs, iterations=iterations, **options)

    def encode_image(self, pixels: Node) -> Node:
        return create_node("VAEEncode", pixels=pixels, vae=self.vae)

    def decode_latent(self, latent: Node) -> Node:
        return create_node("VAEDecode", samples=latent, vae=self.vae)


SETTINGS = {
    "path_depth": 0.0,
    "steps": 0,
    "scale": 7.0,
    "iterations": 0,
    "batch": 0,
    "learning_rate": 0.0,
    "augmentation": "preset",
    "pixel_loss": "preset",
    "condition_steering": True,
    "generator": "per step",
    "finish": True,
    "finish_steps": 0,
}
