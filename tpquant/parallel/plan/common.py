"""What several steps of planning use."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.distributed.tensor import Replicate

from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.gathering import GatheringRowwise
from tpquant.parallel.styles.layers import Colwise, Rowwise
from tpquant.parallel.styles.padded import PaddedColwise, PaddedRowwise

GATHERED_COLWISE, WHOLE_ROWWISE = Colwise(output_layouts=Replicate()), Rowwise(input_layouts=Replicate())


def is_plain_layer_style(style: Any) -> bool:
    """Whether it communicates by itself and gives plain tensors. The others say that the user has taken charge."""
    is_ours = type(style) in (Colwise, Rowwise, PaddedColwise, PaddedRowwise, GatheringRowwise)
    return is_ours and not style.local and style.use_local_output is not False


def gathered(styles: Mapping[str, Any], producers: Iterable[str], consumers: Iterable[str]) -> dict[str, Style]:
    """Returns new styles for these layers, under which the features are gathered between them."""
    outputs = {name: dataclasses.replace(styles[name], output_layouts=Replicate(), parts=1) for name in producers}
    inputs = {name: dataclasses.replace(styles[name], input_layouts=Replicate(), parts=1) for name in consumers}
    return outputs | inputs


def gather_warning(reason: str) -> str:
    """Returns the warning for a gather. It is the same for layers that differ only in their index."""
    return (
        f"{re.sub(r'(?<=[.])[0-9]+(?=[.])', '*', reason)}, so the features are gathered in between, which is slower. "
        "Use colwise_rep and rowwise_rep to say so"
    )


@contextlib.contextmanager
def blaming(name: str, style: Style | None) -> Iterator[None]:
    """Adds the module and its style to the message of an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        what = f"cannot apply {type(style).__name__} to" if style else "plan entry for"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} {name or 'the model'}: {error}") from None
