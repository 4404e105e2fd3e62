"""Model options and injected faults. Each function runs inside the server."""

import copy
from types import SimpleNamespace

import comfy.model_management
import comfy.ops
import comfy.sd
import torch

from devkit.random_models import allocate_weights_eagerly, create_clip
from devkit.samples import apply_grade
from vdc.host.families import build_null_prompt
from vdc.seeding import fork_rng

LORA_LAYER = "input_blocks.1.1.transformer_blocks.0.attn2.to_v"
CUDA_CONTEXT_BYTES = 768 << 20


def _sample_lora_factors():
    with fork_rng(3):
        return 0.3 * torch.randn(64, 4), 0.05 * torch.randn(4, 768)


def compute_lora_deltas():
    up, down = _sample_lora_factors()
    return {f"diffusion_model.{LORA_LAYER}.weight": up @ down}


def with_lora(model):
    name, (up, down) = f"lora_unet_{LORA_LAYER.replace('.', '_')}", _sample_lora_factors()
    lora = {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


def with_inference_only_attention(model):
    """Detach attention's output, as sage and flash attention do."""
    model = model.clone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda backend, *a, **k: backend(*a, **k).detach()
    return model


@allocate_weights_eagerly()
def with_fast_fp8(model):
    model = model.clone()
    layer = comfy.ops.fp8_ops.Linear(4, 4, dtype=torch.float8_e4m3fn)
    model.model.diffusion_model.add_module("fast", layer)
    return model


def with_halved_gradient(model):
    model = model.clone()
    model.set_model_attn2_output_patch(lambda x, options: (x + x.detach()) / 2)
    return model


def with_streamed_weights(model):
    """Pass every attention weight through one reused buffer, as offloading does."""
    model, buffer = model.clone(), torch.empty(1 << 20)

    def build_forward(layer):
        def forward(x):
            # A numpy write, like a copy on another stream, does not bump the version counter.
            buffer.numpy()[: layer.weight.numel()] = layer.weight.detach().flatten().numpy()
            weight = buffer[: layer.weight.numel()].view_as(layer.weight)
            return torch.nn.functional.linear(x, weight, layer.bias)

        return forward

    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".attn" in name:
            model.add_object_patch(f"{name}.forward", build_forward(layer))
    return model


def with_fault(model, after_calls, fault):
    model, calls = model.clone(), []

    def run_model(apply_model, inputs):
        calls.append(None)
        output = apply_model(inputs["input"], inputs["timestep"], **inputs["c"])
        if len(calls) <= after_calls:
            return output
        if fault == "nan":
            return output * torch.nan
        raise torch.OutOfMemoryError("out of memory")

    model.set_model_unet_function_wrapper(run_model)
    return model


def _clone_weights(vae):
    return {name: value.clone() for name, value in vae.get_sd().items()}


def create_nan_vae(vae, part):
    weights = _clone_weights(vae)
    weights[next(name for name in weights if part in name and "bias" in name)].fill_(torch.nan)
    return comfy.sd.VAE(weights)


def create_prompt(seed, width=768):
    """Return a CONDITIONING. Seed 0 gives zeros, the empty prompt without a text encoder."""
    with fork_rng(seed):
        return [[torch.randn(1, 77, width) * bool(seed), {"pooled_output": torch.zeros(1, 1280)}]]


def create_stub_text_encoder(model):
    """Return a text encoder of the family's width, whose empty prompt is 13 random tokens."""
    zeros = build_null_prompt(model, None)
    with fork_rng(5):
        encoded = [[torch.randn(1, 13, zeros.context.shape[-1]), zeros.extras]]
    return SimpleNamespace(
        tokenize=lambda text, **_: text, encode_from_tokens_scheduled=lambda tokens: encoded
    )


def create_text_encoder():
    """Return a one-layer CLIP-L with random weights."""
    return create_clip(layer_count=1)


def with_subsampled_encoder(vae):
    """The nodes of edit models encode a megapixel, which takes minutes even with a small VAE."""
    wrapped_vae = copy.copy(vae)
    wrapped_vae.encode = lambda pixels: vae.encode(pixels[:, ::8, ::8])
    return wrapped_vae


def replace_with_grade(original, edited):
    assert edited.isfinite().all()
    return apply_grade(original.movedim(-1, 1)).movedim(1, -1)[:, ::2, ::2]


def with_image_prompt(model):
    """Add to the cross-attention output of the positive branch only, as IPAdapter does."""
    model = model.clone()

    def add_offset(x, options):
        labels = torch.tensor(options["cond_or_uncond"])
        labels = labels.repeat_interleave(len(x) // len(labels))
        return x + 0.5 * (labels == 0).to(x)[:, None, None]

    model.set_model_attn2_output_patch(add_offset)
    return model


class _GGUFTensor(torch.Tensor):
    """Like a GGUF weight: a subclass with extra attributes, whose copies are the same object."""

    def clone(self, *_, **__):
        return self

    def detach(self):
        return self


def with_gguf_layers(model):
    """GGUF's unquantized layers have the compute dtype, so they reach `linear` without a cast."""
    model = model.clone()

    def build_forward(layer):
        weight = layer.weight.detach().clone().as_subclass(_GGUFTensor)
        weight.tensor_type = "F32"

        def forward(x):
            assert weight.tensor_type == "F32"
            return torch.nn.functional.linear(x, weight, layer.bias).as_subclass(torch.Tensor)

        return forward

    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".attn" in name:
            model.add_object_patch(f"{name}.forward", build_forward(layer))
    return model


class _FusedNorm(torch.nn.Module):
    """Like Flux.2's VAE on a GPU: it has no backward pass while `fused_norm` is set."""

    fused_norm = True

    def forward(self, x):
        return torch.from_numpy(x.numpy().copy()) if self.fused_norm else x


def with_fused_norm(vae):
    vae = comfy.sd.VAE(_clone_weights(vae))
    vae.first_stage_model.taesd_decoder.append(_FusedNorm())
    return vae


def with_alpha(vae):
    """Return a 4-channel VAE, which pads a 3-channel image as ComfyUI's own do."""
    vae = comfy.sd.VAE(_clone_weights(vae))
    network = vae.first_stage_model
    encode, decode = network.encode, network.decode
    network.encode = lambda x: encode(x[:, :3] * x[:, [3]])
    network.decode = lambda z: torch.nn.functional.pad(decode(z), (0, 0, 0, 0, 0, 1), value=1.0)
    vae.vae_encode_crop_pixels = lambda pixels: torch.nn.functional.pad(pixels, (0, 1), value=1.0)
    return vae


def limit_vram(limit_gib):
    """Make this process's CUDA device behave as one of `limit_gib`, whatever else runs on it."""
    device, get_memory_info = comfy.model_management.get_torch_device(), torch.cuda.mem_get_info
    total_bytes = min(limit_gib << 30, get_memory_info(device)[1])
    usable_bytes = total_bytes - CUDA_CONTEXT_BYTES
    torch.cuda.set_per_process_memory_fraction(usable_bytes / get_memory_info(device)[1], device)

    def get_limited_memory_info(device=None):
        free_bytes = usable_bytes - torch.cuda.memory_reserved(device)
        return min(free_bytes, get_memory_info(device)[0]), total_bytes

    torch.cuda.mem_get_info = get_limited_memory_info


def allocate_vram(size_gib):
    torch.empty(size_gib << 30, dtype=torch.uint8, device=comfy.model_management.get_torch_device())
