"""What every step of one selection run shares."""

from dataclasses import dataclass
from functools import cached_property, partial

from ..execution import ExecutionContext
from ..models.detail_hypernetwork import DetailHypernetwork
from ..progress import CancelCheck
from ..stages.detail.fit import load_pretrained
from .config import SelectionConfig

LEARNING_COLOR = "Learning colour and light"
LEARNING_DETAIL = "Learning the detail"


@dataclass(frozen=True)
class SelectionContext:
    config: SelectionConfig
    execution: ExecutionContext  # its device is the dataset's
    tuning_steps: int

    @cached_property
    def pretrained(self) -> DetailHypernetwork:
        """The model that predicts a detail network, loaded on first use."""
        return load_pretrained(self.execution.device)

    def build_cancel_check(self, label: str = LEARNING_COLOR) -> CancelCheck:
        return partial(self.execution.progress, label, 0, 1)
