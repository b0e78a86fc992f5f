import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from silva_audit.settings import Limits

ROWS = [[5.1, -0.25, 1200.5], [4.9, 3.0, 7.0], [0.001, 2.5, 30.0]]
BODY = "5.1,-0.25,1200.5\n4.9,3,7\n1e-3,2.5,30\n"
CLEAN = "a,b,c\n" + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "decimal commas": EUROPEAN,
    "decimal commas, no header": EUROPEAN[6:],
    "grouped European": EUROPEAN.replace("1200", "1.200"),
    "grouped by spaces": EUROPEAN.replace("1200", "1\u202f200"),
    "grouped in quotes": CLEAN.replace("1200.5", '"1,200.5"'),
    "decimal commas in quotes": '"' + EUROPEAN[:-1].replace(";", '","').replace("\n", '"\n"') + '"',
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "mark and CRLF": "\ufeff" + BODY.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": EUROPEAN.replace("a", "Länge µm").encode("cp1252"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Run 7, May 2024\n\n" + CLEAN,
    "padded title": "Messung;;\n;;\n" + EUROPEAN,
    "title, no header": "Measurements\n" + BODY,
    "Excel's sep line": "sep=;\n" + EUROPEAN,
    "savetxt header": "# " + CLEAN,
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "minus sign": CLEAN.replace("-0", "\u22120"),
    "pandas index": pd.DataFrame(ROWS, columns=list("abc")).to_csv(),
    "pandas defaults": pd.DataFrame(ROWS).to_csv(),
    "pandas numbered": pd.DataFrame(ROWS).to_csv(index=False),
    "R row names": "a,b,c\n" + "".join(f'"r{n}",{r}\n' for n, r in enumerate(BODY.split())),
    "coordinates": "x,y,z\n" + BODY,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_same_numbers(form, write, data_in):
    assert data_in(write("table.csv", SAVED[form])).inputs.tolist() == ROWS


REFUSED = {
    "empty cell": (CLEAN.replace(",3,", ",,"), "empty cell at row 3, column 'b'"),
    "below a title": ("Title\n\n" + CLEAN.replace(",3,", ",x,"), "'x' at row 5, column 'b'"),
    "first cell, no header": (BODY.replace("5.1", "n/a"), "'n/a' at row 1, column 1"),
    "first row missing": ("NA,NA,NA\n" + BODY, "'NA' at row 1"),
    "first row short": ("1.5\n" + BODY, "empty cell at row 1, column 2"),
    "first row of words": ("a,b,c\nx,y,z\n" + BODY, "'x' at row 2"),
    "infinite": (CLEAN.replace(",7", ",inf"), "'inf' at row 3, column 'c'"),
    "long row": (CLEAN + "1,2,3,4\n", "empty cell at row 2, column 4"),
    "late long row": (CLEAN + BODY * 100 + "1,2,3,4\n", "line 305, saw 4"),
    "mixed marks": (EUROPEAN.replace("2,5", "2.5"), "'2.5' at row 4"),
    "comma or thousands": ("a;b;c\n1,200;3;4\n5,500;6;7\n", "'1,200', whose mark may be"),
    "point or thousands": ("a;b;c\n1.200;3;4\n5.500;6;7\n", "'1.200', whose mark may be"),
    "names or sample": ("0,1,2\n3,4,5\n", "a sample or pandas' column names"),
    "one endless cell": ("1" * 100_000 + "x", "no row of numbers"),
    "one wide row": ("1," * 2000 + "\n" + "1\n" * 5000, "far shorter than its 2,001 columns"),
    "endless row": ("1," * 70_000, "past the limit of 65,536"),
    "last column unnamed": ("a,b,c\n" + BODY.replace("\n", ",1\n"), "4 feature(s) a row"),
    "first column unnamed": (",a,b,c\n" + BODY.replace("\n", ",1\n"), "4 feature(s) a row"),
    "header only": ("a,b,c\n", "no row of numbers"),
    "binary": (bytes(range(256)) * 4, "not a table"),
    "too wide": (CLEAN.replace("\n", ",1\n").replace("c,1", "c,d"), "4 feature(s) a row, but"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_faulty_table_is_refused_with_its_cause(fault, write, data_in, refusal):
    content, cause = REFUSED[fault]
    assert cause in refusal(data_in, write("table.csv", content))


@pytest.mark.parametrize("marks", [",.", ";,", "\t,", " ."])
def test_long_lines(marks, write, data_in):
    values = np.random.default_rng(0).normal(size=(3, 300)).tolist()
    text = "\n".join(marks[0].join(map(repr, row)).replace(".", marks[1]) for row in values)
    assert data_in(write("table.csv", text), nn.Linear(300, 1)).inputs.tolist() == values


@pytest.fixture(params=["csv", "parquet"])
def table(request, tmp_path):
    def table(frame, **options):
        path = tmp_path / f"table.{request.param}"
        getattr(frame, f"to_{request.param}")(path, **options)
        return path

    return table


@pytest.mark.parametrize("labels", [[0, 1, 0], ["a b", "c", "d"]])
@pytest.mark.parametrize("target", ["Species", "species", "last", "-1"])
def test_target_leaves_the_labels_out(labels, target, table, data_in):
    frame = pd.DataFrame(ROWS, columns=list("abc"), index=[7, 2, 9]).assign(Species=labels)
    loaded = data_in(table(frame), target=target)
    assert loaded.inputs.tolist() == ROWS
    assert "'Species' left out" in loaded.data.note


def test_labels_are_never_fed_by_accident(table, data_in, refusal):
    path = table(pd.DataFrame(ROWS, columns=list("abc")).assign(label=[0, 1, 0]), index=False)
    message = refusal(data_in, path)
    assert "has 4 feature(s) a row" in message
    assert "takes 3;" in message
    assert "--target 'label'" in message
    assert "looks like labels" in refusal(data_in, path, nn.Linear(4, 2))
    assert data_in(path, nn.Linear(4, 2), target="none").inputs.shape == (3, 4)
    assert "one of 'a', 'b', 'c', 'label'" in refusal(data_in, path, target="lable")


def test_an_unnamed_column_like_labels_is_pointed_out(write, data_in):
    path = write("table.csv", "".join(f"{n}.5,0.{n + 1},{n % 2}\n" for n in range(20)))
    assert "column 3 was used as a feature" in data_in(path).data.note
    assert data_in(path, nn.Linear(2, 2), target="3").inputs[1].tolist() == [1.5, 0.2]


def test_whole_numbers_are_floats_unless_the_model_embeds_them(table, data_in):
    path = table(pd.DataFrame({"a": [1, 2], "b": [3, 4], "c": [True, False]}), index=False)
    floats, ids = data_in(path).inputs, data_in(path, nn.Embedding(5, 2)).inputs
    assert floats.is_floating_point()
    assert ids.dtype == torch.int64
    assert floats.tolist() == ids.tolist() == [[1, 3, 1], [2, 4, 0]]


def test_every_digit_of_a_float_is_kept(table, data_in):
    values = np.random.default_rng(0).normal(size=(50, 3))
    frame = pd.DataFrame(values, columns=list("abc"))
    assert data_in(table(frame)).inputs.tolist() == values.tolist()


def test_parquet_vectors_gaps_and_limits(tmp_path, data_in, refusal):
    path = tmp_path / "table.parquet"
    pd.DataFrame({"features": ROWS, "y": [0, 1, 0]}).to_parquet(path)
    assert data_in(path, target="y").inputs.tolist() == ROWS
    assert "tensor-elements" in refusal(data_in, path, limits=Limits(tensor_elements=5))
    pd.DataFrame([ROWS[0], [None] * 3], columns=list("abc")).to_parquet(path)
    assert "empty cell at row 2, column 'a'" in refusal(data_in, path)
