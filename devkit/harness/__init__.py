"""Nodes that let tests and benchmarks run their own code inside ComfyUI's executor.

They call any function they are told to, so only the short-lived servers of devkit.server load them.
"""

import json
import pkgutil
from typing import Any

from comfy_api.latest import ComfyExtension, io, ui

INPUT_COUNT = 8


class Call(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HarnessCall",
            inputs=[
                io.String.Input("function"),
                io.String.Input("constants"),
                *(io.AnyType.Input(f"input{index}", optional=True) for index in range(INPUT_COUNT)),
            ],
            outputs=[io.AnyType.Output()],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, function: str, constants: str, **linked_inputs: Any) -> io.NodeOutput:
        inputs = (value for _, value in sorted(linked_inputs.items()))
        result = pkgutil.resolve_name(function)(*inputs, **json.loads(constants))
        return io.NodeOutput(result, ui=ui.PreviewText(result if isinstance(result, str) else ""))


class Spread(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HarnessSpread",
            inputs=[io.AnyType.Input("items")],
            outputs=[io.AnyType.Output(is_output_list=True)],
        )

    @classmethod
    def execute(cls, items: list[Any]) -> io.NodeOutput:
        return io.NodeOutput(items)


class Harness(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Call, Spread]


async def comfy_entrypoint() -> Harness:
    return Harness()
