"""Gradients through ComfyUI's executor."""

from dataclasses import replace

import pytest
from helpers import FAMILIES, compute_relative_error

from devkit.graph import Models, call_function, create_node
from devkit.server import WorkflowError

POLICIES = ("NONE", "BLOCKS", "STEPS_AND_BLOCKS")


def request_gradient(model, policy=None):
    return call_function("inside.references:compute_pack_gradient", model, policy=policy)


def request_reference(name, **options):
    return call_function("inside.references:compute_reference_gradient", name=name, **options)


def test_gradient_matches_finite_differences(server, starter):
    ((analytic, numerical),) = server.fetch_values(
        call_function("inside.references:compute_directional_derivatives", starter.model)
    )
    assert analytic > 0
    assert analytic == pytest.approx(numerical, rel=0.01)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_matches_reference_under_each_checkpoint_policy(server, name):
    model = Models.from_random_weights(name, dtype="float32").model
    expected, *actual = server.fetch_values(
        request_reference(name), *(request_gradient(model, policy) for policy in POLICIES)
    )
    assert expected.norm() > 0
    errors = [compute_relative_error(each, expected) for each in actual]
    assert errors == pytest.approx([0] * 3, abs=1e-3)


@pytest.mark.parametrize("name", ["sd1", "flux"])
@pytest.mark.parametrize(
    ("stored", "cast", "tolerance"),
    [("float16", None, 0.02), ("bfloat16", None, 0.1), ("float8_e4m3fn", "float32", 1e-3)],
)
def test_gradient_matches_reference_with_low_precision_weights(
    server, name, stored, cast, tolerance
):
    model = Models.from_random_weights(name, dtype=stored, cast=cast).model
    expected, actual = server.fetch_values(
        request_reference(name, stored=stored), request_gradient(model)
    )
    assert compute_relative_error(actual, expected) < tolerance


def test_gradient_includes_lora(server):
    model = call_function(
        "inside.options:with_lora", Models.from_random_weights("sd1", dtype="float32").model
    )
    patched = request_reference("sd1", lora=True)
    actual, expected, unpatched = server.fetch_values(
        request_gradient(model), patched, request_reference("sd1")
    )
    assert compute_relative_error(actual, expected) < 1e-3
    assert compute_relative_error(unpatched, expected) > 0.1


@pytest.mark.parametrize(
    "option", ["with_inference_only_attention", "with_streamed_weights", "with_gguf_layers"]
)
def test_gradient_matches_reference_under_inference_only_options(server, option):
    model = call_function(
        f"inside.options:{option}", Models.from_random_weights("sd1", dtype="float32").model
    )
    expected, *actual = server.fetch_values(
        request_reference("sd1"), *(request_gradient(model, policy) for policy in POLICIES)
    )
    assert max(compute_relative_error(each, expected) for each in actual) < 1e-3


def test_checkpoint_policy_follows_free_memory(server):
    model = Models.from_random_weights("sd1").model
    policies = [
        call_function("inside.references:get_selected_policy", model, free_bytes=free)
        for free in (1e9, 1.2e7, 1e3)
    ]
    assert server.fetch_values(*policies) == [[policy] for policy in POLICIES]


def test_gradient_check_detects_an_incorrect_backward_pass(server, tiny_vae_models, pair):
    broken = replace(
        tiny_vae_models,
        model=call_function("inside.options:with_halved_gradient", tiny_vae_models.model),
    )
    with pytest.raises(WorkflowError, match=r"gradient is 0\.\d+ times the finite-diff"):
        server.run_nodes(broken.learn_edit(*pair, finish=False))


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("TomePatchModel", {"ratio": 0.3}),
        ("EasyCache", {"reuse_threshold": 0.2, "start_percent": 0, "end_percent": 1, "verbose": 0}),
    ],
)
def test_unsupported_options_are_rejected_by_name(server, tiny_vae_models, pair, kind, inputs):
    patched = replace(
        tiny_vae_models, model=create_node(kind, model=tiny_vae_models.model, **inputs)
    )
    with pytest.raises(WorkflowError, match=f"{kind}.* gives no usable gradient"):
        server.run_nodes(patched.learn_edit(*pair))


def test_fast_fp8_is_rejected_by_name(server, tiny_vae_models, pair):
    model = call_function(
        "inside.options:with_fast_fp8", Models.from_random_weights("sd1", dtype="bfloat16").model
    )
    with pytest.raises(WorkflowError, match=r"Fast fp8 .* gives no usable gradient"):
        server.run_nodes(replace(tiny_vae_models, model=model).learn_edit(*pair))
