"""Importing this lets a transformers model ask for tpquant's attention by name, also after being unpickled."""

from tpquant._support import patches
from tpquant.invariant import attention, masks

patches.register_attention(attention.NAME, attention.attention, masks.mask)
