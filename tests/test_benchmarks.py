"""The benchmarks' dataset reader."""

from argparse import Namespace

import pytest

from benchmarks.pairs import list_edit_datasets
from devkit import samples


@pytest.fixture
def options(tmp_path):
    samples.write_pairs(tmp_path)
    return Namespace(directory=tmp_path, edits=["rain"])


def test_pairs_match_by_name_across_formats_and_ignore_hidden_files(options):
    before = options.directory / "rain" / "test" / "before"
    (before / "1.png").rename(before / "1.JPG")
    for stray in ("Thumbs.db", "._0.png"):
        (before / stray).touch()
    (edit,) = list_edit_datasets(options)
    names = [(pair.before.name, pair.after.name) for pair in edit.tests]
    assert names == [("0.png", "0.png"), ("1.JPG", "1.png")]


def test_unmatched_image_is_named(options):
    (options.directory / "rain" / "test" / "after" / "1.png").unlink()
    with pytest.raises(SystemExit, match=r"before.1\.png has no partner"):
        list_edit_datasets(options)
