"""Display text for an edited video."""

from ..video import VideoResult
from .warnings import SHIFT_WARNINGS, describe_match_fallback


def format_video_report(result: VideoResult) -> list[str]:
    """Return a summary line, then a line for each remark."""
    lines = [f"{result.frame_count} frames edited. The result is {result.path}"]
    for shift, time_s in result.shifts.items():
        minutes, seconds = divmod(int(time_s), 60)
        lines.append(f"The frame at {minutes}:{seconds:02} {SHIFT_WARNINGS[shift]}.")
    if count := result.dropped_stream_count:
        lines.append(f"Left out: {count} of the sound or subtitle tracks, in an unknown codec.")
    if result.is_interlaced:
        lines.append("The source is interlaced, and the result is not: deinterlace it first.")
    return lines + describe_match_fallback(result.match_fallback, result.encoder)
