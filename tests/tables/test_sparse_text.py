import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QUICK

import fieldwise as fw
from fieldwise.tables.sources import open_table


@pytest.fixture
def saved(tmp_path):
    def write(text, name="rows.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def parsed(path):
    (batch,) = open_table(path).batches(["label"])
    columns = batch.sparse.fields, batch.sparse.ids, batch.sparse.values
    entries = list(zip(*(column.tolist() for column in batch.sparse.per_entry(*columns)), strict=True))
    return batch.columns["label"].to_list(), [
        entries[a:b] for a, b in zip(batch.sparse.offsets, batch.sparse.offsets[1:], strict=False)
    ]


def test_harmless_oddities_parse(saved):
    text = "# made by hand\n+1 qid:7 9:1 3:.5 \r\n\r\n-1\t4294967295:-2e1 # why\n1\n"
    assert parsed(saved(text)) == ([1, -1, 1], [[(0, 9, 1), (0, 3, 0.5)], [(0, 4294967295, -20)], []])
    assert parsed(saved("2:9:1 0:3:2\n1:4:1")) == ([None, None], [[(2, 9, 1), (0, 3, 2)], [(1, 4, 1)]])


@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1),
    form=st.sampled_from(["r", ".9e", ".12g"]),
)
def test_numbers_are_read_as_python_reads_them(saved, values, form):
    tokens = [repr(value) if form == "r" else format(value, form) for value in values if abs(value) < 3e38]
    _, (row,) = parsed(saved("1 0:1 " + " ".join(f"1:{token}" for token in tokens)))
    assert [value for _, _, value in row[1:]] == [np.float32(token) for token in tokens]


@pytest.mark.parametrize("token", ["3:", "-1:1", "3:x", "3:nan", "3:1e99", "2:3:1", "7", f"{2**48}:1", ":1"])
def test_a_bad_token_is_named_with_its_line(saved, token):
    with pytest.raises(fw.FieldwiseError, match=rf"rows.txt, line 3: cannot read '{token}'"):
        parsed(saved(f"1 1:1\n\n0 2:1 {token} 5:1\n"))


def test_large_ids_are_compacted(saved):
    model = fw.FFMClassifier(**QUICK).fit(saved("1 85:554364:1 3:4294967295:1\n0 85:2:1\n"))
    assert model.factors_.shape == (3, 2, 4) and model.feature_names_[0] == "3:4294967295"


def test_a_model_too_big_for_memory_is_refused_with_its_size(saved):
    path = saved(
        "".join(f"{row % 2} " + " ".join(f"{field}:{row}:1" for field in range(30_000)) + "\n" for row in range(4))
    )
    with pytest.raises(fw.FieldwiseError, match=r"needs [\d,]{15,} bytes"):
        fw.FFMClassifier(**QUICK | {"n_factors": 50}).fit(path)


def test_rows_without_labels_score_but_do_not_train(saved):
    model = fw.FMClassifier(**QUICK).fit(saved("1 1:1 2:1\n-1 2:1 3:1\n"))
    unlabelled = saved("2:1 1:1\n2:1 3:1\n", "new.txt")
    assert model.predict(unlabelled).tolist() == [1, -1]
    with pytest.raises(fw.FieldwiseError, match="line 1, column 'label'"):
        fw.FMClassifier(**QUICK).fit(unlabelled)


def test_text_with_and_without_fields_is_not_mixed_up(saved):
    svm, ffm = saved("1 1:1 2:1\n0 2:1\n", "a.txt"), saved("1 0:1:1 1:2:1\n0 1:2:1\n", "b.txt")
    for train, other in (svm, ffm), (ffm, svm):
        with pytest.raises(fw.FieldwiseError, match="fields, but the model"):
            fw.FMClassifier(**QUICK).fit(train).predict(other)
