"""Region edits and the image encoder, in a real ComfyUI server."""

import shutil

import pytest
import torch
from region_samples import load_sample, load_sky_mask

from devkit import paths, serve
from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError, start_server
from vdc.image_io import read_pixels
from vdc.ops.conversion import to_pil


def learn_sunset(server, **inputs):
    before, after = (
        server.upload_image(load_sample(f"mountain-{x}")) for x in ("before", "sunset")
    )
    return create_node(
        "VDCLearnCondition", before=before, after=after, preset="standard", seed=0, **inputs
    )


def test_the_encoder_is_managed_by_comfyui(server):
    (output,) = server.run_nodes(call_function("inside.encoder:encode_across_an_unload"))
    assert output["text"] == ["True True"]


def test_apply_outputs_its_region_and_takes_another(server):
    condition, image = learn_sunset(server), server.upload_image(load_sample("autumn-before"))
    predicted = Models().apply_edit(condition, image)
    inverted = Models().apply_edit(
        condition, image, region=create_node("InvertMask", mask=predicted[1])
    )
    result, mask, other_result, other_mask = server.fetch_values(
        predicted, predicted[1], inverted, inverted[1]
    )
    assert mask.shape == (1, 120, 180)
    assert mask[0, :10].mean() > 0.95 and mask[0, 45:].mean() < 0.005
    torch.testing.assert_close(other_mask, 1 - mask, atol=1e-4, rtol=0)
    assert (result - other_result).abs().mean() > 0.05


def test_learn_takes_a_region_and_keeps_its_polarity(server):
    condition = learn_sunset(server, region=server.upload_value(1 - load_sky_mask()[0]))
    applied = Models().apply_edit(condition, server.upload_image(load_sample("autumn-before")))
    (mask,) = server.fetch_values(applied[1])
    assert mask[0, :10].mean() < 0.05 and mask[0, 45:].mean() > 0.99


def test_an_edit_without_regions_outputs_a_black_mask(server, grade):
    image, region = (
        server.upload_value(x) for x in (torch.rand(2, 20, 30, 3), torch.ones(1, 20, 30))
    )
    applied = Models().apply_edit(grade, image, region=region)
    assert "region is ignored" in " ".join(server.run_nodes(applied)[0]["text"])
    assert torch.equal(*server.fetch_values(applied[1]), torch.zeros(2, 20, 30))


def test_edit_folder_finds_the_region(server):
    condition, image = learn_sunset(server), load_sample("autumn-before")
    (source := server.base_directory / "input" / "skies").mkdir()
    to_pil(image).save(source / "autumn.png")
    server.run_nodes(
        create_node("VDCEditFolder", condition=condition, folder="skies", strength=1.0)
    )
    (expected,) = server.fetch_values(Models().apply_edit(condition, server.upload_image(image)))
    (written,) = (server.base_directory / "output").glob("edited/skies*/autumn.png")
    torch.testing.assert_close(read_pixels(written), expected.movedim(-1, 1), atol=0.003, rtol=0)


def test_installing_the_encoder_invalidates_the_cached_edit(monkeypatch):
    monkeypatch.delitem(serve.MODEL_FILES, "clip_vision")
    with start_server(["--cpu"]) as server:
        condition = learn_sunset(server)
        destination = server.base_directory / "models" / "clip_vision" / paths.VIT.name
        (summary,) = server.fetch_values(condition[2])
        assert "needs the image encoder" in summary and str(destination) in summary
        destination.parent.mkdir(parents=True, exist_ok=True)
        downloaded = shutil.copy(paths.VIT, destination.with_name("model.safetensors"))
        (summary,) = server.fetch_values(condition[2])
        assert summary.startswith("Learned.")
        save = create_node("VDCSaveCondition", condition=condition, filename_prefix="sunset")
        saved = create_node("VDCLoadCondition", condition_name=server.run_nodes(save)[0]["text"][0])
        downloaded.unlink()
        with pytest.raises(WorkflowError, match="needs the DINOv2-small image encoder"):
            server.fetch_values(
                Models().apply_edit(saved, server.upload_image(load_sample("autumn-before")))
            )
