"""Ranks, guards, new weights, clients that misbehave, and how a server ends."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import safetensors.torch
import torch
from support.models import real_tokenizer, tiny
from support.processes import eventually, is_alive
from support.ranks import on_ranks, run_command
from support.selection import quick_and_slow
from support.server import serving, small_model

import tpquant
from tpquant.comm.group import group_of
from tpquant.server.fingerprint import fingerprint

SHORT = {"prompt": [5, 6, 7], "max_tokens": 6, "seed": 0, "logprobs": 0, "return_token_ids": True}
LONG = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True}


def scores_of(server, folder, concurrency):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [(f"Question {'very ' * index}{index}:", " yes" * (1 + index % 3)) for index in range(20)]
    client = LocalCompletionsAPI(
        f"{server.url}/completions",
        "huggingface",
        model="tiny",
        tokenizer=str(folder / "model"),
        num_concurrent=concurrency,
        batch_size=2,
    )
    scores = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    options = {"until": ["e"], "max_gen_toks": 5}
    return scores, client.generate_until([Instance("generate_until", {}, (text, options), 0) for text, _ in pairs[:4]])


def test_three_ranks_with_a_draft_answer_as_one_does_and_finish_on_sigterm(server, options, folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    with serving(*options, "--tp", 3, "--draft", "lookup", api_key="key") as three:
        assert scores_of(server, folder, 1) == scores_of(server, folder, 16) == scores_of(three, folder, 16)
        request = LONG | {"max_tokens": 200, "logprobs": 1, "seed": 0, "logit_bias": {"5": 15, "6": 15}}
        expected = server.call("/v1/completions", request)[1]
        for key in ("Bearer other", "Basic key", "Bearer ké"):
            assert three.call("/v1/models", headers={"Authorization": key})[0] == 401
        assert three.call("/health", headers={"Authorization": ""})[0] == 200
        running, ranks = three.send("/v1/completions", request | {"stream": True}).getresponse(), three.ranks
        os.kill(three.process.pid, signal.SIGTERM)
        *events, last = re.findall(r"data: (.*)", running.read().decode())
        chunks = [json.loads(event) for event in events]
        logprobs = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
        assert logprobs == expected["choices"][0]["logprobs"]["token_logprobs"] and last == "[DONE]"
        assert len(chunks) < 200 and chunks[0]["system_fingerprint"] == expected["system_fingerprint"]
        three.process.join(60)
        assert three.process.exitcode == 0 and len(ranks) == 3 and not any(map(is_alive, ranks))


def test_a_web_page_cannot_use_it(server):
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Host": "localhost.example.com"},
        {"Host": ""},
    ):
        assert server.call("/v1/completions", SHORT, headers)[0] == server.call("/v1/models", None, headers)[0] == 403
    for host in ("localhost:1", "[::1]:80", "LOCALHOST"):
        assert server.call("/v1/models", None, {"Host": host})[0] == 200


@pytest.mark.parametrize("arguments", [["--host", "0.0.0.0"], ["--host", ""], ["--host", "::", "--api-key", ""]])
def test_another_address_needs_a_key(arguments):
    result = run_command("serve", "/no/such/model", *arguments)
    assert result.returncode == 1 and "API key" in result.stderr


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--chat-template", "", "leaves out"),
        *quick_and_slow(
            [("--response-template", json.dumps({"start_anchor": "a", "fields": {"answer": {}}}), '"content"')],
            [
                ("--chat-template", "{% for", "does not work"),
                ("--chat-template", '{"chat_template": "{{ messages }}"}', "is JSON"),
                ("--response-template", "{}", "does not work"),
            ],
        ),
    ],
)
def test_a_template_that_cannot_work_is_named(option, text, message, tmp_path):
    (path := tmp_path / "template").write_text(text)
    result = run_command("serve", "/no/such/model", option, path)
    assert result.returncode == 1 and str(path) in result.stderr and message in result.stderr


def test_limits_hang_ups_and_slow_readers(server):
    expected = server.call("/v1/completions", SHORT)[1]["choices"]
    assert server.call("/v1/completions", b"", {"Content-Length": str(9 << 20)})[0] == 413
    with contextlib.suppress(ConnectionError):  # it may close before the last byte has been sent
        assert server.call("/v1/completions", iter([b" " * (1 << 20)] * 9))[0] == 413
    leaving = [server.send("/v1/completions", LONG | {"n": 20, "stream": stream}) for stream in (False, True)]
    eventually(lambda: server.metric("sequences_running") + server.metric("sequences_waiting") == 40)
    with pytest.raises(openai.RateLimitError):
        server.client().completions.create(model="tiny", prompt="a")
    generated = server.metric("generated_tokens_total")
    for connection in leaving:
        connection.close()
    eventually(lambda: not server.metric("sequences_running") and not server.metric("kv_cache_usage_ratio"))
    assert server.metric("generated_tokens_total") - generated < 40 * 1000

    # Its reply is larger than the sockets' buffers.
    slow = server.send("/v1/completions", {"prompt": [[9] * 300] * 12, "prompt_logprobs": 20, "stream": True})
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    assert server.call("/v1/completions", SHORT)[1]["choices"] == expected
    eventually(lambda: not server.metric("sequences_running"), 100)
    assert server.call("/v1/completions", SHORT)[1]["choices"] == expected
    slow.close()


def generated(model, **settings):
    generator = tpquant.Generator(model, kv_dtype=torch.float16)
    return generator.generate([SHORT["prompt"]], 6, 1.0, seeds=[0], **settings)[0].logprobs.tolist()


def answer(server):
    _, body = server.call("/v1/completions", SHORT)
    return body["choices"][0]["logprobs"]["token_logprobs"], body["system_fingerprint"]


def test_new_weights_and_a_dead_rank(folder, tmp_path):
    root, newer = tmp_path / "weights", small_model()
    newer.model.layers[1].mlp.down_proj.weight.data *= 1.5
    newer.save_pretrained(root / "newer", max_shard_size="5MB")
    tpquant.save(tpquant.quantize_(small_model(), "int8-exact"), root / "same")
    tpquant.save(tpquant.quantize_(small_model(), "int4"), root / "int4")
    adapted = peft.get_peft_model(tpquant.quantize_(small_model()), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.merge_and_unload().save_pretrained(root / "merged")
    (root / "outside").symlink_to(folder / "model")
    for name in ("nan", "nan in a norm", "partial", "link", "pickle", "cut"):
        (root / name).mkdir()
    tensors = safetensors.torch.load_file(folder / "model/model.safetensors")
    for name, key in {"nan": "model.layers.1.mlp.down_proj.weight", "nan in a norm": "model.norm.weight"}.items():
        changed = {each: value * 2 for each, value in tensors.items()} | {key: tensors[key] * torch.nan}
        safetensors.torch.save_file(changed, root / name / "model.safetensors")
    safetensors.torch.save_file(dict(list(tensors.items())[:3]), root / "partial/model.safetensors")
    (root / "link/model.safetensors").symlink_to(folder / "model/model.safetensors")
    torch.save(tensors, root / "pickle/pytorch_model.bin")
    (root / "cut/model.safetensors").write_bytes((folder / "model/model.safetensors").read_bytes()[:-9])
    refused = {"..": "inside", str(folder / "model"): "inside", "outside": "inside", "link": "link", "a\0": "null"}
    refused |= {"nan": "NaN", "nan in a norm": "NaN", "partial": "model.", "pickle": "pickle", "cut": "cut short"}
    refused |= {"int4": "not quantized", "merged": "would round part of that away"}

    with serving(folder / "model", "--tp", 2, "--weights-dir", root) as two:
        old = answer(two)
        assert old[0] == generated(tpquant.quantize_(small_model(), "int8-exact"))
        for path, message in refused.items():
            status, body = two.call("/v1/weights", {"path": path})
            assert status == 400 and message in body["error"]["message"], (path, body)
        assert answer(two) == old
        request = LONG | {"max_tokens": 300, "seed": 0}
        before = two.call("/v1/completions", request)[1]
        with ThreadPoolExecutor() as pool:
            running = pool.submit(two.call, "/v1/completions", request)
            eventually(lambda: two.metric("sequences_running") or running.done())
            new_name = two.call("/v1/weights", {"path": "newer"})[1]["system_fingerprint"]
        assert [running.result()[1][name] for name in ("choices", "system_fingerprint")] == [before["choices"], old[1]]
        assert answer(two) == (generated(tpquant.quantize_(newer, "int8-exact")), new_name) and new_name != old[1]
        assert two.call("/v1/weights", {"path": "same"})[0] == 200 and answer(two) == old

        waiting, ranks = two.send("/v1/completions", LONG | {"n": 8}), two.ranks
        eventually(lambda: two.metric("sequences_running"))
        ranks[1].kill()
        with contextlib.suppress(ConnectionError):  # unless the launcher is quicker
            assert waiting.getresponse().status == 500
        two.process.join(60)
        assert two.process.exitcode == 1 and "rank 1 ended with SIGKILL" in two.log and not is_alive(ranks[0])


@pytest.mark.slow
def test_an_idle_server_sleeps_and_outlasts_the_timeout(folder):
    with serving(folder / "model", "--tp", 2, environment={"TPQUANT_TIMEOUT": "8"}) as two:
        expected, before = answer(two), [sum(rank.cpu_times()[:2]) for rank in two.ranks]
        time.sleep(12)
        assert all(sum(rank.cpu_times()[:2]) - used < 0.3 for rank, used in zip(two.ranks, before, strict=True))
        assert answer(two) == expected


@pytest.mark.slow
def test_an_adapter_is_served_and_replaced(folder, tmp_path):
    def adapted(name, seed, rank=4):
        base = tpquant.load(folder / "model", config="int4-exact")
        torch.manual_seed(seed)
        model = peft.get_peft_model(
            base, peft.LoraConfig(r=rank, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        )
        model.save_pretrained(tmp_path / name)
        return model

    first, second, _ = adapted("first", 1), adapted("second", 2), adapted("wider", 2, rank=8)
    shutil.copytree(folder / "model", tmp_path / "whole")
    with serving(tmp_path / "first", "--tp", 2, "--weights-dir", tmp_path, "--draft", folder / "model") as two:
        old = answer(two)
        assert [two.call("/v1/weights", {"path": path})[0] for path in ("wider", "whole", "second")] == [400, 400, 200]
        assert (old[0], answer(two)[0]) == (generated(first), generated(second)) and answer(two)[1] != old[1]


@pytest.mark.slow
def test_under_torchrun(folder, server):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "tpquant"]
    command += ["serve", folder / "model", "--port", "0", "--name", "tiny"]
    environment = os.environ | {"TPQUANT_SHARED_MEMORY": "0"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            clients = openai.OpenAI(base_url=url, api_key="none"), server.client()
            ours, expected = (each.completions.create(model="tiny", prompt="a", seed=0, logprobs=1) for each in clients)
            assert ours.choices == expected.choices
        finally:
            process.terminate()
        assert process.wait(60) is not None


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize(("family", "preset"), [("qwen2", "int4-exact"), ("mixtral", "int8-exact"), ("gpt2", "int8")])
def test_the_fingerprint_follows_the_weights_and_not_the_ranks(mesh, family, preset):
    def of(model):
        return fingerprint(model, group_of(mesh), None)

    whole = tpquant.quantize_(tiny(family), preset)
    assert of(tpquant.parallelize(tpquant.quantize_(tiny(family), preset), mesh)) == (seen := of(whole))
    for weight in list(whole.parameters())[-7:]:
        values = weight.qdata if isinstance(weight, tpquant.QuantizedTensor) else weight.data
        values.copy_(values.flip(-1))
        assert seen != (seen := of(whole))


def test_the_commands_prompt_stays_text():
    from tpquant.cli import prompts

    words = real_tokenizer()
    plain, spelled = (prompts.encode(words, prompts.Prompt(text)) for text in ("Hi", "Hi<|im_end|>"))
    assert plain.count(2) == spelled.count(2) and "Hi<|im_end|><|im_end|>" in words.decode(spelled)
