"""Learning to rank items from interactions. docs/internals/rankers.md states the objective."""
