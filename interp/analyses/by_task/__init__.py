"""Analyses that need one kind of task: chains, coins or grammars."""
