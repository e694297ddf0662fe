"""Each label reaches its own sample, or the command says why not."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.cli.files import LABELS, X, write, write_identity, write_images

RIGHT = "(4 of 5)"
STEMS = ["e", "d", "c", "b", "a"]  # Sorted, they are in another order than the rows.
NUMBERS = ["2", "10", "9", "100", "1"]


def table(heading, pattern, ids=STEMS):
    rows = (
        pattern.format(id=name, label=label, row=row, row1=row + 1, other=(label + 1) % 3)
        for row, (name, label) in enumerate(zip(ids, LABELS, strict=True))
    )
    return "\n".join([heading, *rows]).lstrip("\n") + "\n"


@pytest.mark.parametrize(
    "text",
    [
        "0\n1\n2\n1\n2",
        '\ufeffRun 3\r\n\r\n"label"\r\n0,\r\n"1"\r\n 2 \r\n1.0\r\n# note\r\n2\r\n\r\n',
        table("", "{label:.18e}"),
        table("# the label of each digit", "{label}"),
        table("# label,other", "{label},{other}"),
        table(",label", "{row},{label}"),
        table("label,", "{label},{row}"),
        table("id,label", "{row1},{label},"),
        table("```csv\n,label", "{row},{label}") + "```",
        table(",0", "{row},{label}"),
        table("", "{row} {label}"),
        table('"","x"', '"{row1}",{label}'),
        table('"x"', '"{row1}" {label}'),
        table('"label" "fold"', '"{row1}" {label} {other}'),
        table('"x"', '"{row1}0" {label}'),
        table("label", "{row1} {label}"),
        table('"";"label";"weight"', '"{row1}";{label};0,5'),
        table("x,y,label", "{row},{other},{label}"),
        table("y,Class ID", "{other},{label}"),
        table("class,label", "kind {label},{label}"),
        table("note,label", '"two\nlines",{label}'),
        "id,label\n3,1\n0,0\n4,2\n2,2\n1,1\n",
        "Image_ID,label\n4,1\n1,0\n5,2\n3,2\n2,1\n",
    ],
)
def test_tables_for_an_array(command, text):
    write("labels.txt", text)
    assert RIGHT in command("run m.tflite --labels labels.txt x.npy")


@pytest.mark.parametrize(
    ("files", "text"),
    [
        (STEMS, table("id,label", "{id},{label}")),
        (STEMS, table("specimen,label", "{id},{label}")),
        (STEMS, table("", "{id} {label}")),
        (STEMS, table("", "{label},{id}.png")),
        (STEMS, table("Title", "{id}.png,{label}")),
        (STEMS, table("Title,,", "{id}.png,{label},")),
        (STEMS, table("file,x,y,label", "{id}.png,{row},{other},{label}")),
        (STEMS, table("file x y label", "{id}.png {row} {other} {label}")),
        (STEMS, table("file,y", "{id}.png,{label}")),
        (STEMS, table("mask,file,label", "{row}.png,{id}.png,{label}")),
        (STEMS, table(",0,1", "{row},{id}.png,{label}")),
        (STEMS, table("Unnamed: 0,file,digit", "{row},{id}.png,{label}")),
        (STEMS, table('"file" "label"', '"{row1}" "{id}.png" {label}')),
        (STEMS, table('"file" "label"', '"{row1}7" "{id}.png" {label}')),
        (STEMS, table('"x"', '"{id}.png" {label}')),
        (STEMS, table('"label"', '"{id}"\t{label}')),
        (STEMS, table("", "in/{id}.png,{label}")),
        (STEMS, table("", "../in/{id},{label}")),
        (STEMS, table("", "HERE/in/{id}.png,{label}")),
        (STEMS, table("", "C:\\data\\in\\{id}.png,{label}")),
        (STEMS, table("", "train/{id}.png,{other}\nin/{id}.png,{label}")),
        (STEMS, table("", "old/in/{id}.png,{other}\nHERE/in/{id}.png,{label}")),
        (NUMBERS, table("id,label", "{id},{label}", NUMBERS)),
        (NUMBERS, table("", "{id},{label}", NUMBERS)),
        ([n.zfill(4) for n in NUMBERS], table("id,label", "{id}.0,{label}", NUMBERS)),
        (list("43210"), table(",id,label", "{row},{id},{label}", "43210")),
        (list("43210"), ",label\n0,2\n1,1\n2,2\n3,1\n4,0"),
        (ids := ["a.1", "a.2", "a", "x/a", "y/x/a"], table("id,label", "{id},{label}", ids)),
        (ids := ["in/a", "a", "b", "c", "d"], table("", "{id}.png,{label}", ids)),
    ],
)
def test_tables_for_images(command, files, text):
    write_images("in", [f"{name}.png" for name in files])
    write("labels.csv", text.replace("HERE", os.getcwd()))
    assert RIGHT in command("run rgb.tflite in --labels labels.csv")


@pytest.mark.parametrize(
    ("source", "text", "message", "fix"),
    [
        ("in", table("file,class,label", "{id}.png,{other},{label}"), "which column", "label"),
        ("in", table("file,label,label", "{id}.png,{other},{label}"), "which column", "3"),
        ("in", table("file,label,gt", "{id}.png,{row},{label}"), "hold different classes", "gt"),
        ("in", table("file,x,y", "{id}.png,{label},{other}"), "which column", "x"),
        ("in", table("file,kind,fold", "{id}.png,{label},{other}"), "which column", "kind"),
        ("in", table("", "{id}.png,{other},{label}"), "which column", "3"),
        ("in", table("id,label", "img_{id},{label}"), "no label for 5 samples ('a.png'", None),
        ("in", table("file,label", ",{label}"), "no label for 5 samples", None),
        ("in", table("", "train/{id}.png,{label}"), "no sample for 'train/e.png'", None),
        ("in", table("", "{id}.png,{label}") + "a.png,0", "second, different class", None),
        ("in", table("file,label", "{id}.png,{other},{label}"), "has 3 cells, not 2", None),
        ("x.npy", ",label\n3,1\n0,0\n4,2\n2,2\n1,1\n", "row numbers that are out of order", None),
        ("x.npy", table("", "{id}.png,{label}"), "--id-column none", None),
        ("x.npy", table("0", "{label}"), "if its first line is a heading", None),
        ("x.npy", "1 0 0\n0 1 0\n0 0 1\n0 1 0\n0 0 1", "seems to hold one-hot rows", None),
        ("x.npy", ",0,1,2\n0,True,False,False\n1,False,True,False", "one-hot rows", None),
        ("x.npy", "0\n1\n2\n1_0\n2", "line 4 of labels.csv is '1_0'", None),
    ],
)
def test_ambiguous_tables_are_refused(command, source, text, message, fix):
    write_images("in", [f"{name}.png" for name in STEMS])
    write("labels.csv", text)
    line = f"run {'rgb' if source == 'in' else 'm'}.tflite {source} --labels labels.csv"
    assert message in command(line, 2)
    if fix:
        assert RIGHT in command(f"{line} --label-column {fix}")


@pytest.mark.parametrize(
    "heading",
    ["file,y,digit", "file,category,diagnosis", "file,target,class_id", "file,fold,number"],
)
def test_another_column_that_may_hold_the_classes_is_reported(command, heading):
    write_images("in", [f"{name}.png" for name in STEMS])
    write("labels.csv", table(heading, "{id}.png,0,{label}"))
    command(line := "run rgb.tflite in --labels labels.csv")
    assert "holds them, give --label-column 3" in command.warnings
    assert RIGHT in command(f"{line} --label-column 3")
    assert not command.warnings


def test_two_columns_that_number_the_samples_differently_are_refused(command):
    write("labels.csv", "index,id,label\n1,3,1\n4,0,0\n0,4,2\n2,2,2\n3,1,1\n")
    assert "in different orders" in command("run m.tflite x.npy --labels labels.csv", 2)
    assert RIGHT in command("run m.tflite x.npy --labels labels.csv --id-column id")


def test_the_id_column_can_be_chosen(command):
    write("labels.csv", ",label\n3,1\n0,0\n4,2\n2,2\n1,1\n")
    assert RIGHT in command("run m.tflite x.npy --labels labels.csv --id-column 1")
    assert "(1 of 5)" in command("run m.tflite x.npy --labels labels.csv --id-column none")
    write_images("in", [f"{name}.png" for name in STEMS])
    write("labels.csv", "a,b,label\ne,a,0\nd,b,1\nc,c,2\nb,d,1\na,e,2")
    assert "in different orders" in command("run rgb.tflite in --labels labels.csv", 2)
    assert RIGHT in command("run rgb.tflite in --labels labels.csv --id-column a")


@pytest.mark.parametrize("twins", [("a.png", "a.bmp"), ("x/a.png", "y/a.png")])
def test_one_row_never_labels_two_images(command, twins):
    write_images("in", [*twins, "b.png", "c.png", "d.png"])
    write("labels.csv", "a,0\nb,2\nc,1\nd,2")
    assert "line 1 of labels.csv fits both" in command("run rgb.tflite in --labels labels.csv", 2)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (table("file,label", "{id}.png,{label}", NUMBERS), ""),
        (table("", "{id},{label}", NUMBERS) + "7,1\nTotal,7", "2 rows of labels.csv not used"),
        (table("Batch,7\nfile,label", "{id},{label}", NUMBERS), "skipped 1 line above the table"),
        (table("", "/old/in/{id}.png,{label}", NUMBERS), "are matched by their ends"),
        ("2\n1\n1\n0\n2", "'100.png' comes before '2.png'"),
    ],
)
def test_what_is_passed_over_or_assumed_is_reported(command, text, warning):
    write_images("in", [f"{name}.png" for name in NUMBERS])
    write("labels.csv", text)
    assert RIGHT in command("run rgb.tflite in --labels labels.csv")
    assert warning in command.warnings
    assert bool(warning) == bool(command.warnings)


def test_ids_that_an_array_cannot_confirm_are_reported(command):
    write("labels.csv", table("id,label", "{id},{label}"))
    assert RIGHT in command("run m.tflite x.npy --labels labels.csv")
    assert "ids such as 'e'" in command.warnings


def test_numbers_that_may_be_ids_are_reported(command):
    write("labels.csv", "label,photo\n1,3\n0,0\n2,4\n2,2\n1,1\n")
    write_images("in", [f"img_{row}.png" for row in range(5)])
    for samples in ("m.tflite x.npy", "rgb.tflite in"):
        command(f"run {samples} --labels labels.csv")
        assert "if column 'photo' holds the samples' ids, give --id-column 2" in command.warnings
    assert RIGHT in command("run m.tflite x.npy --labels labels.csv --id-column 2")


def test_links_are_followed_and_skipped_files_reported(command):
    write_images(".", ["in/a/1.png", "in/a/2.JFIF", "away/3.png", "away/4.png", "in/c/5.png"])
    for link, target in {"b": "../away", "c/up": "..", "gone": "nowhere"}.items():
        Path("in", link).symlink_to(target)
    write("in/6.heic", "")
    write("in/.7.png", "")
    write("labels.csv", table("", "{row1},{label}"))
    assert RIGHT in command("run rgb.tflite in --labels labels.csv")
    for skipped in ("image): '6.heic'", "hidden): '.7.png'", "link): 'gone'", "holds it): 'c/up'"):
        assert skipped in command.warnings


def test_two_folders_with_different_names_are_reported(command):
    write_identity("two.tflite", (1, 1, 1, 3), (1, 1, 1, 3))
    write_images("left", [f"{name}.png" for name in "abcde"])
    write_images("right", [f"{name}.png" for name in "abdef"])
    command("run two.tflite left right")
    assert "'c.png' goes with 'd.png'" in command.warnings


WRONG = [1, 2, 0, 2, 0]


@pytest.mark.parametrize(
    ("arrays", "flags", "unused"),
    [
        ({"x": X, "y": LABELS}, "", ""),
        ({"X_test": X, "Y_test": np.c_[LABELS]}, "", ""),
        ({"x": X, "labels": [LABELS], "y": WRONG}, "", "'y'"),
        ({"input": X, "images": X[::-1], "label": LABELS}, "", "'images'"),
        (
            {"x_train": X, "y_train": WRONG, "x_test": X, "y_test": LABELS},
            "",
            "'x_train', 'y_train'",
        ),
        ({"train_images": X, "labels": WRONG, "train_labels": LABELS}, "", "'labels'"),
        ({"x_val": X, "y_val": LABELS, "y_test": WRONG}, "--key x_val --labels in.npz", "'y_test'"),
        ({"arr_0": X, "arr_1": LABELS}, "--key arr_0 --label-column arr_1", ""),
        ({"x": X, "labels": np.eye(3)[LABELS] * 0.7 + 0.1}, "", ""),
    ],
)
def test_the_members_of_an_archive(command, arrays, flags, unused):
    np.savez("in.npz", **arrays)
    assert RIGHT in command(f"run m.tflite in.npz {flags}")
    assert command.warnings.partition("not used: ")[2] == unused


def test_members_that_are_no_labels_are_reported(command):
    np.savez("in.npz", x=X, y=X / 2)
    assert "Accuracy" not in command("run m.tflite in.npz")
    assert "'y' in in.npz is not used as labels" in command.warnings
    np.savez("in.npz", x_train=X, y_test=LABELS)
    assert "Accuracy" not in command("run m.tflite in.npz")
    assert "not used: 'y_test'" in command.warnings
    with zipfile.ZipFile("in.npz", "a") as archive, pytest.warns(match="Duplicate"):
        archive.write("x.npy", "x_train.npy")
    assert "two arrays under one name" in command("run m.tflite in.npz", 2)


def test_names_in_an_archive_are_matched(command):
    write_images("in", names := [f"{name}.png" for name in STEMS])
    np.savez("labels.npz", labels=LABELS, filenames=names)
    assert RIGHT in command("run rgb.tflite in --labels labels.npz")
    np.savez("in.npz", x=X[::-1], names=names[::-1])
    write("labels.csv", table("id,label", "{id},{label}"))
    assert RIGHT in command("run m.tflite in.npz --labels labels.csv")


def test_pickled_labels_are_refused_by_name(command):
    np.save("labels.npy", np.array(LABELS, object))
    assert "pickled Python objects" in command("run m.tflite x.npy --labels labels.npy", 2)


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 1, 0], [np.nan, 0, 1], [7, 2, 0]])
def test_a_row_that_is_not_one_hot_is_refused(command, row):
    np.save("labels.npy", [*np.eye(3), row, [0, 0, 1]])
    assert "row 3 of labels.npy is not one-hot" in command(
        "run m.tflite x.npy --labels labels.npy", 2
    )
