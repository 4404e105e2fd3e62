"""Nodes that read directories: example pairs to learn from, and images to edit."""

from contextlib import suppress
from typing import Any, get_args

from comfy_api.latest import io

from ..vdc.api import learn_from_sources
from ..vdc.batch import edit_directory
from ..vdc.batch.job import DEFAULT_QUALITY
from ..vdc.batch.journal import read_file_status
from ..vdc.data.loading import MAX_PAIRS
from ..vdc.data.pairing import match_pairs
from ..vdc.edit import Edit
from ..vdc.errors import VDCError
from ..vdc.host import directories
from ..vdc.host.editing import ModelInputs
from ..vdc.host.input_images import load_image
from ..vdc.host.progress import NodeProgress
from ..vdc.image_io import ImageFileError, read_pixels
from ..vdc.image_io.export import (
    EXPORT_PRESETS,
    MAX_LONG_EDGE_PX,
    ColorSpace,
    ExportFormat,
    ExportSettings,
    MetadataMode,
    resolve_export_settings,
)
from ..vdc.image_io.listing import list_files
from ..vdc.reporting.batch_report import format_batch_report, format_pairing_remarks
from ..vdc.serialization.file_names import split_prefix
from . import sockets
from .apply import ApplyNode
from .learn import build_learn_output, create_learn_outputs, create_preset_inputs

IN_INPUT = "A folder inside ComfyUI's input folder, or a link there"
DEFAULT_PREFIX = "edited"
FROM_PRESET = "as export"


class PairDirectoryNode(io.ComfyNode):
    """A node that reads `before_folder` and `after_folder`, and runs again when they change."""

    @staticmethod
    def create_directory_inputs() -> list[io.Input]:
        return [
            io.String.Input(
                "before_folder", default="before", tooltip=f"{IN_INPUT}: the originals."
            ),
            io.String.Input(
                "after_folder",
                default="after",
                tooltip=f"{IN_INPUT}: the edited copies. It may be before_folder.",
            ),
        ]

    @classmethod
    def validate_inputs(cls, before_folder: str | None, after_folder: str | None) -> bool | str:
        return sockets.validate_names(
            directories.resolve_input_directory, before_folder, after_folder
        )

    @classmethod
    def fingerprint_inputs(cls, before_folder: str, after_folder: str, **_: Any) -> str:
        statuses = {}
        for directory in map(directories.resolve_input_directory, (before_folder, after_folder)):
            for path in list_files(directory):
                with suppress(OSError):  # `execute` reports the file
                    statuses[path] = read_file_status(path)
        return repr(statuses)


class LoadPairs(PairDirectoryNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLoadPairs",
            display_name="Load Example Pairs",
            category=sockets.CATEGORY,
            description="Reads befores and afters from folders, and matches them by name.",
            inputs=cls.create_directory_inputs(),
            outputs=[
                io.Image.Output(
                    display_name=side,
                    is_output_list=True,
                    tooltip=f"The {side}s, each at its own size.",
                )
                for side in ("before", "after")
            ],
            hidden=[io.Hidden.unique_id],
            **sockets.get_search_aliases("example", "before after", "dataset", "image pairs"),
        )

    @classmethod
    def execute(cls, before_folder: str, after_folder: str) -> io.NodeOutput:
        sides = map(directories.resolve_input_directory, (before_folder, after_folder))
        pairing = match_pairs(*sides)
        remarks, pair_count = format_pairing_remarks(pairing), len(pairing.pairs)
        if not 0 < pair_count <= MAX_PAIRS:
            hint = f"give between 1 and {MAX_PAIRS}, each after named as its before is"
            if pair_count:
                hint += ", or use Learn From Folders"
            raise VDCError(" ".join([f"The folders hold {pair_count} pairs: {hint}.", *remarks]))
        images, names, progress = [], [], NodeProgress(cls.hidden.unique_id)
        for index, pair in enumerate(pairing.pairs):
            progress("Reading", index, pair_count)
            try:
                images += [
                    load_image(path, "use fewer pairs") for path in (pair.before, pair.after)
                ]
                names.append(f"{pair.before.name} and {pair.after.name}")
            except ImageFileError as error:
                remarks.append(f"{error} Its pair is left out.")
        if not images:
            raise VDCError(" ".join(["No pair can be read.", *remarks]))
        return io.NodeOutput(images[::2], images[1::2], ui=sockets.build_ui_output(remarks + names))


class LearnFolder(PairDirectoryNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCLearnFolder",
            display_name="Learn From Folders",
            category=sockets.CATEGORY,
            description="Learns a style from up to 10,000 pairs of files, matched by name. "
            "Each image can get the correction that it needs.",
            inputs=[*cls.create_directory_inputs(), *create_preset_inputs()],
            outputs=create_learn_outputs(),
            hidden=[io.Hidden.unique_id],
            **sockets.get_search_aliases("style", "dataset", "before after", "train", "catalog"),
        )

    @classmethod
    def execute(
        cls, before_folder: str, after_folder: str, preset: str, seed: int
    ) -> io.NodeOutput:
        before, after = map(directories.resolve_input_directory, (before_folder, after_folder))
        execution = ModelInputs().create_execution_context(NodeProgress(cls.hidden.unique_id))
        return build_learn_output(learn_from_sources(before, after, None, preset, seed, execution))


class EditFolder(ApplyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VDCEditFolder",
            display_name="Edit Folder",
            category=sockets.CATEGORY,
            description="Applies an edit to every image in a folder. Names, types and metadata "
            "are kept unless export says otherwise, and the originals are not touched.",
            inputs=[
                sockets.create_condition_input(),
                io.String.Input(
                    "folder", default="shoot", tooltip=f"{IN_INPUT}. Subfolders count."
                ),
                sockets.create_strength_input(),
                *sockets.create_lazy_model_inputs(),
                *sockets.create_apply_option_inputs(),
                io.Int.Input(
                    "quality",
                    default=DEFAULT_QUALITY,
                    min=1,
                    max=100,
                    optional=True,
                    tooltip="Of JPEG and other lossy files.",
                ),
                io.String.Input(
                    "save_in",
                    default=DEFAULT_PREFIX,
                    optional=True,
                    tooltip="A folder in the output folder. Each edit gets its own there.",
                ),
                io.String.Input(
                    "reference",
                    default="",
                    optional=True,
                    tooltip="The name of an unedited image in the folder, to match the others to.",
                ),
                *_create_export_inputs(),
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
            **sockets.get_search_aliases(
                "batch", "shoot", "directory", "sync settings", "color grade"
            ),
        )

    @classmethod
    def validate_inputs(
        cls, folder: str | None, save_in: str | None = None, name_suffix: str | None = None
    ) -> bool | str:
        results = (
            sockets.validate_names(directories.resolve_input_directory, folder),
            sockets.validate_names(split_prefix, save_in),
            sockets.validate_names(lambda text: ExportSettings(name_suffix=text), name_suffix),
        )
        return next((result for result in results if result is not True), True)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # always run: the results' own journal knows what is left to do

    @classmethod
    def execute(cls, condition: Edit, folder: str, **inputs: Any) -> io.NodeOutput:
        model_inputs = ModelInputs(inputs.get("model"), inputs.get("vae"))
        source_directory, reference = directories.resolve_input_directory(folder), None
        if name := inputs.get("reference", "").strip():
            reference = read_pixels(directories.resolve_reference_file(name, source_directory))
        options = cls.parse_options(inputs, reference)
        model_inputs.require_compatible_model(condition, options)
        output_parts = split_prefix(inputs.get("save_in", DEFAULT_PREFIX))
        result = edit_directory(
            condition,
            source_directory,
            directories.get_output_directory().joinpath(*output_parts, source_directory.name),
            options,
            model_inputs.create_execution_context(NodeProgress(cls.hidden.unique_id)),
            inputs.get("quality", DEFAULT_QUALITY),
            model_inputs.compute_fingerprint(condition, options),
            export=_parse_export_settings(inputs),
        )
        lines = format_batch_report(result)
        review = [
            directory.relative_to(directories.get_output_directory()).as_posix()
            for directory in sorted(result.result_directories)
        ]
        return io.NodeOutput(ui=sockets.build_ui_output(lines, result.preview, review=review))


def _create_export_inputs() -> list[io.Input]:
    def create_override(name: str, choices: Any, tooltip: str) -> io.Input:
        options = [FROM_PRESET, *get_args(choices)]
        return io.Combo.Input(name, options=options, optional=True, tooltip=tooltip)

    return [
        io.Combo.Input(
            "export",
            options=list(EXPORT_PRESETS),
            optional=True,
            tooltip="original keeps everything. web: sRGB JPEG, 2048 px, no location. "
            "print: full-size TIFF, no location. The inputs below override it.",
        ),
        create_override("format", ExportFormat, "JPEG puts transparent areas on white."),
        io.Int.Input(
            "long_edge",
            default=0,
            min=0,
            max=MAX_LONG_EDGE_PX,
            optional=True,
            tooltip="The longer side in pixels; 0 is as export. No image is enlarged.",
        ),
        create_override("color_space", ColorSpace, "srgb converts, and embeds the profile."),
        create_override(
            "metadata",
            MetadataMode,
            "remove location removes GPS, place names and maker notes, and keeps the copyright.",
        ),
        io.String.Input(
            "name_suffix", default="", optional=True, tooltip="Added to each name, such as _web."
        ),
    ]


def _parse_export_settings(inputs: dict[str, Any]) -> ExportSettings:
    names = ("format", "color_space", "metadata", "name_suffix")
    overrides = {name: inputs.get(name) for name in names if inputs.get(name) != FROM_PRESET}
    long_edge_px = inputs.get("long_edge") or None
    return resolve_export_settings(
        inputs.get("export", "original"), long_edge_px=long_edge_px, **overrides
    )
