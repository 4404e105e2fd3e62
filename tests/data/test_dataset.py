"""Lazy loading, splits and tiles of a PairDataset."""

import gc
from collections import Counter
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devkit import samples
from vdc.config import TrainingConfig
from vdc.data import loading
from vdc.data.dataset import TILE_COUNT
from vdc.data.loading import LazySequence, build_dataset
from vdc.data.splits import Split, assign_pair_folds, assign_splits
from vdc.execution import ExecutionContext
from vdc.learn import learn_from_pairs
from vdc.ops.filters import gaussian_blur
from vdc.progress import ignore_progress

pytestmark = pytest.mark.usefixtures("disable_gradients")


class CountingDecoder:
    """Synthesizes distinct pairs on demand, and tracks their memory, which views keep alive."""

    def __init__(self, pair_count, side_px=64):
        self.side_px, self.decode_counts, self.max_live_count = side_px, Counter(), 0
        self._storages = []
        self.befores, self.afters = (
            LazySequence([partial(self.decode_image, index, side) for index in range(pair_count)])
            for side in ("before", "after")
        )

    def decode_image(self, index, side):
        generator = torch.Generator().manual_seed(index)
        noise = torch.randn(1, 3, self.side_px, self.side_px, generator=generator)
        image = (0.5 + gaussian_blur(noise, 2.0)).clamp(0, 1)
        image = image if side == "before" else image**1.3
        self._storages.append(StorageWeakRef(image.untyped_storage()))
        self.decode_counts[index, side] += 1
        self.max_live_count = max(self.max_live_count, self.count_live_images())
        return image

    def count_live_images(self):
        return sum(not storage.expired() for storage in self._storages)


@pytest.fixture
def disable_cycle_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disable_cycle_collection")
def test_learning_decodes_each_image_once_and_holds_at_most_two_pairs():
    decoder = CountingDecoder(6)
    result = learn_from_pairs(
        decoder.befores, decoder.afters, None, TrainingConfig(), ExecutionContext()
    )
    assert result.edit.summary.startswith("Learned.")
    assert list(decoder.decode_counts.values()) == [1] * 12
    assert decoder.max_live_count == 4


def count_bytes(dataset):
    records = [*dataset.subsampled_pairs, *dataset.read_tiles()]
    tensors = [x for record in records for x in vars(record).values() if torch.is_tensor(x)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_retained_memory_is_independent_of_the_pair_count(monkeypatch):
    monkeypatch.setattr(loading, "MAX_DATASET_PIXELS", TILE_COUNT * 48**2)
    monkeypatch.setattr(loading, "MAX_FULL_CONTEXTS", TILE_COUNT)
    monkeypatch.setattr(loading, "DOWNSAMPLED_SIDE_PX", 48)
    sizes = []
    for pair_count in (TILE_COUNT, 4 * TILE_COUNT):
        decoder = CountingDecoder(pair_count, 48)
        dataset = build_dataset(decoder.befores, decoder.afters, ignore_progress)
        assert decoder.count_live_images() == 2
        sizes.append(count_bytes(dataset))
    assert sizes[1] <= 1.01 * sizes[0]


def test_reloaded_pixels_equal_the_cached_tiles():
    images = [samples.load_photo(name, 128, 128) for name in ("astronaut", "coffee")]
    afters = [samples.apply_grade(image)[..., 8:120, 16:] for image in images]
    mask = torch.ones(64, 64).tril(40)
    dataset = build_dataset(images, afters, ignore_progress, [mask, mask])
    tile = dataset.read_tiles()[1]
    assert tile.pair_index == 1 and dataset.pairs[1].registration.is_moved
    assert 0 < tile.weight.mean() < 1
    reloaded = dataset.pairs[1].read_pixels()
    assert all(map(torch.equal, reloaded, (tile.before, tile.after, tile.weight)))


def test_hidden_split_has_no_weight_at_any_resolution(monkeypatch):
    monkeypatch.setattr(loading, "MAX_PAIR_PIXELS", 48**2)
    before, after = samples.create_pair("grade", "coffee", 130, 190)
    dataset = build_dataset([before], [after], ignore_progress)
    hidden = dataset.hide_splits(Split.TEST)
    assert dataset.pairs[0].subsampled.step > 1
    for side_px in (256, 32):
        for variant, expected in ((dataset, set(Split)), (hidden, set(Split) - {Split.TEST})):
            tiles = variant.read_tiles(side_px)
            weighted = {s for s in Split if any(t.get_split_weight(s).any() for t in tiles)}
            assert weighted == expected


def test_edit_confined_to_one_cell_holds_nothing_out():
    before, weight = torch.zeros(1, 3, 60, 60), torch.ones(1, 1, 60, 60)
    assert assign_splits(before, before + 0.1, weight).flatten().bincount().tolist() == [26, 5, 5]
    after = before.clone()
    after[..., :10, :10] = 1
    assert (assign_splits(before, after, weight) == Split.TRAIN).all()


def test_pair_folds_partition_the_pairs():
    assert assign_pair_folds(2) == []
    assert assign_pair_folds(3) == [[0], [1], [2]]
    assert assign_pair_folds(6) == [[0, 4], [1, 5], [2], [3]]
