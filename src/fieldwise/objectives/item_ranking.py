"""Ranking a catalogue from interactions. Its losses compare items, so they are in its solver's kernel."""

from fieldwise.objectives.base import Objective

RANKING_LOSSES = ("softmax", "warp", "bpr")


class ItemRanking(Objective):
    name, task, link = "item_ranking", "ranking", "identity"
    goal = "which {item} each {user} chooses"
    loss_metric = "loss"
