"""The styles that a plan can give a module as objects, and the way to add your own."""

from tpquant.parallel.styles import Colwise, PrepareInput, Rowwise, SequenceParallel, Style, register
from tpquant.training.gather import PrepareFloat8Input

__all__ = ["Colwise", "PrepareFloat8Input", "PrepareInput", "Rowwise", "SequenceParallel", "Style", "register"]
