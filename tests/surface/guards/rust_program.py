"""Writes a Rust program that uses each public item of a crate in the ways that a user may."""

from collections import defaultdict
from contextlib import suppress

from .rust_syntax import Syntax, Unnameable, angled, names_of, types_of, unwrap


def program(crates):
    """`crates` holds rustdoc's JSON of the crate, and then of those whose items it re-exports."""
    exports = dict(exported(crates[0], crates[0]["root"], "mxcast"))
    definitions = {
        tuple(crate["paths"][id]["path"]): (crate, item)
        for crate in crates
        for id, item in crate["index"].items()
        if item["crate_id"] == 0 and id in crate["paths"]
    }
    lines = ["#![allow(warnings)]"]
    for defined, path in sorted(exports.items(), key=lambda pair: pair[1]):
        lines += ["", f"use {path} as _;"]
        if defined in definitions:
            crate, item = definitions[defined]
            uses = Uses(crate["index"], Syntax(crate["paths"], exports)).of(path, item)
            lines += ["const _: () = {", *(f"    {use}" for use in uses), "};"]
    return "\n".join([*lines, ""])


def exported(crate, module, prefix):
    """Where each public item of a module is defined, and its public path."""
    for id in crate["index"][str(module)]["inner"]["module"]["items"]:
        item = crate["index"][str(id)]
        if "module" in item["inner"]:
            yield from exported(crate, id, f"{prefix}::{item['name']}")
        else:
            target = item["inner"].get("use", item)
            yield tuple(crate["paths"][str(target["id"])]["path"]), f"{prefix}::{target['name']}"


def function(name, parameters, inputs, output, body, clauses=()):
    parameters = sorted(parameters, key=lambda each: not each.startswith("'"))
    where = f" where {', '.join(clauses)}" if clauses else ""
    return f"fn {name}{angled(parameters)}({inputs}){output}{where} {{ {body} }}"


def is_open(item):
    return "non_exhaustive" in item["attrs"]


class Uses:
    """Each method yields functions that stop compiling if an item changes for the worse."""

    def __init__(self, index, syntax):
        self.index, self.syntax = index, syntax

    def items(self, ids):
        return [self.index[str(id)] for id in ids if id is not None]

    def of(self, path, item):
        kind, inner = unwrap(item["inner"])
        if kind in ("function", "constant"):
            yield self.member(path, item, self.syntax)
            return
        parameters = names_of(inner["generics"])
        whole = path + angled(parameters)
        if kind == "type_alias":
            output = f" -> {self.syntax.type(inner['type'])}"
            yield function("alias", parameters, f"it: {whole}", output, "it")
        elif kind == "trait":
            yield from self.trait(whole, parameters, inner)
            yield from self.impls(inner["implementations"])
        else:
            body = self.struct(path, item) if kind == "struct" else self.enum(path, item)
            yield function("parts", parameters, f"it: {whole}", "", body)
            yield from self.discriminants(path, inner.get("variants", []))
            yield from self.impls(inner["impls"])

    def member(self, path, item, syntax, parameters=(), clauses=()):
        """Reads a constant, or calls a function from one that has its released signature."""
        kind, inner = unwrap(item["inner"])
        if kind != "function":
            output = f" -> {syntax.type(inner['type'])}"
            return function(item["name"], parameters, "", output, path, clauses)
        signature, generics = inner["sig"], inner["generics"]
        # A free function cannot lend its result the lifetime of `self` without naming it.
        lending = syntax.within(elided="'this") if has_self(signature) else syntax
        names = ["this" if name == "self" else name for name, _ in signature["inputs"]]
        inputs = [
            f"{name}: {(lending if name == 'this' else syntax).type(type)}"
            for name, (_, type) in zip(names, signature["inputs"], strict=True)
        ]
        types = angled([each["name"] for each in types_of(generics)])
        qualifiers = [word for word in ("const", "unsafe") if inner["header"][f"is_{word}"]]
        return "".join(f"{word} " for word in qualifiers) + function(
            item["name"],
            [*parameters, *names_of(generics), *["'this"] * has_self(signature)],
            ", ".join(inputs),
            lending.output(signature),
            f"{path}{'::' * bool(types)}{types}({', '.join(names)})",
            [*clauses, *syntax.clauses(generics)],
        )

    def destructure(self, path, item, kind):
        """A pattern, which leaves nothing out unless a user's must, and a check of each field."""
        tag, inner = unwrap(kind)
        if tag == "tuple":
            ids, has_private = inner, None in inner
        else:
            ids, has_private = (inner["fields"], inner["has_stripped_fields"]) if inner else ([], 0)
        fields = {each["name"]: each["inner"]["struct_field"] for each in self.items(ids)}
        bindings = [f"{name}: _{name}" for name in fields] + [".."] * (has_private or is_open(item))
        checks = [f"let _: {self.syntax.type(type)} = _{name};" for name, type in fields.items()]
        return f"{path} {{ {', '.join(bindings)} }}", " ".join(checks)

    def struct(self, path, item):
        pattern, checks = self.destructure(path, item, item["inner"]["struct"]["kind"])
        return f"let {pattern} = it; {checks}"

    def enum(self, path, item):
        variants, arms = self.items(item["inner"]["enum"]["variants"]), []
        for variant in variants:
            kind = variant["inner"]["variant"]["kind"]
            pattern, checks = self.destructure(f"{path}::{variant['name']}", variant, kind)
            arms.append(f"{pattern} => {{ {checks} }}")
        return f"match it {{ {' '.join(arms + ['_ => {}'] * is_open(item))} }}"

    def discriminants(self, path, ids):
        """The variants of an enum that has no fields can be cast to integers."""
        variants, value = self.items(ids), -1
        if all(each["inner"]["variant"]["kind"] == "plain" for each in variants):
            for each in variants:
                given = each["inner"]["variant"]["discriminant"]
                value = int(given["value"]) if given else value + 1
                yield f"assert!({path}::{each['name']} as isize == {value});"

    def impls(self, ids):
        traits = defaultdict(list)
        for item in self.items(ids):
            impl = item["inner"]["impl"]
            if impl["blanket_impl"] or impl["is_negative"]:
                continue
            with suppress(Unnameable):
                whole = self.syntax.type(impl["for"])
                syntax = self.syntax.within(self_type=whole)
                generics = (
                    tuple(names_of(impl["generics"])),
                    tuple(syntax.clauses(impl["generics"])),
                )
                if impl["trait"]:
                    trait = syntax.path(impl["trait"])
                    traits[whole, generics].append(trait)
            for each in [] if impl["trait"] else self.items(impl["items"]):
                yield self.member(f"<{whole}>::{each['name']}", each, syntax, *generics)
        for number, ((whole, (parameters, clauses)), names) in enumerate(traits.items()):
            output = f" -> impl {' + '.join(sorted(names))}"
            yield function(f"traits_{number}", parameters, f"it: {whole}", output, "it", clauses)

    def trait(self, whole, parameters, trait):
        syntax, supertraits = self.syntax.within(self_type="This"), []
        generics = [*parameters, "This"], [f"This: {whole}"]
        for each in self.items(trait["items"]):
            yield self.member(f"<This as {whole}>::{each['name']}", each, syntax, *generics)
        for each in trait["bounds"]:
            with suppress(Unnameable):
                supertraits.append(syntax.bound(each))
        output = f" -> impl {' + '.join([whole, *supertraits])}"
        yield function("supertraits", generics[0], "it: This", output, "it", generics[1])
        if trait["is_dyn_compatible"]:
            yield function("object", parameters, f"it: &dyn {whole}", "", "")
        if len(supertraits) == len(trait["bounds"]):  # Otherwise it is sealed.
            yield f"struct Mine; impl {whole} for Mine {{ {' '.join(self.required(trait))} }}"

    def required(self, trait):
        for each in self.items(trait["items"]):
            method = each["inner"]["function"]
            if not method["has_body"]:
                signature = method["sig"]
                inputs = [f"{name}: {self.syntax.type(type)}" for name, type in signature["inputs"]]
                output = self.syntax.output(signature)
                yield function(each["name"], [], ", ".join(inputs), output, "loop {}")


def has_self(signature):
    return any(name == "self" for name, _ in signature["inputs"])
