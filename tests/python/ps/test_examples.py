"""The examples of word vectors and of matrix factorisation, and the files that they read."""

import re
import runpy

import numpy as np
import pytest

import plait.ps
from example_jobs import EXAMPLES, run_example


def output_of(name, size, *arguments):
    return "".join(run_example(name, size, *arguments))


def test_word_vectors_put_words_of_one_topic_together(tmp_path):
    topics = [
        [stem + end for end in "abcdefg"] for stem in ("caf\xe9", "\u043a\u043e\u0442", "sea")
    ]
    random = np.random.default_rng(0)
    lines = (", ".join(random.choice(topics[line % 3], 400)).title() for line in range(30))
    path = tmp_path / "text.txt"
    path.write_text("\r\n".join(lines), "utf-8-sig")
    queries = [topic[0] for topic in topics]
    output = output_of(
        "word_vectors.py", 3, "--servers", 1, "--text", path, "--words", "absent", *queries
    )
    assert "21 words, from a text of 12000" in output
    assert "absent: is not in the text" in output
    for topic in topics:
        assert sorted(re.search(f"^{topic[0]}: (.*)", output, re.M)[1].split()) == topic[1:]


def test_word_vectors_run_alone_on_the_builtin_text():
    output = output_of("word_vectors.py", 1, "--epochs", 1)
    assert re.search(r"^object: (\w+ ){5}\w+$", output, re.M)


@pytest.fixture
def read_ratings(needs_packages, tmp_path):
    """Reads text or bytes as a ratings file. The keywords are the example's options."""
    pytest.importorskip("torch")
    needs_packages("clevercsv")
    read = runpy.run_path(str(EXAMPLES / "matrix_factorization.py"))["read_ratings"]

    def read_content(content, encoding="utf-8-sig", separator=None, **choices):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return read(path, encoding, separator, choices)

    return read_content


@pytest.mark.usefixtures("read_ratings")
def test_matrix_factorization_finds_planted_factors(tmp_path):
    random = np.random.default_rng(0)
    ratings = 3 + random.normal(size=(120, 2)) @ random.normal(size=(2, 80)) / 2
    path = tmp_path / "ratings.dat"
    path.write_text("".join(f"u{u}::m{i}::{r:.2f}::0\n" for (u, i), r in np.ndenumerate(ratings)))
    output = output_of("matrix_factorization.py", 3, path, "--servers", 1, "--lr", 0.2)
    assert "user is column 1, item is column 2, rating is column 3" in output
    assert "9600 ratings by 120 users of 80 items" in output
    baseline, *_, last = map(float, re.findall(r"RMSE ([\d.]+)", output))
    assert last < baseline / 3


ROWS = [(f"us\xe9r {n % 4}", ["007", "7", "a,b;c"][n % 3], n / 2) for n in range(12)]


def text_of(header, line):
    return header + "".join(line.format(*row, str(row[2]).replace(".", ",")) for row in ROWS)


def assert_holds_rows(read):
    assert read.values.tolist() == [row[2] for row in ROWS]
    assert read.users.tolist() == plait.ps.hash_keys([row[0] for row in ROWS]).tolist()
    assert read.items.tolist() == read.items[:3].tolist() * 4
    assert len(read.items.unique()) == 3


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", '{0},"{1}",{2}\n'),
        ("\ufeffuserId,movieId,rating,timestamp\r\n", '{0}, "{1}", {2},9\r\n\r\n'),
        ("a\tb\tc\r", "{0}\t{1}\t{2}\r"),
        ('"User-ID";"ISBN";"Book-Rating"\n', '"{0}";"{1}";{3}\n;;\n'),
        ("", "{0}::{1}::{2}::9\n"),
        (",rating,item,user\n", '1,{2},"{1}",{0}\n'),
        ("user,artist,plays\n", '{0},"{1}",{2}\n'),
        ("user_age,user_id,item_category,item_id,rating\n", '30,{0},9,"{1}",{2}\n'),
        ("user item rating\n", '"{0}" "{1}" {2}\n'),
        ("My ratings,,\nExported,2024,\n\nuser,item,rating\n", '{0},"{1}",{2}\n'),
        ("My ratings\n", '{0},"{1}",{2}\n'),
        ("# Made by hand, at home, in 2024\n", '{0},"{1}",{2}\n#more\n'),
        ("# rating,item,user\n", '{2},"{1}",{0}\n'),
        ("sep=;\nuser;item;rating\n", '{0};"{1}";{3}\n'),
        ("", '{0},"#{1}",{2}\n'),
    ],
)
def test_spellings_of_a_ratings_file(read_ratings, header, line):
    assert_holds_rows(read_ratings(text_of(header, line)))


def test_options_name_the_columns_and_the_encoding(read_ratings):
    text = text_of("when,what,who,liking\n", '5,"{1}",{0},{2}\n')
    read = read_ratings(text, "utf-16", user="who", item="2", rating="Liking")
    assert_holds_rows(read)
    assert read.columns == (
        "item is column 2 ('what'), user is column 3 ('who'), rating is column 4 ('liking')"
    )
    assert_holds_rows(read_ratings(text_of("", "{0}::{1}::9::{2}\n"), rating="4"))
    with pytest.raises(SystemExit, match="no column holds the user"):
        read_ratings(text, user="whom", item="2", rating="4")


def test_the_numbers_with_which_pandas_heads_columns_are_no_rating(read_ratings):
    assert read_ratings("0,1,2\n" + "7,8,3\n" * 12).values.tolist() == [3] * 12


def test_quotes_that_start_far_down_need_the_separator(read_ratings):
    text = "1,2,3\n" * 5000 + '1,"a,b",4\n'
    with pytest.raises(SystemExit, match=r"row 5001 has 4 cells.*give --separator"):
        read_ratings(text)
    assert read_ratings(text, separator=",").values[-1] == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has no "),
        (b"My ratings\nuser,item,rating\n", "it has 0 ratings"),
        (b"1,2,3\n1,2,good\n", "row 2: the rating 'good'"),
        (b"1,2,nan\n", "row 1: the rating 'nan'"),
        (b"1;2;3\n1;2;1,234\n", "row 2: the rating '1,234'"),
        (b"1,2,3\n1,2,4,5\n", "row 2 has 4 cells, not 3"),
        (b"1,2,3\n1,,3\n", "row 2 lacks"),
        (b"1,,3,4\n" + b"1,2,3,4\n" * 12, "row 1 lacks"),
        (b"a,b,time,rating\n", "no column holds the user; give --user"),
        (b"user_id,item_id,timestamp\n1,2,3\n", "no column holds the rating"),
        (b"user_age,user_name,item,rating\n", "several columns could hold the user"),
        (b"1,2,978300760\n" * 12, "the ratings look like times"),
        (b"id,u,i,r\n" + b"".join(b"%d,1,2,3\n" % n for n in range(12)), "no user comes twice"),
        (b"1::m:2::3\n" * 12, "an id holds a part of the separator"),
        (b"caf\xe9,2,3\n", "--encoding"),
    ],
)
def test_a_wrong_ratings_file_is_refused(read_ratings, content, message):
    with pytest.raises(SystemExit, match=message):
        read_ratings(content)
