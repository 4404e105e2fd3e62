"""Edit Folder and Load Example Pairs, in ComfyUI."""

import uuid

import pytest
from camera_files import DISPLAY_P3
from image_variants import REFERENCE, REFERENCE_PIXELS, VARIANTS, build_exif, convert_to_profile
from PIL import Image
from PIL.ExifTags import Base as Tag

from devkit import samples
from devkit.graph import Models, call_function, create_node
from devkit.serve import link_directory
from devkit.server import WorkflowError
from vdc.image_io import read_pixels
from vdc.ops.conversion import to_pil
from vdc.ops.metrics import compute_psnr

GRAY, PALETTE = REFERENCE.convert("L"), REFERENCE.quantize()
ROTATED = REFERENCE.transpose(Image.Transpose.ROTATE_90)
# By file name: (the stored image, its save options, the displayed image).
COMMON_FILES = {
    "rotated.png": (ROTATED, {"exif": build_exif({Tag.Orientation: 6})}, REFERENCE),
    "gray.png": (GRAY, {}, GRAY),
    "palette.png": (PALETTE, {}, PALETTE),
    "cmyk.jpg": (REFERENCE.convert("CMYK"), {"quality": 100}, REFERENCE),
    "lossless.webp": (REFERENCE, {"lossless": True}, REFERENCE),
    "UPPER.PNG": (REFERENCE, {}, REFERENCE),
    "really a png.jpg": (REFERENCE, {"format": "PNG"}, REFERENCE),
    "alpha.png": (REFERENCE.convert("RGBA"), {}, REFERENCE),
}


@pytest.fixture
def input_directory(server):
    (directory := server.base_directory / "input" / uuid.uuid4().hex).mkdir()
    return directory


@pytest.mark.parametrize("name", COMMON_FILES)
def test_common_file_gives_the_same_edit_as_a_plain_png(
    server, tiny_vae_models, grade, tmp_path, name
):
    image, options, displayed = COMMON_FILES[name]
    paths = tmp_path / name, tmp_path / "plain.png"
    image.save(paths[0], **options)
    displayed.convert("RGB").save(paths[1])
    assert compute_psnr(read_pixels(paths[0])[:, :3], read_pixels(paths[1])) > 45
    results = server.fetch_values(
        *(tiny_vae_models.apply_edit(grade, server.load_image(path)) for path in paths)
    )
    assert compute_psnr(*results) > 42


def test_edit_folder_keeps_sizes_and_reports_the_output_directory(server, grade):
    edit = create_node(
        "VDCEditFolder", condition=grade, folder="[samples]/shoot", strength=1.0, save_in="mine"
    )
    (first,), (second,) = server.run_nodes(edit), server.run_nodes(edit)
    directory = server.base_directory / "output" / "mine" / "shoot_00001"
    assert first["text"][0] == f"3 edited. The results are in {directory}"
    assert second["text"][0].startswith("3 done before")
    assert len(first["images"]) == 1
    assert first["review"] == second["review"] == ["mine/shoot_00001"]
    sizes = [read_pixels(directory / name).shape[2:] for name in ("dogs.jpg", "stream.jpg")]
    assert sizes == [(301, 451), (500, 300)]


def test_edit_folder_exports_with_a_preset_and_overrides(server, grade):
    inputs = {"condition": grade, "folder": "[samples]/shoot", "strength": 1, "save_in": "web"}
    settings = {"export": "web", "format": "webp", "long_edge": 100, "metadata": "as export"}
    server.run_nodes(create_node("VDCEditFolder", **inputs, **settings, name_suffix="_s"))
    directory = server.base_directory / "output" / "web" / "shoot_00001"
    with Image.open(directory / "stream_s.webp") as result:
        assert (result.format, result.size) == ("WEBP", (60, 100))
    assert "metadata: remove location" in (directory / "vdc-settings.txt").read_text("utf-8")
    with pytest.raises(WorkflowError, match="cannot be part of a file name"):
        server.run_nodes(create_node("VDCEditFolder", **inputs, name_suffix="/../a"))


def test_edit_folder_writes_nothing_when_nothing_was_learned(server, tiny_vae_models, steering):
    """Four iterations leave an active steering that Learn calls "Not learned"."""
    inputs = {"folder": "[samples]/shoot", "strength": 1, "save_in": "unlearned"}
    inputs |= {"model": tiny_vae_models.model, "vae": tiny_vae_models.vae}
    with pytest.raises(WorkflowError, match="no file was written"):
        server.run_nodes(create_node("VDCEditFolder", condition=steering, **inputs))
    assert not (server.base_directory / "output" / "unlearned").exists()


def test_edit_folder_matches_to_a_named_reference(server, grade, input_directory):
    frame = samples.load_photo("coffee", 160, 240)
    to_pil(frame).save(input_directory / "good.png")
    to_pil(samples.change_exposure(frame, -0.7)).save(input_directory / "dark.png")
    inputs = {"condition": grade, "folder": input_directory.name, "strength": 1}
    server.run_nodes(create_node("VDCEditFolder", **inputs, reference="good.png"))
    directory = server.base_directory / "output" / "edited" / f"{input_directory.name}_00001"
    assert compute_psnr(*(read_pixels(directory / name) for name in ("good.png", "dark.png"))) > 40
    with pytest.raises(WorkflowError, match=r"The reference 'absent\.png' does not exist"):
        server.run_nodes(create_node("VDCEditFolder", **inputs, reference="absent.png"))


def test_both_nodes_take_every_file_variant(server, grade, input_directory):
    for index, (name, (write_variant, _, _)) in enumerate(VARIANTS.items()):
        write_variant(input_directory / f"{index} {name}")
        REFERENCE.save(input_directory / f"{index} {name.rpartition('.')[0]}-edit.png")
    folder = input_directory.name
    pairs = create_node("VDCLoadPairs", before_folder=folder, after_folder=folder)
    (befores,) = server.fetch_lists(pairs)
    for before, (_, _, min_psnr) in zip(befores, VARIANTS.values(), strict=True):
        assert compute_psnr(before.movedim(-1, 1)[:, :3], REFERENCE_PIXELS) > min_psnr
    (shown,) = server.run_nodes(
        create_node("VDCEditFolder", condition=grade, folder=folder, strength=1)
    )
    assert shown["text"][0].startswith(f"{2 * len(VARIANTS)} edited. ")
    assert "VIPS" not in server.log


def test_swapping_the_lora_gives_new_results(server, tiny_vae_models, steering, input_directory):
    REFERENCE.save(input_directory / "a.png")
    steering, summaries = call_function("dataclasses:replace", steering, is_learned=True), []
    for seed in (1, 2, 1):
        model = call_function(
            "inside.patched_models:add_random_lora", tiny_vae_models.model, seed=seed
        )
        inputs = {
            "model": model,
            "vae": tiny_vae_models.vae,
            "folder": input_directory.name,
            "strength": 1,
        }
        (shown,) = server.run_nodes(create_node("VDCEditFolder", condition=steering, **inputs))
        summaries.append(shown["text"][0].partition(".")[0])
    assert summaries == ["1 edited", "1 edited", "1 done before"]
    results = (server.base_directory / "output" / "edited").glob(f"{input_directory.name}_*/a.png")
    assert len({path.read_bytes() for path in results}) == 2


def test_model_fingerprint_depends_on_content_and_not_on_load_state(server):
    function = call_function("inside.patched_models:compute_variant_fingerprints")
    ((unloaded, loaded),) = server.fetch_values(function)
    assert len(set(unloaded)) == len(unloaded)
    assert loaded == unloaded


def test_wide_gamut_befores_and_srgb_afters_teach_the_grade(server, tmp_path):
    link_directory(tmp_path, server.base_directory / "input" / "linked pairs")
    befores, afters = tmp_path / "before", tmp_path / "after"
    for directory in (befores, afters):
        directory.mkdir()
        (directory / "phone.HEIC").write_bytes(b"\0\0\0\x08ftyp")
    (afters / "stray.jpg").touch()
    pairs = create_node(
        "VDCLoadPairs", before_folder="linked pairs\\before", after_folder="linked pairs/after"
    )
    with pytest.raises(WorkflowError, match=r"No pair can be read.*phone\.HEIC"):
        server.run_nodes(pairs)
    for name, size in {"astronaut": (200, 260), "rocket": (150, 100)}.items():
        before, after = map(to_pil, samples.create_pair("grade", name, *size))
        convert_to_profile(before, DISPLAY_P3).save(befores / f"{name}.png", icc_profile=DISPLAY_P3)
        after.save(afters / f"{name}-Edit.tif")
    unmatched, unreadable, *paired = server.run_nodes(pairs)[0]["text"]
    assert unmatched == "No partner was found for after/stray.jpg."
    assert "phone.HEIC cannot be read" in unreadable
    assert len(paired) == 2
    before, after = samples.create_pair("grade", "coffee")
    edit = Models().learn_edit(pairs, pairs[1])
    (result,) = server.fetch_values(Models().apply_edit(edit, server.upload_image(before)))
    assert compute_psnr(result.movedim(-1, 1), after) > 40


@pytest.mark.parametrize("name", ["..", "../output", "/etc", "C:\\photos", "", "a/C:b"])
def test_directory_outside_the_input_directory_is_refused(server, name):
    with pytest.raises(WorkflowError, match="leads out of the"):
        server.queue_nodes(
            create_node("VDCLoadPairs", before_folder=name, after_folder="[samples]/after")
        )


def test_learn_from_folders_names_a_bad_pair_and_runs_again_when_files_change(
    server, input_directory
):
    for side, image in zip(
        ("before", "after"), samples.create_pair("grade", "astronaut", 96, 96), strict=True
    ):
        (input_directory / side).mkdir()
        to_pil(image).save(input_directory / side / "good.png")
        (input_directory / side / "bad.png").write_text("damaged")
    sides = {f"{side}_folder": f"{input_directory.name}/{side}" for side in ("before", "after")}
    learn = create_node("VDCLearnFolder", preset="draft", seed=0, **sides)
    report, summary = server.fetch_values(learn[1], learn[2])
    assert summary.startswith("Learned")
    assert "Left out bad.png" in summary
    assert report.shape[-1] == 3
    (input_directory / "after" / "good.png").write_text("damaged")
    with pytest.raises(WorkflowError, match="no usable pair"):
        server.fetch_values(learn[2])
