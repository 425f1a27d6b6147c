"""The C ABI. The record of a header is a C file that compiles and links only while it is kept."""

import copy
import re
import subprocess
import tempfile
from pathlib import Path

from pycparser import CParser, c_ast
from pycparser.c_generator import CGenerator

from support import native

from .compiler import complaints

spell = CGenerator().visit

# The parser need only know that these name types. The system's headers are beyond it.
STANDARD_TYPES = ["size_t", *(f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64))]

# The last enumerator of TransformerEngine's enums counts the others, and grows with them.
COUNT = re.compile(r"kNVTE\w*Num[A-Z]")


def record(release, folder):
    for header in sorted((release.package / "include/mxcast").glob("*.h")):
        lines = [f"#include <mxcast/{header.name}>", '#include "same.h"', ""]
        macros = re.findall(r"^#define (\w+) (.+)", header.read_text(), re.MULTILINE)
        lines += [f"SAME_VALUE({name}, {value});" for name, value in macros]
        for node in declarations(header):
            lines += assertions(node)
        (folder / f"{header.stem}.c").write_text("\n".join([*lines, ""]))


def breaks(folder):
    with tempfile.TemporaryDirectory() as scratch:
        return complaints(
            *("cc", "-std=c11", "-shared", "-fPIC", "-Wl,--no-undefined", "-o", f"{scratch}/so"),
            *("-I", Path(__file__).parent, *sorted(folder.glob("*.c"))),
            *native.config("--cflags", "--libs"),
        )


def declarations(header):
    """Those of the header itself, without those of the headers that it includes."""
    with tempfile.TemporaryDirectory() as system:
        for name in "stddef.h", "stdint.h":
            Path(system, name).write_text("".join(f"typedef int {t};" for t in STANDARD_TYPES))
        code = subprocess.check_output(["cc", "-E", "-nostdinc", "-I", system, header], text=True)
    return [node for node in CParser().parse(code).ext if node.coord.file == str(header)]


def assertions(node):
    if isinstance(node.type, c_ast.FuncDecl):
        return [f"SAME_FUNCTION({node.name}, {type_of(node)});"]
    body = node.type.type
    if isinstance(body, c_ast.Enum):
        constants = [each for each in body.values.enumerators if not COUNT.match(each.name)]
        values = [f"SAME_VALUE({each.name}, {spell(each.value)});" for each in constants]
        return [f"SAME_TYPE({node.name}, enum {body.name});", *values]
    if isinstance(body, c_ast.Struct):
        fields = " ".join(f"{spell(field)};" for field in body.decls)
        return [
            f"struct released_{node.name} {{ {fields} }};",
            f"SAME_SIZE({node.name});",
            *(f"SAME_FIELD({node.name}, {field.name});" for field in body.decls),
        ]
    return [f"SAME_TYPE({node.name}, {type_of(node)});"]


def type_of(node):
    """A declaration with its name left out."""
    declarator = innermost = copy.deepcopy(node.type)
    while not isinstance(innermost, c_ast.TypeDecl):
        innermost = innermost.type
    innermost.declname = None
    return spell(c_ast.Typename(None, [], None, declarator))
