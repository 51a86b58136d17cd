"""Makes a plan. It needs no weights and no ranks, and changes nothing. `pipeline` lists the steps."""
