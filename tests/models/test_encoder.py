"""The image encoder, and the provider through which stages reach it."""

import pytest
import safetensors.torch
import torch

from devkit import paths
from vdc.errors import VDCError
from vdc.models.encoder import ENCODER_URL, EncoderProvider, normalize_imagenet

ENCODER = EncoderProvider(paths.VIT)


def test_tokens_equal_those_of_the_reference_implementation():
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    reference = transformers.Dinov2Model.from_pretrained(
        None, config=config, state_dict=safetensors.torch.load_file(paths.VIT)
    )
    image = torch.rand(1, 3, 56, 126)
    with torch.no_grad():
        output = reference(normalize_imagenet(image), output_hidden_states=True)
        expected = torch.cat(
            [reference.layernorm(output.hidden_states[9]), output.last_hidden_state], 2
        )
    tokens = ENCODER.encode_image(image, 84, depths=(9, 12))
    assert tokens.shape == (1, 768, 4, 9)
    torch.testing.assert_close(tokens.flatten(2).mT, expected[:, 1:], atol=1e-3, rtol=1e-3)


def test_tokens_are_computed_on_the_device_of_the_image(accelerator):
    image = torch.rand(1, 3, 50, 70)
    tokens = ENCODER.encode_image(image.to(accelerator), 56)
    assert tokens.device.type == accelerator.type
    torch.testing.assert_close(tokens.cpu(), ENCODER.encode_image(image, 56), atol=0.05, rtol=0.01)


def test_an_absent_file_names_its_source_and_destination(tmp_path):
    encoder = EncoderProvider(tmp_path / "encoder.safetensors")
    assert not encoder.is_available
    with pytest.raises(VDCError) as error:
        encoder.encode_image(torch.rand(1, 3, 28, 28), 28)
    assert ENCODER_URL in str(error.value) and str(encoder.path) in str(error.value)


def test_another_file_is_refused(tmp_path):
    other = EncoderProvider(tmp_path / "other.safetensors")
    safetensors.torch.save_file({"weight": torch.zeros(3)}, other.path)
    ENCODER.require_sha256(ENCODER.get_sha256())
    with pytest.raises(VDCError, match=f"starts with {ENCODER.get_sha256()[:12]}, but"):
        other.require_sha256(ENCODER.get_sha256())
    with pytest.raises(VDCError, match="is not DINOv2-small"):
        other.encode_image(torch.rand(1, 3, 28, 28), 28)
