"""Shows progress, time left and a live preview in the running node."""

import base64
import io
import time

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context
from PIL import ImageOps
from server import PromptServer
from torch import Tensor

from ..ops.conversion import to_pil

PREVIEW_SIDE_PX = 256
UPDATE_INTERVAL_S = 0.5
# The host's progress text has no prompt id, so the frontend shows it in whichever graph is open.
PROGRESS_EVENT = "vdc.progress"


class NodeProgress:
    def __init__(self, node_id: str) -> None:
        self._address = {"prompt_id": get_executing_context().prompt_id, "node": node_id}
        self._bar = comfy.utils.ProgressBar(1, node_id)
        self._stage, self._start_count, self._start_time, self._update_time = "", 0, 0.0, 0.0
        self._unsent_preview: Tensor | None = None  # of a call that the interval skipped

    def __call__(self, stage: str, done: int, total: int, preview: Tensor | None = None) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if preview is not None:
            self._unsent_preview = preview
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._start_count, self._start_time = stage, done, now
        elif done < total and now - self._update_time < UPDATE_INTERVAL_S:
            return
        self._update_time, text = now, f"{stage}: {done} of {total}"
        if self._start_count < done < total:
            remaining_s = (now - self._start_time) / (done - self._start_count) * (total - done)
            text += f", {remaining_s // 60:.0f}:{int(remaining_s % 60):02} left"
        self._bar.update_absolute(done, total)
        message = {**self._address, "text": text, "fraction": done / max(total, 1)}
        if self._unsent_preview is not None:
            message["image_url"] = _encode_data_url(self._unsent_preview)
            self._unsent_preview = None
        server = PromptServer.instance
        if server.client_id is not None:  # None would broadcast the preview to every browser
            server.send_sync(PROGRESS_EVENT, message, server.client_id)


def _encode_data_url(preview: Tensor) -> str:
    buffer = io.BytesIO()
    image = ImageOps.contain(to_pil(preview[:, :3]), (PREVIEW_SIDE_PX, PREVIEW_SIDE_PX))
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
