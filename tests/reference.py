"""Writes docs/reference.md from the commands, the public names, the claims, and the tables of real runs."""

import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from functools import cached_property

import carrylens
from carrylens import addition
from carrylens.addition import lists
from carrylens.addition.source import Sums
from carrylens.cli.main import app
from carrylens.experiments import lists as task_lists
from carrylens.progress import ignore
from carrylens.study.source import PARTS, PRESETS

WIDTH = 116
SHARED = {"Prompt": "The prompt's flags", "Model": "The model's flags", "Analysis": "The analysis's flags"}
# What the classes use among themselves, and a later release may change.
INTERNAL = re.compile(
    r"_|check|require|to_bytes|from_json|with(out)?_q|widest|recipe|applied_to|passages|prefixes|stored|settled|sized|"
    r"is_among|matches|joined|in_groups|themed|spec$|stacked|longest_fitted|writers|part$|for_a_|for_pairs|opened|request|continuing|size_of|first_pairs|renamed|listed|unjudged"
)
RUNS = {
    "a study of the carry": lists.CARRY.experiments,
    "a study of a task": task_lists.TASK.experiments,
    "a variable": task_lists.VARIABLE.experiments,
    "a trained model": lists.TRAINING.experiments,
}


def block(lines):
    return "```text\n" + "\n".join(lines) + "\n```"


def hanging(start, text, indent=26):
    if start and len(start) >= indent and text:
        return f"{start}\n{hanging('', text, indent)}"
    return textwrap.fill(start.ljust(indent) + text, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def flag(argument):
    names = [name for name in argument.names if name.startswith("--") and not name.startswith("--empty-")]
    words = " ".join((argument.parameter.help or "").split())
    if choices := argument.get_choices():
        words += f" Choices: {', '.join(choices)}."
    default = argument.field_info.default
    if default not in (None, (), False, argument.field_info.empty):
        words += f" Default: {' '.join(map(str, default)) if isinstance(default, tuple) else repr(default)}."
    return hanging(", ".join(names) or argument.name, words.strip())


def commands():
    shared = {}
    for name in (name for name in app if not name.startswith("-")):
        arguments = [each for each in app[name].assemble_argument_collection(parse_docstring=True) if each.show]
        own, takes = [], []
        for argument in (each for each in arguments if not each.children):
            groups = [group.name for group in argument.parameter.group or () if getattr(group, "name", "") in SHARED]
            if groups:
                shared.setdefault(groups[0], {})[argument.name] = flag(argument)
                takes.append(SHARED[groups[0]].lower())
            else:
                own.append(flag(argument))
        also = [f"It also takes: {', '.join(dict.fromkeys(takes))}."] if takes else []
        yield f"### {name}"
        yield block([hanging("", summary(app[name].default_command), 0), "", *own, *also])
    for group, flags in shared.items():
        yield f"### {SHARED[group]}"
        yield block(flags.values())


def presets():
    studies = [Sums.for_a_study(preset, carrylens.Scope(), None, []) for preset in PRESETS]
    parts = {part: what for each in lists.CARRY.experiments for part, what in each.parts.items()}

    def has(part):
        return ", ".join(study.preset for study in studies if part in study.parts) or "no preset"

    yield block(hanging(part, f"{parts[part]} (in {has(part)})", 14) for part in PARTS)
    yield (
        "These are the sizes of the quick, the standard and the paper preset, which an experiment's functions may "
        "name. `groups` are the depths that are searched, and `lengths` maps digits to sums."
    )
    yield block(hanging(name, " | ".join(str(study.sizes[name]) for study in studies), 20) for name in Sums.PRESETS)


def signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    plain = [each.replace(annotation=each.empty) for each in parameters]
    call = textwrap.fill(f"{name}{inspect.Signature(plain)}", WIDTH, subsequent_indent=" " * 8)
    return call.replace(repr(ignore), "...")


def described(name, function):
    return [signature(name, function), *filter(None, [hanging("", summary(function), 4).rstrip()])]


def names():
    public = {name: getattr(carrylens, name) for name in carrylens.__all__}
    public |= {f"addition.{name}": getattr(addition, name) for name in addition.__all__}
    yield block(line for name, own in public.items() if not inspect.isclass(own) for line in described(name, own))
    for name, own in public.items():
        if not inspect.isclass(own):
            continue
        # What a source or a reader of heads inherits is listed with its base.
        bases = [own] if "." in name else [base for base in own.__mro__ if base.__module__.startswith("carrylens")]
        members = {
            key: value for base in reversed(bases) for key, value in vars(base).items() if not INTERNAL.match(key)
        }
        has = [each.name for each in fields(own)] if is_dataclass(own) else list(getattr(own, "_fields", ()))
        has += [key for key, value in members.items() if isinstance(value, property | cached_property)]
        lines = [
            hanging(
                "", f"{name}: {summary(own)}" if own.__doc__ and not own.__doc__.startswith(f"{name}(") else name, 0
            )
        ]
        if has := [key for key in has if key[0] != "_"]:
            lines.append(hanging("It has", ", ".join(dict.fromkeys(has)), 7))
        for key, value in members.items():
            if key not in has and (inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)):
                lines += described(f"{name}.{key}", getattr(own, key))
        yield block(lines)


def claims():
    for title, experiments in RUNS.items():
        yield f"### The claims of {title}"
        listed = [claim for each in experiments for claim in each.claims]
        by_rule = {claim.rule: [other for other in listed if other.rule == claim.rule] for claim in listed}
        yield "\n".join(
            f"- {' '.join(f'`{claim.name}`: {claim.statement}.' for claim in alike)} *{rule}*"
            for rule, alike in by_rule.items()
        )


def page(tables):
    """`tables` are those of each kind of run, by a title."""
    parts = [
        "# Reference",
        "`make reference` writes this page from the code.",
        "## Commands",
        *commands(),
        "## Parts and presets",
        "`--add` and `--skip` take these parts.",
        *presets(),
        "## Python",
        *names(),
        "## Claims",
        "Each claim's rule follows it in italics. [The method](method.md#verdicts) says how a rule becomes a verdict.",
        *claims(),
        "## Tables",
        "[The page on files](files.md#tables) explains the columns.",
    ]
    for title, own in tables.items():
        columns = {name: [each for each in rows if not each.isdecimal()] for name, rows in sorted(own.items())}
        parts += [
            f"### The tables of {title}",
            block(
                hanging(name, ", ".join(each) or "a column for each direction", 24) for name, each in columns.items()
            ),
        ]
    return "\n\n".join(parts) + "\n"
