"""Labels load as people save them, or the message names the ambiguity."""

import unicodedata

import pytest

from foolscope import FoolscopeError
from foolscope.data.class_names import get_imagenet_labels
from foolscope.data.labels import read_label_candidates, read_label_sets, resolve_label

NAMES = ["a.jpg", "in/b.jpg", "c.jpg"]


def read_classes(directory, names, table=None, labels=None, encoding="utf-8"):
    paths = [directory / name for name in names]
    label_file = None
    if table is not None:
        label_file = directory / "labels.csv"
        label_file.write_bytes(table.format(root=directory, name=directory.name).encode(encoding))
    candidates = read_label_candidates(directory, paths, label_file)
    return [resolve_label(candidates[path], labels or get_imagenet_labels()) for path in paths]


def test_directories_name_classes_in_any_case_at_any_depth(tmp_path):
    expected = {
        "Koala/a.jpg": 105,
        "bison/2023/b.jpg": 347,
        "bison/12/c.jpg": 347,
        "207/d.jpg": 207,
        "07/d.jpg": 7,
        "val/n01882714/e.jpg": 105,
        "golden_retriever/f": 207,
        "misc/g": -1,
    }
    assert read_classes(tmp_path, expected) == list(expected.values())


def test_decomposed_accents_match_and_misspelt_class_takes_no_parent_label(tmp_path):
    names = [unicodedata.normalize("NFD", "café/a.jpg"), "dog/cats/a.jpg", "dog/dogs/a.jpg", "dog/outdoor/a.jpg"]
    assert read_classes(tmp_path, names, labels=["cat", "dog", "café"]) == [2, -1, 1, 1]


def test_numeric_labels_are_never_read_as_indices(tmp_path):
    assert read_classes(tmp_path, ["0/a", "1/a", "02/a", "3/a"], labels=["1", "2", "3"]) == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    "table",
    [
        "a.jpg,koala\nb.jpg,207",
        "\ufefffile;label\r\nA.JPG; Koala \r\n;\r\nin\\b.jpg;207.0\r\n",
        'My photos,,\n\nid,class,file\n1,"n01882714",a\n2,golden retriever,./in/b.jpg\n',
        "koala\ta.jpg\n207\tb.jpg\n",
        "filename,label,targeted_label\na.jpg,105,1\nb.jpg,207,2",
        "file,label,label_id\na.jpg,koala,105\nb.jpg,retriever,207",
        "filename,gt,target\na.jpg,105,1\nb.jpg,207,2",
        "filename,target\na.jpg,105\nb.jpg,207",
        ",filename,target\n0,a.jpg,105\n1,b.jpg,207",
        "ImageId,URL,x1,TrueLabel,TargetClass,Author\na,u,0.1,105,1,x\nb,v,0.2,207,2,y",
        "a.jpg 105\nb.jpg 207\n",
        "a.jpg koala\nb.jpg golden retriever\n",
        "{root}/a.jpg,105\n{root}/in/b.jpg,207",
        "C:\\data\\images\\a.jpg,105\n/mnt/images/in/b.jpg,207",
        "train/a.jpg,1\ntrain/c.jpg,1\n{name}/a.jpg,105\n{name}/in/b.jpg,207",
        "file,label,note\nabsent.jpg,1,x\na.jpg,105,x\nb.jpg,207,y",
        "absent.jpg,1\na.jpg,105\nb.jpg,207",
    ],
)
def test_label_file_is_read(tmp_path, table):
    assert read_classes(tmp_path, NAMES, table) == [105, 207, -1]


def test_utf_16_label_file_is_read(tmp_path):
    assert read_classes(tmp_path, NAMES, "a.jpg\tkoala\r\n", encoding="utf-16") == [105, -1, -1]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("x.jpg,1", "names none"),
        ("a.jpg", "none of classes"),
        ("a.jpg,1,2", "just one other"),
        ("a.jpg,1\na.jpg,2", "two different"),
        ("b.jpg,1", "any of 2"),
        ("file,label,class\na.jpg,1,2", r"\(label, class\) holds the true class"),
        ("file,species,target\na.jpg,1,2", r"\(species, target\) holds the true class"),
        ("file,TargetClass\na.jpg,1", r"\(TargetClass\) holds the true class"),
        pytest.param("a.jpg," + "x" * 200_000, "a field is longer", id="long field"),
    ],
)
def test_ambiguous_label_file_is_refused_with_cause(tmp_path, table, cause):
    with pytest.raises(FoolscopeError, match=cause):
        read_classes(tmp_path, ["a.jpg", "in/b.jpg", "out/b.jpg"], table)


@pytest.mark.parametrize(
    "table",
    [
        "file,tags\na.jpg,sky|tall tree\nc.jpg,",
        'file,labels\na.jpg,"sky, tall tree"\nc.jpg,',
        "a.jpg,sky\na.jpg,tall tree\nc.jpg,",
        "file,sky,sea,tall tree\na.jpg,1,0,1\nc.jpg,0,0,0",
    ],
)
def test_multi_label_file_is_read(tmp_path, table):
    (tmp_path / "labels.csv").write_text(table)
    paths = [tmp_path / name for name in NAMES]
    actual = read_label_sets(tmp_path, paths, tmp_path / "labels.csv", ["sky", "sea", "tall tree"])
    assert actual == {paths[0]: ["sky", "tall tree"], paths[2]: []}
