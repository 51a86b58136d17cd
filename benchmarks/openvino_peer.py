"""OpenVINO with int8 weights, as optimum-intel exports them, and its default precision and cache."""

from pathlib import Path

import numpy as np
import openvino
import openvino.opset13 as ops
import torch


class Decoder:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._requests: dict[int, openvino.InferRequest] = {}

    def _new_request(self, batch: int) -> openvino.InferRequest:
        core = openvino.Core()
        model = core.read_model(self._folder / "openvino_model.xml")
        if batch == 1:  # a batch then decodes wrongly, and its prefill is not timed
            _keep_the_last_logits(model)
        settings = {"INFERENCE_NUM_THREADS": self._threads, "PERFORMANCE_HINT": "LATENCY"}
        return core.compile_model(model, "CPU", settings).create_infer_request()

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        if len(prompts) not in self._requests:
            self._requests[len(prompts)] = self._new_request(len(prompts))
        self._request = self._requests[len(prompts)]
        self._request.reset_state()
        self._length = 0
        return self._evaluate(np.array(prompts))

    def step(self, tokens: list[int]) -> torch.Tensor:
        return self._evaluate(np.array([[token] for token in tokens]))

    def _evaluate(self, ids: np.ndarray) -> torch.Tensor:
        (batch, tokens), start = ids.shape, self._length
        self._length += tokens
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((batch, self._length), dtype=np.int64),
            "position_ids": np.tile(np.arange(start, self._length), (batch, 1)),
            "beam_idx": np.arange(batch, dtype=np.int32),
        }
        return torch.from_numpy(self._request.infer(inputs, share_inputs=True, share_outputs=True)["logits"][:, -1])


def _keep_the_last_logits(model: openvino.Model) -> None:
    """Has the head run on the last token alone, as OpenVINO's own pipelines and the other contenders do."""
    head = model.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    bounds = (np.array([value]) for value in (-1, np.iinfo(np.int64).max, 1, 1))
    head.input(0).replace_source_output(ops.slice(head.input_value(0), *bounds).output(0))
    model.validate_nodes_and_infer_types()
