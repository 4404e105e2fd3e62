"""The templates: today's, and those frozen at each release."""

import json

from devkit import browser, paths

TEMPLATES = paths.PACK / "workflows"
FILES = [*sorted(paths.PACK.glob("tests/frozen/*/*.json")), *sorted(TEMPLATES.glob("*.json"))]
# Until a template changes, its frozen copy needs no run of its own.
_FILES_BY_CONTENT = {(f.read_bytes(), (f.parent / "api" / f.name).read_bytes()): f for f in FILES}
# By name, so that ComfyUI's cache serves the nodes that versions of a template share.
DISTINCT_FILES = sorted(_FILES_BY_CONTENT.values(), key=lambda file: file.stem[2:])


def read_json(file):
    return json.loads(file.read_text("utf-8"))


def read_template(number):
    (file,) = TEMPLATES.glob(f"{number} *.json")
    return read_json(file)


def assert_matches_api_format(page, file):
    """Inputs that were added since have their defaults, so they are not compared."""
    prompt, expected = (
        browser.open_workflow(page, read_json(file)),
        read_json(file.parent / "api" / file.name),
    )
    assert prompt.keys() == expected.keys()
    for key, entry in expected.items():
        assert prompt[key]["class_type"] == entry["class_type"]
        expected_inputs = {
            name: value for name, value in entry["inputs"].items() if "-preview" not in name
        }
        assert {
            name: prompt[key]["inputs"].get(name) for name in expected_inputs
        } == expected_inputs
        links = [name for name, value in prompt[key]["inputs"].items() if isinstance(value, list)]
        assert set(links) <= set(expected_inputs)
    return prompt
