"""Display text for the steering's training."""

from ..ops.metrics import mse_to_psnr
from ..steering.fit import SteeringResult


def describe_steering_result(result: SteeringResult) -> str:
    """Return one line with the training's settings and its validation PSNR."""
    run, scores = result.run, f"steering alone {mse_to_psnr(result.steering_mse):.1f} dB"
    if result.base_mse is not None:
        scores += f", finish alone {mse_to_psnr(result.base_mse):.1f} dB"
    return (
        f"Steering: {run.iteration_count} iterations on crops of up to {run.crop_px} px; "
        f"augmentations: {', '.join(run.augmentations) or 'none'}; {scores}."
    )
