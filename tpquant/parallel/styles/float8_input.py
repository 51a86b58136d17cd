"""The style that casts a block's input before it is gathered."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.parallel.styles import activations
from tpquant.parallel.styles.base import Site, site_of
from tpquant.parallel.styles.blocks import PrepareInput
from tpquant.parallel.styles.layers import Colwise
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout


@dataclass(frozen=True, kw_only=True)
class PrepareFloat8Input(PrepareInput):
    """`PrepareInput` that gathers FP8 codes, if the layers inside train with the tensorwise recipe.

    The module then gets a `QuantizedTensor`. Under any other recipe, or none, it gets the floats.

    Args:
        child: The name of the layer whose recipe decides. By default, all colwise layers must be tensorwise.
        fwd_config_submodule_fqn: torchao's name for `child`.
    """

    child: str | None = None
    fwd_config_submodule_fqn: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.child is None:
            object.__setattr__(self, "child", self.fwd_config_submodule_fqn)
        elif self.fwd_config_submodule_fqn not in (None, self.child):
            raise TypeError("fwd_config_submodule_fqn is another name for child; pass one of them")

    def layouts(self, module: nn.Module, splitter: Splitter) -> dict[str, Layout]:
        layers = [name for name, layer in module.named_modules() if modules.is_linear(layer)]
        if self.child is not None and self.child not in layers:
            raise ValueError(f"child={self.child!r} is none of its linear layers: {', '.join(layers)}")
        return {}

    def gathered(self, site: Site, x: Tensor) -> Tensor:
        if self.child is None:
            layers = [m for m in site.module.modules() if isinstance(getattr(site_of(m), "style", None), Colwise)]
        else:
            layers = [site.module.get_submodule(self.child)]
        recipes = [linear_fn_of(layer) for layer in layers]
        if self.desired_dim is None and recipes and all(getattr(recipe, "gathers_fp8", False) for recipe in recipes):
            return activations.replicated(site, x, self.input_dim, recipes[0].all_gather)
        return super().gathered(site, x)
