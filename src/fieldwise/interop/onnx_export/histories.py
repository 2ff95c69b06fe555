"""A history in time as graph nodes. The graph holds the events, and finds those before each row's time."""

import numpy as np

from fieldwise.features.coders.histories import EVENTS_PER_ITEM, HistoryCoder
from fieldwise.interop.onnx_export.graph import Tensor
from fieldwise.tables.lists import row_offsets


def events_before(coder: HistoryCoder, users: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the span of each user's events that are strictly earlier, by bisection. An unknown user is −1."""
    graph, offsets = users.graph, row_offsets(coder.log["users"], coder.users.size + 1)
    event_times = graph.constant(np.append(coder.log["times"], np.inf))
    times = times.apply("IsNaN").where(np.finfo(float).max, times)
    starts = low = graph.constant(offsets[:-1])[users]
    high = graph.constant(offsets[1:])[users]
    for _ in range(int(np.diff(offsets).max()).bit_length()):
        middle = (low + high) / 2
        is_earlier = (event_times[middle] < times) & (low < high)
        low, high = is_earlier.where(middle + 1, low), is_earlier.where(high, middle)
    return starts, low


def last_item(coder: HistoryCoder, starts: Tensor, stops: Tensor) -> Tensor:
    """Gives the item of each span's last event, or −1."""
    items = starts.graph.constant(np.append(coder.log["items"], np.int32(-1)))
    return items[(stops > starts).where(stops - 1, -1)].to(np.int64)


def recent_items(coder: HistoryCoder, starts: Tensor, stops: Tensor) -> Tensor:
    """Gives the last distinct items of each span, with −1 in the places that hold none."""
    graph, most = starts.graph, coder.kind.max_length
    longest = graph.concat([(stops - starts).flat(), graph.constant([1])], axis=0).apply("ReduceMax", keepdims=0)
    events = (stops - 1 - graph.op("Range", 0, longest.apply("Min", EVENTS_PER_ITEM * most), 1)).apply("Max", -1)
    following = graph.constant(np.append(coder.following, 0))
    is_latest = (events >= starts) & (following[events] >= stops)
    # The latest events have the highest numbers.
    kept, _ = graph.ops("TopK", 2, is_latest.where(events, -1), longest.apply("Min", most).reshape([1]))
    return graph.constant(np.append(coder.log["items"], np.int32(-1)))[kept].to(np.int64)
