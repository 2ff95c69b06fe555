"""The files here are built from the tools' documented layouts. Those that the tools wrote come with the real data."""

import io
import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from onnx_support import padded, predictions, session_of
from scipy.special import expit, ndtr
from sklearn.metrics import log_loss
from support import brute_force

import fieldwise as fw
from fieldwise.interop.importing import import_model
from fieldwise.models.model import Model
from fieldwise.serving.scoring import score_records

CLASSIFICATION, REGRESSION = ("--task", "classification"), ("--task", "regression")


def spelled(numbers):
    return " ".join(f"{number:.9g}" for number in numbers)


def libfm_text(bias, weights, factors):
    lines = [] if bias is None else ["#global bias W0", str(bias)]
    lines += [] if weights is None else ["#unary interactions Wj", *map(str, weights)]
    return "\n".join([*lines, "#pairwise interactions Vj,f", *map(spelled, factors), ""]).encode()


def libffm_binary(factors, run=4, normalized=True):
    n, m, k = factors.shape
    width = -(-k // run) * run
    floats = np.tile(np.repeat([0.0, 1.0], run), n * m * width // run)
    for (j, f, d), weight in np.ndenumerate(factors):
        floats[(j * m + f) * 2 * width + d // run * 2 * run + d % run] = weight
    return struct.pack("<iii?", n, m, k, normalized) + floats.astype("<f4").tobytes()


def xlearn_text(bias, weights, factors=None):
    lines = [f"bias: {bias}", *(f"i_{j}: {weight}" for j, weight in enumerate(weights))]
    for index in [] if factors is None else np.ndindex(factors.shape[:-1]):
        lines.append(f"v_{'_'.join(map(str, index))}: {spelled(factors[index])}")
    return "\n".join([*lines, ""]).encode()


def xlearn_binary(bias, weights, factors=None, loss="squared", aux=2, k=None):
    model, state = {0: "linear", 2: "fm", 3: "ffm"}[np.ndim(factors)], [9.0] * (aux - 1)
    w, v = [x for weight in weights for x in (weight, *state)], []
    for vector in [] if factors is None else factors.reshape(-1, factors.shape[-1]):
        vector = [*vector, *[0] * (-len(vector) % 4)]
        for block in [vector] if model == "fm" else np.reshape(vector, (-1, 4)):
            v += [*block, *state * len(block)]
    k = k or (4 if factors is None else factors.shape[-1])
    sizes = [len(weights), factors.shape[1] if model == "ffm" else 0, k, aux]
    counts = [len(w)] if factors is None else [len(w), len(v)]
    names = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in (model, loss))
    return names + np.array(sizes + counts, "<u4").tobytes() + np.array([*w, bias, *state, *v], "<f4").tobytes()


def parameters(*shape):
    rng = np.random.default_rng(0)
    return 0.25, rng.normal(0, 0.5, shape[0]), rng.normal(0, 0.4, shape)


def sample_rows():
    """Repeated ids, an id in two fields, ids and fields beyond a model of 6 ids in 3 fields, and empty rows."""
    rng = np.random.default_rng(1)
    rows = [[(rng.integers(4), rng.integers(8), rng.integers(1, 9) / 4) for _ in range(n % 7)] for n in range(1, 50)]
    return [*rows, [(0, 1, 0.0), (1, 2, 0.0)], [(0, 1, 1.0), (60_000, 2**40, 2.0)]]


def write_rows(rows, labels=None):
    labels = labels or [0] * len(rows)
    lines = [[str(label), *(f"{f}:{j}:{x}" for f, j, x in row)] for label, row in zip(labels, rows, strict=True)]
    Path("rows.ffm").write_text("".join(" ".join(line) + "\n" for line in lines))
    return "rows.ffm"


def by_the_rules(bias, weights, factors, row, linear_power=0.0, pair_power=0.0):
    r = 1 / (sum(x * x for _, _, x in row) or 1)
    known = [entry for entry in row if entry[1] < len(weights)]
    paired = [entry for entry in known if factors.ndim == 2 or entry[0] < factors.shape[1]]
    linear, pairs = sum(weights[j] * x for _, j, x in known), brute_force(0, 0 * weights, factors, paired)
    return bias + r**linear_power * linear + r**pair_power * pairs


@pytest.fixture
def convert(cli):
    def call(content, tool, *flags, status=0):
        Path("theirs").write_bytes(content)
        result = cli("import", "theirs", "--from", tool, *flags, "-o", "model.fw", status=status)
        assert status == 0 or not Path("model.fw").exists()
        return result

    return call


@pytest.fixture
def predict(cli):
    return lambda path: pl.read_csv(io.StringIO(cli("predict", "model.fw", path).out))["prediction"].to_numpy()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("libfm-sgd.model", (*CLASSIFICATION, "--link", "logistic")),
        ("libfm-als.model", (*CLASSIFICATION, "--link", "probit")),
        ("libffm.model", ()),
        ("xlearn-fm.model", ()),
        ("xlearn-fm.txt", CLASSIFICATION),
        ("xlearn-ffm.model", ()),
        ("xlearn-ffm.txt", CLASSIFICATION),
    ],
)
def test_the_tools_own_predictions_are_reproduced(real_data, convert, predict, name, flags):
    path = real_data / "foreign-models" / name
    convert(path.read_bytes(), path.stem.split("-")[0], *flags)
    found = predict(path.with_name("test.ffm" if "ffm" in name else "test.svm"))
    np.testing.assert_allclose(found, np.loadtxt(path.with_suffix(".predictions")), rtol=0, atol=1e-5)


@pytest.mark.parametrize("run", [4, 1])
def test_outputs_that_libffm_printed(convert, predict, run):
    convert(libffm_binary(np.arange(1, 7).reshape(3, 2, 1) / 10, run), "libffm")
    Path("rows").write_text("1 0:0:1 1:1:2\n1 0:0:1 0:2:1 1:1:1\n1 0:0:1 1:1:2 1:9:2\n")
    np.testing.assert_allclose(predict("rows"), [0.506, 0.524148, 0.503333], atol=1e-6)


@pytest.mark.parametrize("write", [xlearn_text, xlearn_binary])
@pytest.mark.parametrize(("flags", "printed"), [((), [0.4792, 0.238882]), (("--no-norm",), [13.9, 13.9])])
def test_outputs_that_xlearn_printed(convert, predict, write, flags, printed):
    convert(write(0.1, [0.2, 0.3], np.array([[0.5], [2]])), "xlearn", *REGRESSION, *flags)
    Path("rows").write_text("1 0:3 1:4\n1 0:3 1:4 7:12\n")
    np.testing.assert_allclose(predict("rows"), printed, atol=1e-6)


@pytest.fixture
def check(cli, predict):
    """Both the imported model and its ONNX export must give `expected` for the sample rows."""

    def call(expected):
        rows = sample_rows()
        cli("export", "model.fw", "-o", "model.onnx")
        session = session_of("model.onnx")
        for found in predict(write_rows(rows)), predictions(session, padded(session, rows)):
            np.testing.assert_allclose(found, [expected(row) for row in rows], rtol=1e-6, atol=1e-5)

    return call


@pytest.mark.parametrize("aux", [None, 1, 2, 3])
@pytest.mark.parametrize(("shape", "powers"), [((6, 5), (0.5, 2)), ((6, 3, 5), (0.5, 1)), ((6, 0), (0, 0))])
def test_xlearn_scores_by_its_rules(convert, check, shape, powers, aux):
    bias, weights, factors = parameters(*shape)
    stored = bias, weights, factors if factors.size else None
    convert(xlearn_binary(*stored, aux=aux) if aux else xlearn_text(*stored), "xlearn", *REGRESSION)
    check(lambda row: by_the_rules(bias, weights, factors, row, *powers))


def test_padding_that_is_not_zero_counts(convert, check):
    bias, weights, factors = parameters(6, 4)
    convert(xlearn_binary(bias, weights, factors, k=3), "xlearn", "--no-norm")
    check(lambda row: by_the_rules(bias, weights, factors, row))
    assert "import its binary file" in convert(xlearn_text(bias, weights, factors[:, :3]), "xlearn", *REGRESSION).err


@pytest.mark.parametrize(("k", "run", "normalized"), [(4, 4, True), (4, 1, False), (3, 4, False), (3, 1, True)])
def test_both_builds_of_libffm_score_by_its_rules(convert, check, k, run, normalized):
    factors = parameters(6, 3, k)[2]
    convert(libffm_binary(factors, run, normalized), "libffm")
    check(lambda row: expit(by_the_rules(0, np.zeros(6), factors, row, pair_power=normalized)))


@pytest.mark.parametrize(("has_bias", "has_weights", "k"), [(1, 1, 3), (0, 1, 1), (1, 0, 2), (0, 0, 2), (1, 1, 0)])
def test_each_part_of_a_libfm_model_is_optional(convert, check, has_bias, has_weights, k):
    bias, weights, factors = parameters(6, k)
    content = libfm_text(bias if has_bias else None, weights if has_weights else None, factors)
    convert(content.replace(b"\n", b"\r\n"), "libfm", *CLASSIFICATION, "--link", "probit")
    check(lambda row: ndtr(by_the_rules(bias * has_bias, weights * has_weights, factors, row)))


def test_libfm_regression_is_clipped(convert, check):
    model = parameters(6, 3)
    assert "--clip LOW HIGH" in convert(libfm_text(*model), "libfm", *REGRESSION).err
    convert(libfm_text(*model), "libfm", *REGRESSION, "--clip", "-0.25", "0.5")
    check(lambda row: np.clip(by_the_rules(*model, row), -0.25, 0.5))


def test_an_imported_model_works_like_any_other(convert, cli, predict):
    bias, weights, factors = parameters(6, 3, 5)
    convert(xlearn_binary(bias, weights, factors, "cross-entropy"), "xlearn")
    rows = sample_rows()[:6]
    chances = predict(write_rows(rows, ["+1", "-1", "0", "1", "0.9", "2"]))
    assert json.loads(cli("evaluate", "model.fw", "rows.ffm", "--json").out)["logloss"] == pytest.approx(
        log_loss([1, 0, 0, 1, 1, 1], chances)
    )
    assert "imported_from=xlearn" in cli("inspect", "model.fw").out
    assert 'model = "ffm"' in cli("inspect", "model.fw", "--config").out
    assert "cannot be updated" in cli("update", "model.fw", "rows.ffm", "-o", "new.fw", status=2).err

    model = fw.load("model.fw")
    assert isinstance(model, fw.FFMClassifier)
    assert (model.classes_.tolist(), model.n_features_in_, model.n_factors, model.intercept_) == ([0, 1], 6, 5, bias)
    assert model.feature_names_ == [*"012345", "<unknown>"]
    np.testing.assert_allclose(model.coef_[:-1], weights, rtol=1e-6)
    np.testing.assert_allclose(model.factors_[:-1, :-1], factors, rtol=1e-6)
    model.save("again.fw")
    np.testing.assert_array_equal(fw.load("again.fw").predict_proba("rows.ffm")[:, 1], chances)


@pytest.mark.parametrize(
    ("shape", "power", "keys"), [((6, 2), 2, ("1", "9", "3")), ((6, 3, 2), 1, ("0:1", "1:9", "2:3"))]
)
def test_single_rows_are_served_by_the_same_rules(convert, shape, power, keys):
    convert(xlearn_binary(*parameters(*shape)), "xlearn")
    scores = score_records(Model.load("model.fw"), [dict(zip(keys, (1, 2, 3), strict=True))])
    expected = by_the_rules(*parameters(*shape), [(0, 1, 1), (1, 9, 2), (2, 3, 3)], 0.5, power)
    assert scores.item() == pytest.approx(expected, abs=1e-6)


def test_an_fm_scores_a_matrix_and_an_ffm_asks_for_fields(convert, cli):
    model, matrix = parameters(6, 2), np.random.default_rng(0).normal(size=(5, 6))
    convert(xlearn_binary(*model), "xlearn")
    expected = [by_the_rules(*model, [(0, j, x) for j, x in enumerate(row)], 0.5, 2) for row in matrix]
    np.testing.assert_allclose(fw.load("model.fw").predict(matrix), expected, atol=1e-6)
    convert(xlearn_binary(*parameters(6, 3, 2)), "xlearn")
    Path("rows").write_text("1 0:3 1:4\n")
    assert "line 1 has no fields" in cli("predict", "model.fw", "rows", status=2).err


FILES = {
    "libfm": ("libfm", libfm_text(*parameters(3, 2)), *REGRESSION),
    "libffm": ("libffm", libffm_binary(parameters(2, 2, 2)[2])),
    "xlearn binary": ("xlearn", xlearn_binary(*parameters(2, 2, 2), aux=1)),
    "xlearn text": ("xlearn", xlearn_text(*parameters(2, 2, 2)), *REGRESSION),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_or_lengthened_is_refused(name, tmp_path):
    (tool, content, *flags), path = FILES[name], tmp_path / "theirs"
    # These cuts leave a whole file of another kind: xLearn's linear model, and LIBFFM's plain build.
    whole = {13 + 8 * 2 * 2 * 2} if name == "libffm" else set()
    if name == "xlearn text":
        whole = {content.index(b"i_1"), content.index(b"v_0_0")}
    for damaged in [*(content[:n] for n in range(len(content)) if n not in whole), content + b"1 2\n"]:
        path.write_bytes(damaged)
        with pytest.raises(fw.FieldwiseError, match="theirs"):
            import_model(path, tool, *flags[1:])


@pytest.mark.parametrize("name", FILES)
def test_another_tools_file_is_refused(convert, name):
    tool, content, *_ = FILES[name]
    for other in {"libfm", "libffm", "xlearn"} - {tool}:
        assert "--from" in convert(content, other, *REGRESSION, status=2).err


def xlearn_header(*sizes):
    return struct.pack("<Q3sQ7s6I", 3, b"ffm", 7, b"squared", *sizes) + bytes(64)


@pytest.mark.parametrize(
    ("tool", "content", "message"),
    [
        ("libffm", struct.pack("<iii?", 10**9, 1000, 1000, True) + bytes(64), "implies 8,000,000,000,000,013"),
        ("libffm", struct.pack("<iii?", -5, 2, 4, True), "claims -5 features"),
        ("libffm", struct.pack("<iii?", 1, 2**20, 4, True), "claims 1,048,576 fields"),
        ("libffm", struct.pack("<iii?", 1, 1, 4, True) + bytes(32), "accumulators"),
        ("xlearn", xlearn_header(10**8, 10, 4, 1, 10**8, 4 * 10**9), "its header implies 16,400,000,054"),
        ("xlearn", xlearn_header(2**30, 4, 4, 1, 2**30, 0), "sizes in its header disagree"),
        ("xlearn", xlearn_header(1, 1, 2**31, 1, 1, 4), "claims 2,147,483,648 factors"),
        ("xlearn", struct.pack("<Q", 2**60) + b"ffm", "not a model file of xLearn"),
    ],
)
def test_an_oversized_header_is_refused_before_any_allocation(convert, tool, content, message):
    convert(content, tool, status=2)  # loads the modules
    tracemalloc.start()
    error = convert(content, tool, status=2).err
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert message in error
    assert peak < 2**22


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"bias: 1\ni_0: 1\ni_1: -nan\n", ("xlearn", *REGRESSION), "line 3: expected 1 finite number"),
        (b"bias: 1\ni_0: 1\ni_2: 1\n", ("xlearn", *REGRESSION), "line 3: expected 'i_1:'"),
        (b"bias: 1\ni_0: 1\ni_1: 1\nv_0: 1 2\nv_1: 1\n", ("xlearn", *REGRESSION), "line 5: expected 2 finite"),
        (xlearn_binary(np.nan, [1.0]), ("xlearn",), "diverged"),
        (FILES["xlearn text"][1], ("xlearn",), "Add --task"),
        (FILES["xlearn binary"][1], ("xlearn", *CLASSIFICATION), "holds a model for regression"),
        (FILES["xlearn binary"][1], ("xlearn", "--clip", "1", "5"), "only for regression by libFM"),
        (FILES["libffm"][1], ("libffm", "--link", "probit"), "only for classification by libFM"),
        (FILES["libffm"][1], ("libffm", "--no-norm"), "Remove --no-norm"),
        (FILES["libfm"][1], ("libfm", *CLASSIFICATION), "Add --link logistic"),
        (FILES["libfm"][1], ("libfm", *REGRESSION, "--clip", "5", "1"), "the lowest training label, then"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(convert, content, arguments, message):
    assert message in convert(content, *arguments, status=2).err


def test_the_imported_file_is_never_replaced(cli):
    Path("theirs").write_bytes(FILES["libffm"][1])
    assert "also an input" in cli("import", "theirs", "--from", "libffm", "-o", "theirs", status=2).err
