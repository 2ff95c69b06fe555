"""Which tables get a split that is not random."""

import numpy as np
import polars as pl
import pytest

from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.training.data.order import notice

N, RNG = 6000, np.random.default_rng(0)
ROW = np.arange(N)
TIMES = np.datetime64("2024-01-01T00:00:00") + (600 * ROW).astype("timedelta64[s]")
ITEMS = np.maximum(ROW // 10 - RNG.integers(30, size=N), 0)  # Each lives for 300 rows.


def ids(numbers):
    return np.char.add("v", np.asarray(numbers).astype(str))


def noticed(**columns):
    data = Labelled.of(pl.DataFrame({"other": ids(RNG.integers(80, size=N)), "y": RNG.random(N)} | columns), "y")
    return notice(Encoder.plan(data.table, exclude=["y"]), data)


@pytest.mark.parametrize(
    "order",
    [ROW, ROW[::-1], np.argsort(ROW + RNG.normal(0, 50, N)), np.roll(ROW, N // 3)],
    ids=["rising", "falling", "nearly sorted", "files out of order"],
)
def test_rows_in_order_of_a_time_are_split_by_it(order):
    assert noticed(wann=TIMES[order].astype(str)).values == {"validation_time": "wann"}


def test_a_rising_number_is_a_time_only_by_its_name():
    assert noticed(day=ROW // 100).values == {"validation_time": "day"}
    assert noticed(price=ROW // 100).values == {}
    assert noticed(hour=ROW // 10 % 24).values == {}


def test_a_missing_time_leaves_the_order_of_the_rows_to_split_by():
    times = TIMES.astype(str)
    times[4000] = ""
    assert noticed(at=times).values == {"validation": "last"}


def test_shuffled_times_keep_the_random_split_with_a_hint():
    found = noticed(at=RNG.permutation(TIMES).astype(str))
    assert found.values == {} and "validation_time" in found.message


def test_ids_that_come_and_go_show_an_order_without_any_time():
    assert noticed(article=ids(ITEMS)).values == {"validation": "last"}
    assert noticed(article=ids(RNG.permutation(ITEMS))).values == {}
    assert noticed(article=ids(ITEMS), y=ROW / 7).values == {}, "it is sorted by the target"


def test_a_table_that_is_sorted_by_an_id_is_no_log():
    by_user = noticed(user=ids(ROW // 30), at=TIMES[np.sort(RNG.integers(N, size=(200, 30))).ravel()].astype(str))
    by_region = noticed(region=ids(ROW // 600), town=ids(ROW // 600 * 20 + RNG.integers(20, size=N)))
    assert by_user.values == by_region.values == {}


def test_sessions_are_held_out_whole():
    assert noticed(SessionID=ids(ROW // 6)).values == {"validation_group": "SessionID"}
    assert "validation_group" in noticed(customer=ids(ROW // 6)).message
