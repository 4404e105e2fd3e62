"""Matching before files with after files by name."""

import pytest

from vdc.data.pairing import find_dataset_pairs, match_pairs
from vdc.errors import VDCError

EDITOR_NAMES = {
    "DSC_1.jpg": "DSC_1-Edit.tif",
    "DSC_2.JPG": "dsc_2 copy.JPG",
    "DSC_10.jpg": "DSC_10 (1).png",
    "cat_before.png": "cat_after.png",
    "dog_before_1.png": "dog_after_1.png",
    "fox_original.png": "fox.png",
    "IMG 7.jpeg": "edited_IMG 7.webp",
    "IMG_1234.HEIC": "IMG_E1234.jpg",
    "été.jpg": "e\u0301te\u0301-2.jpg",
}


def create_files(directory, *names):
    directory.mkdir(exist_ok=True)
    for name in names:
        (directory / name).touch()
    return directory


def get_paired_names(pairing):
    return {pair.before.name: pair.after.name for pair in pairing.pairs}


@pytest.mark.parametrize("after_name", ["a", "b"], ids=["one directory", "two directories"])
def test_names_are_matched_as_editors_write_them(tmp_path, after_name):
    others = ("DSC_1.NEF", "DSC_1.xmp", "DSC_2.heic", "lonely.jpg", "Thumbs.db", "._DSC_1.jpg")
    befores = create_files(tmp_path / "a", *EDITOR_NAMES, *others)
    afters = create_files(tmp_path / after_name, *EDITOR_NAMES.values(), "DSC_11.jpg")
    pairing = match_pairs(befores, afters)
    assert get_paired_names(pairing) == EDITOR_NAMES
    assert sorted(path.name for path in pairing.unmatched) == ["DSC_11.jpg", "lonely.jpg"]
    assert [path.name for path in pairing.unsupported] == ["DSC_1.NEF"]


def test_one_before_and_one_after_are_paired_whatever_their_names(tmp_path):
    befores = create_files(tmp_path / "a", "DSC_1.jpg", "notes.txt")
    pairing = match_pairs(befores, create_files(tmp_path / "b", "final.tif"))
    assert get_paired_names(pairing) == {"DSC_1.jpg": "final.tif"}


@pytest.mark.parametrize(
    ("names", "is_paired"),
    [
        (("before.jpg", "after.jpg"), True),
        (("DSC_1.jpg", "edited.jpg"), True),
        (("original.jpg", "final.jpg"), True),
        (("DSC_1.jpg", "DSC_2.jpg"), False),
    ],
)
def test_two_images_in_one_directory_need_a_direction(tmp_path, names, is_paired):
    directory = create_files(tmp_path, *names)
    assert get_paired_names(match_pairs(directory, directory)) == dict([names] * is_paired)


def test_two_afters_of_one_before_are_named(tmp_path):
    afters = create_files(tmp_path / "b", "a-Edit.jpg", "a-Edit-2.jpg")
    with pytest.raises(VDCError, match=r"a-Edit.* both look like the after of a\.jpg"):
        match_pairs(create_files(tmp_path / "a", "a.jpg"), afters)


def test_dataset_with_a_repeated_name_is_refused(tmp_path):
    create_files(tmp_path / "before", "a.png", "a.jpg")
    create_files(tmp_path / "after", "a.png")
    with pytest.raises(VDCError, match=r"a\.png and a\.jpg share a name"):
        find_dataset_pairs(tmp_path)


def test_dataset_masks_are_optional_and_must_have_a_partner(tmp_path):
    for side in ("before", "after"):
        create_files(tmp_path / side, "a.png", "b.png")
    assert [pair.mask for pair in find_dataset_pairs(tmp_path)] == [None, None]
    masks = create_files(tmp_path / "mask", "b.png")
    assert [pair.mask for pair in find_dataset_pairs(tmp_path)] == [None, masks / "b.png"]
    create_files(masks, "c.png")
    with pytest.raises(VDCError, match=r"c\.png has no partner"):
        find_dataset_pairs(tmp_path)
