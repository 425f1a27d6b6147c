"""Python's names and keywords. The record is a stub of each public module, which griffe compares.

Nothing is imported, so `mxcast.torch` is checked without PyTorch.
"""

import importlib.util
import re
import textwrap
from pathlib import Path

import griffe
from griffe import BreakageKind, ParameterKind

COLOUR = re.compile(r"\x1b\[\d+m")


def record(release, folder):
    for module, stub in stubs(release.package).items():
        (folder / f"{module}.pyi").write_text(stub)


def breaks(folder):
    current, found = stubs(Path(importlib.util.find_spec("mxcast").origin).parent), []
    for path in sorted(folder.glob("*.pyi")):
        if path.stem not in current:
            found.append(f"{path.stem}: the module was removed")
            continue
        old, new = parse(path, path.read_text()), parse(path, current[path.stem])
        found += [each.explain() for each in griffe.find_breaking_changes(old, new) if harms(each)]
    return COLOUR.sub("", "\n".join(found))


def harms(change):
    """Whether a call that worked can fail after a change that griffe reports."""
    old, new = change.old_value, change.new_value
    if change.kind is BreakageKind.PARAMETER_CHANGED_DEFAULT:
        # A key of a TypedDict shows no default, so it may become a parameter with any.
        return "..." not in (old.default, new.default)
    if change.kind is BreakageKind.PARAMETER_CHANGED_KIND:
        return not is_renamed(old, new)
    return True


def is_renamed(old, new):
    """Whether a parameter's position went to a new name, while the old name stays as a keyword."""
    before, after = old.function.parameters, new.function.parameters
    successor = list(after)[list(before).index(old) :][:1]
    return new.kind is ParameterKind.keyword_only and any(
        each.kind is ParameterKind.positional_or_keyword
        and not (each.required or new.required or each.name in before)
        for each in successor
    )


def parse(path, stub):
    module = griffe.visit(path.stem, filepath=path, code=stub)
    griffe.ModulesCollection().set_member([path.stem], module)
    return module


def stubs(package):
    """The stub of each module that has an `__all__` and no private part in its name."""
    root = griffe.load("mxcast", search_paths=[package.parent], allow_inspection=False)
    pending, found = [root], {}
    while pending:
        module = pending.pop()
        children = (m for m in module.members.values() if not m.is_alias and m.is_module)
        pending += [child for child in children if not child.name.startswith("_")]
        if module.exports:
            names = sorted(map(str, module.exports))
            declarations = [declaration(name, module[name]) for name in names]
            found[module.path] = "\n".join([f"__all__ = {names}", *declarations, ""])
    return found


def declaration(name, member):
    member = member.final_target if member.is_alias else member
    if member.is_function:
        return f"def {name}({', '.join(parameters(member))}): ..."
    if not member.is_class:
        return f"{name}: ..."
    # Only a base from another package can be named by a user.
    bases = [base.canonical_path for base in member.bases]
    bases = [base for base in bases if not base.startswith("mxcast.")]
    body = [
        declaration(inner, value)
        for inner, value in sorted(member.all_members.items())
        if not value.is_private and not value.is_class_private and inner != "__slots__"
    ]
    return f"class {name}({', '.join(bases)}):\n" + textwrap.indent(
        "\n".join(body) or "...", "    "
    )


def parameters(function):
    """The words of a signature, with the keys of `**options: Unpack[...]` spelled out."""
    words = {kind: [] for kind in ParameterKind}
    for each in function.parameters:
        if each.kind is ParameterKind.var_keyword and str(each.annotation).startswith("Unpack["):
            options = function.modules_collection[each.annotation.slice.canonical_path]
            words[ParameterKind.keyword_only] += [
                f"{key}=..." for key in sorted(options.all_members)
            ]
        elif each.required or each.kind in (
            ParameterKind.var_positional,
            ParameterKind.var_keyword,
        ):
            words[each.kind].append(each.name)
        else:
            words[each.kind].append(f"{each.name}={each.default}")
    positional, keywords = words[ParameterKind.positional_only], words[ParameterKind.keyword_only]
    star = words[ParameterKind.var_positional] or ([""] if keywords else [])
    return [
        *([*positional, "/"] if positional else []),
        *words[ParameterKind.positional_or_keyword],
        *(f"*{name}" for name in star),
        *keywords,
        *(f"**{name}" for name in words[ParameterKind.var_keyword]),
    ]
