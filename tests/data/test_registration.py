"""Registration of pairs whose after image was cropped, resized, warped or compressed."""

import io
import random

import pytest
import skimage.data
import torch
import torch.nn.functional as F
from helpers import apply_pixel_edit, get_stage_kinds, learn_pixel_edit, quantize_image
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from devkit import samples
from vdc.data.loading import build_dataset
from vdc.data.registration.align import align_pair
from vdc.edit import Edit
from vdc.errors import VDCError
from vdc.ops.color import compute_luma
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.geometry import NormalizedBox, resize_image
from vdc.ops.metrics import compute_psnr
from vdc.progress import ignore_progress
from vdc.reporting.summary import describe_dataset
from vdc.stages.look.fit import fit_color_look

BICUBIC = Image.Resampling.BICUBIC
UNSEEN, EXPECTED = samples.create_pair("grade", "chelsea")


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


def compress_jpeg(pil_image):
    file = io.BytesIO()
    pil_image.save(file, "JPEG", quality=85)
    return Image.open(file)


def warp_image(pil_image, displace):
    image = from_pil(pil_image)
    rows, columns = (2 * axis - 1 for axis in NormalizedBox().compute_coordinates(image))
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[None]
    return to_pil(F.grid_sample(image, grid + displace(grid), "bicubic", "border", False))


def compute_grade_psnr(before, after):
    """Return the PSNR, on an unseen image, of a color look fitted to the registered pair."""
    (pair,) = build_dataset([before], [after], ignore_progress).pairs
    return compute_psnr(
        apply_pixel_edit(Edit((fit_color_look([pair.subsampled], lambda: None),)), UNSEEN), EXPECTED
    )


TRANSFORMS = {
    "shifted in its frame": lambda p: p.rotate(0, translate=(3, -2)),
    "halved": lambda p: p.resize((300, 200)),
    "enlarged": lambda p: p.resize((900, 600)),
    "resized to a square": lambda p: p.resize((400, 400)),
    "rotated by 0.5 degrees": lambda p: p.rotate(0.5, BICUBIC).crop((8, 8, 592, 392)),
    "rotated by 3 degrees": lambda p: p.rotate(3, BICUBIC).crop((20, 20, 580, 380)),
    "lens-corrected": lambda p: warp_image(
        p, lambda g: -0.02 * g * g.square().sum(-1, keepdim=True)
    ),
    "keystone": lambda p: p.transform(
        p.size, Image.Transform.QUAD, (30, 9, 0, 400, 600, 390, 560, 0), BICUBIC
    ),
    "drifting": lambda p: warp_image(p, lambda g: 0.008 * (2 * g.flip(-1)).sin()),
    "its right-hand square": lambda p: p.crop((200, 0, 600, 400)),
    "35% at half size": lambda p: p.crop((200, 90, 555, 327)).reduce(2),
    "rotated by 90 degrees": lambda p: p.transpose(Image.Transpose.ROTATE_90),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_after_gives_the_same_edit_and_no_blur(name):
    before, after = samples.create_pair("grade", "coffee", 400, 600)
    edit = learn_pixel_edit(before, from_pil(TRANSFORMS[name](to_pil(after)))).edit
    assert get_stage_kinds(edit) == ["look"]
    assert compute_psnr(apply_pixel_edit(edit, UNSEEN), EXPECTED) > 38


def test_a_small_jpeg_of_a_crop_scores_as_well_as_with_an_exactly_cropped_before():
    before, after = samples.create_pair("grade", "coffee", 400, 600)
    cropped, exported = (TRANSFORMS["35% at half size"](to_pil(each)) for each in (before, after))
    registered_db, exact_db = (
        compute_psnr(
            apply_pixel_edit(
                learn_pixel_edit(each, from_pil(compress_jpeg(exported))).edit, UNSEEN
            ),
            EXPECTED,
        )
        for each in (before, from_pil(cropped))
    )
    assert registered_db > max(35, exact_db - 0.5)


def test_pincushion_correction_costs_little_beyond_a_half_size_jpeg_export():
    def displace(grid):  # ImageMagick's -distort Barrel "0 -0.05 0"
        return 0.05 * grid * (1 - grid.square().sum(-1, keepdim=True))

    before, after = samples.create_pair("grade", "astronaut", 400, 400)
    warped_db, unwarped_db = (
        compute_grade_psnr(before, from_pil(compress_jpeg(each.resize((200, 200)))))
        for each in (warp_image(to_pil(after), displace), to_pil(after))
    )
    assert warped_db > max(38, unwarped_db - 1.5)


@pytest.mark.parametrize("change", [lambda p: p.crop((192, 128, 640, 427)), ImageOps.mirror])
def test_a_cropped_or_mirrored_after_is_registered_exactly(change):
    before = from_pil(Image.fromarray(skimage.data.rocket()))
    pair = align_pair(before, from_pil(change(to_pil(samples.apply_grade(before)))), lambda: None)
    aligned_before, after, _ = pair.read_pixels()
    assert compute_psnr(samples.apply_grade(aligned_before), after) > 50


def test_random_crops_rotations_and_grades_are_registered_or_rejected():
    registered_count, case_count = 0, 20
    for case in range(case_count):
        rng = random.Random(case)
        before = samples.load_photo(rng.choice(["astronaut", "coffee"]), 360, 480)
        gains = torch.tensor([rng.uniform(0.8, 1.05) for _ in range(3)])[:, None, None]
        power = rng.uniform(0.7, 1.4)
        crop_fraction, zoom = rng.uniform(0.5, 0.9), rng.choice([1, 1, 0.6, 1.4])
        left, top = (rng.uniform(0.05, 0.95 - crop_fraction) * side for side in (480, 360))
        after = to_pil(gains * before**power).rotate(rng.uniform(-4, 4), BICUBIC)
        box = (left, top, left + 480 * crop_fraction, top + 360 * crop_fraction)
        after = after.resize(
            (round(480 * crop_fraction * zoom), round(360 * crop_fraction * zoom)), BICUBIC, box
        )
        after = after.transpose(method) if (method := rng.randrange(10)) < 7 else after
        try:
            (pair,) = build_dataset([before], [from_pil(after)], ignore_progress).pairs
        except VDCError:
            continue
        result = apply_pixel_edit(Edit((fit_color_look([pair.subsampled], lambda: None),)), UNSEEN)
        assert compute_psnr(result, gains * UNSEEN**power) > 35, case
        registered_count += 1
    assert registered_count >= 0.95 * case_count


@pytest.mark.parametrize(
    ("change", "is_moved"),
    [
        (lambda p: p.filter(ImageFilter.Kernel((3, 3), (-2, -1, 0, -1, 1, 1, 0, 1, 2))), False),
        (lambda p: p.filter(ImageFilter.EMBOSS), False),
        (lambda p: p.rotate(0, translate=(1, 1)).filter(ImageFilter.SHARPEN), True),
    ],
)
def test_a_one_sided_filter_is_distinguished_from_a_small_shift(change, is_moved):
    before = samples.load_photo("rocket", 300, 400)
    pair = align_pair(before, from_pil(change(to_pil(before))), lambda: None)
    assert (pair.registration.is_moved, pair.registration.is_aligned) == (is_moved, True)


def draw_text(**style):
    ImageDraw.Draw(page := Image.new("RGB", (400, 240), (30, 40, 70))).text(
        (30, 60), "Summer Sale", "white", font_size=56, **style
    )
    return page


def create_texture_pair(name, change):
    pil_image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB").crop((0, 0, 320, 320))
    return from_pil(pil_image), from_pil(change(pil_image))


IMAGE = samples.load_photo("chelsea", 200, 260)
PAINTED = to_pil(IMAGE).filter(ImageFilter.ModeFilter(9)).quantize(6).convert("RGB")
ALIGNED_PAIRS = {
    **{name: edit(IMAGE) for name, edit in samples.EDITS.items()},
    "dark": ((0.08 * IMAGE + 0.01 * torch.randn_like(IMAGE)).clamp(0, 1), IMAGE),
    "gray": (compute_luma(IMAGE).expand_as(IMAGE), IMAGE),
    "negative": (IMAGE, 1 - IMAGE),
    "painted": (IMAGE, from_pil(PAINTED)),
    "outlined text": (
        from_pil(draw_text()),
        from_pil(draw_text(stroke_width=3, stroke_fill="red")),
    ),
    "blurred text": (
        from_pil(draw_text()),
        from_pil(draw_text().filter(ImageFilter.GaussianBlur(5))),
    ),
    "blurred brick": create_texture_pair("brick", lambda p: p.filter(ImageFilter.GaussianBlur(2))),
    "blurred grass": create_texture_pair("grass", lambda p: p.filter(ImageFilter.GaussianBlur(6))),
    "pixelated brick": create_texture_pair(
        "brick", lambda p: p.reduce(16).resize(p.size, Image.Resampling.NEAREST)
    ),
    "pixelated grass": create_texture_pair(
        "grass", lambda p: p.reduce(8).resize(p.size, Image.Resampling.NEAREST)
    ),
}


@pytest.mark.parametrize("edit", ALIGNED_PAIRS)
def test_an_aligned_pair_is_not_resampled(edit):
    before, after = ALIGNED_PAIRS[edit]
    pair = align_pair(before, after, lambda: None)
    assert pair.registration.is_aligned
    assert all(map(torch.equal, pair.read_pixels()[:2], (before, after)))


@pytest.mark.parametrize("other", ["coffee", "chelsea", "rocket", "gravel"])
def test_unrelated_images_are_rejected(other):
    with pytest.raises(VDCError, match="unrelated"):
        build_dataset(
            [samples.load_photo("astronaut")],
            [samples.load_photo(other, 300, 280)],
            ignore_progress,
        )


def test_a_pair_that_cannot_be_aligned_gives_only_a_look_and_reports_it():
    before, after = samples.create_pair("grade", "coffee", 300, 400)
    displacements = 0.012 * resize_image(torch.rand(1, 2, 14, 18) * 2 - 1, 300, 400).movedim(1, -1)
    result = learn_pixel_edit(
        before, from_pil(warp_image(to_pil(after), lambda grid: displacements))
    )
    assert get_stage_kinds(result.edit) == ["look"]
    assert "only its colour and light were learned" in result.edit.summary
    assert compute_psnr(apply_pixel_edit(result.edit, UNSEEN), EXPECTED) > 35


def test_frames_of_one_shot_are_paired_by_content():
    scene = samples.load_photo("coffee", 200, 300)
    frames = [scene.clone() for _ in range(4)]
    for index, frame in enumerate(frames):  # a fixed camera, and a moving object
        frame[..., 60:110, 40 + 14 * index : 90 + 14 * index] = samples.load_photo(
            "chelsea", 50, 50
        )
    dataset = build_dataset(
        frames, [samples.apply_grade(frames[n]) for n in (2, 0, 3, 1)], ignore_progress
    )
    assert "paired by content: 2, 4, 1, 3" in describe_dataset(dataset)[0]
    assert all(
        torch.equal(samples.apply_grade(p.subsampled.before), p.subsampled.after)
        for p in dataset.pairs
    )


@pytest.mark.parametrize("hidden", ["black", "white", "ungraded"])
def test_pixels_hidden_by_alpha_are_not_fitted(hidden):
    before, after = samples.create_pair("grade", "astronaut")
    rows, columns = (axis - 0.5 for axis in NormalizedBox().compute_coordinates(before))
    alpha = (rows[:, None] ** 2 + columns**2 < 0.2).float()[None, None]
    background = {"black": 0 * before, "white": 0 * before + 1, "ungraded": before}[hidden]
    assert compute_grade_psnr(before, torch.cat([background.lerp(after, alpha), alpha], 1)) > 45


def test_training_data_size_is_independent_of_the_image_size():
    before = samples.load_photo("astronaut", 1500, 2000)
    dataset = build_dataset(
        [before], [quantize_image(samples.apply_grade(before))], ignore_progress
    )
    tiles = dataset.read_tiles(128, 12)
    assert dataset.pairs[0].subsampled.before[0, 0].numel() <= 400_000
    assert 2 < len(tiles) <= 12
    assert max(max(tile.before.shape) for tile in tiles) <= 128
    assert {int(split) for tile in tiles for split in tile.splits.unique()} == {0, 1, 2}


@pytest.mark.parametrize("name", ["rotated by 3 degrees", "rotated by 90 degrees"])
def test_accelerator_registration_equals_the_cpu_registration(name, accelerator):
    before, after = samples.create_pair("grade", "coffee", 400, 600)
    before, after = (
        resize_image(x, *(s // 2 for s in x.shape[2:]))
        for x in (before, from_pil(TRANSFORMS[name](to_pil(after))))
    )

    def read_aligned_pixels(device):
        torch.manual_seed(0)
        return align_pair(before.to(device), after.to(device), lambda: None).read_pixels()

    expected, actual = read_aligned_pixels("cpu"), read_aligned_pixels(accelerator)
    assert actual[0].device == accelerator
    assert compute_psnr(actual[0].cpu(), expected[0]) > 55
