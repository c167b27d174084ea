"""Below a head: what its weights compute, and what each part writes into the logits."""
