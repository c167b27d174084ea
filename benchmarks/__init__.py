"""Timings. `make bench` times every analysis, and `make bench ONLY="paper discover"` some.

`ONLY` takes analyses and the models demo, paper and distilgpt2. It also takes training,
interventions and stacks, which race mixlens against other libraries.
"""
