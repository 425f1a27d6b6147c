"""The `mxcast` command. The record lists each subcommand's arguments, as its help shows them."""

import json
import re
import subprocess

PARAMETER = re.compile(r" +(?:(-\w), )?(--[\w-]+|[<\[]\w+[>\]])(?:\.\.\.)?( <\w+>)?(.*)")


def record(release, folder):
    (folder / "arguments.json").write_text(json.dumps(commands(release.command), indent=2) + "\n")


def breaks(folder):
    current, found = commands("mxcast"), []
    for name, old in json.loads((folder / "arguments.json").read_text()).items():
        changes = compare(old, current[name]) if name in current else ["it was removed"]
        found += [f"{name}: {change}" for change in changes]
    return "\n".join(found)


def compare(old, new):
    if new["required"] > old["required"]:
        yield "it requires more arguments"
    for name, before in old["arguments"].items():
        after = new["arguments"].get(name)
        if after is None:
            yield f"{name} was removed"
            continue
        if before["takes_value"] != after["takes_value"]:
            yield f"{name} takes another number of values"
        if before["short"] not in (None, after["short"]):
            yield f"{name} is no longer {before['short']}"
        if before["default"] not in (None, after["default"]):
            yield f"{name} no longer defaults to {before['default']}"
        for choice in before["choices"] if after["choices"] else []:
            if choice not in after["choices"]:
                yield f"{name} no longer takes {choice}"


def commands(program, *words):
    """The description of a command and of all below it, by what a user types."""
    text = subprocess.check_output([program, *words, "-h"], text=True)
    found = {" ".join(["mxcast", *words]): describe(text)}
    for line in section(text, "Commands"):
        if (word := line.split()[0]) != "help":
            found |= commands(program, *words, word)
    return found


def describe(text):
    # Whatever the usage line has in angle brackets, and outside square ones, must be given.
    usage = re.sub(r"\[.*?\]", "", re.search(r"^Usage: .*", text, re.MULTILINE)[0])
    arguments = {}
    for position, line in enumerate(section(text, "Arguments") + section(text, "Options"), 1):
        short, name, value, rest = PARAMETER.match(line).groups()
        default = re.search(r"\[default: (\S+?)\]", rest)
        choices = re.search(r"\[possible values: (.*?)\]", rest)
        arguments[name if name.startswith("--") else f"argument {position}"] = {
            "short": short,
            "takes_value": bool(value),
            "default": default and default[1],
            "choices": choices[1].split(", ") if choices else [],
        }
    return {"required": usage.count("<"), "arguments": arguments}


def section(text, title):
    """The entries under a heading, each on one line."""
    found = re.search(rf"^{title}:\n((?:  .*\n)+)", text, re.MULTILINE)
    return re.sub(r"\n {8,}", " ", found[1]).splitlines() if found else []
