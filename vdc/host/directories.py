"""The ComfyUI directories that the pack reads and writes."""

from dataclasses import dataclass
from pathlib import Path

import folder_paths

from ..errors import VDCError
from ..serialization.file_names import split_relative_path

PACK_DIRECTORY = Path(__file__).parents[2]
SAMPLES, SAMPLES_NAME = PACK_DIRECTORY / "web" / "samples", "[samples]"


@dataclass(frozen=True)
class ModelDirectory:
    name: str
    content_name: str  # in error messages
    suffixes: tuple[str, ...] = (".safetensors",)

    @property
    def default_path(self) -> Path:
        return Path(folder_paths.models_dir) / self.name

    def list_search_path(self) -> list[Path]:
        """Return the directories in which a name is looked up, in order."""
        return [Path(directory) for directory in folder_paths.get_folder_paths(self.name)]

    def list_names(self) -> list[str]:
        # The host's cached list misses a file saved within the directory's mtime resolution.
        names, _, _ = folder_paths.get_filename_list_(self.name)
        return [
            name
            for name in names
            if name.lower().endswith(self.suffixes) and not Path(name).name.startswith("._")
        ]

    def resolve_path(self, name: str) -> Path:
        """Return the file called `name`, in which either slash separates directories."""
        parts = split_relative_path(
            name, f"The name {name!r}", f"the name of a {self.content_name}"
        )
        path = folder_paths.get_full_path(self.name, "/".join(parts))
        if path is None:
            expected_path = self.default_path.joinpath(*parts)
            raise VDCError(
                f"There is no {self.content_name} named {name!r}: save it as {expected_path}, "
                "creating any folder that is missing."
            )
        return Path(path)

    def get_fingerprint(self, name: str) -> tuple[int, int]:
        status = self.resolve_path(name).stat()
        return status.st_mtime_ns, status.st_size


CONDITIONS = ModelDirectory("visual_conditions", "condition", (".safetensors", ".npy", ".cube"))
PROMPT_MODELS = ModelDirectory("visual_prompts", "prompt model")
IMAGE_ENCODERS = ModelDirectory("clip_vision", "image encoder")


def register_model_directories() -> None:
    for directory in (CONDITIONS, PROMPT_MODELS):
        folder_paths.add_model_folder_path(directory.name, str(directory.default_path))
    # The frontend can upload only into the input directory. It uses the subdirectory [uploaded],
    # so that a file of the same name in the model directory cannot shadow the upload.
    uploads = Path(folder_paths.get_input_directory(), CONDITIONS.name)
    folder_paths.add_model_folder_path(CONDITIONS.name, str(uploads))
    folder_paths.add_model_folder_path(PROMPT_MODELS.name, str(PACK_DIRECTORY / "prompt_models"))


def get_output_directory() -> Path:
    return Path(folder_paths.get_output_directory())


def resolve_reference_file(name: str, directory: Path) -> Path:
    """Return the file `name` under `directory`, or else under ComfyUI's input directory."""
    remediation_hint = f"the name of an image in {directory}, or in ComfyUI's input folder"
    subject = f"The reference {name!r}"
    parts = split_relative_path(name.strip().strip('"'), subject, remediation_hint)
    for parent in (directory, Path(folder_paths.get_input_directory())):
        if (path := parent.joinpath(*parts)).is_file():
            return path
    raise VDCError(f"{subject} does not exist: give {remediation_hint}.")


def resolve_input_directory(name: str) -> Path:
    """Return the directory `name` under ComfyUI's input directory, or among the pack's samples."""
    input_directory = Path(folder_paths.get_input_directory())
    remediation_hint = (
        f"the name of a folder inside {input_directory}. "
        "To edit one elsewhere, put a link to it there"
    )
    first, *rest = split_relative_path(
        name.strip().strip('"'), f"The folder {name!r}", remediation_hint
    )
    directory = (SAMPLES if first == SAMPLES_NAME else input_directory / first).joinpath(*rest)
    if not directory.is_dir():
        raise VDCError(f"There is no folder {directory}: create it and put your images in it.")
    return directory
