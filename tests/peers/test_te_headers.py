"""Programs that were compiled against TransformerEngine's own headers run on libmxcast."""

import re
from importlib import metadata

import pytest

from support import native

OF_CASTS = ["transformer_engine", "cast", "activation", "swizzle", "hadamard_transform", "recipe"]
HEADERS = [*OF_CASTS, "multi_tensor", "normalization"]
IN_NO_HEADER = {
    "nvte_set_cutedsl_backend",
    "nvte_set_cutedsl_quant_backend",
    "nvte_is_cutedsl_backend_built",
}


def installed(distribution, path):
    return metadata.distribution(distribution).locate_file(path)


TE_INCLUDE = installed("transformer-engine-cu13", "transformer_engine/common/include")
CUDA_INCLUDES = [
    installed(f"nvidia-cuda-{name}", "nvidia/cu13/include") for name in ("runtime", "crt")
]
SEARCH_PATH = [f"-isystem{folder}" for folder in (TE_INCLUDE, *CUDA_INCLUDES)]

# With these first, the types are TE's, and a function that mxcast declares otherwise is an error.
THEIRS_FIRST = [*SEARCH_PATH, *(f"-includetransformer_engine/{name}.h" for name in HEADERS)]


def header(name):
    return (TE_INCLUDE / f"transformer_engine/{name}.h").read_text()


def functions(text):
    return set(re.findall(r"\b(nvte_\w+)\(", text))


def exported():
    return {name for name in native.exported_functions() if name.startswith("nvte_")}


@pytest.mark.parametrize(("source", "case"), native.cases(*native.PORTABLE))
def test_cpp(source, case):
    program = native.build(source, *THEIRS_FIRST, *native.config("--cflags", "--libs"))
    native.run(program, case, MXCAST_TEST_DEVICE="cpu")


def test_a_program_without_our_headers_casts_and_catches():
    program = native.build("examples/transformer_engine.cc", *SEARCH_PATH, *native.config("--libs"))
    cast, refusal = native.run(program).splitlines()
    assert cast == "scale 77, data 78 F0 6A"
    assert refusal.startswith("refused: nvte_quantize_v2: stochastic rounding")


def test_all_that_the_wrapper_classes_call_is_exported():
    _, wrappers = header("transformer_engine").split("namespace transformer_engine {")
    assert len(functions(wrappers)) == 35
    assert functions(wrappers) <= exported()


def test_every_exported_function_is_one_of_theirs():
    assert exported() - functions("".join(map(header, HEADERS))) == IN_NO_HEADER


def test_our_constants_and_layouts_are_theirs(tmp_path):
    ours = (native.folder("--includedir") / "mxcast/types.h").read_text()
    constants = re.findall(r"^ +(k?NVTE\w+) = \d+", ours, re.MULTILINE)
    assert len(constants) == ours.count(" = ") - ours.count("MAX_SIZE = ")
    fields = {
        "NVTEShape": ["data", "ndim"],
        "NVTEBasicTensor": ["data_ptr", "dtype", "shape"],
        "NVTETensorPack": ["tensors", "size"],
    }
    values = [*constants, *(f"sizeof({name})" for name in re.findall(r"\} (NVTE\w+);", ours))]
    values += [f"offsetof({name}, {field})" for name in fields for field in fields[name]]
    lines = "".join(f'printf("{value} %d\\n", int({value}));' for value in values)
    source = tmp_path / "values.cc"
    source.write_text(f"#include <mxcast/types.h>\n#include <cstdio>\nint main() {{ {lines} }}")
    with_ours, with_theirs = (
        native.run(native.build(source, *first, *native.config("--cflags")))
        for first in ([], THEIRS_FIRST)
    )
    assert with_ours == with_theirs


def test_the_manual_says_which_functions_there_are():
    def names(text):
        """Reads `nvte_{a,b}_c` as two names."""
        patterns = re.findall(r"`(nvte_[\w{},]+)`", text)
        while braced := next((p for p in patterns if "{" in p), None):
            before, choices, after = re.fullmatch(r"(\w*)\{(.*?)\}(.*)", braced).groups()
            patterns.remove(braced)
            patterns += [before + choice + after for choice in choices.split(",")]
        return set(patterns)

    page = (native.ROOT / "docs/transformer-engine.md").read_text()
    sections = dict(part.split("\n", 1) for part in page.split("\n## "))
    theirs = functions("".join(map(header, OF_CASTS)))
    assert names(sections["Supported functions"]) == exported()
    assert names(sections["Absent functions"]) == theirs - exported()
