"""The examples of word vectors and of matrix factorisation, and the files that they read."""

import re
import runpy

import numpy as np
import pytest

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


@pytest.fixture(scope="module")
def read_ratings():
    pytest.importorskip("torch")
    return runpy.run_path(str(EXAMPLES / "matrix_factorization.py"))["read_ratings"]


@pytest.mark.usefixtures("read_ratings")
def test_matrix_factorization_finds_planted_factors(tmp_path):
    random = np.random.default_rng(0)
    ratings = 3 + random.normal(size=(120, 2)) @ random.normal(size=(2, 80)) / 2
    path = tmp_path / "ratings.dat"
    path.write_text("".join(f"u{u}::m{i}::{r:.2f}::0\n" for (u, i), r in np.ndenumerate(ratings)))
    output = output_of("matrix_factorization.py", 3, path, "--servers", 1, "--lr", 0.2)
    assert "9600 ratings by 120 users of 80 items" in output
    baseline, *_, last = map(float, re.findall(r"RMSE ([\d.]+)", output))
    assert last < baseline / 3


ROWS = [(f"us\xe9r {n % 4}", ["007", "7", "a,b;c"][n % 3], n / 2) for n in range(12)]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", '{0},"{1}",{2}\n'),
        ("\ufeffuserId,movieId,rating,timestamp\r\n", '{0}, "{1}", {2},9\r\n\r\n'),
        ("a\tb\tc\r", "{0}\t{1}\t{2}\r"),
        ('"User-ID";"ISBN";"Book-Rating"\n', '"{0}";"{1}";{3}\n;;\n'),
        ("", "{0}::{1}::{2}::9\n"),
        (",rating,item,user\n", '1,{2},"{1}",{0}\n'),
    ],
)
def test_spellings_of_a_ratings_file(read_ratings, tmp_path, header, line):
    text = header + "".join(line.format(*row, str(row[2]).replace(".", ",")) for row in ROWS)
    (tmp_path / "file").write_bytes(text.encode())
    users, items, ratings = read_ratings(tmp_path / "file", "utf-8")
    assert ratings.tolist() == [row[2] for row in ROWS]
    assert users.tolist() == users[:4].tolist() * 3
    assert items.tolist() == items[:3].tolist() * 4
    assert (len(users.unique()), len(items.unique())) == (4, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has 0 ratings"),
        (b"My ratings\nuser,item,rating\n", "line 1 has 1 columns, not user, item and rating"),
        (b"1,2,3\n1,2,good\n", "line 2: the rating 'good'"),
        (b"1,2,nan\n", "line 1: the rating 'nan'"),
        (b"1;2;3\n1;2;1,234\n", "line 2: the rating '1,234'"),
        (b"1,2,3\n1,2,4,5\n", "line 2 has 4 columns, not 3"),
        (b"1,,3\n", "line 1 lacks"),
        (b"a,b,time,rating\n", "name the columns"),
        (b"caf\xe9,2,3\n", "--encoding"),
    ],
)
def test_a_wrong_ratings_file_is_refused(read_ratings, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_ratings(tmp_path / "file", "utf-8")
