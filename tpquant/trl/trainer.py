"""`GRPOTrainer`: TRL's, with a `Generator` in place of `generate`, and the model's own head in place of a fused one."""

import functools
import random
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl.extras.profiling import profiling_context, profiling_decorator

from tpquant._support import torch_private
from tpquant.engine import limits
from tpquant.formats.configs import Config
from tpquant.invariant.kv_dtype import kv_dtype_for
from tpquant.nn import modules
from tpquant.nn.weights import is_quantized
from tpquant.trl import models, reference, settings
from tpquant.trl.gap import GapError, log_and_check
from tpquant.trl.prefixes import SharedPrefixes
from tpquant.trl.sampler import Sampler
from tpquant.trl.scores import score_completions

_MOST_REQUESTS = 256  # that run at a time


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, whose log-probabilities are those of its quantized sampler, to the last bit.

    It takes TRL's arguments, and raises for a setting that would break that promise. It changes the model in place:
    with an adapter the base is quantized, and without one the float weights train through their rounding.

    Args:
        quant: An exact preset or config, such as "int8-exact" or "int4-exact".
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        quant: str | Config = "int8-exact",
        **options: Any,
    ) -> None:
        config = settings.exact_config(quant)
        if args is not None:
            settings.check_arguments(args)
        super().__init__(model, reward_funcs, args, *others, **options)
        self._check_set_up()
        self._set_up_models(config)
        self._prefixes = SharedPrefixes(*(each for each in (self.model, self.ref_model) if each is not None))
        self._sampled_at: tuple[int, bool] | None = None  # the step and the mode whose weights the sampler has
        self._seeds = random.Random()
        self._last_logprobs = torch.empty(0)
        self._batch_step = 0  # the one whose weights sampled the training batch in use

    def _check_set_up(self) -> None:
        if self.rollout_func is not None:
            raise settings.refusal("a rollout_func", "it samples with a Generator")
        settings.check_accelerator(self.accelerator)
        settings.check_model(self.model)
        settings.check_datasets(self.train_dataset, self.eval_dataset)
        if not models.has_adapters(self.model) and any(map(is_quantized, self.model.parameters())):
            raise settings.refusal("a quantized model with no adapter", "pass a peft_config, or the float model")
        for name, module, attribute in list(settings.noise_rates(self.model)):
            if not self.args.disable_dropout:
                noise = f"dropout, as in {modules.join(name, attribute)}"
                raise settings.refusal(noise, "the sampler has none. Set disable_dropout=True in the GRPOConfig")
            setattr(module, attribute, 0.0)  # TRL finds only those that are modules

    def _set_up_models(self, config: Config) -> None:
        device, has_adapters = self.accelerator.device, models.has_adapters(self.model)
        fsdp = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        dtype = getattr(fsdp and fsdp.mixed_precision_policy, "param_dtype", None)
        # The policy computes in its weights' dtype, as the sampler does. Reward models have their autocast by now.
        self.accelerator.autocast_handler = AutocastKwargs(enabled=False)
        if self.accelerator.scaler is None:  # float16's loss scaling needs it
            self.accelerator.native_amp = False  # or accelerate would copy the logits to float32
        models.set_up_(self.model, config, is_frozen=has_adapters)
        if has_adapters or not fsdp:
            self.model.to(device)
        if has_adapters and fsdp and fsdp.ignored_modules is None:
            models.keep_base_out_of_fsdp_(self.model, fsdp, dtype)
        if self.ref_model is not None:
            # Under FSDP it must round the weights after they are cast, as the policy does.
            is_frozen = not (fsdp or self.args.sync_ref_model)
            models.set_up_(self.ref_model, config, is_frozen, kv_dtype_for(self.model, None))
        prompts = max(self.args.generation_batch_size // self.accelerator.num_processes, self.args.eval_batch_size)
        self._sampler = Sampler(self.model, config, device, dtype, min(prompts, _MOST_REQUESTS))

    # Keeping the sampler current.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._sampled_at = None  # a checkpoint or the user may change the weights within a step
        try:
            return super().train(*args, **kwargs)
        except GapError as gap:
            if self.state.global_step:
                gap.args = (f"{gap}. The steps before it are saved in {self._save_finished_steps()}",)
            raise

    def _save_finished_steps(self) -> Path:
        torch_private.reshard_fsdp(self.model)
        limit, self.args.save_total_limit = self.args.save_total_limit, None  # an older one may be the last sound one
        try:
            self._save_checkpoint(self.model_wrapped, None)
        finally:
            self.args.save_total_limit = limit
        self.accelerator.wait_for_everyone()  # a launcher ends the others when one process fails
        return Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._sampled_at = None
        with torch.random.fork_rng(devices=[]):  # a data loader draws from it
            return super().evaluation_loop(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._sampler.lending_codes(), self._prefixes.attached():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._sampler.lending_codes(), self._prefixes.attached():
            return super().prediction_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if self._sampled_at is None and self.is_fsdp_enabled and self.beta and self.ref_model is None:
            # FSDP notes at its first call which weights train. In the reference's pass, the adapter is frozen.
            with torch.no_grad():
                self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.accelerator.device))
        if self._sampled_at != (now := (self.state.global_step, self.model.training)):
            with profiling_context(self, "sync_weights"):
                self._sampler.refresh()
            # So no process repeats another's samples, and neither resuming nor evaluating changes a run.
            self._seeds.seed(repr((self.args.seed, self.accelerator.process_index, now)))
            self._sampled_at = now
        return super()._prepare_inputs(generation_batch)

    # Resuming as if the run had not been broken.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Under FSDP this saves the weights that train as well."""
        with models.without_tied_codes(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
        if self.args.sync_ref_model:
            reference.save(self.ref_model, output_dir, self.args.should_save)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self.args.sync_ref_model:
            reference.load_(self.ref_model, checkpoint)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        prompts = super()._get_train_sampler(*args, **kwargs)
        if prompts.shuffle:
            prompts.set_epoch = functools.partial(_skip_to_epoch, prompts)  # or it would start at the first epoch
        return prompts

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training:
            self._batch_step = self.state.global_step
            torch.default_generator.manual_seed(self._seeds.getrandbits(62))  # TRL shuffles the batch with it next
        return batch

    # Sampling and scoring.

    @profiling_decorator
    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        if images and any(images):
            raise settings.refuse_images()
        vocabulary = limits.vocabulary(self.model)
        options = settings.sampling_options(self.generation_config, self.eos_token_ids, vocabulary)
        seeds = [self._seeds.getrandbits(62) for _ in prompt_ids]
        completions = self._sampler.sample(prompt_ids, seeds, temperature=self.temperature, **options)
        return [each.token_ids for each in completions], [each.logprobs.tolist() for each in completions], None

    @profiling_decorator
    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **for_images: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        scored = []
        for ids, mask in zip(*(x.split(batch_size or len(x)) for x in (input_ids, attention_mask))):
            with self._prefixes.of(ids, mask):
                scored.append(score_completions(model, ids, mask, logits_to_keep, self.temperature, compute_aux_loss))
        logprobs, entropies, losses = zip(*scored)
        if self.is_fsdp_enabled and not torch.is_grad_enabled():
            torch_private.reshard_fsdp(model)  # or peft would unfreeze the gathered copies, and not the shards
        result = torch.cat(logprobs)
        self._last_logprobs = result.detach()
        aux_loss = torch.stack(losses).mean() if compute_aux_loss else None
        return result, torch.cat(entropies) if compute_entropy else None, aux_loss

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        loss = super()._compute_loss(model, inputs)
        # Once the weights have moved on from a batch's, only the scores that TRL took beforehand can agree.
        is_fresh = not self.model.training or self._batch_step == self.state.global_step
        logprobs = self._last_logprobs if is_fresh else inputs.get("old_per_token_logps", self._last_logprobs)
        is_sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        gaps = (logprobs - inputs["sampling_per_token_logps"])[is_sampled].abs()
        log_and_check(gaps, self.accelerator, self._metrics["train" if self.model.training else "eval"])
        return loss


def _skip_to_epoch(prompts: Any, epoch: int) -> None:
    prompts.generator.manual_seed(prompts.seed)
    for _ in range(epoch):
        torch.randperm(prompts.num_samples, generator=prompts.generator)
