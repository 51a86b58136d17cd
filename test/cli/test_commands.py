import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support.helpers import assert_same_state
from support.models import SMOLLM_135M, real_tokenizer, tiny
from support.ranks import run_command as tpquant
from support.selection import quick_and_slow

from tpquant import Generator, load, quantize_
from tpquant.checkpoint.hf import skeleton
from tpquant.cli import common, prompts, verify
from tpquant.cli.convert import convert
from tpquant.cli.sharding import sharding_of
from tpquant.launch import launcher


def report(*arguments, run=tpquant):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny("llama", vocab_size=49152, max_position_embeddings=128, hidden_size=48).save_pretrained(path)
    real_tokenizer().save_pretrained(path)
    return path


def test_two_ranks_stream_the_answer_that_one_gives():
    alone = report("generate", SMOLLM_135M, "--tp", 1, "--quant", "int8", "--max-new-tokens", 24)
    assert "blue" in alone["text"] and len(alone["token_ids"]) == 24
    assert min(alone["prefill_tokens_per_s"], alone["decode_tokens_per_s"]) > 0
    streamed = tpquant("generate", SMOLLM_135M, "--tp", 2, "--quant", "int8", "--max-new-tokens", 24)
    assert streamed.stdout.startswith(alone["text"] + "\n")
    assert "tokens/s" in streamed.stdout
    for rank, held in enumerate(report("plan", SMOLLM_135M, "--tp", 2)["bytes_per_rank"]):
        assert f"rank {rank} holds {held:,} bytes" in streamed.stdout
        assert held < 0.55 * alone["bytes_per_rank"][0]


@pytest.mark.slow
def test_joins_torchruns_ranks(folder):
    def torchrun(*arguments):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node",
            "2",
            "-m",
            "tpquant",
        ]
        return subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300)

    options = "generate", folder, "--quant", "int8-exact", "--max-new-tokens", 6
    joined = report(*options, run=torchrun)
    assert len(joined["bytes_per_rank"]) == 2
    assert joined["token_ids"] == report(*options, "--tp", 3)["token_ids"]


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("cuda", "bfloat16")])
def test_the_default_dtype_follows_the_device(device, dtype):
    assert common.dtype_on(device, None) == dtype
    assert common.dtype_on(device, common.Dtype.float16) == "float16"


def test_the_default_cache_only_narrows_and_never_fails():
    llama, bloom = tiny("llama"), tiny("bloom", n_head=2)
    assert [common.kv_dtype_for(llama, dtype, None) for dtype in common.Dtype] == [torch.float16, None, None]
    asked = [common.kv_dtype_for(llama, common.Dtype.float32, wanted) for wanted in common.KVDtype]
    assert asked == [torch.float16, torch.bfloat16, torch.int8, None]
    assert common.kv_dtype_for(bloom, common.Dtype.float32, None) is None
    with pytest.raises(ValueError, match="cannot apply to this BloomForCausalLM"):
        common.kv_dtype_for(bloom, common.Dtype.float32, common.KVDtype.int8)


@pytest.mark.slow
def test_the_commands_take_a_kv_dtype(folder):
    (run,) = report("verify", folder, "--tp", 2, "--kv-dtype", "int8")["runs"]
    assert run["broken"] is None and run["generator"]["equal_bits"] and run["trainer"]["equal_bits"]
    options = "generate", folder, "--exact", "--max-new-tokens", 4, "--kv-dtype"
    assert report(*options, "int8")["logprobs"] != report(*options, "none")["logprobs"]


def test_samples_for_a_file_of_prompts(folder, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("One [b]\nTwo\nOne [b]\n")
    options = "--quant", "int8-exact", "--max-new-tokens", 5, "--top-k", 50, "--top-p", 0.9
    result = tpquant("generate", folder, "--prompts", file, "--seed", 4, "--tp", 2, "--json", *options)
    assert "3/3" in result.stderr
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), json.loads(result.stdout)["completions"]
    encoded = [prompts.encode(tokenizer, answer["prompt"]) for answer in answers]
    generator = Generator(load(folder, config="int8-exact"), kv_dtype=torch.float16)  # the commands' default
    expected = generator.generate(encoded, 5, 1.0, 50, 0.9, [4, 5, 6])
    assert [(answer["token_ids"], answer["logprobs"]) for answer in answers] == [
        (completion.token_ids, completion.logprobs.tolist()) for completion in expected
    ]


def test_a_model_that_cannot_be_paged_still_generates(folder, tmp_path):
    model = tiny("olmo2", vocab_size=49152, num_attention_heads=2)
    model.save_pretrained(copy := copy_of(folder, tmp_path, "model*"))
    prompt = prompts.encode(transformers.AutoTokenizer.from_pretrained(folder), "Hi")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist()
    assert report("generate", copy, "--quant", "none", "--prompt", "Hi", "--max-new-tokens", 5)["token_ids"] == expected


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", "\ufeffcaf\u00e9 \r\n\r\n{b}\rc\u2028d".encode(), ["caf\u00e9", "{b}", "c\u2028d"]),
        ("a.JSONL", b'"a\\nb"\n{"prompt": "c", "id": 1}\n', ["a\nb", "c"]),
        ("a.txt", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n", "has no prompt"),
        ("a.jsonl", b'"a"\n\n{"text": "b"}', "line 3 of .* must be a string"),
        ("a.jsonl", b"[" * 100_000, "line 1 of .* is not JSON"),
        ("a.jsonl", b'"a"\n{"prompt": ""}', "line 2 of .*a.jsonl has an empty prompt"),
        ("a.jsonl", b'"\\ud83d\\ude00"\n\n"b\\ud83d"', "line 3 of .*a.jsonl has .*ud83d.* surrogate"),
    ],
    ids=range(9),
)
def test_files_of_prompts_as_people_save_them(name, data, expected, tmp_path):
    (file := tmp_path / name).write_bytes(data)
    if isinstance(expected, list):
        assert prompts.read(file) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            prompts.read(file)


def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenized(folder, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Hi\n\n" + "word " * 4_000_000)
    real = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer, (_, huge) = mock.Mock(side_effect=real), prompts.read(file)
    with pytest.raises(ValueError, match=r"line 3 of .* context is 128"):
        prompts.encode(tokenizer, huge, 128)
    assert sum(len(call.args[0]) for call in tokenizer.call_args_list) < 100_000
    assert len(prompts.encode(real, prompts.Prompt(huge[:100_000]), 21_000)) > 20_000


@pytest.mark.parametrize("ranks", quick_and_slow([2], [4]))
def test_verify(folder, ranks):
    runs = report("verify", folder, "--tp", f"1,{ranks}")["runs"]
    assert [(run["tp"], run["unsharded"]["equal_bits"], run["broken"]) for run in runs] == [
        (1, True, None),
        (ranks, True, None),
    ]
    ways = "batch", "left_padding", "prefix", "phase", "generator", "trainer"
    assert all(run[way]["equal_bits"] for run in runs for way in ways)
    assert 0 < runs[1]["float"]["kl"] < 0.01


@pytest.mark.slow
def test_verify_with_float_activations(folder):
    weight_only = tpquant("verify", folder, "--tp", "2", "--quant", "int8")
    assert weight_only.returncode == 0
    assert "promises hold; outputs first differ at model.layers.0.self_attn.o_proj" in weight_only.stdout


def test_verify_names_a_broken_promise():
    logits = np.array([[1.0, 2.0, 3.0]])
    good = verify.Run(logits, {"a": logits, "b": logits}, {"w": "1"}, is_exact=True)
    drifted = verify.judge(good._replace(logits=logits + 1e-6, outputs={"a": logits, "b": logits + 1}), good, good)
    assert (drifted["first_divergence"], drifted["broken"]) == ("b", "an exact preset gave different logits")
    assert verify.judge(good._replace(weights={"w": "2"}), good, good)["broken"] == "sharding changed w"
    varying = good._replace(variations={"batch": {"equal_bits": True}, "phase": {"equal_bits": False}})
    assert verify.judge(good, good, good._replace(trainer_logits=-logits))["broken"].endswith("on the trainer")
    assert verify.judge(varying, good, good)["broken"].endswith("depend on the phase")
    inexact = good._replace(is_exact=False)
    assert "more than quantizing" in verify.judge(good._replace(logits=-logits), inexact, inexact)["broken"]


@pytest.mark.slow
def test_plan_needs_only_a_config(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    shown = tpquant("plan", tmp_path, "--tp", 64, "--quant", "fp8-block").stdout
    assert "0-63: 448 wide" in shown and "Imbalance" in shown and "Traffic per token" in shown


def test_a_skeleton_allocates_no_weight():
    """No machine could even reserve these four petabytes."""
    config = transformers.LlamaConfig(hidden_size=1 << 20, vocab_size=1 << 30, num_hidden_layers=1, head_dim=64)
    model = skeleton.build(transformers.LlamaForCausalLM, config, {}, None).model
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", SMOLLM_135M, "--quant", "int3"], "unknown preset 'int3'"),
        (["generate", SMOLLM_135M, "--dtype", "int8"], "'int8' is not one of"),
        (["generate", "./no/such/folder"], "there is no folder ./no/such/folder"),
        (["generate", "not a model id"], "neither a folder nor a model"),
        (["generate", SMOLLM_135M, "--tp", 999, "--device", "cuda"], "each rank needs a GPU"),
        (["generate", SMOLLM_135M, "--top-p", "2"], "top_p must be"),
        (["generate", SMOLLM_135M, "--prompts", "missing.txt"], "missing.txt"),
        (["verify", SMOLLM_135M, "--tp", "1,x"], "world sizes such as"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(arguments, message):
    result = tpquant(*arguments)
    assert result.returncode != 0 and message in result.stderr and "Traceback" not in result.stderr


def test_an_error_on_the_ranks_is_shown_once(folder):
    result = tpquant("generate", folder, "--tp", 2, "--prompt", "word " * 200)
    assert result.returncode == 1 and not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.endswith("but this model's context is 128")


def test_convert_writes_what_generate_then_runs(folder, tmp_path):
    assert tpquant("convert", folder, tmp_path, "--quant", "int8-exact").returncode == 0
    assert_same_state(load(tmp_path).state_dict(), load(folder, config="int8-exact").state_dict())
    assert len(report("generate", tmp_path, "--tp", 2, "--max-new-tokens", 3)["token_ids"]) == 3


def test_convert_calibrates_on_a_text_however_it_was_saved(folder, tmp_path):
    text, file = "A café opens early.\nIt closes late.", tmp_path / "text.txt"
    file.write_bytes(("\ufeff" + text + "\n").replace("\n", "\r\n").encode())
    convert(str(folder), tmp_path / "out", "int4-exact", calibration=file)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    expected = quantize_(load(folder), "int4-exact", calibration=[ids])
    assert_same_state(load(tmp_path / "out").state_dict(), expected.state_dict())
    for content, preset, message in [
        (b"a", "int8", "needs --quant int4"),
        (b" \n", "int4", "no text"),
        (b"\xff", "int4", "not UTF-8"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            convert(str(folder), tmp_path / "other", preset, calibration=file)


def test_version():
    assert re.fullmatch(
        r"tpquant \S+, (amx|avx512|avx-vnni|avx2|neon) kernels, torch \S+\n", tpquant("--version").stdout
    )


def copy_of(folder, tmp_path, *left_out):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(*left_out))


def test_a_folder_with_no_tokenizer(folder, tmp_path):
    result = tpquant("generate", copy_of(folder, tmp_path, "tok*", "*.jinja"))
    assert result.returncode == 1 and "has no tokenizer" in result.stderr


def test_logits_that_are_not_numbers(folder, tmp_path):
    model = tiny("llama", vocab_size=49152, num_hidden_layers=1)
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(copy := copy_of(folder, tmp_path, "model*"))
    result = tpquant("generate", copy)
    assert result.returncode == 1 and "logits hold NaN" in result.stderr


@pytest.mark.parametrize("text", ["soon", "0", "nan", "1e30"])
def test_a_bad_timeout_is_named(text, monkeypatch):
    monkeypatch.setenv("TPQUANT_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"TPQUANT_TIMEOUT must be .*{text}"):
        launcher.launch(print, 2)


def test_convert_into_the_home_folder(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    convert(str(folder), Path("~/out"))
    assert f"wrote {(tmp_path / 'out/model.safetensors').stat().st_size / 1e6:.1f} MB" in capsys.readouterr().out


@pytest.mark.slow
def test_an_ascii_locale_and_a_closed_pipe(folder):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    script = """
import sys, transformers, tpquant.cli
stream = transformers.TextStreamer.on_finalized_text
transformers.TextStreamer.on_finalized_text = lambda self, text, **end: stream(self, "\\u00e9\\n" * 50_000, **end)
tpquant.cli.main()
"""
    command = [sys.executable, "-c", script, "generate", folder, "--prompt", "caf\u00e9", "--tp", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ascii_only) as process:
        assert process.stdout.readline() == b"\\xe9\n"
        process.stdout.close()
        assert process.communicate(timeout=120)[1] == b""


def test_a_printed_plan_can_be_edited_and_used(folder, tmp_path):
    printed = report("plan", folder, "--plan", "auto")
    assert printed["plan"]["model.layers.*.mlp.down_proj"] == "rowwise"
    assert json.dumps(printed["plan"], indent=2) in tpquant("plan", folder, "--plan", "auto").stdout
    edited = {name: style for name, style in printed["plan"].items() if "self_attn" not in name}
    (tmp_path / "plan.json").write_text(json.dumps(edited), encoding="utf-8-sig")
    options = "generate", folder, "--quant", "int8-exact", "--max-new-tokens", 4, "--tp", 2
    under_it, as_ever = report(*options, "--plan", tmp_path / "plan.json"), report(*options)
    assert under_it["token_ids"] == as_ever["token_ids"]
    assert sum(under_it["bytes_per_rank"]) > sum(as_ever["bytes_per_rank"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": "colwise", "a": "rowwise"}', "two different values for 'a'"),
        ('{"a": ["colwise"]}', "must map names to styles"),
        ("{'a': 'colwise'}", "not valid JSON"),
    ],
)
def test_a_bad_plan_file_is_named(text, message, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        sharding_of(str(tmp_path / "plan.json"), False)


def test_experts_on_their_own_ranks(tmp_path):
    tiny("qwen3_moe", vocab_size=49152, max_position_embeddings=128, hidden_size=48).save_pretrained(tmp_path)
    real_tokenizer().save_pretrained(tmp_path)
    options = "generate", tmp_path, "--quant", "int8-exact", "--max-new-tokens", 4
    apart = report(*options, "--tp", 2, "--expert-parallel")
    assert apart["logprobs"] == report(*options)["logprobs"]
    planned = report("plan", tmp_path, "--quant", "int8-exact", "--expert-parallel")
    assert planned["plan"]["model.layers.*.mlp.experts"] == "whole_experts"
    assert planned["bytes_per_rank"] == apart["bytes_per_rank"]
