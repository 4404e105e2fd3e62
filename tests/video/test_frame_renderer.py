"""Measurements are steady from frame to frame, and follow cuts and changes of light."""

import pytest
import torch

from devkit import samples
from vdc.batch.renderer import ImageRenderer
from vdc.edit import Edit
from vdc.execution import ExecutionContext
from vdc.image_io import DecodedImage
from vdc.planning import ApplyOptions
from vdc.stages.grain import GrainStage
from vdc.stages.normalization import NormalizationStage, ToneMeasurement
from vdc.video.renderer import FrameRenderer

SCENE = 0.5 * samples.load_photo("coffee", 64, 96)


def build_edit():
    """Meters the highlights, so that a small one changes the whole frame."""
    amounts = [0.0] * (len(NormalizationStage().exposure) - 1) + [1.0]
    stage = NormalizationStage(exposure=amounts)
    return Edit((stage.set_targets([ToneMeasurement.from_image(1.4 * SCENE)]),))


def render_frames(edit, frames, device=None):
    """Return the results as a video, and as separate images."""
    arguments = edit, ApplyOptions(), ExecutionContext(device), None
    video, stills, results = FrameRenderer(*arguments), ImageRenderer(*arguments), []
    for index, frame in enumerate(frames):
        levels = (255 * frame[0].movedim(0, -1)).round().byte().numpy()
        image = DecodedImage(b"", levels, levels[..., :0], False, 8)
        with torch.no_grad():
            pair = video.render_frame(image, index / 24, int), stills.render_image(image, int)
        results.append([each.to_pixels() for each in pair])
    return map(torch.cat, zip(*results, strict=True))


def test_a_highlight_that_enters_changes_the_frame_gradually(accelerator):
    with_highlight = SCENE.clone()
    with_highlight[..., :12, :12] = 1
    video, stills = render_frames(build_edit(), [SCENE] * 2 + [with_highlight] * 2, accelerator)
    video_steps, still_steps = (
        x[..., 16:, :].mean((1, 2, 3)).diff().abs() for x in (video, stills)
    )
    assert still_steps.max() > 0.03
    assert video_steps.max() < 0.15 * still_steps.max()
    assert torch.equal(video[:2], stills[:2])
    assert (video_steps[1:] > 0.05 * still_steps.max()).all()


@pytest.mark.parametrize(
    "frames",
    [
        [SCENE, 0.8 * samples.load_photo("astronaut", 64, 96)],
        [SCENE, samples.change_exposure(SCENE, -0.7)],
        [samples.change_exposure(SCENE, -index / 20) for index in range(10)],
    ],
    ids=["cut", "step", "fade"],
)
def test_cuts_and_changes_of_light_are_followed(frames):
    video, stills = render_frames(build_edit(), frames)
    assert (video - stills).abs().mean((1, 2, 3)).max() < 0.02


def test_grain_moves_on_identical_frames():
    (grain := GrainStage(78, 0, 0)).strengths.fill_(0.04)
    video, _ = render_frames(Edit((grain,)), [SCENE] * 2)
    assert video.diff(dim=0).std() > 0.04
