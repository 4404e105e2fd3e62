"""The pack's HTTP routes, which web/js calls. File access runs off the server's event loop."""

import asyncio
import base64
import functools
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from server import PromptServer

from ..batch.journal import read_file_status
from ..errors import VDCError
from ..transfer.archive import generate_archive
from ..transfer.portable_names import make_portable_component
from ..transfer.thumbnails import encode_thumbnail
from ..transfer.upload import DirectoryUpload
from . import input_directories, results
from .previews import load_condition_preview

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
MAX_CHUNK_BYTES = 8 << 20
THUMBNAIL_SIDES_PX = {"small": 384, "large": 2048}
_uploads: dict[str, DirectoryUpload] = {}
_decoder_pool = ThreadPoolExecutor(2)  # bounds the memory of full-size decoding


def register_routes() -> None:
    """Add the routes to ComfyUI's server."""
    for method, path, handler in (
        ("GET", "directories", _list_directories),
        ("POST", "uploads", _start_upload),
        ("PUT", "uploads/{id}", _write_chunk),
        ("POST", "uploads/{id}", _commit_upload),
        ("DELETE", "uploads/{id}", _discard_upload),
        ("GET", "condition", _preview_condition),
        ("GET", "download", _download_file),
        ("GET", "review", _list_review),
        ("GET", "review/image", _send_thumbnail),
        ("GET", "review/archive", _stream_archive),
    ):
        PromptServer.instance.routes.route(method, f"/vdc/{path}")(_report_errors(handler))


def _report_errors(handler: Handler) -> Handler:
    """Respond to an invalid request with status 400 and {"error": message}."""

    @functools.wraps(handler)
    async def handle_request(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except VDCError as error:
            message = str(error)
        except OSError as error:
            message = f"A file cannot be opened ({error.strerror}): run the workflow again."
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            message = f"A request parameter is missing or invalid: {error}."
        return web.json_response({"error": message}, status=400)

    return handle_request


async def _list_directories(_: web.Request) -> web.Response:
    counts = await asyncio.to_thread(input_directories.count_images_by_directory)
    return web.json_response([{"name": name, "imageCount": n} for name, n in counts.items()])


async def _start_upload(request: web.Request) -> web.Response:
    body = await request.json()
    files = [(str(file["path"]), int(file["size"])) for file in body["files"]]
    parent = input_directories.get_input_directory()
    upload = await asyncio.to_thread(DirectoryUpload, parent, str(body["name"]), files)
    _uploads[upload.id] = upload
    return web.json_response(
        {
            "id": upload.id,
            "acceptedIndices": upload.accepted_indices,
            "skippedNames": upload.skipped_names,
            "renamedCount": upload.renamed_count,
            # A request must be smaller than ComfyUI's --max-upload-size, unless that is 0.
            "chunkBytes": min(request.client_max_size // 2 or MAX_CHUNK_BYTES, MAX_CHUNK_BYTES),
        }
    )


def _get_upload(request: web.Request) -> DirectoryUpload:
    if (upload := _uploads.get(request.match_info["id"])) is None:
        raise VDCError("The upload was cancelled, or ComfyUI restarted: upload the folder again.")
    return upload


async def _write_chunk(request: web.Request) -> web.Response:
    index, offset = int(request.query["index"]), int(request.query["offset"])
    content = await request.read()
    await asyncio.to_thread(_get_upload(request).write_chunk, index, offset, content)
    return web.json_response({})


async def _commit_upload(request: web.Request) -> web.Response:
    upload = _get_upload(request)
    name, is_duplicate = await asyncio.to_thread(
        upload.commit_directory, input_directories.RESERVED_NAMES
    )
    _uploads.pop(upload.id, None)
    return web.json_response({"name": name, "isDuplicate": is_duplicate})


async def _discard_upload(request: web.Request) -> web.Response:
    await asyncio.to_thread(_uploads.pop(_get_upload(request).id).discard_files)
    return web.json_response({})


async def _preview_condition(request: web.Request) -> web.Response:
    preview = await asyncio.to_thread(load_condition_preview, request.query["name"])
    png = preview.thumbnail_png
    image_url = png and f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return web.json_response({"summary": preview.summary, "imageUrl": image_url})


async def _download_file(request: web.Request) -> web.StreamResponse:
    kind, name = request.query["kind"], request.query["name"]
    path = await asyncio.to_thread(results.resolve_download, kind, name)
    return web.FileResponse(path, headers=_build_download_headers(path.name))


async def _list_review(request: web.Request) -> web.Response:
    names = request.query.getall("directory")
    return web.json_response(await asyncio.to_thread(results.list_review_entries, names))


async def _send_thumbnail(request: web.Request) -> web.Response:
    query, side_px = request.query, THUMBNAIL_SIDES_PX[request.query["size"]]
    path = await asyncio.to_thread(
        results.resolve_review_image, query["directory"], query["id"], query["side"]
    )
    status = await asyncio.to_thread(read_file_status, path)
    headers = {"ETag": f'"{"-".join(map(str, status))}"', "Cache-Control": "no-cache"}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    content = await asyncio.wrap_future(_decoder_pool.submit(encode_thumbnail, path, side_px))
    return web.Response(body=content, content_type="image/webp", headers=headers)


async def _stream_archive(request: web.Request) -> web.StreamResponse:
    names = request.query.getall("directory")
    chunks = generate_archive(await asyncio.to_thread(results.list_archive_files, names))
    response = web.StreamResponse(headers=_build_download_headers(f"{Path(names[0]).name}.zip"))
    await response.prepare(request)
    try:
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await response.write(chunk)
    except OSError:  # the client left, or a file became unreadable
        if request.transport:
            request.transport.abort()  # so that a truncated archive is a failed download
    return response


def _build_download_headers(file_name: str) -> dict[str, str]:
    name = make_portable_component(file_name)
    ascii_name = re.sub(r"[^\w .()-]", "_", name, flags=re.ASCII)
    disposition = f"attachment; filename=\"{ascii_name}\"; filename*=UTF-8''{quote(name, safe='')}"
    return {
        "Content-Disposition": disposition,
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
