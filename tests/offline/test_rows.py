import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marula.errors import UsageError
from marula.offline.rows import Rows
from marula.storage import Fetcher

CLEAN = [{"id": "1", "Prompt": "Hé, you"}, {"id": "2", "Prompt": "a;b"}]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Rows(str(folder / name), Fetcher(), ["prompt"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,Prompt\n1,"Hé, you"\n2,a;b'),
        ("a.CSV", '\ufeffid;Prompt\r\n1;Hé, you\r\n;\r\n\r\n2;"a;b"\r\n'),
        ("a.csv", 'sep=;\nExported today;;\n;;\n id ; Prompt ;\n1;Hé, you;\n2;"a;b";\n'),
        ("a.csv", 'id, "Prompt"\n1, "Hé, you"\n2, a;b'),
        ("a.tsv", "id\tPrompt\r1\tHé, you\r2\ta;b\r"),
        ("a.jsonl", "\ufeff\r\n" + "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in CLEAN)),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content):
    assert [(row.value, row.error) for row in read(tmp_path, name, content)] == [(row, None) for row in CLEAN]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv(tmp_path_factory, prompts, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    rows = read(tmp_path_factory.getbasetemp(), "any.csv", file.getvalue())
    assert [row.value["prompt"] for row in rows] == prompts


def test_a_cell_is_not_taken_for_the_header(tmp_path):
    rows = read(tmp_path, "a.csv", "text,kind\na,chat\nb,prompt\nc,chat")
    assert [row.value["text"] for row in rows] == ["a", "b", "c"]


def test_a_bad_row_has_its_line_and_the_others_are_read(tmp_path):
    rows = read(tmp_path, "a.jsonl", '"a"\n\n{"prompt": \n{"seed": 1e999}\n"b"')
    assert [(row.line, bool(row.error)) for row in rows] == [(1, False), (3, True), (4, True), (5, False)]
    rows = read(tmp_path, "a.csv", 'id,prompt\n1,"two\nlines"\n2,Hello, you\n3,c')
    assert [(row.line, bool(row.error)) for row in rows] == [(2, False), (4, True), (5, False)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK", "must end in"),
        ("a.txt", "é".encode("cp1252"), "not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.json", '[\n{"prompt": "a"}\n]', "not JSON Lines"),
        ("a.csv", "prompt,prompt\na,b", "two columns"),
        ("a.csv", 'prompt\na\n"never closed\nb\n', "line 3"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, name, content)
