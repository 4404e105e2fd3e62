"""An Edit Folder job that 0.3.0 started resumes in the same output directory.

stages-0.3.0/README.md describes the fixtures. Never regenerate them.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from vdc.batch import edit_directory
from vdc.execution import ExecutionContext
from vdc.planning import ApplyOptions
from vdc.serialization import condition as condition_format

JOB_DIRECTORY = Path(__file__).parent / "stages-0.3.0" / "job"
MANIFEST = json.loads((JOB_DIRECTORY / "manifest.json").read_text("utf-8"))
OUTPUT_NAME = "edited_00001"
# The recorded job had `match` on, whose results differ from 0.3.0's. This one can resume.
JOB = MANIFEST["job"] | {
    "options": MANIFEST["job"]["options"] | {"match": "off"},
    "digest_input": MANIFEST["job"]["digest_input"].replace("match='exposure'", "match='off'"),
}


def restore_job(directory, job):
    """Copy the interrupted job to `directory`, with its mtimes and the digest of `job` there."""
    for name in ("source", OUTPUT_NAME):
        shutil.copytree(JOB_DIRECTORY / name, directory / name)
    for name, mtime_ns in MANIFEST["mtimes_ns"].items():
        os.utime(directory / name, ns=(mtime_ns, mtime_ns))
    digest_input = job["digest_input"].replace("<SOURCE>", repr((directory / "source").resolve()))
    journal_path = directory / OUTPUT_NAME / ".vdc-journal"
    entries = journal_path.read_text("ascii").splitlines()[1:]
    digest = hashlib.sha256(digest_input.encode()).hexdigest()
    journal_path.write_text("\n".join([digest, *entries]), "ascii")


def run_job(directory, job):
    edit = condition_format.load_condition(JOB_DIRECTORY / job["file"])
    source, target, options = (
        directory / "source",
        directory / "edited",
        ApplyOptions(**job["options"]),
    )
    with torch.no_grad():
        edit_directory(
            edit, source, target, options, ExecutionContext(), job["quality"], job["salt"]
        )


def list_output_directories(directory):
    return sorted(path.name for path in directory.glob("edited*"))


def read_mtimes(directory):
    """Return the mtime in ns of each PNG under `directory`, by relative path."""
    paths = directory.rglob("*.png")
    return {path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in paths}


def read_levels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def resume_job(directory):
    """Run the interrupted job, and return the relative paths of the results that it wrote."""
    old_mtimes = read_mtimes(directory / OUTPUT_NAME)
    run_job(directory, JOB)
    assert list_output_directories(directory) == [OUTPUT_NAME]
    mtimes = read_mtimes(directory / OUTPUT_NAME)
    return {name for name, mtime_ns in mtimes.items() if mtime_ns != old_mtimes.get(name)}


def test_resuming_edits_only_the_remaining_files(tmp_path):
    restore_job(tmp_path, JOB)
    assert resume_job(tmp_path) == {"c.png", "nested/d.png"}
    fresh_directory = tmp_path / "fresh"
    shutil.copytree(JOB_DIRECTORY / "source", fresh_directory / "source")
    run_job(fresh_directory, JOB)
    for names, expected_directory in (
        (("a.png", "b.png"), JOB_DIRECTORY / "expected"),
        (("c.png", "nested/d.png"), fresh_directory / OUTPUT_NAME),
    ):
        for name in names:
            actual = read_levels(tmp_path / OUTPUT_NAME / name)
            assert np.array_equal(actual, read_levels(expected_directory / name)), name


def test_a_job_with_match_on_is_not_mixed_with_its_earlier_results(tmp_path):
    restore_job(tmp_path, MANIFEST["job"])
    run_job(tmp_path, MANIFEST["job"])
    assert read_mtimes(tmp_path / OUTPUT_NAME).keys() == {"a.png", "b.png"}
    assert len(read_mtimes(tmp_path / "edited_00002")) == 4


def test_a_source_that_changed_after_its_journal_entry_is_edited_into_a_new_directory(tmp_path):
    # An existing result with no entry is skipped too, so only this shows that entries are parsed.
    restore_job(tmp_path, JOB)
    os.utime(tmp_path / "source" / "b.png")
    old_mtimes = read_mtimes(tmp_path / OUTPUT_NAME)
    run_job(tmp_path, JOB)
    assert read_mtimes(tmp_path / OUTPUT_NAME) == old_mtimes
    assert read_mtimes(tmp_path / "edited_00002").keys() == {"b.png", "c.png", "nested/d.png"}


def test_other_options_start_a_new_output_directory(tmp_path):
    restore_job(tmp_path, JOB)
    run_job(tmp_path, JOB | {"options": JOB["options"] | {"strength": 0.5}})
    assert list_output_directories(tmp_path) == [OUTPUT_NAME, "edited_00002"]


@pytest.mark.parametrize("name", MANIFEST["other_jobs"])
def test_job_digest_is_unchanged_for_every_stage_kind(name, tmp_path):
    job = MANIFEST["other_jobs"][name]
    restore_job(tmp_path, job)
    # With every result present, the job needs no diffusion model.
    (tmp_path / "source" / "c.png").unlink()
    shutil.rmtree(tmp_path / "source" / "nested")
    run_job(tmp_path, job)
    assert list_output_directories(tmp_path) == [OUTPUT_NAME]
