"""Streams a video through an edit, one frame at a time. Needs no ComfyUI. See docs/video.md."""

from .job import VideoResult, edit_video, edit_video_file
from .source import VideoSource, has_video_suffix

__all__ = ["VideoResult", "VideoSource", "edit_video", "edit_video_file", "has_video_suffix"]
