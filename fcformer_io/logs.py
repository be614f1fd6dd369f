"""The logger of all four packages, and the formatting of messages for a terminal.

A message names a Python parameter in backticks, with or without a value: `output`, `force=True`. While a command
runs, each such name that the command has an option for is printed as that option: --output, --force.
"""

import ast
import logging
import re
import shlex
import time

import click

# File names are untrusted. Control characters would drive the terminal, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PARAMETER = re.compile(r"""`(?P<name>\w+)(?:=(?P<value>True|False|[1-9]\d*|0|\d+\.\d+|"[^"\\`\n\0]*"))?`""")


class TerminalHandler(logging.Handler):
    """Writes records to the current `sys.stderr`.

    Attributes:
        command: The running command, whose options replace parameter names in messages; None in a Python call.
        last_emit_time: The value of `time.monotonic` at the last record.
    """

    command: click.Command | None = None
    last_emit_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.last_emit_time = time.monotonic()
        click.echo(format_message(self.format(record), self.command), err=True)


terminal_handler = TerminalHandler()
logger = logging.getLogger("fcformer")
logger.addHandler(terminal_handler)
logger.propagate = False  # a handler on the root logger would print each record again
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def escape_unprintable(text: str) -> str:
    """Replace control characters and surrogates in `text` with their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_message(message: str, command: click.Command | None) -> str:
    """Return `message` made printable, with each parameter that `command` has an option for written as that option."""
    parameters = command.params if command else []
    options = {parameter.name: parameter for parameter in parameters if isinstance(parameter, click.Option)}

    def replace_parameter(match: re.Match[str]) -> str:
        option = options.get(match["name"])
        return _format_option(option, match["value"]) if option else match[0]

    return _PARAMETER.sub(replace_parameter, escape_unprintable(message))


def _format_option(option: click.Option, literal: str | None) -> str:
    """Return the command-line arguments that set `option` to the Python `literal`, such as `--seed 3`.

    None, or "True" for a flag, gives the flag alone. "False" gives the negative flag, or else the words "no --flag".
    """
    flag = max(option.opts, key=len)
    if literal == "False":
        return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
    if literal is None or option.is_flag:
        return flag
    return f"{flag} {shlex.quote(str(ast.literal_eval(literal)))}"
