"""Times the finish through the nodes, each part against a baseline in the same run."""

import argparse
import io
import os
from statistics import median

import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor

from devkit import samples
from devkit.graph import Models, Node, call_function, create_node
from devkit.server import Server
from vdc.data.registration.align import align_pair
from vdc.ops.conversion import from_pil, to_pil
from vdc.ops.geometry import resize_image
from vdc.ops.metrics import compute_psnr

from .meter import measure_usage, read_clock, time_workflow
from .table import Rows

NO_MODEL = Models()
SMALL_SIZE, LARGE_SIZE = (496, 752), (4000, 6000)
LOOKS = {"grade": samples.apply_grade, "preset": samples.apply_preset}
IDENTITY_LUT = ImageFilter.Color3DLUT.generate(33, lambda *color: color)


def time_vae_round_trip(server: Server, models: Models) -> float:
    """Return the seconds that encoding and decoding a 256 px image take."""
    images = (server.upload_image(samples.load_photo(name)) for name in ("coffee", "chelsea"))
    return [
        time_workflow(server, models.decode_latent(models.encode_image(image))).seconds
        for image in images
    ][1]


def _create_textured_image(name: str, size: tuple[int, int]) -> Tensor:
    """Return a sample at `size`, with fine texture added so that a large one is not smooth."""
    image = samples.load_photo(name, *size)
    texture = samples.load_photo("gravel", 512, 512).repeat(1, 1, 8, 12)[..., : size[0], : size[1]]
    return from_pil(to_pil(image + 0.08 * (texture - 0.5)))


def _create_learn_node(server: Server, before: Tensor, after: Tensor) -> Node:
    return NO_MODEL.learn_edit(server.upload_image(before), server.upload_image(after), "standard")


def _time_pillow_lut(image: Image.Image) -> float:
    start_time = read_clock()
    image.filter(IDENTITY_LUT)
    return read_clock() - start_time


def benchmark_looks(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    round_trip_s, rows = time_vae_round_trip(server, models), {}
    for name, look in LOOKS.items():
        for size in (SMALL_SIZE, LARGE_SIZE):
            before, query = (
                _create_textured_image("astronaut", size),
                _create_textured_image("coffee", size),
            )
            pair = [server.upload_image(x) for x in (before, from_pil(to_pil(look(before))))]
            learn_node, image = (
                NO_MODEL.learn_edit(pair[0], pair[1], "standard"),
                server.upload_image(query),
            )
            learning = time_workflow(server, learn_node, *pair, image)
            applying = [
                time_workflow(
                    server,
                    NO_MODEL.apply_edit(
                        learn_node, call_function("devkit.exchange:pass_through", image, salt=n)
                    ),
                    learn_node,
                    image,
                )
                for n in range(3)
            ]
            seconds = median(usage.seconds for usage in applying)
            rows[f"{name}, {size[1]}x{size[0]}"] = {
                "learn, s": f"{learning.seconds:.1f}",
                "VAE round trips": f"{learning.seconds / round_trip_s:.2f}",
                "apply, s": f"{seconds:.2f}",
                "times Color3DLUT": f"{seconds / _time_pillow_lut(to_pil(query)):.1f}",
            }
    return rows | _benchmark_registration()


def _benchmark_registration() -> Rows:
    before = _create_textured_image("astronaut", LARGE_SIZE)
    rotated = to_pil(samples.apply_grade(before)).rotate(1.5, Image.Resampling.BICUBIC)
    after, start_time = from_pil(rotated.crop((1500, 200, 5800, 3800))), read_clock()
    assert align_pair(before, after, lambda: None) is not None
    return {"register a rotated crop, 6000x4000": {"learn, s": f"{read_clock() - start_time:.1f}"}}


def benchmark_scale_invariance(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Compare a look at four times the size, downsampled, with its result at the small size."""
    before, query = (
        samples.load_photo("astronaut", *SMALL_SIZE),
        samples.load_photo("coffee", *SMALL_SIZE),
    )
    learn_node = _create_learn_node(server, before, samples.apply_preset(before))
    sizes = (query, resize_image(query, 4 * SMALL_SIZE[0], 4 * SMALL_SIZE[1]))
    small, large = server.fetch_values(
        *(NO_MODEL.apply_edit(learn_node, server.upload_image(x)) for x in sizes)
    )
    agreement = compute_psnr(F.avg_pool2d(large.movedim(-1, 1), 4), small.movedim(-1, 1))
    return {"preset at four times the size": {"agreement, dB": f"{agreement:.1f}"}}


def benchmark_detail(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    round_trip_s, rows = time_vae_round_trip(server, models), {}
    for edit in ("rain", "noise", "blur"):
        learn_node = _create_learn_node(server, *samples.create_pair(edit, "chelsea"))
        seconds = time_workflow(server, learn_node).seconds
        rows[edit] = {
            "learn, s": f"{seconds:.0f}",
            "VAE round trips": f"{seconds / round_trip_s:.1f}",
        }
        for height, width in ((1000, 1200), (3000, 4000)):
            image = server.upload_image(samples.load_photo("coffee", height, width))
            usage = time_workflow(server, NO_MODEL.apply_edit(learn_node, image), learn_node, image)
            working_mib = (usage.peak_bytes - usage.start_bytes - 12 * height * width) / 2**20
            rows[edit][f"{width}x{height}"] = (
                f"{1e6 * usage.seconds / (height * width):.2f} s/MP, {working_mib:.0f} MiB"
            )
    return rows


def benchmark_directory(server: Server, models: Models, options: argparse.Namespace) -> Rows:
    """Edit Folder on 24 MP JPEGs, against Pillow opening, filtering and saving each."""
    to_pil(_create_textured_image("coffee", LARGE_SIZE)).save(
        original := server.base_directory / "photo.jpg", quality=92
    )
    pillow_seconds = []
    for _ in range(3):
        start_time = read_clock()
        with Image.open(original) as image:
            filtered = image.filter(IDENTITY_LUT)
            filtered.save(io.BytesIO(), "JPEG", quality=95)
        pillow_seconds.append(read_clock() - start_time)
    rows, before = {}, samples.load_photo("astronaut", *SMALL_SIZE)
    for name, count in sorted({("grade", 20), ("grade", options.files), ("preset", 20)}):
        (source := server.base_directory / "input" / f"{name}{count}").mkdir(exist_ok=True)
        for index in range(count):
            (source / f"{index}.jpg").unlink(missing_ok=True)
            os.link(original, source / f"{index}.jpg")
        learn_node: Node = _create_learn_node(server, before, LOOKS[name](before))
        server.run_nodes(learn_node)
        with measure_usage(server.process.pid) as usage:
            server.run_nodes(
                create_node("VDCEditFolder", condition=learn_node, folder=source.name, strength=1.0)
            )
        rows[f"{name}, {count} files"] = {
            "seconds each": f"{usage.seconds / count:.2f}",
            "times Pillow": f"{usage.seconds / count / median(pillow_seconds):.2f}",
            "peak MiB": f"{usage.peak_bytes / 2**20:.0f}",
        }
    return rows
