"""Checks for tasks of your own."""

from mixlens.tasks.conformance import check_task

__all__ = ["check_task"]
