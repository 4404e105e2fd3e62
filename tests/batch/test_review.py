"""What an output directory records: warnings, sources and settings."""

import json
from dataclasses import replace

import camera_files
import pytest
from helpers import learn_pixel_edit
from PIL import Image

from devkit import samples
from vdc.batch import edit_directory
from vdc.batch.review import list_delivered_names, read_review
from vdc.errors import VDCError
from vdc.execution import ExecutionContext
from vdc.ops.conversion import to_pil
from vdc.planning import ApplyOptions
from vdc.reporting.batch_report import format_batch_report

BEFORE, AFTER = samples.create_pair("grade", "coffee", 64, 64)


@pytest.fixture(scope="module")
def edit():
    return learn_pixel_edit(BEFORE, AFTER).edit


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "shoot" / "day 2").mkdir(parents=True)
    for name in ("10.png", "9.png"):
        to_pil(BEFORE).save(directory / name)
    Image.new("RGB", (64, 64), "blue").save(directory / "unseen color.gif")
    (directory / "9.xmp").write_bytes(camera_files.XMP)
    return directory.parent


def run_job(edit, source, **options):
    prefix = source.parent / "results" / "out"
    return edit_directory(edit, source, prefix, ApplyOptions(**options), ExecutionContext())


def test_flagged_results_come_first_and_warnings_survive_a_rerun(edit, source):
    first, second = run_job(edit, source), run_job(edit, source)
    assert len(second.already_done) == 3
    warning = format_batch_report(first)[-1]
    assert warning.startswith("day 2/unseen color.gif: each has colours")
    assert warning in format_batch_report(second)
    review = read_review(first.output_directory)
    assert review.source_directory == source
    assert [(e.source_name, e.output_name, len(e.warnings)) for e in review.entries] == [
        ("day 2/unseen color.gif", "day 2/unseen color.gif.png", 1),
        ("day 2/9.png", "day 2/9.png", 0),
        ("day 2/10.png", "day 2/10.png", 0),
    ]
    journal_text = (first.output_directory / ".vdc-journal").read_text()
    assert '"shifts": ["COLOR"]' in journal_text


def test_only_existing_results_inside_the_directory_are_listed(edit, source):
    directory = run_job(edit, source).output_directory
    (directory / "day 2" / "10.png").unlink()
    (directory / "invoice.png").touch()
    with (directory / ".vdc-journal").open("a") as journal:
        for name in ("../../shoot/day 2/9.png", str(source / "day 2" / "9.png"), 7):
            journal.write("\n" + json.dumps([name, [[0, 0], [0, 0]]]))
    expected = ["day 2/9.png", "day 2/9.xmp", "day 2/unseen color.gif.png", "vdc-settings.txt"]
    assert list_delivered_names(directory) == expected
    assert len(read_review(directory).entries) == 2


def test_other_directories_are_refused(source):
    (source / "day 2" / ".vdc-journal").write_text("notes")
    for directory in (source, source / "day 2", source / "absent"):
        with pytest.raises(VDCError, match="holds no results"):
            read_review(directory)


def test_directory_records_the_settings_and_no_path(edit, source, tmp_path):
    edit = replace(edit, summary=f"Save the encoder in {tmp_path}.")
    directory = run_job(edit, source, strength=0.5).output_directory
    lines = (directory / "vdc-settings.txt").read_text("utf-8").splitlines()
    assert {"strength: 0.5", "quality: 95"} <= set(lines)
    assert any(line.startswith("edit id: ") for line in lines)
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes()


@pytest.mark.parametrize("options", [{}, {"match": "exposure"}, {"strength": 0.0}])
def test_edit_that_was_not_learned_writes_nothing(edit, source, options):
    for not_learned in (replace(edit, is_learned=False), replace(edit, stages=())):
        with pytest.raises(VDCError, match="no file was written"):
            run_job(not_learned, source, **options)
    assert list(source.parent.iterdir()) == [source]
