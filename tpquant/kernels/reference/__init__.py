"""The definition of each kernel, in plain torch. It serves any device that has no faster one."""

from tpquant.kernels.reference.linear import accumulate, activation_scales, finish, linear, prepare

__all__ = ["accumulate", "activation_scales", "finish", "linear", "prepare"]
