"""The styles that a plan can give a module as objects, and the way to add your own."""

from tpquant.parallel.styles import Colwise, PrepareInput, Rowwise, SequenceParallel, Style, register

__all__ = ["Colwise", "PrepareInput", "Rowwise", "SequenceParallel", "Style", "register"]
