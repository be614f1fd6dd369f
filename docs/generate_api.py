"""Write docs/api.md from the signatures and docstrings of the public names. Run it with `make api`."""

import ast
import functools
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("oil", "oia", "fcformer")
_HEADER = """# Python API reference

<!-- Generated from the docstrings by `make api`. Edit those, not this page. -->

Import each name from its package, as in `from oia import Occlude`. A class without a package prefix is a result type.
"""
# Other methods without a leading underscore are called only between this project's modules.
_DOCUMENTED_METHODS = frozenset(
    {"__init__", "open", "forward", "pair", "record", "embed", "describe", "embed_in_batches", "digest", "nobody"}
    | {"summary", "table", "text", "plot", "sheet", "picture", "rows", "write"}
)
_CREATED_BY_FACTORY = ("Library", "Embedder")
_INTERNAL_TYPES = ("Finding", "Outcomes", "ReidData", "Split", "TableRow")
_LINE_LENGTH = 110
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)


def render_page() -> str:
    """Return the Markdown of the whole page."""
    blocks = [_HEADER.strip()]
    packages = [importlib.import_module(name) for name in PACKAGES]
    titles: dict[int, str] = {}
    for package in packages:
        links = (f"[{name}](#{package.__name__}{name.lower()})" for name in package.__all__)
        blocks.append(f"**{package.__name__}:** {', '.join(links)}")
        for name in package.__all__:
            titles.setdefault(id(getattr(package, name)), f"{package.__name__}.{name}")
    for package in packages:
        blocks += [f"## {package.__name__}", _render_docstring(package.__doc__)]
        for name in package.__all__:
            value = getattr(package, name)
            title = f"{package.__name__}.{name}"
            blocks.append(f"### {title}")
            if titles[id(value)] != title:
                blocks.append(f"The same as `{titles[id(value)]}`.")
            elif callable(value):
                blocks += _render_definition(value, titles)
            else:
                blocks.append(_find_constant_docstring(package, name))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_definition(value, titles: dict[int, str]) -> Iterator[str]:
    """Yield the blocks of a function or class, then those of its result types.

    Args:
        value: The function or class.
        titles: By `id`, the title under which each object or method node is documented. New ones are added.
    """
    node = _parse_definition(value)
    bases = _list_bases(value)
    public_bases = [base for base in bases[:-1] if id(base) in titles]
    owners = [base for base in bases if base not in public_bases]
    methods = _list_methods(owners)
    _, constructor = methods.pop("__init__", (None, None))
    function = node if isinstance(node, ast.FunctionDef) else constructor
    if function and node.name not in _CREATED_BY_FACTORY:
        yield _render_signature(node.name, function)
    docstring = ast.get_docstring(node)
    fields = list(_list_fields(owners))
    field_items = "\n".join(f"- `{_render_field(field)}`{text and ': '}{text}" for _, field, text in fields)
    yield _render_docstring(docstring)
    if fields and "Attributes:" in docstring:
        yield "Types and defaults:"
    yield field_items
    yield from (f"It is a `{titles[id(base)]}`, and has its members too." for base in public_bases)
    annotations = [(owner, field.annotation) for owner, field, _ in fields] + [(value, getattr(node, "returns", None))]
    inherited = [f"`{titles[id(method)]}`" for _, method in methods.values() if id(method) in titles]
    if inherited:
        yield f"Methods: the same as {', '.join(inherited)}."
    for name, (owner, method) in methods.items():
        if id(method) not in titles:
            titles[id(method)] = f"{node.name}.{name}"
            annotations.append((owner, method.returns))
            yield _render_signature(titles[id(method)], method)
            yield _render_docstring(ast.get_docstring(method))
    for owner, annotation in annotations:
        for name in re.findall(r"\w+", ast.unparse(annotation) if annotation else ""):
            result_type = getattr(inspect.getmodule(owner), name, None)
            if _is_project_class(result_type) and id(result_type) not in titles and name not in _INTERNAL_TYPES:
                titles[id(result_type)] = name
                yield f"#### {name}"
                yield from _render_definition(result_type, titles)


def _is_project_class(value: object) -> bool:
    return inspect.isclass(value) and value.__module__.startswith(PACKAGES)


@functools.cache
def _parse_module(module) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _parse_definition(value) -> ast.ClassDef | ast.FunctionDef:
    nodes = _parse_module(inspect.getmodule(value)).body
    return [node for node in nodes if getattr(node, "name", None) == value.__name__][-1]  # overloads come first


def _list_bases(value) -> list[type]:
    """Return this project's classes in the MRO of `value`, the root first; none for a function."""
    return list(filter(_is_project_class, reversed(getattr(value, "__mro__", ()))))


def _list_methods(owners: list[type]) -> dict[str, tuple[type, ast.FunctionDef]]:
    """Return the constructor and the documented methods of `owners` by name, each with the class that defines it."""
    return {
        node.name: (owner, node)
        for owner in owners
        for node in _parse_definition(owner).body
        if isinstance(node, ast.FunctionDef) and node.name in _DOCUMENTED_METHODS
        if node.name == "__init__" or ast.get_docstring(node)
    }


def _list_fields(owners: list[type]) -> Iterator[tuple[type, ast.AnnAssign, str]]:
    """Yield each public field of `owners`, with the class that defines it and its docstring on one line."""
    for owner in owners:
        for field, following in itertools.pairwise([*_parse_definition(owner).body, None]):
            if isinstance(field, ast.AnnAssign) and not ast.unparse(field.target).startswith("_"):
                yield owner, field, " ".join(_read_attribute_docstring(following).split())


def _read_attribute_docstring(following: ast.stmt | None) -> str:
    return ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""


def _render_field(field: ast.AnnAssign) -> str:
    return re.sub(r" = (msgspec\.)?field\(.*", "", ast.unparse(field))


def _find_constant_docstring(package, name: str) -> str:
    imports = ast.parse(Path(package.__file__).with_suffix(".pyi").read_text()).body
    source = next(node.module for node in imports if node.names[0].name == name)
    nodes = _parse_module(importlib.import_module(f".{source}", package.__name__)).body
    following = next(after for node, after in itertools.pairwise(nodes) if re.match(rf"{name}\b", ast.unparse(node)))
    return _render_docstring(_read_attribute_docstring(following))


def _render_signature(name: str, node: ast.FunctionDef) -> str:
    """Return a code block with the signature of `node` under `name`, wrapped between parameters."""
    result = ast.unparse(node.returns).strip("'") if node.returns and node.name != "__init__" else ""
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"```text\n{name}: {result}\n```"
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    parameters = parameters.replace("os.PathLike[str]", "PathLike").replace("=", " = ")
    text = f"{name}({parameters}){result and ' -> '}{result}"
    # textwrap does not break at non-breaking spaces.
    text = re.sub(r", (?=\*|\w+: )", ",\n", text).replace(" ", "\xa0")
    text = textwrap.fill(text, _LINE_LENGTH, subsequent_indent="    ", break_long_words=False).replace("\xa0", " ")
    return f"```text\n{text}\n```"


def _render_docstring(docstring: str | None) -> str:
    """Convert a Google-style docstring to Markdown."""
    return _SECTION.sub(_render_section, inspect.cleandoc(docstring or "")).strip()


def _render_section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```\n\n"
    if title in ("Args", "Attributes", "Raises"):
        body = re.sub(r"^(\S[^:]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
        return f"{title}:\n\n{body}\n\n"
    return f"{title}: {body}\n\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
