"""A study's plan, without a folder."""

from mixlens.studies.document import read_document
from mixlens.studies.plan import plan_document


def plan_study(source, overrides=None):
    return plan_document(read_document(source, overrides or {}))
