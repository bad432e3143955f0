"""Runs the examples of one page of the manual, in order, in the current folder.

python manual.py PAGE

Python blocks share their variables. What a page shows is checked, with `...` for any text:
- the comment after a `print`, unless it is plain words in lower case;
- a `text` or unlabelled block that comes straight after an example, as lines that it must print.
"""

import ast
import contextlib
import io
import re
import subprocess
import sys
import textwrap
import tokenize
from pathlib import Path
from typing import NamedTuple

_FENCED = r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```\n"
_EXCUSE = re.compile(r"<!-- not run: \S.*-->\s*\Z")
_PROSE = re.compile(r"[a-z]+([ ,'][A-Za-z ,';-]*)?")
_MAY_FAIL = re.compile(r"(\S) +#.*\b(?:exits?(?: with)?|status) ([1-9])\b.*")
_LANGUAGES = {"python": "python", "py": "python", "sh": "sh", "bash": "sh", "shell": "sh"}


class Example(NamedTuple):
    language: str
    code: str
    line: int
    shown: str = ""


def examples(text):
    found, end, follows_example = [], 0, False
    for block in re.finditer(_FENCED, text + "\n", re.MULTILINE | re.DOTALL):
        before, end = text[end : block.start()], block.end()
        language, code = _LANGUAGES.get(block["language"]), textwrap.dedent(block["code"])
        if follows_example and not before.strip() and block["language"] in ("", "text"):
            found[-1] = found[-1]._replace(shown=code)
        if follows_example := bool(language) and not _EXCUSE.search(before):
            found.append(Example(language, code, text.count("\n", 0, block.start("code")) + 1))
    return found


def _pattern(shown):
    return ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))


def _run_python(example, page, variables):
    source = "\n" * (example.line - 1) + example.code
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {t.start[0]: t.string[1:].strip() for t in tokens if t.type == tokenize.COMMENT}
    output = ""
    for statement in ast.parse(source, page).body:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(ast.Module([statement], []), page, "exec"), variables)
        output += (text := printed.getvalue())
        shown = comments.get(statement.end_lineno)
        if shown and ast.unparse(statement).startswith("print(") and not _PROSE.fullmatch(shown):
            is_shown = re.fullmatch(_pattern(shown), " ".join(text.split()))
            assert is_shown, f"{page}:{statement.lineno} shows {shown!r}, but prints {text!r}"
    return output


def _run_shell(example, page):
    """A command may fail only if its comment gives the status, as in `# exits 1`."""
    code = _MAY_FAIL.sub(r"\1 || test $? = \2", example.code)
    commands = 'python() { "$0" "$@"; }; tensorweld() { python -m tensorweld "$@"; }\n'
    done = subprocess.run(
        ["bash", "-e", "-c", commands + code, sys.executable],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    output = done.stdout.decode(errors="replace")
    assert not done.returncode, f"{page}:{example.line} fails:\n{output[-3000:]}"
    return output


def run(page):
    variables = {"__name__": "__main__"}
    for example in examples(Path(page).read_text(encoding="utf-8")):
        is_python = example.language == "python"
        output = _run_python(example, page, variables) if is_python else _run_shell(example, page)
        lines = (" ".join(line.split()) for line in output.splitlines())
        for shown in example.shown.splitlines():
            is_shown = not shown.strip(" .") or any(re.fullmatch(_pattern(shown), x) for x in lines)
            assert is_shown, f"{page}:{example.line} shows {shown!r}, but prints:\n{output[-3000:]}"


if __name__ == "__main__":
    run(sys.argv[1])
