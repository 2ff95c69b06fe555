"""The three ways to spell a value agree: one text at a time, a column at once, and by the kernel's short cut."""

from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fieldwise as fw
from fieldwise.features.vocabulary import keys_of, value_keys
from fieldwise.tables.cells import BOOLEANS, MISSING_MARKERS
from fieldwise.tables.spelling import CURRENT, FIRST, UNSETTLED, Spelling

FORMS = {
    "0.000001": ["1e-06", "1e-6", "1.0E-6"],
    "10000000": ["1.0E7", "1e+07", "10000000.0"],
    "0.1": ["0.10000000149011612"],
    "0": ["-0.0", "-0"],
    "2024-03-01": ["2024-03-01 00:00:00.000000", "2024-03-01T01:00:00+01:00", "2024-03-01T00:00Z"],
    "2024-03-01 09:30:00.000000001": ["2024-03-01T09:30:00.000000001+0000"],
    "09:30:00": ["09:30:00.000000000"],
    "São Paulo": ["Sa\u0303o\xa0Paulo", "b'S\\xc3\\xa3o Paulo'"],
}
ALONE = ["1e5", "12e45", "007", "4.10", "09:30", "2024-13-01 00:00:00", "1e+999", "b'\\q'", "0.12345678901234567891"]
TEXTS = st.text("0.71-+eE: nNaA/tTrub'\\\u00a0\t\u0301", max_size=7) | st.floats().map(repr) | st.binary().map(repr)
TEXTS |= st.datetimes().map(str) | st.sampled_from(MISSING_MARKERS + BOOLEANS).map(str.upper)


def test_the_forms_of_a_value_are_one_and_others_stay_apart():
    assert {value: [CURRENT.of(form) for form in forms] for value, forms in FORMS.items()} == {
        value: [value] * len(forms) for value, forms in FORMS.items()
    }
    assert list(map(CURRENT.of, ALONE)) == ALONE


@pytest.mark.parametrize("spelling", [FIRST, CURRENT, UNSETTLED, Spelling(trims_zeros=True)])
@given(st.lists(TEXTS, min_size=30))
def test_texts_columns_and_keys_agree(spelling, texts):
    texts = [*texts, *ALONE, *MISSING_MARKERS, *BOOLEANS, *(form for forms in FORMS.values() for form in forms)]
    texts = [*texts, *(f"a{chr(code)}b" for code in range(0x80, 0x340))]  # also enough that Polars spells them
    spelled = spelling.of_all(pl.Series(texts))
    assert spelled.to_list() == list(map(spelling.of, texts)) == list(map(spelling.of, spelled))
    assert value_keys(pl.Series(texts), spelling).tolist() == keys_of(spelled).tolist()


def test_a_model_of_version_1_keeps_its_rule_through_an_update(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures" / "v1"
    rows = pl.read_parquet(folder / "rows.parquet").with_columns(user=pl.Series(["1e-06", "0.000001"] * 4))
    fw.load(folder / "ffm.fw").partial_fit(rows).save(tmp_path / "model.fw")
    found = fw.load(tmp_path / "model.fw").encode(rows[:2]).filter(field="user")
    assert found["feature"].to_list() == ["user=1e-06", "user=0.000001"]
