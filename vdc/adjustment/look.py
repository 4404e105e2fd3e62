"""Adjusts a look by scaling its terms' weights and rebuilding its LUT."""

from torch import Tensor

from ..stages.base import Stage
from ..stages.look.forward import clip_pixels, compute_limit
from ..stages.look.lut import build_lut_colors, sample_lut
from ..stages.look.stage import LookStage
from ..stages.mix.color_and_tone import build_gray_ramp, measure_gray_response, mix_color_and_tone
from .amounts import Amounts
from .parts import get_term_part


def adjust_look(look: LookStage, amounts: Amounts) -> list[Stage]:
    """Return the look without the terms whose amount is 0, or nothing if it is the identity."""
    terms = [
        (term, amount * weights)
        for term, weights in zip(look.terms, look.get_term_weights(), strict=True)
        if (amount := amounts[get_term_part(term)])
    ]
    if not (terms or amounts.colour or amounts.tone):
        return []
    stored_terms = [term.get_stored_settings() for term, _ in terms]
    adjusted = LookStage.from_stored_settings(look.get_stored_settings() | {"terms": stored_terms})
    for target, (_, weights) in zip(adjusted.get_term_weights(), terms, strict=True):
        target.copy_(weights)
    is_lut_unchanged = amounts.colour == amounts.tone == 1
    adjusted.lut.copy_(look.lut if is_lut_unchanged else _rebuild_lut(look, amounts))
    return [adjusted]


def _rebuild_lut(look: LookStage, amounts: Amounts) -> Tensor:
    white_level = look.white_level

    def map_colors(colors: Tensor) -> Tensor:
        result = colors + white_level * sample_lut(look.lut, colors / white_level)
        return clip_pixels(result, compute_limit(colors, look.clip_mode, white_level))

    ramp = build_gray_ramp()
    response = measure_gray_response(ramp, map_colors(ramp))
    colors = white_level * build_lut_colors(look.lut.shape[-1], look.lut.device)
    mixed = mix_color_and_tone(colors, map_colors(colors), amounts.colour, amounts.tone, response)
    return ((mixed - colors) / white_level).view_as(look.lut)
