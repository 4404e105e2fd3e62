"""Learning from directories: streaming, exclusions, the survey and the report."""

import pytest
import torch
from helpers import get_stage_kinds, quantize_image
from PIL import Image

import vdc
from benchmarks.faults import simulate_faded_print
from devkit import samples
from vdc import learn_directories
from vdc.api import learn_from_sources
from vdc.data.color_sample import ColorSample
from vdc.data.pair import SubsampledPair
from vdc.data.streaming import READING
from vdc.execution import ExecutionContext
from vdc.image_io import read_image, read_pixels, read_reduced_pixels
from vdc.ops.conversion import to_pil
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr
from vdc.seeding import fork_rng
from vdc.selection.config import SelectionConfig
from vdc.selection.survey import PairSurvey, select_diverse_pairs

NAMES = ("astronaut", "coffee", "rocket", "immunohistochemistry", "chelsea")
PHOTOS = [
    samples.load_photo(name, 144, 192)[..., top : top + 96, left : left + 128]
    for top, left in ((0, 0), (48, 64), (0, 64), (48, 0))
    for name in NAMES
]


def write_pair(directory, name, before, after):
    for side, image in (("before", before), ("after", after)):
        (directory / side).mkdir(exist_ok=True)
        to_pil(image).save(directory / side / name)


def learn_directory(directory, **execution):
    sides = directory / "before", directory / "after"
    return learn_from_sources(*sides, None, "draft", 0, ExecutionContext(**execution))


def create_samples(befores, afters):
    return [
        ColorSample.from_pair(SubsampledPair(before, after, torch.ones_like(before[:, :1]), before))
        for before, after in zip(befores, afters, strict=True)
    ]


def create_survey(befores, afters):
    return PairSurvey.from_samples(create_samples(befores, afters), SelectionConfig(), lambda: None)


@pytest.fixture(scope="module")
def prints():
    with fork_rng(0):
        return [quantize_image(simulate_faded_print(photo)) for photo in PHOTOS]


@pytest.fixture(scope="module")
def result(prints, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prints")
    for index in range(18):
        write_pair(directory, f"{index}.png", prints[index], PHOTOS[index])
    write_pair(directory, "cropped.png", prints[0], PHOTOS[0][..., 8:88, 16:120])
    write_pair(directory, "unrelated.png", prints[0], PHOTOS[1])
    write_pair(directory, "inverted.png", prints[2], 1 - PHOTOS[2])
    write_pair(directory, "blank.png", prints[3], torch.ones_like(PHOTOS[3]))
    write_pair(directory, "tiny.png", prints[4][..., :20, :20], PHOTOS[4][..., :20, :20])
    write_pair(directory, "damaged.png", prints[5], PHOTOS[5])
    (directory / "after" / "damaged.png").write_text("damaged")
    return learn_directory(directory)


def test_each_bad_pair_is_named_with_its_reason_and_the_rest_are_learned(result, prints):
    lines = [line for line in result.edit.summary.splitlines() if line.startswith("Left out")]
    assert [line.split(" (")[0] for line in lines] == [
        "Left out blank.png: the after is blank.",
        "Left out damaged.png: after/damaged.png cannot be read as an image",
        "Left out inverted.png: it is edited quite unlike the rest.",
        "Left out tiny.png: a side is shorter than 32 pixels.",
        "Left out unrelated.png: the before and the after look like unrelated images.",
    ]
    assert "19 pairs" in result.edit.summary
    assert get_stage_kinds(result.edit) == ["adaptive look"]
    for index in (18, 19):
        edited = vdc.apply_edit(result.edit, prints[index])
        input_psnr = compute_psnr(prints[index], PHOTOS[index])
        assert compute_psnr(edited, PHOTOS[index]) > input_psnr + 3


def test_report_ranks_held_out_pairs_and_says_whether_more_would_help(result):
    scores = result.summary.statistics[-1].removeprefix("Pairs held out from learning: ").split(";")
    assert [score.split()[0] for score in scores] == ["best", "median", "worst"]
    best, median, worst = (float(score.split()[-2]) for score in scores)
    assert best > median > worst
    assert "More pairs would still help" in result.edit.summary
    assert result.report.shape[2] > 3 * 300  # three rows of panels


def test_an_exact_preset_from_many_pairs_stays_an_exact_look(tmp_path):
    for index, photo in enumerate(PHOTOS[:11]):
        write_pair(tmp_path, f"{index}.png", photo, samples.apply_grade(photo))
    edit = learn_directory(tmp_path).edit
    assert get_stage_kinds(edit) == ["look"]
    assert compute_psnr(vdc.apply_edit(edit, PHOTOS[19]), samples.apply_grade(PHOTOS[19])) > 45
    assert "More pairs would not help" in edit.summary
    assert "Left out" not in edit.summary


def test_survey_finds_evidence_only_where_no_fixed_look_could_do_better():
    with fork_rng(0):
        befores = [photo * (0.3 + 0.7 * torch.rand(3, 1, 1)) for photo in PHOTOS]
        afters = [photo ** (0.6 + 0.8 * torch.rand(3, 1, 1)) for photo in PHOTOS]
    evidence = create_survey(befores, afters).find_evidence()
    assert evidence.result_psnr > evidence.input_psnr + 5
    assert create_survey(PHOTOS, list(map(samples.apply_preset, PHOTOS))).find_evidence() is None


def test_following_the_advice_to_add_pairs_helps(prints):
    few, many = (create_survey(prints[:count], PHOTOS[:count]) for count in (4, 20))
    assert many.psnrs[:4].mean() > few.psnrs.mean() + 1


def test_survey_finds_a_black_and_white_after_among_color_ones(prints):
    afters = [*PHOTOS[:6], PHOTOS[6].mean(1, keepdim=True).expand_as(PHOTOS[6]), *PHOTOS[7:]]
    assert create_survey(prints, afters).find_outliers() == [6]


def test_diverse_pairs_are_not_repetitions_of_one_image():
    images = [PHOTOS[0]] * 5 + [PHOTOS[2]]
    assert select_diverse_pairs(create_samples(images, images), 2) == [0, 5]


def test_cancel_stops_the_reading_at_once(tmp_path):
    for index in range(6):
        write_pair(tmp_path, f"{index}.png", PHOTOS[index], PHOTOS[index] ** 2)
    calls = []

    def cancel_at_third_pair(stage, done, total, preview=None):
        calls.append((stage, done, total))
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learn_directory(tmp_path, progress=cancel_at_third_pair)
    assert calls == [(READING, index, 6) for index in range(3)]


def test_no_usable_pair_and_too_many_pairs_are_errors(tmp_path, monkeypatch):
    for name in ("a.png", "b.png"):
        write_pair(tmp_path, name, PHOTOS[0], torch.zeros_like(PHOTOS[0]))
    with pytest.raises(vdc.VDCError, match=r"no usable pair\. Left out a\.png, b\.png: the after"):
        learn_directory(tmp_path)
    monkeypatch.setattr(learn_directories, "MAX_DIRECTORY_PAIRS", 1)
    with pytest.raises(vdc.VDCError, match="hold 2 pairs: give between 1 and 1,"):
        learn_directory(tmp_path)


def test_accelerator_surveys_as_the_cpu_does(prints, accelerator):
    sides = prints[:8], PHOTOS[:8]
    expected = create_survey(*sides)
    actual = create_survey(*([image.to(accelerator) for image in side] for side in sides))
    torch.testing.assert_close(actual.psnrs, expected.psnrs, rtol=0, atol=0.1)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_reduced_decoding_keeps_the_orientation_and_the_colors(tmp_path, suffix):
    (exif := Image.Exif())[0x0112] = 6
    to_pil(samples.load_photo("coffee", 400, 600)).save(path := tmp_path / f"a{suffix}", exif=exif)
    reduced = read_reduced_pixels(path, 100)
    assert reduced.shape == (1, 3, 150, 100)
    assert compute_psnr(reduced, resize_image(read_pixels(path), 150, 100)) > 25
    assert read_image(path, 100).size == ((150, 100) if suffix == ".jpg" else (600, 400))
