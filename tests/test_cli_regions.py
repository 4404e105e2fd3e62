"""The command line's --region."""

import pytest
import torch
from region_samples import load_sample

from vdc.cli import main
from vdc.image_io import read_pixels
from vdc.ops.conversion import to_pil

SIZE = (64, 96)


def run_command(*arguments):
    return main([*map(str, arguments), "--quiet", "--device", "cpu"])


def write_mask(path, columns, size=SIZE):
    mask = torch.zeros(1, 3, *size)
    mask[..., columns] = 1
    to_pil(mask).save(path)
    return mask


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds query.png, and an edit that halves its region, learned without the encoder."""
    directory = tmp_path_factory.mktemp("regions")
    before, mask = load_sample("mountain-before", SIZE), write_mask(directory / "m.png", slice(40))
    to_pil(before).save(directory / "before.png")
    to_pil(before.lerp(0.5 * before, mask)).save(directory / "after.png")
    to_pil(load_sample("autumn-before", SIZE)).save(directory / "query.png")
    pair = directory / "before.png", directory / "after.png"
    options = "-o", directory / "edit.safetensors", "--region", directory / "m.png"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vdc.execution.get_default_encoder_path", lambda: directory / "absent")
        assert run_command("learn", *pair, *options) == 0
    return directory


def apply_region(directory, output_directory, *options):
    paths = directory / "edit.safetensors", directory / "query.png"
    return run_command("apply", *paths, "-o", output_directory, *options)


def test_the_region_alone_is_edited_by_a_mask_of_any_size(directory, tmp_path):
    write_mask(tmp_path / "mask.png", slice(24, None), (32, 48))
    assert apply_region(directory, tmp_path / "out", "--region", tmp_path / "mask.png") == 0
    query, result = (read_pixels(each / "query.png") for each in (directory, tmp_path / "out"))
    assert torch.equal(result[..., :46], query[..., :46])
    torch.testing.assert_close(result[..., 50:], 0.5 * query[..., 50:], atol=0.008, rtol=0)


def test_a_changed_mask_is_not_skipped_as_done(directory, tmp_path):
    for columns in (slice(48), slice(48, None)):
        write_mask(tmp_path / "mask.png", columns)
        assert apply_region(directory, tmp_path / "out", "--region", tmp_path / "mask.png") == 0
    first, second = map(read_pixels, (tmp_path / "out").rglob("query.png"))
    assert not torch.equal(first, second)


def test_a_missing_or_unreadable_region_is_an_error(directory, tmp_path, capsys):
    assert apply_region(directory, tmp_path / "out") != 0
    assert "a mask to region" in capsys.readouterr().err
    assert apply_region(directory, tmp_path / "out", "--region", tmp_path / "absent.png") != 0
    assert "absent.png" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.png"))
