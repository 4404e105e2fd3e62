"""Saving, loading and exporting edits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..vdc.edit import Edit
from ..vdc.errors import VDCError
from ..vdc.host import directories, families
from ..vdc.host.editing import ModelInputs
from ..vdc.host.previews import load_with_thumbnail
from ..vdc.progress import ignore_progress
from ..vdc.reporting.preview import select_thumbnail
from ..vdc.serialization import npy_condition
from ..vdc.serialization.atomic import write_numbered_file
from ..vdc.serialization.condition import serialize_edit
from ..vdc.serialization.cube import CUBE_SIZES, CUBE_SUFFIX, export_cube
from ..vdc.serialization.file_names import split_prefix
from . import sockets

UNCONNECTED = object()  # None means a checkpoint without a text encoder
# ComfyUI caches an output node even if its file was deleted, so the fingerprint counts deletions.
_written_paths: dict[tuple[str, str], set[Path]] = defaultdict(set)  # by suffix and prefix
_deletion_counts: Counter[tuple[str, str]] = Counter()


class _FileWriter(io.ComfyNode):
    suffix = ""
    download_kind = ""  # tells the download route which directory a name is relative to

    @classmethod
    def create_prefix_input(cls, default: str) -> io.Input:
        tooltip = "A name, or folder/name. %date:yyyy-MM-dd% gives the date. A number is added."
        return io.String.Input("filename_prefix", default=default, tooltip=tooltip)

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None) -> bool | str:
        return sockets.validate_names(split_prefix, filename_prefix)

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None, **_: Any) -> int:
        """`filename_prefix` is None if it is linked, and then every deleted file counts."""
        keys = [
            key
            for key in _written_paths
            if key[0] == cls.suffix and filename_prefix in (None, key[1])
        ]
        for key in keys:
            existing = {file for file in _written_paths[key] if file.exists()}
            _deletion_counts[key] += len(_written_paths[key]) - len(existing)
            _written_paths[key] = existing
        return sum(_deletion_counts[key] for key in keys)

    @classmethod
    def write_file(
        cls, directory: Path, prefix: str, content: bytes, search_path: Sequence[Path] = ()
    ) -> dict[str, Any]:
        """Return the UI output: the file's name, as text and for the download link."""
        path = write_numbered_file(directory, prefix, cls.suffix, content, search_path)
        _written_paths[cls.suffix, prefix].add(path)
        name = path.relative_to(directory).as_posix()
        return sockets.build_ui_output(
            [name, f"Saved in ComfyUI's {directory.name} folder."],
            download=[{"kind": cls.download_kind, "name": name}],
        )


class SaveCondition(_FileWriter):
    suffix, download_kind = ".safetensors", "condition"

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCSaveCondition",
            display_name="Save Visual Condition",
            category=sockets.CATEGORY,
            description="Saves an edit in models/visual_conditions. It never overwrites.",
            inputs=[
                sockets.create_condition_input(),
                cls.create_prefix_input("edit"),
                io.Boolean.Input(
                    "include_example",
                    default=False,
                    optional=True,
                    tooltip="On stores a thumbnail of your example, which anyone with the file can "
                    "see. Off previews the edit on the pack's sample image.",
                ),
            ],
            is_output_node=True,
            **sockets.get_search_aliases("save edit", "save preset", "save look"),
        )

    @classmethod
    def execute(
        cls, condition: Edit, filename_prefix: str, include_example: bool = False
    ) -> io.NodeOutput:
        execution = ModelInputs().create_execution_context(ignore_progress)
        content = serialize_edit(select_thumbnail(condition, include_example, execution))
        directory = directories.CONDITIONS.default_path
        search_path = directories.CONDITIONS.list_search_path()
        return io.NodeOutput(ui=cls.write_file(directory, filename_prefix, content, search_path))


class ExportLUT(_FileWriter):
    suffix, download_kind = CUBE_SUFFIX, "output"

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCExportLUT",
            display_name="Export Colour LUT",
            category=sockets.CATEGORY,
            description="Saves the colour part of an edit as a .cube file in the output folder.",
            inputs=[
                sockets.create_condition_input(),
                cls.create_prefix_input("luts/edit"),
                io.Combo.Input(
                    "points",
                    options=[str(size) for size in CUBE_SIZES],
                    default=str(CUBE_SIZES[-1]),
                    optional=True,
                    tooltip="Along each side. 65 is closer; some programs read no more than 33.",
                ),
            ],
            is_output_node=True,
            **sockets.get_search_aliases("cube", "color lut", "color grade"),
        )

    @classmethod
    def execute(
        cls, condition: Edit, filename_prefix: str, points: str = str(CUBE_SIZES[-1])
    ) -> io.NodeOutput:
        title = split_prefix(filename_prefix, cls.suffix)[-1]
        if (cube := export_cube(condition, int(points), title)) is None:
            text = "No LUT was written, since this edit has no colour transform to export."
            return io.NodeOutput(ui=sockets.build_ui_output([text]))
        ui_output = cls.write_file(
            directories.get_output_directory(), filename_prefix, cube.content
        )
        return io.NodeOutput(ui=ui_output | {"text": ui_output["text"] + cube.notes})


class LoadCondition(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLoadCondition",
            display_name="Load Visual Condition",
            category=sockets.CATEGORY,
            description="Loads an edit or a .cube LUT from models/visual_conditions, or an upload.",
            inputs=[
                io.Combo.Input(
                    "condition_name",
                    options=directories.CONDITIONS.list_names(),
                    tooltip="A saved edit, a .cube LUT, or a .npy condition of the VDC paper.",
                ),
                io.Clip.Input(
                    "clip",
                    optional=True,
                    tooltip="Only for .npy conditions, which lack the encoded empty prompt.",
                ),
            ],
            outputs=[
                sockets.VisualCondition.Output(display_name="condition", tooltip="The saved edit.")
            ],
            **sockets.get_search_aliases(
                "load edit", "load preset", "load look", "style", "load lut", "cube"
            ),
        )

    @classmethod
    def validate_inputs(cls, condition_name: str | None) -> bool | str:
        return sockets.validate_names(directories.CONDITIONS.resolve_path, condition_name)

    @classmethod
    def fingerprint_inputs(cls, condition_name: str, **_: Any) -> tuple[int, int]:
        return directories.CONDITIONS.get_fingerprint(condition_name)

    @classmethod
    def execute(cls, condition_name: str, clip: Any = UNCONNECTED) -> io.NodeOutput:
        path = directories.CONDITIONS.resolve_path(condition_name)
        edit = (
            _load_npy_condition(path, clip)
            if path.suffix.lower() == npy_condition.SUFFIX
            else load_with_thumbnail(path)
        )
        thumbnail = None if edit.thumbnail is None else edit.thumbnail[None] / 255
        return io.NodeOutput(edit, ui=sockets.build_ui_output([edit.summary], thumbnail))


def _load_npy_condition(path: Path, clip: Any) -> Edit:
    contexts = npy_condition.load_contexts(path)
    if clip is UNCONNECTED:
        raise VDCError(
            f"{path.name} does not hold the empty prompt that steering starts from: "
            "connect the checkpoint's CLIP to this node's clip input."
        )
    null = (
        families.encode_null_prompt(clip)
        if clip
        else families.build_zero_prompt(contexts.shape[-1])
    )
    return npy_condition.build_edit(contexts, null)
