"""The styles that a plan can give a module as objects, and the way to add your own."""

from tpquant.parallel.styles import Colwise, PrepareInput, Rowwise, SequenceParallel, Style, register
from tpquant.parallel.styles.base import Site
from tpquant.parallel.styles.float8_input import PrepareFloat8Input
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout

__all__ = [
    "Colwise",
    "Layout",
    "PrepareFloat8Input",
    "PrepareInput",
    "Rowwise",
    "SequenceParallel",
    "Site",
    "Splitter",
    "Style",
    "register",
]
