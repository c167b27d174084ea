"""Why a model computes what it does: grafts between checkpoints, and task vectors."""
