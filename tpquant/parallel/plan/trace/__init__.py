"""Follows a model's data from layer to layer. It needs no weights and no ranks, and leaves the model as it is.

`dry_run` runs a copy in which layers return random numbers, `tape` records that run's aten ops, and `needs` goes back
through them to see which outputs of one layer each input of the next one is made from. `local_run` repeats the run on
one rank's shares and compares the two, and `branches` reads the code that neither took. `repeats`, `replay` and `watch`
keep layers that are like an earlier one out of all this.
"""
