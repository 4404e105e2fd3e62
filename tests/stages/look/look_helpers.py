"""Builds and applies looks directly, without the selection among stages."""

import torch

from devkit import samples
from vdc.data.pair import SubsampledPair
from vdc.ops.geometry import downsample_image
from vdc.stages.look.fit import fit_initial_look, search_look
from vdc.stages.look.stage import LookStage
from vdc.stages.look.terms import TERM_TYPES, Term

EXAMPLE = samples.load_photo("astronaut", 128, 192).contiguous()
QUERY = samples.load_photo("coffee", 120, 80).contiguous()


def create_pair(before, after, weight=None):
    weight = torch.ones_like(before[:, :1]) if weight is None else weight
    return SubsampledPair(before, after, weight, downsample_image(before))


def fit_look(*pairs, allow_positional=True):
    torch.manual_seed(0)
    initial = fit_initial_look(pairs, lambda: None)
    return search_look(initial, pairs, allow_positional, True).fit_stage(pairs, is_quick=True)


def create_term(name, is_post_lut):
    ranges = TERM_TYPES[name].ranges
    shape = tuple((key, low + (high - low) / 4) for key, (low, high, _) in ranges.items())
    return Term(name, is_post_lut, shape)


def create_random_look(terms, clip_mode="always", scale=0.01):
    """Return a look with an identity LUT, and term weights with a standard deviation of `scale`."""
    stage = LookStage(terms, clip_mode=clip_mode)
    for weights in stage.get_term_weights():
        weights.normal_(0, scale)
    return stage
