import re

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from natgrad.cli.calibrate import calibrate
from natgrad.inference import fit_temperature

RNG = np.random.default_rng(0)
LOGITS = 4 * RNG.normal(size=(60, 3))
LABELS = (LOGITS / 3 + RNG.gumbel(size=(60, 3))).argmax(1)


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, **options):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "data.npz", **content)
        else:
            header, values, labels = content
            rows = [",".join(map(str, [*row, label])) for row, label in zip(values, labels, strict=True)]
            (path := tmp_path / "data.csv").write_text("\n".join([header, *rows]))
        calibrate(path, **options)
        return capsys.readouterr().out

    return run


def row(report, name):
    return [float(word) for word in re.search(f"^{name}.*", report, re.MULTILINE)[0].split()[-2:]]


def test_fits_on_the_first_half_and_scores_the_second(run, tmp_path):
    report = run({"logits": LOGITS, "labels": LABELS}, plot=tmp_path / "plot.png")
    t = fit_temperature(LOGITS[:30], LABELS[:30]).temperature
    assert f"Temperature {t:.7g}," in report
    losses = [metrics.log_loss(LABELS[30:], special.softmax(LOGITS[30:] / s, axis=1)) for s in (1, t)]
    assert row(report, "log loss") == pytest.approx(losses, abs=1e-6)
    assert row(report, "accuracy") == pytest.approx(
        [np.mean(LOGITS[30:].argmax(1) == LABELS[30:])] * 2, abs=1e-6
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="does not exist yet"):
        run({"logits": LOGITS, "labels": LABELS}, plot=tmp_path / "plot.png")


def test_every_spelling_gives_the_same_report(run):
    expected, p = run({"logits": LOGITS, "labels": LABELS}), special.softmax(LOGITS, axis=1)
    assert run({"probabilities": p, "labels": LABELS}) == expected
    assert run(("a,b,c,truth", p, LABELS), probabilities=True, label="truth") == expected
    assert run(("Owl,Cat,Dog,label", LOGITS, np.array(["owl", "cat", "dog"])[LABELS])) == expected
    assert run(("1,2,3,label", LOGITS, LABELS + 1)) == expected
    parts = {"x_train": LOGITS[:30], "x_test": LOGITS[30:], "y_train": LABELS[:30], "y_test": LABELS[30:]}
    assert run(parts, holdout=0.1) == expected


@pytest.mark.parametrize("classes", ["logit_0,logit_1,logit_2", "0,1,2", "a,b,c"])
@pytest.mark.parametrize(
    ("name", "stray"),
    [("pred", LOGITS.argmax(1)), ("n", RNG.permutation(60)), ("Confidence", RNG.uniform(size=60))],
)
def test_a_stray_column_is_ignored_with_a_notice(run, classes, name, stray):
    lines = run((f"{name},{classes},label", np.c_[stray, LOGITS], LABELS)).splitlines()
    assert lines.pop(1) == f"Warning: Column '{name}' is no class's predictions, and is ignored."
    assert lines == run({"logits": LOGITS, "labels": LABELS}).splitlines()


@pytest.mark.parametrize(("form", "first", "label"), [("logit_{}", 0, 0), ("V{}", 1, 0), ("p({})", 1, 1)])
def test_columns_sorted_as_text_are_ordered_by_their_numbers(run, form, first, label):
    rng = np.random.default_rng(1)
    logits = 4 * rng.normal(size=(200, 12))
    labels = (logits / 2 + rng.gumbel(size=logits.shape)).argmax(1)
    names = np.array([form.format(first + i) for i in range(12)])
    order = names.argsort()
    report = run((",".join([*names[order], "label"]), logits[:, order], labels + label))
    assert report == run({"logits": logits, "labels": labels})


def test_a_named_class_that_never_occurs_is_kept_with_a_notice(run):
    report = run(
        ("owl,cat,dog,emu,label", np.c_[LOGITS, LOGITS[:, 0] - 9], np.array(["owl", "cat", "dog"])[LABELS])
    )
    assert "4 classes.\nWarning: No label means column 'emu'" in report


def test_a_class_that_never_occurs_does_not_shift_the_labels(run):
    padded = np.column_stack([np.full(60, -np.inf), LOGITS])
    report = run({"logits": padded, "labels": LABELS + 1})
    assert report.replace("4 classes", "3 classes") == run({"logits": LOGITS, "labels": LABELS})


def test_one_column_is_a_binary_prediction(run):
    z, y = LOGITS[:, 0], LABELS == 0
    report = run({"logits": z, "labels": y})
    assert run({"probabilities": special.expit(z), "labels": y}) == report
    assert run(("score,label", z[:, None], y)) == report
    brier = metrics.brier_score_loss(y[30:], special.expit(z[30:]))
    assert row(report, "Brier")[0] == pytest.approx(brier, abs=1e-6)


def test_warnings_are_in_the_report(run):
    assert "No best temperature" in run({"logits": LOGITS, "labels": LOGITS.argmax(1)})


def test_sorted_rows_must_be_shuffled(run):
    order = np.argsort(LABELS)
    data = {"logits": LOGITS[order], "labels": LABELS[order]}
    with pytest.raises(ValueError, match="--shuffle"):
        run(data)
    assert run(data, shuffle=0) == run(data, shuffle=0) != run(data, shuffle=1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (("a,b,c,label", LOGITS, LABELS + 1), {}, "'3' belongs to no column"),
        (("a,b,c,age,label", np.c_[LOGITS, 30 + LOGITS[:, 0]], LABELS), {}, "No label means column 'age'"),
        (("z0,z1,z2,p0,p1,p2,label", np.c_[LOGITS, LOGITS], LABELS), {}, "Both 'z0' and 'p0'"),
        (("z1,z2,z3,label", LOGITS, LABELS % 2 + 1), {}, "first or the second"),
        (("z0,z1,z3,label", LOGITS, LABELS), {}, "'2' belongs to no column"),
        (("a,b,c,label", LOGITS, LABELS), {"probabilities": True}, "sum to 1"),
        (("a,b,c,label", special.softmax(LOGITS, axis=1), LABELS), {}, "pass --probabilities"),
        (("a,b,c,label", LOGITS, LABELS), {"holdout": 1.0}, "--holdout"),
        (("a,b,c,label", LOGITS, LABELS), {"holdout": 0.001}, "none to score"),
        ({"logits": LOGITS[:, :, None], "labels": LABELS}, {}, "rows, classes"),
    ],
)
def test_bad_input_is_named(run, content, options, message):
    with pytest.raises(ValueError, match=message):
        run(content, **options)


@pytest.mark.parametrize(
    ("classes", "names", "typo"),
    [
        ("cat,dog,bird", ["cat", "dog", "bird"], "catt"),
        ("type1,type2,type3", ["type1", "type2", "type3"], "typo2"),
        ("logit_0,logit_1,logit_2", ["0", "1", "2"], "22"),
    ],
)
def test_a_mistyped_label_is_named_with_its_row(run, classes, names, typo):
    labels = [names[label] for label in LABELS]
    labels[7] = typo
    with pytest.raises(ValueError, match=f"data.csv: row 9, .*'{typo}' belongs to no column"):
        run((f"{classes},label", LOGITS, labels))


def test_a_column_of_text_is_ignored_with_a_notice(run):
    values = [[f"{i}.png", *logits] for i, logits in enumerate(LOGITS)]
    lines = run(("file,a,b,c,label", values, LABELS)).splitlines()
    assert lines.pop(1) == "Warning: Column 'file' is no class's predictions, and is ignored."
    assert lines == run({"logits": LOGITS, "labels": LABELS}).splitlines()
    values[3][2] = "failed"
    with pytest.raises(ValueError, match="row 5, column 'b': 'failed' is not a number"):
        run(("file,a,b,c,label", values, LABELS))
