"""Learning to rank items from interactions. docs/recommending.md states the objective."""
