"""Opening checkpoints, ours and other people's."""

from mixlens.models.loading.reader import load_checkpoint as load_checkpoint
