"""Files as people save them give the clean file's posts, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polarkit.data.ids import Occurrences
from polarkit.data.in_memory import posts_from_texts, with_languages
from polarkit.data.languages import normalise
from polarkit.data.sources import read_posts, stream_posts
from polarkit.data.writer import table_writer
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.tasks import custom_task

TASK = custom_task(("toxic",))
HEADER = ["id", "lang", "text", "toxic"]
ROWS = [
    ["007", "eng", "NA", "1"],
    ["7", "spa", "null", "0"],
    ["1234567890123456789", "eng", "123", "0.25"],
    ["d", "spa", 'Café, "con" leche; sí\ny más', ""],
    ["e", "eng", "", "1"],
]


def delimited(rows=(HEADER, *ROWS), **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows(rows)
    return out.getvalue()


def save(folder, content, name="posts.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def streamed(source, columns=None, **options):
    return [posts for posts, _ in stream_posts(source, TASK, columns or ReadOptions(), **options)]


def assert_clean(posts):
    assert [posts.ids.tolist(), posts.langs.tolist(), posts.texts.tolist()] == [[r[i] for r in ROWS] for i in range(3)]
    np.testing.assert_array_equal(posts.soft[:, 0], [1, 0, 0.25, np.nan, 1])
    np.testing.assert_array_equal(posts.gold[:, 0], [1, 0, 0, np.nan, 1])


RECORDS = [dict(zip(HEADER, row, strict=True)) | {"toxic": float(row[3]) if row[3] else None} for row in ROWS]
VARIANTS = {
    "clean.csv": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + delimited(delimiter=";").replace("0.25", "0,25"),
    "tabs.tsv": delimited(delimiter="\t"),
    "unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "header.CSV": delimited([[" ID", "Language ", " Text ", "TOXIC"], *ROWS]),
    "title.csv": delimited([["Export of 1 May, all text"], ["Language", "mixed"], [], HEADER, *ROWS]),
    "gaps.csv": delimited([HEADER, [], ROWS[0], ["", "", " ", ""], *ROWS[1:], []]),
    "margins.csv": delimited([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "codes.csv": delimited().replace("eng", "EN").replace("spa", "es-MX"),
    "words.csv": delimited().replace(",1\n", ",Yes\n").replace(",0\n", ",FALSE\n"),
    "packed.csv.gz": gzip.compress(delimited().encode(), mtime=0),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).replace('"1234567890123456789"', "1234567890123456789"),
    "array.json": json.dumps(RECORDS, indent=1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_saved_variants_give_the_clean_result(tmp_path, name):
    assert_clean(read_posts(save(tmp_path, VARIANTS[name], name), TASK, ReadOptions()))


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "posts.parquet")
    assert_clean(read_posts(str(tmp_path / "posts.parquet"), TASK, ReadOptions()))


def test_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Posts")
    for row in [["Export"], [], HEADER, *(list(record.values()) for record in RECORDS)]:
        sheet.append(row)
    sheet["A5"], sheet["C6"] = 7, 123
    path = str(tmp_path / "posts.xlsx")
    book.save(path)
    assert_clean(read_posts(path, TASK, ReadOptions()))

    book.copy_worksheet(sheet)["A6"] = 1234567890123456789
    book.save(path)
    with pytest.raises(UserError, match=r"Posts, Posts Copy. Pass --sheet"):
        read_posts(path, TASK, ReadOptions())
    with pytest.raises(UserError, match=r"row 6, column 'id'.*lost digits"):
        read_posts(path, TASK, ReadOptions(sheet="Posts Copy"))


def test_a_code_page_is_asked_for(tmp_path):
    path = save(tmp_path, delimited().encode("cp1252"))
    with pytest.raises(UserError, match=r"line 5 .*--encoding"):
        read_posts(path, TASK, ReadOptions())
    assert_clean(read_posts(path, TASK, ReadOptions(encoding="windows-1252")))
    with pytest.raises(UserError, match="--encoding klingon is not known"):
        read_posts(path, TASK, ReadOptions(encoding="klingon"))


REFUSED = [
    ("a.csv", 'id,text\n1,"two\nlines"\n2,"open\n3,fine\n', "line 4 has an unclosed quote"),
    ("a.csv", 'id,text\n1,"open\n2,"closed"\n', "line 2 has an unclosed quote"),
    ("a.tsv", 'id\ttext\n1\t"open\n2\tis 6"\n', "line 2 has an unclosed quote.*--literal_quotes"),
    ("a.csv", "id,text\n1,hello, world\n", "line 2 has 3 cells"),
    ("a.csv", "id,text,toxic\n1,broken\nline,0\n", "line 2 has 2 cells"),
    ("a.csv", "id,text\n1,a\nid,text\n", "line 3 repeats the header"),
    ("a.csv", "id,text,text\n1,a,b\n", "2 columns named 'text'"),
    ("a.csv", "id,comment,body\n1,a,b\n", "any of: comment, body.*--text_column"),
    ("a.csv", "first post\ncomment\nlast post\n", "no column 'text'.*header row"),
    ("a.csv", "id,text\n1,a\n1,b\n", "line 3, column 'id': duplicate id '1'"),
    ("a.csv", "id,text\n1.23457E+18,a\n", "line 2.*lost digits"),
    ("a.csv", "text,toxic\na,1\nb,2\n", "line 3, column 'toxic': '2' is not a label"),
    ("a.csv", "id,text\n", "no rows"),
    ("a.csv", "", "is empty"),
    ("a.csv", "id,text\n1,a\n".encode("utf-16-le"), "--encoding utf-16-le"),
    ("a.csv", "id,text\n1," + "a" * 1_000_001, "line 2.*limit of 1,000,000"),
    ("a.txt", "fine\n" + "a" * 1_000_001, "line 2.*limit of 1,000,000"),
    ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n7\n', "line 2 is not a JSON object"),
    ("a.parquet", "text\na\n", "not a readable Parquet file"),
    ("a.xlsx", "text\na\n", "not a readable workbook"),
    ("a.docx", "text\na\n", "not in a format"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_posts(save(tmp_path, content, name), TASK, ReadOptions())


def test_literal_quotes_and_single_columns(tmp_path):
    path = save(tmp_path, 'id\ttext\n1\t"Go" he said\n', "a.tsv")
    assert read_posts(path, TASK, ReadOptions(literal_quotes=True)).texts.tolist() == ['"Go" he said']
    path = save(tmp_path, 'text\nyes, really\ntext\n"a\nb"\n')
    assert read_posts(path, TASK, ReadOptions()).texts.tolist() == ["yes, really", "text", "a\nb"]


def test_a_column_found_by_another_name_is_announced(tmp_path, caplog):
    posts = read_posts(save(tmp_path, "tweet_id,Tweet,user_id\n5,hello,9\n"), TASK, ReadOptions())
    assert (posts.ids[0], posts.texts[0], posts.langs[0]) == ("5", "hello", "und")
    assert "'Tweet'" in caplog.text and "'tweet_id'" in caplog.text


def test_language_codes_and_file_names(tmp_path):
    spelt = ["en", "EN", "en_GB", "English", "ar", "zh-CN", "fa", "sw", "or", "ne", "pa", "my", "km", "ger", "fr", " "]
    assert " ".join(map(normalise, spelt)) == "eng eng eng eng arb zho fas swa ori nep pan mya khm deu fra und"
    for name in ("fr.csv", "my.csv", "new.csv", "pred_spa.csv"):
        save(tmp_path, "text\na\n", name)
    assert read_posts(str(tmp_path), TASK, ReadOptions()).langs.tolist() == ["fra", "mya", "und", "spa"]
    assert read_posts(str(tmp_path / "my.csv"), TASK, ReadOptions()).langs.tolist() == ["und"]
    assert with_languages(posts_from_texts(["a", None]), "DE", "").langs.tolist() == ["deu", "deu"]


def test_prediction_keeps_every_row(tmp_path, caplog):
    long = "word " * 10_000
    path = save(tmp_path, f"id,text,toxic\n1,a,1\n1,b,maybe\n,c,0\n,,\n2,,\n3,{long},\n")
    (posts,) = streamed(path)
    assert posts.texts.tolist() == ["a", "b", "c", "", long]
    assert posts.ids.tolist() == ["1", "1", posts_from_texts("c").ids[0], "2", "3"]
    np.testing.assert_array_equal(posts.gold[:, 0], [1, np.nan, 0, np.nan, np.nan])
    assert "duplicate id" in caplog.text and "'maybe'" in caplog.text
    with pytest.raises(UserError, match=r"line 3.*duplicate id"):
        streamed(path, unique_ids=True, rows_per_chunk=1)


def test_a_stray_split_name_does_not_hide_a_folder_s_other_files(tmp_path):
    for name in ("monday.csv", "a_test.csv"):
        save(tmp_path, "text\na\n", name)
    with pytest.raises(UserError, match=r"a_test.csv, monday.csv"):
        streamed(str(tmp_path))


@pytest.mark.parametrize(
    ("piped", "texts"),
    [
        ('Hello, text, world\r\n\n"open\ntext\na\u2028b', ["Hello, text, world", '"open', "text", "a\u2028b"]),
        ("id,text\n1,a\n", ["a"]),
        ('{"text": "cut \\ud83d"}\n{"other": 1}\n', ["cut ?", ""]),
    ],
)
def test_standard_input(monkeypatch, piped, texts):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    assert streamed("-")[0].texts.tolist() == texts


@pytest.mark.parametrize("seed", range(20))
def test_random_texts_survive_any_dialect_and_chunk_size(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", "é", "字", '"', ",", ";", "|", "\n", " ", "\\", "text", "id", "\u2028", "😀"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(60)]
    content = delimited([["Text", "n"], *([t, n] for n, t in enumerate(texts))], delimiter=rng.choice(",;\t|"))
    path = save(tmp_path, content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    chunks = list(stream_posts(path, TASK, ReadOptions(), ["n"], rows_per_chunk=rng.randint(1, 20)))
    assert [text for posts, _ in chunks for text in posts.texts] == texts
    assert [int(n) for _, kept in chunks for n in kept["n"].to_pylist()] == list(range(60))
    ids = [name for posts, _ in chunks for name in posts.ids]
    assert ids == posts_from_texts(texts).ids.tolist() and len(set(ids)) == 60


def test_occurrences_equal_a_counter():
    rng, seen, counter = np.random.default_rng(0), Occurrences(), Counter()
    for size in rng.integers(0, 50, 100):
        chunk = rng.integers(0, 300, size).astype(np.uint64)
        for value, count in zip(chunk, seen.earlier(chunk), strict=True):
            assert counter[value] == count
            counter[value] += 1


def test_streaming_holds_no_rows(tmp_path):
    def peak(rows):
        path = save(tmp_path, "text\n" + "".join(f"{n} {'x' * 500}\n" for n in range(rows)))
        tracemalloc.start()
        assert sum(len(posts) for posts, _ in stream_posts(path, TASK, ReadOptions(), rows_per_chunk=500)) == rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40_000) < 1.2 * peak(10_000)


FORMULAS = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1"]


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "parquet"])
def test_written_tables_join_back(tmp_path, extension):
    ids = [*FORMULAS[:4], "007", "7", "-5", 'a,"b"\nc']
    table = pa.table({"id": ids, "prob_toxic": np.full(8, 0.3, np.float32), "toxic": np.ones(8, np.int8)})
    path = tmp_path / f"out.{extension}"
    with table_writer(path) as write:
        write(table[:3])
        write(table[3:])
    posts = read_posts(str(path), TASK, ReadOptions(text_column="body", id_column="key"), need_text=False)
    assert posts.ids.tolist() == ids and (posts.gold == 1).all()


def test_formulas_stay_text(capsys):
    with table_writer(None) as write:
        write(pa.table({"=note": [*FORMULAS, "-5", "a=b"], "tags": pa.array(["=x"] * 8).dictionary_encode()}))
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["'=note", "tags"]
    assert rows == [[cell, "'=x"] for cell in [*(f"'{formula}" for formula in FORMULAS), "-5", "a=b"]]


def test_kept_columns_keep_their_types(tmp_path):
    records = [{"text": "a", "likes": 3, "tags": ["x"]}, {"text": "b", "likes": None, "tags": []}]
    path = save(tmp_path, "\n".join(map(json.dumps, records)), "in.jsonl")
    with table_writer(tmp_path / "out.jsonl") as write:
        for _, kept in stream_posts(path, TASK, ReadOptions(), list(records[0])):
            write(kept)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == records


def test_output_is_whole_or_absent_and_never_an_input(tmp_path):
    old = tmp_path / "old.csv"
    old.write_text("precious")
    with pytest.raises(KeyboardInterrupt), table_writer(old) as write:
        write(pa.table({"id": ["1"]}))
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [old]
    (tmp_path / "link.csv").symlink_to(old)
    for source in (old, tmp_path / "link.csv", tmp_path):
        with pytest.raises(UserError, match="would replace the input"), table_writer(old, [str(source)]):
            pass
    with pytest.raises(UserError, match=r".parquet"), table_writer(tmp_path / "out.xlsx"):
        pass
    assert old.read_text() == "precious"
