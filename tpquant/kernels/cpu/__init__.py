"""The kernels in C++. csrc/ has the library, abi.py its structs, and native.py loads it."""

from tpquant.kernels.cpu.linear import accumulate, activation_scales, finish, linear, prepare, supports

__all__ = ["accumulate", "activation_scales", "finish", "linear", "prepare", "supports"]
