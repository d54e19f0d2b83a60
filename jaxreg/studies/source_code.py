"""Describing a function's code without its comments, formatting, name or file."""

import ast
import bisect
import dis
import inspect
import itertools
import re
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType

from jaxreg.data.functions import walk_code

# How Python calls a method depends on whether its module was imported in the same notebook cell.
_IGNORED_OPERATIONS = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")
_LOGGING_METHODS = ("append", "add", "extend", "write")
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "ctx")


def drop_nested_code(codes: list[CodeType]) -> list[CodeType]:
    """Return those of `codes` that are not defined inside another, whose source includes them."""
    nested_ids = {id(nested) for code in codes for nested in walk_code(code) if nested is not code}
    return [code for code in codes if id(code) not in nested_ids]


def get_variables(function: FunctionType) -> dict[str, object]:
    """Return the closure variables and globals that `function` reads, sorted by name.

    A variable that it assigns, or only appends to, is a counter or a log, and is left out.
    """
    code = function.__code__
    read_names: set[str] = set()
    assigned_names: set[str] = set()
    for nested_code in walk_code(code):
        for current, following in itertools.pairwise(_list_instructions(nested_code)):
            is_closure = "DEREF" in current.opname and current.argval in code.co_freevars
            if not is_closure and "GLOBAL" not in current.opname:
                continue
            if current.opname.startswith("STORE"):
                assigned_names.add(current.argval)
            elif not ("LOAD" in following.opname and following.argval in _LOGGING_METHODS):
                read_names.add(current.argval)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    variables = {}
    for name in sorted(read_names - assigned_names):
        if name in cells:
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cells[name].cell_contents
        elif name in function.__globals__:
            variables[name] = function.__globals__[name]
    return variables


def get_attribute_names(code: CodeType) -> set[str]:
    """Return the names of the attributes that `code` reads."""
    return {
        instruction.argval
        for nested_code in walk_code(code)
        for instruction in _list_instructions(nested_code)
        if instruction.opname == "LOAD_ATTR"
    }


def get_string_constants(code: CodeType) -> set[str]:
    """Return the string literals in `code`, and the keywords of its calls."""
    return {
        value
        for nested_code in walk_code(code)
        for constant in nested_code.co_consts
        for value in (constant if isinstance(constant, tuple) else [constant])
        if isinstance(value, str)
    }


def list_imports(code: CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Return the module, with any leading dots, and the `from` names of each import in `code`."""
    imports = []
    for nested_code in walk_code(code):
        instructions = _list_instructions(nested_code)
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, names = (operand.argval for operand in instructions[index - 2 : index])
                # Python 3.15 loads None with an instruction whose `argval` is not None.
                names = names if isinstance(names, tuple) else ()
                imports.append(("." * level + instruction.argval, names))
    return imports


def describe_source(code: CodeType) -> object | None:
    """Return the syntax tree of `code` as JSON values that do not depend on the Python version.

    Return None if there is no source, or if the file was edited after `code` was compiled.
    """
    try:
        tree, module_code = _compile_source("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    bytecode = describe_bytecode(code)
    for candidate in walk_code(module_code):
        is_same_line = candidate.co_firstlineno == code.co_firstlineno
        if is_same_line and describe_bytecode(candidate) == bytecode:
            return _describe_definition(tree, candidate)
    return None


def describe_bytecode(code: CodeType, *, split_fused: bool = True) -> list[object]:
    """Return the instructions of `code`, which only the same Python version can compare.

    `split_fused` undoes the fusing of instructions, which depends on where lines break.
    """
    instructions = _list_instructions(code)
    if split_fused:
        instructions = [step for fused in instructions for step in _split_instruction(fused)]
    offsets = [instruction.offset for instruction in instructions]

    def describe_argument(instruction: dis.Instruction) -> object:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, value)
        if instruction.opname == "KW_NAMES":
            return repr(code.co_consts[instruction.arg or 0])
        if isinstance(value, CodeType):
            return describe_bytecode(value, split_fused=split_fused)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [code.co_varnames, [[step.opname, describe_argument(step)] for step in instructions]]


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPERATIONS]


def _split_instruction(instruction: dis.Instruction) -> list[dis.Instruction]:
    operations = re.findall("(?:LOAD|STORE)_FAST", instruction.opname)
    if not operations:
        return [instruction]
    names = instruction.argval if len(operations) > 1 else [instruction.argval]
    return [
        instruction._replace(opname=operation, argval=name)
        for operation, name in zip(operations, names, strict=True)
    ]


@lru_cache(maxsize=8)
def _compile_source(source: str) -> tuple[ast.Module, CodeType]:
    tree = ast.parse(source)
    return tree, compile(tree, "<source>", "exec", dont_inherit=True)


def _describe_definition(tree: ast.Module, code: CodeType) -> object | None:
    """Describe the innermost `def` or `lambda` in `tree` that compiles to `code`."""
    definition = None
    for node in ast.walk(tree):  # Breadth first, so that inner definitions come last.
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            if node.lineno == code.co_firstlineno and _contains_code(node.body, code):
                definition = [node.args, node.body]
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min(child.lineno for child in [node, *node.decorator_list])
            if first_line == code.co_firstlineno:
                definition = [node.args, node.body, node.decorator_list]
    return None if definition is None else _describe_node(definition)


def _contains_code(body: ast.expr, code: CodeType) -> bool:
    """Return whether all the instructions of a lambda's `code` come from within `body`."""
    start = (body.lineno, body.col_offset)
    end = (body.end_lineno or 0, body.end_col_offset or 0)
    for instruction in _list_instructions(code):
        line, end_line, column, end_column = (value or 0 for value in instruction.positions or ())
        if not end_column or instruction.opname in ("RESUME", "RETURN_VALUE"):
            continue
        if (line, column) < start or (end_line, end_column) > end:
            return False
    return True


def _describe_node(node: object) -> object:
    if isinstance(node, list):
        return [_describe_node(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return repr(node)
    # Empty fields are left out, since each Python version adds some.
    fields = {
        name: _describe_node(value)
        for name, value in sorted(ast.iter_fields(node))
        if value and name not in _IGNORED_FIELDS
    }
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
