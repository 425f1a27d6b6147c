"""Spells the types and generics of rustdoc's JSON as a user of the crate would."""

from dataclasses import dataclass, replace


class Unnameable(Exception):
    """The item is private, hidden or unstable, so no user's program names it."""


#: Traits that the compiler implements, and that stable Rust cannot name.
UNSTABLE = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


def unwrap(node):
    """The tag and the contents of one of the JSON's enums."""
    return (node, None) if isinstance(node, str) else next(iter(node.items()))


def angled(words):
    return f"<{', '.join(words)}>" if words else ""


@dataclass(frozen=True)
class Syntax:
    paths: dict
    """Where the item with each id is defined."""
    exports: dict
    """The public path of the item that is defined in each place."""
    self_type: str = "Self"
    elided: str = "'_"
    """What a lifetime that was left out stands for."""

    def within(self, **changes):
        return replace(self, **changes)

    def path(self, node):
        defined = tuple(self.paths[str(node["id"])]["path"])
        if defined in self.exports:
            return self.exports[defined] + self.arguments(node["args"])
        if defined[0] not in ("std", "core", "alloc") or defined[-1] in UNSTABLE:
            raise Unnameable(defined)
        return f"std::{defined[1]}::{defined[-1]}" + self.arguments(node["args"])

    def arguments(self, node):
        if node is None:
            return ""
        tag, inner = unwrap(node)
        if tag == "parenthesized":
            return f"({', '.join(map(self.type, inner['inputs']))}){self.output(inner)}"
        words = [
            self.type(each["type"]) if "type" in each else self.lifetime(each["lifetime"])
            for each in inner["args"]
        ]
        for each in inner["constraints"]:
            words.append(f"{each['name']} = {self.type(each['binding']['equality']['type'])}")
        return angled(words)

    def lifetime(self, name):
        return self.elided if name in (None, "'_") else name

    def output(self, signature):
        return f" -> {self.type(signature['output'])}" if signature["output"] else ""

    def type(self, node):
        match unwrap(node):
            case "generic", "Self":
                return self.self_type
            case "generic" | "primitive", name:
                return name
            case "resolved_path", path:
                return self.path(path)
            case "tuple", types:
                return f"({''.join(f'{self.type(each)},' for each in types)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "raw_pointer", to:
                return f"*{'mut' if to['is_mutable'] else 'const'} {self.type(to['type'])}"
            case "borrowed_ref", to:
                mutable = "mut " * to["is_mutable"]
                return f"&{self.lifetime(to['lifetime'])} {mutable}{self.type(to['type'])}"
            case "impl_trait", bounds:
                return f"impl {self.bounds(bounds)}"
            case "dyn_trait", traits:
                return f"dyn {' + '.join(self.path(each['trait']) for each in traits['traits'])}"
        raise NotImplementedError(node)

    def bound(self, node):
        return node.get("outlives") or self.path(node["trait_bound"]["trait"])

    def bounds(self, nodes):
        return " + ".join(map(self.bound, nodes))

    def clauses(self, generics):
        """The bounds of the type parameters, in the form of a `where` clause."""
        pairs = [(each["name"], each["kind"]["type"]["bounds"]) for each in types_of(generics)]
        for each in generics["where_predicates"]:
            predicate = each["bound_predicate"]
            pairs.append((self.type(predicate["type"]), predicate["bounds"]))
        return [f"{name}: {self.bounds(bounds)}" for name, bounds in pairs if bounds]


def types_of(generics):
    """The type parameters, without those that `impl Trait` makes."""
    types = (each for each in generics["params"] if "type" in each["kind"])
    return [each for each in types if not each["kind"]["type"]["is_synthetic"]]


def names_of(generics):
    lifetimes = [each for each in generics["params"] if "lifetime" in each["kind"]]
    return [each["name"] for each in lifetimes + types_of(generics)]
