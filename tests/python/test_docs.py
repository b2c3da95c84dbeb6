"""The manual: its links resolve, its snippets run, and its commands parse."""

import ast
import importlib
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

import plait
from manual import BLOCK, ROOT
from plait import _context, cli
from plait.launch._plan import _job_variables
from ps.snippet_templates import TEMPLATES as TABLE_TEMPLATES
from ranks import Job
from snippet_templates import CPP_PRELUDE, Template
from snippet_templates import TEMPLATES as OTHER_TEMPLATES

TEMPLATES = TABLE_TEMPLATES | OTHER_TEMPLATES
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = {"", "cmake", "mermaid", "yaml"}


@dataclass(frozen=True)
class Snippet:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def template(self):
        templates = TEMPLATES.get((self.page, self.language), {})
        return next((templates[phrase] for phrase in templates if phrase in self.text), Template())

    @property
    def ranks(self):
        stated = re.search(r"plait run -n (\d+)", self.text)
        return int(stated[1]) if stated else self.template.ranks

    @property
    def program(self):
        before, indent, after = re.split(
            r"(?m)^( *)SNIPPET$", textwrap.dedent(self.template.program)
        )
        return before + textwrap.indent(self.text, indent) + after

    @property
    def file_name(self):
        """A snippet that opens with `# NAME.py` is a file, which another snippet runs."""
        heading = re.match(r"# (\w+\.py)\n", self.text)
        return heading and heading[1]


def snippets_of(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start()) + 1
        yield Snippet(page.name, line, block[1], textwrap.dedent(block[2]))


SNIPPETS = [snippet for page in PAGES for snippet in snippets_of(page)]
PYTHON, CPP, SHELL = (
    [snippet for snippet in SNIPPETS if snippet.language == language]
    for language in ("python", "cpp", "sh")
)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_no_snippet_is_left_out():
    assert {snippet.language for snippet in SNIPPETS} - NOT_RUN == {"python", "cpp", "sh"}
    for snippet in PYTHON:
        ast.parse(snippet.text, str(snippet))  # Covers snippets that are skipped here too.
        if snippet.file_name:
            started = f'"{snippet.file_name}"'
            assert any(started in other.text for other in PYTHON if other.page == snippet.page)


def test_each_template_fits_one_snippet():
    for (page, language), templates in TEMPLATES.items():
        texts = [s.text for s in SNIPPETS if (s.page, s.language) == (page, language)]
        for phrase in templates:
            assert sum(phrase in text for text in texts) == 1, f"{page}: {phrase}"


def run_on_ranks(snippet, main):
    with Job(snippet.ranks, **_job_variables(snippet.ranks), OMP_NUM_THREADS=1) as job:
        for rank in range(snippet.ranks):
            job.fork(rank, main, LOCAL_RANK=rank)
        job.wait(killed=snippet.template.killed)


def load_torch():
    """Imports once, for all forked ranks, what each would import at its first use of PyTorch."""
    pytest.importorskip("torch")
    plait.torch.build_adapter()
    for module in ("torch._dynamo", "plait.torch._backend", "plait.torch._pipeline"):
        importlib.import_module(module)


@pytest.mark.parametrize("snippet", [each for each in PYTHON if not each.file_name], ids=str)
def test_python_snippet_runs(snippet, tmp_path, monkeypatch, needs_packages):
    needs_packages(*snippet.template.needs)
    if "torch" in snippet.program:
        load_torch()
    monkeypatch.chdir(tmp_path)
    for other in PYTHON:
        if other.file_name and other.page == snippet.page:
            Path(other.file_name).write_text(other.program)
    Path("snippet.py").write_text(snippet.program)

    def main():
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        runpy.run_path("snippet.py", run_name="__main__")
        # A forked rank runs no exit handlers.
        if torch and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        _context._close_at_exit()

    run_on_ranks(snippet, main)


def library_header_folders():
    """Where pip has put {fmt} and nlohmann/json, as in cmake/dependencies.cmake.

    The simulator's snippet includes headers from src/, which need them.
    """
    names = ("cmeel.prefix/include", "nlohmann_json/include")
    folders = (Path(entry, name) for entry in sys.path for name in names)
    return [folder for folder in folders if folder.is_dir()]


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    """One program with all C++ snippets as functions. Its argument says which one to run."""
    includes, functions, calls = [], [], []
    for index, snippet in enumerate(CPP):
        lines = snippet.program.splitlines()
        includes += [line for line in lines if line.startswith("#include")]
        body = "\n".join(line for line in lines if not line.startswith("#include"))
        # An inline function that nobody calls is checked, but needs no library.
        functions.append(f'#line {snippet.line} "{snippet.page}"')
        functions.append(f"inline void snippet_{index}() {{\n{body}\n}}")
        if snippet.ranks:
            calls.append(f'if (argv[1] == std::string("{snippet}")) return snippet_{index}(), 0;')
    main = ["int main(int, char** argv) {", *calls, "return 1;", "}"]
    source = tmp_path_factory.mktemp("cpp") / "snippets.cc"
    source.write_text("\n".join([*includes, CPP_PRELUDE, *functions, *main]))
    program, library = source.with_suffix(""), plait.cmake_dir().parents[1]
    folders = (library.parent / "include", ROOT / "src", ROOT / "tests/cpp")
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", source, "-o", program]
    command += [f"-I{folder}" for folder in folders]
    command += [f"-isystem{folder}" for folder in library_header_folders()]
    subprocess.check_call([*command, f"-L{library}", f"-Wl,-rpath,{library}", "-lplait"])
    return program


@pytest.mark.parametrize("snippet", [each for each in CPP if each.ranks], ids=str)
def test_cpp_snippet_runs(snippet, cpp_program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_on_ranks(snippet, lambda: os.execv(cpp_program, [cpp_program, str(snippet)]))


def plait_commands():
    """The words after `plait`, in the shell snippets and in the examples' docstrings."""
    texts = [snippet.text for snippet in SHELL]
    for example in sorted(ROOT.glob("examples/*.py")):
        texts.append(ast.get_docstring(ast.parse(example.read_text())))
    for line in itertools.chain.from_iterable(map(str.splitlines, texts)):
        if command := re.search(r"(?:^|(?<!install) )plait (.*)", line):
            yield shlex.split(command[1].replace("-n $ranks", "-n 8"), comments=True)


@pytest.mark.parametrize("words", list(plait_commands()), ids=" ".join)
def test_command_parses(words, monkeypatch):
    for package, _ in cli._SUBCOMMANDS.values():
        monkeypatch.setattr(f"{package}.run", lambda args: 0)
    assert cli.main(words) == 0
    assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


def test_every_example_has_a_test():
    """Some test must contain the name of each example's file or folder, in quotes."""
    tests = "".join(path.read_text() for path in ROOT.glob("tests/python/**/test_*.py"))
    examples = [path.name for path in ROOT.glob("examples/[!._]*")]
    assert examples
    assert [name for name in examples if f'"{name}"' not in tests] == []
