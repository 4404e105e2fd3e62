"""The nodes: a schema and a short execute each."""

from comfy_api.latest import ComfyExtension, io

from ..vdc.host.directories import register_model_directories
from ..vdc.host.routes import register_routes
from .adjust import AdjustEdit, CompareEdits
from .apply import ApplyEdit, Score, StackEdits
from .directory_nodes import EditFolder, LearnFolder, LoadPairs
from .files import ExportLUT, LoadCondition, SaveCondition
from .grid import DecodeGridResult, GridAttention, GridResult, InContextGrid
from .latent import InversionCorrection, SteeredSample, SteeringGuiderNode
from .learn import LearnCondition, LearnSettings
from .prompt import EncodeVisualPrompt, LoadPromptModel
from .restore import RestoreFullSize
from .samples import LoadImage, SamplePicture
from .video import EditVideo


class VDCExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LearnCondition,
            LearnFolder,
            LearnSettings,
            LoadPairs,
            ApplyEdit,
            EditFolder,
            EditVideo,
            AdjustEdit,
            StackEdits,
            CompareEdits,
            RestoreFullSize,
            SaveCondition,
            LoadCondition,
            ExportLUT,
            Score,
            SamplePicture,
            LoadImage,
            SteeredSample,
            InversionCorrection,
            SteeringGuiderNode,
            InContextGrid,
            GridResult,
            GridAttention,
            LoadPromptModel,
            EncodeVisualPrompt,
            DecodeGridResult,
        ]


async def comfy_entrypoint() -> VDCExtension:
    register_model_directories()
    register_routes()
    return VDCExtension()
