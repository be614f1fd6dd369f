import logging

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcformer_io.logs import format_message, logger

COMMAND = click.Command(
    "example",
    params=[
        click.Argument(["data"]),
        click.Option(["-o", "--output"]),
        click.Option(["--from", "start_from"]),
        click.Option(["--max-value"], type=int),
        click.Option(["--force"], is_flag=True),
        click.Option(["--occluded/--no-occluded"]),
    ],
)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `force=True`.", "Pass --force."),
        ("Pass `occluded=False` or `output`.", "Pass --no-occluded or --output."),
        ("`max_value=255`", "--max-value 255"),
        ('`start_from="my run"`', "--from 'my run'"),
        ("`data`, `seed=1`, `fcformer check`", "`data`, `seed=1`, `fcformer check`"),
    ],
)
def test_format_message_replaces_parameters_with_options(message, expected):
    assert format_message(message, COMMAND) == expected
    assert format_message(message, None) == message


@given(st.text(st.characters()))
def test_format_message_accepts_any_value(value):
    assert "\x1b" not in format_message(f'`output="{value}\x1b"` `max_value={value}`', COMMAND)


def test_logger_escapes_control_characters(capsys):
    logger.info("a\x1b]0;title\x07b 人")
    assert capsys.readouterr().err == "a\\x1b]0;title\\x07b 人\n"


def test_warning_level_suppresses_progress(capsys, caplog):
    with caplog.at_level(logging.WARNING, logger="fcformer"):
        logger.info("Epoch 1")
        logger.warning("3 images were skipped")
    assert capsys.readouterr().err == "3 images were skipped\n"
