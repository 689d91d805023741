import csv
import io
import os

import numpy as np
import pytest

from natgrad.data.tables import read_table

CLEAN = "width,mass,label\n1.5,-2,cat\n0.25,1200,dog\n3,4.125,cat\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "byte-order mark, Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": "sep=;\n" + GERMAN,
    "quoted decimal commas": 'width,mass,label\n"1,5",-2,cat\n"0,25",1200,dog\n3,"4,125",cat',
    "title": 'Pets, 12" and up; by label\n\nLabel,species\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n \n,,\n"),
    "empty columns": CLEAN.replace(",", ",,").replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": CLEAN.replace("cat", ' "cat" '),
    "spare separators in some rows": CLEAN.replace("dog", 'dog,,""').replace("label", "label,"),
    "letter case": CLEAN.replace("label", "LABEL"),
    "typographic minus": CLEAN.replace("-", "−"),
    "full-width digits": CLEAN.replace("1.", "１．"),
    "numpy.savetxt": "# " + CLEAN,
    "pipes": CLEAN.replace(",", "|"),
    "49 titles": "Pets\n\n" * 49 + CLEAN,
    "R": '"","width","mass","label"\n"1",1.5,-2,"cat"\n"2",0.25,1200,"dog"\n"3",3,4.125,"cat"\n',
    "pandas index": ",width,mass,label\n7,1.5,-2,cat\n0,0.25,1200,dog\n2,3,4.125,cat\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "data.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "data.CSV", **options)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(read, form):
    table = read(SAVED[form])
    assert table.features.tolist() == [[1.5, -2], [0.25, 1200], [3, 4.125]]
    assert (table.labels.tolist(), table.classes) == ([0, 1, 0], ("cat", "dog"))
    assert (table.columns, table.tasks) == (("width", "mass"), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        ("a,label\n", "no data"),
        ("label\ncat\n", "no column of features"),
        ("a,b\n1,2\n", "no column named 'label' among 'a', 'b'.*--label"),
        ("a,Label,label\n1,2,3\n", "more than one column"),
        ("a,a,label\n1,2,3\n", "row 1: 2 columns are named 'a'"),
        ("1,2,cat\n" + CLEAN, "row 1 looks like data"),
        (CLEAN + CLEAN, "row 5 repeats the header"),
        (CLEAN + "1,5,2,dog", "row 5: column 4 has a value but no name"),
        (CLEAN + "\n1,2", "row 6.*no value in column 'label'"),
        ("sex,a,label\nf,1,cat\nm,2,dog\nf,3,cat\n", "row 2, column 'sex': 'f' is not a number"),
        (CLEAN + "1,,dog", "row 5, column 'mass'.*empty"),
        (CLEAN + "1,2 kg,dog", "row 5, column 'mass': '2 kg' is not a number"),
        (CLEAN + "1,1_2,dog", "row 5, column 'mass': '1_2' is not a number"),
        (CLEAN + "nan,2,dog", "row 5, column 'width'.*not a finite"),
        (CLEAN + "1,-inf,dog", "row 5, column 'mass'.*not a finite"),
        (CLEAN + '1,2,"dog\n1,2,cat\n', "row 5.*quotation marks"),
        (CLEAN + '1,2, "dog\n1,2,cat\n', "row 5.*quotation marks"),
        (CLEAN + '1,2,dog,\n1,2,dog,"a,"\n1,2,cat,,,3\n', "row 6: column 4 has a value but no name"),
        (CLEAN + "True,2,dog", "row 5, column 'width': 'True' is not a number"),
        ('a,label\n1,1\n2,"1,000"\n', "row 3, column 'label': '1,000' is ambiguous beside '1'"),
        ("a;label\n1;2.000\n2;500\n", "row 2, column 'label': '2.000' is ambiguous"),
        (CLEAN + "1,2,NA", "row 5, column 'label'.*missing"),
        (CLEAN + '1,2,"NA"\n1,2,NA\n', "row 6, column 'label'.*missing.*in quotes"),
        (CLEAN + '1,2,""\n', "row 5, column 'label'.*missing"),
        (CLEAN + '1,2,"#N/A"\n', "row 5, column 'label'.*missing"),
        ('a,label\n1,"0"\n2,"NA"\n', "row 3, column 'label'.*missing"),
        (CLEAN + "1,2,0.5", "row 5, column 'label'.*no category"),
        (CLEAN + "1,2,cat\0", "row 5, column 'label'.*control character"),
        (GERMAN + "1.234;2;dog", "row 2.*comma.*row 5.*point"),
        (GERMAN + "1.234,5;2;dog", "row 5.*thousands"),
        ("a;label\n980;cat\n1.234;dog\n", "row 3, column 'a': '1.234' is ambiguous"),
        ('a,label\n980,cat\n"1,234",dog\n', "row 3, column 'a': '1,234' is ambiguous"),
        ("a,label\n1,Aa\n2,AA\n", "row 3.*'AA' may or may not mean 'Aa'.*row 2"),
        (",a,label\n0.5,1,cat\n", "row 2: column 1 has a value but no name"),
        ("a,,label\n1,2,cat\n", "row 2: column 2 has a value but no name"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_by_row_and_cause(read, text, message):
    with pytest.raises(ValueError, match=f"data.CSV: .*{message}"):
        read(text)


def test_a_row_of_data_is_not_taken_for_the_header(read):
    with pytest.raises(ValueError, match="row 1 looks like data"):
        read("0.5,7,2\n0.1,3,1\n", label="2")
    assert read("0,1,2\n0.1,3,1\n", label="2").columns == ("0", "1")
    assert read("a,y\n1,y\n2,n\n", label="y").classes == ("n", "y")


def test_columns_that_cannot_be_inputs_are_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="not used: 'source', 'notes'"):
        table = read("source,a,b,label,notes\nlab,1,yes,cat,\nlab,2,yes,dog,\n")
    assert table.features.tolist() == [[1, 1], [2, 1]]
    with pytest.warns(UserWarning, match="not used: 'notes'"):
        table = read("text,label,notes\nhello,a,\nbye,b,unsure\n", text="text")
    assert table.features.tolist() == ["hello", "bye"]


def test_one_clear_number_settles_the_decimal_mark(read):
    assert read("a;label\n1,234;cat\n0,125;dog\n").features.tolist() == [[1.234], [0.125]]


def test_truth_values_are_one_and_zero(read):
    table = read("a,b,label\nTrue,no,1.000\n FALSE,Yes,0.000\n")
    assert (table.features.tolist(), table.classes) == ([[1, 0], [0, 1]], ("0", "1"))


@pytest.mark.slow
def test_numbers_are_rounded_as_python_rounds_them_in_every_block(read):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2)) * 10.0 ** rng.integers(-300, 300, (100, 2))
    rows = (f"{a:+.17g},{b!r},{i % 3:<100000}\n" for i, (a, b) in enumerate(x.tolist()))  # 10 MB in all
    table = read("a,b,label\n" + "".join(rows))
    np.testing.assert_array_equal(table.features, x, strict=True)
    np.testing.assert_array_equal(table.labels, np.arange(100) % 3)


def test_spellings_of_a_label_are_one_class_with_a_warning(read):
    with pytest.warns(UserWarning, match="row 2.*'CAFÉ' is read as 'café'"):
        table = read("a,label\n1,CAFÉ\n2,café\n3,cafe\u0301\n4,café\n5,Tea\n")
    assert (table.labels.tolist(), table.classes) == ([0, 0, 0, 0, 1], ("café", "Tea"))


@pytest.mark.parametrize("name", ["NA", "null", "NaN", "?"])
def test_a_word_for_missing_is_a_name_in_quotes(read, name):
    table = read(f'text,task,label\n"two\nlines",EU,"{name}"\nNA, "{name}" ,EU\n', text="text")
    assert [table.classes[i] for i in table.labels] == [name, "EU"]
    assert (table.task_names, table.features.tolist()) == (("EU", name), ["two\nlines", "NA"])


@pytest.mark.parametrize(
    "texts",
    [
        ['"hello', "fine", "bye"],
        ["hello", "fine", '"bye'],
        ['"Hello" she said', '"fine"', 'a 5" disk'],
        ['"hello', '"fine', 'bye"'],
    ],
)
@pytest.mark.parametrize("row", ["{text}\t{label}\n", "{label}\t{text}\n"])
def test_a_stray_quotation_mark_between_tabs_is_text(read, texts, row):
    rows = [
        row.format(text=text, label=label)
        for text, label in zip(["text", *texts], ["label", *"aba"], strict=True)
    ]
    table = read("".join(rows), text="text")
    assert (table.features.tolist(), table.labels.tolist()) == (texts, [0, 1, 0])


def test_a_long_text_in_quotes_is_read(read):
    text = "word, " * 50_000 + "end"
    assert read(f'text,label\n"{text}",a\nshort,b\n', text="text").features.tolist() == [text, "short"]


def test_quotation_marks_between_tabs_never_join_whole_rows(read):
    with pytest.raises(ValueError, match=r"row 2 is ambiguous.*closes in row 4"):
        read('text\tlabel\n"hello\ta\nfine\tb\nbye"\ta\n', text="text")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_texts_come_back_as_the_csv_module_wrote_them(read, separator, quoting):
    texts = ['"hello', "two\nlines", 'say "hi" , "bye"', "a,b;c\td|e", 'bye"']
    rows = [("text", "label"), *zip(texts, "ababa", strict=True)]
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)
    assert read(file.getvalue(), text="text").features.tolist() == texts


def test_whole_numbers_keep_their_value_and_tasks_their_order(read):
    table = read("Kind,a,day\n10,0,Mon\n2.0,0,Fri\n2e0,0,Mon\n-1,0,Fri\n", label="kind", task="Day")
    assert table.classes == ("-1", "2", "10")
    assert [int(table.classes[i]) for i in table.labels] == [10, 2, 2, -1]
    assert (table.tasks.tolist(), table.task_names) == ([0, 1, 0, 1], ("Mon", "Fri"))


def test_a_task_column_never_becomes_a_feature_unnoticed(read):
    assert read("a,task,label\n1,2,3\n").columns == ("a",)
    with pytest.raises(ValueError, match=r"no column named 'day'.*--task-column"):
        read(CLEAN, task="day")
    with pytest.raises(ValueError, match="same column"):
        read(CLEAN, task="label")


def test_logits_may_be_minus_infinity_and_nothing_else(read):
    assert read("0,1,label\n-inf,2,1\n", predictions=True).features.tolist() == [[-np.inf, 2]]
    for value in ("inf", "nan"):
        with pytest.raises(ValueError, match="row 2"):
            read(f"0,1,label\n{value},2,1\n", predictions=True)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(b"\xff")
    os.truncate(path, 2**29 + 1)
    with pytest.raises(ValueError, match="536,870,913 bytes is over the limit"):
        read_table(path)


@pytest.mark.slow
def test_an_endless_line_is_refused(read):
    with pytest.raises(ValueError, match="a row is over the limit"):
        read(CLEAN + "1,2," + "cat" * 2**22 + "\n")
    with pytest.raises(ValueError, match="row 5 has 1,001 cells"):
        read(CLEAN + "1," * 1000 + "\n")
