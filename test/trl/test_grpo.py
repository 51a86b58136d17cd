"""`tpquant.trl.GRPOTrainer` in one process."""

import itertools

import datasets
import peft
import pytest
import torch
import trl
from support import grpo
from support.helpers import assert_same_state
from support.models import TOKENS, real_tokenizer
from support.selection import quick_and_slow

import tpquant
from tpquant.trl import prefixes, versions
from tpquant.trl.scores import scores

CASES = list(itertools.product(grpo.MODELS, ["int8-exact", "int4-exact"], ["full", "lora"]))


@pytest.mark.parametrize(
    ("kind", "quant", "method"),
    quick_and_slow([("experts", "int8-exact", "full"), ("hybrid", "int4-exact", "lora")], CASES),
)
def test_no_gap_with_default_settings(tmp_path, kind, quant, method):
    run = grpo.trainer(tmp_path, grpo.policy(kind), quant, grpo.lora() if method == "lora" else None)
    assert run.accelerator.mixed_precision == "bf16" and run.args.activation_checkpointing
    before = grpo.trained_weights(run)
    grpo.assert_trains_with_no_gap(run)
    assert [name for name, x in grpo.trained_weights(run).items() if torch.equal(x, before[name])] == []
    first, *_ = run.reward_funcs[0].seen
    assert len({len(prompt) for prompt, _ in first}) > 1 and len({len(ids) for _, ids in first}) > 1  # it had padding


SETTINGS = {
    "reference": {"beta": 0.1, "temperature": 0.7},
    "synced reference": {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1},
    "iterations": {"num_iterations": 2, "max_steps": 4},
    "long generation": {"steps_per_generation": 3},
    "filters": {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3},
    "truncation": {"mask_truncated_completions": True, "pad_to_multiple_of": 8, "entropy_coef": 0.1},
    "reentrant": {"activation_checkpointing_kwargs": {"use_reentrant": True}},
    "bfloat16": {"model_init_kwargs": {"dtype": "bfloat16"}, "beta": 0.1},
}
NOT_WITH_PEFT = ["synced reference"]


@pytest.mark.parametrize(
    ("name", "method"),
    quick_and_slow(
        [("reference", "full")],
        [(name, method) for name in SETTINGS for method in ("full", "lora")[: 1 if name in NOT_WITH_PEFT else 2]],
    ),
)
def test_no_gap_with_other_settings(tmp_path, name, method):
    grpo.policy().save_pretrained(tmp_path / "base")
    adapter, settings = grpo.lora() if method == "lora" else None, SETTINGS[name]
    run = grpo.trainer(tmp_path, str(tmp_path / "base"), "int4-exact", adapter, eval_strategy="steps", **settings)
    grpo.assert_trains_with_no_gap(run)
    assert grpo.logged(run, f"eval_{grpo.GAP}/max") == [0] * run.args.max_steps
    if "beta" in settings:  # the reference is the quantized model, so a policy that has not moved pays nothing
        first, *later = grpo.logged(run, "kl")
        assert first == 0 < min(later)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss", "mixtral", "mistral"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_no_gap_in_other_families(tmp_path, family, method):
    # peft has no dropout for the adapter of a stack of experts.
    adapter = grpo.lora(lora_dropout=0.0 if family == "mixtral" else 0.1) if method == "lora" else None
    model = grpo.policy(family, attention_dropout=0.1)
    grpo.assert_trains_with_no_gap(grpo.trainer(tmp_path, model, adapter=adapter, disable_dropout=True))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"use_rslora": True}], ids=str)
def test_all_of_an_adapter_trains(tmp_path, options):
    model = peft.get_peft_model(grpo.policy(tie_word_embeddings=False), grpo.lora(**options))
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    run = grpo.trainer(tmp_path, model, beta=0.1)
    grpo.assert_trains_with_no_gap(run)
    after = grpo.trained_weights(run)
    assert grpo.logged(run, "kl")[0] == 0 and [name for name in before if torch.equal(after[name], before[name])] == []


def batches_of(run):
    """Returns a list that gets each batch for which the trainer computes a loss."""
    batches, compute = [], run.compute_loss
    run.compute_loss = lambda model, inputs, **others: batches.append(inputs) or compute(model, inputs, **others)
    return batches


@pytest.mark.parametrize("kind", quick_and_slow(["experts"], grpo.MODELS))
def test_loss_and_gradients_are_trls_for_the_rounded_weights(tmp_path, kind):
    settings = {"temperature": 0.8, "entropy_coef": 0.05, "max_grad_norm": 0, "optim": "sgd", "learning_rate": 1.0}
    run = grpo.trainer(tmp_path, grpo.policy(kind), max_steps=1, **settings)
    before, batches = grpo.trained_weights(run), batches_of(run)
    run.train()

    floats = grpo.policy(kind)
    rounded = tpquant.quantize_(grpo.policy(kind), "int8-exact").state_dict()
    floats.load_state_dict({name: x.dequantize() for name, x in rounded.items()})
    stock = grpo.trainer(tmp_path, floats.train(), stock=True, bf16=False, **settings)
    stock.current_gradient_accumulation_steps = len(batches)
    loss = sum(stock.compute_loss(floats, batch) for batch in batches)
    loss.backward()
    assert grpo.logged(run, "loss") == [pytest.approx(loss.item(), abs=1e-3)]
    for name, weight in grpo.trained_weights(run).items():
        expected = floats.get_parameter(name).grad
        assert (before[name] - weight - expected).norm() < 0.01 * expected.norm(), name


@pytest.mark.parametrize("method", quick_and_slow(["lora"], ["full", "lora"]))
def test_a_bfloat16_policy_has_bfloat16_logits_and_the_float32_gradients(tmp_path, monkeypatch, method):
    def trainer(dtype):
        torch.manual_seed(0)
        adapter = grpo.lora(init_lora_weights=False) if method == "lora" else None
        model = grpo.policy().bfloat16().to(dtype)
        return grpo.trainer(tmp_path, model, "int8-exact", adapter, max_steps=1, max_grad_norm=0, learning_rate=0)

    def gradients(run):
        found = {}
        for name, weight in run.model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda x, name=name: found.update({name: x.grad.double()}))
        return found

    monkeypatch.setattr("tpquant.kernels.cpu.transposed._HAS_BFLOAT16", True)  # on any CPU
    narrow, wide = trainer(torch.bfloat16), trainer(torch.float32)
    actual, expected, batches = gradients(narrow), gradients(wide), batches_of(narrow)
    grpo.assert_trains_with_no_gap(narrow)
    assert narrow.model(TOKENS).logits.dtype == torch.bfloat16

    monkeypatch.setattr("tpquant.trl.trainer.log_and_check", lambda *args: None)  # it did not sample these
    wide.model.train()
    wide.current_gradient_accumulation_steps = len(batches)
    sum(wide.compute_loss(wide.model, batch) for batch in batches).backward()
    assert actual and actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert (gradient - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize(
    ("kind", "method"), quick_and_slow([("experts", "full")], list(itertools.product(grpo.MODELS, ["full", "lora"])))
)
def test_checkpoints_resume_the_run_and_hold_the_model_that_sampled(tmp_path, kind, method):
    def trainer(**settings):
        adapter = grpo.lora() if method == "lora" else None
        return grpo.trainer(tmp_path, grpo.policy(kind), "int4-exact", adapter, **settings)

    straight = trainer(save_strategy="steps", save_steps=2, eval_strategy="steps")
    straight.train()
    resumed = trainer()
    resumed.evaluate()  # with the weights that the checkpoint then replaces
    batches = batches_of(resumed)
    grpo.assert_trains_with_no_gap(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_state(grpo.trained_weights(resumed), grpo.trained_weights(straight))

    if method == "lora":
        saved = peft.PeftModel.from_pretrained(
            tpquant.quantize_(grpo.policy(kind), "int4-exact"), tmp_path / "checkpoint-2"
        )
    else:
        saved = tpquant.load(tmp_path / "checkpoint-2", config="int4-exact")
    tpquant.invariant_(saved)
    assert len(batches) == 2
    for batch, row in itertools.product(batches, range(4)):
        prompt, tokens = (batch[f"{x}_ids"][row, batch[f"{x}_mask"][row].bool()] for x in ("prompt", "completion"))
        logits = saved(torch.cat([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1]
        assert torch.equal(tpquant.logprobs(logits, tokens), batch["sampling_per_token_logps"][row, : len(tokens)])


def test_lora_has_one_copy_of_its_weights(tmp_path):
    def addresses(model):
        parts = (x.parts() if isinstance(x, tpquant.QuantizedTensor) else [x] for x in model.parameters())
        return {part.data_ptr() for each in parts for part in each}

    run = grpo.trainer(tmp_path, None, "int4-exact", grpo.lora(), max_steps=1)
    run.train()
    assert isinstance(run.model.get_output_embeddings().weight, tpquant.QuantizedTensor)
    assert addresses(run._sampler.model) == addresses(run.model)


@pytest.mark.slow
def test_a_model_goes_on_from_another_trainer_and_then_rounds_its_own_weights(tmp_path):
    model = tpquant.invariant_(grpo.policy(), kv_dtype=torch.int8)
    grpo.trainer(tmp_path, model, stock=True, max_steps=1).train()
    grpo.assert_trains_with_no_gap(grpo.trainer(tmp_path, model))
    fresh = grpo.policy()
    fresh.load_state_dict(model.state_dict())
    tpquant.invariant_(tpquant.quantize_(fresh, "int8-exact"), kv_dtype=torch.int8)
    assert torch.equal(model(TOKENS).logits, fresh(TOKENS).logits)


@pytest.mark.slow
def test_generation_kwargs_and_the_context_limit_completions(tmp_path):
    banned, options = list(range(10, 60)), {"min_new_tokens": 2, "eos_token_id": 77}
    settings = {"generation_kwargs": options | {"suppress_tokens": banned}, "max_completion_length": 50}
    run = grpo.trainer(tmp_path, grpo.policy(max_position_embeddings=10), **settings)
    grpo.assert_trains_with_no_gap(run)
    samples = [
        (len(run.processing_class.encode(prompt)), ids) for step in run.reward_funcs[0].seen for prompt, ids in step
    ]
    assert max(length + len(ids) for length, ids in samples) == 10
    for length, ids in samples:
        assert len(ids) >= min(2, 10 - length) and not {*ids} & {*banned} and not {*ids[:-1]} & {77, *grpo.STOPS}
        assert ids[-1] in [77, *grpo.STOPS] or length + len(ids) == 10


@pytest.mark.slow
def test_no_gap_after_a_tools_answer(tmp_path, monkeypatch):
    def double(x: int) -> int:
        """Doubles a number.

        Args:
            x: The number.
        """
        return 2 * x

    def parsed(tokenizer, ids, prefix, tools):
        """A random model calls no tool, so its first answer is taken for a call."""
        call = {"type": "function", "function": {"name": "double", "arguments": {"x": 2}}}
        is_first = "tool_response" not in tokenizer.decode(prefix)
        return {"role": "assistant", "content": "", **({"tool_calls": [call]} if is_first else {})}

    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parsed)
    tokenizer = real_tokenizer()
    tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template
    model = grpo.policy(vocab_size=len(tokenizer), max_position_embeddings=512, num_hidden_layers=1)
    model.generation_config.eos_token_id = list(range(30000, 40000))
    data = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "Twice 2?"}]] * 4})
    options = {"processing_class": tokenizer, "train_dataset": data, "tools": [double]}
    run = grpo.trainer(tmp_path, model, trainer_options=options, max_completion_length=64, max_steps=1)
    batches = batches_of(run)
    grpo.assert_trains_with_no_gap(run)
    assert any((batch["tool_mask"].diff() == 1).logical_and(batch["completion_mask"][:, 1:]).any() for batch in batches)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant": "int8"}, "quant must be an exact preset"),
        ({"quant": "fp8"}, "quant must be an exact preset"),
        ({"use_vllm": True}, "use_vllm"),
        ({"use_liger_kernel": True}, "use_liger_kernel"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ({"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
        ({"torch_compile": True}, "torch_compile"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams in generation_kwargs"),
        ({"generation_kwargs": {"temperature": 0.5}}, "a temperature in generation_kwargs"),
        ({"generation_kwargs": {"do_sample": False}}, "greedy decoding"),
        ({"adapter": grpo.lora(lora_dropout=0.05)}, r"dropout, as in \S+lora_dropout.*disable_dropout=True"),
        ({"model": lambda: grpo.policy(attention_dropout=0.1)}, r"self_attn\.attention_dropout"),
        ({"model": lambda: tpquant.quantize_(grpo.policy(), "int8-exact")}, "a quantized model with no adapter"),
        ({"model": lambda: tpquant.quantize_(grpo.policy()), "adapter": grpo.lora()}, "already quantized"),
        ({"adapter": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "PROMPT_TUNING"),
        ({"adapter": grpo.lora(use_dora=True)}, "DoRA"),
        ({"trainer_options": {"rollout_func": print}}, "a rollout_func"),
        ({"trainer_options": {"eval_dataset": datasets.Dataset.from_dict({"image": [0]})}}, "images"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_what_would_break_the_promise_raises_at_the_start(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        grpo.trainer(tmp_path, **settings | {"model": settings.get("model", grpo.policy)()})


def test_a_gap_of_unknown_cause_raises_before_the_first_update(tmp_path):
    model = grpo.policy()
    model.model.norm.register_forward_hook(lambda module, args, out: out * 1.01 if module.training else out)
    run = grpo.trainer(tmp_path, model)
    with pytest.raises(RuntimeError, match="differ from its sampler's"):
        run.train()
    assert run.state.global_step == 0 and not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("method", quick_and_slow(["full"], ["full", "lora"]))
def test_a_later_gap_raises_and_keeps_the_steps_before_it(tmp_path, method):
    def trainer(folder=tmp_path, **settings):
        return grpo.trainer(folder, adapter=grpo.lora() if method == "lora" else None, **settings)

    (tmp_path / "checkpoint-1").mkdir()
    grpo.assert_stops_at_a_gap(trainer(save_total_limit=1), step=2)
    assert (tmp_path / "checkpoint-1").exists()
    straight, resumed = trainer(tmp_path / "straight", save_strategy="steps", save_steps=2), trainer()
    straight.train()
    grpo.assert_same_checkpoints(tmp_path / "checkpoint-2", tmp_path / "straight/checkpoint-2")
    grpo.assert_trains_with_no_gap(resumed, resume_from_checkpoint=True)
    assert_same_state(grpo.trained_weights(resumed), grpo.trained_weights(straight))


def test_a_gap_only_with_gradients_raises_when_a_batch_is_used_twice(tmp_path):
    run = grpo.trainer(tmp_path, num_iterations=2)
    run.model.model.norm.register_forward_hook(lambda module, args, out: out * 1.5 if torch.is_grad_enabled() else out)
    with pytest.raises(RuntimeError, match="differ from its sampler's"):
        run.train()
    assert run.state.global_step == 0


@pytest.mark.parametrize("step", quick_and_slow([3], [2, 3, 4]))
def test_resuming_in_a_later_epoch_gives_the_unbroken_run(tmp_path, step):
    def trainer(stock=False, **settings):
        data = {"train_dataset": datasets.Dataset.from_dict({"prompt": grpo.PROMPTS[:4]})}  # two steps an epoch
        settings |= {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
        return grpo.trainer(
            tmp_path, str(tmp_path / "base"), trainer_options=data, stock=stock, max_steps=6, **settings
        )

    grpo.policy().save_pretrained(tmp_path / "base")
    straight, resumed, stock = trainer(save_strategy="steps", save_steps=step), trainer(), trainer(stock=True)
    straight.train(), stock.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert_same_state(grpo.trained_weights(resumed), grpo.trained_weights(straight))
    ours, theirs = ([[prompt for prompt, _ in seen] for seen in run.reward_funcs[0].seen] for run in (straight, stock))
    assert len(ours) == 6 and ours == theirs


def test_prompts_are_shared_unless_a_users_hook_would_see_it(tmp_path, monkeypatch):
    picked, pick = [], prefixes._Pick.apply
    monkeypatch.setattr(prefixes._Pick, "apply", lambda x, rows: picked.append(x) or pick(x, rows))
    settings = {"max_steps": 1, "adapter": grpo.lora()}
    grpo.assert_trains_with_no_gap(grpo.trainer(tmp_path, **settings))
    assert picked

    picked.clear()
    model = grpo.policy()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + args[0])
    grpo.assert_trains_with_no_gap(grpo.trainer(tmp_path, model, **settings))
    assert not picked


def test_other_releases_of_trl_are_refused(monkeypatch):
    monkeypatch.setattr(versions.metadata, "version", lambda name: "1.21.0")
    with pytest.raises(ImportError, match=r"works with TRL 1\.20, but 1\.21\.0 is installed"):
        versions.check_trl()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scores_are_logprobs_and_entropies(dtype):
    logits, tokens, weights = torch.randn(2, 4, 50_000) * 3, torch.randint(1, 50_000, (2, 4)), torch.randn(2, 2, 4)
    logits[0, :, 0] = -torch.inf
    logits = logits.to(dtype).requires_grad_()
    actual = torch.stack(scores(logits, tokens, 0.7))
    assert torch.equal(actual[0], tpquant.logprobs(logits, tokens, 0.7))
    exact = logits.detach().double().clamp(min=-1e4).requires_grad_()
    distribution = torch.distributions.Categorical(logits=exact / 0.7)
    expected = torch.stack([distribution.log_prob(tokens), distribution.entropy()])
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5)
    for each in (actual, expected):
        (each * weights).sum().backward()
    torch.testing.assert_close(logits.grad, exact.grad.to(dtype))
