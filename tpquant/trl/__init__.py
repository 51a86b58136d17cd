"""TRL's GRPO trainer, with a sampler that agrees with it to the last bit. This imports TRL, and tpquant does not."""

from tpquant.trl.versions import check_trl

check_trl()

from tpquant.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOTrainer"]
