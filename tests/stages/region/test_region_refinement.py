"""Turning a classifier's scores into masks."""

import pytest
import torch
import torch.nn.functional as F

from vdc.data.pair import SubsampledPair
from vdc.ops.geometry import NormalizedBox
from vdc.stages.affine import fit_affine, fit_clipping_gain
from vdc.stages.region.adaptation import adapt_object_scores, is_single_object
from vdc.stages.region.masks import RegionMasks
from vdc.stages.region.matting import compute_object_coefficients
from vdc.stages.region.refinement import compute_probabilities

SUBJECT, PASSER_BY = (..., slice(4, 20), slice(4, 12)), (..., slice(8, 14), slice(17, 22))


def create_scores(subject, passer_by):
    """Return the scores of two separate areas, and features that tell all three parts apart."""
    region, features = torch.zeros(1, 1, 24, 24), torch.zeros(3, 24, 24)
    region[SUBJECT], region[PASSER_BY] = subject, passer_by
    features[0], features[1][SUBJECT], features[2][PASSER_BY] = 1, 1, 1
    return torch.cat([1 - region, region], 1), features.movedim(0, 2)


@pytest.mark.parametrize(("score", "is_kept"), [(0.65, False), (0.95, True)])
def test_an_island_is_dropped_only_if_it_is_less_certain(score, is_kept):
    region = adapt_object_scores(*create_scores(1.0, score))[:, 1]
    assert region[SUBJECT].min() > 0.5
    assert bool(region[PASSER_BY].mean() > 0.5) == is_kept


def test_self_training_does_not_create_an_absent_object():
    assert adapt_object_scores(*create_scores(0.42, 0.4))[:, 1].max() < 0.3


def test_an_object_is_connected_and_avoids_the_border():
    sky = F.pad(torch.ones(1, 1, 10, 24), (0, 0, 0, 14))
    assert is_single_object(create_scores(1.0, 0.0)[0])
    assert not is_single_object(create_scores(1.0, 1.0)[0])
    assert not is_single_object(torch.cat([1 - sky, sky], 1))


def test_hair_beyond_the_coarse_mask_is_recovered():
    alpha = torch.zeros(1, 1, 512, 512)
    alpha[..., 256:, :] = 1
    coverage = F.avg_pool2d(alpha, 16)
    alpha[..., 226:256, 5::16] = 0.6
    hair, wall = torch.tensor([[0.3, 0.2, 0.1], [0.7, 0.8, 0.9]]).view(2, 1, 3, 1, 1)
    image = wall.lerp(hair, alpha) + 0.01 * torch.randn(1, 3, 512, 512)
    probabilities = compute_probabilities(image, torch.cat([1 - coverage, coverage], 1))
    masks = RegionMasks(compute_object_coefficients(image, probabilities), None)
    mask = masks.evaluate_union(image, NormalizedBox())
    assert float(mask[..., 236:244, 5::16].mean()) == pytest.approx(0.6, abs=0.1)
    assert mask[alpha == 0].mean() < 0.002 and mask[alpha == 1].mean() > 0.998


def test_an_exposure_that_clips_under_a_grade_extrapolates_to_darker_colors():
    def create_pair(image):
        exposed = (image * torch.tensor([1.3, 1.15, 1.0]).view(3, 1, 1)).clamp_max(1)
        after = 0.05 + 0.9 * exposed.lerp(exposed.mean(1, keepdim=True), 0.2)
        return SubsampledPair(image, after, torch.ones_like(image[:, :1]), image)

    example = create_pair(0.6 + 0.4 * torch.rand(1, 3, 48, 48))
    gain = fit_clipping_gain([example])
    stages = [gain, fit_affine([example.transform([gain])])]
    result = create_pair(0.6 * torch.rand(1, 3, 16, 16)).transform(stages)
    assert (result.before - result.after).abs().mean() < 0.01
